//! Parses the count and index arguments of collection commands.

use std::ops::Range;

use crate::command::handlers::prelude::*;
use crate::util::number::parse_integer;

/// Parses an integer of at least `min_count`. Fails with `error_message` for any other `argument`.
pub fn parse_count_at_least(
    min_count: usize,
    argument: &[u8],
    error_message: &'static str,
) -> CommandResult<usize> {
    let count = parse_integer(argument).and_then(|count| usize::try_from(count).ok());
    count.filter(|count| *count >= min_count).ok_or(CommandError::other(error_message))
}

/// Parses a positive count that fits in a C `int`. Fails with `error_message` for any other `argument`.
pub fn parse_int_count(argument: &[u8], error_message: &'static str) -> CommandResult<usize> {
    Some(parse_count_at_least(1, argument, error_message)?)
        .filter(|&count| count <= i32::MAX as usize)
        .ok_or(CommandError::other(error_message))
}

pub fn parse_key_count(argument: &[u8]) -> CommandResult<usize> {
    parse_count_at_least(1, argument, "numkeys should be greater than 0")
}

pub fn treat_zero_as_unlimited(limit: usize) -> usize {
    if limit == 0 { usize::MAX } else { limit }
}

/// Parses a count whose sign selects a mode. Rejects `i64::MIN`, which cannot be negated.
pub fn parse_signed_count(argument: &[u8]) -> CommandResult<i64> {
    match parse::parse_i64(argument)? {
        i64::MIN => Err(CommandError::other(format!(
            "value is out of range, value must between -{0} and {0}",
            i64::MAX
        ))),
        count => Ok(count),
    }
}

/// An inclusive range of indexes. Negative indexes count from the end.
#[derive(Clone, Copy)]
pub struct IndexRange(pub i64, pub i64);

impl IndexRange {
    #[inline]
    pub fn parse(first_argument: &[u8], last_argument: &[u8]) -> CommandResult<Self> {
        Ok(Self(parse::parse_i64(first_argument)?, parse::parse_i64(last_argument)?))
    }

    /// Returns the half-open range clamped to a collection of `len` elements.
    #[inline]
    pub fn resolve_range(self, len: usize) -> Range<usize> {
        let end_index = normalize_index(self.1, len).saturating_add(1).clamp(0, len as i64);
        normalize_index(self.0, len).clamp(0, end_index) as usize..end_index as usize
    }
}

#[inline]
pub fn normalize_index(index: i64, len: usize) -> i64 {
    if index < 0 { index + len as i64 } else { index }
}

/// Skips `offset` elements of `range` and keeps at most `max_element_count`, which is unlimited if negative.
pub fn apply_limit(range: Range<usize>, offset: usize, max_element_count: i64) -> Range<usize> {
    let start_index = range.start + offset.min(range.len());
    start_index
        ..start_index + usize::try_from(max_element_count).unwrap_or(usize::MAX).min(range.end - start_index)
}

/// Converts `range` to indexes counted from the opposite end of `len` elements.
pub fn reverse_range(range: Range<usize>, len: usize) -> Range<usize> {
    len - range.end..len - range.start
}
