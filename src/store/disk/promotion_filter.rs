//! An approximate record of when each key was last read from disk. Time is measured in bytes read since startup.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::memory::{KIB, MemoryBudget};
use crate::store::scaled_table::ScaledTable;

pub struct PromotionFilter {
    /// Each entry is a 16-bit key fingerprint and a 16-bit time. Colliding keys overwrite each other.
    pub table: ScaledTable<AtomicU32>,
    total_read_bytes: AtomicU64,
}

impl PromotionFilter {
    /// One tick is the memory limit divided by this. A read is recent for 1/4 of the limit.
    const TICKS_PER_LIMIT: usize = 64;

    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self { table: ScaledTable::new(budget, 2 * KIB), total_read_bytes: 0.into() }
    }

    /// Records a read of `read_bytes` for the key with `key_hash`. Returns true if that key was also read recently.
    pub fn test_and_record_read(&self, key_hash: u64, read_bytes: usize, budget: &MemoryBudget) -> bool {
        let tick_bytes = (budget.limit_bytes() / Self::TICKS_PER_LIMIT) as u64;
        let now_ticks = (self.total_read_bytes.fetch_add(read_bytes as u64, Relaxed) / tick_bytes) as u16;
        let fingerprint = (key_hash >> 32) as u16 | 1;
        let entries = self.table.load_entries();
        let entry = entries.get_entry(key_hash as u32);
        let previous_entry = entry.swap(u32::from(fingerprint) << 16 | u32::from(now_ticks), Relaxed);
        (previous_entry >> 16) as u16 == fingerprint
            && usize::from(now_ticks.wrapping_sub(previous_entry as u16)) < Self::TICKS_PER_LIMIT / 4
    }
}
