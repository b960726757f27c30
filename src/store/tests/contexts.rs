//! Tests of the contexts, and of how they follow the memory limit.

use std::collections::HashSet;

use super::*;
use crate::store::sizing::FIXED_BACKGROUND_THREAD_COUNT;

#[test]
fn background_threads_get_separate_contexts_that_share_open_segments() {
    let store = create_lru_store(128);
    let mut guards: Vec<StoreGuard> =
        (0..=FIXED_BACKGROUND_THREAD_COUNT).map(|_| store.lock_background_context()).collect();
    for guard in &mut guards {
        let key_name = guard.context_index().to_string();
        guard.set_string(guard.hash_key(0, key_name.as_bytes()), b"value", ExpiryUpdate::Never).unwrap();
        guard.unlock_keys();
    }
    let context_indexes: HashSet<usize> = guards.iter().map(StoreGuard::context_index).collect();
    assert!(context_indexes.iter().all(|&index| index >= store.foreground_context_count));
    assert_eq!(store.get_database_stats(0).key_count, guards.len() as u64);
    assert_eq!(store.budget.get_charged_bytes(MemoryCategory::Segments), raw::SEGMENT_BYTES);
}

#[test]
fn maintenance_frees_the_codec_memory_of_extra_background_contexts() {
    let store = create_store(128, EvictionPolicy::AllKeysLru, CompressionMode::Zstd);
    let get_codec_bytes = || store.budget.get_charged_bytes(MemoryCategory::Compression);
    let initial_bytes = get_codec_bytes();
    let first_guard = store.lock_background_context();
    let mut spare_guard = store.lock_background_context();
    spare_guard.set_string(spare_guard.hash_key(0, b"key"), &[0; 1000], ExpiryUpdate::Never).unwrap();
    drop((first_guard, spare_guard));
    assert!(get_codec_bytes() > initial_bytes);
    store.run_maintenance(true);
    assert_eq!(get_codec_bytes(), initial_bytes);
}

#[test]
fn thread_plan_follows_the_limit_up_to_the_configured_count() {
    let count_threads = |limit_mib| {
        let plan = ThreadPlan::new(limit_mib * MIB, 32);
        [plan.count_workers(), plan.count_foreground_contexts(), plan.count_background_contexts()]
    };
    assert_eq!([16, 64, 136, 4096].map(count_threads), [[2, 1, 1], [14, 4, 4], [32, 8, 8], [32, 32, 15]]);
}

#[test]
fn lowering_the_limit_closes_open_segments_and_raising_it_restores_them() {
    const WORKER_COUNT: usize = 32;
    let store =
        create_store_with_workers(512, EvictionPolicy::NoEviction, CompressionMode::None, WORKER_COUNT);
    let write_from_each_worker = |limit_mib: usize| {
        store.set_memory_limit(limit_mib * MIB);
        store.run_maintenance(true);
        for worker_index in 0..WORKER_COUNT {
            let guard = &mut store.lock_worker_context(worker_index);
            let key_name = format!("{limit_mib}:{worker_index}");
            guard.set_string(guard.hash_key(0, key_name.as_bytes()), b"value", ExpiryUpdate::Never).unwrap();
        }
        store
            .budget
            .get_charged_bytes(MemoryCategory::Segments)
            .saturating_sub(store.index.segment_pool.resident_free_bytes())
            / raw::SEGMENT_BYTES
    };
    assert_eq!([512, 16, 256].map(write_from_each_worker), [32, 1, 17]);
    assert_eq!(store.get_database_stats(0).key_count, 3 * WORKER_COUNT as u64);
}

#[test]
fn lowering_the_limit_shrinks_the_ghost_table_and_the_disk_buffers() {
    let (store, directory) = (create_lru_store(1024), tempfile::tempdir().unwrap());
    store.attach_disk_tier(directory.path(), 16 * MIB, false).unwrap();
    let get_fixed_mib = |limit_mib: usize| {
        store.set_memory_limit(limit_mib * MIB);
        store.run_maintenance(true);
        store.eviction.ghost_table.load_entries();
        store.budget.sum_charged_bytes() / MIB
    };
    assert_eq!([1024, 16].map(get_fixed_mib), [20, 2]);
}
