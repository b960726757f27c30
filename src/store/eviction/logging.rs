//! Logs the first eviction, the first write that the policy rejects, and the first denial by the lock quota.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::{info, warn};

use super::EvictionState;

/// Which events were logged under the current policy.
#[derive(Default)]
pub struct LoggedEvents {
    is_eviction_logged: AtomicBool,
    is_rejection_logged: AtomicBool,
    is_lock_denial_logged: AtomicBool,
}

impl LoggedEvents {
    pub fn reset_flags(&self) {
        self.is_eviction_logged.store(false, Relaxed);
        self.is_rejection_logged.store(false, Relaxed);
        self.is_lock_denial_logged.store(false, Relaxed);
    }
}

/// Sets `flag`, and returns true if it was clear. The load keeps later calls from writing to a shared cache line.
#[inline]
fn try_set_flag(flag: &AtomicBool) -> bool {
    !flag.load(Relaxed) && !flag.swap(true, Relaxed)
}

impl EvictionState {
    pub(super) fn log_first_lock_denial(&self) {
        if try_set_flag(&self.logged_events.is_lock_denial_logged) {
            info!(
                maxmemory = self.budget.limit_bytes(),
                "a key that may be a lock exceeds its share of the lock quota (1/8 of 'maxmemory'), and is evictable"
            );
        }
    }

    pub fn log_first_eviction(&self) {
        if try_set_flag(&self.logged_events.is_eviction_logged) {
            let (maxmemory, policy) = (self.budget.limit_bytes(), self.policy());
            info!(maxmemory, %policy, "evicted the first key; INFO counts evictions in evicted_keys");
        }
    }

    /// Logs that a client's write of `requested_bytes` was rejected, if evicting every key would have let it fit.
    #[cold]
    pub fn log_first_rejection(&self, requested_bytes: usize) {
        let policy = self.policy();
        if !policy.can_evict_key(false)
            && requested_bytes <= self.budget.get_max_available_bytes().max(0) as usize
            && try_set_flag(&self.logged_events.is_rejection_logged)
        {
            warn!(
                maxmemory = self.budget.limit_bytes(),
                "rejecting writes with OOM: 'maxmemory-policy' {policy} protects the keys that fill the memory. \
                 Delete keys, raise 'maxmemory', or set the policy to allkeys-lru to evict any key"
            );
        }
    }
}
