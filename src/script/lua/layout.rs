//! The leading fields of structures in `lstate.h` and `lobject.h` of Lua 5.1.5, the final release of 5.1. String
//! interning needs them, and reading the stack through them saves several C calls for each value.

use std::ffi::{c_int, c_void};

#[repr(C)]
pub struct ThreadState {
    _next: *mut c_void,
    _type_tag: u8,
    _color: u8,
    _status: u8,
    /// The first free slot of the stack.
    pub top: *mut StackSlot,
    /// The first slot of the running function.
    pub base: *mut StackSlot,
    pub global_state: *mut GlobalState,
}

#[repr(C)]
pub struct StackSlot {
    _value: f64,
    pub type_tag: c_int,
}

#[repr(C)]
pub struct GlobalState {
    pub buckets: *mut *mut StringHeader,
    pub string_count: u32,
    /// A power of two.
    pub bucket_count: c_int,
    _allocator: *mut c_void,
    pub allocator_data: *mut c_void,
    pub current_color: u8,
}

/// The text and a NUL byte follow it.
#[repr(C, align(8))]
pub struct StringHeader {
    pub next: *mut StringHeader,
    pub type_tag: u8,
    pub color: u8,
    pub keyword_index: u8,
    pub hash: u32,
    pub text_len: usize,
}
