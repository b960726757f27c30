//! Commands that read, count, copy and remove ranges of a sorted set.

use std::borrow::Cow;
use std::ops::Range;

use super::bounds::MemberRange;
use super::bounds::RangeType::{self, Lex, Rank, Score};
use super::{build_sorted_set_group, write_members};
use crate::command::handlers::collection::arguments::{apply_limit, reverse_range};
use crate::command::handlers::collection::{
    ScratchMemory, edit_collection, read_collection, reply_from_collection, store_result,
};
use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::types::SequenceEnd::{self, Back, Front};
use crate::store::types::SortedSet;

const ZRANGESTORE_KEYS: &[KeySpec] = &[KeyUsage::Overwrite.with_index(1), KeyUsage::Read.with_index(2)];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    build_sorted_set_group(vec![
        define_command("zrange key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES]", -4, READ, READ_KEY, |context| handle_zrange(context, None), "Returns a range of members by rank, score or lexicographic order."),
        define_command("zrevrange key start:integer stop:integer [WITHSCORES]", -4, READ, READ_KEY, |context| handle_zrange(context, Some((Rank, Back))), "Returns a range of ranks, highest first."),
        define_command("zrangebyscore key min:double max:double [WITHSCORES] [LIMIT offset count]", -4, READ, READ_KEY, |context| handle_zrange(context, Some((Score, Front))), "Returns a range of scores."),
        define_command("zrevrangebyscore key max:double min:double [WITHSCORES] [LIMIT offset count]", -4, READ, READ_KEY, |context| handle_zrange(context, Some((Score, Back))), "Returns a range of scores, highest first."),
        define_command("zrangebylex key min max [LIMIT offset count]", -4, READ, READ_KEY, |context| handle_zrange(context, Some((Lex, Front))), "Returns a lexicographic range of members."),
        define_command("zrevrangebylex key max min [LIMIT offset count]", -4, READ, READ_KEY, |context| handle_zrange(context, Some((Lex, Back))), "Returns a lexicographic range of members, in descending order."),
        define_command("zrangestore destination source min max [BYSCORE | BYLEX] [REV] [LIMIT offset count]", -5, DENY_OOM | OVERWRITES_TARGET, ZRANGESTORE_KEYS, handle_zrangestore, "Stores a range of members."),
        define_command("zcount key min:double max:double", 4, READ | FAST, READ_KEY, |context| count_members_in_range(context, Score), "Counts the members in a range of scores."),
        define_command("zlexcount key min max", 4, READ | FAST, READ_KEY, |context| count_members_in_range(context, Lex), "Counts the members in a lexicographic range."),
        define_command("zremrangebyrank key start:integer stop:integer", 4, WRITE, DELETE_KEY, |context| remove_members_in_range(context, Rank), "Removes a range of ranks."),
        define_command("zremrangebyscore key min:double max:double", 4, WRITE, DELETE_KEY, |context| remove_members_in_range(context, Score), "Removes a range of scores."),
        define_command("zremrangebylex key min max", 4, WRITE, DELETE_KEY, |context| remove_members_in_range(context, Lex), "Removes a lexicographic range of members."),
    ])
}

struct RangeQuery<'a> {
    bounds: MemberRange<'a>,
    direction: SequenceEnd,
    limit_offset: i64,
    limit_count: i64,
    returns_scores: bool,
}

impl<'a> RangeQuery<'a> {
    /// Parses `start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES]`. `fixed_mode` is the
    /// range type and direction that a command such as ZREVRANGEBYSCORE implies.
    #[inline]
    fn parse(
        arguments: Args<'a>,
        fixed_mode: Option<(RangeType, SequenceEnd)>,
        is_store: bool,
    ) -> CommandResult<Self> {
        let (mut range_type, mut direction) = fixed_mode.unzip();
        let mut options = OptionParser::new(arguments, 2);
        let mut limit_offset = 0;
        let mut limit_count = -1;
        let mut returns_scores = false;
        while let Some(keyword) = options.next_keyword() {
            match keyword.as_bytes() {
                b"WITHSCORES" if !is_store => returns_scores = true,
                b"LIMIT" if options.get_remaining_args().len() >= 2 => {
                    limit_offset = options.parse_i64()?;
                    limit_count = options.parse_i64()?;
                }
                b"REV" if direction.is_none() => direction = Some(Back),
                b"BYSCORE" if range_type.is_none() => range_type = Some(Score),
                b"BYLEX" if range_type.is_none() => range_type = Some(Lex),
                _ => return Err(CommandError::Syntax),
            }
        }
        let range_type = range_type.unwrap_or(Rank);
        let direction = direction.unwrap_or(Front);
        if range_type == Rank && limit_count != -1 {
            return Err(CommandError::other(
                "syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
            ));
        }
        if range_type == Lex && returns_scores {
            return Err(CommandError::other(
                "syntax error, WITHSCORES not supported in combination with BYLEX",
            ));
        }
        let lower_index = usize::from(direction == Back && range_type != Rank);
        let bounds = MemberRange::parse(
            range_type,
            arguments.get_argument(lower_index),
            arguments.get_argument(1 - lower_index),
        )?;
        Ok(Self { bounds, direction, limit_offset, limit_count, returns_scores })
    }

    #[inline]
    fn resolve_ranks(&self, set: &SortedSet) -> Range<usize> {
        let orient_ranks = |rank_range| {
            if self.direction == Back { reverse_range(rank_range, set.len()) } else { rank_range }
        };
        let rank_range = self.bounds.resolve_ranks(set);
        orient_ranks(match self.bounds {
            MemberRange::Ranks(_) => rank_range,
            _ => apply_limit(
                orient_ranks(rank_range),
                usize::try_from(self.limit_offset).unwrap_or(usize::MAX),
                self.limit_count,
            ),
        })
    }
}

fn handle_zrange(
    context: &mut CommandContext,
    fixed_mode: Option<(RangeType, SequenceEnd)>,
) -> CommandResult {
    let query = RangeQuery::parse(context.args.skip(2), fixed_mode, false)?;
    reply_from_collection::<SortedSet>(context, |set, reply| {
        let rank_range = query.resolve_ranks(set);
        write_members(
            reply,
            rank_range.len(),
            set.iter_range(rank_range, query.direction),
            query.returns_scores,
        );
    })
}

fn handle_zrangestore(context: &mut CommandContext) -> CommandResult {
    let query = RangeQuery::parse(context.args.skip(3), None, true)?;
    let source_set = read_collection::<SortedSet>(context, context.declared_keys[1])?;
    let rank_range = query.resolve_ranks(&source_set);
    let mut members_bytes = rank_range.len() * size_of::<(Cow<[u8]>, f64)>();
    let mut members_scratch = ScratchMemory::with_bytes(context.store, members_bytes)?;
    let mut members = Vec::with_capacity(rank_range.len());
    for (member, score) in source_set.iter_range(rank_range, Front) {
        if let Cow::Owned(decompressed_member) = &member {
            members_bytes += decompressed_member.capacity();
            members_scratch.reserve_bytes(context.store, members_bytes)?;
        }
        members.push((member, score));
    }
    ScratchMemory::reserve_for_members(context.store, members.iter().map(|(member, _)| member.len()))?;
    store_result::<SortedSet>(
        context,
        context.declared_keys[0],
        "zrangestore",
        SortedSet::from_sorted(&members),
    )
}

fn count_members_in_range(context: &mut CommandContext, range_type: RangeType) -> CommandResult {
    let bounds = MemberRange::parse(range_type, context.args.get_argument(2), context.args.get_argument(3))?;
    reply_from_collection::<SortedSet>(context, |set, reply| {
        reply.write_count(bounds.resolve_ranks(set).len())
    })
}

fn remove_members_in_range(context: &mut CommandContext, range_type: RangeType) -> CommandResult {
    let bounds = MemberRange::parse(range_type, context.args.get_argument(2), context.args.get_argument(3))?;
    let key = context.get_key(1);
    let mut rank_range = 0..0;
    edit_collection::<SortedSet>(context, key, context.command.name, |set, reply| {
        rank_range = bounds.resolve_ranks(set);
        reply.write_count(rank_range.len());
        set.remove_range(rank_range.clone());
        Ok(!rank_range.is_empty())
    })?;
    // With unequal scores, a lexicographic range depends on the set's encoding, which may differ on a replica.
    context.propagate_with_integers(
        "zremrangebyrank",
        key,
        [rank_range.start as i64, rank_range.end as i64 - 1],
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn rank_and_score_ranges_support_both_directions() {
        assert_transcript(
            r#"
            ZADD z 1 a 2 b 3 c 4 d                     -> 4
            ZRANGE z 1 -2 WITHSCORES                   -> ["b", "2", "c", "3"]
            ZREVRANGE z 0 1                            -> ["d", "c"]
            ZRANGEBYSCORE z (1 3                       -> ["b", "c"]
            ZRANGE z +inf (1 BYSCORE REV LIMIT 1 5     -> ["c", "b"]
            ZRANGEBYSCORE z 1 4 LIMIT -1 1             -> []
            ZCOUNT z 3 2                               -> 0
            ZCOUNT z 1 x                               -> ERR min or max is not a float
            ZRANGE z 0 1 LIMIT 0 1                     -> ERR syntax error, LIMIT is only supported...
            ZRANGESTORE top z 0 1 REV                  -> 2
            ZREMRANGEBYSCORE z -inf (3                 -> 2
            ZREMRANGEBYRANK z 0 -1                     -> 2
            HELLO 3                                    -> {...
            ZRANGE top 0 -1 WITHSCORES                 -> [["c", 3], ["d", 4]]
            DBSIZE                                     -> 1
        "#,
        );
    }

    #[test]
    fn lex_ranges_order_members_with_equal_scores() {
        assert_transcript(
            r#"
            ZADD z 0 a 0 b 0 c         -> 3
            ZRANGEBYLEX z (a +         -> ["b", "c"]
            ZREVRANGEBYLEX z [b -      -> ["b", "a"]
            ZLEXCOUNT z + -            -> 0
            ZLEXCOUNT z a b            -> ERR min or max not valid string range item
            ZREMRANGEBYLEX z [a (c     -> 2
        "#,
        );
    }
}
