//! Edits a short string with one lookup, in its record if its length does not change.

use super::{RecordWriter, StoreGuard, StringRef};
use crate::store::StoreError;
use crate::store::changes::KeyChange;
use crate::store::eviction::RecordMetadata;
use crate::store::raw::{HashedKey, IndexEntry, NewValue, StoredValue, ValueEncoding};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::types::PackedBytes;
use crate::store::value::{HeapObject, HeapValue, ValueType};

impl StoreGuard<'_> {
    /// Calls `edit` on the string at `key`, which is `None` if the key is absent, and returns its result: true if it
    /// changed or created the string. Fails with `StringTooLong` if the string is longer than `max_len`.
    ///
    /// A change in place is final. So `edit` must convert the bytes to owned before its first change, if it may
    /// later fail or change their length.
    #[inline]
    pub fn edit_string<E: From<StoreError>>(
        &mut self,
        key: HashedKey,
        max_len: usize,
        edit: impl FnOnce(&mut Option<PackedBytes>) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let mut entry = self.writer.load_typed_entry(&mut self.locks, key, ValueType::String)?;
        if entry.as_record().is_some_and(|record| record.get_footprint().raw_bytes > max_len) {
            return Err(StoreError::StringTooLong.into());
        }
        let is_compressed =
            entry.as_record().is_some_and(|record| record.get_encoding() == ValueEncoding::Compressed);
        let mut bytes = match entry.as_raw_mut() {
            Some(bytes) => Some(PackedBytes::Exclusive(bytes)),
            None => entry.as_record().map(|record| {
                PackedBytes::Owned(match record.get_stored_value() {
                    StoredValue::Object(HeapObject { value: HeapValue::String(blob), .. }) => {
                        StringRef::Blob(blob).to_contiguous().into_owned()
                    }
                    _ => self.writer.copy_inline_value(record),
                })
            }),
        };
        let is_changed = edit(&mut bytes)?;
        match bytes {
            Some(PackedBytes::Owned(bytes)) if is_changed => {
                self.writer.check_reservation(bytes.len())?;
                let metadata = RecordMetadata::from_edited_entry(&entry, ValueType::String);
                self.writer.write_value(&mut entry, metadata, &bytes)?;
            }
            _ if is_changed => self.writer.finish_string_edit(&mut entry),
            _ if is_compressed => self.writer.decompress_value_if_hot(entry),
            _ => {}
        }
        Ok(is_changed)
    }
}

impl RecordWriter<'_> {
    /// Reports that the string of `entry` was changed in place.
    #[inline]
    pub(super) fn finish_string_edit(&mut self, entry: &mut IndexEntry) {
        // The first edit rewrites the record, to set its `is_edited` flag and remove its string metadata.
        if entry.as_record().is_some_and(|record| !record.get_eviction_metadata().is_edited) {
            let metadata = RecordMetadata::from_edited_entry(entry, ValueType::String);
            self.write_record(entry, metadata.to_new_record(NewValue::Inherited), EvictionQueue::Window);
        }
        self.report_change(entry.key(), KeyChange::Updated);
    }
}
