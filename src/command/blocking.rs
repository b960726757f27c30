//! Blocking on keys. A blocking handler such as BLPOP first tries its operation, and blocks if no key is ready.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::context::CommandContext;
use super::error::{CommandError, CommandResult};
use super::request_keys::{iter_commands, iter_keys};
use super::spec::CommandFlags;
use super::suspension::{CommandContinuation, Resumption, SuspendedCommand, WaitReason};
use crate::notify::{DeferredCommand, WaitQueueEntry, WakeReason};
use crate::resp::ReplyWriter;
use crate::store::{HashedKey, MonotonicClock, ValueType};
use crate::util::number::parse_float;

/// The deadline of a blocking command, or `None` to block indefinitely.
#[derive(Clone, Copy, Debug)]
pub struct BlockingTimeout {
    deadline_ms: Option<u64>,
}

/// What a blocked command waits for.
#[derive(Clone, Copy)]
pub enum WakeCondition {
    /// One of its keys holds a value of this type.
    KeyOfType(ValueType),
    Custom {
        /// Returns the time from which the command may be able to finish, or `None` if that takes a write to a key.
        get_ready_time: fn(&mut CommandContext) -> Option<u64>,
        /// Whether `get_ready_time` must also be called after a key is deleted.
        wakes_on_delete: bool,
    },
}

impl From<ValueType> for WakeCondition {
    fn from(value_type: ValueType) -> Self {
        Self::KeyOfType(value_type)
    }
}

impl CommandContext<'_, '_> {
    /// Parses argument `index` as a timeout in seconds. 0 means no timeout.
    pub fn parse_timeout(&self, index: usize) -> CommandResult<BlockingTimeout> {
        let timeout_seconds = parse_float(&self.args[index])
            .ok_or(CommandError::other("timeout is not a float or out of range"))?;
        let timeout_ms = (timeout_seconds * 1000.0).ceil();
        if timeout_ms < 0.0 {
            return Err(CommandError::other("timeout is negative"));
        }
        self.create_timeout(timeout_ms as u64)
    }

    /// Returns a timeout that ends in `timeout_ms`. 0 means no timeout.
    pub fn create_timeout(&self, timeout_ms: u64) -> CommandResult<BlockingTimeout> {
        let now_ms = self.store.get_time_ms();
        let deadline_ms = now_ms.saturating_add(timeout_ms);
        if deadline_ms > i64::MAX as u64 {
            return Err(CommandError::other("timeout is out of range"));
        }
        Ok(BlockingTimeout { deadline_ms: (deadline_ms > now_ms).then_some(deadline_ms) })
    }

    /// Suspends the command, to run it again later, if blocked clients have yet to be served from one of its
    /// keys. Returns true if so. EXEC calls this itself, once its keys are isolated.
    pub(super) fn defer_to_waiters(&mut self) -> bool {
        let events = &self.server.events;
        if self.is_nested || !events.waiters.has_active_round() {
            return false;
        }
        let deferral = iter_keys(iter_commands(self.session, self.command, self.args), self.session.database)
            .find_map(|key| {
                DeferredCommand::register(events, self.session.client.id, key.database, key.name)
            });
        let Some(mut deferral) = deferral else { return false };
        let future = async move {
            deferral.wait_until_resumed().await;
            Resumption::Restart(Some(deferral))
        };
        self.session.suspended_command = Some(SuspendedCommand::new(
            self.server,
            self.command,
            self.args,
            WaitReason::EarlierWaiters,
            future,
        ));
        true
    }

    /// Locks the command's keys, so that no write can start a wake-up sequence after the check, and then calls
    /// [`defer_to_waiters`](Self::defer_to_waiters).
    #[inline(never)]
    pub(super) fn lock_and_defer_to_waiters(&mut self) -> bool {
        if self.is_nested || self.command.flags.contains(CommandFlags::MANUAL_ISOLATION) {
            return false;
        }
        if self.command.is_single_key && !self.command.flags.contains(CommandFlags::MANUAL_LOCKING) {
            self.store.lock_keys(self.declared_keys);
        }
        self.defer_to_waiters()
    }

    /// Blocks the command on `keys` until `condition` holds, and then runs it again, in FIFO order.
    /// `on_timeout` writes the reply after `timeout`, or immediately if the command is nested.
    /// The command must have the `BLOCKING` flag.
    pub fn block_on_keys(
        &mut self,
        keys: &[HashedKey],
        condition: impl Into<WakeCondition>,
        timeout: BlockingTimeout,
        on_timeout: fn(&mut ReplyWriter),
    ) -> CommandResult {
        if self.is_nested {
            on_timeout(self.reply);
            return Ok(());
        }
        let condition = condition.into();
        let keys = keys.iter().map(|key| key.bytes());
        self.store.check_reservation(WaitQueueEntry::estimate_bytes(keys.clone()))?;
        let queue_entry = WaitQueueEntry::enqueue_client(
            &self.server.events,
            self.session.client.id,
            self.session.database,
            keys,
            matches!(condition, WakeCondition::Custom { wakes_on_delete: true, .. }),
        );
        let blocked = BlockedCommand { queue_entry, condition, timeout, on_timeout };
        let ready_at_ms = match condition {
            WakeCondition::KeyOfType(_) => None,
            WakeCondition::Custom { .. } => blocked.get_ready_time(self),
        };
        blocked.suspend_until_woken(self, ready_at_ms)
    }
}

struct BlockedCommand {
    queue_entry: WaitQueueEntry,
    condition: WakeCondition,
    timeout: BlockingTimeout,
    on_timeout: fn(&mut ReplyWriter),
}

impl BlockedCommand {
    fn suspend_until_woken(self, context: &mut CommandContext, ready_at_ms: Option<u64>) -> CommandResult {
        let clock = Arc::clone(&context.server.store.clock);
        context.suspend_command(async move {
            let wake_reason = tokio::select! {
                biased;
                wake_reason = poll_fn(|cx| self.queue_entry.poll_wake(cx)) => wake_reason,
                () = sleep_until(&clock, ready_at_ms) => WakeReason::KeyReady,
                () = sleep_until(&clock, self.timeout.deadline_ms) => WakeReason::TimedOut,
            };
            let mut blocked = Some(self);
            Box::new(move |context: &mut CommandContext| {
                Self::resume_after_wake(&mut blocked, context, wake_reason)
            }) as CommandContinuation
        })
    }

    /// Handles a wake-up. The queue entry is kept until the command finishes, which may take several attempts.
    fn resume_after_wake(
        blocked_command: &mut Option<Self>,
        context: &mut CommandContext,
        wake_reason: WakeReason,
    ) -> CommandResult {
        // A client that is woken for one key must not take an earlier waiter's element from another.
        if wake_reason == WakeReason::KeyReady
            && let Some(Self { queue_entry, .. }) = blocked_command
            && let Some(earlier_waiter_receiver) =
                context.declared_keys.iter().find_map(|key| queue_entry.find_earlier_waiter(key.bytes()))
        {
            let mut blocked = blocked_command.take();
            return context.suspend_command(async move {
                _ = earlier_waiter_receiver.await;
                Box::new(move |context: &mut CommandContext| {
                    Self::resume_after_wake(&mut blocked, context, wake_reason)
                }) as CommandContinuation
            });
        }
        if wake_reason == WakeReason::KeyReady
            && let Some(ready_at_ms) = blocked_command.as_ref().map(|blocked| blocked.get_ready_time(context))
            && ready_at_ms.is_none_or(|ready_at_ms| ready_at_ms > context.store.get_time_ms())
            && let Some(blocked) = blocked_command.take()
        {
            blocked.queue_entry.yield_to_next_waiter();
            return blocked.suspend_until_woken(context, ready_at_ms);
        }
        blocked_command
            .as_ref()
            .map_or(Ok(()), |blocked| complete_wait(context, wake_reason, blocked.on_timeout))
    }

    /// Evaluates the condition, without counting hits or misses.
    fn get_ready_time(&self, context: &mut CommandContext) -> Option<u64> {
        context.store.set_read_mode(false);
        let ready_at_ms = match self.condition {
            WakeCondition::KeyOfType(value_type) => self.queue_entry.iter_keys().find_map(|key| {
                let key = context.store.hash_key(context.session.database, key);
                context.store.get_key_info(key).filter(|info| info.value_type == value_type).map(|_| 0)
            }),
            WakeCondition::Custom { get_ready_time, .. } => get_ready_time(context),
        };
        context.store.set_read_mode(context.command.flags.contains(CommandFlags::READ));
        ready_at_ms
    }
}

/// Runs the handler again, replies with `on_timeout` or fails, depending on `wake_reason`.
pub(super) fn complete_wait(
    context: &mut CommandContext,
    wake_reason: WakeReason,
    on_timeout: fn(&mut ReplyWriter),
) -> CommandResult {
    match wake_reason {
        WakeReason::KeyReady => return (context.command.handler)(context),
        WakeReason::TimedOut => on_timeout(context.reply),
        WakeReason::Aborted => return Err(CommandError::Unblocked),
    }
    Ok(())
}

/// Waits until `clock` reaches `deadline_ms`. Each poll reads `clock`, because a manual clock fires no timer.
pub(super) async fn sleep_until(clock: &MonotonicClock, deadline_ms: Option<u64>) {
    let Some(deadline_ms) = deadline_ms else { return pending().await };
    while let Some(remaining_ms @ 1..) = deadline_ms.checked_sub(clock.get_time_ms()) {
        let mut sleep = pin!(tokio::time::sleep(Duration::from_millis(remaining_ms)));
        poll_fn(
            |cx| if clock.get_time_ms() >= deadline_ms { Poll::Ready(()) } else { sleep.as_mut().poll(cx) },
        )
        .await;
    }
}

#[cfg(test)]
mod tests;
