//! Sorted set ranges: by rank, by score and lexicographic.

use std::ops::Range;

use crate::command::handlers::collection::arguments::IndexRange;
use crate::command::handlers::prelude::*;
use crate::store::types::SortedSet;
use crate::util::number::parse_lenient_float;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RangeType {
    Rank,
    Score,
    Lex,
}

pub enum MemberRange<'a> {
    Ranks(IndexRange),
    Scores([RangeBound<f64>; 2]),
    Lex([RangeBound<&'a [u8]>; 2]),
}

/// A boundary between two adjacent members in sort order.
#[derive(Clone, Copy)]
pub enum RangeBound<T> {
    Start,
    Before(T),
    After(T),
    End,
}

impl<T: PartialOrd> RangeBound<T> {
    fn from_value(value: T, is_inclusive: bool, is_upper: bool) -> Self {
        if is_inclusive == is_upper { Self::After(value) } else { Self::Before(value) }
    }

    fn follows_value(self, other_value: T) -> bool {
        match self {
            Self::Start => false,
            Self::Before(value) => other_value < value,
            Self::After(value) => other_value <= value,
            Self::End => true,
        }
    }
}

impl<'a> MemberRange<'a> {
    #[inline]
    pub fn parse(
        range_type: RangeType,
        lower_argument: &'a [u8],
        upper_argument: &'a [u8],
    ) -> CommandResult<Self> {
        Ok(match range_type {
            RangeType::Rank => Self::Ranks(IndexRange::parse(lower_argument, upper_argument)?),
            RangeType::Score => Self::Scores([
                parse_score_bound(lower_argument, false)?,
                parse_score_bound(upper_argument, true)?,
            ]),
            RangeType::Lex => {
                Self::Lex([parse_lex_bound(lower_argument, false)?, parse_lex_bound(upper_argument, true)?])
            }
        })
    }

    #[inline]
    pub fn resolve_ranks(&self, set: &SortedSet) -> Range<usize> {
        let [start_rank, end_rank] = match self {
            Self::Ranks(index_range) => return index_range.resolve_range(set.len()),
            Self::Scores(bounds) => {
                bounds.map(|bound| set.count_leading_scores(|score| bound.follows_value(score)))
            }
            Self::Lex(bounds) => {
                bounds.map(|bound| set.count_leading_members(|member| bound.follows_value(member)))
            }
        };
        start_rank.min(end_rank)..end_rank
    }
}

fn parse_score_bound(argument: &[u8], is_upper: bool) -> CommandResult<RangeBound<f64>> {
    let exclusive_score = argument.strip_prefix(b"(");
    let score = parse_lenient_float(exclusive_score.unwrap_or(argument))
        .ok_or(CommandError::other("min or max is not a float"))?;
    Ok(RangeBound::from_value(score, exclusive_score.is_none(), is_upper))
}

fn parse_lex_bound(argument: &[u8], is_upper: bool) -> CommandResult<RangeBound<&[u8]>> {
    match argument {
        b"-" => Ok(RangeBound::Start),
        b"+" => Ok(RangeBound::End),
        [bracket @ (b'[' | b'('), member @ ..] => {
            Ok(RangeBound::from_value(member, *bracket == b'[', is_upper))
        }
        _ => Err(CommandError::other("min or max not valid string range item")),
    }
}
