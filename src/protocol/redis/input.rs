//! A connection's own buffer for received bytes that have not been executed. Most connections need none.

use std::sync::Arc;

use crate::memory::{MemoryBudget, MemoryCategory, MemoryCharge};
use crate::sys::process::prefault_buffer;

/// A smaller read does not justify its system call.
pub const MIN_READ_BYTES: usize = 512;

pub struct InputBuffer {
    pub bytes: Vec<u8>,
    /// The length of the prefix that has been executed.
    consumed_bytes: usize,
    charge: MemoryCharge,
    /// Reserved for executing a request with many arguments.
    scratch_charge: MemoryCharge,
}

impl InputBuffer {
    pub fn new(budget: &Arc<MemoryBudget>, bytes: &[u8]) -> Box<Self> {
        Box::new(Self {
            bytes: bytes.to_vec(),
            consumed_bytes: 0,
            charge: budget.charge_bytes(MemoryCategory::ClientBuffers, bytes.len()),
            scratch_charge: budget.charge_bytes(MemoryCategory::ClientBuffers, 0),
        })
    }

    pub fn get_pending_bytes(&self) -> &[u8] {
        &self.bytes[self.consumed_bytes..]
    }

    pub fn get_heap_bytes(&self) -> usize {
        self.charge.size_bytes() + self.scratch_charge.size_bytes()
    }

    pub fn consume_bytes(&mut self, byte_count: usize) {
        self.consumed_bytes += byte_count;
    }

    pub fn is_full(&self) -> bool {
        self.bytes.capacity() - self.bytes.len() < MIN_READ_BYTES
    }

    pub fn resize_buffer(&mut self, capacity_bytes: usize, working_bytes: usize) {
        self.scratch_charge.set_size(working_bytes);
        self.bytes.drain(..self.consumed_bytes);
        self.consumed_bytes = 0;
        self.bytes.reserve_exact(capacity_bytes - self.bytes.len());
        self.bytes.shrink_to(capacity_bytes);
        prefault_buffer(&mut self.bytes);
        // Replace the charge instead of resizing it, so that the budget records the old buffer as freed.
        self.charge = self.charge.budget().charge_bytes(MemoryCategory::ClientBuffers, self.bytes.capacity());
    }
}
