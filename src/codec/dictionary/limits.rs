//! Memory quotas and sampling intervals for dictionary training, derived from the memory limit.

use super::schedule::SamplingIntervals;
use crate::memory::{KIB, MIB, Quota};

#[derive(Clone, Copy, Debug)]
pub struct TrainingLimits {
    memory_limit_bytes: usize,
}

impl TrainingLimits {
    pub fn new(memory_limit_bytes: usize) -> Self {
        Self { memory_limit_bytes }
    }

    /// Returns the quota for all dictionaries and their tables, including retired ones.
    pub fn get_max_dictionary_bytes(self) -> usize {
        Quota::Dictionaries.compute_bytes(self.memory_limit_bytes)
    }

    /// Returns the quota for all samples. With more samples, more strings reach the minimum support.
    pub fn get_max_sample_bytes(self) -> usize {
        Quota::DictionarySamples.compute_bytes(self.memory_limit_bytes)
    }

    /// Returns the maximum raw bytes to re-encode in order to free one retired dictionary.
    pub fn get_max_reencoded_bytes(self) -> usize {
        self.memory_limit_bytes / 16
    }

    /// Returns the maximum number of value classes, including the default class.
    pub fn get_max_class_count(self) -> usize {
        (self.memory_limit_bytes / (8 * MIB) + 3).min(16) + 1
    }

    /// Returns the length of an epoch in raw bytes of traffic. Traffic statistics are halved after each epoch.
    pub fn get_epoch_bytes(self) -> u64 {
        self.memory_limit_bytes as u64 / 4
    }

    /// Returns the training intervals. The first window is short to produce a dictionary early; later ones fill a pool.
    pub fn get_training_intervals(self) -> SamplingIntervals {
        SamplingIntervals {
            initial_window_bytes: 256 * KIB as u64,
            max_window_bytes: (self.memory_limit_bytes / 16).clamp(4 * MIB, 32 * MIB) as u64,
            max_backoff_bytes: 4 * self.memory_limit_bytes as u64,
        }
    }

    /// Returns the class discovery intervals. The backoff is short because discovery is cheap and new data depends on it.
    pub fn get_discovery_intervals(self) -> SamplingIntervals {
        SamplingIntervals {
            initial_window_bytes: 32 * KIB as u64,
            max_window_bytes: MIB as u64,
            max_backoff_bytes: (self.memory_limit_bytes / 32).clamp(MIB, 16 * MIB) as u64,
        }
    }
}
