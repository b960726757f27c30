//! The memory of the running command: its reservation, its scratch memory, and the keys that it must not evict.

use std::cell::{Cell, RefCell};

use super::{MemoryPurpose, RecordWriter, StoreGuard};
use crate::memory::{KIB, MemoryReservation, Quota};
use crate::store::raw::HashedKey;
use crate::store::segment_metadata::EvictionQueue;
use crate::store::{Store, StoreError};

/// A command that needs at most this much only checks that it is free. The budget's margin covers a race.
const MAX_UNRESERVED_BYTES: usize = 64 * KIB;
/// Bounds the linear search that each eviction makes during a transaction or a script.
const MAX_PINNED_KEY_COUNT: usize = 1024;

/// It has interior mutability, because a handler requests memory while it borrows values from the store.
pub struct CommandMemory<'s> {
    reservation: RefCell<MemoryReservation<'s>>,
    scratch_bytes: Cell<usize>,
    /// True if the command adds data. Other commands may use the read reserve.
    pub is_write: bool,
    pub operands: Option<Box<ProtectedOperands>>,
}

/// The keys that reclaiming for the running command does not evict.
pub struct ProtectedOperands {
    sorted_hashes: Vec<u64>,
    /// The memory of those that would be evictable otherwise.
    pub evictable_bytes: usize,
    skipped_count: usize,
}

impl ProtectedOperands {
    /// Returns true if `key` is an operand, and counts that a scan skips it.
    pub fn try_skip_key(&mut self, key: HashedKey) -> bool {
        let is_operand = self.sorted_hashes.binary_search(&key.hash()).is_ok();
        self.skipped_count += usize::from(is_operand);
        is_operand
    }

    /// Returns true if scans have passed the operands so often that no other key can be left.
    pub fn are_only_keys_left(&self) -> bool {
        const MAX_QUEUE_PASS_COUNT: usize = 64;
        self.skipped_count > MAX_QUEUE_PASS_COUNT * self.sorted_hashes.len()
    }
}

impl<'s> CommandMemory<'s> {
    #[inline]
    pub fn new(store: &'s Store) -> Self {
        Self {
            reservation: RefCell::new(store.budget.reserve_from_margin(0)),
            scratch_bytes: Cell::new(0),
            is_write: false,
            operands: None,
        }
    }

    #[inline]
    pub fn reservation_mut(&mut self) -> &mut MemoryReservation<'s> {
        self.reservation.get_mut()
    }
}

impl RecordWriter<'_> {
    /// See [`StoreGuard::check_reservation`].
    #[inline]
    pub fn check_reservation(&self, required_bytes: usize) -> Result<(), StoreError> {
        let total_bytes = self.memory.scratch_bytes.get().saturating_add(required_bytes);
        let missing_bytes = total_bytes.saturating_sub(self.memory.reservation.borrow().size_bytes());
        if missing_bytes == 0
            || (total_bytes <= MAX_UNRESERVED_BYTES
                && total_bytes as isize <= self.store.budget.get_available_bytes())
            || self.try_grow_reservation(missing_bytes)
        {
            Ok(())
        } else {
            Err(StoreError::RetryWithMemory(total_bytes))
        }
    }

    #[cold]
    fn try_grow_reservation(&self, missing_bytes: usize) -> bool {
        let purpose = if self.memory.is_write { MemoryPurpose::Write } else { MemoryPurpose::Temporary };
        let addition = if self.has_changed_key {
            Some(self.store.budget.reserve_bytes(missing_bytes))
        } else {
            self.store.try_reserve_behind_queue(missing_bytes, purpose)
        };
        addition.map(|addition| self.memory.reservation.borrow_mut().merge_reservation(addition)).is_some()
    }

    /// Accounts for `charged_bytes` that a write has just added to the store.
    #[inline]
    pub(super) fn consume_memory(&mut self, charged_bytes: usize) {
        self.state.reclaim_state.credit_bytes -= charged_bytes as isize;
        self.memory.reservation_mut().consume_bytes(charged_bytes);
    }

    #[inline(always)]
    pub(super) fn release_command_memory(&mut self) {
        let memory = &mut self.memory;
        if memory.reservation_mut().counted_bytes() > 0
            || memory.scratch_bytes.get() > 0
            || memory.operands.is_some()
        {
            self.release_counted_memory();
        }
        self.memory.is_write = false;
        *self.memory.reservation_mut() = self.store.budget.reserve_from_margin(0);
    }

    #[cold]
    fn release_counted_memory(&mut self) {
        // What a command reserved but did not store, it may have used for a copy that it has freed again.
        let unconsumed_bytes = self.memory.reservation_mut().counted_bytes();
        if unconsumed_bytes > MAX_UNRESERVED_BYTES || self.memory.scratch_bytes.get() > 0 {
            self.store.budget.record_freed_bytes(unconsumed_bytes.max(self.memory.scratch_bytes.get()));
        }
        self.memory = CommandMemory::new(self.store);
    }
}

impl StoreGuard<'_> {
    /// Extends the command's reservation to `required_bytes` besides its scratch memory. If they are not free, it returns
    /// [`StoreError::RetryWithMemory`]. Call it before the first change: after that, it succeeds even beyond the limit.
    pub fn check_reservation(&self, required_bytes: usize) -> Result<(), StoreError> {
        self.writer.check_reservation(required_bytes)
    }

    /// Like [`check_reservation`](Self::check_reservation), for `additional_bytes` of temporary memory that stays
    /// reserved until the command ends. Beyond [`Quota::CommandMemory`], it uses only memory that is already free.
    pub fn reserve_scratch_memory(&self, additional_bytes: usize) -> Result<(), StoreError> {
        let scratch_bytes = self.writer.memory.scratch_bytes.get().saturating_add(additional_bytes);
        let missing_bytes =
            scratch_bytes.saturating_sub(self.writer.memory.reservation.borrow().size_bytes());
        if missing_bytes == 0 || self.writer.try_grow_reservation(missing_bytes) {
            self.writer.memory.scratch_bytes.set(scratch_bytes);
            Ok(())
        } else {
            Err(self.request_scratch_memory(scratch_bytes))
        }
    }

    /// Returns the error for a command that lacks memory and needs `total_bytes` of scratch memory.
    pub fn request_scratch_memory(&self, total_bytes: usize) -> StoreError {
        if total_bytes <= self.store().budget.get_quota_bytes(Quota::CommandMemory) {
            StoreError::RetryWithMemory(total_bytes)
        } else {
            StoreError::ScratchTooLarge
        }
    }

    /// Keeps this guard's reclaiming from evicting `keys` until the command ends. The command must hold no shard lock.
    pub fn protect_operands(&mut self, mut keys: Vec<HashedKey>) {
        keys.sort_unstable_by_key(|key| key.hash());
        keys.dedup_by_key(|key| key.hash());
        let pool = &self.store().index.segment_pool;
        let mut evictable_bytes = 0;
        for &key in &keys {
            if let Some(record) = self.locks.lock_entry(key).as_record()
                && pool.get_record_segment(*record).metadata.queue() != EvictionQueue::NonEvictable
            {
                evictable_bytes += record.get_memory_bytes();
            }
            self.locks.unlock_shards();
        }
        let sorted_hashes = keys.iter().map(|key| key.hash()).collect();
        self.writer.memory.operands =
            Some(Box::new(ProtectedOperands { sorted_hashes, evictable_bytes, skipped_count: 0 }));
    }

    /// Makes this guard's reclaiming evict other keys than `keys`, so that a transaction or a script does not lose a key
    /// between two of its commands.
    pub fn pin_keys(&mut self, keys: &[HashedKey]) {
        let pinned_hashes = &mut self.writer.pinned_key_hashes;
        for key in keys.iter().take(MAX_PINNED_KEY_COUNT - pinned_hashes.len()) {
            if pinned_hashes.last() != Some(&key.hash()) {
                pinned_hashes.push(key.hash());
            }
        }
    }

    /// Starts a transaction or a script. Its first change makes it [irrevocable](Self::is_irrevocable).
    pub fn begin_atomic_commands(&mut self) {
        self.writer.pinned_key_hashes.clear();
        self.atomic_state = AtomicState::Started(self.writer.counters.operations.change_count.get_value());
    }

    /// Marks the running transaction as [irrevocable](Self::is_irrevocable).
    pub fn admit_atomic_commands(&mut self) {
        self.atomic_state = AtomicState::Admitted;
    }

    /// Returns true if the latest transaction or script can no longer be rejected as a whole.
    #[inline]
    pub fn is_irrevocable(&self) -> bool {
        match self.atomic_state {
            AtomicState::NotStarted => false,
            AtomicState::Started(change_count) => {
                change_count != self.writer.counters.operations.change_count.get_value()
            }
            AtomicState::Admitted => true,
        }
    }
}

/// The progress of the latest transaction or script on a guard.
#[derive(Clone, Copy)]
pub(super) enum AtomicState {
    NotStarted,
    /// The context's count of changes at the start.
    Started(u64),
    Admitted,
}
