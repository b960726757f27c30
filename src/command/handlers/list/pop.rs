//! Blocking and non-blocking commands that pop or move list elements.

use super::get_push_event_name;
use crate::command::handlers::collection::edit_collection;
use crate::command::handlers::collection::pop::{
    COUNTED_KEYS, COUNTED_KEYS_AFTER_TIMEOUT, DirectionKeywords, KEYS_BEFORE_TIMEOUT, parse_direction,
    parse_multi_pop, parse_optional_count, pop_from_first_nonempty,
};
use crate::command::handlers::prelude::*;
use crate::resp::ReplyWriter;
use crate::store::ValueType;
use crate::store::types::List;
use crate::store::types::SequenceEnd::{self, Back, Front};

const DIRECTION_KEYWORDS: DirectionKeywords = ["LEFT", "RIGHT"];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("lpop key [count]", -2, WRITE_AFTER_REPLY | FAST, READ_DELETE_KEY, |context| pop_from_list(context, Front), "Pops elements from the front."),
        define_command("rpop key [count]", -2, WRITE_AFTER_REPLY | FAST, READ_DELETE_KEY, |context| pop_from_list(context, Back), "Pops elements from the back."),
        define_command("lmpop numkeys key... <LEFT | RIGHT> [COUNT count]", -4, WRITE_AFTER_REPLY, COUNTED_KEYS, |context| handle_lmpop(context, None), "Pops elements from the first non-empty list."),
        define_command("lmove source destination <LEFT | RIGHT> <LEFT | RIGHT>", 5, DENY_OOM, SOURCE_AND_TARGET_KEYS, |context| handle_lmove(context, parse_move_directions(context)?), "Moves an element from one list to another."),
        define_command("rpoplpush source destination", 3, DENY_OOM, SOURCE_AND_TARGET_KEYS, |context| handle_lmove(context, (Back, Front)), "Moves the last element of one list to the front of another."),
        define_command("blpop key... timeout:double", -3, WRITE_AFTER_REPLY | BLOCKING, KEYS_BEFORE_TIMEOUT, |context| pop_element_or_block(context, Front), "Pops the first element, blocking until one is available."),
        define_command("brpop key... timeout:double", -3, WRITE_AFTER_REPLY | BLOCKING, KEYS_BEFORE_TIMEOUT, |context| pop_element_or_block(context, Back), "Pops the last element, blocking until one is available."),
        define_command("blmpop timeout:double numkeys key... <LEFT | RIGHT> [COUNT count]", -5, WRITE_AFTER_REPLY | BLOCKING, COUNTED_KEYS_AFTER_TIMEOUT, |context| handle_lmpop(context, Some(1)), "Like LMPOP, but blocks until an element is available."),
        define_command("blmove source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout:double", 6, DENY_OOM | BLOCKING, SOURCE_AND_TARGET_KEYS, |context| handle_blmove(context, parse_move_directions(context)?), "Like LMOVE, but blocks until an element is available."),
        define_command("brpoplpush source destination timeout:double", 4, DENY_OOM | BLOCKING, SOURCE_AND_TARGET_KEYS, |context| handle_blmove(context, (Back, Front)), "Like RPOPLPUSH, but blocks until an element is available."),
    ];
    CommandGroup { name: "list", acl_category: Some("list"), commands }
}

fn get_pop_event_name(end: SequenceEnd) -> &'static str {
    if end == Front { "lpop" } else { "rpop" }
}

fn pop_from_list(context: &mut CommandContext, end: SequenceEnd) -> CommandResult {
    match parse_optional_count(context.args, CommandError::WrongArity(context.command.name))? {
        None => pop_element(context, context.get_key(1), end),
        Some(pop_count) => pop_elements(context, context.get_key(1), end, pop_count),
    }
}

fn pop_element(context: &mut CommandContext, key: HashedKey, end: SequenceEnd) -> CommandResult {
    edit_collection::<List>(context, key, get_pop_event_name(end), |list, reply| {
        if list.is_empty() {
            reply.write_null();
        }
        Ok(list.pop_if(end, |element| {
            reply.write_bulk(element);
            reply.missing_bytes() == 0
        }))
    })?;
    context.propagate(get_pop_event_name(end), key, []);
    Ok(())
}

fn pop_elements(
    context: &mut CommandContext,
    key: HashedKey,
    end: SequenceEnd,
    pop_count: usize,
) -> CommandResult {
    edit_collection::<List>(context, key, get_pop_event_name(end), |list, reply| {
        let popped_range = end.get_nearest_indexes(pop_count, list.len());
        if list.is_empty() {
            reply.write_null_array()
        } else {
            reply.write_array_header(popped_range.len())
        }
        list.iter_range(popped_range.clone(), end).for_each(|element| reply.write_bulk(element));
        let should_remove = reply.missing_bytes() == 0 && !popped_range.is_empty();
        if should_remove {
            list.trim_elements(end, popped_range.len());
        }
        Ok(should_remove)
    })?;
    context.propagate_with_integers(get_pop_event_name(end), key, [pop_count as i64]);
    Ok(())
}

fn handle_lmpop(context: &mut CommandContext, timeout_index: Option<usize>) -> CommandResult {
    let (end, pop_count) = parse_multi_pop(context.args, timeout_index, DIRECTION_KEYWORDS)?;
    pop_from_first_nonempty::<List>(context, timeout_index, |context, key| {
        context.reply.write_array_header(2);
        context.reply.write_bulk(key.bytes());
        pop_elements(context, key, end, pop_count)
    })
}

fn pop_element_or_block(context: &mut CommandContext, end: SequenceEnd) -> CommandResult {
    pop_from_first_nonempty::<List>(context, Some(context.args.len() - 1), |context, key| {
        context.reply.write_array_header(2);
        context.reply.write_bulk(key.bytes());
        pop_element(context, key, end)
    })
}

fn parse_move_directions(context: &CommandContext) -> CommandResult<(SequenceEnd, SequenceEnd)> {
    Ok((
        parse_direction(&context.args[3], DIRECTION_KEYWORDS)?,
        parse_direction(&context.args[4], DIRECTION_KEYWORDS)?,
    ))
}

fn handle_lmove(context: &mut CommandContext, ends: (SequenceEnd, SequenceEnd)) -> CommandResult {
    if !try_move_element(context, ends)? {
        context.reply.write_null();
    }
    Ok(())
}

fn handle_blmove(context: &mut CommandContext, ends: (SequenceEnd, SequenceEnd)) -> CommandResult {
    let timeout = context.parse_timeout(context.args.len() - 1)?;
    if try_move_element(context, ends)? {
        return Ok(());
    }
    let write_timeout_reply =
        if context.is_nested { ReplyWriter::write_null } else { ReplyWriter::write_null_array };
    context.block_on_keys(&context.declared_keys[..1], ValueType::List, timeout, write_timeout_reply)
}

/// Moves one element, or returns false if the source is empty. Pushes before it pops, because only the push
/// can fail, and so that rotating a one-element list does not delete its key.
fn try_move_element(
    context: &mut CommandContext,
    (source_end, target_end): (SequenceEnd, SequenceEnd),
) -> CommandResult<bool> {
    let source_key = context.declared_keys[0];
    let target_key = context.declared_keys[1];
    let list = context.store.get_collection::<List>(source_key)?;
    let end_indexes = source_end.get_nearest_indexes(1, list.len());
    let Some(element_len) =
        list.iter_stored_range(end_indexes.clone(), source_end).next().map(|element| element.len())
    else {
        return Ok(false);
    };
    // Three copies of the element: the local one, the target list's and the reply's.
    context.store.check_reservation(3 * element_len)?;
    let list = context.store.get_collection::<List>(source_key)?;
    let element = list.iter_range(end_indexes, source_end).next().map_or_default(Vec::from);
    edit_collection::<List>(context, target_key, get_push_event_name(target_end), |list, _| {
        list.push(target_end, &element);
        Ok(true)
    })?;
    context.propagate(get_push_event_name(target_end), target_key, [&element[..]]);
    pop_element(context, source_key, source_end).map(|()| true)
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn count_argument_changes_reply_to_array() {
        assert_transcript(
            r#"
            RPUSH l a b c d e              -> 5
            LPOP l                         -> "a"
            LPOP l 0                       -> []
            RPOP l 2                       -> ["e", "d"]
            LPOP l -1                      -> ERR value is out of range, must be positive
            LMPOP 2 none l LEFT COUNT 9    -> ["l", ["b", "c"]]
            LMPOP 1 l LEFT                 -> nil
            LMPOP 2 l LEFT                 -> ERR syntax error
            RPOP l 2                       -> nil
        "#,
        );
    }

    #[test]
    fn blocked_clients_are_served_in_fifo_order() {
        let mut pusher = TestClient::new();
        let [mut first_client, mut second_client, mut third_client] =
            [(); 3].map(|()| TestClient::connect_to(&pusher.server));
        first_client.assert_transcript("BLPOP other l 0 ->");
        second_client.assert_transcript("BLMOVE l next RIGHT LEFT 0 ->");
        third_client.assert_transcript("BLMPOP 0 1 next LEFT COUNT 5 ->");
        pusher.assert_transcript("RPUSH l a b c -> 3");
        first_client.assert_transcript(r#"-> ["l", "a"]"#);
        second_client.assert_transcript(r#"-> "c""#);
        third_client.assert_transcript(r#"-> ["next", ["c"]]"#);
        pusher.assert_transcript(
            r#"
            BRPOP l -1   -> ERR timeout is negative
            BRPOP l 1    -> ["l", "b"]
        "#,
        );
    }

    #[test]
    fn lmove_preserves_element_and_ttl() {
        assert_transcript(
            r#"
            RPUSH l a                -> 1
            EXPIRE l 9               -> 1
            SET text t               -> OK
            RPOPLPUSH l text         -> WRONGTYPE...
            LMOVE l l LEFT RIGHT     -> "a"
            TTL l                    -> 9
            RPOPLPUSH l other        -> "a"
            RPOPLPUSH l text         -> nil
            LRANGE other 0 -1        -> ["a"]
        "#,
        );
    }
}
