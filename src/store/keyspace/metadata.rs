//! String metadata: bytes stored beside a string's value, which Redis commands never return.
//!
//! Metadata describes one value. It moves with the key, and is removed when the value is replaced or edited.

use super::StoreGuard;
use super::record_writer::RecordWriter;
use crate::codec;
use crate::memory::KIB;
use crate::store::StoreError;
use crate::store::eviction::RecordMetadata;
use crate::store::raw::{HashedKey, IndexEntry, NewRecord, NewStringMetadata, NewValue, StoredValue};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::value::{HeapObject, HeapValue, ValueType};

pub const MAX_METADATA_BYTES: usize = 16 * KIB;

/// The attributes of a string that are available without decompressing it.
pub struct StringInfo<'a> {
    /// Empty if the string has no metadata.
    pub metadata: &'a [u8],
    pub expires_at_ms: Option<u64>,
    /// The whole value, if it is stored as one gzip member.
    pub gzip_member: Option<&'a [u8]>,
}

impl StoreGuard<'_> {
    /// Returns the attributes of the string at `key`, without incrementing its frequency.
    pub fn get_string_info<'a>(
        &'a mut self,
        key: HashedKey<'a>,
    ) -> Result<Option<StringInfo<'a>>, StoreError> {
        let Some(record) = self.writer.find_entry(&mut self.locks, key).into_record() else {
            return Ok(None);
        };
        let frame = match record.get_stored_value() {
            _ if record.get_value_type() != ValueType::String => return Err(StoreError::WrongType),
            StoredValue::Compressed(frame) => Some(frame),
            StoredValue::Object(HeapObject { value: HeapValue::String(blob), .. }) => blob.as_frame(),
            _ => None,
        };
        Ok(Some(StringInfo {
            metadata: record.get_metadata(),
            expires_at_ms: record.get_expiry_time(),
            gzip_member: frame.and_then(codec::get_gzip_member),
        }))
    }

    /// Attaches `metadata` to the string that the current command has just written to `key`.
    pub fn set_string_metadata(&mut self, key: HashedKey, metadata: &[u8]) {
        let mut entry = self.writer.find_entry(&mut self.locks, key);
        self.writer.replace_metadata(&mut entry, metadata);
    }
}

impl RecordWriter<'_> {
    /// Replaces the metadata of the string in `entry`. An empty `metadata` removes it.
    pub fn replace_metadata(&mut self, entry: &mut IndexEntry, metadata: &[u8]) {
        assert!(metadata.len() <= MAX_METADATA_BYTES);
        if let Some(record) = entry.as_record()
            && record.get_value_type() == ValueType::String
            && record.get_metadata() != metadata
        {
            let new_record = NewRecord {
                metadata: NewStringMetadata::Explicit(metadata),
                ..RecordMetadata::from_record(record).to_new_record(NewValue::Inherited)
            };
            let queue = EvictionQueue::Window.select_for_encoding(record.get_encoding());
            self.write_record(entry, new_record, queue);
        }
    }
}
