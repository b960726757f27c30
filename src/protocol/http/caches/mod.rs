//! REST: `/caches/{cache}/{key}` is the string key `{cache}::{key}` of database 0.

mod listing;

use std::time::Duration;

use hyper::StatusCode;
use hyper::header::*;
use percent_encoding::percent_decode_str;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub use listing::{handle_clear_cache, handle_list_caches, handle_list_keys};

use super::body_reader::{BodyReadError, BodyReader};
use super::entry::{self, HttpMetadata};
use super::error::HttpError;
use super::session::HttpSession;
use super::{HttpRequest, HttpResult, body, conditions, headers, proxy};
use crate::acl::KeyPermissions;
use crate::command::{AclMode, CommandContext, CommandResult, table};
use crate::memory::KIB;
use crate::resp::{Args, OwnedArgs};

const CACHE_SEPARATOR: &[u8] = b"::";
/// With every byte percent-encoded, the path still fits within the request header limit.
pub const MAX_KEY_BYTES: usize = 8 * KIB;
const MAX_CONTENT_TYPE_BYTES: usize = KIB;
const MAX_TTL_SECONDS: u64 = u32::MAX as u64;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the key prefix of `cache_name`. Rejects a name that would make the separator ambiguous.
fn build_cache_prefix(cache_name: &str) -> Result<Vec<u8>, HttpError> {
    let mut prefix: Vec<u8> = percent_decode_str(cache_name).collect();
    prefix.extend(CACHE_SEPARATOR);
    match split_key(&prefix) {
        Some((_, [])) => Ok(prefix),
        _ => Err(HttpError::bad_request("a cache's name must not be empty, contain '::' or end with ':'")),
    }
}

/// Splits `key` into the cache name and the entry name.
fn split_key(key: &[u8]) -> Option<(&[u8], &[u8])> {
    let separator_index =
        memchr::memmem::find(key, CACHE_SEPARATOR).filter(|&separator_index| separator_index > 0)?;
    Some((&key[..separator_index], &key[separator_index + CACHE_SEPARATOR.len()..]))
}

pub fn build_cache_key(cache_name: &str, entry_name: &str) -> Result<Vec<u8>, HttpError> {
    let mut key = build_cache_prefix(cache_name)?;
    if entry_name.is_empty() {
        return Err(HttpError::bad_request(
            "the key is empty; to address the whole cache, omit the trailing slash",
        ));
    }
    key.extend(percent_decode_str(entry_name));
    check_key_length(key)
}

pub fn check_key_length(key: Vec<u8>) -> Result<Vec<u8>, HttpError> {
    match key.len() {
        ..=MAX_KEY_BYTES => Ok(key),
        _ => Err(HttpError::new(
            StatusCode::URI_TOO_LONG,
            "too_large",
            format!("a key can have at most {MAX_KEY_BYTES} bytes"),
        )),
    }
}

fn build_missing_key_error() -> HttpError {
    HttpError::not_found("the cache has no such key")
}

pub async fn handle_get_entry(
    http_session: &mut HttpSession,
    key: Vec<u8>,
    request: HttpRequest,
) -> HttpResult {
    headers::parse_numeric_query(request.uri(), [])?;
    if proxy::is_variant_key(&key) {
        return Err(build_missing_key_error());
    }
    let arguments = OwnedArgs::from_iter([&b"GET"[..], &key]);
    let accepts_gzip = entry::can_serve_gzip(request.headers());
    let stored_entry = http_session
        .run_with_handler(AclMode::Enforce, arguments.as_args(), |context| {
            entry::read_entry(context, context.get_key(1), accepts_gzip)
        })
        .await?;
    let entry::HttpEntry {
        metadata: HttpMetadata { etag_hash, status, mut headers, .. },
        ttl_ms,
        body,
        coding,
    } = stored_entry.ok_or_else(build_missing_key_error)?;
    if status != 0 {
        // Keep only those headers of a cached page that describe the value's representation.
        let representation_headers =
            [CONTENT_TYPE, CONTENT_ENCODING].map(|name| headers.remove(&name).map(|value| (name, value)));
        headers = representation_headers.into_iter().flatten().collect();
    }
    headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/octet-stream"));
    headers.insert(ETAG, conditions::format_etag(etag_hash));
    // Rounds to the nearest second, as the TTL command does.
    let max_age =
        ttl_ms.map(|ttl_ms| headers::build_header_value(format!("max-age={}", (ttl_ms + 500) / 1000)));
    headers.insert(CACHE_CONTROL, max_age.unwrap_or(HeaderValue::from_static("no-cache")));
    conditions::build_conditional_response(request.headers(), headers, body, coding)
}

pub async fn handle_put_entry(
    http_session: &mut HttpSession,
    key: Vec<u8>,
    request: HttpRequest,
) -> HttpResult {
    let ttl = parse_ttl(&request)?;
    let (head, mut body) = request.into_parts();
    let content_type = validate_content_headers(&head.headers)?;
    let mut body_reader = BodyReader::new(http_session, &key);
    let max_bytes = http_session.get_server().store.get_max_string_bytes();
    body_reader.read_body(http_session, &mut body, max_bytes, BODY_TIMEOUT).await.map_err(
        |error| match error {
            BodyReadError::TooLarge => HttpError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "too_large",
                format!("under this 'maxmemory' a value can have at most {max_bytes} bytes"),
            ),
            BodyReadError::OutOfMemory => HttpError::out_of_memory(format!(
                "request body exceeds available memory (maxmemory={})",
                http_session.get_server().store.budget.limit_bytes()
            )),
            BodyReadError::TimedOut => {
                HttpError::new(StatusCode::REQUEST_TIMEOUT, "too_slow", "request body rate is below 16 KiB/s")
            }
            BodyReadError::Malformed => HttpError::bad_request("the body is malformed or incomplete"),
        },
    )?;
    if let Some(ttl) = ttl {
        body_reader.append_ttl(ttl);
    }

    let etag_hash =
        xxh3_64_with_seed(body_reader.as_ref(), content_type.map_or(0, |value| xxh3_64(value.as_bytes())));
    let headers = content_type.map(|value| (CONTENT_TYPE, value.clone())).into_iter().collect();
    let metadata = HttpMetadata { etag_hash, headers, ..HttpMetadata::default() }
        .to_bytes()
        .expect("MAX_CONTENT_TYPE_BYTES fits within MAX_METADATA_BYTES");
    let key_existed = run_conditional_write(http_session, body_reader.as_args(), &head.headers, |context| {
        context.store.set_string_metadata(context.get_key(1), &metadata)
    })
    .await?;
    let mut response =
        body::build_empty_response(if key_existed { StatusCode::NO_CONTENT } else { StatusCode::CREATED });
    response.headers_mut().insert(ETAG, conditions::format_etag(etag_hash));
    Ok(response)
}

pub async fn handle_delete_entry(
    http_session: &mut HttpSession,
    key: Vec<u8>,
    request: HttpRequest,
) -> HttpResult {
    headers::parse_numeric_query(request.uri(), [])?;
    delete_conditionally(http_session, &key, request.headers())
        .await?
        .then(|| body::build_empty_response(StatusCode::NO_CONTENT))
        .ok_or_else(build_missing_key_error)
}

/// Deletes `key` if the preconditions in `request_headers` hold. Returns true if the key existed.
pub async fn delete_conditionally(
    http_session: &mut HttpSession,
    key: &[u8],
    request_headers: &HeaderMap,
) -> Result<bool, HttpError> {
    run_conditional_write(
        http_session,
        OwnedArgs::from_iter([b"DEL", key]).as_args(),
        request_headers,
        |_| {},
    )
    .await
}

/// Checks the preconditions, runs `command` and then `after_write`, all under the key's lock.
/// Returns true if the key existed.
async fn run_conditional_write(
    http_session: &mut HttpSession,
    command: Args<'_>,
    request_headers: &HeaderMap,
    after_write: impl Fn(&mut CommandContext) + Sync,
) -> Result<bool, HttpError> {
    let has_etag_conditions = conditions::has_etag_conditions(request_headers);
    let may_read = |command_spec| {
        http_session
            .session
            .get_key_access(command_spec, command, KeyPermissions::READ)
            .allows_key(command.get_argument(1))
    };
    if has_etag_conditions && !table::resolve_command(command).is_ok_and(may_read) {
        return Err(HttpError::forbidden("ETag comparison requires read permission on the key"));
    }
    let try_write = |context: &mut CommandContext| -> CommandResult<Option<bool>> {
        let key = context.get_key(1);
        let etag_hash = if has_etag_conditions {
            entry::read_etag_hash(context, key)?
        } else {
            context.store.contains_key(key).then_some(0)
        };
        if !conditions::is_write_allowed(request_headers, etag_hash.map(conditions::format_etag).as_ref()) {
            return Ok(None);
        }
        (context.command.handler)(context)?;
        after_write(context);
        Ok(Some(etag_hash.is_some()))
    };
    http_session
        .run_with_handler(AclMode::Enforce, command, try_write)
        .await?
        .ok_or_else(HttpError::precondition_failed)
}

fn parse_ttl(request: &HttpRequest) -> Result<Option<Duration>, HttpError> {
    let [ttl_seconds] = headers::parse_numeric_query(request.uri(), [("ttl", 1..=MAX_TTL_SECONDS)])?;
    let max_age =
        headers::find_cache_directive(request.headers(), "max-age").filter(|_| ttl_seconds.is_none());
    let max_age = max_age
        .map(|text| headers::parse_bounded_integer("max-age", text, 1..=MAX_TTL_SECONDS))
        .transpose()?;
    Ok(ttl_seconds.or(max_age).map(Duration::from_secs))
}

/// Rejects an encoded or partial body, and returns the `Content-Type`, if any.
fn validate_content_headers(request_headers: &HeaderMap) -> Result<Option<&HeaderValue>, HttpError> {
    if headers::iter_header_items(request_headers, CONTENT_ENCODING)
        .any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
    {
        let message = "Content-Encoding is not supported; send the uncompressed value";
        return Err(HttpError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "encoded_body", message));
    }
    if request_headers.contains_key(CONTENT_RANGE) {
        return Err(HttpError::bad_request("Content-Range is not supported; PUT requires the whole value"));
    }
    match request_headers.get(CONTENT_TYPE) {
        Some(value) if value.len() > MAX_CONTENT_TYPE_BYTES => Err(HttpError::bad_request(format!(
            "Content-Type can have at most {MAX_CONTENT_TYPE_BYTES} bytes"
        ))),
        value => Ok(value.filter(|value| !value.is_empty())),
    }
}
