//! XADD, XTRIM and XSETID.

use std::fmt::NumBuffer;
use std::sync::atomic::Ordering::Relaxed;

use super::arguments::{
    has_arguments, parse_id, parse_id_number, parse_non_negative, parse_reference_policy,
};
use super::idempotency::{self, IdempotentId};
use super::{ENTRIES_CHANGED, STATE_CHANGED, get_unix_time_ms, write_id};
use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::types::stream::{
    ApproximateTrim, ReferencePolicy, Stream, StreamHeader, StreamId, TrimOptions, TrimThreshold,
};

/// Without LIMIT, an approximate trim removes at most this many batches of entries.
const DEFAULT_BATCHES_PER_TRIM: usize = 100;
/// The default LIMIT if `stream-node-max-entries` is 0, and its maximum otherwise.
const UNBATCHED_TRIM_LIMIT: usize = 10_000;
const MAX_DEFAULT_TRIM_LIMIT: usize = 1_000_000;

#[derive(Clone, Copy)]
enum RequestedId {
    Automatic,
    AutomaticSequence { time_ms: u64 },
    Explicit(StreamId),
}

/// The options of XADD, of which XTRIM has those for trimming.
#[derive(Default)]
struct AddOptions<'a> {
    trim: Option<TrimOptions>,
    requires_stream: bool,
    idempotent_id: Option<IdempotentId<'a>>,
    /// The ID, and the fields that follow it.
    entry: Option<(RequestedId, Args<'a>)>,
}

impl RequestedId {
    fn parse(text: &[u8]) -> CommandResult<Self> {
        match text.strip_suffix(b"-*") {
            _ if text == b"*" => Ok(Self::Automatic),
            Some(time_text) => Ok(Self::AutomaticSequence { time_ms: parse_id_number(time_text)? }),
            None => parse_id(text).map(Self::Explicit),
        }
    }

    /// Returns the ID of a new entry that follows `last_id`.
    #[inline]
    fn resolve(self, last_id: StreamId, now_ms: u64) -> CommandResult<StreamId> {
        let next_id = last_id.get_successor().ok_or(CommandError::other(
            "The stream has exhausted the last possible ID, unable to add more items",
        ))?;
        let id = match self {
            Self::Automatic => next_id.max(StreamId::new(now_ms, 0)),
            Self::AutomaticSequence { time_ms } if time_ms == next_id.time_ms => next_id,
            Self::AutomaticSequence { time_ms } => StreamId::new(time_ms, 0),
            Self::Explicit(id) => id,
        };
        if id < next_id {
            return Err(CommandError::other(
                "The ID specified in XADD is equal or smaller than the target stream top item",
            ));
        }
        Ok(id)
    }
}

#[inline]
fn parse_options<'a>(context: &CommandContext<'a, '_>, is_add: bool) -> CommandResult<AddOptions<'a>> {
    let mut parsed = AddOptions::default();
    let mut threshold = None;
    let mut is_approximate = false;
    let mut limit = None;
    let mut policy = None;
    let mut options = OptionParser::new(context.args, 2);
    while let Ok(argument) = options.next_value() {
        let keyword = OptionKeyword::new(argument);
        match keyword.as_bytes() {
            name @ (b"MAXLEN" | b"MINID") if has_arguments(&options, 1) => {
                if threshold.is_some() {
                    return Err(CommandError::other(
                        "syntax error, MAXLEN and MINID options at the same time are not compatible",
                    ));
                }
                let mut value = options.next_value()?;
                if matches!(value, b"~" | b"=") && has_arguments(&options, 1) {
                    is_approximate = value == b"~";
                    value = options.next_value()?;
                }
                threshold = Some(if name == b"MAXLEN" {
                    TrimThreshold::MaxLen(
                        parse_non_negative(value, "The MAXLEN argument must be >= 0.")? as usize
                    )
                } else {
                    TrimThreshold::MinId(parse_id(value)?)
                });
            }
            b"LIMIT" if has_arguments(&options, 1) => {
                limit =
                    Some(parse_non_negative(options.next_value()?, "The LIMIT argument must be >= 0.")?
                        as usize);
            }
            _ if policy.is_none()
                && let Some(parsed_policy) = parse_reference_policy(keyword) =>
            {
                policy = Some(parsed_policy);
            }
            _ if !is_add => return Err(CommandError::Syntax),
            b"NOMKSTREAM" => parsed.requires_stream = true,
            name @ (b"IDMP" | b"IDMPAUTO")
                if has_arguments(&options, if name == b"IDMP" { 2 } else { 1 }) =>
            {
                if parsed.idempotent_id.is_some() {
                    return Err(CommandError::other("syntax error, IDMP/IDMPAUTO specified multiple times"));
                }
                parsed.idempotent_id = Some(IdempotentId::parse(&mut options, name == b"IDMPAUTO")?);
            }
            _ => {
                parsed.entry = Some((RequestedId::parse(argument)?, options.get_remaining_args()));
                // A primary sends the ID that it generated.
                if parsed.idempotent_id.is_some() && argument != b"*" && !context.session.is_replication_link
                {
                    return Err(CommandError::other(
                        "syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs",
                    ));
                }
                break;
            }
        }
    }
    let problem = match (threshold, limit) {
        (None, Some(1..)) => "LIMIT cannot be used without specifying a trimming strategy",
        (None, _) if !is_add => "XTRIM must be called with a trimming strategy",
        // Redis replicates an approximate trim as an exact one, and leaves its LIMIT in the command.
        (_, Some(_)) if !is_approximate && !context.session.is_replication_link => {
            "LIMIT cannot be used without the special ~ option"
        }
        _ => {
            let approximation = is_approximate.then(|| create_approximation(context, limit));
            let policy = policy.unwrap_or_default();
            parsed.trim = threshold.map(|threshold| TrimOptions { threshold, approximation, policy });
            return Ok(parsed);
        }
    };
    Err(CommandError::other(format!("syntax error, {problem}")))
}

/// A `limit` or a `stream-node-max-entries` of 0 means no limit.
fn create_approximation(context: &CommandContext, limit: Option<usize>) -> ApproximateTrim {
    let (max_batch_entries, default_limit) = match context.server.stream_node_max_entries.load(Relaxed) {
        0 => (usize::MAX, UNBATCHED_TRIM_LIMIT),
        entry_count => {
            (entry_count, entry_count.saturating_mul(DEFAULT_BATCHES_PER_TRIM).min(MAX_DEFAULT_TRIM_LIMIT))
        }
    };
    let max_removed_count = if limit == Some(0) { usize::MAX } else { limit.unwrap_or(default_limit) };
    ApproximateTrim { max_batch_entries, max_removed_count }
}

/// Trims `stream` if `trim` is set. Returns the number of removed entries, and the trim to replicate if that is not 0.
#[inline]
fn apply_trim(stream: &mut Stream, trim: Option<TrimOptions>) -> (usize, Option<ExactTrim>) {
    let Some(trim) = trim else { return (0, None) };
    let removed_count = stream.trim_entries(trim);
    (
        removed_count,
        (removed_count > 0).then(|| ExactTrim { len: stream.count_entries(), policy: trim.policy }),
    )
}

/// The result of a trim, in a form that does not depend on settings.
#[derive(Clone, Copy)]
struct ExactTrim {
    len: usize,
    policy: ReferencePolicy,
}

impl ExactTrim {
    fn to_arguments(self, digit_buffer: &mut NumBuffer<usize>) -> impl Iterator<Item = &[u8]> + Clone {
        let policy_keyword = match self.policy {
            ReferencePolicy::KeepReferences => None,
            ReferencePolicy::DeleteReferences => Some("DELREF"),
            ReferencePolicy::RequireAcknowledged => Some("ACKED"),
        };
        ["MAXLEN", self.len.format_into(digit_buffer)].into_iter().chain(policy_keyword).map(str::as_bytes)
    }
}

enum AddOutcome {
    NoStream,
    Duplicate(StreamId),
    Added(StreamId, Option<ExactTrim>),
}

pub fn handle_xadd(context: &mut CommandContext) -> CommandResult {
    let options = parse_options(context, true)?;
    let (requested_id, fields) = options
        .entry
        .filter(|(_, fields)| !fields.is_empty() && fields.len().is_multiple_of(2))
        .ok_or(CommandError::WrongArity("xadd"))?;
    if matches!(requested_id, RequestedId::Explicit(StreamId::MIN)) {
        return Err(CommandError::other("The ID specified in XADD must be greater than 0-0"));
    }
    let key = context.get_key(1);
    let now_ms = get_unix_time_ms(context) as u64;
    let producer_and_id = options.idempotent_id.map(|idempotent_id| idempotent_id.resolve(fields));
    let server = context.server;
    // The entry is encoded in a buffer, and then copied to the stream.
    context.store.check_reservation(2 * fields.get_span_bytes())?;
    let outcome = context.store.edit_stream(key, |stream| -> CommandResult<_> {
        if options.requires_stream && !stream.exists() {
            return Ok((AddOutcome::NoStream, None));
        }
        if let (RequestedId::Automatic, Some((producer_name, idempotent_id))) =
            (requested_id, &producer_and_id)
            && let Some(table) = stream.get_idempotency_table()
            && let Some(id) = table.find_entry_id(producer_name, idempotent_id, now_ms)
        {
            return Ok((AddOutcome::Duplicate(id), None));
        }
        let id = requested_id.resolve(stream.get_header().last_id, now_ms)?;
        stream.append_entry(id, fields.iter());
        if let Some(table) = stream.get_idempotency_table_mut() {
            table.purge_expired_records(now_ms);
        }
        if let Some((producer_name, idempotent_id)) = &producer_and_id {
            idempotency::insert_record(server, stream, producer_name, idempotent_id, id);
        }
        Ok((AddOutcome::Added(id, apply_trim(stream, options.trim).1), Some(ENTRIES_CHANGED)))
    })?;
    match outcome {
        AddOutcome::NoStream => context.reply.write_null(),
        AddOutcome::Duplicate(id) => write_id(context.reply, id),
        AddOutcome::Added(id, exact_trim) => {
            let id_text = id.to_text();
            context.reply.write_bulk(&id_text);
            context.notify_keyspace_event(EventClasses::STREAM, "xadd", key);
            if exact_trim.is_some() {
                context.notify_keyspace_event(EventClasses::STREAM, "xtrim", key);
            }
            if context.store.has_pending_changes() {
                let mut digit_buffer = NumBuffer::new();
                let trim_arguments = exact_trim.map(|exact_trim| exact_trim.to_arguments(&mut digit_buffer));
                let mut arguments: Vec<&[u8]> = trim_arguments.into_iter().flatten().collect();
                if let Some((producer_name, idempotent_id)) = &producer_and_id {
                    arguments.extend([&b"IDMP"[..], producer_name, idempotent_id]);
                }
                arguments.push(&id_text);
                arguments.extend(fields.iter());
                context.propagate("xadd", key, arguments.iter().copied());
            }
        }
    }
    Ok(())
}

pub fn handle_xtrim(context: &mut CommandContext) -> CommandResult {
    let trim = parse_options(context, false)?.trim;
    let key = context.get_key(1);
    let (removed_count, exact_trim) = context.store.edit_stream(key, |stream| -> CommandResult<_> {
        let (removed_count, exact_trim) = apply_trim(stream, trim);
        Ok(((removed_count, exact_trim), exact_trim.map(|_| ENTRIES_CHANGED)))
    })?;
    context.reply.write_count(removed_count);
    if let Some(exact_trim) = exact_trim {
        context.notify_keyspace_event(EventClasses::STREAM, "xtrim", key);
        context.propagate("xtrim", key, exact_trim.to_arguments(&mut NumBuffer::new()));
    }
    Ok(())
}

pub fn handle_xsetid(context: &mut CommandContext) -> CommandResult {
    let fail = |problem| CommandError::other(format!("The ID specified in XSETID is smaller than {problem}"));
    let last_id = parse_id(&context.args[2])?;
    let mut added_count = None;
    let mut max_deleted_id = StreamId::MIN;
    let mut options = OptionParser::new(context.args, 3);
    while let Some(keyword) = options.next_keyword() {
        match keyword.as_bytes() {
            b"ENTRIESADDED" => {
                added_count =
                    Some(parse_non_negative(options.next_value()?, "entries_added must be positive")?);
            }
            b"MAXDELETEDID" => {
                max_deleted_id = parse_id(options.next_value()?)?;
                if last_id < max_deleted_id {
                    return Err(fail("the provided max_deleted_entry_id"));
                }
            }
            _ => return Err(CommandError::Syntax),
        }
    }
    let key = context.get_key(1);
    context.store.edit_stream(key, |stream| {
        let old_header = stream.get_header();
        if !stream.exists() {
            return Err(CommandError::NoSuchKey);
        } else if last_id < old_header.max_deleted_id {
            return Err(fail("current max_deleted_entry_id"));
        } else if last_id < stream.get_last_entry_id() {
            return Err(fail("the target stream top item"));
        } else if added_count.is_some_and(|added_count| added_count < stream.count_entries() as u64) {
            return Err(CommandError::other(
                "The entries_added specified in XSETID is smaller than the target stream length",
            ));
        }
        stream.set_header(StreamHeader {
            last_id,
            max_deleted_id: if max_deleted_id == StreamId::MIN {
                old_header.max_deleted_id
            } else {
                max_deleted_id
            },
            added_count: added_count.unwrap_or(old_header.added_count),
        });
        Ok(((), Some(STATE_CHANGED)))
    })?;
    context.reply.write_ok();
    context.notify_keyspace_event(EventClasses::STREAM, "xsetid", key);
    Ok(())
}
