//! The reservation stage: reserves memory before keys are locked, and retries a command that needs more.

use super::{Dispatcher, Request, buffer_wait, execution};
use crate::command::context::CommandContext;
use crate::command::error::{CommandError, CommandResult};
use crate::command::request_keys::iter_keys;
use crate::command::spec::{CommandFlags, CommandSpec};
use crate::memory::{MIB, Quota};
use crate::resp::{Args, OutputCheckpoint, OutputLimitMode};
use crate::store::{MemoryPurpose, StoreGuard, reserve_for_command, reserve_memory};

/// The memory that a stored argument may need in addition to its length.
const OVERHEAD_BYTES_PER_ARGUMENT: usize = 16;

/// Returns the memory that a write command with `args` is expected to allocate.
#[inline]
pub fn estimate_write_bytes(args: Args) -> usize {
    args.get_span_bytes() + OVERHEAD_BYTES_PER_ARGUMENT * args.len()
}

/// Reserves memory for `request`, evicting if necessary. Returns the reply limit for its first attempt.
#[inline(always)]
pub(super) fn reserve_for_request(
    store: &mut StoreGuard,
    request: &Request,
    is_nested: bool,
) -> CommandResult<OutputLimitMode> {
    let Request { command, args, .. } = *request;
    if command.flags.contains(CommandFlags::EXCLUSIVE) {
        // `lock_all_workers` drops any reservation, so it must come first.
        if !command.flags.contains(CommandFlags::MANUAL_ISOLATION) {
            store.lock_all_workers();
        }
        if !is_nested {
            store.begin_atomic_commands();
        }
    }
    if command.flags.contains(CommandFlags::DENY_OOM) {
        reserve_for_command(store, estimate_write_bytes(args), select_write_purpose(store, args, is_nested))?;
    } else if command.flags.contains(CommandFlags::WRITE) {
        // Clients free memory by deleting, so these commands run even if the store is full.
        drop(reserve_memory(store, 1, MemoryPurpose::Background));
    }
    Ok(if command.is_retryable() {
        OutputLimitMode::ClientQuotaAndFreeMemory
    } else {
        OutputLimitMode::Unlimited
    })
}

#[inline(always)]
fn select_write_purpose(store: &StoreGuard, args: Args, is_nested: bool) -> MemoryPurpose {
    match args.get_span_bytes() {
        _ if is_nested && store.is_irrevocable() => MemoryPurpose::AtomicWrite,
        // The read reserve is at least 1 MiB, so a smaller request does not compute it.
        request_bytes @ MIB..
            if !is_nested && request_bytes >= store.store().budget.get_quota_bytes(Quota::ReadReserve) =>
        {
            MemoryPurpose::LargeWrite
        }
        _ => MemoryPurpose::Write,
    }
}

fn select_purpose(dispatcher: &Dispatcher, command: &CommandSpec, args: Args) -> MemoryPurpose {
    if command.flags.contains(CommandFlags::DENY_OOM) {
        select_write_purpose(dispatcher.store, args, dispatcher.is_nested)
    } else {
        MemoryPurpose::Temporary
    }
}

/// Reserves `required_bytes` for another attempt of `request`, without evicting its keys.
fn reserve_for_retry(dispatcher: &mut Dispatcher, request: &Request, required_bytes: usize) -> CommandResult {
    let purpose = select_purpose(dispatcher, request.command, request.args);
    let store = &mut *dispatcher.store;
    if !store.is_restricted() {
        let keys = iter_keys(std::iter::once((request.command, request.args)), dispatcher.session.database);
        let hashed_keys = keys.map(|key| store.hash_key(key.database, key.name)).collect();
        store.protect_operands(hashed_keys);
    }
    Ok(reserve_for_command(store, required_bytes, purpose).inspect_err(|_| store.unlock_keys())?)
}

/// Handles an attempt that returned an error in `result` or truncated its reply. While the cause is a lack of
/// memory, reserves more and calls `handler` again, or suspends the command until reply quota is available.
/// The output of each unsuccessful attempt is discarded back to `checkpoint`.
#[cold]
pub(super) fn retry_if_out_of_memory(
    dispatcher: &mut Dispatcher,
    request: &Request,
    checkpoint: OutputCheckpoint,
    mut result: CommandResult,
    mut handler: &mut dyn FnMut(&mut CommandContext) -> CommandResult,
) -> CommandResult {
    let command = request.command;
    let can_wait = command.is_retryable() && !dispatcher.is_nested;
    let mut handler_bytes = 0;
    let mut reply_bytes = 0;
    let error = loop {
        let is_truncated = result.is_ok() && dispatcher.reply.missing_bytes() > 0;
        match result {
            Ok(()) if dispatcher.reply.missing_bytes() == 0 => return Ok(()),
            Ok(()) if dispatcher.reply.exceeds_hard_limit() => break CommandError::ReplyTooLarge,
            Ok(()) => reply_bytes = dispatcher.reply.get_heap_bytes() + dispatcher.reply.missing_bytes(),
            Err(CommandError::RetryWithMemory(requested_bytes)) => handler_bytes = requested_bytes,
            Err(error) => break error,
        }
        dispatcher.reply.rewind_to_checkpoint(checkpoint);
        if is_truncated
            && can_wait
            && buffer_wait::wait_for_reply_quota(dispatcher.session, command, request.args, reply_bytes)
        {
            return Ok(());
        }
        let limit_mode = match reply_bytes {
            0 if command.is_retryable() => OutputLimitMode::ClientQuotaAndFreeMemory,
            _ if can_wait => OutputLimitMode::ClientQuota,
            _ => OutputLimitMode::Unlimited,
        };
        result = reserve_for_retry(dispatcher, request, handler_bytes.saturating_add(reply_bytes))
            .and_then(|()| execution::lock_keys_and_run(dispatcher, request, None, limit_mode, &mut handler));
    };
    dispatcher.reply.rewind_to_checkpoint(checkpoint);
    let required_bytes = handler_bytes.saturating_add(reply_bytes).max(estimate_write_bytes(request.args));
    let purpose = select_purpose(dispatcher, command, request.args);
    if matches!(error, CommandError::OutOfMemory)
        && buffer_wait::wait_for_client_memory(dispatcher, request, required_bytes, purpose)
    {
        return Ok(());
    }
    Err(error)
}

#[cfg(test)]
mod tests;
