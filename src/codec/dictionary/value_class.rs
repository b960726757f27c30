//! A class of similar values: its profile, its dictionary and its traffic statistics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::EncoderDictionary;
use super::profile::NgramProfile;
use super::samples::{MIN_POOL_SAMPLES, SamplePool, SamplingPurpose};
use super::schedule::{SamplingIntervals, SamplingPhase, SamplingSchedule, TrafficTotals};
use crate::memory::MemoryBudget;
use crate::util::striped::StripedValue;

/// A value class as stored in one registry snapshot.
#[derive(Clone)]
pub struct ValueClass {
    /// `None` for the default class.
    pub(super) profile: Option<Arc<NgramProfile>>,
    /// `None` until a candidate dictionary is accepted.
    pub encoder_dictionary: Option<Arc<EncoderDictionary>>,
    /// Shared by all snapshots, so its address also identifies the class.
    pub(super) history: Arc<TrafficHistory>,
}

impl ValueClass {
    pub(super) fn new(profile: Option<NgramProfile>, budget: &Arc<MemoryBudget>) -> Self {
        let history = TrafficHistory {
            totals: StripedValue::default(),
            sampling: SamplingState::new(budget, SamplingPurpose::Training),
            epoch_stats: Mutex::default(),
        };
        Self { profile: profile.map(Arc::new), encoder_dictionary: None, history: Arc::new(history) }
    }

    pub(super) fn is_same_class(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.history, &other.history)
    }
}

pub struct TrafficHistory {
    /// Value count, raw bytes and stored bytes.
    totals: StripedValue<[AtomicU64; 3]>,
    pub sampling: SamplingState,
    epoch_stats: Mutex<EpochStats>,
}

#[derive(Default)]
struct EpochStats {
    /// The cumulative raw bytes at the start of the epoch.
    epoch_start_bytes: u64,
    /// Raw bytes of the earlier epochs, halved at the end of each.
    decayed_bytes: f64,
}

impl TrafficHistory {
    pub fn record_value(&self, key_hash: u64, raw_value: &[u8], stored_len: usize) {
        for (total, increment) in self.totals.get_local_stripe().iter().zip([1, raw_value.len(), stored_len])
        {
            total.fetch_add(increment as u64, Relaxed);
        }
        self.sampling.pool.sample_value(key_hash, raw_value);
    }

    pub fn sum_traffic(&self) -> TrafficTotals {
        let [value_count, raw_bytes, stored_bytes] = std::array::from_fn(|field_index| {
            self.totals.iter().map(|totals| totals[field_index].load(Relaxed)).sum()
        });
        TrafficTotals { value_count, raw_bytes, stored_bytes }
    }

    /// Returns the raw bytes of traffic in the current epoch.
    pub fn get_epoch_bytes(&self) -> u64 {
        let epoch_stats = self.epoch_stats.lock();
        self.sum_traffic().raw_bytes - epoch_stats.epoch_start_bytes
    }

    /// Returns the exponentially decayed raw bytes of traffic, which determine the class's memory quota.
    pub fn get_recent_bytes(&self) -> f64 {
        let decayed_bytes = self.epoch_stats.lock().decayed_bytes;
        decayed_bytes + self.get_epoch_bytes() as f64
    }

    /// Reassigns to this class `traffic_bytes` that were counted under `source` before this class was discovered.
    pub fn transfer_traffic(&self, traffic_bytes: f64, source: &Self) {
        source.epoch_stats.lock().decayed_bytes -= traffic_bytes;
        self.epoch_stats.lock().decayed_bytes += traffic_bytes;
    }

    pub fn end_epoch(&self) {
        let decayed_bytes = self.get_recent_bytes() / 2.0;
        *self.epoch_stats.lock() =
            EpochStats { epoch_start_bytes: self.sum_traffic().raw_bytes, decayed_bytes };
    }
}

/// A sample pool and its schedule. Workers access only the pool.
pub struct SamplingState {
    pub pool: SamplePool,
    pub schedule: Mutex<SamplingSchedule>,
}

impl SamplingState {
    pub fn new(budget: &Arc<MemoryBudget>, purpose: SamplingPurpose) -> Self {
        Self { pool: SamplePool::new(budget, purpose), schedule: Mutex::default() }
    }

    pub fn update_phase(&self, totals: TrafficTotals, intervals: SamplingIntervals) -> SamplingPhase {
        self.schedule.lock().update_phase(totals, intervals, || self.pool.len() >= MIN_POOL_SAMPLES * 3 / 4)
    }

    /// Discards the samples and stops sampling until there is new traffic.
    pub fn suspend_sampling(&self, totals: TrafficTotals) {
        self.pool.stop_sampling();
        self.schedule.lock().reset_rounds(totals);
    }
}
