//! The Lua VM: its lifecycle, its allocator and its instruction hook.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use mlua_sys::{self as ffi, lua_State};

use super::LuaStack;
use super::layout::ThreadState;
use super::unwind::handle_unprotected_error;
use crate::memory::MIB;
use crate::script::ScriptHost;
use crate::script::context::ScriptContext;
use crate::sys::allocator::reallocate_c_block;

/// The bounds of the number of instructions between two checks of a script's limits.
const MIN_HOOK_INSTRUCTION_COUNT: usize = 8;
const MAX_HOOK_INSTRUCTION_COUNT: usize = 256;
/// The bytes that those instructions may read, if each compares or hashes the longest string.
const HOOK_INTERVAL_BYTES: usize = 64 * MIB;

pub struct LuaVm {
    state: *mut lua_State,
    /// Owned, and shared with the state as the user data of its allocator.
    context: NonNull<ScriptContext>,
}

// SAFETY: Lua has no thread-local state, and the context is reachable only through this value. The host,
// which may not be `Send`, is attached only during `run_protected`.
unsafe impl Send for LuaVm {}

type VmTask<'t> = &'t mut dyn FnMut(&mut LuaStack);

impl LuaVm {
    /// Creates a VM with no libraries and no globals.
    pub fn new(context: ScriptContext) -> Self {
        let context = NonNull::from(Box::leak(Box::new(context)));
        // SAFETY: the context outlives the state. Without a host it denies no allocation, so no error is raised.
        unsafe {
            let state = ffi::lua_newstate(reallocate_block, context.as_ptr().cast());
            assert!(!state.is_null(), "cannot allocate the Lua VM");
            ffi::lua_atpanic(state, handle_unprotected_error);
            schedule_hook(state, compute_hook_instruction_count(0));
            // This stays at stack index 1, so that `run_protected` allocates nothing.
            ffi::lua_pushcfunction(state, run_task);
            Self { state, context }
        }
    }

    pub fn context(&self) -> &ScriptContext {
        // SAFETY: the context lives until `drop`, and is never mutably borrowed.
        unsafe { self.context.as_ref() }
    }

    /// Runs `task` on an empty stack, with `host` attached. Returns `None` if it raised a Lua error.
    pub fn run_protected<R>(
        &mut self,
        host: Option<&mut dyn ScriptHost>,
        task: impl FnOnce(&mut LuaStack) -> R,
    ) -> Option<R> {
        let mut task = Some(task);
        let mut result = None;
        let mut run_once = |stack: &mut LuaStack| result = task.take().map(|task| task(stack));
        let mut run_once: VmTask = &mut run_once;
        // SAFETY: only the lifetime changes, and `_host_guard` detaches the host before the borrow ends.
        let host = host.map(|host| unsafe {
            std::mem::transmute::<&mut dyn ScriptHost, &mut (dyn ScriptHost + 'static)>(host)
        });
        let _host_guard = self.context().host.attach_host(host.map(NonNull::from));
        // SAFETY: index 1 holds `run_task`, which expects a pointer to a `VmTask`. The call is protected.
        unsafe {
            ffi::lua_pushvalue(self.state, 1);
            ffi::lua_pushlightuserdata(self.state, (&raw mut run_once).cast());
            ffi::lua_pcall(self.state, 1, 0, 0);
            ffi::lua_settop(self.state, 1);
        }
        result
    }
}

impl Drop for LuaVm {
    fn drop(&mut self) {
        // SAFETY: the state is not used again, and it was the last user of the context that `new` leaked.
        unsafe {
            ffi::lua_close(self.state);
            drop(Box::from_raw(self.context.as_ptr()));
        }
    }
}

/// Holds the host while a script runs.
#[derive(Default)]
pub struct HostSlot(Cell<Option<NonNull<dyn ScriptHost>>>);

struct HostGuard<'s>(&'s HostSlot);

impl HostSlot {
    fn attach_host(&self, host: Option<NonNull<dyn ScriptHost>>) -> HostGuard<'_> {
        self.0.set(host);
        HostGuard(self)
    }

    pub fn has_host(&self) -> bool {
        self.0.get().is_some()
    }

    /// Calls `task` with the host. Returns `None` if no host is attached.
    pub fn with_host<R>(&self, task: impl FnOnce(&mut dyn ScriptHost) -> R) -> Option<R> {
        let mut host = self.0.take()?;
        // SAFETY: the `HostGuard` is still alive, and the slot stays empty while this reference lives.
        let result = task(unsafe { host.as_mut() });
        self.0.set(Some(host));
        Some(result)
    }

    /// Calls `task` with the host detached, so that no allocation is denied.
    pub fn without_host<R>(&self, task: impl FnOnce() -> R) -> R {
        let host = self.0.take();
        let result = task();
        self.0.set(host);
        result
    }
}

impl Drop for HostGuard<'_> {
    fn drop(&mut self) {
        self.0.0.set(None);
    }
}

unsafe extern "C-unwind" fn run_task(state: *mut lua_State) -> c_int {
    // SAFETY: only `run_protected` calls this, with a pointer to a live task.
    unsafe {
        let task = &mut *ffi::lua_tolightuserdata(state, 1).cast::<VmTask>();
        ffi::lua_settop(state, 0);
        task(&mut LuaStack::new(state));
    }
    0
}

/// # Safety
/// `state` must be a thread of a [`LuaVm`] that outlives `'vm`.
#[inline]
pub(super) unsafe fn get_context<'vm>(state: *mut lua_State) -> &'vm ScriptContext {
    // SAFETY: the allocator's user data is the context, which outlives the state.
    unsafe { &*(*(*state.cast::<ThreadState>()).global_state).allocator_data.cast() }
}

fn compute_hook_instruction_count(max_string_bytes: usize) -> c_int {
    (HOOK_INTERVAL_BYTES / max_string_bytes.max(1))
        .clamp(MIN_HOOK_INSTRUCTION_COUNT, MAX_HOOK_INSTRUCTION_COUNT) as c_int
}

/// Makes the thread `state` call [`handle_hook`] every `instruction_count` instructions. A coroutine inherits this.
///
/// # Safety
/// `state` must be a thread of a [`LuaVm`].
pub(super) unsafe fn schedule_hook(state: *mut lua_State, instruction_count: c_int) {
    // SAFETY: this only sets fields of the state, and is allowed at any time.
    unsafe { ffi::lua_sethook(state, Some(handle_hook), ffi::LUA_MASKCOUNT, instruction_count) };
}

unsafe extern "C-unwind" fn handle_hook(state: *mut lua_State, _frame: *mut ffi::lua_Debug) {
    // SAFETY: `state` belongs to a `LuaVm` and is in a protected call. Nothing below changes its stack.
    let stack = unsafe {
        schedule_hook(state, compute_hook_instruction_count(get_context(state).get_max_string_bytes()));
        LuaStack::new(state)
    };
    stack.check_limits();
    stack.collect_garbage_if_due(0);
}

unsafe extern "C" fn reallocate_block(
    context: *mut c_void,
    block: *mut c_void,
    old_bytes: usize,
    new_bytes: usize,
) -> *mut c_void {
    // SAFETY: `LuaVm::new` registered this pointer with the state, and the context outlives the state.
    let context = unsafe { &*context.cast::<ScriptContext>() };
    // SAFETY: Lua passes null, or a block that this function returned with its size.
    context
        .resize_block(old_bytes, new_bytes, || unsafe { reallocate_c_block(block, old_bytes, new_bytes) })
        .unwrap_or(ptr::null_mut())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hook_runs_more_often_while_strings_are_long() {
        assert_eq!([0, MIB / 4, MIB, 512 * MIB].map(compute_hook_instruction_count), [256, 256, 64, 8]);
    }
}
