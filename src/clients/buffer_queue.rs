//! The queue for client buffer memory: a weighted semaphore whose holders can ask for more. It does no I/O and reads
//! no clock.
//!
//! Requests are considered in arrival order, and four rules decide on each:
//!
//! - **Capacity.** A request is granted if its final size fits in the quota, or in memory that no key needs. It must
//!   leave as much again for smaller requests, so that slow transfers cannot delay those.
//! - **Bypass.** Later requests may pass the first waiter, but delay it by at most two generations of holders.
//! - **Deadlock avoidance.** Of the holders whose final size is unknown, only the largest may exceed the *overdraft*.
//!   It can therefore always finish within the quota plus the overdraft.
//! - **Deadlock recovery.** If nearly all memory belongs to waiters, one of them proceeds regardless of the quota.

use crate::memory::KIB;

/// Requests up to this size have half of the overdraft to themselves.
const MAX_SMALL_REQUEST_BYTES: usize = 128 * KIB;

#[derive(Clone, Copy, Debug)]
pub struct BufferRequest {
    /// The memory that the client will hold after it has allocated.
    pub total_bytes: usize,
    /// The most that the client will hold before it releases its memory, or `None` if that is unknown.
    pub final_bytes: Option<usize>,
}

impl BufferRequest {
    fn get_claimed_bytes(self) -> usize {
        self.final_bytes.unwrap_or(self.total_bytes)
    }
}

/// The state of the memory budget.
#[derive(Clone, Copy, Debug)]
pub struct BufferCapacity {
    pub quota_bytes: usize,
    pub overdraft_bytes: usize,
    /// All allocated buffer memory, with or without a reservation.
    pub used_bytes: usize,
    /// The memory that can be allocated without evicting a key.
    pub free_bytes: usize,
}

impl BufferCapacity {
    /// Returns true if more buffer memory would displace keys.
    pub fn is_cache_full(self) -> bool {
        self.free_bytes < self.overdraft_bytes
    }
}

#[derive(Debug, Default)]
pub struct BufferQueue {
    /// The holders and the waiters, in the order of their first requests.
    entries: Vec<QueueEntry>,
    first_waiter: Option<FirstWaiter>,
    next_sequence_number: u64,
}

#[derive(Debug, Default)]
struct QueueEntry {
    client_id: u64,
    /// The memory that the client has allocated.
    held_bytes: usize,
    reserved_bytes: usize,
    /// The final size of the latest granted request, if known.
    final_bytes: Option<usize>,
    /// Assigned when the first request above [`MAX_SMALL_REQUEST_BYTES`] is granted.
    sequence_number: Option<u64>,
    pending_request: Option<BufferRequest>,
}

impl QueueEntry {
    fn get_committed_bytes(&self) -> usize {
        self.held_bytes.max(self.reserved_bytes)
    }
}

#[derive(Clone, Copy, Debug)]
struct FirstWaiter {
    client_id: u64,
    /// The first sequence number after the generation of holders that it waits for.
    generation_end: u64,
    /// Set once the first generation has finished. From then on, later requests must leave memory for this one.
    is_bypass_limited: bool,
    /// Set by [`BufferQueue::check_for_stall`].
    was_checked: bool,
}

/// Sums over all entries.
#[derive(Default)]
struct QueueTotals {
    /// Granted, but not yet allocated.
    unallocated_bytes: usize,
    waiter_bytes: usize,
    small_request_bytes: usize,
    max_claimed_bytes: usize,
    /// The sum and the maximum of the reservations whose final size is unknown.
    open_ended_bytes: usize,
    max_open_ended_bytes: usize,
    /// The claims of the holders after the generation that the first waiter waits for.
    bypass_bytes: usize,
}

impl BufferQueue {
    /// Enqueues `request`, or replaces the client's pending one. The client keeps its position until it is removed.
    pub fn enqueue_request(&mut self, client_id: u64, held_bytes: usize, request: BufferRequest) {
        let index = self.find_index(client_id).unwrap_or_else(|| {
            self.entries.push(QueueEntry { client_id, ..QueueEntry::default() });
            self.entries.len() - 1
        });
        let entry = &mut self.entries[index];
        entry.held_bytes = held_bytes;
        entry.pending_request = (request.total_bytes > entry.reserved_bytes).then_some(request);
    }

    /// Records the client's allocated memory. Unless `reserved_bytes` is `None`, it also cancels the pending request
    /// and lowers the reservation to that size. A size of 0 removes the client.
    pub fn update_client(&mut self, client_id: u64, held_bytes: usize, reserved_bytes: Option<usize>) {
        let Some(index) = self.find_index(client_id) else { return };
        let entry = &mut self.entries[index];
        entry.held_bytes = held_bytes;
        match reserved_bytes {
            Some(0) => _ = self.entries.remove(index),
            Some(reserved_bytes) => (entry.reserved_bytes, entry.pending_request) = (reserved_bytes, None),
            None => {}
        }
    }

    pub fn is_waiting(&self, client_id: u64) -> bool {
        self.find_index(client_id).is_some_and(|index| self.entries[index].pending_request.is_some())
    }

    /// Returns true if a client was waiting at the end of the latest [`Self::grant_requests`].
    pub fn has_waiters(&self) -> bool {
        self.first_waiter.is_some()
    }

    pub fn sum_reserved_bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.reserved_bytes).sum()
    }

    /// Returns true if the same request has been first in the queue since the previous call.
    pub fn check_for_stall(&mut self) -> bool {
        self.first_waiter.as_mut().is_some_and(|waiter| std::mem::replace(&mut waiter.was_checked, true))
    }

    /// Grants every request that the rules allow, and returns the ids of those clients. If `is_deadlocked`, the
    /// caller knows that no holder will release enough memory, and a request is granted if that can help.
    pub fn grant_requests(&mut self, capacity: BufferCapacity, mut is_deadlocked: bool) -> Vec<u64> {
        let mut client_ids = Vec::new();
        while let Some(first_index) = self.update_first_waiter() {
            let totals = self.compute_totals();
            let granted_index = self
                .find_deadlock_breaker(first_index, capacity, &totals, std::mem::take(&mut is_deadlocked))
                .or_else(|| {
                    (first_index..self.entries.len())
                        .find(|&index| self.can_grant(index, first_index, capacity, &totals))
                });
            let Some(entry) = granted_index.map(|index| &mut self.entries[index]) else { break };
            let request = entry.pending_request.take().expect("only waiters are selected");
            (entry.reserved_bytes, entry.final_bytes) = (request.total_bytes, request.final_bytes);
            if request.get_claimed_bytes() > MAX_SMALL_REQUEST_BYTES {
                entry.sequence_number.get_or_insert(self.next_sequence_number);
                self.next_sequence_number += 1;
            }
            client_ids.push(entry.client_id);
        }
        client_ids
    }

    fn can_grant(
        &self,
        index: usize,
        first_index: usize,
        capacity: BufferCapacity,
        totals: &QueueTotals,
    ) -> bool {
        let BufferCapacity { quota_bytes, overdraft_bytes, used_bytes, free_bytes } = capacity;
        let entry = &self.entries[index];
        let Some(request) = entry.pending_request else { return false };
        let claimed_bytes = request.get_claimed_bytes();
        if claimed_bytes <= MAX_SMALL_REQUEST_BYTES
            && totals.small_request_bytes + claimed_bytes <= overdraft_bytes / 2
        {
            return true;
        }

        let other_bytes = (used_bytes + totals.unallocated_bytes).saturating_sub(entry.get_committed_bytes());
        let add_headroom = |size_bytes: usize| size_bytes + size_bytes.min(overdraft_bytes / 2);
        // Executing a request copies its value, so the largest one must fit a second time.
        let copy_bytes = claimed_bytes.max(totals.max_claimed_bytes) + overdraft_bytes;
        let has_capacity = other_bytes + add_headroom(claimed_bytes) <= quota_bytes
            || totals.unallocated_bytes + claimed_bytes + copy_bytes <= free_bytes;

        let delays_first_waiter = index != first_index
            && entry.sequence_number.is_none()
            && self.first_waiter.is_some_and(|waiter| waiter.is_bypass_limited)
            && self.entries[first_index].pending_request.is_some_and(|first_request| {
                let spare_bytes = quota_bytes.saturating_sub(add_headroom(first_request.get_claimed_bytes()));
                totals.bypass_bytes + claimed_bytes > spare_bytes.max(overdraft_bytes / 2)
            });

        let own_open_ended_bytes = if entry.final_bytes.is_none() { entry.reserved_bytes } else { 0 };
        let could_deadlock = request.final_bytes.is_none()
            && own_open_ended_bytes < totals.max_open_ended_bytes
            && totals.open_ended_bytes - own_open_ended_bytes - totals.max_open_ended_bytes
                + 2 * claimed_bytes.min(totals.max_open_ended_bytes)
                > overdraft_bytes;

        has_capacity && !delays_first_waiter && !could_deadlock
    }

    /// Returns the index of the waiter that proceeds because waiting would not free a significant amount of memory.
    fn find_deadlock_breaker(
        &self,
        first_index: usize,
        capacity: BufferCapacity,
        totals: &QueueTotals,
        is_deadlocked: bool,
    ) -> Option<usize> {
        let significant_bytes = capacity.overdraft_bytes / 4;
        let is_partial_transfer = |entry: &QueueEntry| {
            entry.final_bytes >= Some(2 * entry.reserved_bytes)
                && (entry.reserved_bytes > significant_bytes
                    || entry.final_bytes > Some(capacity.quota_bytes / 2))
        };
        let (index, entry) = (self.entries.iter().enumerate())
            .filter(|(_, entry)| {
                entry.pending_request.is_some()
                    && (entry.held_bytes > significant_bytes || is_partial_transfer(entry))
            })
            .max_by_key(|(_, entry)| entry.held_bytes)
            .unwrap_or((first_index, &self.entries[first_index]));
        let request = entry.pending_request?;
        // Transfers keep their memory while they wait between two steps, and the first to finish must copy its value
        // beside all of them. So they run one at a time. One that does not complete its step is disconnected as stalled.
        if request.final_bytes >= Some(2 * request.total_bytes)
            && self
                .entries
                .iter()
                .any(|holder| holder.pending_request.is_none() && is_partial_transfer(holder))
        {
            return None;
        }
        let committed_bytes = capacity.used_bytes + totals.unallocated_bytes;
        // A claim above the quota is a request and its copy, for which the store had no memory beside the overdraft.
        let fits_quota = request.get_claimed_bytes() <= capacity.quota_bytes;
        (is_deadlocked
            || (fits_quota && committed_bytes <= entry.get_committed_bytes() + capacity.overdraft_bytes)
            || committed_bytes <= totals.waiter_bytes + significant_bytes)
            .then_some(index)
    }

    /// Advances the bypass rule, and returns the index of the first waiter.
    fn update_first_waiter(&mut self) -> Option<usize> {
        let index = self.entries.iter().position(|entry| entry.pending_request.is_some());
        let client_id = index.map(|index| self.entries[index].client_id);
        self.first_waiter.take_if(|waiter| Some(waiter.client_id) != client_id);
        let waiter = self.first_waiter.get_or_insert(FirstWaiter {
            client_id: client_id?,
            generation_end: self.next_sequence_number,
            is_bypass_limited: false,
            was_checked: false,
        });
        let is_running_in_generation = |entry: &QueueEntry| {
            entry.pending_request.is_none()
                && entry.sequence_number.is_some_and(|number| number < waiter.generation_end)
        };
        if !waiter.is_bypass_limited && !self.entries.iter().any(is_running_in_generation) {
            (waiter.is_bypass_limited, waiter.generation_end) = (true, self.next_sequence_number);
        }
        index
    }

    fn compute_totals(&self) -> QueueTotals {
        let generation_end = self.first_waiter.map(|waiter| waiter.generation_end);
        let mut totals = QueueTotals::default();
        for entry in &self.entries {
            let claimed_bytes = entry.final_bytes.unwrap_or(entry.reserved_bytes);
            totals.unallocated_bytes += entry.get_committed_bytes() - entry.held_bytes;
            totals.max_claimed_bytes = totals.max_claimed_bytes.max(claimed_bytes);
            if entry.pending_request.is_some() {
                totals.waiter_bytes += entry.get_committed_bytes();
            }
            if entry.final_bytes.is_none() {
                totals.open_ended_bytes += entry.reserved_bytes;
                totals.max_open_ended_bytes = totals.max_open_ended_bytes.max(entry.reserved_bytes);
            }
            if entry.sequence_number.is_none() {
                totals.small_request_bytes += entry.reserved_bytes;
            } else if entry.sequence_number >= generation_end {
                totals.bypass_bytes += claimed_bytes;
            }
        }
        totals
    }

    fn find_index(&self, client_id: u64) -> Option<usize> {
        self.entries.iter().position(|entry| entry.client_id == client_id)
    }
}

#[cfg(test)]
mod tests;
