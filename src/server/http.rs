//! Passes connections on the HTTP port to [`crate::protocol::http`].

use std::net::TcpStream;

use tokio_rustls::TlsAcceptor;

use super::tls::perform_handshake;
use crate::protocol::http::{AcceptedConnection, serve_connection};

pub async fn serve_http(acceptor: Option<TlsAcceptor>, stream: TcpStream, connection: AcceptedConnection) {
    if let Some(acceptor) = acceptor {
        if let Some(stream) = perform_handshake(acceptor, stream).await {
            serve_connection(stream, connection).await;
        }
    } else if let Ok(stream) = tokio::net::TcpStream::from_std(stream) {
        serve_connection(stream, connection).await;
    }
}
