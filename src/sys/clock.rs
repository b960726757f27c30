//! The clocks that `std::time` does not expose.

use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

/// A reading of the coarse monotonic clock, which is a plain memory read that the kernel updates at each tick.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CoarseTime(Timespec);

impl CoarseTime {
    pub const ZERO: Self = Self(Timespec { tv_sec: 0, tv_nsec: 0 });

    #[inline(always)]
    pub fn now() -> Self {
        Self(clock_gettime(ClockId::MonotonicCoarse))
    }

    /// Returns the duration of one tick.
    pub fn get_resolution() -> Duration {
        clock_getres(ClockId::MonotonicCoarse).try_into().unwrap_or(Duration::MAX)
    }

    /// Returns the time since an unspecified origin.
    #[inline]
    pub fn to_duration(self) -> Duration {
        self.0.try_into().unwrap_or_default()
    }
}

/// Returns the Unix time, which can jump.
#[inline]
pub fn read_wall_clock_ns() -> i128 {
    read_clock_ns(ClockId::Realtime)
}

/// Returns the monotonic time since boot. Unlike `Instant`, it includes time spent suspended.
#[inline]
pub fn read_boot_clock_ns() -> i128 {
    read_clock_ns(ClockId::Boottime)
}

/// Returns the CPU time of the calling thread.
pub fn read_thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[inline]
fn read_clock_ns(clock: ClockId) -> i128 {
    let time = clock_gettime(clock);
    i128::from(time.tv_sec) * 1_000_000_000 + i128::from(time.tv_nsec)
}
