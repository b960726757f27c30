//! Binds the listening sockets, and accepts or rejects connections.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, fs};

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::http::serve_http;
use super::tls::serve_tls;
use super::worker::WorkerPool;
use crate::clients::PeerAddress;
use crate::command::{ClientSession, CommandError, CommandResult, ServerState};
use crate::config::Config;
use crate::protocol::http::HttpState;
use crate::protocol::redis::serve_connection;

const LISTEN_BACKLOG: i32 = 4096;
/// The delay after a failed accept, which usually means that file descriptors are exhausted.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {source}")]
pub struct BindError {
    pub address: String,
    pub source: io::Error,
}

pub enum SocketListener {
    Tcp(TcpListener),
    Tls(TcpListener),
    Http(TcpListener, Arc<HttpState>),
    Unix(UnixListener, SocketFileGuard),
}

/// Removes a Unix socket's file when the server stops.
pub struct SocketFileGuard(Arc<Path>);

impl Drop for SocketFileGuard {
    fn drop(&mut self) {
        // If removal fails, the next server startup replaces the stale socket file.
        let _ = fs::remove_file(&self.0);
    }
}

impl SocketListener {
    /// Binds every address in `config`.
    pub fn bind_all_addresses(config: &Config) -> Result<Vec<Self>, BindError> {
        let mut listeners = Vec::new();
        let http_state =
            HttpState::new(config).map_err(|source| BindError { address: "http-port".into(), source })?;
        let create_http_listener = |listener| Self::Http(listener, Arc::clone(&http_state));
        for (port, create_listener) in [
            (config.port, &Self::Tcp as &dyn Fn(_) -> _),
            (config.tls_port, &Self::Tls),
            (config.http_port, &create_http_listener),
        ] {
            for bind_address in config.bind.iter().filter(|_| port != 0) {
                let address = SocketAddr::new(bind_address.ip, port);
                match bind_tcp(address) {
                    Ok(listener) => listeners.push(create_listener(listener)),
                    Err(error) if bind_address.is_optional && error.kind() != io::ErrorKind::AddrInUse => {}
                    Err(source) => return Err(BindError { address: address.to_string(), source }),
                }
            }
        }
        if let Some(path) = &config.unixsocket {
            let bind_result = Self::bind_unix(path, config.unixsocketperm);
            listeners.push(
                bind_result.map_err(|source| BindError { address: path.display().to_string(), source })?,
            );
        }
        if listeners.is_empty() {
            let source = io::ErrorKind::AddrNotAvailable.into();
            return Err(BindError { address: "any of the bind addresses".into(), source });
        }
        Ok(listeners)
    }

    fn bind_unix(path: &Path, permission_mode: u32) -> io::Result<Self> {
        let is_socket = fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
        if is_socket
            && UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
        let listener = Self::Unix(UnixListener::bind(path)?, SocketFileGuard(path.into()));
        if permission_mode != 0 {
            fs::set_permissions(path, fs::Permissions::from_mode(permission_mode))?;
        }
        Ok(listener)
    }

    pub(super) async fn run_accept_loop(
        self,
        server: Arc<ServerState>,
        workers: Arc<WorkerPool>,
    ) -> io::Result<()> {
        let (is_tls, http_state) = match &self {
            Self::Http(_, http_state) => {
                (server.get_config().is_http_tls_enabled(), Some(Arc::clone(http_state)))
            }
            _ => (matches!(self, Self::Tls(_)), None),
        };
        let mut is_failing = false;
        match self {
            Self::Tcp(listener) | Self::Tls(listener) | Self::Http(listener, _) => {
                listener.set_nonblocking(true)?;
                let listener = tokio::net::TcpListener::from_std(listener)?;
                loop {
                    let accept_result = listener.accept().await;
                    back_off_on_accept_error(
                        &mut is_failing,
                        accept_result.and_then(|(stream, remote_address)| {
                            spawn_tcp_connection(
                                &server,
                                &workers,
                                stream,
                                remote_address,
                                is_tls,
                                http_state.as_ref(),
                            )
                        }),
                    )
                    .await;
                }
            }
            Self::Unix(listener, socket_file) => {
                listener.set_nonblocking(true)?;
                let listener = tokio::net::UnixListener::from_std(listener)?;
                loop {
                    let accept_result = listener.accept().await;
                    back_off_on_accept_error(
                        &mut is_failing,
                        accept_result.and_then(|(stream, _)| {
                            spawn_unix_connection(&server, &workers, stream, &socket_file.0)
                        }),
                    )
                    .await;
                }
            }
        }
    }
}

impl fmt::Display for SocketListener {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(listener) => listener.local_addr().map_err(|_| fmt::Error)?.fmt(f),
            Self::Tls(listener) => write!(f, "{} (TLS)", listener.local_addr().map_err(|_| fmt::Error)?),
            Self::Http(listener, _) => write!(f, "{} (HTTP)", listener.local_addr().map_err(|_| fmt::Error)?),
            Self::Unix(_, socket_file) => socket_file.0.display().fmt(f),
        }
    }
}

fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(LISTEN_BACKLOG)?;
    Ok(socket.into())
}

/// Sleeps after a failed accept. Only the first of consecutive failures is logged.
async fn back_off_on_accept_error(is_failing: &mut bool, accept_result: io::Result<()>) {
    let was_failing = std::mem::replace(is_failing, accept_result.is_err());
    if let Err(error) = accept_result {
        if !was_failing {
            tracing::warn!(%error, "cannot accept connections");
        }
        tokio::time::sleep(ACCEPT_BACKOFF).await;
    }
}

fn spawn_tcp_connection(
    server: &Arc<ServerState>,
    workers: &WorkerPool,
    stream: tokio::net::TcpStream,
    remote_address: SocketAddr,
    is_tls: bool,
    http_state: Option<&Arc<HttpState>>,
) -> io::Result<()> {
    let mut stream = stream.into_std()?;
    stream.set_nodelay(true)?;
    if let keepalive_seconds @ 1.. = server.get_config().tcp_keepalive {
        // The kernel rejects a larger TCP_KEEPIDLE.
        let idle_time = Duration::from_secs(keepalive_seconds.min(i16::MAX as u64));
        SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(idle_time))?;
    }
    let admission =
        admit_client(server, PeerAddress::Tcp(remote_address), PeerAddress::Tcp(stream.local_addr()?));
    let acceptor = is_tls
        .then(|| server.tls.create_acceptor().ok_or_else(|| io::Error::other("no TLS certificate is loaded")))
        .transpose()?;
    if let Some(http_state) = http_state {
        workers.spawn_connection(serve_http(acceptor, stream, http_state.admit_connection(admission)));
    } else if let Some(acceptor) = acceptor {
        workers.spawn_connection(serve_tls(acceptor, stream, admission));
    } else if let Ok(session) = admission.inspect_err(|rejection| write_rejection(&mut stream, rejection)) {
        workers.spawn_connection(serve_connection(move || tokio::net::TcpStream::from_std(stream), session));
    }
    Ok(())
}

fn spawn_unix_connection(
    server: &Arc<ServerState>,
    workers: &WorkerPool,
    stream: tokio::net::UnixStream,
    path: &Arc<Path>,
) -> io::Result<()> {
    let mut stream = stream.into_std()?;
    let peer_address = PeerAddress::Unix(Arc::clone(path));
    if let Ok(session) = admit_client(server, peer_address.clone(), peer_address)
        .inspect_err(|rejection| write_rejection(&mut stream, rejection))
    {
        workers.spawn_connection(serve_connection(move || tokio::net::UnixStream::from_std(stream), session));
    }
    Ok(())
}

/// Creates a session, or returns the error that rejects the connection.
fn admit_client(
    server: &Arc<ServerState>,
    remote_address: PeerAddress,
    local_address: PeerAddress,
) -> CommandResult<ClientSession> {
    let config = server.get_config();
    let rejection =
        if config.protected_mode && server.users.allows_passwordless_login() && !remote_address.is_local() {
            CommandError::ProtectedMode
        } else if server.events.clients.client_count() >= config.maxclients {
            CommandError::TooManyClients
        } else {
            server.stats.accepted_connection_count.fetch_add(1, Relaxed);
            return Ok(ClientSession::new(server, remote_address, local_address));
        };
    server.stats.rejected_connection_count.fetch_add(1, Relaxed);
    Err(rejection)
}

fn write_rejection(stream: &mut impl Write, rejection: &CommandError) {
    // A new socket's send buffer fits one line, and the connection is closed regardless of the result.
    let _ = stream.write(format!("-{rejection}\r\n").as_bytes());
}
