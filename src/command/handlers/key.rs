//! Commands that apply to keys of any value type.

use super::prelude::*;

const COPY_KEYS: &[KeySpec] = &[KeyUsage::Read.with_index(1), KeyUsage::Overwrite.with_index(2)];
const RENAME_KEYS: &[KeySpec] = &[KeyUsage::ReadDelete.with_index(1), KeyUsage::Overwrite.with_index(2)];
const RENAMENX_KEYS: &[KeySpec] = &[KeyUsage::ReadDelete.with_index(1), KeyUsage::Create.with_index(2)];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("del key...", -2, WRITE | CONSTANT_TIME | IGNORES_VALUES, REMOVE_ALL_KEYS, handle_del, "Deletes keys.")
            .with_tips(&[MULTI_SHARD, SUM_REPLIES]),
        define_command("unlink key...", -2, WRITE | FAST | IGNORES_VALUES, REMOVE_ALL_KEYS, handle_del, "Deletes keys, as DEL does.")
            .with_tips(&[MULTI_SHARD, SUM_REPLIES]),
        define_command("exists key...", -2, READ | FAST | IGNORES_VALUES, INSPECT_ALL_KEYS, |context| count_keys(context, |context, key| context.store.contains_key(key)), "Counts the keys that exist.")
            .with_tips(&[MULTI_SHARD, SUM_REPLIES]),
        define_command("touch key...", -2, READ | FAST | IGNORES_VALUES, INSPECT_ALL_KEYS, |context| count_keys(context, |context, key| context.store.touch_key(key)), "Marks keys as recently accessed.")
            .with_tips(&[MULTI_SHARD, SUM_REPLIES]),
        define_command("type key", 2, READ | FAST | IGNORES_VALUES, INSPECT_KEY, handle_type, "Returns the type of a key's value."),
        define_command("rename key newkey:key", 3, WRITE | CONSTANT_TIME | OVERWRITES_TARGET, RENAME_KEYS, handle_rename, "Renames a key, overwriting the destination."),
        define_command("renamenx key newkey:key", 3, WRITE | FAST | OVERWRITES_TARGET, RENAMENX_KEYS, handle_renamenx, "Renames a key if the destination does not exist."),
        define_command("copy source destination [DB db] [REPLACE]", -3, DENY_OOM | MANUAL_LOCKING | OVERWRITES_TARGET, COPY_KEYS, handle_copy, "Copies a key, optionally to another database."),
        define_command("move key db", 3, WRITE | FAST | MANUAL_LOCKING, READ_WRITE_KEY, handle_move, "Moves a key to another database."),
    ];
    CommandGroup { name: "generic", acl_category: Some("keyspace"), commands }
}

fn handle_del(context: &mut CommandContext) -> CommandResult {
    count_keys(context, delete_key)
}

/// Deletes `key` and publishes the `del` event. Returns true if the key existed.
pub fn delete_key(context: &mut CommandContext, key: HashedKey) -> bool {
    let key_existed = context.store.remove_key(key);
    if key_existed {
        context.notify_keyspace_event(EventClasses::GENERIC, "del", key);
    }
    key_existed
}

fn count_keys(
    context: &mut CommandContext,
    predicate: fn(&mut CommandContext, HashedKey) -> bool,
) -> CommandResult {
    let key_count = context.declared_keys.iter().filter(|&&key| predicate(context, key)).count();
    context.reply.write_count(key_count);
    Ok(())
}

fn handle_type(context: &mut CommandContext) -> CommandResult {
    let key_info = context.store.get_key_info(context.get_key(1));
    context.reply.write_status(key_info.map_or("none", |key_info| key_info.value_type.as_str()));
    Ok(())
}

fn handle_rename(context: &mut CommandContext) -> CommandResult {
    rename_key(context, true)?;
    context.reply.write_ok();
    Ok(())
}

fn handle_renamenx(context: &mut CommandContext) -> CommandResult {
    let is_renamed = rename_key(context, false)?;
    context.reply.write_flag(is_renamed);
    Ok(())
}

fn rename_key(context: &mut CommandContext, should_replace: bool) -> CommandResult<bool> {
    let source_key = context.get_key(1);
    let target_key = context.get_key(2);
    if !context.store.contains_key(source_key) {
        return Err(CommandError::NoSuchKey);
    }
    let old_type = context.get_overwrite_type(target_key);
    let new_type = context.get_overwrite_type(source_key);
    let is_renamed = source_key.bytes() != target_key.bytes()
        && transfer_key(context, source_key, target_key, should_replace, TransferMode::Move)?;
    if is_renamed {
        context.notify_keyspace_event(EventClasses::GENERIC, "rename_from", source_key);
        context.notify_keyspace_event(EventClasses::GENERIC, "rename_to", target_key);
        context.notify_overwrite(target_key, old_type, new_type);
    }
    Ok(is_renamed)
}

/// `COPY source destination [DB index] [REPLACE]`
fn handle_copy(context: &mut CommandContext) -> CommandResult {
    let mut target_database = context.session.database;
    let mut should_replace = false;
    let mut options = OptionParser::new(context.args, 3);
    while let Some(keyword) = options.next_keyword() {
        match keyword.as_bytes() {
            b"REPLACE" => should_replace = true,
            b"DB" => target_database = parse::parse_database_index(options.next_value()?)?,
            _ => return Err(CommandError::Syntax),
        }
    }
    if target_database != 0 {
        context.reject_in_cluster_mode("Copying to another database")?;
    }
    let (source_key, target_key) = lock_source_and_target(context, target_database, 2)?;
    let old_type = context.get_overwrite_type(target_key);
    let new_type = context.get_overwrite_type(source_key);
    let is_copied = transfer_key(context, source_key, target_key, should_replace, TransferMode::Copy)?;
    if is_copied {
        context.server.events.notify_keyspace_event(
            target_database,
            EventClasses::GENERIC,
            "copy_to",
            target_key.bytes(),
        );
        context.notify_overwrite(target_key, old_type, new_type);
    }
    context.reply.write_flag(is_copied);
    Ok(())
}

fn handle_move(context: &mut CommandContext) -> CommandResult {
    context.reject_in_cluster_mode("MOVE")?;
    let target_database = parse::parse_database_index(&context.args[2])?;
    let (source_key, target_key) = lock_source_and_target(context, target_database, 1)?;
    let is_moved = transfer_key(context, source_key, target_key, false, TransferMode::Move)?;
    if is_moved {
        context.notify_keyspace_event(EventClasses::GENERIC, "move_from", source_key);
        context.server.events.notify_keyspace_event(
            target_database,
            EventClasses::GENERIC,
            "move_to",
            target_key.bytes(),
        );
    }
    context.reply.write_flag(is_moved);
    Ok(())
}

/// Locks and returns the source key (argument 1) and the target key (argument `target_index`, in
/// `target_database`).
fn lock_source_and_target<'a>(
    context: &mut CommandContext<'a, '_>,
    target_database: u8,
    target_index: usize,
) -> CommandResult<(HashedKey<'a>, HashedKey<'a>)> {
    let source_key = context.get_key(1);
    let target_key = context.store.hash_key(target_database, context.args.get_argument(target_index));
    if target_database == context.session.database && source_key.bytes() == target_key.bytes() {
        return Err(CommandError::other("source and destination objects are the same"));
    }
    context.store.lock_keys(&[source_key, target_key]);
    Ok((source_key, target_key))
}

#[derive(PartialEq)]
enum TransferMode {
    Copy,
    Move,
}

/// Copies or moves `source_key` to `target_key`. Returns false if `source_key` is missing, or if `target_key`
/// exists and `should_replace` is false.
fn transfer_key(
    context: &mut CommandContext,
    source_key: HashedKey,
    target_key: HashedKey,
    should_replace: bool,
    mode: TransferMode,
) -> CommandResult<bool> {
    let has_conflict = !should_replace && context.store.contains_key(target_key);
    let Some(entry) = context.store.get_owned_entry(source_key)?.filter(|_| !has_conflict) else {
        return Ok(false);
    };
    if mode == TransferMode::Copy {
        context.store.check_reservation(entry.get_memory_bytes())?;
    } else {
        context.store.remove_key(source_key);
    }
    context.store.set_owned_entry(target_key, entry)?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn repeated_keys_count_each_time_they_exist() {
        assert_transcript(
            r#"
            SET a 1         -> OK
            EXISTS a a b    -> 2
            TOUCH a b       -> 1
            TYPE a          -> string
            DEL a a b       -> 1
            TYPE a          -> none
        "#,
        );
    }

    #[test]
    fn rename_preserves_ttl() {
        assert_transcript(
            r#"
            SET a 1 EX 7    -> OK
            SET b 2         -> OK
            RENAMENX a b    -> 0
            RENAME a a      -> OK
            RENAME a b      -> OK
            MGET a b        -> [nil, "1"]
            TTL b           -> 7
            RENAME a b      -> ERR no such key
        "#,
        );
    }

    #[test]
    fn keys_move_and_copy_between_databases() {
        assert_transcript(
            r#"
            SETRANGE a 50000 x    -> 50001
            COPY a a              -> ERR source and destination objects are the same
            COPY a a DB 16        -> ERR DB index is out of range
            COPY a a DB 1         -> 1
            APPEND a y            -> 50002
            MOVE a 1              -> 0
            MOVE a 2              -> 1
            SELECT 1              -> OK
            STRLEN a              -> 50001
            SELECT 2              -> OK
            STRLEN a              -> 50002
        "#,
        );
    }
}
