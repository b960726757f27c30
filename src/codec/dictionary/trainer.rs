//! Background training: discovers value classes, trains their dictionaries and distributes memory among them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::EncoderDictionary;
use super::evaluation::HoldoutEvaluation;
use super::limits::TrainingLimits;
use super::profile::NgramProfile;
use super::registry::{DictionaryRegistry, RESERVED_SLOT_COUNT, RegistrySnapshot};
use super::samples::{MAX_POOL_BYTES, SampleSet};
use super::schedule::{SamplingPhase, TrainingOutcome};
use super::value_class::{SamplingState, ValueClass};
use crate::codec::formats::FrameEncoding;
use crate::memory::{KIB, MemoryCategory};
use crate::sys::clock::read_thread_cpu_time;

/// The minimum number of similar samples that form a class.
const MIN_CLUSTER_SAMPLES: usize = 12;
/// The minimum fraction of recent traffic that a new class must account for.
const MIN_TRAFFIC_FRACTION: f64 = 0.005;
/// The minimum quota of a dictionary, regardless of its class's traffic.
const MIN_DICTIONARY_QUOTA_BYTES: usize = 80 * KIB;

#[derive(Default)]
pub struct DictionaryTrainer {
    step_lock: Mutex<()>,
    training_count: AtomicU64,
    adopted_count: AtomicU64,
    cpu_time_ns: AtomicU64,
}

impl DictionaryTrainer {
    /// Runs the work that is due. Returns true if that included class discovery or training.
    pub fn run_step(
        &self,
        registry: &DictionaryRegistry,
        reserve_memory: &mut dyn FnMut(usize) -> bool,
    ) -> bool {
        let Some(_step_guard) = self.step_lock.try_lock() else { return false };
        let limits = TrainingLimits::new(registry.budget.limit_bytes());
        let mut step = TrainingStep { trainer: self, registry, limits, reserve_memory };
        step.evict_stale_classes();
        let has_run_discovery = step.discover_classes();
        let has_retrained = step.retrain_due_classes();
        step.distribute_sample_memory();
        has_run_discovery || has_retrained
    }

    pub fn training_count(&self) -> u64 {
        self.training_count.load(Relaxed)
    }

    pub fn adopted_count(&self) -> u64 {
        self.adopted_count.load(Relaxed)
    }

    pub fn get_cpu_time(&self) -> Duration {
        Duration::from_nanos(self.cpu_time_ns.load(Relaxed))
    }

    fn measure_cpu_time<T>(&self, operation: impl FnOnce() -> T) -> T {
        let start_time = read_thread_cpu_time();
        let result = operation();
        self.cpu_time_ns.fetch_add((read_thread_cpu_time() - start_time).as_nanos() as u64, Relaxed);
        result
    }
}

struct TrainingStep<'a> {
    trainer: &'a DictionaryTrainer,
    registry: &'a DictionaryRegistry,
    limits: TrainingLimits,
    reserve_memory: &'a mut dyn FnMut(usize) -> bool,
}

impl TrainingStep<'_> {
    /// Removes classes that had no traffic in the last epoch, or that exceed the quotas after the limit was lowered.
    fn evict_stale_classes(&self) {
        let snapshot = self.registry.load_snapshot();
        let active_bytes: usize =
            snapshot.iter_encoder_dictionaries().map(EncoderDictionary::get_total_memory_bytes).sum();
        if snapshot.classes.len() > self.limits.get_max_class_count()
            || active_bytes > self.limits.get_max_dictionary_bytes()
        {
            self.registry
                .remove_class(find_least_used_class(&snapshot).unwrap_or(snapshot.get_default_class()));
        }
        if snapshot.classes.iter().map(|class| class.history.get_epoch_bytes()).sum::<u64>()
            < self.limits.get_epoch_bytes()
        {
            return;
        }
        if snapshot.get_default_class().history.get_epoch_bytes() == 0 {
            snapshot.discovery_sampling.suspend_sampling(snapshot.get_default_class().history.sum_traffic());
        }
        for class in &snapshot.classes {
            if class.history.get_epoch_bytes() == 0 {
                class.history.sampling.suspend_sampling(class.history.sum_traffic());
                // Its stored values may still be recompressed, so keep the class unless the registry is half full.
                let is_half_full = self.registry.load_snapshot().is_half_full(self.limits);
                let has_enough_dependent_bytes = |encoder: &EncoderDictionary| {
                    encoder.dictionary.estimate_dependent_bytes() > encoder.get_total_memory_bytes()
                };
                if is_half_full
                    || !class.encoder_dictionary.as_deref().is_some_and(has_enough_dependent_bytes)
                {
                    self.registry.remove_class(class);
                }
            }
            class.history.end_epoch();
        }
    }

    /// Clusters the unclassified samples into new classes. Returns false if discovery is not due.
    fn discover_classes(&mut self) -> bool {
        let snapshot = self.registry.load_snapshot();
        let default_class = snapshot.get_default_class();
        let intervals = self.limits.get_discovery_intervals();
        let totals = default_class.history.sum_traffic();
        if snapshot.discovery_sampling.update_phase(totals, intervals) != SamplingPhase::TrainingDue {
            return false;
        }
        let mut unclassified_samples = snapshot.discovery_sampling.pool.stop_sampling();
        let bytes_per_sample = default_class.history.get_recent_bytes() / unclassified_samples.len() as f64;
        let mut has_new_class = false;
        while let Some(profile) = self.trainer.measure_cpu_time(|| {
            NgramProfile::from_largest_cluster(&unclassified_samples.list_excerpts(), MIN_CLUSTER_SAMPLES)
        }) {
            let member_samples =
                unclassified_samples.extract_matching_samples(|sample| profile.matches_value(sample));
            let traffic_bytes = member_samples.len() as f64 * bytes_per_sample;
            if !self.try_admit_class(traffic_bytes) {
                break;
            }
            let class = ValueClass::new(Some(profile), &self.registry.budget);
            class.history.transfer_traffic(traffic_bytes, &default_class.history);
            self.registry.add_class(class.clone(), default_class);
            self.train_class(&class, member_samples);
            has_new_class = true;
        }
        if has_new_class {
            // The new classes change the unclassified traffic, so its samples and schedules are stale.
            default_class.history.sampling.suspend_sampling(default_class.history.sum_traffic());
            snapshot.discovery_sampling.suspend_sampling(default_class.history.sum_traffic());
        } else {
            snapshot.discovery_sampling.schedule.lock().finish_round(
                TrainingOutcome::Rejected,
                totals,
                intervals,
            );
        }
        true
    }

    /// Returns true if a new class with `traffic_bytes` can be added. Evicts classes with under 1/3 of that if needed.
    fn try_admit_class(&self, traffic_bytes: f64) -> bool {
        if traffic_bytes < MIN_TRAFFIC_FRACTION * sum_recent_bytes(&self.registry.load_snapshot()) {
            return false;
        }
        loop {
            let snapshot = self.registry.load_snapshot();
            let fits_quota = snapshot.get_memory_bytes() + MIN_DICTIONARY_QUOTA_BYTES
                <= self.limits.get_max_dictionary_bytes();
            if fits_quota && snapshot.classes.len() < self.limits.get_max_class_count() {
                return true;
            }
            match find_least_used_class(&snapshot) {
                Some(class) if 3.0 * class.history.get_recent_bytes() < traffic_bytes => {
                    self.registry.remove_class(class)
                }
                _ => return false,
            }
        }
    }

    /// Trains each class whose sampling window is complete. Returns true if there was one.
    fn retrain_due_classes(&mut self) -> bool {
        let intervals = self.limits.get_training_intervals();
        let mut has_trained = false;
        for class in &self.registry.load_snapshot().classes {
            let sampling_state = &class.history.sampling;
            if sampling_state.update_phase(class.history.sum_traffic(), intervals)
                == SamplingPhase::TrainingDue
            {
                let result = self.train_class(class, sampling_state.pool.stop_sampling());
                sampling_state.schedule.lock().finish_round(result, class.history.sum_traffic(), intervals);
                has_trained = true;
            }
        }
        has_trained
    }

    fn train_class(&mut self, class: &ValueClass, mut samples: SampleSet) -> TrainingOutcome {
        let snapshot = self.registry.load_snapshot();
        let Some(quota_bytes) = self.compute_dictionary_quota(class, &snapshot) else {
            return TrainingOutcome::OutOfMemory;
        };
        // If the class also matches unrelated values, narrow it to its largest cluster. The rest become unclassified.
        let narrowed_profile = class.profile.as_ref().and_then(|_| {
            self.trainer.measure_cpu_time(|| {
                NgramProfile::from_largest_cluster(&samples.list_excerpts(), MIN_CLUSTER_SAMPLES)
            })
        });
        if let Some(profile) = &narrowed_profile {
            samples = samples.extract_matching_samples(|sample| profile.matches_value(sample));
        }
        let Some(evaluation) = HoldoutEvaluation::plan_evaluation(&samples, quota_bytes) else {
            return TrainingOutcome::Rejected;
        };
        if !(self.reserve_memory)(evaluation.estimate_transient_bytes()) {
            return TrainingOutcome::OutOfMemory;
        }
        let _transient_charge = self
            .registry
            .budget
            .charge_bytes(MemoryCategory::Transient, evaluation.estimate_transient_bytes());
        self.trainer.training_count.fetch_add(1, Relaxed);
        let current_encoding =
            snapshot.select_dictionary(class).map_or(FrameEncoding::Zstd, EncoderDictionary::as_encoding);
        let accepted_candidate =
            self.trainer.measure_cpu_time(|| evaluation.evaluate_candidate(current_encoding));
        if !accepted_candidate
            .is_some_and(|candidate| self.registry.install_dictionary(class, candidate, narrowed_profile))
        {
            return TrainingOutcome::Rejected;
        }
        self.trainer.adopted_count.fetch_add(1, Relaxed);
        TrainingOutcome::Accepted
    }

    /// Returns the memory quota for the next dictionary of `class`, including tables, or `None` if too little is free.
    fn compute_dictionary_quota(&self, class: &ValueClass, snapshot: &RegistrySnapshot) -> Option<usize> {
        let max_bytes = self.limits.get_max_dictionary_bytes();
        let total_weight =
            snapshot.classes.iter().map(|class| self.compute_class_weight(class, snapshot)).sum();
        let weighted_quota_bytes = compute_weighted_quota(
            max_bytes * 3 / 4,
            self.compute_class_weight(class, snapshot),
            total_weight,
        )
        .max(MIN_DICTIONARY_QUOTA_BYTES);
        let Some(encoder) = &class.encoder_dictionary else {
            return Some(weighted_quota_bytes.min(max_bytes.saturating_sub(snapshot.get_memory_bytes())))
                .filter(|quota_bytes| *quota_bytes >= MIN_DICTIONARY_QUOTA_BYTES);
        };
        // Retired dictionaries can stay referenced for long, so reserve 1/8 for the first dictionaries of new classes.
        let free_bytes = (max_bytes - max_bytes / 8 + encoder.get_memory_bytes())
            .saturating_sub(snapshot.get_memory_bytes());
        let min_replacement_bytes =
            encoder.get_total_memory_bytes().min(weighted_quota_bytes).max(MIN_DICTIONARY_QUOTA_BYTES);
        (free_bytes >= min_replacement_bytes && snapshot.count_free_slots() > RESERVED_SLOT_COUNT)
            .then_some(weighted_quota_bytes.min(free_bytes))
    }

    /// Starts every pool that is not in backoff, and divides the sample quota among them by weight.
    fn distribute_sample_memory(&self) {
        let snapshot = self.registry.load_snapshot();
        let discovery_pool = (
            &*snapshot.discovery_sampling,
            snapshot.get_default_class(),
            self.limits.get_discovery_intervals(),
        );
        let training_pools = snapshot
            .classes
            .iter()
            .map(|class| (&class.history.sampling, class, self.limits.get_training_intervals()));
        let weighted_pools: Vec<(&SamplingState, f64)> = (training_pools.chain([discovery_pool]))
            .filter(|(sampling_state, class, intervals)| {
                sampling_state.update_phase(class.history.sum_traffic(), *intervals) != SamplingPhase::Backoff
            })
            .map(|(sampling_state, class, _)| (sampling_state, self.compute_class_weight(class, &snapshot)))
            .collect();
        let total_weight = weighted_pools.iter().map(|(_, weight)| weight).sum();
        for (SamplingState { pool, .. }, weight) in weighted_pools {
            let pool_quota_bytes =
                compute_weighted_quota(self.limits.get_max_sample_bytes(), weight, total_weight)
                    .min(MAX_POOL_BYTES);
            if pool.is_sampling() {
                pool.set_max_bytes(pool_quota_bytes)
            } else {
                pool.start_sampling(pool_quota_bytes)
            }
        }
    }

    /// Returns the recent traffic of `class`, plus a base weight that prevents starvation of rare classes.
    fn compute_class_weight(&self, class: &ValueClass, snapshot: &RegistrySnapshot) -> f64 {
        class.history.get_recent_bytes()
            + sum_recent_bytes(snapshot) / self.limits.get_max_class_count() as f64
            + 1.0
    }
}

fn sum_recent_bytes(snapshot: &RegistrySnapshot) -> f64 {
    snapshot.classes.iter().map(|class| class.history.get_recent_bytes()).sum()
}

/// Returns the class with the least recent traffic, excluding the default class.
fn find_least_used_class(snapshot: &RegistrySnapshot) -> Option<&ValueClass> {
    snapshot.classes[1..].iter().min_by_key(|class| class.history.get_recent_bytes() as u64)
}

fn compute_weighted_quota(total_bytes: usize, weight: f64, total_weight: f64) -> usize {
    (total_bytes as f64 * (weight / total_weight).min(1.0)) as usize
}
