//! Tests of which values mode `auto` compresses and when, and of dictionary retirement.

use std::ops::Range;

use fastrand::Rng;

use super::*;
use crate::codec::tests::generators::{ValueGenerator, generate_account, generate_html_page};
use crate::store::types::blob::BLOB_BLOCK_BYTES;

fn generate_value(generator: ValueGenerator, seed: u64) -> Vec<u8> {
    generator(&mut Rng::with_seed(seed))
}

/// Writes a key for each of `key_numbers`, and trains dictionaries periodically.
fn write_keys(store: &Store, generator: ValueGenerator, key_numbers: Range<u64>) {
    for key_number in key_numbers {
        set_string(
            store,
            &key_number.to_string(),
            &generate_value(generator, key_number),
            ExpiryUpdate::Never,
        )
        .unwrap();
        assert!(store.budget.estimate_used_bytes() <= store.budget.limit_bytes());
        if key_number % 200 == 0 {
            store.train_dictionaries();
        }
    }
}

/// Returns how many keys of `key_numbers` exist, and asserts that their values are correct.
fn count_intact_keys(store: &Store, generator: ValueGenerator, key_numbers: Range<u64>) -> usize {
    let existing_entries =
        key_numbers.filter_map(|key_number| Some((key_number, get_string(store, &key_number.to_string())?)));
    existing_entries
        .inspect(|(key_number, bytes)| assert_eq!(*bytes, generate_value(generator, *key_number)))
        .count()
}

#[test]
fn values_are_compressed_only_as_memory_fills_and_before_any_is_evicted() {
    let store = create_lru_store(16);
    write_keys(&store, generate_html_page, 0..3000);
    assert_eq!(store.codecs.get_stats().compression_count, 0);
    write_keys(&store, generate_html_page, 3000..22_000);
    assert!(store.get_database_stats(0).raw_bytes as usize > 2 * store.budget.limit_bytes());
    assert_eq!(count_intact_keys(&store, generate_html_page, 0..22_000), 22_000);
}

#[test]
fn hot_value_is_read_without_decompression() {
    let store = create_lru_store(16);
    write_keys(&store, generate_html_page, 0..15_000);
    let count_read_decompressions = || {
        let initial_decompression_count = store.codecs.get_stats().decompression_count;
        assert!((0..500).all(|_| count_intact_keys(&store, generate_html_page, 0..1) == 1));
        store.codecs.get_stats().decompression_count - initial_decompression_count
    };
    assert!(count_read_decompressions() > 0);
    assert_eq!(count_read_decompressions(), 0);
}

#[test]
fn a_one_off_scan_does_not_flush_the_working_set() {
    let store = create_lru_store(8);
    write_keys(&store, generate_html_page, 0..5000);
    assert_eq!(count_intact_keys(&store, generate_html_page, 0..5000), 5000);
    write_keys(&store, generate_html_page, 5000..50_000);
    assert!(store.get_operation_stats().evicted_key_count > 20_000);
    assert_eq!(count_intact_keys(&store, generate_html_page, 0..5000), 5000);
}

#[test]
fn retired_dictionary_is_freed_by_reencoding_remaining_values() {
    let store = create_lru_store(8);
    write_keys(&store, generate_account, 0..40_000);
    store.codecs.retire_all_dictionaries();
    for key_number in (0..15_000).chain(15_050..40_000) {
        let mut guard = store.lock_worker_context(0);
        guard.remove_key(guard.hash_key(0, key_number.to_string().as_bytes()));
    }
    assert_eq!(store.codecs.get_stats().dictionary_count, 1);
    run_maintenance_until_idle(&store);
    assert_eq!(store.codecs.get_stats().dictionary_count, 0);
    assert_eq!(count_intact_keys(&store, generate_account, 0..40_000), 50);
}

#[test]
fn uncompressed_size_is_independent_of_compression_ratio() {
    let store = create_store(16, EvictionPolicy::AllKeysLru, CompressionMode::Zstd);
    let get_uncompressed_bytes = |random_len: usize| {
        set_string(
            &store,
            "k",
            &[generate_random_bytes(1, random_len), vec![0; 60_000 - random_len]].concat(),
            ExpiryUpdate::Never,
        )
        .unwrap();
        let mut guard = store.lock_worker_context(0);
        guard.get_key_info(guard.hash_key(0, b"k")).unwrap().uncompressed_memory_bytes
    };
    assert_eq!([1000, 60_000].map(get_uncompressed_bytes), [get_uncompressed_bytes(10); 2]);
}

/// Returns at least `min_bytes` of highly compressible text.
fn generate_document(min_bytes: usize) -> Vec<u8> {
    let pages: Vec<u8> = (0..40).flat_map(|seed| generate_value(generate_html_page, seed)).collect();
    pages.repeat(min_bytes.div_ceil(pages.len()))
}

#[test]
fn large_values_are_compressed_before_eviction_or_rejection() {
    for (policy, value_bytes) in [
        (EvictionPolicy::AllKeysLru, 300_000),
        (EvictionPolicy::AllKeysLru, 2 * MIB),
        (EvictionPolicy::NoEviction, MIB),
    ] {
        let (store, text) = (create_store(32, policy, CompressionMode::Auto), generate_document(value_bytes));
        let mut codec_context = CodecContext::new(Arc::clone(&store.codecs));
        for key_number in 0..80 * MIB / value_bytes {
            // Compress as late as backpressure allows.
            while store.is_compression_backlogged(value_bytes) {
                store.compress_next_large_string(&mut codec_context);
            }
            set_string(&store, &key_number.to_string(), &text, ExpiryUpdate::Never).unwrap();
        }
        assert_eq!(store.get_operation_stats().evicted_key_count, 0, "{value_bytes}");
    }
}

#[test]
fn strings_that_grow_are_compressed_again() {
    let (store, text) = (
        create_store(32, EvictionPolicy::NoEviction, CompressionMode::Auto),
        &generate_document(BLOB_BLOCK_BYTES)[..BLOB_BLOCK_BYTES],
    );
    let mut codec_context = CodecContext::new(Arc::clone(&store.codecs));
    for (block_index, key_name) in
        (0..20).flat_map(|block_index| (b'a'..=b'p').map(move |key_name| (block_index, [key_name])))
    {
        let append = |guard: &mut StoreGuard| {
            guard.set_string_range(guard.hash_key(0, &key_name), block_index * BLOB_BLOCK_BYTES, text)
        };
        run_command(&mut store.lock_worker_context(0), BLOB_BLOCK_BYTES, append).unwrap();
        while store.compress_next_large_string(&mut codec_context) {}
    }
    assert!(get_string(&store, "a").unwrap() == text.repeat(20));
}

#[test]
fn non_evictable_keys_are_recompressed_after_mode_change() {
    let store = create_store(16, EvictionPolicy::NoEviction, CompressionMode::None);
    let try_write = |&key_number: &u64| {
        set_string(
            &store,
            &key_number.to_string(),
            &generate_value(generate_html_page, key_number),
            ExpiryUpdate::Never,
        )
        .is_ok()
    };
    let key_count = (0..).take_while(try_write).count() as u64;
    store.codecs.set_mode(CompressionMode::Zstd);
    run_maintenance_until_idle(&store);
    write_keys(&store, generate_html_page, key_count..key_count + key_count / 4);
    assert_eq!(count_intact_keys(&store, generate_html_page, 0..key_count), key_count as usize);
}
