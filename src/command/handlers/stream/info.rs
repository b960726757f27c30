//! XINFO, with the fields of Redis 7.4.

use std::ops::Bound::Unbounded;

use super::{create_no_group_error, get_unix_time_ms, write_counter, write_entries, write_entry, write_id};
use crate::command::handlers::prelude::*;
use crate::resp::{Args, ReplyWriter};
use crate::store::types::SequenceEnd;
use crate::store::types::stream::{ConsumerGroup, ConsumerId, Stream, StreamId};

const DEFAULT_FULL_COUNT: usize = 10;

/// Calls `write_reply` with the stream at argument 2, which must exist.
fn inspect_stream(
    context: &mut CommandContext,
    write_reply: impl FnOnce(&Stream, &mut ReplyWriter) -> CommandResult,
) -> CommandResult {
    let stream = context.store.get_collection::<Stream>(context.get_key(2))?;
    if stream.exists() { write_reply(&stream, context.reply) } else { Err(CommandError::NoSuchKey) }
}

/// Writes the key `name` of a map, and returns the writer for its value.
#[inline]
fn start_field<'r>(reply: &'r mut ReplyWriter, name: &str) -> &'r mut ReplyWriter {
    reply.write_bulk(name);
    reply
}

/// Returns how many items of each list FULL shows, or `None` without that option.
fn parse_full_count(args: Args) -> CommandResult<Option<usize>> {
    let has_keyword = |index: usize, keyword: &[u8]| args[index].eq_ignore_ascii_case(keyword);
    match args.len() {
        3 => Ok(None),
        4 if has_keyword(3, b"FULL") => Ok(Some(DEFAULT_FULL_COUNT)),
        6 if has_keyword(3, b"FULL") && has_keyword(4, b"COUNT") => {
            Ok(Some(match parse::parse_i64(&args[5])? {
                ..0 => DEFAULT_FULL_COUNT,
                0 => usize::MAX,
                count => count as usize,
            }))
        }
        _ => Err(CommandError::from_subcommand_syntax(args)),
    }
}

pub fn handle_stream(context: &mut CommandContext) -> CommandResult {
    let args = context.args;
    inspect_stream(context, |stream, reply| {
        let full_count = parse_full_count(args)?;
        let header = stream.get_header();
        reply.write_map_header(if full_count.is_some() { 9 } else { 10 });
        start_field(reply, "length").write_count(stream.count_entries());
        // There is no radix tree. Tools expect these fields, so they count pages.
        start_field(reply, "radix-tree-keys").write_count(stream.count_pages());
        start_field(reply, "radix-tree-nodes").write_count(stream.count_pages() + 1);
        write_id(start_field(reply, "last-generated-id"), header.last_id);
        write_id(start_field(reply, "max-deleted-entry-id"), header.max_deleted_id);
        write_counter(start_field(reply, "entries-added"), header.added_count);
        write_id(start_field(reply, "recorded-first-entry-id"), stream.get_first_id());
        if let Some(max_count) = full_count {
            let entries = stream.select_entries(StreamId::MIN..=StreamId::MAX, SequenceEnd::Front, max_count);
            write_entries(start_field(reply, "entries"), &entries);
            start_field(reply, "groups").write_array_header(stream.count_groups());
            for (name, group) in stream.iter_groups() {
                write_full_group(reply, stream, name, group, max_count);
            }
            return Ok(());
        }
        start_field(reply, "groups").write_count(stream.count_groups());
        let first_entry = stream.find_entry(stream.get_first_id());
        for (name, entry) in [("first-entry", first_entry), ("last-entry", stream.get_last_entry())] {
            match entry {
                Some(entry) => write_entry(start_field(reply, name), entry, 0),
                None => start_field(reply, name).write_null(),
            }
        }
        Ok(())
    })
}

fn write_full_group(
    reply: &mut ReplyWriter,
    stream: &Stream,
    name: &[u8],
    group: &ConsumerGroup,
    max_count: usize,
) {
    reply.write_map_header(7);
    start_field(reply, "name").write_bulk(name);
    write_progress_fields(reply, stream, group);
    write_pending_fields(reply, group, None, group.count_pending(), max_count);
    start_field(reply, "consumers").write_array_header(group.count_consumers());
    for (consumer_id, consumer) in group.iter_consumers(Unbounded) {
        reply.write_map_header(5);
        start_field(reply, "name").write_bulk(&consumer.name);
        start_field(reply, "seen-time").write_integer(consumer.seen_at_ms);
        start_field(reply, "active-time").write_integer(consumer.active_at_ms.unwrap_or(-1));
        write_pending_fields(reply, group, Some(consumer_id), consumer.count_pending(), max_count);
    }
}

/// Writes two fields: the `pending_count` of `owner` or of the whole group, and the first `max_count` of those entries.
fn write_pending_fields(
    reply: &mut ReplyWriter,
    group: &ConsumerGroup,
    owner: Option<ConsumerId>,
    pending_count: usize,
    max_count: usize,
) {
    start_field(reply, "pel-count").write_count(pending_count);
    start_field(reply, "pending").write_array_header(pending_count.min(max_count));
    for (id, pending) in group.iter_pending(owner, StreamId::MIN).take(max_count) {
        reply.write_array_header(if owner.is_some() { 3 } else { 4 });
        write_id(reply, id);
        if owner.is_none() {
            reply.write_bulk(group.get_owner_name(pending));
        }
        reply.write_integer(pending.delivered_at_ms.max(0));
        write_counter(reply, pending.delivery_count);
    }
}

/// Writes the three fields that show how far `group` has read.
fn write_progress_fields(reply: &mut ReplyWriter, stream: &Stream, group: &ConsumerGroup) {
    write_id(start_field(reply, "last-delivered-id"), group.position.last_delivered_id);
    match group.position.read_count {
        Some(read_count) => write_counter(start_field(reply, "entries-read"), read_count),
        None => start_field(reply, "entries-read").write_null(),
    }
    match stream.get_summary().compute_lag(group.position) {
        Some(lag) => start_field(reply, "lag").write_integer(lag),
        None => start_field(reply, "lag").write_null(),
    }
}

pub fn handle_groups(context: &mut CommandContext) -> CommandResult {
    inspect_stream(context, |stream, reply| {
        reply.write_array_header(stream.count_groups());
        for (name, group) in stream.iter_groups() {
            reply.write_map_header(6);
            start_field(reply, "name").write_bulk(name);
            start_field(reply, "consumers").write_count(group.count_consumers());
            start_field(reply, "pending").write_count(group.count_pending());
            write_progress_fields(reply, stream, group);
        }
        Ok(())
    })
}

pub fn handle_consumers(context: &mut CommandContext) -> CommandResult {
    let (key, group_name, now_ms) =
        (context.get_key(2), context.args.get_argument(3), get_unix_time_ms(context));
    let get_elapsed_ms = |time_ms: i64| now_ms.saturating_sub(time_ms).max(0);
    inspect_stream(context, |stream, reply| {
        let group = stream.get_group(group_name).ok_or_else(|| create_no_group_error(key, group_name))?;
        reply.write_array_header(group.count_consumers());
        for (_, consumer) in group.iter_consumers(Unbounded) {
            reply.write_map_header(4);
            start_field(reply, "name").write_bulk(&consumer.name);
            start_field(reply, "pending").write_count(consumer.count_pending());
            start_field(reply, "idle").write_integer(get_elapsed_ms(consumer.seen_at_ms));
            start_field(reply, "inactive").write_integer(consumer.active_at_ms.map_or(-1, get_elapsed_ms));
        }
        Ok(())
    })
}
