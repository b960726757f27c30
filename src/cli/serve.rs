//! Runs the server as a process, until a signal or SHUTDOWN stops it.

use std::error::Error;
use std::sync::Arc;
use std::{io, thread};

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::logging;
use crate::cluster::ClusterThreads;
use crate::command::ServerState;
use crate::config::{Config, LoadedConfig, LogLevel};
use crate::memory::{MIB, MemoryBudget};
use crate::server::{self, SocketListener};
use crate::store::MonotonicClock;
use crate::sys::process::{FILE_SIZE_SIGNAL, raise_open_file_limit};

#[tokio::main(flavor = "current_thread")]
pub async fn run_server_process(
    LoadedConfig { config, ignored_directives }: LoadedConfig,
) -> Result<(), Box<dyn Error>> {
    let set_log_level = logging::init_logging(&config);
    let file_limit_result = raise_file_limit(&config);
    let mut stop_signal = Box::pin(install_signal_handlers()?);
    // With a handler, a write that exceeds `ulimit -f` fails instead of terminating the process.
    let _ = signal(SignalKind::from_raw(FILE_SIZE_SIGNAL))?;

    // All fallible steps precede the first log line, so that a failed start prints only its error.
    let listeners = SocketListener::bind_all_addresses(&config)?;
    let budget = MemoryBudget::with_rss_tracking(config.maxmemory);
    let server = ServerState::new(config, budget, MonotonicClock::from_system_time())?;
    tokio::select! {
        biased;
        signal_name = &mut stop_signal => {
            info!("received {signal_name} during startup, stopping without changing the snapshot");
            return Ok(());
        }
        result = read_snapshot_in_thread(Arc::clone(&server)) => result?,
    }
    server.snapshots.commit_load()?;
    // Each error is logged, and FCALL tries again.
    let _ = server.compile_stored_libraries(&mut server.store.lock_background_context());
    let cluster_threads = server.join_cluster()?;

    if !ignored_directives.is_empty() {
        warn!("ignored settings that have no effect in Larder: {}", ignored_directives.join(", "));
    }
    if let Err(warning) = file_limit_result {
        warn!("{warning}");
    }
    log_startup(&server, &listeners);
    tokio::spawn(watch_log_level(Arc::clone(&server), set_log_level));
    tokio::spawn({
        let server = Arc::clone(&server);
        async move {
            // `info!` evaluates its arguments only if the level is enabled.
            let signal_name = stop_signal.await;
            info!("received {signal_name}, stopping");
            server.request_shutdown();
        }
    });

    server::run_server(Arc::clone(&server), listeners).await?;
    if server.scripts.control.is_aborted() {
        exit_without_saving(&server);
    }
    cluster_threads.map_or(Ok(()), ClusterThreads::stop_threads)?;
    server.snapshots.save_on_shutdown()?;
    info!("stopped");
    Ok(())
}

/// Uses a detached thread, because the runtime would wait for a blocking task before the process could exit.
async fn read_snapshot_in_thread(server: Arc<ServerState>) -> io::Result<()> {
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().name("loader".into()).spawn(move || {
        sender.send(server.snapshots.read_startup_snapshot(server.get_config().restore.as_deref()))
    })?;
    receiver.await.map_err(io::Error::other)?
}

/// Exits the process. An aborted script still holds the store's locks, so this neither locks nor joins a thread.
fn exit_without_saving(server: &ServerState) -> ! {
    if let Some(Err(error)) = server.store.disk_tier().map(|tier| tier.remove_file()) {
        warn!("cannot remove the disk tier's file: {error}");
    }
    warn!("stopped during a script, without saving");
    std::process::exit(0)
}

fn log_startup(server: &ServerState, listeners: &[SocketListener]) {
    let config = server.get_config();
    let addresses: Vec<_> = listeners.iter().map(SocketListener::to_string).collect();
    info!(
        policy = %config.maxmemory_policy,
        compression = %config.compression,
        "the memory limit is {} MiB, {}",
        config.maxmemory / MIB,
        config.describe_maxmemory_source(),
    );
    let is_reachable = [config.port, config.tls_port, config.http_port] != [0; 3]
        && config.bind.iter().any(|address| !address.ip.is_loopback());
    if is_reachable && server.users.allows_passwordless_login() {
        if config.protected_mode {
            warn!("no password is set, so clients from other hosts are rejected; see --requirepass");
        } else {
            warn!(
                "no password is set and protected mode is off: any client that reaches the port has access"
            );
        }
    }
    info!(
        threads = server.store.get_thread_plan().count_workers(),
        "Larder {} is ready on {}",
        env!("CARGO_PKG_VERSION"),
        addresses.join(", ")
    );
}

/// Installs the SIGTERM and SIGINT handlers. The returned future resolves to the first signal's name.
fn install_signal_handlers() -> io::Result<impl Future<Output = &'static str> + use<>> {
    let mut sigterm_stream = signal(SignalKind::terminate())?;
    let mut sigint_stream = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = sigterm_stream.recv() => "SIGTERM",
            _ = sigint_stream.recv() => "SIGINT",
        }
    })
}

async fn watch_log_level(server: Arc<ServerState>, set_log_level: impl Fn(LogLevel)) {
    let mut config_receiver = server.watch_config();
    loop {
        set_log_level(config_receiver.borrow_and_update().loglevel);
        if config_receiver.changed().await.is_err() {
            return;
        }
    }
}

/// Raises the file descriptor limit to the system's maximum, because `maxclients` can be raised later.
fn raise_file_limit(config: &Config) -> Result<(), String> {
    let required_limit = (config.maxclients + 4 * config.threads + 32) as u64;
    match raise_open_file_limit(required_limit) {
        Some(limit) if limit < required_limit => Err(format!(
            "only {limit} files can be open, too few for maxclients {}; raise `ulimit -n` to {required_limit}",
            config.maxclients
        )),
        _ => Ok(()),
    }
}
