//! Tests that dictionaries exclude strings that occur in only a few values.

use memchr::memmem;

use super::generators::generate_account;
use super::{MEMORY_LIMIT_BYTES, TestCache};
use crate::codec::CompressionMode;
use crate::memory::KIB;

const SECRET: &[u8] = b"sk_live_9f8e7d6c5b4a39281706f5e4d3c2b1a0";

/// Trains on accounts of which 1/3 end in [`SECRET`], and returns true if a dictionary contains a substring of it.
/// The accounts with the secret are written under `key_count` keys, with `value_count` different values.
fn is_secret_learned(key_count: u64, value_count: u64) -> bool {
    let mut cache = TestCache::new(CompressionMode::Auto, MEMORY_LIMIT_BYTES);
    let mut frame = Vec::new();
    for index in 0..600 {
        let value = [&generate_account(&mut fastrand::Rng::with_seed(index % value_count)), SECRET].concat();
        if cache.codec_context.compress_value(index % key_count, &value, &mut frame) {
            cache.codecs.release_frame(&frame);
        }
        cache.store_values(&[generate_account], KIB / 4);
        cache.codecs.train_dictionaries(&mut |_| true);
    }
    let snapshot = cache.codecs.registry.load_snapshot();
    assert!(snapshot.iter_decoder_dictionaries().count() > 0);
    assert!(snapshot.iter_decoder_dictionaries().all(|dictionary| !dictionary.is_legacy()));
    snapshot.iter_decoder_dictionaries().any(|dictionary| {
        SECRET.windows(8).any(|fragment| memmem::find(dictionary.tables.dictionary(), fragment).is_some())
    })
}

#[test]
fn versions_of_one_key_count_as_one_value() {
    assert!(!is_secret_learned(4, 600));
}

#[test]
fn copies_under_many_keys_count_as_one_value() {
    assert!(!is_secret_learned(600, 4));
}

#[test]
fn a_string_of_many_values_and_keys_is_learned() {
    assert!(is_secret_learned(600, 600));
}
