//! Compresses blobs in the background with no lock held, so that no command waits for it.

use std::sync::Arc;

use super::reserve_memory;
use crate::codec::CodecContext;
use crate::memory::{KeyReference, Quota};
use crate::store::raw::HashedKey;
use crate::store::types::blob::BLOB_BLOCK_BYTES;
use crate::store::value::{HeapObject, HeapValue};
use crate::store::{MemoryPurpose, Store};

impl Store {
    /// Returns true if blobs arrive faster than they are compressed, so that keys would be evicted for memory that
    /// compression is about to free. A writer of `incoming_bytes` should then wait.
    pub fn is_compression_backlogged(&self, incoming_bytes: usize) -> bool {
        let limit_bytes = self.budget.limit_bytes();
        // A value is in memory three times: in its request, raw, and as the copy that is being compressed.
        let available_bytes = self.get_writable_bytes() - 3 * incoming_bytes.min(limit_bytes) as isize;
        let quota_bytes = self.budget.get_quota_bytes(Quota::CompressionBacklog) as isize;
        self.eviction.compression_queue.is_backlogged(available_bytes.max(quota_bytes))
    }

    /// Waits until [`Self::is_compression_backlogged`] is false.
    pub async fn wait_for_compression(&self, incoming_bytes: usize) {
        loop {
            let job_finished = self.eviction.compression_queue.job_finished.notified();
            if !self.is_compression_backlogged(incoming_bytes) {
                return;
            }
            job_finished.await;
        }
    }

    /// Compresses the next queued blob. Returns false if the queue is empty.
    pub fn compress_next_large_string(&self, codec_context: &mut CodecContext) -> bool {
        self.eviction.compression_queue.run_next_job(|physical_database, key| {
            compress_blob(self, self.index.hash_key(physical_database, key), codec_context);
        })
    }
}

fn compress_blob(store: &Store, key: HashedKey, codec_context: &mut CodecContext) -> Option<()> {
    // If the key is evicted meanwhile, the reference keeps its memory counted as a heap object, which writers wait for.
    let (_key_reference, raw_blob) =
        match store.lock_background_context().locks.lock_entry(key).as_object_mut()? {
            HeapObject { value: HeapValue::String(blob), .. } => {
                (KeyReference::new(blob.create_handle()), Arc::clone(blob))
            }
            _ => return None,
        };
    let compressed_blob = raw_blob.try_compress_blocks(|block, frame| {
        // The key was overwritten or evicted, and a writer may be waiting for its memory.
        if Arc::strong_count(&raw_blob) == 1 {
            return None;
        }
        let _reservation =
            reserve_memory(&mut store.lock_background_context(), BLOB_BLOCK_BYTES, MemoryPurpose::Background)
                .ok()?;
        Some(codec_context.compress_block(block, frame))
    })?;
    let guard = &mut store.lock_background_context();
    let mut entry = guard.locks.lock_entry(key);
    // `raw_blob` shares the blob, so a concurrent write has replaced it with a copy.
    match entry.as_object_mut()? {
        HeapObject { value: HeapValue::String(blob), .. } if Arc::ptr_eq(blob, &raw_blob) => {
            *blob = Arc::new(compressed_blob)
        }
        _ => return None,
    }
    guard.writer.update_object_footprint(&mut entry);
    Some(())
}
