//! The shared-cache policy: which headers are forwarded, and which responses are cached, under which key and TTL.

use std::time::{Duration, SystemTime};

use http_cache_semantics::{CacheOptions, CachePolicy};
use hyper::StatusCode;
use hyper::header::*;
use ring::digest::{Context, SHA256};

use crate::protocol::http::headers::{self, find_cache_directive, iter_header_items};

const MAX_TTL: Duration = Duration::from_secs(u32::MAX as u64);
pub const VARIANT_HASH_BYTES: usize = 16;

/// Headers that apply to one connection. In every header list of this module, a name that ends in a dash is a prefix.
const HOP_BY_HOP_HEADERS: &[&str] = &[
    "connection",
    "keep-alive",
    "proxy-",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "content-length",
];
#[rustfmt::skip]
const BLOCKED_REQUEST_HEADERS: &[&str] = &[
    // The fetch requests the complete, unencoded page, so that it is valid for every client.
    "accept-encoding", "cache-control", "content-", "expect", "if-", "pragma", "range",
    // Forwarding the following headers would allow cache poisoning.
    "host", "forwarded", "x-forwarded-", "x-host", "x-http-", "x-method-", "x-original-", "x-real-ip", "x-rewrite-",
];
/// Per-client headers that can identify a user. A cacheable fetch omits them.
const PER_CLIENT_HEADERS: &[&str] = &["baggage", "correlation-context", "origin", "referer"];
/// Headers that identify one request, and do not select its content.
#[rustfmt::skip]
const TRACING_HEADERS: &[&str] = &[
    "b3", "cf-ray", "newrelic", "request-id", "sentry-trace", "traceparent", "tracestate", "uber-trace-id",
    "x-amz-cf-id", "x-amzn-trace-id", "x-b3-", "x-cloud-trace-context", "x-correlation-id", "x-datadog-",
    "x-request-id", "x-request-start", "x-trace-id",
];
/// Headers that describe a browser, not its user. They select a variant only if `Vary` lists them.
#[rustfmt::skip]
const BROWSER_HEADERS: &[&str] = &[
    "accept-charset", "accept-language", "dnt", "priority", "purpose", "save-data", "sec-ch-", "sec-fetch-",
    "sec-gpc", "sec-purpose", "upgrade-insecure-requests", "user-agent",
];
/// Headers that a browser would apply to this server's origin.
const BLOCKED_RESPONSE_HEADERS: &[&str] =
    &["access-control-", "alt-svc", "clear-site-data", "strict-transport-security", "timing-allow-origin"];

fn is_header_listed(name: &HeaderName, header_names: &[&str]) -> bool {
    // Some servers read an underscore as a dash.
    matches_header_list(&name.as_str().replace('_', "-"), header_names)
}

fn matches_header_list(name: &str, header_names: &[&str]) -> bool {
    header_names.iter().any(|&listed_name| {
        name == listed_name || (listed_name.ends_with('-') && name.starts_with(listed_name))
    })
}

fn filter_headers(headers: &HeaderMap, blocked_names: &[&str]) -> HeaderMap {
    let is_hop_by_hop = |name: &HeaderName| {
        iter_header_items(headers, CONNECTION).any(|item| item.eq_ignore_ascii_case(name.as_ref()))
    };
    let is_forwarded = |name| {
        !is_header_listed(name, HOP_BY_HOP_HEADERS)
            && !is_header_listed(name, blocked_names)
            && !is_hop_by_hop(name)
    };
    headers
        .iter()
        .filter(|(name, _)| is_forwarded(name))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

pub fn filter_request_headers(request_headers: &HeaderMap) -> HeaderMap {
    filter_headers(request_headers, BLOCKED_REQUEST_HEADERS)
}

/// Returns the headers for a fetch whose response can be served to other requests.
pub fn select_shared_fetch_headers(request_headers: &HeaderMap) -> HeaderMap {
    filter_headers(&filter_request_headers(request_headers), PER_CLIENT_HEADERS)
}

/// Returns `response_headers` without the tracing ids that the origin echoed, which belong to one request.
pub fn remove_tracing_headers(response_headers: &HeaderMap) -> HeaderMap {
    filter_headers(response_headers, TRACING_HEADERS)
}

/// Returns the names in `forwarded_headers` that are part of the cache key regardless of `Vary`: all
/// except browser and tracing headers.
pub fn list_keyed_headers(forwarded_headers: &HeaderMap) -> impl Iterator<Item = &HeaderName> {
    forwarded_headers.keys().filter(move |&name| {
        let is_excluded = matches_header_list(name.as_str(), BROWSER_HEADERS)
            || matches_header_list(name.as_str(), TRACING_HEADERS)
            || (name == ACCEPT && has_browser_accept_header(forwarded_headers));
        !is_excluded
    })
}

/// Returns true if `Accept` is like a browser's. An API client that prefers another type, such as JSON, may get another
/// response even if it also accepts `*/*`.
fn has_browser_accept_header(forwarded_headers: &HeaderMap) -> bool {
    let Some(first_media_range) = iter_header_items(forwarded_headers, ACCEPT).next() else { return false };
    let is_browser_type = matches!(first_media_range, b"*/*" | b"text/html" | b"text/css")
        || (first_media_range.starts_with(b"image/") && !first_media_range.contains(&b';'));
    is_browser_type
        && iter_header_items(forwarded_headers, ACCEPT)
            .any(|media_range| media_range.starts_with(b"*/*") || media_range == b"text/html")
}

pub fn filter_response_headers(response_headers: &HeaderMap) -> HeaderMap {
    filter_headers(response_headers, BLOCKED_RESPONSE_HEADERS)
}

/// Returns true if a request with `request_headers` must bypass the cache, for both lookup and storage.
pub fn is_private_request(request_headers: &HeaderMap) -> bool {
    request_headers.contains_key(COOKIE)
        || request_headers.contains_key(AUTHORIZATION)
        || find_cache_directive(request_headers, "no-store").is_some()
}

pub struct ResponseFreshness {
    pub age: Duration,
    pub remaining_ttl: Duration,
}

/// Returns the age and remaining TTL of the response to a non-private request, or `None` if it is uncacheable.
pub fn compute_freshness(
    status: StatusCode,
    headers: &HeaderMap,
    default_ttl: Duration,
) -> Option<ResponseFreshness> {
    if headers.contains_key(SET_COOKIE) || iter_header_items(headers, VARY).any(|name| name == b"*") {
        return None;
    }
    let mut response = hyper::Response::new(());
    *response.status_mut() = status;
    *response.headers_mut() = headers.clone();
    // `http_cache_semantics` recognizes only lowercase directives, and skips non-ASCII lines.
    for (_, line) in
        response.headers_mut().iter_mut().filter(|(name, _)| [CACHE_CONTROL, PRAGMA].contains(name))
    {
        *line = headers::build_header_value(line.to_str().ok()?.to_ascii_lowercase());
    }
    let now = SystemTime::now();
    let build_policy = |response: &_| {
        CachePolicy::new_options(&hyper::Request::new(()), response, now, CacheOptions::default())
    };
    let mut policy = Some(build_policy(&response)).filter(CachePolicy::is_storable)?;

    let has_explicit_ttl =
        ["max-age", "s-maxage"].iter().any(|name| find_cache_directive(headers, name).is_some())
            || headers.contains_key(EXPIRES)
            || iter_header_items(headers, PRAGMA).any(|item| item.eq_ignore_ascii_case(b"no-cache"));
    if !has_explicit_ttl {
        response
            .headers_mut()
            .append(CACHE_CONTROL, headers::build_header_value(format!("max-age={}", default_ttl.as_secs())));
        policy = build_policy(&response);
    }
    let [age, remaining_ttl] =
        [policy.age(now), policy.time_to_live(now)].map(|duration| duration.min(MAX_TTL));
    (remaining_ttl.as_millis() > 0).then_some(ResponseFreshness { age, remaining_ttl })
}

/// Returns the request headers that `response_headers` vary by, except those that a cacheable fetch never sends.
pub fn parse_vary_headers(response_headers: &HeaderMap) -> Vec<HeaderName> {
    let names =
        iter_header_items(response_headers, VARY).filter_map(|name| HeaderName::from_bytes(name).ok());
    let is_sent = |name: &HeaderName| {
        !is_header_listed(name, BLOCKED_REQUEST_HEADERS)
            && !is_header_listed(name, PER_CLIENT_HEADERS)
            && name != COOKIE
            && name != AUTHORIZATION
    };
    // Some frameworks negotiate the language without sending `Vary`.
    names
        .filter(is_sent)
        .chain(response_headers.contains_key(CONTENT_LANGUAGE).then_some(ACCEPT_LANGUAGE))
        .collect()
}

/// Returns the hash of the variant that the keyed headers and `vary_names` select. It is collision-resistant,
/// and a guessed header value cannot be verified without `salt`.
pub fn hash_variant(salt: u64, vary_names: &[HeaderName], forwarded_headers: &HeaderMap) -> String {
    let mut names: Vec<_> = vary_names.iter().chain(list_keyed_headers(forwarded_headers)).collect();
    names.sort_unstable_by_key(|name| name.as_str());
    let mut hasher = Context::new(&SHA256);
    hasher.update(&salt.to_le_bytes());
    for name in names {
        hasher.update(name.as_ref());
        for value in forwarded_headers.get_all(name) {
            hasher.update(b"\r");
            hasher.update(value.as_bytes());
        }
        hasher.update(b"\n");
    }
    hex::encode(&hasher.finish().as_ref()[..VARIANT_HASH_BYTES])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_ttl_seconds(status: u16, header_pairs: &[(&'static str, &str)]) -> Option<u64> {
        let headers = header_pairs
            .iter()
            .map(|&(name, value)| {
                (HeaderName::from_static(name), HeaderValue::from_bytes(value.as_bytes()).unwrap())
            })
            .collect();
        compute_freshness(status.try_into().unwrap(), &headers, Duration::from_secs(60))
            .map(|freshness| freshness.remaining_ttl.as_secs())
    }

    #[test]
    fn ttl_comes_from_origin_headers_or_default() {
        let date = ("date", "Mon, 04 Jan 2027 10:00:00 GMT");
        assert_eq!(compute_ttl_seconds(200, &[]), Some(60));
        assert_eq!(
            compute_ttl_seconds(200, &[date, ("last-modified", "Mon, 05 Jan 2026 10:00:00 GMT")]),
            Some(60)
        );
        assert_eq!(compute_ttl_seconds(200, &[("cache-control", "Max-Age=30"), ("age", "10")]), Some(20));
        assert_eq!(compute_ttl_seconds(200, &[("cache-control", "max-age=30, s-maxage=5")]), Some(5));
        assert_eq!(
            compute_ttl_seconds(200, &[date, ("expires", "Mon, 04 Jan 2027 10:02:00 GMT")]),
            Some(120)
        );
        assert_eq!(
            compute_ttl_seconds(200, &[("cache-control", "max-age=18446744073709551615")]),
            Some(u32::MAX.into())
        );
        assert_eq!(compute_ttl_seconds(302, &[("cache-control", "max-age=9")]), Some(9));
    }

    #[test]
    fn private_or_invalid_responses_are_uncacheable() {
        for cache_control in
            ["private", "PRIVATE, max-age=9", "No-Store", "no-cache", "max-age=0", "private, x=\u{e9}"]
        {
            assert_eq!(
                compute_ttl_seconds(200, &[("cache-control", cache_control)]),
                None,
                "{cache_control}"
            );
        }
        assert_eq!(
            compute_ttl_seconds(200, &[("cache-control", "public, max-age=9"), ("set-cookie", "a=b")]),
            None
        );
        for line in
            [("vary", "Accept, *"), ("pragma", "No-Cache"), ("expires", "0"), ("age", "18446744073709551615")]
        {
            assert_eq!(compute_ttl_seconds(200, &[line]), None, "{line:?}");
        }
        assert_eq!([302, 401, 500, 206].map(|status| compute_ttl_seconds(status, &[])), [None; 4]);
    }
}
