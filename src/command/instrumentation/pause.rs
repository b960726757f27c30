//! CLIENT PAUSE: delays all commands, or all writes, until a deadline.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::{ActiveHooks, Instrumentation};
use crate::command::dispatch::Interruption;
use crate::command::server_state::ServerState;
use crate::command::spec::{CommandFlags, CommandSpec};
use crate::command::suspension::{CommandWait, WaitReason};

/// Which commands are paused, from least to most restrictive.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PauseMode {
    Writes,
    All,
}

/// The current mode and its deadline, in milliseconds on the store's clock.
#[derive(Default)]
pub struct PauseState(watch::Sender<Option<(PauseMode, u64)>>);

impl Instrumentation {
    /// Pauses commands until `deadline_ms`. An active pause can only become longer or more restrictive.
    pub fn pause_clients(&self, mode: PauseMode, now_ms: u64, deadline_ms: u64) {
        self.update_pause(|pause| match pause.filter(|&(_, end_ms)| end_ms > now_ms) {
            Some((active_mode, end_ms)) => Some((mode.max(active_mode), deadline_ms.max(end_ms))),
            None => Some((mode, deadline_ms)),
        });
    }

    pub fn unpause_clients(&self) {
        self.update_pause(|_| None);
    }

    fn update_pause(&self, update: impl FnOnce(Option<(PauseMode, u64)>) -> Option<(PauseMode, u64)>) {
        self.pause_state.0.send_modify(|pause| {
            *pause = update(*pause);
            self.set_hook_active(ActiveHooks::PAUSE, pause.is_some());
        });
    }

    /// Returns how much longer `command` is paused, or `None` if it may run.
    fn get_remaining_pause(&self, command: &CommandSpec, now_ms: u64) -> Option<Duration> {
        let (mode, deadline_ms) = (*self.pause_state.0.borrow())?;
        if deadline_ms <= now_ms {
            self.update_pause(|pause| pause.filter(|&(_, end_ms)| end_ms > now_ms));
            return None;
        }
        let may_write = command.may_write()
            || command.flags.intersects(CommandFlags::RUNS_TRANSACTION | CommandFlags::MAY_REPLICATE);
        (mode == PauseMode::All || may_write).then(|| Duration::from_millis(deadline_ms - now_ms))
    }
}

/// Suspends `command` until the end of the pause, if the pause applies to it.
#[cold]
pub(super) fn check_pause(
    server: &Arc<ServerState>,
    command: &'static CommandSpec,
) -> Result<(), Interruption> {
    if server.instrumentation.get_remaining_pause(command, server.store.clock.get_time_ms()).is_none() {
        return Ok(());
    }
    let future = wait_for_unpause(Arc::clone(server), command);
    Err(Interruption::Suspended(CommandWait::new(WaitReason::ClientPause, future)))
}

async fn wait_for_unpause(server: Arc<ServerState>, command: &'static CommandSpec) {
    let mut pause_receiver = server.instrumentation.pause_state.0.subscribe();
    while let Some(remaining_time) =
        server.instrumentation.get_remaining_pause(command, server.store.clock.get_time_ms())
    {
        // Both a timeout and a change of the pause require a new check.
        let _ = tokio::time::timeout(remaining_time, pause_receiver.changed()).await;
    }
}
