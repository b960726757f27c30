//! The errors and suspensions that end a request's dispatch early, and their effects on the session and statistics.

use super::{Dispatcher, Request};
use crate::command::error::CommandError;
use crate::command::spec::{CommandFlags, CommandSpec};
use crate::command::suspension::{CommandWait, Resumption, SuspendedCommand};
use crate::resp::Args;
use crate::store::{MemoryPurpose, reserve_memory};

pub type DispatchResult = Result<(), DispatchError>;

#[derive(Debug, thiserror::Error)]
pub enum DispatchError {
    /// A stage rejected the request, and its handler did not run.
    #[error(transparent)]
    Rejected(CommandError),
    /// The handler returned an error, or the memory that it required was not available.
    #[error(transparent)]
    Failed(CommandError),
}

impl From<DispatchError> for CommandError {
    fn from((DispatchError::Rejected(error) | DispatchError::Failed(error)): DispatchError) -> Self {
        error
    }
}

/// Why a request did not complete its stages.
pub(in crate::command) enum Interruption {
    /// See [`DispatchError::Rejected`].
    Rejected(CommandError),
    /// See [`DispatchError::Failed`].
    Failed(CommandError),
    /// The request must be dispatched again after this wait.
    Suspended(Box<CommandWait>),
}

impl From<CommandError> for Interruption {
    #[inline]
    fn from(error: CommandError) -> Self {
        Self::Rejected(error)
    }
}

/// Records and returns an error, or suspends `request` so that it proceeds with `resumption` after the wait.
#[cold]
pub(super) fn handle_interruption(
    dispatcher: &mut Dispatcher,
    request: &Request,
    interruption: Interruption,
    resumption: Resumption,
) -> DispatchResult {
    let Request { command, args, .. } = *request;
    match interruption {
        Interruption::Rejected(error) => {
            Err(DispatchError::Rejected(record_rejection(dispatcher, Some(command), error)))
        }
        Interruption::Failed(error) => {
            let stats = dispatcher.server.stats.get_command_stats(dispatcher.store.context_index(), command);
            stats.failed_count.add_delta(1);
            record_error(dispatcher, &error);
            Err(DispatchError::Failed(error))
        }
        Interruption::Suspended(wait) => {
            let CommandWait { reason, future } = *wait;
            // The request is copied even if nothing can be evicted.
            let _reservation =
                reserve_memory(dispatcher.store, args.get_span_bytes(), MemoryPurpose::Temporary);
            let mut suspended = SuspendedCommand::new(dispatcher.server, command, args, reason, async move {
                future.await;
                resumption
            });
            suspended.execution_time = request.get_execution_time();
            dispatcher.session.suspended_command = Some(suspended);
            Ok(())
        }
    }
}

/// Counts a rejected request and aborts the transaction that it belongs to. Returns the error to reply with.
pub(super) fn record_rejection(
    dispatcher: &mut Dispatcher,
    command: Option<&CommandSpec>,
    mut error: CommandError,
) -> CommandError {
    if let Some(command) = command {
        let stats = dispatcher.server.stats.get_command_stats(dispatcher.store.context_index(), command);
        stats.rejected_count.add_delta(1);
        if command.flags.contains(CommandFlags::RUNS_TRANSACTION) {
            dispatcher.session.transaction = None;
            // Cluster clients need the original error code to retry on the right node.
            if !matches!(error, CommandError::Route(_)) {
                error = error.to_exec_abort();
            }
        }
    }
    if dispatcher.session.is_queueing() {
        dispatcher.session.get_or_create_transaction().mark_failed();
    }
    record_error(dispatcher, &error);
    error
}

#[cold]
pub(super) fn reject_unknown_command(dispatcher: &mut Dispatcher, args: Args, error: CommandError) {
    let session = &mut *dispatcher.session;
    session.last_command = None;
    // A web page can make a browser send an HTTP request to this port. Its body must not run as commands.
    if args[0].eq_ignore_ascii_case(b"POST") || args[0].eq_ignore_ascii_case(b"Host:") {
        tracing::warn!(address = %session.client.remote_address, "closing a connection that sent HTTP to the Redis port");
        session.is_closing = true;
    } else {
        dispatcher.server.stats.unknown_commands.record_request(session, args);
        dispatcher.reject_request(None, error);
    }
}

fn record_error(dispatcher: &Dispatcher, error: &CommandError) {
    // An error inside a script is counted only if the script returns it.
    if !dispatcher.session.is_in_script {
        dispatcher.server.stats.record_error(&error.to_string());
    }
}
