//! Decides when the elements of a large collection are compressed and decompressed, and does the accounting.

use std::sync::atomic::Ordering::AcqRel;

use super::record_writer::RecordWriter;
use super::worker_context::WorkerState;
use crate::codec::{CompressionMode, FrameSet};
use crate::memory::KIB;
use crate::store::eviction::RecordMetadata;
use crate::store::raw::{EvictionMetadata, IndexEntry, LockedRecord, NewValue, StoredValue};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::types::{CompressionProgress, EntryCompressor, LargeEncoding, PageDeque};

/// The uncompressed bytes that one step compresses while it holds a shard lock.
const BYTES_PER_STEP: usize = 32 * KIB;
/// A collection returns to the window queue once new elements make up its size divided by this.
const PENDING_BYTES_DIVISOR: usize = 4;
const MIN_PENDING_BYTES: usize = KIB;
/// A read usually decodes one element, and a promotion decodes and later encodes all, so it takes this many reads of each.
const READS_PER_PROMOTED_ELEMENT: usize = 64;
/// A collection with more compressed bytes is not decompressed for being hot, because that would delay the reader.
const MAX_PROMOTED_BYTES: usize = 256 * KIB;

impl RecordWriter<'_> {
    /// Runs one compression step on the collection in `entry`, which also replaces frames that reference a dictionary
    /// in `retired_mask`. Returns `None` if there is nothing to do.
    pub fn compress_elements(
        &mut self,
        entry: &mut IndexEntry,
        retired_mask: u64,
    ) -> Option<CompressionProgress> {
        let (store, key_hash) = (self.store, entry.key().hash());
        let value = &mut entry.as_object_mut()?.value;
        // Editing a value that another key or an export shares makes a copy.
        if !value.as_pages()?.needs_compression(&store.codecs, retired_mask)
            || value.is_shared() && !store.has_memory_for(value.get_heap_bytes())
        {
            return None;
        }
        let WorkerState { codec_context, frame_buffer, .. } = &mut *self.state;
        let mut compressor =
            EntryCompressor { codecs: &store.codecs, codec_context, frame_buffer, key_hash, retired_mask };
        let progress = value.as_pages_mut()?.compress_entries(&mut compressor, BYTES_PER_STEP);
        self.update_object_footprint(entry);
        self.record_element_dictionaries(entry.as_record()?);
        Some(progress)
    }

    /// Moves a collection with many uncompressed elements back to the window queue, so that they are compressed when
    /// it leaves. Its current queue may be scanned much later, or never.
    #[inline]
    pub fn requeue_grown_collection(&mut self, entry: &mut IndexEntry) {
        if let Some(record) = entry.as_record()
            && let Some(pages) = get_pages(record)
            && pages.pending_bytes()
                >= (record.get_footprint().stored_bytes / PENDING_BYTES_DIVISOR).max(MIN_PENDING_BYTES)
            && !self.store.index.segment_pool.get_record_segment(*record).metadata.queue().is_uncompressed()
            && self.store.codecs.mode() != CompressionMode::None
        {
            self.move_record_to_queue(entry, EvictionQueue::Window);
        }
    }

    /// Stores the collection in `entry` uncompressed, if its key is read so often that repeated decompression costs
    /// more than compressing it again later.
    #[inline]
    pub fn decompress_elements_if_hot(&mut self, entry: &mut IndexEntry) {
        if let Some(record) = entry.as_record()
            && let Some(pages) = get_pages(record)
            && let raw_bytes @ 1..=MAX_PROMOTED_BYTES = pages.get_frames().map_or(0, FrameSet::raw_bytes)
            && record.get_eviction_metadata().frequency == EvictionMetadata::MAX_FREQUENCY
            && self.state.rng.usize(..READS_PER_PROMOTED_ELEMENT * pages.len()) == 0
            && self.store.codecs.mode() == CompressionMode::Auto
            && self.store.has_memory_for(2 * raw_bytes)
            && let Some(object) = entry.as_object_mut().filter(|object| !object.value.is_shared())
            && let Some(pages) = object.value.as_pages_mut()
        {
            pages.decompress_entries();
            self.update_object_footprint(entry);
            self.move_record_to_queue(entry, EvictionQueue::HotUncompressed);
        }
    }

    /// Moves the record of `entry`, unchanged, to the tail of `queue`.
    pub fn move_record_to_queue(&mut self, entry: &mut IndexEntry, queue: EvictionQueue) {
        if let Some(metadata) = entry.as_record().map(RecordMetadata::from_record) {
            self.write_record(entry, metadata.to_new_record(NewValue::Inherited), queue);
        }
    }

    /// Records the dictionaries of the elements of `record` in its segment, where dictionary collection finds them.
    #[inline]
    pub fn record_element_dictionaries(&self, record: LockedRecord) {
        if let Some(frames) = get_pages(record).and_then(PageDeque::get_frames) {
            let metadata = &self.store.index.segment_pool.get_record_segment(*record).metadata;
            metadata.dictionary_mask.fetch_or(frames.get_dictionary_mask(), AcqRel);
        }
    }
}

#[inline]
fn get_pages(record: LockedRecord<'_>) -> Option<&PageDeque> {
    if let StoredValue::Object(object) = record.get_stored_value() { object.value.as_pages() } else { None }
}
