use super::*;

#[test]
fn limit_holds_and_hot_keys_survive_as_value_sizes_change() {
    let store = create_lru_store(16);
    let hot_keys: Vec<String> = (0..500).map(|key_number| format!("hot:{key_number}")).collect();
    hot_keys.iter().for_each(|key_name| {
        set_string(&store, key_name, &generate_random_bytes(2, 300), ExpiryUpdate::Never).unwrap()
    });
    for value_bytes in [500, 5000, 100_000, MIB, 500] {
        assert!(
            hot_keys.iter().all(|key_name| get_string(&store, key_name).is_some()),
            "before values of {value_bytes} bytes"
        );
        fill_store(&store, &format!("cold{value_bytes}"), 20, value_bytes, ExpiryUpdate::Never);
    }
    assert!(store.get_database_stats(0).stored_bytes as usize > 11 * MIB);
}

#[test]
fn unread_lock_survives_writes_of_half_the_limit() {
    for compression in [CompressionMode::Auto, CompressionMode::None] {
        let store = create_store(16, EvictionPolicy::AllKeysLru, compression);
        fill_store(&store, "old", 20, 1000, ExpiryUpdate::Never);
        (0..21_000).for_each(|key_number| _ = get_string(&store, &format!("old:{key_number}")));
        set_string(&store, "lock", b"token", ExpiryUpdate::LockUntil(START_TIME_MS + 60_000)).unwrap();
        fill_store(&store, "new", 8, 1000, ExpiryUpdate::Never);
        assert_eq!(get_string(&store, "lock").as_deref(), Some(&b"token"[..]));
    }
}

#[test]
fn overwrites_neither_evict_nor_grow_the_cache() {
    for (limit_mib, key_count) in [(256, 2000), (16, 10_000)] {
        let (store, mut rng) = (create_lru_store(limit_mib), fastrand::Rng::with_seed(3));
        let value = generate_random_bytes(3, 1200);
        for _ in 0..60_000 {
            set_string(
                &store,
                &rng.usize(..key_count).to_string(),
                &value[..rng.usize(800..1200)],
                ExpiryUpdate::Never,
            )
            .unwrap();
        }
        assert_eq!(store.get_operation_stats().evicted_key_count, 0);
        assert!(get_dataset_bytes(&store) < 4 * key_count * 1000, "{} bytes", get_dataset_bytes(&store));
    }
}

#[test]
fn volatile_policy_evicts_only_keys_with_ttl() {
    let store = create_store(16, EvictionPolicy::VolatileLru, CompressionMode::Auto);
    fill_store(&store, "kept", 6, 1000, ExpiryUpdate::Never);
    fill_store(&store, "volatile", 30, 1000, ExpiryUpdate::At(START_TIME_MS + 60_000));
    let stats = store.get_database_stats(0);
    assert_eq!((stats.key_count - stats.expiring_key_count) as usize, 6 * MIB / 1000);
    assert!(store.get_operation_stats().evicted_key_count > 0);
}

#[test]
fn noeviction_rejects_writes_until_deletion_or_policy_change() {
    for value_bytes in [1000, 200_000] {
        let (store, value) = (
            create_store(16, EvictionPolicy::NoEviction, CompressionMode::Auto),
            generate_random_bytes(4, value_bytes),
        );
        let write_until_rejected = |prefix| {
            (0..)
                .take_while(|key_number| {
                    set_string(
                        &store,
                        &format!("{prefix}{key_number}"),
                        &value,
                        ExpiryUpdate::At(START_TIME_MS + 9),
                    )
                    .is_ok()
                })
                .count()
        };
        let key_count = write_until_rejected("a");
        assert!(
            key_count * value_bytes > 12 * MIB && store.budget.estimate_used_bytes() <= 16 * MIB,
            "{key_count} of {value_bytes} bytes"
        );
        assert_eq!(store.get_database_stats(0).key_count, key_count as u64);

        for key_number in (0..key_count).step_by(2) {
            let mut guard = store.lock_worker_context(0);
            assert!(guard.remove_key(guard.hash_key(0, format!("a{key_number}").as_bytes())));
        }
        assert!(write_until_rejected("b") > key_count / 3);
        assert_eq!(store.get_operation_stats().evicted_key_count, 0);

        store.set_eviction_policy(EvictionPolicy::VolatileLru);
        fill_store(&store, "c", 8, value_bytes, ExpiryUpdate::Never);
    }
}

#[test]
fn oversized_reservation_is_rejected_without_eviction() {
    let store = create_lru_store(16);
    fill_store(&store, "kept", 4, 1000, ExpiryUpdate::Never);
    assert_eq!(
        reserve_for_command(&mut store.lock_worker_context(0), 16 * MIB, MemoryPurpose::Write),
        Err(StoreError::OutOfMemory)
    );
    assert_eq!(
        reserve_for_command(&mut store.lock_worker_context(0), usize::MAX, MemoryPurpose::Write),
        Err(StoreError::OutOfMemory)
    );
    assert_eq!(store.get_operation_stats().evicted_key_count, 0);
}

#[test]
fn memory_is_freed_after_flush_and_after_lowering_the_limit() {
    let store = create_lru_store(64);
    fill_store(&store, "small", 20, 2000, ExpiryUpdate::Never);
    fill_store(&store, "large", 20, 200_000, ExpiryUpdate::Never);
    store.set_memory_limit(16 * MIB);
    run_maintenance_until_idle(&store);
    assert!(store.budget.estimate_used_bytes() <= 16 * MIB && store.get_database_stats(0).key_count > 0);

    store.lock_worker_context(0).flush_all_databases();
    run_maintenance_until_idle(&store);
    assert_eq!(store.get_database_stats(0), DatabaseStats::default());
    assert_eq!(store.budget.get_charged_bytes(MemoryCategory::HeapObjects), 0);
    assert!(get_dataset_bytes(&store) <= 2 * MIB);
}
