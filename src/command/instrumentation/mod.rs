//! Command instrumentation: statistics, the slow log, MONITOR and CLIENT PAUSE.
//!
//! Reading the clock twice costs as much as a pipelined GET. Constant-time commands are therefore only sampled,
//! unless one of the [`ActiveHooks`] is set. `checkpoint` detects slow calls among those that are not timed.

mod checkpoint;
mod histogram;
pub mod info;
mod monitor;
mod pause;
mod slowlog;
pub mod stats;
mod unknown;

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Instant;

pub use checkpoint::{advance_checkpoint, set_checkpoint};
pub use pause::PauseMode;
pub use slowlog::{LatencyHistory, SlowlogEntry, truncate_arguments};
pub use unknown::UnknownCommands;

use super::dispatch::{Dispatcher, Interruption, Request, RequestOrigin};
use super::spec::{CommandFlags, CommandSpec};
use crate::memory::KIB;
use crate::resp::Args;

/// One in this many calls of each constant-time command is timed.
const SAMPLE_INTERVAL_CALLS: u64 = 64;
/// A request of at least this size is always timed.
const LARGE_REQUEST_BYTES: usize = 8 * KIB;

bitflags::bitflags! {
    /// The features that currently require every command to be instrumented.
    #[derive(Clone, Copy)]
    struct ActiveHooks: u8 {
        const MONITOR = 1 << 0;
        const LOW_SLOWLOG_THRESHOLD = 1 << 1;
        const PAUSE = 1 << 2;
    }
}

/// Aligned to avoid false sharing, because every command reads `active_hooks`.
#[derive(Default)]
#[repr(align(128))]
pub struct Instrumentation {
    active_hooks: AtomicU8,
    monitors: monitor::MonitorClients,
    slowlog: slowlog::Slowlog,
    pause_state: pause::PauseState,
}

impl Instrumentation {
    #[inline(always)]
    fn is_sampled_command(&self, command: &CommandSpec, args: Args) -> bool {
        command.is_constant_time()
            && args.get_span_bytes() < LARGE_REQUEST_BYTES
            && self.active_hooks.load(Relaxed) == 0
    }

    fn is_hook_active(&self, hook: ActiveHooks) -> bool {
        self.active_hooks.load(Relaxed) & hook.bits() != 0
    }

    fn set_hook_active(&self, hook: ActiveHooks, is_active: bool) {
        if is_active {
            self.active_hooks.fetch_or(hook.bits(), Relaxed);
        } else {
            self.active_hooks.fetch_and(!hook.bits(), Relaxed);
        }
    }
}

/// How a call is measured between [`begin_call`] and [`end_call`].
pub(super) enum CallTimer {
    /// The call is replicated, and is not measured.
    Disabled,
    /// The call is not timed, but the coarse clock detects if it is slow.
    Coarse,
    Precise(PreciseTimer),
}

pub(super) struct PreciseTimer {
    started_at: Instant,
    /// True if the duration also represents the untimed calls since the last sample.
    is_sample: bool,
    /// True if MONITOR clients are notified at the end of the call.
    notifies_monitors: bool,
}

/// Counts a call whose handler is about to run, and starts its timer. Suspends it during CLIENT PAUSE.
#[inline(always)]
pub(super) fn begin_call(dispatcher: &mut Dispatcher, request: &Request) -> Result<CallTimer, Interruption> {
    let Request { command, args, origin, resumed_from } = *request;
    if origin == RequestOrigin::Replication {
        return Ok(CallTimer::Disabled);
    }
    let server = dispatcher.server;
    let call_count = &server.stats.get_command_stats(dispatcher.store.context_index(), command).call_count;
    // Only the RESP pipeline sets the checkpoint that the coarse timer measures from.
    if origin == RequestOrigin::Resp
        && resumed_from.is_none()
        && !call_count.get_value().is_multiple_of(SAMPLE_INTERVAL_CALLS)
        && server.instrumentation.is_sampled_command(command, args)
    {
        call_count.add_delta(1);
        if dispatcher.is_nested {
            // Excludes the time that the enclosing script or EXEC took since its last command.
            advance_checkpoint();
        }
        return Ok(CallTimer::Coarse);
    }
    begin_timed_call(dispatcher, request).map(CallTimer::Precise)
}

/// Records the duration of a call whose handler has returned.
#[inline(always)]
pub(super) fn end_call(dispatcher: &mut Dispatcher, request: &Request, timer: CallTimer) {
    match timer {
        CallTimer::Disabled => {}
        CallTimer::Coarse => {
            if let Some(elapsed) = advance_checkpoint() {
                slowlog::log_if_slow(dispatcher.session, request.command, request.args, elapsed);
            }
        }
        CallTimer::Precise(timer) => end_timed_call(dispatcher, request, timer),
    }
}

#[inline(never)]
fn begin_timed_call(dispatcher: &mut Dispatcher, request: &Request) -> Result<PreciseTimer, Interruption> {
    let Request { command, args, .. } = *request;
    let server = dispatcher.server;
    let is_first_run = request.get_execution_time().is_none();
    if is_first_run {
        if server.instrumentation.is_hook_active(ActiveHooks::PAUSE) && !dispatcher.is_nested {
            pause::check_pause(&dispatcher.session.server, command)?;
        }
        server.stats.get_command_stats(dispatcher.store.context_index(), command).call_count.add_delta(1);
    }
    if !command.is_constant_time() {
        dispatcher.store.downgrade_index_lock();
    }
    // Monitors receive EXEC after the commands that it runs, and any other command before it runs.
    let is_monitored = is_first_run && server.instrumentation.is_hook_active(ActiveHooks::MONITOR);
    let is_transaction = command.flags.contains(CommandFlags::RUNS_TRANSACTION);
    if is_monitored && !is_transaction {
        monitor::notify_monitors(dispatcher.session, command, args);
    }
    Ok(PreciseTimer {
        is_sample: is_first_run && server.instrumentation.is_sampled_command(command, args),
        notifies_monitors: is_monitored && is_transaction,
        started_at: Instant::now(),
    })
}

#[inline(never)]
fn end_timed_call(dispatcher: &mut Dispatcher, request: &Request, timer: PreciseTimer) {
    let Request { command, args, .. } = *request;
    let ended_at = Instant::now();
    set_checkpoint(ended_at);
    let duration = ended_at - timer.started_at + request.get_execution_time().unwrap_or_default();
    // Nested commands may have overwritten `last_command`.
    dispatcher.session.last_command = Some(command);
    if timer.notifies_monitors {
        monitor::notify_monitors(dispatcher.session, command, args);
    }
    if let Some(suspended) = &mut dispatcher.session.suspended_command {
        suspended.execution_time = Some(duration);
    } else {
        dispatcher.server.stats.record_duration(
            dispatcher.store.context_index(),
            command,
            duration,
            timer.is_sample,
        );
        if !command.flags.contains(CommandFlags::RUNS_TRANSACTION) {
            slowlog::log_if_slow(dispatcher.session, command, args, duration);
        }
    }
    // The time is frozen for the duration of a transaction or a script.
    if !command.is_constant_time() && !dispatcher.is_nested {
        dispatcher.store.refresh_time();
    }
}
