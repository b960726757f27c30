//! XCLAIM and XAUTOCLAIM.

use std::collections::BTreeMap;

use super::arguments::{has_arguments, parse_id, parse_integer_or, parse_range_start};
use super::delivery::{Delivery, increment_delivery_count};
use super::{get_unix_time_ms, is_reply_rejected, require_group, write_entry, write_id};
use crate::command::handlers::prelude::*;
use crate::resp::{Args, ReplyWriter};
use crate::store::types::stream::{ConsumerId, GroupPosition, PendingEntry, Stream, StreamEntry, StreamId};
use crate::util::number::parse_integer;

const DEFAULT_AUTOCLAIM_COUNT: usize = 100;
const MAX_AUTOCLAIM_COUNT: i64 = i64::MAX / 16;
/// XAUTOCLAIM examines at most this many pending entries for each one that it may claim.
const SCANNED_ENTRIES_PER_CLAIM: usize = 10;
/// One XAUTOCLAIM claims at most one entry for each this many bytes of `maxmemory`.
const LIMIT_BYTES_PER_PLANNED_CLAIM: usize = 2048;

#[derive(Default)]
struct ClaimOptions {
    ids: Vec<StreamId>,
    delivered_at_ms: i64,
    delivery_count: Option<u64>,
    /// Whether to claim an entry that is not pending.
    is_forced: bool,
    returns_only_ids: bool,
    last_delivered_id: StreamId,
}

/// A claim that returns entries requires permission to read them.
pub fn get_key_usage(args: Args) -> KeyUsage {
    if parse::contains_keyword(args, 5, "JUSTID") { KeyUsage::Write } else { KeyUsage::ReadWrite }
}

fn parse_claim_options(args: Args, now_ms: i64) -> CommandResult<ClaimOptions> {
    let ids: Vec<_> = args.skip(5).iter().map_while(|argument| parse_id(argument).ok()).collect();
    let mut options = OptionParser::new(args, 5 + ids.len());
    let mut parsed = ClaimOptions { ids, delivered_at_ms: now_ms, ..ClaimOptions::default() };
    while let Ok(argument) = options.next_value() {
        let has_value = has_arguments(&options, 1);
        let mut parse_value = |message| parse_integer_or(options.next_value()?, message);
        match OptionKeyword::new(argument).as_bytes() {
            b"FORCE" => parsed.is_forced = true,
            b"JUSTID" => parsed.returns_only_ids = true,
            b"IDLE" if has_value => {
                parsed.delivered_at_ms =
                    now_ms.saturating_sub(parse_value("Invalid IDLE option argument for XCLAIM")?);
            }
            b"TIME" if has_value => {
                parsed.delivered_at_ms = parse_value("Invalid TIME option argument for XCLAIM")?
            }
            b"RETRYCOUNT" if has_value => {
                parsed.delivery_count =
                    parse_value("Invalid RETRYCOUNT option argument for XCLAIM")?.try_into().ok();
            }
            b"LASTID" if has_value => parsed.last_delivered_id = parse_id(options.next_value()?)?,
            _ => {
                let option_name = truncate_for_message(argument);
                return Err(CommandError::other(format!("Unrecognized XCLAIM option '{option_name}'")));
            }
        }
    }
    // The client's clock may differ from the server's, so an impossible time is no error.
    if !(0..=now_ms).contains(&parsed.delivered_at_ms) {
        parsed.delivered_at_ms = now_ms;
    }
    Ok(parsed)
}

pub fn handle_xclaim(context: &mut CommandContext) -> CommandResult {
    let (key, now_ms) = (context.get_key(1), get_unix_time_ms(context));
    let names = (context.args.get_argument(2), context.args.get_argument(3));
    let stream = context.store.get_collection::<Stream>(key)?;
    let group = require_group(&stream, key, names.0)?;
    let min_idle_ms = parse_integer_or(&context.args[4], "Invalid min-idle-time argument for XCLAIM")?;
    let options = parse_claim_options(context.args, now_ms)?;
    let ClaimOptions { delivered_at_ms, last_delivered_id, .. } = options;
    let mut delivery = Delivery::new(key, group, names, now_ms);
    delivery.delivered_at_ms = delivered_at_ms;
    if last_delivered_id > group.position.last_delivered_id {
        delivery.position = Some(GroupPosition { last_delivered_id, ..group.position });
    }
    let mut claimed_entries = Vec::new();
    // The result of each claim so far, which a repetition of its ID must see.
    let mut claimed_by_id = BTreeMap::new();
    for &id in &options.ids {
        let pending = claimed_by_id.get(&id).or_else(|| group.get_pending(id)).copied();
        let Some(entry) = stream.find_entry(id) else {
            delivery.deleted_ids.extend(pending.map(|_| id));
            continue;
        };
        let old_count = match pending {
            Some(pending) if pending.get_idle_ms(now_ms) >= min_idle_ms => pending.delivery_count,
            None if options.is_forced => 1,
            _ => continue,
        };
        let delivery_count =
            options.delivery_count.unwrap_or_else(|| count_claim(old_count, options.returns_only_ids));
        if options.ids.len() > 1 {
            claimed_by_id
                .insert(id, PendingEntry { owner: Some(ConsumerId::MIN), delivered_at_ms, delivery_count });
        }
        delivery.transfer_entry(id, delivery_count);
        claimed_entries.push(entry);
    }
    write_claimed_entries(context.reply, &claimed_entries, options.returns_only_ids);
    drop(stream);
    Delivery::commit_all(context, &[delivery])
}

pub fn handle_xautoclaim(context: &mut CommandContext) -> CommandResult {
    let min_idle_ms = parse_integer_or(&context.args[4], "Invalid min-idle-time argument for XAUTOCLAIM")?;
    let min_id = parse_range_start(&context.args[5])?;
    let mut max_count = DEFAULT_AUTOCLAIM_COUNT;
    let mut returns_only_ids = false;
    let mut options = OptionParser::new(context.args, 6);
    while let Some(keyword) = options.next_keyword() {
        match keyword.as_bytes() {
            b"COUNT" => {
                let count = parse_integer(options.next_value()?)
                    .filter(|count| (1..=MAX_AUTOCLAIM_COUNT).contains(count));
                max_count = count.ok_or(CommandError::other("COUNT must be > 0"))? as usize;
            }
            b"JUSTID" => returns_only_ids = true,
            _ => return Err(CommandError::Syntax),
        }
    }
    let (key, now_ms) = (context.get_key(1), get_unix_time_ms(context));
    let names = (context.args.get_argument(2), context.args.get_argument(3));
    // Bounds the temporary memory for a huge COUNT. The cursor lets the client continue.
    let max_planned_count = context.server.store.budget.limit_bytes() / LIMIT_BYTES_PER_PLANNED_CLAIM;
    let stream = context.store.get_collection::<Stream>(key)?;
    let group = require_group(&stream, key, names.0)?;
    let mut delivery = Delivery::new(key, group, names, now_ms);
    let mut claimed_entries = Vec::new();
    let mut pending_entries = group.iter_pending(None, min_id);
    for (id, pending) in pending_entries.by_ref().take(SCANNED_ENTRIES_PER_CLAIM * max_count) {
        match stream.find_entry(id) {
            None => delivery.deleted_ids.push(id),
            Some(entry) if pending.get_idle_ms(now_ms) >= min_idle_ms => {
                delivery.transfer_entry(id, count_claim(pending.delivery_count, returns_only_ids));
                claimed_entries.push(entry);
            }
            Some(_) => {}
        }
        if claimed_entries.len() + delivery.deleted_ids.len() >= max_count.min(max_planned_count) {
            break;
        }
    }
    context.reply.write_array_header(3);
    write_id(context.reply, pending_entries.next().map_or_default(|(id, _)| id));
    write_claimed_entries(context.reply, &claimed_entries, returns_only_ids);
    context.reply.write_bulk_array(delivery.deleted_ids.iter().map(|id| id.to_text()));
    drop(pending_entries);
    drop(stream);
    Delivery::commit_all(context, &[delivery])
}

/// Returns the delivery count after a claim. One that returns only IDs is not a delivery.
fn count_claim(old_count: u64, returns_only_ids: bool) -> u64 {
    if returns_only_ids { old_count } else { increment_delivery_count(old_count) }
}

fn write_claimed_entries(reply: &mut ReplyWriter, entries: &[StreamEntry], returns_only_ids: bool) {
    reply.write_array_header(entries.len());
    for &entry in entries {
        if returns_only_ids {
            write_id(reply, entry.id);
        } else if !is_reply_rejected(reply) {
            write_entry(reply, entry, 0);
        }
    }
}
