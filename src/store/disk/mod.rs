//! The disk tier: cold values move to a file instead of being evicted. See `docs/disk.md`.
//!
//! A demoted key stays in memory, with a stub instead of its value. The `block_log` appends values to the
//! `file` one block at a time, and the `block_allocator` counts the references into each block, so that none is
//! reused too early. Commands start `pending_reads`, which the reader threads of `reads` execute concurrently,
//! each into a `buffer`. `values` writes and releases single values, the `promotion_filter` selects those to
//! load back into memory, and `reclaim` selects and copies blocks when few are free. The tier never accesses a key.
//!
//! The tier's locks are acquired after shard locks. Its reader and writer threads never lock the store.

mod block_allocator;
mod block_log;
mod buffer;
mod file;
mod pending_reads;
mod promotion_filter;
mod reads;
mod reclaim;
mod values;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

pub(super) use block_allocator::ReclaimAction;
pub(super) use block_log::MIN_WRITE_BUFFER_COUNT;
pub use pending_reads::{DiskLocation, PendingReads};

use super::stub::DISK_BLOCK_BYTES;
use super::{MonotonicClock, StoreError};
use crate::memory::MemoryBudget;
use crate::sys::aio::AioReader;
use block_log::BlockLog;
use buffer::BufferPool;
use file::DiskTierFile;
use promotion_filter::PromotionFilter;
use reads::ReadRegistry;

pub const MIN_TIER_BYTES: usize = 16 * DISK_BLOCK_BYTES;
/// The range that a [`DiskExtent`](super::stub::DiskExtent) can address.
pub const MAX_TIER_BYTES: usize = DISK_BLOCK_BYTES << 22;

pub struct DiskTier {
    disk: Arc<SharedDiskState>,
    threads: Vec<JoinHandle<()>>,
    /// Demotes every value before each access, to test the tier.
    pub is_eager: bool,
    promotion_filter: PromotionFilter,
}

/// The state shared with the reader and writer threads.
struct SharedDiskState {
    budget: Arc<MemoryBudget>,
    clock: Arc<MonotonicClock>,
    file: DiskTierFile,
    log: BlockLog,
    reads: ReadRegistry,
    buffer_pool: BufferPool,
    counters: DiskTierStats<AtomicU64>,
    /// The time of the last logged error, in seconds since `started_at`.
    last_error_logged_at_secs: AtomicU64,
    started_at: std::time::Instant,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DiskTierStats<T = u64> {
    /// The number of values currently on disk.
    pub value_count: T,
    pub demotion_count: T,
    pub promotion_count: T,
    pub eviction_count: T,
    pub read_count: T,
    /// The number of values that a thread waited for while it held a shard lock.
    pub synchronous_read_count: T,
    pub bytes_read: T,
    pub bytes_written: T,
    /// The part of `bytes_written` that compaction copied within the file.
    pub bytes_rewritten: T,
    pub read_error_count: T,
    pub write_error_count: T,
}

impl DiskTier {
    pub(super) fn open_directory(
        budget: &Arc<MemoryBudget>,
        clock: &Arc<MonotonicClock>,
        reader_count: usize,
        directory: &Path,
        size_bytes: usize,
        is_eager: bool,
    ) -> io::Result<Self> {
        let block_count = (size_bytes.clamp(MIN_TIER_BYTES, MAX_TIER_BYTES) / DISK_BLOCK_BYTES) as u32;
        // Created first, so that a failure leaves the file untouched.
        let readers = (0..reader_count)
            .map(|_| AioReader::new())
            .collect::<io::Result<Vec<_>>>()
            .map_err(|error| io::Error::new(error.kind(), format!("cannot start the disk tier: {error}")))?;
        let (file, recovered_blocks) =
            DiskTierFile::open_file(directory, block_count, budget).map_err(|error| {
                io::Error::new(
                    error.kind(),
                    format!("cannot use {} for the disk tier: {error}", directory.display()),
                )
            })?;
        let disk = Arc::new(SharedDiskState {
            budget: Arc::clone(budget),
            clock: Arc::clone(clock),
            buffer_pool: BufferPool::new(budget, file.sector_bytes),
            file,
            log: BlockLog::new(budget, block_count, &recovered_blocks),
            reads: ReadRegistry::default(),
            counters: DiskTierStats::default(),
            last_error_logged_at_secs: u64::MAX.into(),
            started_at: std::time::Instant::now(),
        });
        let mut tier =
            Self { disk, threads: Vec::new(), is_eager, promotion_filter: PromotionFilter::new(budget) };
        tier.spawn_thread("disk-writer", SharedDiskState::run_writer_loop)?;
        for reader in readers {
            tier.spawn_thread("disk-reader", |disk| disk.run_reader_loop(reader))?;
        }
        Ok(tier)
    }

    fn spawn_thread(
        &mut self,
        thread_name: &str,
        run_loop: impl FnOnce(&SharedDiskState) + Send + 'static,
    ) -> io::Result<()> {
        let disk = Arc::clone(&self.disk);
        self.threads.push(thread::Builder::new().name(thread_name.into()).spawn(move || run_loop(&disk))?);
        Ok(())
    }

    pub(super) fn counters(&self) -> &DiskTierStats<AtomicU64> {
        &self.disk.counters
    }

    pub fn get_stats(&self) -> DiskTierStats {
        let counters = &self.disk.counters;
        DiskTierStats {
            value_count: counters.value_count.load(Relaxed),
            demotion_count: counters.demotion_count.load(Relaxed),
            promotion_count: counters.promotion_count.load(Relaxed),
            eviction_count: counters.eviction_count.load(Relaxed),
            read_count: counters.read_count.load(Relaxed),
            synchronous_read_count: counters.synchronous_read_count.load(Relaxed),
            bytes_read: counters.bytes_read.load(Relaxed),
            bytes_written: counters.bytes_written.load(Relaxed),
            bytes_rewritten: counters.bytes_rewritten.load(Relaxed),
            read_error_count: counters.read_error_count.load(Relaxed),
            write_error_count: counters.write_error_count.load(Relaxed),
        }
    }

    /// Makes the next `error_count` reads and writes fail with an error of `kind`.
    #[cfg(test)]
    pub fn inject_errors(&self, kind: io::ErrorKind, error_count: usize) {
        *self.disk.file.injected_errors.lock() = vec![kind; error_count];
    }

    /// Returns the number of bytes in the file that are still referenced.
    pub fn get_used_bytes(&self) -> u64 {
        self.disk.log.update_allocator(|allocator| allocator.sum_live_bytes())
    }

    /// Returns true if values are demoted faster than the disk accepts them, so that writing clients should wait.
    #[inline]
    pub fn is_backlogged(&self) -> bool {
        self.disk.log.is_backlogged()
    }

    pub fn wait_for_backlog(&self) -> impl Future<Output = ()> + Send + use<> {
        let disk = Arc::clone(&self.disk);
        async move { disk.log.wait_for_backlog().await }
    }

    /// Frees the pooled read buffers if none was used since the last call.
    pub(super) fn free_unused_buffers(&self) {
        self.disk.buffer_pool.free_unused_buffers();
    }

    /// Resizes the write buffer pool and the promotion filter for the current memory limit.
    pub(super) fn fit_to_limit(&self) {
        self.disk.log.fit_buffers_to_limit(&self.disk.budget);
        self.promotion_filter.table.fit_to_limit();
    }

    /// Makes the file durable for the next start, and returns the generation id by which a snapshot refers to this
    /// state. The tier must not be modified afterwards.
    pub fn commit_generation(&self) -> io::Result<u64> {
        self.disk.log.flush_blocks();
        let generation_id = fastrand::u64(1..);
        self.disk
            .file
            .write_header(
                generation_id,
                &self.disk.log.update_allocator(|allocator| allocator.list_used_blocks()),
            )
            .map(|()| generation_id)
    }

    /// Returns true if the file is unchanged since `generation_id` was committed.
    pub fn has_generation_id(&self, generation_id: u64) -> bool {
        generation_id != 0 && self.disk.file.generation_id() == generation_id
    }

    /// Frees the recovered blocks that no loaded key references. No snapshot matches the file afterwards.
    pub fn invalidate_generation(&self) -> io::Result<()> {
        self.disk.file.write_header(0, &[])?;
        self.disk.log.update_allocator(|allocator| allocator.release_recovered_blocks());
        Ok(())
    }

    /// Deletes the file, for a shutdown that leaves no snapshot referencing it.
    pub fn remove_file(&self) -> io::Result<()> {
        self.disk.file.remove_file()
    }
}

impl Drop for DiskTier {
    fn drop(&mut self) {
        self.disk.log.stop_writer();
        self.disk.reads.stop_readers();
        for thread in self.threads.drain(..) {
            // The panic hook has already reported a thread's panic.
            let _ = thread.join();
        }
    }
}

impl SharedDiskState {
    fn report_read_error(&self, cause: &dyn std::fmt::Display) {
        self.report_error(
            &self.counters.read_error_count,
            "disk tier value is corrupt, deleting its key",
            cause,
        );
    }

    /// Counts a failed read. Returns `Ok` only if it proves that the value is lost: the file ends before it.
    fn check_read_error(&self, error: &io::Error) -> Result<(), StoreError> {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            self.report_read_error(error);
            return Ok(());
        }
        self.report_error(&self.counters.read_error_count, "disk tier read failed, keeping the key", error);
        Err(StoreError::DiskRead(error.kind()))
    }

    /// Increments `counter` and logs the error, at most once per second, because a failing disk produces many.
    fn report_error(&self, counter: &AtomicU64, message: &str, cause: &dyn std::fmt::Display) {
        let total = counter.fetch_add(1, Relaxed) + 1;
        let now_secs = self.started_at.elapsed().as_secs();
        if self.last_error_logged_at_secs.swap(now_secs, Relaxed) != now_secs {
            tracing::error!(total, "{message}: {cause}");
        }
    }
}
