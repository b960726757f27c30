//! In-flight reads and the reader threads. Concurrent requests for one extent share a single read.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use ahash::AHashMap;
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::SharedDiskState;
use super::buffer::AlignedBuffer;
use crate::store::stub::DiskExtent;
use crate::sys::aio::AioReader;

/// The memory that a read uses in addition to its buffer.
const READ_OVERHEAD_BYTES: usize = 2 * size_of::<DiskRead>();

#[derive(Default)]
pub struct ReadRegistry {
    reads_by_extent: Mutex<AHashMap<DiskExtent, Weak<DiskRead>>>,
    queue: Mutex<ReadQueue>,
    read_queued: Condvar,
    memory_bytes: AtomicUsize,
    memory_freed: Notify,
}

#[derive(Default)]
struct ReadQueue {
    /// The reads that no reader thread has dequeued yet.
    reads: VecDeque<Weak<DiskRead>>,
    is_closed: bool,
}

/// The read of one extent, which it retains until it is dropped.
pub struct DiskRead {
    disk: Arc<SharedDiskState>,
    extent: DiskExtent,
    /// The thread that takes this buffer performs the read.
    unfilled_buffer: Mutex<Option<AlignedBuffer>>,
    result: OnceLock<io::Result<AlignedBuffer>>,
    completed: Notify,
    memory_bytes: usize,
}

impl ReadRegistry {
    pub fn find_read(&self, extent: DiskExtent) -> Option<Arc<DiskRead>> {
        self.reads_by_extent.lock().get(&extent).and_then(Weak::upgrade)
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes.load(Relaxed)
    }

    /// Waits until the reads use at most `max_bytes` of memory.
    pub async fn wait_for_memory(&self, max_bytes: usize) {
        loop {
            let memory_freed = self.memory_freed.notified();
            if self.memory_bytes() <= max_bytes {
                return;
            }
            memory_freed.await;
        }
    }

    pub fn stop_readers(&self) {
        self.queue.lock().is_closed = true;
        self.read_queued.notify_all();
    }
}

impl DiskRead {
    pub fn is_complete(&self) -> bool {
        self.result.get().is_some()
    }

    pub async fn wait_for_completion(&self) {
        let notified = self.completed.notified();
        if !self.is_complete() {
            notified.await;
        }
    }

    /// Performs the read, or blocks until the thread that is performing it finishes.
    pub fn read_synchronously(&self) -> Result<&[u8], &io::Error> {
        let file = &self.disk.file;
        if let Some(buffer) = self.take_buffer() {
            self.set_result(file.read_extent(self.extent, buffer));
        }
        // After an error was reported, the next request for the extent starts a new read.
        let result = self.result.wait().as_ref().inspect_err(|_| self.unregister());
        result.map(|buffer| &buffer[file.get_buffer_range(self.extent)])
    }

    /// Repeats a failed asynchronous read with `pread`, which needs no kernel resources for a queue, continues
    /// after EINTR and a short read, and returns `UnexpectedEof` only at the end of the file.
    fn retry_synchronously(&self) -> io::Result<AlignedBuffer> {
        let SharedDiskState { file, buffer_pool, .. } = &*self.disk;
        file.read_extent(self.extent, buffer_pool.acquire_buffer(file.get_buffer_range(self.extent).end))
    }

    fn unregister(&self) {
        let mut by_extent = self.disk.reads.reads_by_extent.lock();
        // Another read of the extent may have replaced this one's entry.
        if by_extent.get(&self.extent).is_some_and(|read| std::ptr::eq(read.as_ptr(), self)) {
            by_extent.remove(&self.extent);
        }
    }

    fn take_buffer(&self) -> Option<AlignedBuffer> {
        self.unfilled_buffer.lock().take()
    }

    fn set_result(&self, result: io::Result<AlignedBuffer>) {
        let counters = &self.disk.counters;
        let read_bytes = result.as_ref().map_or(0, |buffer| buffer.len());
        counters.read_count.fetch_add(1, Relaxed);
        counters.bytes_read.fetch_add(read_bytes as u64, Relaxed);
        self.result.get_or_init(|| result);
        self.completed.notify_waiters();
    }
}

impl Drop for DiskRead {
    fn drop(&mut self) {
        let buffer = self.result.take().and_then(Result::ok);
        let SharedDiskState { reads, buffer_pool, .. } = &*self.disk;
        self.unregister();
        self.disk.release_extents([self.extent]);
        if let Some(buffer) = buffer {
            buffer_pool.release_buffer(buffer);
        }
        reads.memory_bytes.fetch_sub(self.memory_bytes, Relaxed);
        reads.memory_freed.notify_waiters();
    }
}

impl SharedDiskState {
    pub(super) fn estimate_read_bytes(&self, extent: DiskExtent) -> usize {
        AlignedBuffer::compute_allocation_bytes(
            self.file.get_buffer_range(extent).end,
            self.file.sector_bytes,
        ) + READ_OVERHEAD_BYTES
    }

    /// Queues a read of `extent`, which the caller must have retained, or joins one that is in flight.
    pub(super) fn start_read(self: &Arc<Self>, extent: DiskExtent) -> Arc<DiskRead> {
        self.reads.find_read(extent).unwrap_or_else(|| {
            let read = self.create_read(extent);
            if !read.is_complete() {
                self.reads.queue.lock().reads.push_back(Arc::downgrade(&read));
                self.reads.read_queued.notify_one();
            }
            read
        })
    }

    /// Creates and registers a read. It is already complete if `extent` is still in a write buffer.
    pub(super) fn create_read(self: &Arc<Self>, extent: DiskExtent) -> Arc<DiskRead> {
        let buffer_range = self.file.get_buffer_range(extent);
        let mut buffer = self.buffer_pool.acquire_buffer(buffer_range.end);
        let memory_bytes = buffer.get_allocated_bytes() + READ_OVERHEAD_BYTES;
        let (unfilled_buffer, result) = if self.log.retain_and_copy_extent(extent, &mut buffer[buffer_range])
        {
            (None.into(), Ok(buffer).into())
        } else {
            (Some(buffer).into(), OnceLock::new())
        };
        let read = Arc::new(DiskRead {
            disk: Arc::clone(self),
            extent,
            unfilled_buffer,
            result,
            completed: Notify::new(),
            memory_bytes,
        });
        self.reads.memory_bytes.fetch_add(memory_bytes, Relaxed);
        self.reads.reads_by_extent.lock().insert(extent, Arc::downgrade(&read));
        read
    }

    pub(super) fn run_reader_loop(&self, mut reader: AioReader<Arc<DiskRead>, AlignedBuffer>) {
        loop {
            let mut queue = self.reads.queue.lock();
            let has_no_work =
                |queue: &mut ReadQueue| queue.reads.is_empty() && reader.is_idle() && !queue.is_closed;
            self.reads.read_queued.wait_while(&mut queue, has_no_work);
            let ReadQueue { reads, is_closed: false } = &mut *queue else { return };
            let batch: Vec<_> = reads.drain(..reads.len().min(reader.count_free_slots())).collect();
            drop(queue);
            for read in batch.iter().filter_map(Weak::upgrade) {
                if let Some(buffer) = read.take_buffer() {
                    self.file.start_read(&mut reader, read.extent, buffer, read);
                }
            }
            reader.submit_and_poll(|read, result| {
                #[cfg(test)]
                let result = self.file.take_injected_error().and(result);
                read.set_result(result.or_else(|_| read.retry_synchronously()));
            });
        }
    }
}
