//! Commands that set, read and remove the expiry times of hash fields.

use crate::command::handlers::collection::arguments::parse_count_at_least;
use crate::command::handlers::collection::{edit_collection, read_collection};
use crate::command::handlers::expiry::ExpiryCondition;
use crate::command::handlers::expiry::ExpiryUnit::{
    self, Milliseconds, Seconds, UnixMilliseconds, UnixSeconds,
};
use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::types::Hash;

/// The maximum field expiry time that Redis accepts.
const MAX_EXPIRY_UNIX_MS: i64 = (1 << 46) - 1;

// Per-field reply codes.
const FIELD_MISSING: i64 = -2;
const FIELD_NO_EXPIRY: i64 = -1;
const CONDITION_NOT_MET: i64 = 0;
const FIELD_UPDATED: i64 = 1;
const FIELD_DELETED: i64 = 2;

pub(super) const INVALID_COUNT_MESSAGE: &str = "Number of fields must be a positive integer";

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("hexpire key seconds [NX | XX | GT | LT] FIELDS numfields field...", -6, DENY_OOM | FAST, WRITE_KEY, |context| handle_hexpire(context, Seconds), "Sets the TTL of fields in seconds."),
        define_command("hpexpire key milliseconds [NX | XX | GT | LT] FIELDS numfields field...", -6, DENY_OOM | FAST, WRITE_KEY, |context| handle_hexpire(context, Milliseconds), "Sets the TTL of fields in milliseconds."),
        define_command("hexpireat key unix-time-seconds [NX | XX | GT | LT] FIELDS numfields field...", -6, DENY_OOM | FAST, WRITE_KEY, |context| handle_hexpire(context, UnixSeconds), "Sets the expiry time of fields as Unix seconds."),
        define_command("hpexpireat key unix-time-milliseconds [NX | XX | GT | LT] FIELDS numfields field...", -6, DENY_OOM | FAST, WRITE_KEY, |context| handle_hexpire(context, UnixMilliseconds), "Sets the expiry time of fields as Unix milliseconds."),
        define_command("httl key FIELDS numfields field...", -5, READ | FAST, READ_KEY, |context| handle_httl(context, Seconds), "Returns the remaining TTL of fields in seconds."),
        define_command("hpttl key FIELDS numfields field...", -5, READ | FAST, READ_KEY, |context| handle_httl(context, Milliseconds), "Returns the remaining TTL of fields in milliseconds."),
        define_command("hexpiretime key FIELDS numfields field...", -5, READ | FAST, READ_KEY, |context| handle_httl(context, UnixSeconds), "Returns the Unix times at which fields expire."),
        define_command("hpexpiretime key FIELDS numfields field...", -5, READ | FAST, READ_KEY, |context| handle_httl(context, UnixMilliseconds), "Returns the Unix times at which fields expire, in milliseconds."),
        define_command("hpersist key FIELDS numfields field...", -5, WRITE | FAST, WRITE_KEY, handle_hpersist, "Removes the TTL of fields."),
    ];
    CommandGroup { name: "hash", acl_category: Some("hash"), commands }
}

/// Parses `FIELDS count field...`, which must span all of `arguments`, and returns the fields.
pub(super) fn parse_fields<'a>(
    arguments: Args<'a>,
    invalid_count_message: &'static str,
) -> CommandResult<Args<'a>> {
    if !arguments[0].eq_ignore_ascii_case(b"FIELDS") {
        return Err(CommandError::other("Mandatory argument FIELDS is missing or not at the right position"));
    }
    if parse_count_at_least(1, &arguments[1], invalid_count_message)? != arguments.len() - 2 {
        return Err(CommandError::other("The `numfields` parameter must match the number of arguments"));
    }
    Ok(arguments.skip(2))
}

pub(super) fn parse_expiry_time(
    context: &CommandContext,
    unit: ExpiryUnit,
    argument: &[u8],
) -> CommandResult<u64> {
    let expires_at_ms = match parse::parse_i64(argument)? {
        ..0 => return Err(CommandError::other("invalid expire time, must be >= 0")),
        time => unit.compute_expiry_time(context, time)?,
    };
    if UnixMilliseconds.convert_expiry_time(context, expires_at_ms) > MAX_EXPIRY_UNIX_MS {
        Err(CommandError::InvalidExpireTime(context.command.name))
    } else {
        Ok(expires_at_ms)
    }
}

/// `HEXPIRE key time [NX | XX | GT | LT] FIELDS count field...`, and its variants for each `unit`.
fn handle_hexpire(context: &mut CommandContext, unit: ExpiryUnit) -> CommandResult {
    // WRONGTYPE takes precedence over argument errors.
    context.store.get_collection::<Hash>(context.get_key(1))?;
    let expires_at_ms = parse_expiry_time(context, unit, &context.args[2])?;
    let mut condition = ExpiryCondition::default();
    let arguments = context.args.skip(if condition.try_add_option(&context.args[3]) { 4 } else { 3 });
    let fields = parse_fields(arguments, "Parameter `numFields` should be greater than 0")?;
    let is_expired = expires_at_ms <= context.store.get_time_ms();
    edit_fields(context, fields, if is_expired { "hdel" } else { "hexpire" }, |hash, field| {
        if !condition.is_satisfied(hash.get_field_expiry(field), expires_at_ms) {
            CONDITION_NOT_MET
        } else if is_expired {
            hash.remove(field);
            FIELD_DELETED
        } else {
            hash.set_field_expiry(field, expires_at_ms);
            FIELD_UPDATED
        }
    })
}

fn handle_hpersist(context: &mut CommandContext) -> CommandResult {
    context.store.get_collection::<Hash>(context.get_key(1))?;
    let fields = parse_fields(context.args.skip(2), INVALID_COUNT_MESSAGE)?;
    edit_fields(context, fields, "hpersist", |hash, field| {
        if hash.remove_field_expiry(field) { FIELD_UPDATED } else { FIELD_NO_EXPIRY }
    })
}

/// Calls `edit` for each existing field, and replies with one code per field.
fn edit_fields(
    context: &mut CommandContext,
    fields: Args,
    event_name: &str,
    edit: impl Fn(&mut Hash, &[u8]) -> i64,
) -> CommandResult {
    edit_collection::<Hash>(context, context.get_key(1), event_name, |hash, reply| {
        let mut has_changed = false;
        hash.prefetch_fields_with_expiry(fields.iter());
        reply.write_array_header(fields.len());
        for field in fields.iter() {
            let reply_code = if hash.contains(field) { edit(hash, field) } else { FIELD_MISSING };
            has_changed |= reply_code >= FIELD_UPDATED;
            reply.write_integer(reply_code);
        }
        Ok(has_changed)
    })?;
    super::propagate_fields(context, fields.iter());
    Ok(())
}

fn handle_httl(context: &mut CommandContext, unit: ExpiryUnit) -> CommandResult {
    let hash = read_collection::<Hash>(context, context.get_key(1))?;
    let fields = parse_fields(context.args.skip(2), INVALID_COUNT_MESSAGE)?;
    context.reply.write_array_header(fields.len());
    for field in fields.iter() {
        let reply_value = match hash.get_field_expiry(field) {
            // A field's time in seconds is rounded up, whereas a key's is rounded to the nearest.
            Some(expires_at_ms) => {
                unit.convert_expiry_time(context, expires_at_ms + (unit.get_ms_per_unit() as u64 - 1) / 2)
            }
            None if hash.contains(field) => FIELD_NO_EXPIRY,
            None => FIELD_MISSING,
        };
        context.reply.write_integer(reply_value);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn fields_expire_and_last_expiry_deletes_key() {
        assert_transcript(
            r#"
            HSET h a 1 b 2                    -> 2
            HPEXPIRE h 1001 FIELDS 2 a none   -> [1, -2]
            HTTL h FIELDS 3 a b none          -> [2, -1, -2]
            HEXPIRE h 5 FIELDS 1 b            -> [1]
            HEXPIRETIME h FIELDS 1 b          -> [1800000005]
            wait 1000
            HLEN h                            -> 2
            wait 1
            HGETALL h                         -> ["b", "2"]
            wait 3999
            EXISTS h                          -> 0
        "#,
        );
    }

    #[test]
    fn hset_clears_field_ttl_and_hincrby_keeps_it() {
        assert_transcript(
            r#"
            HSET h a 1 b 2 c 3               -> 3
            HEXPIRE h 9 FIELDS 3 a b c       -> [1, 1, 1]
            HSET h a 1                       -> 0
            HINCRBY h b 1                    -> 3
            HPERSIST h FIELDS 2 a c          -> [-1, 1]
            HPTTL h FIELDS 3 a b c           -> [-1, 9000, -1]
            HEXPIRE h 20 GT FIELDS 2 a b     -> [0, 1]
            HEXPIREAT h 1 XX FIELDS 2 a b    -> [0, 2]
            HKEYS h                          -> ["a", "c"]
        "#,
        );
    }

    #[test]
    fn invalid_arguments_return_errors() {
        assert_transcript(
            r#"
            HEXPIRE h -1 FIELDS 1 a                  -> ERR invalid expire time, must be >= 0
            HPEXPIREAT h 70368744177664 FIELDS 1 a   -> ERR invalid expire time in 'hpexpireat' command
            HEXPIRE h 1 NX XX FIELDS 1 a             -> ERR Mandatory argument FIELDS...
            HEXPIRE h 1 NX FIELDS 1                  -> ERR The `numfields` parameter must match...
            HTTL h FIELDS 0 a                        -> ERR Number of fields must be a positive integer
        "#,
        );
    }
}
