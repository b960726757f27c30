//! Assigns sequence numbers to effects, and appends them to the queue of each subscriber.
//!
//! An effect on a key is appended under the key's shard lock, and so is an export of that key. The stream therefore
//! has them in their true order. The log's mutex is taken after shard locks, and no shard is locked under it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::libraries::encode_library_change;
use super::queue::{BacklogLimits, BacklogOverflowError, EffectBatch, EffectQueue, KeyFilter, QueueSignals};
use super::record::{DatabaseKey, EffectHeader, EffectType, encode_field_expiry, split_delta};
use crate::memory::{MIB, MemoryBudget, Quota};
use crate::store::{
    KeyChange, LibraryChange, ListenerCount, ListenerGuard, MonotonicClock, PendingChanges, Store, StoreGuard,
};

/// A key up to this size is logged as its value, which a subscriber can apply even if it has evicted the key.
const MAX_FULL_VALUE_BYTES: usize = 512;
/// Bounds the exports of one batch whose values are on disk, and so take almost no memory in the queue.
const MAX_STALE_EXPORTS_PER_BATCH: usize = 4096;

pub struct EffectLog {
    budget: Arc<MemoryBudget>,
    clock: Arc<MonotonicClock>,
    listener_count: ListenerCount,
    has_subscribers: AtomicBool,
    state: CachePadded<Mutex<LogState>>,
}

#[derive(Default)]
struct LogState {
    last_sequence: u64,
    /// The number of running transactions and scripts. Concurrent ones form one atomic group.
    open_group_count: usize,
    queues: Vec<EffectQueue>,
}

impl LogState {
    /// Takes the next sequence number, and calls `push` for each queue that receives `key`, or for all if it is `None`.
    fn append_effect(
        &mut self,
        effect_type: EffectType,
        database: u8,
        key: Option<&[u8]>,
        limits: BacklogLimits,
        mut push: impl FnMut(&mut EffectQueue, EffectHeader),
    ) {
        self.last_sequence += 1;
        let header = EffectHeader { effect_type, database, sequence: self.last_sequence };
        for queue in self.queues.iter_mut().filter(|queue| key.is_none_or(|key| queue.accepts_key(key))) {
            if self.open_group_count > 0 {
                queue.begin_group(header.sequence);
            }
            push(queue, header);
            queue.finish_append(limits);
        }
    }

    fn end_group(&mut self, limits: BacklogLimits) {
        self.open_group_count -= 1;
        if self.open_group_count == 0 {
            for queue in &mut self.queues {
                queue.end_group(self.last_sequence);
                queue.finish_append(limits);
            }
        }
    }
}

impl EffectLog {
    pub fn new(
        budget: &Arc<MemoryBudget>,
        clock: &Arc<MonotonicClock>,
        listener_count: ListenerCount,
    ) -> Arc<Self> {
        Arc::new(Self {
            budget: Arc::clone(budget),
            clock: Arc::clone(clock),
            listener_count,
            has_subscribers: AtomicBool::new(false),
            state: CachePadded::default(),
        })
    }

    #[inline]
    pub fn has_subscribers(&self) -> bool {
        self.has_subscribers.load(Relaxed)
    }

    /// Returns the sequence number of the latest effect. It advances only while there are subscribers.
    pub fn get_last_sequence(&self) -> u64 {
        self.state.lock().last_sequence
    }

    /// Returns the size above which a change is logged as the key's value, not as a delta.
    pub fn get_max_delta_bytes(&self) -> usize {
        (self.budget.get_quota_bytes(Quota::EffectQueue) / 16).min(64 * MIB)
    }

    /// Subscribes to the effects of every command that locks a key after this call.
    pub fn subscribe(self: &Arc<Self>, store: &Store, filter: Option<KeyFilter>) -> Subscription {
        let mut state = self.state.lock();
        let queue = EffectQueue::new(store, filter, state.last_sequence);
        let signals = Arc::clone(&queue.signals);
        state.queues.push(queue);
        self.has_subscribers.store(true, Relaxed);
        Subscription {
            log: Arc::clone(self),
            signals,
            _listener_guard: self.listener_count.register_listener(),
        }
    }

    /// Makes all effects one atomic group until the result is dropped.
    #[inline]
    pub fn begin_atomic_group(&self) -> Option<AtomicGroupGuard<'_>> {
        self.has_subscribers().then(|| {
            self.state.lock().open_group_count += 1;
            AtomicGroupGuard(self)
        })
    }

    /// Appends the effects of one command, as an atomic group if there are several. Its keys are still locked.
    pub fn commit_changes(&self, store: &mut StoreGuard, changes: &mut PendingChanges) {
        // These lookups can expire a key, which appends an effect, so they precede the log's lock.
        changes.resolve_keys(|database, key| {
            let info = store.get_key_info(store.hash_key(database, key));
            info.map(|info| info.uncompressed_memory_bytes > MAX_FULL_VALUE_BYTES)
        });
        let limits = self.get_limits();
        let mut state = self.state.lock();
        let is_group =
            changes.iter_keys().map(|change| change.iter_deltas().count().max(1)).sum::<usize>() > 1;
        state.open_group_count += usize::from(is_group);
        for change in changes.iter_keys() {
            let (database, key) = (change.database, change.key);
            if !change.exists {
                state.append_effect(EffectType::Deleted, database, Some(key), limits, |queue, header| {
                    queue.push_removal(header, key)
                });
                continue;
            }
            let hashed_key = store.hash_key(database, key);
            let mut deltas = change.iter_deltas().map(split_delta).peekable();
            if deltas.peek().is_none() {
                state.append_effect(EffectType::Value, database, Some(key), limits, |queue, header| {
                    queue.push_value(header, store, hashed_key, limits)
                });
            }
            while let Some((effect_type, payload)) = deltas.next() {
                // A stale key is exported now if that keeps a group whole. Its value includes all of the deltas.
                let may_export = state.open_group_count > 0 && deltas.peek().is_none();
                state.append_effect(effect_type, database, Some(key), limits, |queue, header| {
                    queue.push_delta(header, key, payload, limits);
                    if may_export && queue.is_stale(database, key) {
                        queue.push_value(header, store, hashed_key, limits);
                    }
                });
            }
        }
        if is_group {
            state.end_group(limits);
        }
    }

    /// Appends `change` if it is an expiry or an eviction. Other changes arrive in [`Self::commit_changes`].
    pub fn record_key_change(&self, database: u8, key: &[u8], change: KeyChange) {
        let effect_type = match change {
            KeyChange::Expired | KeyChange::FieldsExpired { is_key_deleted: true } => EffectType::Expired,
            KeyChange::FieldsExpired { is_key_deleted: false } => EffectType::FieldsExpired,
            KeyChange::Evicted => EffectType::Evicted,
            _ => return,
        };
        let limits = self.get_limits();
        self.state.lock().append_effect(effect_type, database, Some(key), limits, |queue, header| {
            if effect_type != EffectType::FieldsExpired {
                return queue.push_removal(header, key);
            }
            let mut delta = Vec::new();
            encode_field_expiry(key, self.clock.to_unix_ms(self.clock.get_time_ms()), &mut delta);
            queue.push_delta(header, key, split_delta(&delta).1, limits);
        });
    }

    /// Appends a flush of `database`, or of all databases. The caller must have locked all workers.
    pub fn record_flush(&self, database: Option<u8>) {
        match database {
            Some(database) => self.record_database_effect(EffectType::FlushDatabase, database, &[]),
            None => self.record_database_effect(EffectType::FlushAll, 0, &[]),
        }
    }

    /// Appends a swap of two databases. The caller must have locked all workers.
    pub fn record_swap(&self, first: u8, second: u8) {
        self.record_database_effect(EffectType::SwapDatabases, first, &[second]);
    }

    /// Appends `change`. The caller must have locked all workers.
    pub fn record_library_change(&self, change: &LibraryChange) {
        if self.has_subscribers() {
            let payload = encode_library_change(change);
            self.state.lock().append_effect(
                EffectType::Library,
                0,
                None,
                self.get_limits(),
                |queue, header| queue.push_library_change(header, &payload),
            );
        }
    }

    fn record_database_effect(&self, effect_type: EffectType, database: u8, payload: &[u8]) {
        if self.has_subscribers() {
            self.state.lock().append_effect(
                effect_type,
                database,
                None,
                self.get_limits(),
                |queue, header| queue.push_database_effect(header, payload),
            );
        }
    }

    fn get_limits(&self) -> BacklogLimits {
        BacklogLimits::from_memory_limit(self.budget.limit_bytes())
    }
}

pub struct AtomicGroupGuard<'a>(&'a EffectLog);

impl Drop for AtomicGroupGuard<'_> {
    fn drop(&mut self) {
        self.0.state.lock().end_group(self.0.get_limits());
    }
}

/// The consumer's handle to its queue. Dropping it unsubscribes.
pub struct Subscription {
    log: Arc<EffectLog>,
    /// Also identifies the queue.
    pub signals: Arc<QueueSignals>,
    _listener_guard: ListenerGuard,
}

impl Subscription {
    /// Exports the oldest stale keys, and then removes the queued records. After an error, the subscriber must
    /// [restart](Self::restart_stream) with a full sync.
    pub fn take_batch(&self, store: &Store) -> Result<EffectBatch, BacklogOverflowError> {
        let stale_keys =
            self.with_queue(|queue, _| queue.list_oldest_stale_keys(MAX_STALE_EXPORTS_PER_BATCH));
        self.export_keys(store, &stale_keys);
        // Holding a context excludes scripts, whose groups could otherwise be open at every call.
        let _context = store.lock_background_context();
        self.with_queue(EffectQueue::take_batch)
    }

    /// Appends the current state of the first of `keys` to the stream, up to a bounded size. Returns their number.
    pub fn export_keys(&self, shared_store: &Store, keys: &[(u8, impl AsRef<[u8]>)]) -> usize {
        const KEYS_PER_LOCK: usize = 32;
        let limits = self.log.get_limits();
        let mut exported_bytes = 0;
        let mut exported_count = 0;
        for group in keys.chunks(KEYS_PER_LOCK) {
            let mut store = shared_store.lock_background_context();
            store.prefetch_keys(group.iter().map(|(database, key)| store.hash_key(*database, key.as_ref())));
            for (database, key) in group {
                let key = store.hash_key(*database, key.as_ref());
                // This locks the key's shard and processes its expiry.
                store.contains_key(key);
                let added_bytes = self.with_queue(|queue, _| {
                    let previous_bytes = queue.get_retained_bytes();
                    if queue.accepts_key(key.bytes()) {
                        queue.export_key(&mut store, *database, key);
                    }
                    let added_bytes = queue.get_retained_bytes().saturating_sub(previous_bytes);
                    queue.finish_append(limits);
                    added_bytes
                });
                store.unlock_keys();
                exported_bytes += added_bytes;
                exported_count += 1;
                if exported_bytes >= (limits.value_bytes / 2).min(MIB) {
                    return exported_count;
                }
            }
        }
        exported_count
    }

    /// Has `keys` exported again, because the subscriber could not apply their effects from `sequence` on.
    pub fn mark_keys_stale(&self, keys: &[DatabaseKey], sequence: u64) {
        self.with_queue(|queue, _| {
            for (database, key) in keys {
                queue.mark_stale(*database, key, sequence);
            }
        });
    }

    /// Discards the queue, and starts a stream for a new [`EffectReplayer`](super::EffectReplayer).
    pub fn restart_stream(&self, store: &Store) {
        self.with_queue(|queue, last_sequence| queue.restart_stream(store, last_sequence));
    }

    /// Returns true if bulk writers should pause, so that the queue does not overflow.
    pub fn is_lagging(&self) -> bool {
        self.with_queue(|queue, _| queue.is_lagging(self.log.get_limits()))
    }

    /// Calls `access` with the queue and the log's last sequence number, under the log's lock.
    fn with_queue<T>(&self, access: impl FnOnce(&mut EffectQueue, u64) -> T) -> T {
        let state = &mut *self.log.state.lock();
        let queue = state.queues.iter_mut().find(|queue| Arc::ptr_eq(&queue.signals, &self.signals));
        access(queue.expect("a queue is removed only when its subscription is dropped"), state.last_sequence)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut state = self.log.state.lock();
        state.queues.retain(|queue| !Arc::ptr_eq(&queue.signals, &self.signals));
        self.log.has_subscribers.store(!state.queues.is_empty(), Relaxed);
    }
}
