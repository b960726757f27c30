//! Reads a string key as an HTTP entry: the value, and the metadata that stores its headers.

use bytes::Bytes;
use hyper::header::{CONTENT_ENCODING, HeaderMap, HeaderName, HeaderValue, RANGE};
use xxhash_rust::xxh3::xxh3_64;

use super::body::ResponseBody;
use super::headers;
use crate::command::{CommandContext, CommandResult};
use crate::store::{GzipStream, HashedKey, MAX_METADATA_BYTES, StringRef};

/// The HTTP metadata stored with a value. Integers are little-endian.
///
/// ```text
/// etag_hash      8 bytes
/// created_at_ms  8 bytes
/// status         2 bytes
/// headers        one `name:value` line each
/// ```
#[derive(Default)]
pub struct HttpMetadata {
    /// Changes with the value and its content type.
    pub etag_hash: u64,
    /// The Unix time at which a page's `Age` was zero.
    pub created_at_ms: i64,
    /// The origin's status code, or 0 if the entry is not a cached page.
    pub status: u16,
    pub headers: HeaderMap,
}

/// Capacity for the headers that are added to the response.
const EXTRA_HEADER_CAPACITY: usize = 12;

impl HttpMetadata {
    /// Serializes the metadata. Returns `None` if it exceeds `MAX_METADATA_BYTES`.
    pub fn to_bytes(&self) -> Option<Vec<u8>> {
        let mut bytes = [
            &self.etag_hash.to_le_bytes()[..],
            &self.created_at_ms.to_le_bytes(),
            &self.status.to_le_bytes(),
        ]
        .concat();
        for (name, value) in &self.headers {
            bytes.extend([name.as_ref(), &b":"[..], value.as_bytes(), b"\n"].into_iter().flatten());
        }
        Some(bytes).filter(|bytes| bytes.len() <= MAX_METADATA_BYTES)
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (etag_hash, bytes) = bytes.split_first_chunk()?;
        let (created_at_ms, bytes) = bytes.split_first_chunk()?;
        let (status, bytes) = bytes.split_first_chunk()?;
        let header_lines = Bytes::copy_from_slice(bytes);
        let mut headers = HeaderMap::with_capacity(EXTRA_HEADER_CAPACITY);
        let mut line_start = 0;
        for line_end in memchr::memchr_iter(b'\n', &header_lines) {
            let colon_index = line_start + memchr::memchr(b':', &header_lines[line_start..line_end])?;
            let value = HeaderValue::from_maybe_shared(header_lines.slice(colon_index + 1..line_end)).ok()?;
            headers.append(HeaderName::from_bytes(&header_lines[line_start..colon_index]).ok()?, value);
            line_start = line_end + 1;
        }
        Some(Self {
            etag_hash: u64::from_le_bytes(*etag_hash),
            created_at_ms: i64::from_le_bytes(*created_at_ms),
            status: u16::from_le_bytes(*status),
            headers,
        })
    }
}

pub struct HttpEntry {
    pub metadata: HttpMetadata,
    pub ttl_ms: Option<u64>,
    pub body: ResponseBody,
    pub coding: ContentCoding,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ContentCoding {
    /// The body is the uncompressed value, regardless of `Accept-Encoding`.
    Identity,
    /// The body is the uncompressed value, but a client that accepts gzip would receive gzip.
    Decompressed,
    Gzip,
}

/// Returns true if `request_headers` allow a value stored as gzip to be sent without decompression.
pub fn can_serve_gzip(request_headers: &HeaderMap) -> bool {
    headers::is_gzip_accepted(request_headers) && !request_headers.contains_key(RANGE)
}

/// Reads `key`, which must be locked. A string written over RESP gets metadata with only `etag_hash`.
pub fn read_entry(
    context: &mut CommandContext,
    key: HashedKey,
    accepts_gzip: bool,
) -> CommandResult<Option<HttpEntry>> {
    let budget = &context.server.store.budget;
    let now_ms = context.store.get_time_ms();
    let Some(string_info) = context.store.get_string_info(key)? else { return Ok(None) };
    let metadata = HttpMetadata::from_bytes(string_info.metadata);
    let ttl_ms = string_info.expires_at_ms.map(|expires_at_ms| expires_at_ms - now_ms);
    // A page that the origin encoded is served with the origin's encoding.
    let may_encode =
        metadata.as_ref().is_none_or(|metadata| !metadata.headers.contains_key(CONTENT_ENCODING));
    let mut etag_hash =
        metadata.as_ref().map(|metadata| metadata.etag_hash).or_else(|| string_info.gzip_member.map(xxh3_64));
    let mut is_gzip = may_encode && string_info.gzip_member.is_some();
    let gzip_member = string_info
        .gzip_member
        .filter(|_| is_gzip && accepts_gzip)
        .map(|gzip_member| budget.track_client_buffer(gzip_member.to_vec()));
    // `get_string_info` has already counted the hit.
    context.store.set_read_mode(false);
    let body = if let Some(gzip_member) = gzip_member {
        context.store.touch_key(key).then_some(ResponseBody::Bytes(gzip_member))
    } else {
        let value = context.store.get_string(key)?;
        etag_hash = etag_hash.or_else(|| value.map(compute_etag_hash));
        value.map(|value| match value {
            StringRef::Slice(bytes) => ResponseBody::Bytes(budget.track_client_buffer(bytes.to_vec())),
            StringRef::Blob(blob) => {
                let stream = GzipStream::new(blob).filter(|_| may_encode);
                is_gzip |= stream.is_some();
                match stream.filter(|_| accepts_gzip) {
                    Some(stream) => ResponseBody::Gzip(Box::new(stream)),
                    None => ResponseBody::Blob(blob.clone(), 0..blob.len()),
                }
            }
        })
    };
    let coding = match (is_gzip, accepts_gzip) {
        (true, true) => ContentCoding::Gzip,
        (true, false) => ContentCoding::Decompressed,
        (false, _) => ContentCoding::Identity,
    };
    Ok(body.zip(etag_hash).map(|(body, etag_hash)| HttpEntry {
        metadata: HttpMetadata { etag_hash, ..metadata.unwrap_or_default() },
        ttl_ms,
        body,
        coding,
    }))
}

/// Returns the ETag hash that [`read_entry`] reports for `key`, which must be locked.
pub fn read_etag_hash(context: &mut CommandContext, key: HashedKey) -> CommandResult<Option<u64>> {
    Ok(read_entry(context, key, true)?.map(|entry| entry.metadata.etag_hash))
}

/// Hashes a small value. A blob uses its version instead, which bounds the cost.
fn compute_etag_hash(value: StringRef) -> u64 {
    match value {
        StringRef::Slice(bytes) => xxh3_64(bytes),
        StringRef::Blob(blob) => blob.version(),
    }
}
