//! Per-thread stripes of a value, so that many threads can write without contending for one cache line.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

const MAX_STRIPE_COUNT: usize = 32;

/// The number of stripes in each [`StripedValue`], a power of two.
static STRIPE_COUNT: LazyLock<usize> = LazyLock::new(|| {
    std::thread::available_parallelism().map_or(1, usize::from).next_power_of_two().min(MAX_STRIPE_COUNT)
});
static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static THREAD_STRIPE_INDEX: usize = THREAD_COUNT.fetch_add(1, Relaxed) % *STRIPE_COUNT;
}

/// Approximately one `T` per core. Threads may share a stripe, so `T` must be thread-safe.
#[derive(Debug)]
pub struct StripedValue<T>(Box<[CachePadded<T>]>);

impl<T: Default> Default for StripedValue<T> {
    fn default() -> Self {
        Self((0..*STRIPE_COUNT).map(|_| CachePadded::default()).collect())
    }
}

impl<T> StripedValue<T> {
    /// Returns the calling thread's stripe.
    #[inline]
    pub fn get_local_stripe(&self) -> &T {
        &self.0[THREAD_STRIPE_INDEX.with(|stripe_index| *stripe_index)]
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|stripe| &**stripe)
    }
}
