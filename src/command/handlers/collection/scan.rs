//! The shared implementation of HSCAN, SSCAN and ZSCAN.

use std::fmt::NumBuffer;

use crate::command::handlers::prelude::*;
use crate::command::handlers::scan::{ScanOptions, parse_cursor};
use crate::memory::KIB;
use crate::resp::ReplyWriter;
use crate::store::types::KeyedEncoding;
use crate::store::{StorableCollection, ValueType};
use crate::util::glob;

const MAX_BUFFERED_ELEMENTS: usize = 1024;
/// Bounds the memory of the buffered members that were decompressed.
const MAX_BUFFERED_NAME_BYTES: usize = 64 * KIB;

/// Replies with one page of a scan. `write_element` writes an element, and its value if its `bool` argument
/// is true.
pub fn reply_with_scan_page<C: StorableCollection<Encoding: KeyedEncoding>>(
    context: &mut CommandContext,
    write_element: impl Fn(<C::Encoding as KeyedEncoding>::Element<'_>, bool, &mut ReplyWriter),
) -> CommandResult {
    let cursor = parse_cursor(&context.args[2])?;
    let collection = context.store.get_collection::<C>(context.get_key(1))?;
    let mut with_values = C::VALUE_TYPE != ValueType::Set;
    // As in Redis, the options are not parsed if the key does not exist.
    let options = OptionParser::new(context.args, if collection.is_empty() { context.args.len() } else { 3 });
    let ScanOptions { pattern, count_hint } = ScanOptions::parse(options, |keyword, _| match keyword {
        b"NOVALUES" if C::VALUE_TYPE == ValueType::Hash => {
            with_values = false;
            Ok(())
        }
        b"NOVALUES" => Err(CommandError::other("NOVALUES option can only be used in HSCAN")),
        _ => Err(CommandError::Syntax),
    })?;
    let scan_matches = || {
        let (next_cursor, elements) = collection.scan_elements(cursor, count_hint);
        (
            next_cursor,
            elements.filter(|element| {
                pattern == b"*" || glob::matches_pattern(pattern, C::Encoding::get_element_name(element))
            }),
        )
    };
    // The reply header needs the match count. Matches beyond the buffer are counted now and rescanned later.
    let (next_cursor, mut elements) = scan_matches();
    let (mut buffered_elements, mut name_bytes) = (Vec::new(), 0);
    while buffered_elements.len() < MAX_BUFFERED_ELEMENTS
        && name_bytes < MAX_BUFFERED_NAME_BYTES
        && let Some(element) = elements.next()
    {
        name_bytes += C::Encoding::get_element_name(&element).len();
        buffered_elements.push(element);
    }
    let remaining_count = elements.count();
    context.reply.write_array_header(2);
    context.reply.write_bulk(next_cursor.format_into(&mut NumBuffer::new()));
    context
        .reply
        .write_array_header((buffered_elements.len() + remaining_count) * if with_values { 2 } else { 1 });
    let remaining_elements = (remaining_count > 0).then(|| scan_matches().1.skip(buffered_elements.len()));
    buffered_elements
        .into_iter()
        .chain(remaining_elements.into_iter().flatten())
        .for_each(|element| write_element(element, with_values, context.reply));
    Ok(())
}
