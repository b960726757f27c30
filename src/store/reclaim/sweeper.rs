//! Active expiry: frees expired keys that no command accesses.
//!
//! A timer for each key would cost too much memory, so each segment stores the time of its next scan. A scan frees
//! the expired records and builds a bounded queue of those that expire next. One scan therefore serves hundreds of
//! expiries, and a single expiring key among millions is still removed on time.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crate::store::keyspace::StoreGuard;
use crate::store::raw::{RecordHeader, SegmentId, SegmentPool, ValueEncoding};

const MAX_EXPIRY_ENTRIES: usize = 256;

pub(super) fn is_sweep_due(pool: &SegmentPool, segment_id: SegmentId, now_ms: u64) -> bool {
    let segment = pool.get_segment(segment_id);
    segment.used_bytes() > 0
        && segment
            .metadata
            .next_scan_at_ms
            .load(Relaxed)
            .min(segment.metadata.next_expiry_at_ms.load(Relaxed))
            <= now_ms
}

/// Frees the expired records in segment `segment_id`, unless another thread has locked it.
pub(super) fn sweep_segment(guard: &mut StoreGuard, segment_id: SegmentId) {
    let store = guard.store();
    let now_ms = guard.get_time_ms();
    let Some(mut segment_guard) = store.index.segment_pool.try_lock_segment(segment_id) else { return };
    let metadata = &segment_guard.segment.metadata;
    if metadata.next_scan_at_ms.load(Relaxed) <= now_ms {
        metadata.next_scan_at_ms.swap(u64::MAX, AcqRel);

        let can_expire = |header: RecordHeader| {
            header.has_expiry_field() || header.get_encoding() == ValueEncoding::Object
        };
        let first_omitted_ms = segment_guard.rebuild_expiry_queue(MAX_EXPIRY_ENTRIES, |header| {
            can_expire(header).then(|| sweep_record(guard, header)).flatten()
        });
        if let Some(time_ms) = first_omitted_ms {
            metadata.schedule_scan(time_ms);
        }
    }
    while let Some(header) = segment_guard.pop_due_record(now_ms) {
        if let Some(postponed_ms) = sweep_record(guard, header) {
            metadata.schedule_scan(postponed_ms);
        }
    }
    metadata.next_expiry_at_ms.store(segment_guard.peek_expiry_time().unwrap_or(u64::MAX), Relaxed);
    store.eviction.queues.release_segment(segment_guard);
}

/// Frees the record at `header` if it has expired or was flushed; otherwise returns its next expiry time.
pub(super) fn sweep_record(guard: &mut StoreGuard, header: RecordHeader) -> Option<u64> {
    if header.is_dead() {
        return None;
    }
    let next_expiry_ms =
        guard.writer.find_entry_for_record(&mut guard.locks, header).and_then(|mut entry| {
            guard.writer.expire_entry_if_due(&mut entry);
            entry.as_record()?.get_next_expiry_time()
        });
    guard.locks.unlock_shards();
    guard.store().eviction.free_objects_lazily(&mut guard.writer.state.pending_drops);
    next_expiry_ms
}
