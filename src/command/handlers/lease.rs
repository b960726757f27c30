//! GETLEASE: lets only one of the clients that miss a key compute its value. See `docs/leases.md`.

use std::future::poll_fn;
use std::iter;
use std::sync::Arc;

use super::prelude::*;
use crate::command::CommandContinuation;
use crate::command::blocking::{complete_wait, sleep_until};
use crate::notify::{AcquireResult, LeaseWaiter, WaitQueueEntry, WakeReason};
use crate::resp::OutputLimitMode;
use crate::store::MAX_KEY_BYTES;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    // A lease blocks other clients, so it requires write permission on the key.
    let commands = vec![
        define_command("getlease key milliseconds", 3, READ | FAST | BLOCKING, READ_WRITE_KEY, handle_getlease, "Returns a string, or on a miss grants one client a lease token to store it."),
    ];
    CommandGroup { name: "string", acl_category: Some("string"), commands }
}

/// `GETLEASE key ttl_ms`
fn handle_getlease(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let now_ms = context.store.get_time_ms();
    let expires_at_ms = Some(parse::parse_i64(context.args.get_argument(2))?)
        .filter(|&ttl_ms| ttl_ms > 0)
        .and_then(|ttl_ms| ttl_ms.checked_add_unsigned(now_ms))
        .ok_or(CommandError::InvalidExpireTime(context.command.name))?;
    if let Some(text) = context.store.get_string(key)? {
        write_string(context.reply, Some(text));
        return Ok(());
    }
    if key.bytes().len() > MAX_KEY_BYTES {
        return Err(CommandError::KeyTooLong);
    }
    // Acquiring a lease is a side effect, so disable the retry that follows when a read's reply lacks
    // memory.
    context.reply.set_limit_mode(OutputLimitMode::Unlimited);
    let owner = context.session.lease_owner.get_or_insert_default();
    match context.server.events.acquire_lease(
        context.session.database,
        key.bytes(),
        owner,
        now_ms,
        expires_at_ms as u64,
    ) {
        AcquireResult::Granted { token } => context.reply.write_integer(token as i64),
        AcquireResult::Contended(_) if context.is_nested => context.reply.write_null(),
        AcquireResult::Contended(waiter) => return wait_for_lease(context, waiter),
    }
    Ok(())
}

/// Blocks until the lease is released or expires. All waiters retry together, because one fill serves them
/// all.
fn wait_for_lease(context: &mut CommandContext, mut waiter: LeaseWaiter) -> CommandResult {
    // An entry with no keys marks the client as blocked, so that CLIENT UNBLOCK can find it.
    let queue_entry = WaitQueueEntry::enqueue_client(
        &context.server.events,
        context.session.client.id,
        context.session.database,
        iter::empty(),
        false,
    );
    let clock = Arc::clone(&context.server.store.clock);
    let expires_at_ms = waiter.expires_at_ms;
    context.suspend_command(async move {
        let wake_reason = tokio::select! {
            biased;
            wake_reason = poll_fn(|task_context| queue_entry.poll_wake(task_context)) => wake_reason,
            () = waiter.wait_for_release() => WakeReason::KeyReady,
            () = sleep_until(&clock, Some(expires_at_ms)) => WakeReason::KeyReady,
        };
        Box::new(move |context: &mut CommandContext| {
            complete_wait(context, wake_reason, |reply| reply.write_null())
        }) as CommandContinuation
    })
}

/// Returns true if `key` is missing and `token` is its valid lease. The key stays locked for the write.
pub(super) fn can_fill_key(context: &mut CommandContext, key: HashedKey, token: i64) -> bool {
    !context.store.contains_key(key)
        && context.server.events.leases.is_token_valid(
            context.session.database,
            key.bytes(),
            token as u64,
            context.store.get_time_ms(),
        )
}

#[cfg(test)]
mod tests;
