//! The stack of one native call: reading, pushing and popping values.
//!
//! Lua validates neither indexes, nor types, nor the stack's capacity, so every method does.
//! Methods that can remove a value take `&mut self`, so a borrowed string cannot be garbage collected.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::{ptr, slice};

use mlua_sys::{self as ffi, lua_State};

use super::layout::ThreadState;
use super::vm::get_context;
use crate::script::context::ScriptContext;

/// A 1-based index into the stack. The first argument is at 1.
pub type StackIndex = c_int;

/// The stack slots that a method may use after [`LuaStack::reserve_slots`].
const WORKING_SLOT_COUNT: c_int = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum LuaValue<'s> {
    /// Also represents a missing argument.
    Nil,
    Boolean(bool),
    Number(f64),
    String(&'s [u8]),
    Table,
    /// `cjson.null`.
    Null,
    Other,
}

pub struct LuaStack<'vm> {
    pub(super) state: *mut lua_State,
    pub context: &'vm ScriptContext,
    /// The values up to this index are borrowed, and must not be removed.
    borrowed_top: StackIndex,
    /// The highest index that is known to be allocated.
    capacity: Cell<StackIndex>,
}

impl LuaStack<'_> {
    /// # Safety
    /// `state` must be a thread of a [`LuaVm`](super::LuaVm), at the start of a C function or a hook in a
    /// protected call. The result must not outlive that call.
    #[inline]
    pub(super) unsafe fn new(state: *mut lua_State) -> Self {
        // SAFETY: the caller guarantees that the VM outlives the result.
        let context = unsafe { get_context(state) };
        let stack = Self { state, context, borrowed_top: 0, capacity: Cell::new(0) };
        stack.capacity.set(stack.get_top() + ffi::LUA_MINSTACK);
        stack
    }

    /// Makes sure that [`WORKING_SLOT_COUNT`] values can be pushed, and returns the index of the next value.
    #[inline]
    pub(super) fn reserve_slots(&self) -> StackIndex {
        let top = self.get_top();
        if top + WORKING_SLOT_COUNT > self.capacity.get() && !self.try_grow(4 * WORKING_SLOT_COUNT) {
            self.raise_error("stack overflow");
        }
        top + 1
    }

    /// Allocates `slot_count` slots above the top. Returns false if a C function may not have that many.
    pub fn try_grow(&self, slot_count: c_int) -> bool {
        // SAFETY: the state is live.
        let has_grown = unsafe { ffi::lua_checkstack(self.state, slot_count) } != 0;
        if has_grown {
            self.capacity.set(self.capacity.get().max(self.get_top() + slot_count));
        }
        has_grown
    }

    #[inline]
    pub fn get_top(&self) -> StackIndex {
        let thread = self.state.cast::<ThreadState>();
        // SAFETY: the state is live, and both pointers are into its stack.
        unsafe { (*thread).top.offset_from((*thread).base) as StackIndex }
    }

    #[inline]
    pub(super) fn get_type_tag(&self, index: StackIndex) -> c_int {
        if index < 1 || index > self.get_top() {
            return ffi::LUA_TNONE;
        }
        // SAFETY: `index` was checked above.
        unsafe { (*(*self.state.cast::<ThreadState>()).base.add(index as usize - 1)).type_tag }
    }

    #[inline]
    pub(super) fn check_index(&self, index: StackIndex) -> StackIndex {
        assert!((1..=self.get_top()).contains(&index));
        index
    }

    #[inline]
    pub(super) fn assert_removable(&self, value_count: c_int) {
        assert!((0..=self.get_top() - self.borrowed_top).contains(&value_count));
    }

    #[inline]
    pub fn get(&self, index: StackIndex) -> LuaValue<'_> {
        // SAFETY: each call reads a valid index as the type that its tag reports.
        unsafe {
            match self.get_type_tag(index) {
                ffi::LUA_TNONE | ffi::LUA_TNIL => LuaValue::Nil,
                ffi::LUA_TBOOLEAN => LuaValue::Boolean(ffi::lua_toboolean(self.state, index) != 0),
                ffi::LUA_TNUMBER => LuaValue::Number(ffi::lua_tonumber(self.state, index)),
                ffi::LUA_TSTRING => LuaValue::String(self.read_string(index)),
                ffi::LUA_TTABLE => LuaValue::Table,
                ffi::LUA_TLIGHTUSERDATA => LuaValue::Null,
                _ => LuaValue::Other,
            }
        }
    }

    pub fn is_truthy(&self, index: StackIndex) -> bool {
        !matches!(self.get(index), LuaValue::Nil | LuaValue::Boolean(false))
    }

    pub fn get_type_name(&self, index: StackIndex) -> &'static str {
        // SAFETY: the type tag comes from Lua, whose type names are static C strings.
        unsafe { CStr::from_ptr(ffi::lua_typename(self.state, self.get_type_tag(index))) }
            .to_str()
            .unwrap_or_default()
    }

    /// Returns the value at `index` if it is a number or a numeric string.
    pub fn to_number(&self, index: StackIndex) -> Option<f64> {
        if self.get_type_tag(index) == ffi::LUA_TNONE {
            return None;
        }
        // SAFETY: `index` was checked above.
        unsafe {
            let number = ffi::lua_tonumber(self.state, index);
            (number != 0.0 || ffi::lua_isnumber(self.state, index) != 0).then_some(number)
        }
    }

    /// Returns the value at `index` if it is a string or a number. A number is converted to a string in place.
    pub fn to_bytes(&self, index: StackIndex) -> Option<&[u8]> {
        // SAFETY: the type is checked first.
        matches!(self.get_type_tag(index), ffi::LUA_TSTRING | ffi::LUA_TNUMBER)
            .then(|| unsafe { self.read_string(index) })
    }

    /// # Safety
    /// The value at `index` must be a string or a number.
    unsafe fn read_string(&self, index: StackIndex) -> &[u8] {
        let mut text_len = 0;
        // SAFETY: Lua strings never move or change, and this one stays on the stack while `self` is borrowed.
        unsafe {
            let text_pointer = ffi::lua_tolstring(self.state, index, &raw mut text_len);
            slice::from_raw_parts(text_pointer.cast(), text_len)
        }
    }

    /// Calls `task` with the string argument at `index`, and with mutable access to the stack above it.
    pub fn with_string_argument<R>(
        &mut self,
        index: StackIndex,
        task: impl FnOnce(&mut Self, &[u8]) -> R,
    ) -> R {
        let text = ptr::from_ref(self.get_string_argument(index));
        let mut upper_stack =
            Self { borrowed_top: self.borrowed_top.max(index), capacity: self.capacity.clone(), ..*self };
        // SAFETY: `upper_stack` panics rather than remove the string, and `self` is mutably borrowed.
        task(&mut upper_stack, unsafe { &*text })
    }

    /// Pushes a scalar `value`. Tables and functions have their own methods, and are pushed as nil here.
    #[inline]
    pub fn push(&self, value: LuaValue) {
        self.reserve_slots();
        if let LuaValue::String(text) = value {
            self.collect_garbage_if_due(text.len());
        }
        // SAFETY: the stack has a free slot.
        unsafe {
            match value {
                LuaValue::Nil | LuaValue::Table | LuaValue::Other => ffi::lua_pushnil(self.state),
                LuaValue::Boolean(value) => ffi::lua_pushboolean(self.state, value.into()),
                LuaValue::Number(number) => ffi::lua_pushnumber(self.state, number),
                LuaValue::String(text) => ffi::lua_pushlstring_(self.state, text.as_ptr().cast(), text.len()),
                LuaValue::Null => ffi::lua_pushlightuserdata(self.state, ptr::null_mut()),
            }
        }
    }

    pub fn push_copy(&self, index: StackIndex) {
        self.reserve_slots();
        // SAFETY: `check_index` validates `index`, and the stack has a free slot.
        unsafe { ffi::lua_pushvalue(self.state, self.check_index(index)) }
    }

    /// Removes every value above the index `new_top`.
    #[inline]
    pub fn truncate(&mut self, new_top: StackIndex) {
        self.assert_removable(self.get_top() - new_top);
        // SAFETY: the stack only shrinks.
        unsafe { ffi::lua_settop(self.state, new_top) }
    }

    #[inline]
    pub fn pop(&mut self) {
        self.truncate(self.get_top() - 1);
    }

    /// Moves the top value to `index`, shifting the values from there up by one.
    pub fn insert(&mut self, index: StackIndex) {
        // SAFETY: `check_index` validates `index`, and no value is removed.
        unsafe {
            self.assert_removable(self.get_top() - index + 1);
            ffi::lua_insert(self.state, self.check_index(index));
        }
    }

    /// Pops the top value, and stores it at `index`.
    pub fn replace(&mut self, index: StackIndex) {
        self.assert_removable(self.get_top() - index + 1);
        // SAFETY: `check_index` validates `index`, and neither value is borrowed.
        unsafe { ffi::lua_replace(self.state, self.check_index(index)) }
    }

    /// Moves the top value to `index`, and removes every value above it.
    pub fn collapse_to(&mut self, index: StackIndex) {
        self.insert(index);
        self.truncate(index);
    }

    /// Compares the values at `left_index` and `right_index` with Lua's `<`.
    pub fn is_less_than(&self, left_index: StackIndex, right_index: StackIndex) -> bool {
        // SAFETY: `check_index` validates both indexes.
        unsafe {
            ffi::lua_lessthan(self.state, self.check_index(left_index), self.check_index(right_index)) != 0
        }
    }

    pub fn collect_garbage(&self) {
        // SAFETY: the state is live, and the values on the stack are roots.
        unsafe { ffi::lua_gc(self.state, ffi::LUA_GCCOLLECT, 0) };
        self.context.record_collection();
    }

    /// Collects garbage if enough may have accumulated, counting `additional_bytes` that are about to be allocated.
    /// Lua's incremental collector falls behind large allocations, and does not run when one is denied.
    #[inline]
    pub fn collect_garbage_if_due(&self, additional_bytes: usize) {
        if self.context.is_collection_due(additional_bytes) {
            self.collect_garbage();
        }
    }
}
