//! Hash commands that read or write fields, and also change their TTL or delete them.

use ahash::AHashSet;

use super::expiry::{INVALID_COUNT_MESSAGE, parse_expiry_time, parse_fields};
use super::propagate_fields;
use crate::command::dispatch::estimate_write_bytes;
use crate::command::handlers::collection::arguments::parse_int_count;
use crate::command::handlers::collection::{ScratchMemory, edit_collection};
use crate::command::handlers::expiry::ExpiryUnit;
use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::types::Hash;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("hgetdel key FIELDS numfields field...", -5, WRITE_AFTER_REPLY | FAST, READ_DELETE_KEY, handle_hgetdel, "Returns the values of fields and deletes them."),
        define_command("hgetex key [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST] FIELDS numfields field...", -5, WRITE_AFTER_REPLY | FAST, READ_WRITE_KEY, handle_hgetex, "Returns the values of fields and changes their TTL."),
        define_command("hsetex key [FNX | FXX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL] FIELDS numfields <field value>...", -6, DENY_OOM | FAST, WRITE_KEY, handle_hsetex, "Stores fields, with an optional condition and TTL."),
    ];
    CommandGroup { name: "hash", acl_category: Some("hash"), commands }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FieldExpiry {
    Keep,
    Persist,
    At(u64),
}

/// The arguments of HGETEX or HSETEX, whose options may precede or follow FIELDS.
struct FieldRequest<'a> {
    expiry: Option<FieldExpiry>,
    /// `Some(true)` for FXX, `Some(false)` for FNX.
    must_exist: Option<bool>,
    /// The fields, which alternate with their values in HSETEX.
    arguments: Args<'a>,
}

impl<'a> FieldRequest<'a> {
    fn parse(context: &CommandContext<'a, '_>, is_hsetex: bool) -> CommandResult<Self> {
        let (unitless_keyword, unitless_expiry) =
            if is_hsetex { ("KEEPTTL", FieldExpiry::Keep) } else { ("PERSIST", FieldExpiry::Persist) };
        let mut expiry = None;
        let mut must_exist = None;
        let mut arguments = None;
        let mut options = OptionParser::new(context.args, 2);
        while let Ok(argument) = options.next_value() {
            match OptionKeyword::new(argument).as_bytes() {
                b"FIELDS" if arguments.is_some() => {
                    return Err(CommandError::other("FIELDS keyword specified multiple times"));
                }
                b"FIELDS" => {
                    let count_argument =
                        options.next_value().map_err(|_| CommandError::WrongArity(context.command.name))?;
                    let field_count = parse_int_count(count_argument, "invalid number of fields")?;
                    let argument_count = field_count * if is_hsetex { 2 } else { 1 };
                    let remaining_args = options.get_remaining_args();
                    if argument_count > remaining_args.len() {
                        return Err(CommandError::other("wrong number of arguments"));
                    }
                    arguments = Some(remaining_args.take(argument_count));
                    options = OptionParser::new(remaining_args, argument_count);
                }
                keyword @ (b"FNX" | b"FXX") if is_hsetex => {
                    if must_exist.replace(keyword == b"FXX").is_some() {
                        return Err(CommandError::other("Only one of FXX or FNX arguments can be specified"));
                    }
                }
                keyword => {
                    let unit = ExpiryUnit::from_keyword(keyword);
                    if unit.is_none() && keyword != unitless_keyword.as_bytes() {
                        let argument = truncate_for_message(argument);
                        return Err(CommandError::other(format!("unknown argument: {argument}")));
                    }
                    if expiry.is_some() {
                        return Err(CommandError::other(format!(
                            "Only one of EX, PX, EXAT, PXAT or {unitless_keyword} arguments can be specified"
                        )));
                    }
                    expiry = Some(match unit {
                        Some(unit) => {
                            let time_argument = options
                                .next_value()
                                .map_err(|_| CommandError::other("missing expire time"))?;
                            FieldExpiry::At(parse_expiry_time(context, unit, time_argument)?)
                        }
                        None => unitless_expiry,
                    });
                }
            }
        }
        let arguments = arguments.ok_or(CommandError::other("missing FIELDS argument"))?;
        Ok(Self { expiry, must_exist, arguments })
    }
}

/// Returns `error`, unless the key has another type, which takes precedence.
fn prefer_wrong_type(context: &mut CommandContext, error: CommandError) -> CommandError {
    context.store.get_collection::<Hash>(context.get_key(1)).map_or_else(CommandError::from, |_| error)
}

fn handle_hgetdel(context: &mut CommandContext) -> CommandResult {
    let fields = parse_fields(context.args.skip(2), INVALID_COUNT_MESSAGE)
        .map_err(|error| prefer_wrong_type(context, error))?;
    return_and_delete_fields(context, fields)
}

fn return_and_delete_fields(context: &mut CommandContext, fields: Args) -> CommandResult {
    /// A hash table has up to 2.3 slots for each entry.
    const BYTES_PER_RETURNED_FIELD: usize = 3 * size_of::<&[u8]>();
    let key = context.get_key(1);
    ScratchMemory::with_bytes(context.store, fields.len() * BYTES_PER_RETURNED_FIELD)?;
    edit_collection::<Hash>(context, key, "hdel", |hash, reply| {
        // The reply must be complete before the first deletion, but a repeated field is returned only once.
        let mut returned_fields = (fields.len() > 1).then(|| AHashSet::with_capacity(fields.len()));
        hash.prefetch_fields_with_expiry(fields.iter());
        reply.write_array_header(fields.len());
        for field in fields.iter() {
            let is_first =
                returned_fields.as_mut().is_none_or(|returned_fields| returned_fields.insert(field));
            reply.write_bulk_or_null(hash.get(field).filter(|_| is_first));
        }
        Ok(reply.missing_bytes() == 0 && remove_fields(hash, fields.iter()))
    })?;
    context.propagate("hdel", key, fields.iter());
    Ok(())
}

/// Returns true if any of `fields` existed.
fn remove_fields<'a>(hash: &mut Hash, fields: impl Iterator<Item = &'a [u8]>) -> bool {
    fields.filter(|field| hash.remove(field)).count() > 0
}

fn handle_hgetex(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let FieldRequest { expiry, arguments: fields, .. } =
        FieldRequest::parse(context, false).map_err(|error| prefer_wrong_type(context, error))?;
    if matches!(expiry, Some(FieldExpiry::At(expires_at_ms)) if expires_at_ms <= context.store.get_time_ms())
    {
        return return_and_delete_fields(context, fields);
    }
    let hash = context.store.get_collection::<Hash>(key)?;
    hash.prefetch_fields_with_expiry(fields.iter());
    context.reply.write_array_header(fields.len());
    let mut found_count = 0;
    for value in fields.iter().map(|field| hash.get(field)) {
        found_count += usize::from(value.is_some());
        context.reply.write_bulk_or_null(value);
    }
    let growth_bytes = hash.estimate_growth_bytes(found_count);
    drop(hash);
    match expiry.filter(|_| found_count > 0 && context.reply.missing_bytes() == 0) {
        None | Some(FieldExpiry::Keep) => return Ok(()),
        Some(FieldExpiry::Persist) => edit_collection::<Hash>(context, key, "hpersist", |hash, _| {
            Ok(fields.iter().filter(|field| hash.remove_field_expiry(field)).count() > 0)
        })?,
        Some(FieldExpiry::At(expires_at_ms)) => {
            // As in Redis, the command is not `DENY_OOM`, so the dispatcher has reserved no memory for it.
            context.store.check_reservation(growth_bytes + estimate_write_bytes(fields))?;
            edit_collection::<Hash>(context, key, "hexpire", |hash, _| {
                for field in fields.iter() {
                    if found_count == fields.len() || hash.contains(field) {
                        hash.set_field_expiry(field, expires_at_ms);
                    }
                }
                Ok(true)
            })?
        }
    }
    propagate_fields(context, fields.iter());
    Ok(())
}

fn handle_hsetex(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let FieldRequest { expiry, must_exist, arguments } = FieldRequest::parse(context, true)?;
    let fields = arguments.iter_pairs().map(|(field, _)| field);
    let now_ms = context.store.get_time_ms();
    let mut is_stored = false;
    edit_collection::<Hash>(context, key, "hset", |hash, reply| {
        hash.prefetch_fields_with_expiry(fields.clone());
        is_stored = must_exist
            .is_none_or(|must_exist| fields.clone().all(|field| hash.contains(field) == must_exist));
        reply.write_flag(is_stored);
        for (field, value) in arguments.iter_pairs().take_while(|_| is_stored) {
            hash.insert_keeping_expiry(field, value);
            match expiry {
                None | Some(FieldExpiry::Persist) => _ = hash.remove_field_expiry(field),
                Some(FieldExpiry::At(expires_at_ms)) if expires_at_ms > now_ms => {
                    hash.set_field_expiry(field, expires_at_ms)
                }
                Some(_) => {}
            }
        }
        Ok(is_stored)
    })?;
    match expiry.filter(|_| is_stored) {
        Some(FieldExpiry::At(expires_at_ms)) if expires_at_ms > now_ms => {
            context.notify_keyspace_event(EventClasses::HASH, "hexpire", key)
        }
        // As in Redis, a time in the past stores the fields and then deletes them.
        Some(FieldExpiry::At(_)) => {
            edit_collection::<Hash>(context, key, "hdel", |hash, _| Ok(remove_fields(hash, fields.clone())))?
        }
        _ => {}
    }
    propagate_fields(context, fields);
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn hsetex_applies_its_condition_to_all_fields() {
        assert_transcript(
            r#"
            HSETEX h FXX FIELDS 1 a 1               -> 0
            EXISTS h                                -> 0
            HSETEX h FNX EX 9 FIELDS 2 a 1 b 2      -> 1
            HSETEX h FNX FIELDS 2 c 3 a 4           -> 0
            HSETEX h FIELDS 1 a 5 KEEPTTL FXX       -> 1
            HSETEX h FIELDS 1 b 6                   -> 1
            HTTL h FIELDS 3 a b c                   -> [9, -1, -2]
            HMGET h a b                             -> ["5", "6"]
            HSETEX h PXAT 1 FIELDS 2 a 7 b 8        -> 1
            EXISTS h                                -> 0
            HSETEX h FIELDS 2 a 1 b                 -> ERR wrong number of arguments
            HSETEX h EX 1 KEEPTTL FIELDS 1 a 1      -> ERR Only one of EX, PX, EXAT, PXAT or KEEPTTL...
            HSETEX h PERSIST FIELDS 1 a 1           -> ERR unknown argument: PERSIST
        "#,
        );
    }

    #[test]
    fn hgetex_changes_the_ttl_of_existing_fields() {
        assert_transcript(
            r#"
            HSET h a 1 b 2 c 3                      -> 3
            HGETEX h PX 500 FIELDS 3 a none b       -> ["1", nil, "2"]
            HGETEX h PERSIST FIELDS 1 b             -> ["2"]
            HGETEX h FIELDS 1 a                     -> ["1"]
            HPTTL h FIELDS 3 a b none               -> [500, -1, -2]
            HGETEX h EX 0 FIELDS 2 c c              -> ["3", nil]
            wait 500
            HGETALL h                               -> ["b", "2"]
        "#,
        );
    }

    #[test]
    fn hgetdel_returns_a_repeated_field_once() {
        assert_transcript(
            r#"
            HSET h a 1 b 2                -> 2
            HGETDEL h FIELDS 3 a none a   -> ["1", nil, nil]
            HGETDEL h FIELDS 1 b          -> ["2"]
            EXISTS h                      -> 0
            SET h text                    -> OK
            HGETDEL h FIELDS 2 a          -> WRONGTYPE...
        "#,
        );
    }

    #[test]
    fn hgetex_changes_nothing_if_its_reply_is_too_large() {
        let mut client = TestClient::with_settings(&[("maxmemory", "16mb")]);
        client.run_command(&["HSET", "h", "a", &"v".repeat(100_000)]);
        let request = [&["HGETEX", "h", "EX", "9", "FIELDS", "500"], &["a"; 500][..]].concat();
        assert_eq!(client.run_command(&request), "OOM reply is too large for 'maxmemory'.");
        client.assert_transcript("HTTL h FIELDS 1 a -> [-1]");
    }
}
