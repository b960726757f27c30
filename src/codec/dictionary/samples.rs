//! Uniform sampling of distinct values in bounded memory (bottom-k sampling).
//!
//! A pool keeps the values with the lowest hashes, so the sample does not depend on order or repetition.
//! Once the pool is full, a single comparison rejects almost every value.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ahash::RandomState;
use parking_lot::Mutex;

use crate::memory::{KIB, MemoryBudget, MemoryCategory, MemoryCharge};

/// More samples hardly improve a dictionary.
pub const MAX_POOL_BYTES: usize = 2048 * KIB;
/// Long values are truncated so that a pool can hold this many samples.
pub const MIN_POOL_SAMPLES: usize = 32;

/// Enough to discover a class that makes up 1/20 of the unclassified traffic.
const DISCOVERY_SAMPLE_COUNT: usize = 256;
const HOLDOUT_DIVISOR: u64 = 4;
/// The map entry plus allocator rounding.
const SAMPLE_OVERHEAD_BYTES: usize = 64;
/// Duplicate detection hashes only this many bytes at each end of a value.
const HASHED_END_BYTES: usize = 2 * KIB;
const HASHER: RandomState = RandomState::with_seeds(0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344);

/// Returns at most `max_end_bytes` from each end of `value`, where boilerplate is most common.
fn get_head_and_tail(value: &[u8], max_end_bytes: usize) -> [&[u8]; 2] {
    let (head, rest) = value.split_at(value.len().min(max_end_bytes));
    [head, &rest[rest.len().saturating_sub(max_end_bytes)..]]
}

struct ValueSample {
    excerpt: Box<[u8]>,
    value_len: usize,
    /// The hash of the key that stored the value.
    key_hash: u64,
}

impl ValueSample {
    fn get_memory_bytes(&self) -> usize {
        self.excerpt.len() + SAMPLE_OVERHEAD_BYTES
    }
}

/// A sample that a dictionary is trained on.
#[derive(Clone, Copy)]
pub struct TrainingSample<'a> {
    pub excerpt: &'a [u8],
    /// The samples of one key, such as a string's versions or a collection's elements, count as one value. Otherwise
    /// its secrets would look common.
    pub key_hash: u64,
}

/// Samples in random order.
pub struct SampleSet {
    samples_by_hash: BTreeMap<u64, ValueSample>,
    charge: MemoryCharge,
}

impl SampleSet {
    fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self { samples_by_hash: BTreeMap::new(), charge: budget.charge_bytes(MemoryCategory::Compression, 0) }
    }

    pub fn list_excerpts(&self) -> Vec<&[u8]> {
        self.samples_by_hash.values().map(|sample| &*sample.excerpt).collect()
    }

    /// Splits the samples into a training set and a holdout set of about 1/4. The split depends only on the content
    /// hash, so no dictionary, old or new, is evaluated on a value that it was trained on.
    ///
    /// The training samples of each key are adjacent.
    pub fn split_holdout(&self) -> (Vec<TrainingSample<'_>>, Vec<&[u8]>) {
        let mut training_samples = Vec::new();
        let mut holdout_samples = Vec::new();
        for (hash, sample) in &self.samples_by_hash {
            if hash.is_multiple_of(HOLDOUT_DIVISOR) {
                holdout_samples.push(&*sample.excerpt);
            } else {
                training_samples.push(TrainingSample { excerpt: &sample.excerpt, key_hash: sample.key_hash });
            }
        }
        training_samples.sort_by_key(|sample| sample.key_hash);
        (training_samples, holdout_samples)
    }

    /// Moves the samples that match `predicate` into a new set.
    pub fn extract_matching_samples(&mut self, predicate: impl Fn(&[u8]) -> bool) -> Self {
        let mut extracted_samples = Self::new(self.charge.budget());
        for (hash, sample) in self.samples_by_hash.extract_if(.., |_, sample| predicate(&sample.excerpt)) {
            self.charge.set_size(self.charge.size_bytes() - sample.get_memory_bytes());
            extracted_samples.insert(hash, sample);
        }
        extracted_samples
    }

    pub fn len(&self) -> usize {
        self.samples_by_hash.len()
    }

    pub fn compute_mean_value_len(&self) -> usize {
        self.samples_by_hash.values().map(|sample| sample.value_len).sum::<usize>() / self.len().max(1)
    }

    fn get_memory_bytes(&self) -> usize {
        self.charge.size_bytes()
    }

    fn insert(&mut self, hash: u64, sample: ValueSample) {
        self.charge.set_size(self.charge.size_bytes() + sample.get_memory_bytes());
        self.samples_by_hash.insert(hash, sample);
    }

    fn remove_highest_hash(&mut self) -> Option<u64> {
        let (hash, sample) = self.samples_by_hash.pop_last()?;
        self.charge.set_size(self.charge.size_bytes() - sample.get_memory_bytes());
        Some(hash)
    }
}

/// Determines how a pool weights values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SamplingPurpose {
    /// Every value is sampled with the same probability.
    Training,
    /// The probability is proportional to the value's length, so that many short values do not hide a class of long ones.
    Discovery,
}

pub struct SamplePool {
    purpose: SamplingPurpose,
    /// Only values with a lower hash are sampled; zero while sampling is stopped. Written with `state` locked.
    hash_threshold: AtomicU64,
    state: Mutex<SamplePoolState>,
}

struct SamplePoolState {
    samples: SampleSet,
    max_bytes: usize,
}

impl SamplePool {
    /// Creates a pool with sampling stopped.
    pub fn new(budget: &Arc<MemoryBudget>, purpose: SamplingPurpose) -> Self {
        let state = SamplePoolState { samples: SampleSet::new(budget), max_bytes: 0 };
        Self { purpose, hash_threshold: 0.into(), state: state.into() }
    }

    /// Adds `value` if its hash is below the threshold. Skips it instead of blocking if the pool is locked.
    pub fn sample_value(&self, key_hash: u64, value: &[u8]) {
        if !self.is_sampling() {
            return;
        }
        let mut hash = HASHER.hash_one(get_head_and_tail(value, HASHED_END_BYTES));
        if self.purpose == SamplingPurpose::Discovery {
            hash =
                hash / value.len().max(1) as u64 / HOLDOUT_DIVISOR * HOLDOUT_DIVISOR + hash % HOLDOUT_DIVISOR;
        }
        let is_below_threshold = || hash < self.hash_threshold.load(Relaxed);
        if is_below_threshold()
            && let Some(mut state) = self.state.try_lock()
            && is_below_threshold()
            && !state.samples.samples_by_hash.contains_key(&hash)
        {
            let max_end_bytes =
                ((state.max_bytes / MIN_POOL_SAMPLES).saturating_sub(SAMPLE_OVERHEAD_BYTES) / 2).max(KIB);
            state.samples.insert(
                hash,
                ValueSample {
                    excerpt: get_head_and_tail(value, max_end_bytes).concat().into(),
                    value_len: value.len(),
                    key_hash,
                },
            );
            self.evict_excess_samples(&mut state);
        }
    }

    pub fn is_sampling(&self) -> bool {
        self.hash_threshold.load(Relaxed) > 0
    }

    pub fn len(&self) -> usize {
        self.state.lock().samples.len()
    }

    /// Starts accepting samples, up to `max_bytes` in total.
    pub fn start_sampling(&self, max_bytes: usize) {
        let mut state = self.state.lock();
        state.max_bytes = max_bytes;
        self.hash_threshold.store(u64::MAX, Relaxed);
    }

    pub fn set_max_bytes(&self, max_bytes: usize) {
        let mut state = self.state.lock();
        state.max_bytes = max_bytes;
        self.evict_excess_samples(&mut state);
    }

    /// Stops accepting samples and returns those collected.
    pub fn stop_sampling(&self) -> SampleSet {
        let mut state = self.state.lock();
        self.hash_threshold.store(0, Relaxed);
        let empty_set = SampleSet::new(state.samples.charge.budget());
        mem::replace(&mut state.samples, empty_set)
    }

    fn evict_excess_samples(&self, state: &mut SamplePoolState) {
        let max_sample_count =
            if self.purpose == SamplingPurpose::Discovery { DISCOVERY_SAMPLE_COUNT } else { usize::MAX };
        while (state.samples.get_memory_bytes() > state.max_bytes || state.samples.len() > max_sample_count)
            && let Some(hash) = state.samples.remove_highest_hash()
        {
            self.hash_threshold.store(hash.max(1), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::MIB;

    fn collect_samples(budget: &Arc<MemoryBudget>, numbers: impl Iterator<Item = u32>) -> SampleSet {
        let pool = SamplePool::new(budget, SamplingPurpose::Training);
        pool.start_sampling(16 * KIB);
        numbers.for_each(|number| pool.sample_value(number.into(), format!("{number:05}").as_bytes()));
        pool.stop_sampling()
    }

    #[test]
    fn sample_is_independent_of_order_and_repetition() {
        let budget = MemoryBudget::new(MIB);
        let samples = collect_samples(&budget, 0..10_000);
        assert_eq!(
            samples.list_excerpts(),
            collect_samples(&budget, (0..10_000).rev().chain(0..5000).chain([7; 9000])).list_excerpts()
        );
        let lower_half_count =
            samples.list_excerpts().iter().filter(|sample| **sample < b"05000".as_slice()).count();
        assert!((0.4..0.6).contains(&(lower_half_count as f64 / samples.list_excerpts().len() as f64)));
    }

    #[test]
    fn holdout_value_never_enters_training_set() {
        let budget = MemoryBudget::new(MIB);
        let (first_samples, second_samples) =
            (collect_samples(&budget, 0..200), collect_samples(&budget, 100..300));
        let ((_, holdout_samples), (training_samples, _)) =
            (first_samples.split_holdout(), second_samples.split_holdout());
        assert!(holdout_samples.len() > 25);
        assert!(
            holdout_samples
                .iter()
                .all(|excerpt| training_samples.iter().all(|sample| sample.excerpt != *excerpt))
        );
    }

    #[test]
    fn samples_are_bounded_and_charged() {
        let budget = MemoryBudget::new(MIB);
        let mut samples = collect_samples(&budget, 0..10_000);
        let charged_bytes = budget.sum_charged_bytes();
        assert!((15 * KIB..=16 * KIB).contains(&charged_bytes));
        let odd_samples = samples.extract_matching_samples(|sample| sample[4] % 2 == 1);
        assert_eq!(odd_samples.get_memory_bytes() + samples.get_memory_bytes(), charged_bytes);
        drop((odd_samples, samples));
        assert_eq!(budget.sum_charged_bytes(), 0);
    }
}
