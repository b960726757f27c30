//! Argument parsing and blocking logic shared by the pop commands.

use super::arguments::{parse_count_at_least, parse_key_count};
use crate::command::handlers::prelude::*;
use crate::resp::{Args, ReplyWriter};
use crate::store::StorableCollection;
use crate::store::types::SequenceEnd;

/// The keywords for the front and the back, in that order.
pub type DirectionKeywords = [&'static str; 2];

pub fn parse_direction(
    argument: &[u8],
    [front_keyword, back_keyword]: DirectionKeywords,
) -> CommandResult<SequenceEnd> {
    let matches_keyword = |keyword: &str| argument.eq_ignore_ascii_case(keyword.as_bytes());
    matches_keyword(front_keyword)
        .then_some(SequenceEnd::Front)
        .or(matches_keyword(back_keyword).then_some(SequenceEnd::Back))
        .ok_or(CommandError::Syntax)
}

/// Parses the optional count after the key. Fails with `arity_error` if more arguments follow.
#[inline]
pub fn parse_optional_count(args: Args, arity_error: CommandError) -> CommandResult<Option<usize>> {
    match args.len() {
        2 => Ok(None),
        3 => parse_count_at_least(0, &args[2], "value is out of range, must be positive").map(Some),
        _ => Err(arity_error),
    }
}

/// Parses `[timeout] numkeys key... end [COUNT count]` and returns the end and the count.
pub fn parse_multi_pop(
    args: Args,
    timeout_index: Option<usize>,
    keywords: DirectionKeywords,
) -> CommandResult<(SequenceEnd, usize)> {
    let key_count_index = timeout_index.unwrap_or(0) + 1;
    let mut options =
        OptionParser::new(args, parse_key_count(&args[key_count_index])?.saturating_add(key_count_index + 1));
    let end = parse_direction(options.next_value()?, keywords)?;
    let mut pop_count = None;
    while let Some(keyword) = options.next_keyword() {
        if keyword.as_bytes() != b"COUNT" || pop_count.is_some() {
            return Err(CommandError::Syntax);
        }
        pop_count = Some(parse_count_at_least(1, options.next_value()?, "count should be greater than 0")?);
    }
    Ok((end, pop_count.unwrap_or(1)))
}

/// Key specs of BLPOP, BRPOP, BZPOPMIN and BZPOPMAX; of LMPOP and ZMPOP; and of BLMPOP and BZMPOP.
pub const KEYS_BEFORE_TIMEOUT: &[KeySpec] = &[KeyUsage::ReadDelete.with_range(1, -2, 1)];
pub const COUNTED_KEYS: &[KeySpec] = &[KeyUsage::ReadDelete.with_count_at(1)];
pub const COUNTED_KEYS_AFTER_TIMEOUT: &[KeySpec] = &[KeyUsage::ReadDelete.with_count_at(2)];

/// Calls `pop` with the command's first non-empty key. If all are empty, blocks with the timeout argument at
/// `timeout_index`, or replies with null if that is `None`.
pub fn pop_from_first_nonempty<C: StorableCollection>(
    context: &mut CommandContext,
    timeout_index: Option<usize>,
    pop: impl FnOnce(&mut CommandContext, HashedKey) -> CommandResult,
) -> CommandResult {
    let timeout = timeout_index.map(|index| context.parse_timeout(index)).transpose()?;
    match (find_first_nonempty_key::<C>(context)?, timeout) {
        (Some(key), _) => pop(context, key),
        (None, Some(timeout)) => context.block_on_keys(
            context.declared_keys,
            C::VALUE_TYPE,
            timeout,
            ReplyWriter::write_null_array,
        ),
        (None, None) => {
            context.reply.write_null_array();
            Ok(())
        }
    }
}

fn find_first_nonempty_key<'a, C: StorableCollection>(
    context: &mut CommandContext<'a, '_>,
) -> CommandResult<Option<HashedKey<'a>>> {
    for &key in context.declared_keys {
        if !context.store.get_collection::<C>(key)?.is_empty() {
            return Ok(Some(key));
        }
    }
    Ok(None)
}
