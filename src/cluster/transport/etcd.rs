//! A client of etcd's JSON gateway, with the few calls that cluster membership needs.
//!
//! The gateway encodes keys and values as Base64 and 64-bit numbers as strings, and omits zero values.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::Dialer;
use crate::cluster::topology::{NodeAddress, NodeId, NodeStatus, Topology};
use crate::memory::MIB;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than other requests, because etcd checks the password with bcrypt.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: usize = 8 * MIB;
const MAX_ERROR_TEXT_CHARS: usize = 200;
/// The number of revisions that a compaction retains, and the minimum between two compactions.
const RETAINED_REVISIONS: i64 = 256;

/// Substrings of errors, each with the action that resolves the error.
const ERROR_HINTS: [(&str, &str); 4] = [
    (
        "CommonName",
        "with authentication enabled, etcd's gateway requires a client certificate without a CN; \
         set tls-client-cert-file and tls-client-key-file to one",
    ),
    (
        "received fatal alert",
        "etcd may require a client certificate that its CA signed for clientAuth; \
         set tls-client-cert-file and tls-client-key-file",
    ),
    ("page not found", "etcd's JSON gateway is disabled; set enable-grpc-gateway to true"),
    (
        "database space exceeded",
        "no failover or join is possible until etcd is below its quota; \
         run etcdctl compact, defrag and alarm disarm",
    ),
];

/// Every method fails with [`PermissionDenied`](io::ErrorKind::PermissionDenied) if etcd rejects the request in
/// a way that an immediate retry would not change.
pub struct EtcdClient {
    dialer: Dialer,
    /// Each address, and whether it uses TLS. The first is in use; a failure rotates the list.
    endpoints: Vec<(NodeAddress, bool)>,
    key_prefix: String,
    connection: Option<SendRequest<Full<Bytes>>>,
    auth_token: Option<String>,
    last_compaction_revision: i64,
}

/// The cluster's keys at one revision.
#[derive(Debug)]
pub struct EtcdSnapshot {
    pub statuses: BTreeMap<NodeId, NodeStatus>,
    /// False if `statuses` covers only the requested nodes.
    pub is_complete: bool,
    /// The modification revision of the topology, or 0 if etcd has none.
    pub revision: i64,
    /// `None` if etcd has none, or if `revision` is the one that the caller already has.
    pub topology: Option<Topology>,
}

impl EtcdClient {
    pub fn new(dialer: Dialer) -> io::Result<Self> {
        let endpoints = dialer.0.cluster_etcd.iter().map(|url| parse_endpoint(url)).collect::<Option<_>>();
        let endpoints =
            endpoints.ok_or_else(|| io::Error::other("cluster-etcd takes URLs like http://HOST:2379"))?;
        let key_prefix = format!("/larder/{}/", dialer.0.cluster_name.as_deref().unwrap_or_default());
        Ok(Self {
            dialer,
            endpoints,
            key_prefix,
            connection: None,
            auth_token: None,
            last_compaction_revision: 0,
        })
    }

    pub fn iter_addresses(&self) -> impl Iterator<Item = &NodeAddress> {
        self.endpoints.iter().map(|(address, _)| address)
    }

    /// Returns the lease's id and its TTL in seconds, which etcd raises to 1.5 election timeouts.
    pub async fn grant_lease(&mut self, ttl_seconds: u64) -> io::Result<(i64, u64)> {
        let response = self.call_api("lease/grant", json!({"TTL": ttl_seconds})).await?;
        Ok((parse_integer(&response["ID"]), parse_integer(&response["TTL"]).unsigned_abs()))
    }

    /// Returns false if the lease has expired.
    pub async fn renew_lease(&mut self, lease_id: i64) -> io::Result<bool> {
        let response = self.call_api("lease/keepalive", json!({"ID": lease_id.to_string()})).await?;
        Ok(parse_integer(&response["result"]["TTL"]) > 0)
    }

    pub async fn revoke_lease(&mut self, lease_id: i64) -> io::Result<()> {
        self.call_api("lease/revoke", json!({"ID": lease_id.to_string()})).await.map(drop)
    }

    pub async fn put_status(&mut self, node_id: &str, lease_id: i64, status: &NodeStatus) -> io::Result<()> {
        let key = self.encode_node_key(node_id);
        let request = json!({"key": key, "value": encode_json(status)?, "lease": lease_id.to_string()});
        self.call_api("kv/put", request).await.map(drop)
    }

    /// Reads only the statuses of `node_ids`, unless that list is empty or the topology has changed since
    /// `known_revision`. If every node read every status, etcd's load would be quadratic in the node count.
    pub async fn read_snapshot(
        &mut self,
        known_revision: i64,
        node_ids: &[NodeId],
    ) -> io::Result<EtcdSnapshot> {
        // `0` is the character after `/`.
        let all_statuses_request = json!({"request_range": {"key": self.encode_node_key(""), "range_end": self.encode_key("nodes0")}});
        let create_get_request = |key| json!({"request_range": {"key": key}});
        let status_requests = node_ids.iter().map(|id| create_get_request(self.encode_node_key(id)));
        let request = json!({
            "compare": [compare_revision(self.encode_key("topology"), known_revision)],
            "success": if node_ids.is_empty() { vec![all_statuses_request.clone()] } else { status_requests.collect() },
            "failure": [create_get_request(self.encode_key("topology")), all_statuses_request],
        });
        let response = self.call_api("kv/txn", request).await?;
        let is_unchanged = response["succeeded"] == true;
        let responses = response["responses"].as_array().into_iter().flatten();
        let mut ranges = responses.map(|range| &range["response_range"]["kvs"]);
        let topology = if is_unchanged { None } else { ranges.next().and_then(|entries| entries.get(0)) };
        let mut statuses = BTreeMap::new();
        for entry in ranges.filter_map(Value::as_array).flatten() {
            let key = String::from_utf8_lossy_owned(decode_bytes(&entry["key"])?);
            statuses.insert(key.rsplit('/').next().unwrap_or_default().into(), decode_json(&entry["value"])?);
        }
        let revision = match is_unchanged {
            true => known_revision,
            false => topology.map_or(0, |entry| parse_integer(&entry["mod_revision"])),
        };
        let topology = topology.map(|entry| decode_json(&entry["value"])).transpose()?;
        Ok(EtcdSnapshot { statuses, is_complete: node_ids.is_empty() || !is_unchanged, revision, topology })
    }

    /// Writes `topology` and returns true, unless the stored one has changed since `revision` or one of
    /// `removed_ids` has a status again.
    pub async fn write_topology(
        &mut self,
        revision: i64,
        removed_ids: &[NodeId],
        topology: &Topology,
    ) -> io::Result<bool> {
        let mut conditions = vec![compare_revision(self.encode_key("topology"), revision)];
        conditions.extend(removed_ids.iter().map(|id| compare_revision(self.encode_node_key(id), 0)));
        let put_request =
            json!({"request_put": {"key": self.encode_key("topology"), "value": encode_json(topology)?}});
        let response =
            self.call_api("kv/txn", json!({"compare": conditions, "success": [put_request]})).await?;
        let is_written = response["succeeded"] == true;
        let revision = parse_integer(&response["header"]["revision"]);
        if is_written && revision.abs_diff(self.last_compaction_revision) > RETAINED_REVISIONS.unsigned_abs()
        {
            self.last_compaction_revision = revision;
            // On its own connection, so that it cannot delay a lease renewal.
            let mut client = Self::new(self.dialer.clone())?;
            client.endpoints.clone_from(&self.endpoints);
            tokio::spawn(async move {
                if let Err(error) = client.compact_history(revision - RETAINED_REVISIONS).await {
                    tracing::debug!(%error, "skipped the compaction of etcd's history");
                }
            });
        }
        Ok(is_written)
    }

    /// Discards the history before `revision`, which etcd by default keeps until it reaches its quota.
    /// Compaction affects every key, so it is skipped if etcd has keys of another application.
    async fn compact_history(&mut self, revision: i64) -> io::Result<()> {
        for (start_key, end_key) in [("\0", "/larder/"), ("/larder0", "\0")] {
            let request = json!({"key": BASE64.encode(start_key), "range_end": BASE64.encode(end_key), "count_only": true});
            if parse_integer(&self.call_api("kv/range", request).await?["count"]) > 0 {
                return Err(io::Error::other("etcd has keys outside /larder/"));
            }
        }
        self.call_api("kv/compaction", json!({"revision": revision.to_string()})).await.map(drop)
    }

    fn encode_key(&self, key_suffix: &str) -> String {
        BASE64.encode(format!("{}{key_suffix}", self.key_prefix))
    }

    fn encode_node_key(&self, node_id: &str) -> String {
        self.encode_key(&format!("nodes/{node_id}"))
    }

    async fn call_api(&mut self, path: &str, request: Value) -> io::Result<Value> {
        let mut result = self.post_authenticated(path, &request).await;
        // A token expires, or a change of etcd's users invalidates it. Neither is a failure of etcd.
        if let Err(error) = &result
            && ["invalid auth token", "auth store is old"]
                .iter()
                .any(|pattern| error.to_string().contains(pattern))
        {
            self.auth_token = None;
            result = self.post_authenticated(path, &request).await;
        }
        result.map_err(|error| {
            let message = format!("etcd at {}: {}", self.endpoints[0].0, format_error(&error));
            self.connection = None;
            self.endpoints.rotate_left(1);
            if error.kind() == io::ErrorKind::PermissionDenied {
                self.auth_token = None;
            }
            io::Error::new(error.kind(), message)
        })
    }

    async fn post_authenticated(&mut self, path: &str, request: &Value) -> io::Result<Value> {
        let config = &self.dialer.0;
        if let (None, Some(user), Some(password)) =
            (&self.auth_token, &config.cluster_etcd_user, &config.cluster_etcd_password)
        {
            let credentials = json!({"name": user, "password": password.expose_secret()});
            let response =
                timeout(AUTHENTICATION_TIMEOUT, self.post_json("auth/authenticate", &credentials)).await??;
            self.auth_token = response["token"].as_str().map(String::from);
        }
        timeout(REQUEST_TIMEOUT, self.post_json(path, request)).await?
    }

    async fn post_json(&mut self, path: &str, body: &Value) -> io::Result<Value> {
        let (address, uses_tls) = &self.endpoints[0];
        let mut connection = match self.connection.take().filter(|connection| !connection.is_closed()) {
            Some(connection) => connection,
            None => {
                let stream = TokioIo::new(self.dialer.open_connection(address, *uses_tls).await?);
                let (connection, driver) = http1::handshake(stream).await.map_err(io::Error::other)?;
                tokio::spawn(driver);
                connection
            }
        };
        let mut request = Request::post(format!("/v3/{path}")).header(HOST, &address.host);
        if let Some(token) = &self.auth_token {
            request = request.header(AUTHORIZATION, token);
        }
        let request = request.body(Full::from(body.to_string())).map_err(io::Error::other)?;
        connection.ready().await.map_err(io::Error::other)?;
        let (response_parts, body) =
            connection.send_request(request).await.map_err(io::Error::other)?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(io::Error::other)?;
        let response = parse_response(response_parts.status, &body.to_bytes())?;
        self.connection = Some(connection);
        Ok(response)
    }
}

fn parse_response(status: StatusCode, body: &[u8]) -> io::Result<Value> {
    let response: Value = serde_json::from_slice(body).unwrap_or_default();
    // A streaming call, such as the lease renewal, reports its error inside a 200 response.
    if status.is_success() && response.is_object() && response["error"].is_null() {
        return Ok(response);
    }
    let body = String::from_utf8_lossy(body);
    let error_text = response["message"].as_str().or(response["error"]["message"].as_str()).unwrap_or(&body);
    let error_text: String = error_text.trim().chars().take(MAX_ERROR_TEXT_CHARS).collect();
    let error_kind = match status {
        StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            io::ErrorKind::PermissionDenied
        }
        _ => io::ErrorKind::Other,
    };
    Err(io::Error::new(error_kind, format!("{error_text:?} ({status})")))
}

/// Formats `error` with its sources, where hyper keeps a TLS alert, and with the matching hint.
fn format_error(error: &(dyn Error + 'static)) -> String {
    let error_chain = std::iter::successors(Some(error), |&error| error.source());
    let message = error_chain.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    match ERROR_HINTS.iter().find(|(pattern, _)| message.contains(pattern)) {
        Some((_, hint)) => format!("{message}; {hint}"),
        None => message,
    }
}

fn parse_endpoint(url: &str) -> Option<(NodeAddress, bool)> {
    let url: Uri = url.parse().ok()?;
    let uses_tls = match url.scheme_str() {
        None | Some("http") => false,
        Some("https") => true,
        Some(_) => return None,
    };
    let host = url.host()?.trim_matches(['[', ']']).into();
    Some((NodeAddress { host, port: url.port_u16().unwrap_or(2379) }, uses_tls))
}

/// A transaction condition on the modification revision of `key`, which is 0 if the key does not exist.
fn compare_revision(key: String, revision: i64) -> Value {
    json!({"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": revision.to_string()})
}

fn parse_integer(value: &Value) -> i64 {
    value.as_str().and_then(|digits| digits.parse().ok()).unwrap_or_default()
}

fn decode_bytes(value: &Value) -> io::Result<Vec<u8>> {
    BASE64.decode(value.as_str().unwrap_or_default()).map_err(io::Error::other)
}

fn encode_json(value: &impl Serialize) -> io::Result<String> {
    Ok(BASE64.encode(serde_json::to_vec(value)?))
}

fn decode_json<T: DeserializeOwned>(value: &Value) -> io::Result<T> {
    Ok(serde_json::from_slice(&decode_bytes(value)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_has_the_response_text_and_a_hint() {
        for (status, body, expected) in [
            (400, "CommonName of client sending a request\n", "tls-client-cert-file"),
            (404, "404 page not found\n", "enable-grpc-gateway"),
            (429, r#"{"message":"etcdserver: mvcc: database space exceeded"}"#, "alarm disarm"),
            (200, r#"{"error":{"message":"no leader"}}"#, r#""no leader" (200 OK)"#),
            (502, "two\nlines", r#""two\nlines" (502 Bad Gateway)"#),
        ] {
            let error = parse_response(StatusCode::from_u16(status).unwrap(), body.as_bytes()).unwrap_err();
            assert!(format_error(&error).contains(expected), "{error}");
            assert_eq!(error.kind() == io::ErrorKind::PermissionDenied, status == 400);
        }
    }
}
