use std::collections::BTreeMap;
use std::sync::Arc;

use super::*;
use crate::codec::{CodecContext, CompressionMode, SharedCodecState};
use crate::memory::{KIB, MIB, MemoryBudget};
use crate::store::types::{Hash, List, SequenceEnd, Set, SortedSet};
use crate::store::{
    EvictionPolicy, ExpiryUpdate, KeyChange, KeyChangeListener, ListenerCount, MemoryPurpose, MonotonicClock,
    Store, StoreError, StoreGuard, StoreOptions, ValueType, reserve_for_command,
};

const START_TIME_MS: u64 = 1_800_000_000_000;

struct NoopListener;

impl KeyChangeListener for NoopListener {
    fn handle_key_change(&self, _: u8, _: &[u8], _: KeyChange, _: u64) {}
}

fn create_store(limit_bytes: usize, policy: EvictionPolicy) -> Arc<Store> {
    let budget = MemoryBudget::new(limit_bytes);
    let codecs = SharedCodecState::new(CompressionMode::Auto, Arc::clone(&budget));
    let clock = MonotonicClock::with_manual_time(START_TIME_MS);
    let listener = Arc::new(NoopListener);
    let listener_count = ListenerCount::default();
    Store::new(StoreOptions { budget, clock, codecs, policy, worker_count: 1, listener, listener_count })
        .unwrap()
}

fn generate_json(number: usize) -> String {
    let city = ["Oslo", "Lima", "Accra", "Hanoi"][number % 4];
    format!(
        r#"{{"id":{number},"kind":"brewery","address":{{"city":"{city}","street":"{} Long Street"}},"open":true,"website":"https://example.com/breweries/{number}"}}"#,
        number * 7919 % 1000
    )
}

fn set_string(guard: &mut StoreGuard, database: u8, key_name: &str, value: &[u8], expiry: ExpiryUpdate) {
    reserve_for_command(guard, value.len(), MemoryPurpose::Write).unwrap();
    guard.set_string(guard.hash_key(database, key_name.as_bytes()), value, expiry).unwrap();
    guard.unlock_keys();
}

/// Adds one collection of each type and encoding, with `element_count` elements.
fn add_collections(guard: &mut StoreGuard, element_count: usize) {
    let mut list = List::default();
    let mut members = Set::default();
    let mut numbers = Set::default();
    let mut sorted_set = SortedSet::default();
    let mut hash = Hash::default();
    for number in 0..element_count {
        let element = if number == 700 { "long".repeat(100 * KIB) } else { format!("word {number}") };
        list.push(SequenceEnd::Front, element.as_bytes());
        members.insert(element.as_bytes());
        numbers.insert((number * 1000).to_string().as_bytes());
        sorted_set.insert(element.as_bytes(), 1.0 / number as f64);
        hash.insert(element.as_bytes(), generate_json(number).as_bytes());
        if number % 100 == 99 {
            hash.set_field_expiry(element.as_bytes(), START_TIME_MS + number as u64);
        }
    }
    let key_names = ["list", "members", "numbers", "ranked", "hash"]
        .map(|key_name| format!("{key_name} {element_count}"));
    let [list_key, members_key, numbers_key, sorted_set_key, hash_key] =
        key_names.each_ref().map(|key_name| guard.hash_key(3, key_name.as_bytes()));
    let results: [Result<(), StoreError>; 5] = [
        guard.set_collection::<List>(list_key, list),
        guard.set_collection::<Set>(members_key, members),
        guard.set_collection::<Set>(numbers_key, numbers),
        guard.set_collection::<SortedSet>(sorted_set_key, sorted_set),
        guard.set_collection::<Hash>(hash_key, hash),
    ];
    assert_eq!(results, [Ok(()); 5]);
    guard.unlock_keys();
}

fn list_keys(guard: &mut StoreGuard) -> Vec<(u8, Vec<u8>)> {
    let mut keys = Vec::new();
    for database in [0, 3] {
        guard.scan_keys(database, 0, 1 << 30, |key_name, _| keys.push((database, key_name.to_vec())));
    }
    keys
}

/// Returns the type, expiry time and value of every key.
fn dump_contents(store: &Store) -> BTreeMap<(u8, Vec<u8>), String> {
    let guard = &mut store.lock_worker_context(0);
    let describe_key = |(database, key_name): (u8, Vec<u8>)| {
        let key = guard.hash_key(database, &key_name);
        let key_info = guard.get_key_info(key)?;
        let to_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut elements: Vec<String> = match key_info.value_type {
            ValueType::List => {
                guard.get_collection::<List>(key).ok()?.iter().map(|element| to_text(&element)).collect()
            }
            ValueType::Set => {
                guard.get_collection::<Set>(key).ok()?.iter().map(|member| to_text(&member)).collect()
            }
            ValueType::SortedSet => {
                let set = guard.get_collection::<SortedSet>(key).ok()?;
                set.iter_range(0..set.len(), SequenceEnd::Front)
                    .map(|(member, score)| format!("{} {score}", to_text(&member)))
                    .collect()
            }
            ValueType::Hash => {
                let hash = guard.get_collection::<Hash>(key).ok()?;
                hash.iter()
                    .map(|(field, field_value)| {
                        format!(
                            "{} {} {:?}",
                            to_text(field),
                            to_text(&field_value.decode()),
                            hash.get_field_expiry(field)
                        )
                    })
                    .collect()
            }
            _ => vec![to_text(&guard.get_string(key).ok()??.to_contiguous())],
        };
        if matches!(key_info.value_type, ValueType::Set | ValueType::Hash) {
            elements.sort();
        }
        guard.unlock_keys();
        Some((
            (database, key_name),
            format!("{:?} {:?} {}", key_info.value_type, key_info.expires_at_ms, elements.join(",")),
        ))
    };
    list_keys(&mut store.lock_background_context()).into_iter().filter_map(describe_key).collect()
}

fn export_all_keys(store: &Store) -> Vec<Vec<u8>> {
    let guard = &mut store.lock_worker_context(0);
    let mut exporter = KeyExporter::new(store);
    for (database, key_name) in list_keys(guard) {
        let key = guard.hash_key(database, &key_name);
        assert!(exporter.export_key(guard, key));
        guard.unlock_keys();
    }
    std::iter::from_fn(|| exporter.take_next_chunk()).collect()
}

fn import_all_chunks(store: &Store, chunks: &[Vec<u8>]) -> Result<ImportStats, CorruptDataError> {
    let mut importer = KeyImporter::new(store);
    chunks.iter().try_for_each(|chunk| importer.import_chunk(&mut store.lock_worker_context(0), chunk))?;
    Ok(importer.stats)
}

#[test]
fn every_value_type_round_trips() {
    let source_store = create_store(64 * MIB, EvictionPolicy::NoEviction);
    let target_store = create_store(64 * MIB, EvictionPolicy::NoEviction);
    {
        let guard = &mut source_store.lock_worker_context(0);
        for element_count in [1, 20, 3000] {
            add_collections(guard, element_count);
        }
        set_string(guard, 0, "", b"", ExpiryUpdate::At(START_TIME_MS + 5));
        set_string(guard, 0, "raw", "0123456789".repeat(30 * KIB).as_bytes(), ExpiryUpdate::Never);
        source_store.codecs.set_mode(CompressionMode::Gzip);
        set_string(guard, 0, "frame", generate_json(1).repeat(9).as_bytes(), ExpiryUpdate::Never);
        set_string(
            guard,
            0,
            "blocks",
            generate_json(2).repeat(9000).as_bytes(),
            ExpiryUpdate::At(i64::MAX as u64),
        );
    }
    assert!(
        source_store.compress_next_large_string(&mut CodecContext::new(Arc::clone(&source_store.codecs)))
    );
    let chunks = export_all_keys(&source_store);
    assert!(chunks.iter().all(|chunk| chunk.len() < 200 * KIB));
    assert_eq!(
        import_all_chunks(&target_store, &chunks),
        Ok(ImportStats { stored_key_count: 19, ..ImportStats::default() })
    );
    assert!(dump_contents(&target_store) == dump_contents(&source_store));
    assert_eq!(
        target_store.get_database_stats(0),
        source_store.get_database_stats(0),
        "compressed values must stay compressed"
    );
}

#[test]
fn large_sets_keep_their_scan_order() {
    let source_store = create_store(64 * MIB, EvictionPolicy::NoEviction);
    let target_store = create_store(64 * MIB, EvictionPolicy::NoEviction);
    let mut numbers = Set::default();
    let mut sorted_set = SortedSet::default();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let number = rng.u32(..).to_string();
        numbers.insert(number.as_bytes());
        sorted_set.insert(number.as_bytes(), rng.f64());
    }
    sorted_set.remove_range(500..900);
    let list_scan_orders = |store: &Store| {
        let guard = &mut store.lock_worker_context(0);
        let [set_key, sorted_set_key] = [b"a", b"b"].map(|key_name| guard.hash_key(0, key_name));
        let numbers: Vec<_> =
            guard.get_collection::<Set>(set_key).unwrap().iter().map(|element| element.to_vec()).collect();
        (
            numbers,
            Vec::from_iter(
                guard
                    .get_collection::<SortedSet>(sorted_set_key)
                    .unwrap()
                    .iter()
                    .map(|element| element.0.to_vec()),
            ),
        )
    };
    {
        let guard = &mut source_store.lock_worker_context(0);
        assert_eq!(guard.set_collection::<Set>(guard.hash_key(0, b"a"), numbers), Ok::<_, StoreError>(()));
        assert_eq!(
            guard.set_collection::<SortedSet>(guard.hash_key(0, b"b"), sorted_set),
            Ok::<_, StoreError>(())
        );
    }
    import_all_chunks(&target_store, &export_all_keys(&source_store)).unwrap();
    assert!(list_scan_orders(&target_store) == list_scan_orders(&source_store));
}

#[test]
fn dictionaries_are_imported_once_and_freed_with_their_last_frame() {
    let source_store = create_store(16 * MIB, EvictionPolicy::AllKeysLru);
    let target_store = create_store(64 * MIB, EvictionPolicy::AllKeysLru);
    for number in 0..70_000 {
        set_string(
            &mut source_store.lock_worker_context(0),
            0,
            &number.to_string(),
            generate_json(number).as_bytes(),
            ExpiryUpdate::Never,
        );
        if number % 500 == 0 {
            source_store.train_dictionaries();
        }
    }
    let chunks = export_all_keys(&source_store);
    import_all_chunks(&target_store, &chunks).unwrap();
    let dictionary_count = target_store.codecs.get_stats().dictionary_count;
    import_all_chunks(&target_store, &chunks).unwrap();
    assert!(dictionary_count > 0 && target_store.codecs.get_stats().dictionary_count == dictionary_count);
    assert_eq!(target_store.get_database_stats(0), source_store.get_database_stats(0));
    assert!(dump_contents(&target_store) == dump_contents(&source_store));
    target_store.lock_worker_context(0).flush_all_databases();
    while target_store.run_maintenance(true) {}
    assert_eq!(target_store.codecs.get_stats().dictionary_count, 0);
}

#[test]
fn importing_a_deleted_expired_or_oversized_key_removes_the_old_value() {
    let source_store = create_store(64 * MIB, EvictionPolicy::NoEviction);
    let target_store = create_store(8 * MIB, EvictionPolicy::AllKeysLru);
    let mut exporter = KeyExporter::new(&source_store);
    set_string(
        &mut source_store.lock_worker_context(0),
        0,
        "expired",
        b"new",
        ExpiryUpdate::At(START_TIME_MS + 5),
    );
    set_string(&mut source_store.lock_worker_context(0), 0, "large", &vec![7; 9 * MIB], ExpiryUpdate::Never);
    for key_name in ["gone", "expired", "large"] {
        set_string(&mut target_store.lock_worker_context(0), 0, key_name, b"old", ExpiryUpdate::Never);
        let guard = &mut source_store.lock_worker_context(0);
        let key = guard.hash_key(0, key_name.as_bytes());
        assert_eq!(exporter.export_key(guard, key), key_name != "gone");
    }
    set_string(&mut target_store.lock_worker_context(0), 0, "other", b"stays", ExpiryUpdate::Never);
    target_store.clock.advance_time(5);
    let chunks: Vec<_> = std::iter::from_fn(|| exporter.take_next_chunk()).collect();
    assert_eq!(
        import_all_chunks(&target_store, &chunks),
        Ok(ImportStats {
            stored_key_count: 0,
            expired_key_count: 1,
            rejected_key_count: 1,
            rejected_protected_key_count: 0,
            lost_key_count: 0
        })
    );
    assert_eq!(list_keys(&mut target_store.lock_worker_context(0)), [(0, b"other".to_vec())]);
}

#[test]
fn corruption_is_detected_and_never_panics_with_a_valid_checksum() {
    let source_store = create_store(64 * MIB, EvictionPolicy::NoEviction);
    let target_store = create_store(64 * MIB, EvictionPolicy::NoEviction);
    add_collections(&mut source_store.lock_worker_context(0), 3);
    source_store.codecs.set_mode(CompressionMode::Snappy);
    add_collections(&mut source_store.lock_worker_context(0), 130);
    let chunks = export_all_keys(&source_store);
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..300 {
        let mut corrupted_chunks = chunks.clone();
        let chunk_index = rng.usize(..chunks.len());
        let bit_index = rng.u8(..8);
        corrupted_chunks[chunk_index][rng.usize(chunk::HEADER_BYTES..chunks[chunk_index].len())] ^=
            1 << bit_index;
        assert_eq!(
            import_all_chunks(&target_store, &corrupted_chunks),
            Err(CorruptDataError::ChecksumMismatch)
        );
        chunk::write_header(&mut corrupted_chunks[chunk_index]);
        _ = import_all_chunks(&target_store, &corrupted_chunks);
        dump_contents(&target_store);
    }
}
