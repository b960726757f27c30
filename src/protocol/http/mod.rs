//! The HTTP front end: REST, a read-through page cache, metrics and a dashboard. See `docs/http.md`.
//!
//! `connection` runs hyper on a worker's runtime, and `router` authenticates each request and selects its
//! handler. Handlers access the store through an [`HttpSession`](session::HttpSession), which calls the
//! command dispatcher.

mod body;
mod body_reader;
mod browser_security;
mod caches;
mod conditions;
mod connection;
mod entry;
mod error;
mod forwarding;
mod headers;
mod inspect;
mod metrics;
mod proxy;
mod router;
mod session;

use std::io;
use std::sync::Arc;

pub use connection::{AcceptedConnection, serve_connection};

use crate::config::Config;

type HttpRequest = hyper::Request<hyper::body::Incoming>;
type HttpResponse = hyper::Response<body::ResponseBody>;
type HttpResult = Result<HttpResponse, error::HttpError>;

/// The state shared by all HTTP connections.
pub struct HttpState {
    /// `http-hosts`: the additional host names that a passwordless server accepts.
    allowed_hosts: Vec<String>,
    origin: Option<proxy::OriginClient>,
    /// Set in a cluster of several nodes.
    peer_client: Option<forwarding::PeerClient>,
    /// Each connection holds a clone, so the reference count tracks the number of connections.
    connection_counter: Arc<()>,
}

impl HttpState {
    pub fn new(config: &Config) -> io::Result<Arc<Self>> {
        let origin = config.origin.clone().map(proxy::OriginClient::new).transpose()?;
        let peer_client =
            (!config.cluster_etcd.is_empty()).then(|| forwarding::PeerClient::new(config)).transpose()?;
        Ok(Arc::new(Self {
            allowed_hosts: config.http_hosts.clone(),
            origin,
            peer_client,
            connection_counter: Arc::default(),
        }))
    }
}
