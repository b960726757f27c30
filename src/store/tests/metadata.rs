use super::*;
use crate::memory::KIB;
use crate::store::serialization::{KeyExporter, KeyImporter};

fn set_string_with_metadata(store: &Store, key_name: &str, value: &[u8], metadata: &[u8]) {
    let result = run_command(&mut store.lock_worker_context(0), value.len(), |guard| {
        let key = guard.hash_key(0, key_name.as_bytes());
        guard.set_string(key, value, ExpiryUpdate::Never).map(|()| guard.set_string_metadata(key, metadata))
    });
    result.unwrap();
}

fn get_metadata(store: &Store, key_name: &str) -> Option<Vec<u8>> {
    let mut guard = store.lock_worker_context(0);
    let key = guard.hash_key(0, key_name.as_bytes());
    guard.get_string_info(key).unwrap().map(|info| info.metadata.to_vec())
}

#[test]
fn metadata_is_kept_until_the_value_changes() {
    type KeyOperation = fn(&mut StoreGuard, HashedKey, &[u8]) -> Result<(), StoreError>;
    let changes: [(KeyOperation, &[u8]); 6] = [
        (|guard, key, _| guard.set_expiry_time(key, Some(START_TIME_MS + 5)).map(drop), b"label"),
        (|guard, key, _| guard.set_expiry_time(key, Some(u64::MAX / 2)).map(drop), b"label"),
        (
            |guard, key, _| {
                guard.get_owned_entry(key)?.map_or(Ok(()), |entry| guard.set_owned_entry(key, entry))
            },
            b"label",
        ),
        (|guard, key, value| guard.set_string(key, value, ExpiryUpdate::Keep), b""),
        (|guard, key, _| guard.set_string_range(key, 0, b"x").map(drop), b""),
        (|guard, key, value| guard.set_string_range(key, value.len(), b"x").map(drop), b""),
    ];
    for compression in [CompressionMode::None, CompressionMode::Gzip] {
        let store = create_store(64, EvictionPolicy::AllKeysLru, compression);
        for (value_bytes, (change, expected_metadata)) in [1, 300, 20 * KIB, 300 * KIB]
            .into_iter()
            .flat_map(|value_bytes| changes.map(|case| (value_bytes, case)))
        {
            let value = vec![b'x'; value_bytes];
            set_string_with_metadata(&store, "k", &value, b"label");
            run_command(&mut store.lock_worker_context(0), value_bytes, |guard| {
                change(guard, guard.hash_key(0, b"k"), &value)
            })
            .unwrap();
            assert_eq!(get_metadata(&store, "k").unwrap(), expected_metadata);
            assert_eq!(get_string(&store, "k").unwrap()[..value_bytes], value);
        }
    }
}

#[test]
fn metadata_survives_compaction_compression_and_serialization() {
    let (store, target_store) = (create_lru_store(16), create_lru_store(16));
    let generate_value = |key_number: usize| {
        format!("{key_number:08}").repeat(if key_number.is_multiple_of(500) { 30_000 } else { 400 })
    };
    let generate_metadata = |key_number: usize| "l".repeat(key_number % 3 * 200).into_bytes();
    (0..6000).for_each(|key_number| {
        set_string_with_metadata(
            &store,
            &key_number.to_string(),
            generate_value(key_number).as_bytes(),
            &generate_metadata(key_number),
        )
    });
    run_maintenance_until_idle(&store);
    assert!(store.get_database_stats(0).stored_bytes < store.get_database_stats(0).raw_bytes / 2);

    let (mut exporter, mut importer, mut checked_key_count) =
        (KeyExporter::new(&store), KeyImporter::new(&target_store), 0);
    for (key_number, key_name) in (0..6000).map(|key_number| (key_number, key_number.to_string())) {
        let mut guard = store.lock_worker_context(0);
        let key = guard.hash_key(0, key_name.as_bytes());
        if exporter.export_key(&mut guard, key) {
            while let Some(chunk) = exporter.take_next_chunk() {
                importer.import_chunk(&mut target_store.lock_worker_context(0), &chunk).unwrap();
            }
            assert_eq!(
                (get_metadata(&target_store, &key_name), get_string(&target_store, &key_name)),
                (Some(generate_metadata(key_number)), Some(generate_value(key_number).into()))
            );
            checked_key_count += 1;
        }
    }
    assert!(checked_key_count > 3000, "{checked_key_count}");
}
