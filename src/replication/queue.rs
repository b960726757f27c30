//! The effects that one subscriber has not taken yet, within a bounded amount of memory.
//!
//! While a subscriber lags, a changed key is only marked *stale*: its effects are omitted until its current value is
//! exported into the queue. So a hot key costs one entry, however often it changes.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;

use ahash::AHashMap;
use tokio::sync::Notify;

use super::record::{EffectHeader, EffectType};
use crate::memory::{KIB, MIB, MemoryCategory, MemoryCharge, Quota};
use crate::store::serialization::KeyExporter;
use crate::store::{DATABASE_COUNT, HashedKey, Store, StoreGuard};

/// A segment is closed at the first boundary between atomic groups after this size.
const SEGMENT_BYTES: usize = 128 * KIB;
/// The memory of a stale key in both indexes, besides its bytes.
const OVERHEAD_BYTES_PER_STALE_KEY: usize = 128;

/// Returns true for the keys whose effects a subscriber receives.
pub type KeyFilter = Box<dyn Fn(&[u8]) -> bool + Send>;

/// The queue sizes at which effects are omitted.
#[derive(Clone, Copy)]
pub struct BacklogLimits {
    /// Above this, values outside atomic groups.
    pub value_bytes: usize,
    /// Above this, deltas outside atomic groups. It is higher, because a stale key is later sent in full.
    delta_bytes: usize,
    /// Above this, values and deltas in atomic groups.
    group_bytes: usize,
    /// Above this, everything: the subscriber needs a full sync.
    overflow_bytes: usize,
}

impl BacklogLimits {
    pub fn from_memory_limit(limit_bytes: usize) -> Self {
        let overflow_bytes = Quota::EffectQueue.compute_bytes(limit_bytes);
        Self {
            value_bytes: (overflow_bytes / 8).clamp(2 * SEGMENT_BYTES, 8 * MIB),
            delta_bytes: overflow_bytes / 4,
            group_bytes: overflow_bytes / 2,
            overflow_bytes,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("full resync required: the backlog exceeded 1/16 of maxmemory, or a flush interrupted a migration")]
pub struct BacklogOverflowError;

/// Consecutive records that contain only complete atomic groups.
pub struct EffectSegment {
    pub chunks: KeyExporter,
    pub has_atomic_group: bool,
}

/// The records since the previous batch.
pub struct EffectBatch {
    pub segments: VecDeque<EffectSegment>,
    /// No effect in this batch has a lower sequence number.
    pub first_sequence: u64,
    /// With this batch, the subscriber has every effect up to this sequence number, and every exported key.
    /// `None` if records remain queued, because their segment has an open atomic group.
    pub complete_sequence: Option<u64>,
    /// True if effects were omitted that no later value has replaced yet.
    pub has_stale_keys: bool,
}

/// Wakes the consumer of a queue.
#[derive(Default)]
pub struct QueueSignals {
    /// The queue is no longer empty.
    pub ready: Notify,
    /// The consumer should not delay its next batch: the queue is filling up, or a client is waiting.
    pub flush: Notify,
}

pub struct EffectQueue {
    pub signals: Arc<QueueSignals>,
    /// A filtered subscriber gets no group markers, because it has only a part of each group's keys.
    filter: Option<KeyFilter>,
    open_segment: EffectSegment,
    closed_segments: VecDeque<EffectSegment>,
    /// The memory of `closed_segments`, without and with the heap values that they share with the store.
    closed_owned_bytes: usize,
    closed_retained_bytes: usize,
    stale_keys: StaleKeys,
    is_group_open: bool,
    has_signaled_ready: bool,
    has_overflowed: bool,
    /// The `first_sequence` of the next batch.
    first_sequence: u64,
}

impl EffectQueue {
    /// Creates a queue for the effects after `last_sequence`.
    pub fn new(store: &Store, filter: Option<KeyFilter>, last_sequence: u64) -> Self {
        Self {
            signals: Arc::default(),
            filter,
            open_segment: EffectSegment { chunks: KeyExporter::new(store), has_atomic_group: false },
            closed_segments: VecDeque::new(),
            closed_owned_bytes: 0,
            closed_retained_bytes: 0,
            stale_keys: StaleKeys {
                sequences: Default::default(),
                by_sequence: BTreeSet::new(),
                charge: store.budget.charge_bytes(MemoryCategory::Other, 0),
            },
            is_group_open: false,
            has_signaled_ready: false,
            has_overflowed: false,
            first_sequence: last_sequence + 1,
        }
    }

    pub fn accepts_key(&self, key: &[u8]) -> bool {
        !self.has_overflowed && self.filter.as_ref().is_none_or(|filter| filter(key))
    }

    pub fn is_stale(&self, database: u8, key: &[u8]) -> bool {
        self.stale_keys.contains(database, key)
    }

    /// Returns the memory of the queued records, including the heap values that they share with the store.
    pub fn get_retained_bytes(&self) -> usize {
        self.closed_retained_bytes + self.open_segment.chunks.get_retained_bytes()
    }

    pub fn is_lagging(&self, limits: BacklogLimits) -> bool {
        self.get_retained_bytes() + self.stale_keys.charge.size_bytes() > limits.value_bytes / 2
    }

    /// Starts an atomic group before the effect `sequence`, unless one is open.
    pub fn begin_group(&mut self, sequence: u64) {
        if !self.is_group_open && !self.has_overflowed && self.filter.is_none() {
            self.is_group_open = true;
            self.open_segment.has_atomic_group = true;
            self.write_record(
                EffectHeader { effect_type: EffectType::BeginGroup, database: 0, sequence },
                &[],
            );
        }
    }

    pub fn end_group(&mut self, sequence: u64) {
        if mem::take(&mut self.is_group_open) {
            self.write_record(EffectHeader { effect_type: EffectType::EndGroup, database: 0, sequence }, &[]);
        }
    }

    /// Appends the current value of `key`, or marks it stale. The caller holds the key's shard lock.
    pub fn push_value(
        &mut self,
        header: EffectHeader,
        store: &mut StoreGuard,
        key: HashedKey,
        limits: BacklogLimits,
    ) {
        let max_bytes = if self.is_group_open { limits.group_bytes } else { limits.value_bytes };
        if self.get_retained_bytes() > max_bytes {
            return self.mark_stale(header.database, key.bytes(), header.sequence);
        }
        self.write_record(EffectHeader { effect_type: EffectType::Value, ..header }, &[]);
        self.export_key(store, header.database, key);
    }

    /// Appends a delta of `key`, unless the key is stale or has to become so.
    pub fn push_delta(&mut self, header: EffectHeader, key: &[u8], payload: &[u8], limits: BacklogLimits) {
        let max_bytes = if self.is_group_open { limits.group_bytes } else { limits.delta_bytes };
        if self.get_owned_bytes() > max_bytes || self.is_stale(header.database, key) {
            return self.mark_stale(header.database, key, header.sequence);
        }
        self.write_record(header, payload);
    }

    pub fn push_removal(&mut self, header: EffectHeader, key: &[u8]) {
        self.stale_keys.remove(header.database, key);
        self.write_record(header, key);
    }

    pub fn push_library_change(&mut self, header: EffectHeader, payload: &[u8]) {
        if !self.has_overflowed {
            self.write_record(header, payload);
        }
    }

    /// Appends a flush or a swap.
    pub fn push_database_effect(&mut self, header: EffectHeader, payload: &[u8]) {
        // A filtered subscriber has other keys too, and a swap would move the stale keys.
        let is_swap = header.effect_type == EffectType::SwapDatabases;
        if self.filter.is_some() || (is_swap && !self.stale_keys.by_sequence.is_empty()) {
            self.discard_backlog();
        } else if !self.has_overflowed {
            self.write_record(header, payload);
            if header.effect_type == EffectType::FlushAll {
                self.open_segment.chunks.reset_dictionaries();
            }
        }
    }

    /// Appends the current state of `key`, which supersedes its earlier effects. The key's shard must be locked, and
    /// its due expiry processed: that would append to the log, whose lock the caller holds.
    pub fn export_key(&mut self, store: &mut StoreGuard, database: u8, key: HashedKey) {
        self.stale_keys.remove(database, key.bytes());
        self.open_segment.chunks.export_key(store, key);
    }

    /// Records that the subscriber lacks the effects on `key` from `sequence` on.
    pub fn mark_stale(&mut self, database: u8, key: &[u8], sequence: u64) {
        self.stale_keys.insert(database, key, sequence);
    }

    pub fn list_oldest_stale_keys(&self, count: usize) -> Vec<(u8, Arc<[u8]>)> {
        self.stale_keys
            .by_sequence
            .iter()
            .take(count)
            .map(|(_, database, key)| (*database, Arc::clone(key)))
            .collect()
    }

    /// Enforces the memory bound and wakes the consumer. Must follow each series of appends.
    pub fn finish_append(&mut self, limits: BacklogLimits) {
        if self.get_owned_bytes() + self.stale_keys.charge.size_bytes() > limits.overflow_bytes {
            self.discard_backlog();
        } else if !self.is_group_open && self.open_segment.chunks.get_retained_bytes() >= SEGMENT_BYTES {
            self.close_segment();
            if self.is_lagging(limits) {
                self.signals.flush.notify_one();
            }
        }
        if !mem::replace(&mut self.has_signaled_ready, true) {
            self.signals.ready.notify_one();
        }
    }

    /// Removes the queued records, except a segment with an open atomic group.
    pub fn take_batch(&mut self, last_sequence: u64) -> Result<EffectBatch, BacklogOverflowError> {
        if self.has_overflowed {
            return Err(BacklogOverflowError);
        }
        let first_sequence = self.first_sequence;
        let oldest_stale_sequence = self.stale_keys.by_sequence.first().map(|&(sequence, ..)| sequence);
        let mut complete_sequence = None;
        if !self.is_group_open {
            self.close_segment();
            self.first_sequence = last_sequence + 1;
            complete_sequence = Some(oldest_stale_sequence.map_or(last_sequence, |sequence| sequence - 1));
        }
        self.has_signaled_ready = false;
        Ok(EffectBatch {
            segments: self.take_closed_segments(),
            first_sequence,
            complete_sequence,
            has_stale_keys: oldest_stale_sequence.is_some(),
        })
    }

    /// Discards everything, and starts a new stream after `last_sequence`.
    pub fn restart_stream(&mut self, store: &Store, last_sequence: u64) {
        *self = Self {
            signals: Arc::clone(&self.signals),
            ..Self::new(store, self.filter.take(), last_sequence)
        };
    }

    fn get_owned_bytes(&self) -> usize {
        self.closed_owned_bytes + self.open_segment.chunks.get_backlog_bytes()
    }

    fn write_record(&mut self, header: EffectHeader, payload: &[u8]) {
        header.write_record(payload, &mut self.open_segment.chunks);
    }

    fn close_segment(&mut self) {
        if self.open_segment.chunks.get_retained_bytes() > 0 {
            let chunks = self.open_segment.chunks.split_off_pending();
            self.closed_owned_bytes += chunks.get_backlog_bytes();
            self.closed_retained_bytes += chunks.get_retained_bytes();
            let has_atomic_group = mem::take(&mut self.open_segment.has_atomic_group);
            self.closed_segments.push_back(EffectSegment { chunks, has_atomic_group });
        }
    }

    fn take_closed_segments(&mut self) -> VecDeque<EffectSegment> {
        self.closed_owned_bytes = 0;
        self.closed_retained_bytes = 0;
        mem::take(&mut self.closed_segments)
    }

    #[cold]
    fn discard_backlog(&mut self) {
        self.has_overflowed = true;
        self.is_group_open = false;
        self.close_segment();
        self.take_closed_segments();
        self.stale_keys.sequences = Default::default();
        self.stale_keys.by_sequence.clear();
        self.stale_keys.charge.set_size(0);
    }
}

/// The stale keys, each with the sequence number of its first omitted effect.
struct StaleKeys {
    /// Indexed by database.
    sequences: [AHashMap<Arc<[u8]>, u64>; DATABASE_COUNT],
    by_sequence: BTreeSet<(u64, u8, Arc<[u8]>)>,
    charge: MemoryCharge,
}

impl StaleKeys {
    fn contains(&self, database: u8, key: &[u8]) -> bool {
        !self.by_sequence.is_empty() && self.sequences[usize::from(database)].contains_key(key)
    }

    fn insert(&mut self, database: u8, key: &[u8], sequence: u64) {
        if self.sequences[usize::from(database)].get(key).is_some_and(|&earlier| earlier <= sequence) {
            return;
        }
        self.remove(database, key);
        self.charge.set_size(self.charge.size_bytes() + key.len() + OVERHEAD_BYTES_PER_STALE_KEY);
        let key = Arc::<[u8]>::from(key);
        self.sequences[usize::from(database)].insert(Arc::clone(&key), sequence);
        self.by_sequence.insert((sequence, database, key));
    }

    fn remove(&mut self, database: u8, key: &[u8]) {
        let sequences = &mut self.sequences[usize::from(database)];
        if !sequences.is_empty()
            && let Some((key, sequence)) = sequences.remove_entry(key)
        {
            if sequences.is_empty() {
                sequences.shrink_to_fit();
            }
            self.charge.set_size(self.charge.size_bytes() - key.len() - OVERHEAD_BYTES_PER_STALE_KEY);
            self.by_sequence.remove(&(sequence, database, key));
        }
    }
}
