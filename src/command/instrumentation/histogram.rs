//! The distribution of one command's durations, for LATENCY HISTOGRAM and INFO latencystats.
//!
//! Each power of two of microseconds, from 1/16 µs to about a minute, is divided into four buckets.

use std::time::Duration;

const BUCKETS_PER_DOUBLING: usize = 4;
pub const BUCKET_COUNT: usize = 30 * BUCKETS_PER_DOUBLING;
/// Bucket bounds are whole numbers of this unit.
const TICKS_PER_MICROSECOND: u64 = 64;

/// Returns the index of the first bucket whose upper bound is at least `duration_ns`, or of the last bucket.
pub fn get_bucket_index(duration_ns: u64) -> usize {
    let ticks = duration_ns.saturating_mul(TICKS_PER_MICROSECOND).div_ceil(1000).max(5) - 1;
    let doubling_count = ticks.ilog2() as usize - 2;
    let bucket_index = doubling_count * BUCKETS_PER_DOUBLING + (ticks >> doubling_count) as usize % 4;
    bucket_index.min(BUCKET_COUNT - 1)
}

fn get_upper_bound_ticks(bucket_index: usize) -> u64 {
    (5 + (bucket_index % BUCKETS_PER_DOUBLING) as u64) << (bucket_index / BUCKETS_PER_DOUBLING)
}

pub struct CommandHistogram {
    pub call_count: u64,
    /// The timed calls up to and including each bucket. The last is not zero.
    cumulative_counts: [u64; BUCKET_COUNT],
}

impl CommandHistogram {
    /// Returns `None` if no call was timed. `call_count` includes the calls since the last sample.
    pub fn from_bucket_counts(call_count: u64, mut bucket_counts: [u64; BUCKET_COUNT]) -> Option<Self> {
        let mut timed_count = 0;
        for bucket_count in &mut bucket_counts {
            timed_count += *bucket_count;
            *bucket_count = timed_count;
        }
        (timed_count > 0).then_some(Self { call_count, cumulative_counts: bucket_counts })
    }

    /// Returns the upper bound of the bucket in which `fraction` of the calls have completed.
    pub fn get_percentile(&self, fraction: f64) -> Duration {
        let rank = self.cumulative_counts[BUCKET_COUNT - 1] as f64 * fraction;
        let bucket_index = self.cumulative_counts.partition_point(|&count| (count as f64) < rank);
        Duration::from_nanos(get_upper_bound_ticks(bucket_index) * 1000 / TICKS_PER_MICROSECOND)
    }

    /// Returns each power of two of microseconds at which the cumulative call count grows, with that count.
    pub fn list_cumulative_counts(&self) -> Vec<(u64, u64)> {
        let timed_count = u128::from(self.cumulative_counts[BUCKET_COUNT - 1]);
        let mut counts: Vec<_> = (0..BUCKET_COUNT)
            .map(|index| (get_upper_bound_ticks(index), u128::from(self.cumulative_counts[index])))
            .filter(|&(ticks, count)| ticks.is_power_of_two() && ticks >= TICKS_PER_MICROSECOND && count > 0)
            .map(|(ticks, count)| {
                (ticks / TICKS_PER_MICROSECOND, (count * u128::from(self.call_count) / timed_count) as u64)
            })
            .collect();
        counts.dedup_by_key(|&mut (_, count)| count);
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duration_is_in_first_bucket_whose_bound_covers_it() {
        for duration_ns in (0..20_000).chain([1_000_000, 1_024_000, 1_024_001, 60_000_000_000]) {
            let covers_duration = |index: &usize| get_upper_bound_ticks(*index) * 1000 >= duration_ns * 64;
            assert_eq!(Some(get_bucket_index(duration_ns)), (0..BUCKET_COUNT).find(covers_duration));
        }
        assert_eq!(get_bucket_index(u64::MAX), BUCKET_COUNT - 1);
    }

    #[test]
    fn counts_are_cumulative_and_scaled_to_all_calls() {
        let mut bucket_counts = [0; BUCKET_COUNT];
        for (duration_ns, count) in [(200, 60), (900, 38), (30_000, 2)] {
            bucket_counts[get_bucket_index(duration_ns)] = count;
        }
        let histogram = CommandHistogram::from_bucket_counts(150, bucket_counts).unwrap();
        assert_eq!(histogram.list_cumulative_counts(), [(1, 147), (32, 150)]);
        assert_eq!([0.5, 0.99].map(|fraction| histogram.get_percentile(fraction).as_nanos()), [218, 32_000]);
    }
}
