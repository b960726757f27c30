//! The `cmsgpack` library: MessagePack, without its binary and extension types.

use std::ffi::CStr;

use rmp::{Marker, encode};

use super::{FunctionTable, measure_sequence};
use crate::script::MAX_NESTING_DEPTH;
use crate::script::buffer::ScriptBuffer;
use crate::script::lua::{LuaStack, LuaValue, StackIndex};

pub const FUNCTIONS: FunctionTable = &[
    (c"pack", pack_arguments),
    (c"unpack", |stack| unpack_values(stack, 0, 0)),
    (c"unpack_one", |stack| unpack_values(stack, 1, stack.get_optional_integer(2).unwrap_or(0))),
    (c"unpack_limit", |stack| {
        unpack_values(stack, stack.get_number_argument(2) as i64, stack.get_optional_integer(3).unwrap_or(0))
    }),
];

pub const CONSTANTS: &[(&CStr, LuaValue)] =
    &[(c"_NAME", LuaValue::String(b"cmsgpack")), (c"_VERSION", LuaValue::String(b"lua-cmsgpack 0.4.0"))];

/// Tables nested deeper are packed as nil, which also terminates cycles.
const MAX_PACK_DEPTH: usize = 16;

fn pack_arguments(stack: &mut LuaStack) -> StackIndex {
    if stack.get_top() == 0 {
        stack.raise_argument_error(0, "MessagePack pack needs input.");
    }
    ScriptBuffer::push_string(stack, |stack, packed_bytes| {
        for index in 1..=stack.get_top() {
            pack_value(stack, index, packed_bytes, 0);
        }
    });
    1
}

/// Appends the value at `index` to `packed_bytes`. Writing to a [`ScriptBuffer`] cannot fail, so results are ignored.
fn pack_value(stack: &mut LuaStack, index: StackIndex, packed_bytes: &mut ScriptBuffer, depth: usize) {
    stack.count_step();
    match stack.get(index) {
        LuaValue::Boolean(value) => _ = encode::write_bool(packed_bytes, value),
        LuaValue::Number(number)
            if number.fract() == 0.0 && (i64::MIN as f64..i64::MAX as f64).contains(&number) =>
        {
            _ = encode::write_sint(packed_bytes, number as i64);
        }
        LuaValue::Number(number) if f64::from(number as f32) == number => {
            _ = encode::write_f32(packed_bytes, number as f32)
        }
        LuaValue::Number(number) => _ = encode::write_f64(packed_bytes, number),
        LuaValue::String(text) => {
            _ = encode::write_str_len(packed_bytes, text.len() as u32);
            packed_bytes.append_bytes(text);
        }
        LuaValue::Table if depth < MAX_PACK_DEPTH => pack_table(stack, index, packed_bytes, depth + 1),
        _ => _ = encode::write_nil(packed_bytes),
    }
}

fn pack_table(stack: &mut LuaStack, table_index: StackIndex, packed_bytes: &mut ScriptBuffer, depth: usize) {
    if let Some((item_count, _)) =
        measure_sequence(stack, table_index).filter(|(item_count, last_index)| item_count == last_index)
    {
        _ = encode::write_array_len(packed_bytes, item_count as u32);
        for index in 1..=item_count {
            let item_stack_index = stack.push_item(table_index, index);
            pack_value(stack, item_stack_index, packed_bytes, depth);
            stack.pop();
        }
    } else {
        _ = encode::write_map_len(packed_bytes, stack.count_entries(table_index) as u32);
        stack.visit_entries(table_index, |stack, key_index, value_index| {
            pack_value(stack, key_index, packed_bytes, depth);
            pack_value(stack, value_index, packed_bytes, depth);
        });
    }
}

/// Decodes up to `max_value_count` values from `offset`, or all values if both are 0. Unless both are 0, the first
/// result is the next offset, or -1 at the end of the input.
fn unpack_values(stack: &mut LuaStack, max_value_count: i64, offset: i64) -> StackIndex {
    stack.with_string_argument(1, |stack, packed_bytes| {
        let input_len = packed_bytes.len();
        if max_value_count < 0 || offset < 0 {
            stack.raise_error(format_args!(
                "Invalid request to unpack with offset of {offset} and limit of {input_len}."
            ));
        }
        let Some(remaining_input) = packed_bytes.get(offset as usize..) else {
            stack.raise_error(format_args!("Start offset {offset} greater than input length {input_len}."));
        };
        let argument_count = stack.get_top();
        let mut decoder = MsgpackDecoder { remaining_input };
        let is_unlimited = max_value_count == 0 && offset == 0;
        while !decoder.remaining_input.is_empty()
            && (is_unlimited || i64::from(stack.get_top() - argument_count) < max_value_count)
        {
            decoder.read_value(stack, 0);
        }
        if !is_unlimited {
            let remaining_bytes = decoder.remaining_input.len();
            stack.push(LuaValue::Number(if remaining_bytes == 0 {
                -1.0
            } else {
                (input_len - remaining_bytes) as f64
            }));
            stack.insert(argument_count + 1);
        }
        stack.get_top() - argument_count
    })
}

struct MsgpackDecoder<'p> {
    remaining_input: &'p [u8],
}

impl<'p> MsgpackDecoder<'p> {
    fn read_value(&mut self, stack: &mut LuaStack, depth: usize) {
        stack.count_step();
        if depth > MAX_NESTING_DEPTH {
            stack.raise_error("Input is nested too deeply.");
        }
        let marker = Marker::from_u8(self.read_bytes(stack, 1)[0]);
        // The number in or after the marker: a value or a length.
        let operand = match marker {
            Marker::FixPos(inline_operand)
            | Marker::FixStr(inline_operand)
            | Marker::FixArray(inline_operand)
            | Marker::FixMap(inline_operand) => inline_operand.into(),
            Marker::FixNeg(inline_operand) => inline_operand as u64,
            Marker::U8 | Marker::I8 | Marker::Str8 => self.read_integer(stack, 1),
            Marker::U16 | Marker::I16 | Marker::Str16 | Marker::Array16 | Marker::Map16 => {
                self.read_integer(stack, 2)
            }
            Marker::U32 | Marker::I32 | Marker::F32 | Marker::Str32 | Marker::Array32 | Marker::Map32 => {
                self.read_integer(stack, 4)
            }
            Marker::U64 | Marker::I64 | Marker::F64 => self.read_integer(stack, 8),
            _ => 0,
        };
        let value = match marker {
            Marker::Null => LuaValue::Nil,
            Marker::True | Marker::False => LuaValue::Boolean(marker == Marker::True),
            Marker::FixPos(_) | Marker::U8 | Marker::U16 | Marker::U32 | Marker::U64 => {
                LuaValue::Number(operand as f64)
            }
            Marker::FixNeg(_) | Marker::I8 => LuaValue::Number((operand as i8).into()),
            Marker::I16 => LuaValue::Number((operand as i16).into()),
            Marker::I32 => LuaValue::Number((operand as i32).into()),
            Marker::I64 => LuaValue::Number(operand as i64 as f64),
            Marker::F32 => LuaValue::Number(f32::from_bits(operand as u32).into()),
            Marker::F64 => LuaValue::Number(f64::from_bits(operand)),
            Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => {
                LuaValue::String(self.read_bytes(stack, operand as usize))
            }
            Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
                return self.read_array(stack, operand, depth + 1);
            }
            Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => {
                return self.read_map(stack, operand, depth + 1);
            }
            _ => stack.raise_error("Bad data format in input."),
        };
        stack.push(value);
    }

    fn read_array(&mut self, stack: &mut LuaStack, item_count: u64, depth: usize) {
        let table_index = stack.push_table(0, 0);
        for index in 1..=item_count as usize {
            self.read_value(stack, depth);
            stack.set_item(table_index, index);
        }
    }

    fn read_map(&mut self, stack: &mut LuaStack, entry_count: u64, depth: usize) {
        let table_index = stack.push_table(0, 0);
        for _ in 0..entry_count {
            self.read_value(stack, depth);
            self.read_value(stack, depth);
            stack.set_entry(table_index);
        }
    }

    fn read_integer(&mut self, stack: &LuaStack, size_bytes: usize) -> u64 {
        self.read_bytes(stack, size_bytes).iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    fn read_bytes(&mut self, stack: &LuaStack, size_bytes: usize) -> &'p [u8] {
        self.remaining_input
            .split_off(..size_bytes)
            .unwrap_or_else(|| stack.raise_error("Missing bytes in input."))
    }
}
