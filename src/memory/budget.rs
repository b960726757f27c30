//! Counts memory against the limit.
//!
//! Every allocation that can grow large holds a [`MemoryCharge`], and the rest is measured as [`UntrackedMemory`].
//! The budget only does the accounting; the store reclaims memory.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use super::reservation::ReservationQueue;
use super::untracked::UntrackedMemory;
use super::{KIB, MIB, Quota};

/// The allocator rounds a size up by at most 1/4, and the largest block of a value by at most this.
const MAX_ROUNDING_BYTES: usize = 32 * KIB;

/// The purpose of charged memory. All but `Reserved` and `Transient` memory must be resident, or it hides the same
/// amount of untracked memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryCategory {
    /// [Reservations](super::MemoryReservation). It comes first, so that a sum cannot miss both one and its charge.
    Reserved,
    /// Segments of packed records.
    Segments,
    /// Large strings and collections. Eviction frees none of the categories after this one.
    HeapObjects,
    /// The key index and the eviction history.
    Index,
    /// Requests and replies in transit.
    ClientBuffers,
    /// Overwritten, deleted or evicted values that unsent replies keep alive.
    RemovedValues,
    /// Dictionaries, samples and compression contexts.
    Compression,
    /// Memory that a library or a network read is about to touch, so possibly not resident yet.
    Transient,
    /// Scripts, subscriptions, snapshots in progress and the like.
    Other,
}

#[derive(Debug, Default)]
pub struct MemoryBudget {
    /// Every request reads this, so it has a separate cache line from the counters that requests write.
    limit_bytes: CachePadded<AtomicUsize>,
    /// Above `limit_bytes` from when the limit is lowered until the store has freed the difference, the *overage*.
    enforced_limit_bytes: AtomicUsize,
    category_bytes: [AtomicUsize; MemoryCategory::Other as usize + 1],
    /// `None` for an embedded server, whose limit does not cover the rest of the process.
    untracked: Option<UntrackedMemory>,
    pub reservation_queue: ReservationQueue,
}

impl MemoryBudget {
    /// Creates a budget that limits only the charged bytes.
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self { limit_bytes: CachePadded::new(limit_bytes.into()), ..Self::default() })
    }

    /// Creates a budget that limits the resident size of the whole process.
    pub fn with_rss_tracking(limit_bytes: usize) -> Arc<Self> {
        let budget = Self { untracked: Some(UntrackedMemory::default()), ..Self::default() };
        budget.set_limit(limit_bytes);
        budget.purge_dirty_pages();
        Arc::new(budget)
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes.load(Relaxed)
    }

    #[inline]
    pub fn get_quota_bytes(&self, quota: Quota) -> usize {
        quota.compute_bytes(self.limit_bytes())
    }

    /// Sets the limit. The previous one stays enforced until [`reduce_overage`](Self::reduce_overage) lowers it, so that
    /// clients keep working while keys are evicted.
    pub fn set_limit(&self, limit_bytes: usize) {
        self.enforced_limit_bytes.fetch_max(self.limit_bytes(), Relaxed);
        self.limit_bytes.store(limit_bytes, Release);
        self.reset_dirty_page_allowance();
    }

    /// Returns the bytes by which the enforced limit exceeds the configured one.
    pub fn get_overage_bytes(&self) -> usize {
        self.get_enforced_limit_bytes().saturating_sub(self.limit_bytes())
    }

    pub fn reduce_overage(&self, max_overage_bytes: usize) {
        self.enforced_limit_bytes.fetch_min(self.limit_bytes() + max_overage_bytes, Relaxed);
    }

    pub fn get_charged_bytes(&self, category: MemoryCategory) -> usize {
        self.category_bytes[category as usize].load(Acquire)
    }

    /// Returns the memory used by keys and values, including dead records.
    pub fn get_dataset_bytes(&self) -> usize {
        self.get_charged_bytes(MemoryCategory::Segments) + self.get_charged_bytes(MemoryCategory::HeapObjects)
    }

    pub fn sum_charged_bytes(&self) -> usize {
        self.category_bytes.iter().map(|counter| counter.load(Acquire)).sum()
    }

    pub fn get_untracked_bytes(&self) -> usize {
        self.untracked.as_ref().map_or(0, UntrackedMemory::measured_bytes)
    }

    /// Returns an upper estimate of the resident size, without reservations.
    pub fn estimate_used_bytes(&self) -> usize {
        self.sum_bytes_after(MemoryCategory::Reserved)
            + self.untracked.as_ref().map_or(0, UntrackedMemory::estimate_max_bytes)
    }

    /// Returns the bytes that can still be charged, negative when over the limit. A margin is subtracted for
    /// growth between two RSS measurements.
    pub fn get_available_bytes(&self) -> isize {
        let used_bytes =
            self.sum_charged_bytes() + self.untracked.as_ref().map_or(0, UntrackedMemory::get_reserved_bytes);
        self.get_capacity_bytes() - used_bytes as isize
    }

    /// Returns the value that [`Self::get_available_bytes`] would reach without any key, reservation or dirty page.
    pub fn get_max_available_bytes(&self) -> isize {
        let charged_bytes = self.sum_bytes_after(MemoryCategory::HeapObjects);
        let baseline_bytes = self.untracked.as_ref().map_or(0, UntrackedMemory::baseline_bytes);
        self.get_capacity_bytes() - (charged_bytes + baseline_bytes) as isize
    }

    /// Charges `size_bytes` until the result is dropped. It never fails, so reclaim memory first.
    pub fn charge_bytes(self: &Arc<Self>, category: MemoryCategory, size_bytes: usize) -> MemoryCharge {
        self.adjust_charge(category, 0, size_bytes);
        MemoryCharge { budget: Arc::clone(self), category, size_bytes }
    }

    /// Changes a charge from `old_bytes` to `new_bytes`, for owners too numerous to hold a [`MemoryCharge`] each.
    pub fn adjust_charge(&self, category: MemoryCategory, old_bytes: usize, new_bytes: usize) {
        if new_bytes > old_bytes {
            self.add_bytes(category, new_bytes - old_bytes);
            if category == MemoryCategory::HeapObjects {
                self.record_freed_bytes(((new_bytes - old_bytes) / 4).min(MAX_ROUNDING_BYTES));
            }
        } else if new_bytes < old_bytes {
            // Segments are released directly to the OS, not to the allocator.
            if category != MemoryCategory::Segments {
                self.record_freed_bytes(old_bytes - new_bytes);
            }
            if matches!(category, MemoryCategory::HeapObjects | MemoryCategory::RemovedValues)
                && let Some(untracked) = &self.untracked
            {
                untracked.record_freed_value();
            }
            self.subtract_bytes(category, old_bytes - new_bytes);
        }
    }

    /// Counts `freed_bytes` of uncharged heap memory as used until the next RSS measurement, because the allocator may
    /// keep them resident.
    pub fn record_freed_bytes(&self, freed_bytes: usize) {
        if let Some(untracked) = &self.untracked {
            untracked.record_freed_bytes(freed_bytes);
        }
    }

    pub(super) fn add_bytes(&self, category: MemoryCategory, size_bytes: usize) {
        self.category_bytes[category as usize].fetch_add(size_bytes, Release);
    }

    pub(super) fn subtract_bytes(&self, category: MemoryCategory, size_bytes: usize) {
        self.category_bytes[category as usize].fetch_sub(size_bytes, Release);
        if matches!(category, MemoryCategory::Reserved | MemoryCategory::HeapObjects) {
            self.reservation_queue.notify_release();
        }
    }

    /// Measures the RSS again if the freed bytes have made the estimate too high.
    pub fn refresh_rss_if_stale(&self) {
        let is_stale = |untracked: &UntrackedMemory| {
            untracked.get_unmeasured_freed_bytes() > self.get_margin_bytes() / 2
        };
        if self.untracked.as_ref().is_some_and(is_stale) {
            self.measure_rss();
        }
    }

    /// Measures the untracked memory, and purges the allocator if its dirty pages displace keys.
    pub fn measure_rss(&self) {
        let Some(untracked) = &self.untracked else { return };
        untracked.measure_rss(self);
        let excess_bytes = untracked.get_excess_bytes();
        if excess_bytes > self.get_margin_bytes() && self.get_available_bytes() < 4 * excess_bytes as isize {
            untracked.purge_under_pressure(self);
        }
    }

    /// Measures the RSS and decays the dirty page allowance. Call it several times per second. If `is_idle`, excess
    /// dirty pages are purged regardless of memory pressure.
    pub fn run_periodic_measurement(&self, is_idle: bool) {
        let Some(untracked) = &self.untracked else { return };
        untracked.decay_allowance();
        self.measure_rss();
        if is_idle && untracked.get_excess_bytes() > MIB {
            untracked.purge_dirty_pages(self);
        }
    }

    /// Resets the allocator's dirty page allowance to zero, which makes that memory available to keys.
    pub fn reset_dirty_page_allowance(&self) {
        if let Some(untracked) = &self.untracked {
            untracked.reset_allowance();
        }
    }

    /// Returns the allocator's dirty pages to the OS, and measures the RSS.
    pub fn purge_dirty_pages(&self) {
        if let Some(untracked) = &self.untracked {
            untracked.purge_dirty_pages(self);
        }
    }

    fn sum_bytes_after(&self, category: MemoryCategory) -> usize {
        self.category_bytes[category as usize + 1..].iter().map(|counter| counter.load(Acquire)).sum()
    }

    fn get_enforced_limit_bytes(&self) -> usize {
        self.limit_bytes.load(Acquire).max(self.enforced_limit_bytes.load(Relaxed))
    }

    fn get_capacity_bytes(&self) -> isize {
        self.get_enforced_limit_bytes() as isize - self.get_margin_bytes() as isize
    }

    fn get_margin_bytes(&self) -> usize {
        self.get_quota_bytes(Quota::Margin)
    }
}

/// Memory that counts against the budget until this value is dropped.
#[derive(Debug)]
pub struct MemoryCharge {
    budget: Arc<MemoryBudget>,
    category: MemoryCategory,
    size_bytes: usize,
}

impl MemoryCharge {
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub fn budget(&self) -> &Arc<MemoryBudget> {
        &self.budget
    }

    pub fn set_category(&mut self, category: MemoryCategory) {
        self.budget.add_bytes(category, self.size_bytes);
        self.budget.subtract_bytes(self.category, self.size_bytes);
        self.category = category;
    }

    pub fn set_size(&mut self, size_bytes: usize) {
        self.budget.adjust_charge(self.category, self.size_bytes, size_bytes);
        self.size_bytes = size_bytes;
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.set_size(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn charge_counts_until_dropped() {
        let budget = MemoryBudget::new(64 * MIB);
        let initial_bytes = budget.get_available_bytes();
        let mut charge = budget.charge_bytes(MemoryCategory::ClientBuffers, 3 * MIB);
        assert_eq!(budget.get_available_bytes(), initial_bytes - 3 * MIB as isize);
        charge.set_size(MIB);
        assert_eq!(budget.get_charged_bytes(MemoryCategory::ClientBuffers), MIB);
        drop(charge);
        assert_eq!(budget.get_available_bytes(), initial_bytes);
    }

    #[test]
    fn lowered_limit_is_enforced_as_the_overage_is_reduced() {
        let budget = MemoryBudget::new(40 * MIB);
        let initial_bytes = budget.get_available_bytes();
        budget.set_limit(16 * MIB);
        assert_eq!((budget.get_overage_bytes(), budget.get_available_bytes()), (24 * MIB, initial_bytes));
        budget.reduce_overage(4 * MIB);
        budget.reduce_overage(8 * MIB);
        assert_eq!(budget.get_available_bytes(), initial_bytes - 20 * MIB as isize);
        budget.set_limit(40 * MIB);
        assert_eq!((budget.get_overage_bytes(), budget.get_available_bytes()), (0, initial_bytes));
    }

    #[test]
    fn only_dataset_bytes_are_reclaimable() {
        let budget = MemoryBudget::new(64 * MIB);
        let initial_bytes = budget.get_available_bytes();
        let _charges = (
            budget.charge_bytes(MemoryCategory::Segments, 8 * MIB),
            budget.charge_bytes(MemoryCategory::ClientBuffers, MIB),
        );
        assert_eq!(budget.get_max_available_bytes(), initial_bytes - MIB as isize);
    }

    #[test]
    fn rss_tracking_counts_resident_memory_exactly_once() {
        const CHILD_VARIABLE: &str = "RSS_TEST_CHILD";
        const BUFFER_BYTES: usize = 32 * MIB;
        // Concurrent tests change the RSS, so this one runs again in a process of its own.
        if std::env::var_os(CHILD_VARIABLE).is_none() {
            let output = std::process::Command::new(std::env::current_exe().unwrap())
                .args(["--exact", "memory::budget::tests::rss_tracking_counts_resident_memory_exactly_once"])
                .env(CHILD_VARIABLE, "1")
                .output()
                .unwrap();
            let stdout = String::from_utf8_lossy(&output.stdout);
            assert!(stdout.contains("ok. 1 passed"), "{stdout}");
            return;
        }
        let budget = MemoryBudget::with_rss_tracking(256 * MIB);
        let initial_bytes = budget.get_available_bytes();
        let assert_used_bytes = |expected_bytes: usize| {
            let used_bytes = initial_bytes - budget.get_available_bytes();
            assert!(
                used_bytes.abs_diff(expected_bytes as isize) < 4 * MIB,
                "{used_bytes} != {expected_bytes}"
            );
        };
        let buffer = std::hint::black_box(vec![1u8; BUFFER_BYTES]);
        budget.measure_rss();
        assert_used_bytes(BUFFER_BYTES);

        let charge = budget.charge_bytes(MemoryCategory::Other, BUFFER_BYTES);
        budget.measure_rss();
        assert_used_bytes(BUFFER_BYTES);

        // Freed memory counts until a measurement shows that the allocator has released it.
        drop(buffer);
        drop(charge);
        assert_used_bytes(BUFFER_BYTES);
        budget.purge_dirty_pages();
        assert_used_bytes(0);

        // A reservation that is not resident yet does not hide freed memory.
        let buffer = std::hint::black_box(vec![1u8; BUFFER_BYTES]);
        let _reservation = budget.reserve_bytes(BUFFER_BYTES);
        budget.record_freed_bytes(buffer.len());
        budget.measure_rss();
        assert_used_bytes(2 * BUFFER_BYTES);
    }
}
