//! Keys, values, expiry and eviction. The store is independent of protocols and sockets.
//!
//! A thread [locks its worker context](Store::lock_worker_context) to get a [`StoreGuard`], through which it
//! reads and writes. `raw` encodes and indexes the records, and `reclaim` frees memory. See `docs/architecture.md`.

mod access_times;
mod changes;
mod clock;
pub mod disk;
mod error;
mod eviction;
mod format;
mod key_scan;
mod keyspace;
mod libraries;
mod raw;
mod reclaim;
mod scaled_table;
mod segment_metadata;
pub mod serialization;
mod sizing;
mod stats;
mod stub;
#[cfg(test)]
mod tests;
pub mod types;
mod value;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{FairMutex, Mutex};

pub use changes::{KeyChange, ListenerCount, ListenerGuard};
pub use clock::MonotonicClock;
pub use error::StoreError;
pub use eviction::EvictionPolicy;
pub use key_scan::{KeyScan, ScanProgress};
pub use keyspace::{
    BusyGuard, CollectionView, ExpiryUpdate, KeyChangeListener, KeyInfo, MAX_INLINE_VALUE_BYTES,
    MAX_METADATA_BYTES, MemoryPurpose, PendingChanges, StoreGuard, StringRef, ValueLayout, hand_off_runtime,
};
pub use libraries::{LibraryChange, LibrarySource};
pub use raw::{DATABASE_COUNT, HashedKey, MAX_KEY_BYTES, run_with_simd};
pub use reclaim::{MaintenanceThreads, force_demote_value, reserve_for_command, reserve_memory};
pub use stats::{DatabaseStats, OperationStats, SingleWriterCounter};
pub use types::blob::{BLOB_BLOCK_BYTES, Blob, GzipStream};
pub use value::{CollectionOf, StorableCollection, ValueType};

use crate::codec::SharedCodecState;
use crate::memory::{MIB, MemoryBudget};
use access_times::AccessTimes;
use disk::DiskTier;
use eviction::EvictionState;
use keyspace::{KeyScans, OpenSegments, WorkerContext};
use libraries::LibraryStore;
use raw::KeyIndex;
use sizing::ThreadPlan;

pub struct StoreOptions {
    pub budget: Arc<MemoryBudget>,
    pub clock: Arc<MonotonicClock>,
    pub codecs: Arc<SharedCodecState>,
    pub policy: EvictionPolicy,
    /// The number of worker threads that will use the store.
    pub worker_count: usize,
    pub listener: Arc<dyn KeyChangeListener>,
    pub listener_count: ListenerCount,
}

pub struct Store {
    pub budget: Arc<MemoryBudget>,
    pub clock: Arc<MonotonicClock>,
    pub codecs: Arc<SharedCodecState>,
    pub libraries: LibraryStore,
    index: KeyIndex,
    eviction: EvictionState,
    access_times: AccessTimes,
    key_scans: KeyScans,
    disk_tier: OnceLock<DiskTier>,
    weak_self: Weak<Self>,
    /// The workers' contexts, followed by the background contexts.
    worker_contexts: Box<[WorkerContext]>,
    /// The configured number of workers, which is also the index of the first background context. The memory limit
    /// determines how many contexts are [in use](ThreadPlan).
    foreground_context_count: usize,
    /// The number of contexts that currently own open segments.
    segment_owner_count: AtomicUsize,
    /// The highest charge of heap memory so far, for which the allocator keeps metadata.
    peak_heap_bytes: AtomicUsize,
    /// The highest limit so far. The threads that it allowed stay alive under a lower one.
    peak_limit_bytes: AtomicUsize,
    /// The open segments of all contexts that have none of their own, locked for one append. A set takes up to 1.5 MiB
    /// of the cache's capacity.
    background_segments: Mutex<OpenSegments>,
    /// Serializes the threads that lock all contexts.
    all_workers_mutex: FairMutex<()>,
    /// True while the holder of `all_workers_mutex` has signaled workers not to wait for it.
    is_busy: AtomicBool,
    /// Shared by restricted guards. It is not in `worker_contexts`, so it stays unlocked while the store is busy.
    restricted_context: WorkerContext,
    /// Maps each logical database, which clients select, to a physical database.
    physical_databases: [AtomicU8; DATABASE_COUNT],
    listener: Arc<dyn KeyChangeListener>,
    listener_count: ListenerCount,
}

impl Store {
    pub fn new(options: StoreOptions) -> io::Result<Arc<Self>> {
        let StoreOptions { budget, clock, codecs, policy, worker_count, listener, listener_count } = options;
        let worker_count = worker_count.max(1);
        let context_count =
            worker_count + ThreadPlan::new(usize::MAX, worker_count).count_background_contexts();
        let segment_owner_count = ThreadPlan::new(budget.limit_bytes(), worker_count).count_segment_owners();
        let index = KeyIndex::new(Arc::clone(&budget), worker_count == 1)?;
        let store = Arc::new_cyclic(|weak_self| Self {
            libraries: LibraryStore::default(),
            index,
            access_times: AccessTimes::new(clock.get_time_ms()),
            key_scans: Default::default(),
            disk_tier: OnceLock::new(),
            weak_self: Weak::clone(weak_self),
            eviction: EvictionState::new(&budget, policy),
            worker_contexts: (0..context_count)
                .map(|index| WorkerContext::new(&codecs, index >= segment_owner_count))
                .collect(),
            foreground_context_count: worker_count,
            segment_owner_count: segment_owner_count.into(),
            peak_heap_bytes: 0.into(),
            peak_limit_bytes: 0.into(),
            background_segments: Mutex::default(),
            all_workers_mutex: FairMutex::new(()),
            is_busy: AtomicBool::new(false),
            restricted_context: WorkerContext::new(&codecs, true),
            physical_databases: std::array::from_fn(|database| AtomicU8::new(database as u8)),
            budget,
            clock,
            codecs,
            listener,
            listener_count,
        });
        store.set_memory_limit(store.budget.limit_bytes());
        Ok(store)
    }

    pub fn count_pending_lazy_frees(&self) -> usize {
        self.eviction.count_pending_lazy_frees()
    }

    fn to_arc(&self) -> Arc<Self> {
        self.weak_self.upgrade().expect("a Store is only constructed inside an Arc")
    }

    /// Locks the context of `worker_index` for a batch of commands. A thread must hold at most one guard.
    pub fn lock_worker_context(&self, worker_index: usize) -> StoreGuard<'_> {
        StoreGuard::new(self, self.get_thread_plan().select_context(worker_index))
    }

    /// Locks the first background context that no other thread is using. There is one for each background thread, so
    /// this blocks only while all workers are locked, or in a small cache. Hold it briefly: a script waits for it.
    pub fn lock_background_context(&self) -> StoreGuard<'_> {
        (self.foreground_context_count..)
            .take(self.get_thread_plan().count_background_contexts())
            .find_map(|context_index| {
                Some(StoreGuard::from_guard(
                    self,
                    context_index,
                    self.worker_contexts[context_index].state.try_lock()?,
                ))
            })
            .unwrap_or_else(|| StoreGuard::new(self, self.foreground_context_count))
    }

    /// Returns the numbers of threads and contexts for the current memory limit.
    #[inline]
    pub fn get_thread_plan(&self) -> ThreadPlan {
        ThreadPlan::new(self.budget.limit_bytes(), self.foreground_context_count)
    }

    /// Frees the codec memory of the unused foreground contexts, and of the background contexts after the first, which
    /// are used only when threads overlap.
    fn free_spare_codec_contexts(&self) {
        let (foreground_contexts, background_contexts) =
            self.worker_contexts.split_at(self.foreground_context_count);
        let unused_contexts = &foreground_contexts[self.get_thread_plan().count_foreground_contexts()..];
        for context in unused_contexts.iter().chain(&background_contexts[1..]) {
            if let Some(mut state) = context.state.try_lock() {
                state.free_codec_memory(&self.codecs);
            }
        }
    }

    /// Returns how many segments can be open in each queue: one for each context that owns a set, and a shared one.
    fn count_open_segment_sets(&self) -> usize {
        self.get_thread_plan().count_segment_owners() + 1
    }

    /// Returns the exclusive upper bound of [`StoreGuard::context_index`].
    pub fn count_worker_contexts(&self) -> usize {
        self.worker_contexts.len()
    }

    /// Attaches a tier of at most `size_bytes` in `directory`. Call it once, before background maintenance starts.
    pub fn attach_disk_tier(&self, directory: &Path, size_bytes: usize, is_eager: bool) -> io::Result<()> {
        let reader_count = self.get_thread_plan().count_helper_threads();
        let tier = DiskTier::open_directory(
            &self.budget,
            &self.clock,
            reader_count,
            directory,
            size_bytes,
            is_eager,
        )?;
        self.disk_tier.set(tier).map_err(|_| io::Error::other("the store has a disk tier already"))
    }

    #[inline]
    pub fn disk_tier(&self) -> Option<&DiskTier> {
        self.disk_tier.get()
    }

    /// Sets the limit. If `limit_bytes` is below the current usage, maintenance evicts in the background.
    pub fn set_memory_limit(&self, limit_bytes: usize) {
        if limit_bytes < self.budget.limit_bytes() && self.eviction.lock_quota.get_used_bytes() > 0 {
            self.eviction.schedule_non_evictable_recheck();
        }
        self.budget.set_limit(limit_bytes.min(self.index.segment_pool.get_max_memory_limit()));
        self.peak_limit_bytes.fetch_max(self.budget.limit_bytes(), Relaxed);
        self.reduce_overage();
        if let Some(sweeper_thread) = self.eviction.sweeper_thread.get()
            && self.budget.get_overage_bytes() > 0
        {
            sweeper_thread.unpark();
        }
    }

    pub fn get_eviction_policy(&self) -> EvictionPolicy {
        self.eviction.policy()
    }

    pub fn set_eviction_policy(&self, policy: EvictionPolicy) {
        self.eviction.set_policy(policy);
    }

    /// Returns the maximum length of a string, which equals that of a request argument.
    pub fn get_max_string_bytes(&self) -> usize {
        self.budget.get_client_buffer_hard_limit().min(512 * MIB)
    }

    pub fn get_database_stats(&self, database: u8) -> DatabaseStats {
        let physical_database = usize::from(self.get_physical_database(database));
        DatabaseStats::sum_workers(
            self.worker_contexts.iter().map(|context| &context.counters.databases[physical_database]),
        )
    }

    pub fn get_operation_stats(&self) -> OperationStats {
        OperationStats::sum_workers(self.worker_contexts.iter().map(|context| &context.counters.operations))
    }

    #[inline]
    fn get_physical_database(&self, database: u8) -> u8 {
        self.physical_databases[usize::from(database)].load(Relaxed)
    }

    /// Returns the index by which clients currently select `physical_database`.
    pub fn get_logical_database(&self, physical_database: u8) -> u8 {
        (0..DATABASE_COUNT as u8)
            .find(|&database| self.get_physical_database(database) == physical_database)
            .expect("physical_databases is a permutation")
    }
}
