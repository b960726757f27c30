//! Keeps client buffers within their quota of `maxmemory`.
//!
//! A connection reserves memory in the [queue](super::buffer_queue) before it grows a buffer, and reports its buffers
//! after each transfer, which wakes the waiters. Some memory cannot wait for a reservation: a first read, a short
//! reply, a push message, or a value that is removed while it is being sent. It delays later reservations and the
//! commands that would add to it. As a last resort, it is bounded by disconnecting clients.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;

use super::ClientRegistry;
use super::buffer_queue::{BufferCapacity, BufferQueue, BufferRequest};
use super::buffer_usage::BufferState;
use super::client::ConnectedClient;
use crate::memory::{KIB, MemoryCategory};
use crate::store::{MemoryPurpose, Store};

/// The most that one read and one run of requests leave in a client's buffers without a reservation.
pub const MAX_UNRESERVED_BYTES: usize = 512 * KIB;
/// Disconnecting a stalled client with less memory would not help another.
const MIN_STALLED_BYTES: usize = 4 * KIB;
/// A buffer for an announced length grows by this factor, so a client must send 1/8 of the memory that it holds.
const GROWTH_FACTOR: usize = 8;
/// The factor while buffers are nearly unused, which saves copying.
const MAX_GROWTH_FACTOR: usize = 256;
/// Bounds the wait of a request for memory that is never released.
const MAX_REQUEUE_COUNT: usize = 16;

#[derive(Default)]
pub struct BufferQuota {
    queue: Mutex<BufferQueue>,
    /// Copies of the queue's state, for reading without its lock.
    has_waiters: AtomicBool,
    reserved_bytes: AtomicUsize,
    /// The sum of [`count_congestion_bytes`] over all clients.
    congestion_bytes: AtomicUsize,
}

impl ClientRegistry {
    /// Reserves `additional_bytes` beyond the client's current buffers. `final_bytes` is the most that it will need
    /// beyond them, if known. On false, the client is in the queue, and is woken when it should call this again.
    pub fn try_reserve_buffer(
        &self,
        client: &ConnectedClient,
        additional_bytes: usize,
        final_bytes: Option<usize>,
    ) -> bool {
        let mut is_granted = true;
        self.modify_state(client, |state| {
            let total_bytes = state.held_bytes + additional_bytes;
            if total_bytes <= state.reserved_bytes && !state.is_waiting_for_quota {
                return Vec::new();
            }
            let final_bytes = final_bytes.map(|final_bytes| state.held_bytes + final_bytes);
            let mut queue = self.buffer_quota.queue.lock();
            queue.enqueue_request(client.id, state.held_bytes, BufferRequest { total_bytes, final_bytes });
            let granted_ids = self.grant_requests(&mut queue, false);
            is_granted = !queue.is_waiting(client.id);
            state.is_waiting_for_quota = !is_granted;
            if is_granted {
                state.reserved_bytes = total_bytes;
            }
            granted_ids
        });
        is_granted
    }

    /// Waits until [`Self::try_reserve_buffer`] succeeds.
    pub async fn reserve_buffer(
        &self,
        client: &ConnectedClient,
        additional_bytes: usize,
        final_bytes: Option<usize>,
    ) {
        client.wait_until(|| self.try_reserve_buffer(client, additional_bytes, final_bytes)).await;
    }

    /// Applies `update` to the client's buffer sizes, and releases the part of its reservation that it does not use.
    /// Call it after the memory was allocated or freed.
    pub fn update_buffer_usage(&self, client: &ConnectedClient, update: impl FnOnce(&mut BufferState)) {
        self.modify_state(client, |state| {
            let previous = *state;
            update(state);
            state.held_bytes = state.input_bytes
                + state.output_memory_bytes
                + client.buffer_usage.get_tracked_transaction_bytes();
            if state.held_bytes < previous.held_bytes {
                state.requeue_count = 0;
            }
            if state.held_bytes < state.reserved_bytes && !state.is_waiting_for_quota {
                // Leaving the queue puts the client's next request behind those of other clients.
                state.reserved_bytes =
                    if state.held_bytes > MAX_UNRESERVED_BYTES { state.held_bytes } else { 0 };
            }
            let get_entry =
                |state: &BufferState| (state.held_bytes, state.reserved_bytes, state.is_waiting_for_quota);
            let has_entry_changed = (previous.reserved_bytes > 0 || previous.is_waiting_for_quota)
                && get_entry(state) != get_entry(&previous);
            let has_freed_memory = state.held_bytes < previous.held_bytes
                || state.removed_value_bytes < previous.removed_value_bytes
                || (state.output_bytes == 0 && previous.output_bytes > 0);
            if !(has_entry_changed || (has_freed_memory && self.buffer_quota.has_waiters.load(Relaxed))) {
                return Vec::new();
            }
            let mut queue = self.buffer_quota.queue.lock();
            let reserved_bytes = (!state.is_waiting_for_quota).then_some(state.reserved_bytes);
            queue.update_client(client.id, state.held_bytes, reserved_bytes);
            self.grant_requests(&mut queue, false)
        });
        self.enforce_buffer_quota();
    }

    /// Handles `required_bytes` that `store` could not provide for `purpose`. Evicting the values that replies share frees
    /// nothing and makes them count as buffers, so other clients may hold that memory, or have released it since. If so,
    /// enqueues `client` and returns the size to wait for, which may be granted already. Returns `None` if another
    /// attempt cannot succeed.
    pub fn requeue_client(
        &self,
        client: &ConnectedClient,
        store: &Store,
        required_bytes: usize,
        purpose: MemoryPurpose,
    ) -> Option<usize> {
        let BufferState { held_bytes, requeue_count, .. } = client.buffer_usage.get_state();
        // This releases the reservation that the client could not use.
        self.update_buffer_usage(client, |_| {});
        let sum_other_bytes = || {
            (self.budget.sum_client_bytes() + self.budget.get_charged_bytes(MemoryCategory::Transient))
                .saturating_sub(held_bytes)
        };
        let previous_other_bytes = sum_other_bytes();
        let shortage_bytes =
            (required_bytes as i128 - store.get_max_usable_bytes(purpose) as i128).max(0) as usize;
        let releasable_bytes =
            previous_other_bytes.max(sum_other_bytes()) + store.get_sealable_bytes() as usize;
        if requeue_count == MAX_REQUEUE_COUNT || shortage_bytes > releasable_bytes {
            return None;
        }
        // A smaller size would be granted from the share of small requests.
        let mut requested_bytes = required_bytes.max(MAX_UNRESERVED_BYTES);
        if self.try_reserve_buffer(client, requested_bytes, Some(requested_bytes)) && shortage_bytes > 0 {
            // The other clients are within the quota. Only a large request is worth stopping them for.
            if required_bytes <= MAX_UNRESERVED_BYTES {
                self.update_buffer_usage(client, |_| {});
                return None;
            }
            requested_bytes = requested_bytes.max(self.budget.get_client_buffer_hard_limit());
            self.try_reserve_buffer(client, requested_bytes, Some(requested_bytes));
        }
        self.modify_state(client, |state| {
            state.requeue_count = requeue_count + 1;
            Vec::new()
        });
        Some(requested_bytes)
    }

    /// Returns the next capacity of a buffer that has `received_bytes` of an announced `final_bytes`. The steps are
    /// aligned to `final_bytes`, so that the last one copies little.
    pub fn compute_buffer_capacity(&self, received_bytes: usize, final_bytes: usize) -> usize {
        let max_bytes = (self.budget.get_client_buffer_overdraft().saturating_sub(self.get_charged_bytes()))
            .clamp(GROWTH_FACTOR * received_bytes, MAX_GROWTH_FACTOR * received_bytes);
        let mut capacity_bytes = final_bytes;
        while capacity_bytes > max_bytes.max(1) {
            capacity_bytes = capacity_bytes.div_ceil(GROWTH_FACTOR);
        }
        capacity_bytes
    }

    /// Returns true if so many clients hold unreserved buffers that each must read and reply in smaller steps.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.buffer_quota.congestion_bytes.load(Relaxed) > self.budget.get_client_buffer_overdraft()
    }

    /// Disconnects clients immediately if unreserved buffers take more than the quota plus the overdraft from the keys.
    pub fn enforce_buffer_quota(&self) {
        if let excess_bytes @ 1.. = self.get_excess_unreserved_bytes()
            && self.measure_capacity().is_cache_full()
        {
            self.disconnect_largest_clients(excess_bytes, 0);
        }
    }

    fn get_excess_unreserved_bytes(&self) -> usize {
        let max_bytes =
            self.budget.get_client_buffer_hard_limit() + self.budget.get_client_buffer_overdraft();
        self.get_unreserved_bytes().saturating_sub(max_bytes)
    }

    /// Returns a lower bound of the buffer memory that the queue has not granted.
    pub fn get_unreserved_bytes(&self) -> usize {
        self.get_charged_bytes().saturating_sub(self.buffer_quota.reserved_bytes.load(Relaxed))
    }

    /// Disconnects clients after reclamation failed to bring memory usage under the enforced limit.
    pub fn enforce_memory_limit(&self) {
        let budget = &self.budget;
        let get_excess_bytes =
            || budget.estimate_used_bytes().saturating_sub(budget.limit_bytes() + budget.get_overage_bytes());
        if get_excess_bytes() > 0 && self.get_unreserved_bytes() > MAX_UNRESERVED_BYTES {
            // The estimate includes freed memory, which is no reason to disconnect a client.
            budget.purge_dirty_pages();
            self.disconnect_largest_clients(get_excess_bytes(), MAX_UNRESERVED_BYTES);
        }
    }

    /// Disconnects the stalled clients if their memory is needed. Call it once per
    /// [`STALL_CHECK_INTERVAL`](super::STALL_CHECK_INTERVAL).
    pub fn disconnect_stalled_clients(&self) {
        let capacity = self.measure_capacity();
        let is_queue_stalled = self.buffer_quota.queue.lock().check_for_stall();
        let is_memory_needed = is_queue_stalled
            || self.is_congested()
            || self.get_excess_unreserved_bytes() > 0
            || (capacity.used_bytes > capacity.quota_bytes && capacity.is_cache_full());
        let mut releasable_bytes = 0;
        for client in self.filter_clients(|client| client.buffer_usage.is_tracked.load(Relaxed)) {
            let state = client.buffer_usage.get_state();
            let is_stalled =
                client.buffer_usage.check_progress(client.get_push_queue_bytes(), capacity.overdraft_bytes);
            let memory_bytes = sum_memory_bytes(&client, &state);
            if memory_bytes >= MIN_STALLED_BYTES && !state.is_waiting_for_quota {
                releasable_bytes += memory_bytes.max(state.reserved_bytes);
                // A pipeline that fills the quota before its client reads can never continue.
                if is_stalled && (is_memory_needed || state.held_bytes >= capacity.quota_bytes) {
                    self.evict_client(&client);
                }
            }
            // The connection retries its socket, and reports whether it is still blocked.
            if memory_bytes >= MIN_STALLED_BYTES || state.output_bytes > 0 {
                client.wake_connection();
            }
        }
        // This also covers memory that no connection reports, and changes of `maxmemory`.
        let is_deadlocked = is_queue_stalled && releasable_bytes <= capacity.overdraft_bytes;
        let granted_ids = self.grant_requests(&mut self.buffer_quota.queue.lock(), is_deadlocked);
        self.wake_clients(granted_ids);
    }

    pub fn evict_client(&self, client: &ConnectedClient) {
        if client.is_killed() {
            return;
        }
        tracing::warn!(
            client = client.id,
            address = %client.remote_address,
            bytes = sum_memory_bytes(client, &client.buffer_usage.get_state()),
            "disconnecting a client whose buffers exceed the memory quota"
        );
        self.evicted_client_count.fetch_add(1, Relaxed);
        client.kill_connection();
    }

    /// Frees `excess_bytes` by disconnecting clients that hold more than `min_bytes` without a reservation. Removed
    /// values do not count: they were within the limit while they were stored, and the stall check bounds them.
    fn disconnect_largest_clients(&self, mut excess_bytes: usize, min_bytes: usize) {
        if excess_bytes == 0 {
            return;
        }
        let mut candidates: Vec<_> = (self.filter_clients(|_| true).into_iter())
            .map(|client| (client.buffer_usage.get_state(), client))
            // A waiter's own buffers cannot grow.
            .filter(|(state, client)| !state.is_waiting_for_quota || client.get_push_queue_bytes() > 0)
            .map(|(state, client)| {
                let push_bytes = client.get_push_queue_bytes();
                let unreserved_bytes = (state.held_bytes + push_bytes).saturating_sub(state.reserved_bytes);
                let is_behind =
                    state.lag_ms > 0 || (push_bytes > 0 && unreserved_bytes > MAX_UNRESERVED_BYTES);
                (unreserved_bytes, is_behind, client)
            })
            .filter(|&(unreserved_bytes, ..)| unreserved_bytes > min_bytes)
            .collect();
        // Killed clients sort first, because their memory is about to be freed, and clients that keep up sort last.
        // NO-EVICT clients sort after all others that hold a significant amount.
        candidates.sort_by_cached_key(|(unreserved_bytes, is_behind, client)| {
            let is_preferred =
                *unreserved_bytes > MAX_UNRESERVED_BYTES && !client.buffer_usage.is_no_evict.load(Relaxed);
            Reverse((client.is_killed(), *is_behind, is_preferred, *unreserved_bytes))
        });
        for (unreserved_bytes, _, client) in candidates {
            self.evict_client(&client);
            excess_bytes = excess_bytes.saturating_sub(unreserved_bytes);
            if excess_bytes == 0 {
                break;
            }
        }
    }

    /// Calls `modify` with the client's state locked, and then wakes the other clients whose ids it returns.
    fn modify_state(&self, client: &ConnectedClient, modify: impl FnOnce(&mut BufferState) -> Vec<u64>) {
        let mut state_slot = client.buffer_usage.state.lock();
        let state = state_slot.get_or_insert_default();
        let previous_bytes = count_congestion_bytes(state);
        let granted_ids = modify(state);
        if let change_bytes @ 1.. = count_congestion_bytes(state).wrapping_sub(previous_bytes) {
            self.buffer_quota.congestion_bytes.fetch_add(change_bytes, Relaxed);
        }
        state_slot.take_if(|state| {
            state.held_bytes + state.output_bytes + state.reserved_bytes == 0 && !state.is_waiting_for_quota
        });
        client.buffer_usage.is_tracked.store(state_slot.is_some(), Relaxed);
        drop(state_slot);
        self.wake_clients(granted_ids.into_iter().filter(|&client_id| client_id != client.id));
    }

    fn grant_requests(&self, queue: &mut BufferQueue, is_deadlocked: bool) -> Vec<u64> {
        let granted_ids = queue.grant_requests(self.measure_capacity(), is_deadlocked);
        self.buffer_quota.has_waiters.store(queue.has_waiters(), Relaxed);
        self.buffer_quota.reserved_bytes.store(queue.sum_reserved_bytes(), Relaxed);
        granted_ids
    }

    fn wake_clients(&self, client_ids: impl IntoIterator<Item = u64>) {
        for client in client_ids.into_iter().filter_map(|client_id| self.get(client_id)) {
            client.wake_connection();
        }
    }

    fn measure_capacity(&self) -> BufferCapacity {
        BufferCapacity {
            quota_bytes: self.budget.get_client_buffer_hard_limit(),
            overdraft_bytes: self.budget.get_client_buffer_overdraft(),
            used_bytes: self.budget.sum_client_bytes(),
            free_bytes: self.budget.get_available_bytes().max(0) as usize,
        }
    }

    fn get_charged_bytes(&self) -> usize {
        self.budget.get_charged_bytes(MemoryCategory::ClientBuffers)
    }
}

fn sum_memory_bytes(client: &ConnectedClient, state: &BufferState) -> usize {
    state.held_bytes + state.removed_value_bytes + client.get_push_queue_bytes()
}

/// Returns the client's unreserved memory. It is capped, because smaller steps would not reduce one long reply.
fn count_congestion_bytes(state: &BufferState) -> usize {
    state.held_bytes.saturating_sub(state.reserved_bytes).min(MAX_UNRESERVED_BYTES)
}

#[cfg(test)]
mod tests;
