//! BITFIELD: integers of arbitrary width at arbitrary bit offsets of a string.

use super::bits::read_padded_bytes;
use super::{EMPTY_STRING, parse_offset};
use crate::command::CommandFlags;
use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::StringRef;
use crate::util::number::parse_integer;

#[derive(Clone, Copy)]
struct Bitfield {
    is_signed: bool,
    width_bits: usize,
    offset_bits: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum BitfieldOperation {
    Get,
    Set(i64),
    Increment(i64),
}

#[derive(Clone, Copy)]
enum OverflowMode {
    Wrap,
    Saturate,
    Fail,
}

impl Bitfield {
    fn parse(type_name: &[u8], offset_argument: &[u8]) -> CommandResult<Self> {
        const INVALID_TYPE_MESSAGE: &str =
            "Invalid bitfield type. Use something like i16 u8. Note that u64 is not supported but i64 is.";
        let (is_signed, width_bits) =
            match type_name.split_first().map(|(sign, width_digits)| (sign, parse_integer(width_digits))) {
                Some((b'i', Some(width_bits @ 1..=64))) => (true, width_bits as usize),
                Some((b'u', Some(width_bits @ 1..=63))) => (false, width_bits as usize),
                _ => return Err(CommandError::other(INVALID_TYPE_MESSAGE)),
            };
        let offset_bits = offset_argument
            .strip_prefix(b"#")
            .map_or_else(|| parse_offset(offset_argument, 1), |index| parse_offset(index, width_bits))?;
        Ok(Self { is_signed, width_bits, offset_bits })
    }

    /// Returns the range of bytes that the field overlaps.
    fn get_byte_range(self) -> std::ops::Range<usize> {
        self.offset_bits / 8..(self.offset_bits + self.width_bits).div_ceil(8)
    }

    /// Returns the field's shift within a big-endian 128-bit window that starts at its first byte.
    fn get_window_shift(self) -> usize {
        128 - self.offset_bits % 8 - self.width_bits
    }

    /// Truncates `bits` to the lowest `width_bits` bits, and sign-extends the result for a signed field.
    fn wrap_value(self, bits: i128) -> i64 {
        let unused_bits = 128 - self.width_bits;
        let shifted_bits = bits << (128 - self.width_bits);
        if self.is_signed {
            (shifted_bits >> unused_bits) as i64
        } else {
            (shifted_bits as u128 >> unused_bits) as i64
        }
    }

    fn apply_overflow_mode(self, value: i128, overflow_mode: OverflowMode) -> Option<i64> {
        let max_value = (1 << (self.width_bits - usize::from(self.is_signed))) - 1;
        let clamped_value = value.clamp(if self.is_signed { -max_value - 1 } else { 0 }, max_value);
        match overflow_mode {
            OverflowMode::Wrap => Some(self.wrap_value(value)),
            OverflowMode::Saturate => Some(clamped_value as i64),
            OverflowMode::Fail => (clamped_value == value).then_some(value as i64),
        }
    }

    fn insert_into_window(self, window: i128, value: i64) -> i128 {
        let mask = ((1 << self.width_bits) - 1) << self.get_window_shift();
        window & !mask | i128::from(value) << self.get_window_shift() & mask
    }
}

fn parse_operations(args: Args) -> CommandResult<Vec<(Bitfield, BitfieldOperation, OverflowMode)>> {
    let mut options = OptionParser::new(args, 2);
    let mut overflow_mode = OverflowMode::Wrap;
    let mut operations = Vec::new();
    while let Some(keyword) = options.next_keyword() {
        let parse_operation: fn(&mut OptionParser) -> CommandResult<BitfieldOperation> =
            match (keyword.as_bytes(), options.get_remaining_args().len()) {
                (b"GET", 2..) => |_| Ok(BitfieldOperation::Get),
                (b"SET", 3..) => |options| options.parse_i64().map(BitfieldOperation::Set),
                (b"INCRBY", 3..) => |options| options.parse_i64().map(BitfieldOperation::Increment),
                (b"OVERFLOW", 1..) => {
                    overflow_mode = match OptionKeyword::new(options.next_value()?).as_bytes() {
                        b"WRAP" => OverflowMode::Wrap,
                        b"SAT" => OverflowMode::Saturate,
                        b"FAIL" => OverflowMode::Fail,
                        _ => return Err(CommandError::other("Invalid OVERFLOW type specified")),
                    };
                    continue;
                }
                _ => return Err(CommandError::Syntax),
            };
        operations.push((
            Bitfield::parse(options.next_value()?, options.next_value()?)?,
            parse_operation(&mut options)?,
            overflow_mode,
        ));
    }
    Ok(operations)
}

/// `BITFIELD key [GET type offset | SET type offset value | INCRBY type offset amount | OVERFLOW mode]...`
pub fn handle_bitfield(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let operations = parse_operations(context.args)?;
    let written_ranges = operations
        .iter()
        .filter(|(_, operation, _)| *operation != BitfieldOperation::Get)
        .map(|(field, ..)| field.get_byte_range());
    let mut end_offsets = written_ranges.clone().map(|range| range.end);
    let required_bytes = end_offsets.clone().max();
    let first_end_offset = end_offsets.next();
    if required_bytes.is_some() && context.command.flags.contains(CommandFlags::READ) {
        return Err(CommandError::other("BITFIELD_RO only supports the GET subcommand"));
    }
    // Only a command's first write can be rejected for lack of memory, so it reserves for all of them, and grows the
    // string to its final size.
    if end_offsets.next().is_some()
        && required_bytes <= Some(context.server.store.get_max_string_bytes())
        && let Some(StringRef::Blob(blob)) = context.store.get_string(key)?
    {
        let edit_bytes = blob.estimate_edit_bytes(written_ranges);
        context.store.check_reservation(edit_bytes)?;
    }
    let mut has_changed = context.store.get_string_len(key)? < required_bytes.unwrap_or(0);
    if let Some(required_bytes) = required_bytes.filter(|_| has_changed && first_end_offset < required_bytes)
    {
        context.store.set_string_range(key, required_bytes - 1, &[0])?;
    }
    context.reply.write_array_header(operations.len());
    for (field, operation, overflow_mode) in operations {
        let byte_range = field.get_byte_range();
        let bitmap = context.store.get_string(key)?.unwrap_or(EMPTY_STRING);
        let window = i128::from_be_bytes(read_padded_bytes(bitmap, byte_range.start));
        let old_value = field.wrap_value(window >> field.get_window_shift());
        let new_value = match operation {
            BitfieldOperation::Get => Some(old_value),
            BitfieldOperation::Set(value) if field.is_signed => {
                field.apply_overflow_mode(value.into(), overflow_mode)
            }
            BitfieldOperation::Set(value) => {
                field.apply_overflow_mode(value.cast_unsigned().into(), overflow_mode)
            }
            BitfieldOperation::Increment(increment) => {
                field.apply_overflow_mode(i128::from(old_value) + i128::from(increment), overflow_mode)
            }
        };
        let stored_value = new_value.unwrap_or(old_value);
        if stored_value != old_value || operation != BitfieldOperation::Get && byte_range.end > bitmap.len() {
            context.store.set_string_range(
                key,
                byte_range.start,
                &field.insert_into_window(window, stored_value).to_be_bytes()[..byte_range.len()],
            )?;
            has_changed = true;
        }
        match new_value {
            Some(new_value) => {
                context.reply.write_integer(if matches!(operation, BitfieldOperation::Increment(_)) {
                    new_value
                } else {
                    old_value
                })
            }
            None => context.reply.write_null(),
        }
    }
    if has_changed {
        context.notify_keyspace_event(EventClasses::STRING, "setbit", key);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn fields_span_byte_boundaries() {
        assert_transcript(
            r#"
            BITFIELD k GET u8 0                           -> [0]
            EXISTS k                                      -> 0
            BITFIELD k SET i8 4 -1 GET u4 #1 GET i5 3     -> [0, 15, 15]
            GET k                                         -> "\x0f\xf0"
            BITFIELD k SET i64 7 -9223372036854775807     -> [-576460752303423488]
            BITFIELD_RO k GET i64 7                       -> [-9223372036854775807]
            BITFIELD_RO k SET u1 0 1                      -> ERR BITFIELD_RO only supports the GET subcommand
            BITFIELD k GET u64 0                          -> ERR Invalid bitfield type...
        "#,
        );
    }

    #[test]
    fn overflow_wraps_saturates_or_fails() {
        assert_transcript(
            r#"
            BITFIELD k INCRBY i8 0 130                    -> [-126]
            BITFIELD k OVERFLOW SAT INCRBY i8 0 -9        -> [-128]
            BITFIELD k OVERFLOW SAT INCRBY u8 0 999       -> [255]
            BITFIELD k OVERFLOW FAIL INCRBY u8 0 1 GET u8 0 -> [nil, 255]
        "#,
        );
    }
}
