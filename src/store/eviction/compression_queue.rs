//! The blobs that wait for background compression.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use crate::store::raw::HashedKey;

/// A key beyond this count is not queued, and its value stays uncompressed. Writers wait at half of this count.
const MAX_PENDING_JOBS: usize = 4096;

#[derive(Default)]
pub struct CompressionQueue {
    pending_jobs: Mutex<VecDeque<CompressionJob>>,
    job_added: Condvar,
    pub job_finished: Notify,
    pending_bytes: AtomicUsize,
}

struct CompressionJob {
    physical_database: u8,
    key: Box<[u8]>,
    value_bytes: usize,
}

impl CompressionQueue {
    pub fn enqueue_key(&self, key: HashedKey, value_bytes: usize) {
        let mut jobs = self.pending_jobs.lock();
        if jobs.len() < MAX_PENDING_JOBS {
            jobs.push_back(CompressionJob {
                physical_database: key.get_physical_database(),
                key: key.bytes().into(),
                value_bytes,
            });
            self.pending_bytes.fetch_add(value_bytes, Relaxed);
            self.job_added.notify_one();
        }
    }

    /// Blocks until a job is pending or `timeout` elapses.
    pub fn wait_for_job(&self, timeout: Duration) {
        self.job_added.wait_while_for(&mut self.pending_jobs.lock(), |jobs| jobs.is_empty(), timeout);
    }

    /// Returns true if more than `max_bytes` are pending, or the queue is half full.
    pub fn is_backlogged(&self, max_bytes: isize) -> bool {
        self.pending_bytes.load(Relaxed) as isize > max_bytes
            || self.pending_jobs.lock().len() >= MAX_PENDING_JOBS / 2
    }

    /// Calls `compress` with the physical database and key of the next job. Returns false if there is none.
    pub fn run_next_job(&self, compress: impl FnOnce(u8, &[u8])) -> bool {
        let Some(job) = self.pending_jobs.lock().pop_front() else { return false };
        compress(job.physical_database, &job.key);
        self.pending_bytes.fetch_sub(job.value_bytes, Relaxed);
        self.job_finished.notify_waiters();
        true
    }
}
