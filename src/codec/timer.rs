//! Counts and times codec operations, sampling the small ones to keep the overhead low.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::memory::KIB;

/// For values of at least this size, the cost of reading the clock is negligible.
const MIN_ALWAYS_TIMED_BYTES: usize = 4 * KIB;
/// One in this many small operations is timed. It is prime to avoid aliasing with periodic traffic.
const SAMPLING_STRIDE: u32 = 61;
/// A small operation that takes longer was preempted, so its duration is clamped to this.
const MAX_SMALL_OPERATION_TIME: Duration = Duration::from_micros(100);

#[derive(Debug, Default)]
pub struct OperationTimer {
    operation_count: AtomicU64,
    elapsed_ns: AtomicU64,
}

impl OperationTimer {
    /// Runs, counts and times `operation` on a value of `len` bytes.
    pub fn measure_operation<T>(&self, value_len: usize, operation: impl FnOnce() -> T) -> T {
        let is_small = value_len < MIN_ALWAYS_TIMED_BYTES;
        let previous_count = self.operation_count.fetch_add(1, Relaxed);
        let start_time =
            (!is_small || previous_count.is_multiple_of(SAMPLING_STRIDE.into())).then(Instant::now);
        let result = operation();
        if let Some(elapsed) = start_time.map(|start_time| start_time.elapsed()) {
            self.add_time(if is_small {
                elapsed.min(MAX_SMALL_OPERATION_TIME) * SAMPLING_STRIDE
            } else {
                elapsed
            });
        }
        result
    }

    fn add_time(&self, elapsed: Duration) {
        self.elapsed_ns.fetch_add(elapsed.as_nanos() as u64, Relaxed);
    }

    /// Returns the total operation count and elapsed time of `timers`.
    pub fn sum_timers<'a>(timers: impl Iterator<Item = &'a Self>) -> (u64, Duration) {
        timers.fold((0, Duration::ZERO), |(operation_count, elapsed), timer| {
            (
                operation_count + timer.operation_count.load(Relaxed),
                elapsed + Duration::from_nanos(timer.elapsed_ns.load(Relaxed)),
            )
        })
    }
}

#[derive(Debug, Default)]
pub struct CodecTimers {
    pub compression: OperationTimer,
    pub decompression: OperationTimer,
}
