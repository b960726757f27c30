//! Lists caches, lists a cache's keys, and clears a cache. Only keys that the user's ACL allows are visible.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::json;

use super::{MAX_KEY_BYTES, build_cache_prefix, check_key_length, split_key};
use crate::acl::KeyPermissions;
use crate::command::{AclMode, CommandContext, delete_matching_keys};
use crate::memory::KIB;
use crate::protocol::http::error::HttpError;
use crate::protocol::http::session::HttpSession;
use crate::protocol::http::{HttpRequest, HttpResult, body, headers, proxy};
use crate::resp::OwnedArgs;
use crate::store::{KeyScan, ScanProgress, ValueType};

const PERCENT_ENCODE_SET: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b':');
const DEFAULT_PAGE_KEYS: u64 = 100;
const MAX_PAGE_KEYS: u64 = 1000;
/// The number of keys scanned before yielding to other clients.
const SCAN_BATCH_KEYS: usize = 1000;
/// A listing ends when its names, plus `OVERHEAD_BYTES_PER_ITEM` each, reach this size.
const MAX_LISTING_BYTES: usize = 128 * KIB;
const OVERHEAD_BYTES_PER_ITEM: usize = 32;

/// Returns the cache name and entry name of `key`, or `None` if listings omit it.
fn parse_entry_key(key: &[u8], value_type: ValueType) -> Option<(&[u8], &[u8])> {
    let is_readable =
        value_type == ValueType::String && key.len() <= MAX_KEY_BYTES && !proxy::is_variant_key(key);
    split_key(key).filter(|(_, entry_name)| is_readable && !entry_name.is_empty())
}

/// Calls `visit` with each cache name and entry name from `cursor`, until it returns false. Returns the
/// next cursor, or 0 at the end.
///
/// A cursor cannot stop at an arbitrary key, so `visit` can be called a few more times after it returns false.
async fn scan_cache_keys(
    http_session: &mut HttpSession,
    mut cursor: u64,
    mut visit: impl FnMut(&[u8], &[u8]) -> bool + Send,
) -> Result<u64, HttpError> {
    const SCAN_STEP_KEYS: usize = 20;
    let mut should_continue = true;
    loop {
        let arguments = OwnedArgs::from_iter(["SCAN".into(), cursor.to_string()]);
        let scan_batch = http_session.run_with_handler(AclMode::Enforce, arguments.as_args(), |context| {
            let key_access =
                context.session.get_key_access(context.command, context.args, KeyPermissions::empty());
            for _ in 0..SCAN_BATCH_KEYS / SCAN_STEP_KEYS {
                cursor = context.store.scan_keys(0, cursor, SCAN_STEP_KEYS, |key, value_type| {
                    if let Some((cache_name, entry_name)) = parse_entry_key(key, value_type)
                        && key_access.allows_key(key)
                    {
                        should_continue &= visit(cache_name, entry_name);
                    }
                });
                if cursor == 0 || !should_continue {
                    break;
                }
            }
            Ok(())
        });
        scan_batch.await?;
        if cursor == 0 || !should_continue {
            return Ok(cursor);
        }
        tokio::task::yield_now().await;
    }
}

pub async fn handle_list_caches(http_session: &mut HttpSession) -> HttpResult {
    let mut key_counts = BTreeMap::<Vec<u8>, u64>::new();
    let mut listing_bytes = 0;
    let mut is_truncated = false;
    let request = OwnedArgs::from_iter(["SCAN", "0"]);
    let mut key_scan = None;
    loop {
        let scan_step = http_session.run_with_handler(AclMode::Enforce, request.as_args(), |context| {
            let key_scan = key_scan.get_or_insert_with(|| {
                let key_access =
                    context.session.get_key_access(context.command, context.args, KeyPermissions::empty());
                KeyScan::new(0, move |key, value_type| {
                    parse_entry_key(key, value_type).is_some() && key_access.allows_key(key)
                })
            });
            Ok(key_scan.run_step(context.store, SCAN_BATCH_KEYS, |key| {
                let (cache_name, _) = split_key(key).unwrap_or_default();
                if let Some(cache_key_count) = key_counts.get_mut(cache_name) {
                    *cache_key_count += 1;
                } else if listing_bytes < MAX_LISTING_BYTES {
                    listing_bytes += cache_name.len() + OVERHEAD_BYTES_PER_ITEM;
                    key_counts.insert(cache_name.into(), 1);
                } else {
                    is_truncated = true;
                }
            }))
        });
        match scan_step.await? {
            ScanProgress::Pending => tokio::task::yield_now().await,
            ScanProgress::Restarted => {
                key_counts.clear();
                listing_bytes = 0;
                is_truncated = false;
            }
            ScanProgress::Finished { .. } => break,
            ScanProgress::OutOfMemory => {
                return Err(HttpError::unavailable(
                    "the keys that changed during the listing exceed 'maxmemory'",
                ));
            }
        }
    }
    let describe_cache = |(name, key_count): (&Vec<u8>, &u64)| {
        let url = format!("/caches/{}", percent_encode(name, PERCENT_ENCODE_SET));
        json!({ "name": String::from_utf8_lossy(name), "keys": key_count, "url": url })
    };
    Ok(body::build_json_response(
        &json!({ "caches": key_counts.iter().map(describe_cache).collect::<Vec<_>>(), "truncated": is_truncated }),
    ))
}

pub async fn handle_list_keys(
    http_session: &mut HttpSession,
    cache_name: &str,
    request: HttpRequest,
) -> HttpResult {
    let [cursor, page_size] =
        headers::parse_numeric_query(request.uri(), [("cursor", 0..=1 << 53), ("count", 1..=MAX_PAGE_KEYS)])?;
    let prefix = check_key_length(build_cache_prefix(cache_name)?)?;
    let page_size = page_size.unwrap_or(DEFAULT_PAGE_KEYS);
    let (requested_cache, _) = split_key(&prefix).unwrap_or_default();
    let cache_path = format!("/caches/{}", percent_encode(requested_cache, PERCENT_ENCODE_SET));
    let mut keys = Vec::new();
    let mut listing_bytes = 0;
    let collect_key = |cache_name: &[u8], key: &[u8]| {
        if cache_name == requested_cache {
            listing_bytes += cache_name.len() + key.len() + OVERHEAD_BYTES_PER_ITEM;
            keys.push(json!({ "key": String::from_utf8_lossy(key), "url": format!("{cache_path}/{}", percent_encode(key, PERCENT_ENCODE_SET)) }));
        }
        keys.len() < page_size as usize && listing_bytes < MAX_LISTING_BYTES
    };
    let cursor = scan_cache_keys(http_session, cursor.unwrap_or(0), collect_key).await?;
    let next_url = (cursor != 0).then(|| format!("{cache_path}?cursor={cursor}&count={page_size}"));
    Ok(body::build_json_response(&json!({ "keys": keys, "next": next_url })))
}

pub async fn handle_clear_cache(
    http_session: &mut HttpSession,
    cache_name: &str,
    request: HttpRequest,
) -> HttpResult {
    headers::parse_numeric_query(request.uri(), [])?;
    let escape_glob_byte = |byte| b"*?[\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
    let pattern: Vec<u8> = check_key_length(build_cache_prefix(cache_name)?)?
        .into_iter()
        .flat_map(escape_glob_byte)
        .chain(*b"*")
        .collect();
    let request = OwnedArgs::from_iter([&b"DELMATCH"[..], &pattern]);
    // The command's continuation outlives the handler call, so it shares the result.
    let deleted_count = Arc::new(AtomicUsize::new(0));
    let handler = |context: &mut CommandContext| {
        let deleted_count = Arc::clone(&deleted_count);
        delete_matching_keys(context, move |_, key_count| deleted_count.store(key_count, Relaxed))
    };
    http_session.run_with_handler(AclMode::Enforce, request.as_args(), handler).await?;
    Ok(body::build_json_response(&json!({ "deleted": deleted_count.load(Relaxed) })))
}
