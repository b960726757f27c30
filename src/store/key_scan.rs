//! Lists a database's keys as they were at one point in time, while other clients change them.
//!
//! A scan starts between two commands. From then on, a thread that creates or removes a matching key ahead of
//! the scan's cursor logs that, under the key's shard lock. The scan skips the former and adds the latter.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::keyspace::{ChangeLog, KeyFilter, StoreGuard};
use super::{Store, ValueType};

/// A flush restarts a scan. After this many restarts it runs in one step, so that it always terminates.
const MAX_RESTART_COUNT: u32 = 3;

pub struct KeyScan {
    database: u8,
    start_cursor: u64,
    max_key_count: usize,
    filter: Arc<KeyFilter>,
    restart_count: u32,
    attempt: Option<ScanAttempt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanProgress {
    Pending,
    /// The database was flushed. The caller must discard the keys that it has received.
    Restarted,
    Finished {
        next_cursor: u64,
    },
    /// The change log exceeded the client buffer hard limit.
    OutOfMemory,
}

/// One attempt of a scan, which lasts until it finishes or restarts. Dropping it unregisters `log`.
struct ScanAttempt {
    store: Arc<Store>,
    log: Arc<ChangeLog>,
    remaining_key_count: usize,
}

impl KeyScan {
    /// Creates a scan that returns the keys of `database` that match `filter`.
    pub fn new(database: u8, filter: impl Fn(&[u8], ValueType) -> bool + Send + Sync + 'static) -> Self {
        let filter = Arc::new(filter);
        Self { database, start_cursor: 0, max_key_count: usize::MAX, filter, restart_count: 0, attempt: None }
    }

    /// Limits the scan to about `max_key_count` keys from `start_cursor` on.
    pub fn with_range(self, start_cursor: u64, max_key_count: usize) -> Self {
        Self { start_cursor, max_key_count, ..self }
    }

    /// Examines about `step_key_count` more keys, and passes the matches to `visit`. No shard may be locked.
    pub fn run_step(
        &mut self,
        store: &mut StoreGuard,
        step_key_count: usize,
        mut visit: impl FnMut(&[u8]),
    ) -> ScanProgress {
        // `StoreGuard::scan_keys` is atomic by itself, and stops no other worker.
        if self.max_key_count <= step_key_count || self.restart_count >= MAX_RESTART_COUNT {
            let next_cursor =
                store.scan_keys(self.database, self.start_cursor, self.max_key_count, |key, value_type| {
                    if (self.filter)(key, value_type) {
                        visit(key);
                    }
                });
            return ScanProgress::Finished { next_cursor };
        }
        let mut attempt =
            self.attempt.take().unwrap_or_else(|| store.run_exclusively(|store| self.start_attempt(store)));
        if attempt.log.is_flushed.load(Relaxed) {
            self.restart_count += 1;
            return ScanProgress::Restarted;
        }
        let progress = attempt.run_step(store, step_key_count, visit);
        self.attempt = (progress == ScanProgress::Pending).then_some(attempt);
        progress
    }

    fn start_attempt(&self, store: &StoreGuard) -> ScanAttempt {
        let shared_store = store.store();
        let log = Arc::new(ChangeLog::new(store, self.database, Arc::clone(&self.filter), self.start_cursor));
        shared_store.key_scans.update_logs(|logs| logs.push(Arc::clone(&log)));
        ScanAttempt { store: shared_store.to_arc(), log, remaining_key_count: self.max_key_count }
    }
}

impl ScanAttempt {
    fn run_step(
        &mut self,
        store: &mut StoreGuard,
        step_key_count: usize,
        mut visit: impl FnMut(&[u8]),
    ) -> ScanProgress {
        let log = &self.log;
        let key_count = step_key_count.min(self.remaining_key_count);
        self.remaining_key_count -= key_count;
        let next_cursor =
            store.scan_and_lock(log.physical_database, log.cursor.load(Relaxed), key_count, |record| {
                if log.matches_record(record) && !log.changes.lock().remove_created_key(record.get_key()) {
                    visit(record.get_key());
                }
            });
        let end_cursor = if next_cursor == 0 { u64::MAX } else { next_cursor };
        log.cursor.store(end_cursor, Relaxed);
        store.unlock_keys();

        let mut changes = log.changes.lock();
        if changes.is_overflowed {
            return ScanProgress::OutOfMemory;
        }
        let is_finished = next_cursor == 0 || self.remaining_key_count == 0;
        let removed_keys = if is_finished { std::mem::take(&mut changes.removed_keys) } else { Vec::new() };
        drop(changes);
        let mut unread_bytes = &removed_keys[..];
        while let Some((key_len_bytes, rest)) = unread_bytes.split_first_chunk() {
            let key;
            (key, unread_bytes) = rest.split_at(u16::from_le_bytes(*key_len_bytes).into());
            if self.store.index.get_scan_cursor(self.store.index.hash_key(log.physical_database, key))
                < end_cursor
            {
                visit(key);
            }
        }
        if is_finished { ScanProgress::Finished { next_cursor } } else { ScanProgress::Pending }
    }
}

impl Drop for ScanAttempt {
    fn drop(&mut self) {
        self.store.key_scans.update_logs(|logs| logs.retain(|log| !Arc::ptr_eq(log, &self.log)));
    }
}
