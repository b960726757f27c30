//! The basic functions of Lua 5.1 that Redis changes, or that the sandbox restricts.

use std::ffi::{CStr, CString};

use super::{FunctionTable, return_value, tables, truncate_for_message};
use crate::memory::KIB;
use crate::script::buffer::ScriptBuffer;
use crate::script::lua::{LuaStack, LuaValue, StackIndex};
use crate::script::to_resp::truncate_at_nul;

pub const FUNCTIONS: FunctionTable = &[
    (c"collectgarbage", handle_collectgarbage),
    (c"load", handle_load),
    (c"loadstring", |stack| {
        stack.with_string_argument(1, |stack, source| load_source(stack, source, source))
    }),
    (c"pcall", handle_pcall),
    (c"unpack", tables::handle_unpack),
    (c"xpcall", handle_xpcall),
];

/// Each coroutine counts its own instructions, so a script that consists of short ones would never run the hook.
pub const COROUTINE_FUNCTIONS: FunctionTable =
    &[(c"create", delegate_within_limits), (c"wrap", delegate_within_limits)];

fn delegate_within_limits(stack: &mut LuaStack) -> StackIndex {
    stack.check_limits();
    stack.delegate_to_builtin()
}

/// Compiles `source` and pushes it as a function, or returns the compile error prefixed with `chunk_name`.
pub fn compile_source(stack: &mut LuaStack, chunk_name: &CStr, source: &[u8]) -> Result<(), String> {
    if stack.push_chunk(chunk_name, source) {
        return Ok(());
    }
    Err(truncate_for_message(stack.to_bytes(stack.get_top()).unwrap_or_default()).into())
}

/// Implements `pcall`. As in Redis, a command's error is returned as a string, not as a table.
fn handle_pcall(stack: &mut LuaStack) -> StackIndex {
    if stack.get_top() == 0 {
        stack.raise_argument_error(1, "value expected");
    }
    if call_with_status(stack, 1) {
        return stack.get_top();
    }
    if stack.get(2) == LuaValue::Table && stack.to_bytes(stack.push_field(2, c"err")).is_none() {
        stack.pop();
    }
    return_with_top_value(stack, LuaValue::Boolean(false))
}

/// Implements `xpcall`. Lua's own calls the handler on top of the failed function's native frames, so a handler that
/// fails in a recursive library function can overflow the thread's stack. This one unwinds first.
fn handle_xpcall(stack: &mut LuaStack) -> StackIndex {
    /// As in Lua, the handler is called again with its own error, about as often as native calls can nest.
    const MAX_HANDLER_CALL_COUNT: usize = 200;
    if stack.get_top() < 2 {
        stack.raise_argument_error(2, "value expected");
    }
    stack.truncate(2);
    stack.insert(1);
    if call_with_status(stack, 2) {
        return stack.get_top() - 1;
    }
    let error_index = stack.get_top();
    let call_count = if stack.is_function(1) { MAX_HANDLER_CALL_COUNT } else { 0 };
    for _ in 0..call_count {
        stack.push_copy(1);
        stack.insert(error_index);
        if stack.call_protected(error_index, None) {
            stack.truncate(error_index.min(stack.get_top()));
            if stack.get_top() < error_index {
                stack.push(LuaValue::Nil);
            }
            return return_with_top_value(stack, LuaValue::Boolean(false));
        }
        stack.check_limits();
    }
    stack.push(LuaValue::String(b"error in error handling"));
    return_with_top_value(stack, LuaValue::Boolean(false))
}

/// Calls the function at `function_index` with the values above it, and replaces them all with `true` and its
/// results. On failure it returns false, and the error replaces the results. An abort is not caught.
fn call_with_status(stack: &mut LuaStack, function_index: StackIndex) -> bool {
    // This is pushed first, because the results may fill the stack.
    stack.push(LuaValue::Boolean(true));
    stack.insert(function_index);
    let has_succeeded = stack.call_protected(function_index + 1, None);
    if !has_succeeded {
        stack.check_limits();
    }
    has_succeeded
}

fn handle_load(stack: &mut LuaStack) -> StackIndex {
    if !stack.is_function(1) {
        stack.raise_type_error(1, "function");
    }
    let top = stack.get_top();
    let mut source = ScriptBuffer::new(stack);
    loop {
        stack.check_limits();
        stack.push_copy(1);
        if !stack.call_protected(top + 1, None) {
            return return_with_top_value(stack, LuaValue::Nil);
        }
        match stack.to_bytes(top + 1) {
            Some([]) => break,
            Some(piece) => source.append_bytes(piece),
            None if stack.get(top + 1) == LuaValue::Nil => break,
            None => {
                stack.truncate(top);
                stack.push(LuaValue::String(b"reader function must return a string"));
                return return_with_top_value(stack, LuaValue::Nil);
            }
        }
        stack.truncate(top);
    }
    stack.truncate(top);
    load_source(stack, &source, b"=(load)")
}

fn load_source(stack: &mut LuaStack, source: &[u8], default_name: &[u8]) -> StackIndex {
    let chunk_name = if stack.get(2) == LuaValue::Nil { default_name } else { stack.get_string_argument(2) };
    let chunk_name =
        CString::new(truncate_at_nul(&chunk_name[..chunk_name.len().min(KIB)])).unwrap_or_default();
    if stack.push_chunk(&chunk_name, source) { 1 } else { return_with_top_value(stack, LuaValue::Nil) }
}

/// Returns two values to Lua: `first_value`, and the value at the top of the stack.
fn return_with_top_value(stack: &mut LuaStack, first_value: LuaValue) -> StackIndex {
    stack.push(first_value);
    stack.insert(stack.get_top() - 1);
    2
}

/// Implements `collectgarbage`. All scripts share the collector, so they may run it but not stop or tune it.
fn handle_collectgarbage(stack: &mut LuaStack) -> StackIndex {
    const DEFAULT_PERCENTAGE: f64 = 200.0;
    stack.check_limits();
    // Lua compares the option as a C string.
    match stack.to_bytes(1).map(truncate_at_nul) {
        Some(b"stop" | b"restart") => return_value(stack, LuaValue::Number(0.0)),
        Some(b"setpause" | b"setstepmul") => return_value(stack, LuaValue::Number(DEFAULT_PERCENTAGE)),
        _ => stack.delegate_to_builtin(),
    }
}
