//! Counts the changes to keys that clients WATCH.
//!
//! The cost of a change is independent of the number of watchers. Keys are identified by a keyed 64-bit
//! hash; a collision can only cause a spurious transaction retry.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use ahash::RandomState;
use dashmap::DashMap;

use super::KeyEventDispatcher;
use crate::store::{KeyChange, ListenerGuard};

#[derive(Default)]
pub struct WatchTable {
    keys: DashMap<u64, WatchedKey, RandomState>,
    /// The number of [`KeyWatch`]es. At 0, changes reported for other listeners skip the map.
    watch_count: AtomicUsize,
}

struct WatchedKey {
    database: u8,
    key: Box<[u8]>,
    watcher_count: usize,
    change_count: AtomicU64,
}

/// One client's watch on one key. It ends when dropped.
pub struct KeyWatch {
    events: Arc<KeyEventDispatcher>,
    key_hash: u64,
    was_present: bool,
    change_count: u64,
    _listener_guard: ListenerGuard,
}

impl WatchTable {
    fn hash_key(&self, database: u8, key: &[u8]) -> u64 {
        self.keys.hasher().hash_one((database, key))
    }

    #[inline]
    pub(super) fn handle_key_change(&self, database: u8, key: &[u8], change: KeyChange) {
        if self.watch_count.load(Relaxed) > 0
            && !matches!(
                change,
                KeyChange::Missed | KeyChange::DeletedAbsent | KeyChange::StreamStateUpdated { .. }
            )
            && let Some(watched_key) = self.keys.get(&self.hash_key(database, key))
        {
            watched_key.change_count.fetch_add(1, Relaxed);
        }
    }

    /// Counts a change for each watched key of the two databases that exists in either.
    pub(super) fn handle_database_swap(
        &self,
        first_database: u8,
        second_database: u8,
        mut key_exists: impl FnMut(u8, &[u8]) -> bool,
    ) {
        if first_database == second_database {
            return;
        }
        for watched_key in self
            .keys
            .iter()
            .filter(|watched_key| [first_database, second_database].contains(&watched_key.database))
        {
            if key_exists(first_database, &watched_key.key) || key_exists(second_database, &watched_key.key) {
                watched_key.change_count.fetch_add(1, Relaxed);
            }
        }
    }
}

impl KeyWatch {
    /// Starts watching `key`, which must be locked so that `is_present` stays accurate until this returns.
    pub fn new(events: &Arc<KeyEventDispatcher>, database: u8, key: &[u8], is_present: bool) -> Self {
        let watches = &events.watches;
        let key_hash = watches.hash_key(database, key);
        watches.watch_count.fetch_add(1, Relaxed);
        let mut watched_key = watches.keys.entry(key_hash).or_insert_with(|| WatchedKey {
            database,
            key: key.into(),
            watcher_count: 0,
            change_count: 0.into(),
        });
        watched_key.watcher_count += 1;
        Self {
            events: Arc::clone(events),
            key_hash,
            was_present: is_present,
            change_count: watched_key.change_count.load(Relaxed),
            _listener_guard: events.listener_count.register_listener(),
        }
    }

    /// Returns true if the key has not changed. A flush emits no per-key events, so `is_present` detects it.
    pub fn is_unchanged(&self, is_present: bool) -> bool {
        let watches = &self.events.watches;
        is_present == self.was_present
            && watches
                .keys
                .get(&self.key_hash)
                .is_some_and(|watched_key| watched_key.change_count.load(Relaxed) == self.change_count)
    }
}

impl Drop for KeyWatch {
    fn drop(&mut self) {
        let watches = &self.events.watches;
        watches.keys.remove_if_mut(&self.key_hash, |_, watched_key| {
            watched_key.watcher_count -= 1;
            watched_key.watcher_count == 0
        });
        // Unused map capacity is not charged to the budget, so release it after the last watch.
        if watches.watch_count.fetch_sub(1, Relaxed) == 1 && watches.keys.capacity() > 4096 {
            watches.keys.shrink_to_fit();
        }
    }
}
