//! A byte buffer outside the Lua heap that counts against the script's memory limit.

use std::io;
use std::ops::Deref;

use super::context::ScriptContext;
use super::lua::{LuaStack, LuaValue};
use crate::memory::MIB;
use crate::sys::process::prefault_buffer;

/// Discards bytes that exceed the memory limit. That also aborts the script, so truncated output is never used.
pub struct ScriptBuffer<'vm> {
    bytes: Vec<u8>,
    context: &'vm ScriptContext,
    /// Beyond this length, bytes are only counted in `skipped_bytes`.
    max_stored_bytes: usize,
    skipped_bytes: usize,
}

impl<'vm> ScriptBuffer<'vm> {
    pub fn new(stack: &LuaStack<'vm>) -> Self {
        Self { bytes: Vec::new(), context: stack.context, max_stored_bytes: usize::MAX, skipped_bytes: 0 }
    }

    /// Creates a buffer for `size_bytes` that will then be copied to the Lua heap. Stops the script, before any
    /// memory is reclaimed for it, if both copies do not fit.
    pub fn with_capacity(stack: &LuaStack<'vm>, size_bytes: usize) -> Self {
        let required_bytes = size_bytes.saturating_mul(2);
        stack.collect_garbage_if_due(required_bytes);
        let mut buffer = Self::new(stack);
        if !(stack.context.check_memory_limit(required_bytes) && buffer.try_grow(size_bytes)) {
            stack.raise_abort();
        }
        buffer
    }

    /// Pushes the string that `write` produces. If it is long, the first call only measures it, and a second call
    /// writes it, so a string that cannot fit evicts no keys.
    pub fn push_string(stack: &mut LuaStack<'vm>, mut write: impl FnMut(&mut LuaStack<'vm>, &mut Self)) {
        let mut buffer = Self::new(stack);
        buffer.max_stored_bytes = stack.context.get_unmeasured_output_limit();
        write(stack, &mut buffer);
        if buffer.skipped_bytes > 0 {
            let total_bytes = buffer.count_written_bytes();
            drop(buffer);
            buffer = Self::with_capacity(stack, total_bytes);
            write(stack, &mut buffer);
        }
        buffer.push_to_stack(stack);
    }

    pub fn count_written_bytes(&self) -> usize {
        self.bytes.len() + self.skipped_bytes
    }

    #[inline]
    pub fn append_bytes(&mut self, bytes: &[u8]) {
        if bytes.len() <= self.bytes.capacity() - self.bytes.len() || self.grow_or_skip(bytes.len()) {
            self.bytes.extend_from_slice(bytes);
        }
    }

    /// Repeats the contents until they have `total_bytes`, for which the buffer must have capacity.
    pub fn repeat_contents(&mut self, total_bytes: usize) {
        assert!(total_bytes <= self.bytes.capacity());
        while (1..total_bytes).contains(&self.bytes.len()) {
            self.bytes.extend_from_within(..self.bytes.len().min(total_bytes - self.bytes.len()));
        }
    }

    /// Returns true if the buffer has grown to hold `additional_bytes`.
    #[cold]
    fn grow_or_skip(&mut self, additional_bytes: usize) -> bool {
        if self.count_written_bytes() + additional_bytes > self.max_stored_bytes {
            self.skipped_bytes += additional_bytes;
            self.context.check_memory_limit(self.count_written_bytes());
            return false;
        }
        let capacity = self.bytes.capacity();
        let growth_bytes = capacity.clamp(256, MIB).max(capacity / 4);
        self.try_grow((self.bytes.len() + additional_bytes).max(capacity + growth_bytes))
    }

    fn try_grow(&mut self, new_capacity: usize) -> bool {
        let old_capacity = self.bytes.capacity();
        let reallocate = || {
            self.bytes.reserve_exact(new_capacity - self.bytes.len());
            prefault_buffer(&mut self.bytes);
        };
        self.context.resize_block(old_capacity, new_capacity, reallocate).is_some()
    }

    /// Pushes the contents onto `stack` as a Lua string, and clears the buffer.
    pub fn push_to_stack(&mut self, stack: &LuaStack) {
        stack.count_step();
        stack.push(LuaValue::String(&self.bytes));
        self.bytes.clear();
    }
}

impl Deref for ScriptBuffer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl io::Write for ScriptBuffer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append_bytes(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for ScriptBuffer<'_> {
    fn drop(&mut self) {
        self.context.resize_block(self.bytes.capacity(), 0, || self.bytes = Vec::new());
    }
}
