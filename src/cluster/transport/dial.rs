//! Opens connections, with or without TLS.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::cluster::NodeAddress;
use crate::config::Config;
use crate::tls::build_client_config;

pub trait DuplexStream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> DuplexStream for S {}

#[derive(Clone)]
pub struct Dialer(pub Arc<Config>);

impl Dialer {
    /// Reads the certificates for each connection, so that a renewal needs no restart.
    pub async fn open_connection(
        &self,
        address: &NodeAddress,
        uses_tls: bool,
    ) -> io::Result<Box<dyn DuplexStream>> {
        let stream = TcpStream::connect((address.host.as_str(), address.port)).await?;
        stream.set_nodelay(true)?;
        if !uses_tls {
            return Ok(Box::new(stream));
        }
        let connector = TlsConnector::from(Arc::new(build_client_config(&self.0).map_err(io::Error::other)?));
        let server_name = ServerName::try_from(address.host.clone()).map_err(io::Error::other)?;
        Ok(Box::new(connector.connect(server_name, stream).await?))
    }
}
