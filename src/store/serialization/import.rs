//! Validates chunks and stores their keys.

use super::{CorruptDataError, chunk};
use crate::codec::{self, ReceivedDictionaries};
use crate::store::eviction::{LockRequest, RecordMetadata};
use crate::store::format::chunk_entry::{ChunkEntry, EDITED_STRING_KEY, EntryType};
use crate::store::format::large_value::LargeValueDecoder;
use crate::store::keyspace::{MAX_INLINE_FRAME_BYTES, RecordWriter};
use crate::store::raw::IndexEntry;
use crate::store::stub::DiskStub;
use crate::store::types::validate;
use crate::store::value::{HeapValue, ValueType};
use crate::store::{
    MAX_METADATA_BYTES, MemoryPurpose, Store, StoreError, StoreGuard, reserve_for_command, reserve_memory,
};

/// The number of chunk entries whose index entries are prefetched together.
const PREFETCH_BATCH_ENTRIES: usize = 16;
/// If a value over 1/16 of the memory limit does not fit beside the key's old value, the old one is deleted first.
const MAX_DUPLICATE_VALUE_DIVISOR: usize = 16;

/// The decoder of one stream. It must not be used after an error.
pub struct KeyImporter {
    dictionaries: ReceivedDictionaries,
    partial_key: Option<PartialKey>,
    /// The metadata of the next key.
    pending_metadata: Vec<u8>,
    /// Whether the next key is an edited string, if a metadata entry specified that.
    is_next_edited: Option<bool>,
    decode_buffer: Vec<u8>,
    frame_buffer: Vec<u8>,
    /// True if the stream was written with the disk tier's current generation, so that its stubs are valid.
    pub accepts_stubs: bool,
    /// Determines how much of the read reserve the keys may take.
    pub memory_purpose: MemoryPurpose,
    pub stats: ImportStats,
}

/// Counts a stream's keys by import result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ImportStats {
    pub stored_key_count: u64,
    pub expired_key_count: u64,
    /// Keys that did not fit in memory under the eviction policy.
    pub rejected_key_count: u64,
    /// The subset of `rejected_key_count` that the policy protects from eviction.
    pub rejected_protected_key_count: u64,
    /// Keys whose values were in a disk tier that no longer exists.
    pub lost_key_count: u64,
}

/// A key whose large value is incomplete.
struct PartialKey {
    entry_header: ChunkEntry<'static>,
    key: Vec<u8>,
    /// `None` if the value does not fit in memory.
    decoder: Option<LargeValueDecoder>,
}

impl KeyImporter {
    pub fn new(store: &Store) -> Self {
        let dictionaries = ReceivedDictionaries::new(&store.codecs);
        Self {
            dictionaries,
            partial_key: None,
            pending_metadata: Vec::new(),
            is_next_edited: None,
            decode_buffer: Vec::new(),
            frame_buffer: Vec::new(),
            accepts_stubs: false,
            memory_purpose: MemoryPurpose::Write,
            stats: ImportStats::default(),
        }
    }

    /// Returns false while a large value is incomplete.
    pub fn is_between_keys(&self) -> bool {
        self.partial_key.is_none()
    }

    /// Stores the keys of the stream's next `chunk`, replacing existing values and reclaiming memory as writes do.
    /// A key that has expired or does not fit is deleted. The caller must hold no shard lock.
    pub fn import_chunk(&mut self, store: &mut StoreGuard, chunk: &[u8]) -> Result<(), CorruptDataError> {
        self.import_chunk_with_effects(store, chunk, |_, _, _| Err(CorruptDataError::Malformed))
    }

    /// Like [`import_chunk`](Self::import_chunk), and calls `apply_effect` with the header and payload of each
    /// effect record, in stream order.
    pub fn import_chunk_with_effects<'s>(
        &mut self,
        store: &mut StoreGuard<'s>,
        chunk: &[u8],
        mut apply_effect: impl FnMut(&mut StoreGuard<'s>, &[u8], &[u8]) -> Result<(), CorruptDataError>,
    ) -> Result<(), CorruptDataError> {
        let mut content = chunk::verify_chunk(chunk)?;
        store.set_read_mode(false);
        let mut batch = Vec::with_capacity(PREFETCH_BATCH_ENTRIES);
        while !content.is_empty() {
            while !content.is_empty() && batch.len() < PREFETCH_BATCH_ENTRIES {
                let chunk_entry = batch.push_mut(ChunkEntry::read_entry(&mut content)?);
                store.prefetch_index_entry(store.hash_key(chunk_entry.database, chunk_entry.key));
            }
            for chunk_entry in batch.drain(..) {
                match chunk_entry.entry_type {
                    EntryType::Effect => apply_effect(store, chunk_entry.key, chunk_entry.payload)?,
                    _ => self.import_entry(store, chunk_entry)?,
                }
            }
        }
        Ok(())
    }

    fn import_entry(
        &mut self,
        store: &mut StoreGuard,
        mut chunk_entry: ChunkEntry,
    ) -> Result<(), CorruptDataError> {
        let KeyImporter {
            dictionaries,
            partial_key,
            pending_metadata,
            is_next_edited,
            decode_buffer,
            frame_buffer,
            accepts_stubs,
            memory_purpose,
            stats,
        } = self;
        let purpose = *memory_purpose;
        match chunk_entry.entry_type {
            EntryType::StringMetadata => *is_next_edited = Some(chunk_entry.key == EDITED_STRING_KEY),
            EntryType::Dictionary => {}
            _ => {
                let is_edited = is_next_edited.take().unwrap_or_else(|| chunk_entry.is_presumed_counter());
                chunk_entry.eviction.is_edited = is_edited && chunk_entry.value_type == ValueType::String;
                chunk_entry.eviction.is_lock_key &= !is_edited && chunk_entry.value_type == ValueType::String;
            }
        }
        let shared_store = store.store();
        match (chunk_entry.entry_type, &mut *partial_key) {
            (EntryType::Raw, None) => {
                validate_value(chunk_entry.value_type, chunk_entry.payload)?;
                store_entry(
                    store,
                    purpose,
                    chunk_entry,
                    pending_metadata,
                    stats,
                    |writer, index_entry, metadata| {
                        writer.write_value(index_entry, metadata, chunk_entry.payload)
                    },
                );
            }
            (EntryType::Frame, None) if chunk_entry.payload.len() <= MAX_INLINE_FRAME_BYTES => {
                dictionaries.decode_frame(chunk_entry.payload, decode_buffer)?;
                validate_value(chunk_entry.value_type, decode_buffer)?;
                store_entry(
                    store,
                    purpose,
                    chunk_entry,
                    pending_metadata,
                    stats,
                    |writer, index_entry, metadata| {
                        if !dictionaries.remap_frame(chunk_entry.payload, frame_buffer) {
                            return writer.write_value(index_entry, metadata, decode_buffer);
                        }
                        if shared_store.codecs.has_legacy_dictionary(frame_buffer) {
                            shared_store.codecs.sample_legacy_value(
                                index_entry.key().hash(),
                                decode_buffer,
                                frame_buffer.len(),
                            );
                        }
                        writer.write_imported_frame(index_entry, metadata, frame_buffer);
                        Ok(())
                    },
                );
            }
            (EntryType::LargeValueStart, None) => {
                let size_bytes = u64::from_le_bytes(
                    chunk_entry.payload.try_into().map_err(|_| CorruptDataError::Malformed)?,
                ) as usize;
                if size_bytes > shared_store.budget.limit_bytes() / MAX_DUPLICATE_VALUE_DIVISOR
                    && !shared_store.has_memory_for(size_bytes)
                {
                    store.remove_key(store.hash_key(chunk_entry.database, chunk_entry.key));
                    store.unlock_keys();
                }
                let decoder = reserve_memory(store, size_bytes, purpose)
                    .ok()
                    .map(|_| LargeValueDecoder::new(chunk_entry.value_type, &shared_store.budget));
                let entry_header = ChunkEntry { key: &[], payload: &[], ..chunk_entry };
                *partial_key = Some(PartialKey { entry_header, key: chunk_entry.key.to_vec(), decoder });
            }
            (EntryType::Part | EntryType::CompressedPart, Some(PartialKey { decoder, .. })) => {
                decoder.take_if(|decoder| {
                    reserve_memory(store, decoder.estimate_part_bytes(&chunk_entry), purpose).is_err()
                });
                if let Some(decoder) = decoder {
                    decoder.add_part(&chunk_entry, &shared_store.clock, Some(dictionaries))?;
                }
            }
            (EntryType::LargeValueEnd, Some(PartialKey { entry_header, key, decoder })) => {
                // The decoder keeps its charge until the record takes over. In between, reclaiming would measure the
                // value as untracked memory, and then count it twice.
                let decoder = decoder.take().map(LargeValueDecoder::finish_value_with_charge).transpose()?;
                store_entry(
                    store,
                    purpose,
                    ChunkEntry { key, ..*entry_header },
                    pending_metadata,
                    stats,
                    |writer, index_entry, metadata| {
                        let (value, _charge) = decoder.ok_or(StoreError::OutOfMemory)?;
                        write_imported_heap_value(writer, index_entry, metadata, value)
                    },
                );
                *partial_key = None;
            }
            (EntryType::OnDisk, None) if !*accepts_stubs => {
                pending_metadata.clear();
                stats.lost_key_count += 1;
            }
            (EntryType::OnDisk, None) if let Some(stub) = DiskStub::try_from_bytes(chunk_entry.payload) => {
                store_entry(
                    store,
                    purpose,
                    chunk_entry,
                    pending_metadata,
                    stats,
                    |writer, index_entry, metadata| {
                        frame_buffer.clear();
                        let has_dictionary = stub
                            .get_frame_header()
                            .is_none_or(|frame_header| dictionaries.remap_frame(frame_header, frame_buffer));
                        if has_dictionary
                            && writer.recover_stub(
                                index_entry,
                                metadata,
                                DiskStub(&stub.with_frame_header(frame_buffer)),
                            )
                        {
                            return Ok(());
                        }
                        shared_store.codecs.release_frame(frame_buffer);
                        Err(StoreError::OutOfMemory)
                    },
                );
            }
            (EntryType::Tombstone, None) => {
                pending_metadata.clear();
                store.remove_key(store.hash_key(chunk_entry.database, chunk_entry.key));
                store.unlock_keys();
            }
            (EntryType::Dictionary, None) if let &[dictionary_slot] = chunk_entry.key => {
                dictionaries.receive_dictionary(dictionary_slot, chunk_entry.payload)?
            }
            (EntryType::StringMetadata, None) if chunk_entry.payload.len() <= MAX_METADATA_BYTES => {
                chunk_entry.payload.clone_into(pending_metadata)
            }
            _ => return Err(CorruptDataError::Malformed),
        }
        Ok(())
    }
}

/// Calls `write_value` to store the key of `chunk_entry`. If that fails or the key has expired, deletes the key.
fn store_entry(
    store: &mut StoreGuard,
    purpose: MemoryPurpose,
    chunk_entry: ChunkEntry,
    string_metadata: &mut Vec<u8>,
    stats: &mut ImportStats,
    write_value: impl FnOnce(&mut RecordWriter, &mut IndexEntry, RecordMetadata) -> Result<(), StoreError>,
) {
    let key = store.hash_key(chunk_entry.database, chunk_entry.key);
    let expires_at_ms =
        chunk_entry.expires_at_unix_ms.map(|unix_ms| store.store().clock.convert_from_unix_ms(unix_ms));
    let mut metadata = RecordMetadata {
        value_type: chunk_entry.value_type,
        expires_at_ms,
        eviction: chunk_entry.eviction,
        inherits_string_metadata: false,
    };
    if chunk_entry.eviction.is_lock_key {
        let value_len = match chunk_entry.entry_type {
            EntryType::Raw => chunk_entry.payload.len(),
            EntryType::Frame => codec::read_raw_len(chunk_entry.payload),
            _ => usize::MAX,
        };
        metadata = store.writer.apply_lock_quota(chunk_entry.key, metadata, value_len, LockRequest::Rewrite);
    }
    let is_expired = expires_at_ms.is_some_and(|expires_at_ms| expires_at_ms <= store.get_time_ms());
    let has_memory = !is_expired
        && reserve_for_command(store, chunk_entry.key.len() + chunk_entry.payload.len(), purpose).is_ok();
    let mut entry = store.writer.find_entry(&mut store.locks, key);
    if has_memory && write_value(&mut store.writer, &mut entry, metadata).is_ok() {
        store.writer.replace_metadata(&mut entry, string_metadata);
        stats.stored_key_count += 1;
    } else {
        store.writer.delete_key_if_present(&mut entry);
        if is_expired {
            stats.expired_key_count += 1;
        } else {
            stats.rejected_key_count += 1;
        }
        stats.rejected_protected_key_count +=
            u64::from(!is_expired && !store.store().get_eviction_policy().may_evict_entry(metadata));
    }
    string_metadata.clear();
    store.unlock_keys();
}

/// Stores `value`, in packed encoding if it is a list or hash that has become small enough.
fn write_imported_heap_value(
    writer: &mut RecordWriter,
    entry: &mut IndexEntry,
    metadata: RecordMetadata,
    value: HeapValue,
) -> Result<(), StoreError> {
    let packed_bytes = match &value {
        HeapValue::String(_) | HeapValue::Set(_) | HeapValue::SortedSet(_) | HeapValue::Stream(_) => None,
        HeapValue::List(list) => list.as_packed(),
        HeapValue::Hash(hash) => hash.as_packed(),
    };
    match packed_bytes {
        Some(bytes) => writer.write_value(entry, metadata, bytes),
        None => writer.write_heap_value(entry, metadata, value),
    }
}

fn validate_value(value_type: ValueType, bytes: &[u8]) -> Result<(), CorruptDataError> {
    let is_valid = match value_type {
        ValueType::String => bytes.len() <= codec::MAX_RAW_BYTES,
        ValueType::List => validate::is_valid_list(bytes),
        ValueType::Set => validate::is_valid_set(bytes),
        ValueType::SortedSet => validate::is_valid_sorted_set(bytes),
        ValueType::Hash => validate::is_valid_hash(bytes),
        ValueType::Stream => validate::is_valid_stream(bytes),
    };
    if is_valid { Ok(()) } else { Err(CorruptDataError::Malformed) }
}
