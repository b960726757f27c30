//! Protects against cross-site requests, DNS rebinding, and scripts in stored pages.

use std::net::IpAddr;

use hyper::header::*;
use hyper::http::uri::Authority;

use super::error::HttpError;
use crate::command::truncate_for_message;

const SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
const RESOURCE_POLICY: HeaderName = HeaderName::from_static("cross-origin-resource-policy");

/// Selects the Content-Security-Policy of a response.
#[derive(Clone, Copy)]
pub enum ContentTrust {
    /// A page embedded in the server.
    Trusted,
    Untrusted,
}

/// Rejects a cross-site request by `Sec-Fetch-Site` and `Origin` in `request_headers`, which a page cannot forge.
pub fn reject_cross_site_request(request_headers: &HeaderMap) -> Result<(), HttpError> {
    let matches_host = |origin: &HeaderValue| {
        let host = origin.to_str().ok().and_then(|origin| origin.split_once("://")).map(|(_, host)| host);
        host.zip(request_headers.get(HOST))
            .is_some_and(|(host, request_host)| host.as_bytes().eq_ignore_ascii_case(request_host.as_bytes()))
    };
    let is_same_origin = match request_headers.get(SEC_FETCH_SITE) {
        Some(fetch_site) => fetch_site == "same-origin" || fetch_site == "none",
        None => request_headers.get(ORIGIN).is_none_or(matches_host),
    };
    if is_same_origin {
        Ok(())
    } else {
        Err(HttpError::forbidden("a page on another site may not use this cache"))
    }
}

/// Rejects a `Host` that could result from DNS rebinding, which makes another site's pages same-origin.
/// Such pages have no password, so only a passwordless server needs this check. IP addresses, dotless
/// names and `.localhost` names are always allowed, because no site can register them.
pub fn reject_unknown_host(request_headers: &HeaderMap, allowed_hosts: &[String]) -> Result<(), HttpError> {
    let Some(host_header) = request_headers.get(HOST) else { return Ok(()) };
    let is_allowed = Authority::try_from(host_header.as_bytes()).is_ok_and(|authority| {
        let host_name = authority.host();
        !host_name.contains('.')
            || host_name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || host_name.ends_with(".localhost")
            || allowed_hosts
                .iter()
                .any(|allowed_host| allowed_host == "*" || allowed_host.eq_ignore_ascii_case(host_name))
    });
    if is_allowed {
        return Ok(());
    }
    Err(HttpError::forbidden(format!(
        "Host '{}' is not allowed; add it to --http-hosts or set a password",
        truncate_for_message(host_header.as_bytes())
    )))
}

/// Adds the security headers for `trust`. Sandboxed HTML runs no scripts, submits no forms and has an opaque origin.
pub fn add_security_headers(response_headers: &mut HeaderMap, trust: ContentTrust) {
    let policy = match trust {
        ContentTrust::Trusted => {
            "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        }
        ContentTrust::Untrusted => "sandbox",
    };
    response_headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static(policy));
    response_headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response_headers.insert(RESOURCE_POLICY, HeaderValue::from_static("same-origin"));
}
