//! The context that a command handler receives.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::dispatch::{Dispatcher, buffer_wait};
use super::error::{CommandError, CommandResult};
use super::server_state::ServerState;
use super::session::ClientSession;
use super::spec::CommandSpec;
use super::suspension::{CommandContinuation, Resumption, SuspendedCommand, WaitReason};
use crate::config::EventClasses;
use crate::resp::{Args, ReplyWriter, StreamedValue};
use crate::store::{HashedKey, MAX_INLINE_VALUE_BYTES, StoreGuard, StringRef, ValueType};

/// One invocation of a command. Its arity is valid, memory for its request is reserved, and its keys are locked.
/// If the handler fails, its output in `reply` is discarded and replaced by the error.
pub struct CommandContext<'a, 's> {
    pub server: &'s ServerState,
    pub store: &'a mut StoreGuard<'s>,
    pub session: &'a mut ClientSession,
    pub reply: &'a mut ReplyWriter,
    pub args: Args<'a>,
    pub command: &'static CommandSpec,
    /// True inside a transaction or a script, where a command must not suspend.
    pub is_nested: bool,
    /// The command's keys, in the order of its key specs. Empty for a multi-key `MANUAL_LOCKING` command.
    pub declared_keys: &'a [HashedKey<'a>],
}

impl<'a, 's> CommandContext<'a, 's> {
    /// Returns argument `index` as a key of the selected database.
    #[inline]
    pub fn get_key(&self, index: usize) -> HashedKey<'a> {
        match self.declared_keys {
            [only_key] if index == 1 && self.command.is_single_key => *only_key,
            _ => self.store.hash_key(self.session.database, self.args.get_argument(index)),
        }
    }

    /// Publishes a keyspace notification about a key of the selected database.
    #[inline]
    pub fn notify_keyspace_event(&self, class: EventClasses, event_name: &str, key: HashedKey) {
        self.server.events.notify_keyspace_event(self.session.database, class, event_name, key.bytes());
    }

    /// Returns the value type of `key` for [`Self::notify_overwrite`], or `None` if those events are disabled.
    #[inline]
    pub fn get_overwrite_type(&mut self, key: HashedKey) -> Option<ValueType> {
        let is_enabled =
            self.server.events.is_notifying(EventClasses::OVERWRITTEN | EventClasses::TYPE_CHANGED);
        if is_enabled { self.store.get_key_info(key).map(|info| info.value_type) } else { None }
    }

    /// Publishes `overwritten`, and `type_changed` if the types differ, after a value of `old_type` was replaced.
    #[inline]
    pub fn notify_overwrite(&self, key: HashedKey, old_type: Option<ValueType>, new_type: Option<ValueType>) {
        if old_type.is_some() {
            // COPY can write to another database than the selected one.
            let database = self.server.store.get_logical_database(key.get_physical_database());
            let events = &self.server.events;
            events.notify_keyspace_event(database, EventClasses::OVERWRITTEN, "overwritten", key.bytes());
            if old_type != new_type {
                events.notify_keyspace_event(
                    database,
                    EventClasses::TYPE_CHANGED,
                    "type_changed",
                    key.bytes(),
                );
            }
        }
    }

    /// Returns an error that names `operation` in cluster mode, which has only database 0.
    pub fn reject_in_cluster_mode(&self, operation: &str) -> CommandResult {
        match self.server.cluster {
            Some(_) => Err(CommandError::other(format!("{operation} is not allowed in cluster mode"))),
            None => Ok(()),
        }
    }

    /// Returns this context with other `args`, which must have the same keys.
    pub fn with_args<'c>(&'c mut self, args: Args<'c>) -> CommandContext<'c, 's> {
        CommandContext { store: self.store, session: self.session, reply: self.reply, args, ..*self }
    }

    /// Returns a dispatcher for the commands of a transaction. The caller must hold the locks of their keys.
    pub fn create_nested_dispatcher(&mut self) -> Dispatcher<'_, 's> {
        Dispatcher {
            server: self.server,
            store: self.store,
            session: self.session,
            reply: self.reply,
            is_nested: true,
        }
    }

    /// Suspends the command without a reply. Other clients run while `future` is pending, and the continuation
    /// that it returns finishes the command. A [nested](Self::is_nested) command must not call this.
    pub fn suspend_command(
        &mut self,
        future: impl Future<Output = CommandContinuation> + Send + 'static,
    ) -> CommandResult {
        debug_assert!(!self.is_nested);
        let future = async { Resumption::Continue(future.await) };
        self.session.suspended_command =
            Some(SuspendedCommand::new(self.server, self.command, self.args, WaitReason::Handler, future));
        Ok(())
    }

    /// Calls `run_step` until it returns `Break`. Yields to other clients between steps, unless the command is nested.
    /// `Continue` has the memory of the reply so far, for which the next step waits in the buffer queue.
    pub fn run_incrementally(
        &mut self,
        mut run_step: impl FnMut(&mut CommandContext) -> CommandResult<ControlFlow<(), usize>> + Send + 'static,
    ) -> CommandResult {
        while let ControlFlow::Continue(reply_bytes) = run_step(self)? {
            if !self.is_nested {
                let mut run_step = Some(run_step);
                self.suspend_command(async move {
                    tokio::task::yield_now().await;
                    Box::new(move |context: &mut CommandContext| {
                        run_step.take().map_or(Ok(()), |run_step| context.run_incrementally(run_step))
                    }) as CommandContinuation
                })?;
                buffer_wait::wait_for_partial_reply_quota(self.session, reply_bytes);
                break;
            }
        }
        Ok(())
    }
}

/// Writes `value` as a bulk string, or null if it is `None`.
#[inline(always)]
pub fn write_string(reply: &mut ReplyWriter, value: Option<StringRef>) {
    match value {
        Some(StringRef::Slice(bytes)) => reply.write_bulk(bytes),
        Some(value) => write_string_range(reply, value, 0..value.len()),
        None => reply.write_null(),
    }
}

/// Writes `range` of `value` as a bulk string. The reply shares a blob unless `range` is short, because an edit must
/// copy a shared blob.
pub fn write_string_range(reply: &mut ReplyWriter, value: StringRef, range: Range<usize>) {
    match value {
        StringRef::Slice(bytes) => reply.write_bulk(&bytes[range]),
        StringRef::Blob(blob) if range.len() <= MAX_INLINE_VALUE_BYTES => {
            let mut range_bytes = Vec::with_capacity(range.len());
            blob.visit_range(range, |bytes| range_bytes.extend_from_slice(bytes));
            reply.write_bulk(range_bytes);
        }
        StringRef::Blob(blob) => reply.write_streamed_bulk(StreamedValue {
            total_bytes: range.len(),
            is_copied: blob.is_compressed(),
            stored_value: Some(blob.create_handle()),
            remaining_slices: Box::new(Arc::clone(blob).iter_slices(range)),
        }),
    }
}
