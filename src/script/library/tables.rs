//! The table functions that Lua's own versions could run past a script's limits.
//!
//! A table's length says nothing about its size: with items at 1, 2, 4, 8 and so on it can be 2^29.

use super::readonly::{check_writable_argument, resolve_proxy_argument};
use super::{FunctionTable, return_value};
use crate::script::buffer::ScriptBuffer;
use crate::script::lua::{LuaStack, LuaValue, StackIndex};

pub const FUNCTIONS: FunctionTable = &[
    (c"concat", handle_concat),
    (c"foreach", |stack| {
        resolve_proxy_argument(stack);
        delegate_with_interruptible_callback(stack)
    }),
    (c"foreachi", delegate_with_interruptible_callback),
    (c"insert", handle_insert),
    (c"maxn", handle_maxn),
    (c"remove", handle_remove),
    (c"sort", handle_sort),
];

/// Returns the length of the table in the first argument.
fn get_length_argument(stack: &LuaStack) -> i32 {
    stack.check_table_argument(1);
    stack.get_length(1) as i32
}

/// Returns the argument at `index` as an item index, which has 32 bits.
fn get_index_argument(stack: &LuaStack, index: StackIndex) -> Option<i32> {
    stack.get_optional_integer(index).map(|item_index| item_index as i32)
}

/// Implements `unpack`. Lua's own overflows when it computes the item count (CVE-2025-46817).
pub fn handle_unpack(stack: &mut LuaStack) -> StackIndex {
    let length = get_length_argument(stack);
    let first_index = get_index_argument(stack, 2).unwrap_or(1);
    let last_index = get_index_argument(stack, 3).unwrap_or(length);
    match i32::try_from((i64::from(last_index) - i64::from(first_index) + 1).max(0)) {
        Ok(item_count) if stack.try_push_items(1, first_index, item_count) => item_count,
        _ => stack.raise_error("too many results to unpack"),
    }
}

fn handle_insert(stack: &mut LuaStack) -> StackIndex {
    let end_index = get_length_argument(stack).wrapping_add(1);
    let item_index = match stack.get_top() {
        2 => end_index,
        3 => stack.get_integer_argument(2) as i32,
        _ => stack.raise_error("wrong number of arguments to 'insert'"),
    };
    check_writable_argument(stack);
    if item_index < end_index {
        stack.move_items(1, (item_index..end_index).rev(), 1);
    }
    stack.set_item(1, item_index as usize);
    0
}

fn handle_remove(stack: &mut LuaStack) -> StackIndex {
    let last_index = get_length_argument(stack);
    let item_index = get_index_argument(stack, 2).unwrap_or(last_index);
    if !(1..=last_index).contains(&item_index) {
        return 0;
    }
    stack.push_item(1, item_index as usize);
    stack.move_items(1, (item_index..last_index).map(|index| index + 1), -1);
    stack.push(LuaValue::Nil);
    stack.set_item(1, last_index as usize);
    1
}

/// Implements `table.maxn`. Lua's own never returns for a table that was left half resized by a denied allocation.
fn handle_maxn(stack: &mut LuaStack) -> StackIndex {
    stack.check_table_argument(1);
    let mut max_key = 0.0_f64;
    stack.visit_entries(1, |stack, key_index, _| {
        if let LuaValue::Number(key) = stack.get(key_index) {
            max_key = max_key.max(key);
        }
    });
    return_value(stack, LuaValue::Number(max_key))
}

fn handle_concat(stack: &mut LuaStack) -> StackIndex {
    let has_separator = stack.get(2) != LuaValue::Nil && !stack.get_string_argument(2).is_empty();
    let length = get_length_argument(stack);
    let first_index = get_index_argument(stack, 3).unwrap_or(1);
    let last_index = get_index_argument(stack, 4).unwrap_or(length);
    ScriptBuffer::push_string(stack, |stack, output| {
        for item_index in first_index..=last_index {
            stack.count_step();
            let value_index = stack.push_item(1, item_index as usize);
            output.append_bytes(stack.to_bytes(value_index).unwrap_or_else(|| {
                stack.raise_error(format_args!(
                    "invalid value ({}) at index {item_index} in table for 'concat'",
                    stack.get_type_name(value_index)
                ))
            }));
            if has_separator && item_index < last_index {
                output.append_bytes(stack.get_string_argument(2));
            }
            stack.pop();
        }
    });
    1
}

/// Implements `table.sort`. Lua's default comparison checks no limit, so a long sort gets a comparator that does.
fn handle_sort(stack: &mut LuaStack) -> StackIndex {
    if stack.get(2) == LuaValue::Nil && !is_sort_time_bounded(stack) {
        stack.truncate(1);
        stack.push_native_function(|stack| {
            stack.check_limits();
            return_value(stack, LuaValue::Boolean(stack.is_less_than(1, 2)))
        });
        return stack.delegate_to_builtin();
    }
    delegate_with_interruptible_callback(stack)
}

/// Returns true if even quicksort's worst case, which compares each item with all others, takes under a second.
fn is_sort_time_bounded(stack: &mut LuaStack) -> bool {
    const MAX_COMPARED_BYTES: usize = 1 << 32;
    /// The cost of a comparison, in addition to that of the bytes that it reads.
    const OVERHEAD_BYTES: usize = 16;
    stack.check_limits();
    let item_count = get_length_argument(stack) as usize;
    let mut compared_bytes = 0_usize;
    (1..=item_count).all(|item_index| {
        let item_bytes = match stack.get(stack.push_item(1, item_index)) {
            LuaValue::Number(_) => OVERHEAD_BYTES,
            // Lua compares strings with two C calls for each NUL byte, which is much slower.
            LuaValue::String(text) if !text.contains(&0) => OVERHEAD_BYTES + text.len(),
            _ => MAX_COMPARED_BYTES,
        };
        stack.pop();
        compared_bytes = compared_bytes.saturating_add(item_count.saturating_mul(item_bytes));
        compared_bytes < MAX_COMPARED_BYTES
    })
}

/// Calls the built-in. A native function in the second argument runs no hook, so it is wrapped in a check of the limits.
fn delegate_with_interruptible_callback(stack: &mut LuaStack) -> StackIndex {
    if stack.is_native_function(2) {
        stack.truncate(2);
        let call_upvalue = |stack: &mut LuaStack| {
            stack.check_limits();
            stack.push_upvalue(1);
            stack.insert(1);
            stack.call_function(1);
            1
        };
        stack.push_native_closure(call_upvalue, 1);
    }
    stack.delegate_to_builtin()
}
