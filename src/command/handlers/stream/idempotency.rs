//! Idempotent production: the IDMP and IDMPAUTO options of XADD, XCFGSET and XIDMPRECORD.

use std::borrow::Cow;

use xxhash_rust::xxh3::Xxh3Default;

use super::arguments::{has_arguments, parse_id};
use super::{STATE_CHANGED, get_unix_time_ms};
use crate::command::ServerState;
use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::types::stream::{IdempotencyLimits, Stream, StreamId};

const MAX_DURATION_SECONDS: u64 = 86_400;
const MAX_IDS_PER_PRODUCER: u64 = 10_000;

#[derive(Clone, Copy)]
pub struct IdempotentId<'a> {
    producer_name: &'a [u8],
    /// `None` if it is derived from the entry's fields.
    explicit_id: Option<&'a [u8]>,
}

impl<'a> IdempotentId<'a> {
    /// Parses the arguments of IDMPAUTO if `is_automatic`, and of IDMP otherwise.
    pub fn parse(options: &mut OptionParser<'a>, is_automatic: bool) -> CommandResult<Self> {
        let option_name = if is_automatic { "IDMPAUTO" } else { "IDMP" };
        let mut take_name = |role| match options.next_value()? {
            [] => Err(CommandError::other(format!(
                "syntax error, {option_name} requires a non-empty {role} ID"
            ))),
            name => Ok(name),
        };
        let producer_name = take_name("producer")?;
        let explicit_id = if is_automatic { None } else { Some(take_name("idempotent")?) };
        Ok(Self { producer_name, explicit_id })
    }

    /// Returns the producer's name and the idempotent ID of an entry with `fields`.
    pub fn resolve(self, fields: Args) -> (&'a [u8], Cow<'a, [u8]>) {
        (self.producer_name, self.explicit_id.map_or_else(|| hash_fields(fields).into(), Cow::Borrowed))
    }
}

/// Returns a 128-bit hash that is independent of the order of `fields`. It equals Redis's, so that the IDs stay valid
/// for a stream that was copied from there.
fn hash_fields(fields: Args) -> Vec<u8> {
    let mut sums = [0_u64; 2];
    let mut parities = [0_u64; 2];
    for (name, value) in fields.iter_pairs() {
        let mut hasher = Xxh3Default::new();
        for part in [name, &(name.len() as u64).to_le_bytes(), value] {
            hasher.update(part);
        }
        let pair_hash = hasher.digest128();
        for (index, half) in [pair_hash as u64, (pair_hash >> 64) as u64].into_iter().enumerate() {
            sums[index] = sums[index].wrapping_add(half);
            parities[index] ^= half;
        }
    }
    [0, 1].map(|index| (sums[index] ^ parities[1 - index].rotate_left(1)).to_le_bytes()).concat()
}

/// Returns the limits of `stream`, which are the server's settings until it has an idempotency table.
fn get_limits(server: &ServerState, stream: &Stream) -> IdempotencyLimits {
    stream.get_idempotency_table().map(|table| table.limits).unwrap_or_else(|| {
        let config = server.get_config();
        IdempotencyLimits {
            duration_seconds: config.stream_idmp_duration as u64,
            max_ids_per_producer: config.stream_idmp_maxsize as u64,
        }
    })
}

pub fn insert_record(
    server: &ServerState,
    stream: &mut Stream,
    producer_name: &[u8],
    idempotent_id: &[u8],
    entry_id: StreamId,
) {
    if stream.get_idempotency_table().is_none() {
        stream.reset_idempotency_table(get_limits(server, stream));
    }
    if let Some(table) = stream.get_idempotency_table_mut() {
        table.insert_record(producer_name, idempotent_id, entry_id);
    }
}

pub fn handle_xcfgset(context: &mut CommandContext) -> CommandResult {
    let (server, args) = (context.server, context.args);
    context.store.edit_stream(context.get_key(1), |stream| {
        if !stream.exists() {
            return Err(CommandError::NoSuchKey);
        }
        let old_limits = get_limits(server, stream);
        let limits = parse_limits(args, old_limits)?;
        if limits != old_limits || stream.get_idempotency_table().is_none() {
            stream.reset_idempotency_table(limits);
            return Ok(((), Some(STATE_CHANGED)));
        }
        Ok(((), None))
    })?;
    context.reply.write_ok();
    Ok(())
}

/// Returns `old_limits` with the changes that the options of XCFGSET make.
fn parse_limits(args: Args, old_limits: IdempotencyLimits) -> CommandResult<IdempotencyLimits> {
    let mut duration_seconds = None;
    let mut max_id_count = None;
    let mut options = OptionParser::new(args, 2);
    while let Some(keyword) = options.next_keyword() {
        let (limit, name, max_value, unit) = match keyword.as_bytes() {
            _ if !has_arguments(&options, 1) => return Err(CommandError::Syntax),
            b"IDMP-DURATION" => (&mut duration_seconds, "IDMP-DURATION", MAX_DURATION_SECONDS, "seconds"),
            b"IDMP-MAXSIZE" => (&mut max_id_count, "IDMP-MAXSIZE", MAX_IDS_PER_PRODUCER, "entries"),
            _ => return Err(CommandError::Syntax),
        };
        if limit.is_some() {
            return Err(CommandError::other(format!("{name} specified multiple times")));
        }
        *limit = u64::try_from(options.parse_i64()?).ok().filter(|value| (1..=max_value).contains(value));
        if limit.is_none() {
            return Err(CommandError::other(format!("{name} must be between 1 and {max_value} {unit}")));
        }
    }
    if duration_seconds.or(max_id_count).is_none() {
        return Err(CommandError::other("At least one parameter must be specified"));
    }
    Ok(IdempotencyLimits {
        duration_seconds: duration_seconds.unwrap_or(old_limits.duration_seconds),
        max_ids_per_producer: max_id_count.unwrap_or(old_limits.max_ids_per_producer),
    })
}

pub fn handle_xidmprecord(context: &mut CommandContext) -> CommandResult {
    let entry_id = parse_id(&context.args[4])?;
    let (producer_name, idempotent_id) = (context.args.get_argument(2), context.args.get_argument(3));
    for (name, role) in [(producer_name, "producer"), (idempotent_id, "idempotent")] {
        if name.is_empty() {
            return Err(CommandError::other(format!("{role} ID must be non-empty")));
        }
    }
    let (server, now_ms) = (context.server, get_unix_time_ms(context) as u64);
    context.store.edit_stream(context.get_key(1), |stream| {
        if !stream.exists() {
            return Err(CommandError::NoSuchKey);
        }
        stream.find_entry(entry_id).ok_or(CommandError::other("No such message in stream"))?;
        let table = stream.get_idempotency_table();
        match table.and_then(|table| table.find_entry_id(producer_name, idempotent_id, now_ms)) {
            Some(recorded_id) if recorded_id == entry_id => Ok(((), None)),
            Some(_) => {
                Err(CommandError::other("IID already exists for this producer with a different stream ID"))
            }
            None => {
                insert_record(server, stream, producer_name, idempotent_id, entry_id);
                Ok(((), Some(STATE_CHANGED)))
            }
        }
    })?;
    context.reply.write_ok();
    Ok(())
}
