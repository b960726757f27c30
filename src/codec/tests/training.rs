//! Tests of dictionary training in `auto` mode: ratios, backoff and memory quotas.

use fastrand::Rng;

use super::generators::{
    VALUE_GENERATORS, ValueGenerator, generate_account, generate_html_page, generate_log_line,
    generate_product, generate_product_in_language, generate_random_bytes, generate_token,
};
use super::{MEMORY_LIMIT_BYTES, TestCache};
use crate::codec::CompressionMode;
use crate::memory::{KIB, MIB};

fn create_trained_cache(generators: &[ValueGenerator], total_bytes: usize) -> TestCache {
    let mut cache = TestCache::new(CompressionMode::Auto, MEMORY_LIMIT_BYTES);
    cache.train_on_values(generators, total_bytes);
    cache
}

#[test]
fn first_training_step_installs_dictionary() {
    let mut cache = TestCache::new(CompressionMode::Auto, 16 * MIB);
    assert!(cache.measure_ratio(generate_account) < 1.3);
    cache.store_values(&[generate_account], 16 * KIB);
    assert!(cache.codecs.train_dictionaries(&mut |_| true));
    assert_eq!((cache.codecs.get_generation(), cache.codecs.get_stats().dictionary_count), (1, 1));
    assert!(cache.measure_ratio(generate_account) > 3.0);
    assert!(!cache.codecs.train_dictionaries(&mut |_| true));
}

#[test]
fn interleaved_classes_compress_almost_as_well_as_isolated_ones() {
    let mut mixed_cache = TestCache::new(CompressionMode::Auto, 64 * MIB);
    mixed_cache.train_on_values(&VALUE_GENERATORS, 3 * MIB);
    for generator in VALUE_GENERATORS {
        let isolated_ratio = create_trained_cache(&[generator], 512 * KIB).measure_ratio(generator);
        let mixed_ratio = mixed_cache.measure_ratio(generator);
        assert!(
            isolated_ratio > 3.0 && mixed_ratio > 0.85 * isolated_ratio,
            "{mixed_ratio} against {isolated_ratio}"
        );
    }
}

#[test]
fn new_class_gets_dictionary_and_stale_one_is_freed() {
    let mut cache = create_trained_cache(&[generate_account], 512 * KIB);
    cache.train_on_values(&[generate_log_line], 3 * MIB);
    assert!(
        cache.measure_ratio(generate_log_line)
            > 0.95 * create_trained_cache(&[generate_log_line], 512 * KIB).measure_ratio(generate_log_line)
    );
    assert_eq!(cache.codecs.get_stats().dictionary_count, 1);
    assert!(cache.measure_ratio(generate_account) < 1.3);
}

#[test]
fn idle_dictionary_stays_active_while_many_frames_reference_it() {
    let mut cache = TestCache::new(CompressionMode::Auto, 16 * MIB);
    cache.train_on_values(&[generate_html_page], 64 * KIB);
    cache.store_values(&[generate_html_page], MIB);
    cache.codecs.train_dictionaries(&mut |_| false);
    let retained_frames = std::mem::take(&mut cache.frames);
    cache.train_on_values(&[|_| vec![b'a'; 8 * KIB]], 12 * MIB);
    assert!(!cache.codecs.should_recompress_frame(retained_frames.back().unwrap()));

    retained_frames.iter().for_each(|frame| cache.codecs.release_frame(frame));
    cache.train_on_values(&[|_| vec![b'a'; 8 * KIB]], 8 * MIB);
    assert_eq!(cache.codecs.get_stats().dictionary_count, 0);
}

#[test]
fn content_drift_within_class_triggers_retraining() {
    let generate_translated_product: ValueGenerator = |rng| generate_product_in_language(rng, 9);
    let mut cache = create_trained_cache(&[generate_product], 2 * MIB);
    let initial_ratio = cache.measure_ratio(generate_product);
    let stale_ratio = cache.measure_ratio(generate_translated_product);
    // The drift begins during a backoff of at most 4 MiB, which is followed by a sampling window of 4 MiB.
    cache.train_on_values(&[generate_translated_product], 8 * MIB);
    let retrained_ratio = cache.measure_ratio(generate_translated_product);
    assert!(
        stale_ratio < 0.7 * initial_ratio && retrained_ratio > 0.9 * initial_ratio,
        "{initial_ratio}, {stale_ratio}, {retrained_ratio}"
    );
}

#[test]
fn steady_traffic_stops_being_sampled_and_trained_on() {
    // The windows of 256 KiB, 1 MiB and 4 MiB, and a backoff of 4 MiB between the last two, end before 10 MiB.
    let mut cache = create_trained_cache(&[generate_html_page], 10 * MIB);
    let steady_stats = cache.codecs.get_stats();
    cache.train_on_values(&[generate_html_page], 6 * MIB);
    assert_eq!(cache.codecs.get_stats().training_count, steady_stats.training_count);
    let TestCache { budget, codec_context, .. } = cache;
    drop(codec_context);
    assert!(budget.sum_charged_bytes() <= steady_stats.dictionary_bytes + 16 * KIB);
}

#[test]
fn candidate_trained_on_repeated_values_is_rejected() {
    // All 300 tokens would fit in a dictionary, but none helps to compress another.
    let generate_repeated_token: ValueGenerator = |rng| generate_token(&mut Rng::with_seed(rng.u64(..300)));
    let cache = create_trained_cache(&[generate_repeated_token], MIB);
    assert!(cache.codecs.get_stats().training_count > 0);
    assert_eq!(cache.codecs.get_stats().adopted_count, 0);
}

#[test]
fn incompressible_values_rarely_reach_encoder() {
    let generate_short_random_value: ValueGenerator = |rng| {
        let len = rng.usize(10..=90);
        generate_random_bytes(rng, len)
    };
    let cache = create_trained_cache(&[generate_short_random_value], MIB);
    let value_count = (MIB / 50) as u64;
    assert!(cache.codecs.get_stats().compression_count < value_count / 40);
    assert!(cache.frames.is_empty());
}

#[test]
fn dictionaries_and_samples_stay_within_quotas() {
    let mut cache = TestCache::new(CompressionMode::Auto, MEMORY_LIMIT_BYTES);
    cache.store_values(&VALUE_GENERATORS, 2 * KIB);
    for round_index in 0..40 {
        cache.train_on_values(&VALUE_GENERATORS[..round_index % VALUE_GENERATORS.len() + 1], 128 * KIB);
        // Frames that are never released keep every retired dictionary.
        cache.frames.clear();
        cache.codec_context = crate::codec::CodecContext::new(cache.codecs.clone());
        let dictionary_bytes = cache.codecs.get_stats().dictionary_bytes;
        assert!(dictionary_bytes <= MEMORY_LIMIT_BYTES / 32 + 512 * KIB);
        assert!(cache.budget.sum_charged_bytes() - dictionary_bytes <= MEMORY_LIMIT_BYTES / 64 + 256 * KIB);
    }
    assert!(cache.codecs.get_stats().adopted_count >= 4);
}

#[test]
fn lowering_limit_retires_dictionaries_over_quota() {
    let mut cache = TestCache::new(CompressionMode::Auto, 256 * MIB);
    cache.train_on_values(&VALUE_GENERATORS, 2 * MIB);
    let quota_bytes = MEMORY_LIMIT_BYTES / 32 + 512 * KIB;
    assert!(cache.codecs.get_stats().dictionary_bytes > quota_bytes);
    cache.budget.set_limit(MEMORY_LIMIT_BYTES);
    cache.evict_excess_frames(0);
    for _ in VALUE_GENERATORS {
        cache.codecs.train_dictionaries(&mut |_| true);
    }
    assert!((1..=quota_bytes).contains(&cache.codecs.get_stats().dictionary_bytes));
}

#[test]
fn training_is_deferred_until_memory_is_reserved() {
    let mut cache = TestCache::new(CompressionMode::Auto, MEMORY_LIMIT_BYTES);
    cache.store_values(&[generate_account], 64 * KIB);
    cache.codecs.train_dictionaries(&mut |_| false);
    assert_eq!(cache.codecs.get_stats().training_count, 0);
    cache.train_on_values(&[generate_account], 512 * KIB);
    assert!(cache.measure_ratio(generate_account) > 3.0);
}

#[test]
fn retired_dictionary_decodes_until_last_frame_is_released() {
    let mut cache = create_trained_cache(&[generate_account], 512 * KIB);
    let raw_value = generate_account(&mut cache.rng);
    let frame = cache.compress_value(&raw_value).unwrap();
    cache.codecs.retire_all_dictionaries();
    cache.evict_excess_frames(0);
    assert_eq!(cache.codecs.get_stats().dictionary_count, 1);
    assert!(cache.codecs.should_recompress_frame(&frame));
    let mut output = Vec::new();
    cache.codec_context.decompress_frame(&frame, &mut output).unwrap();
    assert_eq!(output, raw_value);

    cache.codecs.release_frame(&frame);
    assert_eq!(cache.codecs.get_stats().dictionary_count, 0);
    drop(cache.codec_context);
    assert_eq!(cache.budget.sum_charged_bytes(), 0);
}

#[test]
fn in_flight_training_is_discarded_after_retire_all() {
    let mut cache = TestCache::new(CompressionMode::Auto, MEMORY_LIMIT_BYTES);
    cache.store_values(&[generate_account, generate_log_line], 64 * KIB);
    cache.codecs.train_dictionaries(&mut |_| {
        cache.codecs.retire_all_dictionaries();
        true
    });
    let stats = cache.codecs.get_stats();
    assert!(stats.training_count > 0);
    assert_eq!((stats.adopted_count, stats.dictionary_count), (0, 0));
}

#[test]
fn new_dictionary_or_mode_marks_frames_for_recompression() {
    let mut cache = TestCache::new(CompressionMode::Auto, MEMORY_LIMIT_BYTES);
    let raw_value = generate_html_page(&mut cache.rng);
    let plain_frame = cache.compress_value(&raw_value).unwrap();
    assert!(!cache.codecs.should_recompress_frame(&plain_frame));
    cache.train_on_values(&[generate_html_page], 512 * KIB);
    let dictionary_frame = cache.compress_value(&raw_value).unwrap();
    assert!(
        cache.codecs.should_recompress_frame(&plain_frame)
            && !cache.codecs.should_recompress_frame(&dictionary_frame)
    );

    let mixed_value = [
        &raw_value[..300],
        &generate_token(&mut cache.rng),
        &generate_product(&mut cache.rng),
        &generate_log_line(&mut cache.rng),
    ]
    .concat();
    let poor_fit_frame = cache.compress_value(&mixed_value).unwrap();
    assert!(cache.codecs.should_recompress_frame(&poor_fit_frame));

    let generation = cache.codecs.get_generation();
    cache.codecs.set_mode(CompressionMode::Zstd);
    assert!(cache.codecs.get_generation() > generation);
    assert!(
        !cache.codecs.should_recompress_frame(&plain_frame)
            && cache.codecs.should_recompress_frame(&dictionary_frame)
    );
}
