//! The dispatcher: the only path from a request to a handler, for RESP, HTTP, transactions, scripts and replicas.
//!
//! [`Dispatcher::run_stages`] has the order of the stages, and each stage has its own module.

pub mod buffer_wait;
mod client;
mod errors;
mod execution;
mod memory;
pub mod permission;
pub mod prefetch;
pub mod propagation;
pub mod push;
mod request;
mod routing;
mod validation;

pub use client::{run_to_completion, with_client_dispatcher};
pub(super) use errors::Interruption;
pub use errors::{DispatchError, DispatchResult};
pub use memory::estimate_write_bytes;
pub use request::{AclMode, Request, RequestOrigin};

use std::sync::Arc;

use super::context::CommandContext;
use super::error::{CommandError, CommandResult};
use super::server_state::ServerState;
use super::session::ClientSession;
use super::spec::{CommandFlags, CommandSpec};
use super::suspension::{Resumption, SuspendedCommand};
use super::{instrumentation, table, transaction};
use crate::resp::{Args, ReplyWriter};
use crate::store::{HashedKey, StoreGuard};

/// A handler that replaces the one in the command table. It runs again after each retry or restart.
pub type CustomHandler<'a> = dyn FnMut(&mut CommandContext) -> CommandResult + Send + 'a;

/// The state that the stages operate on, borrowed for a sequence of requests from one client.
pub struct Dispatcher<'a, 's> {
    pub server: &'s ServerState,
    pub store: &'a mut StoreGuard<'s>,
    pub session: &'a mut ClientSession,
    pub reply: &'a mut ReplyWriter,
    /// True inside a transaction, a script or a replicated batch. The caller provides isolation, and no command
    /// is suspended.
    pub is_nested: bool,
}

impl Dispatcher<'_, '_> {
    /// Passes `request` through every stage. A resumed command starts again from the first stage, because its
    /// permissions, its slot and the location of its values may have changed during the wait.
    #[inline(always)]
    fn run_stages(
        &mut self,
        request: &Request,
        first_key: Option<HashedKey>,
        mut handler: impl FnMut(&mut CommandContext) -> CommandResult,
    ) -> Result<(), Interruption> {
        self.session.last_command = Some(request.command);
        push::begin_command(self, request);
        // The primary has already run these stages for a replicated command.
        if request.origin != RequestOrigin::Replication {
            validation::check_arity(request)?;
            permission::authorize_request(self, request)?;
            validation::check_preconditions(self, request)?;
            routing::route_request(self, request)?;
        }
        if self.session.should_queue(request.command) {
            return Ok(transaction::queue_request(self, request)?);
        }
        if request.command.flags.contains(CommandFlags::UNRESERVED_OUTPUT) {
            buffer_wait::admit_unreserved_output(self, request)?;
        }
        let _disk_reads = prefetch::load_values(self, request)?;

        let timer = instrumentation::begin_call(self, request)?;
        let checkpoint = self.reply.create_checkpoint();
        let mut result = match memory::reserve_for_request(self.store, request, self.is_nested) {
            Ok(limit_mode) => {
                execution::lock_keys_and_run(self, request, first_key, limit_mode, &mut handler)
            }
            Err(error) => Err(error),
        };
        if result.is_err() || self.reply.missing_bytes() > 0 {
            result = memory::retry_if_out_of_memory(self, request, checkpoint, result, &mut handler);
        }
        push::flush_notifications(self);
        instrumentation::end_call(self, request, timer);
        result.map_err(Interruption::Failed)
    }

    /// Runs `request` with the handler in the command table. `first_key` is its first key, if already hashed.
    ///
    /// On success the reply is in `self.reply`, unless the command is suspended in the session. An error is
    /// counted in the statistics, but not written.
    #[inline(always)]
    pub fn dispatch(&mut self, request: Request, first_key: Option<HashedKey>) -> DispatchResult {
        self.run_stages(&request, first_key, request.command.handler).or_else(|interruption| {
            errors::handle_interruption(self, &request, interruption, Resumption::Restart(None))
        })
    }

    /// Like [`dispatch`](Self::dispatch), but runs `handler`.
    pub fn dispatch_with_handler(&mut self, request: Request, handler: &mut CustomHandler) -> DispatchResult {
        self.dispatch_with_resumption(&request, Resumption::Restart(None), handler)
    }

    /// Dispatches `suspended` again, after its future has returned `resumption`. `origin` and `handler` must be
    /// those of the original request.
    pub fn resume_command(
        &mut self,
        mut suspended: Box<SuspendedCommand>,
        resumption: Resumption,
        origin: RequestOrigin,
        handler: &mut CustomHandler,
    ) -> DispatchResult {
        if self.store.is_restricted() && !suspended.can_resume_while_busy() {
            let store = Arc::clone(&self.server.store);
            suspended.future = Box::pin(async move {
                store.wait_until_not_busy().await;
                resumption
            });
            self.session.suspended_command = Some(suspended);
            return Ok(());
        }
        self.dispatch_with_resumption(&Request::from_suspended(&suspended, origin), resumption, handler)
    }

    fn dispatch_with_resumption(
        &mut self,
        request: &Request,
        mut resumption: Resumption,
        handler: &mut CustomHandler,
    ) -> DispatchResult {
        let handler: &mut CustomHandler = match &mut resumption {
            Resumption::Restart(_) => handler,
            Resumption::Continue(continuation) => continuation,
        };
        self.run_stages(request, None, handler)
            .or_else(|interruption| errors::handle_interruption(self, request, interruption, resumption))
    }

    /// Runs a RESP request for `command`, and writes its reply or its error.
    #[inline(always)]
    pub fn dispatch_command(
        &mut self,
        command: &'static CommandSpec,
        args: Args,
        first_key: Option<HashedKey>,
    ) {
        if let Err(error) = self.dispatch(Request::new(command, args, RequestOrigin::Resp), first_key) {
            self.reply.write_error(error.to_string());
        }
    }

    /// Like [`dispatch_command`](Self::dispatch_command), but first looks the command up by name.
    pub fn dispatch_request(&mut self, args: Args) {
        match table::resolve_command(args) {
            Ok(command) => self.dispatch_command(command, args, None),
            Err(error) => errors::reject_unknown_command(self, args, error),
        }
    }

    /// Replies with `error` to a RESP request that cannot be dispatched. `command` is `None` if it is unknown.
    #[cold]
    pub fn reject_request(&mut self, command: Option<&CommandSpec>, error: CommandError) {
        let error = errors::record_rejection(self, command, error);
        self.reply.write_error(error.to_string());
    }
}

#[cfg(test)]
mod tests;
