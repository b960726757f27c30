//! Blocking and non-blocking commands that pop the members with the lowest or highest scores.

use std::ops::Range;

use super::{build_sorted_set_group, write_members};
use crate::command::handlers::collection::edit_collection;
use crate::command::handlers::collection::pop::{
    COUNTED_KEYS, COUNTED_KEYS_AFTER_TIMEOUT, DirectionKeywords, KEYS_BEFORE_TIMEOUT, parse_multi_pop,
    parse_optional_count, pop_from_first_nonempty,
};
use crate::command::handlers::prelude::*;
use crate::resp::ReplyWriter;
use crate::store::types::SequenceEnd::{self, Back, Front};
use crate::store::types::SortedSet;

const DIRECTION_KEYWORDS: DirectionKeywords = ["MIN", "MAX"];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    build_sorted_set_group(vec![
        define_command("zpopmin key [count]", -2, WRITE_AFTER_REPLY | FAST, READ_DELETE_KEY, |context| pop_from_sorted_set(context, Front), "Pops the members with the lowest scores."),
        define_command("zpopmax key [count]", -2, WRITE_AFTER_REPLY | FAST, READ_DELETE_KEY, |context| pop_from_sorted_set(context, Back), "Pops the members with the highest scores."),
        define_command("zmpop numkeys key... <MIN | MAX> [COUNT count]", -4, WRITE_AFTER_REPLY, COUNTED_KEYS, |context| handle_zmpop(context, None), "Pops members from the first non-empty sorted set."),
        define_command("bzpopmin key... timeout:double", -3, WRITE_AFTER_REPLY | FAST | BLOCKING, KEYS_BEFORE_TIMEOUT, |context| pop_member_or_block(context, Front), "Pops the member with the lowest score, blocking until one is available."),
        define_command("bzpopmax key... timeout:double", -3, WRITE_AFTER_REPLY | FAST | BLOCKING, KEYS_BEFORE_TIMEOUT, |context| pop_member_or_block(context, Back), "Pops the member with the highest score, blocking until one is available."),
        define_command("bzmpop timeout:double numkeys key... <MIN | MAX> [COUNT count]", -5, WRITE_AFTER_REPLY | BLOCKING, COUNTED_KEYS_AFTER_TIMEOUT, |context| handle_zmpop(context, Some(1)), "Like ZMPOP, but blocks until a member is available."),
    ])
}

/// Calls `write_reply` with the ranks of up to `pop_count` members, then removes them if the reply fit in
/// memory.
fn pop_members(
    context: &mut CommandContext,
    key: HashedKey,
    end: SequenceEnd,
    pop_count: usize,
    write_reply: impl FnOnce(&mut ReplyWriter, &SortedSet, Range<usize>),
) -> CommandResult {
    let command_name = if end == Front { "zpopmin" } else { "zpopmax" };
    edit_collection::<SortedSet>(context, key, command_name, |set, reply| {
        let rank_range = end.get_nearest_indexes(pop_count, set.len());
        write_reply(reply, set, rank_range.clone());
        if reply.missing_bytes() > 0 {
            return Ok(false);
        }
        set.remove_range(rank_range.clone());
        Ok(!rank_range.is_empty())
    })?;
    context.propagate_with_integers(command_name, key, [pop_count as i64]);
    Ok(())
}

fn write_member_and_score(reply: &mut ReplyWriter, (member, score): (impl AsRef<[u8]>, f64)) {
    reply.write_bulk(member);
    reply.write_double(score);
}

fn pop_from_sorted_set(context: &mut CommandContext, end: SequenceEnd) -> CommandResult {
    let pop_count = parse_optional_count(context.args, CommandError::Syntax)?;
    pop_members(context, context.get_key(1), end, pop_count.unwrap_or(1), |reply, set, rank_range| {
        if pop_count.is_some() {
            return write_members(reply, rank_range.len(), set.iter_range(rank_range, end), true);
        }
        reply.write_array_header(2 * rank_range.len());
        set.iter_range(rank_range, end)
            .for_each(|scored_member| write_member_and_score(reply, scored_member));
    })
}

fn handle_zmpop(context: &mut CommandContext, timeout_index: Option<usize>) -> CommandResult {
    let (end, pop_count) = parse_multi_pop(context.args, timeout_index, DIRECTION_KEYWORDS)?;
    pop_from_first_nonempty::<SortedSet>(context, timeout_index, |context, key| {
        pop_members(context, key, end, pop_count, |reply, set, rank_range| {
            reply.write_array_header(2);
            reply.write_bulk(key.bytes());
            reply.write_array_header(rank_range.len());
            for scored_member in set.iter_range(rank_range, end) {
                reply.write_array_header(2);
                write_member_and_score(reply, scored_member);
            }
        })
    })
}

fn pop_member_or_block(context: &mut CommandContext, end: SequenceEnd) -> CommandResult {
    pop_from_first_nonempty::<SortedSet>(context, Some(context.args.len() - 1), |context, key| {
        pop_members(context, key, end, 1, |reply, set, rank_range| {
            reply.write_array_header(3);
            reply.write_bulk(key.bytes());
            set.iter_range(rank_range, end)
                .for_each(|scored_member| write_member_and_score(reply, scored_member));
        })
    })
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn blocked_client_receives_next_added_member() {
        let mut writer = TestClient::new();
        let mut waiter = TestClient::connect_to(&writer.server);
        waiter.assert_transcript("BZPOPMAX z 0 ->");
        writer.assert_transcript("ZADD z 1 a 2 b -> 2");
        waiter.assert_transcript(
            r#"
                               -> ["z", "b", "2"]
            BZMPOP 0 1 z MIN   -> ["z", [["a", "1"]]]
        "#,
        );
    }

    #[test]
    fn pop_reply_format_depends_on_command_and_protocol() {
        assert_transcript(
            r#"
            ZADD z 1 a 2 b 3 c 4 d 5 e 6 f   -> 6
            ZPOPMAX z 2                      -> ["f", "6", "e", "5"]
            ZMPOP 2 none z MIN               -> ["z", [["a", "1"]]]
            HELLO 3                          -> {...
            ZPOPMIN z                        -> ["b", 2]
            ZPOPMIN z 9                      -> [["c", 3], ["d", 4]]
            ZPOPMIN z                        -> []
            ZMPOP 1 z MAX                    -> nil
        "#,
        );
    }
}
