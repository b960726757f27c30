//! The read-through cache: `/pages/{path}` serves the origin's `/{path}`, cached under `pages::/{path}`.
//!
//! For a page that varies by request headers, that key holds only a *vary marker*. The marker lists the
//! headers and has a random salt that is hashed into each variant's key, so deleting it purges all variants.
//! A request with a keyed header, such as `X-Api-Key`, always selects a variant; a page stored under the
//! base key then acts as the vary marker.

mod cache_policy;
mod fetch;
mod origin;

use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{AGE, AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use tokio::time::{Instant, timeout_at};

pub use origin::OriginClient;

use super::entry::{self, HttpEntry, HttpMetadata};
use super::error::HttpError;
use super::session::{HttpCredentials, HttpSession};
use super::{HttpRequest, HttpResult, body, caches, conditions};
use crate::command::{AclMode, CommandContext, CommandResult, ServerState};
use crate::notify::{AcquireResult, LeaseOwner, LeaseWaiter};
use crate::resp::OwnedArgs;
use fetch::{OriginFetch, PageLease};

const KEY_PREFIX: &str = "pages::";
const X_CACHE: HeaderName = HeaderName::from_static("x-cache");
/// Marks an entry whose key covers the request's keyed headers. Entries from 0.1.0 lack it, and can be
/// specific to one client. An origin cannot forge it, because `proxy-` headers are never stored.
const KEYED_MARKER: HeaderName = HeaderName::from_static("proxy-larder-keyed");
/// The value of `HttpMetadata::status` that identifies a vary marker.
const VARY_MARKER_STATUS: u16 = 1;
/// A lease normally ends with its fetch. This limit applies only if the origin sends the page very slowly.
const LEASE_TTL_MS: u64 = 10 * 60 * 1000;

/// The result of a cache lookup.
enum PageLookup {
    Hit(HttpEntry),
    VaryMarker(HttpMetadata),
    /// A miss; this request must fetch the page.
    LeaseAcquired(PageLease),
    /// A miss; another request is fetching the page.
    FetchInProgress(LeaseWaiter),
}

/// Returns true if `Authorization` is meant for the origin, which requires that this server has no credentials.
pub fn has_origin_credentials(server: &ServerState, request_headers: &HeaderMap) -> bool {
    request_headers.get(AUTHORIZATION).is_some_and(|header| {
        server.users.allows_passwordless_login()
            && server.users.list_usernames().len() == 1
            && HttpCredentials::from_basic_header(header)
                .is_none_or(|credentials| credentials.username != b"default")
    })
}

/// Returns the path and query to request from the origin, and their cache key.
fn parse_origin_target(request: &HttpRequest) -> Result<(&str, Vec<u8>), HttpError> {
    let uri = request.uri();
    let path = percent_decode_str(uri.path()).decode_utf8_lossy();
    // Prevent traversal out of the `--origin` base path, however the origin parses separators.
    if path.split(['/', '\\', ';']).any(|segment| segment == "..") {
        return Err(HttpError::bad_request("a page's path must not contain '..'"));
    }
    let target =
        &uri.path_and_query().map_or(uri.path(), |path_and_query| path_and_query.as_str())["/pages".len()..];
    Ok((target, caches::check_key_length([KEY_PREFIX, target].concat().into())?))
}

pub async fn handle_purge_page(http_session: &mut HttpSession, request: HttpRequest) -> HttpResult {
    let key_existed =
        caches::delete_conditionally(http_session, &parse_origin_target(&request)?.1, &HeaderMap::new())
            .await?;
    key_existed
        .then(|| body::build_empty_response(StatusCode::NO_CONTENT))
        .ok_or(HttpError::not_found("the page is not in the cache"))
}

pub async fn handle_get_page(
    http_session: &mut HttpSession,
    origin: &OriginClient,
    request: HttpRequest,
) -> HttpResult {
    let request_headers = request.headers();
    let (target, base_key) = parse_origin_target(&request)?;
    let arguments = OwnedArgs::from_iter([&b"GET"[..], &base_key]);
    let is_private = cache_policy::is_private_request(request_headers);
    let forwarded_headers = if is_private {
        cache_policy::filter_request_headers(request_headers)
    } else {
        cache_policy::select_shared_fetch_headers(request_headers)
    };
    let mut waiting_since = None;
    let lease = loop {
        // Read permission on the page's key also covers its variants and the fetch.
        let look_up_base_key = |context: &mut CommandContext| {
            if is_private {
                Ok(None)
            } else {
                look_up_page(context, None, request_headers, &forwarded_headers).map(Some)
            }
        };
        let lookup = match http_session
            .run_with_handler(AclMode::Enforce, arguments.as_args(), look_up_base_key)
            .await?
        {
            Some(PageLookup::VaryMarker(vary_marker)) => {
                let arguments = OwnedArgs::from_iter([
                    &b"GET"[..],
                    &build_variant_key(&base_key, &vary_marker, &forwarded_headers),
                ]);
                Some(
                    http_session
                        .run_with_handler(AclMode::Bypass, arguments.as_args(), |context| {
                            look_up_page(context, Some(&vary_marker), request_headers, &forwarded_headers)
                        })
                        .await?,
                )
            }
            lookup => lookup,
        };
        let should_coalesce = || !origin.is_uncacheable(&base_key);
        match lookup {
            Some(PageLookup::Hit(page)) => {
                return build_page_response(http_session.get_server(), request_headers, page, "HIT");
            }
            // Requests that have already waited for an unresponsive origin fail, instead of each retrying it.
            Some(_)
                if waiting_since.is_some_and(|since: Instant| {
                    since.elapsed() > get_origin_timeout(http_session) * 9 / 10
                }) && should_coalesce() =>
            {
                return Err(origin::build_timeout_error());
            }
            Some(PageLookup::LeaseAcquired(lease)) => break Some(lease),
            Some(PageLookup::FetchInProgress(mut lease_waiter)) if should_coalesce() => {
                let deadline =
                    *waiting_since.get_or_insert_with(Instant::now) + get_origin_timeout(http_session);
                Box::pin(timeout_at(deadline, lease_waiter.wait_for_release()))
                    .await
                    .map_err(|_| origin::build_timeout_error())?;
            }
            _ => break None,
        }
    };
    Box::pin(OriginFetch { http_session, origin, base_key, lease }.fetch_page(
        target,
        request_headers,
        forwarded_headers,
    ))
    .await
}

fn get_origin_timeout(http_session: &HttpSession) -> Duration {
    Duration::from_secs(http_session.get_server().get_config().origin_timeout)
}

/// Looks up a page's base key, or a variant's key if `vary_marker` is set. On a miss, tries to acquire the lease.
fn look_up_page(
    context: &mut CommandContext,
    vary_marker: Option<&HttpMetadata>,
    request_headers: &HeaderMap,
    forwarded_headers: &HeaderMap,
) -> CommandResult<PageLookup> {
    let key = context.get_key(1);
    let now_ms = context.store.get_time_ms();
    let entry = entry::read_entry(context, key, entry::can_serve_gzip(request_headers))?;
    let selects_variant = |status| {
        status == VARY_MARKER_STATUS || cache_policy::list_keyed_headers(forwarded_headers).next().is_some()
    };
    match entry.filter(|entry| entry.metadata.headers.contains_key(KEYED_MARKER)) {
        Some(entry) if vary_marker.is_none() && selects_variant(entry.metadata.status) => {
            return Ok(PageLookup::VaryMarker(entry.metadata));
        }
        Some(entry) if entry.metadata.status > VARY_MARKER_STATUS => return Ok(PageLookup::Hit(entry)),
        // An entry without the marker, such as one that a client stored, will be replaced.
        _ => {}
    }
    let lease_owner = LeaseOwner::default();
    Ok(
        match context.server.events.acquire_lease(0, key.bytes(), &lease_owner, now_ms, now_ms + LEASE_TTL_MS)
        {
            AcquireResult::Contended(lease_waiter) => PageLookup::FetchInProgress(lease_waiter),
            AcquireResult::Granted { token } => {
                let vary_headers =
                    vary_marker.map(|vary_marker| cache_policy::parse_vary_headers(&vary_marker.headers));
                PageLookup::LeaseAcquired(PageLease {
                    key: key.bytes().into(),
                    token,
                    vary_headers,
                    _owner: lease_owner,
                })
            }
        },
    )
}

/// Returns the key of a variant. It contains a space, so it cannot collide with a page's base key.
fn build_variant_key(page_key: &[u8], vary_marker: &HttpMetadata, forwarded_headers: &HeaderMap) -> Vec<u8> {
    let variant_hash = cache_policy::hash_variant(
        vary_marker.etag_hash,
        &cache_policy::parse_vary_headers(&vary_marker.headers),
        forwarded_headers,
    );
    [page_key, b" ", variant_hash.as_bytes()].concat()
}

/// Returns true if `key` has the format of [`build_variant_key`]. A variant can be specific to one client,
/// so only `/pages/` serves it.
pub fn is_variant_key(key: &[u8]) -> bool {
    let target = key.strip_prefix(KEY_PREFIX.as_bytes());
    matches!(
        target.and_then(<[u8]>::split_last_chunk::<{ 2 * cache_policy::VARIANT_HASH_BYTES }>),
        Some(([b'/', .., b' '], hash)) if hash.iter().all(u8::is_ascii_hexdigit)
    )
}

fn build_page_response(
    server: &ServerState,
    request_headers: &HeaderMap,
    page: HttpEntry,
    cache_status: &'static str,
) -> HttpResult {
    let HttpEntry { metadata: HttpMetadata { created_at_ms, status, mut headers, .. }, body, coding, .. } =
        page;
    let clock = &server.store.clock;
    headers.remove(KEYED_MARKER);
    headers.insert(
        AGE,
        (clock.to_unix_ms(clock.get_time_ms()).saturating_sub(created_at_ms).max(0) / 1000).into(),
    );
    headers.insert(X_CACHE, HeaderValue::from_static(cache_status));
    if status == StatusCode::OK {
        return conditions::build_conditional_response(request_headers, headers, body, coding);
    }
    conditions::set_encoding_headers(&mut headers, coding);
    let status = StatusCode::from_u16(status)
        .map_err(|_| origin::build_bad_gateway_error(&format!("invalid status code {status}")))?;
    Ok(body::build_response(status, headers, body))
}
