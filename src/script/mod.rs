//! Redis-compatible Lua scripting, with limits on memory and time.
//!
//! Scripts run one at a time, so they share one VM. It is created for the first script, holds the compiled
//! scripts, and accesses the server only through [`ScriptHost`].

mod buffer;
mod cache;
mod context;
mod control;
mod digest;
mod engine;
mod flags;
mod from_resp;
mod functions;
mod library;
mod lua;
mod memory;
#[cfg(test)]
mod tests;
mod to_resp;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::memory::MemoryBudget;
use crate::resp::{Args, ReplyWriter};
pub use context::AbortReason;
pub use control::{BusyFunction, BusyState, ScriptControl, ScriptPermit};
pub use digest::ScriptDigest;
use engine::ScriptEngine;
pub use flags::ScriptFlags;
pub use functions::{CompiledFunction, FunctionManager, parse_library_name};

/// The maximum nesting depth of a result's tables, and of JSON and MessagePack documents.
const MAX_NESTING_DEPTH: usize = 1000;

/// The server operations that a script uses. Errors are the text of an error reply.
pub trait ScriptHost {
    /// Called before a script runs, with its `flags` if it has a shebang line. An error rejects the script.
    fn begin_script(&mut self, flags: Option<ScriptFlags>) -> Result<(), ScriptError>;

    /// Runs a command, and writes exactly one reply.
    fn call_command(&mut self, args: Args, reply: &mut ReplyWriter);

    /// Returns true if the script's user may run the command in `args`.
    fn is_command_permitted(&mut self, args: Args) -> Result<bool, &'static str>;

    /// Reclaims memory until the budget has `required_bytes` available. Returns false if it cannot.
    fn try_reclaim_memory(&mut self, required_bytes: usize) -> bool;

    /// Called every few milliseconds while the script runs. Returns the reason to stop it, if there is one.
    fn check_elapsed_time(&mut self, elapsed: Duration) -> Option<AbortReason>;
}

#[derive(Clone, Copy)]
pub enum ScriptSource<'a> {
    Inline(&'a [u8]),
    Cached(ScriptDigest),
}

#[derive(Clone, Copy)]
pub struct ScriptInvocation<'a> {
    pub script: ScriptSource<'a>,
    pub keys: Args<'a>,
    pub arguments: Args<'a>,
}

/// The text of the error reply.
pub type ScriptError = Vec<u8>;

pub const KILLED_MESSAGE: &str = "ERR Script killed by user with SCRIPT KILL...";
pub const SHUTTING_DOWN_MESSAGE: &str = "ERR Scripts cannot start while the server is shutting down";
pub const NOSCRIPT_MESSAGE: &str = "NOSCRIPT No matching script. Please use EVAL.";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScriptStats {
    pub script_count: usize,
    pub evicted_count: u64,
    /// The VM's memory, including the compiled scripts.
    pub used_bytes: usize,
}

pub struct ScriptManager {
    pub control: ScriptControl,
    budget: Arc<MemoryBudget>,
    engine: Mutex<Option<ScriptEngine>>,
    /// Has its own lock, because a running script, which holds the `engine` lock, may call INFO.
    stats: Mutex<ScriptStats>,
}

impl ScriptManager {
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            control: ScriptControl::default(),
            budget: Arc::clone(budget),
            engine: Mutex::default(),
            stats: Mutex::default(),
        }
    }

    /// Runs a script and writes its result to `reply`. If the script raises or returns an error, `reply` is
    /// left unchanged and the error is returned.
    pub fn run_script(
        &self,
        invocation: ScriptInvocation,
        host: &mut dyn ScriptHost,
        reply: &mut ReplyWriter,
    ) -> Result<(), ScriptError> {
        let mut engine = self.engine.lock();
        if engine.is_none() && matches!(invocation.script, ScriptSource::Cached(_)) {
            return Err(NOSCRIPT_MESSAGE.into());
        }
        self.with_engine(&mut engine, |engine| engine.run_script(invocation, host, reply))
    }

    pub fn load_script(&self, source: &[u8], host: &mut dyn ScriptHost) -> Result<ScriptDigest, ScriptError> {
        self.with_engine(&mut self.engine.lock(), |engine| engine.load_script(source, host))
    }

    pub fn contains_script(&self, digest: &ScriptDigest) -> bool {
        self.engine.lock().as_ref().is_some_and(|engine| engine.contains_script(digest))
    }

    /// Drops the VM, which removes every cached script and frees its memory.
    pub fn flush_scripts(&self) {
        let mut engine = self.engine.lock();
        *engine = None;
        let mut stats = self.stats.lock();
        stats.script_count = 0;
        stats.used_bytes = 0;
    }

    pub fn get_stats(&self) -> ScriptStats {
        *self.stats.lock()
    }

    fn with_engine<R>(
        &self,
        engine: &mut Option<ScriptEngine>,
        task: impl FnOnce(&mut ScriptEngine) -> R,
    ) -> R {
        let engine = engine.get_or_insert_with(|| ScriptEngine::new(&self.budget));
        let result = task(engine);
        engine.run_maintenance();
        engine.report_usage(&self.stats);
        result
    }
}

/// Truncates script-supplied `text` to 1,024 bytes, for an error message or a log line.
fn truncate_for_message(text: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(&text[..text.len().min(1024)])
}
