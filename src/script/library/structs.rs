//! The `struct` library: converts values to and from C binary layouts.

use super::{FunctionTable, return_value};
use crate::script::buffer::ScriptBuffer;
use crate::script::lua::{LuaStack, LuaValue, StackIndex};

pub const FUNCTIONS: FunctionTable = &[
    (c"pack", |stack| {
        stack.with_string_argument(1, |stack, format| {
            ScriptBuffer::push_string(stack, |stack, packed_bytes| pack_struct(stack, format, packed_bytes))
        });
        1
    }),
    (c"size", |stack| stack.with_string_argument(1, compute_struct_size)),
    (c"unpack", |stack| {
        stack.with_string_argument(1, |stack, format| {
            stack.with_string_argument(2, |stack, data| unpack_struct(stack, format, data))
        })
    }),
];

const MAX_INTEGER_BYTES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum StructFieldType {
    Signed,
    Unsigned,
    Float,
    Padding,
    /// With size 0, packing writes the whole string, and unpacking uses the previous value as the length.
    Characters,
    ZeroTerminated,
}

struct StructField {
    field_type: StructFieldType,
    size_bytes: usize,
    /// The alignment padding before the field.
    padding_bytes: usize,
}

struct FormatParser<'f> {
    remaining_format: &'f [u8],
    is_big_endian: bool,
    max_alignment: usize,
}

impl<'f> FormatParser<'f> {
    fn new(remaining_format: &'f [u8]) -> Self {
        Self { remaining_format, is_big_endian: cfg!(target_endian = "big"), max_alignment: 1 }
    }

    /// Parses the next field, and computes its padding for a position of `offset`.
    fn parse_next_field(&mut self, stack: &LuaStack, offset: usize) -> Option<StructField> {
        let (field_type, size_bytes) = loop {
            stack.count_step();
            let option = *self.remaining_format.split_off_first()?;
            let integer_type =
                if option.is_ascii_lowercase() { StructFieldType::Signed } else { StructFieldType::Unsigned };
            match option {
                b' ' => {}
                b'<' | b'>' => self.is_big_endian = option == b'>',
                b'!' => match self.parse_count(stack, 8) {
                    alignment if alignment.is_power_of_two() => self.max_alignment = alignment,
                    invalid_alignment => {
                        stack.raise_error(format_args!("alignment {invalid_alignment} is not a power of 2"))
                    }
                },
                b'b' | b'B' => break (integer_type, 1),
                b'h' | b'H' => break (integer_type, 2),
                b'l' | b'L' | b'T' => break (integer_type, 8),
                b'i' | b'I' => match self.parse_count(stack, 4) {
                    size_bytes @ ..=MAX_INTEGER_BYTES => break (integer_type, size_bytes),
                    size_bytes => stack.raise_error(format_args!(
                        "integral size {size_bytes} is larger than limit of {MAX_INTEGER_BYTES}"
                    )),
                },
                b'f' => break (StructFieldType::Float, 4),
                b'd' => break (StructFieldType::Float, 8),
                b'x' => break (StructFieldType::Padding, 1),
                b'c' => break (StructFieldType::Characters, self.parse_count(stack, 1)),
                b's' => break (StructFieldType::ZeroTerminated, 0),
                _ => stack
                    .raise_argument_error(1, format_args!("invalid format option '{}'", char::from(option))),
            }
        };
        let alignment_mask = if field_type == StructFieldType::Characters {
            0
        } else {
            size_bytes.clamp(1, self.max_alignment) - 1
        };
        Some(StructField {
            field_type,
            size_bytes,
            padding_bytes: (alignment_mask + 1 - (offset & alignment_mask)) & alignment_mask,
        })
    }

    fn parse_count(&mut self, stack: &LuaStack, default_count: usize) -> usize {
        let (digits, remaining_bytes) = self
            .remaining_format
            .split_at(self.remaining_format.iter().take_while(|byte| byte.is_ascii_digit()).count());
        self.remaining_format = remaining_bytes;
        if digits.is_empty() {
            return default_count;
        }
        let count = digits
            .iter()
            .try_fold(0_i32, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()));
        count.unwrap_or_else(|| stack.raise_error("integral size overflow")) as usize
    }

    /// Converts `bytes` between little-endian and the format's byte order.
    fn convert_byte_order(&self, bytes: &mut [u8]) {
        if self.is_big_endian {
            bytes.reverse();
        }
    }
}

fn pack_struct(stack: &LuaStack, format: &[u8], packed_bytes: &mut ScriptBuffer) {
    let mut format = FormatParser::new(format);
    let mut argument_index = 1;
    while let Some(StructField { field_type, size_bytes, padding_bytes }) =
        format.parse_next_field(stack, packed_bytes.count_written_bytes())
    {
        let mut bytes = [0; MAX_INTEGER_BYTES];
        packed_bytes.append_bytes(&bytes[..padding_bytes]);
        argument_index += StackIndex::from(field_type != StructFieldType::Padding);
        match field_type {
            StructFieldType::Padding => packed_bytes.append_bytes(&[0]),
            StructFieldType::Characters if size_bytes > 0 => {
                let text = stack.get_string_argument(argument_index).get(..size_bytes);
                packed_bytes.append_bytes(
                    text.unwrap_or_else(|| {
                        stack.raise_argument_error(argument_index + 1, "string too short")
                    }),
                );
            }
            StructFieldType::Characters => {
                packed_bytes.append_bytes(stack.get_string_argument(argument_index))
            }
            StructFieldType::ZeroTerminated => {
                packed_bytes.append_bytes(stack.get_string_argument(argument_index));
                packed_bytes.append_bytes(&[0]);
            }
            StructFieldType::Signed | StructFieldType::Unsigned | StructFieldType::Float => {
                let bits = match stack.get_number_argument(argument_index) {
                    number if field_type == StructFieldType::Float && size_bytes == 4 => {
                        (number as f32).to_bits().into()
                    }
                    number if field_type == StructFieldType::Float => number.to_bits(),
                    number if number < 0.0 => (number as i64).cast_unsigned(),
                    number => number as u64,
                };
                bytes[..8].copy_from_slice(&bits.to_le_bytes());
                format.convert_byte_order(&mut bytes[..size_bytes]);
                packed_bytes.append_bytes(&bytes[..size_bytes]);
            }
        }
    }
}

/// Pushes the fields of `data`, followed by the 1-based position of the first unread byte.
fn unpack_struct(stack: &mut LuaStack, format: &[u8], data: &[u8]) -> StackIndex {
    let mut offset = match stack.get_optional_integer(3).unwrap_or(1) {
        ..1 => stack.raise_argument_error(3, "offset must be 1 or greater"),
        one_based_offset => one_based_offset as usize - 1,
    };
    let mut format = FormatParser::new(format);
    let argument_count = stack.get_top();
    while let Some(StructField { field_type, mut size_bytes, padding_bytes }) =
        format.parse_next_field(stack, offset)
    {
        offset += padding_bytes;
        if field_type == StructFieldType::Characters && size_bytes == 0 {
            let previous_number =
                stack.to_number(stack.get_top()).filter(|_| stack.get_top() > argument_count);
            size_bytes = previous_number
                .unwrap_or_else(|| stack.raise_error("format 'c0' needs a previous size"))
                as i64 as usize;
            stack.pop();
        }
        let Some(remaining_bytes) =
            data.get(offset..).filter(|remaining_bytes| remaining_bytes.len() >= size_bytes)
        else {
            stack.raise_argument_error(2, "data string too short");
        };
        match field_type {
            StructFieldType::Padding => {}
            StructFieldType::Characters => stack.push(LuaValue::String(&remaining_bytes[..size_bytes])),
            StructFieldType::ZeroTerminated => {
                size_bytes = 1 + memchr::memchr(0, remaining_bytes)
                    .unwrap_or_else(|| stack.raise_error("unfinished string in data"));
                stack.push(LuaValue::String(&remaining_bytes[..size_bytes - 1]));
            }
            StructFieldType::Signed | StructFieldType::Unsigned | StructFieldType::Float => {
                stack.push(LuaValue::Number(read_number(
                    &format,
                    field_type,
                    &remaining_bytes[..size_bytes],
                )));
            }
        }
        offset += size_bytes;
    }
    stack.push(LuaValue::Number(offset as f64 + 1.0));
    stack.get_top() - argument_count
}

fn read_number(format: &FormatParser, field_type: StructFieldType, field_bytes: &[u8]) -> f64 {
    let mut bytes = [0; MAX_INTEGER_BYTES];
    bytes[..field_bytes.len()].copy_from_slice(field_bytes);
    format.convert_byte_order(&mut bytes[..field_bytes.len()]);
    let bits = u64::from_le_bytes(std::array::from_fn(|index| bytes[index]));
    let unused_bits = 64 - 8 * field_bytes.len().clamp(1, 8);
    match field_type {
        StructFieldType::Float if field_bytes.len() == 4 => f32::from_bits(bits as u32).into(),
        StructFieldType::Float => f64::from_bits(bits),
        StructFieldType::Signed => (bits.cast_signed() << unused_bits >> unused_bits) as f64,
        _ => bits as f64,
    }
}

fn compute_struct_size(stack: &mut LuaStack, format: &[u8]) -> StackIndex {
    let mut format = FormatParser::new(format);
    let mut total_bytes = 0;
    while let Some(StructField { field_type, size_bytes, padding_bytes }) =
        format.parse_next_field(stack, total_bytes)
    {
        match (field_type, size_bytes) {
            (StructFieldType::ZeroTerminated, _) => {
                stack.raise_argument_error(1, "option 's' has no fixed size")
            }
            (StructFieldType::Characters, 0) => {
                stack.raise_argument_error(1, "option 'c0' has no fixed size")
            }
            _ => total_bytes += padding_bytes + size_bytes,
        }
    }
    return_value(stack, LuaValue::Number(total_bytes as f64))
}
