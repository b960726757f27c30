//! How much memory each purpose may use, and reservations that need no reclaiming.

use crate::memory::{KIB, MemoryReservation, Quota};
use crate::store::Store;
use crate::store::eviction::EvictionPolicy;
use crate::store::raw::SEGMENT_BYTES;
use crate::store::segment_metadata::EvictionQueue;

/// A context checks the budget each time it has used this many bytes. In between, the budget's margin covers them.
pub const CREDIT_BYTES: usize = 4 * KIB;
/// A reservation above this size is *large*: if it needs reclaiming, it waits in the budget's queue.
pub const MAX_SMALL_RESERVATION_BYTES: usize = 128 * KIB;

/// What reserved memory is for, which determines how much of the read reserve it may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryPurpose {
    /// Data that stays in memory. It uses none of the read reserve.
    Write,
    /// A write whose request is at least as large as the read reserve. It may use the whole reserve, because freeing
    /// the request restores it.
    LargeWrite,
    /// A write by a transaction or a script that can no longer be rejected. It may use [`Quota::AtomicReserve`].
    AtomicWrite,
    /// Short-lived memory, such as a request or a reply. It may use the whole read reserve.
    Temporary,
    /// Like `Temporary`, for optional work. It never waits, and a large reservation must leave as much for writes.
    Background,
}

impl MemoryPurpose {
    #[inline]
    pub fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::LargeWrite | Self::AtomicWrite)
    }
}

impl Store {
    /// Reserves `size_bytes` if that leaves `excluded_bytes` available to `purpose`.
    pub(in crate::store) fn try_reserve_memory(
        &self,
        size_bytes: usize,
        purpose: MemoryPurpose,
        excluded_bytes: usize,
    ) -> Option<MemoryReservation<'_>> {
        let get_unexcluded_bytes = || self.get_usable_bytes(purpose) - excluded_bytes as isize;
        if get_unexcluded_bytes() < isize::try_from(size_bytes).ok()? {
            return None;
        }
        let reservation = if size_bytes <= CREDIT_BYTES {
            self.budget.reserve_from_margin(size_bytes)
        } else {
            self.budget.reserve_bytes(size_bytes)
        };
        // Another thread may have reserved the same bytes since the first check.
        if reservation.counted_bytes() > 0 && get_unexcluded_bytes() < 0 {
            return None;
        }
        self.release_free_segments(0);
        Some(reservation)
    }

    /// Like [`try_reserve_memory`](Self::try_reserve_memory), but a large reservation leaves the memory that the
    /// head of the queue requests.
    pub(in crate::store) fn try_reserve_behind_queue(
        &self,
        size_bytes: usize,
        purpose: MemoryPurpose,
    ) -> Option<MemoryReservation<'_>> {
        let is_large = size_bytes > MAX_SMALL_RESERVATION_BYTES;
        let excluded_bytes = if is_large { self.budget.reservation_queue.requested_bytes() } else { 0 };
        self.try_reserve_memory(size_bytes, purpose, excluded_bytes)
    }

    /// Returns free segments to the OS until `heap_bytes` are available, because they can hold only records.
    pub(in crate::store) fn release_free_segments(&self, heap_bytes: isize) {
        while self.budget.get_available_bytes() < heap_bytes {
            if !self.index.segment_pool.release_free_segment() {
                break;
            }
        }
    }

    /// Returns the memory that `purpose` may use without reclaiming.
    pub(in crate::store) fn get_usable_bytes(&self, purpose: MemoryPurpose) -> isize {
        let protected_overage_bytes = match self.budget.get_overage_bytes() as isize {
            overage_bytes @ 1.. if purpose.is_write() => {
                let protected_bytes = self.get_protected_bytes();
                let unprotected_bytes = self.budget.get_dataset_bytes() as isize - protected_bytes;
                self.get_protected_overage_bytes(overage_bytes, overage_bytes - unprotected_bytes)
            }
            _ => 0,
        };
        self.get_free_bytes() - self.get_current_reserve_bytes(purpose) - protected_overage_bytes
    }

    /// Returns what [`get_usable_bytes`](Self::get_usable_bytes) would reach if every evictable key were evicted and
    /// every reservation were released.
    pub fn get_max_usable_bytes(&self, purpose: MemoryPurpose) -> isize {
        let overage_bytes = if purpose.is_write() { self.budget.get_overage_bytes() as isize } else { 0 };
        self.budget.get_max_available_bytes()
            - self.eviction.queues.get_open_segment_bytes()
            - self.get_next_segments_bytes()
            - self.get_protected_bytes()
            - self.get_max_reserve_bytes(purpose)
            - self.get_protected_overage_bytes(overage_bytes, overage_bytes)
    }

    /// Returns the most that sealing the open segments adds to [`get_max_usable_bytes`](Self::get_max_usable_bytes).
    pub fn get_sealable_bytes(&self) -> isize {
        match self.eviction.policy() {
            EvictionPolicy::NoEviction => 0,
            _ => self.eviction.queues.get_open_segment_bytes(),
        }
    }

    pub(in crate::store) fn get_writable_bytes(&self) -> isize {
        self.get_usable_bytes(MemoryPurpose::Write)
    }

    /// Returns the writable memory under the configured limit, less what the head of the queue requests. Proactive
    /// reclaiming keeps it near the low watermark.
    pub(in crate::store) fn get_surplus_bytes(&self) -> isize {
        self.get_free_bytes()
            - self.get_current_reserve_bytes(MemoryPurpose::Write)
            - (self.budget.get_overage_bytes() + self.budget.reservation_queue.requested_bytes()) as isize
    }

    /// Moves the enforced limit towards a lowered limit, as far as memory has been freed.
    pub(in crate::store) fn reduce_overage(&self) {
        if self.budget.get_overage_bytes() > 0 {
            let shortage_bytes = self.get_low_watermark_bytes() / 2 - self.get_surplus_bytes();
            self.budget.reduce_overage(shortage_bytes.max(0) as usize);
        }
    }

    /// Returns the part of the read reserve that `purpose` leaves free now. Evictable keys can stand in for it.
    pub(in crate::store) fn get_current_reserve_bytes(&self, purpose: MemoryPurpose) -> isize {
        match self.get_max_reserve_bytes(purpose) {
            0 => 0,
            max_bytes => (max_bytes - self.get_evictable_bytes()).max(0),
        }
    }

    /// Returns true if a write of `required_bytes` is expected to succeed, by eviction if necessary.
    pub(in crate::store) fn can_reclaim_bytes(&self, required_bytes: usize) -> bool {
        self.get_eviction_policy().can_evict_key(false)
            || self.get_writable_bytes() + self.get_evictable_bytes() >= required_bytes as isize
    }

    pub(in crate::store) fn has_memory_for(&self, required_bytes: usize) -> bool {
        usize::try_from(self.get_writable_bytes())
            .is_ok_and(|writable_bytes| writable_bytes >= required_bytes)
    }

    pub(in crate::store) fn get_low_watermark_bytes(&self) -> isize {
        self.budget.get_quota_bytes(Quota::LowWatermark) as isize
    }

    fn get_free_bytes(&self) -> isize {
        self.budget.get_available_bytes() + self.index.segment_pool.resident_free_bytes() as isize
            - self.get_next_segments_bytes()
    }

    /// Returns the size of one new segment for each set of open segments, which any write may open.
    fn get_next_segments_bytes(&self) -> isize {
        (self.count_open_segment_sets() * SEGMENT_BYTES) as isize
    }

    /// Returns the part of the read reserve that `purpose` leaves free once every evictable key is evicted.
    fn get_max_reserve_bytes(&self, purpose: MemoryPurpose) -> isize {
        let get_quota_bytes = |quota| self.budget.get_quota_bytes(quota) as isize;
        match purpose {
            _ if self.eviction.policy().can_evict_key(false) => 0,
            MemoryPurpose::Write => get_quota_bytes(Quota::ReadReserve),
            MemoryPurpose::AtomicWrite => {
                get_quota_bytes(Quota::ReadReserve) - get_quota_bytes(Quota::AtomicReserve)
            }
            MemoryPurpose::LargeWrite | MemoryPurpose::Temporary | MemoryPurpose::Background => 0,
        }
    }

    /// Returns the part of `overage_bytes` that writes may not use because protected keys cause it. Under a policy
    /// that evicts, that is at most `max_bytes`.
    fn get_protected_overage_bytes(&self, overage_bytes: isize, max_bytes: isize) -> isize {
        match self.eviction.policy() {
            EvictionPolicy::NoEviction => overage_bytes,
            _ => self.get_protected_bytes().min(max_bytes).max(0),
        }
    }

    /// Returns the size of the queues whose keys have been classified as evictable.
    fn get_evictable_bytes(&self) -> isize {
        self.eviction.queues.get_queue_bytes(EvictionQueue::Small)
            + self.eviction.queues.get_queue_bytes(EvictionQueue::Main)
    }

    /// Returns the size of the keys that have been classified as protected under the current policy.
    fn get_protected_bytes(&self) -> isize {
        if self.eviction.can_scan_non_evictable_queue() {
            0
        } else {
            self.eviction.queues.get_queue_bytes(EvictionQueue::NonEvictable)
        }
    }
}
