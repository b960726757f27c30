//! Reads and writes hashes, lists, sets and sorted sets, both packed and heap-allocated.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Arc;

use super::StoreGuard;
use super::record_writer::RecordWriter;
use crate::store::StoreError;
use crate::store::changes::KeyChange;
use crate::store::eviction::RecordMetadata;
use crate::store::raw::{HashedKey, IndexEntry, LockedRecord, StoredValue};
use crate::store::types::{Collection, PackedBytes};
use crate::store::value::{CollectionOf, SharedCollection, StorableCollection};

/// A request reserves at least this many bytes for each element, so its reservation bounds its element count.
const MIN_RESERVED_BYTES_PER_ELEMENT: usize = 16;

/// A read-only view of a stored collection.
pub enum CollectionView<'a, C: StorableCollection> {
    Packed(CollectionOf<'a, C>),
    Large(Cow<'a, SharedCollection<C>>),
}

impl<C: StorableCollection> CollectionView<'_, C> {
    /// Returns a view that does not borrow the store. Drop it before editing its key, or the edit must clone a
    /// heap-allocated collection.
    pub fn into_owned_view(self) -> CollectionView<'static, C> {
        match self {
            Self::Packed(collection) => CollectionView::Packed(collection.into_owned()),
            Self::Large(shared_collection) => {
                CollectionView::Large(Cow::Owned(shared_collection.into_owned()))
            }
        }
    }
}

impl<'a, C: StorableCollection> Deref for CollectionView<'a, C> {
    type Target = CollectionOf<'a, C>;

    #[inline]
    fn deref(&self) -> &CollectionOf<'a, C> {
        match self {
            Self::Packed(collection) => collection,
            Self::Large(collection) => collection,
        }
    }
}

impl StoreGuard<'_> {
    /// Returns the collection at `key`. It is empty if and only if the key is absent.
    #[inline]
    pub fn get_collection<'a, C: StorableCollection>(
        &'a mut self,
        key: HashedKey<'a>,
    ) -> Result<CollectionView<'a, C>, StoreError> {
        let view_packed =
            |bytes| Ok(CollectionView::Packed(Collection::from_packed(PackedBytes::Shared(bytes))));
        let mut entry = self.writer.find_typed_entry(&mut self.locks, key, C::VALUE_TYPE)?;
        match entry.as_record().map(LockedRecord::get_stored_value) {
            Some(StoredValue::Compressed(frame)) => {
                self.writer.state.decode_frame(frame);
                self.writer.decompress_value_if_hot(entry);
                return view_packed(&self.writer.state.decode_buffer);
            }
            Some(StoredValue::OnDisk(_)) => {
                return self.writer.read_collection_from_disk(entry)?.map_or_else(|| view_packed(&[]), Ok);
            }
            Some(StoredValue::Object(_)) => self.writer.decompress_elements_if_hot(&mut entry),
            _ => {}
        }
        match entry.into_record().map(LockedRecord::get_stored_value) {
            Some(StoredValue::Raw(bytes)) => view_packed(bytes),
            Some(StoredValue::Object(object))
                if let Some(shared_collection) = C::downcast_ref(&object.value) =>
            {
                Ok(CollectionView::Large(Cow::Borrowed(shared_collection)))
            }
            _ => view_packed(&[]),
        }
    }

    /// Calls `edit` on the collection at `key`, which is empty if the key is absent. `edit` returns its result and
    /// whether it changed the collection; on error it must leave it unchanged. An emptied collection is deleted.
    #[inline]
    pub fn edit_collection<C: StorableCollection, T, E: From<StoreError>>(
        &mut self,
        key: HashedKey,
        edit: impl FnOnce(&mut CollectionOf<C>) -> Result<(T, bool), E>,
    ) -> Result<T, E> {
        let mut entry = self.writer.load_typed_entry(&mut self.locks, key, C::VALUE_TYPE)?;
        let Some(shared_collection) =
            entry.as_object_mut().and_then(|object| C::downcast_mut(&mut object.value))
        else {
            let mut collection = Collection::from_packed(match entry.as_raw_mut() {
                Some(copy_bytes) => PackedBytes::Exclusive(copy_bytes),
                None => entry
                    .as_record()
                    .map(|record| PackedBytes::Owned(self.writer.copy_inline_value(record)))
                    .unwrap_or_default(),
            });
            let (result, is_changed) = edit(&mut collection)?;
            if is_changed
                && !collection.is_empty()
                && collection.as_packed().is_some_and(PackedBytes::is_in_record)
            {
                self.writer.report_change(key, KeyChange::Updated);
            } else if is_changed {
                let collection = collection.into_owned();
                let metadata = RecordMetadata::from_edited_entry(&entry, C::VALUE_TYPE);
                self.writer.write_collection::<C>(&mut entry, metadata, collection)?;
            }
            return Ok(result);
        };
        // Commands that remove elements must succeed on a full cache.
        if self.writer.memory.is_write {
            let reserved_bytes = self.writer.memory.reservation_mut().size_bytes();
            let max_element_count = reserved_bytes.div_ceil(MIN_RESERVED_BYTES_PER_ELEMENT);
            self.writer.check_reservation(shared_collection.estimate_growth_bytes(max_element_count))?;
        }
        // A reply that is still streaming the value shares it, so the edit needs a copy.
        if Arc::strong_count(shared_collection) > 1 {
            let (store, copy_bytes) = (self.writer.store, shared_collection.get_heap_bytes());
            if self.writer.memory.is_write || store.can_reclaim_bytes(copy_bytes) {
                self.writer.check_reservation(copy_bytes)?;
            }
            // The charge moves to the copy.
            store.budget.record_freed_bytes(copy_bytes);
        }
        let collection = Arc::make_mut(shared_collection);
        let next_expiry_ms = collection.get_next_field_expiry();
        let (result, is_changed) = edit(collection)?;
        if is_changed && collection.is_empty() {
            self.writer.delete_record(&mut entry, KeyChange::Deleted);
        } else if is_changed {
            let is_expiry_changed = collection.get_next_field_expiry() != next_expiry_ms;
            self.writer.update_object_footprint(&mut entry);
            self.writer.requeue_grown_collection(&mut entry);
            if is_expiry_changed && let Some(record) = entry.as_record() {
                self.writer.schedule_expiry(record);
            }
            self.writer.report_change(key, KeyChange::Updated);
        }
        Ok(result)
    }

    /// Sets `key` to `collection` with no TTL, replacing a value of any type. An empty collection deletes the key.
    pub fn set_collection<C: StorableCollection>(
        &mut self,
        key: HashedKey,
        collection: CollectionOf<'static, C>,
    ) -> Result<(), StoreError> {
        let mut entry = self.writer.find_entry(&mut self.locks, key);
        let metadata = RecordMetadata::from_replaced_entry(&entry, C::VALUE_TYPE, None);
        self.writer.write_collection::<C>(&mut entry, metadata, collection)
    }
}

impl RecordWriter<'_> {
    fn write_collection<C: StorableCollection>(
        &mut self,
        entry: &mut IndexEntry,
        metadata: RecordMetadata,
        collection: CollectionOf<'static, C>,
    ) -> Result<(), StoreError> {
        if collection.is_empty() {
            self.delete_key_if_present(entry);
            return Ok(());
        }
        match collection.as_packed() {
            Some(bytes) => self.write_value(entry, metadata, bytes),
            None => self.write_heap_value(entry, metadata, C::wrap_in_heap_value(Arc::new(collection))),
        }
    }
}
