//! Conditional and range requests, for both REST entries and cached pages.

use http_range_header::parse_range_header;
use hyper::StatusCode;
use hyper::body::Body as _;
use hyper::header::*;

use super::body::{self, ResponseBody};
use super::entry::ContentCoding;
use super::error::HttpError;
use super::{HttpResult, headers};

/// The ETag suffix of a gzip body, which is a different representation of the same value.
const GZIP_SUFFIX: &[u8] = b"-gzip\"";

pub fn format_etag(etag_hash: u64) -> HeaderValue {
    headers::build_header_value(format!("\"{etag_hash:016x}\""))
}

/// Returns true if the preconditions in `request_headers` hold. `current_etag` is `None` if the entry is missing.
pub fn is_write_allowed(request_headers: &HeaderMap, current_etag: Option<&HeaderValue>) -> bool {
    let matches_header = |header_name, is_weak_comparison| {
        current_etag.is_some_and(|etag| {
            header_matches_etag(request_headers, header_name, Some(etag), is_weak_comparison)
        })
    };
    (!request_headers.contains_key(IF_MATCH) || matches_header(IF_MATCH, false))
        && !matches_header(IF_NONE_MATCH, true)
}

/// Returns true if the preconditions in `request_headers` compare an ETag, rather than only test existence.
pub fn has_etag_conditions(request_headers: &HeaderMap) -> bool {
    headers::iter_header_items(request_headers, IF_MATCH)
        .chain(headers::iter_header_items(request_headers, IF_NONE_MATCH))
        .any(|item| item != b"*")
}

fn header_matches_etag(
    request_headers: &HeaderMap,
    header_name: HeaderName,
    etag: Option<&HeaderValue>,
    is_weak_comparison: bool,
) -> bool {
    let normalize = |etag| normalize_etag(etag, is_weak_comparison);
    let expected_etag = etag.and_then(|etag| normalize(etag.as_bytes()));
    headers::iter_header_items(request_headers, header_name)
        .any(|item| item == b"*" || (expected_etag.is_some() && normalize(item) == expected_etag))
}

/// Returns the comparable part of `etag`, or `None` for a weak ETag in a strong comparison.
fn normalize_etag(etag: &[u8], is_weak_comparison: bool) -> Option<&[u8]> {
    let etag = etag.strip_prefix(b"W/").map_or(Some(etag), |etag| is_weak_comparison.then_some(etag))?;
    etag.strip_suffix(GZIP_SUFFIX).or(etag.strip_suffix(b"\""))
}

/// Builds the 200, 206 or 304 response to a GET of a stored `body`.
pub fn build_conditional_response(
    request_headers: &HeaderMap,
    mut response_headers: HeaderMap,
    body: ResponseBody,
    coding: ContentCoding,
) -> HttpResult {
    if request_headers.contains_key(IF_MATCH)
        && !header_matches_etag(request_headers, IF_MATCH, response_headers.get(ETAG), false)
    {
        return Err(HttpError::precondition_failed());
    }
    set_encoding_headers(&mut response_headers, coding);
    response_headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));

    let is_unchanged = if request_headers.contains_key(IF_NONE_MATCH) {
        header_matches_etag(request_headers, IF_NONE_MATCH, response_headers.get(ETAG), true)
    } else {
        request_headers
            .get(IF_MODIFIED_SINCE)
            .is_some_and(|date| response_headers.get(LAST_MODIFIED) == Some(date))
    };
    let (status, body) = if is_unchanged {
        (StatusCode::NOT_MODIFIED, ResponseBody::EMPTY)
    } else {
        select_range(request_headers, &mut response_headers, body)?
    };
    Ok(body::build_response(status, response_headers, body))
}

pub fn set_encoding_headers(response_headers: &mut HeaderMap, coding: ContentCoding) {
    if coding != ContentCoding::Identity {
        response_headers.append(VARY, HeaderValue::from_static("Accept-Encoding"));
    }
    if coding == ContentCoding::Gzip {
        response_headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        let etag = response_headers
            .remove(ETAG)
            .and_then(|etag| Some([etag.as_bytes().strip_suffix(b"\"")?, GZIP_SUFFIX].concat()));
        response_headers.extend(etag.and_then(|etag| Some((ETAG, HeaderValue::from_bytes(&etag).ok()?))));
    }
}

/// Applies the `Range` header. A multi-range or malformed header selects the whole body, as HTTP allows.
fn select_range(
    request_headers: &HeaderMap,
    response_headers: &mut HeaderMap,
    body: ResponseBody,
) -> Result<(StatusCode, ResponseBody), HttpError> {
    let is_current = |validator: &HeaderValue| {
        !validator.as_bytes().starts_with(b"W/")
            && [ETAG, LAST_MODIFIED]
                .iter()
                .any(|header_name| response_headers.get(header_name) == Some(validator))
    };
    let requested_range =
        request_headers.get(RANGE).filter(|_| request_headers.get(IF_RANGE).is_none_or(is_current));
    let requested_range =
        requested_range.and_then(|range| range.to_str().ok()).filter(|range| !range.contains(','));
    let Some(Ok(requested_range)) = requested_range.map(parse_range_header) else {
        return Ok((StatusCode::OK, body));
    };
    let body_bytes = body.size_hint().lower();
    let Some(range) = requested_range.validate(body_bytes).ok().and_then(|mut ranges| ranges.pop()) else {
        let error = HttpError::new(
            StatusCode::RANGE_NOT_SATISFIABLE,
            "bad_range",
            format!("the value has {body_bytes} bytes"),
        );
        return Err(
            error.with_header(CONTENT_RANGE, headers::build_header_value(format!("bytes */{body_bytes}")))
        );
    };
    response_headers.insert(
        CONTENT_RANGE,
        headers::build_header_value(format!("bytes {}-{}/{body_bytes}", range.start(), range.end())),
    );
    Ok((StatusCode::PARTIAL_CONTENT, body.slice_range(*range.start() as usize..*range.end() as usize + 1)))
}
