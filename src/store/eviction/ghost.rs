//! S3-FIFO's ghost queue: an approximate set of the keys that were evicted unused. A key that is written again
//! is moved to the main queue instead of being evicted a second time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::memory::MemoryBudget;
use crate::store::scaled_table::{ScaledTable, TableEntries};

/// The table has one fingerprint per this many bytes of the memory limit.
const LIMIT_BYTES_PER_ENTRY: usize = 256;

/// One-byte fingerprints, allocated at the first eviction.
pub type GhostTable = ScaledTable<AtomicU8>;

pub fn create_ghost_table(budget: &Arc<MemoryBudget>) -> GhostTable {
    ScaledTable::new(budget, LIMIT_BYTES_PER_ENTRY)
}

impl TableEntries<AtomicU8> {
    /// Removes `key_hash` and returns true if it is present; otherwise inserts it and returns false.
    pub fn test_and_toggle_key(&self, key_hash: u64) -> bool {
        let entry = self.get_entry(key_hash as u32);
        let fingerprint = ((key_hash >> 32) as u8).max(1);
        let is_present = entry.load(Relaxed) == fingerprint;
        entry.store(if is_present { 0 } else { fingerprint }, Relaxed);
        is_present
    }
}
