//! Keeps worker threads responsive while one thread holds every worker context's lock, as a slow script does.
//!
//! The holder marks the store as busy. Workers then stop waiting for their contexts and get a restricted
//! [`StoreGuard`], which is enough to run commands that access no key.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::FairMutexGuard;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::StoreGuard;
use crate::store::Store;

/// How often a waiting thread or task checks whether the store is busy.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// If no thread can be started within this timeout, the calling thread keeps its runtime.
const HANDOFF_TIMEOUT: Duration = Duration::from_secs(5);

/// The store is busy until this is dropped.
pub struct BusyGuard<'s>(&'s Store);

impl Drop for BusyGuard<'_> {
    fn drop(&mut self) {
        self.0.is_busy.store(false, Relaxed);
    }
}

impl<'s> StoreGuard<'s> {
    /// Marks the store as busy, and moves this worker's other connections to another thread. The caller must
    /// have [locked all workers](Self::lock_all_workers).
    pub fn mark_busy(&self) -> BusyGuard<'s> {
        self.store().is_busy.store(true, Relaxed);
        hand_off_runtime();
        BusyGuard(self.store())
    }
}

impl Store {
    /// Like [`lock_worker_context`](Self::lock_worker_context), but returns a
    /// [restricted](StoreGuard::is_restricted) guard instead of waiting for a busy store.
    #[inline]
    pub fn lock_context_or_restrict(&self, worker_index: usize) -> StoreGuard<'_> {
        let context_index = self.get_thread_plan().select_context(worker_index);
        match self.worker_contexts[context_index].state.try_lock() {
            Some(state) => StoreGuard::from_guard(self, context_index, state),
            None => self.wait_for_worker_context(context_index),
        }
    }

    #[cold]
    fn wait_for_worker_context(&self, context_index: usize) -> StoreGuard<'_> {
        while !self.is_busy.load(Relaxed) {
            if let Some(state) = self.worker_contexts[context_index].state.try_lock_for(BUSY_POLL_INTERVAL) {
                return StoreGuard::from_guard(self, context_index, state);
            }
        }
        StoreGuard::new_restricted(self)
    }

    /// Locks `all_workers_mutex`. The caller is inside a command that it cannot abort, so if the store
    /// becomes busy, its worker's other connections move to another thread.
    pub(super) fn lock_all_workers_mutex(&self) -> FairMutexGuard<'_, ()> {
        if is_worker_thread() {
            while !self.is_busy.load(Relaxed) {
                if let Some(guard) = self.all_workers_mutex.try_lock_for(BUSY_POLL_INTERVAL) {
                    return guard;
                }
            }
            hand_off_runtime();
        }
        self.all_workers_mutex.lock()
    }

    pub async fn wait_until_not_busy(&self) {
        while self.is_busy.load(Relaxed) {
            tokio::time::sleep(BUSY_POLL_INTERVAL).await;
        }
    }
}

/// Only workers use tokio's multi-thread scheduler, which is the one that can change threads.
fn is_worker_thread() -> bool {
    Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Moves the other tasks of this thread's runtime to another thread. This thread finishes the current poll,
/// and then returns to the runtime's thread pool.
pub fn hand_off_runtime() {
    if !is_worker_thread() {
        return;
    }
    // `block_in_place` takes the scheduler back on return unless another thread has started to run it.
    tokio::task::block_in_place(|| {
        let (sender, receiver) = mpsc::channel();
        tokio::spawn(async move { sender.send(()) });
        if receiver.recv_timeout(HANDOFF_TIMEOUT).is_err() {
            tracing::warn!("cannot start a thread to serve this worker's connections while a script runs");
        }
    });
}
