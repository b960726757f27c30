//! Loads the server's TLS certificate and the trusted CA certificates. Both can be reloaded at runtime.

mod provider;
mod verifier;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::version::{TLS12, TLS13};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::config::{ClientAuthMode, Config, TlsVersions, read_bytes};
pub use provider::create_crypto_provider;
use verifier::PeerVerifier;

#[derive(Default)]
pub struct TlsContext {
    server_config: ArcSwapOption<ServerConfig>,
    /// The file contents at the last check. Modification times would miss a replaced symbolic link.
    last_file_contents: Mutex<[Option<Vec<u8>>; 3]>,
}

impl TlsContext {
    /// Returns an acceptor for a new connection, or `None` if no certificate is loaded.
    pub fn create_acceptor(&self) -> Option<TlsAcceptor> {
        self.server_config.load_full().map(TlsAcceptor::from)
    }

    /// Loads the certificate files in `config`, if any. On error, the previous certificates stay active.
    pub fn load_certificates(&self, config: &Config) -> Result<(), String> {
        // Each outgoing connection reads the client certificate and key. This call reports an invalid pair at load time.
        if config.tls_client_cert_file.is_some() {
            build_client_config(config)?;
        }
        if config.tls_cert_file.is_some() && config.tls_key_file.is_some() {
            let mut last_contents = self.last_file_contents.lock();
            let file_contents = read_certificate_files(config);
            self.server_config.store(Some(Arc::new(build_server_config(config)?)));
            *last_contents = file_contents;
        }
        Ok(())
    }

    /// Reloads the certificate files in `config` if they changed, and logs the result once per change.
    pub fn reload_certificates_if_changed(&self, config: &Config) {
        let file_contents = read_certificate_files(config);
        if std::mem::replace(&mut *self.last_file_contents.lock(), file_contents.clone()) != file_contents {
            match self.load_certificates(config) {
                Ok(()) => tracing::info!("reloaded the TLS certificate"),
                Err(error) => tracing::warn!("keeping the earlier TLS certificate: {error}"),
            }
        }
    }
}

fn read_certificate_files(config: &Config) -> [Option<Vec<u8>>; 3] {
    [&config.tls_cert_file, &config.tls_key_file, &config.tls_ca_cert_file]
        .map(|path| read_bytes(path.as_ref()?).ok())
}

/// A certificate chain and its private key.
pub struct TlsIdentity {
    pub certificate_chain: Vec<CertificateDer<'static>>,
    pub private_key: PrivateKeyDer<'static>,
}

impl TlsIdentity {
    /// Reads the identity that the server presents to its clients.
    pub fn read_identity(config: &Config) -> Result<Self, String> {
        Self::read_certificate_and_key("tls", &config.tls_cert_file, &config.tls_key_file)
    }

    /// Reads the identity for outgoing connections: `tls-client-cert-file`, or else the server's own, if any.
    pub fn read_outgoing_identity(config: &Config) -> Result<Option<Self>, String> {
        if config.tls_client_cert_file.is_some() {
            Self::read_certificate_and_key(
                "tls-client",
                &config.tls_client_cert_file,
                &config.tls_client_key_file,
            )
            .map(Some)
        } else {
            config.tls_cert_file.is_some().then(|| Self::read_identity(config)).transpose()
        }
    }

    fn read_certificate_and_key(
        setting_prefix: &str,
        chain_path: &Option<PathBuf>,
        key_path: &Option<PathBuf>,
    ) -> Result<Self, String> {
        let certificate_chain =
            read_pem_file(&format!("{setting_prefix}-cert-file"), chain_path, "a certificate")?;
        let private_key =
            read_pem_file(&format!("{setting_prefix}-key-file"), key_path, "an unencrypted private key")?
                .swap_remove(0);
        Ok(Self { certificate_chain, private_key })
    }
}

fn build_server_config(config: &Config) -> Result<ServerConfig, String> {
    let TlsIdentity { certificate_chain, private_key } = TlsIdentity::read_identity(config)?;
    let versions = match config.tls_protocols {
        TlsVersions::Both => &[&TLS13, &TLS12][..],
        TlsVersions::Only12 => &[&TLS12],
        TlsVersions::Only13 => &[&TLS13],
    };
    ServerConfig::builder_with_provider(create_crypto_provider())
        .with_protocol_versions(versions)
        .map_err(|error| format!("tls-protocols: {error}"))?
        .with_client_cert_verifier(build_client_verifier(config)?)
        .with_single_cert(certificate_chain, private_key)
        .map_err(|error| {
            format!("tls-cert-file and tls-key-file are not a valid certificate and key pair: {error}")
        })
}

/// Builds the TLS configuration for connections to other nodes and to etcd.
pub fn build_client_config(config: &Config) -> Result<ClientConfig, String> {
    let builder =
        ClientConfig::builder_with_provider(create_crypto_provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?;
    let builder = if config.cluster_ca_file.is_some() {
        let (root_store, certificates) = read_ca_certificates("cluster-ca-file", &config.cluster_ca_file)?;
        let verifier =
            WebPkiServerVerifier::builder_with_provider(root_store.into(), create_crypto_provider()).build();
        let verifier = verifier.map_err(|error| format!("cluster-ca-file: {error}"))?;
        builder.dangerous().with_custom_certificate_verifier(PeerVerifier::new(verifier, certificates))
    } else {
        builder.with_root_certificates(RootCertStore::empty())
    };
    let Some(TlsIdentity { certificate_chain, private_key }) = TlsIdentity::read_outgoing_identity(config)?
    else {
        return Ok(builder.with_no_client_auth());
    };
    let setting_prefix = if config.tls_client_cert_file.is_some() { "tls-client" } else { "tls" };
    builder.with_client_auth_cert(certificate_chain, private_key).map_err(|error| {
        format!("{setting_prefix}-cert-file and {setting_prefix}-key-file are not a valid certificate and key pair: {error}")
    })
}

fn build_client_verifier(config: &Config) -> Result<Arc<dyn ClientCertVerifier>, String> {
    let auth_mode = config.tls_auth_clients;
    if auth_mode == ClientAuthMode::Ignored
        || (auth_mode == ClientAuthMode::Auto && config.tls_ca_cert_file.is_none())
    {
        return Ok(WebPkiClientVerifier::no_client_auth());
    }
    let (root_store, certificates) = read_ca_certificates("tls-ca-cert-file", &config.tls_ca_cert_file)?;
    let verifier = WebPkiClientVerifier::builder_with_provider(root_store.into(), create_crypto_provider());
    let verifier =
        if auth_mode == ClientAuthMode::Optional { verifier.allow_unauthenticated() } else { verifier };
    let verifier = verifier.build().map_err(|error| format!("tls-ca-cert-file: {error}"))?;
    Ok(PeerVerifier::new(verifier, certificates))
}

/// Returns the trust anchors, and the certificates that they come from.
fn read_ca_certificates(
    setting_name: &str,
    path: &Option<PathBuf>,
) -> Result<(RootCertStore, Vec<CertificateDer<'static>>), String> {
    let certificates: Vec<CertificateDer> = read_pem_file(setting_name, path, "a certificate")?;
    let mut root_store = RootCertStore::empty();
    root_store.add_parsable_certificates(certificates.iter().cloned());
    Ok((root_store, certificates))
}

/// Returns at least one PEM item from `path`. Parser errors are discarded, because they quote lines
/// that can contain key material.
fn read_pem_file<T: PemObject>(
    setting_name: &str,
    path: &Option<PathBuf>,
    expected_content: &str,
) -> Result<Vec<T>, String> {
    let path: &Path = path.as_ref().ok_or_else(|| format!("{setting_name} is not set"))?;
    let pem_bytes =
        read_bytes(path).map_err(|error| format!("{setting_name} {}: {error}", path.display()))?;
    let items = T::pem_slice_iter(&pem_bytes).collect::<Result<Vec<T>, _>>().unwrap_or_default();
    if items.is_empty() {
        return Err(format!(
            "{setting_name} {} does not hold {expected_content} in PEM form",
            path.display()
        ));
    }
    Ok(items)
}
