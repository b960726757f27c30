//! Hash commands. Field expiry is in [`expiry`].

pub mod compound;
pub mod expiry;

use std::fmt::NumBuffer;

use super::collection::random::reply_with_random_elements;
use super::collection::scan::reply_with_scan_page;
use super::collection::{
    edit_collection, edit_per_argument, read_collection, reply_from_collection, reply_with_length,
};
use super::prelude::*;
use crate::resp::ReplyWriter;
use crate::store::types::{Hash, StoredEntry};
use crate::util::number::{FloatAddError, add_floats, parse_integer};

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("hset key <field value>...", -4, DENY_OOM | FAST | VERBATIM, WRITE_KEY, |context| handle_hset(context, ReplyWriter::write_count), "Stores fields, and counts the new ones."),
        define_command("hmset key <field value>...", -4, DENY_OOM | FAST | VERBATIM, WRITE_KEY, |context| handle_hset(context, |reply, _| reply.write_ok()), "Stores fields."),
        define_command("hsetnx key field value", 4, DENY_OOM | FAST, INSERT_KEY, handle_hsetnx, "Stores a field if it does not exist."),
        define_command("hincrby key field increment:integer", 4, DENY_OOM | FAST, READ_WRITE_KEY, handle_hincrby, "Increments the integer in a field."),
        define_command("hincrbyfloat key field increment:double", 4, DENY_OOM | FAST, READ_WRITE_KEY, handle_hincrbyfloat, "Increments the decimal number in a field."),
        define_command("hdel key field...", -3, WRITE | FAST | VERBATIM, DELETE_KEY, handle_hdel, "Deletes fields."),
        define_command("hget key field", 3, READ | FAST, READ_KEY, handle_hget, "Returns a field's value."),
        define_command("hmget key field...", -3, READ | FAST, READ_KEY, handle_hmget, "Returns the values of several fields."),
        define_command("hexists key field", 3, READ | FAST, INSPECT_KEY, handle_hexists, "Checks whether a field exists."),
        define_command("hstrlen key field", 3, READ | FAST, INSPECT_KEY, handle_hstrlen, "Returns the length of a field's value."),
        define_command("hlen key", 2, READ | FAST, INSPECT_KEY, reply_with_length::<Hash>, "Counts the fields."),
        define_command("hgetall key", 2, READ, READ_KEY, handle_hgetall, "Returns all fields with their values.")
            .with_tips(&[UNORDERED]),
        define_command("hkeys key", 2, READ, READ_KEY, |context| reply_with_fields_or_values(context, |field, _| field), "Returns the names of all fields.")
            .with_tips(&[UNORDERED]),
        define_command("hvals key", 2, READ, READ_KEY, |context| reply_with_fields_or_values(context, |_, value| value), "Returns all values.")
            .with_tips(&[UNORDERED]),
        define_command("hrandfield key [count [WITHVALUES]]", -2, READ, READ_KEY, handle_hrandfield, "Returns random fields.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("hscan key cursor [MATCH pattern] [COUNT count] [NOVALUES]", -3, READ, READ_KEY, handle_hscan, "Returns a page of fields and the next cursor.")
            .with_tips(&[NONDETERMINISTIC]),
    ];
    CommandGroup { name: "hash", acl_category: Some("hash"), commands }
}

#[inline]
fn handle_hset(context: &mut CommandContext, write_reply: impl Fn(&mut ReplyWriter, usize)) -> CommandResult {
    if !context.args.len().is_multiple_of(2) {
        return Err(CommandError::WrongArity(context.command.name));
    }
    let field_value_pairs = context.args.skip(2).iter_pairs();
    edit_collection::<Hash>(context, context.get_key(1), "hset", |hash, reply| {
        hash.prefetch_elements(field_value_pairs.clone().map(|(field, _)| field));
        write_reply(reply, field_value_pairs.filter(|(field, value)| hash.insert(field, value)).count());
        Ok(true)
    })
}

fn handle_hsetnx(context: &mut CommandContext) -> CommandResult {
    let field = context.args.get_argument(2);
    let value = context.args.get_argument(3);
    edit_collection::<Hash>(context, context.get_key(1), "hset", |hash, reply| {
        let is_added = !hash.contains(field) && hash.insert(field, value);
        reply.write_flag(is_added);
        Ok(is_added)
    })?;
    propagate_fields(context, [field]);
    Ok(())
}

fn handle_hincrby(context: &mut CommandContext) -> CommandResult {
    let field = context.args.get_argument(2);
    let increment = parse::parse_i64(&context.args[3])?;
    edit_collection::<Hash>(context, context.get_key(1), "hincrby", |hash, reply| {
        let old_value = hash
            .get(field)
            .as_deref()
            .map_or(Some(0), parse_integer)
            .ok_or(CommandError::other("hash value is not an integer"))?;
        let sum = old_value.checked_add(increment).ok_or(CommandError::Overflow)?;
        hash.insert_keeping_expiry(field, sum.format_into(&mut NumBuffer::new()).as_bytes());
        reply.write_integer(sum);
        Ok(true)
    })?;
    propagate_fields(context, [field]);
    Ok(())
}

fn handle_hincrbyfloat(context: &mut CommandContext) -> CommandResult {
    let field = context.args.get_argument(2);
    let increment = context.args.get_argument(3);
    let add_increment = |old_value: &[u8], not_finite_message| {
        add_floats(old_value, increment).map_err(|error| match error {
            FloatAddError::InvalidCurrentValue => CommandError::other("hash value is not a float"),
            FloatAddError::InvalidIncrement => CommandError::NotFloat,
            FloatAddError::NotFinite => CommandError::Other(not_finite_message),
        })
    };
    let result = edit_collection::<Hash>(context, context.get_key(1), "hincrbyfloat", |hash, reply| {
        let sum = add_increment(
            hash.get(field).as_deref().unwrap_or(b"0"),
            "increment would produce NaN or Infinity".into(),
        )?;
        hash.insert_keeping_expiry(field, sum.as_bytes());
        reply.write_bulk(sum);
        Ok(true)
    });
    propagate_fields(context, [field]);
    // An invalid `increment` takes precedence over any other error.
    result.map_err(|error| add_increment(b"0", "value is NaN or Infinity".into()).err().unwrap_or(error))
}

/// Logs the current state of `fields`, if the hash has changed. The command itself could have another result on a
/// replica, where a field may expire slightly earlier or later.
fn propagate_fields<'a>(context: &mut CommandContext, fields: impl IntoIterator<Item = &'a [u8]>) {
    if !context.store.has_pending_changes() {
        return;
    }
    let key = context.get_key(1);
    let Ok(hash) = read_collection::<Hash>(context, key) else { return };
    for field in fields {
        match hash.get(field) {
            Some(value) => context.propagate("hset", key, [field, &value]),
            None => context.propagate("hdel", key, [field]),
        }
        if let Some(expires_at_ms) = hash.get_field_expiry(field) {
            let unix_ms = context.server.store.clock.to_unix_ms(expires_at_ms).to_string();
            context.propagate("hpexpireat", key, [unix_ms.as_bytes(), b"FIELDS", b"1", field]);
        }
    }
}

fn handle_hdel(context: &mut CommandContext) -> CommandResult {
    edit_per_argument::<Hash>(context, "hdel", |hash, field| hash.remove(field))
}

fn handle_hget(context: &mut CommandContext) -> CommandResult {
    let field = context.args.get_argument(2);
    reply_from_collection::<Hash>(context, |hash, reply| reply.write_bulk_or_null(hash.get(field)))
}

fn handle_hmget(context: &mut CommandContext) -> CommandResult {
    let fields = context.args.skip(2);
    reply_from_collection::<Hash>(context, |hash, reply| {
        hash.prefetch_elements(fields.iter());
        reply.write_array_header(fields.len());
        fields.iter().for_each(|field| reply.write_bulk_or_null(hash.get(field)));
    })
}

fn handle_hexists(context: &mut CommandContext) -> CommandResult {
    let field = context.args.get_argument(2);
    reply_from_collection::<Hash>(context, |hash, reply| reply.write_flag(hash.contains(field)))
}

fn handle_hstrlen(context: &mut CommandContext) -> CommandResult {
    let field = context.args.get_argument(2);
    reply_from_collection::<Hash>(context, |hash, reply| {
        reply.write_count(hash.get_stored_value(field).map_or(0, StoredEntry::len))
    })
}

fn handle_hgetall(context: &mut CommandContext) -> CommandResult {
    reply_from_collection::<Hash>(context, |hash, reply| {
        reply.write_map_header(hash.len());
        hash.iter().for_each(|field| write_field(field, true, reply));
    })
}

fn reply_with_fields_or_values(
    context: &mut CommandContext,
    select_part: impl for<'h> Fn(StoredEntry<'h>, StoredEntry<'h>) -> StoredEntry<'h>,
) -> CommandResult {
    reply_from_collection::<Hash>(context, |hash, reply| {
        reply.write_array_header(hash.len());
        hash.iter().for_each(|(field, value)| reply.write_bulk(select_part(field.into(), value).decode()));
    })
}

fn handle_hrandfield(context: &mut CommandContext) -> CommandResult {
    reply_with_random_elements::<Hash>(context, Some("WITHVALUES"), write_field)
}

fn handle_hscan(context: &mut CommandContext) -> CommandResult {
    reply_with_scan_page::<Hash>(context, write_field)
}

#[inline]
fn write_field((field, value): (&[u8], StoredEntry), with_value: bool, reply: &mut ReplyWriter) {
    reply.write_bulk(field);
    if with_value {
        reply.write_bulk(value.decode());
    }
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn fields_keep_insertion_order_and_empty_hash_is_deleted() {
        assert_transcript(
            r#"
            HSET h b 1 a 22 b 3   -> 2
            HSETNX h a 9          -> 0
            HMSET h c 4           -> OK
            HGETALL h             -> ["b", "3", "a", "22", "c", "4"]
            HMGET h a none        -> ["22", nil]
            HSTRLEN h a           -> 2
            HDEL h c c none       -> 1
            HKEYS h               -> ["b", "a"]
            HSET h a 1 b          -> ERR wrong number of arguments for 'hset' command
            GET h                 -> WRONGTYPE...
            HELLO 3               -> {...
            HGETALL h             -> {"b": "3", "a": "22"}
            HDEL h a b            -> 2
            EXISTS h              -> 0
        "#,
        );
    }

    #[test]
    fn failed_increment_leaves_hash_unchanged() {
        assert_transcript(
            r#"
            HINCRBYFLOAT h f inf              -> ERR value is NaN or Infinity
            EXISTS h                          -> 0
            HINCRBY h n 9223372036854775807   -> 9223372036854775807
            HINCRBY h n 1                     -> ERR increment or decrement would overflow
            HINCRBYFLOAT h f 0.1              -> "0.1"
            HINCRBYFLOAT h f 0.2              -> "0.3"
            HINCRBY h f 1                     -> ERR hash value is not an integer
            HVALS h                           -> ["9223372036854775807", "0.3"]
        "#,
        );
    }

    #[test]
    fn hrandfield_repeats_fields_only_for_negative_count() {
        assert_transcript(
            r#"
            HRANDFIELD h                 -> nil
            HRANDFIELD h -3              -> []
            HSET h a 1                   -> 1
            HRANDFIELD h 3               -> ["a"]
            HRANDFIELD h -2 WITHVALUES   -> ["a", "1", "a", "1"]
            HRANDFIELD h -9999999999999  -> OOM reply is too large for 'maxmemory'.
            HELLO 3                      -> {...
            HRANDFIELD h 1 WITHVALUES    -> [["a", "1"]]
        "#,
        );
    }

    #[test]
    fn hscan_paginates_only_large_hashes() {
        let mut client = TestClient::new();
        client.assert_transcript(
            r#"
            HSET h ax 1 b 2 ay 3          -> 3
            HSCAN h 0 MATCH a* COUNT 1    -> ["0", ["ax", "1", "ay", "3"]]
            HSCAN h 0 MATCH b NOVALUES    -> ["0", ["b"]]
        "#,
        );
        client.run_command(&["HSET", "h", "long", &"v".repeat(9000)]);
        client.assert_transcript(
            r#"
            HSCAN h 0 COUNT 2 NOVALUES    -> ["2", ["ay", "long"]]
            HSCAN h 2 COUNT 2             -> ["0", ["ax", "1", "b", "2"]]
        "#,
        );
    }
}
