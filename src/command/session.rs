//! The per-connection state that persists between commands.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::dispatch::push::TrackingState;
use super::server_state::ServerState;
use super::spec::{CommandFlags, CommandSpec};
use super::suspension::{SuspendedCommand, WaitReason};
use super::transaction::Transaction;
use crate::acl::{AclUser, KeyAccess, KeyPermissions};
use crate::clients::{ClientFlags, ClientStatus, ConnectedClient, PeerAddress};
use crate::notify::LeaseOwner;
use crate::resp::Args;
use crate::store::disk::PendingReads;

/// Every idle connection has one, so rarely used state is boxed.
pub struct ClientSession {
    pub server: Arc<ServerState>,
    pub client: Arc<ConnectedClient>,
    pub database: u8,
    user: Arc<AclUser>,
    is_authenticated: bool,
    /// No more requests run, and the connection closes once its replies are sent.
    pub is_closing: bool,
    /// No further request runs until this command has finished.
    pub suspended_command: Option<Box<SuspendedCommand>>,
    /// Disk reads for the next requests in the pipeline.
    pub(super) read_ahead: Option<Box<PendingReads>>,
    /// True while a script issues the commands.
    pub is_in_script: bool,
    /// True if the commands come from a primary, which may use forms that are rejected from clients.
    pub is_replication_link: bool,
    pub transaction: Option<Box<Transaction>>,
    /// The number of commands in the latest transaction that may write. Saturates at 255.
    pub(super) queued_write_count: u8,
    pub is_subscribed: bool,
    pub(super) tracking: Option<Box<TrackingState>>,
    pub lease_owner: Option<LeaseOwner>,
    pub last_command: Option<&'static CommandSpec>,
    pub reply_mode: ReplyMode,
    is_monitor: bool,
    /// Set by READONLY.
    pub allows_replica_reads: bool,
    /// Cleared by CLIENT NO-TOUCH.
    pub touches_keys: bool,
}

/// Which requests get a reply, as set by CLIENT REPLY.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReplyMode {
    On,
    Off,
    SkipNext,
    SkipCurrent,
}

impl ClientSession {
    pub fn new(server: &Arc<ServerState>, remote_address: PeerAddress, local_address: PeerAddress) -> Self {
        let mut session = Self {
            server: Arc::clone(server),
            client: server.events.clients.register_client(
                remote_address,
                local_address,
                server.store.clock.get_time_ms(),
            ),
            database: 0,
            user: server.users.get_initial_user(),
            is_authenticated: false,
            is_closing: false,
            suspended_command: None,
            read_ahead: None,
            is_in_script: false,
            is_replication_link: false,
            transaction: None,
            queued_write_count: 0,
            is_subscribed: false,
            tracking: None,
            lease_owner: None,
            last_command: None,
            reply_mode: ReplyMode::On,
            is_monitor: false,
            allows_replica_reads: false,
            touches_keys: true,
        };
        session.set_user(server.users.get_initial_user());
        session
    }

    #[inline]
    pub fn user(&self) -> &Arc<AclUser> {
        &self.user
    }

    #[inline]
    pub fn is_authenticated(&self) -> bool {
        self.is_authenticated
    }

    /// Switches the connection to `user`. The anonymous user makes it unauthenticated.
    pub fn set_user(&mut self, user: Arc<AclUser>) {
        self.is_authenticated = !self.server.users.is_anonymous(&user);
        self.client.set_user(
            self.is_authenticated.then(|| Arc::clone(&user)),
            self.server.store.clock.get_time_ms(),
        );
        self.user = user;
    }

    /// Returns the keys on which the user has `permissions`, for a command that finds its keys itself.
    pub fn get_key_access(
        &self,
        command: &CommandSpec,
        args: Args,
        permissions: KeyPermissions,
    ) -> KeyAccess {
        self.user.rules().get_key_access(command.id, args.get(1).unwrap_or_default(), permissions)
    }

    /// Returns true if the user may read all keys. Compressed sizes depend on dictionaries trained on all values.
    pub fn can_see_stored_sizes(&self) -> bool {
        self.user.rules().allows_all_keys(KeyPermissions::READ)
    }

    /// Returns true if the next request may run.
    #[inline]
    pub fn is_ready(&self) -> bool {
        !self.is_closing && self.suspended_command.is_none() && !self.client.has_reply_barrier()
    }

    /// Returns true while a blocking command is suspended. It is cancelled if the client closes its input.
    /// Disk waits are invisible to clients, and do not count.
    pub fn is_blocked(&self) -> bool {
        self.suspended_command.as_ref().is_some_and(|suspended| {
            suspended.command.flags.contains(CommandFlags::BLOCKING) && !suspended.is_waiting_for_disk()
        })
    }

    #[inline]
    pub fn is_in_buffer_queue(&self) -> bool {
        self.suspended_command.as_ref().is_some_and(|suspended| {
            matches!(suspended.reason, WaitReason::ReplyQuota | WaitReason::ClientMemory)
        })
    }

    /// Returns true if the client is waiting for events, so that the idle timeout does not apply.
    pub fn is_idle_timeout_exempt(&self) -> bool {
        self.is_monitor || self.suspended_command.is_some() || self.is_subscribed
    }

    pub fn is_monitor(&self) -> bool {
        self.is_monitor
    }
    pub fn set_monitor(&mut self, is_monitor: bool) {
        if std::mem::replace(&mut self.is_monitor, is_monitor) != is_monitor {
            self.server.instrumentation.set_monitor(&self.client, is_monitor);
        }
    }

    /// Copies the session's state to the client registry, where CLIENT LIST and INFO read it from other threads.
    pub fn publish_status(&self) {
        let last_command_id = self.last_command.map(|command| command.id as u16);
        let mut status = ClientStatus { last_command_id, database: self.database, ..ClientStatus::default() };
        let is_postponed = self.suspended_command.as_deref().is_some_and(SuspendedCommand::is_postponed);
        status.flags.set(ClientFlags::BLOCKED, self.is_blocked() || is_postponed);
        status.flags.set(ClientFlags::MONITOR, self.is_monitor);
        status.flags.set(ClientFlags::NO_EVICT, self.client.buffer_usage.is_no_evict.load(Relaxed));
        status.flags.set(ClientFlags::NO_TOUCH, !self.touches_keys);
        status.flags.set(ClientFlags::IN_TRANSACTION, self.is_queueing());
        if let Some(transaction) = &self.transaction {
            status.queued_command_count = transaction.iter_queued_commands().len() as u32;
            status.watched_key_count = transaction.count_watched_keys() as u32;
        }
        if self.can_receive_pushes() {
            self.fill_subscription_status(&mut status);
        }
        *self.client.status.lock() = status;
    }

    /// Restores the state of a new connection, as RESET does.
    pub fn reset_state(&mut self) {
        self.database = 0;
        self.transaction = None;
        self.lease_owner = None;
        self.allows_replica_reads = false;
        self.client.buffer_usage.is_no_evict.store(false, Relaxed);
        self.touches_keys = true;
        self.stop_push_messages();
        self.reply_mode = ReplyMode::On;
        self.set_monitor(false);
        self.set_user(self.server.users.get_initial_user());
    }
}

impl Drop for ClientSession {
    fn drop(&mut self) {
        self.reset_state();
        self.server.events.clients.unregister_client(&self.client);
    }
}
