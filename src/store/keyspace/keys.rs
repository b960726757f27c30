//! Operations on keys of any value type.

use std::sync::atomic::Ordering::Relaxed;

use super::StoreGuard;
use super::record_writer::RecordWriter;
use crate::store::StoreError;
use crate::store::changes::KeyChange;
use crate::store::eviction::{LockRequest, RecordMetadata};
use crate::store::raw::{EvictionMetadata, HashedKey, IndexEntry, StoredValue};
use crate::store::stub::StubEncoding;
use crate::store::value::{HeapObject, HeapValue, ValueType};

/// An index entry and its control byte, at an average load factor of 2/3.
const INDEX_BYTES_PER_KEY: usize = 9;
/// The shortest header of a record.
const MIN_RECORD_HEADER_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyInfo {
    pub value_type: ValueType,
    pub expires_at_ms: Option<u64>,
    pub layout: ValueLayout,
    /// The memory that the key uses, including its index entry.
    pub memory_bytes: usize,
    /// An estimate of `memory_bytes` without compression. It assumes the minimum header, because the actual header
    /// size would leak the compressed size.
    pub uncompressed_memory_bytes: usize,
    /// The S3-FIFO access frequency, from 0 to 3.
    pub frequency: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueLayout {
    /// Inline in its record, raw or compressed.
    Packed,
    /// On the heap.
    Heap,
}

/// A key's value and attributes, detached from the store.
#[derive(Clone)]
pub struct OwnedEntry {
    pub value_type: ValueType,
    pub expires_at_ms: Option<u64>,
    eviction: EvictionMetadata,
    metadata: Box<[u8]>,
    value: OwnedValue,
}

#[derive(Clone)]
enum OwnedValue {
    Inline(Vec<u8>),
    Heap(HeapValue),
}

impl OwnedEntry {
    /// Returns the memory that a copy of the value needs.
    pub fn get_memory_bytes(&self) -> usize {
        match &self.value {
            OwnedValue::Inline(bytes) => bytes.len(),
            OwnedValue::Heap(value) => value.get_heap_bytes(),
        }
    }
}

impl StoreGuard<'_> {
    #[inline]
    pub fn contains_key(&mut self, key: HashedKey) -> bool {
        self.writer.find_entry(&mut self.locks, key).as_record().is_some()
    }

    /// Counts an access to `key`, even if [touching](Self::set_touches_keys) is disabled. Returns true if it exists.
    pub fn touch_key(&mut self, key: HashedKey) -> bool {
        let Some(record) = self.writer.find_entry(&mut self.locks, key).into_record() else { return false };
        record.increment_frequency();
        self.writer.store.access_times.record_access(key.hash(), self.writer.now_ms);
        true
    }

    /// Returns a lower bound of the time since `key` was last read or written, if it exists.
    pub fn get_idle_seconds(&mut self, key: HashedKey) -> Option<u32> {
        let store = self.store();
        let record = self.writer.find_entry(&mut self.locks, key).into_record()?;
        let sealed_at_ms =
            store.index.segment_pool.get_record_segment(*record).metadata.sealed_at_ms.load(Relaxed);
        // Only relocation lowers a frequency, so a record without one has not been used since it was appended.
        let unused_since_ms =
            if record.get_eviction_metadata().frequency == 0 { sealed_at_ms } else { u64::MAX };
        Some(store.access_times.get_idle_seconds(key.hash(), unused_since_ms, self.writer.now_ms))
    }

    /// Returns the attributes of `key`, without decompressing its value or incrementing its frequency.
    pub fn get_key_info(&mut self, key: HashedKey) -> Option<KeyInfo> {
        let record = self.writer.find_entry(&mut self.locks, key).into_record()?;
        let memory_bytes = record.get_memory_bytes() + INDEX_BYTES_PER_KEY;
        let footprint = record.get_footprint();
        let is_on_heap = match record.get_stored_value() {
            StoredValue::OnDisk(stub) => stub.get_encoding() == StubEncoding::Heap,
            stored_value => matches!(stored_value, StoredValue::Object(_)),
        };
        Some(KeyInfo {
            value_type: record.get_value_type(),
            expires_at_ms: record.get_expiry_time(),
            layout: if is_on_heap { ValueLayout::Heap } else { ValueLayout::Packed },
            memory_bytes,
            uncompressed_memory_bytes: INDEX_BYTES_PER_KEY
                + MIN_RECORD_HEADER_BYTES
                + record.get_key().len()
                + record.get_metadata().len()
                + footprint.raw_bytes,
            frequency: record.get_eviction_metadata().frequency,
        })
    }

    /// Deletes `key`. Returns true if it existed.
    pub fn remove_key(&mut self, key: HashedKey) -> bool {
        let mut entry = self.writer.find_entry(&mut self.locks, key);
        self.writer.delete_key_if_present(&mut entry)
    }

    /// Sets or clears the expiry time of `key`. Returns true if it exists.
    pub fn set_expiry_time(
        &mut self,
        key: HashedKey,
        expires_at_ms: Option<u64>,
    ) -> Result<bool, StoreError> {
        let mut entry = self.writer.find_entry(&mut self.locks, key);
        let Some(record) = entry.as_record() else { return Ok(false) };
        self.writer.touch_record(key, record);
        self.writer.write_expiry_time(&mut entry, expires_at_ms).map(|()| true)
    }

    /// Returns the value and attributes of `key`. A heap-allocated value is shared, not copied.
    pub fn get_owned_entry(&mut self, key: HashedKey) -> Result<Option<OwnedEntry>, StoreError> {
        let entry = self.writer.find_entry(&mut self.locks, key);
        let Some(record) = self.writer.promote_if_on_disk(entry)?.into_record() else { return Ok(None) };
        let owned_value = match record.get_stored_value() {
            StoredValue::Object(HeapObject { value, .. }) => OwnedValue::Heap(value.clone()),
            _ => OwnedValue::Inline(self.writer.copy_inline_value(record)),
        };
        Ok(Some(OwnedEntry {
            value_type: record.get_value_type(),
            expires_at_ms: record.get_expiry_time(),
            eviction: record.get_eviction_metadata(),
            metadata: record.get_metadata().into(),
            value: owned_value,
        }))
    }

    /// Sets `key` to `owned_entry`, replacing a value of any type.
    pub fn set_owned_entry(&mut self, key: HashedKey, owned_entry: OwnedEntry) -> Result<(), StoreError> {
        let mut entry = self.writer.find_entry(&mut self.locks, key);
        let mut metadata =
            RecordMetadata::from_replaced_entry(&entry, owned_entry.value_type, owned_entry.expires_at_ms);
        metadata.eviction.is_edited = owned_entry.eviction.is_edited;
        if owned_entry.eviction.is_lock_key
            && let OwnedValue::Inline(bytes) = &owned_entry.value
        {
            metadata = self.writer.apply_lock_quota(key.bytes(), metadata, bytes.len(), LockRequest::Rewrite);
        }
        match owned_entry.value {
            OwnedValue::Inline(bytes) => self.writer.write_value(&mut entry, metadata, &bytes),
            OwnedValue::Heap(value) => self.writer.write_heap_value(&mut entry, metadata, value),
        }?;
        self.writer.replace_metadata(&mut entry, &owned_entry.metadata);
        Ok(())
    }
}

impl RecordWriter<'_> {
    pub fn delete_key_if_present(&mut self, entry: &mut IndexEntry) -> bool {
        let is_present = entry.as_record().is_some();
        self.delete_record(entry, if is_present { KeyChange::Deleted } else { KeyChange::DeletedAbsent });
        is_present
    }
}
