//! Frees the records of flushed databases.
//!
//! A flush only drops a database's index tables, so that it is fast. Each segment is then scanned once; for records
//! of other databases, only the header is read.

use std::sync::atomic::Ordering::Relaxed;

use super::sweeper::sweep_record;
use crate::store::keyspace::StoreGuard;

/// Frees the flushed records in the next segment. Returns false if no segment remains, or if `guard` holds shard locks.
pub(super) fn collect_flushed_records(guard: &mut StoreGuard) -> bool {
    if guard.locks.holds_shards() {
        return false;
    }
    let pool = &guard.store().index.segment_pool;
    let eviction = &guard.store().eviction;
    let Ok(remaining_segment_count) =
        eviction
            .flush_gc_segment_count
            .try_update(Relaxed, Relaxed, |remaining_segment_count| remaining_segment_count.checked_sub(1))
    else {
        return false;
    };
    let Some(segment_guard) = pool.try_lock_segment(remaining_segment_count - 1) else {
        eviction.flush_gc_segment_count.fetch_max(remaining_segment_count, Relaxed);
        pool.wait_until_unlocked(remaining_segment_count - 1);
        return true;
    };
    let flushed_mask = segment_guard.segment.metadata.flushed_database_mask.swap(0, Relaxed);
    for header in segment_guard.iter_records().take_while(|_| flushed_mask != 0) {
        if flushed_mask >> header.get_physical_database() & 1 == 1 {
            sweep_record(guard, header);
        }
    }
    eviction.queues.release_segment(segment_guard);
    true
}
