//! Suspended commands. Handlers are synchronous, so a command that has to wait stores a future in its session.
//! The front end polls that future, and then passes the command to the dispatcher again.

use std::pin::Pin;
use std::time::Duration;

use super::context::CommandContext;
use super::error::CommandResult;
use super::server_state::ServerState;
use super::spec::CommandSpec;
use crate::memory::{MemoryCategory, MemoryCharge};
use crate::notify::DeferredCommand;
use crate::resp::{Args, OwnedArgs};
use crate::store::disk::PendingReads;

/// The remaining work of a suspended handler. The dispatcher runs it like a handler, with the same arguments and locks.
pub type CommandContinuation = Box<dyn FnMut(&mut CommandContext) -> CommandResult + Send>;

/// What a suspended command waits for.
pub(super) enum WaitReason {
    /// The end of the migration of its slot.
    SlotMigration,
    /// Disk reads, their memory quota or the disk write backlog. Holding the reads keeps their values in memory.
    Disk { _pending_reads: PendingReads },
    /// The end of CLIENT PAUSE.
    ClientPause,
    /// Woken clients that were blocked on one of its keys, and must be served first.
    EarlierWaiters,
    /// Client buffer quota for its reply.
    ReplyQuota,
    /// Memory that other clients hold. There is none for a copy of the request, so the front end keeps it.
    ClientMemory,
    /// An event that its handler chose, such as a ready key, a finished save or the next incremental step.
    Handler,
}

/// A wait that a dispatcher stage requires before the handler can run.
pub(super) struct CommandWait {
    pub reason: WaitReason,
    pub future: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl CommandWait {
    pub fn new(reason: WaitReason, future: impl Future<Output = ()> + Send + 'static) -> Box<Self> {
        Box::new(Self { reason, future: Box::pin(future) })
    }
}

/// How a command proceeds after its wait.
pub enum Resumption {
    /// Runs the request's handler from the start. A deferral keeps later commands waiting until it has finished.
    Restart(Option<DeferredCommand>),
    Continue(CommandContinuation),
}

pub struct SuspendedCommand {
    /// Dropped if the client disconnects, so it must remove itself from any wait queue on drop.
    pub future: Pin<Box<dyn Future<Output = Resumption> + Send>>,
    pub(super) reason: WaitReason,
    pub(super) command: &'static CommandSpec,
    pub(super) args: OwnedArgs,
    /// How long the command has run so far, or `None` if it has not started.
    pub(super) execution_time: Option<Duration>,
    /// The memory of the partial reply that the future holds. It has its own charge.
    pub(super) reply_bytes: usize,
    charge: MemoryCharge,
}

impl SuspendedCommand {
    /// Suspends a command that has started.
    pub(super) fn new(
        server: &ServerState,
        command: &'static CommandSpec,
        args: Args,
        reason: WaitReason,
        future: impl Future<Output = Resumption> + Send + 'static,
    ) -> Box<Self> {
        let args = OwnedArgs::from(args);
        let charge = server.store.budget.charge_bytes(MemoryCategory::ClientBuffers, args.get_heap_bytes());
        Box::new(Self {
            future: Box::pin(future),
            reason,
            command,
            args,
            execution_time: Some(Duration::ZERO),
            reply_bytes: 0,
            charge,
        })
    }

    /// Returns the memory of the copied request and the partial reply.
    pub fn get_heap_bytes(&self) -> usize {
        self.charge.size_bytes() + self.reply_bytes
    }

    /// Returns true if the request must be dispatched anew instead of resumed.
    pub(super) fn must_repeat_request(&self) -> bool {
        matches!(self.reason, WaitReason::ClientMemory)
    }

    pub(super) fn is_waiting_for_disk(&self) -> bool {
        matches!(self.reason, WaitReason::Disk { .. })
    }

    /// Returns true if the command is delayed by CLIENT PAUSE or a slot migration.
    pub(super) fn is_postponed(&self) -> bool {
        matches!(self.reason, WaitReason::ClientPause | WaitReason::SlotMigration)
    }

    /// Returns false if the command accesses the store, and must therefore wait for a busy script to end.
    pub(super) fn can_resume_while_busy(&self) -> bool {
        self.command.is_allowed_while_busy() && self.command.key_specs.is_empty()
    }
}
