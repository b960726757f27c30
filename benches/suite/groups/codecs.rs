//! Compression ratio and CPU cost of each codec, measured in process on values outside the training set.

use std::{io, iter, time::Instant};

use fastrand::Rng;
use larder::MemoryBudget;
use larder::internal::{CodecContext, CompressionMode, SharedCodecState};

use crate::{RowFilter, data};

const GROUP_NAME: &str = "codecs";
const MEMORY_LIMIT_BYTES: usize = 256 << 20;
const TRAINING_BYTES: usize = 32 << 20;
const MEASURED_BYTES: usize = 4 << 20;

type ValueGenerator = fn(&mut Rng) -> Vec<u8>;

const DATA_SETS: [(&str, ValueGenerator); 3] = [
    ("JSON records", |rng| data::generate_json_record(rng).into()),
    ("HTML pages", |rng| data::generate_html_page(rng).into()),
    ("random 1 KB", |rng| data::generate_random_bytes(rng, 1024)),
];
const COMPRESSION_MODES: [CompressionMode; 4] =
    [CompressionMode::Snappy, CompressionMode::Gzip, CompressionMode::Zstd, CompressionMode::Auto];

pub fn run_group(filter: &RowFilter) -> io::Result<()> {
    let data_sets: Vec<_> = DATA_SETS
        .into_iter()
        .filter(|(data_set_name, _)| filter.matches_row(GROUP_NAME, data_set_name))
        .collect();
    if !data_sets.is_empty() {
        println!("\n{GROUP_NAME}: one value at a time; an incompressible value counts at its raw size");
        println!("{:38} {:7} {:>7} {:>12} {:>14}", "", "", "ratio", "compress ns", "decompress ns");
    }
    for (data_set_name, generate_value) in data_sets {
        filter.report_progress(GROUP_NAME, data_set_name);
        let values: Vec<_> = generate_values(generate_value, 1, MEASURED_BYTES).collect();
        let mut label = format!("{data_set_name}, {} B", MEASURED_BYTES / values.len());
        for mode in COMPRESSION_MODES {
            let columns = measure_codec(&mut create_trained_context(mode, generate_value), &values)?;
            println!("{:38} {:7} {columns}", std::mem::take(&mut label), mode.as_str());
        }
    }
    Ok(())
}

fn generate_values(
    generate_value: ValueGenerator,
    seed: u64,
    max_total_bytes: usize,
) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = Rng::with_seed(seed);
    let mut total_bytes = 0;
    iter::repeat_with(move || generate_value(&mut rng)).take_while(move |value| {
        total_bytes += value.len();
        total_bytes <= max_total_bytes
    })
}

fn create_trained_context(mode: CompressionMode, generate_value: ValueGenerator) -> CodecContext {
    let codecs = SharedCodecState::new(mode, MemoryBudget::new(MEMORY_LIMIT_BYTES));
    let mut codec_context = CodecContext::new(codecs.clone());
    if mode == CompressionMode::Auto {
        let mut frame = Vec::new();
        for (key_hash, value) in (0..).zip(generate_values(generate_value, 2, TRAINING_BYTES)) {
            if codec_context.compress_value(key_hash, &value, &mut frame) {
                codecs.release_frame(&frame);
            }
            codecs.train_dictionaries(&mut |_| true);
        }
    }
    codec_context
}

/// Returns the formatted columns: compression ratio, and nanoseconds to compress and to decompress a value.
fn measure_codec(codec_context: &mut CodecContext, values: &[Vec<u8>]) -> io::Result<String> {
    let raw_bytes: usize = values.iter().map(Vec::len).sum();
    let mut buffer = Vec::new();
    let mut compressed_values = Vec::with_capacity(values.len());
    let start_time = Instant::now();
    for (key_hash, value) in (0..).zip(values) {
        if codec_context.compress_value(key_hash, value, &mut buffer) {
            compressed_values.push((value, buffer.clone()));
        }
    }
    let compression_time = start_time.elapsed();
    for (value, frame) in &compressed_values {
        buffer.clear();
        if codec_context.decompress_frame(frame, &mut buffer).is_err() || buffer != **value {
            return Err(io::Error::other(format!(
                "compression round trip failed for a {}-byte value",
                value.len()
            )));
        }
    }
    let decompression_time = start_time.elapsed() - compression_time;

    let saved_bytes: usize = compressed_values.iter().map(|(value, frame)| value.len() - frame.len()).sum();
    let ratio = raw_bytes as f64 / (raw_bytes - saved_bytes) as f64;
    let [compress_ns, decompress_ns] =
        [compression_time, decompression_time].map(|time| time.as_nanos() / values.len() as u128);
    Ok(format!("{ratio:7.2} {compress_ns:12} {decompress_ns:14}"))
}
