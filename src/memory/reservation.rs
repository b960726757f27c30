//! Memory that a thread is about to use, and the queue of threads that wait for some.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, FairMutex, FairMutexGuard, Mutex};

use super::{MemoryBudget, MemoryCategory, MemoryCharge};

/// Memory that other threads cannot use. Take it before the memory is touched, and turn it into a charge afterwards.
///
/// Other threads block until it is released, so do not hold it across an `await` or while locking a context.
#[must_use]
#[derive(Debug)]
pub struct MemoryReservation<'b> {
    budget: &'b Arc<MemoryBudget>,
    size_bytes: usize,
    /// The part of `size_bytes` that is counted in [`MemoryCategory::Reserved`].
    counted_bytes: usize,
}

impl MemoryBudget {
    /// Reserves `size_bytes` without checking that they are available.
    pub fn reserve_bytes(self: &Arc<Self>, size_bytes: usize) -> MemoryReservation<'_> {
        self.add_bytes(MemoryCategory::Reserved, size_bytes);
        MemoryReservation { budget: self, size_bytes, counted_bytes: size_bytes }
    }

    /// Returns a reservation that is small enough for the margin to cover, and so updates no shared counter.
    #[inline]
    pub fn reserve_from_margin(self: &Arc<Self>, size_bytes: usize) -> MemoryReservation<'_> {
        MemoryReservation { budget: self, size_bytes, counted_bytes: 0 }
    }
}

impl MemoryReservation<'_> {
    /// Returns the granted size, including the consumed part.
    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Returns the bytes that this reservation still withholds from other threads.
    #[inline]
    pub fn counted_bytes(&self) -> usize {
        self.counted_bytes
    }

    /// Releases up to `charged_bytes`, which the caller has just charged.
    #[inline]
    pub fn consume_bytes(&mut self, charged_bytes: usize) {
        if self.counted_bytes > 0 {
            let released_bytes = charged_bytes.min(self.counted_bytes);
            self.counted_bytes -= released_bytes;
            self.budget.subtract_bytes(MemoryCategory::Reserved, released_bytes);
        }
    }

    /// Adds `other` to this reservation.
    pub fn merge_reservation(&mut self, mut other: Self) {
        self.size_bytes += other.size_bytes;
        self.counted_bytes += std::mem::take(&mut other.counted_bytes);
    }

    /// Charges the whole granted size to `category`.
    pub fn into_charge(self, category: MemoryCategory) -> MemoryCharge {
        self.budget.charge_bytes(category, self.size_bytes)
    }
}

impl Drop for MemoryReservation<'_> {
    #[inline]
    fn drop(&mut self) {
        self.consume_bytes(usize::MAX);
    }
}

/// Orders the threads that need to reclaim much memory, so that they do not compete for the same freed bytes.
#[derive(Debug, Default)]
pub struct ReservationQueue {
    head_lock: FairMutex<()>,
    /// The size that the thread at the head requests.
    requested_bytes: AtomicUsize,
    release_lock: Mutex<()>,
    memory_released: Condvar,
}

/// The position at the head of a [`ReservationQueue`]. Dropping it admits the next thread.
pub struct QueueHeadGuard<'q> {
    queue: &'q ReservationQueue,
    _head_lock: FairMutexGuard<'q, ()>,
}

impl ReservationQueue {
    /// Blocks until all earlier threads have left the queue.
    pub fn wait_until_head(&self) -> QueueHeadGuard<'_> {
        QueueHeadGuard { queue: self, _head_lock: self.head_lock.lock() }
    }

    /// Returns the bytes that other threads must leave free for the thread at the head.
    pub fn requested_bytes(&self) -> usize {
        self.requested_bytes.load(Relaxed)
    }

    /// Blocks until a reservation or a heap object is released, or `timeout` elapses. Releasing takes no lock, so a
    /// release just before this call is missed; keep `timeout` short.
    pub fn wait_for_release(&self, timeout: Duration) {
        self.memory_released.wait_for(&mut self.release_lock.lock(), timeout);
    }

    pub(super) fn notify_release(&self) {
        self.memory_released.notify_all();
    }
}

impl QueueHeadGuard<'_> {
    pub fn set_requested_bytes(&self, requested_bytes: usize) {
        self.queue.requested_bytes.store(requested_bytes, Relaxed);
    }
}

impl Drop for QueueHeadGuard<'_> {
    fn drop(&mut self) {
        self.set_requested_bytes(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::MIB;

    #[test]
    fn reserved_bytes_are_counted_once_until_their_charge_is_dropped() {
        let budget = MemoryBudget::new(64 * MIB);
        let initial_bytes = budget.get_available_bytes();
        let get_used_mib = || (initial_bytes - budget.get_available_bytes()) as usize / MIB;

        let mut reservation = budget.reserve_bytes(3 * MIB);
        let partial_charge = budget.charge_bytes(MemoryCategory::HeapObjects, MIB);
        reservation.consume_bytes(MIB);
        assert_eq!(get_used_mib(), 3);
        drop(reservation);
        assert_eq!(get_used_mib(), 1);

        let mut reservation = budget.reserve_bytes(2 * MIB);
        reservation.merge_reservation(budget.reserve_bytes(2 * MIB));
        let charge = reservation.into_charge(MemoryCategory::Other);
        assert_eq!((get_used_mib(), budget.get_charged_bytes(MemoryCategory::Reserved)), (5, 0));
        drop((partial_charge, charge));
        assert_eq!(budget.get_available_bytes(), initial_bytes);
    }
}
