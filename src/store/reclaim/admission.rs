//! Memory admission: the one way to obtain memory. It decides how much to reclaim, when to wait, and when to reject.

use std::time::{Duration, Instant};

use super::evictor::{ReclaimSource, reclaim_proactively, run_reclaim_step};
use crate::memory::{KIB, MIB, MemoryCategory, MemoryReservation, Quota};
use crate::store::eviction::EvictionMode;
use crate::store::keyspace::{
    CREDIT_BYTES, MAX_SMALL_RESERVATION_BYTES, MemoryPurpose, OpenSegments, StoreGuard,
};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::{Store, StoreError};

const SCAN_BYTES_PER_STEP: usize = 64 * KIB;
/// After this many passes over the keys, normal mode has evicted every key that it does not skip.
const MAX_PASS_COUNT: usize = 5;
/// How often one reservation seals the open segments, which writers and relocations keep opening again.
const MAX_SEAL_COUNT: usize = 16;
/// How long a reservation waits for other threads to release memory, while it can reclaim nothing itself.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest single wait. It bounds the delay after a missed notification or an unlocked shard.
const MAX_WAIT_DURATION: Duration = Duration::from_millis(5);

/// Reserves `size_bytes` for `purpose`. It reclaims as the policy allows, and waits for memory that other threads are
/// about to release. A large size that cannot fit is rejected before any key is evicted.
///
/// `guard` may hold shard locks. Its keys are evictable unless they are [protected](StoreGuard::protect_operands).
#[inline(always)]
pub fn reserve_memory<'s>(
    guard: &mut StoreGuard<'s>,
    size_bytes: usize,
    purpose: MemoryPurpose,
) -> Result<MemoryReservation<'s>, StoreError> {
    let credit_bytes = &mut guard.writer.state.reclaim_state.credit_bytes;
    if *credit_bytes < size_bytes.min(isize::MAX as usize) as isize {
        return reserve_from_budget(guard, size_bytes, purpose);
    }
    // A write consumes credit only when it adds a record.
    if !purpose.is_write() {
        *credit_bytes -= size_bytes as isize;
    }
    Ok(guard.store().budget.reserve_from_margin(size_bytes))
}

/// Replaces the reservation of the command that is about to run on `guard`. The command's writes turn it into
/// charges, and [`StoreGuard::unlock_keys`] releases the rest.
#[inline(always)]
pub fn reserve_for_command(
    guard: &mut StoreGuard,
    size_bytes: usize,
    purpose: MemoryPurpose,
) -> Result<(), StoreError> {
    guard.writer.memory.reservation_mut().consume_bytes(usize::MAX);
    if size_bytes > MAX_SMALL_RESERVATION_BYTES {
        // It may have to wait for a background thread.
        guard.downgrade_index_lock();
    }
    let reservation = reserve_memory(guard, size_bytes, purpose)?;
    *guard.writer.memory.reservation_mut() = reservation;
    guard.writer.memory.is_write = purpose.is_write();
    Ok(())
}

/// Reclaims in proportion to the credit that the context has used, reserves `size_bytes`, and renews the credit.
#[cold]
fn reserve_from_budget<'s>(
    guard: &mut StoreGuard<'s>,
    size_bytes: usize,
    purpose: MemoryPurpose,
) -> Result<MemoryReservation<'s>, StoreError> {
    let store = guard.store();
    store.budget.refresh_rss_if_stale();
    if guard.is_restricted() {
        // Nothing can be reclaimed, but SCRIPT KILL and its reply must work.
        let is_small = size_bytes <= MAX_SMALL_RESERVATION_BYTES;
        return (store.try_reserve_memory(size_bytes, purpose, 0))
            .or_else(|| is_small.then(|| store.budget.reserve_bytes(size_bytes)))
            .ok_or(StoreError::OutOfMemory);
    }
    if purpose == MemoryPurpose::Background
        && size_bytes > MAX_SMALL_RESERVATION_BYTES
        && compute_spare_bytes(guard, size_bytes.saturating_mul(2), MemoryPurpose::Write) < 0
    {
        return Err(StoreError::OutOfMemory);
    }
    // Other threads may be waiting for the shards, so optional work is left to the next call.
    let should_renew_credit = !guard.locks.holds_shards();
    if should_renew_credit {
        let used_credit_bytes = CREDIT_BYTES as isize - guard.writer.state.reclaim_state.credit_bytes;
        reclaim_proactively(guard, used_credit_bytes as usize);
        store.reduce_overage();
    }
    let reservation = store
        .try_reserve_behind_queue(size_bytes, purpose)
        .or_else(|| reclaim_until_reserved(guard, size_bytes, purpose));
    if should_renew_credit {
        // Any purpose can spend credit, so it must not come from the read reserve.
        let is_writable =
            (reservation.is_some() && purpose == MemoryPurpose::Write) || store.has_memory_for(0);
        guard.writer.state.reclaim_state.credit_bytes = if is_writable { CREDIT_BYTES as isize } else { 0 };
    }
    reservation.ok_or_else(|| {
        // Replies are on the heap, so the read reserve must not stay in free segments.
        store.release_free_segments(store.get_current_reserve_bytes(MemoryPurpose::Write));
        if purpose.is_write() && guard.context_index() < store.foreground_context_count {
            store.eviction.log_first_rejection(size_bytes);
        }
        StoreError::OutOfMemory
    })
}

/// The reclaim loop. Returns `None` if `size_bytes` cannot fit, or are not released within [`RELEASE_TIMEOUT`].
fn reclaim_until_reserved<'s>(
    guard: &mut StoreGuard<'s>,
    size_bytes: usize,
    purpose: MemoryPurpose,
) -> Option<MemoryReservation<'s>> {
    let store = guard.store();
    let queue = &store.budget.reservation_queue;
    let is_large = size_bytes > MAX_SMALL_RESERVATION_BYTES;
    let may_wait = purpose != MemoryPurpose::Background;
    // The head of the queue may be waiting for this guard's shards or its reservation.
    let holds_resources =
        guard.locks.holds_shards() || guard.writer.memory.reservation_mut().counted_bytes() > 0;
    let queue_head = (is_large && may_wait && !holds_resources).then(|| queue.wait_until_head());
    if queue_head.is_some() && compute_spare_bytes(guard, size_bytes, purpose) >= 0 {
        wait_for_command_quota(store, size_bytes, purpose);
    }
    let max_normal_scan_bytes = size_bytes.saturating_mul(16).saturating_add(4 * MIB);
    let mut scanned_bytes = 0;
    let mut deadline = None;
    let mut seal_count = 0;
    loop {
        store.budget.refresh_rss_if_stale();
        if let Some(reservation) = store.try_reserve_memory(size_bytes, purpose, 0) {
            return Some(reservation);
        }
        let spare_bytes = compute_spare_bytes(guard, size_bytes, purpose);
        if queue_head.is_some()
            && seal_count < MAX_SEAL_COUNT
            && (-store.get_sealable_bytes()..0).contains(&spare_bytes)
        {
            seal_count += 1;
            seal_open_segments(guard);
            continue;
        }
        // The uncompressed queues mix protected and evictable keys, so `spare_bytes` may be too high by their size.
        let needs_classification = is_large && (0..get_unclassified_bytes(store)).contains(&spare_bytes);
        let operands = guard.writer.memory.operands.as_ref();
        let may_evict =
            (spare_bytes >= 0 || !is_large) && !operands.is_some_and(|keys| keys.are_only_keys_left());
        if let Some(queue_head) = &queue_head {
            queue_head.set_requested_bytes(if may_evict && !needs_classification { size_bytes } else { 0 });
        }
        // Evicting a value that a reply shares frees nothing, and normal mode skips such values. Once they fill the
        // client buffer quota, the caller must wait in the buffer queue instead.
        let must_keep_shared_values = is_large
            && store.budget.get_charged_bytes(MemoryCategory::RemovedValues)
                >= store.budget.get_quota_bytes(Quota::ClientBuffers);
        let max_scan_bytes =
            max_normal_scan_bytes.saturating_add(MAX_PASS_COUNT * store.budget.limit_bytes());
        if must_keep_shared_values && scanned_bytes > max_scan_bytes {
            return None;
        }
        let mode = if scanned_bytes < max_normal_scan_bytes || must_keep_shared_values {
            EvictionMode::Normal
        } else {
            EvictionMode::IgnoreFrequency
        };
        let step_bytes = run_reclaim_step(guard, SCAN_BYTES_PER_STEP, mode, |source| match source {
            ReclaimSource::UnclassifiedKeys => needs_classification,
            ReclaimSource::UncompressedValues | ReclaimSource::EvictableKeys => may_evict,
            ReclaimSource::DirtyPages => spare_bytes >= 0 || is_large,
            ReclaimSource::DeletedValues | ReclaimSource::Garbage | ReclaimSource::SparseGarbage => true,
        });
        if let Some(step_bytes) = step_bytes {
            scanned_bytes += step_bytes;
            deadline = None;
        } else if may_wait
            && compute_spare_bytes(guard, size_bytes, purpose) >= 0
            && Instant::now() < *deadline.get_or_insert_with(|| Instant::now() + RELEASE_TIMEOUT)
        {
            if store.get_usable_bytes(purpose) < size_bytes as isize {
                queue.wait_for_release(MAX_WAIT_DURATION);
            }
        } else {
            return store.try_reserve_memory(size_bytes, purpose, 0);
        }
    }
}

/// Returns the memory that would be left beside `size_bytes` after everything that can be reclaimed or released. It is
/// negative if they cannot fit.
fn compute_spare_bytes(guard: &mut StoreGuard, size_bytes: usize, purpose: MemoryPurpose) -> isize {
    let store = guard.store();
    let memory = &mut guard.writer.memory;
    let own_bytes = memory.reservation_mut().counted_bytes()
        + memory.operands.as_ref().map_or(0, |operands| operands.evictable_bytes);
    store.get_max_usable_bytes(purpose).saturating_sub_unsigned(own_bytes).saturating_sub_unsigned(size_bytes)
}

/// Seals the open segments of every context that is not in use, so that eviction can free them. They take up to 1/10 of
/// the limit, which the largest request needs for the copy of its value.
fn seal_open_segments(guard: &mut StoreGuard) {
    let store = guard.store();
    let seal_segments = |open_segments: &mut OpenSegments| {
        for queue in EvictionQueue::ALL.into_iter().filter(|&queue| queue != EvictionQueue::NonEvictable) {
            if let Some(writer) = open_segments[queue as usize].take() {
                store.eviction.queues.seal_segment(
                    &store.index.segment_pool,
                    writer,
                    store.clock.get_time_ms(),
                );
            }
        }
    };
    seal_segments(&mut store.background_segments.lock());
    guard.iter_locked_states().filter_map(|state| state.open_segments.as_mut()).for_each(seal_segments);
    for mut state in store.worker_contexts.iter().filter_map(|context| context.state.try_lock()) {
        state.open_segments.iter_mut().for_each(seal_segments);
    }
}

/// Waits until `size_bytes` fit in [`Quota::CommandMemory`] beside other threads' reservations, so that concurrent
/// commands reuse the same memory instead of each evicting their own. Alone, a reservation may exceed the quota.
fn wait_for_command_quota(store: &Store, size_bytes: usize, purpose: MemoryPurpose) {
    let budget = &store.budget;
    let max_other_bytes = budget
        .get_quota_bytes(Quota::CommandMemory)
        .saturating_sub(size_bytes)
        .max(MAX_SMALL_RESERVATION_BYTES);
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    while budget.get_charged_bytes(MemoryCategory::Reserved) > max_other_bytes
        && store.get_usable_bytes(purpose) < size_bytes as isize
        && Instant::now() < deadline
    {
        budget.reservation_queue.wait_for_release(MAX_WAIT_DURATION);
    }
}

/// Returns the size of the queues whose keys may turn out to be protected.
fn get_unclassified_bytes(store: &Store) -> isize {
    if store.get_eviction_policy().can_evict_key(false) {
        return 0;
    }
    let queues = &store.eviction.queues;
    queues.get_queue_bytes(EvictionQueue::Window) + queues.get_queue_bytes(EvictionQueue::HotUncompressed)
}
