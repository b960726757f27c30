//! Parses the IDs and options that several stream commands take.

use std::ops::RangeInclusive;

use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::types::stream::{ReferencePolicy, StreamId};
use crate::util::number::parse_integer;

const MAX_ID_BYTES: usize = 127;

fn create_invalid_id_error() -> CommandError {
    CommandError::other("Invalid stream ID specified as stream command argument")
}

/// Parses one number of an ID. Like C's `strtoull`, it accepts leading spaces, zeros and a plus sign.
#[inline]
pub fn parse_id_number(text: &[u8]) -> CommandResult<u64> {
    let number = str::from_utf8(text.trim_ascii_start()).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(create_invalid_id_error)
}

/// Parses `TIME-SEQUENCE`, or `TIME` with the sequence number `default_sequence`.
#[inline]
fn parse_partial_id(text: &[u8], default_sequence: u64) -> CommandResult<StreamId> {
    match text.iter().position(|&byte| byte == b'-') {
        _ if text.len() > MAX_ID_BYTES => Err(create_invalid_id_error()),
        Some(index) => {
            Ok(StreamId::new(parse_id_number(&text[..index])?, parse_id_number(&text[index + 1..])?))
        }
        None => Ok(StreamId::new(parse_id_number(text)?, default_sequence)),
    }
}

#[inline]
pub fn parse_id(text: &[u8]) -> CommandResult<StreamId> {
    parse_partial_id(text, 0)
}

pub fn parse_ids(arguments: Args) -> CommandResult<Vec<StreamId>> {
    arguments.iter().map(parse_id).collect()
}

/// Like [`parse_partial_id`], and accepts `-` and `+` for the least and the greatest ID.
pub fn parse_id_or_limit(text: &[u8], default_sequence: u64) -> CommandResult<StreamId> {
    match text {
        b"-" => Ok(StreamId::MIN),
        b"+" => Ok(StreamId::MAX),
        _ => parse_partial_id(text, default_sequence),
    }
}

/// Parses the start of a range, which is exclusive after `(`. Returns the least ID in the range.
pub fn parse_range_start(text: &[u8]) -> CommandResult<StreamId> {
    match text.strip_prefix(b"(") {
        Some(id_text) => {
            parse_id(id_text)?.get_successor().ok_or(CommandError::other("invalid start ID for the interval"))
        }
        None => parse_id_or_limit(text, 0),
    }
}

pub fn parse_range(start_text: &[u8], end_text: &[u8]) -> CommandResult<RangeInclusive<StreamId>> {
    let min_id = parse_range_start(start_text)?;
    let max_id = match end_text.strip_prefix(b"(") {
        Some(id_text) => parse_partial_id(id_text, u64::MAX)?
            .get_predecessor()
            .ok_or(CommandError::other("invalid end ID for the interval"))?,
        None => parse_id_or_limit(end_text, u64::MAX)?,
    };
    Ok(min_id..=max_id)
}

/// Parses a count in which a negative number means 0.
pub fn parse_count(text: &[u8]) -> CommandResult<usize> {
    Ok(parse::parse_i64(text)?.max(0) as usize)
}

/// Parses an integer, and fails with `message` if `text` is not one.
pub fn parse_integer_or(text: &[u8], message: &'static str) -> CommandResult<i64> {
    parse_integer(text).ok_or(CommandError::other(message))
}

/// Parses an integer, and fails with `negative_message` if it is negative.
pub fn parse_non_negative(text: &[u8], negative_message: &'static str) -> CommandResult<u64> {
    parse::parse_i64(text)?.try_into().map_err(|_| CommandError::other(negative_message))
}

pub fn parse_reference_policy(keyword: OptionKeyword) -> Option<ReferencePolicy> {
    match keyword.as_bytes() {
        b"KEEPREF" => Some(ReferencePolicy::KeepReferences),
        b"DELREF" => Some(ReferencePolicy::DeleteReferences),
        b"ACKED" => Some(ReferencePolicy::RequireAcknowledged),
        _ => None,
    }
}

/// Parses the count and the IDs that follow the keyword IDS, without validating the IDs.
pub fn take_counted_ids<'a>(
    options: &mut OptionParser<'a>,
    max_id_count: i64,
    invalid_count_message: &'static str,
    missing_ids_message: &'static str,
) -> CommandResult<Args<'a>> {
    let id_count =
        parse_integer(options.next_value()?).filter(|id_count| (1..=max_id_count).contains(id_count));
    let id_count = id_count.ok_or(CommandError::other(invalid_count_message))? as usize;
    let remaining_args = options.get_remaining_args();
    if id_count > remaining_args.len() {
        return Err(CommandError::other(missing_ids_message));
    }
    *options = OptionParser::new(remaining_args, id_count);
    Ok(remaining_args.take(id_count))
}

/// Returns true if `options` has at least `argument_count` more arguments.
pub fn has_arguments(options: &OptionParser, argument_count: usize) -> bool {
    options.get_remaining_args().len() >= argument_count
}
