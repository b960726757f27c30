//! The read-only globals of a script: the subset of Lua 5.1's library that Redis allows, and Redis's additions.

mod base;
mod bit;
pub mod json;
mod msgpack;
pub mod random;
mod readonly;
mod redis;
pub mod registration;
mod strings;
mod structs;
mod tables;

use std::ffi::CStr;

use super::lua::{LuaStack, LuaValue, NativeFunction, StackIndex};
use super::truncate_for_message;

pub use base::compile_source;

type FunctionTable = &'static [(&'static CStr, NativeFunction)];

/// The allowlists for the libraries that have functions which could escape the sandbox.
const ALLOWED_BUILTINS: [(&CStr, &str); 2] = [
    (c"os", "clock"),
    (
        c"_G",
        "_G _VERSION assert collectgarbage coroutine error gcinfo getmetatable ipairs math next os rawequal rawget \
         rawset select setmetatable string table tonumber tostring type",
    ),
];

/// The functions implemented in Rust, by the name of their library table.
const NATIVE_LIBRARIES: [(&CStr, FunctionTable); 11] = [
    (c"_G", base::FUNCTIONS),
    (c"_G", readonly::FUNCTIONS),
    (c"bit", bit::FUNCTIONS),
    (c"cjson", json::FUNCTIONS),
    (c"cmsgpack", msgpack::FUNCTIONS),
    (c"coroutine", base::COROUTINE_FUNCTIONS),
    (c"math", random::FUNCTIONS),
    (c"redis", redis::FUNCTIONS),
    (c"string", strings::FUNCTIONS),
    (c"struct", structs::FUNCTIONS),
    (c"table", tables::FUNCTIONS),
];

const CONSTANTS: [(&CStr, &[(&CStr, LuaValue)]); 3] =
    [(c"cjson", json::CONSTANTS), (c"cmsgpack", msgpack::CONSTANTS), (c"redis", redis::CONSTANTS)];

pub fn install_libraries(stack: &mut LuaStack) {
    stack.open_libraries();
    let globals_index = stack.push_globals();
    for (library_name, allowed_names) in ALLOWED_BUILTINS {
        let table_index = stack.push_field(globals_index, library_name);
        stack.visit_entries(table_index, |stack, key_index, _| {
            if !allowed_names.split(' ').any(|name| stack.get(key_index) == LuaValue::String(name.as_bytes()))
            {
                stack.push_copy(key_index);
                stack.push(LuaValue::Nil);
                stack.set_entry(table_index);
            }
        });
    }
    // This makes Lua's `next` the upvalue of `pairs`.
    add_alias(stack, c"_G", c"next", c"pairs");
    for (library_name, functions) in NATIVE_LIBRARIES {
        let table_index = push_library(stack, globals_index, library_name);
        for &(name, function) in functions {
            // The built-in of this name becomes the upvalue of its replacement, which can then delegate to it.
            stack.push_field(table_index, name);
            stack.push_native_closure(function, 1);
            stack.set_field(table_index, name);
        }
    }
    for (library_name, constants) in CONSTANTS {
        let table_index = stack.push_field(globals_index, library_name);
        for &(name, value) in constants {
            stack.push(value);
            stack.set_field(table_index, name);
        }
    }
    add_alias(stack, c"string", c"gmatch", c"gfind");
    make_globals_readonly(stack, globals_index);
    add_alias(stack, c"_G", c"redis", c"server");
}

fn push_library(stack: &mut LuaStack, globals_index: StackIndex, name: &CStr) -> StackIndex {
    if stack.get(stack.push_field(globals_index, name)) == LuaValue::Nil {
        stack.push_copy(stack.push_table(0, 0));
        stack.set_field(globals_index, name);
    }
    stack.get_top()
}

fn add_alias(stack: &mut LuaStack, library_name: &CStr, name: &CStr, alias: &CStr) {
    let globals_index = stack.push_globals();
    let table_index =
        if library_name == c"_G" { globals_index } else { stack.push_field(globals_index, library_name) };
    stack.push_field(table_index, name);
    stack.set_field(table_index, alias);
}

/// Replaces every table that a script can reach with a read-only proxy.
fn make_globals_readonly(stack: &mut LuaStack, globals_index: StackIndex) {
    reject_unknown_fields(stack, globals_index);
    stack.visit_entries(globals_index, |stack, key_index, value_index| {
        if stack.get(value_index) == LuaValue::Table {
            stack.push_copy(key_index);
            stack.push_readonly_proxy(value_index);
            stack.set_entry(globals_index);
        }
    });
    stack.push_field(globals_index, c"_G");
    stack.set_default_environment();

    // Method calls on strings use the real table, and `getmetatable` returns this substitute.
    let substitute_index = stack.push_table(0, 1);
    stack.push_field(globals_index, c"string");
    stack.set_field(substitute_index, c"__index");
    stack.push(LuaValue::String(b""));
    let string_metatable_index = stack.push_metatable(stack.get_top()).expect("strings have a metatable");
    stack.push_readonly_proxy(substitute_index);
    stack.set_field(string_metatable_index, c"__metatable");
}

/// Makes reading an absent field of the table at `table_index` an error.
fn reject_unknown_fields(stack: &mut LuaStack, table_index: StackIndex) {
    let metatable_index = stack.push_table(0, 1);
    stack.push_native_function(reject_unknown_global);
    stack.set_field(metatable_index, c"__index");
    stack.set_metatable(table_index);
}

fn reject_unknown_global(stack: &mut LuaStack) -> StackIndex {
    let name = stack.to_bytes(2).unwrap_or(stack.get_type_name(2).as_bytes());
    stack.raise_error(format_args!(
        "Script attempted to access nonexistent global variable '{}'",
        truncate_for_message(name)
    ))
}

/// Returns one value from a native function.
fn return_value(stack: &LuaStack, value: LuaValue) -> StackIndex {
    stack.push(value);
    1
}

/// Returns the item count and highest index of the table at `table_index`, or `None` if a key is not a positive integer.
fn measure_sequence(stack: &mut LuaStack, table_index: StackIndex) -> Option<(usize, usize)> {
    let mut dimensions = Some((0, 0));
    stack.visit_entries(table_index, |stack, key_index, _| {
        dimensions = match (dimensions, stack.get(key_index)) {
            (Some((item_count, last_index)), LuaValue::Number(index))
                if index >= 1.0 && index.fract() == 0.0 =>
            {
                Some((item_count + 1, usize::max(last_index, index as usize)))
            }
            _ => None,
        };
    });
    dimensions
}
