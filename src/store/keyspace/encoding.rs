//! Selects a value's encoding (raw in its record, compressed, or a heap object) and writes it.

use std::mem;
use std::sync::Arc;

use super::record_writer::RecordWriter;
use super::worker_context::WorkerState;
use crate::codec::{self, CompressionMode};
use crate::memory::KIB;
use crate::store::StoreError;
use crate::store::changes::KeyChange;
use crate::store::eviction::{LockRequest, RecordMetadata};
use crate::store::raw::{EvictionMetadata, IndexEntry, LockedRecord, MAX_KEY_BYTES, NewValue, StoredValue};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::types::blob::Blob;
use crate::store::value::{HeapObject, HeapValue};

/// Longer values are heap objects: they would waste the end of a segment, and replies should share them.
pub const MAX_INLINE_VALUE_BYTES: usize = 16 * KIB;
pub const MAX_INLINE_FRAME_BYTES: usize = 32 * KIB;

impl RecordWriter<'_> {
    /// Stores a string or a packed collection that a client wrote.
    #[inline]
    pub fn write_value(
        &mut self,
        entry: &mut IndexEntry,
        metadata: RecordMetadata,
        bytes: &[u8],
    ) -> Result<(), StoreError> {
        let change = classify_write(entry)?;
        let mode = self.store.codecs.mode();
        if matches!(mode, CompressionMode::None | CompressionMode::Auto) {
            if !self.try_overwrite_value(entry, metadata, bytes) {
                let queue =
                    if mode == CompressionMode::Auto && self.is_incompressible(entry.key().hash(), bytes) {
                        self.select_post_compression_queue(metadata)
                    } else {
                        self.select_initial_queue(mode, metadata)
                    };
                self.write_raw_value(entry, metadata, bytes, queue);
            }
        } else if !self.try_write_compressed_value(
            entry,
            metadata,
            bytes,
            usize::MAX,
            self.select_initial_queue(mode, metadata),
        ) {
            self.write_raw_value(entry, metadata, bytes, self.select_initial_queue(mode, metadata));
            self.enqueue_compression(entry);
        }
        self.report_change(entry.key(), change);
        Ok(())
    }

    /// Stores a heap-allocated value that a client wrote.
    pub fn write_heap_value(
        &mut self,
        entry: &mut IndexEntry,
        metadata: RecordMetadata,
        value: HeapValue,
    ) -> Result<(), StoreError> {
        let change = classify_write(entry)?;
        self.write_record(
            entry,
            metadata.to_new_record(NewValue::Object(HeapObject::new(&self.store.budget, value))),
            EvictionQueue::Window,
        );
        self.report_change(entry.key(), change);
        Ok(())
    }

    /// Stores an imported `frame`, and takes ownership of its dictionary reference.
    pub fn write_imported_frame(&mut self, entry: &mut IndexEntry, metadata: RecordMetadata, frame: &[u8]) {
        let change = if entry.as_record().is_some() { KeyChange::Updated } else { KeyChange::Created };
        self.write_record(
            entry,
            metadata.to_new_record(NewValue::Compressed(frame)),
            self.select_post_compression_queue(metadata),
        );
        self.report_change(entry.key(), change);
    }

    /// Returns the queue for a value that needs no further compression attempt.
    pub fn select_post_compression_queue(&self, metadata: RecordMetadata) -> EvictionQueue {
        match self.select_initial_queue(CompressionMode::None, metadata) {
            EvictionQueue::Small if metadata.eviction.frequency > 0 => EvictionQueue::Main,
            queue => queue,
        }
    }

    /// Sets or clears the expiry time of `entry`, if its key exists.
    pub fn write_expiry_time(
        &mut self,
        entry: &mut IndexEntry,
        expires_at_ms: Option<u64>,
    ) -> Result<(), StoreError> {
        let Some(record) = entry.as_record() else { return Ok(()) };
        let old_metadata = RecordMetadata::from_record(record);
        let record_bytes = record.get_size();
        let encoding = record.get_encoding();
        let mut metadata = RecordMetadata { expires_at_ms, ..old_metadata };
        if let Some(request) = LockRequest::from_entry(old_metadata, LockRequest::Retain) {
            metadata =
                self.apply_lock_quota(record.get_key(), metadata, record.get_footprint().raw_bytes, request);
        }
        if metadata.eviction != old_metadata.eviction || !self.try_update_expiry(entry, expires_at_ms) {
            self.check_reservation(record_bytes)?;
            self.write_record(
                entry,
                metadata.to_new_record(NewValue::Inherited),
                EvictionQueue::Window.select_for_encoding(encoding),
            );
        }
        self.report_change(entry.key(), KeyChange::Updated);
        Ok(())
    }

    #[inline]
    pub fn write_raw_value(
        &mut self,
        entry: &mut IndexEntry,
        metadata: RecordMetadata,
        bytes: &[u8],
        queue: EvictionQueue,
    ) {
        let budget = &self.store.budget;
        let value = match bytes.len() {
            ..=MAX_INLINE_VALUE_BYTES => NewValue::Raw(bytes),
            _ => NewValue::Object(HeapObject::new(
                budget,
                HeapValue::String(Arc::new(Blob::new(budget, bytes))),
            )),
        };
        self.write_record(entry, metadata.to_new_record(value), queue);
    }

    /// Compresses and stores `raw_value`. Returns false, and stores nothing, unless the frame fits in `max_frame_bytes`.
    pub fn try_write_compressed_value(
        &mut self,
        entry: &mut IndexEntry,
        metadata: RecordMetadata,
        raw_value: &[u8],
        max_frame_bytes: usize,
        queue: EvictionQueue,
    ) -> bool {
        let state = &mut *self.state;
        let is_compressed = raw_value.len() <= codec::MAX_RAW_BYTES
            && state.codec_context.compress_value(entry.key().hash(), raw_value, &mut state.frame_buffer);
        is_compressed && self.try_write_frame(entry, metadata, max_frame_bytes, queue)
    }

    /// Rewrites the value of `entry` compressed. Returns false, and stores nothing, unless the frame fits in
    /// `max_frame_bytes`.
    pub fn recompress_value(
        &mut self,
        entry: &mut IndexEntry,
        metadata: RecordMetadata,
        max_frame_bytes: usize,
        queue: EvictionQueue,
    ) -> bool {
        let Some(record) = entry.as_record() else { return false };
        let state = &mut *self.state;
        let is_compressed = match record.get_stored_value() {
            StoredValue::Raw(bytes) => {
                state.codec_context.compress_value(entry.key().hash(), bytes, &mut state.frame_buffer)
            }
            StoredValue::Compressed(frame) => {
                state.decode_frame(frame);
                state.codec_context.recompress_value(&state.decode_buffer, &mut state.frame_buffer)
            }
            StoredValue::Object(HeapObject { value: HeapValue::String(blob), .. }) => {
                blob.as_slice().is_some_and(|bytes| {
                    state.codec_context.compress_value(entry.key().hash(), bytes, &mut state.frame_buffer)
                })
            }
            StoredValue::Object(_) | StoredValue::OnDisk(_) => false,
        };
        is_compressed && self.try_write_frame(entry, metadata, max_frame_bytes, queue)
    }

    /// Stores the value in `decode_buffer` uncompressed, if its key is read so often that repeated decompression
    /// costs more than compressing it again later.
    pub fn decompress_value_if_hot(&mut self, mut entry: IndexEntry) {
        const READS_PER_PROMOTION: u8 = 16;
        let Some(metadata) = entry.as_record().map(RecordMetadata::from_record) else { return };
        if metadata.eviction.frequency == EvictionMetadata::MAX_FREQUENCY
            && self.state.rng.u8(..READS_PER_PROMOTION) == 0
            && self.store.codecs.mode() == CompressionMode::Auto
            && self.store.has_memory_for(self.state.decode_buffer.len())
        {
            self.write_decoded_value(&mut entry, metadata, EvictionQueue::HotUncompressed);
        }
    }

    /// Stores the value in `decode_buffer` uncompressed.
    pub fn write_decoded_value(
        &mut self,
        entry: &mut IndexEntry,
        metadata: RecordMetadata,
        queue: EvictionQueue,
    ) {
        let decoded_value = mem::take(&mut self.state.decode_buffer);
        self.write_raw_value(entry, metadata, &decoded_value, queue);
        self.state.decode_buffer = decoded_value;
    }

    /// Queues the blob of `entry` for background compression, at most once, unless its samples are incompressible.
    pub fn enqueue_compression(&mut self, entry: &mut IndexEntry) {
        let key = entry.key();
        if let Some(HeapObject {
            value: HeapValue::String(blob),
            is_queued_for_compression: is_queued @ false,
            ..
        }) = entry.as_object_mut()
        {
            *is_queued = true;
            let WorkerState { codec_context, frame_buffer, .. } = &mut *self.state;
            if blob
                .iter_sample_blocks()
                .any(|block| codec_context.is_likely_compressible(block, frame_buffer))
            {
                self.store.eviction.compression_queue.enqueue_key(key, blob.len());
            }
        }
    }

    /// Moves a blob that has grown back to the window queue, so that it is compressed again when it leaves.
    pub fn requeue_grown_string(&mut self, entry: &mut IndexEntry) {
        let was_queued =
            entry.as_object_mut().is_some_and(|object| mem::take(&mut object.is_queued_for_compression));
        if was_queued {
            self.move_record_to_queue(entry, EvictionQueue::Window);
        }
    }

    /// Returns true if `bytes` will not be compressed, so it can skip the window queue and save one relocation.
    #[inline]
    fn is_incompressible(&mut self, key_hash: u64, bytes: &[u8]) -> bool {
        const MAX_UNCHECKED_BYTES: usize = 256;
        let WorkerState { codec_context, frame_buffer, .. } = &mut *self.state;
        bytes.len() > MAX_UNCHECKED_BYTES
            && codec_context.should_skip_compression(key_hash, bytes, frame_buffer)
    }

    /// Overwrites the value in place if the record's layout is unchanged, which creates no garbage.
    #[inline]
    fn try_overwrite_value(&self, entry: &mut IndexEntry, metadata: RecordMetadata, bytes: &[u8]) -> bool {
        let has_same_layout = |old_record: LockedRecord| {
            old_record.get_value_type() == metadata.value_type
                && bytes.len() <= MAX_INLINE_VALUE_BYTES
                && !old_record.has_metadata()
                && old_record.get_eviction_metadata().is_lock_key == metadata.eviction.is_lock_key
                && old_record.get_eviction_metadata().is_edited == metadata.eviction.is_edited
                && matches!(old_record.get_stored_value(), StoredValue::Raw(value) if value.len() == bytes.len() || old_record.can_resize_in_place(bytes.len()))
        };
        if !(entry.as_record().is_some_and(has_same_layout)
            && self.try_update_expiry(entry, metadata.expires_at_ms))
        {
            return false;
        }
        if let Some(value) = self.try_resize_value(entry, bytes.len()) {
            value.copy_from_slice(bytes);
        }
        if let Some(record) = entry.as_record()
            && record.get_eviction_metadata().frequency < metadata.eviction.frequency
        {
            record.increment_frequency();
        }
        true
    }

    fn try_write_frame(
        &mut self,
        entry: &mut IndexEntry,
        metadata: RecordMetadata,
        max_frame_bytes: usize,
        queue: EvictionQueue,
    ) -> bool {
        let frame = mem::take(&mut self.state.frame_buffer);
        let is_within_limit = frame.len() <= max_frame_bytes.min(MAX_INLINE_FRAME_BYTES);
        if is_within_limit {
            self.write_record(entry, metadata.to_new_record(NewValue::Compressed(&frame)), queue);
        } else {
            self.store.codecs.release_frame(&frame);
        }
        self.state.frame_buffer = frame;
        is_within_limit
    }

    /// Returns the queue for a new value. Only mode `auto` defers compression, by using the window queue.
    #[inline]
    fn select_initial_queue(&self, mode: CompressionMode, metadata: RecordMetadata) -> EvictionQueue {
        match mode {
            CompressionMode::Auto => EvictionQueue::Window,
            _ if self.store.eviction.policy().may_evict_entry(metadata) => EvictionQueue::Small,
            _ => EvictionQueue::NonEvictable,
        }
    }
}

#[inline]
fn classify_write(entry: &IndexEntry) -> Result<KeyChange, StoreError> {
    match entry.as_record() {
        Some(_) => Ok(KeyChange::Updated),
        None if entry.key().bytes().len() <= MAX_KEY_BYTES => Ok(KeyChange::Created),
        None => Err(StoreError::KeyTooLong),
    }
}
