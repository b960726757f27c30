//! Scans a segment's records, and relocates, compresses or evicts each.

use std::cell::LazyCell;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use super::collection_compression::compress_collection;
use super::demotion::try_demote_record;
use crate::codec::CompressionMode;
use crate::store::changes::KeyChange;
use crate::store::eviction::{
    EvictionDecision, EvictionMode, LockRequest, OldestSegment, RecordMetadata, decide_eviction,
};
use crate::store::keyspace::{RecordWriter, StoreGuard};
use crate::store::raw::{IndexEntry, NewValue, RecordHeader, SegmentGuard, SegmentId, StoredValue};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::types::blob::BLOB_BLOCK_BYTES;

/// The number of records by which index prefetching leads the scan.
const PREFETCH_DISTANCE: usize = 6;
/// A value is not evicted if recompression shrinks it to this percentage of its size.
pub(super) const SECOND_CHANCE_SIZE_PERCENT: usize = 87;
/// A value that is relocated anyway may grow to this percentage, because that releases a retired dictionary.
const MAX_REENCODED_SIZE_PERCENT: usize = 110;

/// Applies the eviction decision to about `max_scan_bytes` of the oldest records in `queue`. Returns the bytes
/// scanned, or `None` if the queue is empty or `guard` cannot wait for its locks.
pub(super) fn scan_queue(
    guard: &mut StoreGuard,
    queue: EvictionQueue,
    max_scan_bytes: usize,
    mode: EvictionMode,
) -> Option<usize> {
    let store = guard.store();
    let (pool, policy) = (&store.index.segment_pool, store.eviction.policy());
    let cursor = &mut guard.writer.state.reclaim_state.queue_cursors[queue as usize];
    let (segment_guard, end_offset) = match store.eviction.queues.lock_oldest_segment(pool, queue, cursor) {
        OldestSegment::Found(segment_guard, end_offset) => (segment_guard, end_offset),
        OldestSegment::Busy(segment_id) if !guard.locks.holds_shards() => {
            pool.wait_until_unlocked(segment_id);
            return Some(0);
        }
        OldestSegment::Busy(_) | OldestSegment::Empty => return None,
    };
    let is_shrinking = mode == EvictionMode::Shrink;
    let is_outdated = !is_shrinking
        && segment_guard.segment.metadata.codec_generation.load(Relaxed) != store.codecs.get_generation();
    let has_ghost_entries = !is_shrinking && !matches!(queue, EvictionQueue::Main | EvictionQueue::Demoted);
    let ghost_table = LazyCell::new(|| store.eviction.ghost_table.load_entries());
    let is_rechecking = store.eviction.non_evictable_recheck_bytes.load(Relaxed) > 0;
    let evict_record = |writer: &mut RecordWriter, entry: &mut IndexEntry, metadata: RecordMetadata| {
        if is_outdated && try_recompress_record(writer, entry, metadata, queue, SECOND_CHANCE_SIZE_PERCENT) {
            return;
        }
        if is_in_use(writer, entry, mode)
            || (has_ghost_entries && ghost_table.test_and_toggle_key(entry.key().hash()))
        {
            relocate_record(writer, entry, metadata.reset_frequency(), EvictionQueue::Main, false);
        } else if !try_demote_record(writer, entry, metadata, queue) {
            writer.delete_record(entry, KeyChange::Evicted);
        }
    };
    scan_segment(guard, segment_guard, end_offset, max_scan_bytes, mode, |writer, entry, mut metadata| {
        if is_rechecking
            && metadata.is_lock()
            && let Some(record) = entry.as_record()
        {
            let value_len = record.get_footprint().raw_bytes;
            metadata = writer.apply_lock_quota(record.get_key(), metadata, value_len, LockRequest::Retain);
        }
        match decide_eviction(queue, metadata, policy.may_evict_entry(metadata), mode) {
            EvictionDecision::Move(destination_queue, eviction) => relocate_record(
                writer,
                entry,
                RecordMetadata { eviction, ..metadata },
                destination_queue,
                is_outdated || queue.is_uncompressed(),
            ),
            EvictionDecision::Evict => evict_record(writer, entry, metadata),
        }
    })
}

/// Returns true for an operand of the running command. In normal mode, also returns true for a pinned key, and for a
/// value whose eviction would free nothing yet because a reply shares it.
fn is_in_use(writer: &mut RecordWriter, entry: &mut IndexEntry, mode: EvictionMode) -> bool {
    writer.memory.operands.as_mut().is_some_and(|operands| operands.try_skip_key(entry.key()))
        || (mode == EvictionMode::Normal
            && (writer.pinned_key_hashes.contains(&entry.key().hash())
                || entry.as_object_mut().is_some_and(|object| object.value.is_shared())))
}

/// Relocates about `max_scan_bytes` of the live records in sealed segment `segment_id` to the tail of their queue,
/// and frees the segment after the last. Returns the bytes scanned, or `None` if it is open or locked.
pub(super) fn compact_segment(
    guard: &mut StoreGuard,
    segment_id: SegmentId,
    max_scan_bytes: usize,
) -> Option<usize> {
    let store = guard.store();
    let segment_guard = store
        .index
        .segment_pool
        .try_lock_segment(segment_id)
        .filter(|segment_guard| segment_guard.segment.is_sealed())?;
    let segment_metadata = &segment_guard.segment.metadata;
    let queue = segment_metadata.queue();
    let is_outdated = segment_metadata.codec_generation.load(Relaxed) != store.codecs.get_generation();
    scan_segment(
        guard,
        segment_guard,
        usize::MAX,
        max_scan_bytes,
        EvictionMode::Normal,
        |writer, entry, metadata| relocate_record(writer, entry, metadata, queue, is_outdated),
    )
}

/// Passes each live record before `end_offset` to `process`, which must relocate or remove it. Stops after
/// `max_scan_bytes`, and returns the bytes scanned.
///
/// If `guard` holds shard locks, the scan must not block on another, so it stops at a record whose shard another
/// thread holds. It returns `None` if that is the first.
fn scan_segment(
    guard: &mut StoreGuard,
    segment_guard: SegmentGuard,
    end_offset: usize,
    max_scan_bytes: usize,
    mode: EvictionMode,
    mut process: impl FnMut(&mut RecordWriter, &mut IndexEntry, RecordMetadata),
) -> Option<usize> {
    let index = &guard.store().index;
    let (holds_shards, held_shard_count) = (guard.locks.holds_shards(), guard.locks.count_locked_shards());
    let held_object_count = guard.writer.state.pending_drops.len();
    // Relocated records are no new memory, so they must not consume the command's reservation.
    let empty_reservation = guard.store().budget.reserve_from_margin(0);
    let reservation = mem::replace(guard.writer.memory.reservation_mut(), empty_reservation);
    let mut scanned_bytes = 0;
    let mut is_blocked = false;
    // A large blob leaves an uncompressed queue without being read. If it cost its full size, only one would
    // leave for each that enters, and the queue would never shrink.
    let is_uncompressed = segment_guard.segment.metadata.queue().is_uncompressed();
    let get_scan_cost = |memory_bytes| {
        if is_uncompressed && memory_bytes > BLOB_BLOCK_BYTES { BLOB_BLOCK_BYTES / 2 } else { memory_bytes }
    };
    let prefetch_index_entry = |header: RecordHeader| {
        if !header.is_dead() {
            index.prefetch_entry(index.hash_record_key(header));
        }
    };
    let mut lookahead_headers = segment_guard.iter_records();
    lookahead_headers.by_ref().take(PREFETCH_DISTANCE).for_each(prefetch_index_entry);
    for header in segment_guard
        .iter_records()
        .take_while(|&header| segment_guard.get_record_offset(header) < end_offset)
    {
        if scanned_bytes >= max_scan_bytes || segment_guard.segment.is_fully_dead() {
            break;
        }
        if let Some(upcoming_header) = lookahead_headers.next() {
            prefetch_index_entry(upcoming_header);
        }
        if header.is_dead() {
            scanned_bytes += 1;
        } else if holds_shards && !guard.locks.try_lock_record(header) {
            is_blocked = true;
            break;
        } else {
            let progress = compress_collection(guard, header, mode);
            scanned_bytes += progress.scanned_bytes;
            if progress.is_unfinished {
                guard.locks.unlock_shards_after(held_shard_count);
                break;
            }
            scanned_bytes += get_scan_cost(process_record(guard, header, &mut process));
            guard.locks.unlock_shards_after(held_shard_count);
            // The caller needs the memory now, so even a large value is freed synchronously.
            guard.writer.state.pending_drops.truncate(held_object_count);
        }
        segment_guard.advance_scan_offset(header);
    }
    drop(lookahead_headers);
    guard.store().eviction.queues.release_segment(segment_guard);
    *guard.writer.memory.reservation_mut() = reservation;
    (scanned_bytes > 0 || !is_blocked).then_some(scanned_bytes)
}

/// Locks the record at `header`, and passes it to `process` if it is live. Returns the memory that it used.
fn process_record(
    guard: &mut StoreGuard,
    header: RecordHeader,
    process: impl FnOnce(&mut RecordWriter, &mut IndexEntry, RecordMetadata),
) -> usize {
    let mut memory_bytes = header.get_size();
    if let Some(mut entry) = guard.writer.find_entry_for_record(&mut guard.locks, header) {
        guard.writer.expire_entry_if_due(&mut entry);
        if let Some(record) = entry.as_record() {
            memory_bytes = record.get_memory_bytes();
            let metadata = RecordMetadata::from_record(record);
            process(&mut guard.writer, &mut entry, metadata);
        }
    }
    memory_bytes
}

/// Moves the record of `entry` to the tail of `queue`. If `is_outdated`, it first tries the current codecs.
fn relocate_record(
    writer: &mut RecordWriter,
    entry: &mut IndexEntry,
    metadata: RecordMetadata,
    queue: EvictionQueue,
    is_outdated: bool,
) {
    let queue = entry.as_record().map_or(queue, |record| queue.select_for_encoding(record.get_encoding()));
    if queue.is_uncompressed()
        || !(is_outdated && try_recompress_record(writer, entry, metadata, queue, MAX_REENCODED_SIZE_PERCENT))
    {
        writer.write_record(entry, metadata.to_new_record(NewValue::Inherited), queue);
    }
}

/// Moves the record of `entry` to `queue` compressed, and returns false if that saves nothing. A new frame may have
/// at most `max_size_percent` of the old frame's size.
fn try_recompress_record(
    writer: &mut RecordWriter,
    entry: &mut IndexEntry,
    metadata: RecordMetadata,
    queue: EvictionQueue,
    max_size_percent: usize,
) -> bool {
    let codecs = &writer.store.codecs;
    let max_frame_bytes = match entry.as_record().map(|record| record.get_stored_value()) {
        _ if codecs.mode() == CompressionMode::None => return false,
        Some(StoredValue::Compressed(frame)) if codecs.should_recompress_frame(frame) => {
            frame.len() * max_size_percent / 100
        }
        Some(StoredValue::Compressed(_) | StoredValue::OnDisk(_)) | None => return false,
        Some(StoredValue::Raw(_) | StoredValue::Object(_)) => usize::MAX,
    };
    let is_recompressed = writer.recompress_value(entry, metadata, max_frame_bytes, queue);
    if !is_recompressed {
        writer.enqueue_compression(entry);
    }
    is_recompressed
}
