//! Converts a script's result to a RESP reply.

use std::ffi::CStr;

use super::MAX_NESTING_DEPTH;
use super::context::AbortReason;
use super::lua::{LuaStack, LuaValue, StackIndex, truncate_to_i64};
use super::memory::MEMORY_STEP_BYTES;
use crate::resp::ReplyWriter;

pub fn write_result(stack: &mut LuaStack, result_index: StackIndex, reply: &mut ReplyWriter) {
    let is_script_resp3 = stack.context.reply.borrow().is_resp3();
    let start_offset = reply.len();
    let mut writer = ResultWriter {
        reply,
        is_script_resp3,
        start_offset,
        allowed_bytes: MEMORY_STEP_BYTES,
        unmeasured_result_index: Some(result_index),
    };
    writer.write_value(stack, result_index, 0);
}

/// Returns the message if the value at `index` is a table such as `{err = "..."}`.
pub fn get_error_message<'s>(stack: &'s LuaStack, index: StackIndex) -> Option<&'s [u8]> {
    match (stack.get(index) == LuaValue::Table).then(|| stack.get(stack.push_field(index, c"err"))) {
        Some(LuaValue::String(text)) => Some(truncate_at_nul(trim_line_breaks(text))),
        _ => None,
    }
}

struct ResultWriter<'r> {
    reply: &'r mut ReplyWriter,
    is_script_resp3: bool,
    start_offset: usize,
    /// The size that the result may reach before more memory must be requested.
    allowed_bytes: usize,
    /// The stack index of the result, until its size has been checked against the limit.
    unmeasured_result_index: Option<StackIndex>,
}

impl ResultWriter<'_> {
    fn write_value(&mut self, stack: &mut LuaStack, index: StackIndex, depth: usize) {
        if self.allowed_bytes > MEMORY_STEP_BYTES {
            self.measure_long_result(stack);
        }
        let value = stack.get(index);
        self.reserve_reply_memory(stack, if let LuaValue::String(text) = value { text.len() } else { 0 });
        match value {
            LuaValue::String(text) => self.reply.write_bulk(text),
            LuaValue::Number(number) => self.reply.write_integer(truncate_to_i64(number)),
            LuaValue::Boolean(value) if self.is_script_resp3 => self.reply.write_boolean(value),
            LuaValue::Boolean(true) => self.reply.write_integer(1),
            LuaValue::Table if depth == MAX_NESTING_DEPTH => {
                self.reply.write_error("ERR reached lua stack limit")
            }
            LuaValue::Table => {
                let top = stack.get_top();
                self.write_table(stack, index, depth + 1);
                stack.truncate(top);
            }
            _ => self.reply.write_null(),
        }
    }

    /// Stops the script if its result is certain to exceed the limit, before keys are evicted for most of it.
    #[cold]
    fn measure_long_result(&mut self, stack: &mut LuaStack) {
        if self.allowed_bytes > stack.context.get_unmeasured_output_limit()
            && let Some(result_index) = self.unmeasured_result_index.take()
        {
            let mut remaining_bytes = stack.context.get_memory_limit();
            subtract_min_reply_bytes(stack, result_index, 0, &mut remaining_bytes);
        }
    }

    /// Requests `additional_bytes` of memory for the reply. A table can reference the same string or table any
    /// number of times, so a result can be much larger than the script's heap.
    fn reserve_reply_memory(&mut self, stack: &LuaStack, additional_bytes: usize) {
        let total_bytes =
            self.reply.len() + self.reply.missing_bytes() - self.start_offset + additional_bytes;
        if total_bytes > self.allowed_bytes {
            stack.context.request_memory(total_bytes, additional_bytes + MEMORY_STEP_BYTES);
            stack.check_limits();
            self.allowed_bytes = total_bytes + MEMORY_STEP_BYTES;
        }
    }

    /// Writes the table at `table_index` as the type that a field such as `ok` or `map` selects, or else as an array.
    fn write_table(&mut self, stack: &mut LuaStack, table_index: StackIndex, depth: usize) {
        // The fields that are looked up are removed before recursing, because the stack has only 8,000 slots.
        let top = stack.get_top();
        if let Some(text) = get_error_message(stack, table_index) {
            self.reserve_reply_memory(stack, text.len());
            self.reply.write_error(text);
        } else if let Some(text) = self.read_string_field(stack, table_index, c"ok") {
            self.reply.write_status(truncate_at_nul(text));
        } else if let LuaValue::Number(number) = stack.get(stack.push_field(table_index, c"double")) {
            self.reply.write_double(number);
        } else if let Some(text) = self.read_string_field(stack, table_index, c"big_number") {
            let digits = text.iter().map(|byte| if b"\r\n".contains(byte) { b' ' } else { *byte });
            let (digits, _reservation) = stack.reserve_memory(text.len(), || digits.collect::<Vec<_>>());
            self.reply.write_big_number(&digits);
        } else if let Some(verbatim_index) = get_table_field(stack, table_index, c"verbatim_string")
            && let Some(format) = self.read_string_field(stack, verbatim_index, c"format")
            && let Some(text) = self.read_string_field(stack, verbatim_index, c"string")
        {
            self.reply.write_verbatim_string(
                &std::array::from_fn(|index| *format.get(index).unwrap_or(&b' ')),
                text,
            );
        } else if get_table_field(stack, table_index, c"map").is_some() {
            stack.collapse_to(top + 1);
            let map_index = top + 1;
            self.reply.write_map_header(stack.count_entries(map_index));
            stack.visit_entries(map_index, |stack, key_index, value_index| {
                self.write_value(stack, key_index, depth);
                self.write_value(stack, value_index, depth);
            });
        } else if get_table_field(stack, table_index, c"set").is_some() {
            stack.collapse_to(top + 1);
            let set_index = top + 1;
            self.reply.write_set_header(stack.count_entries(set_index));
            stack.visit_entries(set_index, |stack, member_index, _| {
                self.write_value(stack, member_index, depth)
            });
        } else {
            stack.truncate(top);
            self.write_array(stack, table_index, depth);
        }
    }

    /// Writes the items of the table at `table_index` up to the first nil.
    fn write_array(&mut self, stack: &mut LuaStack, table_index: StackIndex, depth: usize) {
        let item_count = (1..).take_while(|&index| stack.has_item(table_index, index)).count();
        self.reply.write_array_header(item_count);
        for index in 1..=item_count {
            let item_stack_index = stack.push_item(table_index, index);
            self.write_value(stack, item_stack_index, depth);
            stack.pop();
        }
    }

    fn read_string_field<'s>(
        &mut self,
        stack: &'s LuaStack,
        table_index: StackIndex,
        name: &CStr,
    ) -> Option<&'s [u8]> {
        let LuaValue::String(text) = stack.get(stack.push_field(table_index, name)) else { return None };
        self.reserve_reply_memory(stack, text.len());
        Some(text)
    }
}

/// Subtracts a lower bound of the encoded size of the value at `index` from `remaining_bytes`, and stops the script
/// if that is more. Only strings and array items are counted.
fn subtract_min_reply_bytes(
    stack: &mut LuaStack,
    index: StackIndex,
    depth: usize,
    remaining_bytes: &mut usize,
) {
    const MIN_VALUE_BYTES: usize = b"_\r\n".len();
    let text_bytes = if let LuaValue::String(text) = stack.get(index) { text.len() } else { 0 };
    match remaining_bytes.checked_sub(MIN_VALUE_BYTES + text_bytes) {
        Some(difference_bytes) => *remaining_bytes = difference_bytes,
        None => stack.context.abort_script(AbortReason::MemoryLimit),
    }
    stack.check_limits();
    if stack.get(index) == LuaValue::Table && depth < MAX_NESTING_DEPTH {
        let item_stack_index = stack.get_top() + 1;
        for item_index in 1.. {
            if stack.get(stack.push_item(index, item_index)) == LuaValue::Nil {
                break;
            }
            subtract_min_reply_bytes(stack, item_stack_index, depth + 1, remaining_bytes);
            stack.pop();
        }
        stack.pop();
    }
}

fn get_table_field(stack: &LuaStack, table_index: StackIndex, name: &CStr) -> Option<StackIndex> {
    Some(stack.push_field(table_index, name)).filter(|&index| stack.get(index) == LuaValue::Table)
}

pub fn trim_line_breaks(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last_index| last_index + 1)]
}

/// Returns the part of `text` that C would read as a string.
pub fn truncate_at_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}
