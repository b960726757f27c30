//! Frees disk blocks when few are left, by evicting or rewriting the values in them.
//!
//! Their keys are found by scanning the stubs in memory, so eviction reads nothing from a disk that may be
//! failing. A stub that is relocated during the scan may be missed, and keeps its block until the next pass.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::reserve_memory;
use crate::store::changes::KeyChange;
use crate::store::disk::{DiskLocation, DiskTier, PendingReads, ReclaimAction};
use crate::store::eviction::RecordMetadata;
use crate::store::keyspace::{RecordWriter, StoreGuard};
use crate::store::raw::{IndexEntry, SegmentId};
use crate::store::stub::{DISK_BLOCK_BYTES, DiskStub};
use crate::store::{MemoryPurpose, Store};

/// The maximum number of values read concurrently for rewriting. A batch also ends at one block of memory.
const REWRITE_BATCH_VALUES: usize = 32;

/// A value in a victim block that must be rewritten.
struct LiveValue {
    physical_database: u8,
    key: Box<[u8]>,
    location: DiskLocation,
}

impl Store {
    /// Waits up to `timeout` for a reclaim request, and runs one reclaim pass if there is one.
    pub fn reclaim_disk_blocks(&self, timeout: Duration) {
        let Some(tier) = self.disk_tier() else { return };
        tier.run_reclaim_pass(timeout, |block_actions| {
            let pool = &self.index.segment_pool;
            for segment_id in (0..pool.segment_count())
                .filter(|&segment_id| pool.get_segment(segment_id).metadata.queue().may_hold_stubs())
            {
                let mut live_values = Vec::new();
                while !apply_reclaim_actions(
                    &mut self.lock_background_context(),
                    tier,
                    segment_id,
                    block_actions,
                    &mut live_values,
                ) {
                    std::thread::yield_now();
                }
                rewrite_live_values(self, tier, live_values);
            }
        });
    }
}

fn rewrite_live_values(store: &Store, tier: &DiskTier, live_values: Vec<LiveValue>) {
    let mut live_values = live_values.into_iter();
    while live_values.len() > 0 {
        let mut batch = Vec::new();
        let mut read_bytes = 0;
        while batch.len() < REWRITE_BATCH_VALUES
            && read_bytes < DISK_BLOCK_BYTES
            && let Some(live_value) = live_values.next()
        {
            read_bytes += live_value.location.estimate_read_bytes();
            batch.push((live_value, PendingReads::default()));
        }
        // If nothing can be evicted, the reads are charged anyway.
        let reservation =
            reserve_memory(&mut store.lock_background_context(), read_bytes, MemoryPurpose::Background);
        for (live_value, reads) in &mut batch {
            live_value.location.start_reads(reads);
        }
        drop(reservation);
        for (live_value, reads) in batch {
            rewrite_live_value(store, tier, &live_value, &reads);
        }
    }
}

/// Copies a value to the open block, and updates its stub unless the key has changed meanwhile.
fn rewrite_live_value(store: &Store, tier: &DiskTier, live_value: &LiveValue, reads: &PendingReads) {
    let old_stub = live_value.location.as_stub();
    let new_stub = tier.copy_value(old_stub, reads);
    let guard = &mut store.lock_background_context();
    let mut entry =
        guard.locks.lock_entry(store.index.hash_key(live_value.physical_database, &live_value.key));
    let unchanged_record = entry.as_record().filter(|record| record.get_stub() == Some(old_stub));
    match (unchanged_record.map(RecordMetadata::from_record), new_stub) {
        (Some(metadata), Ok(Some(new_stub))) => guard.writer.write_new_stub(&mut entry, metadata, &new_stub),
        (None, Ok(Some(new_stub))) => tier.release_extents(DiskStub(&new_stub)),
        (Some(metadata), Ok(None)) if store.eviction.policy().may_evict_entry(metadata) => {
            evict_demoted_key(&mut guard.writer, tier, &mut entry);
        }
        // The block keeps its reclaim action, so the next pass retries.
        _ => {}
    }
}

/// Applies `block_actions` to the stubs of segment `segment_id`, and appends the values to rewrite to `live_values`.
/// Returns false if another thread holds the segment lock.
fn apply_reclaim_actions(
    guard: &mut StoreGuard,
    tier: &DiskTier,
    segment_id: SegmentId,
    block_actions: &[Option<ReclaimAction>],
    live_values: &mut Vec<LiveValue>,
) -> bool {
    let store = guard.store();
    let policy = store.eviction.policy();
    let Some(segment_guard) = store.index.segment_pool.try_lock_segment(segment_id) else { return false };
    let mut rewrite_budget_bytes = tier.get_rewrite_budget_bytes();
    let get_action = |stub: DiskStub| {
        stub.iter_extents().filter_map(|extent| *block_actions.get(extent.block_index as usize)?).max()
    };
    for header in segment_guard.iter_records().filter(|header| !header.is_dead()) {
        let Some((stub, action)) = header.get_stub().and_then(|stub| Some((stub, get_action(stub)?))) else {
            continue;
        };
        if let Some(mut entry) = guard.writer.find_entry_for_record(&mut guard.locks, header)
            && let Some(metadata @ RecordMetadata { value_type, .. }) =
                entry.as_record().map(RecordMetadata::from_record)
        {
            let may_evict = policy.may_evict_entry(metadata);
            let should_rewrite =
                action == ReclaimAction::Rewrite || (action == ReclaimAction::Evict && !may_evict);
            if should_rewrite
                && let Some(remaining_bytes) =
                    rewrite_budget_bytes.checked_sub(stub.get_footprint().stored_bytes as u64)
            {
                let (physical_database, key) = (header.get_physical_database(), header.get_key().into());
                live_values.push(LiveValue {
                    physical_database,
                    key,
                    location: tier.retain_location(stub, value_type),
                });
                rewrite_budget_bytes = remaining_bytes;
            } else if may_evict || action == ReclaimAction::Lost {
                evict_demoted_key(&mut guard.writer, tier, &mut entry);
            }
        }
        guard.locks.unlock_shards();
    }
    store.eviction.queues.release_segment(segment_guard);
    true
}

fn evict_demoted_key(writer: &mut RecordWriter, tier: &DiskTier, entry: &mut IndexEntry) {
    writer.delete_record(entry, KeyChange::Evicted);
    tier.counters().eviction_count.fetch_add(1, Relaxed);
}
