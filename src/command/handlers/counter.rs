//! Commands that increment and decrement numeric strings.

use std::fmt::NumBuffer;

use super::prelude::*;
use crate::store::StringRef;
use crate::util::number::{FloatAddError, add_floats};

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("incr key", 2, DENY_OOM | FAST, READ_WRITE_KEY, |context| increment_integer(context, 1), "Increments an integer by 1."),
        define_command("decr key", 2, DENY_OOM | FAST, READ_WRITE_KEY, |context| increment_integer(context, -1), "Decrements an integer by 1."),
        define_command("incrby key increment:integer", 3, DENY_OOM | FAST, READ_WRITE_KEY, |context| increment_integer(context, parse::parse_i64(&context.args[2])?), "Increments an integer by a given amount."),
        define_command("decrby key decrement:integer", 3, DENY_OOM | FAST, READ_WRITE_KEY, handle_decrby, "Decrements an integer by a given amount."),
        define_command("incrbyfloat key increment:double", 3, DENY_OOM | FAST, READ_WRITE_KEY, handle_incrbyfloat, "Increments a decimal number by a given amount."),
        define_command("increx key [BYINT increment:integer | BYFLOAT increment:double] [LBOUND lower-bound] [UBOUND upper-bound] [SATURATE] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST] [ENX]", -2, DENY_OOM | FAST, READ_WRITE_KEY, super::bounded_counter::handle_increx, "Increments a number within bounds, and changes its TTL."),
    ];
    CommandGroup { name: "string", acl_category: Some("string"), commands }
}

fn handle_decrby(context: &mut CommandContext) -> CommandResult {
    increment_integer(
        context,
        parse::parse_i64(&context.args[2])?
            .checked_neg()
            .ok_or(CommandError::other("decrement would overflow"))?,
    )
}

fn increment_integer(context: &mut CommandContext, increment: i64) -> CommandResult {
    let key = context.get_key(1);
    let sum = parse::parse_i64(get_number_bytes(context.store.get_string(key)?))?
        .checked_add(increment)
        .ok_or(CommandError::Overflow)?;
    context.store.set_counter(key, sum.format_into(&mut NumBuffer::new()).as_bytes())?;
    context.notify_keyspace_event(EventClasses::STRING, "incrby", key);
    context.reply.write_integer(sum);
    Ok(())
}

fn handle_incrbyfloat(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let sum =
        add_floats(get_number_bytes(context.store.get_string(key)?), &context.args[2]).map_err(|error| {
            match error {
                FloatAddError::InvalidCurrentValue | FloatAddError::InvalidIncrement => {
                    CommandError::NotFloat
                }
                FloatAddError::NotFinite => CommandError::other("increment would produce NaN or Infinity"),
            }
        })?;
    context.store.set_counter(key, sum.as_bytes())?;
    context.notify_keyspace_event(EventClasses::STRING, "incrbyfloat", key);
    context.reply.write_bulk(sum);
    Ok(())
}

/// Returns the bytes to parse as a number: "0" for a missing key, and an empty (invalid) number for a blob,
/// which is too long to be one.
pub fn get_number_bytes(text: Option<StringRef<'_>>) -> &[u8] {
    match text {
        None => b"0",
        Some(StringRef::Slice(bytes)) => bytes,
        Some(StringRef::Blob(_)) => b"",
    }
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn counters_keep_ttl_and_reject_overflow() {
        assert_transcript(
            r#"
            DECR n                          -> -1
            EXPIRE n 5                      -> 1
            INCRBY n 11                     -> 10
            TTL n                           -> 5
            INCRBY n 9223372036854775807    -> ERR increment or decrement would overflow
            DECRBY n -9223372036854775808   -> ERR decrement would overflow
            INCRBYFLOAT n 0.1               -> "10.1"
            INCR n                          -> ERR value is not an integer or out of range
            INCRBYFLOAT n inf               -> ERR increment would produce NaN or Infinity
            INCRBYFLOAT n x                 -> ERR value is not a valid float
        "#,
        );
    }
}
