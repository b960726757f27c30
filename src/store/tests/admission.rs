//! Tests of reservations: under contention, under key locks, and after the limit is lowered.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;

const THREAD_COUNT: usize = 8;
/// The smallest limit at which each thread has its own worker context.
const LIMIT_MIB: usize = 16 * THREAD_COUNT;

/// Runs `task` with a context index on each of `THREAD_COUNT` threads, and checks that no reservation leaks.
fn run_on_all_workers(policy: EvictionPolicy, task: impl Fn(&Store, usize) + Sync) -> Arc<Store> {
    let store = create_store_with_workers(LIMIT_MIB, policy, CompressionMode::None, THREAD_COUNT);
    std::thread::scope(|scope| {
        for context_index in 0..THREAD_COUNT {
            let (store, task) = (&store, &task);
            scope.spawn(move || task(store, context_index));
        }
    });
    assert_eq!(store.budget.get_charged_bytes(MemoryCategory::Reserved), 0);
    store
}

#[test]
fn contended_large_writes_all_succeed_within_limit() {
    // The values in flight can exceed the limit together.
    let value = vec![1; 20 * MIB];
    let store = run_on_all_workers(EvictionPolicy::AllKeysLru, |store, context_index| {
        for round in 0..4 {
            let key = format!("{context_index}:{round}");
            run_command(&mut store.lock_worker_context(context_index), value.len(), |guard| {
                guard.set_string(guard.hash_key(0, key.as_bytes()), &value, ExpiryUpdate::Never)
            })
            .unwrap();
            assert!(store.budget.estimate_used_bytes() <= store.budget.limit_bytes());
        }
    });
    assert!(store.get_operation_stats().evicted_key_count >= 26);
}

#[test]
fn contended_reservations_are_granted_only_while_they_fit() {
    const RESERVED_BYTES: usize = 36 * MIB;
    const ROUND_COUNT: usize = 50;
    let barrier = Barrier::new(THREAD_COUNT);
    let granted_count = AtomicUsize::new(0);
    run_on_all_workers(EvictionPolicy::NoEviction, |store, context_index| {
        for _ in 0..ROUND_COUNT {
            barrier.wait();
            let mut guard = store.lock_worker_context(context_index);
            let charge =
                reserve_memory(&mut guard, RESERVED_BYTES, MemoryPurpose::Temporary).map(|reservation| {
                    // Let the other threads run while the bytes are reserved but not yet charged.
                    std::thread::yield_now();
                    granted_count.fetch_add(1, Relaxed);
                    reservation.into_charge(MemoryCategory::Other)
                });
            drop(guard);
            barrier.wait();
            drop(charge);
        }
    });
    assert_eq!(granted_count.into_inner(), ROUND_COUNT * (LIMIT_MIB * MIB / RESERVED_BYTES));
}

#[test]
fn write_waits_for_a_reservation_that_holds_its_memory() {
    let store = create_store(32, EvictionPolicy::AllKeysLru, CompressionMode::None);
    let reservation =
        reserve_memory(&mut store.lock_worker_context(1), 20 * MIB, MemoryPurpose::Write).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| set_string(&store, "k", &vec![1; 20 * MIB], ExpiryUpdate::Never));
        while store.budget.reservation_queue.requested_bytes() == 0 && !writer.is_finished() {
            std::thread::yield_now();
        }
        // A small write does not queue behind the large one.
        assert_eq!(set_small_string(&store), Ok(()));
        drop(reservation);
        assert_eq!(writer.join().unwrap(), Ok(()));
    });
}

fn set_small_string(store: &Store) -> Result<(), StoreError> {
    run_command(&mut store.lock_worker_context(1), 8000, |guard| {
        guard.set_string(guard.hash_key(0, b"small"), &[1; 8000], ExpiryUpdate::Never)
    })
}

#[test]
fn reclaiming_works_while_keys_are_locked_and_spares_operands() {
    let store = create_store(32, EvictionPolicy::AllKeysLru, CompressionMode::None);
    set_string(&store, "operand", b"value", ExpiryUpdate::Never).unwrap();
    fill_store(&store, "k", 24, 1000, ExpiryUpdate::Never);
    let mut guard = store.lock_worker_context(0);
    let key = guard.hash_key(0, b"operand");
    guard.protect_operands(vec![key]);
    guard.lock_keys(&[key]);
    let reservation = reserve_memory(&mut guard, 20 * MIB, MemoryPurpose::Temporary).unwrap();
    assert_eq!((reservation.counted_bytes(), guard.locks.count_locked_shards()), (20 * MIB, 1));
    assert!(guard.contains_key(key));
    assert!(store.budget.estimate_used_bytes() <= store.budget.limit_bytes());
}

#[test]
fn reclaiming_under_a_lock_does_not_block_on_another_threads_shard() {
    let store = create_store(32, EvictionPolicy::AllKeysLru, CompressionMode::None);
    fill_store(&store, "k", 24, 1000, ExpiryUpdate::Never);
    let mut other_guard = store.lock_worker_context(1);
    let oldest_key = other_guard.hash_key(0, b"k:0");
    other_guard.lock_keys(&[oldest_key]);
    let mut guard = store.lock_worker_context(0);
    guard.lock_keys(&[guard.hash_key(1, b"held")]);
    assert!(reserve_memory(&mut guard, 10 * MIB, MemoryPurpose::Background).is_err());
    drop(other_guard);
    assert!(reserve_memory(&mut guard, 10 * MIB, MemoryPurpose::Background).is_ok());
}

#[test]
fn lowered_limit_rejects_no_write_and_is_reached_without_compression() {
    for policy in [EvictionPolicy::AllKeysLru, EvictionPolicy::VolatileAndStrings] {
        let store = create_store(128, policy, CompressionMode::Auto);
        let value = "compressible text ".repeat(100);
        for index in 0..25_000 {
            set_string(&store, &format!("k:{index}"), value.as_bytes(), ExpiryUpdate::Never).unwrap();
        }
        store.set_memory_limit(16 * MIB);
        assert_eq!(set_small_string(&store), Ok(()));
        assert!(
            store.budget.get_overage_bytes() > 16 * MIB,
            "a writer must leave the overage to maintenance"
        );
        while store.budget.get_overage_bytes() > 0 {
            store.run_maintenance(false);
        }
        assert!(store.budget.estimate_used_bytes() <= 16 * MIB);
        let stats = store.get_database_stats(0);
        assert!(stats.raw_bytes > 8 * MIB as u64 && stats.stored_bytes > stats.raw_bytes / 2, "{stats:?}");
    }
}

#[test]
fn limit_lowered_below_protected_keys_rejects_writes_but_not_reads() {
    let store = create_store(64, EvictionPolicy::NoEviction, CompressionMode::None);
    fill_store(&store, "k", 40, 1000, ExpiryUpdate::Never);
    store.set_memory_limit(32 * MIB);
    assert_eq!(set_small_string(&store), Err(StoreError::OutOfMemory));
    assert!(reserve_memory(&mut store.lock_worker_context(0), MIB, MemoryPurpose::Temporary).is_ok());
}
