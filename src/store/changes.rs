//! The kinds of key change, and the count of their active listeners.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyChange {
    Created,
    Updated,
    /// A stream changed, but not its entries. As in Redis, that is replicated, but is no modification for WATCH and
    /// client-side caching.
    StreamStateUpdated {
        wakes_readers: bool,
    },
    Deleted,
    /// A delete found no key. Nothing changed, but a cache fill that started earlier is now stale.
    DeletedAbsent,
    Expired,
    Evicted,
    /// Some fields of a hash expired. The key is deleted if no field remains.
    FieldsExpired {
        is_key_deleted: bool,
    },
    /// A read found no key.
    Missed,
}

/// The number of active change subscribers. While it is zero, a change costs one predictable branch.
#[derive(Clone, Debug, Default)]
pub struct ListenerCount(Arc<AtomicUsize>);

impl ListenerCount {
    /// Enables change reports for every command that locks a key after this call, until the guard is dropped.
    pub fn register_listener(&self) -> ListenerGuard {
        self.0.fetch_add(1, Relaxed);
        ListenerGuard(self.clone())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.load(Relaxed) == 0
    }
}

#[derive(Debug)]
pub struct ListenerGuard(ListenerCount);

impl Drop for ListenerGuard {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
