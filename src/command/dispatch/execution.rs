//! The last stages: locks a command's keys and calls its handler.

use super::{Dispatcher, Request, propagation, push};
use crate::command::context::CommandContext;
use crate::command::error::CommandResult;
use crate::command::spec::CommandFlags;
use crate::resp::OutputLimitMode;
use crate::store::{HashedKey, StoreGuard};

/// Calls `handler` once, with the keys of `request` locked and its reply limited by `limit_mode`.
/// A single key is locked at its first access, which needs no lock ordering.
#[inline(always)]
pub(super) fn lock_keys_and_run(
    dispatcher: &mut Dispatcher,
    request: &Request,
    first_key: Option<HashedKey>,
    limit_mode: OutputLimitMode,
    handler: &mut impl FnMut(&mut CommandContext) -> CommandResult,
) -> CommandResult {
    let Request { command, args, .. } = *request;
    let Dispatcher { server, is_nested, ref mut store, ref mut session, ref mut reply } = *dispatcher;
    let single_key;
    let multiple_keys;
    let declared_keys: &[HashedKey] = if command.is_single_key {
        single_key = [match first_key {
            Some(key) => store.map_key_to_database(session.database, key),
            None => store.hash_key(session.database, args.get_argument(1)),
        }];
        &single_key
    } else if command.key_specs.is_empty() || command.flags.contains(CommandFlags::MANUAL_LOCKING) {
        &[]
    } else {
        multiple_keys = lock_keys(store, session.database, request);
        &multiple_keys
    };
    if is_nested {
        store.pin_keys(declared_keys);
    }
    store.set_read_mode(command.flags.contains(CommandFlags::READ));
    reply.set_limit_mode(limit_mode);

    let context =
        &mut CommandContext { server, store, session, reply, args, command, is_nested, declared_keys };
    let is_deferred = server.events.waiters.count_blocking_keys() > 0
        && !context.store.is_restricted()
        && context.lock_and_defer_to_waiters();
    let result = if is_deferred { Ok(()) } else { handler(context) };
    if context.store.has_pending_changes() && result.is_ok() {
        propagation::propagate_verbatim(context);
    }

    if session.tracking.is_some() {
        push::track_reads(session, command, declared_keys);
    }
    store.unlock_keys();
    reply.set_limit_mode(OutputLimitMode::Unlimited);
    // Returning `result` would copy its error payload on success too, which stalls store forwarding.
    result?;
    Ok(())
}

/// Locks and prefetches all keys of `request`, and returns them in the order of its key specs.
fn lock_keys<'a>(store: &mut StoreGuard, database: u8, request: &Request<'a>) -> Vec<HashedKey<'a>> {
    let Request { command, args, .. } = *request;
    let mut keys = Vec::with_capacity(args.len());
    for key_spec in command.key_specs {
        keys.extend(
            key_spec.iter_key_indexes(args).map(|index| store.hash_key(database, args.get_argument(index))),
        );
    }
    store.lock_keys(&keys);
    store.prefetch_keys(keys.iter().copied());
    keys
}
