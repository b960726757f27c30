//! String commands that read and write whole values or byte ranges.

pub mod condition;
mod options;

use super::collection::arguments::parse_int_count;
use super::expiry::{ExpiryUnit, expire_key};
use super::prelude::*;
use crate::command::context::write_string_range;
use crate::resp::Args;
use crate::store::{ExpiryUpdate, StoreError, ValueType};
use options::{ExpiryOption, OptionSyntax, SetOptions};

const SET_KEY: &[KeySpec] = &[KeyUsage::ReadWrite.with_index(1).with_dynamic_usage(|args| {
    if parse::contains_keyword(args, 3, "GET") {
        KeyUsage::ReadWrite
    } else if condition::contains_condition(args.skip(3)) {
        KeyUsage::Write
    } else {
        KeyUsage::Overwrite
    }
})];
/// Lock scripts such as Redlock's use EXISTS instead of NX, so a script's SET with a TTL and a value up to
/// this many bytes is treated as a lock.
const MAX_SCRIPT_LOCK_BYTES: usize = 256;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("get key", 2, READ | FAST | SHARES_STRING, READ_KEY, handle_get, "Returns a string."),
        define_command("mget key...", -2, READ | FAST | SHARES_STRING, READ_ALL_KEYS, handle_mget, "Returns several strings.")
            .with_tips(&[MULTI_SHARD]),
        define_command("getex key [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST]", -2, WRITE | FAST | SHARES_STRING, READ_WRITE_KEY, handle_getex, "Returns a string and changes its TTL."),
        define_command("getdel key", 2, WRITE | FAST, READ_DELETE_KEY, handle_getdel, "Returns a string and deletes it."),
        define_command("strlen key", 2, READ | FAST | IGNORES_VALUES, INSPECT_KEY, handle_strlen, "Returns a string's length."),
        define_command("getrange key start:integer end:integer", 4, READ | SHARES_STRING_RANGE, READ_KEY, handle_getrange, "Returns part of a string."),
        define_command("substr key start:integer end:integer", 4, READ | SHARES_STRING_RANGE, READ_KEY, handle_getrange, "Returns part of a string, as GETRANGE does."),
        define_command("set key value [NX | XX | IFEQ expected-value | IFNE expected-value | IFDEQ digest | IFDNE digest] [GET] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL] [LEASE token:integer]", -3, DENY_OOM | CONSTANT_TIME | OVERWRITES_TARGET, SET_KEY, handle_set, "Stores a string, with an optional condition and TTL."),
        define_command("setex key seconds value", 4, DENY_OOM | CONSTANT_TIME | IGNORES_VALUES, OVERWRITE_KEY, |context| set_with_ttl(context, ExpiryUnit::Seconds), "Stores a string with a TTL in seconds."),
        define_command("psetex key milliseconds value", 4, DENY_OOM | CONSTANT_TIME | IGNORES_VALUES, OVERWRITE_KEY, |context| set_with_ttl(context, ExpiryUnit::Milliseconds), "Stores a string with a TTL in milliseconds."),
        define_command("setnx key value", 3, DENY_OOM | FAST | IGNORES_VALUES, const { &[KeyUsage::Create.with_index(1)] }, handle_msetnx, "Stores a string if its key does not exist."),
        define_command("getset key value", 3, DENY_OOM | FAST, READ_WRITE_KEY, handle_getset, "Stores a string and returns the one that it replaces."),
        define_command("mset <key value>...", -3, DENY_OOM | CONSTANT_TIME | IGNORES_VALUES, const { &[KeyUsage::Overwrite.with_range(1, -1, 2)] }, handle_mset, "Stores several strings.")
            .with_tips(&[MULTI_SHARD, ALL_SUCCEEDED]),
        define_command("msetnx <key value>...", -3, DENY_OOM | CONSTANT_TIME | IGNORES_VALUES, const { &[KeyUsage::Create.with_range(1, -1, 2)] }, handle_msetnx, "Stores several strings if none of their keys exists."),
        define_command("msetex numkeys <key value>... [NX | XX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL]", -4, DENY_OOM | CONSTANT_TIME | IGNORES_VALUES, const { &[KeyUsage::Overwrite.with_counted_pairs_at(1)] }, handle_msetex, "Stores several strings, with an optional condition and TTL.")
            .with_tips(&[MULTI_SHARD, ALL_SUCCEEDED]),
        define_command("append key value", 3, DENY_OOM | FAST | EDITS_STRING | VERBATIM, INSERT_KEY, handle_append, "Appends bytes to a string."),
        define_command("setrange key offset value", 4, DENY_OOM | EDITS_STRING | VERBATIM, WRITE_KEY, handle_setrange, "Overwrites part of a string."),
    ];
    CommandGroup { name: "string", acl_category: Some("string"), commands }
}

fn handle_get(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    write_string(context.reply, context.store.get_string(key)?);
    Ok(())
}

fn handle_mget(context: &mut CommandContext) -> CommandResult {
    context.reply.write_array_header(context.declared_keys.len());
    for &key in context.declared_keys {
        write_string(context.reply, ignore_wrong_type(context.store.get_string(key))?.flatten());
    }
    Ok(())
}

/// Maps a wrong-type error to `None`. Propagates any other error, such as a failed disk read.
pub(super) fn ignore_wrong_type<T>(result: Result<T, StoreError>) -> CommandResult<Option<T>> {
    match result {
        Err(StoreError::WrongType) => Ok(None),
        result => Ok(Some(result?)),
    }
}

/// Replies with the value of `key` before a write, and counts that as a read. Returns true if the key exists.
fn reply_with_old_value(context: &mut CommandContext, key: HashedKey) -> CommandResult<bool> {
    context.store.set_read_mode(true);
    let text = context.store.get_string(key)?;
    let key_exists = text.is_some();
    write_string(context.reply, text);
    context.store.set_read_mode(false);
    Ok(key_exists)
}

fn handle_getex(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let options = SetOptions::parse(context.args.skip(2), OptionSyntax::Getex)?;
    if !reply_with_old_value(context, key)? {
        return Ok(());
    }
    match options.expiry {
        ExpiryOption::Unspecified | ExpiryOption::KeepTtl => {}
        ExpiryOption::Persist => _ = super::expiry::persist_key(context, key)?,
        ExpiryOption::Expire(unit, time_argument) => {
            expire_key(context, key, unit.parse_positive_expiry(context, time_argument)?)?
        }
    }
    Ok(())
}

fn handle_getdel(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    reply_with_old_value(context, key)?;
    super::key::delete_key(context, key);
    Ok(())
}

fn handle_strlen(context: &mut CommandContext) -> CommandResult {
    let string_len = context.store.get_string_len(context.get_key(1))?;
    context.reply.write_count(string_len);
    Ok(())
}

fn handle_getrange(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let start_index = parse::parse_i64(&context.args[2])?;
    let end_index = parse::parse_i64(&context.args[3])?;
    let Some(text) = context
        .store
        .get_string(key)?
        .filter(|_| !(end_index < 0 && start_index < 0 && start_index > end_index))
    else {
        context.reply.write_bulk("");
        return Ok(());
    };
    let resolve_offset =
        |index: i64| (if index < 0 { index + text.len() as i64 } else { index }).max(0) as usize;
    let end_index = text.len().min(resolve_offset(end_index).saturating_add(1));
    write_string_range(context.reply, text, resolve_offset(start_index).min(end_index)..end_index);
    Ok(())
}

fn handle_set(context: &mut CommandContext) -> CommandResult {
    if context.args.len() > 3 {
        let options = SetOptions::parse(context.args.skip(3), OptionSyntax::Set)?;
        return set_with_options(context, context.args.get_argument(2), options);
    }
    store_string(context, context.get_key(1), context.args.get_argument(2), ExpiryUpdate::Never)?;
    context.reply.write_ok();
    Ok(())
}

fn set_with_ttl(context: &mut CommandContext, unit: ExpiryUnit) -> CommandResult {
    let expiry = ExpiryOption::Expire(unit, context.args.get_argument(2));
    set_with_options(context, context.args.get_argument(3), SetOptions { expiry, ..SetOptions::default() })
}

fn handle_getset(context: &mut CommandContext) -> CommandResult {
    set_with_options(
        context,
        context.args.get_argument(2),
        SetOptions { returns_old_value: true, ..SetOptions::default() },
    )
}

#[inline]
fn set_with_options(context: &mut CommandContext, value: &[u8], options: SetOptions) -> CommandResult {
    let key = context.get_key(1);
    let is_script_lock = context.session.is_in_script && value.len() <= MAX_SCRIPT_LOCK_BYTES;
    let expiry = options.parse_expiry_update(context, is_script_lock)?;
    if options.returns_old_value {
        reply_with_old_value(context, key)?;
    }
    let is_allowed =
        options.must_exist.is_none_or(|must_exist| context.store.contains_key(key) == must_exist)
            && options.lease_token.is_none_or(|token| super::lease::can_fill_key(context, key, token))
            && options.condition.map_or(Ok(true), |condition| condition.allows_set(context.store, key))?;
    if is_allowed {
        store_string(context, key, value, expiry)?;
    }
    match (options.returns_old_value, is_allowed) {
        (true, _) => {}
        (false, true) => context.reply.write_ok(),
        (false, false) => context.reply.write_null(),
    }
    Ok(())
}

#[inline]
fn store_string(
    context: &mut CommandContext,
    key: HashedKey,
    value: &[u8],
    expiry: ExpiryUpdate,
) -> CommandResult {
    store_string_in_event_order(context, key, value, expiry, false)
}

/// `is_expire_event_first` selects the event order of MSETEX, which is the reverse of that of SET.
#[inline]
fn store_string_in_event_order(
    context: &mut CommandContext,
    key: HashedKey,
    value: &[u8],
    expiry: ExpiryUpdate,
    is_expire_event_first: bool,
) -> CommandResult {
    let old_type = context.get_overwrite_type(key);
    context.store.set_string(key, value, expiry)?;
    context.notify_overwrite(key, old_type, Some(ValueType::String));
    let (ExpiryUpdate::At(expires_at_ms) | ExpiryUpdate::LockUntil(expires_at_ms)) = expiry else {
        context.notify_keyspace_event(EventClasses::STRING, "set", key);
        return Ok(());
    };
    if is_expire_event_first {
        context.notify_keyspace_event(EventClasses::GENERIC, "expire", key);
        context.notify_keyspace_event(EventClasses::STRING, "set", key);
    } else {
        context.notify_keyspace_event(EventClasses::STRING, "set", key);
        context.notify_keyspace_event(EventClasses::GENERIC, "expire", key);
    }
    if expires_at_ms <= context.store.get_time_ms() {
        // The lookup removes the key, which has already expired.
        context.store.contains_key(key);
    }
    Ok(())
}

fn handle_mset(context: &mut CommandContext) -> CommandResult {
    store_pairs(context, get_pair_arguments(context)?, None, ExpiryUpdate::Never)?;
    context.reply.write_ok();
    Ok(())
}

fn handle_msetnx(context: &mut CommandContext) -> CommandResult {
    let is_stored =
        store_pairs(context, get_pair_arguments(context)?, Some(false), ExpiryUpdate::PendingLock)?;
    context.reply.write_flag(is_stored);
    Ok(())
}

fn handle_msetex(context: &mut CommandContext) -> CommandResult {
    let key_count = parse_int_count(&context.args[1], "invalid numkeys value")?;
    if key_count != context.declared_keys.len() {
        return Err(CommandError::other("wrong number of key-value pairs"));
    }
    let options = SetOptions::parse(context.args.skip(2 + 2 * key_count), OptionSyntax::Msetex)?;
    let expiry = options.parse_expiry_update(context, false)?;
    let is_stored = store_pairs(context, context.args.skip(2), options.must_exist, expiry)?;
    context.reply.write_flag(is_stored);
    Ok(())
}

fn get_pair_arguments<'a>(context: &CommandContext<'a, '_>) -> CommandResult<Args<'a>> {
    if context.args.len().is_multiple_of(2) {
        return Err(CommandError::WrongArity(context.command.name));
    }
    Ok(context.args.skip(1))
}

/// Stores the values in `pairs` at the command's keys, unless the existence of any key differs from `must_exist`.
/// Returns true if they were stored.
fn store_pairs(
    context: &mut CommandContext,
    pairs: Args,
    must_exist: Option<bool>,
    expiry: ExpiryUpdate,
) -> CommandResult<bool> {
    if let Some(must_exist) = must_exist
        && context.declared_keys.iter().any(|&key| context.store.contains_key(key) != must_exist)
    {
        return Ok(false);
    }
    for (&key, (_, value)) in context.declared_keys.iter().zip(pairs.iter_pairs()) {
        store_string_in_event_order(context, key, value, expiry, true)?;
    }
    Ok(true)
}

fn handle_append(context: &mut CommandContext) -> CommandResult {
    let end_offset = context.store.get_string_len(context.get_key(1))?;
    write_at_offset(context, end_offset, context.args.get_argument(2), "append")
}

fn handle_setrange(context: &mut CommandContext) -> CommandResult {
    let offset = usize::try_from(parse::parse_i64(&context.args[2])?)
        .map_err(|_| CommandError::other("offset is out of range"))?;
    match context.args.get_argument(3) {
        [] => handle_strlen(context),
        bytes => write_at_offset(context, offset, bytes, "setrange"),
    }
}

fn write_at_offset(
    context: &mut CommandContext,
    offset: usize,
    bytes: &[u8],
    event_name: &str,
) -> CommandResult {
    let key = context.get_key(1);
    let new_len = context.store.set_string_range(key, offset, bytes)?;
    context.notify_keyspace_event(EventClasses::STRING, event_name, key);
    context.reply.write_count(new_len);
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn set_applies_nx_and_xx_conditions() {
        assert_transcript(
            r#"
            SET k a XX        -> nil
            SET k a NX GET    -> nil
            SET k b NX GET    -> "a"
            SET k b xx        -> OK
            GETSET k c        -> "b"
            SETNX k d         -> 0
            GETDEL k          -> "c"
            GET k             -> nil
            SET k a NX XX     -> ERR syntax error
            SET k a EX        -> ERR syntax error
            SET k a PERSIST   -> ERR syntax error
        "#,
        );
    }

    #[test]
    fn set_replaces_or_keeps_ttl() {
        assert_transcript(
            r#"
            SETEX k 10 a            -> OK
            SET k b KEEPTTL         -> OK
            PTTL k                  -> 10000
            SET k c                 -> OK
            TTL k                   -> -1
            GETEX k PX 500          -> "c"
            PTTL k                  -> 500
            GETEX k PERSIST         -> "c"
            TTL k                   -> -1
            SET k a EX 1 PX 1       -> ERR syntax error
            SET k a EX 0            -> ERR invalid expire time in 'set' command
            PSETEX k 9223372036854775807 a -> ERR invalid expire time in 'psetex' command
            SET k a EXAT 1          -> OK
            DBSIZE                  -> 0
        "#,
        );
    }

    #[test]
    fn msetnx_sets_all_keys_or_none() {
        assert_transcript(
            r#"
            MSET a 1 b 2     -> OK
            MSETNX c 3 a 4   -> 0
            MGET a b c a     -> ["1", "2", nil, "1"]
            MSET a 1 b       -> ERR wrong number of arguments for 'mset' command
        "#,
        );
    }

    #[test]
    fn msetex_applies_one_condition_and_ttl_to_all_keys() {
        assert_transcript(
            r#"
            MSETEX 2 a 1 b 2 NX EX 9     -> 1
            MSETEX 2 a 3 c 4 XX          -> 0
            MSETEX 2 a 5 c 6 KEEPTTL     -> 1
            MSETEX 1 b 7                 -> 1
            MGET a b c                   -> ["5", "7", "6"]
            TTL a                        -> 9
            TTL b                        -> -1
            MSETEX 2 a 1 b               -> ERR wrong number of key-value pairs
            MSETEX 0 a 1                 -> ERR invalid numkeys value
            MSETEX 1 a 1 GET             -> ERR syntax error
        "#,
        );
    }

    #[test]
    fn ranges_are_clamped_and_padded() {
        assert_transcript(
            r#"
            APPEND k lantern     -> 7
            GETRANGE k -60 -40   -> "l"
            GETRANGE k -40 -60   -> ""
            GETRANGE k 5 2       -> ""
            GETRANGE k -3 90     -> "ern"
            SETRANGE k 9 !       -> 10
            GET k                -> "lantern\x00\x00!"
            SETRANGE none 5 ""   -> 0
            EXISTS none          -> 0
            SETRANGE k -1 x      -> ERR offset is out of range
            SETRANGE k 536870912 x -> ERR string exceeds maximum allowed size (proto-max-bulk-len)
        "#,
        );
    }

    #[test]
    fn large_string_is_modified_across_block_boundary() {
        assert_transcript(
            r#"
            SETRANGE k 131070 abcd    -> 131074
            APPEND k efg              -> 131077
            GETRANGE k 131069 -1      -> "\x00abcdefg"
            STRLEN k                  -> 131077
        "#,
        );
    }

    #[test]
    fn mset_rejects_oversized_key_before_any_write() {
        let mut client = TestClient::new();
        let error_reply = client.run_command(&["MSET", "a", "1", &"k".repeat(65536), "2"]);
        assert_eq!(error_reply, "ERR key is longer than 65535 bytes");
        assert_eq!(client.run_command(&["SET", &"k".repeat(65535), "2"]), "OK");
        client.assert_transcript("DBSIZE -> 1");
    }
}
