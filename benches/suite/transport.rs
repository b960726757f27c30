//! Client transports: the server flags that enable each one, and how to connect over it.

use std::{
    fs, io,
    path::Path,
    sync::{Arc, LazyLock},
};

use larder::internal::create_crypto_provider;
use rcgen::{CertifiedKey, KeyPair};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, RootCertStore},
};

use crate::servers::Server;

const HOST: &str = "localhost";

static CERTIFICATE: LazyLock<CertifiedKey<KeyPair>> =
    LazyLock::new(|| rcgen::generate_simple_self_signed([HOST.into()]).expect("HOST is a valid DNS name"));

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Tcp,
    Unix,
    Tls,
    /// Redis and Valkey have no HTTP API, so they are measured over TCP instead.
    Http,
    /// TCP to a single cluster node that owns all slots.
    Cluster,
}

pub trait DuplexStream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> DuplexStream for S {}

impl Transport {
    pub fn to_peer_transport(self) -> Self {
        if self == Self::Http { Self::Tcp } else { self }
    }

    /// Writes the files that this transport needs to `directory`, the server's working directory, and returns
    /// the space-separated server flags.
    pub fn prepare_server_flags(
        self,
        directory: &Path,
        secondary_port: u16,
        is_peer: bool,
    ) -> io::Result<String> {
        Ok(match self {
            Self::Tcp => String::new(),
            Self::Unix => "--unixsocket socket".into(),
            Self::Tls => {
                fs::write(directory.join("cert"), CERTIFICATE.cert.pem())?;
                fs::write(directory.join("key"), CERTIFICATE.signing_key.serialize_pem())?;
                format!(
                    "--tls-port {secondary_port} --tls-cert-file cert --tls-key-file key --tls-auth-clients no"
                )
            }
            Self::Http => format!("--http-port {secondary_port}"),
            Self::Cluster if is_peer => format!("--cluster-enabled yes --cluster-port {secondary_port}"),
            Self::Cluster => "--cluster".into(),
        })
    }
}

pub async fn connect_to_server(server: &Server) -> io::Result<Box<dyn DuplexStream>> {
    let connect_tcp = async |port| {
        let stream = TcpStream::connect((server.address.ip(), port)).await?;
        stream.set_nodelay(true).map(|()| stream)
    };
    Ok(match server.transport {
        Transport::Tcp | Transport::Cluster => Box::new(connect_tcp(server.address.port()).await?),
        Transport::Unix => Box::new(UnixStream::connect(server.directory_path().join("socket")).await?),
        Transport::Http => Box::new(connect_tcp(server.secondary_port).await?),
        Transport::Tls => {
            let host = HOST.try_into().map_err(io::Error::other)?;
            Box::new(create_tls_connector()?.connect(host, connect_tcp(server.secondary_port).await?).await?)
        }
    })
}

fn create_tls_connector() -> io::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add(CERTIFICATE.cert.der().clone()).map_err(io::Error::other)?;
    let builder =
        ClientConfig::builder_with_provider(create_crypto_provider()).with_safe_default_protocol_versions();
    let config = builder.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth();
    Ok(Arc::new(config).into())
}
