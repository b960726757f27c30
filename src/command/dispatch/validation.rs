//! The validation stage: checks a request against its command spec and the state of the session.

use super::{Dispatcher, Request};
use crate::command::error::{CommandError, CommandResult};
use crate::command::spec::CommandFlags;
use crate::store::MAX_KEY_BYTES;

/// Runs before authorization, which relies on the argument count to find the keys.
#[inline(always)]
pub(super) fn check_arity(&Request { command, args, .. }: &Request) -> CommandResult {
    if command.is_valid_argument_count(args.len()) {
        Ok(())
    } else {
        Err(CommandError::WrongArity(command.name))
    }
}

/// Runs after authorization, so that an unauthenticated client gets `NOAUTH` instead of these errors.
#[inline(always)]
pub(super) fn check_preconditions(dispatcher: &Dispatcher, request: &Request) -> CommandResult {
    let Request { command, args, .. } = *request;
    // RESP2 does not distinguish push messages from replies, so a subscriber is limited to a few commands.
    if dispatcher.session.is_subscribed
        && !dispatcher.is_nested
        && !dispatcher.reply.is_resp3()
        && !command.flags.contains(CommandFlags::ALLOW_SUBSCRIBED)
    {
        return Err(CommandError::NotAllowedWhileSubscribed(command.name));
    }
    // The store checks this too, but a multi-key write must not fail after its first key.
    if args.get_span_bytes() > MAX_KEY_BYTES
        && command.flags.contains(CommandFlags::WRITE)
        && command.iter_key_indexes(args).any(|(index, _)| args.get_argument(index).len() > MAX_KEY_BYTES)
    {
        return Err(CommandError::KeyTooLong);
    }
    if dispatcher.is_nested
        && dispatcher.reply.exceeds_hard_limit()
        && command.flags.intersects(CommandFlags::READ | CommandFlags::WRITE)
    {
        return Err(CommandError::ReplyTooLarge);
    }
    if dispatcher.store.is_restricted() && !command.is_allowed_while_busy() {
        return Err(CommandError::Busy { is_function: dispatcher.server.scripts.control.is_function_busy() });
    }
    Ok(())
}
