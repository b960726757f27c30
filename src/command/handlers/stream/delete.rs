//! XDEL, XDELEX and XACKDEL.

use super::arguments::{parse_ids, parse_reference_policy, take_counted_ids};
use super::{ENTRIES_CHANGED, STATE_CHANGED};
use crate::command::handlers::prelude::*;
use crate::resp::{Args, ReplyWriter};
use crate::store::types::stream::{ReferencePolicy, Stream, StreamId};

/// The results of XDELEX and XACKDEL for one ID.
const NOT_FOUND: i64 = -1;
const DELETED: i64 = 1;
const STILL_REFERENCED: i64 = 2;

/// Calls `delete`, which writes the reply and returns true if it changed a group. Publishes an event if it deleted
/// entries.
fn delete_entries(
    context: &mut CommandContext,
    delete: impl FnOnce(&mut Stream, &mut ReplyWriter) -> CommandResult<bool>,
) -> CommandResult {
    let key = context.get_key(1);
    let has_deleted = context.store.edit_stream(key, |stream| -> CommandResult<_> {
        let old_entry_count = stream.count_entries();
        let has_changed_group = delete(stream, context.reply)?;
        let has_deleted = stream.count_entries() < old_entry_count;
        Ok((
            has_deleted,
            if has_deleted { Some(ENTRIES_CHANGED) } else { has_changed_group.then_some(STATE_CHANGED) },
        ))
    })?;
    if has_deleted {
        context.notify_keyspace_event(EventClasses::STREAM, "xdel", key);
    }
    Ok(())
}

pub fn handle_xdel(context: &mut CommandContext) -> CommandResult {
    let id_arguments = context.args.skip(2);
    delete_entries(context, |stream, reply| {
        let ids = if stream.exists() { parse_ids(id_arguments)? } else { Vec::new() };
        reply.write_count(ids.into_iter().filter(|&id| stream.delete_entry(id)).count());
        Ok(false)
    })
}

pub fn handle_xdelex(context: &mut CommandContext) -> CommandResult {
    let option_arguments = context.args.skip(2);
    delete_entries(context, |stream, reply| {
        let (policy, id_arguments) = parse_options(option_arguments)?;
        let mut has_changed_group = false;
        reply_per_id(reply, id_arguments, stream.exists(), |id| {
            match policy {
                ReferencePolicy::RequireAcknowledged if stream.is_referenced(id) => return STILL_REFERENCED,
                ReferencePolicy::DeleteReferences => has_changed_group |= stream.remove_references(id),
                _ => {}
            }
            if stream.delete_entry(id) { DELETED } else { NOT_FOUND }
        })?;
        Ok(has_changed_group)
    })
}

pub fn handle_xackdel(context: &mut CommandContext) -> CommandResult {
    let (group_name, option_arguments) = (context.args.get_argument(2), context.args.skip(3));
    delete_entries(context, |stream, reply| {
        let (policy, id_arguments) = parse_options(option_arguments)?;
        let mut has_changed_group = false;
        reply_per_id(reply, id_arguments, stream.get_group(group_name).is_some(), |id| {
            if stream.edit_group(group_name, |group| group.remove_pending(id)) != Some(true) {
                return NOT_FOUND;
            }
            has_changed_group = true;
            match policy {
                ReferencePolicy::RequireAcknowledged if stream.is_referenced(id) => return STILL_REFERENCED,
                ReferencePolicy::DeleteReferences => _ = stream.remove_references(id),
                _ => {}
            }
            stream.delete_entry(id);
            DELETED
        })?;
        Ok(has_changed_group)
    })
}

/// Replies with the result of `process_id` for each ID. Unless `has_target`, none is found, and none is validated.
fn reply_per_id(
    reply: &mut ReplyWriter,
    id_arguments: Args,
    has_target: bool,
    mut process_id: impl FnMut(StreamId) -> i64,
) -> CommandResult {
    reply.write_array_header(id_arguments.len());
    if has_target {
        parse_ids(id_arguments)?.into_iter().for_each(|id| reply.write_integer(process_id(id)));
    } else {
        id_arguments.iter().for_each(|_| reply.write_integer(NOT_FOUND));
    }
    Ok(())
}

fn parse_options(arguments: Args) -> CommandResult<(ReferencePolicy, Args)> {
    let mut policy = None;
    let mut id_arguments = None;
    let mut options = OptionParser::new(arguments, 0);
    while let Some(keyword) = options.next_keyword() {
        if keyword.as_bytes() == b"IDS" {
            id_arguments = Some(take_counted_ids(
                &mut options,
                i64::MAX,
                "Number of IDs must be a positive integer",
                "The `numids` parameter must match the number of arguments",
            )?);
        } else if policy.replace(parse_reference_policy(keyword).ok_or(CommandError::Syntax)?).is_some() {
            return Err(CommandError::Syntax);
        }
    }
    Ok((policy.unwrap_or_default(), id_arguments.ok_or(CommandError::other("IDS option is required"))?))
}
