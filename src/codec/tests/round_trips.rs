//! Round trips of arbitrary values, and safe handling of corrupt frames.

use std::io::Read;
use std::sync::Arc;
use std::thread;

use fastrand::Rng;

use super::generators::{VALUE_GENERATORS, generate_html_page, generate_random_bytes, generate_token};
use super::{MEMORY_LIMIT_BYTES, TestCache};
use crate::codec::{
    CodecContext, CompressionMode, CorruptFrameError, MAX_RAW_BYTES, SharedCodecState, decompress_block,
    get_gzip_member, read_raw_len,
};
use crate::memory::{KIB, MemoryBudget};

/// Returns mostly values that suit a dictionary, and occasionally an edge case.
fn generate_arbitrary_value(rng: &mut Rng) -> Vec<u8> {
    let structured_value = VALUE_GENERATORS[rng.usize(..VALUE_GENERATORS.len())](rng);
    let length_bits = rng.u32(..12);
    let len = rng.usize(..=1 << length_bits);
    match rng.u16(..500) {
        0 => structured_value
            .iter()
            .cycle()
            .take(rng.usize(MAX_RAW_BYTES - 2..=MAX_RAW_BYTES + 1))
            .copied()
            .collect(),
        1..20 => vec![rng.u8(..); len],
        20..40 => generate_random_bytes(rng, len),
        40..60 => [structured_value, generate_random_bytes(rng, len)].concat(),
        60..80 => structured_value[..len.min(structured_value.len())].to_vec(),
        80..100 => generate_token(rng),
        _ => structured_value,
    }
}

fn assert_round_trip(context: &mut CodecContext, frame: &[u8], raw_value: &[u8]) {
    let mut output = b"before".to_vec();
    context.decompress_frame(frame, &mut output).unwrap();
    assert!(output.strip_prefix(b"before") == Some(raw_value));
    assert_eq!(read_raw_len(frame), raw_value.len());
}

#[test]
fn values_round_trip_across_mode_changes_training_and_retirement() {
    let budget = MemoryBudget::new(MEMORY_LIMIT_BYTES);
    let codecs = SharedCodecState::new(CompressionMode::Auto, Arc::clone(&budget));
    let run_worker = |seed| {
        let mut rng = Rng::with_seed(seed);
        let mut context = CodecContext::new(Arc::clone(&codecs));
        let mut stored_frames = Vec::new();
        for key_hash in 0..5000 {
            let raw_value = generate_arbitrary_value(&mut rng);
            let mut frame = b"stale".to_vec();
            if context.compress_value(key_hash, &raw_value, &mut frame) {
                assert!(frame.len() < raw_value.len());
                stored_frames.push((frame, raw_value));
            }
            if stored_frames.len() > 300 {
                let (frame, raw_value) = stored_frames.swap_remove(rng.usize(..stored_frames.len()));
                assert_round_trip(&mut context, &frame, &raw_value);
                codecs.release_frame(&frame);
            }
            match rng.u16(..4000) {
                0 => codecs.retire_all_dictionaries(),
                1..3 => codecs.set_mode(rng.choice(CompressionMode::ALL).unwrap()),
                3..20 => codecs.set_mode(CompressionMode::Auto),
                20..120 => _ = codecs.train_dictionaries(&mut |_| true),
                _ => {}
            }
        }
        stored_frames
    };
    let stored_frames = thread::scope(|scope| {
        [1, 2, 3].map(|seed| scope.spawn(move || run_worker(seed))).map(|worker| worker.join().unwrap())
    });
    assert!(codecs.get_stats().adopted_count > 3);

    codecs.retire_all_dictionaries();
    for (frame, raw_value) in stored_frames.iter().flatten() {
        assert_round_trip(&mut CodecContext::new(Arc::clone(&codecs)), frame, raw_value);
        codecs.release_frame(frame);
    }
    assert_eq!((codecs.get_stats().dictionary_count, budget.sum_charged_bytes()), (0, 0));
}

#[test]
fn blocks_decode_without_context_in_every_mode() {
    let mut cache = TestCache::new(CompressionMode::Auto, MEMORY_LIMIT_BYTES);
    cache.train_on_values(&[generate_html_page], 256 * KIB);
    let block: Vec<u8> =
        std::iter::repeat_with(|| generate_html_page(&mut cache.rng)).flatten().take(MAX_RAW_BYTES).collect();
    for mode in CompressionMode::ALL.into_iter().rev() {
        cache.codecs.set_mode(mode);
        let mut frame = Vec::new();
        let mut output = Vec::with_capacity(MAX_RAW_BYTES);
        assert_eq!(cache.codec_context.compress_block(&block, &mut frame), mode != CompressionMode::None);
        if mode != CompressionMode::None {
            decompress_block(&frame, &mut output).unwrap();
            assert!(output == block && frame.len() < MAX_RAW_BYTES / 2);
            assert_eq!(output.capacity(), MAX_RAW_BYTES);
            assert_eq!(get_gzip_member(&frame).is_some(), mode == CompressionMode::Gzip);
        }
    }
}

#[test]
fn gzip_frame_contains_standard_gzip_member() {
    let mut cache = TestCache::new(CompressionMode::Gzip, MEMORY_LIMIT_BYTES);
    let raw_value = generate_html_page(&mut cache.rng);
    let frame = cache.compress_value(&raw_value).unwrap();
    let mut output = Vec::new();
    flate2::read::GzDecoder::new(get_gzip_member(&frame).unwrap()).read_to_end(&mut output).unwrap();
    assert_eq!(output, raw_value);
}

#[test]
fn repeated_random_string_compresses_after_incompressible_values() {
    let mut cache = TestCache::new(CompressionMode::Auto, MEMORY_LIMIT_BYTES);
    cache.store_values(&[|rng| generate_random_bytes(rng, 1000)], 100 * KIB);
    cache.store_values(&[|rng| generate_random_bytes(rng, 100).repeat(10)], 150 * KIB);
    assert!(cache.measure_ratio(|rng| generate_random_bytes(rng, 100).repeat(10)) > 7.0);
}

#[test]
fn corrupt_frames_are_rejected_or_decode_to_header_length() {
    let mut cache = TestCache::new(CompressionMode::Auto, MEMORY_LIMIT_BYTES);
    cache.train_on_values(&VALUE_GENERATORS, 512 * KIB);
    let mut frames: Vec<_> = cache.frames.iter().rev().take(40).cloned().collect();
    for mode in [CompressionMode::Snappy, CompressionMode::Gzip, CompressionMode::Zstd] {
        cache.codecs.set_mode(mode);
        frames.extend((0..10).map(|seed| {
            cache.compress_value(&generate_html_page(&mut Rng::with_seed(seed)).repeat(2)).unwrap()
        }));
    }
    let mut rng = Rng::with_seed(4);
    let mut rejected_count = 0;
    for mut frame in frames.into_iter().cycle().take(5000) {
        let offset = rng.usize(..frame.len());
        match rng.u8(..4) {
            0 => frame.truncate(offset),
            1 => frame = generate_random_bytes(&mut rng, offset),
            2 => frame[offset % 3] = rng.u8(..),
            _ => frame[offset] ^= 1 << rng.u8(..8),
        }
        cache.codecs.should_recompress_frame(&frame);
        let mut output = vec![7];
        let decode_result = cache.codec_context.decompress_frame(&frame, &mut output);
        assert_eq!((output[0], output.len() - 1), (7, decode_result.map_or(0, |()| read_raw_len(&frame))));
        rejected_count += usize::from(decode_result == Err(CorruptFrameError));
    }
    assert!(rejected_count > 4000, "{rejected_count}");
}

#[test]
fn contexts_are_charged_and_operations_are_counted() {
    let mut cache = TestCache::new(CompressionMode::Zstd, MEMORY_LIMIT_BYTES);
    assert_eq!(cache.budget.sum_charged_bytes(), 0);
    let raw_value = generate_html_page(&mut cache.rng);
    let frame = cache.compress_value(&raw_value).unwrap();
    assert_round_trip(&mut cache.codec_context, &frame, &raw_value);
    assert!((64 * KIB..256 * KIB).contains(&cache.budget.sum_charged_bytes()));
    let stats = cache.codecs.get_stats();
    assert_eq!((stats.compression_count, stats.decompression_count, stats.training_count), (1, 1, 0));
    drop(cache.codec_context);
    assert_eq!(cache.budget.sum_charged_bytes(), 0);
}
