//! The data API: a thread's access to the store while it holds its worker context.
//!
//! A command calls [`reserve_for_command`](super::reserve_for_command) if it writes,
//! [`lock_keys`](StoreGuard::lock_keys) if it has several keys, then its reads and writes, and finally
//! [`unlock_keys`](StoreGuard::unlock_keys), which also commits its changes to the effect log.

mod busy;
mod capacity;
mod collections;
mod command_memory;
mod databases;
mod disk_values;
mod element_compression;
mod encoding;
mod isolation;
mod keys;
mod listener;
mod metadata;
mod pending_changes;
mod record_writer;
mod scan_log;
mod streams;
mod string_edit;
mod strings;
mod worker_context;

use std::mem;

use arrayvec::ArrayVec;
use parking_lot::FairMutexGuard;

pub use busy::{BusyGuard, hand_off_runtime};
pub use capacity::{CREDIT_BYTES, MAX_SMALL_RESERVATION_BYTES, MemoryPurpose};
pub use collections::CollectionView;
pub(super) use encoding::MAX_INLINE_FRAME_BYTES;
pub use encoding::MAX_INLINE_VALUE_BYTES;
pub use keys::{KeyInfo, ValueLayout};
pub use listener::KeyChangeListener;
pub use metadata::MAX_METADATA_BYTES;
pub use pending_changes::PendingChanges;
pub(super) use record_writer::RecordWriter;
pub(super) use scan_log::{ChangeLog, KeyFilter, KeyScans};
pub use strings::{ExpiryUpdate, StringRef};
pub(super) use worker_context::{OpenSegments, SnapshotHook, WorkerContext};

use super::Store;
use super::raw::{HashedKey, ShardLocks};
use command_memory::AtomicState;
use worker_context::WorkerState;

pub struct StoreGuard<'s> {
    pub(super) locks: ShardLocks<'s>,
    pub(super) writer: RecordWriter<'s>,
    context_index: usize,
    /// The guards of all other contexts and of `Store::all_workers_mutex`.
    all_workers_lock: Option<(Vec<FairMutexGuard<'s, WorkerState>>, FairMutexGuard<'s, ()>)>,
    atomic_state: AtomicState,
}

impl<'s> StoreGuard<'s> {
    pub(super) fn new(store: &'s Store, context_index: usize) -> Self {
        Self::from_guard(store, context_index, store.worker_contexts[context_index].state.lock())
    }

    pub(super) fn from_guard(
        store: &'s Store,
        context_index: usize,
        state: FairMutexGuard<'s, WorkerState>,
    ) -> Self {
        let mut writer = RecordWriter::new(store, state, &store.worker_contexts[context_index].counters);
        let locks = ShardLocks::new(&store.index, mem::take(&mut writer.state.locked_shards));
        Self { locks, writer, context_index, all_workers_lock: None, atomic_state: AtomicState::NotStarted }
    }

    /// Returns a restricted guard. It uses a background context's index, because no command runs there while the
    /// store is busy.
    pub(super) fn new_restricted(store: &'s Store) -> Self {
        let context = &store.restricted_context;
        let writer = RecordWriter::new(store, context.state.lock(), &context.counters);
        Self {
            locks: ShardLocks::new_restricted(&store.index),
            writer,
            context_index: store.count_worker_contexts() - 1,
            all_workers_lock: None,
            atomic_state: AtomicState::NotStarted,
        }
    }

    /// Returns true if another thread has locked all workers and marked the store as busy. No key may be accessed, and
    /// no memory can be reclaimed.
    #[inline]
    pub fn is_restricted(&self) -> bool {
        self.locks.is_restricted()
    }

    #[inline]
    pub fn store(&self) -> &'s Store {
        self.writer.store
    }

    /// Returns the index of the locked context. It is exclusive to this guard, so it can select single-writer counters.
    #[inline]
    pub fn context_index(&self) -> usize {
        self.context_index
    }

    /// Returns the time that commands see. It is constant between calls to [`refresh_time`](Self::refresh_time).
    #[inline]
    pub fn get_time_ms(&self) -> u64 {
        self.writer.now_ms
    }

    #[inline]
    pub fn refresh_time(&mut self) {
        self.writer.now_ms = self.store().clock.get_time_ms();
    }

    /// Sets the client ID that is reported with subsequent changes.
    pub fn set_client_id(&mut self, client_id: u64) {
        self.writer.client_id = client_id;
    }

    /// Sets whether subsequent lookups raise a key's frequency and reset its idle time.
    pub fn set_touches_keys(&mut self, touches_keys: bool) {
        self.writer.touches_keys = touches_keys;
    }

    /// Sets whether subsequent lookups count as hits and misses.
    #[inline]
    pub fn set_read_mode(&mut self, is_reading: bool) {
        self.writer.is_reading = is_reading;
    }

    #[inline]
    pub fn hash_key<'k>(&self, database: u8, key_bytes: &'k [u8]) -> HashedKey<'k> {
        self.store().index.hash_key(self.store().get_physical_database(database), key_bytes)
    }

    /// Returns `key` in `database`, without hashing it again.
    #[inline]
    pub fn map_key_to_database<'k>(&self, database: u8, key: HashedKey<'k>) -> HashedKey<'k> {
        key.with_database(self.store().get_physical_database(database))
    }

    /// Prefetches the index entry of `key` into the CPU cache.
    #[inline]
    pub fn prefetch_index_entry(&self, key: HashedKey) {
        self.store().index.prefetch_entry(key);
    }

    /// Prefetches the index entries of `keys` and then their records, so that the cache misses overlap.
    #[inline(always)]
    pub fn prefetch_key_batch<'k>(&self, keys: impl Iterator<Item = HashedKey<'k>> + Clone) {
        keys.clone().for_each(|key| self.prefetch_index_entry(key));
        keys.for_each(|key| self.locks.prefetch_record(key));
    }

    /// Like [`prefetch_key_batch`](Self::prefetch_key_batch), for any number of keys. It stops after 16 batches,
    /// because more would displace the first from the CPU cache.
    pub fn prefetch_keys<'k>(&self, keys: impl Iterator<Item = HashedKey<'k>>) {
        const PREFETCH_BATCH_KEYS: usize = 64;
        let mut keys = keys.take(16 * PREFETCH_BATCH_KEYS).peekable();
        while keys.peek().is_some() {
            let batch: ArrayVec<HashedKey, PREFETCH_BATCH_KEYS> =
                keys.by_ref().take(PREFETCH_BATCH_KEYS).collect();
            self.prefetch_key_batch(batch.iter().copied());
        }
    }

    /// Locks the shards of `keys` in ascending order. A single key is locked on first access, as is any key while
    /// [all workers are locked](Self::lock_all_workers).
    pub fn lock_keys(&mut self, keys: &[HashedKey]) {
        self.locks.lock_keys(keys.iter().copied());
    }

    /// Ends a command. First commits its pending changes to the [listener](KeyChangeListener::commit_changes), which
    /// appends them to the effect log while the keys are still locked. Then unlocks its shards, releases its memory
    /// reservation, and drops the values that it removed.
    #[inline(always)]
    pub fn unlock_keys(&mut self) {
        if self.has_pending_changes() {
            self.commit_pending_changes();
        }
        self.locks.unlock_shards();
        self.writer.has_changed_key = false;
        self.writer.release_command_memory();
        if !self.writer.state.pending_drops.is_empty() {
            self.store().eviction.free_objects_lazily(&mut self.writer.state.pending_drops);
        }
    }

    pub fn rng(&mut self) -> &mut fastrand::Rng {
        &mut self.writer.state.rng
    }

    /// Resets the counters that [`Store::get_operation_stats`] reports.
    pub fn reset_operation_stats(&mut self) {
        self.lock_all_workers();
        for context in &self.store().worker_contexts {
            for counter in context.counters.operations.to_array() {
                counter.reset_value();
            }
        }
    }
}

impl Drop for StoreGuard<'_> {
    fn drop(&mut self) {
        self.unlock_keys();
        self.writer.state.locked_shards = self.locks.take_locked_shard_set();
    }
}
