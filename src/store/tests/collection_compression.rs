//! Tests of when the elements of large collections are compressed, and of their dictionaries.

use std::ops::Range;

use fastrand::Rng;

use super::model_value::apply_edit;
use super::*;
use crate::codec::tests::generators::generate_account;
use crate::store::serialization::{KeyExporter, KeyImporter};
use crate::store::types::{Hash, List, SequenceEnd, Set, SortedSet};

const COLLECTION_TYPES: [ValueType; 4] =
    [ValueType::List, ValueType::Hash, ValueType::SortedSet, ValueType::Set];

fn generate_element(key_number: usize, index: usize) -> Vec<u8> {
    let mut rng = Rng::with_seed((key_number << 32 | index) as u64);
    [generate_account(&mut rng), generate_account(&mut rng)].concat()
}

fn get_collection_type(key_number: usize) -> ValueType {
    COLLECTION_TYPES[key_number % COLLECTION_TYPES.len()]
}

/// Yields each of `key_numbers` with each of `indexes`.
fn iter_positions(
    key_numbers: Range<usize>,
    indexes: impl Iterator<Item = usize> + Clone,
) -> impl Iterator<Item = (usize, usize)> {
    key_numbers.flat_map(move |key_number| indexes.clone().map(move |index| (key_number, index)))
}

/// Adds `element` as number `index` of the collection `key_number`.
fn add_element(store: &Store, key_number: usize, index: usize, element: &[u8]) {
    let (key_name, field) = (key_number.to_string(), index.to_string());
    run_command(&mut store.lock_worker_context(0), element.len(), |guard| {
        let key = guard.hash_key(0, key_name.as_bytes());
        match get_collection_type(key_number) {
            ValueType::List => apply_edit::<List>(guard, key, |list| list.push(SequenceEnd::Back, element)),
            ValueType::Hash => {
                apply_edit::<Hash>(guard, key, |hash| _ = hash.insert(field.as_bytes(), element))
            }
            ValueType::SortedSet => {
                apply_edit::<SortedSet>(guard, key, |set| _ = set.insert(element, index as f64))
            }
            _ => apply_edit::<Set>(guard, key, |set| _ = set.insert(element)),
        }
    })
    .unwrap();
    assert!(store.budget.estimate_used_bytes() <= store.budget.limit_bytes());
}

/// Adds the elements at `indexes` to each collection of `key_numbers`, and runs the background tasks periodically.
fn add_elements(store: &Store, key_numbers: Range<usize>, indexes: Range<usize>) {
    for (step, (key_number, index)) in iter_positions(key_numbers, indexes).enumerate() {
        add_element(store, key_number, index, &generate_element(key_number, index));
        if step % 200 == 0 {
            store.train_dictionaries();
            store.run_maintenance(false);
        }
    }
}

/// Asserts that each collection of `key_numbers` has its elements at `indexes`.
fn assert_elements(store: &Store, key_numbers: Range<usize>, indexes: impl Iterator<Item = usize> + Clone) {
    for (key_number, index) in iter_positions(key_numbers, indexes) {
        let (key_name, element) = (key_number.to_string(), generate_element(key_number, index));
        let mut guard = store.lock_worker_context(0);
        let key = guard.hash_key(0, key_name.as_bytes());
        let is_present = match get_collection_type(key_number) {
            ValueType::List => *guard.get_collection::<List>(key).unwrap().get(index) == element,
            ValueType::Hash => {
                let hash = guard.get_collection::<Hash>(key).unwrap();
                hash.get(index.to_string().as_bytes()).is_some_and(|value| *value == element)
            }
            ValueType::SortedSet => {
                guard.get_collection::<SortedSet>(key).unwrap().get_score(&element) == Some(index as f64)
            }
            _ => guard.get_collection::<Set>(key).unwrap().contains(&element),
        };
        assert!(is_present, "key {key_number} lacks element {index}");
    }
}

/// Compresses each collection of `key_numbers` completely, and trains dictionaries in between.
fn compress_collections(store: &Store, key_numbers: Range<usize>) {
    for key_name in key_numbers.map(|key_number| key_number.to_string()) {
        let mut guard = store.lock_worker_context(0);
        let key = guard.hash_key(0, key_name.as_bytes());
        while guard.writer.compress_elements(&mut guard.locks.lock_entry(key), 0).is_some() {}
        drop(guard);
        store.train_dictionaries();
    }
}

/// Returns a store far below its limit, with 24 collections of 50 elements that are compressed with a dictionary.
fn create_compressed_store() -> Arc<Store> {
    let store = create_lru_store(64);
    add_elements(&store, 0..24, 0..50);
    assert_eq!(store.codecs.get_stats().compression_count, 0);
    compress_collections(&store, 0..24);
    compress_collections(&store, 0..24);
    let stats = store.get_database_stats(0);
    assert!(stats.stored_bytes < stats.raw_bytes * 2 / 3, "{stats:?}");
    store
}

/// Returns the chunks of the collections `key_numbers` and of their dictionaries.
fn export_keys(store: &Store, key_numbers: Range<usize>) -> Vec<Vec<u8>> {
    let mut exporter = KeyExporter::new(store);
    for key_name in key_numbers.map(|key_number| key_number.to_string()) {
        let mut guard = store.lock_worker_context(0);
        let key = guard.hash_key(0, key_name.as_bytes());
        assert!(exporter.export_key(&mut guard, key));
    }
    std::iter::from_fn(|| exporter.take_next_chunk()).collect()
}

#[test]
fn collections_are_compressed_before_any_is_evicted_or_rejected() {
    let element_bytes = generate_element(0, 0).len();
    for (policy, element_count) in [(EvictionPolicy::AllKeysLru, 100), (EvictionPolicy::NoEviction, 800)] {
        let store = create_store(8, policy, CompressionMode::Auto);
        let key_count = 9 * MIB / (element_bytes * element_count);
        add_elements(&store, 0..key_count, 0..element_count);
        assert_eq!(store.get_operation_stats().evicted_key_count, 0, "{policy:?} {element_count}");
        assert_elements(&store, 0..key_count, (0..element_count).step_by(37));
    }
}

#[test]
fn non_evictable_collections_that_grow_are_compressed_again() {
    let store = create_store(8, EvictionPolicy::NoEviction, CompressionMode::Auto);
    let round_count = 9 * MIB / (generate_element(0, 0).len() * 24 * 100);
    for round_index in 0..round_count {
        add_elements(&store, 0..24, 100 * round_index..100 * (round_index + 1));
    }
    assert_elements(&store, 0..24, (0..100 * round_count).step_by(37));
}

#[test]
fn hot_collection_is_read_without_decompression() {
    let store = create_compressed_store();
    let count_read_decompressions = |read_count| {
        let initial_count = store.codecs.get_stats().decompression_count;
        assert_elements(&store, 0..1, (0..50).cycle().take(read_count));
        store.codecs.get_stats().decompression_count - initial_count
    };
    store.lock_worker_context(0).rng().seed(1);
    assert!(count_read_decompressions(30_000) > 0);
    assert_eq!(count_read_decompressions(50), 0);
}

#[test]
fn retired_dictionary_is_freed_by_reencoding_remaining_elements() {
    let store = create_compressed_store();
    store.codecs.set_mode(CompressionMode::None);
    let mut guard = store.lock_worker_context(0);
    // The copy shares the collection.
    let copy = guard.get_owned_entry(guard.hash_key(0, b"0")).unwrap().unwrap();
    guard.unlock_keys();
    guard.set_owned_entry(guard.hash_key(0, b"copy"), copy).unwrap();
    for key_name in (1..24).map(|key_number| key_number.to_string()) {
        guard.unlock_keys();
        guard.remove_key(guard.hash_key(0, key_name.as_bytes()));
    }
    drop(guard);
    assert!(store.codecs.get_stats().dictionary_count > 0);
    run_maintenance_until_idle(&store);
    assert_eq!(store.codecs.get_stats().dictionary_count, 0);
    assert_elements(&store, 0..1, 0..50);
}

#[test]
fn imported_elements_stay_compressed_and_release_their_dictionaries() {
    let (source, target) = (create_compressed_store(), create_lru_store(64));
    // Raw elements follow the compressed ones.
    add_elements(&source, 0..24, 50..55);
    let mut importer = KeyImporter::new(&target);
    for chunk in export_keys(&source, 0..24) {
        importer.import_chunk(&mut target.lock_worker_context(0), &chunk).unwrap();
    }
    drop(importer);
    assert_eq!(target.codecs.get_stats().compression_count, 0);
    assert!(target.get_database_stats(0).stored_bytes <= source.get_database_stats(0).stored_bytes);
    assert_elements(&target, 0..24, 0..55);
    target.lock_worker_context(0).flush_all_databases();
    run_maintenance_until_idle(&target);
    assert_eq!(target.codecs.get_stats().dictionary_count, 0);
}

#[test]
fn elements_of_one_collection_count_as_one_value_in_training() {
    const SECRET: &[u8] = b"correct-horse-battery-staple";
    for (secret_key_numbers, expected) in [(6..10, false), (6..12, true)] {
        let store = create_lru_store(64);
        for (key_number, index) in iter_positions(0..24, 0..60) {
            let suffix = if secret_key_numbers.contains(&key_number) { SECRET } else { b"" };
            add_element(&store, key_number, index, &[&generate_element(key_number, index), suffix].concat());
        }
        compress_collections(&store, 0..24);
        let exported_bytes = export_keys(&store, 23..24).concat();
        assert_eq!(memchr::memmem::find(&exported_bytes, &SECRET[..12]).is_some(), expected);
    }
}
