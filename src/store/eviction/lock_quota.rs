//! Bounds the memory that clients' lock keys keep from eviction.
//!
//! In this module a *lock* is a key that a client writes with `SET NX` and a TTL as a distributed lock, not a mutex
//! of the server. A *token* is a value of at most 64 bytes, like the random owner ID that such a client stores.
//!
//! Caches also add entries with `SET NX` and a TTL, so such a key is marked as a lock only if all locks together
//! are below a threshold, which is higher for short TTLs and small values. Above the threshold, a token is still
//! marked if few others share its namespace, its key length or its value length. Numerous cache entries exhaust
//! only their own classes, so the rest of the quota stays available to locks.

use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use super::{EvictionState, RecordMetadata};
use crate::memory::{KIB, Quota};
use crate::store::raw::{EvictionMetadata, LockedRecord};

/// A key with a longer value is never marked as a lock.
const MAX_VALUE_BYTES: usize = 16 * KIB;
/// The maximum length of a token, the short value that identifies a lock's owner.
const MAX_TOKEN_BYTES: usize = 64;
/// A lock within this TTL and [`MAX_TYPICAL_VALUE_BYTES`] is always granted [`LockRequest::Retain`].
const MAX_TYPICAL_TTL_MS: u64 = 3_600_000;
const MAX_TYPICAL_VALUE_BYTES: usize = 256;
const MAX_SHORT_TTL_MS: u64 = 60_000;
/// The number of classes for each of namespace, key length and value length.
const CLASS_COUNT: usize = 64;
/// Above its threshold, a class may take the free quota divided by this, so some quota always stays free.
const CLASS_SHARE_DIVISOR: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LockRequest {
    Acquire,
    /// The key already is a lock, and is copied, imported or given a longer token.
    Rewrite,
    /// The key already is a lock, and its value does not grow, so it takes no more of the quota.
    Retain,
}

impl LockRequest {
    /// Returns the request for replacing the value of `record` with `value_len` bytes, if it has the lock mark.
    #[inline]
    pub fn from_overwrite(record: LockedRecord, value_len: usize) -> Option<Self> {
        if !record.get_eviction_metadata().is_lock_key {
            return None;
        }
        let renewal_request = match value_len {
            _ if value_len <= record.get_footprint().raw_bytes => Self::Retain,
            ..=MAX_TOKEN_BYTES => Self::Rewrite,
            _ => Self::Acquire,
        };
        Self::from_entry(RecordMetadata::from_record(record), renewal_request)
    }

    /// Returns `renewal` if `metadata` describes a lock, `Acquire` if it was written with NX but has no TTL, or else `None`.
    #[inline]
    pub fn from_entry(metadata: RecordMetadata, renewal_request: Self) -> Option<Self> {
        metadata.eviction.is_lock_key.then_some(if metadata.is_lock() {
            renewal_request
        } else {
            Self::Acquire
        })
    }
}

pub struct LockQuota {
    used_bytes: AtomicIsize,
    /// The part of `used_bytes` that tokens take, at the indexes that [`get_class_indexes`] returns.
    class_bytes: [AtomicIsize; 3 * CLASS_COUNT],
}

impl Default for LockQuota {
    fn default() -> Self {
        Self { used_bytes: 0.into(), class_bytes: std::array::from_fn(|_| 0.into()) }
    }
}

impl LockQuota {
    /// Counts `record` if it is a lock. `sign` is 1 when it is written, and -1 when it is removed.
    #[inline]
    pub fn count_record(&self, record: LockedRecord, sign: i64) {
        if record.get_eviction_metadata().is_lock_key && record.get_expiry_time().is_some() {
            self.count_lock(record, sign);
        }
    }

    #[inline(never)]
    fn count_lock(&self, record: LockedRecord, sign: i64) {
        let (delta_bytes, value_len) =
            (sign as isize * record.get_memory_bytes() as isize, record.get_footprint().raw_bytes);
        self.used_bytes.fetch_add(delta_bytes, Relaxed);
        if value_len <= MAX_TOKEN_BYTES {
            for index in get_class_indexes(record.get_key(), value_len) {
                self.class_bytes[index].fetch_add(delta_bytes, Relaxed);
            }
        }
    }

    pub fn get_used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed).max(0) as usize
    }

    /// Returns true if `value_len` is a token's length, and one of the classes of `key` and `value_len` is below its
    /// share of `free_bytes`.
    fn has_class_capacity(&self, key: &[u8], value_len: usize, free_bytes: usize) -> bool {
        let share_bytes = (free_bytes / CLASS_SHARE_DIVISOR) as isize;
        value_len <= MAX_TOKEN_BYTES
            && get_class_indexes(key, value_len)
                .into_iter()
                .any(|index| self.class_bytes[index].load(Relaxed) < share_bytes)
    }
}

impl EvictionState {
    /// Returns `metadata` with its lock mark set if the quota grants `request` for `key` and a value of `value_len`
    /// bytes, and cleared otherwise. Without a TTL the mark uses no quota and protects nothing, so it is always set.
    pub fn apply_lock_quota(
        &self,
        key: &[u8],
        metadata: RecordMetadata,
        value_len: usize,
        request: LockRequest,
        now_ms: u64,
    ) -> RecordMetadata {
        let is_lock_key = value_len <= MAX_VALUE_BYTES
            && metadata.expires_at_ms.is_none_or(|expires_at_ms| {
                let quota = &self.lock_quota;
                let quota_bytes = self.budget.get_quota_bytes(Quota::Locks);
                let quota_fraction =
                    get_quota_fraction(value_len, expires_at_ms.saturating_sub(now_ms), request);
                let required_bytes = quota.get_used_bytes() + key.len() + value_len;
                let is_granted = required_bytes <= (quota_bytes as f64 * quota_fraction) as usize
                    || quota.has_class_capacity(key, value_len, quota_bytes.saturating_sub(required_bytes));
                if !is_granted {
                    self.log_first_lock_denial();
                }
                is_granted
            });
        RecordMetadata { eviction: EvictionMetadata { is_lock_key, ..metadata.eviction }, ..metadata }
    }
}

/// Returns the fraction of the quota up to which `request` is granted regardless of its classes.
fn get_quota_fraction(value_len: usize, ttl_ms: u64, request: LockRequest) -> f64 {
    match (request, value_len, ttl_ms) {
        (LockRequest::Retain, ..=MAX_TYPICAL_VALUE_BYTES, ..=MAX_TYPICAL_TTL_MS) => f64::INFINITY,
        // Below 1, so that a snapshot from a server with a higher limit leaves quota for other classes.
        (LockRequest::Retain, ..=MAX_TYPICAL_VALUE_BYTES, _) | (LockRequest::Rewrite, ..) => 0.875,
        (_, ..=MAX_TOKEN_BYTES, ..=MAX_SHORT_TTL_MS) => 0.5,
        (_, ..=MAX_TOKEN_BYTES, ..=MAX_TYPICAL_TTL_MS) => 0.375,
        (_, ..=MAX_TOKEN_BYTES, _) => 0.25,
        (_, ..=MAX_TYPICAL_VALUE_BYTES, _) => 0.2,
        _ => 0.125,
    }
}

/// Returns a token's classes by namespace, key length and value length. None of them changes during a record's
/// lifetime, unlike the TTL. The namespace is the first name in `key` that precedes a colon and has no digit.
fn get_class_indexes(key: &[u8], value_len: usize) -> [usize; 3] {
    let namespace = key.split_inclusive(|&byte| byte == b':').find(|key_component| {
        matches!(key_component, [_, .., b':']) && !key_component.iter().any(u8::is_ascii_digit)
    });
    let namespace_hash = crc32fast::hash(namespace.unwrap_or_default()) as usize;
    [
        namespace_hash % CLASS_COUNT,
        CLASS_COUNT + key.len() % CLASS_COUNT,
        2 * CLASS_COUNT + value_len % CLASS_COUNT,
    ]
}
