//! The store's background threads: the sweeper (expiry and maintenance), the dictionary trainer, the blob
//! compressors and the disk reclaimer.

use std::io;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::collection_compression::recompress_open_segments;
use super::dictionary_gc::collect_retired_dictionaries;
use super::evictor::{MIN_GARBAGE_BYTES, ReclaimSource, run_proactive_step, run_reclaim_step};
use super::flush_gc::collect_flushed_records;
use super::reserve_memory;
use super::segment_scan::compact_segment;
use super::sweeper::{is_sweep_due, sweep_segment};
use crate::codec::{CodecContext, CompressionMode};
use crate::memory::{KIB, MIB, MemoryCategory};
use crate::store::eviction::EvictionMode;
use crate::store::raw::SEGMENT_BYTES;
use crate::store::segment_metadata::EvictionQueue;
use crate::store::{MemoryPurpose, Store};
use crate::sys::process::lower_thread_priority;

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(100);
const TRAINING_INTERVAL: Duration = Duration::from_millis(20);
/// The maximum size of the segments that are preallocated for writers.
const MAX_PREALLOCATED_BYTES: usize = 8 * MIB;
/// Training and compression must not take the CPU from a worker on the same core.
const BACKGROUND_NICENESS: i32 = 5;
/// A maintenance round stops after this duration, so that the next sweep is not late.
const MAX_MAINTENANCE_DURATION: Duration = Duration::from_millis(50);
/// The bytes scanned for each lock of the context, which a script may be waiting for.
const SCAN_BYTES_PER_LOCK: usize = 32 * KIB;
/// The number of non-evictable segments that a round recompresses while clients write and memory is free.
const MAX_RECOMPRESSED_SEGMENTS_WHEN_BUSY: usize = 2;

/// The running background threads. Dropping this stops and joins them.
pub struct MaintenanceThreads {
    is_stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    compressor_count: usize,
}

impl MaintenanceThreads {
    pub fn start_threads(store: &Arc<Store>) -> io::Result<Self> {
        let mut threads = Self { is_stopping: Arc::default(), threads: Vec::new(), compressor_count: 0 };
        let mut change_count = 0;
        let mut previous_used_bytes = 0;
        threads.spawn_thread("sweeper", 0, store, MAINTENANCE_INTERVAL, move |store| {
            store.eviction.sweeper_thread.get_or_init(thread::current);
            let pool = &store.index.segment_pool;
            let used_bytes = store
                .budget
                .get_charged_bytes(MemoryCategory::Segments)
                .saturating_sub(pool.resident_free_bytes());
            let growth_bytes = used_bytes.saturating_sub(mem::replace(&mut previous_used_bytes, used_bytes));
            pool.preallocate_segments((2 * growth_bytes).min(MAX_PREALLOCATED_BYTES));
            let previous_change_count =
                mem::replace(&mut change_count, store.get_operation_stats().change_count);
            store.run_maintenance(previous_change_count == change_count)
        })?;
        threads.spawn_thread(
            "trainer",
            BACKGROUND_NICENESS,
            store,
            TRAINING_INTERVAL,
            Store::train_dictionaries,
        )?;
        threads.start_missing_compressors(store)?;
        if store.disk_tier().is_some() {
            threads.spawn_thread("disk-reclaimer", 0, store, Duration::ZERO, |store| {
                store.reclaim_disk_blocks(MAINTENANCE_INTERVAL);
                true
            })?;
        }
        Ok(threads)
    }

    /// Starts the compressors that the current memory limit allows. Under a lower limit, the surplus ones are idle.
    pub fn start_missing_compressors(&mut self, store: &Arc<Store>) -> io::Result<()> {
        for compressor_index in self.compressor_count..store.get_thread_plan().count_helper_threads() {
            let mut codec_context = None;
            self.spawn_thread("compressor", BACKGROUND_NICENESS, store, Duration::ZERO, move |store| {
                if compressor_index >= store.get_thread_plan().count_helper_threads() {
                    codec_context = None;
                    thread::park_timeout(MAINTENANCE_INTERVAL);
                    return true;
                }
                store.eviction.compression_queue.wait_for_job(MAINTENANCE_INTERVAL);
                store.compress_next_large_string(
                    codec_context.get_or_insert_with(|| CodecContext::new(Arc::clone(&store.codecs))),
                )
            })?;
            self.compressor_count += 1;
        }
        Ok(())
    }

    /// Spawns a thread that calls `run_step` in a loop, and sleeps for `interval` whenever it returns false.
    fn spawn_thread(
        &mut self,
        thread_name: &str,
        niceness: i32,
        store: &Arc<Store>,
        interval: Duration,
        mut run_step: impl FnMut(&Store) -> bool + Send + 'static,
    ) -> io::Result<()> {
        let (is_stopping, store) = (Arc::clone(&self.is_stopping), Arc::clone(store));
        self.threads.push(thread::Builder::new().name(thread_name.into()).spawn(move || {
            lower_thread_priority(niceness);
            while !is_stopping.load(Relaxed) {
                if !run_step(&store) {
                    thread::park_timeout(interval);
                }
            }
        })?);
        Ok(())
    }
}

impl Drop for MaintenanceThreads {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            // The panic hook has already reported a panic.
            let _ = thread.join();
        }
    }
}

impl Store {
    /// Runs one maintenance round: frees expired and deleted values, reclaims down to the limit, and returns unused
    /// memory to the OS. It does more if `is_idle`. Returns true if work remains.
    pub fn run_maintenance(&self, is_idle: bool) -> bool {
        let pool = &self.index.segment_pool;
        self.fit_to_limit();
        self.clock.update_wall_clock_skew();
        let now_ms = self.clock.get_time_ms();
        for segment_id in
            (0..pool.segment_count()).filter(|&segment_id| is_sweep_due(pool, segment_id, now_ms))
        {
            sweep_segment(&mut self.lock_background_context(), segment_id);
        }
        self.eviction.drain_lazy_free_queue();
        self.free_spare_codec_contexts();
        if let Some(tier) = self.disk_tier() {
            tier.free_unused_buffers();
        }
        self.budget.run_periodic_measurement(is_idle);

        let started_at = Instant::now();
        let has_time_left = || started_at.elapsed() < MAX_MAINTENANCE_DURATION;
        reclaim_overage(self, has_time_left);
        while collect_flushed_records(&mut self.lock_background_context()) && has_time_left() {}
        let min_garbage_bytes = if is_idle { MIN_GARBAGE_BYTES / 2 } else { MIN_GARBAGE_BYTES };
        let candidate_ids = (0..pool.segment_count())
            .filter(|&segment_id| pool.get_segment(segment_id).get_garbage_bytes() >= min_garbage_bytes);
        for segment_id in candidate_ids.take_while(|_| has_time_left()) {
            compact_segment(&mut self.lock_background_context(), segment_id, usize::MAX);
        }
        while reclaim_in_background(self, is_idle) && has_time_left() {}
        collect_retired_dictionaries(self, SCAN_BYTES_PER_LOCK, has_time_left);
        recompress_non_evictable_segments(self, is_idle, has_time_left);
        recompress_open_segments(self, has_time_left);

        let max_free_bytes =
            if is_idle { 0 } else { (self.get_low_watermark_bytes() as usize).max(MAX_PREALLOCATED_BYTES) };
        for _ in 0..pool.resident_free_bytes().saturating_sub(max_free_bytes).div_ceil(SEGMENT_BYTES) {
            pool.release_free_segment();
        }
        self.release_free_segments(0);
        !has_time_left()
    }

    /// Trains the dictionaries that are due. Returns true if there were any.
    pub fn train_dictionaries(&self) -> bool {
        self.codecs.train_dictionaries(&mut |required_bytes| {
            reserve_memory(&mut self.lock_background_context(), required_bytes, MemoryPurpose::Background)
                .is_ok()
        })
    }
}

/// Recompresses non-evictable segments once they take more memory than is free. Eviction scans apply a new
/// dictionary or mode to other keys, but never reach these.
fn recompress_non_evictable_segments(store: &Store, is_idle: bool, has_time_left: impl Fn() -> bool) {
    let (pool, generation) = (&store.index.segment_pool, store.codecs.get_generation());
    let is_due = |segment_id| {
        let segment = pool.get_segment(segment_id);
        segment.is_sealed()
            && segment.metadata.queue() == EvictionQueue::NonEvictable
            && segment.metadata.codec_generation.load(Relaxed) != generation
            && store.codecs.mode() != CompressionMode::None
            && store.eviction.queues.get_queue_bytes(EvictionQueue::NonEvictable) > store.get_writable_bytes()
    };
    let max_segment_count = if is_idle || store.get_writable_bytes() < store.get_low_watermark_bytes() {
        usize::MAX
    } else {
        MAX_RECOMPRESSED_SEGMENTS_WHEN_BUSY
    };
    for segment_id in
        (0..pool.segment_count()).filter(|&segment_id| is_due(segment_id)).take(max_segment_count)
    {
        while is_due(segment_id)
            && has_time_left()
            && compact_segment(&mut store.lock_background_context(), segment_id, SCAN_BYTES_PER_LOCK)
                .is_some()
        {}
    }
}

/// Evicts down to a lowered limit, and returns the memory to the OS as it goes.
fn reclaim_overage(store: &Store, has_time_left: impl Fn() -> bool) {
    if store.budget.get_overage_bytes() > 0 {
        store.budget.purge_dirty_pages();
        store.reduce_overage();
    }
    while store.budget.get_overage_bytes() > 0 && has_time_left() {
        let step_bytes = run_reclaim_step(
            &mut store.lock_background_context(),
            SEGMENT_BYTES,
            EvictionMode::Shrink,
            ReclaimSource::is_proactive,
        );
        store.budget.refresh_rss_if_stale();
        store.reduce_overage();
        store.release_free_segments(0);
        if step_bytes.is_none() {
            return;
        }
    }
}

/// Runs one reclaim step, and returns false if none is needed. It compresses only if `is_idle`: writers compress
/// incrementally, and a burst in this thread would only compete with them for CPU time.
fn reclaim_in_background(store: &Store, is_idle: bool) -> bool {
    store.budget.refresh_rss_if_stale();
    let is_short = store.get_surplus_bytes() < store.get_low_watermark_bytes() / 2;
    if !(is_short || is_idle) || store.is_compression_backlogged(0) {
        return false;
    }
    run_proactive_step(&mut store.lock_background_context(), SCAN_BYTES_PER_LOCK, is_short).is_some()
}
