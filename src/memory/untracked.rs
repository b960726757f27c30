//! Resident memory that is not charged: code, stacks, small structures and the allocator's dirty pages (free pages
//! that it keeps resident).
//!
//! A full cache purges dirty pages. But when large values are allocated and freed rapidly, each purged page is
//! faulted in again immediately, which costs several times as much as copying it. So while purges are frequent,
//! the allocator gets a *dirty page allowance*: a part of the limit that it may keep.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;

use super::{MIB, MemoryBudget, MemoryCategory, Quota};
use crate::sys::allocator::purge_allocator;
use crate::sys::process::read_resident_bytes;

/// Purging this much within one measurement period increases the allowance.
const PURGE_THRESHOLD_BYTES: usize = 8 * MIB;
/// In each measurement period, the allowance decreases by itself divided by this.
const ALLOWANCE_DECAY_DIVISOR: usize = 16;
/// After a period in which no large value was freed, the allowance is divided by this instead.
const UNUSED_ALLOWANCE_DIVISOR: usize = 4;
/// One measurement lowers the baseline by at most itself divided by this.
const BASELINE_DECAY_DIVISOR: usize = 8;

#[derive(Debug, Default)]
pub struct UntrackedMemory {
    /// The RSS minus all charges.
    measured_bytes: AtomicUsize,
    /// `measured_bytes` just after the last purge: the part that purging cannot reclaim.
    baseline_bytes: AtomicUsize,
    /// Heap memory freed since the last measurement. It counts as used, because the allocator may retain it.
    freed_bytes: AtomicUsize,
    dirty_page_allowance_bytes: AtomicUsize,
    /// Bytes purged under memory pressure in the current period.
    purged_bytes: AtomicUsize,
    /// True if a large value was freed in the current period.
    has_freed_value: AtomicBool,
    measurement_lock: Mutex<()>,
}

impl UntrackedMemory {
    pub fn measured_bytes(&self) -> usize {
        self.measured_bytes.load(Relaxed)
    }

    pub fn baseline_bytes(&self) -> usize {
        self.baseline_bytes.load(Relaxed)
    }

    /// Returns an upper bound of the current untracked memory.
    pub fn estimate_max_bytes(&self) -> usize {
        // A measurement moves bytes from the first to the second, so this order cannot miss them.
        self.freed_bytes.load(Acquire) + self.measured_bytes()
    }

    /// Returns the part of the limit that is reserved for untracked memory.
    pub fn get_reserved_bytes(&self) -> usize {
        self.estimate_max_bytes().max(self.get_allowed_bytes())
    }

    /// Returns the part of the reserved bytes that a new measurement could make available.
    pub fn get_unmeasured_freed_bytes(&self) -> usize {
        self.get_reserved_bytes().saturating_sub(self.measured_bytes().max(self.get_allowed_bytes()))
    }

    /// Returns the measured bytes above the baseline and the allowance.
    pub fn get_excess_bytes(&self) -> usize {
        self.measured_bytes().saturating_sub(self.get_allowed_bytes())
    }

    pub fn record_freed_bytes(&self, freed_bytes: usize) {
        self.freed_bytes.fetch_add(freed_bytes, Relaxed);
    }

    pub fn record_freed_value(&self) {
        self.has_freed_value.store(true, Relaxed);
    }

    pub fn measure_rss(&self, budget: &MemoryBudget) {
        self.update_measurement(budget, false);
    }

    pub fn purge_dirty_pages(&self, budget: &MemoryBudget) {
        self.update_measurement(budget, true);
    }

    pub fn purge_under_pressure(&self, budget: &MemoryBudget) {
        let bytes_before_purge = self.measured_bytes();
        self.purge_dirty_pages(budget);
        // The pages that a lowered limit frees are not needed again.
        if budget.get_overage_bytes() == 0 {
            let purged_bytes = bytes_before_purge.saturating_sub(self.measured_bytes());
            self.record_purged_bytes(purged_bytes, budget.limit_bytes());
        }
    }

    /// Reads the RSS. It only bounds the untracked memory, because other threads change the charges meanwhile, and
    /// reserved memory may or may not be resident. Within those bounds, the previous estimate is kept.
    fn update_measurement(&self, budget: &MemoryBudget, should_purge: bool) {
        let _guard = self.measurement_lock.lock();
        let read_charged_range = || {
            let count_uncertain_bytes = || {
                budget.get_charged_bytes(MemoryCategory::Reserved)
                    + budget.get_charged_bytes(MemoryCategory::Transient)
            };
            let uncertain_bytes = count_uncertain_bytes();
            let total_bytes = budget.sum_charged_bytes();
            total_bytes.saturating_sub(uncertain_bytes.max(count_uncertain_bytes()))..total_bytes
        };
        let freed_bytes = self.freed_bytes.load(Acquire);
        let range_before = read_charged_range();
        if should_purge {
            purge_allocator();
        }
        let resident_bytes = read_resident_bytes().unwrap_or(0);
        let range_after = read_charged_range();
        let newly_freed_bytes = self.freed_bytes.load(Acquire) - freed_bytes;
        let min_bytes =
            resident_bytes.saturating_sub(range_before.end.max(range_after.end) + newly_freed_bytes);
        let max_bytes = resident_bytes.saturating_sub(range_before.start.min(range_after.start));

        let baseline_bytes = self.baseline_bytes();
        let expected_bytes = if should_purge { baseline_bytes } else { self.measured_bytes() + freed_bytes };
        let measured_bytes = expected_bytes.clamp(min_bytes, max_bytes);
        self.measured_bytes.store(measured_bytes, Relaxed);
        self.freed_bytes.fetch_sub(freed_bytes, Release);
        // A value that is purged before its charge is dropped makes one measurement too low. While reservations
        // exist, later ones could not correct the baseline, so it falls slowly and only in their absence.
        if measured_bytes < baseline_bytes && budget.get_charged_bytes(MemoryCategory::Reserved) == 0 {
            let min_baseline_bytes = baseline_bytes - baseline_bytes / BASELINE_DECAY_DIVISOR;
            self.baseline_bytes.store(measured_bytes.max(min_baseline_bytes), Relaxed);
        } else if should_purge {
            self.baseline_bytes.fetch_max(measured_bytes, Relaxed);
        }
    }

    pub fn decay_allowance(&self) {
        self.purged_bytes.store(0, Relaxed);
        let allowance_bytes = self.dirty_page_allowance_bytes.load(Relaxed);
        let decayed_bytes = if self.has_freed_value.swap(false, Relaxed) {
            allowance_bytes - allowance_bytes.div_ceil(ALLOWANCE_DECAY_DIVISOR)
        } else {
            allowance_bytes / UNUSED_ALLOWANCE_DIVISOR
        };
        self.dirty_page_allowance_bytes.store(decayed_bytes, Relaxed);
    }

    pub fn reset_allowance(&self) {
        self.purged_bytes.store(0, Relaxed);
        self.dirty_page_allowance_bytes.store(0, Relaxed);
    }

    fn record_purged_bytes(&self, purged_bytes: usize, limit_bytes: usize) {
        if self.purged_bytes.fetch_add(purged_bytes, Relaxed) + purged_bytes >= PURGE_THRESHOLD_BYTES {
            self.purged_bytes.store(0, Relaxed);
            self.dirty_page_allowance_bytes.store(
                (2 * self.dirty_page_allowance_bytes.load(Relaxed) + MIB)
                    .min(Quota::DirtyPages.compute_bytes(limit_bytes)),
                Relaxed,
            );
        }
    }

    fn get_allowed_bytes(&self) -> usize {
        self.baseline_bytes() + self.dirty_page_allowance_bytes.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allowance_grows_only_with_frequent_purges_and_is_bounded_and_decays() {
        let untracked = UntrackedMemory::default();
        let limit_bytes = 64 * MIB;
        for _ in 0..100 {
            untracked.record_purged_bytes(PURGE_THRESHOLD_BYTES / 2, limit_bytes);
            untracked.decay_allowance();
        }
        assert_eq!(untracked.get_reserved_bytes(), 0);
        for _ in 0..100 {
            untracked.record_purged_bytes(PURGE_THRESHOLD_BYTES / 2, limit_bytes);
        }
        assert_eq!(
            (untracked.get_reserved_bytes(), untracked.estimate_max_bytes()),
            (Quota::DirtyPages.compute_bytes(limit_bytes), 0)
        );
        untracked.record_freed_value();
        untracked.decay_allowance();
        assert_eq!(untracked.get_reserved_bytes(), 8 * MIB / 16 * 15);
        untracked.decay_allowance();
        assert_eq!(untracked.get_reserved_bytes(), 2 * MIB / 16 * 15);
        for _ in 0..20 {
            untracked.decay_allowance();
        }
        assert_eq!(untracked.get_reserved_bytes(), 0);
    }

    #[test]
    fn bytes_freed_within_allowance_need_no_measurement() {
        let untracked = UntrackedMemory::default();
        untracked.record_purged_bytes(PURGE_THRESHOLD_BYTES, 64 * MIB);
        untracked.record_freed_bytes(MIB);
        assert_eq!((untracked.get_reserved_bytes(), untracked.get_unmeasured_freed_bytes()), (MIB, 0));
        untracked.record_freed_bytes(5);
        assert_eq!((untracked.get_reserved_bytes(), untracked.get_unmeasured_freed_bytes()), (MIB + 5, 5));
    }
}
