use std::collections::HashSet;

use super::*;

#[test]
fn scan_returns_each_permanent_key_once_while_the_index_resizes() {
    let store = create_lru_store(64);
    (0..3000).for_each(|key_number| {
        set_string(&store, &format!("permanent:{key_number}"), b"", ExpiryUpdate::Never).unwrap()
    });
    let (mut returned_keys, mut cursor, mut temporary_key_count) = (HashSet::new(), 0, 0);
    for round in 0.. {
        cursor = store
            .lock_worker_context(0)
            .scan_keys(0, cursor, 10, |key, _| assert!(returned_keys.insert(key.to_vec())));
        assert!(cursor < 1 << 53);
        if cursor == 0 {
            break;
        }
        if round % 300 == 100 {
            store.clock.advance_time(1);
            store.run_maintenance(false);
        } else if round % 300 < 100 {
            let expiry = ExpiryUpdate::At(store.clock.get_time_ms() + 1);
            (temporary_key_count..temporary_key_count + 200)
                .for_each(|key_number| set_string(&store, &key_number.to_string(), b"", expiry).unwrap());
            temporary_key_count += 200;
        }
    }
    assert_eq!(returned_keys.iter().filter(|key| key.starts_with(b"permanent:")).count(), 3000);
}

#[test]
fn a_key_is_counted_throughout_while_its_record_is_replaced() {
    let store = create_lru_store(64);
    set_string(&store, "key", b"first", ExpiryUpdate::Never).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            (0..20_000).for_each(|iteration| {
                set_string(&store, "key", &vec![0; 1 + iteration % 2 * 500], ExpiryUpdate::Never).unwrap()
            })
        });
        while !writer.is_finished() {
            assert_eq!(store.get_database_stats(0).key_count, 1);
        }
    });
}
