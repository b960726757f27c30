//! Compresses the large collections that a scan reaches, in steps of bounded cost.

use std::sync::atomic::Ordering::Relaxed;

use super::segment_scan::SECOND_CHANCE_SIZE_PERCENT;
use crate::store::eviction::{EvictionDecision, EvictionMode, RecordMetadata, decide_eviction};
use crate::store::keyspace::StoreGuard;
use crate::store::raw::{RecordHeader, SegmentId, ValueEncoding};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::types::CompressionProgress;
use crate::store::{Store, ValueType};

/// Runs one compression step if the record at `header` is a large collection, and leaves its shard locked. While the
/// result is unfinished, the scan must stay at this record, so that no key is evicted for memory that compression frees.
#[inline]
pub(super) fn compress_collection(
    guard: &mut StoreGuard,
    header: RecordHeader,
    mode: EvictionMode,
) -> CompressionProgress {
    let is_large_collection =
        header.get_encoding() == ValueEncoding::Object && header.get_value_type() != ValueType::String;
    is_large_collection.then(|| try_compress_record(guard, header, mode)).flatten().unwrap_or_default()
}

fn try_compress_record(
    guard: &mut StoreGuard,
    header: RecordHeader,
    mode: EvictionMode,
) -> Option<CompressionProgress> {
    let store = guard.store();
    let queue = store.index.segment_pool.get_record_segment(header).metadata.queue();
    let mut entry = guard.writer.find_entry_for_record(&mut guard.locks, header)?;
    let metadata = RecordMetadata::from_record(entry.as_record()?);
    match decide_eviction(queue, metadata, store.eviction.policy().may_evict_entry(metadata), mode) {
        EvictionDecision::Move(destination_queue, _) if destination_queue.is_uncompressed() => return None,
        EvictionDecision::Evict if mode == EvictionMode::Shrink => return None,
        _ => {}
    }
    let progress = guard.writer.compress_elements(&mut entry, 0)?;
    // Like a string, a collection that has shrunk gets a second chance.
    if matches!(queue, EvictionQueue::Small | EvictionQueue::Main)
        && progress.saved_percent >= 100 - SECOND_CHANCE_SIZE_PERCENT
    {
        guard.writer.move_record_to_queue(&mut entry, queue);
    }
    Some(progress)
}

/// Applies a new dictionary or mode to the collections in the open non-evictable segments. Those are not compacted, and
/// a few collections can fill the cache without filling a segment.
pub(super) fn recompress_open_segments(store: &Store, has_time_left: impl Fn() -> bool) {
    let pool = &store.index.segment_pool;
    if store.eviction.queues.get_queue_bytes(EvictionQueue::NonEvictable) <= store.get_writable_bytes() {
        return;
    }
    for segment_id in 0..pool.segment_count() {
        let segment = pool.get_segment(segment_id);
        while !segment.is_sealed()
            && segment.metadata.queue() == EvictionQueue::NonEvictable
            && segment.metadata.codec_generation.load(Relaxed) != store.codecs.get_generation()
            && has_time_left()
            && compress_next_collection(&mut store.lock_background_context(), segment_id)
        {}
    }
}

/// Runs one step on the first collection in segment `segment_id` that needs it. Returns false if there is none.
fn compress_next_collection(guard: &mut StoreGuard, segment_id: SegmentId) -> bool {
    let store = guard.store();
    let Some(segment_guard) = store.index.segment_pool.try_lock_segment(segment_id) else { return false };
    let has_compressed = segment_guard.iter_records().filter(|header| !header.is_dead()).any(|header| {
        let progress = compress_collection(guard, header, EvictionMode::Normal);
        guard.locks.unlock_shards();
        progress.scanned_bytes > 0
    });
    store.eviction.queues.release_segment(segment_guard);
    has_compressed
}
