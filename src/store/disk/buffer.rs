//! Aligned buffers for direct I/O, and a pool of them for small reads.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::memory::{KIB, MemoryBudget, MemoryCategory, MemoryCharge, Quota};

const MAX_POOLED_BUFFER_BYTES: usize = 64 * KIB;

/// A buffer whose address and length are multiples of the sector size.
pub struct AlignedBuffer {
    bytes: Box<[u8]>,
    aligned_offset: usize,
    len: usize,
    _charge: MemoryCharge,
}

impl AlignedBuffer {
    pub fn new(budget: &Arc<MemoryBudget>, len: usize, sector_bytes: usize) -> Self {
        let len = len.next_multiple_of(sector_bytes);
        let bytes = Box::from(vec![0; Self::compute_allocation_bytes(len, sector_bytes)]);
        let aligned_offset = <[u8]>::as_ptr(&bytes).addr().wrapping_neg() % sector_bytes;
        Self { _charge: budget.charge_bytes(MemoryCategory::Other, bytes.len()), bytes, aligned_offset, len }
    }

    /// Returns the allocation size for `len` bytes: one extra sector for alignment, and one to make reuse likely.
    pub fn compute_allocation_bytes(len: usize, sector_bytes: usize) -> usize {
        len.next_multiple_of(sector_bytes) + 2 * sector_bytes
    }

    pub fn get_allocated_bytes(&self) -> usize {
        self.bytes.len()
    }
}

impl Deref for AlignedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.aligned_offset..][..self.len]
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.aligned_offset..][..self.len]
    }
}

/// Reusable read buffers. A full cache returns freed memory to the OS immediately, and faulting it in again
/// would cost more than the read.
pub struct BufferPool {
    budget: Arc<MemoryBudget>,
    sector_bytes: usize,
    free_list: Mutex<FreeList>,
}

#[derive(Default)]
struct FreeList {
    buffers: Vec<AlignedBuffer>,
    allocated_bytes: usize,
    is_recently_used: bool,
}

impl BufferPool {
    pub fn new(budget: &Arc<MemoryBudget>, sector_bytes: usize) -> Self {
        Self { budget: Arc::clone(budget), sector_bytes, free_list: Mutex::default() }
    }

    /// Returns a buffer for `len` bytes with unspecified contents. A pooled buffer of unsuitable size is dropped,
    /// so that the pool adapts to the sizes being read.
    pub fn acquire_buffer(&self, len: usize) -> AlignedBuffer {
        let len = len.next_multiple_of(self.sector_bytes);
        let pooled_buffer = {
            let free_list = &mut *self.free_list.lock();
            free_list
                .buffers
                .pop()
                .inspect(|buffer| free_list.allocated_bytes -= buffer.get_allocated_bytes())
        };
        let max_allocated_bytes = AlignedBuffer::compute_allocation_bytes(2 * len, self.sector_bytes);
        match pooled_buffer.filter(|buffer| {
            (buffer.aligned_offset + len..=max_allocated_bytes).contains(&buffer.get_allocated_bytes())
        }) {
            Some(buffer) => AlignedBuffer { len, ..buffer },
            None => AlignedBuffer::new(&self.budget, len, self.sector_bytes),
        }
    }

    pub fn release_buffer(&self, buffer: AlignedBuffer) {
        let mut free_list = self.free_list.lock();
        if buffer.get_allocated_bytes() <= MAX_POOLED_BUFFER_BYTES
            && free_list.allocated_bytes < self.budget.get_quota_bytes(Quota::DiskBuffers)
        {
            free_list.allocated_bytes += buffer.get_allocated_bytes();
            free_list.is_recently_used = true;
            free_list.buffers.push(buffer);
        }
    }

    /// Frees all pooled buffers if none was released to the pool since the last call.
    pub fn free_unused_buffers(&self) {
        let mut free_list = self.free_list.lock();
        if !std::mem::take(&mut free_list.is_recently_used) {
            let unused_buffers = std::mem::take(&mut *free_list);
            // Deallocate outside the lock.
            drop(free_list);
            drop(unused_buffers);
        }
    }
}
