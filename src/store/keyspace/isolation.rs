//! Locking that spans several commands: of all workers, of a transaction's keys, and of the whole index.

use parking_lot::FairMutexGuard;

use super::StoreGuard;
use super::worker_context::WorkerState;
use crate::store::raw::HashedKey;

impl StoreGuard<'_> {
    /// Excludes every other thread from the store until this guard is dropped. Other threads may run commands before
    /// this call returns.
    pub fn lock_all_workers(&mut self) {
        debug_assert!(self.locks.is_unlocked());
        if self.all_workers_lock.is_some() {
            return;
        }
        let store = self.store();
        // Another thread may hold its context while it waits for this reservation or for the index lock.
        self.writer.memory.reservation_mut().consume_bytes(usize::MAX);
        self.locks.downgrade_index_lock();
        // The mutex's holder is waiting for this context, so release the context while blocking.
        let guard = store.all_workers_mutex.try_lock();
        let guard = guard.unwrap_or_else(|| {
            FairMutexGuard::unlocked(&mut self.writer.state, || store.lock_all_workers_mutex())
        });
        let other_contexts =
            store.worker_contexts.iter().enumerate().filter(|&(index, _)| index != self.context_index);
        self.all_workers_lock =
            Some((other_contexts.map(|(_, context)| context.state.lock()).collect(), guard));
        self.locks.try_lock_index();
        self.refresh_time();
    }

    /// Locks `keys` across several commands, which must access no other key. Two such transactions can block each
    /// other's reclaiming, so this locks all workers instead unless the result of `estimate_required_bytes` is free. That
    /// function receives the size in bytes of the largest value among `keys`.
    pub fn lock_transaction_keys(
        &mut self,
        keys: &[HashedKey],
        estimate_required_bytes: impl FnOnce(usize) -> usize,
    ) {
        let store = self.store();
        self.lock_keys(keys);
        self.prefetch_keys(keys.iter().copied());
        let value_sizes = keys
            .iter()
            .filter_map(|&key| Some(self.locks.lock_entry(key).as_record()?.get_footprint().raw_bytes));
        if store.has_memory_for(
            estimate_required_bytes(value_sizes.max().unwrap_or(0))
                .saturating_mul(store.count_open_segment_sets()),
        ) {
            self.locks.retain_locks();
            self.refresh_time();
        } else {
            self.unlock_keys();
            self.lock_all_workers();
        }
    }

    /// Returns true if [`lock_transaction_keys`](Self::lock_transaction_keys) is usable and allows more concurrency
    /// than [`lock_all_workers`](Self::lock_all_workers).
    pub fn should_lock_transaction_keys(&self) -> bool {
        self.store().get_thread_plan().count_foreground_contexts() > 1
            && self.all_workers_lock.is_none()
            && self.store().disk_tier().is_none()
    }

    /// Makes the next [`unlock_keys`](Self::unlock_keys) release the transaction's keys.
    pub fn release_transaction_keys(&mut self) {
        self.locks.end_lock_retention();
    }

    /// Iterates over the state of every context that this guard has locked.
    pub(in crate::store) fn iter_locked_states(&mut self) -> impl Iterator<Item = &mut WorkerState> {
        let other_contexts = self.all_workers_lock.iter_mut().flat_map(|(other_contexts, _)| other_contexts);
        other_contexts.chain([&mut self.writer.state]).map(|state| &mut **state)
    }

    /// Takes the exclusive index lock, which makes shard locks unnecessary, if the store has one worker and no
    /// background thread is using the index. Background threads then block until this guard is dropped or the lock
    /// is [downgraded](Self::downgrade_index_lock).
    pub fn try_lock_index(&mut self) {
        self.locks.try_lock_index();
    }

    /// Returns to shard locking. Call it before a command that may run long or wait for another thread.
    #[inline]
    pub fn downgrade_index_lock(&mut self) {
        if self.all_workers_lock.is_none() {
            self.locks.downgrade_index_lock();
        }
    }
}
