//! Keeps the stored function libraries, their compiled form and the effect log in agreement.

use std::sync::Arc;
use std::time::Duration;

use super::ServerState;
use crate::resp::{Args, ReplyWriter};
use crate::script::{AbortReason, ScriptError, ScriptFlags, ScriptHost};
use crate::store::{LibraryChange, LibrarySource, MemoryPurpose, StoreGuard, reserve_memory};

/// As in Redis, for a library that a client sends.
const LOAD_TIMEOUT: Duration = Duration::from_millis(500);
/// For a library that has loaded before, possibly on a faster machine.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(5);
const NO_COMMANDS_MESSAGE: &str = "ERR Commands cannot run while a library loads";

impl ServerState {
    /// Compiles and stores `sources`, and deletes the libraries in `replaced_sources`. After an error, nothing has
    /// changed. The caller must have locked all workers.
    pub(super) fn install_libraries(
        &self,
        store: &mut StoreGuard,
        sources: Vec<Arc<LibrarySource>>,
        replaced_sources: &[Arc<LibrarySource>],
    ) -> Result<(), ScriptError> {
        // A conflict with a stored library is detected only if that is compiled. Its own error is not this one's.
        let _ = self.compile_stored_libraries(store);
        let host = &mut LoadHost { store, timeout: LOAD_TIMEOUT };
        self.functions.install_libraries(&sources, replaced_sources, host)?;
        let _atomic_group = self.effects.begin_atomic_group();
        // The deletions come first, so that a function can move between two libraries on a replica too.
        let deletions = replaced_sources.iter().map(|source| LibraryChange::Delete(Arc::clone(&source.name)));
        for change in deletions.chain(sources.into_iter().map(LibraryChange::Store)) {
            self.store_library_change(store, &change);
        }
        Ok(())
    }

    /// Applies a `change` that cannot be rejected: a deletion, or one that the primary has made.
    pub(super) fn apply_library_change(&self, store: &mut StoreGuard, change: &LibraryChange) {
        self.store_library_change(store, change);
        match change {
            LibraryChange::Flush => self.functions.flush_libraries(),
            LibraryChange::Delete(name) => self.functions.remove_library(name),
            LibraryChange::Store(source) => {
                self.functions.remove_library(&source.name);
                // The error is logged, and FCALL tries again.
                let _ = self.compile_library(store, source);
            }
        }
    }

    /// Compiles the libraries that came from a snapshot, or that failed to compile earlier for lack of memory.
    /// Returns the last error, after logging each.
    pub(crate) fn compile_stored_libraries(&self, store: &mut StoreGuard) -> Result<(), ScriptError> {
        let mut result = Ok(());
        if self.functions.get_stats().library_count < self.store.libraries.count_libraries() {
            store.lock_all_workers();
            for source in self.store.libraries.list_sources() {
                if !self.functions.contains_library(&source.name) {
                    result = self.compile_library(store, &source).and(result);
                }
            }
        }
        result
    }

    fn compile_library(
        &self,
        store: &mut StoreGuard,
        source: &Arc<LibrarySource>,
    ) -> Result<(), ScriptError> {
        let host = &mut LoadHost { store, timeout: RELOAD_TIMEOUT };
        self.functions.install_libraries(std::slice::from_ref(source), &[], host).inspect_err(|message| {
            let error = String::from_utf8_lossy(message);
            tracing::warn!(library = ?source.name, ?error, "cannot compile a function library");
        })
    }

    fn store_library_change(&self, store: &mut StoreGuard, change: &LibraryChange) {
        store.change_libraries(change);
        self.effects.record_library_change(change);
    }
}

/// The host of a library's top-level code, which has no access to commands.
struct LoadHost<'a, 's> {
    store: &'a mut StoreGuard<'s>,
    timeout: Duration,
}

impl ScriptHost for LoadHost<'_, '_> {
    fn begin_script(&mut self, _: Option<ScriptFlags>) -> Result<(), ScriptError> {
        Ok(())
    }

    fn call_command(&mut self, _: Args, reply: &mut ReplyWriter) {
        reply.write_error(NO_COMMANDS_MESSAGE);
    }

    fn is_command_permitted(&mut self, _: Args) -> Result<bool, &'static str> {
        Err(NO_COMMANDS_MESSAGE)
    }

    fn try_reclaim_memory(&mut self, required_bytes: usize) -> bool {
        reserve_memory(self.store, required_bytes, MemoryPurpose::Temporary).is_ok()
    }

    fn check_elapsed_time(&mut self, elapsed: Duration) -> Option<AbortReason> {
        (elapsed >= self.timeout).then_some(AbortReason::LoadTimeLimit)
    }
}
