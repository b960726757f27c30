//! The protocol front ends, which translate requests into commands for the dispatcher.

pub mod http;
pub mod redis;

use crate::memory::MemoryReservation;
use crate::store::{MemoryPurpose, Store, StoreError, reserve_memory};

/// Reserves `size_bytes` for a connection's buffer, and evicts keys on the context of `worker_index` if necessary.
fn reserve_buffer_memory(
    store: &Store,
    worker_index: usize,
    size_bytes: usize,
) -> Result<MemoryReservation<'_>, StoreError> {
    reserve_memory(&mut store.lock_context_or_restrict(worker_index), size_bytes, MemoryPurpose::Temporary)
}
