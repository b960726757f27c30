//! Logs the keys that writers create or remove ahead of the cursor of a point-in-time key scan.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ahash::AHashSet;
use parking_lot::{Mutex, RwLock};

use super::StoreGuard;
use super::databases::is_record_visible;
use crate::memory::{MemoryCategory, MemoryCharge};
use crate::store::raw::{HashedKey, LockedRecord};
use crate::store::{Store, ValueType};

/// The allocation of a key in `created_keys`, and its entry in a table that has just doubled.
const CREATED_KEY_OVERHEAD_BYTES: usize = 56;

pub type KeyFilter = dyn Fn(&[u8], ValueType) -> bool + Send + Sync;

/// The logs of all running scans.
#[derive(Default)]
pub struct KeyScans {
    is_active: AtomicBool,
    logs: RwLock<Vec<Arc<ChangeLog>>>,
}

pub struct ChangeLog {
    pub physical_database: u8,
    started_at_ms: u64,
    filter: Arc<KeyFilter>,
    /// The scan's cursor. It advances past a key only while that key's shard is locked.
    pub cursor: AtomicU64,
    pub is_flushed: AtomicBool,
    pub changes: Mutex<LoggedChanges>,
}

pub struct LoggedChanges {
    /// Keys that exist now and were created after the scan started.
    created_keys: AHashSet<Box<[u8]>>,
    created_bytes: usize,
    /// Keys that existed when the scan started, each after its 16-bit length. An entry is smaller than the record
    /// that it replaces, so eviction still frees memory.
    pub removed_keys: Vec<u8>,
    pub is_overflowed: bool,
    charge: MemoryCharge,
}

impl KeyScans {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    /// Logs that `key` was created. Must follow the creation of `record`, under the same shard lock.
    #[cold]
    pub fn log_creation(&self, store: &Store, key: HashedKey, record: LockedRecord) {
        self.update_changes(store, key, record, |changes| {
            changes.created_bytes += key.bytes().len() + CREATED_KEY_OVERHEAD_BYTES;
            changes.created_keys.insert(key.bytes().into());
        });
    }

    /// Logs that `key` is removed. Must precede the removal of `record`, under the same shard lock.
    #[cold]
    pub fn log_removal(&self, store: &Store, key: HashedKey, record: LockedRecord) {
        self.update_changes(store, key, record, |changes| {
            if !changes.remove_created_key(key.bytes()) {
                changes.removed_keys.extend((key.bytes().len() as u16).to_le_bytes());
                changes.removed_keys.extend_from_slice(key.bytes());
            }
        });
    }

    pub fn log_flush(&self, physical_database: u8) {
        for log in self.logs.read().iter().filter(|log| log.physical_database == physical_database) {
            log.is_flushed.store(true, Relaxed);
        }
    }

    fn update_changes(
        &self,
        store: &Store,
        key: HashedKey,
        record: LockedRecord,
        update: impl Fn(&mut LoggedChanges),
    ) {
        let key_cursor = store.index.get_scan_cursor(key);
        for log in self.logs.read().iter() {
            if log.physical_database == key.get_physical_database()
                && key_cursor >= log.cursor.load(Relaxed)
                && log.matches_record(record)
                && let changes = &mut *log.changes.lock()
                && !changes.is_overflowed
            {
                update(changes);
                changes.charge.set_size(changes.created_bytes + changes.removed_keys.capacity());
                changes.is_overflowed =
                    changes.charge.size_bytes() > store.budget.get_client_buffer_hard_limit();
            }
        }
    }

    pub fn update_logs(&self, update: impl FnOnce(&mut Vec<Arc<ChangeLog>>)) {
        let mut logs = self.logs.write();
        update(&mut logs);
        self.is_active.store(!logs.is_empty(), Relaxed);
    }
}

impl ChangeLog {
    /// Creates the log for a scan of `database` that starts now, at `start_cursor`.
    pub fn new(store: &StoreGuard, database: u8, filter: Arc<KeyFilter>, start_cursor: u64) -> Self {
        Self {
            physical_database: store.get_physical_database(database),
            started_at_ms: store.get_time_ms(),
            filter,
            cursor: start_cursor.into(),
            is_flushed: false.into(),
            changes: Mutex::new(LoggedChanges {
                created_keys: AHashSet::new(),
                created_bytes: 0,
                removed_keys: Vec::new(),
                is_overflowed: false,
                charge: store.store().budget.charge_bytes(MemoryCategory::ClientBuffers, 0),
            }),
        }
    }

    pub fn matches_record(&self, record: LockedRecord) -> bool {
        (self.filter)(record.get_key(), record.get_value_type())
            && is_record_visible(record, self.started_at_ms)
    }
}

impl LoggedChanges {
    /// Removes `key` from `created_keys`. Returns true if it was created after the scan started.
    pub fn remove_created_key(&mut self, key: &[u8]) -> bool {
        let is_created = self.created_keys.remove(key);
        if is_created {
            self.created_bytes -= key.len() + CREATED_KEY_OVERHEAD_BYTES;
        }
        is_created
    }
}
