//! XGROUP. Its key is argument 2, and the group's name is argument 3.

use super::arguments::{has_arguments, parse_id, parse_id_or_limit};
use super::{GROUP_READY, STATE_CHANGED, create_no_group_error, get_unix_time_ms};
use crate::command::handlers::prelude::*;
use crate::resp::{Args, ReplyWriter};
use crate::store::KeyChange;
use crate::store::types::stream::{ConsumerGroup, GroupPosition, Stream, StreamId};

const MAX_CREATE_ARGUMENT_COUNT: usize = 8;

/// Calls `edit`, which writes the reply and returns its change. A change publishes `event_name`, and is replicated as
/// the request itself. The stream must exist unless `may_create_stream`.
fn edit_groups(
    context: &mut CommandContext,
    event_name: &str,
    may_create_stream: bool,
    edit: impl FnOnce(&mut Stream, &mut ReplyWriter) -> CommandResult<Option<KeyChange>>,
) -> CommandResult {
    let key = context.get_key(2);
    let is_changed = context.store.edit_stream(key, |stream| {
        if !stream.exists() && !may_create_stream {
            return Err(CommandError::other(
                "The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to use the \
                 MKSTREAM option to create an empty stream automatically.",
            ));
        }
        edit(stream, context.reply).map(|change| (change.is_some(), change))
    })?;
    if is_changed {
        context.notify_keyspace_event(EventClasses::STREAM, event_name, key);
        context.propagate_request(key, context.args.iter());
    }
    Ok(())
}

/// Like [`edit_groups`], for one group that must exist. `edit` also receives the stream's last ID, and returns true if
/// it changed the group.
fn edit_named_group(
    context: &mut CommandContext,
    event_name: &str,
    edit: impl FnOnce(&mut ConsumerGroup, StreamId, &mut ReplyWriter) -> CommandResult<bool>,
) -> CommandResult {
    let (key, group_name) = (context.get_key(2), context.args.get_argument(3));
    edit_groups(context, event_name, false, |stream, reply| {
        let last_id = stream.get_header().last_id;
        let result = stream.edit_group(group_name, |group| edit(group, last_id, reply));
        Ok(result.ok_or_else(|| create_no_group_error(key, group_name))??.then_some(STATE_CHANGED))
    })
}

/// Returns whether MKSTREAM is present, and the value of ENTRIESREAD.
fn parse_options(args: Args, allows_mkstream: bool) -> CommandResult<(bool, Option<u64>)> {
    let mut may_create_stream = false;
    let mut read_count = None;
    let mut options = OptionParser::new(args, 5);
    while let Some(keyword) = options.next_keyword() {
        match keyword.as_bytes() {
            b"MKSTREAM" if allows_mkstream => may_create_stream = true,
            b"ENTRIESREAD" if has_arguments(&options, 1) => match options.parse_i64()? {
                ..-1 => return Err(CommandError::other("value for ENTRIESREAD must be positive or -1")),
                count => read_count = count.try_into().ok(),
            },
            _ => return Err(CommandError::from_subcommand_syntax(args)),
        }
    }
    Ok((may_create_stream, read_count))
}

pub fn handle_create(context: &mut CommandContext) -> CommandResult {
    let args = context.args;
    let (may_create_stream, read_count) = parse_options(args, true)?;
    edit_groups(context, "xgroup-create", may_create_stream, |stream, reply| {
        let last_delivered_id = match &args[4] {
            _ if args.len() > MAX_CREATE_ARGUMENT_COUNT => {
                return Err(CommandError::from_subcommand_syntax(args));
            }
            b"$" => stream.get_header().last_id,
            id_text => parse_id(id_text)?,
        };
        if !stream.create_group(&args[3], GroupPosition { last_delivered_id, read_count }) {
            return Err(CommandError::with_code("BUSYGROUP Consumer Group name already exists"));
        }
        reply.write_ok();
        Ok(Some(STATE_CHANGED))
    })
}

pub fn handle_setid(context: &mut CommandContext) -> CommandResult {
    let args = context.args;
    let (_, read_count) = parse_options(args, false)?;
    edit_named_group(context, "xgroup-setid", |group, last_id, reply| {
        let last_delivered_id = match &args[4] {
            _ if !matches!(args.len(), 5 | 7) => return Err(CommandError::from_subcommand_syntax(args)),
            b"$" => last_id,
            id_text => parse_id_or_limit(id_text, 0)?,
        };
        group.position = GroupPosition { last_delivered_id, read_count };
        reply.write_ok();
        Ok(true)
    })
}

pub fn handle_destroy(context: &mut CommandContext) -> CommandResult {
    let group_name = context.args.get_argument(3);
    edit_groups(context, "xgroup-destroy", false, |stream, reply| {
        let is_removed = stream.remove_group(group_name);
        reply.write_flag(is_removed);
        Ok(is_removed.then_some(GROUP_READY))
    })
}

pub fn handle_createconsumer(context: &mut CommandContext) -> CommandResult {
    let (consumer_name, now_ms) = (context.args.get_argument(4), get_unix_time_ms(context));
    edit_named_group(context, "xgroup-createconsumer", |group, _, reply| {
        let is_new = group.find_consumer(consumer_name).is_none();
        if is_new {
            group.upsert_consumer(consumer_name, now_ms, None);
        }
        reply.write_flag(is_new);
        Ok(is_new)
    })
}

pub fn handle_delconsumer(context: &mut CommandContext) -> CommandResult {
    let consumer_name = context.args.get_argument(4);
    edit_named_group(context, "xgroup-delconsumer", |group, _, reply| {
        let pending_count = group.remove_consumer(consumer_name);
        reply.write_count(pending_count.unwrap_or(0));
        Ok(pending_count.is_some())
    })
}
