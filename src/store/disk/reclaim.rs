//! The disk tier's part of a reclaim pass: selects the blocks to free, and copies the values that are retained.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{DiskTier, PendingReads, ReclaimAction};
use crate::store::StoreError;
use crate::store::stub::DiskStub;

impl DiskTier {
    /// Waits up to `timeout` for a reclaim request. If there is one, calls `reclaim` with the action for each block.
    pub(in crate::store) fn run_reclaim_pass(
        &self,
        timeout: Duration,
        reclaim: impl FnOnce(&[Option<ReclaimAction>]),
    ) {
        let log = &self.disk.log;
        if log.wait_for_reclaim_request(timeout) {
            reclaim(&log.update_allocator(|allocator| allocator.select_victim_blocks()));
            log.update_allocator(|allocator| allocator.requested_block_count = None);
        }
    }

    /// Appends the bytes that `reads` returns for `stub` to the open block, and returns the bytes of the new stub.
    /// Returns `None` if the value is lost or does not fit. Corruption is copied too, and detected on use.
    pub(in crate::store) fn copy_value(
        &self,
        stub: DiskStub,
        reads: &PendingReads,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        let disk = &self.disk;
        let mut extents = Vec::new();
        let mut read_result = Ok(());
        let is_copied = reads.iter_results().all(|bytes| {
            let bytes = bytes.map_err(|error| read_result = disk.check_read_error(error));
            bytes.is_ok_and(|bytes| disk.log.append_bytes(bytes, &mut extents, true))
        });
        disk.counters
            .bytes_rewritten
            .fetch_add(extents.iter().map(|extent| u64::from(extent.len)).sum(), Relaxed);
        if is_copied {
            return Ok(Some(stub.with_extents(&extents)));
        }
        disk.release_extents(extents);
        read_result.map(|()| None)
    }

    /// Returns how many more bytes may be rewritten while write amplification stays at most 2. Sparse blocks meet
    /// that bound by themselves, but multi-block values and values that may not be evicted do not.
    pub(in crate::store) fn get_rewrite_budget_bytes(&self) -> u64 {
        let stats = self.get_stats();
        stats.bytes_written.saturating_sub(2 * stats.bytes_rewritten)
    }
}
