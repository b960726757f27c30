//! Calls between Rust and Lua, and registry references.

use std::ffi::{c_int, c_void};
use std::mem;

use mlua_sys::{self as ffi, lua_State};

use super::{LuaStack, StackIndex};

/// A Rust function that Lua calls. It pushes its results and returns their count.
pub type NativeFunction = fn(&mut LuaStack) -> StackIndex;

/// Protects a value from garbage collection until it is passed to [`LuaStack::release_registry_ref`].
pub struct RegistryRef(c_int);

impl LuaStack<'_> {
    pub fn push_native_function(&mut self, native_function: NativeFunction) {
        self.push_native_closure(native_function, 0);
    }

    /// Pops `upvalue_count` values, and pushes a function that has them as its upvalues, numbered from 1.
    pub fn push_native_closure(&mut self, native_function: NativeFunction, upvalue_count: u8) {
        let upvalue_count = c_int::from(upvalue_count);
        self.assert_removable(upvalue_count);
        self.reserve_slots();
        // SAFETY: the stack has the upvalues and a free slot. `call_native_function` expects the pointer before them.
        unsafe {
            ffi::lua_pushlightuserdata(self.state, native_function as *mut c_void);
            ffi::lua_insert(self.state, -upvalue_count - 1);
            ffi::lua_pushcclosure(self.state, call_native_function, upvalue_count + 1);
        }
    }

    /// Pushes an upvalue of the running function, or nil if it has none with `upvalue_number`.
    pub fn push_upvalue(&self, upvalue_number: u8) -> StackIndex {
        let value_index = self.reserve_slots();
        // SAFETY: any upvalue may be read, and the stack has a free slot.
        unsafe { ffi::lua_pushvalue(self.state, get_upvalue_index(upvalue_number)) };
        value_index
    }

    /// Pops a value, and assigns it to an existing upvalue of the running function.
    pub fn set_upvalue(&mut self, upvalue_number: u8) {
        self.assert_removable(1);
        let upvalue_index = get_upvalue_index(upvalue_number);
        // SAFETY: the assertion checks that the upvalue exists, and the stack has a removable value.
        unsafe {
            assert_ne!(ffi::lua_type(self.state, upvalue_index), ffi::LUA_TNONE);
            ffi::lua_replace(self.state, upvalue_index);
        }
    }

    /// Forwards this call to the built-in in upvalue 1. The built-in runs in the current frame, so its errors report
    /// the script's line. Panics if it has upvalues, because it would read those of the current function.
    pub fn delegate_to_builtin(&mut self) -> StackIndex {
        self.assert_removable(self.get_top());
        self.reserve_slots();
        let builtin_index = get_upvalue_index(1);
        // SAFETY: the function has no upvalues and validates its arguments, and no value on the stack is borrowed.
        unsafe {
            let builtin = ffi::lua_tocfunction(self.state, builtin_index).expect("upvalue 1 is a built-in");
            assert!(ffi::lua_getupvalue(self.state, builtin_index, 1).is_null());
            builtin(self.state)
        }
    }

    pub fn is_function(&self, index: StackIndex) -> bool {
        self.get_type_tag(index) == ffi::LUA_TFUNCTION
    }

    /// Returns true if the value at `index` is a function that executes no Lua instructions itself.
    pub fn is_native_function(&self, index: StackIndex) -> bool {
        // SAFETY: a value that has a type has a valid index.
        self.is_function(index) && unsafe { ffi::lua_iscfunction(self.state, index) } != 0
    }

    /// Pops the top value and stores it in the registry.
    pub fn create_registry_ref(&mut self) -> RegistryRef {
        self.assert_removable(1);
        self.reserve_slots();
        // A table can lose entries if an allocation is denied while it is resized.
        // SAFETY: the registry is a table, and the stack has a removable value and a free slot.
        RegistryRef(
            self.context.host.without_host(|| unsafe { ffi::luaL_ref(self.state, ffi::LUA_REGISTRYINDEX) }),
        )
    }

    pub fn push_registry_ref(&self, reference: &RegistryRef) {
        self.reserve_slots();
        // SAFETY: the registry is a table, and the stack has a free slot.
        unsafe { ffi::lua_rawgeti_(self.state, ffi::LUA_REGISTRYINDEX, reference.0) };
    }

    pub fn release_registry_ref(&self, reference: RegistryRef) {
        self.reserve_slots();
        // SAFETY: `create_registry_ref` created the reference, and taking it by value releases it only once.
        self.context
            .host
            .without_host(|| unsafe { ffi::luaL_unref(self.state, ffi::LUA_REGISTRYINDEX, reference.0) });
    }

    /// Calls the function at `function_index` with the values above it as arguments, and replaces them all with its
    /// first result.
    pub fn call_function(&mut self, function_index: StackIndex) {
        // SAFETY: `count_arguments` validates the index, and the result takes the function's slot.
        unsafe { ffi::lua_call(self.state, self.count_arguments(function_index), 1) }
    }

    /// Calls the function at `function_index` with the values above it as arguments, and replaces them all with its
    /// results. On failure it returns false and leaves the error instead, transformed by the function at `handler_index`.
    pub fn call_protected(&mut self, function_index: StackIndex, handler_index: Option<StackIndex>) -> bool {
        let argument_count = self.count_arguments(function_index);
        let handler_index = handler_index.map_or(0, |index| self.check_index(index));
        // SAFETY: both indexes were validated, and Lua grows the stack for the results.
        unsafe { ffi::lua_pcall(self.state, argument_count, ffi::LUA_MULTRET, handler_index) == ffi::LUA_OK }
    }

    fn count_arguments(&self, function_index: StackIndex) -> c_int {
        let argument_count = self.get_top() - self.check_index(function_index);
        self.assert_removable(argument_count + 1);
        argument_count
    }
}

/// Returns the pseudo-index of an upvalue. The first upvalue of the C closure is the [`NativeFunction`].
fn get_upvalue_index(upvalue_number: u8) -> c_int {
    assert_ne!(upvalue_number, 0);
    ffi::lua_upvalueindex(c_int::from(upvalue_number) + 1)
}

unsafe extern "C-unwind" fn call_native_function(state: *mut lua_State) -> c_int {
    // SAFETY: Lua calls this inside a protected call, and `push_native_closure` stored a `NativeFunction` as the
    // first upvalue.
    let (mut stack, native_function) = unsafe {
        let native_function = ffi::lua_touserdata(state, ffi::lua_upvalueindex(1));
        (LuaStack::new(state), mem::transmute::<*mut c_void, NativeFunction>(native_function))
    };
    let result_count = native_function(&mut stack);
    stack.assert_removable(result_count);
    result_count
}
