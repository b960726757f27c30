//! Fetches a missing page from the origin, and stores it if it is cacheable.

use std::time::Duration;

use bytes::Bytes;
use hyper::header::{AGE, DATE, HeaderMap, HeaderName, HeaderValue, VARY};
use ring::rand::{SystemRandom, generate};

use super::origin::{self, OriginClient};
use super::{
    KEYED_MARKER, VARY_MARKER_STATUS, X_CACHE, build_page_response, build_variant_key, cache_policy,
    get_origin_timeout,
};
use crate::command::{AclMode, CommandContext};
use crate::memory::Quota;
use crate::notify::LeaseOwner;
use crate::protocol::http::HttpResult;
use crate::protocol::http::body::{self, ResponseBody};
use crate::protocol::http::body_reader::{BodyReadError, BodyReader};
use crate::protocol::http::entry::{ContentCoding, HttpEntry, HttpMetadata};
use crate::protocol::http::session::HttpSession;
use crate::resp::OwnedArgs;

/// The right to fill `key`, revoked if the key is purged or written. Dropping it wakes the waiting requests.
pub struct PageLease {
    pub key: Vec<u8>,
    pub token: u64,
    /// The header names in the vary marker, if `key` is a variant's key.
    pub vary_headers: Option<Vec<HeaderName>>,
    pub _owner: LeaseOwner,
}

pub struct OriginFetch<'a> {
    pub http_session: &'a mut HttpSession,
    pub origin: &'a OriginClient,
    /// The page's base key.
    pub base_key: Vec<u8>,
    /// Without a lease, the page is proxied but not cached.
    pub lease: Option<PageLease>,
}

impl OriginFetch<'_> {
    pub async fn fetch_page(
        mut self,
        target: &str,
        request_headers: &HeaderMap,
        forwarded_headers: HeaderMap,
    ) -> HttpResult {
        let timeout = get_origin_timeout(self.http_session);
        let (head, mut upstream_body) =
            self.origin.send_get_request(target, forwarded_headers.clone(), timeout).await?.into_parts();
        let headers = cache_policy::filter_response_headers(&head.headers);
        let mut buffered_prefix = Bytes::new();

        if let Some(lease) = self.lease.take() {
            let default_ttl = Duration::from_secs(self.http_session.get_server().get_config().origin_ttl);
            if let Some(freshness) = cache_policy::compute_freshness(head.status, &head.headers, default_ttl)
            {
                let metadata = self.build_metadata(head.status.as_u16(), &headers, freshness.age);
                let (key, vary_marker) = self.select_storage_key(&lease, &head.headers, &forwarded_headers);
                let mut page = BodyReader::new(self.http_session, &key);
                // A larger page is streamed to the client without being cached.
                let max_page_bytes =
                    self.http_session.get_server().store.budget.get_quota_bytes(Quota::ProxiedPage);
                match page.read_body(self.http_session, &mut upstream_body, max_page_bytes, timeout).await {
                    Ok(()) => {
                        let is_cached = self
                            .cache_page(&lease, &mut page, &metadata, vary_marker, freshness.remaining_ttl)
                            .await;
                        self.origin.record_cacheability(&self.base_key, is_cached);
                        let body = ResponseBody::Bytes(Bytes::from_owner(page));
                        let page =
                            HttpEntry { metadata, ttl_ms: None, body, coding: ContentCoding::Identity };
                        return build_page_response(
                            self.http_session.get_server(),
                            request_headers,
                            page,
                            "MISS",
                        );
                    }
                    Err(BodyReadError::TooLarge | BodyReadError::OutOfMemory) => {
                        buffered_prefix = Bytes::from_owner(page)
                    }
                    Err(BodyReadError::TimedOut) => return Err(origin::build_timeout_error()),
                    Err(BodyReadError::Malformed) => {
                        return Err(origin::build_bad_gateway_error("truncated response body"));
                    }
                }
            }
            self.origin.record_cacheability(&self.base_key, false);
        }
        let mut response = body::build_response(
            head.status,
            headers,
            ResponseBody::from_upstream(buffered_prefix, upstream_body, timeout),
        );
        response.headers_mut().insert(X_CACHE, HeaderValue::from_static("MISS"));
        Ok(response)
    }

    fn build_metadata(&self, status: u16, headers: &HeaderMap, age: Duration) -> HttpMetadata {
        let clock = &self.http_session.get_server().store.clock;
        let mut headers = cache_policy::remove_tracing_headers(headers);
        headers.remove(AGE);
        headers.remove(DATE);
        create_page_metadata(clock.to_unix_ms(clock.get_time_ms()) - age.as_millis() as i64, status, headers)
    }

    /// Returns the storage key for a page with `response_headers`, and a new vary marker if one is required.
    fn select_storage_key(
        &self,
        lease: &PageLease,
        response_headers: &HeaderMap,
        forwarded_headers: &HeaderMap,
    ) -> (Vec<u8>, Option<HttpMetadata>) {
        let vary_names = cache_policy::parse_vary_headers(response_headers);
        let fits_leased_key = match &lease.vary_headers {
            Some(marker_names) => vary_names.iter().all(|name| {
                marker_names.contains(name)
                    || cache_policy::list_keyed_headers(forwarded_headers)
                        .any(|keyed_name| keyed_name == name)
            }),
            None => {
                vary_names.is_empty() && cache_policy::list_keyed_headers(forwarded_headers).next().is_none()
            }
        };
        if fits_leased_key {
            return (lease.key.clone(), None);
        }
        let vary_marker = create_page_metadata(
            0,
            VARY_MARKER_STATUS,
            vary_names.into_iter().map(|name| (VARY, name.into())).collect(),
        );
        (build_variant_key(&self.base_key, &vary_marker, forwarded_headers), Some(vary_marker))
    }

    /// Stores `page`. Returns false if it does not fit. If `lease` was revoked, the page is not stored but the
    /// result is true, because the next fetch may be cacheable.
    async fn cache_page(
        &mut self,
        lease: &PageLease,
        page: &mut BodyReader,
        metadata: &HttpMetadata,
        vary_marker: Option<HttpMetadata>,
        ttl: Duration,
    ) -> bool {
        let mut is_cached = self.store_entry(lease, page, metadata, ttl).await;
        if let Some(vary_marker) = vary_marker.filter(|_| is_cached) {
            is_cached = match lease.vary_headers {
                None => {
                    self.store_entry(
                        lease,
                        &mut BodyReader::new(self.http_session, &self.base_key),
                        &vary_marker,
                        ttl,
                    )
                    .await
                }
                // The page now varies by more headers than its vary marker lists, so purge all variants.
                Some(_) => {
                    let arguments = OwnedArgs::from_iter([&b"DEL"[..], &self.base_key]);
                    self.http_session
                        .run_with_handler(AclMode::Bypass, arguments.as_args(), |context| {
                            (context.command.handler)(context)
                        })
                        .await
                        .is_ok()
                }
            };
        }
        is_cached
    }

    async fn store_entry(
        &mut self,
        lease: &PageLease,
        body_reader: &mut BodyReader,
        metadata: &HttpMetadata,
        ttl: Duration,
    ) -> bool {
        let Some(metadata) = metadata.to_bytes() else { return false };
        body_reader.append_ttl(ttl);
        let fill_key = |context: &mut CommandContext| {
            if context.server.events.leases.is_token_valid(
                0,
                &lease.key,
                lease.token,
                context.store.get_time_ms(),
            ) {
                (context.command.handler)(context)?;
                context.store.set_string_metadata(context.get_key(1), &metadata);
            }
            Ok(())
        };
        self.http_session.run_with_handler(AclMode::Bypass, body_reader.as_args(), fill_key).await.is_ok()
    }
}

/// Creates a page's metadata. `etag_hash` salts the keys of its variants, so it must be unpredictable.
fn create_page_metadata(created_at_ms: i64, status: u16, mut headers: HeaderMap) -> HttpMetadata {
    let random_bytes = generate(&SystemRandom::new()).expect("system random number generator failed");
    headers.insert(KEYED_MARKER, HeaderValue::from_static("1"));
    HttpMetadata { etag_hash: u64::from_le_bytes(random_bytes.expose()), created_at_ms, status, headers }
}
