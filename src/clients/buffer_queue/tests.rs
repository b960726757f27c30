use std::collections::BTreeMap;

use super::*;
use crate::memory::MIB;

const QUOTA_BYTES: usize = 48 * MIB;
const OVERDRAFT_BYTES: usize = QUOTA_BYTES / 4;

/// A queue whose clients allocate what they are granted.
#[derive(Default)]
struct TestQueue {
    queue: BufferQueue,
    held_bytes: BTreeMap<u64, usize>,
    requested_bytes: BTreeMap<u64, usize>,
    /// The memory that no key uses, including the clients' buffers.
    non_data_bytes: usize,
}

impl TestQueue {
    /// Returns true if the request is granted immediately.
    fn request_bytes(&mut self, client_id: u64, total_bytes: usize, final_bytes: Option<usize>) -> bool {
        let held_bytes = *self.held_bytes.entry(client_id).or_default();
        self.requested_bytes.insert(client_id, total_bytes);
        self.queue.enqueue_request(client_id, held_bytes, BufferRequest { total_bytes, final_bytes });
        self.grant_requests().contains(&client_id)
    }

    fn request_mib(&mut self, client_id: u64, size_mib: usize) -> bool {
        self.request_bytes(client_id, size_mib * MIB, Some(size_mib * MIB))
    }

    /// Returns the ids of the clients that the release wakes.
    fn release_client(&mut self, client_id: u64) -> Vec<u64> {
        self.held_bytes.remove(&client_id);
        self.queue.update_client(client_id, 0, Some(0));
        self.grant_requests()
    }

    fn sum_held_bytes(&self) -> usize {
        self.held_bytes.values().sum()
    }

    fn grant_requests(&mut self) -> Vec<u64> {
        let used_bytes = self.sum_held_bytes();
        let capacity = BufferCapacity {
            quota_bytes: QUOTA_BYTES,
            overdraft_bytes: OVERDRAFT_BYTES,
            used_bytes,
            free_bytes: self.non_data_bytes.saturating_sub(used_bytes),
        };
        let client_ids = self.queue.grant_requests(capacity, false);
        for client_id in &client_ids {
            let size_bytes = self.requested_bytes[client_id];
            self.held_bytes.insert(*client_id, size_bytes);
            self.queue.update_client(*client_id, size_bytes, Some(size_bytes));
        }
        client_ids
    }
}

#[test]
fn releases_wake_waiters_in_arrival_order() {
    let mut queue = TestQueue::default();
    let grants: Vec<_> = (1..=5).map(|client_id| queue.request_mib(client_id, 20)).collect();
    assert_eq!(grants, [true, true, false, false, false]);
    assert_eq!(queue.release_client(2), [3]);
    assert_eq!(queue.release_client(4), [0; 0], "a cancelled request frees nothing");
    assert_eq!(queue.release_client(1), [5]);
    assert!(!queue.queue.has_waiters());
}

#[test]
fn request_of_half_the_size_passes_any_number_of_slow_holders() {
    for size_mib in [2, 4, 6, 8, 12] {
        let mut queue = TestQueue::default();
        let granted_count = (1..100).filter(|&client_id| queue.request_mib(client_id, size_mib)).count();
        assert!(granted_count * size_mib * MIB <= QUOTA_BYTES);
        assert!(queue.request_mib(100, (size_mib / 2).min(3)), "holders of {size_mib} MiB");
    }
}

#[test]
fn request_beyond_quota_waits_only_if_keys_need_the_memory() {
    for (non_data_bytes, is_granted) in [(118 * MIB, true), (48 * MIB, false)] {
        let mut queue = TestQueue { non_data_bytes, ..TestQueue::default() };
        assert!(queue.request_mib(1, 20) && queue.request_mib(2, 20));
        assert_eq!(queue.request_mib(3, 20), is_granted);
    }
}

#[test]
fn small_request_passes_a_holder_of_the_whole_quota() {
    let mut queue = TestQueue::default();
    assert!(queue.request_mib(1, 48) && !queue.request_mib(2, 1));
    assert!(queue.request_bytes(3, 100 * KIB, Some(100 * KIB)));
}

#[test]
fn largest_request_is_not_starved_by_overlapping_smaller_ones() {
    let mut queue = TestQueue::default();
    assert!(queue.request_mib(1, 10) && queue.request_mib(2, 10) && !queue.request_mib(100, 48));
    assert!(queue.request_mib(3, 10) && queue.request_mib(4, 10), "the first generation is still running");
    assert!(queue.release_client(1).is_empty() && queue.release_client(2).is_empty());
    assert!(!queue.request_mib(5, 10) && queue.request_mib(6, 1));
    assert_eq!(queue.release_client(3), [100]);
}

#[test]
fn only_one_request_of_unknown_size_exceeds_the_overdraft() {
    let mut queue = TestQueue::default();
    assert!(queue.request_bytes(1, 13 * MIB, None) && queue.request_bytes(2, 5 * MIB, None));
    assert!(!queue.request_bytes(2, 13 * MIB, None));
    assert!(queue.request_bytes(3, MIB, None) && queue.request_bytes(1, QUOTA_BYTES, None));
    assert_eq!(queue.release_client(1), [2]);
}

#[test]
fn holders_that_exceed_their_final_sizes_do_not_deadlock() {
    let mut queue = TestQueue::default();
    assert!(queue.request_mib(1, 19) && queue.request_mib(2, 20));
    assert!(!queue.request_mib(1, 30) && queue.request_mib(2, 30));
    assert_eq!(queue.release_client(2), [1]);
}

#[test]
fn request_that_needs_its_copy_reserved_waits_for_holders_within_the_overdraft() {
    let mut queue = TestQueue::default();
    assert!(queue.request_mib(1, 10) && queue.request_mib(2, 44));
    assert!(!queue.request_mib(2, 88));
    assert_eq!(queue.release_client(1), [2]);
}

#[test]
fn requests_near_the_quota_do_not_hold_their_steps_together() {
    let mut queue = TestQueue::default();
    let size_bytes = 46 * MIB;
    assert!(queue.request_bytes(1, size_bytes / 64, Some(size_bytes)));
    assert!(!queue.request_bytes(2, size_bytes / 64, Some(size_bytes)));
    assert!(queue.request_bytes(1, size_bytes / 8, Some(size_bytes)));
    assert!(queue.request_bytes(1, size_bytes, Some(size_bytes)));
    assert_eq!(queue.release_client(1), [2]);
}

#[test]
fn stall_is_reported_only_while_the_first_waiter_is_unchanged() {
    let mut queue = TestQueue::default();
    assert!(queue.request_mib(1, 40) && !queue.request_mib(2, 40) && !queue.request_mib(3, 40));
    assert_eq!([(); 2].map(|()| queue.queue.check_for_stall()), [false, true]);
    queue.release_client(1);
    assert_eq!([(); 2].map(|()| queue.queue.check_for_stall()), [false, true]);
}

/// Clients of random speeds repeat transfers of random sizes, each of which grows in steps.
#[test]
fn random_transfers_stay_bounded_and_never_deadlock_or_starve() {
    struct Transfer {
        size_bytes: usize,
        is_size_known: bool,
        start_count: usize,
    }
    const TRANSFER_COUNT: usize = 1500;
    const MAX_USED_BYTES: usize = QUOTA_BYTES + 2 * OVERDRAFT_BYTES;
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut queue = TestQueue::default();
        let speeds: Vec<usize> = (0..rng.usize(2..24)).map(|_| rng.usize(1..4)).collect();
        let mut transfers = BTreeMap::new();
        let mut finished_count = 0;
        while finished_count < TRANSFER_COUNT {
            let runnable_ids: Vec<u64> = (0..speeds.len() as u64)
                .filter(|&client_id| !queue.queue.is_waiting(client_id))
                .flat_map(|client_id| std::iter::repeat_n(client_id, speeds[client_id as usize]))
                .collect();
            let client_id = rng.choice(runnable_ids).unwrap_or_else(|| panic!("seed {seed}: deadlock"));
            let transfer = transfers.entry(client_id).or_insert_with(|| {
                let max_bytes = QUOTA_BYTES >> rng.u32(..10);
                Transfer {
                    size_bytes: rng.usize(1..=max_bytes),
                    is_size_known: rng.bool(),
                    start_count: finished_count,
                }
            });
            let held_bytes = queue.held_bytes.get(&client_id).copied().unwrap_or(0);
            if held_bytes == transfer.size_bytes {
                transfers.remove(&client_id);
                queue.release_client(client_id);
                finished_count += 1;
            } else if transfer.is_size_known {
                let step_bytes = [transfer.size_bytes / 64, transfer.size_bytes / 8, transfer.size_bytes];
                let total_bytes = step_bytes.into_iter().find(|&bytes| bytes > held_bytes).unwrap();
                queue.request_bytes(client_id, total_bytes, Some(transfer.size_bytes));
            } else {
                queue.request_bytes(client_id, (2 * held_bytes + 16 * KIB).min(transfer.size_bytes), None);
            }
            let used_bytes = queue.sum_held_bytes();
            assert!(used_bytes <= MAX_USED_BYTES, "seed {seed}: {} MiB are in use", used_bytes / MIB);
            let overtaken_count =
                transfers.values().map(|transfer| finished_count - transfer.start_count).max().unwrap_or(0);
            assert!(overtaken_count < TRANSFER_COUNT / 3, "seed {seed}: a transfer is starved");
        }
    }
}
