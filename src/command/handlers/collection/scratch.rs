//! Accounting for a command's temporary memory, such as a result under construction.

use crate::command::handlers::prelude::*;
use crate::memory::KIB;
use crate::store::StoreGuard;
use crate::store::types::{Collection, LargeEncoding};

/// Allocations up to this size are covered by the budget's margin and are not reserved.
const MAX_UNRESERVED_BYTES: usize = 64 * KIB;

/// One growing allocation of temporary memory. It stays reserved until the command ends. Reserve it before the
/// command's first write: if it is not free, the dispatcher reclaims memory and reruns the command.
///
/// A command whose memory grows in steps passes its errors to [`request_total_bytes`](Self::request_total_bytes), so
/// that it is rejected before it evicts for the first steps.
#[derive(Default)]
pub struct ScratchMemory {
    reserved_bytes: usize,
}

impl ScratchMemory {
    /// Reserves `size_bytes` of scratch memory.
    pub fn with_bytes(store: &StoreGuard, size_bytes: usize) -> CommandResult<Self> {
        let mut scratch = Self::default();
        if size_bytes > MAX_UNRESERVED_BYTES {
            scratch.grow_reservation(store, size_bytes)?;
        }
        Ok(scratch)
    }

    /// Reserves memory for a set or sorted set whose members have the given `member_lengths`.
    pub fn reserve_for_members(
        store: &StoreGuard,
        member_lengths: impl Iterator<Item = usize>,
    ) -> CommandResult {
        Self::with_bytes(store, member_lengths.map(Self::estimate_member_bytes).sum()).map(drop)
    }

    /// Returns the memory of one member of `member_len` bytes in a collection.
    pub fn estimate_member_bytes(member_len: usize) -> usize {
        /// The score, the hash table and tree entries, and the pointer to a long member.
        const OVERHEAD_BYTES_PER_MEMBER: usize = 56;
        // The allocator rounds sizes up by at most 25%.
        member_len + member_len / 4 + OVERHEAD_BYTES_PER_MEMBER
    }

    /// If `error` requests memory for one step, replaces it with a request for the command's whole scratch memory.
    pub fn request_total_bytes(
        store: &StoreGuard,
        error: CommandError,
        estimate_total_bytes: impl FnOnce() -> usize,
    ) -> CommandError {
        match error {
            CommandError::RetryWithMemory(step_bytes) => store
                .request_scratch_memory(Self::add_headroom(estimate_total_bytes()).max(step_bytes))
                .into(),
            error => error,
        }
    }

    /// Grows the reservation to at least `required_bytes`.
    #[inline]
    pub fn reserve_bytes(&mut self, store: &StoreGuard, required_bytes: usize) -> CommandResult {
        if required_bytes <= self.reserved_bytes.max(MAX_UNRESERVED_BYTES) {
            Ok(())
        } else {
            self.grow_reservation(store, Self::add_headroom(required_bytes))
        }
    }

    /// Grows the reservation to cover `result` after `element` is inserted.
    pub fn reserve_for_insert(
        &mut self,
        store: &StoreGuard,
        result: &Collection<impl LargeEncoding>,
        element: &[u8],
    ) -> CommandResult {
        self.reserve_bytes(store, result.get_heap_bytes() + result.estimate_growth_bytes(1) + element.len())
    }

    /// Adds 1/8, so that a growing allocation rarely has to extend its reservation.
    fn add_headroom(required_bytes: usize) -> usize {
        required_bytes.saturating_add(required_bytes / 8)
    }

    #[cold]
    fn grow_reservation(&mut self, store: &StoreGuard, new_size_bytes: usize) -> CommandResult {
        store.reserve_scratch_memory(new_size_bytes - self.reserved_bytes)?;
        self.reserved_bytes = new_size_bytes;
        Ok(())
    }
}
