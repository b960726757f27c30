//! The HTTP client for the origin server.

use std::io;
use std::num::NonZero;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::header::HeaderMap;
use hyper::{StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use lru::LruCache;
use parking_lot::Mutex;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use xxhash_rust::xxh3::xxh3_64;

use crate::config::OriginUrl;
use crate::memory::KIB;
use crate::protocol::http::error::HttpError;
use crate::tls::create_crypto_provider;

const MAX_IDLE_CONNECTIONS: usize = 32;
/// Shorter than common keep-alive timeouts, so that few requests race with the origin closing a connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_HEADER_BYTES: usize = 32 * KIB;
const MAX_UNCACHEABLE_KEYS: NonZero<usize> = NonZero::new(4096).unwrap();

pub struct OriginClient {
    url: OriginUrl,
    client: Client<HttpsConnector<HttpConnector>, Empty<Bytes>>,
    /// The hashes of keys whose latest response was uncacheable. Requests for them are not coalesced.
    uncacheable_keys: Mutex<LruCache<u64, ()>>,
}

impl OriginClient {
    pub fn new(url: OriginUrl) -> io::Result<Self> {
        let connector = if url.is_https() {
            HttpsConnectorBuilder::new().with_provider_and_native_roots(create_crypto_provider()).map_err(
                |error| {
                    io::Error::other(format!(
                        "no CA certificates found for the origin; set SSL_CERT_FILE ({error})"
                    ))
                },
            )?
        } else {
            let tls_builder = ClientConfig::builder_with_provider(create_crypto_provider())
                .with_safe_default_protocol_versions();
            let tls_builder =
                tls_builder.map_err(io::Error::other)?.with_root_certificates(RootCertStore::empty());
            HttpsConnectorBuilder::new().with_tls_config(tls_builder.with_no_client_auth())
        };
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .http1_max_buf_size(MAX_HEADER_BYTES)
            .build(connector.https_or_http().enable_http1().build());
        Ok(Self { url, client, uncacheable_keys: Mutex::new(LruCache::new(MAX_UNCACHEABLE_KEYS)) })
    }

    /// Fetches `target` from the origin. `target` starts with a slash, so it cannot change the host.
    pub async fn send_get_request(
        &self,
        target: &str,
        headers: HeaderMap,
        timeout: Duration,
    ) -> Result<hyper::Response<Incoming>, HttpError> {
        let uri = Uri::try_from(format!("{}{target}", self.url))
            .map_err(|_| HttpError::bad_request("the path is not a valid URL"))?;
        let mut request = hyper::Request::new(Empty::new());
        *request.uri_mut() = uri;
        *request.headers_mut() = headers;
        let response = tokio::time::timeout(timeout, self.client.request(request))
            .await
            .map_err(|_| build_timeout_error())?;
        response.map_err(|error| {
            let causes =
                std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            build_bad_gateway_error(&causes.last().map(ToString::to_string).unwrap_or_default())
        })
    }

    pub fn is_uncacheable(&self, key: &[u8]) -> bool {
        self.uncacheable_keys.lock().contains(&xxh3_64(key))
    }

    pub fn record_cacheability(&self, key: &[u8], is_cacheable: bool) {
        let mut uncacheable_keys = self.uncacheable_keys.lock();
        let _ = if is_cacheable {
            uncacheable_keys.pop(&xxh3_64(key))
        } else {
            uncacheable_keys.put(xxh3_64(key), ())
        };
    }
}

pub fn build_timeout_error() -> HttpError {
    HttpError::new(
        StatusCode::GATEWAY_TIMEOUT,
        "origin_too_slow",
        "the origin did not respond within 'origin-timeout'",
    )
}

pub fn build_bad_gateway_error(cause: &str) -> HttpError {
    HttpError::new(StatusCode::BAD_GATEWAY, "origin_failed", format!("the origin failed: {cause}"))
}
