//! Per-thread store state: open segments, codec contexts, buffers and counters.
//!
//! A worker locks its context for a whole batch, so it appends records and updates counters without contention.
//! Locking every context excludes all other threads, which is how scripts and transactions are isolated.

use std::sync::Arc;

use parking_lot::FairMutex;

use super::PendingChanges;
use crate::codec::{CodecContext, SharedCodecState};
use crate::store::Store;
use crate::store::eviction::ReclaimState;
use crate::store::raw::{HashedKey, LockedShardSet, SegmentWriter, ShardLocks};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::stats::WorkerCounters;
use crate::store::value::{HeapObject, HeapValue};

/// The open segment of each queue.
pub type OpenSegments = [Option<SegmentWriter>; EvictionQueue::ALL.len()];

#[repr(align(128))]
pub(in crate::store) struct WorkerContext {
    /// A fair mutex, because background threads relock it in a loop while a script may be waiting.
    pub state: FairMutex<WorkerState>,
    /// Written under the lock, and read without it.
    pub counters: WorkerCounters,
}

pub(in crate::store) struct WorkerState {
    /// `None` in a context that appends to `Store::background_segments`.
    pub open_segments: Option<OpenSegments>,
    pub locked_shards: LockedShardSet,
    pub codec_context: CodecContext,
    /// The most recently decompressed value.
    pub decode_buffer: Vec<u8>,
    /// The most recently compressed frame.
    pub frame_buffer: Vec<u8>,
    /// Removed values, which are dropped once the shards are unlocked.
    pub pending_drops: Vec<HeapObject>,
    pub pending_changes: PendingChanges,
    pub reclaim_state: ReclaimState,
    /// Set in all contexts while a snapshot is in progress.
    pub snapshot_export: Option<Arc<dyn SnapshotHook>>,
    pub rng: fastrand::Rng,
}

/// Lets a snapshot in progress export data before a writer changes it.
pub(in crate::store) trait SnapshotHook: Send + Sync {
    /// Exports the group of `key`, and leaves its shard locked. Must be called before any change to `key`.
    fn export_before_write(&self, store: &Store, locks: &mut ShardLocks, key: HashedKey);

    /// Exports the remaining groups of shard `shard_index`. Must be called before the shard is cleared.
    fn export_shard_before_flush(
        &self,
        store: &Store,
        locks: &mut ShardLocks,
        physical_database: u8,
        shard_index: usize,
    );

    /// Delivers pending chunks until the exporter no longer shares the collection `value`. Otherwise a write would
    /// copy it, or it would outlive its memory charge after a delete. A string stays charged while it is referenced.
    fn flush_shared_value(&self, value: &HeapValue);
}

impl WorkerContext {
    pub fn new(codecs: &Arc<SharedCodecState>, shares_segments: bool) -> Self {
        let state = WorkerState {
            open_segments: (!shares_segments).then(OpenSegments::default),
            locked_shards: LockedShardSet::default(),
            codec_context: CodecContext::new(Arc::clone(codecs)),
            decode_buffer: Vec::new(),
            frame_buffer: Vec::new(),
            pending_drops: Vec::new(),
            pending_changes: PendingChanges::default(),
            reclaim_state: ReclaimState::default(),
            snapshot_export: None,
            rng: fastrand::Rng::new(),
        };
        Self { state: FairMutex::new(state), counters: WorkerCounters::default() }
    }
}

impl WorkerState {
    pub fn free_codec_memory(&mut self, codecs: &Arc<SharedCodecState>) {
        self.codec_context = CodecContext::new(Arc::clone(codecs));
        self.decode_buffer = Vec::new();
        self.frame_buffer = Vec::new();
    }

    pub fn decode_frame(&mut self, frame: &[u8]) -> &[u8] {
        self.decode_buffer.clear();
        self.codec_context.decompress_frame(frame, &mut self.decode_buffer).expect("a stored frame is valid");
        &self.decode_buffer
    }
}
