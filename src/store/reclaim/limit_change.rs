//! Validates a new memory limit, and fits the store's fixed costs to it.

use std::sync::atomic::Ordering::Relaxed;

use super::segment_scan::compact_segment;
use crate::memory::{KIB, MIB, MemoryCategory};
use crate::store::Store;
use crate::store::disk::MIN_WRITE_BUFFER_COUNT;
use crate::store::keyspace::OpenSegments;
use crate::store::sizing::ThreadPlan;
use crate::store::stub::DISK_BLOCK_BYTES;

/// Memory that a higher limit left behind may take this percentage of a lowered limit.
const MAX_RETAINED_PERCENT: usize = 37;
/// The stack, runtime and allocator state of a thread that a lowered limit leaves idle.
const RETIRED_THREAD_BYTES: usize = 96 * KIB;
/// The least untracked memory of a process without workers, and of each active worker.
const MIN_PROCESS_BYTES: usize = 5 * MIB;
const MIN_ACTIVE_WORKER_BYTES: usize = 128 * KIB;
/// jemalloc never frees its metadata. For collections that is the peak heap size divided by this, and less for strings.
const ALLOCATOR_METADATA_DIVISOR: usize = 32;

impl Store {
    /// Returns the reason if the process cannot work under `limit_bytes`.
    pub fn check_memory_limit(&self, limit_bytes: usize) -> Result<(), String> {
        let max_limit_bytes = self.index.segment_pool.get_max_memory_limit();
        if limit_bytes > max_limit_bytes {
            return Err(format!(
                "the address space reserved at startup allows at most {} MiB; restart with the higher limit",
                max_limit_bytes / MIB
            ));
        }
        if limit_bytes >= self.budget.limit_bytes() {
            return Ok(());
        }
        let retained_bytes = self.estimate_retained_bytes(limit_bytes);
        let min_limit_bytes = retained_bytes * 100 / MAX_RETAINED_PERCENT;
        if min_limit_bytes > limit_bytes {
            return Err(format!(
                "the process cannot free {} MiB of threads, buffers, index shards and allocator metadata; set at \
                 least {} MiB, or restart with the lower limit",
                retained_bytes.div_ceil(MIB),
                min_limit_bytes.div_ceil(MIB)
            ));
        }
        Ok(())
    }

    /// Returns the memory beyond the baseline that would stay allocated under `limit_bytes`.
    fn estimate_retained_bytes(&self, limit_bytes: usize) -> usize {
        let disk_tier_count = usize::from(self.disk_tier().is_some());
        let count_threads = |limit_bytes| {
            let plan = ThreadPlan::new(limit_bytes, self.foreground_context_count);
            plan.count_workers() + plan.count_helper_threads() * (1 + disk_tier_count)
        };
        let retired_count =
            count_threads(self.peak_limit_bytes.load(Relaxed)).saturating_sub(count_threads(limit_bytes));
        let index_bytes = self.index.get_shard_bytes() + self.index.segment_pool.get_descriptor_bytes();
        // The allocator does not report its metadata, so this takes the lower of two upper bounds.
        self.budget.purge_dirty_pages();
        let explained_bytes = MIN_PROCESS_BYTES
            + self.get_thread_plan().count_workers() * MIN_ACTIVE_WORKER_BYTES
            + index_bytes;
        let metadata_bytes = (self.update_peak_heap_bytes() / ALLOCATOR_METADATA_DIVISOR)
            .min(self.budget.get_untracked_bytes().saturating_sub(explained_bytes));
        retired_count * RETIRED_THREAD_BYTES
            + disk_tier_count * MIN_WRITE_BUFFER_COUNT * DISK_BLOCK_BYTES
            + index_bytes
            + metadata_bytes
    }

    fn update_peak_heap_bytes(&self) -> usize {
        let heap_bytes = self.budget.get_charged_bytes(MemoryCategory::HeapObjects);
        self.peak_heap_bytes.fetch_max(heap_bytes, Relaxed).max(heap_bytes)
    }

    /// Resizes the ghost table and the disk tier's memory for the current limit. Gives open segments to the contexts that
    /// the limit allows them, and closes those of the others. The caller must hold no guard.
    pub(super) fn fit_to_limit(&self) {
        self.update_peak_heap_bytes();
        self.eviction.ghost_table.fit_to_limit();
        if let Some(tier) = self.disk_tier() {
            tier.fit_to_limit();
        }
        let owner_count = self.get_thread_plan().count_segment_owners();
        let previous_owner_count = self.segment_owner_count.swap(owner_count, Relaxed);
        for context in self.worker_contexts.iter().take(owner_count).skip(previous_owner_count) {
            context.state.lock().open_segments.get_or_insert_with(OpenSegments::default);
        }
        for context in self.worker_contexts.iter().take(previous_owner_count).skip(owner_count) {
            let open_segments = context.state.lock().open_segments.take();
            for writer in open_segments.into_iter().flatten().flatten() {
                let segment_id = writer.id();
                self.eviction.queues.seal_segment(&self.index.segment_pool, writer, self.clock.get_time_ms());
                // The unwritten end of a segment does not count as garbage, so nothing else would compact it.
                compact_segment(&mut self.lock_background_context(), segment_id, usize::MAX);
            }
        }
    }
}
