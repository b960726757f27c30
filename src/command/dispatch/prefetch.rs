//! The load stage: reads a command's values from the disk tier into memory before it runs, so that it waits for
//! them without holding a lock or blocking a worker. The values of the later requests in its pipeline are read
//! concurrently. This is not prefetching into the CPU cache, which `pipeline` and `execution` request from the store.
//!
//! Pending reads may use 1/4 of `maxmemory`. Read-ahead is limited to half of that quota, because a client that
//! does not read its replies can hold it for a long time. The other half is therefore released quickly.

use std::time::Duration;

use super::{Dispatcher, Interruption, Request};
use crate::command::error::{CommandError, CommandResult};
use crate::command::request_keys::{iter_commands, iter_keys};
use crate::command::spec::{CommandFlags, CommandSpec};
use crate::command::suspension::{CommandWait, WaitReason};
use crate::command::table;
use crate::memory::{KIB, Quota};
use crate::resp::Args;
use crate::store::disk::{DiskLocation, DiskTier, PendingReads};
use crate::store::{MemoryPurpose, force_demote_value, reserve_for_command, reserve_memory};

/// The memory limit for the values of the requests that follow a suspended one.
const MAX_READ_AHEAD_BYTES: usize = 1024 * KIB;
/// If the reservation fails, values up to this size are read synchronously, which needs memory only briefly.
const MAX_UNRESERVED_READ_BYTES: usize = 64 * KIB;
/// A write proceeds after this long, even if the disk tier still has a write backlog.
const MAX_WRITE_THROTTLE: Duration = Duration::from_millis(250);

/// The progress of the disk reads for one request.
#[derive(Default)]
struct DiskLoad {
    pending_reads: PendingReads,
    /// Set if the reads cannot start until all other pending reads use at most this many bytes.
    max_other_read_bytes: Option<usize>,
}

/// Starts the disk reads for `request`, and suspends it if it has to wait for the disk. Returns the reads, which
/// the caller must keep until the handler has run, or `None` if the stage does not apply.
#[inline(always)]
pub(super) fn load_values(
    dispatcher: &mut Dispatcher,
    request: &Request,
) -> Result<Option<PendingReads>, Interruption> {
    match dispatcher.server.store.disk_tier() {
        Some(tier) => load_from_tier(dispatcher, tier, request),
        None => Ok(None),
    }
}

#[inline(never)]
fn load_from_tier(
    dispatcher: &mut Dispatcher,
    tier: &DiskTier,
    request: &Request,
) -> Result<Option<PendingReads>, Interruption> {
    let Request { command, args, .. } = *request;
    // A woken client must run now, because other clients wait for it. A restricted store cannot look up keys.
    let is_woken = request.get_execution_time().is_some() && command.flags.contains(CommandFlags::BLOCKING);
    if is_woken || dispatcher.store.is_restricted() {
        return Ok(None);
    }
    let is_new = request.resumed_from.is_none();
    if tier.is_eager && is_new && !dispatcher.is_nested {
        for key in iter_keys(iter_commands(dispatcher.session, command, args), dispatcher.session.database) {
            let hashed_key = dispatcher.store.hash_key(key.database, key.name);
            force_demote_value(dispatcher.store, hashed_key);
        }
    }
    let is_throttled = is_new
        && tier.is_backlogged()
        && command.flags.intersects(CommandFlags::DENY_OOM | CommandFlags::RUNS_TRANSACTION);
    let DiskLoad { pending_reads, max_other_read_bytes } = start_disk_reads(dispatcher, tier, command, args)?;
    // A nested command waits synchronously, for example for a key that its script did not declare.
    if dispatcher.is_nested
        || (pending_reads.is_complete() && max_other_read_bytes.is_none() && !is_throttled)
    {
        return Ok(Some(pending_reads));
    }
    let quota_future = max_other_read_bytes.map(|max_bytes| tier.wait_for_read_memory(max_bytes));
    let backlog_future = is_throttled.then(|| tier.wait_for_backlog());
    let reason = WaitReason::Disk { _pending_reads: pending_reads.clone() };
    Err(Interruption::Suspended(CommandWait::new(reason, async move {
        pending_reads.wait_for_completion().await;
        if let Some(future) = quota_future {
            future.await;
        }
        if let Some(future) = backlog_future {
            _ = tokio::time::timeout(MAX_WRITE_THROTTLE, future).await;
        }
    })))
}

/// Starts the disk reads for a replicated command, so that the caller can wait for them before it dispatches.
pub(in crate::command) fn start_replica_reads(
    dispatcher: &mut Dispatcher,
    command: &'static CommandSpec,
    args: Args,
) -> PendingReads {
    let Some(tier) = dispatcher.server.store.disk_tier() else { return PendingReads::default() };
    // The load stage reports the error when the command is dispatched.
    start_disk_reads(dispatcher, tier, command, args).unwrap_or_default().pending_reads
}

/// Reserves memory for the values that a request needs, and starts as many reads as the quota allows.
fn start_disk_reads(
    dispatcher: &mut Dispatcher,
    tier: &DiskTier,
    command: &'static CommandSpec,
    args: Args,
) -> CommandResult<DiskLoad> {
    let mut disk_load = DiskLoad::default();
    let mut locations = locate_disk_values(dispatcher, command, args);
    if locations.is_empty() {
        return Ok(disk_load);
    }
    // A transaction or a script uses its values one command at a time, and each of those passes this stage too.
    let value_bytes = if command.flags.contains(CommandFlags::EXCLUSIVE) {
        0
    } else {
        locations.iter().map(DiskLocation::estimate_value_bytes).sum()
    };
    let budget = &dispatcher.server.store.budget;
    if value_bytes > 0
        && locations.iter().map(DiskLocation::get_value_bytes).sum::<usize>()
            > budget.get_client_buffer_hard_limit()
    {
        return Err(CommandError::DiskValuesTooLarge);
    }
    locations.retain(|location| !location.join_pending_reads(&mut disk_load.pending_reads));
    let quota_bytes = budget.get_quota_bytes(Quota::DiskReads);
    let min_read_bytes =
        locations.iter().map(DiskLocation::estimate_read_bytes).sum::<usize>().min(quota_bytes / 2);
    let can_wait = min_read_bytes > 0 && disk_load.pending_reads.is_empty() && !dispatcher.is_nested;
    if can_wait && tier.get_pending_read_bytes() > quota_bytes - min_read_bytes {
        disk_load.max_other_read_bytes = Some(quota_bytes - min_read_bytes);
        return Ok(disk_load);
    }
    let read_bytes =
        truncate_to_memory_limit(&mut locations, quota_bytes.saturating_sub(tier.get_pending_read_bytes()));
    match reserve_for_command(dispatcher.store, read_bytes + value_bytes, MemoryPurpose::Temporary) {
        Ok(()) => {
            for location in &locations {
                location.start_reads(&mut disk_load.pending_reads);
            }
        }
        Err(error) if value_bytes > MAX_UNRESERVED_READ_BYTES => return Err(error.into()),
        Err(_) => {}
    }
    Ok(disk_load)
}

/// If the session's command waits for the disk, extends its wait to the values of `later_requests`.
#[cold]
pub(in crate::command) fn start_read_ahead<'a>(
    dispatcher: &mut Dispatcher,
    later_requests: impl Iterator<Item = Args<'a>>,
) {
    let Some(tier) = dispatcher.server.store.disk_tier() else { return };
    let Some(mut suspended) =
        dispatcher.session.suspended_command.take_if(|suspended| suspended.is_waiting_for_disk())
    else {
        return;
    };
    let mut locations: Vec<_> = later_requests
        .filter_map(|args| Some((table::resolve_command(args).ok()?, args)))
        .filter(|(command, args)| command.is_valid_argument_count(args.len()))
        .flat_map(|(command, args)| locate_disk_values(dispatcher, command, args))
        .collect();
    let mut pending_reads = PendingReads::default();
    let available_bytes = (dispatcher.server.store.budget.get_quota_bytes(Quota::DiskReads) / 2)
        .saturating_sub(tier.get_pending_read_bytes());
    let read_bytes = truncate_to_memory_limit(&mut locations, available_bytes.min(MAX_READ_AHEAD_BYTES));
    if read_bytes > 0
        && let Ok(_reservation) = reserve_memory(dispatcher.store, read_bytes, MemoryPurpose::Background)
    {
        for location in &locations {
            location.start_reads(&mut pending_reads);
        }
    }
    dispatcher.session.read_ahead = (!pending_reads.is_empty()).then(|| Box::new(pending_reads.clone()));
    let command_future = suspended.future;
    suspended.future = Box::pin(async move {
        pending_reads.wait_for_completion().await;
        command_future.await
    });
    dispatcher.session.suspended_command = Some(suspended);
}

/// Returns the locations of the values on disk that a request needs, in key order.
fn locate_disk_values(
    dispatcher: &mut Dispatcher,
    command: &'static CommandSpec,
    args: Args,
) -> Vec<DiskLocation> {
    let Dispatcher { store, session, .. } = dispatcher;
    iter_keys(iter_commands(session, command, args), session.database)
        .filter(|key| key.is_value_required())
        .filter_map(|key| store.find_disk_location(store.hash_key(key.database, key.name)))
        .collect()
}

/// Truncates `locations` to the longest prefix that can be read with `max_bytes`, and returns the bytes it needs.
fn truncate_to_memory_limit(locations: &mut Vec<DiskLocation>, max_bytes: usize) -> usize {
    let running_totals = locations.iter().scan(0, |total_bytes, location| {
        *total_bytes += location.estimate_read_bytes();
        Some(*total_bytes).filter(|&total_bytes| total_bytes <= max_bytes)
    });
    let (location_count, total_bytes) = (1..).zip(running_totals).last().unwrap_or_default();
    locations.truncate(location_count);
    total_bytes
}

#[cfg(test)]
mod tests;
