//! The JSON serializer behind `cjson.encode`.

use super::{ESCAPES, JsonSettings};
use crate::script::MAX_NESTING_DEPTH;
use crate::script::buffer::ScriptBuffer;
use crate::script::digest::encode_hex_byte;
use crate::script::library::measure_sequence;
use crate::script::lua::{FormattedNumber, LuaStack, LuaValue, StackIndex};

pub fn encode_json(stack: &mut LuaStack) -> StackIndex {
    if stack.get_top() != 1 {
        stack.raise_argument_error(1, "expected 1 argument");
    }
    let settings = *stack.context.json_settings.borrow();
    ScriptBuffer::push_string(stack, |stack, output| {
        JsonEncoder { output, settings }.write_value(stack, 1, 1)
    });
    1
}

struct JsonEncoder<'b, 'vm> {
    output: &'b mut ScriptBuffer<'vm>,
    settings: JsonSettings,
}

impl JsonEncoder<'_, '_> {
    fn write_value(&mut self, stack: &mut LuaStack, index: StackIndex, depth: usize) {
        match stack.get(index) {
            LuaValue::Nil | LuaValue::Null => self.output.append_bytes(b"null"),
            LuaValue::Boolean(value) => self.output.append_bytes(if value { b"true" } else { b"false" }),
            LuaValue::Number(number) => self.write_number(stack, number),
            LuaValue::String(text) => self.write_string(text),
            LuaValue::Table if depth > self.settings.encode_max_depth.min(MAX_NESTING_DEPTH) => {
                stack.raise_error(format_args!("Cannot serialise, excessive nesting ({depth})"))
            }
            LuaValue::Table => match self.compute_array_length(stack, index) {
                Some(item_count) => self.write_array(stack, index, item_count, depth),
                None => self.write_object(stack, index, depth),
            },
            LuaValue::Other => raise_encode_error(stack, stack.get_type_name(index), "type not supported"),
        }
    }

    fn compute_array_length(&self, stack: &mut LuaStack, table_index: StackIndex) -> Option<usize> {
        let (item_count, last_index) =
            measure_sequence(stack, table_index).filter(|&(item_count, _)| item_count > 0)?;
        let JsonSettings { sparse_ratio, sparse_safe_index, encodes_sparse_as_object, .. } = self.settings;
        let is_sparse =
            sparse_ratio > 0 && last_index > item_count * sparse_ratio && last_index > sparse_safe_index;
        if is_sparse && !encodes_sparse_as_object {
            raise_encode_error(stack, "table", "excessively sparse array");
        }
        (!is_sparse).then_some(last_index)
    }

    fn write_array(
        &mut self,
        stack: &mut LuaStack,
        table_index: StackIndex,
        item_count: usize,
        depth: usize,
    ) {
        for index in 1..=item_count {
            stack.count_step();
            self.output.append_bytes(if index == 1 { b"[" } else { b"," });
            let item_stack_index = stack.push_item(table_index, index);
            self.write_value(stack, item_stack_index, depth + 1);
            stack.pop();
        }
        self.output.append_bytes(b"]");
    }

    fn write_object(&mut self, stack: &mut LuaStack, table_index: StackIndex, depth: usize) {
        self.output.append_bytes(b"{");
        let mut separator: &[u8] = b"";
        stack.visit_entries(table_index, |stack, key_index, value_index| {
            self.output.append_bytes(separator);
            separator = b",";
            match stack.get(key_index) {
                LuaValue::String(name) => self.write_string(name),
                LuaValue::Number(number) => {
                    self.output.append_bytes(b"\"");
                    self.write_number(stack, number);
                    self.output.append_bytes(b"\"");
                }
                _ => raise_encode_error(
                    stack,
                    stack.get_type_name(key_index),
                    "table key must be a number or string",
                ),
            }
            self.output.append_bytes(b":");
            self.write_value(stack, value_index, depth + 1);
        });
        self.output.append_bytes(b"}");
    }

    fn write_number(&mut self, stack: &LuaStack, number: f64) {
        if number.is_finite() {
            self.output.append_bytes(&FormattedNumber::new(number, self.settings.number_precision as u8));
        } else if self.settings.encodes_invalid_as_null {
            self.output.append_bytes(b"null");
        } else if self.settings.encodes_invalid_numbers {
            self.output.append_bytes(number.to_string().to_lowercase().as_bytes());
        } else {
            raise_encode_error(stack, "number", "must not be NaN or Inf");
        }
    }

    fn write_string(&mut self, mut text: &[u8]) {
        self.output.append_bytes(b"\"");
        while let Some(offset) =
            text.iter().position(|byte| matches!(byte, ..b' ' | 0x7f | b'"' | b'\\' | b'/'))
        {
            self.output.append_bytes(&text[..offset]);
            match ESCAPES.iter().find(|&&(_, byte)| byte == text[offset]) {
                Some(&(letter, _)) => self.output.append_bytes(&[b'\\', letter]),
                None => {
                    let [high_digit, low_digit] = encode_hex_byte(text[offset]);
                    self.output.append_bytes(&[b'\\', b'u', b'0', b'0', high_digit, low_digit]);
                }
            }
            text = &text[offset + 1..];
        }
        self.output.append_bytes(text);
        self.output.append_bytes(b"\"");
    }
}

fn raise_encode_error(stack: &LuaStack, type_name: &str, reason: &str) -> ! {
    stack.raise_error(format_args!("Cannot serialise {type_name}: {reason}"))
}
