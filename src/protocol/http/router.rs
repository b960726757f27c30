//! Routes each request, authenticates it, and calls its handler.

use std::ops::ControlFlow::{self, Break, Continue};

use hyper::body::Body as _;
use hyper::header::{ALLOW, AUTHORIZATION, CONNECTION, HeaderValue};
use hyper::{Method, StatusCode};

use super::browser_security::{self, ContentTrust};
use super::error::HttpError;
use super::forwarding::{PeerRequest, get_hop_count};
use super::session::HttpSession;
use super::{HttpRequest, HttpResponse, HttpResult, HttpState, body, caches, inspect, metrics, proxy};

const HTML_CONTENT_TYPE: &str = "text/html; charset=utf-8";
const JAVASCRIPT_CONTENT_TYPE: &str = "text/javascript; charset=utf-8";
/// The path, content type and content of each embedded file.
const STATIC_FILES: [(&str, &str, &str); 9] = [
    ("/", HTML_CONTENT_TYPE, include_str!("assets/dashboard.html")),
    ("/docs", HTML_CONTENT_TYPE, include_str!("assets/docs.html")),
    ("/openapi.json", "application/json", include_str!("assets/openapi.json")),
    ("/assets/charts.js", JAVASCRIPT_CONTENT_TYPE, include_str!("assets/charts.js")),
    ("/assets/dashboard.js", JAVASCRIPT_CONTENT_TYPE, include_str!("assets/dashboard.js")),
    ("/assets/docs.js", JAVASCRIPT_CONTENT_TYPE, include_str!("assets/docs.js")),
    ("/assets/page.js", JAVASCRIPT_CONTENT_TYPE, include_str!("assets/page.js")),
    ("/assets/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/assets/logo.svg", "image/svg+xml", include_str!("assets/logo.svg")),
];

/// A parsed request path. Cache names and keys are still percent-encoded.
#[derive(Clone, Copy)]
enum HttpRoute<'a> {
    Entry { cache: &'a str, key: &'a str },
    Cache(&'a str),
    CacheList,
    Page(&'a proxy::OriginClient),
    InspectKey,
    Metrics,
    Stats,
    Health,
    StaticFile { content_type: &'static str, text: &'static str },
}

impl<'a> HttpRoute<'a> {
    fn from_path(state: &'a HttpState, path: &'a str) -> Result<Self, HttpError> {
        if let Some(path_suffix) = path.strip_prefix("/caches/") {
            return Ok(path_suffix
                .split_once('/')
                .map_or(Self::Cache(path_suffix), |(cache, key)| Self::Entry { cache, key }));
        }
        if path.starts_with("/pages/") {
            return state
                .origin
                .as_ref()
                .map(Self::Page)
                .ok_or(HttpError::not_found("the server was started without --origin"));
        }
        match path {
            "/caches" => Ok(Self::CacheList),
            "/keys" => Ok(Self::InspectKey),
            "/metrics" => Ok(Self::Metrics),
            "/stats" => Ok(Self::Stats),
            "/healthz" => Ok(Self::Health),
            _ => {
                let static_file = STATIC_FILES.iter().find(|(file_path, ..)| *file_path == path);
                let &(_, content_type, text) =
                    static_file.ok_or(HttpError::not_found("unknown path; see /docs"))?;
                Ok(Self::StaticFile { content_type, text })
            }
        }
    }

    fn get_allowed_methods(self) -> &'static str {
        match self {
            Self::Entry { .. } => "GET, HEAD, PUT, DELETE, OPTIONS",
            Self::Cache(_) | Self::Page(_) => "GET, HEAD, DELETE, OPTIONS",
            _ => "GET, HEAD, OPTIONS",
        }
    }
}

pub async fn handle_request(
    state: &HttpState,
    http_session: &mut HttpSession,
    request: HttpRequest,
) -> HttpResponse {
    let uri = request.uri().clone();
    let has_body = !request.body().is_end_stream();
    let (result, trust) = match HttpRoute::from_path(state, uri.path()) {
        Ok(route @ HttpRoute::StaticFile { .. }) => {
            (dispatch_route(state, http_session, route, request).await, ContentTrust::Trusted)
        }
        Ok(route) => (dispatch_route(state, http_session, route, request).await, ContentTrust::Untrusted),
        Err(error) => (Err(error), ContentTrust::Untrusted),
    };
    let mut response = result.unwrap_or_else(HttpError::into_response);
    // hyper closes a connection whose request body is unread, without telling the client. Preconditions are checked
    // after the body is read.
    if has_body && !response.status().is_success() && response.status() != StatusCode::PRECONDITION_FAILED {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    browser_security::add_security_headers(response.headers_mut(), trust);
    response
}

/// Rarely used handlers are boxed, because every connection's future is as large as its largest unboxed handler.
async fn dispatch_route(
    state: &HttpState,
    http_session: &mut HttpSession,
    route: HttpRoute<'_>,
    mut request: HttpRequest,
) -> HttpResult {
    let method = request.method().clone();
    let allowed_methods = HeaderValue::from_static(route.get_allowed_methods());
    if method == Method::OPTIONS {
        let mut response = body::build_empty_response(StatusCode::NO_CONTENT);
        response.headers_mut().insert(ALLOW, allowed_methods);
        return Ok(response);
    }
    if !route.get_allowed_methods().split(", ").any(|allowed_method| method == allowed_method) {
        let message = format!("this path allows only {}", route.get_allowed_methods());
        return Err(HttpError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
            .with_header(ALLOW, allowed_methods));
    }
    let authorization =
        state.peer_client.as_ref().and_then(|_| request.headers().get(AUTHORIZATION).cloned());
    match route {
        HttpRoute::Health => {}
        // Static files contain no cache data, but a browser should prompt for the password on page load.
        HttpRoute::StaticFile { content_type, .. } if content_type != HTML_CONTENT_TYPE => {}
        HttpRoute::StaticFile { .. } => {
            http_session.authenticate_request(request.headers().get(AUTHORIZATION)).await?
        }
        _ => authorize_request(state, http_session, route, &mut request).await?,
    }
    if let Some(peer_client) = &state.peer_client
        && let Some(cluster) = &http_session.get_server().cluster
    {
        match Box::pin(forward_to_peers(PeerRequest { peer_client, cluster, authorization }, route, request))
            .await?
        {
            Break(response) => return Ok(response),
            Continue(local_request) => request = local_request,
        }
    }
    match (route, method) {
        (HttpRoute::Entry { cache, key }, Method::PUT) => {
            Box::pin(caches::handle_put_entry(http_session, caches::build_cache_key(cache, key)?, request))
                .await
        }
        (HttpRoute::Entry { cache, key }, Method::DELETE) => {
            Box::pin(caches::handle_delete_entry(http_session, caches::build_cache_key(cache, key)?, request))
                .await
        }
        (HttpRoute::Entry { cache, key }, _) => {
            caches::handle_get_entry(http_session, caches::build_cache_key(cache, key)?, request).await
        }
        (HttpRoute::Cache(cache), Method::DELETE) => {
            Box::pin(caches::handle_clear_cache(http_session, cache, request)).await
        }
        (HttpRoute::Cache(cache), _) => {
            Box::pin(caches::handle_list_keys(http_session, cache, request)).await
        }
        (HttpRoute::CacheList, _) => Box::pin(caches::handle_list_caches(http_session)).await,
        (HttpRoute::Page(_), Method::DELETE) => {
            Box::pin(proxy::handle_purge_page(http_session, request)).await
        }
        (HttpRoute::Page(origin), _) => proxy::handle_get_page(http_session, origin, request).await,
        (HttpRoute::InspectKey, _) => Box::pin(inspect::handle_inspect_key(http_session, request)).await,
        (HttpRoute::Metrics, _) => Box::pin(metrics::handle_metrics(http_session)).await,
        (HttpRoute::Stats, _) => Box::pin(metrics::handle_stats(http_session)).await,
        (HttpRoute::StaticFile { content_type, text }, _) => {
            Ok(body::build_uncached_response(content_type, text))
        }
        (HttpRoute::Health, _) if !http_session.get_server().is_serving() => {
            Err(HttpError::unavailable("node has no valid cluster lease"))
        }
        (HttpRoute::Health, _) => Ok(body::build_uncached_response("text/plain", "ok\n")),
    }
}

/// Returns `Break` with the response from other nodes, or `Continue` with `request` if it is served locally.
async fn forward_to_peers(
    peer_request: PeerRequest<'_>,
    route: HttpRoute<'_>,
    request: HttpRequest,
) -> Result<ControlFlow<HttpResponse, HttpRequest>, HttpError> {
    let is_first_hop = get_hop_count(&request) == 0;
    let key = match route {
        HttpRoute::Entry { cache, key } => caches::build_cache_key(cache, key)?,
        HttpRoute::InspectKey => inspect::parse_key_parameter(&request)?.into_bytes(),
        HttpRoute::CacheList if is_first_hop => return peer_request.list_caches().await.map(Break),
        HttpRoute::Cache(_) if is_first_hop && request.method() == Method::DELETE => {
            return peer_request.clear_cache(request).await.map(Break);
        }
        HttpRoute::Cache(_) if is_first_hop => return peer_request.list_keys(request).await.map(Break),
        _ => return Ok(Continue(request)),
    };
    match peer_request.find_remote_owner(&key).await {
        Some(owner) => peer_request.forward_request(&key, owner, request).await.map(Break),
        None => Ok(Continue(request)),
    }
}

/// Removes this server's credentials from `request`, so that they are not forwarded to the origin.
async fn authorize_request(
    state: &HttpState,
    http_session: &mut HttpSession,
    route: HttpRoute<'_>,
    request: &mut HttpRequest,
) -> Result<(), HttpError> {
    browser_security::reject_cross_site_request(request.headers())?;
    if http_session.get_server().users.allows_passwordless_login() {
        browser_security::reject_unknown_host(request.headers(), &state.allowed_hosts)?;
    }
    let is_for_origin = matches!(route, HttpRoute::Page(_))
        && proxy::has_origin_credentials(http_session.get_server(), request.headers());
    let credentials = if is_for_origin { None } else { request.headers_mut().remove(AUTHORIZATION) };
    http_session.authenticate_request(credentials.as_ref()).await
}
