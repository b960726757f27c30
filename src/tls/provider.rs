//! The TLS cryptography: ring, extended with ECDSA on the P-521 curve, which OpenSSL has and ring lacks.

use std::sync::{Arc, LazyLock};

use p521::SecretKey;
use p521::ecdsa::signature::Signer as _;
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{Signature, VerifyingKey};
use p521::pkcs8::DecodePrivateKey;
use ring::digest;
use tokio_rustls::rustls::crypto::{self, CryptoProvider, KeyProvider, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm,
    SubjectPublicKeyInfoDer, alg_id,
};
use tokio_rustls::rustls::sign::{Signer, SigningKey, public_key_to_spki};
use tokio_rustls::rustls::{Error, SignatureAlgorithm, SignatureScheme};

const P521_SIGNATURE_SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP521_SHA512;

/// A certificate may be signed with any of these digests.
static P521_VERIFIERS: [&dyn SignatureVerificationAlgorithm; 3] = [
    &P521Verifier { digest: &digest::SHA512, signature_id: alg_id::ECDSA_SHA512 },
    &P521Verifier { digest: &digest::SHA384, signature_id: alg_id::ECDSA_SHA384 },
    &P521Verifier { digest: &digest::SHA256, signature_id: alg_id::ECDSA_SHA256 },
];

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc")]
pub fn create_crypto_provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let ring_provider = crypto::ring::default_provider();
        let WebPkiSupportedAlgorithms { all, mapping } = ring_provider.signature_verification_algorithms;
        // In TLS 1.2 a scheme fixes only the digest, not the curve. TLS 1.3 uses only a scheme's first algorithm.
        let mapping =
            mapping.iter().copied().chain([(P521_SIGNATURE_SCHEME, &[][..])]).map(|(scheme, algorithms)| {
                let p521_algorithms = match scheme {
                    P521_SIGNATURE_SCHEME => &P521_VERIFIERS[..1],
                    SignatureScheme::ECDSA_NISTP384_SHA384 => &P521_VERIFIERS[1..2],
                    SignatureScheme::ECDSA_NISTP256_SHA256 => &P521_VERIFIERS[2..],
                    _ => &[],
                };
                (scheme, &*[algorithms, p521_algorithms].concat().leak())
            });
        Arc::new(CryptoProvider {
            signature_verification_algorithms: WebPkiSupportedAlgorithms {
                all: [all, &P521_VERIFIERS].concat().leak(),
                mapping: Vec::from_iter(mapping).leak(),
            },
            key_provider: Box::leak(Box::new(KeyLoader { fallback: ring_provider.key_provider })),
            ..ring_provider
        })
    });
    Arc::clone(&PROVIDER)
}

#[derive(Debug)]
struct P521Verifier {
    digest: &'static digest::Algorithm,
    signature_id: AlgorithmIdentifier,
}

impl SignatureVerificationAlgorithm for P521Verifier {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let key = VerifyingKey::from_sec1_bytes(public_key).map_err(|_| InvalidSignature)?;
        let signature = Signature::from_der(signature).map_err(|_| InvalidSignature)?;
        // The crate rejects a digest shorter than half the field. Leading zeros keep its numeric value.
        let hash = digest::digest(self.digest, message);
        let mut padded_hash = [0; digest::SHA512_OUTPUT_LEN];
        padded_hash[digest::SHA512_OUTPUT_LEN - hash.as_ref().len()..].copy_from_slice(hash.as_ref());
        key.verify_prehash(&padded_hash, &signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.signature_id
    }
}

/// Loads P-521 keys, and passes all others to `fallback`.
#[derive(Debug)]
struct KeyLoader {
    fallback: &'static dyn KeyProvider,
}

impl KeyProvider for KeyLoader {
    fn load_private_key(
        &self,
        private_key_der: PrivateKeyDer<'static>,
    ) -> Result<Arc<dyn SigningKey>, Error> {
        let secret_key = match &private_key_der {
            PrivateKeyDer::Pkcs8(key) => SecretKey::from_pkcs8_der(key.secret_pkcs8_der()).ok(),
            PrivateKeyDer::Sec1(key) => SecretKey::from_sec1_der(key.secret_sec1_der()).ok(),
            _ => None,
        };
        self.fallback
            .load_private_key(private_key_der)
            .or_else(|error| Ok(Arc::new(P521Key(secret_key.ok_or(error)?.into())) as _))
    }
}

#[derive(Clone, Debug)]
struct P521Key(p521::ecdsa::SigningKey);

impl SigningKey for P521Key {
    fn choose_scheme(&self, offered_schemes: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered_schemes.contains(&P521_SIGNATURE_SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(public_key_to_spki(&alg_id::ECDSA_P521, self.0.verifying_key().to_sec1_point(false)))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature: Signature =
            self.0.try_sign(message).map_err(|error| Error::General(error.to_string()))?;
        Ok(signature.to_der().as_bytes().into())
    }

    fn scheme(&self) -> SignatureScheme {
        P521_SIGNATURE_SCHEME
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// OpenSSL signs a TLS 1.2 handshake with the first offered ECDSA scheme, regardless of its key's curve.
    #[test]
    fn every_ecdsa_scheme_can_verify_a_p521_key() {
        let mapping = create_crypto_provider().signature_verification_algorithms.mapping;
        for (scheme, signature_id) in [
            (SignatureScheme::ECDSA_NISTP256_SHA256, alg_id::ECDSA_SHA256),
            (SignatureScheme::ECDSA_NISTP384_SHA384, alg_id::ECDSA_SHA384),
            (P521_SIGNATURE_SCHEME, alg_id::ECDSA_SHA512),
        ] {
            let (_, algorithms) =
                mapping.iter().find(|(offered_scheme, _)| *offered_scheme == scheme).unwrap();
            let last_algorithm = algorithms.last().unwrap();
            assert_eq!(
                (last_algorithm.public_key_alg_id(), last_algorithm.signature_alg_id()),
                (alg_id::ECDSA_P521, signature_id)
            );
        }
    }
}
