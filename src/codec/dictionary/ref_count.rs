//! A striped reference count for dictionaries.
//!
//! Every compressed write and eviction updates the count. An active dictionary cannot reach zero, so updates go to
//! uncontended stripes. Retirement merges the stripes into one total, which can detect the last release.

use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use crate::util::striped::StripedValue;

/// Keeps the total far from zero until the stripes are merged. A stripe near `-COUNT_BIAS` has been merged.
const COUNT_BIAS: isize = 1 << 61;

pub struct StripedRefCount {
    stripes: StripedValue<AtomicIsize>,
    /// Never increases again after reaching zero.
    total: AtomicIsize,
}

impl StripedRefCount {
    /// Creates a count of 1, which is the reference that an active dictionary holds until it is retired.
    pub fn new() -> Self {
        Self { stripes: StripedValue::default(), total: (COUNT_BIAS + 1).into() }
    }

    /// Moves the stripes into the total. Must be called exactly once, before the initial reference is released.
    pub fn merge_stripes(&self) {
        let stripe_sum: isize = self.stripes.iter().map(|stripe| stripe.swap(-COUNT_BIAS, Relaxed)).sum();
        self.total.fetch_add(stripe_sum - COUNT_BIAS, Relaxed);
    }

    /// Adds a reference. Returns false if the count has already reached zero.
    pub fn increment_count(&self) -> bool {
        self.add_references(1)
    }

    /// Adds `reference_count` references. Returns false if the count has already reached zero.
    pub fn add_references(&self, reference_count: usize) -> bool {
        let delta = reference_count as isize;
        self.add_to_local_stripe(delta) || self.add_to_total(delta).is_ok()
    }

    /// Releases a reference. Returns true if it was the last one.
    pub fn decrement_count(&self) -> bool {
        self.release_references(1)
    }

    /// Releases `reference_count` references. Returns true if they were the last ones.
    pub fn release_references(&self, reference_count: usize) -> bool {
        let delta = reference_count as isize;
        !self.add_to_local_stripe(-delta) && self.add_to_total(-delta) == Ok(delta)
    }

    pub fn is_zero(&self) -> bool {
        self.total.load(Relaxed) == 0
    }

    /// Returns the count, which is approximate during concurrent updates.
    pub fn estimate_count(&self) -> usize {
        let stripe_ref_counts =
            self.stripes.iter().map(|stripe| stripe.load(Relaxed)).filter(|&count| is_stripe_active(count));
        let total = self.total.load(Relaxed);
        (stripe_ref_counts.sum::<isize>() + if total > COUNT_BIAS / 2 { total - COUNT_BIAS } else { total })
            .max(0) as usize
    }

    fn add_to_local_stripe(&self, delta: isize) -> bool {
        is_stripe_active(self.stripes.get_local_stripe().fetch_add(delta, Relaxed))
    }

    fn add_to_total(&self, delta: isize) -> Result<isize, isize> {
        self.total.try_update(Relaxed, Relaxed, |total| (total > 0).then_some(total + delta))
    }
}

fn is_stripe_active(stripe_ref_count: isize) -> bool {
    stripe_ref_count > -COUNT_BIAS / 2
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn concurrent_merge_preserves_count_and_last_release_is_reported_once() {
        for _ in 0..20 {
            let ref_count = StripedRefCount::new();
            thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| {
                        for _ in 0..2000 {
                            assert!(
                                ref_count.increment_count()
                                    && ref_count.increment_count()
                                    && !ref_count.decrement_count()
                            );
                        }
                    });
                }
                ref_count.merge_stripes();
            });
            assert_eq!(ref_count.estimate_count(), 8001);
            assert!((0..8000).all(|_| !ref_count.decrement_count()));
            assert!(ref_count.decrement_count() && ref_count.is_zero() && !ref_count.increment_count());
        }
    }
}
