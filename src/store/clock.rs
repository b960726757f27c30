//! The clock for expiry times.
//!
//! It starts at the Unix time in milliseconds and then advances monotonically, so that a wall clock jump
//! neither expires keys early nor revives expired ones.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use crate::sys::clock::{read_boot_clock_ns, read_wall_clock_ns};

/// The two clocks are not read atomically, so a smaller change of their difference is ignored.
const MIN_JUMP_MS: u64 = 50;

#[derive(Debug)]
pub struct MonotonicClock {
    source: ClockSource,
    /// The wall clock's time minus this clock's time.
    skew_ms: AtomicI64,
}

#[derive(Debug)]
enum ClockSource {
    System { boot_ns: i128 },
    Manual { now_ms: AtomicU64, wall_offset_ms: AtomicI64 },
}

impl MonotonicClock {
    pub fn from_system_time() -> Arc<Self> {
        let boot_ns = read_wall_clock_ns() - read_boot_clock_ns();
        Arc::new(Self { source: ClockSource::System { boot_ns }, skew_ms: 0.into() })
    }

    /// Returns a clock for tests, which changes only through [`advance_time`](Self::advance_time).
    pub fn with_manual_time(unix_ms: u64) -> Arc<Self> {
        Arc::new(Self {
            source: ClockSource::Manual { now_ms: unix_ms.into(), wall_offset_ms: 0.into() },
            skew_ms: 0.into(),
        })
    }

    #[inline]
    pub fn get_time_ms(&self) -> u64 {
        match &self.source {
            ClockSource::System { boot_ns } => (boot_ns + read_boot_clock_ns()) as u64 / 1_000_000,
            ClockSource::Manual { now_ms, .. } => now_ms.load(Relaxed),
        }
    }

    /// Advances a manual clock by `delta_ms`. Panics for the system clock.
    pub fn advance_time(&self, delta_ms: u64) {
        let ClockSource::Manual { now_ms, .. } = &self.source else {
            panic!("advance_time requires a manual clock")
        };
        now_ms.fetch_add(delta_ms, Relaxed);
    }

    /// Simulates a wall clock jump of `delta_ms` on a manual clock. Panics for the system clock.
    pub fn shift_wall_clock(&self, delta_ms: i64) {
        let ClockSource::Manual { wall_offset_ms, .. } = &self.source else {
            panic!("shift_wall_clock requires a manual clock")
        };
        wall_offset_ms.fetch_add(delta_ms, Relaxed);
    }

    /// Converts `time_ms` from this clock to Unix milliseconds.
    pub fn to_unix_ms(&self, time_ms: u64) -> i64 {
        i64::try_from(time_ms).unwrap_or(i64::MAX).saturating_add(self.skew_ms.load(Relaxed))
    }

    pub fn convert_from_unix_ms(&self, unix_ms: i64) -> u64 {
        unix_ms.saturating_sub(self.skew_ms.load(Relaxed)).max(0) as u64
    }

    /// Detects a wall clock jump and updates `skew_ms`, so that conversions to and from Unix time stay correct.
    pub(super) fn update_wall_clock_skew(&self) {
        let skew_ms = match &self.source {
            ClockSource::System { boot_ns } => {
                let read_monotonic_ns = || boot_ns + read_boot_clock_ns();
                let before_ns = read_monotonic_ns();
                let wall_ns = read_wall_clock_ns();
                let after_ns = read_monotonic_ns();
                if after_ns - before_ns > 1_000_000 {
                    return; // This thread was preempted between the readings.
                }
                ((wall_ns - before_ns) / 1_000_000) as i64
            }
            ClockSource::Manual { wall_offset_ms, .. } => wall_offset_ms.load(Relaxed),
        };
        if skew_ms.abs_diff(self.skew_ms.load(Relaxed)) >= MIN_JUMP_MS {
            self.skew_ms.store(skew_ms, Relaxed);
        }
    }
}
