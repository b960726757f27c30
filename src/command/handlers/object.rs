//! OBJECT: reports how a key is stored.

use super::prelude::*;
use crate::command::spec::define_container;
use crate::store::{KeyInfo, ValueLayout, ValueType};
use crate::util::number::parse_integer;

pub const INSPECT_SECOND_ARGUMENT: &[KeySpec] = &[KeyUsage::Inspect.with_index(2)];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_container("object", "Inspects how a key is stored."),
        define_command("object|encoding key", 3, READ, INSPECT_SECOND_ARGUMENT, handle_object_encoding, "Returns the Redis name of a value's encoding.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("object|freq key", 3, READ | IGNORES_VALUES, INSPECT_SECOND_ARGUMENT, |context| reply_with_key_metric(context, |key_info| key_info.frequency.into()), "Returns a key's access frequency, from 0 to 3.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("object|idletime key", 3, READ | IGNORES_VALUES, INSPECT_SECOND_ARGUMENT, handle_object_idletime, "Returns a lower bound of the seconds since a key was last accessed.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("object|refcount key", 3, READ | IGNORES_VALUES, INSPECT_SECOND_ARGUMENT, |context| reply_with_key_metric(context, |_| 1), "Returns 1 if the key exists, as keys share no values.")
            .with_tips(&[NONDETERMINISTIC]),
    ];
    CommandGroup { name: "generic", acl_category: Some("keyspace"), commands }
}

/// Returns the metadata of the key in argument 2, without counting a hit or a miss.
fn inspect_key(context: &mut CommandContext) -> Option<KeyInfo> {
    context.store.set_read_mode(false);
    context.store.get_key_info(context.get_key(2))
}

pub fn reply_with_key_metric(
    context: &mut CommandContext,
    get_metric: impl FnOnce(KeyInfo) -> usize,
) -> CommandResult {
    match inspect_key(context) {
        Some(key_info) => context.reply.write_count(get_metric(key_info)),
        None => context.reply.write_null(),
    }
    Ok(())
}

fn handle_object_idletime(context: &mut CommandContext) -> CommandResult {
    context.store.set_read_mode(false);
    match context.store.get_idle_seconds(context.get_key(2)) {
        Some(idle_seconds) => context.reply.write_integer(idle_seconds.into()),
        None => context.reply.write_null(),
    }
    Ok(())
}

fn handle_object_encoding(context: &mut CommandContext) -> CommandResult {
    const MAX_EMBSTR_BYTES: usize = 44;
    let key = context.get_key(2);
    let encoding_name = match inspect_key(context).map(|key_info| (key_info.value_type, key_info.layout)) {
        None => None,
        Some((ValueType::String, _)) => context.store.get_string(key)?.map(|text| match text.len() {
            ..=MAX_EMBSTR_BYTES if parse_integer(&text.to_contiguous()).is_some() => "int",
            ..=MAX_EMBSTR_BYTES => "embstr",
            _ => "raw",
        }),
        Some((ValueType::Stream, _)) => Some("stream"),
        Some((_, ValueLayout::Packed)) => Some("listpack"),
        Some((ValueType::List, ValueLayout::Heap)) => Some("quicklist"),
        Some((ValueType::SortedSet, ValueLayout::Heap)) => Some("skiplist"),
        Some((ValueType::Set | ValueType::Hash, ValueLayout::Heap)) => Some("hashtable"),
    };
    context.reply.write_bulk_or_null(encoding_name);
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn idle_time_restarts_at_reads_and_writes_but_not_at_inspection() {
        let mut client = TestClient::new();
        for (request, expected_seconds) in [
            ("SET k v", "0"),
            ("TTL k", "7"),
            ("GET k", "0"),
            ("TYPE k", "7"),
            ("SET k w", "0"),
            ("TOUCH k", "0"),
        ] {
            client.server.store.clock.advance_time(7000);
            client.send_bytes(format!("{request}\r\n").as_bytes());
            assert_eq!(client.run_command(&["OBJECT", "IDLETIME", "k"]), expected_seconds, "{request}");
        }
        client.assert_transcript("OBJECT IDLETIME none -> nil");
    }

    #[test]
    fn unread_key_keeps_its_idle_time_while_other_keys_are_written() {
        let mut client = TestClient::new();
        client.send_bytes(b"SET unread v\r\nSET read v\r\n");
        for round in 0..2 {
            let requests: String = (0..40_000).map(|index| format!("SET {round}:{index} v\r\n")).collect();
            client.send_bytes(requests.as_bytes());
            client.server.store.clock.advance_time(60_000);
        }
        client.assert_transcript(
            r#"
            GET read               -> "v"
            OBJECT IDLETIME read   -> 0
            OBJECT IDLETIME unread -> 120
        "#,
        );
    }

    #[test]
    fn no_touch_reads_leave_frequency_and_idle_time_unchanged() {
        let mut client = TestClient::new();
        client.run_command(&["SET", "k", "v"]);
        client.server.store.clock.advance_time(7000);
        client.send_bytes(b"CLIENT NO-TOUCH ON\r\nGET k\r\n");
        assert!(client.run_command(&["CLIENT", "INFO"]).contains("flags=T "));
        client.assert_transcript(
            r#"
            GET k             -> "v"
            OBJECT IDLETIME k -> 7
            OBJECT FREQ k     -> 0
            TOUCH k           -> 1
            OBJECT IDLETIME k -> 0
            CLIENT NO-TOUCH x -> ERR syntax error
        "#,
        );
        client.send_bytes(b"RESET\r\nGET k\r\n");
        client.assert_transcript("OBJECT FREQ k -> 2");
    }

    #[test]
    fn object_reports_redis_encoding_names() {
        assert_transcript(
            r#"
            MSET n 12 word twelve     -> OK
            SETRANGE long 44 x        -> 45
            OBJECT FREQ word          -> 0
            OBJECT ENCODING n         -> "int"
            OBJECT ENCODING word      -> "embstr"
            OBJECT ENCODING long      -> "raw"
            OBJECT ENCODING none      -> nil
            OBJECT REFCOUNT n         -> 1
        "#,
        );
    }
}
