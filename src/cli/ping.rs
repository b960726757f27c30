//! `larder ping`: checks the health of the server that a configuration describes.

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    self, ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme, StreamOwned,
};

use super::client::{BlockingClient, connect_tcp, get_local_ip};
use crate::config::Config;
use crate::tls::{TlsIdentity, create_crypto_provider};

const IO_TIMEOUT: Duration = Duration::from_secs(3);

pub fn ping_server(config: &Config) -> Result<(), String> {
    type HealthProbe = fn(TcpStream, &Config) -> Result<(), Box<dyn Error>>;
    let probe_tcp_port = |port, probe: HealthProbe| {
        let address = SocketAddr::new(get_local_ip(config).filter(|_| port != 0)?, port);
        let run_probe = || probe(connect_tcp(address, IO_TIMEOUT)?, config);
        Some(run_probe().map_err(|error| format!("{address}: {error}")))
    };
    let probe_unix_socket = |path: &Path| {
        let run_probe = || {
            let stream = UnixStream::connect(path)?;
            stream.set_read_timeout(Some(IO_TIMEOUT))?;
            probe_resp(stream, config)
        };
        run_probe().map_err(|error| format!("{}: {error}", path.display()))
    };
    probe_tcp_port(config.port, probe_resp)
        .or_else(|| config.unixsocket.as_deref().map(probe_unix_socket))
        .or_else(|| probe_tcp_port(config.tls_port, probe_resp_over_tls))
        .or_else(|| probe_tcp_port(config.http_port, probe_http_health))
        .unwrap_or(Err("no listen address is configured".into()))
}

fn probe_http_health(mut stream: TcpStream, _: &Config) -> Result<(), Box<dyn Error>> {
    stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
    let mut status_line = String::new();
    BufReader::new(stream).take(1024).read_line(&mut status_line)?;
    match status_line.split(' ').nth(1) {
        Some("200") => Ok(()),
        _ => Err(format!("/healthz returned {:?}", status_line.trim_end()).into()),
    }
}

fn probe_resp_over_tls(stream: TcpStream, config: &Config) -> Result<(), Box<dyn Error>> {
    let certificate = TlsIdentity::read_identity(config)?.certificate_chain.swap_remove(0);
    let TlsIdentity { certificate_chain, private_key } =
        TlsIdentity::read_outgoing_identity(config)?.ok_or("tls-cert-file is not set")?;
    let algorithms = create_crypto_provider().signature_verification_algorithms;
    let client_config = ClientConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedCertVerifier { certificate, algorithms }))
        .with_client_auth_cert(certificate_chain, private_key)?;
    let connection = ClientConnection::new(client_config.into(), stream.peer_addr()?.ip().into())?;
    probe_resp(StreamOwned::new(connection, stream), config)
}

fn probe_resp(stream: impl Read + Write + 'static, config: &Config) -> Result<(), Box<dyn Error>> {
    let mut client = BlockingClient::new(stream);
    let Err(error) = client.send_command(&["PING"]) else { return Ok(()) };
    match &config.requirepass {
        _ if !error.to_string().starts_with("NOAUTH") => Err(error.into()),
        Some(password) => {
            client.send_command(&["AUTH", password.expose_secret()])?;
            Ok(client.send_command(&["PING"]).map(drop)?)
        }
        // With ACL users, the configuration may contain no usable password. NOAUTH proves that the server responds.
        None if config.aclfile.is_some() || !config.user.is_empty() => Ok(()),
        None => Err(error.into()),
    }
}

/// Trusts exactly one certificate, regardless of its subject names.
#[derive(Debug)]
struct PinnedCertVerifier {
    certificate: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedCertVerifier {
    fn verify_server_cert(
        &self,
        peer_certificate: &CertificateDer,
        _intermediates: &[CertificateDer],
        _name: &ServerName,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        (*peer_certificate == self.certificate)
            .then(ServerCertVerified::assertion)
            .ok_or_else(|| rustls::Error::General("the certificate is not the one in tls-cert-file".into()))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
