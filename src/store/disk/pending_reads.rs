//! Prefetching of values from disk before a command uses them.
//!
//! A caller gets the value's [`DiskLocation`], starts its [`PendingReads`], waits for them with no lock held, and
//! keeps them while it accesses the store, which looks their bytes up by extent. A value that was not prefetched
//! is read synchronously, so prefetching affects only latency.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::reads::DiskRead;
use super::{DiskTier, SharedDiskState};
use crate::store::format::single_value::{self, LoadedValue};
use crate::store::stub::{DiskStub, StubEncoding};
use crate::store::{StoreError, ValueType};

/// A value's location on disk. It retains the extents, so they stay valid even if the key changes.
pub struct DiskLocation {
    disk: Arc<SharedDiskState>,
    stub: Box<[u8]>,
    value_type: ValueType,
}

/// Started reads. Dropping them cancels them or frees their buffers.
#[derive(Clone, Default)]
pub struct PendingReads(Vec<Arc<DiskRead>>);

impl DiskTier {
    /// Retains the extents of `stub`, which must belong to a record whose shard lock is held.
    pub(in crate::store) fn retain_location(&self, stub: DiskStub, value_type: ValueType) -> DiskLocation {
        self.disk.log.update_allocator(|allocator| {
            for extent in stub.iter_extents() {
                allocator.retain_extent(extent);
            }
        });
        DiskLocation { disk: Arc::clone(&self.disk), stub: stub.0.into(), value_type }
    }

    /// Returns the memory used by all pending reads.
    pub fn get_pending_read_bytes(&self) -> usize {
        self.disk.reads.memory_bytes()
    }

    pub fn wait_for_read_memory(&self, max_bytes: usize) -> impl Future<Output = ()> + Send + use<> {
        let disk = Arc::clone(&self.disk);
        async move { disk.reads.wait_for_memory(max_bytes).await }
    }
}

impl DiskLocation {
    pub(in crate::store) fn as_stub(&self) -> DiskStub<'_> {
        DiskStub(&self.stub)
    }

    /// Returns the memory needed to read the value.
    pub fn estimate_read_bytes(&self) -> usize {
        self.as_stub().iter_extents().map(|extent| self.disk.estimate_read_bytes(extent)).sum()
    }

    /// Returns the recorded size of the decoded value. A large string stays compressed.
    pub fn get_value_bytes(&self) -> usize {
        let footprint = self.as_stub().get_footprint();
        match (self.value_type, self.as_stub().get_encoding()) {
            (ValueType::String, StubEncoding::Heap) => footprint.stored_bytes,
            _ => footprint.raw_bytes,
        }
    }

    /// Returns the most memory that the decoded value needs.
    pub fn estimate_value_bytes(&self) -> usize {
        let value_bytes = self.get_value_bytes();
        // The size of a collection that was compressed omits the allocator's rounding of its raw elements.
        let is_large_collection = self.value_type != ValueType::String
            && matches!(self.as_stub().get_encoding(), StubEncoding::Heap);
        value_bytes + if is_large_collection { value_bytes / 4 } else { 0 }
    }

    pub fn start_reads(&self, reads: &mut PendingReads) {
        reads.0.extend(self.as_stub().iter_extents().map(|extent| self.disk.start_read(extent)));
    }

    /// Adds the value's in-flight reads to `reads`. Returns true if all its extents had one.
    pub fn join_pending_reads(&self, reads: &mut PendingReads) -> bool {
        let initial_read_count = reads.0.len();
        reads.0.extend(self.as_stub().iter_extents().map_while(|extent| self.disk.reads.find_read(extent)));
        reads.0.len() - initial_read_count == self.as_stub().iter_extents().count()
    }

    /// Reads and decodes the value, blocking if necessary. Logs an error and returns `None` if it is corrupt.
    pub(in crate::store) fn read_value(&self, key: &[u8]) -> Result<Option<LoadedValue>, StoreError> {
        self.disk.decode_value(
            &self.disk.prepare_synchronous_reads(self.as_stub()),
            self.as_stub(),
            key,
            self.value_type,
        )
    }
}

impl Drop for DiskLocation {
    fn drop(&mut self) {
        self.disk.release_extents(self.as_stub().iter_extents());
    }
}

impl PendingReads {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_complete(&self) -> bool {
        self.0.iter().all(|read| read.is_complete())
    }

    pub async fn wait_for_completion(&self) {
        // The last read to start usually finishes last, so waiting in reverse order needs only one wake-up.
        for read in self.0.iter().rev() {
            read.wait_for_completion().await;
        }
    }

    /// Iterates over the bytes of each read in order, blocking on incomplete ones.
    pub(super) fn iter_results(&self) -> impl Iterator<Item = Result<&[u8], &io::Error>> {
        self.0.iter().map(|read| read.read_synchronously())
    }
}

impl SharedDiskState {
    /// Reads the value of a record whose shard lock is held. Logs an error and returns `None` if it is corrupt.
    pub(super) fn read_value(
        self: &Arc<Self>,
        stub: DiskStub,
        key: &[u8],
        value_type: ValueType,
    ) -> Result<Option<LoadedValue>, StoreError> {
        let reads = self.prepare_synchronous_reads(stub);
        if !reads.is_complete() {
            self.counters.synchronous_read_count.fetch_add(1, Relaxed);
        }
        self.decode_value(&reads, stub, key, value_type)
    }

    /// Joins or creates a read for each extent. New reads are not queued: the caller performs them on access.
    fn prepare_synchronous_reads(self: &Arc<Self>, stub: DiskStub) -> PendingReads {
        PendingReads(
            stub.iter_extents()
                .map(|extent| self.reads.find_read(extent).unwrap_or_else(|| self.create_read(extent)))
                .collect(),
        )
    }

    fn decode_value(
        &self,
        reads: &PendingReads,
        stub: DiskStub,
        key: &[u8],
        value_type: ValueType,
    ) -> Result<Option<LoadedValue>, StoreError> {
        match reads.iter_results().collect() {
            Ok(extent_bytes) => {
                Ok(single_value::decode_value(&self.clock, &self.budget, extent_bytes, stub, key, value_type)
                    .map_err(|corruption_error| self.report_read_error(&corruption_error))
                    .ok())
            }
            Err(error) => self.check_read_error(error).map(|()| None),
        }
    }
}
