//! The data structures and decisions of eviction. Writes update them, and `reclaim` acts on them.
//!
//! Eviction is S3-FIFO with queues of segments, so a key needs no list pointers. A scan of a queue's oldest
//! records evicts some and appends the rest to another queue, compressing them as they leave a raw queue:
//!
//! ```text
//! write ─> Window ──unused──> Small ──unused──> evicted, and added to the ghost table
//!            │ │                │used, or in the ghost table
//!            │ └────used─────> Main ──unused──> evicted
//!            └─often used─> HotUncompressed <─┘ (a frequently read value is stored raw again)
//!
//! With a disk tier:  Small or Main ──unused──> Demoted ──unused──> evicted
//! ```
//!
//! `Demoted` holds the stubs of values that were moved to disk, and the values that were too small or unsuitable to move.
//!
//! A key that the policy protects goes to `NonEvictable` instead, which is not scanned until the policy or the
//! limit changes. A write that ends its protection moves it out again.

mod compression_queue;
mod ghost;
mod lock_quota;
mod logging;
mod policy;
mod queues;
mod record_metadata;
mod s3fifo;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicU8, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

pub use lock_quota::LockRequest;
pub use policy::EvictionPolicy;
pub use queues::OldestSegment;
pub use record_metadata::RecordMetadata;
pub use s3fifo::{EvictionDecision, EvictionMode, decide_eviction};

use super::raw::{SEGMENT_BYTES, SegmentId, SegmentPool};
use super::segment_metadata::EvictionQueue;
use super::value::HeapObject;
use crate::memory::MemoryBudget;
use compression_queue::CompressionQueue;
use ghost::{GhostTable, create_ghost_table};
use lock_quota::LockQuota;
use logging::LoggedEvents;
use queues::{EvictionQueues, QueueCursor};

/// A value with more allocations than this is freed in the background.
const MAX_SYNC_FREE_ALLOCATIONS: usize = 4096;

/// The state that all threads share.
pub struct EvictionState {
    pub queues: CachePadded<EvictionQueues>,
    pub compression_queue: CachePadded<CompressionQueue>,
    pub lock_quota: CachePadded<LockQuota>,
    budget: Arc<MemoryBudget>,
    logged_events: LoggedEvents,
    pub ghost_table: GhostTable,
    policy: AtomicU8,
    /// The bytes of [`EvictionQueue::NonEvictable`] that were classified under another policy or a larger lock quota.
    pub non_evictable_recheck_bytes: AtomicIsize,
    /// The segments below this ID may hold records of flushed databases.
    pub flush_gc_segment_count: AtomicU32,
    lazy_free_queue: Mutex<Vec<HeapObject>>,
    /// Unparked when the limit is lowered.
    pub sweeper_thread: OnceLock<Thread>,
}

impl EvictionState {
    pub fn new(budget: &Arc<MemoryBudget>, policy: EvictionPolicy) -> Self {
        Self {
            queues: CachePadded::default(),
            compression_queue: CachePadded::default(),
            lock_quota: CachePadded::default(),
            budget: Arc::clone(budget),
            logged_events: LoggedEvents::default(),
            ghost_table: create_ghost_table(budget),
            policy: AtomicU8::new(policy as u8),
            non_evictable_recheck_bytes: 0.into(),
            flush_gc_segment_count: 0.into(),
            lazy_free_queue: Mutex::default(),
            sweeper_thread: OnceLock::new(),
        }
    }

    pub fn policy(&self) -> EvictionPolicy {
        EvictionPolicy::from_discriminant(self.policy.load(Relaxed))
    }

    pub fn set_policy(&self, policy: EvictionPolicy) {
        if self.policy.swap(policy as u8, Relaxed) != policy as u8 {
            self.logged_events.reset_flags();
            self.schedule_non_evictable_recheck();
        }
    }

    /// Schedules one scan of [`EvictionQueue::NonEvictable`], for keys that are no longer protected.
    pub fn schedule_non_evictable_recheck(&self) {
        self.non_evictable_recheck_bytes.store(
            self.queues.get_queue_bytes(EvictionQueue::NonEvictable) + SEGMENT_BYTES as isize,
            Relaxed,
        );
    }

    /// Empties `objects`: frees small ones now, and queues large ones for maintenance so that clients do not wait.
    #[cold]
    pub fn free_objects_lazily(&self, objects: &mut Vec<HeapObject>) {
        for object in
            objects.drain(..).filter(|object| object.value.count_elements() > MAX_SYNC_FREE_ALLOCATIONS)
        {
            self.lazy_free_queue.lock().push(object);
        }
    }

    pub fn count_pending_lazy_frees(&self) -> usize {
        self.lazy_free_queue.lock().len()
    }

    pub fn drain_lazy_free_queue(&self) -> bool {
        let objects = std::mem::take(&mut *self.lazy_free_queue.lock());
        !objects.is_empty()
    }

    /// Schedules a scan of every segment for the records of `physical_database`, which was flushed.
    pub fn schedule_flush_gc(&self, pool: &SegmentPool, physical_database: u8) {
        for segment_id in 0..pool.segment_count() {
            pool.get_segment(segment_id)
                .metadata
                .flushed_database_mask
                .fetch_or(1 << physical_database, Relaxed);
        }
        self.flush_gc_segment_count.store(pool.segment_count(), Relaxed);
    }

    /// Returns true if `NonEvictable` may hold keys that the current policy does not protect.
    pub fn can_scan_non_evictable_queue(&self) -> bool {
        let policy = self.policy();
        policy.can_evict_key(false)
            || (policy != EvictionPolicy::NoEviction && self.non_evictable_recheck_bytes.load(Relaxed) > 0)
    }
}

/// The credit and scan cursors of one worker context.
#[derive(Default)]
pub struct ReclaimState {
    /// The bytes that may be used before the next budget check.
    pub credit_bytes: isize,
    /// The last segment that the search for garbage examined.
    pub garbage_search_cursor: SegmentId,
    /// The store's count of changes when a search of all segments last found no garbage.
    pub change_count_at_failed_search: Option<u64>,
    /// The segment that is partly compacted.
    pub compacting_segment: Option<SegmentId>,
    /// The most recently scanned segment of each queue.
    pub queue_cursors: [QueueCursor; EvictionQueue::ALL.len()],
}
