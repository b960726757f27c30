//! Reads values that are in the disk tier, promotes them to memory, and stores and releases their stubs.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{CollectionView, RecordWriter, StoreGuard, StringRef};
use crate::store::StoreError;
use crate::store::changes::KeyChange;
use crate::store::disk::{DiskLocation, DiskTier};
use crate::store::eviction::RecordMetadata;
use crate::store::format::single_value::LoadedValue;
use crate::store::raw::{HashedKey, IndexEntry, NewValue, StoredValue};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::stub::DiskStub;
use crate::store::types::{Collection, PackedBytes};
use crate::store::value::{HeapObject, HeapValue, StorableCollection};

impl StoreGuard<'_> {
    /// Returns the location of the value of `key` if it is on disk. No shard may be locked, and none is on return.
    #[inline]
    pub fn find_disk_location(&mut self, key: HashedKey) -> Option<DiskLocation> {
        let tier = self.store().disk_tier()?;
        let now_ms = self.get_time_ms();
        let record = self.locks.lock_entry(key).into_record();
        let location = match record.map(|record| (record.get_stored_value(), record)) {
            Some((StoredValue::OnDisk(stub), record))
                if record.get_expiry_time().is_none_or(|expires_at_ms| expires_at_ms > now_ms) =>
            {
                Some(tier.retain_location(stub, record.get_value_type()))
            }
            _ => None,
        };
        self.locks.unlock_shards();
        location
    }
}

impl<'s> RecordWriter<'s> {
    /// Reads a demoted value and stores it in its record. If the value is corrupt, the key is deleted.
    #[cold]
    pub fn load_and_promote_value<'l>(
        &mut self,
        mut entry: IndexEntry<'l>,
    ) -> Result<IndexEntry<'l>, StoreError> {
        if let Some(value) = self.load_value(&mut entry)? {
            self.promote_value(&mut entry, &value);
        }
        Ok(entry)
    }

    /// Reads a string that is on disk.
    #[cold]
    pub fn read_string_from_disk(&mut self, entry: IndexEntry) -> Result<Option<StringRef<'_>>, StoreError> {
        let Some(value) = self.read_value_from_disk(entry)? else { return Ok(None) };
        let state = &mut *self.state;
        match value {
            LoadedValue::Raw(bytes) => state.decode_buffer = bytes,
            LoadedValue::Frame(frame) => _ = state.decode_frame(&frame),
            LoadedValue::Heap(value) => match self.retain_value_for_command(value) {
                HeapValue::String(blob) => return Ok(Some(StringRef::Blob(blob))),
                _ => unreachable!("decoding verifies that the value has its key's type"),
            },
        }
        Ok(Some(StringRef::Slice(&self.state.decode_buffer)))
    }

    /// Reads a collection that is on disk.
    #[cold]
    pub fn read_collection_from_disk<C: StorableCollection>(
        &mut self,
        entry: IndexEntry,
    ) -> Result<Option<CollectionView<'_, C>>, StoreError> {
        let create_packed_view = |bytes| Some(CollectionView::Packed(Collection::from_packed(bytes)));
        let Some(value) = self.read_value_from_disk(entry)? else { return Ok(None) };
        Ok(match value {
            LoadedValue::Raw(bytes) => create_packed_view(PackedBytes::Owned(bytes)),
            LoadedValue::Frame(frame) => {
                create_packed_view(PackedBytes::Shared(self.state.decode_frame(&frame)))
            }
            // A promoted value is charged to its key.
            LoadedValue::Heap(value) if value.is_shared() => C::downcast_ref(&value)
                .map(|shared_collection| CollectionView::Large(Cow::Owned(Arc::clone(shared_collection)))),
            LoadedValue::Heap(value) => C::downcast_ref(self.retain_value_for_command(value))
                .map(|shared_collection| CollectionView::Large(Cow::Borrowed(shared_collection))),
        })
    }

    /// Restores `stub` from a shutdown snapshot. Returns false if the file no longer has its value.
    pub fn recover_stub(&mut self, entry: &mut IndexEntry, metadata: RecordMetadata, stub: DiskStub) -> bool {
        let is_recovered = self.get_disk_tier().try_recover_extents(stub);
        if is_recovered {
            self.write_stub(entry, metadata, stub.0);
        }
        is_recovered
    }

    /// Releases the extents and the dictionary that `stub` references.
    #[cold]
    pub fn release_stub(&self, stub: DiskStub) {
        if let Some(frame_header) = stub.get_frame_header() {
            self.store.codecs.release_frame(frame_header);
        }
        self.get_disk_tier().release_extents(stub);
        self.get_disk_tier().counters().value_count.fetch_sub(1, Relaxed);
    }

    /// Like [`write_stub`](Self::write_stub), but adds a reference to the stub's dictionary.
    pub fn write_new_stub(&mut self, entry: &mut IndexEntry, metadata: RecordMetadata, stub: &[u8]) {
        if let Some(frame_header) = DiskStub(stub).get_frame_header() {
            self.store.codecs.retain_frame(frame_header);
        }
        self.write_stub(entry, metadata, stub);
    }

    /// Stores `stub` in `entry`. It takes over the caller's references to its extents and its dictionary.
    fn write_stub(&mut self, entry: &mut IndexEntry, metadata: RecordMetadata, stub: &[u8]) {
        self.get_disk_tier().counters().value_count.fetch_add(1, Relaxed);
        self.write_record(entry, metadata.to_new_record(NewValue::OnDisk(stub)), EvictionQueue::Demoted);
    }

    /// Reads a demoted value, and promotes it if the tier recommends that.
    fn read_value_from_disk(&mut self, mut entry: IndexEntry) -> Result<Option<LoadedValue>, StoreError> {
        let store = self.store;
        let Some((value, record)) = self.load_value(&mut entry)?.zip(entry.as_record()) else {
            return Ok(None);
        };
        let footprint = record.get_footprint();
        let should_promote = self.get_disk_tier().should_promote_value(entry.key().hash(), record, &value);
        // A non-evictable value would never be demoted again.
        let is_evictable = store.eviction.policy().may_evict_entry(RecordMetadata::from_record(record));
        if should_promote && (is_evictable || store.has_memory_for(footprint.raw_bytes)) {
            self.promote_value(&mut entry, &value);
        }
        Ok(Some(value))
    }

    /// Keeps `value` alive until the command ends, together with the values that the command removed.
    fn retain_value_for_command(&mut self, value: HeapValue) -> &HeapValue {
        &self.state.pending_drops.push_mut(*HeapObject::new(&self.store.budget, value)).value
    }

    /// Reads a demoted value. Deletes the key only if the value is corrupt.
    fn load_value(&mut self, entry: &mut IndexEntry) -> Result<Option<LoadedValue>, StoreError> {
        let Some(record) = entry.as_record() else { return Ok(None) };
        let StoredValue::OnDisk(stub) = record.get_stored_value() else { return Ok(None) };
        let value = self.get_disk_tier().read_value(record, stub)?;
        if value.is_none() {
            self.delete_record(entry, KeyChange::Evicted);
            self.counters.operations.hit_count.add_delta(-i64::from(self.is_reading));
            self.counters.operations.miss_count.add_delta(self.is_reading.into());
        }
        Ok(value)
    }

    fn promote_value(&mut self, entry: &mut IndexEntry, value: &LoadedValue) {
        let Some(metadata) = entry.as_record().map(RecordMetadata::from_record) else { return };
        let new_value = match value {
            LoadedValue::Raw(bytes) => NewValue::Raw(bytes),
            LoadedValue::Frame(frame) => {
                self.store.codecs.retain_frame(frame);
                NewValue::Compressed(frame)
            }
            LoadedValue::Heap(value) => NewValue::Object(HeapObject::new(&self.store.budget, value.clone())),
        };
        self.write_record(
            entry,
            metadata.to_new_record(new_value),
            self.select_post_compression_queue(metadata),
        );
        self.get_disk_tier().counters().promotion_count.fetch_add(1, Relaxed);
    }

    fn get_disk_tier(&self) -> &'s DiskTier {
        self.store.disk_tier().expect("a store with disk stubs has a disk tier")
    }
}
