//! Applies `script-timeout`, `busy-reply-threshold` and SCRIPT KILL to the running script.

use std::time::{Duration, Instant};

use crate::command::instrumentation::truncate_arguments;
use crate::command::{CommandSpec, ServerState};
use crate::resp::Args;
use crate::script::{AbortReason, BusyFunction, BusyState};
use crate::store::{BusyGuard, StoreGuard};

/// Enforces the time limits of one script run. Acquires no lock until the script is busy.
pub struct Watchdog<'a, 's> {
    server: &'s ServerState,
    has_written: bool,
    /// The script is in a transaction with other writes, which a timeout would leave half applied.
    is_exempt_from_timeout: bool,
    busy_guard: Option<BusyGuard<'s>>,
    /// The FCALL request, unless the script is from EVAL.
    function_call: Option<(&'static CommandSpec, Args<'a>)>,
}

impl<'a, 's> Watchdog<'a, 's> {
    pub fn new(
        server: &'s ServerState,
        is_exempt_from_timeout: bool,
        function_call: Option<(&'static CommandSpec, Args<'a>)>,
    ) -> Self {
        Self { server, has_written: false, is_exempt_from_timeout, busy_guard: None, function_call }
    }

    /// Returns the reason to abort a script that has run for `elapsed_time`, if there is one.
    pub fn check_elapsed_time(
        &mut self,
        store: &StoreGuard<'s>,
        elapsed_time: Duration,
    ) -> Option<AbortReason> {
        let config = self.server.get_config();
        let control = &self.server.scripts.control;
        let elapsed_ms = elapsed_time.as_millis();
        if !self.has_written && !self.is_exempt_from_timeout && elapsed_ms >= config.script_timeout as u128 {
            return Some(AbortReason::TimeLimit);
        }
        if self.busy_guard.is_none() {
            if (1..=elapsed_ms).contains(&config.busy_reply_threshold.into()) {
                let busy_state = if self.has_written { BusyState::HasWritten } else { BusyState::Killable };
                *control.lock_busy_function() = self.function_call.map(|(command, args)| BusyFunction {
                    request: truncate_arguments(command, args),
                    started_at: Instant::now() - elapsed_time,
                });
                *control.lock_busy_state() = Some(busy_state);
                self.busy_guard = Some(store.mark_busy());
                tracing::warn!(
                    has_written = self.has_written,
                    "a script has run for {elapsed_ms} ms; other clients get BUSY until it ends"
                );
            }
            return None;
        }
        while control.is_aborted() {
            std::thread::park();
        }
        let kill_reason =
            if self.function_call.is_some() { AbortReason::FunctionKilled } else { AbortReason::Killed };
        (*control.lock_busy_state() == Some(BusyState::Killed)).then_some(kill_reason)
    }

    /// Calls `write`, which returns false if the dispatcher rejected the command. Returns false without
    /// calling it if the script has been killed.
    pub fn run_write(&mut self, write: impl FnOnce() -> bool) -> bool {
        if self.has_written || self.busy_guard.is_none() {
            self.has_written |= write();
            return true;
        }
        // `busy_state` stays locked during the first write, so SCRIPT KILL never succeeds for a script that writes.
        let mut busy_state = self.server.scripts.control.lock_busy_state();
        if *busy_state == Some(BusyState::Killed) {
            return false;
        }
        if write() {
            self.has_written = true;
            *busy_state = Some(BusyState::HasWritten);
        }
        true
    }
}

impl Drop for Watchdog<'_, '_> {
    fn drop(&mut self) {
        if self.busy_guard.take().is_some() {
            *self.server.scripts.control.lock_busy_state() = None;
            *self.server.scripts.control.lock_busy_function() = None;
            tracing::info!("the busy script has ended");
        }
    }
}
