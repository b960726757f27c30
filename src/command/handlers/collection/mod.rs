//! Helpers shared by the hash, list, set and sorted set commands.

pub mod arguments;
mod operand;
pub mod pop;
pub mod random;
pub mod scan;
mod scratch;
pub mod set_operations;

pub use scratch::ScratchMemory;

use super::prelude::*;
use crate::resp::ReplyWriter;
use crate::store::types::KeyedEncoding;
use crate::store::{CollectionOf, CollectionView, StorableCollection, ValueType};

/// Returns a view of the collection at `key` that does not borrow the store, so that the caller can read
/// other keys or reclaim memory while holding it.
#[inline]
pub fn read_collection<C: StorableCollection>(
    context: &mut CommandContext,
    key: HashedKey,
) -> CommandResult<CollectionView<'static, C>> {
    Ok(context.store.get_collection(key)?.into_owned_view())
}

/// Calls `write_reply` with the collection at the command's first key.
#[inline]
pub fn reply_from_collection<C: StorableCollection>(
    context: &mut CommandContext,
    write_reply: impl FnOnce(&CollectionOf<C>, &mut ReplyWriter),
) -> CommandResult {
    write_reply(&*context.store.get_collection::<C>(context.get_key(1))?, context.reply);
    Ok(())
}

/// Calls `edit` to modify the collection at `key` and write the reply. `edit` returns true if it changed the
/// collection, and must leave it unchanged on error. A change publishes the keyspace event `event_name`.
#[inline]
pub fn edit_collection<C: StorableCollection>(
    context: &mut CommandContext,
    key: HashedKey,
    event_name: &str,
    edit: impl FnOnce(&mut CollectionOf<C>, &mut ReplyWriter) -> CommandResult<bool>,
) -> CommandResult {
    let (has_changed, is_empty) = context.store.edit_collection::<C, _, _>(key, |collection| {
        edit(collection, context.reply).map(|has_changed| ((has_changed, collection.is_empty()), has_changed))
    })?;
    if has_changed {
        context.notify_keyspace_event(get_event_class(C::VALUE_TYPE), event_name, key);
        if is_empty {
            context.notify_keyspace_event(EventClasses::GENERIC, "del", key);
        }
    }
    Ok(())
}

/// Calls `edit` with each argument after the key, and replies with the number of calls that returned true.
#[inline]
pub fn edit_per_argument<C: StorableCollection<Encoding: KeyedEncoding>>(
    context: &mut CommandContext,
    event_name: &str,
    edit: impl Fn(&mut CollectionOf<C>, &[u8]) -> bool,
) -> CommandResult {
    let arguments = context.args.skip(2);
    edit_collection::<C>(context, context.get_key(1), event_name, |collection, reply| {
        collection.prefetch_elements(arguments.iter());
        let change_count = arguments.iter().filter(|argument| edit(collection, argument)).count();
        reply.write_count(change_count);
        Ok(change_count > 0)
    })
}

/// Overwrites `key` with `result`, or deletes `key` if `result` is empty. Replies with the result's length.
pub fn store_result<C: StorableCollection>(
    context: &mut CommandContext,
    key: HashedKey,
    event_name: &str,
    result: CollectionOf<'static, C>,
) -> CommandResult {
    context.reply.write_count(result.len());
    if result.is_empty() {
        super::key::delete_key(context, key);
    } else {
        let old_type = context.get_overwrite_type(key);
        context.store.set_collection::<C>(key, result)?;
        context.notify_overwrite(key, old_type, Some(C::VALUE_TYPE));
        context.notify_keyspace_event(get_event_class(C::VALUE_TYPE), event_name, key);
    }
    Ok(())
}

pub fn reply_with_length<C: StorableCollection>(context: &mut CommandContext) -> CommandResult {
    reply_from_collection::<C>(context, |collection, reply| reply.write_count(collection.len()))
}

/// Writes the header of an array of pairs, which is flat in RESP2. Start each pair with
/// [`write_pair_header`].
pub fn write_pairs_header(reply: &mut ReplyWriter, pair_count: usize) {
    reply.write_array_header(if reply.is_resp3() { pair_count } else { 2 * pair_count });
}

#[inline]
pub fn write_pair_header(reply: &mut ReplyWriter) {
    if reply.is_resp3() {
        reply.write_array_header(2);
    }
}

#[inline]
fn get_event_class(value_type: ValueType) -> EventClasses {
    match value_type {
        ValueType::String => EventClasses::STRING,
        ValueType::List => EventClasses::LIST,
        ValueType::Set => EventClasses::SET,
        ValueType::SortedSet => EventClasses::ZSET,
        ValueType::Hash => EventClasses::HASH,
        ValueType::Stream => EventClasses::STREAM,
    }
}

#[cfg(test)]
mod tests {
    use crate::command::testing::TestClient;

    #[test]
    fn only_changes_publish_events_and_empty_collection_is_deleted() {
        let mut client = TestClient::with_settings(&[("notify-keyspace-events", "KA")]);
        let mut listener = TestClient::connect_to(&client.server);
        listener.run_command(&["SUBSCRIBE", "__keyspace@0__:k"]);
        client.assert_transcript(
            "
            SADD k a               -> 1
            SADD k a               -> 0
            SREM k a               -> 1
            ZADD z 1 a             -> 1
            ZUNIONSTORE k 1 z      -> 1
            ZINTERSTORE k 1 none   -> 0
        ",
        );
        let events = ["sadd", "srem", "del", "zunionstore", "del"];
        let messages = events.map(|event_name| format!(r#"["message", "__keyspace@0__:k", "{event_name}"]"#));
        listener.assert_transcript(&format!("-> {}", messages.join(" ")));
    }
}
