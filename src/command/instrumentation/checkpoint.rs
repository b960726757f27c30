//! Detects slow calls among the commands that are not timed individually.
//!
//! The coarse clock is a plain memory read that the kernel updates at each timer tick. It is read after every
//! command, and the precise clock only if it has changed. A command that lasts a tick or more always changes it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::sys::clock::CoarseTime;

thread_local! {
    /// The coarse and the precise time at this thread's last checkpoint.
    static COARSE_TIME: Cell<CoarseTime> = const { Cell::new(CoarseTime::ZERO) };
    static PRECISE_TIME: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Returns the resolution of the coarse clock, which is the shortest duration that is always detected.
pub fn get_resolution() -> Duration {
    CoarseTime::get_resolution()
}

/// Excludes the time before `now` from the next command.
#[inline]
pub fn set_checkpoint(now: Instant) {
    COARSE_TIME.set(CoarseTime::now());
    PRECISE_TIME.set(Some(now));
}

/// If the coarse clock has ticked since the last checkpoint, sets a new one and returns the time between
/// the two. That is the time of the last command, plus less than a tick for the untimed commands before it.
#[inline(always)]
pub fn advance_checkpoint() -> Option<Duration> {
    if CoarseTime::now() == COARSE_TIME.get() { None } else { replace_checkpoint() }
}

#[cold]
fn replace_checkpoint() -> Option<Duration> {
    let (previous_time, now) = (PRECISE_TIME.get(), Instant::now());
    set_checkpoint(now);
    previous_time.map(|previous_time| now - previous_time)
}
