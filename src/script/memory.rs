//! The memory of scripts. Every allocation is checked against their limit, and reserved in the budget, before it
//! is made.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::context::{AbortReason, ScriptContext};
use super::lua::LuaStack;
use crate::memory::{KIB, MIB, MemoryBudget, MemoryCategory, MemoryCharge, Quota};
use crate::sys::allocator::round_to_size_class;

/// The memory charge changes in steps of this size, so that few allocations update the shared budget.
pub const MEMORY_STEP_BYTES: usize = 64 * KIB;
/// Scripts may use this many bytes even if no memory can be reclaimed, so that they can still read and delete keys.
const GUARANTEED_MEMORY_BYTES: usize = MIB;
/// At least this much is allocated between two forced garbage collections.
const MIN_COLLECTION_INTERVAL_BYTES: usize = 256 * KIB;

pub struct ScriptMemory {
    budget: Arc<MemoryBudget>,
    used_bytes: Cell<usize>,
    /// The value of `used_bytes` at which a garbage collection is forced.
    collection_threshold_bytes: Cell<usize>,
    /// An upper bound of the length of the long strings in the heap.
    max_string_bytes: Cell<usize>,
    charge: RefCell<MemoryCharge>,
    /// The budget's untracked memory when the script started.
    initial_untracked_bytes: Cell<usize>,
}

impl ScriptMemory {
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            budget: Arc::clone(budget),
            used_bytes: Cell::new(0),
            collection_threshold_bytes: Cell::new(MIN_COLLECTION_INTERVAL_BYTES),
            max_string_bytes: Cell::new(0),
            charge: RefCell::new(budget.charge_bytes(MemoryCategory::Other, 0)),
            initial_untracked_bytes: Cell::new(budget.get_untracked_bytes()),
        }
    }

    pub fn reset_for_script(&self) {
        self.initial_untracked_bytes.set(self.budget.get_untracked_bytes());
    }

    /// Returns true if the script has left more than `max_bytes` resident beside its blocks. A few live blocks can
    /// keep many pages of freed ones from being reused, and only a measurement shows that.
    fn exceeds_fragmentation_limit(&self, max_bytes: usize) -> bool {
        // Below this, the growth may come from other threads.
        let tolerance_bytes = self.budget.limit_bytes() / 32;
        let max_untracked_bytes = self.initial_untracked_bytes.get() + max_bytes.max(tolerance_bytes);
        if self.budget.get_untracked_bytes() <= max_untracked_bytes {
            return false;
        }
        self.budget.purge_dirty_pages();
        self.budget.get_untracked_bytes() > max_untracked_bytes
    }
}

/// Counts `reserved_bytes` against the script's memory until it is dropped.
pub struct ScriptReservation<'c> {
    context: &'c ScriptContext,
    reserved_bytes: usize,
}

impl Drop for ScriptReservation<'_> {
    fn drop(&mut self) {
        self.context.release_bytes(self.reserved_bytes);
    }
}

impl<'vm> LuaStack<'vm> {
    /// Calls `allocate`, which allocates `size_bytes` outside the Lua heap. Stops the script if they are denied.
    #[inline]
    pub fn reserve_memory<R>(
        &self,
        size_bytes: usize,
        allocate: impl FnOnce() -> R,
    ) -> (R, ScriptReservation<'vm>) {
        self.collect_garbage_if_due(size_bytes);
        let result = self.context.acquire_bytes(size_bytes, allocate).unwrap_or_else(|| self.raise_abort());
        (result, ScriptReservation { context: self.context, reserved_bytes: size_bytes })
    }
}

impl ScriptContext {
    pub fn used_bytes(&self) -> usize {
        self.memory.used_bytes.get()
    }

    pub fn get_max_string_bytes(&self) -> usize {
        self.memory.max_string_bytes.get()
    }

    pub fn record_long_string(&self, size_bytes: usize) {
        self.memory.max_string_bytes.update(|max_bytes| max_bytes.max(size_bytes));
    }

    /// Returns the maximum size in bytes of the VM's memory, and also of a script's result.
    pub fn get_memory_limit(&self) -> usize {
        self.memory.budget.get_quota_bytes(Quota::Scripts)
    }

    /// Returns the size in bytes up to which a string or a result is written without being measured first.
    pub fn get_unmeasured_output_limit(&self) -> usize {
        (self.get_memory_limit() / 32).max(MEMORY_STEP_BYTES)
    }

    /// Calls `reallocate`, which resizes a block from `old_bytes` to `new_bytes`. Returns `None`, and aborts the
    /// script, if memory is denied. A block can always shrink.
    #[inline]
    pub fn resize_block<R>(
        &self,
        old_bytes: usize,
        new_bytes: usize,
        reallocate: impl FnOnce() -> R,
    ) -> Option<R> {
        let [old_bytes, new_bytes] = [old_bytes, new_bytes].map(estimate_resident_bytes);
        // While a growing block is copied, both copies are resident.
        let acquired_bytes = if new_bytes > old_bytes { new_bytes } else { 0 };
        let result = self.acquire_bytes(acquired_bytes, reallocate)?;
        self.release_bytes(old_bytes + acquired_bytes - new_bytes);
        Some(result)
    }

    /// Adds `size_bytes` to the used memory and calls `allocate`, which must make them resident. Returns `None`, and
    /// aborts the script, if they are denied.
    #[inline]
    pub fn acquire_bytes<R>(&self, size_bytes: usize, allocate: impl FnOnce() -> R) -> Option<R> {
        let used_bytes = self.used_bytes().saturating_add(size_bytes);
        let result = if used_bytes <= self.memory.charge.borrow().size_bytes() {
            allocate()
        } else {
            self.grow_charge(used_bytes, allocate)?
        };
        self.memory.used_bytes.set(used_bytes);
        Some(result)
    }

    /// The memory is only reserved until `allocate` returns, because the budget takes a charge to be resident.
    #[cold]
    fn grow_charge<R>(&self, used_bytes: usize, allocate: impl FnOnce() -> R) -> Option<R> {
        let new_charge_bytes = used_bytes.saturating_add(MEMORY_STEP_BYTES);
        let additional_bytes = new_charge_bytes - self.memory.charge.borrow().size_bytes();
        self.request_memory(used_bytes, additional_bytes).then(|| {
            let _reservation = self.memory.budget.reserve_bytes(additional_bytes);
            let result = allocate();
            self.memory.charge.borrow_mut().set_size(new_charge_bytes);
            result
        })
    }

    /// Subtracts `size_bytes` from the used memory. The charge shrinks even while a script runs: the allocator
    /// may not reuse a freed block, and the budget counts a released charge as resident until it has measured.
    #[inline]
    pub fn release_bytes(&self, size_bytes: usize) {
        let used_bytes = self.used_bytes() - size_bytes;
        self.memory.used_bytes.set(used_bytes);
        let mut charge = self.memory.charge.borrow_mut();
        if charge.size_bytes() > used_bytes + 4 * MEMORY_STEP_BYTES {
            charge.set_size(used_bytes + MEMORY_STEP_BYTES);
        }
    }

    /// Returns false, and aborts the script, if `additional_bytes` would exceed the limit. It reclaims nothing.
    pub fn check_memory_limit(&self, additional_bytes: usize) -> bool {
        let is_within_limit = self.used_bytes().saturating_add(additional_bytes) <= self.get_memory_limit();
        if !is_within_limit {
            self.abort_script(AbortReason::MemoryLimit);
        }
        is_within_limit
    }

    /// Checks `total_bytes` against the limit and has the host reclaim `additional_bytes`. Returns false, and
    /// aborts the script, on failure. The engine's own allocations, made without a host, always succeed.
    pub fn request_memory(&self, total_bytes: usize, additional_bytes: usize) -> bool {
        if !self.host.has_host() {
            return true;
        }
        let free_bytes = self.get_memory_limit().checked_sub(total_bytes);
        let reason =
            if free_bytes.is_none_or(|free_bytes| self.memory.exceeds_fragmentation_limit(free_bytes)) {
                AbortReason::MemoryLimit
            } else if self.host.with_host(|host| host.try_reclaim_memory(additional_bytes)) == Some(true)
                || total_bytes <= GUARANTEED_MEMORY_BYTES
            {
                return true;
            } else {
                AbortReason::OutOfMemory
            };
        self.abort_script(reason);
        false
    }

    #[inline]
    pub fn is_collection_due(&self, additional_bytes: usize) -> bool {
        self.used_bytes().saturating_add(additional_bytes) > self.memory.collection_threshold_bytes.get()
    }

    /// Sets the threshold for the next forced collection. Lua starts a cycle when the heap has doubled, which
    /// normally ends before this threshold. Near the limit, garbage may take a quarter of what is left.
    pub fn record_collection(&self) {
        let live_bytes = self.used_bytes();
        self.memory.max_string_bytes.update(|max_bytes| max_bytes.min(live_bytes));
        let limit_bytes = self.get_memory_limit();
        let interval_bytes =
            (limit_bytes.saturating_sub(live_bytes) / 4).max(limit_bytes / 64).min(2 * live_bytes);
        self.memory
            .collection_threshold_bytes
            .set(live_bytes + interval_bytes.max(MIN_COLLECTION_INTERVAL_BYTES));
    }
}

/// Returns the memory that an allocation of `size_bytes` makes resident: its size class, or the pages that it covers.
#[inline]
fn estimate_resident_bytes(size_bytes: usize) -> usize {
    const PAGE_BYTES: usize = 4 * KIB;
    if size_bytes < 4 * PAGE_BYTES {
        round_to_size_class(size_bytes)
    } else {
        size_bytes.checked_next_multiple_of(PAGE_BYTES).unwrap_or(size_bytes)
    }
}
