//! Entry points for the protocol front ends, which lock the store on behalf of a client.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{CustomHandler, Dispatcher, Request, RequestOrigin};
use crate::command::error::{CommandResult, RouteError};
use crate::command::server_state::ServerState;
use crate::command::session::ClientSession;
use crate::command::table;
use crate::resp::{Args, ReplyWriter, RespVersion};

/// Locks the context of worker `worker_index`, and calls `run` with a dispatcher for `session`.
///
/// Fails with `CLUSTERDOWN` and closes the connection if the node's lease expired during `run`, for example
/// because the process was stopped. Another node may own the slots by now, so the caller must discard all replies.
#[inline]
pub fn with_client_dispatcher<T>(
    server: &ServerState,
    worker_index: usize,
    session: &mut ClientSession,
    reply: &mut ReplyWriter,
    run: impl FnOnce(&mut Dispatcher) -> T,
) -> CommandResult<T> {
    let store = &mut server.store.lock_context_or_restrict(worker_index);
    store.set_client_id(session.client.id);
    store.set_touches_keys(session.touches_keys);
    session.client.last_active_at_ms.store(store.get_time_ms(), Relaxed);
    reply.protocol = session.client.get_protocol();
    let had_lease =
        server.cluster.as_ref().is_some_and(|cluster| store.get_time_ms() < cluster.lease_valid_until_ms());

    let output = run(&mut Dispatcher { server, store, session, reply, is_nested: false });

    session.publish_status();
    if had_lease && !server.is_serving() {
        session.client.kill_connection();
        session.is_closing = true;
        return Err(RouteError::ClusterDown.into());
    }
    Ok(output)
}

/// Dispatches the request `args` with `handler`, and resumes it after each suspension until it has finished.
///
/// For front ends that do not reply in RESP: `handler` returns results through its captured variables, and
/// anything that it writes as a reply is discarded. Dropping the future cancels the command.
pub async fn run_to_completion(
    session: &mut ClientSession,
    worker_index: usize,
    args: Args<'_>,
    origin: RequestOrigin,
    handler: &mut CustomHandler<'_>,
) -> CommandResult {
    let command = table::resolve_command(args)?;
    let server = Arc::clone(&session.server);
    let reply = &mut ReplyWriter::new(&server.store.budget, RespVersion::Resp2);
    with_client_dispatcher(&server, worker_index, session, reply, |dispatcher| {
        dispatcher.dispatch_with_handler(Request::new(command, args, origin), handler)
    })??;
    while let Some(mut suspended) = session.suspended_command.take() {
        let resumption = suspended.future.as_mut().await;
        with_client_dispatcher(&server, worker_index, session, reply, |dispatcher| {
            if suspended.must_repeat_request() {
                dispatcher.dispatch_with_handler(Request::new(command, args, origin), handler)
            } else {
                dispatcher.resume_command(suspended, resumption, origin, handler)
            }
        })??;
    }
    Ok(())
}
