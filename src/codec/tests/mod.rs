//! Tests of the codec through the API that the store uses.

pub mod generators;
mod round_trips;
mod secrets;
mod training;

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use xxhash_rust::xxh3::xxh3_64;

use super::{CodecContext, CompressionMode, SharedCodecState};
use crate::memory::{KIB, MIB, MemoryBudget};
use generators::ValueGenerator;

/// A small limit keeps the sampling intervals short.
const MEMORY_LIMIT_BYTES: usize = 4 * MIB;

/// A fake store that retains the most recent frames and runs training steps.
struct TestCache {
    budget: Arc<MemoryBudget>,
    codecs: Arc<SharedCodecState>,
    codec_context: CodecContext,
    frames: VecDeque<Vec<u8>>,
    rng: Rng,
}

impl TestCache {
    const MAX_FRAME_COUNT: usize = 2000;

    fn new(mode: CompressionMode, limit_bytes: usize) -> Self {
        let budget = MemoryBudget::new(limit_bytes);
        let codecs = SharedCodecState::new(mode, Arc::clone(&budget));
        let codec_context = CodecContext::new(Arc::clone(&codecs));
        Self { budget, codecs, codec_context, frames: VecDeque::new(), rng: Rng::with_seed(1) }
    }

    fn compress_value(&mut self, raw_value: &[u8]) -> Option<Vec<u8>> {
        let mut frame = Vec::new();
        self.codec_context.compress_value(xxh3_64(raw_value), raw_value, &mut frame).then_some(frame)
    }

    /// Stores `bytes_per_generator` of values from each of `generators`, interleaved, without training.
    fn store_values(&mut self, generators: &[ValueGenerator], bytes_per_generator: usize) {
        let mut stored_bytes = vec![0; generators.len()];
        while let Some((generator, stored_bytes)) =
            generators.iter().zip(&mut stored_bytes).min_by_key(|(_, stored_bytes)| **stored_bytes)
            && *stored_bytes < bytes_per_generator
        {
            let raw_value = generator(&mut self.rng);
            *stored_bytes += raw_value.len();
            let frame = self.compress_value(&raw_value);
            self.frames.extend(frame);
            self.evict_excess_frames(Self::MAX_FRAME_COUNT);
        }
    }

    /// Stores `total_bytes` of values, running a training step after every 64 KiB.
    fn train_on_values(&mut self, generators: &[ValueGenerator], total_bytes: usize) {
        const BYTES_PER_TRAINING_STEP: usize = 64 * KIB;
        for _ in 0..total_bytes / BYTES_PER_TRAINING_STEP {
            self.store_values(generators, BYTES_PER_TRAINING_STEP / generators.len());
            self.codecs.train_dictionaries(&mut |_| true);
        }
    }

    fn evict_excess_frames(&mut self, max_frame_count: usize) {
        let excess_count = self.frames.len().saturating_sub(max_frame_count);
        self.frames.drain(..excess_count).for_each(|frame| self.codecs.release_frame(&frame));
    }

    /// Returns the compression ratio on newly generated values.
    fn measure_ratio(&mut self, generator: ValueGenerator) -> f64 {
        let (mut raw_bytes, mut stored_bytes) = (0, 0);
        for _ in 0..200 {
            let raw_value = generator(&mut self.rng);
            let frame = self.compress_value(&raw_value).inspect(|frame| self.codecs.release_frame(frame));
            raw_bytes += raw_value.len();
            stored_bytes += frame.map_or(raw_value.len(), |frame| frame.len());
        }
        raw_bytes as f64 / stored_bytes as f64
    }
}
