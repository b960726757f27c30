//! Sorted set commands that operate on individual members.

mod bounds;
pub mod pop;
pub mod range;
pub mod set_operations;

use super::collection::random::reply_with_random_elements;
use super::collection::scan::reply_with_scan_page;
use super::collection::{
    edit_collection, edit_per_argument, reply_from_collection, reply_with_length, write_pair_header,
    write_pairs_header,
};
use super::prelude::*;
use crate::resp::{Args, ReplyWriter};
use crate::store::types::SequenceEnd::{self, Back, Front};
use crate::store::types::SortedSet;
use crate::util::number::{format_double, parse_float};

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("zadd key [NX | XX] [GT | LT] [CH] [INCR] <score member>...", -4, DENY_OOM | FAST | VERBATIM, WRITE_KEY, |context| handle_zadd(context, false), "Adds members, or changes their scores."),
        define_command("zincrby key increment:double member", 4, DENY_OOM | FAST | VERBATIM, READ_WRITE_KEY, |context| handle_zadd(context, true), "Increments a member's score."),
        define_command("zrem key member...", -3, WRITE | FAST | VERBATIM, DELETE_KEY, handle_zrem, "Removes members."),
        define_command("zcard key", 2, READ | FAST, INSPECT_KEY, reply_with_length::<SortedSet>, "Counts the members."),
        define_command("zscore key member", 3, READ | FAST, READ_KEY, reply_with_scores, "Returns a member's score."),
        define_command("zmscore key member...", -3, READ | FAST, READ_KEY, handle_zmscore, "Returns the scores of several members."),
        define_command("zrank key member [WITHSCORE]", -3, READ | FAST, READ_KEY, |context| handle_zrank(context, Front), "Returns a member's rank, from the lowest score."),
        define_command("zrevrank key member [WITHSCORE]", -3, READ | FAST, READ_KEY, |context| handle_zrank(context, Back), "Returns a member's rank, from the highest score."),
        define_command("zrandmember key [count [WITHSCORES]]", -2, READ, READ_KEY, handle_zrandmember, "Returns random members.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("zscan key cursor [MATCH pattern] [COUNT count]", -3, READ, READ_KEY, handle_zscan, "Returns a page of members and the next cursor.")
            .with_tips(&[NONDETERMINISTIC]),
    ];
    build_sorted_set_group(commands)
}

fn build_sorted_set_group(commands: Vec<crate::command::CommandSpec>) -> CommandGroup {
    CommandGroup { name: "sorted-set", acl_category: Some("sortedset"), commands }
}

/// Writes `members` as an array. `member_count` must equal the iterator's length.
#[inline]
fn write_members(
    reply: &mut ReplyWriter,
    member_count: usize,
    members: impl Iterator<Item = (impl AsRef<[u8]>, f64)>,
    with_scores: bool,
) {
    if with_scores {
        write_pairs_header(reply, member_count);
        members.for_each(|(member, score)| {
            write_pair_header(reply);
            reply.write_bulk(member);
            reply.write_double(score);
        });
    } else {
        reply.write_array_header(member_count);
        members.for_each(|(member, _)| reply.write_bulk(member));
    }
}

#[derive(Default, PartialEq)]
pub struct ZaddOptions {
    pub requires_absent: bool,
    pub requires_existing: bool,
    requires_greater: bool,
    requires_less: bool,
    pub counts_changes: bool,
    is_increment: bool,
}

impl ZaddOptions {
    /// Parses the leading options, and returns them with the remaining score and member arguments.
    #[inline]
    fn parse(mut arguments: Args, is_increment: bool) -> CommandResult<(Self, Args)> {
        let mut options = Self { is_increment, ..Self::default() };
        while let Some(argument) =
            arguments.get(0).filter(|argument| argument.first().is_some_and(u8::is_ascii_alphabetic))
        {
            match OptionKeyword::new(argument).as_bytes() {
                b"NX" => options.requires_absent = true,
                b"XX" => options.requires_existing = true,
                b"GT" => options.requires_greater = true,
                b"LT" => options.requires_less = true,
                b"CH" => options.counts_changes = true,
                b"INCR" => options.is_increment = true,
                _ => break,
            }
            arguments = arguments.skip(1);
        }
        if arguments.is_empty() || !arguments.len().is_multiple_of(2) {
            Err(CommandError::Syntax)
        } else if options.requires_absent && options.requires_existing {
            Err(CommandError::other("XX and NX options at the same time are not compatible"))
        } else if u8::from(options.requires_absent)
            + u8::from(options.requires_greater)
            + u8::from(options.requires_less)
            > 1
        {
            Err(CommandError::other("GT, LT, and/or NX options at the same time are not compatible"))
        } else if options.is_increment && arguments.len() > 2 {
            Err(CommandError::other("INCR option supports a single increment-element pair"))
        } else {
            Ok((options, arguments))
        }
    }

    /// Returns the member's new score, or `None` if NX, XX, GT or LT prevents the update.
    fn compute_new_score(&self, old_score: Option<f64>, input_score: f64) -> CommandResult<Option<f64>> {
        let Some(old_score) = old_score else { return Ok((!self.requires_existing).then_some(input_score)) };
        let new_score = if self.is_increment { old_score + input_score } else { input_score };
        if new_score.is_nan() && !self.requires_absent {
            return Err(CommandError::other("resulting score is not a number (NaN)"));
        }
        let is_forbidden = self.requires_absent
            || self.requires_greater && new_score <= old_score
            || self.requires_less && new_score >= old_score;
        Ok((!is_forbidden).then_some(new_score))
    }
}

/// `ZADD key [NX | XX] [GT | LT] [CH] [INCR] score member [score member]...`, and ZINCRBY if `is_increment`.
#[inline]
fn handle_zadd(context: &mut CommandContext, is_increment: bool) -> CommandResult {
    let (options, arguments) = ZaddOptions::parse(context.args.skip(2), is_increment)?;
    let scored_members = arguments
        .iter_pairs()
        .map(|(score, member)| Ok((parse_float(score).ok_or(CommandError::NotFloat)?, member)));
    add_members(context, options, arguments.iter_pairs().map(|(_, member)| member), scored_members)
}

/// Applies ZADD to the command's key. `scored_members` parses the score of each of `members`; if any is invalid,
/// nothing is added.
#[inline]
pub fn add_members<'a>(
    context: &mut CommandContext,
    options: ZaddOptions,
    members: impl ExactSizeIterator<Item = &'a [u8]>,
    scored_members: impl Iterator<Item = CommandResult<(f64, &'a [u8])>> + Clone,
) -> CommandResult {
    scored_members.clone().try_for_each(|pair| pair.map(drop))?;
    let has_no_options = options == ZaddOptions::default();
    edit_collection::<SortedSet>(
        context,
        context.get_key(1),
        if options.is_increment { "zincr" } else { "zadd" },
        |set, reply| {
            set.prefetch_elements(members);
            let mut added_count = 0;
            let mut changed_count = 0;
            let mut last_score = None;
            for (input_score, member) in scored_members.flatten() {
                last_score = if has_no_options {
                    Some(input_score)
                } else {
                    options.compute_new_score(set.get_score(member), input_score)?
                };
                if let Some(score) = last_score {
                    let old_score = set.insert(member, score);
                    added_count += usize::from(old_score.is_none());
                    changed_count += usize::from(old_score != last_score);
                }
            }
            if options.is_increment {
                write_score(reply, last_score);
            } else {
                reply.write_count(if options.counts_changes { changed_count } else { added_count });
            }
            Ok(changed_count > 0)
        },
    )
}

fn handle_zrem(context: &mut CommandContext) -> CommandResult {
    edit_per_argument::<SortedSet>(context, "zrem", |set, member| set.remove(member))
}

fn write_score(reply: &mut ReplyWriter, score: Option<f64>) {
    match score {
        Some(score) => reply.write_double(score),
        None => reply.write_null(),
    }
}

fn reply_with_scores(context: &mut CommandContext) -> CommandResult {
    let members = context.args.skip(2);
    reply_from_collection::<SortedSet>(context, |set, reply| {
        set.prefetch_elements(members.iter());
        members.iter().for_each(|member| write_score(reply, set.get_score(member)))
    })
}

fn handle_zmscore(context: &mut CommandContext) -> CommandResult {
    context.reply.write_array_header(context.args.len() - 2);
    reply_with_scores(context)
}

fn handle_zrank(context: &mut CommandContext, end: SequenceEnd) -> CommandResult {
    let with_score = match context.args.len() {
        3 => false,
        4 if context.args[3].eq_ignore_ascii_case(b"WITHSCORE") => true,
        4 => return Err(CommandError::Syntax),
        _ => return Err(CommandError::WrongArity(context.command.name)),
    };
    let member = context.args.get_argument(2);
    reply_from_collection::<SortedSet>(context, |set, reply| {
        let orient_rank = |(rank, score)| (if end == Front { rank } else { set.len() - 1 - rank }, score);
        match (set.get_rank(member).map(orient_rank), with_score) {
            (None, false) => reply.write_null(),
            (None, true) => reply.write_null_array(),
            (Some((rank, _)), false) => reply.write_count(rank),
            (Some((rank, score)), true) => {
                reply.write_array_header(2);
                reply.write_count(rank);
                reply.write_double(score);
            }
        }
    })
}

fn handle_zrandmember(context: &mut CommandContext) -> CommandResult {
    reply_with_random_elements::<SortedSet>(
        context,
        Some("WITHSCORES"),
        |(member, score), with_score, reply| {
            reply.write_bulk(member);
            if with_score {
                reply.write_double(score);
            }
        },
    )
}

fn handle_zscan(context: &mut CommandContext) -> CommandResult {
    reply_with_scan_page::<SortedSet>(context, |(member, score), _, reply| {
        reply.write_bulk(member);
        reply.write_bulk(&*format_double(score));
    })
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn zadd_applies_options() {
        assert_transcript(
            r#"
            ZADD z XX 1 a             -> 0
            EXISTS z                  -> 0
            ZADD z 1 a 2 b            -> 2
            ZADD z NX 9 a 3 c         -> 1
            ZADD z GT CH 0 a 5 b 4 d  -> 2
            ZADD z LT INCR 1 a        -> nil
            ZINCRBY z 0.5 a           -> "1.5"
            ZMSCORE z a b none        -> ["1.5", "5", nil]
            ZADD z NX GT 1 a          -> ERR GT, LT, and/or NX options at the same time are not compatible
            ZADD z INCR 1 a 1 b       -> ERR INCR option supports a single increment-element pair
        "#,
        );
    }

    #[test]
    fn invalid_score_leaves_set_unchanged() {
        assert_transcript(
            r#"
            ZADD z inf a          -> 1
            ZADD z 1 b nan c      -> ERR value is not a valid float
            ZINCRBY z -inf a      -> ERR resulting score is not a number (NaN)
            ZSCAN z 0             -> ["0", ["a", "inf"]]
        "#,
        );
    }

    #[test]
    fn equal_scores_rank_by_member() {
        assert_transcript(
            r#"
            ZADD z 1 b 1 a 0 c            -> 3
            ZRANK z b                     -> 2
            ZREVRANK z c WITHSCORE        -> [2, "0"]
            ZRANK z none                  -> nil
            ZREM z a c none               -> 2
            HELLO 3                       -> {...
            ZRANDMEMBER z 1 WITHSCORES    -> [["b", 1]]
        "#,
        );
    }
}
