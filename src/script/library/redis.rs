//! The `redis` table: commands, replies and the log.

use std::ffi::CStr;
use std::fmt::NumBuffer;
use std::io::Write;

use super::{FunctionTable, return_value, truncate_for_message};
use crate::memory::KIB;
use crate::resp::{Args, OwnedArgs, ReplyWriter, RespVersion};
use crate::script::buffer::ScriptBuffer;
use crate::script::from_resp::{push_reply, push_single_field_table};
use crate::script::lua::{LuaStack, LuaValue, StackIndex};
use crate::script::to_resp::trim_line_breaks;
use crate::script::{ScriptDigest, ScriptHost};
use crate::util::number::format_double;

pub const FUNCTIONS: FunctionTable = &[
    (c"acl_check_cmd", handle_acl_check_cmd),
    (c"call", |stack| if call_command(stack) { 1 } else { stack.raise_top_value() }),
    (c"error_reply", handle_error_reply),
    (c"log", handle_log),
    (c"pcall", |stack| {
        call_command(stack);
        1
    }),
    (c"set_repl", handle_set_repl),
    (c"setresp", handle_setresp),
    (c"sha1hex", handle_sha1hex),
    (c"status_reply", |stack| {
        wrap_string_argument(stack, |stack, text| {
            push_single_field_table(stack, c"ok", LuaValue::String(text))
        })
    }),
    // `breakpoint`, `debug` and `replicate_commands` behave as in Redis when no debugger is attached.
    (c"breakpoint", |stack| return_value(stack, LuaValue::Boolean(false))),
    (c"debug", |_| 0),
    (c"replicate_commands", |stack| return_value(stack, LuaValue::Boolean(true))),
];

pub const CONSTANTS: &[(&CStr, LuaValue)] = &[
    (c"LOG_DEBUG", LuaValue::Number(0.0)),
    (c"LOG_VERBOSE", LuaValue::Number(1.0)),
    (c"LOG_NOTICE", LuaValue::Number(2.0)),
    (c"LOG_WARNING", LuaValue::Number(3.0)),
    (c"REPL_NONE", LuaValue::Number(0.0)),
    (c"REPL_AOF", LuaValue::Number(1.0)),
    (c"REPL_REPLICA", LuaValue::Number(2.0)),
    (c"REPL_SLAVE", LuaValue::Number(2.0)),
    (c"REPL_ALL", LuaValue::Number(3.0)),
    (c"REDIS_VERSION", LuaValue::String(b"7.4.0")),
    (c"REDIS_VERSION_NUM", LuaValue::Number(0x07_04_00 as f64)),
];

/// Runs the command in the Lua arguments and pushes its reply. Returns false if the reply is an error.
fn call_command(stack: &mut LuaStack) -> bool {
    let mut reply = stack.context.reply.borrow_mut();
    reply.clear();
    if let Err(message) = call_host(stack, |host, args| host.call_command(args, &mut reply)) {
        reply.write_error(message);
    }
    stack.truncate(0);
    let drained_reply;
    let mut resp_bytes = match reply.as_slice() {
        Some(resp_bytes) => resp_bytes,
        None => {
            drained_reply = drain_reply(stack, &mut reply);
            &drained_reply
        }
    };
    let is_error = resp_bytes.starts_with(b"-");
    push_reply(stack, &mut resp_bytes);
    !is_error
}

/// Drains a non-contiguous `reply` into one buffer.
fn drain_reply<'vm>(stack: &mut LuaStack<'vm>, reply: &mut ReplyWriter) -> ScriptBuffer<'vm> {
    let mut resp_bytes = ScriptBuffer::with_capacity(stack, reply.len());
    let mut is_complete = true;
    while is_complete && !reply.is_empty() {
        is_complete = reply.send_bytes(|slices| resp_bytes.write_vectored(slices)).is_ok();
    }
    if !is_complete {
        reply.clear();
        raise_error_reply(stack, "ERR the command's reply could not be read");
    }
    resp_bytes
}

/// Converts the Lua arguments to a request, and calls `operation` with the host and that request.
fn call_host<R>(
    stack: &LuaStack,
    operation: impl FnOnce(&mut dyn ScriptHost, Args) -> R,
) -> Result<R, &'static str> {
    /// Covers a formatted number, or an argument's offsets in the request.
    const OVERHEAD_BYTES_PER_ARGUMENT: usize = 32;
    const MAX_RETAINED_REQUEST_BYTES: usize = 16 * KIB;
    let argument_count = stack.get_top();
    if argument_count == 0 {
        return Err("ERR Please specify at least one argument for this redis lib call");
    }
    let iter_values = || (1..argument_count + 1).map(|index| stack.get(index));
    let argument_sizes = iter_values().map(|value| {
        OVERHEAD_BYTES_PER_ARGUMENT + if let LuaValue::String(text) = value { text.len() } else { 0 }
    });
    let request_bytes = argument_sizes.sum();
    stack.check_limits();
    let (mut request, _reservation) = stack.reserve_memory(request_bytes, || {
        let mut request = stack.context.request.take();
        request.clear();
        if request_bytes > MAX_RETAINED_REQUEST_BYTES {
            request.reserve(request_bytes);
        }
        request
    });
    for value in iter_values() {
        match value {
            LuaValue::String(text) => request.push(text),
            LuaValue::Number(number) => push_number(&mut request, number),
            _ => return Err("ERR Lua redis lib command arguments must be strings or integers"),
        }
    }
    let result = stack.context.host.with_host(|host| operation(host, request.as_args()));
    if request.get_heap_bytes() <= MAX_RETAINED_REQUEST_BYTES {
        stack.context.request.replace(request);
    }
    Ok(result.expect("scripts run with a host"))
}

/// Appends `number` to `request` at full precision, unlike `tostring`, which keeps 14 digits.
fn push_number(request: &mut OwnedArgs, number: f64) {
    if number as i64 as f64 == number && number.abs() <= (i64::MAX / 2) as f64 {
        request.push((number as i64).format_into(&mut NumBuffer::new()).as_bytes());
    } else {
        request.push(format_double(number).as_bytes());
    }
}

/// Raises the table `{err = message}`.
pub(super) fn raise_error_reply(stack: &mut LuaStack, message: &str) -> ! {
    push_single_field_table(stack, c"err", LuaValue::String(message.as_bytes()));
    stack.raise_top_value()
}

fn handle_acl_check_cmd(stack: &mut LuaStack) -> StackIndex {
    match call_host(stack, |host, args| host.is_command_permitted(args)).flatten() {
        Ok(is_permitted) => return_value(stack, LuaValue::Boolean(is_permitted)),
        Err(message) => raise_error_reply(stack, message),
    }
}

fn wrap_string_argument(stack: &mut LuaStack, push_wrapped: fn(&mut LuaStack, &[u8])) -> StackIndex {
    if stack.get_top() == 1 && matches!(stack.get(1), LuaValue::String(_)) {
        stack.with_string_argument(1, push_wrapped);
    } else {
        push_single_field_table(stack, c"err", LuaValue::String(b"ERR wrong number or type of arguments"));
    }
    1
}

/// Implements `redis.error_reply`. A message without a space has no error code, so `ERR` is prepended.
fn handle_error_reply(stack: &mut LuaStack) -> StackIndex {
    wrap_string_argument(stack, |stack, text| {
        let text = text.strip_prefix(b"-").unwrap_or(text);
        let mut message = ScriptBuffer::new(stack);
        message.append_bytes(if text.contains(&b' ') { b"" } else { b"ERR " });
        message.append_bytes(trim_line_breaks(text));
        push_single_field_table(stack, c"err", LuaValue::String(&message));
    })
}

fn handle_sha1hex(stack: &mut LuaStack) -> StackIndex {
    if stack.get_top() != 1 {
        raise_error_reply(stack, "ERR wrong number of arguments");
    }
    return_value(stack, LuaValue::String(&ScriptDigest::from_source(stack.to_bytes(1).unwrap_or_default())))
}

fn handle_log(stack: &mut LuaStack) -> StackIndex {
    if stack.get_top() < 2 {
        raise_error_reply(stack, "ERR redis.log() requires two arguments or more.");
    }
    let Some(log_level) = stack.to_number(1) else {
        raise_error_reply(stack, "ERR First argument must be a number (log level).")
    };
    let fragments: Vec<_> = (2..=stack.get_top())
        .filter_map(|index| stack.to_bytes(index))
        .take(64)
        .map(truncate_for_message)
        .collect();
    // Logged as a quoted field, so that the text cannot forge a log line.
    let text = fragments.join(" ");
    match log_level as i64 {
        0 => tracing::trace!(?text, "script"),
        1 => tracing::debug!(?text, "script"),
        2 => tracing::info!(?text, "script"),
        3 => tracing::warn!(?text, "script"),
        _ => raise_error_reply(stack, "ERR Invalid log level."),
    }
    0
}

fn handle_setresp(stack: &mut LuaStack) -> StackIndex {
    let protocol = match (stack.get_top(), stack.to_number(1).map(|version| version as i64)) {
        (1, Some(2)) => RespVersion::Resp2,
        (1, Some(3)) => RespVersion::Resp3,
        (1, _) => raise_error_reply(stack, "ERR RESP version must be 2 or 3."),
        _ => raise_error_reply(stack, "ERR redis.setresp() requires one argument."),
    };
    stack.context.reply.borrow_mut().protocol = protocol;
    0
}

/// Implements `redis.set_repl`, which validates its argument and has no other effect.
fn handle_set_repl(stack: &mut LuaStack) -> StackIndex {
    match (stack.get_top(), stack.to_number(1).unwrap_or(0.0) as i64) {
        (1, 0..=3) => 0,
        (1, _) => raise_error_reply(
            stack,
            "ERR Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.",
        ),
        _ => raise_error_reply(stack, "ERR redis.set_repl() requires one argument."),
    }
}
