//! Reads and writes strings.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::StoreGuard;
use super::encoding::MAX_INLINE_VALUE_BYTES;
use crate::store::StoreError;
use crate::store::eviction::{LockRequest, RecordMetadata};
use crate::store::raw::{HashedKey, LockedRecord, StoredValue, ValueEncoding};
use crate::store::types::blob::{BLOB_BLOCK_BYTES, Blob};
use crate::store::value::{HeapObject, HeapValue, ValueType};

/// A reference to a string's uncompressed bytes.
#[derive(Clone, Copy, Debug)]
pub enum StringRef<'a> {
    Slice(&'a [u8]),
    Blob(&'a Arc<Blob>),
}

impl<'a> StringRef<'a> {
    pub fn len(self) -> usize {
        match self {
            Self::Slice(bytes) => bytes.len(),
            Self::Blob(blob) => blob.len(),
        }
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Passes the bytes in `range`, which must be in bounds, to `visit` in one or more slices.
    pub fn visit_range(self, range: Range<usize>, mut visit: impl FnMut(&[u8])) {
        match self {
            Self::Slice(bytes) => visit(&bytes[range]),
            Self::Blob(blob) => blob.visit_range(range, visit),
        }
    }

    /// Returns the string as one slice, which copies a blob.
    pub fn to_contiguous(self) -> Cow<'a, [u8]> {
        if let Self::Slice(bytes) = self {
            return Cow::Borrowed(bytes);
        }
        let mut bytes = Vec::with_capacity(self.len());
        self.visit_range(0..self.len(), |block| bytes.extend_from_slice(block));
        Cow::Owned(bytes)
    }
}

/// How a write changes the key's expiry time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpiryUpdate {
    Never,
    Keep,
    At(u64),
    /// Like `At`, for a write with NX or from a script: the key is a lock if the lock quota allows.
    LockUntil(u64),
    /// Like `Never`, for a write with NX: the key may become a lock when it is given a TTL.
    PendingLock,
}

impl StoreGuard<'_> {
    #[inline(always)]
    pub fn get_string<'a>(&'a mut self, key: HashedKey<'a>) -> Result<Option<StringRef<'a>>, StoreError> {
        let entry = self.writer.find_typed_entry(&mut self.locks, key, ValueType::String)?;
        match entry.as_record().map(LockedRecord::get_stored_value) {
            Some(StoredValue::Compressed(frame)) => {
                self.writer.state.decode_frame(frame);
                self.writer.decompress_value_if_hot(entry);
                return Ok(Some(StringRef::Slice(&self.writer.state.decode_buffer)));
            }
            Some(StoredValue::OnDisk(_)) => return self.writer.read_string_from_disk(entry),
            _ => {}
        }
        entry
            .into_record()
            .map(|record| match record.get_stored_value() {
                StoredValue::Raw(bytes) => Ok(StringRef::Slice(bytes)),
                StoredValue::Object(HeapObject { value: HeapValue::String(blob), .. }) => {
                    Ok(StringRef::Blob(blob))
                }
                _ => Err(StoreError::WrongType),
            })
            .transpose()
    }

    /// Returns the string's length without decompressing it, or 0 if `key` is absent.
    pub fn get_string_len(&mut self, key: HashedKey) -> Result<usize, StoreError> {
        let entry = self.writer.find_typed_entry(&mut self.locks, key, ValueType::String)?;
        Ok(entry.as_record().map_or(0, |record| record.get_footprint().raw_bytes))
    }

    /// Sets `key` to `value`, replacing an existing value of any type.
    #[inline(always)]
    pub fn set_string(
        &mut self,
        key: HashedKey,
        value: &[u8],
        expiry: ExpiryUpdate,
    ) -> Result<(), StoreError> {
        let mut entry = self.writer.find_entry(&mut self.locks, key);
        let expires_at_ms = match expiry {
            ExpiryUpdate::Never | ExpiryUpdate::PendingLock => None,
            ExpiryUpdate::Keep => entry.as_record().and_then(LockedRecord::get_expiry_time),
            ExpiryUpdate::At(expires_at_ms) | ExpiryUpdate::LockUntil(expires_at_ms) => Some(expires_at_ms),
        };
        let mut metadata = RecordMetadata::from_replaced_entry(&entry, ValueType::String, expires_at_ms);
        let get_renewal_request =
            || entry.as_record().and_then(|old_record| LockRequest::from_overwrite(old_record, value.len()));
        let lock_request = match expiry {
            ExpiryUpdate::LockUntil(_) | ExpiryUpdate::PendingLock => {
                get_renewal_request().or(Some(LockRequest::Acquire))
            }
            _ if expires_at_ms.is_none() => None,
            _ => get_renewal_request(),
        };
        if let Some(request) = lock_request {
            metadata = self.writer.apply_lock_quota(key.bytes(), metadata, value.len(), request);
        }
        self.writer.write_value(&mut entry, metadata, value)
    }

    /// Stores `digits` as the new value of a counter, which keeps its TTL. This counts as an edit of the string.
    #[inline]
    pub fn set_counter(&mut self, key: HashedKey, digits: &[u8]) -> Result<(), StoreError> {
        let mut entry = self.writer.find_entry(&mut self.locks, key);
        let metadata = RecordMetadata::from_edited_entry(&entry, ValueType::String);
        self.writer.write_value(&mut entry, metadata, digits)
    }

    /// Overwrites the string at `key` with `bytes` from `offset` on, creating or zero-padding it as needed, and returns
    /// its new length. For a blob the cost is proportional to the modified blocks, not to the length.
    pub fn set_string_range(
        &mut self,
        key: HashedKey,
        offset: usize,
        bytes: &[u8],
    ) -> Result<usize, StoreError> {
        let mut entry = self.writer.load_typed_entry(&mut self.locks, key, ValueType::String)?;
        let old_len = entry.as_record().map_or(0, |record| record.get_footprint().raw_bytes);
        let end_offset = offset.saturating_add(bytes.len());
        if end_offset > old_len.max(self.writer.store.get_max_string_bytes()) {
            return Err(StoreError::StringTooLong);
        }
        let new_len = old_len.max(end_offset);

        if let Some(HeapObject { value: HeapValue::String(blob), .. }) = entry.as_object_mut() {
            self.writer.check_reservation(blob.estimate_edit_bytes(std::iter::once(offset..end_offset)))?;
            Arc::make_mut(blob).write_range(offset, bytes);
            self.writer.update_object_footprint(&mut entry);
            // Compression copies the whole value, so the interval between compressions grows with its length.
            let step_bytes = (new_len.next_power_of_two() / 8).max(BLOB_BLOCK_BYTES);
            if new_len / step_bytes > old_len / step_bytes {
                self.writer.requeue_grown_string(&mut entry);
            }
        } else if let Some(value) = (new_len <= MAX_INLINE_VALUE_BYTES)
            .then(|| self.writer.try_resize_value(&mut entry, new_len))
            .flatten()
        {
            value[offset..end_offset].copy_from_slice(bytes);
        } else {
            self.writer.check_reservation(new_len)?;
            let metadata = RecordMetadata::from_edited_entry(&entry, ValueType::String);
            let mut value =
                entry.as_record().map(|record| self.writer.copy_inline_value(record)).unwrap_or_default();
            if new_len <= MAX_INLINE_VALUE_BYTES {
                value.resize(new_len, 0);
                value[offset..end_offset].copy_from_slice(bytes);
                return self.writer.write_value(&mut entry, metadata, &value).map(|()| new_len);
            }
            let mut blob = Blob::new(&self.writer.store.budget, &value);
            blob.write_range(offset, bytes);
            return self
                .writer
                .write_heap_value(&mut entry, metadata, HeapValue::String(Arc::new(blob)))
                .map(|()| new_len);
        }
        self.writer.finish_string_edit(&mut entry);
        Ok(new_len)
    }
}

impl super::RecordWriter<'_> {
    /// Returns an uncompressed copy of the inline value of `record`, with spare capacity for appends.
    pub(super) fn copy_inline_value(&mut self, record: LockedRecord) -> Vec<u8> {
        debug_assert!(matches!(record.get_encoding(), ValueEncoding::Raw | ValueEncoding::Compressed));
        let bytes = match record.get_stored_value() {
            StoredValue::Raw(bytes) => bytes,
            StoredValue::Compressed(frame) => self.state.decode_frame(frame),
            StoredValue::Object(_) | StoredValue::OnDisk(_) => &[],
        };
        let mut copy = Vec::with_capacity(bytes.len() + 128);
        copy.extend_from_slice(bytes);
        copy
    }
}
