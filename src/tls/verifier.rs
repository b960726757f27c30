//! Certificate verification for both directions. It adds one case that OpenSSL accepts to those of webpki: a peer
//! that presents a trusted CA certificate as its own, as with the output of a plain `openssl req -x509`.

use std::sync::{Arc, Once};

use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
};

#[derive(Debug)]
pub(super) struct PeerVerifier<V: ?Sized> {
    inner: Arc<V>,
    ca_certificates: Vec<CertificateDer<'static>>,
    /// Any client can cause a rejection, so only the first after each load is logged as a warning.
    rejection_warning: Once,
}

impl<V: ?Sized> PeerVerifier<V> {
    pub fn new(inner: Arc<V>, ca_certificates: Vec<CertificateDer<'static>>) -> Arc<Self> {
        Arc::new(Self { inner, ca_certificates, rejection_warning: Once::new() })
    }

    /// Returns true if `certificate` is in the CA file, and `error` concerns only its CA flag. webpki checks the
    /// validity period before that flag, and the handshake still proves possession of the private key.
    fn is_trusted_ca(&self, certificate: &CertificateDer, error: &Error) -> bool {
        let Error::InvalidCertificate(CertificateError::Other(cause)) = error else { return false };
        matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
            && self.ca_certificates.iter().any(|ca_certificate| ca_certificate[..] == certificate[..])
    }
}

/// The methods that both verifier traits have, forwarded to `self.inner`.
macro_rules! delegate_signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.inner.verify_tls12_signature(message, certificate, signature)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.inner.verify_tls13_signature(message, certificate, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.inner.supported_verify_schemes()
        }
    };
}

impl ClientCertVerifier for PeerVerifier<dyn ClientCertVerifier> {
    fn client_auth_mandatory(&self) -> bool {
        self.inner.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.inner.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match self.inner.verify_client_cert(certificate, intermediates, now) {
            Err(error) if self.is_trusted_ca(certificate, &error) => Ok(ClientCertVerified::assertion()),
            result => result.inspect_err(|error| {
                self.rejection_warning.call_once(|| {
                    tracing::warn!(%error, "rejected a TLS client certificate; loglevel verbose logs each rejection");
                });
            }),
        }
    }

    delegate_signature_methods!();
}

impl<V: ServerCertVerifier> ServerCertVerifier for PeerVerifier<V> {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        server_name: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.inner.verify_server_cert(certificate, intermediates, server_name, ocsp_response, now) {
            Err(error) if self.is_trusted_ca(certificate, &error) => {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, server_name)?;
                Ok(ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    delegate_signature_methods!();
}
