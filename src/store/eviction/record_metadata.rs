//! A record's attributes other than its key and value, as they are carried over to the record that replaces it.

use crate::store::raw::{EvictionMetadata, IndexEntry, LockedRecord, NewRecord, NewStringMetadata, NewValue};
use crate::store::value::ValueType;

#[derive(Clone, Copy)]
pub struct RecordMetadata {
    pub value_type: ValueType,
    pub expires_at_ms: Option<u64>,
    pub eviction: EvictionMetadata,
    /// True if the new record copies the string metadata of the record that it replaces.
    pub inherits_string_metadata: bool,
}

impl RecordMetadata {
    #[inline]
    pub fn from_record(record: LockedRecord) -> Self {
        Self {
            value_type: record.get_value_type(),
            expires_at_ms: record.get_expiry_time(),
            eviction: record.get_eviction_metadata(),
            inherits_string_metadata: record.has_metadata(),
        }
    }

    /// Returns the metadata for a value that replaces that of `entry`. Overwriting increments the frequency.
    #[inline]
    pub fn from_replaced_entry(
        entry: &IndexEntry,
        value_type: ValueType,
        expires_at_ms: Option<u64>,
    ) -> Self {
        let eviction = entry.as_record().map(|old_record| {
            EvictionMetadata::with_frequency(old_record.get_eviction_metadata().frequency + 1)
        });
        Self {
            value_type,
            expires_at_ms,
            eviction: eviction.unwrap_or_default(),
            inherits_string_metadata: false,
        }
    }

    /// Returns the metadata for an edit of the value of `entry`, which keeps its expiry time.
    pub fn from_edited_entry(entry: &IndexEntry, value_type: ValueType) -> Self {
        let (expires_at_ms, frequency) = entry
            .as_record()
            .map(|old_record| (old_record.get_expiry_time(), old_record.get_eviction_metadata().frequency))
            .unwrap_or_default();
        Self {
            value_type,
            expires_at_ms,
            eviction: EvictionMetadata {
                frequency,
                is_lock_key: false,
                is_edited: value_type == ValueType::String,
            },
            inherits_string_metadata: false,
        }
    }

    #[inline]
    pub fn is_lock(self) -> bool {
        self.eviction.is_lock_key && self.expires_at_ms.is_some()
    }

    pub fn reset_frequency(self) -> Self {
        Self { eviction: EvictionMetadata { frequency: 0, ..self.eviction }, ..self }
    }

    #[inline]
    pub fn to_new_record(self, value: NewValue) -> NewRecord {
        let string_metadata = if self.inherits_string_metadata {
            NewStringMetadata::Inherited
        } else {
            NewStringMetadata::Explicit(&[])
        };
        NewRecord {
            value_type: self.value_type,
            expires_at_ms: self.expires_at_ms,
            eviction: self.eviction,
            metadata: string_metadata,
            value,
        }
    }
}
