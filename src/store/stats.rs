//! The store's statistics. Each worker context has its own counters, so that cores share no cache line.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::raw::DATABASE_COUNT;

/// A counter with one writer at a time, which therefore needs no locked instruction.
#[derive(Debug, Default)]
pub struct SingleWriterCounter(AtomicU64);

impl SingleWriterCounter {
    /// Adds `delta`. One context may subtract what another added, so only the sum over all contexts is meaningful.
    #[inline]
    pub fn add_delta(&self, delta: i64) {
        self.0.store(self.0.load(Relaxed).wrapping_add_signed(delta), Relaxed);
    }

    #[inline]
    pub fn get_value(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn reset_value(&self) {
        self.0.store(0, Relaxed);
    }

    /// Returns the sum, clamped to 0: the reads are not atomic, so they can see a removal without its insertion.
    pub fn sum_counters<'a>(counters: impl Iterator<Item = &'a Self>) -> u64 {
        (counters.fold(0, |sum: u64, counter| sum.wrapping_add(counter.0.load(Relaxed))) as i64).max(0) as u64
    }
}

/// Key counts and value sizes of one database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DatabaseStats<T = u64> {
    pub key_count: T,
    pub expiring_key_count: T,
    /// The total uncompressed size of the values.
    pub raw_bytes: T,
    pub stored_bytes: T,
}

/// Event counts since startup or the last reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OperationStats<T = u64> {
    pub hit_count: T,
    pub miss_count: T,
    pub change_count: T,
    pub expired_key_count: T,
    pub expired_field_count: T,
    pub evicted_key_count: T,
}

#[derive(Debug, Default)]
pub(super) struct WorkerCounters {
    pub operations: OperationStats<SingleWriterCounter>,
    /// Indexed by physical database.
    pub databases: [DatabaseStats<SingleWriterCounter>; DATABASE_COUNT],
}

impl DatabaseStats<SingleWriterCounter> {
    pub(super) fn to_array(&self) -> [&SingleWriterCounter; 4] {
        [&self.key_count, &self.expiring_key_count, &self.raw_bytes, &self.stored_bytes]
    }

    pub(super) fn sum_workers<'a>(worker_stats: impl Iterator<Item = &'a Self> + Clone) -> DatabaseStats {
        let [key_count, expiring_key_count, raw_bytes, stored_bytes] =
            sum_each_field(worker_stats.map(Self::to_array));
        DatabaseStats { key_count, expiring_key_count, raw_bytes, stored_bytes }
    }
}

impl OperationStats<SingleWriterCounter> {
    pub(super) fn to_array(&self) -> [&SingleWriterCounter; 6] {
        [
            &self.hit_count,
            &self.miss_count,
            &self.change_count,
            &self.expired_key_count,
            &self.expired_field_count,
            &self.evicted_key_count,
        ]
    }

    pub(super) fn sum_workers<'a>(worker_stats: impl Iterator<Item = &'a Self> + Clone) -> OperationStats {
        let [hit_count, miss_count, change_count, expired_key_count, expired_field_count, evicted_key_count] =
            sum_each_field(worker_stats.map(Self::to_array));
        OperationStats {
            hit_count,
            miss_count,
            change_count,
            expired_key_count,
            expired_field_count,
            evicted_key_count,
        }
    }
}

fn sum_each_field<'a, const N: usize>(
    worker_stats: impl Iterator<Item = [&'a SingleWriterCounter; N]> + Clone,
) -> [u64; N] {
    std::array::from_fn(|field_index| {
        SingleWriterCounter::sum_counters(worker_stats.clone().map(|fields| fields[field_index]))
    })
}
