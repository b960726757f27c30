//! Makes a command wait in the buffer queue, if other clients hold the memory that it or its reply needs.

use std::sync::Arc;

use super::{Dispatcher, Interruption, Request, RequestOrigin};
use crate::command::session::ClientSession;
use crate::command::spec::{CommandFlags, CommandSpec};
use crate::command::suspension::{CommandWait, Resumption, SuspendedCommand, WaitReason};
use crate::memory::KIB;
use crate::resp::Args;
use crate::store::MemoryPurpose;

/// An incremental command keeps a partial reply up to this size without a reservation.
const MAX_UNRESERVED_PARTIAL_REPLY_BYTES: usize = 64 * KIB;

/// Reserves client buffer quota for a reply of `reply_bytes`. If that has to wait, suspends `command` and returns true.
pub(super) fn wait_for_reply_quota(
    session: &mut ClientSession,
    command: &'static CommandSpec,
    args: Args,
    reply_bytes: usize,
) -> bool {
    let clients = &session.server.events.clients;
    let must_wait = !clients.try_reserve_buffer(&session.client, reply_bytes, Some(reply_bytes));
    if must_wait {
        suspend_until_reserved(session, command, args, reply_bytes, WaitReason::ReplyQuota);
    }
    must_wait
}

/// Returns the size that output of unknown size must reserve: half of the quota, while unreserved buffers use the other.
fn get_required_output_bytes(session: &ClientSession) -> Option<usize> {
    let output_bytes = session.server.store.budget.get_client_buffer_hard_limit() / 2;
    (session.server.events.clients.get_unreserved_bytes() > output_bytes).then_some(output_bytes)
}

/// The stage that applies backpressure to a command with [`CommandFlags::UNRESERVED_OUTPUT`] before it starts.
#[inline(never)]
pub(super) fn admit_unreserved_output(
    dispatcher: &Dispatcher,
    request: &Request,
) -> Result<(), Interruption> {
    let session = &*dispatcher.session;
    if !dispatcher.is_nested
        && request.resumed_from.is_none()
        && request.origin != RequestOrigin::Replication
        && let Some(output_bytes) = get_required_output_bytes(session)
        && !session.server.events.clients.try_reserve_buffer(
            &session.client,
            output_bytes,
            Some(output_bytes),
        )
    {
        let future = create_reservation_future(session, output_bytes, Some(output_bytes));
        return Err(Interruption::Suspended(CommandWait::new(WaitReason::ReplyQuota, future)));
    }
    Ok(())
}

/// Makes the suspended incremental command reserve the `reply_bytes` that it has produced before its next step.
pub(in crate::command) fn wait_for_partial_reply_quota(session: &mut ClientSession, reply_bytes: usize) {
    if let Some(mut suspended) =
        session.suspended_command.take_if(|_| reply_bytes > MAX_UNRESERVED_PARTIAL_REPLY_BYTES)
    {
        // The connection reports `reply_bytes` as held before it polls the future.
        let (reservation, next_step) = (create_reservation_future(session, 0, None), suspended.future);
        suspended.future = Box::pin(async move {
            reservation.await;
            next_step.await
        });
        (suspended.reason, suspended.reply_bytes) = (WaitReason::ReplyQuota, reply_bytes);
        session.suspended_command = Some(suspended);
    }
}

/// Like [`admit_unreserved_output`], for a transaction that may produce much output. Returns true if it suspends
/// `command`, which is EXEC.
pub(in crate::command) fn wait_for_transaction_quota(
    session: &mut ClientSession,
    command: &'static CommandSpec,
    args: Args,
) -> bool {
    let may_have_large_output = |(command, _): (&CommandSpec, Args)| {
        command.flags.contains(CommandFlags::UNRESERVED_OUTPUT)
            || (command.is_retryable() && !command.is_constant_time())
    };
    let Some(output_bytes) = get_required_output_bytes(session) else { return false };
    (session.transaction.as_ref())
        .is_some_and(|transaction| transaction.iter_queued_commands().any(may_have_large_output))
        && wait_for_reply_quota(session, command, args, output_bytes)
}

/// Handles a transaction that could not reserve `required_bytes` for its writes. If waiting for other clients can free
/// them, suspends `command`, which is EXEC, and returns true.
pub(in crate::command) fn wait_for_transaction_memory(
    session: &mut ClientSession,
    command: &'static CommandSpec,
    args: Args,
    required_bytes: usize,
) -> bool {
    let (clients, store) = (&session.server.events.clients, &session.server.store);
    (clients.requeue_client(&session.client, store, required_bytes, MemoryPurpose::Write))
        .map(|requested_bytes| {
            suspend_until_reserved(session, command, args, requested_bytes, WaitReason::ReplyQuota);
        })
        .is_some()
}

/// Handles a `request` that could not reserve `required_bytes` from the store. If waiting for other clients can free
/// them, suspends the session and returns true. The front end then dispatches the request again from its own buffer.
pub(super) fn wait_for_client_memory(
    Dispatcher { server, session, is_nested, .. }: &mut Dispatcher,
    &Request { command, args, origin, resumed_from }: &Request,
    required_bytes: usize,
    purpose: MemoryPurpose,
) -> bool {
    let can_repeat = !*is_nested
        && resumed_from.is_none()
        && origin != RequestOrigin::Replication
        && !command.flags.contains(CommandFlags::EXCLUSIVE);
    if can_repeat
        && let Some(requested_bytes) =
            server.events.clients.requeue_client(&session.client, &server.store, required_bytes, purpose)
    {
        if let Some(tracking) = &mut session.tracking {
            tracking.restore_caching_override();
        }
        suspend_until_reserved(session, command, args.take(1), requested_bytes, WaitReason::ClientMemory);
        return true;
    }
    false
}

fn suspend_until_reserved(
    session: &mut ClientSession,
    command: &'static CommandSpec,
    args: Args,
    size_bytes: usize,
    reason: WaitReason,
) {
    let reservation = create_reservation_future(session, size_bytes, Some(size_bytes));
    let future = async move {
        reservation.await;
        Resumption::Restart(None)
    };
    session.suspended_command = Some(SuspendedCommand::new(&session.server, command, args, reason, future));
}

fn create_reservation_future(
    session: &ClientSession,
    additional_bytes: usize,
    final_bytes: Option<usize>,
) -> impl Future<Output = ()> + Send + use<> {
    let (events, client) = (Arc::clone(&session.server.events), Arc::clone(&session.client));
    async move { events.clients.reserve_buffer(&client, additional_bytes, final_bytes).await }
}

#[cfg(test)]
mod tests {
    use crate::command::testing::TestClient;
    use crate::memory::MemoryCategory;

    #[test]
    fn repeated_read_keeps_its_caching_override() {
        let mut reader = TestClient::with_settings(&[("maxmemory", "64mb")]);
        let mut writer = TestClient::connect_to(&reader.server);
        writer.assert_transcript("SETRANGE a 1000 x -> 1001\n SETRANGE b 1000 y -> 1001");
        reader
            .assert_transcript("HELLO 3 -> {...\n CLIENT TRACKING ON OPTIN -> OK\n CLIENT CACHING YES -> OK");
        let budget = &writer.server.store.budget;
        let charge = budget.charge_bytes(MemoryCategory::RemovedValues, budget.limit_bytes());
        reader.assert_transcript("LCS a b IDX ->");
        drop(charge);
        reader.assert_transcript("-> {...");
        writer.assert_transcript("DEL a -> 1");
        assert!(reader.run_command(&["PING"]).contains("invalidate"));
    }
}
