//! Compiles source text. The compiler allocates through the VM, so its memory counts against the script's limit.

use std::ffi::{CStr, c_char, c_void};
use std::mem;
use std::time::Instant;

use mlua_sys::{self as ffi, lua_State};

use super::LuaStack;
use crate::script::context::{AbortReason, MAX_COMPILE_TIME};

/// The limits are checked each time the compiler has read this much. Some expressions compile in quadratic time.
const READ_BYTES: usize = 1024;

struct SourceReader<'r, 'vm> {
    stack: &'r LuaStack<'vm>,
    next_piece: &'r [u8],
    remaining_source: &'r [u8],
    started_at: Instant,
}

impl LuaStack<'_> {
    /// Compiles `source` and pushes it as a function. On failure it returns false and pushes the error message.
    pub fn push_chunk(&mut self, name: &CStr, source: &[u8]) -> bool {
        // The lexer buffers each token, so the memory limit also keeps its 32-bit counters from overflowing
        // (CVE-2025-46819).
        self.reserve_slots();
        self.collect_garbage_if_due(source.len());
        // Lua loads its input as unverified bytecode if the first byte is ESC, so the first byte is a space.
        let mut reader = SourceReader {
            stack: self,
            next_piece: b" ",
            remaining_source: source,
            started_at: Instant::now(),
        };
        // SAFETY: `read_source` expects this pointer, and `lua_load` catches errors. The collector is stopped,
        // because it would free the chunk's name while the parser uses it (CVE-2025-49844).
        let status = unsafe {
            ffi::lua_gc(self.state, ffi::LUA_GCSTOP, 0);
            let status = ffi::lua_load(self.state, read_source, (&raw mut reader).cast(), name.as_ptr());
            ffi::lua_gc(self.state, ffi::LUA_GCRESTART, 0);
            status
        };
        self.check_limits();
        status == ffi::LUA_OK
    }
}

unsafe extern "C-unwind" fn read_source(
    _state: *mut lua_State,
    reader: *mut c_void,
    piece_len: *mut usize,
) -> *const c_char {
    // SAFETY: `push_chunk` passes a live reader, and Lua a writable length.
    let (reader, piece_len) = unsafe { (&mut *reader.cast::<SourceReader>(), &mut *piece_len) };
    if reader.started_at.elapsed() > MAX_COMPILE_TIME {
        reader.stack.context.abort_script(AbortReason::CompileTimeLimit);
    }
    reader.stack.check_limits();
    let next_piece;
    (next_piece, reader.remaining_source) =
        reader.remaining_source.split_at(reader.remaining_source.len().min(READ_BYTES));
    let piece = mem::replace(&mut reader.next_piece, next_piece);
    *piece_len = piece.len();
    piece.as_ptr().cast()
}
