//! The charge of a large value that replies share with the store.
//!
//! When the value is overwritten, deleted or evicted, an unsent reply can keep it alive. No eviction frees that
//! memory, so the charge moves to [`MemoryCategory::RemovedValues`], which counts against the client buffer quota.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{MemoryBudget, MemoryCategory, MemoryCharge};

/// Owned by one value, and dropped with it.
#[derive(Debug)]
pub struct SharedCharge {
    budget: Arc<MemoryBudget>,
    state: Mutex<ChargeState>,
}

#[derive(Debug)]
struct ChargeState {
    charge: MemoryCharge,
    key_count: usize,
    is_removed: bool,
}

/// Observes a value without keeping it alive.
#[derive(Clone, Debug)]
pub struct ValueHandle(Weak<SharedCharge>);

/// Marks a value as stored under a key, until it is dropped.
pub struct KeyReference(ValueHandle);

impl SharedCharge {
    pub fn new(budget: &Arc<MemoryBudget>, size_bytes: usize) -> Arc<Self> {
        let charge = budget.charge_bytes(MemoryCategory::HeapObjects, size_bytes);
        let state = Mutex::new(ChargeState { charge, key_count: 0, is_removed: false });
        Arc::new(Self { budget: Arc::clone(budget), state })
    }

    pub fn budget(&self) -> &Arc<MemoryBudget> {
        &self.budget
    }

    pub fn size_bytes(&self) -> usize {
        self.state.lock().charge.size_bytes()
    }

    pub fn set_size(&self, size_bytes: usize) {
        self.state.lock().charge.set_size(size_bytes);
    }

    fn change_key_count(&self, count_change: isize) {
        let state = &mut *self.state.lock();
        state.key_count = state.key_count.strict_add_signed(count_change);
        if std::mem::replace(&mut state.is_removed, state.key_count == 0) != state.is_removed {
            let category =
                if state.is_removed { MemoryCategory::RemovedValues } else { MemoryCategory::HeapObjects };
            state.charge.set_category(category);
        }
    }
}

impl ValueHandle {
    pub fn new(charge: &Arc<SharedCharge>) -> Self {
        Self(Arc::downgrade(charge))
    }

    /// Returns the value's size if it is still allocated but belongs to no key, and otherwise 0.
    pub fn get_removed_bytes(&self) -> usize {
        self.0.upgrade().map_or(0, |shared_charge| {
            let state = shared_charge.state.lock();
            if state.is_removed { state.charge.size_bytes() } else { 0 }
        })
    }

    fn change_key_count(&self, count_change: isize) {
        if let Some(shared_charge) = self.0.upgrade() {
            shared_charge.change_key_count(count_change);
        }
    }
}

impl PartialEq for ValueHandle {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl KeyReference {
    pub fn new(value: ValueHandle) -> Self {
        value.change_key_count(1);
        Self(value)
    }
}

impl Drop for KeyReference {
    fn drop(&mut self) {
        self.0.change_key_count(-1);
    }
}
