//! A direct-mapped table of hints whose size is proportional to the current memory limit.

use std::hint::black_box;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::memory::{MemoryBudget, MemoryCategory, MemoryCharge};

/// It is allocated on first use, and again after the limit has changed, which loses its entries.
pub struct ScaledTable<T> {
    budget: Arc<MemoryBudget>,
    limit_bytes_per_entry: usize,
    entries: Mutex<Option<Arc<TableEntries<T>>>>,
}

pub struct TableEntries<T> {
    entries: Box<[T]>,
    _charge: MemoryCharge,
}

impl<T> TableEntries<T> {
    #[inline]
    pub fn get_entry(&self, hash: u32) -> &T {
        &self.entries[(hash as usize * self.entries.len()) >> u32::BITS]
    }
}

impl<T: Default> ScaledTable<T> {
    pub fn new(budget: &Arc<MemoryBudget>, limit_bytes_per_entry: usize) -> Self {
        Self { budget: Arc::clone(budget), limit_bytes_per_entry, entries: Mutex::default() }
    }

    /// Takes a lock, so call it once for a batch of lookups.
    pub fn load_entries(&self) -> Arc<TableEntries<T>> {
        Arc::clone(self.entries.lock().get_or_insert_with(|| {
            // Opaque values are written one by one. Zeroed pages would be charged without being resident.
            let entries: Box<[T]> =
                (0..self.compute_entry_count()).map(|_| black_box(T::default())).collect();
            let charge = self.budget.charge_bytes(MemoryCategory::Index, size_of_val(&entries[..]));
            Arc::new(TableEntries { entries, _charge: charge })
        }))
    }

    /// Frees the entries if they were allocated for another limit.
    pub fn fit_to_limit(&self) {
        self.entries.lock().take_if(|table| table.entries.len() != self.compute_entry_count());
    }

    fn compute_entry_count(&self) -> usize {
        (self.budget.limit_bytes() / self.limit_bytes_per_entry).clamp(1, u32::MAX as usize)
    }
}
