//! The dispatcher's work for push messages: ordering them with replies, tracking reads, and flushing notifications.

use std::sync::Arc;

use super::{Dispatcher, Request};
use crate::clients::{ClientFlags, ClientStatus};
use crate::command::context::CommandContext;
use crate::command::server_state::ServerState;
use crate::command::session::{ClientSession, ReplyMode};
use crate::command::spec::{CommandFlags, CommandSpec};
use crate::memory::{KIB, MIB};
use crate::notify::{SubscriptionType, TrackingClient};
use crate::store::{HashedKey, MemoryPurpose, StoreGuard, reserve_memory};

/// Which of a client's reads are tracked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TrackingMode {
    AllReads,
    OptIn,
    OptOut,
}

/// The state of a connection with client-side caching enabled.
pub struct TrackingState {
    pub tracker: Arc<TrackingClient>,
    pub mode: TrackingMode,
    /// True if CLIENT CACHING has overridden the mode for the next command or transaction.
    pub has_caching_override: bool,
    /// True once that command has started.
    is_override_consumed: bool,
}

impl TrackingState {
    pub fn new(tracker: Arc<TrackingClient>, mode: TrackingMode) -> Self {
        Self { tracker, mode, has_caching_override: false, is_override_consumed: true }
    }

    fn begin_command(&mut self, command: &CommandSpec) {
        self.has_caching_override &= !self.is_override_consumed;
        self.is_override_consumed = !command.flags.contains(CommandFlags::KEEPS_CACHING_OVERRIDE);
    }

    /// Undoes [`Self::begin_command`] for a request that will be dispatched again.
    pub(super) fn restore_caching_override(&mut self) {
        self.is_override_consumed = false;
    }

    fn is_tracking_reads(&self) -> bool {
        match self.mode {
            TrackingMode::AllReads => !self.tracker.options.is_broadcast(),
            TrackingMode::OptIn => self.has_caching_override,
            TrackingMode::OptOut => !self.has_caching_override,
        }
    }
}

impl ClientSession {
    /// Returns true if push messages can be interleaved with this client's replies.
    #[inline]
    pub(in crate::command) fn can_receive_pushes(&self) -> bool {
        self.is_subscribed || self.tracking.is_some()
    }

    pub(in crate::command) fn fill_subscription_status(&self, status: &mut ClientStatus) {
        [status.channel_count, status.pattern_count, status.shard_channel_count] = SubscriptionType::ALL
            .map(|subscription_type| self.client.count_subscriptions(subscription_type) as u32);
        status.flags.set(ClientFlags::SUBSCRIBED, self.is_subscribed);
        if let Some(TrackingState { tracker, .. }) = self.tracking.as_deref() {
            status.flags.insert(ClientFlags::TRACKING);
            status.flags.set(ClientFlags::BROADCAST, tracker.options.is_broadcast());
            status.redirect_client_id = tracker.options.redirect_client_id.unwrap_or(0);
        }
    }

    pub(in crate::command) fn stop_tracking(&mut self) {
        if self.tracking.take().is_some() {
            self.server.events.stop_tracking(self.client.id);
        }
    }

    pub(in crate::command) fn stop_push_messages(&mut self) {
        self.stop_tracking();
        if std::mem::take(&mut self.is_subscribed) {
            self.server.events.remove_all_subscriptions(&self.client);
        }
    }
}

impl CommandContext<'_, '_> {
    /// Writes the client's queued push messages before its reply. The handler must not fail afterwards.
    pub(in crate::command) fn drain_push_queue(&mut self) {
        if !self.is_nested {
            self.session.client.drain_push_queue(self.reply);
        }
    }
}

/// Writes the push messages that were queued before a new request, so that they precede its reply.
#[inline(always)]
pub(super) fn begin_command(dispatcher: &mut Dispatcher, request: &Request) {
    if dispatcher.session.can_receive_pushes() && !dispatcher.is_nested && request.resumed_from.is_none() {
        prepare_push_client(dispatcher, request.command);
    }
}

#[inline(never)]
fn prepare_push_client(dispatcher: &mut Dispatcher, command: &CommandSpec) {
    // While replies are off, everything that is written during a command is discarded.
    if dispatcher.session.reply_mode == ReplyMode::On {
        dispatcher.session.client.drain_push_queue(dispatcher.reply);
    }
    if !dispatcher.session.is_queueing()
        && let Some(tracking) = &mut dispatcher.session.tracking
    {
        tracking.begin_command(command);
    }
}

/// Registers the client for invalidations of `keys`, if `command` is a tracked read. The keys must still be locked.
#[inline(never)]
pub(super) fn track_reads(session: &ClientSession, command: &CommandSpec, keys: &[HashedKey]) {
    // The commands of a script are tracked individually.
    let is_read = command.flags & (CommandFlags::READ | CommandFlags::EXCLUSIVE) == CommandFlags::READ;
    if is_read && session.tracking.as_ref().is_some_and(|tracking| tracking.is_tracking_reads()) {
        for key in keys {
            session.server.events.track_read(session.client.id, key.bytes());
        }
    }
}

/// Sends the broadcast invalidations of a finished command, and reclaims the memory that its notifications used.
#[inline(always)]
pub(super) fn flush_notifications(dispatcher: &mut Dispatcher) {
    if !dispatcher.server.events.listener_count.is_empty() {
        flush_to_listeners(dispatcher);
    }
}

#[inline(never)]
fn flush_to_listeners(dispatcher: &mut Dispatcher) {
    if !dispatcher.is_nested {
        dispatcher.server.events.flush_broadcasts();
    }
    enforce_memory_limit(dispatcher.server, dispatcher.store);
}

/// Reclaims memory if the limit is exceeded. Push messages are allocated under key locks, where eviction is impossible.
#[inline]
pub(in crate::command) fn enforce_memory_limit(server: &ServerState, store: &mut StoreGuard) {
    // The lower bound forces a budget check. The upper bound limits the latency after `maxmemory` is lowered.
    if let Ok(overage_bytes @ 1..) = usize::try_from(-server.store.budget.get_available_bytes())
        && reserve_memory(store, overage_bytes.clamp(64 * KIB, 4 * MIB), MemoryPurpose::Temporary).is_err()
    {
        server.events.clients.enforce_memory_limit();
    }
}
