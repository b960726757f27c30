//! Raising errors, validating arguments, and stopping a script that exceeds its limits.

use std::ffi::{CStr, CString, c_int};
use std::fmt::Display;
use std::mem;

use mlua_sys as ffi;

use super::number::truncate_to_i64;
use super::unwind::throw_error;
use super::vm::schedule_hook;
use super::{LuaStack, LuaValue, StackIndex};
use crate::script::truncate_for_message;

impl LuaStack<'_> {
    /// Returns the source name and line of the innermost Lua function.
    pub fn find_source_location(&self) -> Option<(String, c_int)> {
        // SAFETY: zeroes are valid for this C structure, in which Lua sets `source` to a C string.
        unsafe {
            let mut frame: ffi::lua_Debug = mem::zeroed();
            // Lua counts each tail call as a level, so a stack can have billions.
            for level in 0..100 {
                if ffi::lua_getstack(self.state, level, &raw mut frame) == 0 {
                    break;
                }
                ffi::lua_getinfo(self.state, c"Sl".as_ptr(), &raw mut frame);
                if frame.currentline > 0 {
                    let source_name = truncate_for_message(CStr::from_ptr(frame.source).to_bytes());
                    return Some((source_name.into(), frame.currentline));
                }
            }
        }
        None
    }

    /// Raises the top value as the error.
    pub fn raise_top_value(&self) -> ! {
        self.check_index(self.get_top());
        // SAFETY: the stack is not empty, and a protected call catches the error.
        unsafe { ffi::lua_error(self.state) }
    }

    /// Raises `message`, prefixed with the caller's source name and line.
    pub fn raise_error(&self, message: impl Display) -> ! {
        let message = convert_to_c_string(message);
        // SAFETY: these functions grow the stack for the two strings, which `lua_concat` joins.
        unsafe {
            ffi::luaL_where(self.state, 1);
            ffi::lua_pushfstring(self.state, c"%s".as_ptr(), message.as_ptr());
            ffi::lua_concat(self.state, 2);
        }
        self.raise_top_value()
    }

    /// Raises the "bad argument" error for the argument at `index`.
    pub fn raise_argument_error(&self, index: StackIndex, reason: impl Display) -> ! {
        let reason = convert_to_c_string(reason);
        // SAFETY: `reason` is a C string, and `index` is only printed.
        unsafe { ffi::luaL_argerror(self.state, index, reason.as_ptr()) };
        unreachable!("luaL_argerror raises an error")
    }

    pub fn raise_type_error(&self, index: StackIndex, expected_type: &str) -> ! {
        self.raise_argument_error(
            index,
            format_args!("{expected_type} expected, got {}", self.get_type_name(index)),
        )
    }

    pub fn get_number_argument(&self, index: StackIndex) -> f64 {
        self.to_number(index).unwrap_or_else(|| self.raise_type_error(index, "number"))
    }

    /// Returns the argument at `index` truncated to an integer.
    pub fn get_integer_argument(&self, index: StackIndex) -> i64 {
        truncate_to_i64(self.get_number_argument(index))
    }

    /// Returns the argument at `index` truncated to an integer, or `None` if it is nil or missing.
    pub fn get_optional_integer(&self, index: StackIndex) -> Option<i64> {
        (self.get(index) != LuaValue::Nil).then(|| self.get_integer_argument(index))
    }

    pub fn get_string_argument(&self, index: StackIndex) -> &[u8] {
        self.to_bytes(index).unwrap_or_else(|| self.raise_type_error(index, "string"))
    }

    pub fn check_table_argument(&self, index: StackIndex) {
        if self.get_type_tag(index) != ffi::LUA_TTABLE {
            self.raise_type_error(index, "table");
        }
    }

    /// Raises an error if the script has been aborted. Rust loops whose iteration count a script controls must
    /// call this.
    #[inline]
    pub fn check_limits(&self) {
        if self.context.should_abort() {
            self.raise_abort();
        }
    }

    /// A cheaper [`Self::check_limits`], for loops with short iterations.
    #[inline]
    pub fn count_step(&self) {
        if self.context.should_abort_after_step() {
            self.raise_abort();
        }
    }

    /// Unwinds a script that has been aborted.
    #[cold]
    pub fn raise_abort(&self) -> ! {
        // The next instruction raises the error again, so `pcall` cannot suppress it.
        // SAFETY: the state belongs to a `LuaVm`.
        unsafe { schedule_hook(self.state, 1) };
        // `lua_error` needs an error value and runs the message handler, and either could allocate.
        throw_error()
    }
}

fn convert_to_c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "")).unwrap_or_default()
}
