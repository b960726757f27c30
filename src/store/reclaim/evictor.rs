//! The sources of free memory, and the step that reclaims from the least destructive one.

use std::sync::atomic::Ordering::Relaxed;

use super::flush_gc::collect_flushed_records;
use super::segment_scan::{compact_segment, scan_queue};
use crate::memory::{KIB, Quota};
use crate::store::Store;
use crate::store::eviction::EvictionMode;
use crate::store::keyspace::StoreGuard;
use crate::store::raw::{SEGMENT_BYTES, SegmentId};
use crate::store::segment_metadata::EvictionQueue;

/// The maximum bytes that a writer scans in one proactive step.
const MAX_PROACTIVE_SCAN_BYTES: usize = 256 * KIB;
/// The bytes that a proactive step scans per written byte while free memory is at or above the low watermark. It
/// exceeds 1 because only some of the scanned bytes are freed.
const BASE_SCAN_RATIO: f32 = 2.0;
/// The additional bytes scanned per written byte when no memory is writable.
const MAX_EXTRA_SCAN_RATIO: f32 = 16.0;
/// `MAX_EXTRA_SCAN_RATIO` is multiplied by the shortage fraction to this power, so that a small shortage adds almost
/// nothing to `BASE_SCAN_RATIO`.
const SHORTAGE_EXPONENT: i32 = 3;
/// `Small` is evicted first while it holds at least 1/10 of the evictable bytes.
const SMALL_QUEUE_DIVISOR: isize = 10;
/// `Demoted` is scanned first once it is this many times as large as `Small` and `Main` together.
const MAX_DEMOTED_RATIO: isize = 4;

/// The garbage bytes at which a segment is compacted: while memory is free, before evicting, and before rejecting a
/// write.
pub(super) const MIN_GARBAGE_BYTES: usize = SEGMENT_BYTES / 2;
const MIN_GARBAGE_BYTES_BEFORE_EVICTION: usize = SEGMENT_BYTES / 10;
const MIN_GARBAGE_BYTES_BEFORE_OOM: usize = SEGMENT_BYTES / 64;
/// The number of segments that one reclaim step searches for garbage.
const SEGMENTS_PER_SEARCH: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReclaimSource {
    /// Values that wait to be freed lazily, and the records of flushed databases.
    DeletedValues,
    /// Sorts the keys of the uncompressed queues into protected and evictable ones. It evicts nothing.
    UnclassifiedKeys,
    Garbage,
    /// An uncompressed queue that exceeds its quota.
    UncompressedValues,
    EvictableKeys,
    /// Garbage that takes much copying to free.
    SparseGarbage,
    /// The allocator's free pages, including those within its allowance.
    DirtyPages,
}

impl ReclaimSource {
    /// In the order of use. The last two cost more time than a key is worth, so they only avert a rejection.
    const ALL: [Self; 7] = [
        Self::DeletedValues,
        Self::UnclassifiedKeys,
        Self::Garbage,
        Self::UncompressedValues,
        Self::EvictableKeys,
        Self::SparseGarbage,
        Self::DirtyPages,
    ];

    /// Returns true for the sources that are used while no reservation is about to fail.
    pub fn is_proactive(self) -> bool {
        !matches!(self, Self::UnclassifiedKeys | Self::SparseGarbage | Self::DirtyPages)
    }
}

/// Scans about `max_scan_bytes` of the first source that `is_allowed` and has something to reclaim. Returns the bytes
/// scanned, which can be 0, or `None` if there is no such source.
pub(super) fn run_reclaim_step(
    guard: &mut StoreGuard,
    max_scan_bytes: usize,
    mode: EvictionMode,
    is_allowed: impl Fn(ReclaimSource) -> bool,
) -> Option<usize> {
    let store = guard.store();
    let is_shrinking = mode == EvictionMode::Shrink;
    ReclaimSource::ALL.into_iter().filter(|&source| is_allowed(source)).find_map(|source| match source {
        ReclaimSource::DeletedValues => (store.eviction.drain_lazy_free_queue()
            || collect_flushed_records(guard))
        .then_some(max_scan_bytes),
        ReclaimSource::UnclassifiedKeys => [EvictionQueue::Window, EvictionQueue::HotUncompressed]
            .into_iter()
            .find_map(|queue| scan_queue(guard, queue, max_scan_bytes, EvictionMode::IgnoreFrequency)),
        ReclaimSource::Garbage => {
            let min_garbage_bytes =
                if is_shrinking { MIN_GARBAGE_BYTES } else { MIN_GARBAGE_BYTES_BEFORE_EVICTION };
            compact_next_segment(guard, SEGMENTS_PER_SEARCH, min_garbage_bytes, max_scan_bytes)
        }
        // In this mode the scan evicts, and the unused keys in `Small` are older.
        ReclaimSource::UncompressedValues
            if is_shrinking && store.eviction.queues.get_queue_bytes(EvictionQueue::Small) > 0 =>
        {
            scan_queue(guard, EvictionQueue::Small, max_scan_bytes, mode)
        }
        ReclaimSource::UncompressedValues => {
            scan_queue(guard, find_oversized_uncompressed_queue(store)?, max_scan_bytes, mode)
        }
        ReclaimSource::EvictableKeys => evict_keys(guard, max_scan_bytes, mode),
        ReclaimSource::SparseGarbage => compact_sparse_garbage(guard),
        ReclaimSource::DirtyPages => {
            let previous_available_bytes = store.budget.get_available_bytes();
            store.budget.reset_dirty_page_allowance();
            store.budget.purge_dirty_pages();
            (store.budget.get_available_bytes() > previous_available_bytes + SEGMENT_BYTES as isize)
                .then_some(0)
        }
    })
}

/// Runs a step that no reservation waits for. Unless memory `is_short`, it only compresses.
pub(super) fn run_proactive_step(
    guard: &mut StoreGuard,
    max_scan_bytes: usize,
    is_short: bool,
) -> Option<usize> {
    run_reclaim_step(guard, max_scan_bytes, EvictionMode::Normal, |source| {
        source == ReclaimSource::UncompressedValues || (is_short && source.is_proactive())
    })
}

/// Reclaims in proportion to `written_bytes`, and more as the surplus falls below the low watermark.
pub(super) fn reclaim_proactively(guard: &mut StoreGuard, written_bytes: usize) {
    /// A step counts as at least this many scanned bytes, which bounds the number of steps.
    const MIN_STEP_BYTES: usize = 256;
    let store = guard.store();
    compact_next_segment(
        guard,
        written_bytes.div_ceil(4 * KIB).min(64),
        MIN_GARBAGE_BYTES,
        (4 * written_bytes).min(MAX_PROACTIVE_SCAN_BYTES),
    );
    // Memory is allocated and freed in whole segments, so a small shortage is normal and must cause no burst.
    // The fraction is 0 at the low watermark, and 1 when there is no surplus.
    let shortage_fraction =
        (1.0 - store.get_surplus_bytes() as f32 / store.get_low_watermark_bytes() as f32).clamp(0.0, 1.0);
    let scan_ratio = BASE_SCAN_RATIO + MAX_EXTRA_SCAN_RATIO * shortage_fraction.powi(SHORTAGE_EXPONENT);
    let mut max_scan_bytes = ((written_bytes as f32 * scan_ratio) as usize).min(MAX_PROACTIVE_SCAN_BYTES);
    while max_scan_bytes > 0 {
        let is_short = store.get_surplus_bytes() < store.get_low_watermark_bytes();
        let Some(scanned_bytes) = run_proactive_step(guard, max_scan_bytes, is_short) else { return };
        max_scan_bytes = max_scan_bytes.saturating_sub(scanned_bytes.max(MIN_STEP_BYTES));
    }
}

/// Scans the queue that S3-FIFO selects, after any keys that may have lost their protection.
fn evict_keys(guard: &mut StoreGuard, max_scan_bytes: usize, mode: EvictionMode) -> Option<usize> {
    use EvictionQueue::{Demoted, HotUncompressed, Main, NonEvictable, Small, Window};
    let eviction = &guard.store().eviction;
    if eviction.can_scan_non_evictable_queue()
        && let Some(scanned_bytes) = scan_queue(guard, NonEvictable, max_scan_bytes, mode)
    {
        eviction.non_evictable_recheck_bytes.fetch_sub(scanned_bytes as isize, Relaxed);
        return Some(scanned_bytes);
    }
    let [small_bytes, main_bytes, demoted_bytes] =
        [Small, Main, Demoted].map(|queue| eviction.queues.get_queue_bytes(queue));
    let oversized_queue = (demoted_bytes > MAX_DEMOTED_RATIO * (small_bytes + main_bytes)).then_some(Demoted);
    let s3fifo_queues = if small_bytes * SMALL_QUEUE_DIVISOR >= small_bytes + main_bytes {
        [Small, Main]
    } else {
        [Main, Small]
    };
    (oversized_queue.into_iter().chain(s3fifo_queues).chain([Window, HotUncompressed, Demoted]))
        .find_map(|queue| scan_queue(guard, queue, max_scan_bytes, mode))
}

/// Compacts the segment with the most garbage, even if that is little.
fn compact_sparse_garbage(guard: &mut StoreGuard) -> Option<usize> {
    let store = guard.store();
    // Garbage comes from changes, so consecutive rejected writes do not each search every segment.
    let stats = store.get_operation_stats();
    let change_count = Some(stats.change_count + stats.expired_key_count + stats.evicted_key_count);
    let is_unchanged = guard.writer.state.reclaim_state.change_count_at_failed_search == change_count;
    let segment_count =
        if is_unchanged { SEGMENTS_PER_SEARCH } else { store.index.segment_pool.segment_count() as usize };
    let compacted_bytes =
        compact_next_segment(guard, segment_count, MIN_GARBAGE_BYTES_BEFORE_OOM, usize::MAX);
    guard.writer.state.reclaim_state.change_count_at_failed_search =
        change_count.filter(|_| compacted_bytes.is_none());
    compacted_bytes
}

/// Compacts about `max_scan_bytes` of this context's partly compacted segment, or else of the one that
/// [`find_compaction_candidate`] returns.
fn compact_next_segment(
    guard: &mut StoreGuard,
    search_segment_count: usize,
    min_garbage_bytes: usize,
    max_scan_bytes: usize,
) -> Option<usize> {
    let pool = &guard.store().index.segment_pool;
    let is_partly_compacted = |&segment_id: &SegmentId| pool.get_segment(segment_id).scan_offset() > 0;
    let resumed_id = guard.writer.state.reclaim_state.compacting_segment.take().filter(is_partly_compacted);
    let segment_id =
        resumed_id.or_else(|| find_compaction_candidate(guard, search_segment_count, min_garbage_bytes))?;
    let scanned_bytes = compact_segment(guard, segment_id, max_scan_bytes.max(1))?;
    guard.writer.state.reclaim_state.compacting_segment = Some(segment_id).filter(is_partly_compacted);
    Some(scanned_bytes)
}

/// Returns the sealed segment with the most garbage among the next `search_segment_count` segments, if it has at
/// least `min_garbage_bytes`.
fn find_compaction_candidate(
    guard: &mut StoreGuard,
    search_segment_count: usize,
    min_garbage_bytes: usize,
) -> Option<SegmentId> {
    let pool = &guard.store().index.segment_pool;
    let cursor = &mut guard.writer.state.reclaim_state.garbage_search_cursor;
    let segment_count = pool.segment_count();
    let candidates = (0..search_segment_count.min(segment_count as usize)).map(|_| {
        *cursor = if *cursor + 1 < segment_count { *cursor + 1 } else { 0 };
        (*cursor, pool.get_segment(*cursor))
    });
    // The uncompressed queues are short and soon scanned anyway; compaction would only reset their records' age.
    let sealed_candidates = candidates.filter(|(_, segment)| {
        segment.is_sealed()
            && (min_garbage_bytes < MIN_GARBAGE_BYTES_BEFORE_EVICTION
                || !segment.metadata.queue().is_uncompressed()
                || segment.is_fully_dead()
                || segment.get_garbage_bytes() >= MIN_GARBAGE_BYTES)
    });
    let (garbage_bytes, segment_id) = sealed_candidates
        .map(|(segment_id, segment)| {
            (if segment.is_fully_dead() { SEGMENT_BYTES } else { segment.get_garbage_bytes() }, segment_id)
        })
        .max()?;
    (garbage_bytes >= min_garbage_bytes).then_some(segment_id)
}

/// Returns an uncompressed queue that exceeds both its quota and the free memory. Compression therefore starts
/// when the cache is half full, and is nearly complete when it is full.
fn find_oversized_uncompressed_queue(store: &Store) -> Option<EvictionQueue> {
    let writable_bytes = store.get_writable_bytes();
    let is_oversized = |&(queue, quota): &(EvictionQueue, Quota)| {
        store.eviction.queues.get_queue_bytes(queue)
            > writable_bytes.max(store.budget.get_quota_bytes(quota) as isize)
    };
    [(EvictionQueue::Window, Quota::WindowQueue), (EvictionQueue::HotUncompressed, Quota::HotQueue)]
        .into_iter()
        .find(is_oversized)
        .map(|(queue, _)| queue)
}
