//! Re-encodes the last values that reference a retired dictionary.
//!
//! A queue with no insertions is never scanned, so those values could stay indefinitely and use up the quota for
//! new dictionaries. Each segment records which dictionaries it may reference, so few segments are scanned.
//!
//! A legacy dictionary may hold fragments of deleted values, so all of its values are rewritten, also those on disk.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::demotion::try_demote_record;
use super::reserve_for_command;
use crate::codec;
use crate::memory::KIB;
use crate::store::eviction::RecordMetadata;
use crate::store::keyspace::{RecordWriter, StoreGuard};
use crate::store::raw::{IndexEntry, RecordHeader, SegmentId, StoredValue, ValueEncoding};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::{MemoryPurpose, Store};

/// The scan cost of one read from the disk tier, which bounds how long the context stays locked.
const DISK_READ_COST_BYTES: usize = 8 * KIB;
/// Set in a sealed segment's `dictionary_mask` once its scan for stubs is scheduled. No dictionary uses this bit.
const STUB_SCAN_BIT: u64 = 1 << 63;

/// Re-encodes about `step_bytes` uncompressed bytes for each lock of the context, until time or memory runs out.
pub(super) fn collect_retired_dictionaries(
    store: &Store,
    step_bytes: usize,
    has_time_left: impl Fn() -> bool,
) {
    let pool = &store.index.segment_pool;
    let retired_mask = store.codecs.find_collectable_dictionaries();
    let legacy_mask = store.codecs.get_legacy_dictionaries();
    for segment_id in 0..pool.segment_count() {
        if legacy_mask != 0 && store.disk_tier().is_some() {
            schedule_stub_scan(store, segment_id, legacy_mask);
        }
        while pool.get_segment(segment_id).metadata.dictionary_mask.load(Relaxed) & retired_mask != 0 {
            let mut guard = store.lock_background_context();
            if !has_time_left()
                || reserve_for_command(&mut guard, step_bytes + codec::MAX_RAW_BYTES, MemoryPurpose::Write)
                    .is_err()
            {
                return;
            }
            if !reencode_segment_frames(&mut guard, segment_id, retired_mask, step_bytes) {
                break;
            }
        }
    }
}

/// Schedules a scan of segment `segment_id` if it may hold stubs. A segment does not record their dictionaries, so it
/// is assumed to need all dictionaries in `legacy_mask`: in each round while it is open, and once after it is sealed.
fn schedule_stub_scan(store: &Store, segment_id: SegmentId, legacy_mask: u64) {
    let _guard = store.lock_background_context();
    let Some(segment_guard) = store.index.segment_pool.try_lock_segment(segment_id) else { return };
    let metadata = &segment_guard.segment.metadata;
    if metadata.queue().may_hold_stubs() && metadata.dictionary_mask.load(Relaxed) & STUB_SCAN_BIT == 0 {
        let final_scan_bit = if segment_guard.segment.is_sealed() { STUB_SCAN_BIT } else { 0 };
        metadata.dictionary_mask.fetch_or(legacy_mask | final_scan_bit, AcqRel);
    }
    store.eviction.queues.release_segment(segment_guard);
}

/// Re-encodes the frames in segment `segment_id` that reference a dictionary in `dictionary_mask`. Returns false if
/// it re-encoded none, for example because another thread has locked the segment.
fn reencode_segment_frames(
    guard: &mut StoreGuard,
    segment_id: SegmentId,
    dictionary_mask: u64,
    max_scan_bytes: usize,
) -> bool {
    let store = guard.store();
    let Some(segment_guard) = store.index.segment_pool.try_lock_segment(segment_id) else { return false };
    let metadata = &segment_guard.segment.metadata;
    // Cleared first: a frame that is added concurrently is either seen by the scan, or sets its bit again.
    let previous_mask = metadata.dictionary_mask.fetch_and(!dictionary_mask, AcqRel);
    let mut scanned_bytes = 0;
    let may_need_dictionary =
        |header: &RecordHeader| header.get_encoding() != ValueEncoding::Raw && !header.is_dead();
    for header in segment_guard.iter_records().filter(may_need_dictionary) {
        if scanned_bytes >= max_scan_bytes {
            metadata.dictionary_mask.fetch_or(previous_mask, Relaxed);
            break;
        }
        scanned_bytes += reencode_record(guard, header, dictionary_mask, metadata.queue());
    }
    store.eviction.queues.release_segment(segment_guard);
    scanned_bytes > 0
}

/// Re-encodes the record at `header` if necessary, and returns the scan cost in uncompressed bytes.
fn reencode_record(
    guard: &mut StoreGuard,
    header: RecordHeader,
    dictionary_mask: u64,
    queue: EvictionQueue,
) -> usize {
    let store = guard.store();
    let mut scanned_bytes = 0;
    if let Some(mut entry) = guard.writer.find_entry_for_record(&mut guard.locks, header)
        && let Some(record) = entry.as_record()
    {
        match record.get_stored_value() {
            StoredValue::Compressed(frame) if codec::get_dictionary_mask(frame) & dictionary_mask != 0 => {
                scanned_bytes = reencode_frame(&mut guard.writer, &mut entry, queue);
            }
            StoredValue::OnDisk(stub)
                if stub
                    .get_frame_header()
                    .is_some_and(|frame_header| store.codecs.has_legacy_dictionary(frame_header)) =>
            {
                let raw_len = reencode_disk_value(&mut guard.writer, entry);
                if raw_len.is_none() {
                    // The next round scans the segment again.
                    store
                        .index
                        .segment_pool
                        .get_record_segment(header)
                        .metadata
                        .dictionary_mask
                        .fetch_and(!STUB_SCAN_BIT, AcqRel);
                }
                scanned_bytes = DISK_READ_COST_BYTES + raw_len.unwrap_or(0);
            }
            StoredValue::Object(object)
                if object.value.as_pages().is_some_and(|pages| pages.has_frames_in_mask(dictionary_mask)) =>
            {
                // The segment stays marked until a step finds no such frame.
                guard.writer.record_element_dictionaries(record);
                let progress = guard.writer.compress_elements(&mut entry, dictionary_mask);
                scanned_bytes = progress.unwrap_or_default().scanned_bytes;
            }
            _ => {}
        }
    }
    guard.locks.unlock_shards();
    scanned_bytes
}

/// Rewrites the frame in `entry` with the current dictionaries, or raw. Returns its uncompressed length.
fn reencode_frame(writer: &mut RecordWriter, entry: &mut IndexEntry, queue: EvictionQueue) -> usize {
    let Some(record_metadata) = entry.as_record().map(RecordMetadata::from_record) else { return 0 };
    // `recompress_value` leaves the value in `decode_buffer` even if it fails.
    if !writer.recompress_value(entry, record_metadata, usize::MAX, queue) {
        writer.write_decoded_value(entry, record_metadata, queue);
    }
    writer.state.decode_buffer.len()
}

/// Reads the frame of the stub in `entry`, re-encodes it and demotes it again. Returns its uncompressed length,
/// or `None` if the read failed.
fn reencode_disk_value(writer: &mut RecordWriter, entry: IndexEntry) -> Option<usize> {
    let mut entry = writer.load_and_promote_value(entry).ok()?;
    let record = entry.as_record()?;
    let StoredValue::Compressed(frame) = record.get_stored_value() else { return None };
    let frame_len = frame.len();
    let record_metadata = RecordMetadata::from_record(record);
    let queue = writer.select_post_compression_queue(record_metadata);
    let raw_len = reencode_frame(writer, &mut entry, queue);
    writer.store.codecs.sample_legacy_value(entry.key().hash(), &writer.state.decode_buffer, frame_len);
    try_demote_record(writer, &mut entry, record_metadata, queue);
    Some(raw_len)
}
