//! Writes, reads and releases single values, which the caller identifies by their stubs.

use std::sync::atomic::Ordering::Relaxed;

use super::DiskTier;
use crate::store::StoreError;
use crate::store::format::single_value::{self, LoadedValue};
use crate::store::raw::{LockedRecord, StoredValue};
use crate::store::stub::{DiskStub, StubEncoding};
use crate::store::value::ValueType;

impl DiskTier {
    /// Appends the value of `record` to the file. Returns the bytes of a stub that references its extents, or `None`
    /// if the tier has no capacity.
    pub(in crate::store) fn write_value(&self, record: LockedRecord) -> Option<Vec<u8>> {
        let disk = &self.disk;
        let footprint = record.get_footprint();
        if !disk.log.update_allocator(|allocator| allocator.check_capacity(record.estimate_disk_bytes())) {
            return None;
        }
        let mut extents = Vec::new();
        let append_chunk = |chunk: &[u8]| disk.log.append_bytes(chunk, &mut extents, false);
        let Some(checksum) = single_value::encode_value(&disk.clock, record, append_chunk) else {
            disk.release_extents(extents);
            return None;
        };
        let (encoding, frame) = match record.get_stored_value() {
            StoredValue::Compressed(frame) => (StubEncoding::Frame, frame),
            StoredValue::Object(_) => (StubEncoding::Heap, &[][..]),
            _ => (StubEncoding::Raw, &[][..]),
        };
        disk.counters.demotion_count.fetch_add(1, Relaxed);
        Some(DiskStub::encode_stub(encoding, frame, footprint.raw_bytes, checksum, &extents))
    }

    /// Blocks until every appended value is in the file.
    pub(in crate::store) fn flush_blocks(&self) {
        self.disk.log.flush_blocks();
    }

    /// Reads the value that `stub` references in `record`. Logs an error and returns `None` if it is corrupt.
    pub(in crate::store) fn read_value(
        &self,
        record: LockedRecord,
        stub: DiskStub,
    ) -> Result<Option<LoadedValue>, StoreError> {
        self.disk.read_value(stub, record.get_key(), record.get_value_type())
    }

    /// Records a read of `value`, and returns true if it was also read recently; otherwise a promoted value would soon
    /// be written again. A large collection is promoted immediately, because decoding it costs far more than any access.
    pub(in crate::store) fn should_promote_value(
        &self,
        key_hash: u64,
        record: LockedRecord,
        value: &LoadedValue,
    ) -> bool {
        (record.get_value_type() != ValueType::String && matches!(value, LoadedValue::Heap(_)))
            || self.promotion_filter.test_and_record_read(
                key_hash,
                record.get_footprint().stored_bytes,
                &self.disk.budget,
            )
    }

    /// Retains the extents of `stub`, which comes from a shutdown snapshot. Returns false if the file no longer has them.
    pub(in crate::store) fn try_recover_extents(&self, stub: DiskStub) -> bool {
        self.disk.log.update_allocator(|allocator| {
            let is_recovered = stub.iter_extents().all(|extent| allocator.is_recovered(extent));
            if is_recovered {
                for extent in stub.iter_extents() {
                    allocator.retain_extent(extent);
                }
            }
            is_recovered
        })
    }

    pub(in crate::store) fn release_extents(&self, stub: DiskStub) {
        self.disk.release_extents(stub.iter_extents());
    }
}
