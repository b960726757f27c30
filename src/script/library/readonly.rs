//! Read-only tables, which let all scripts share one environment.
//!
//! Lua 5.1 has none, so a script sees an empty *proxy* whose metatable forwards reads to the real table and rejects
//! writes. The functions that bypass metatables are replaced with ones that recognize a proxy.

use super::{FunctionTable, return_value};
use crate::script::lua::{LuaStack, LuaValue, StackIndex};

pub const FUNCTIONS: FunctionTable = &[
    (c"getmetatable", handle_getmetatable),
    (c"next", handle_next),
    (c"pairs", handle_pairs),
    (c"rawget", |stack| {
        resolve_proxy_argument(stack);
        stack.delegate_to_builtin()
    }),
    (c"rawset", delegate_write),
    (c"setmetatable", delegate_write),
];

const READONLY_MESSAGE: &str = "Attempt to modify a readonly table";

impl LuaStack<'_> {
    /// Pushes a read-only view of the table at `table_index`. Tables in it stay writable unless they are proxies too.
    pub fn push_readonly_proxy(&mut self, table_index: StackIndex) -> StackIndex {
        let proxy_index = self.push_table(0, 0);
        let metatable_index = self.push_table(0, 4);
        self.push_copy(table_index);
        self.set_field(metatable_index, c"__index");
        self.push_native_function(|stack| stack.raise_error(READONLY_MESSAGE));
        self.set_field(metatable_index, c"__newindex");
        self.push(LuaValue::Boolean(false));
        self.set_field(metatable_index, c"__metatable");
        // Scripts cannot reach the registry, so they cannot forge this key.
        self.push_registry();
        self.push_copy(table_index);
        self.set_entry(metatable_index);
        self.set_metatable(proxy_index);
        proxy_index
    }
}

/// Pushes the real table if the first argument is a proxy, and returns its index.
fn push_proxied_table(stack: &mut LuaStack) -> Option<StackIndex> {
    if stack.get(1) != LuaValue::Table {
        return None;
    }
    let result_index = stack.push_metatable(1)?;
    stack.push_registry();
    stack.look_up_key(result_index);
    stack.collapse_to(result_index);
    if stack.get(result_index) == LuaValue::Nil {
        stack.pop();
        return None;
    }
    Some(result_index)
}

/// Replaces the first argument with the real table if it is a proxy.
pub fn resolve_proxy_argument(stack: &mut LuaStack) {
    if push_proxied_table(stack).is_some() {
        stack.replace(1);
    }
}

/// Raises an error if the first argument is a proxy. As in Redis, it has no source location.
pub fn check_writable_argument(stack: &mut LuaStack) {
    if push_proxied_table(stack).is_some() {
        stack.push(LuaValue::String(READONLY_MESSAGE.as_bytes()));
        stack.raise_top_value();
    }
}

fn delegate_write(stack: &mut LuaStack) -> StackIndex {
    check_writable_argument(stack);
    stack.delegate_to_builtin()
}

fn handle_getmetatable(stack: &mut LuaStack) -> StackIndex {
    let Some(table_index) = push_proxied_table(stack) else { return stack.delegate_to_builtin() };
    let Some(metatable_index) = stack.push_metatable(table_index) else {
        return return_value(stack, LuaValue::Nil);
    };
    stack.push_readonly_proxy(metatable_index);
    1
}

fn handle_next(stack: &mut LuaStack) -> StackIndex {
    stack.check_table_argument(1);
    resolve_proxy_argument(stack);
    if stack.get_top() == 1 {
        stack.push(LuaValue::Nil);
    }
    stack.truncate(2);
    if stack.push_next_entry(1) { 2 } else { return_value(stack, LuaValue::Nil) }
}

/// Implements `pairs`. Its upvalue is Lua's own `next`, which is faster than [`handle_next`].
fn handle_pairs(stack: &mut LuaStack) -> StackIndex {
    stack.check_table_argument(1);
    if push_proxied_table(stack).is_some() {
        stack.push_native_function(handle_next);
    } else {
        stack.push_upvalue(1);
    }
    stack.push_copy(1);
    stack.push(LuaValue::Nil);
    3
}
