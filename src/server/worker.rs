//! The worker threads. A connection runs on one worker, and borrows that thread's buffers for each poll.
//!
//! The memory limit determines how many workers are *active*. When that number changes, a connection may move to
//! another worker at its next poll. Its socket stays registered with its first worker, so a retired worker keeps a
//! thread, which only forwards wake-ups.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::command::ServerState;
use crate::protocol::redis::install_worker_buffers;
use crate::store::hand_off_runtime;
use crate::sys::allocator::disable_thread_cache;

/// A thread that has handed off its worker exits after this idle time, which frees its stack and buffers.
const IDLE_THREAD_TIMEOUT: Duration = Duration::from_millis(50);

/// Dropping the pool closes every connection and joins the threads.
pub struct WorkerPool {
    runtimes: Mutex<Vec<Runtime>>,
    scheduler: Arc<ConnectionScheduler>,
    connection_count: AtomicUsize,
}

/// Assigns connections to workers. Connections share it, so it must not own the runtimes that own them.
struct ConnectionScheduler {
    /// One for each configured worker. Those of the active workers are set.
    handles: Box<[OnceLock<Handle>]>,
    active_worker_count: AtomicUsize,
}

impl WorkerPool {
    pub fn start_threads(server: &Arc<ServerState>) -> io::Result<Self> {
        let handles = (0..server.get_config().threads).map(|_| OnceLock::new()).collect();
        let scheduler = Arc::new(ConnectionScheduler { handles, active_worker_count: 0.into() });
        let workers = Self { runtimes: Mutex::default(), scheduler, connection_count: 0.into() };
        workers.fit_to_limit(server)?;
        Ok(workers)
    }

    /// Starts or retires workers, so that as many are active as the current memory limit allows.
    pub fn fit_to_limit(&self, server: &Arc<ServerState>) -> io::Result<()> {
        let worker_count = server.store.get_thread_plan().count_workers();
        let mut runtimes = self.runtimes.lock();
        let started_count = runtimes.len();
        for worker_index in started_count..worker_count {
            let runtime = runtimes.push_mut(start_runtime(Arc::clone(server), worker_index)?);
            self.scheduler.handles[worker_index].get_or_init(|| runtime.handle().clone());
        }
        let previous_count = self.scheduler.active_worker_count.swap(worker_count, Release);
        let changed_workers =
            previous_count.min(worker_count)..previous_count.max(worker_count).min(started_count);
        for runtime in &runtimes[changed_workers] {
            // A new thread starts with an unused stack and buffers, and with an allocator cache only if it is active.
            runtime.spawn(async { hand_off_runtime() });
        }
        Ok(())
    }

    /// Spawns `connection` on a worker chosen round-robin.
    pub fn spawn_connection(&self, connection: impl Future<Output = ()> + Send + 'static) {
        self.scheduler.spawn_connection(self.connection_count.fetch_add(1, Relaxed), Box::pin(connection));
    }
}

impl ConnectionScheduler {
    fn spawn_connection(
        self: &Arc<Self>,
        connection_index: usize,
        mut connection: Pin<Box<impl Future<Output = ()> + Send + 'static>>,
    ) {
        let active_count = self.active_worker_count.load(Acquire);
        let worker_index = select_worker(connection_index, active_count, self.handles.len());
        let scheduler = Arc::clone(self);
        self.handles[worker_index].wait().spawn(async move {
            let is_finished = poll_fn(|cx| {
                if scheduler.active_worker_count.load(Relaxed) != active_count {
                    return Poll::Ready(false);
                }
                connection.as_mut().poll(cx).map(|()| true)
            });
            if !is_finished.await {
                scheduler.spawn_connection(connection_index, connection);
            }
        });
    }
}

/// A connection stays on its worker of the full pool whenever that one is active, so a change moves few connections.
fn select_worker(connection_index: usize, active_count: usize, configured_count: usize) -> usize {
    match connection_index % configured_count {
        worker_index if worker_index < active_count => worker_index,
        _ => connection_index % active_count,
    }
}

/// One thread at a time runs the worker's tasks. The multi-thread scheduler is used because it alone can move
/// them to another thread while a script occupies this one; see `store::busy`.
fn start_runtime(server: Arc<ServerState>, worker_index: usize) -> io::Result<Runtime> {
    Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name(format!("worker-{worker_index}"))
        .thread_keep_alive(IDLE_THREAD_TIMEOUT)
        .on_thread_start(move || {
            if worker_index >= server.store.get_thread_plan().count_workers() {
                disable_thread_cache();
            }
            install_worker_buffers(&server, worker_index);
        })
        .enable_all()
        .build()
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        // tokio panics if a runtime is dropped on a thread that runs async code.
        thread::scope(|scope| _ = scope.spawn(|| self.runtimes.get_mut().clear()));
    }
}
