//! Forwards requests to the cluster nodes that own their keys, so that any node can serve any key.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{AUTHORIZATION, CONNECTION, HOST, HeaderName, HeaderValue, TRANSFER_ENCODING};
use hyper::{Method, StatusCode};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::body::{self, ResponseBody};
use super::error::HttpError;
use super::{HttpRequest, HttpResult, headers};
use crate::cluster::{ClusterNode, ClusterState, compute_key_slot};
use crate::config::Config;
use crate::memory::{KIB, MIB};
use crate::tls::build_client_config;

/// Counts how often a request was forwarded. A forwarded whole-cache request covers only the local keys.
const HOPS_HEADER: HeaderName = HeaderName::from_static("larder-hops");
const MAX_HOPS: u8 = 3;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Shorter than the time after which the other node closes an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// A request with a body up to this size is buffered, and retried until the failover timeout.
const MAX_RETRY_BODY_BYTES: usize = 16 * KIB;
const RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_LISTING_BYTES: usize = 4 * MIB;
/// The low bits of a cursor hold the cursor within a shard; the high bits hold the shard number.
const CURSOR_BITS: u32 = 24;

type PeerRequestBody = Either<Incoming, Full<Bytes>>;

pub struct PeerClient {
    client: Client<HttpsConnector<HttpConnector>, PeerRequestBody>,
    scheme: &'static str,
}

/// The context for sending requests to other nodes with the original request's credentials.
pub struct PeerRequest<'a> {
    pub peer_client: &'a PeerClient,
    pub cluster: &'a ClusterState,
    pub authorization: Option<HeaderValue>,
}

impl PeerClient {
    pub fn new(config: &Config) -> io::Result<Self> {
        let mut tcp_connector = HttpConnector::new();
        tcp_connector.enforce_http(false);
        tcp_connector.set_nodelay(true);
        tcp_connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let tls_builder = HttpsConnectorBuilder::new()
            .with_tls_config(build_client_config(config).map_err(io::Error::other)?);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(tls_builder.https_or_http().enable_http1().wrap_connector(tcp_connector));
        Ok(Self { client, scheme: if config.is_http_tls_enabled() { "https" } else { "http" } })
    }
}

pub fn get_hop_count(request: &HttpRequest) -> u8 {
    request.headers().get(HOPS_HEADER).and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0)
}

impl PeerRequest<'_> {
    /// Returns the node that owns `key`, or `None` if this node owns it or its slot is unassigned.
    pub async fn find_remote_owner(&self, key: &[u8]) -> Option<ClusterNode> {
        let slot = compute_key_slot(key);
        self.cluster.wait_for_slot_unpaused(slot).await;
        let view = self.cluster.get_view();
        view.topology.find_slot_owner(slot).filter(|owner| owner.id != view.node_id).cloned()
    }

    pub async fn forward_request(&self, key: &[u8], owner: ClusterNode, request: HttpRequest) -> HttpResult {
        let hop_count = get_hop_count(&request);
        let target = request.uri().path_and_query().map(ToString::to_string);
        if hop_count >= MAX_HOPS {
            return Err(HttpError::unavailable(format!("slot {} is migrating", compute_key_slot(key))));
        }
        let target = target.unwrap_or_default();
        let response = match request.body().size_hint().exact() {
            Some(body_bytes) if body_bytes <= MAX_RETRY_BODY_BYTES as u64 => {
                self.send_with_retries(key, owner, &target, request).await?
            }
            _ => self.send_request(&owner, &target, hop_count, request.map(Either::Left)).await?,
        };
        let (mut head, upstream_body) = response.into_parts();
        head.headers.remove(CONNECTION);
        head.headers.remove(TRANSFER_ENCODING);
        Ok(body::build_response(
            head.status,
            head.headers,
            ResponseBody::from_upstream(Bytes::new(), upstream_body, REQUEST_TIMEOUT),
        ))
    }

    pub async fn list_caches(&self) -> HttpResult {
        let mut caches = BTreeMap::<String, Value>::new();
        let mut is_truncated = false;
        for primary in self.list_primaries()? {
            let listing = self.fetch_json(&primary, Method::GET, "/caches").await?;
            is_truncated |= listing["truncated"] == true;
            for cache in listing["caches"].as_array().into_iter().flatten() {
                let add_key_count = |merged_cache: &mut Value| {
                    merged_cache["keys"] =
                        (parse_json_count(&merged_cache["keys"]) + parse_json_count(&cache["keys"])).into()
                };
                caches
                    .entry(cache["url"].to_string())
                    .and_modify(add_key_count)
                    .or_insert_with(|| cache.clone());
            }
        }
        Ok(body::build_json_response(
            &json!({ "caches": caches.values().collect::<Vec<_>>(), "truncated": is_truncated }),
        ))
    }

    /// Returns one page of keys. Each page comes from a single shard.
    pub async fn list_keys(&self, request: HttpRequest) -> HttpResult {
        let [cursor, page_size] =
            headers::parse_numeric_query(request.uri(), [("cursor", 0..=1 << 53), ("count", 1..=u64::MAX)])?;
        let path = request.uri().path();
        let cursor = cursor.unwrap_or(0);
        let build_page_url = |cursor| {
            format!(
                "{path}?cursor={cursor}{}",
                page_size.map_or_default(|page_size| format!("&count={page_size}"))
            )
        };
        let mut remaining_primaries =
            self.list_primaries()?.into_iter().filter(|node| node.shard >= cursor >> CURSOR_BITS);
        let Some(primary) = remaining_primaries.next() else {
            return Ok(body::build_json_response(&json!({ "keys": [], "next": null })));
        };
        let shard_start_cursor = primary.shard << CURSOR_BITS;
        let mut page = self
            .fetch_json(&primary, Method::GET, &build_page_url(cursor.saturating_sub(shard_start_cursor)))
            .await?;
        let shard_cursor =
            page["next"].as_str().and_then(|next_url| next_url.split(['=', '&']).nth(1)?.parse::<u64>().ok());
        let next_cursor = shard_cursor
            .map(|shard_cursor| shard_start_cursor + shard_cursor)
            .or(remaining_primaries.next().map(|node| node.shard << CURSOR_BITS));
        page["next"] = next_cursor.map(build_page_url).into();
        Ok(body::build_json_response(&page))
    }

    /// Clears a cache on every primary. Fails if slots migrated meanwhile, because keys may have been missed.
    pub async fn clear_cache(&self, request: HttpRequest) -> HttpResult {
        headers::parse_numeric_query(request.uri(), [])?;
        let initial_topology = self.cluster.get_view().topology;
        let mut deleted_count = 0;
        for primary in self.list_primaries()? {
            deleted_count += parse_json_count(
                &self.fetch_json(&primary, Method::DELETE, request.uri().path()).await?["deleted"],
            );
        }
        if !initial_topology.moves.is_empty()
            || self.cluster.get_view().topology.epoch != initial_topology.epoch
        {
            return Err(HttpError::unavailable(
                "slots are migrating, so the cache may not be empty; clear it again",
            ));
        }
        Ok(body::build_json_response(&json!({ "deleted": deleted_count })))
    }

    /// Sends `request` to the current owner of `key`, which can be this node, retrying until the failover timeout.
    async fn send_with_retries(
        &self,
        key: &[u8],
        mut owner: ClusterNode,
        target: &str,
        request: HttpRequest,
    ) -> Result<hyper::Response<Incoming>, HttpError> {
        let hop_count = get_hop_count(&request);
        let (head, body) = request.into_parts();
        let body = timeout(REQUEST_TIMEOUT, body.collect()).await.ok().and_then(Result::ok);
        let body = Full::new(
            body.ok_or_else(|| HttpError::bad_request("the request body is incomplete"))?.to_bytes(),
        );
        let deadline = Instant::now() + self.cluster.get_failover_timeout();
        loop {
            let request = hyper::Request::from_parts(head.clone(), Either::Right(body.clone()));
            match self.send_request(&owner, target, hop_count, request).await {
                Err(_) if owner.http_port != 0 && Instant::now() < deadline => sleep(RETRY_DELAY).await,
                result => return result,
            }
            owner = self
                .cluster
                .get_view()
                .topology
                .find_slot_owner(compute_key_slot(key))
                .cloned()
                .unwrap_or(owner);
        }
    }

    /// Returns the primaries, sorted by shard number.
    fn list_primaries(&self) -> Result<Vec<ClusterNode>, HttpError> {
        let mut primaries: Vec<ClusterNode> =
            self.cluster.get_view().topology.iter_primaries().cloned().collect();
        primaries.sort_by_key(|node| node.shard);
        if primaries.is_empty() {
            Err(HttpError::unavailable("this node has not joined its cluster"))
        } else {
            Ok(primaries)
        }
    }

    async fn fetch_json(&self, node: &ClusterNode, method: Method, target: &str) -> Result<Value, HttpError> {
        let mut request = hyper::Request::new(Either::Right(Full::default()));
        *request.method_mut() = method;
        // The other node's own name might not be among its `http-hosts`.
        request.headers_mut().insert(HOST, HeaderValue::from_static("localhost"));
        let (head, body) = self.send_request(node, target, 0, request).await?.into_parts();
        let collected_body = timeout(REQUEST_TIMEOUT, Limited::new(body, MAX_LISTING_BYTES).collect())
            .await
            .ok()
            .and_then(Result::ok);
        let response_json = collected_body
            .and_then(|collected_body| serde_json::from_slice::<Value>(&collected_body.to_bytes()).ok());
        let response_json = response_json.filter(Value::is_object).ok_or_else(|| {
            HttpError::unavailable(format!(
                "truncated response from node {}:{}",
                node.bus.host, node.http_port
            ))
        })?;
        let get_message = || response_json["message"].as_str().unwrap_or_default().to_owned();
        match head.status {
            StatusCode::OK => Ok(response_json),
            StatusCode::BAD_REQUEST => Err(HttpError::bad_request(get_message())),
            StatusCode::UNAUTHORIZED => Err(HttpError::unauthorized(get_message())),
            StatusCode::FORBIDDEN => Err(HttpError::forbidden(get_message())),
            status => Err(HttpError::new(status, "unavailable", get_message())),
        }
    }

    async fn send_request(
        &self,
        node: &ClusterNode,
        target: &str,
        hop_count: u8,
        mut request: hyper::Request<PeerRequestBody>,
    ) -> Result<hyper::Response<Incoming>, HttpError> {
        let host =
            if node.bus.host.contains(':') { format!("[{}]", node.bus.host) } else { node.bus.host.clone() };
        let uri = format!("{}://{host}:{}{target}", self.peer_client.scheme, node.http_port).parse().ok();
        *request.uri_mut() = uri
            .filter(|_| node.http_port != 0)
            .ok_or_else(|| HttpError::unavailable(format!("node {host} has no http-port")))?;
        let headers = request.headers_mut();
        headers.remove(CONNECTION);
        headers.insert(HOPS_HEADER, u16::from(hop_count + 1).into());
        headers.extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        let response = tokio::select! {
            response = timeout(REQUEST_TIMEOUT, self.peer_client.client.request(request)) => response.ok().and_then(Result::ok),
            () = self.cluster.wait_for_node_removal(node) => None,
        };
        response.ok_or_else(|| {
            HttpError::unavailable(format!("no response from slot owner {host}:{}", node.http_port))
        })
    }
}

fn parse_json_count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}
