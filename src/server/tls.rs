//! Performs TLS handshakes, and polls the certificate files for changes.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::command::{ClientSession, CommandResult, ServerState};
use crate::memory::KIB;
use crate::protocol::redis::serve_connection;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// Limits unsent ciphertext. Further replies stay in output buffers, which are charged to the budget.
const SEND_BUFFER_BYTES: usize = 32 * KIB;

/// Performs the handshake, and then serves the session in `admission` or sends its rejection.
pub async fn serve_tls(acceptor: TlsAcceptor, stream: TcpStream, admission: CommandResult<ClientSession>) {
    let Some(mut stream) = perform_handshake(acceptor, stream).await else { return };
    let final_reply = match admission {
        Ok(session) => {
            serve_connection(|| Ok(&mut stream), session).await;
            String::new()
        }
        Err(rejection) => format!("-{rejection}\r\n"),
    };
    let close_stream = async {
        stream.write_all(final_reply.as_bytes()).await?;
        stream.shutdown().await
    };
    // The connection is closed regardless of the result.
    let _ = timeout(SHUTDOWN_TIMEOUT, close_stream).await;
}

pub async fn perform_handshake(
    acceptor: TlsAcceptor,
    stream: TcpStream,
) -> Option<Box<TlsStream<tokio::net::TcpStream>>> {
    let handshake = async {
        let stream = tokio::net::TcpStream::from_std(stream)?;
        let accept_future = acceptor
            .accept_with(stream, |tls_connection| tls_connection.set_buffer_limit(Some(SEND_BUFFER_BYTES)));
        timeout(HANDSHAKE_TIMEOUT, accept_future).await?.map(Box::new)
    };
    // Boxed, so that the connection's future does not retain the handshake state.
    Box::pin(handshake).await.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).ok()
}

pub async fn watch_certificate(server: Arc<ServerState>) -> io::Result<()> {
    loop {
        tokio::time::sleep(RELOAD_INTERVAL).await;
        server.tls.reload_certificates_if_changed(&server.get_config());
    }
}
