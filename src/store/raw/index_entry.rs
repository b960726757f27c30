//! A key's entry in a locked shard: the only way to insert, modify or remove a record.

use hashbrown_raw::raw::Bucket;

use super::index::{HashedKey, KeyIndex, RecordHandle, ShardId, ShardTable, ShardTableEntry};
use super::record::{
    LockedRecord, NewRecord, NewStringMetadata, NewValue, RecordHeader, RecordLayout, RecordPadding,
    ValueEncoding,
};
use super::segment::SegmentWriter;
use crate::store::value::HeapObject;

pub struct IndexEntry<'l> {
    index: &'l KeyIndex,
    shard_id: ShardId,
    table: &'l mut ShardTable,
    key: HashedKey<'l>,
    occupied_bucket: Option<(Bucket<ShardTableEntry>, RecordHeader<'l>)>,
}

impl<'l> IndexEntry<'l> {
    #[inline(always)]
    pub(super) fn find_in_table(
        index: &'l KeyIndex,
        shard_id: ShardId,
        table: &'l mut ShardTable,
        key: HashedKey<'l>,
    ) -> Self {
        let mut header = None;
        let bucket = table.find(key.hash, |entry| {
            // SAFETY: an entry of a locked table points to a live record, and only this entry can mark it dead.
            header.insert(unsafe { RecordHeader::from_pointer(index.get_record_address(entry)) }).get_key()
                == key.bytes
        });
        Self { index, shard_id, table, key, occupied_bucket: bucket.zip(header) }
    }

    #[inline]
    pub fn key(&self) -> HashedKey<'l> {
        self.key
    }

    #[inline]
    pub fn as_record(&self) -> Option<LockedRecord<'_>> {
        self.get_header().map(LockedRecord)
    }

    #[inline]
    pub fn into_record(self) -> Option<LockedRecord<'l>> {
        self.get_header().map(LockedRecord)
    }

    /// Returns the value's bytes if its encoding is raw.
    #[inline]
    pub fn as_raw_mut(&mut self) -> Option<&mut [u8]> {
        let header = self.get_header().filter(|header| header.get_encoding() == ValueEncoding::Raw)?;
        // SAFETY: the shard is locked, and this borrow excludes every other view of the value.
        Some(unsafe { &mut *header.get_used_value_pointer() })
    }

    /// Sets the length of a raw value to `new_len` in place, if its record allows it. Added bytes are zero.
    #[inline]
    pub fn try_resize_in_place(&mut self, new_len: usize) -> bool {
        // SAFETY: as for `as_raw_mut`.
        self.get_header().is_some_and(|header| unsafe { header.try_resize_in_place(new_len) })
    }

    pub fn as_object_mut(&mut self) -> Option<&mut HeapObject> {
        let header = self.get_header().filter(|header| header.get_encoding() == ValueEncoding::Object)?;
        // SAFETY: as for `as_raw_mut`; the record owns its object.
        Some(unsafe { &mut *header.get_object_pointer() })
    }

    /// Sets the expiry time in place. Returns false if the record's expiry field cannot represent it.
    #[inline]
    pub fn try_set_expiry_time(&mut self, expires_at_ms: Option<u64>) -> bool {
        // SAFETY: the shard is locked.
        self.get_header().is_some_and(|header| unsafe { header.try_set_expiry_time(expires_at_ms) })
    }

    /// Writes `new_record`, replacing the current record if there is one. Returns the old record's heap object unless
    /// it is inherited. `get_writer` receives the record size and must return a writer with that much capacity.
    #[inline]
    pub fn put_record<'a>(
        &mut self,
        new_record: NewRecord,
        padding: RecordPadding,
        get_writer: impl FnOnce(usize) -> &'a mut SegmentWriter,
    ) -> Option<Box<HeapObject>> {
        let old_header = self.get_header();
        let is_value_inherited = matches!(new_record.value, NewValue::Inherited);
        let address_bytes;
        let (encoding, value) = match new_record.value {
            NewValue::Raw(bytes) => (ValueEncoding::Raw, bytes),
            NewValue::Compressed(frame) => (ValueEncoding::Compressed, frame),
            NewValue::OnDisk(stub) => (ValueEncoding::OnDisk, stub),
            NewValue::Object(object) => {
                address_bytes = Box::into_raw(object).expose_provenance().to_ne_bytes();
                (ValueEncoding::Object, &address_bytes[..])
            }
            NewValue::Inherited => {
                let old_header = old_header.expect("`NewValue::Inherited` requires an existing record");
                // SAFETY: the shard is locked, and the old record is marked dead only after the copy.
                (old_header.get_encoding(), unsafe { &*old_header.get_used_value_pointer() })
            }
        };
        let metadata = match new_record.metadata {
            NewStringMetadata::Explicit(metadata) => metadata,
            NewStringMetadata::Inherited => old_header.map_or(&[][..], RecordHeader::get_metadata),
        };
        debug_assert!(padding != RecordPadding::Resizable || encoding == ValueEncoding::Raw);
        let NewRecord { value_type, expires_at_ms, eviction, .. } = new_record;
        let layout = RecordLayout {
            database: self.key.get_physical_database(),
            eviction,
            value_type,
            encoding,
            expires_at_ms,
            padding,
            metadata,
            key: self.key.bytes,
            value,
        };
        let entry = RecordHandle::create_table_entry(
            get_writer(layout.compute_size()).append_record(&self.index.segment_pool, &layout),
        );
        // SAFETY: the record was just written, and only this entry can mark it dead.
        let header = unsafe { RecordHeader::from_pointer(self.index.get_record_address(&entry)) };
        let bucket = match self.occupied_bucket.take() {
            Some((bucket, _)) => {
                // SAFETY: the bucket belongs to this table, which has not changed since the lookup.
                unsafe { *bucket.as_mut() = entry };
                bucket
            }
            None => self.insert_table_entry(entry),
        };
        self.occupied_bucket = Some((bucket, header));
        old_header.and_then(|old_header| self.mark_record_dead(old_header, !is_value_inherited))
    }

    /// Removes the record, and returns its heap object if it had one.
    #[inline]
    pub fn remove_record(&mut self) -> Option<Box<HeapObject>> {
        let (bucket, header) = self.occupied_bucket.take()?;
        // SAFETY: the bucket belongs to this table, which has not changed since the lookup.
        unsafe { self.table.erase(bucket) };
        if self.table.len() < self.table.buckets() / 8 && self.table.buckets() > 16 {
            self.index.rebuild_table(self.shard_id, self.table, 0);
        }
        self.mark_record_dead(header, true)
    }

    #[inline]
    fn get_header(&self) -> Option<RecordHeader<'l>> {
        self.occupied_bucket.as_ref().map(|&(_, header)| header)
    }

    #[inline]
    fn insert_table_entry(&mut self, entry: ShardTableEntry) -> Bucket<ShardTableEntry> {
        debug_assert_eq!(
            self.key.hash,
            self.index.hash_key(self.key.get_physical_database(), self.key.bytes).hash,
            "the key was hashed by another index"
        );
        if self.table.len() == self.table.capacity() {
            self.index.rebuild_table(self.shard_id, self.table, 4);
        }
        // SAFETY: the table has capacity for one more entry.
        unsafe { self.table.insert_no_grow(self.key.hash, entry) }
    }

    #[inline]
    fn mark_record_dead(&mut self, header: RecordHeader, owns_value: bool) -> Option<Box<HeapObject>> {
        // SAFETY: the shard is locked, and a record is marked dead once, so its object is taken once.
        let object = (owns_value && header.get_encoding() == ValueEncoding::Object)
            .then(|| unsafe { Box::from_raw(header.get_object_pointer()) });
        self.index.segment_pool.mark_record_dead(header);
        object
    }
}
