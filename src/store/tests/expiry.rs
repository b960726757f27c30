use super::*;

#[test]
fn one_sweep_removes_every_expired_key() {
    let (store, mut rng) = (create_lru_store(64), fastrand::Rng::with_seed(5));
    let mut expiry_times_ms = vec![u64::MAX; 20_000];
    let mut write_key = |store: &Store, key_index: usize, rng: &mut fastrand::Rng| {
        let now_ms = store.clock.get_time_ms();
        expiry_times_ms[key_index] =
            now_ms + [rng.u64(1..5000), rng.u64(30_000..40_000), 1 << 50][rng.usize(..30).min(2)];
        set_string(store, &key_index.to_string(), b"value", ExpiryUpdate::At(expiry_times_ms[key_index]))
            .unwrap();
        expiry_times_ms
            .iter()
            .filter(|_| key_index == 0)
            .filter(|&&expires_at_ms| expires_at_ms > now_ms)
            .count() as u64
    };
    (0..20_000).rev().for_each(|key_index| _ = write_key(&store, key_index, &mut rng));
    for _ in 0..150 {
        // Expiry times move in both directions, both in place and by rewriting the record.
        (0..40).for_each(|_| _ = write_key(&store, rng.usize(1..20_000), &mut rng));
        store.clock.advance_time(rng.u64(..800));
        let expected_key_count = write_key(&store, 0, &mut rng);
        store.run_maintenance(false);
        assert_eq!(
            (store.get_database_stats(0).key_count, store.get_database_stats(0).expiring_key_count),
            (expected_key_count, expected_key_count)
        );
    }
}

#[test]
fn memory_is_freed_when_keys_expire() {
    let store = create_lru_store(64);
    fill_store(&store, "small", 10, 1000, ExpiryUpdate::At(START_TIME_MS + 10));
    fill_store(&store, "large", 10, 100_000, ExpiryUpdate::At(START_TIME_MS + 10));
    store.clock.advance_time(10);
    run_maintenance_until_idle(&store);
    assert_eq!(store.get_database_stats(0), DatabaseStats::default());
    assert!(get_dataset_bytes(&store) <= MIB);
}
