//! Lua's error propagation, implemented with Rust's unwinding. `config.h` connects it to Lua.

use std::ffi::{c_int, c_void};
use std::panic::{self, AssertUnwindSafe};

use mlua_sys::lua_State;

/// The payload that distinguishes a Lua error from a panic. The error's value is on the Lua stack.
struct LuaError;

/// Unwinds to the nearest protected call. If Lua has not set an error code, as when Rust calls this, that call
/// reports a memory error, which needs no error value and runs no message handler.
// SAFETY: the name is unique, and `config.h` declares the same signature.
#[unsafe(export_name = "larder_lua_throw")]
pub(super) extern "C-unwind" fn throw_error() -> ! {
    // Unlike `panic!`, this does not call the panic hook.
    panic::resume_unwind(Box::new(LuaError))
}

/// Calls `function`, and returns 1 if it raised an error.
// SAFETY: the name is unique, and `config.h` declares the same signature.
#[unsafe(export_name = "larder_lua_catch")]
unsafe extern "C-unwind" fn catch_error(
    function: unsafe extern "C-unwind" fn(*mut lua_State, *mut c_void),
    state: *mut lua_State,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: Lua passes the arguments that `function` expects.
    match panic::catch_unwind(AssertUnwindSafe(|| unsafe { function(state, argument) })) {
        Ok(()) => 0,
        Err(payload) if payload.is::<LuaError>() => 1,
        Err(payload) => panic::resume_unwind(payload),
    }
}

/// Passes an error in a coroutine that is not running, such as a denied allocation, to the running one. If this
/// returned, Lua would exit the process.
pub(super) extern "C-unwind" fn handle_unprotected_error(_state: *mut lua_State) -> c_int {
    throw_error()
}
