//! XREAD, and the options and reply format that it shares with XREADGROUP.

use std::ops::Range;

use super::arguments::{has_arguments, parse_count, parse_id, parse_integer_or};
use super::write_entries;
use crate::command::blocking::{BlockingTimeout, WakeCondition};
use crate::command::handlers::prelude::*;
use crate::resp::{Args, OwnedArgs, ReplyWriter};
use crate::store::types::stream::{Stream, StreamId};

pub struct ReadOptions<'a> {
    pub max_count: usize,
    /// `None` without BLOCK.
    pub timeout: Option<BlockingTimeout>,
    /// The names of the group and the consumer.
    pub group_and_consumer: Option<(&'a [u8], &'a [u8])>,
    pub skips_acknowledgement: bool,
    pub min_claim_idle_ms: Option<i64>,
    /// The ID for each key.
    pub id_arguments: Args<'a>,
}

/// Returns the indexes of the keys of XREAD or XREADGROUP, or none if the handler will reject the options.
pub fn find_key_indexes(args: Args) -> Range<usize> {
    let mut index = 1;
    while let Some(argument) = args.get(index) {
        index += match OptionKeyword::new(argument).as_bytes() {
            b"NOACK" => 1,
            b"COUNT" | b"BLOCK" | b"CLAIM" => 2,
            b"GROUP" => 3,
            b"STREAMS" if (args.len() - index - 1).is_multiple_of(2) => {
                return index + 1..index + 1 + (args.len() - index - 1) / 2;
            }
            _ => break,
        };
    }
    0..0
}

pub fn parse_read_options<'a>(
    context: &CommandContext<'a, '_>,
    is_group_read: bool,
) -> CommandResult<ReadOptions<'a>> {
    let mut parsed = ReadOptions {
        max_count: usize::MAX,
        timeout: None,
        group_and_consumer: None,
        skips_acknowledgement: false,
        min_claim_idle_ms: None,
        id_arguments: context.args.take(0),
    };
    let require_group_read = |option_name| match is_group_read {
        true => Ok(()),
        false => Err(CommandError::other(format!(
            "The {option_name} option is only supported by XREADGROUP. You called XREAD instead."
        ))),
    };
    let mut options = OptionParser::new(context.args, 1);
    loop {
        match options.next_keyword().ok_or(CommandError::Syntax)?.as_bytes() {
            b"NOACK" => {
                require_group_read("NOACK")?;
                parsed.skips_acknowledgement = true;
            }
            _ if !has_arguments(&options, 1) => return Err(CommandError::Syntax),
            b"COUNT" => {
                let count = parse_count(options.next_value()?)?;
                parsed.max_count = if count == 0 { usize::MAX } else { count };
            }
            b"BLOCK" => {
                let timeout_ms = parse::parse_timeout_ms(options.next_value()?)?;
                parsed.timeout = Some(context.create_timeout(timeout_ms)?);
            }
            b"GROUP" if has_arguments(&options, 2) => {
                require_group_read("GROUP")?;
                parsed.group_and_consumer = Some((options.next_value()?, options.next_value()?));
            }
            b"CLAIM" => {
                require_group_read("CLAIM")?;
                let idle_ms = parse_integer_or(
                    options.next_value()?,
                    "min-idle-time is not an integer or out of range",
                )?;
                if idle_ms < 0 {
                    return Err(CommandError::other("min-idle-time must be a positive integer"));
                }
                parsed.min_claim_idle_ms = Some(idle_ms);
            }
            b"STREAMS" => break,
            _ => return Err(CommandError::Syntax),
        }
    }
    let keys_and_ids = options.get_remaining_args();
    if !keys_and_ids.len().is_multiple_of(2) {
        return Err(CommandError::other(format!(
            "Unbalanced '{}' list of streams: for each stream key an ID or '{}' must be specified.",
            context.command.name,
            if is_group_read { '>' } else { '$' }
        )));
    }
    Ok(ReadOptions { id_arguments: keys_and_ids.skip(keys_and_ids.len() / 2), ..parsed })
}

/// Writes the header of a reply with the entries of `stream_count` streams. Start each with [`write_stream_name`].
pub fn write_streams_header(reply: &mut ReplyWriter, stream_count: usize) {
    if reply.is_resp3() {
        reply.write_map_header(stream_count)
    } else {
        reply.write_array_header(stream_count)
    }
}

pub fn write_stream_name(reply: &mut ReplyWriter, key: HashedKey) {
    if !reply.is_resp3() {
        reply.write_array_header(2);
    }
    reply.write_bulk(key.bytes());
}

/// The ID after which XREAD reads one stream.
struct ReadStart {
    previous_id: StreamId,
    has_entries: bool,
}

fn resolve_starts(context: &mut CommandContext, options: &ReadOptions) -> CommandResult<Vec<ReadStart>> {
    let keys_and_ids = context.declared_keys.iter().zip(options.id_arguments.iter());
    let resolve_start = |(&key, id_text): (&HashedKey, &[u8])| {
        let stream = context.store.get_collection::<Stream>(key)?;
        let last_entry_id = stream.get_last_entry_id();
        let previous_id = match id_text {
            b"$" => stream.get_header().last_id,
            b"+" => last_entry_id.get_predecessor().unwrap_or_default(),
            b">" => {
                return Err(CommandError::other(
                    "The > ID can be specified only when calling XREADGROUP using the GROUP <group> <consumer> option.",
                ));
            }
            _ => parse_id(id_text)?,
        };
        Ok(ReadStart { previous_id, has_entries: last_entry_id > previous_id })
    };
    keys_and_ids.map(resolve_start).collect()
}

pub fn handle_xread(context: &mut CommandContext) -> CommandResult {
    let options = parse_read_options(context, false)?;
    let starts = resolve_starts(context, &options)?;
    match (starts.iter().filter(|start| start.has_entries).count(), options.timeout) {
        (0, Some(timeout)) => return block_until_appended(context, &starts, timeout),
        (0, None) => context.reply.write_null_array(),
        (stream_count, _) => write_streams_header(context.reply, stream_count),
    }
    for (&key, start) in context.declared_keys.iter().zip(starts).filter(|(_, start)| start.has_entries) {
        let stream = context.store.get_collection::<Stream>(key)?;
        write_stream_name(context.reply, key);
        write_entries(context.reply, &stream.select_entries_after(start.previous_id, options.max_count));
    }
    Ok(())
}

/// Blocks a copy of the request in which each `$` is replaced with the ID that it denotes now.
fn block_until_appended(
    context: &mut CommandContext,
    starts: &[ReadStart],
    timeout: BlockingTimeout,
) -> CommandResult {
    let first_id_index = context.args.len() - starts.len();
    let mut resolved_args = OwnedArgs::from(context.args.take(first_id_index));
    for (id_text, start) in context.args.skip(first_id_index).iter().zip(starts) {
        let resolved_text = start.previous_id.to_text();
        resolved_args.push(if id_text == b"$" { &resolved_text } else { id_text });
    }
    let keys = context.declared_keys;
    let condition = WakeCondition::Custom { get_ready_time, wakes_on_delete: false };
    context.with_args(resolved_args.as_args()).block_on_keys(
        keys,
        condition,
        timeout,
        ReplyWriter::write_null_array,
    )
}

/// A blocked XREAD ignores keys of other types until one of its streams has entries.
fn get_ready_time(context: &mut CommandContext) -> Option<u64> {
    let id_arguments = context.args.skip(context.args.len() - context.declared_keys.len());
    let is_ready = context.declared_keys.iter().zip(id_arguments.iter()).any(|(&key, id_text)| {
        let stream = context.store.get_collection::<Stream>(key);
        stream.is_ok_and(|stream| stream.get_last_entry_id() > parse_id(id_text).unwrap_or_default())
    });
    is_ready.then_some(0)
}
