//! Trains a candidate dictionary and compares it with the current encoding on holdout samples.

use std::sync::Arc;

use super::common_strings::{estimate_selection_bytes, join_common_bytes, select_common_strings};
use super::samples::{SampleSet, TrainingSample};
use crate::codec::formats::zstd::{self, DecodingTables, EncodingTables};
use crate::codec::formats::{FormatContexts, FrameEncoding};
use crate::memory::KIB;

/// The Zstandard dictionary ID that marks a dictionary as holding only common strings. 0.1.0's IDs are 32768 or more.
pub const COMMON_STRINGS_ID: u32 = 1;

/// More samples hardly change the entropy tables.
const MAX_ENTROPY_SAMPLE_BYTES: usize = 384 * KIB;
const MAX_DICTIONARY_BYTES: usize = 128_000;
const MIN_DICTIONARY_BYTES: usize = KIB;
const MIN_HOLDOUT_SAMPLES: usize = 3;
/// A smaller saving does not justify the cost of keeping two dictionaries and recompressing values.
const MIN_SAVING_FRACTION: f64 = 0.03;
/// Below this ratio, a dictionary would spend CPU on values that could otherwise skip compression.
const MIN_COMPRESSION_RATIO: f64 = 1.2;

/// A dictionary that passed its holdout evaluation.
pub struct CandidateDictionary {
    pub encoding_tables: EncodingTables,
    pub decoding_tables: DecodingTables,
    pub mean_value_len: usize,
}

pub struct HoldoutEvaluation<'a> {
    training_samples: Vec<TrainingSample<'a>>,
    holdout_samples: Vec<&'a [u8]>,
    max_dictionary_bytes: usize,
    search_window_bytes: usize,
    mean_value_len: usize,
}

impl<'a> HoldoutEvaluation<'a> {
    /// Plans a dictionary that uses at most `quota_bytes`, including its tables. Returns `None` if the quota is too
    /// small or there are too few `samples`.
    pub fn plan_evaluation(samples: &'a SampleSet, quota_bytes: usize) -> Option<Self> {
        let (training_samples, holdout_samples) = samples.split_holdout();
        let mean_value_len = samples.compute_mean_value_len();
        let search_window_bytes = (4 * mean_value_len).min(quota_bytes / 4);
        let max_len = (sum_sample_bytes(&training_samples) / 2).min(MAX_DICTIONARY_BYTES);
        let mut candidate_lengths = (MIN_DICTIONARY_BYTES..=max_len).rev().step_by(KIB / 4);
        let max_dictionary_bytes = candidate_lengths
            .find(|len| zstd::estimate_prepared_bytes(*len, search_window_bytes) <= quota_bytes)?;
        (holdout_samples.len() >= MIN_HOLDOUT_SAMPLES).then_some(Self {
            training_samples,
            holdout_samples,
            max_dictionary_bytes,
            search_window_bytes,
            mean_value_len,
        })
    }

    /// Estimates the peak memory of [`evaluate_candidate`](Self::evaluate_candidate). It adds the training and
    /// evaluation phases, because the allocator might not reuse memory between them.
    pub fn estimate_transient_bytes(&self) -> usize {
        // The context that compresses the samples has tables like the dictionary's.
        let evaluation_bytes =
            2 * zstd::estimate_prepared_bytes(self.max_dictionary_bytes, self.search_window_bytes);
        let sample_bytes = sum_sample_bytes(&self.training_samples);
        let sample_list_bytes = (self.training_samples.capacity() + self.holdout_samples.capacity())
            * size_of::<TrainingSample>();
        let entropy_bytes =
            sample_bytes.min(MAX_ENTROPY_SAMPLE_BYTES) + self.training_samples.len() * size_of::<usize>();
        // The selection frees its index before the entropy is measured.
        let training_bytes = estimate_selection_bytes(sample_bytes)
            .max(entropy_bytes + zstd::ENTROPY_CONTEXT_BYTES + self.max_dictionary_bytes);
        sample_list_bytes + training_bytes + self.max_dictionary_bytes + evaluation_bytes
    }

    fn build_dictionary(&self) -> Option<Arc<[u8]>> {
        let content = select_common_strings(
            &self.training_samples,
            self.max_dictionary_bytes - zstd::MAX_DICTIONARY_HEADER_BYTES,
        );
        let (joined_samples, sample_lengths) =
            join_common_bytes(&self.training_samples, MAX_ENTROPY_SAMPLE_BYTES);
        zstd::finalize_dictionary(COMMON_STRINGS_ID, &content, &joined_samples, &sample_lengths)
    }

    /// Trains a dictionary and returns it if it compresses the holdout samples enough better than `current_encoding`.
    pub fn evaluate_candidate(&self, current_encoding: FrameEncoding) -> Option<CandidateDictionary> {
        let dictionary = self.build_dictionary()?;
        let raw_bytes: usize = self.holdout_samples.iter().map(|sample| sample.len()).sum();
        // Common strings repeat little, so they need larger tables than their length suggests.
        let search_window_bytes =
            self.search_window_bytes.max(self.max_dictionary_bytes.min(2 * dictionary.len()));
        let encoding_tables = EncodingTables::new(dictionary.clone(), search_window_bytes)?;

        let mut contexts = FormatContexts::default();
        let mut frame = Vec::new();
        let mut measure_stored_bytes = |encoding: FrameEncoding| {
            let measure_sample = |sample: &&[u8]| {
                if contexts.encode_frame(encoding, sample, &mut frame) { frame.len() } else { sample.len() }
            };
            self.holdout_samples.iter().map(measure_sample).sum::<usize>() as f64
        };
        let current_bytes = measure_stored_bytes(current_encoding);
        let candidate_bytes = measure_stored_bytes(FrameEncoding::Dictionary(0, &encoding_tables));
        let is_accepted = candidate_bytes <= current_bytes * (1.0 - MIN_SAVING_FRACTION)
            && candidate_bytes * MIN_COMPRESSION_RATIO <= raw_bytes as f64;
        tracing::debug!(
            is_accepted,
            dictionary_bytes = dictionary.len(),
            raw_bytes,
            current_bytes,
            candidate_bytes,
            "evaluated a candidate dictionary"
        );
        let decoding_tables = is_accepted.then(|| DecodingTables::new(dictionary))??;
        Some(CandidateDictionary { encoding_tables, decoding_tables, mean_value_len: self.mean_value_len })
    }
}

fn sum_sample_bytes(samples: &[TrainingSample]) -> usize {
    samples.iter().map(|sample| sample.excerpt.len()).sum()
}
