//! Schedules sampling and backoff for one value class.
//!
//! A *round* samples a window of traffic and then trains on it. If the candidate is accepted, the next round starts
//! immediately. If it is rejected, an exponential backoff follows, which ends early if the traffic drifts.

use std::ops::Sub;

/// Sampling windows and backoff intervals grow by this factor.
const GROWTH_FACTOR: u64 = 4;
/// Traffic has drifted when its compression ratio or mean value length changes by more than this factor.
const DRIFT_FACTOR: f64 = 1.12;

/// Cumulative traffic counters of one value class.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrafficTotals {
    pub value_count: u64,
    pub raw_bytes: u64,
    pub stored_bytes: u64,
}

impl TrafficTotals {
    pub fn compute_ratio(self) -> f64 {
        self.raw_bytes as f64 / self.stored_bytes as f64
    }

    fn compute_mean_len(self) -> f64 {
        self.raw_bytes as f64 / self.value_count as f64
    }

    fn has_drifted_from(self, baseline: Self) -> bool {
        let has_drifted = |metric: fn(Self) -> f64| {
            !(1.0 / DRIFT_FACTOR..=DRIFT_FACTOR).contains(&(metric(self) / metric(baseline)))
        };
        has_drifted(Self::compute_ratio) || has_drifted(Self::compute_mean_len)
    }
}

impl Sub for TrafficTotals {
    type Output = Self;

    fn sub(self, previous_totals: Self) -> Self {
        Self {
            value_count: self.value_count - previous_totals.value_count,
            raw_bytes: self.raw_bytes - previous_totals.raw_bytes,
            stored_bytes: self.stored_bytes - previous_totals.stored_bytes,
        }
    }
}

/// Interval lengths, in raw bytes of traffic.
#[derive(Clone, Copy, Debug)]
pub struct SamplingIntervals {
    pub initial_window_bytes: u64,
    pub max_window_bytes: u64,
    pub max_backoff_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SamplingPhase {
    Sampling,
    /// The window is complete. The caller trains on the samples, then calls [`SamplingSchedule::finish_round`].
    TrainingDue,
    Backoff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrainingOutcome {
    Accepted,
    Rejected,
    /// Training was skipped for lack of memory, which does not count as a rejection.
    OutOfMemory,
}

#[derive(Debug, Default)]
pub struct SamplingSchedule {
    /// The totals at the start of the round or, during backoff, of the drift detection window.
    window_start_totals: TrafficTotals,
    round_count: u32,
    /// The number of consecutive rejected candidates.
    rejection_count: u32,
    backoff: Option<SamplingBackoff>,
}

#[derive(Debug)]
struct SamplingBackoff {
    end_raw_bytes: u64,
    baseline: TrafficTotals,
}

impl SamplingSchedule {
    /// Advances the schedule to `totals` and returns the phase. While `has_enough_samples` returns false, the round
    /// is extended to at most [`GROWTH_FACTOR`] times the maximum window.
    pub fn update_phase(
        &mut self,
        totals: TrafficTotals,
        intervals: SamplingIntervals,
        has_enough_samples: impl FnOnce() -> bool,
    ) -> SamplingPhase {
        let window_traffic = totals - self.window_start_totals;
        let window_bytes = self.get_window_bytes(intervals);
        let Some(backoff) = &self.backoff else {
            let is_due = window_traffic.raw_bytes >= window_bytes
                && (has_enough_samples()
                    || window_traffic.raw_bytes >= GROWTH_FACTOR * intervals.max_window_bytes);
            return if is_due { SamplingPhase::TrainingDue } else { SamplingPhase::Sampling };
        };
        if totals.raw_bytes >= backoff.end_raw_bytes
            || window_traffic.raw_bytes >= window_bytes && window_traffic.has_drifted_from(backoff.baseline)
        {
            self.window_start_totals = totals;
            self.backoff = None;
            return SamplingPhase::Sampling;
        }
        if window_traffic.raw_bytes >= window_bytes {
            self.window_start_totals = totals;
        }
        SamplingPhase::Backoff
    }

    pub fn finish_round(
        &mut self,
        outcome: TrainingOutcome,
        totals: TrafficTotals,
        intervals: SamplingIntervals,
    ) {
        match outcome {
            TrainingOutcome::Accepted => self.rejection_count = 0,
            TrainingOutcome::Rejected => self.rejection_count = self.rejection_count.saturating_add(1),
            TrainingOutcome::OutOfMemory => {}
        }
        let backoff_bytes = scale_interval(
            self.get_window_bytes(intervals),
            self.rejection_count,
            intervals.max_backoff_bytes,
        );
        self.backoff = (outcome != TrainingOutcome::Accepted).then(|| SamplingBackoff {
            end_raw_bytes: totals.raw_bytes + backoff_bytes,
            baseline: totals - self.window_start_totals,
        });
        self.round_count = self.round_count.saturating_add(1);
        self.window_start_totals = totals;
    }

    /// Resets the schedule, so that the next value starts a round with the initial window.
    pub fn reset_rounds(&mut self, totals: TrafficTotals) {
        *self = Self {
            window_start_totals: totals,
            round_count: 0,
            rejection_count: 0,
            backoff: Some(SamplingBackoff { end_raw_bytes: totals.raw_bytes + 1, baseline: totals }),
        };
    }

    fn get_window_bytes(&self, intervals: SamplingIntervals) -> u64 {
        scale_interval(intervals.initial_window_bytes, self.round_count, intervals.max_window_bytes)
    }
}

fn scale_interval(initial_bytes: u64, exponent: u32, max_bytes: u64) -> u64 {
    initial_bytes.saturating_mul(GROWTH_FACTOR.saturating_pow(exponent)).min(max_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVALS: SamplingIntervals =
        SamplingIntervals { initial_window_bytes: 100, max_window_bytes: 400, max_backoff_bytes: 10_000 };

    /// Simulates `value_count` values of 100 bytes, and returns the value counts at which training was due.
    fn simulate_rounds(
        value_count: u64,
        outcome: TrainingOutcome,
        get_stored_len: impl Fn(u64) -> u64,
    ) -> Vec<u64> {
        let mut schedule = SamplingSchedule::default();
        let mut totals = TrafficTotals::default();
        let mut is_due = |value_count_so_far| {
            totals = TrafficTotals {
                value_count: value_count_so_far,
                raw_bytes: value_count_so_far * 100,
                stored_bytes: totals.stored_bytes + get_stored_len(value_count_so_far),
            };
            let is_training_due =
                schedule.update_phase(totals, INTERVALS, || true) == SamplingPhase::TrainingDue;
            if is_training_due {
                schedule.finish_round(outcome, totals, INTERVALS);
            }
            is_training_due
        };
        (1..=value_count).filter(|value_count_so_far| is_due(*value_count_so_far)).collect()
    }

    #[test]
    fn accepted_rounds_run_consecutively_with_growing_windows() {
        assert_eq!(simulate_rounds(14, TrainingOutcome::Accepted, |_| 25), [1, 5, 9, 13]);
    }

    #[test]
    fn rejected_rounds_back_off_exponentially() {
        assert_eq!(simulate_rounds(300, TrainingOutcome::Rejected, |_| 25), [1, 9, 77, 181, 285]);
    }

    #[test]
    fn ratio_drift_ends_backoff() {
        assert_eq!(
            simulate_rounds(180, TrainingOutcome::Rejected, |value_count| if value_count <= 101 {
                25
            } else {
                40
            }),
            [1, 9, 77, 109]
        );
    }
}
