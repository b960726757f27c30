//! The source code of the function libraries. It is data, like keys: it is saved, replicated and charged to the budget.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::memory::{MemoryBudget, MemoryCategory, MemoryCharge};

/// The memory of a library besides its name and code.
const OVERHEAD_BYTES_PER_LIBRARY: usize = 160;

pub struct LibrarySource {
    pub name: Arc<str>,
    pub code: Box<[u8]>,
    charge: MemoryCharge,
}

impl LibrarySource {
    pub fn new(budget: &Arc<MemoryBudget>, name: &str, code: &[u8]) -> Arc<Self> {
        let size_bytes = name.len() + code.len() + OVERHEAD_BYTES_PER_LIBRARY;
        let charge = budget.charge_bytes(MemoryCategory::Other, size_bytes);
        Arc::new(Self { name: name.into(), code: code.into(), charge })
    }

    pub fn get_memory_bytes(&self) -> usize {
        self.charge.size_bytes()
    }
}

pub enum LibraryChange {
    /// Adds a library, or replaces the one with its name.
    Store(Arc<LibrarySource>),
    Delete(Arc<str>),
    Flush,
}

#[derive(Default)]
pub struct LibraryStore(Mutex<StoredLibraries>);

#[derive(Default)]
struct StoredLibraries {
    sources: BTreeMap<Arc<str>, Arc<LibrarySource>>,
    used_bytes: usize,
}

impl LibraryStore {
    /// Returns the libraries in the order of their names.
    pub fn list_sources(&self) -> Vec<Arc<LibrarySource>> {
        self.0.lock().sources.values().cloned().collect()
    }

    pub fn find_source(&self, name: &[u8]) -> Option<Arc<LibrarySource>> {
        self.0.lock().sources.get(str::from_utf8(name).ok()?).cloned()
    }

    pub fn count_libraries(&self) -> usize {
        self.0.lock().sources.len()
    }

    pub fn get_used_bytes(&self) -> usize {
        self.0.lock().used_bytes
    }

    pub(super) fn apply_change(&self, change: &LibraryChange) {
        let libraries = &mut *self.0.lock();
        let removed_source = match change {
            LibraryChange::Store(source) => {
                libraries.used_bytes += source.get_memory_bytes();
                libraries.sources.insert(Arc::clone(&source.name), Arc::clone(source))
            }
            LibraryChange::Delete(name) => libraries.sources.remove(name),
            LibraryChange::Flush => return *libraries = StoredLibraries::default(),
        };
        libraries.used_bytes -= removed_source.map_or(0, |source| source.get_memory_bytes());
    }
}
