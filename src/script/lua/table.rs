//! Tables on the stack. Access is raw unless a method says otherwise: no metamethod runs.

use std::ffi::{CStr, c_int};

use mlua_sys as ffi;

use super::{LuaStack, LuaValue, StackIndex};

const STANDARD_LIBRARIES: [ffi::lua_CFunction; 5] =
    [ffi::luaopen_base, ffi::luaopen_math, ffi::luaopen_os, ffi::luaopen_string, ffi::luaopen_table];

/// The registry's item that holds the table of globals. Registry references get the indexes after it.
const GLOBALS_ITEM_INDEX: c_int = 1;

impl LuaStack<'_> {
    #[inline]
    fn check_table(&self, index: StackIndex) -> StackIndex {
        assert_eq!(self.get_type_tag(index), ffi::LUA_TTABLE);
        index
    }

    /// Pushes a table with capacity for `item_count` array items and `field_count` hash entries.
    pub fn push_table(&self, item_count: usize, field_count: usize) -> StackIndex {
        let [item_count, field_count] =
            [item_count, field_count].map(|count| c_int::try_from(count).unwrap_or(0));
        let table_index = self.reserve_slots();
        // SAFETY: the sizes are not negative, and the stack has a free slot.
        unsafe { ffi::lua_createtable(self.state, item_count, field_count) };
        table_index
    }

    /// Pushes the writable table of globals, which [`Self::open_libraries`] has filled.
    pub fn push_globals(&self) -> StackIndex {
        let table_index = self.reserve_slots();
        // SAFETY: the registry is a table, and the stack has a free slot.
        unsafe { ffi::lua_rawgeti_(self.state, ffi::LUA_REGISTRYINDEX, GLOBALS_ITEM_INDEX) };
        table_index
    }

    /// Pushes the registry, a table that scripts cannot access. Its integer keys are reserved for references.
    pub fn push_registry(&self) -> StackIndex {
        let table_index = self.reserve_slots();
        // SAFETY: this pseudo-index is always valid, and the stack has a free slot.
        unsafe { ffi::lua_pushvalue(self.state, ffi::LUA_REGISTRYINDEX) };
        table_index
    }

    /// Adds Lua's libraries to the globals. It must be the first use of the VM.
    pub fn open_libraries(&mut self) {
        self.reserve_slots();
        // SAFETY: each library is a C function that needs no arguments, and the stack has a free slot.
        unsafe {
            for open_library in STANDARD_LIBRARIES {
                ffi::lua_pushcfunction(self.state, open_library);
                ffi::lua_call(self.state, 0, 0);
            }
            ffi::lua_pushvalue(self.state, ffi::LUA_GLOBALSINDEX);
            ffi::lua_rawseti_(self.state, ffi::LUA_REGISTRYINDEX, GLOBALS_ITEM_INDEX);
        }
    }

    /// Pops a table, in which chunks that are compiled from now on look up their globals.
    pub fn set_default_environment(&mut self) {
        self.assert_removable(1);
        self.check_table(self.get_top());
        // SAFETY: the stack has a removable table.
        unsafe { ffi::lua_replace(self.state, ffi::LUA_GLOBALSINDEX) }
    }

    /// Returns the result of the `#` operator for the table at `table_index`.
    pub fn get_length(&self, table_index: StackIndex) -> usize {
        // SAFETY: `check_table` validates `table_index`.
        unsafe { ffi::lua_objlen(self.state, self.check_table(table_index)) }
    }

    pub fn has_item(&mut self, table_index: StackIndex, item_index: usize) -> bool {
        let is_present = self.get_type_tag(self.push_item(table_index, item_index)) != ffi::LUA_TNIL;
        self.pop();
        is_present
    }

    pub fn count_entries(&mut self, table_index: StackIndex) -> usize {
        let mut entry_count = 0;
        self.visit_entries(table_index, |_, _, _| entry_count += 1);
        entry_count
    }

    pub fn push_field(&self, table_index: StackIndex, name: &CStr) -> StackIndex {
        self.push(LuaValue::String(name.to_bytes()));
        // SAFETY: `check_table` validates `table_index`, and the value replaces the key that was just pushed.
        unsafe { ffi::lua_rawget_(self.state, self.check_table(table_index)) };
        self.get_top()
    }

    /// Pushes the item at `item_index`, which is truncated to a signed 32-bit integer.
    #[inline]
    pub fn push_item(&self, table_index: StackIndex, item_index: usize) -> StackIndex {
        let value_index = self.reserve_slots();
        // SAFETY: `check_table` validates `table_index`, and the stack has a free slot.
        unsafe { ffi::lua_rawgeti_(self.state, self.check_table(table_index), item_index as c_int) };
        value_index
    }

    /// Pushes `item_count` items from `first_item_index`. Returns false if a C function may not return that many.
    pub fn try_push_items(&self, table_index: StackIndex, first_item_index: i32, item_count: i32) -> bool {
        self.check_table(table_index);
        let has_grown = self.try_grow(item_count);
        if has_grown {
            for offset in 0..item_count {
                // SAFETY: `check_table` validated `table_index`, and the stack has a slot for each item.
                unsafe { ffi::lua_rawgeti_(self.state, table_index, first_item_index.wrapping_add(offset)) };
            }
        }
        has_grown
    }

    /// Assigns each item of `source_indexes`, in that order, to the index that is `distance` higher.
    pub fn move_items(
        &self,
        table_index: StackIndex,
        source_indexes: impl Iterator<Item = i32>,
        distance: i32,
    ) {
        self.check_table(table_index);
        self.reserve_slots();
        for item_index in source_indexes {
            self.count_step();
            // SAFETY: `check_table` validated `table_index`, and the stack has a free slot.
            unsafe {
                ffi::lua_rawgeti_(self.state, table_index, item_index);
                ffi::lua_rawseti_(self.state, table_index, item_index.wrapping_add(distance));
            }
        }
    }

    /// Replaces the key at the top of the stack with its value in the table at `table_index`.
    pub fn look_up_key(&mut self, table_index: StackIndex) {
        self.assert_removable(1);
        // SAFETY: `check_table` validates `table_index`, and the stack has a removable value.
        unsafe { ffi::lua_rawget_(self.state, self.check_table(table_index)) }
    }

    /// Like [`Self::look_up_key`], but uses the `__index` metamethod.
    pub fn look_up_key_with_metamethod(&mut self, table_index: StackIndex) {
        self.assert_removable(1);
        // SAFETY: `check_table` validates `table_index`, and the stack has a removable value.
        unsafe { ffi::lua_gettable_(self.state, self.check_table(table_index)) }
    }

    /// Pops a value and assigns it to the field `name` of the table at `table_index`.
    pub fn set_field(&mut self, table_index: StackIndex, name: &CStr) {
        self.push(LuaValue::String(name.to_bytes()));
        self.insert(self.get_top() - 1);
        self.set_entry(table_index);
    }

    /// Pops a value and assigns it to `item_index`, which is truncated to a signed 32-bit integer.
    #[inline]
    pub fn set_item(&mut self, table_index: StackIndex, item_index: usize) {
        self.assert_removable(1);
        // SAFETY: `check_table` validates `table_index`, and the stack has a removable value.
        unsafe { ffi::lua_rawseti_(self.state, self.check_table(table_index), item_index as c_int) }
    }

    /// Pops a value and the key below it, and sets that entry in the table at `table_index`.
    pub fn set_entry(&mut self, table_index: StackIndex) {
        self.assert_removable(2);
        // SAFETY: `check_table` validates `table_index`, and the stack has two removable values.
        unsafe { ffi::lua_rawset(self.state, self.check_table(table_index)) }
    }

    /// Pops a key, and pushes the next key and its value. Returns false, and pushes nothing, after the last entry.
    pub fn push_next_entry(&mut self, table_index: StackIndex) -> bool {
        self.assert_removable(1);
        self.reserve_slots();
        // SAFETY: `check_table` validates `table_index`, and the stack has a removable value and a free slot.
        unsafe { ffi::lua_next(self.state, self.check_table(table_index)) != 0 }
    }

    /// Calls `visit` with the stack indexes of each key and value of the table at `table_index`. It must not
    /// convert a key to a string.
    pub fn visit_entries(
        &mut self,
        table_index: StackIndex,
        mut visit: impl FnMut(&mut Self, StackIndex, StackIndex),
    ) {
        self.push(LuaValue::Nil);
        let key_index = self.get_top();
        while self.push_next_entry(table_index) {
            self.count_step();
            visit(self, key_index, key_index + 1);
            self.truncate(key_index);
        }
    }

    /// Pushes the metatable of the value at `index`, if it has one, and returns the metatable's index.
    pub fn push_metatable(&self, index: StackIndex) -> Option<StackIndex> {
        let metatable_index = self.reserve_slots();
        // SAFETY: `check_index` validates `index`, and the stack has a free slot.
        (unsafe { ffi::lua_getmetatable(self.state, self.check_index(index)) } != 0)
            .then_some(metatable_index)
    }

    /// Pops a table, and makes it the metatable of the table at `table_index`.
    pub fn set_metatable(&mut self, table_index: StackIndex) {
        self.assert_removable(1);
        self.check_table(self.get_top());
        // SAFETY: `check_table` validates both values.
        unsafe { ffi::lua_setmetatable(self.state, self.check_table(table_index)) };
    }
}
