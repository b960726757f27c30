//! Bitmap commands, which treat a string as an array of bits.

mod bits;
mod combine;
mod field;

use std::ops::Range;

use super::collection::arguments::{IndexRange, normalize_index};
use super::prelude::*;
use crate::store::StringRef;
use crate::util::number::parse_integer;

/// Length in bits of the longest string that Redis allows.
const MAX_STRING_BITS: usize = 1 << 32;
const EMPTY_STRING: StringRef = StringRef::Slice(&[]);

const BITFIELD_KEY: &[KeySpec] = &[KeyUsage::ReadWrite.with_index(1).with_dynamic_usage(|args| {
    let is_write = parse::contains_keyword(args, 2, "SET") || parse::contains_keyword(args, 2, "INCRBY");
    if is_write { KeyUsage::ReadWrite } else { KeyUsage::Read }
})];
const BITOP_KEYS: &[KeySpec] = &[KeyUsage::Overwrite.with_index(2), KeyUsage::Read.with_start_index(3)];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("setbit key offset bit:integer", 4, DENY_OOM | EDITS_STRING | VERBATIM, READ_WRITE_KEY, handle_setbit, "Sets or clears a bit, and returns its previous value."),
        define_command("getbit key offset", 3, READ | FAST, READ_KEY, handle_getbit, "Returns a bit."),
        define_command("bitcount key [start:integer end:integer [BYTE | BIT]]", -2, READ, READ_KEY, handle_bitcount, "Counts the bits that are set."),
        define_command("bitpos key bit:integer [start:integer [end:integer [BYTE | BIT]]]", -3, READ, READ_KEY, handle_bitpos, "Finds the first bit that is set, or clear."),
        define_command("bitop <AND | OR | XOR | NOT | DIFF | DIFF1 | ANDOR | ONE> destination key...", -4, DENY_OOM | OVERWRITES_TARGET, BITOP_KEYS, combine::handle_bitop, "Combines strings bit by bit, and stores the result."),
        define_command("bitfield key [GET encoding offset | [OVERFLOW <WRAP | SAT | FAIL>] <SET encoding offset value:integer | INCRBY encoding offset increment:integer>]...", -2, DENY_OOM | EDITS_STRING | VERBATIM, BITFIELD_KEY, field::handle_bitfield, "Reads and changes integers of any width in a string."),
        define_command("bitfield_ro key [GET encoding offset]...", -2, READ | FAST, READ_KEY, field::handle_bitfield, "Reads integers of any width in a string."),
    ];
    CommandGroup { name: "bitmap", acl_category: Some("bitmap"), commands }
}

/// Parses an offset in units of `width_bits` and returns it in bits.
fn parse_offset(argument: &[u8], width_bits: usize) -> CommandResult<usize> {
    let offset =
        parse_integer(argument).and_then(|offset| usize::try_from(offset).ok()?.checked_mul(width_bits));
    offset
        .filter(|offset| *offset < MAX_STRING_BITS)
        .ok_or(CommandError::other("bit offset is not an integer or out of range"))
}

fn handle_setbit(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let bit_offset = parse_offset(&context.args[2], 1)?;
    let bit_argument = context.args.get_argument(3);
    if !matches!(bit_argument, b"0" | b"1") {
        return Err(CommandError::other("bit is not an integer or out of range"));
    }
    let bitmap = context.store.get_string(key)?.unwrap_or(EMPTY_STRING);
    let old_byte = bits::get_byte(bitmap, bit_offset / 8);
    let mask = bits::get_bit_mask(bit_offset);
    let new_byte = if bit_argument == b"1" { old_byte | mask } else { old_byte & !mask };
    if new_byte != old_byte || bit_offset / 8 >= bitmap.len() {
        context.store.set_string_range(key, bit_offset / 8, &[new_byte])?;
        context.notify_keyspace_event(EventClasses::STRING, "setbit", key);
    }
    context.reply.write_flag(old_byte & mask != 0);
    Ok(())
}

fn handle_getbit(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let bit_offset = parse_offset(&context.args[2], 1)?;
    context
        .reply
        .write_flag(bits::is_bit_set(context.store.get_string(key)?.unwrap_or(EMPTY_STRING), bit_offset));
    Ok(())
}

/// Parses `BYTE` (the default) or `BIT` and returns the size of that unit in bits.
fn parse_unit(argument: Option<&[u8]>) -> CommandResult<usize> {
    match OptionKeyword::new(argument.unwrap_or(b"BYTE")).as_bytes() {
        b"BYTE" => Ok(8),
        b"BIT" => Ok(1),
        _ => Err(CommandError::Syntax),
    }
}

/// Converts indexes in units of `unit_bits` to a bit range. Unlike a list index, a `last_index` before the
/// start of `bitmap` is clamped to the first unit.
fn resolve_bit_range(
    bitmap: StringRef,
    IndexRange(first_index, last_index): IndexRange,
    unit_bits: usize,
) -> Range<usize> {
    let unit_count = 8 * bitmap.len() / unit_bits;
    let unit_range =
        IndexRange(first_index, normalize_index(last_index, unit_count).max(0)).resolve_range(unit_count);
    unit_bits * unit_range.start..unit_bits * unit_range.end
}

fn handle_bitcount(context: &mut CommandContext) -> CommandResult {
    let index_range = match context.args.len() {
        2 => IndexRange(0, -1),
        4 | 5 => IndexRange::parse(&context.args[2], &context.args[3])?,
        _ => return Err(CommandError::Syntax),
    };
    let key = context.get_key(1);
    let unit_bits = parse_unit(context.args.get(4))?;
    let is_reversed = index_range.0 < 0 && index_range.1 < index_range.0;
    let bitmap = context.store.get_string(key)?.filter(|_| !is_reversed).unwrap_or(EMPTY_STRING);
    context.reply.write_count(bits::count_ones(bitmap, resolve_bit_range(bitmap, index_range, unit_bits)));
    Ok(())
}

/// `BITPOS key bit [start [end [BYTE | BIT]]]`
fn handle_bitpos(context: &mut CommandContext) -> CommandResult {
    let target_bit = match parse::parse_i64(&context.args[2])? {
        bit @ (0 | 1) => bit == 1,
        _ => return Err(CommandError::other("The bit argument must be 1 or 0.")),
    };
    if context.args.len() > 6 {
        return Err(CommandError::Syntax);
    }
    let parse_index = |index| context.args.get(index).map(parse::parse_i64).transpose();
    let key = context.get_key(1);
    let first_index = parse_index(3)?;
    let unit_bits = parse_unit(context.args.get(5))?;
    let last_index = parse_index(4)?;
    let found_offset = match context.store.get_string(key)? {
        None => (!target_bit).then_some(0),
        Some(bitmap) => {
            let bit_range = resolve_bit_range(
                bitmap,
                IndexRange(first_index.unwrap_or(0), last_index.unwrap_or(-1)),
                unit_bits,
            );
            // Without an end index, the string is treated as zero-padded on the right.
            let padding_offset =
                (!target_bit && last_index.is_none() && !bit_range.is_empty()).then_some(bit_range.end);
            bits::find_bit(bitmap, bit_range, target_bit).or(padding_offset)
        }
    };
    context.reply.write_integer(found_offset.map_or(-1, |bit| bit as i64));
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn bitcount_and_bitpos_accept_byte_and_bit_ranges() {
        assert_transcript(
            r#"
            BITPOS k 0                -> 0
            SET k "\xff\xf0\x01"      -> OK
            BITCOUNT k                -> 13
            BITCOUNT k -2 -1          -> 5
            BITCOUNT k 6 9 BIT        -> 4
            BITCOUNT k 9 10 BIT       -> 2
            BITPOS k 0                -> 12
            BITPOS k 1 12 -1 BIT      -> 23
            BITPOS k 0 0 0            -> -1
            SET k "\xff"              -> OK
            BITPOS k 0                -> 8
        "#,
        );
    }

    #[test]
    fn setbit_past_the_end_pads_string_with_zeros() {
        assert_transcript(
            r#"
            SETBIT k 8000001 1        -> 0
            SETBIT k 8000001 1        -> 1
            GETBIT k 8000001          -> 1
            GETBIT k 9000000          -> 0
            STRLEN k                  -> 1000001
            BITPOS k 1                -> 8000001
            BITCOUNT k                -> 1
            SETBIT k 4294967296 1     -> ERR bit offset is not an integer or out of range
            SETBIT k 0 2              -> ERR bit is not an integer or out of range
        "#,
        );
    }
}
