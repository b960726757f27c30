//! Converts a command's RESP reply to Lua values.

use std::ffi::CStr;

use super::lua::{LuaStack, LuaValue};
use crate::util::number::{parse_float, parse_integer};

/// Pushes the first reply in `resp` and advances `resp` past it. The server wrote it, so it is well-formed.
pub fn push_reply(stack: &mut LuaStack, resp: &mut &[u8]) {
    let line_end_offset = resp.iter().position(|byte| *byte == b'\r').unwrap_or(resp.len());
    let Some([type_byte, line @ .., _, _]) = resp.split_off(..line_end_offset + 2) else {
        return stack.push(LuaValue::Nil);
    };
    let length = || parse_integer(line).and_then(|length| usize::try_from(length).ok());
    match type_byte {
        b':' => stack.push(LuaValue::Number(
            parse_integer(line).map_or_else(|| parse_float_or_nan(line), |number| number as f64),
        )),
        b'+' => push_single_field_table(stack, c"ok", LuaValue::String(line)),
        b'-' => push_single_field_table(stack, c"err", LuaValue::String(line)),
        b',' => push_single_field_table(stack, c"double", LuaValue::Number(parse_float_or_nan(line))),
        b'(' => push_single_field_table(stack, c"big_number", LuaValue::String(line)),
        b'#' => stack.push(LuaValue::Boolean(line == b"t")),
        b'_' => stack.push(LuaValue::Nil),
        _ => match (type_byte, length()) {
            (_, None) => stack.push(LuaValue::Boolean(false)),
            (b'$', Some(length)) => stack.push(LuaValue::String(read_bulk_string(resp, length))),
            (b'=', Some(length)) => push_verbatim_string(stack, read_bulk_string(resp, length)),
            (b'%', Some(length)) => push_entries(stack, c"map", length, resp),
            (b'~', Some(length)) => push_entries(stack, c"set", length, resp),
            (_, Some(length)) => {
                let table_index = stack.push_table(length, 0);
                for index in 1..=length {
                    stack.count_step();
                    push_reply(stack, resp);
                    stack.set_item(table_index, index);
                }
            }
        },
    }
}

/// Pushes `{name = value}`.
pub fn push_single_field_table(stack: &mut LuaStack, name: &CStr, value: LuaValue) {
    let table_index = stack.push_table(0, 1);
    stack.push(value);
    stack.set_field(table_index, name);
}

fn parse_float_or_nan(text: &[u8]) -> f64 {
    parse_float(text).unwrap_or(f64::NAN)
}

fn read_bulk_string<'r>(resp: &mut &'r [u8], string_len: usize) -> &'r [u8] {
    resp.split_off(..string_len + 2).map_or(&[], |string| &string[..string_len])
}

fn push_verbatim_string(stack: &mut LuaStack, verbatim_string: &[u8]) {
    let wrapper_index = stack.push_table(0, 1);
    push_single_field_table(stack, c"format", LuaValue::String(verbatim_string.get(..3).unwrap_or_default()));
    stack.push(LuaValue::String(verbatim_string.get(4..).unwrap_or_default()));
    stack.set_field(wrapper_index + 1, c"string");
    stack.set_field(wrapper_index, c"verbatim_string");
}

/// Pushes `{map = {key = value, ...}}` or `{set = {member = true, ...}}`.
fn push_entries(stack: &mut LuaStack, field_name: &CStr, entry_count: usize, resp: &mut &[u8]) {
    let wrapper_index = stack.push_table(0, 1);
    // A table that grows as in Redis has the same iteration order.
    let table_index = stack.push_table(0, 0);
    for _ in 0..entry_count {
        stack.count_step();
        push_reply(stack, resp);
        if field_name == c"map" {
            push_reply(stack, resp)
        } else {
            stack.push(LuaValue::Boolean(true))
        }
        stack.set_entry(table_index);
    }
    stack.set_field(wrapper_index, field_name);
}
