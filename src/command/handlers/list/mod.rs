//! List commands that insert, read and modify elements. The pop and move commands are in [`pop`].

pub mod pop;

use super::collection::arguments::{
    IndexRange, normalize_index, parse_count_at_least, parse_signed_count, treat_zero_as_unlimited,
};
use super::collection::pop::parse_direction;
use super::collection::{edit_collection, reply_from_collection, reply_with_length};
use super::prelude::*;
use crate::store::types::List;
use crate::store::types::SequenceEnd::{self, Back, Front};

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("lpush key element...", -3, DENY_OOM | FAST | VERBATIM, INSERT_KEY, |context| push_elements(context, Front, true), "Adds elements at the front."),
        define_command("rpush key element...", -3, DENY_OOM | FAST | VERBATIM, INSERT_KEY, |context| push_elements(context, Back, true), "Adds elements at the back."),
        define_command("lpushx key element...", -3, DENY_OOM | FAST | VERBATIM, INSERT_KEY, |context| push_elements(context, Front, false), "Adds elements at the front of a list that exists."),
        define_command("rpushx key element...", -3, DENY_OOM | FAST | VERBATIM, INSERT_KEY, |context| push_elements(context, Back, false), "Adds elements at the back of a list that exists."),
        define_command("linsert key <BEFORE | AFTER> pivot element", 5, DENY_OOM | VERBATIM, INSERT_KEY, handle_linsert, "Inserts an element before or after a pivot element."),
        define_command("lset key index element", 4, DENY_OOM | VERBATIM, WRITE_KEY, handle_lset, "Replaces the element at an index."),
        define_command("lrem key count element", 4, WRITE | VERBATIM, DELETE_KEY, handle_lrem, "Removes occurrences of an element."),
        define_command("ltrim key start:integer stop:integer", 4, WRITE | VERBATIM, DELETE_KEY, handle_ltrim, "Keeps only a range of elements."),
        define_command("llen key", 2, READ | FAST, INSPECT_KEY, reply_with_length::<List>, "Counts the elements."),
        define_command("lindex key index", 3, READ, READ_KEY, handle_lindex, "Returns the element at an index."),
        define_command("lrange key start:integer stop:integer", 4, READ, READ_KEY, handle_lrange, "Returns a range of elements."),
        define_command("lpos key element [RANK rank:integer] [COUNT count] [MAXLEN length:integer]", -3, READ, READ_KEY, handle_lpos, "Returns the indexes of matching elements."),
    ];
    CommandGroup { name: "list", acl_category: Some("list"), commands }
}

fn get_push_event_name(end: SequenceEnd) -> &'static str {
    if end == Front { "lpush" } else { "rpush" }
}

#[inline]
fn push_elements(context: &mut CommandContext, end: SequenceEnd, creates_key: bool) -> CommandResult {
    let elements = context.args.skip(2);
    edit_collection::<List>(context, context.get_key(1), get_push_event_name(end), |list, reply| {
        let is_allowed = creates_key || !list.is_empty();
        if is_allowed {
            list.push_elements(end, elements.iter());
        }
        reply.write_count(list.len());
        Ok(is_allowed)
    })
}

fn handle_linsert(context: &mut CommandContext) -> CommandResult {
    let pivot_side = parse_direction(&context.args[2], ["BEFORE", "AFTER"])?;
    let pivot = context.args.get_argument(3);
    let element = context.args.get_argument(4);
    edit_collection::<List>(context, context.get_key(1), "linsert", |list, reply| {
        let Some(index) = list.find_indexes(pivot, Front, usize::MAX).next() else {
            reply.write_integer(if list.is_empty() { 0 } else { -1 });
            return Ok(false);
        };
        list.insert(index + usize::from(pivot_side == Back), element);
        reply.write_count(list.len());
        Ok(true)
    })
}

/// Parses `argument` as an index into `list`. Returns `None` if it is out of bounds.
fn parse_index(argument: &[u8], list: &List) -> CommandResult<Option<usize>> {
    let index = normalize_index(parse::parse_i64(argument)?, list.len());
    Ok(usize::try_from(index).ok().filter(|index| *index < list.len()))
}

fn handle_lset(context: &mut CommandContext) -> CommandResult {
    let index_argument = context.args.get_argument(2);
    let element = context.args.get_argument(3);
    edit_collection::<List>(context, context.get_key(1), "lset", |list, reply| {
        if list.is_empty() {
            return Err(CommandError::NoSuchKey);
        }
        list.replace(
            parse_index(index_argument, list)?.ok_or(CommandError::other("index out of range"))?,
            element,
        );
        reply.write_ok();
        Ok(true)
    })
}

/// Returns the end to start from (the back if `signed_count` is negative) and the absolute count.
fn split_signed_count(signed_count: i64) -> (SequenceEnd, usize) {
    (if signed_count < 0 { Back } else { Front }, signed_count.unsigned_abs() as usize)
}

fn handle_lrem(context: &mut CommandContext) -> CommandResult {
    let (end, max_removed_count) = split_signed_count(parse_signed_count(&context.args[2])?);
    let element = context.args.get_argument(3);
    edit_collection::<List>(context, context.get_key(1), "lrem", |list, reply| {
        let removed_count = list.remove_occurrences(element, end, treat_zero_as_unlimited(max_removed_count));
        reply.write_count(removed_count);
        Ok(removed_count > 0)
    })
}

fn handle_ltrim(context: &mut CommandContext) -> CommandResult {
    let index_range = IndexRange::parse(&context.args[2], &context.args[3])?;
    edit_collection::<List>(context, context.get_key(1), "ltrim", |list, reply| {
        let old_len = list.len();
        let retained_range = index_range.resolve_range(list.len());
        if old_len > 0 {
            list.trim_elements(Back, old_len - retained_range.end);
            list.trim_elements(Front, retained_range.start);
        }
        reply.write_ok();
        Ok(old_len > 0)
    })
}

fn handle_lindex(context: &mut CommandContext) -> CommandResult {
    let list = context.store.get_collection::<List>(context.get_key(1))?;
    let index = if list.is_empty() { None } else { parse_index(&context.args[2], &list)? };
    context.reply.write_bulk_or_null(index.map(|index| list.get(index)));
    Ok(())
}

fn handle_lrange(context: &mut CommandContext) -> CommandResult {
    let index_range = IndexRange::parse(&context.args[2], &context.args[3])?;
    reply_from_collection::<List>(context, |list, reply| {
        let range = index_range.resolve_range(list.len());
        reply.write_array_header(range.len());
        list.iter_range(range, Front).for_each(|element| reply.write_bulk(element));
    })
}

/// `LPOS key element [RANK rank] [COUNT count] [MAXLEN length]`
fn handle_lpos(context: &mut CommandContext) -> CommandResult {
    const ZERO_RANK_MESSAGE: &str = "RANK can't be zero: use 1 to start from the first match, 2 from the second ... \
                             or use negative to start from the end of the list";
    let mut options = OptionParser::new(context.args, 3);
    let mut rank = 1;
    let mut max_match_count = None;
    let mut max_scan_len = 0;
    while let Some(keyword) = options.next_keyword() {
        match keyword.as_bytes() {
            b"RANK" => rank = parse_signed_count(options.next_value()?)?,
            b"COUNT" => {
                max_match_count =
                    Some(parse_count_at_least(0, options.next_value()?, "COUNT can't be negative")?)
            }
            b"MAXLEN" => {
                max_scan_len = parse_count_at_least(0, options.next_value()?, "MAXLEN can't be negative")?
            }
            _ => return Err(CommandError::Syntax),
        }
        if rank == 0 {
            return Err(CommandError::other(ZERO_RANK_MESSAGE));
        }
    }
    let (end, rank) = split_signed_count(rank);
    let element = context.args.get_argument(2);
    reply_from_collection::<List>(context, |list, reply| {
        let find_matches =
            || list.find_indexes(element, end, treat_zero_as_unlimited(max_scan_len)).skip(rank - 1);
        match max_match_count.map(treat_zero_as_unlimited) {
            Some(max_match_count) => {
                reply.write_array_header(find_matches().take(max_match_count).count());
                find_matches().take(max_match_count).for_each(|index| reply.write_count(index));
            }
            None => match find_matches().next() {
                Some(index) => reply.write_count(index),
                None => reply.write_null(),
            },
        }
    })
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn indexes_count_from_either_end() {
        assert_transcript(
            r#"
            LPUSHX l a           -> 0
            LSET l 0 a           -> ERR no such key
            LPUSH l b a          -> 2
            RPUSHX l c d         -> 4
            LRANGE l -99 99      -> ["a", "b", "c", "d"]
            LRANGE l 0 -5        -> []
            LINDEX l -1          -> "d"
            LINDEX l 4           -> nil
            LSET l -5 x          -> ERR index out of range
            LSET l -2 x          -> OK
            LTRIM l 1 -2         -> OK
            LRANGE l 0 -1        -> ["b", "x"]
            LTRIM l 1 0          -> OK
            EXISTS l             -> 0
        "#,
        );
    }

    #[test]
    fn elements_are_found_from_either_end() {
        assert_transcript(
            r#"
            RPUSH l a b a c a              -> 5
            LPOS l a RANK 2                -> 2
            LPOS l a RANK -1 COUNT 2       -> [4, 2]
            LPOS l a COUNT 0 MAXLEN 3      -> [0, 2]
            LPOS l none                    -> nil
            LPOS l a RANK 0                -> ERR RANK can't be zero...
            LINSERT l AFTER none x         -> -1
            LINSERT l AFTER c x            -> 6
            LREM l -2 a                    -> 2
            LRANGE l 0 -1                  -> ["a", "b", "c", "x"]
        "#,
        );
    }
}
