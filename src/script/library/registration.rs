//! The globals of a function library while it loads, which have little more than `redis.register_function`.

use std::ffi::CStr;

use super::redis::raise_error_reply;
use super::reject_unknown_fields;
use crate::script::ScriptFlags;
use crate::script::functions::{CompiledFunction, check_name};
use crate::script::lua::{LuaStack, LuaValue, StackIndex};

const LOAD_GLOBALS_REGISTRY_KEY: &CStr = c"load_globals";
/// The fields of `redis` that a loading library can use.
const LOAD_FIELD_NAMES: [&CStr; 7] = [
    c"log",
    c"LOG_DEBUG",
    c"LOG_VERBOSE",
    c"LOG_NOTICE",
    c"LOG_WARNING",
    c"REDIS_VERSION",
    c"REDIS_VERSION_NUM",
];
/// The fields of `redis` that only EVAL has.
const EVAL_FIELD_NAMES: [&CStr; 3] = [c"breakpoint", c"debug", c"replicate_commands"];

/// Adapts a new VM to functions.
pub fn install_function_api(stack: &mut LuaStack) {
    let globals_index = stack.push_globals();
    let redis_metatable_index = push_proxy_metatable(stack, c"redis");
    let redis_index = stack.push_field(redis_metatable_index, c"__index");
    let eval_globals = [c"KEYS", c"ARGV"].map(|name| (globals_index, name));
    for (table_index, name) in
        EVAL_FIELD_NAMES.map(|name| (redis_index, name)).into_iter().chain(eval_globals)
    {
        stack.push(LuaValue::Nil);
        stack.set_field(table_index, name);
    }

    let api_index = stack.push_table(0, 0);
    for name in LOAD_FIELD_NAMES {
        stack.push_field(redis_index, name);
        stack.set_field(api_index, name);
    }
    stack.push_native_function(handle_register_function);
    stack.set_field(api_index, c"register_function");
    reject_unknown_fields(stack, api_index);

    let registry_index = stack.push_registry();
    let load_globals_index = stack.push_table(0, 0);
    for name in [c"redis", c"server"] {
        stack.push_readonly_proxy(api_index);
        stack.set_field(load_globals_index, name);
    }
    reject_unknown_fields(stack, load_globals_index);
    stack.set_field(registry_index, LOAD_GLOBALS_REGISTRY_KEY);
}

/// Selects the table in which all Lua code finds its globals. A function shares the environment of the library that
/// defined it, so the environment has to change after loading.
pub fn select_globals(stack: &mut LuaStack, is_loading: bool) {
    let top = stack.get_top();
    let metatable_index = push_proxy_metatable(stack, c"_G");
    if is_loading {
        stack.push_field(stack.push_registry(), LOAD_GLOBALS_REGISTRY_KEY);
    } else {
        stack.push_globals();
    }
    stack.set_field(metatable_index, c"__index");
    stack.truncate(top);
}

/// Pushes the metatable of the read-only proxy in the global `name`.
fn push_proxy_metatable(stack: &LuaStack, name: &CStr) -> StackIndex {
    stack.push_metatable(stack.push_field(stack.push_globals(), name)).expect("a proxy has a metatable")
}

/// The arguments of `redis.register_function`. The values stay on the stack.
#[derive(Default)]
struct Registration {
    name_index: StackIndex,
    callback_index: StackIndex,
    description_index: StackIndex,
    flags: Option<ScriptFlags>,
}

fn handle_register_function(stack: &mut LuaStack) -> StackIndex {
    if let Err(message) = register_function(stack) {
        raise_error_reply(stack, &format!("ERR {message}"));
    }
    0
}

fn register_function(stack: &mut LuaStack) -> Result<(), String> {
    let mut registered_functions = stack.context.registered_functions.borrow_mut();
    let functions = registered_functions
        .as_mut()
        .ok_or("redis.register_function can only be called on FUNCTION LOAD command")?;
    let registration = match stack.get_top() {
        1 => parse_named_arguments(stack)?,
        2 if stack.to_bytes(1).is_none() => {
            Err("first argument to redis.register_function must be a string")?
        }
        2 if !stack.is_function(2) => Err("second argument to redis.register_function must be a function")?,
        2 => Registration { name_index: 1, callback_index: 2, ..Registration::default() },
        _ => Err("wrong number of arguments to redis.register_function")?,
    };
    let name = check_name("Function", stack.to_bytes(registration.name_index).unwrap_or_default())?;
    let description = stack.to_bytes(registration.description_index);
    let size_bytes = CompiledFunction::estimate_bytes(name, description);
    let ((key, name, description), reservation) = stack.reserve_memory(size_bytes, || {
        (name.as_bytes().to_ascii_lowercase().into_boxed_slice(), name.into(), description.map(Box::from))
    });
    if functions.contains_key(&key) {
        return Err("Function already exists in the library".into());
    }
    stack.push_copy(registration.callback_index);
    let callback = stack.create_registry_ref();
    let flags = registration.flags.unwrap_or(ScriptFlags::empty());
    functions.insert(key, CompiledFunction { name, description, flags, callback });
    // `release_functions` releases these bytes.
    std::mem::forget(reservation);
    Ok(())
}

fn parse_named_arguments(stack: &mut LuaStack) -> Result<Registration, String> {
    if stack.get(1) != LuaValue::Table {
        return Err(
            "calling redis.register_function with a single argument is only applicable to Lua table \
                    (representing named arguments)."
                .into(),
        );
    }
    let mut registration = Registration::default();
    stack.push(LuaValue::Nil);
    while stack.push_next_entry(1) {
        let value_index = stack.get_top();
        let key = match stack.get(value_index - 1) {
            LuaValue::String(key) => key[..key.len().min(16)].to_ascii_lowercase(),
            LuaValue::Number(_) => Vec::new(),
            _ => return Err("named argument key given to redis.register_function is not a string".into()),
        };
        let require_type = |is_valid, name, type_name| match is_valid {
            true => Ok(value_index),
            false => Err(format!("{name} argument given to redis.register_function must be a {type_name}")),
        };
        let is_string = stack.to_bytes(value_index).is_some();
        match &key[..] {
            b"function_name" => registration.name_index = require_type(is_string, "function_name", "string")?,
            b"description" => {
                registration.description_index = require_type(is_string, "description", "string")?
            }
            b"callback" => {
                registration.callback_index =
                    require_type(stack.is_function(value_index), "callback", "function")?
            }
            b"flags" => registration.flags = Some(parse_flags(stack, value_index)?),
            _ => return Err("unknown argument given to redis.register_function".into()),
        }
        stack.push_copy(value_index - 1);
    }
    match registration {
        Registration { name_index: 0, .. } => {
            Err("redis.register_function must get a function name argument".into())
        }
        Registration { callback_index: 0, .. } => {
            Err("redis.register_function must get a callback argument".into())
        }
        _ => Ok(registration),
    }
}

fn parse_flags(stack: &mut LuaStack, table_index: StackIndex) -> Result<ScriptFlags, &'static str> {
    if stack.get(table_index) != LuaValue::Table {
        return Err("flags argument to redis.register_function must be a table representing function flags");
    }
    let mut flags = ScriptFlags::empty();
    for item_index in 1..=stack.get_length(table_index) {
        stack.check_limits();
        let name = stack.to_bytes(stack.push_item(table_index, item_index)).unwrap_or_default();
        let flag = ScriptFlags::find_flag(|flag_name| flag_name.eq_ignore_ascii_case(name));
        flags |= flag.ok_or("unknown flag given")?;
        stack.pop();
    }
    Ok(flags)
}
