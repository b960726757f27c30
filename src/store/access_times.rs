//! A small table of recent access times, from which OBJECT IDLETIME is estimated without a time in each record.
//!
//! Keys share the entries, so an entry is never older than the last access to any of its keys.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The table stays in the CPU cache. Each entry is written at most once a second, so cores rarely contend for it.
const ENTRY_COUNT: usize = 4096;

/// Times are in seconds on the store's clock.
pub struct AccessTimes(Box<[AtomicU32; ENTRY_COUNT]>);

impl AccessTimes {
    pub fn new(now_ms: u64) -> Self {
        Self(Box::new(std::array::from_fn(|_| AtomicU32::new(to_seconds(now_ms)))))
    }

    #[inline(always)]
    pub fn record_access(&self, key_hash: u64, now_ms: u64) {
        let entry = &self.0[key_hash as usize % ENTRY_COUNT];
        if entry.load(Relaxed) < to_seconds(now_ms) {
            entry.store(to_seconds(now_ms), Relaxed);
        }
    }

    /// Returns a lower bound of a key's idle time. The key is known not to have been accessed after `unused_since_ms`.
    pub fn get_idle_seconds(&self, key_hash: u64, unused_since_ms: u64, now_ms: u64) -> u32 {
        let accessed_at_secs = self.0[key_hash as usize % ENTRY_COUNT].load(Relaxed);
        to_seconds(now_ms) - accessed_at_secs.min(to_seconds(unused_since_ms.min(now_ms)))
    }
}

#[inline(always)]
fn to_seconds(time_ms: u64) -> u32 {
    (time_ms / 1000) as u32
}
