//! Listens for clients and serves them, on one tokio runtime with one thread for each worker.

mod http;
mod listener;
mod tls;
mod worker;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use tokio::task::JoinSet;

pub use listener::SocketListener;

use crate::clients::STALL_CHECK_INTERVAL;
use crate::command::ServerState;
use crate::store::MaintenanceThreads;
use worker::WorkerPool;

const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The maximum time that a client may stay connected without authenticating.
const AUTH_TIMEOUT_MS: u64 = 30_000;

/// Serves clients until [`ServerState::request_shutdown`] is called. When it returns, no command is running,
/// unless a script was [aborted](crate::script::Control::abort).
pub async fn run_server(server: Arc<ServerState>, listeners: Vec<SocketListener>) -> io::Result<()> {
    let mut maintenance_threads = MaintenanceThreads::start_threads(&server.store)?;
    let workers = Arc::new(WorkerPool::start_threads(&server)?);
    let mut tasks = JoinSet::new();
    for listener in listeners {
        tasks.spawn(listener.run_accept_loop(Arc::clone(&server), Arc::clone(&workers)));
    }
    tasks.spawn(run_client_maintenance(Arc::clone(&server)));
    if server.get_config().tls_port != 0 {
        tasks.spawn(tls::watch_certificate(Arc::clone(&server)));
    }
    let stop_requested = async {
        server.wait_for_shutdown().await;
        // The listeners stay open meanwhile, so that SCRIPT KILL and SHUTDOWN NOSAVE still work.
        server.scripts.control.wait_for_running_script().await;
    };
    let result = tokio::select! {
        () = stop_requested => Ok(()),
        () = fit_threads_to_limit(&server, &workers, &mut maintenance_threads) => Ok(()),
        Some(task_result) = tasks.join_next() => task_result?,
    };
    tasks.shutdown().await;
    // An aborted script never releases the store's locks, so the worker and maintenance threads may never exit.
    let shutdown_thread =
        thread::Builder::new().name("shutdown".into()).spawn(move || drop((workers, maintenance_threads)))?;
    while !shutdown_thread.is_finished() && !server.scripts.control.is_aborted() {
        tokio::time::sleep(SHUTDOWN_POLL_INTERVAL).await;
    }
    result
}

/// Starts and retires threads whenever the memory limit changes.
async fn fit_threads_to_limit(
    server: &Arc<ServerState>,
    workers: &WorkerPool,
    maintenance_threads: &mut MaintenanceThreads,
) {
    let mut config_receiver = server.watch_config();
    loop {
        let result = workers.fit_to_limit(server);
        if let Err(error) = result.and_then(|()| maintenance_threads.start_missing_compressors(&server.store))
        {
            tracing::warn!(%error, "cannot start the threads that the raised memory limit allows");
        }
        if config_receiver.changed().await.is_err() {
            return;
        }
    }
}

/// Periodically disconnects stalled, unauthenticated and idle clients, and removes expired leases.
async fn run_client_maintenance(server: Arc<ServerState>) -> io::Result<()> {
    loop {
        tokio::time::sleep(STALL_CHECK_INTERVAL).await;
        let clients = &server.events.clients;
        let now_ms = server.store.clock.get_time_ms();
        server.stats.record_rate_sample(&server.store);
        clients.disconnect_stalled_clients();
        server.events.remove_expired_leases(now_ms);
        if !server.users.allows_passwordless_login() {
            let is_expired = |since_ms: u64| now_ms.saturating_sub(since_ms) > AUTH_TIMEOUT_MS;
            for client in
                clients.filter_clients(|client| client.get_anonymous_since_ms().is_some_and(is_expired))
            {
                client.kill_connection();
            }
        }
        if let timeout_ms @ 1.. = server.get_config().timeout.saturating_mul(1000) {
            let is_idle = |client: &crate::clients::ConnectedClient| {
                !client.is_idle_timeout_exempt.load(Relaxed)
                    && now_ms.saturating_sub(client.last_active_at_ms.load(Relaxed)) > timeout_ms
            };
            for client in clients.filter_clients(is_idle) {
                client.kill_connection();
            }
        }
    }
}
