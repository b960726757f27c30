//! How many threads and contexts a memory limit allows. Each has a fixed cost, so their numbers follow the current
//! limit. See `docs/memory.md`.

use crate::memory::{MIB, PROCESS_BASELINE_BYTES};

/// A worker's stack, buffers and allocator caches take about 1/16 of this.
const LIMIT_BYTES_PER_WORKER: usize = 4 * MIB;
/// A context's open segments and codecs take up to 1/8 of this.
const LIMIT_BYTES_PER_CONTEXT: usize = 16 * MIB;
/// The sweeper, the trainer, the disk reclaimer, the snapshot writer and the cluster's two threads; not the compressors.
pub(super) const FIXED_BACKGROUND_THREAD_COUNT: usize = 6;
const CONTEXTS_PER_HELPER_THREAD: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct ThreadPlan {
    limit_bytes: usize,
    /// The `threads` setting.
    max_worker_count: usize,
}

impl ThreadPlan {
    #[inline]
    pub fn new(limit_bytes: usize, max_worker_count: usize) -> Self {
        Self { limit_bytes, max_worker_count }
    }

    /// Returns the number of worker threads that serve connections.
    pub fn count_workers(self) -> usize {
        (self.limit_bytes.saturating_sub(PROCESS_BASELINE_BYTES) / LIMIT_BYTES_PER_WORKER)
            .clamp(1, self.max_worker_count)
    }

    /// Returns the index of the context that worker `worker_index` uses. Workers may share one.
    #[inline]
    pub fn select_context(self, worker_index: usize) -> usize {
        worker_index % self.count_foreground_contexts()
    }

    #[inline]
    pub fn count_foreground_contexts(self) -> usize {
        self.count_affordable_contexts().min(self.max_worker_count)
    }

    pub fn count_background_contexts(self) -> usize {
        self.count_affordable_contexts().min(FIXED_BACKGROUND_THREAD_COUNT + self.count_helper_threads())
    }

    /// Returns the number of foreground contexts that have their own open segments. In the smallest caches, the only
    /// one shares those of the background.
    #[inline]
    pub fn count_segment_owners(self) -> usize {
        if self.count_affordable_contexts() > 1 { self.count_foreground_contexts() } else { 0 }
    }

    /// Returns the number of compressor threads, which is also that of disk reader threads.
    pub fn count_helper_threads(self) -> usize {
        1 + self.count_foreground_contexts() / CONTEXTS_PER_HELPER_THREAD
    }

    #[inline]
    fn count_affordable_contexts(self) -> usize {
        (self.limit_bytes / LIMIT_BYTES_PER_CONTEXT).max(1)
    }
}
