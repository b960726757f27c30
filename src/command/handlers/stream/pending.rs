//! XACK, XNACK and XPENDING.

use std::ops::Bound::Unbounded;
use std::ops::RangeInclusive;

use super::arguments::{
    has_arguments, parse_count, parse_ids, parse_non_negative, parse_range, take_counted_ids,
};
use super::{GROUP_READY, STATE_CHANGED, get_unix_time_ms, require_group, write_counter, write_id};
use crate::command::handlers::prelude::*;
use crate::resp::{Args, ReplyWriter};
use crate::store::types::stream::{ConsumerGroup, Stream, StreamId};

pub fn handle_xack(context: &mut CommandContext) -> CommandResult {
    let (group_name, id_arguments) = (context.args.get_argument(2), context.args.skip(3));
    let acknowledged_count = context.store.edit_stream(context.get_key(1), |stream| -> CommandResult<_> {
        let acknowledge = |group: &mut ConsumerGroup| -> CommandResult<usize> {
            Ok(parse_ids(id_arguments)?.into_iter().filter(|&id| group.remove_pending(id)).count())
        };
        let acknowledged_count = stream.edit_group(group_name, acknowledge).unwrap_or(Ok(0))?;
        Ok((acknowledged_count, (acknowledged_count > 0).then_some(STATE_CHANGED)))
    })?;
    context.reply.write_count(acknowledged_count);
    Ok(())
}

struct ReleaseOptions {
    ids: Vec<StreamId>,
    /// Returns an entry's new delivery count from its old one, unless `delivery_count` is set.
    update_count: fn(u64) -> u64,
    delivery_count: Option<u64>,
    /// Whether to release an entry that is not pending.
    is_forced: bool,
}

fn parse_release_options(args: Args) -> CommandResult<ReleaseOptions> {
    let update_count: fn(u64) -> u64 = match OptionKeyword::new(&args[3]).as_bytes() {
        b"SILENT" => |delivery_count| delivery_count.saturating_sub(1),
        b"FAIL" => |delivery_count| delivery_count,
        b"FATAL" => |_| i64::MAX as u64,
        _ => return Err(CommandError::other("mode must be SILENT, FAIL, or FATAL")),
    };
    let mut id_arguments = None;
    let mut delivery_count = None;
    let mut is_forced = false;
    let mut options = OptionParser::new(args, 4);
    while let Ok(argument) = options.next_value() {
        match OptionKeyword::new(argument).as_bytes() {
            b"FORCE" => is_forced = true,
            b"IDS" if has_arguments(&options, 1) => {
                id_arguments = Some(take_counted_ids(
                    &mut options,
                    i32::MAX.into(),
                    "numids must be a positive integer",
                    "number of IDs doesn't match numids",
                )?);
            }
            b"RETRYCOUNT" if has_arguments(&options, 1) => {
                delivery_count = Some(parse_non_negative(
                    options.next_value()?,
                    "Invalid RETRYCOUNT value, must be >= 0",
                )?);
            }
            _ => {
                let option_name = truncate_for_message(argument);
                return Err(CommandError::other(format!("Unrecognized XNACK option '{option_name}'")));
            }
        }
    }
    let ids = parse_ids(id_arguments.ok_or(CommandError::other("syntax error, expected IDS keyword"))?)?;
    Ok(ReleaseOptions { ids, update_count, delivery_count, is_forced })
}

pub fn handle_xnack(context: &mut CommandContext) -> CommandResult {
    let (key, group_name) = (context.get_key(1), context.args.get_argument(2));
    require_group(&*context.store.get_collection::<Stream>(key)?, key, group_name)?;
    let options = parse_release_options(context.args)?;
    if options.is_forced {
        context.store.check_reservation(ConsumerGroup::estimate_growth_bytes(&[], options.ids.len()))?;
    }
    let released_count = context.store.edit_stream(key, |stream| -> CommandResult<_> {
        let release_entry = |&id: &StreamId| {
            let forced_count = (options.is_forced && stream.find_entry(id).is_some()).then_some(0);
            stream.edit_group(group_name, |group| {
                let old_count =
                    group.get_pending(id).map(|pending| pending.delivery_count).or(forced_count)?;
                group
                    .release_pending(id, options.delivery_count.unwrap_or((options.update_count)(old_count)));
                Some(())
            })?
        };
        let released_count = options.ids.iter().filter_map(release_entry).count();
        Ok((released_count, (released_count > 0).then_some(GROUP_READY)))
    })?;
    context.reply.write_count(released_count);
    Ok(())
}

struct PendingQuery<'a> {
    min_idle_ms: i64,
    ids: RangeInclusive<StreamId>,
    max_count: usize,
    consumer_name: Option<&'a [u8]>,
}

fn parse_pending_query(args: Args) -> CommandResult<PendingQuery> {
    if !(6..=9).contains(&args.len()) {
        return Err(CommandError::Syntax);
    }
    let (min_idle_ms, range_args) = match OptionKeyword::new(&args[3]).as_bytes() {
        b"IDLE" => (parse::parse_i64(&args[4])?, args.skip(5)),
        _ => (0, args.skip(3)),
    };
    let max_count = parse_count(range_args.get(2).ok_or(CommandError::Syntax)?)?;
    let ids = parse_range(&range_args[0], &range_args[1])?;
    Ok(PendingQuery { min_idle_ms, ids, max_count, consumer_name: range_args.get(3) })
}

pub fn handle_xpending(context: &mut CommandContext) -> CommandResult {
    let query = (context.args.len() > 3).then(|| parse_pending_query(context.args)).transpose()?;
    let (key, now_ms) = (context.get_key(1), get_unix_time_ms(context));
    let stream = context.store.get_collection::<Stream>(key)?;
    let group = require_group(&stream, key, &context.args[2])?;
    match query {
        Some(query) => write_pending_entries(context.reply, group, &query, now_ms),
        None => write_pending_summary(context.reply, group),
    }
    Ok(())
}

fn write_pending_summary(reply: &mut ReplyWriter, group: &ConsumerGroup) {
    reply.write_array_header(4);
    reply.write_count(group.count_pending());
    let first_id = group.iter_pending(None, StreamId::MIN).next().map(|(id, _)| id);
    for id in [first_id, group.get_last_pending_id()] {
        reply.write_bulk_or_null(id.map(StreamId::to_text));
    }
    if first_id.is_none() {
        return reply.write_null_array();
    }
    let owners = group.iter_consumers(Unbounded).filter(|(_, consumer)| consumer.count_pending() > 0);
    reply.write_array_header(owners.clone().count());
    for (_, consumer) in owners {
        reply.write_array_header(2);
        reply.write_bulk(&consumer.name);
        reply.write_formatted_bulk(consumer.count_pending());
    }
}

fn write_pending_entries(reply: &mut ReplyWriter, group: &ConsumerGroup, query: &PendingQuery, now_ms: i64) {
    let owner = query.consumer_name.and_then(|name| group.find_consumer(name));
    if query.consumer_name.is_some() && owner.is_none() {
        return reply.write_array_header(0);
    }
    let pending_entries = group
        .iter_pending(owner, *query.ids.start())
        .take_while(|(id, _)| id <= query.ids.end())
        .filter(|(_, pending)| pending.get_idle_ms(now_ms) >= query.min_idle_ms)
        .take(query.max_count);
    reply.write_array_header(pending_entries.clone().count());
    for (id, pending) in pending_entries {
        reply.write_array_header(4);
        write_id(reply, id);
        reply.write_bulk(group.get_owner_name(pending));
        reply.write_integer(if pending.owner.is_some() { pending.get_idle_ms(now_ms) } else { -1 });
        write_counter(reply, pending.delivery_count);
    }
}
