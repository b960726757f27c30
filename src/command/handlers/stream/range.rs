//! XLEN, XRANGE and XREVRANGE.

use super::arguments::{parse_count, parse_range};
use super::write_entries;
use crate::command::handlers::collection::reply_from_collection;
use crate::command::handlers::prelude::*;
use crate::store::types::SequenceEnd;
use crate::store::types::stream::Stream;

pub fn handle_xlen(context: &mut CommandContext) -> CommandResult {
    reply_from_collection::<Stream>(context, |stream, reply| reply.write_count(stream.count_entries()))
}

pub fn handle_xrange(context: &mut CommandContext, start_side: SequenceEnd) -> CommandResult {
    let (start_index, end_index) = if start_side == SequenceEnd::Front { (2, 3) } else { (3, 2) };
    let ids = parse_range(&context.args[start_index], &context.args[end_index])?;
    let mut max_count = usize::MAX;
    let mut options = OptionParser::new(context.args, 4);
    while let Some(keyword) = options.next_keyword() {
        if keyword.as_bytes() != b"COUNT" {
            return Err(CommandError::Syntax);
        }
        max_count = parse_count(options.next_value()?)?;
    }
    reply_from_collection::<Stream>(context, |stream, reply| {
        if max_count == 0 && stream.exists() {
            reply.write_null_array();
        } else {
            write_entries(reply, &stream.select_entries(ids, start_side, max_count));
        }
    })
}
