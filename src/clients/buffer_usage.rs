//! The buffers of one client, and the rule that decides whether it is stalled.
//!
//! A client falls behind only in a check interval in which its own worker found it blocked on its socket. A server
//! that is itself starved therefore never mistakes a client for a stalled one.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;

use crate::memory::KIB;

/// The interval between calls of [`ClientRegistry::disconnect_stalled_clients`](super::ClientRegistry).
pub const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const MIN_BYTES_PER_SECOND: usize = 64 * KIB;
/// Removed values, push messages and unreserved replies were never granted by the queue, so they must drain within this time.
const MAX_DRAIN_SECONDS: usize = 4;
const UNRESERVED_TIMEOUT_MS: usize = 1000;
const INPUT_TIMEOUT_MS: usize = 2000;
/// Longer, because a socket becomes writable only after megabytes of its send buffer have drained.
const OUTPUT_TIMEOUT_MS: usize = 5000;
const NO_EVICT_TIMEOUT_MS: usize = 30_000;
/// A smaller transaction is not tracked.
const MIN_TRACKED_TRANSACTION_BYTES: usize = 64 * KIB;

#[derive(Default)]
pub struct BufferUsage {
    /// Queued commands and watched keys.
    pub transaction_bytes: AtomicUsize,
    /// Set by CLIENT NO-EVICT.
    pub is_no_evict: AtomicBool,
    /// True while `state` is present, which is only while the client has buffers.
    pub(super) is_tracked: AtomicBool,
    pub(super) state: Mutex<Option<Box<BufferState>>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct BufferState {
    pub input_bytes: usize,
    /// The length of the unsent replies.
    pub output_bytes: usize,
    /// The memory of the unsent replies, excluding the values that they share with the store.
    pub output_memory_bytes: usize,
    /// The overwritten, deleted or evicted values that the unsent replies keep alive.
    pub removed_value_bytes: usize,
    /// The bytes read or written since the last check.
    pub transferred_bytes: usize,
    /// True if the connection was blocked on its socket since the last check.
    pub has_waited_for_peer: bool,
    /// Set by a request that has to wait. Clearing it cancels the request.
    pub is_waiting_for_quota: bool,
    /// The total of the input, the output and the transaction, as last reported to the queue.
    pub(super) held_bytes: usize,
    pub(super) reserved_bytes: usize,
    /// How often the current request has returned to the queue.
    pub(super) requeue_count: usize,
    /// How far the client has fallen behind its minimum transfer rate.
    pub(super) lag_ms: usize,
}

impl BufferUsage {
    /// Returns true if the client must report its buffers even if it has neither input nor output.
    #[inline]
    pub fn needs_update(&self) -> bool {
        self.is_tracked.load(Relaxed) || self.get_tracked_transaction_bytes() > 0
    }

    pub fn get_state(&self) -> BufferState {
        self.state.lock().as_deref().copied().unwrap_or_default()
    }

    #[inline]
    pub(super) fn get_tracked_transaction_bytes(&self) -> usize {
        Some(self.transaction_bytes.load(Relaxed))
            .filter(|&size_bytes| size_bytes >= MIN_TRACKED_TRANSACTION_BYTES)
            .unwrap_or(0)
    }

    /// Ends a check interval. Returns true if the client, whose push queue has `push_bytes`, is stalled. Unreserved
    /// output above `overdraft_bytes` delays other clients, so it shortens the timeout.
    pub(super) fn check_progress(&self, push_bytes: usize, overdraft_bytes: usize) -> bool {
        let Some(state) = &mut *self.state.lock() else { return false };
        let unreserved_bytes =
            push_bytes + state.output_memory_bytes.min(state.held_bytes.saturating_sub(state.reserved_bytes));
        let bytes_per_second =
            MIN_BYTES_PER_SECOND.max((state.removed_value_bytes + unreserved_bytes) / MAX_DRAIN_SECONDS);
        let earned_ms = std::mem::take(&mut state.transferred_bytes).saturating_mul(1000) / bytes_per_second;
        let has_waited = std::mem::take(&mut state.has_waited_for_peer);
        let waited_ms = if has_waited { STALL_CHECK_INTERVAL.as_millis() as usize } else { 0 };
        let timeout_ms = match state {
            _ if self.is_no_evict.load(Relaxed) => NO_EVICT_TIMEOUT_MS,
            _ if state.removed_value_bytes > 0 || unreserved_bytes > overdraft_bytes => UNRESERVED_TIMEOUT_MS,
            _ if state.output_bytes > 0 => OUTPUT_TIMEOUT_MS,
            _ => INPUT_TIMEOUT_MS,
        };
        state.lag_ms = (state.lag_ms + waited_ms).saturating_sub(earned_ms).min(timeout_ms);
        has_waited && state.lag_ms == timeout_ms
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::MIB;

    /// Returns the number of checks until a client in `state` is stalled, or `None` if it lasts 1,000 checks.
    fn count_checks_until_stall(state: BufferState, is_no_evict: bool) -> Option<usize> {
        let usage = BufferUsage { is_no_evict: is_no_evict.into(), ..BufferUsage::default() };
        (1..=1000).find(|_| {
            let lag_ms = usage.get_state().lag_ms;
            *usage.state.lock() = Some(Box::new(BufferState { lag_ms, ..state }));
            usage.check_progress(0, 4 * MIB)
        })
    }

    #[test]
    fn client_is_stalled_after_falling_behind_its_minimum_rate() {
        let idle = BufferState { has_waited_for_peer: true, ..BufferState::default() };
        let slow = BufferState { transferred_bytes: 150 * KIB, ..idle };
        let build_reader = |size_bytes, reserved_bytes| BufferState {
            output_bytes: size_bytes,
            output_memory_bytes: size_bytes,
            held_bytes: size_bytes,
            reserved_bytes,
            ..slow
        };
        for (state, expected_count) in [
            (build_reader(10 * MIB, 10 * MIB), None),
            (build_reader(2 * MIB, 0), None),
            (build_reader(10 * MIB, 0), Some(6)),
            (idle, Some(8)),
            (BufferState { transferred_bytes: 1, ..idle }, Some(8)),
            (BufferState { output_bytes: MIB, ..idle }, Some(20)),
            (BufferState { transferred_bytes: 16 * KIB, ..idle }, None),
            (BufferState { output_bytes: 10 * MIB, ..slow }, None),
            (BufferState { removed_value_bytes: MIB, ..slow }, None),
            (BufferState { removed_value_bytes: 10 * MIB, ..slow }, Some(6)),
        ] {
            assert_eq!(count_checks_until_stall(state, false), expected_count, "{state:?}");
        }
        assert_eq!(count_checks_until_stall(idle, true), Some(120));
    }

    #[test]
    fn client_that_its_worker_does_not_poll_is_never_stalled() {
        let state = BufferState { input_bytes: 10 * MIB, ..BufferState::default() };
        assert_eq!(count_checks_until_stall(state, false), None);
    }
}
