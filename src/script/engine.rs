//! Compiles and runs scripts on the VM, and formats their errors.

mod functions;

use std::ffi::CStr;
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::cache::{CompiledScript, ScriptCache, ScriptOrigin};
use super::context::{AbortReason, MAX_COMPILE_TIME, ScriptContext};
use super::flags::split_shebang;
use super::lua::{LuaStack, LuaValue, LuaVm, RegistryRef, StackIndex};
use super::to_resp::{get_error_message, write_result};
use super::{
    KILLED_MESSAGE, NOSCRIPT_MESSAGE, ScriptDigest, ScriptError, ScriptHost, ScriptInvocation, ScriptSource,
    ScriptStats, library,
};
use crate::memory::{KIB, MemoryBudget};
use crate::resp::{Args, ReplyWriter};

pub struct ScriptEngine {
    vm: LuaVm,
    cache: ScriptCache,
    error_handler: RegistryRef,
    /// True if `KEYS` and `ARGV` exist. A function gets parameters instead.
    has_argument_globals: bool,
    /// The memory in use after the last full garbage collection.
    bytes_after_gc: usize,
    /// Scripts evicted since the last report.
    evicted_count: u64,
    /// The script count and used bytes in the last report.
    reported_usage: (usize, usize),
}

impl ScriptEngine {
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        let mut vm = LuaVm::new(ScriptContext::new(budget));
        let error_handler = vm.run_protected(None, |stack| {
            library::install_libraries(stack);
            stack.push_native_function(handle_script_error);
            set_keys_and_argv(stack, None);
            stack.create_registry_ref()
        });
        let error_handler = error_handler.expect("installing the libraries raises no error");
        let bytes_after_gc = vm.context().used_bytes();
        Self {
            vm,
            cache: ScriptCache::new(),
            error_handler,
            has_argument_globals: true,
            bytes_after_gc,
            evicted_count: 0,
            reported_usage: (0, 0),
        }
    }

    pub fn contains_script(&self, digest: &ScriptDigest) -> bool {
        self.cache.contains(digest)
    }

    pub fn load_script(
        &mut self,
        source: &[u8],
        host: &mut dyn ScriptHost,
    ) -> Result<ScriptDigest, ScriptError> {
        let digest = self.compile_script(source, ScriptOrigin::Load, host)?;
        self.cache.mark_loaded(digest);
        Ok(digest)
    }

    fn compile_script(
        &mut self,
        source: &[u8],
        origin: ScriptOrigin,
        host: &mut dyn ScriptHost,
    ) -> Result<ScriptDigest, ScriptError> {
        let digest = ScriptDigest::from_source(source);
        if self.cache.contains(&digest) {
            return Ok(digest);
        }
        self.vm.context().reset_for_script();
        let compiled_script = self.vm.run_protected(Some(host), |stack| {
            let (flags, code) = split_shebang(source)?;
            // A collection inside `compile_source` would distort the measurement of the growth.
            stack.collect_garbage_if_due(code.len());
            let initial_bytes = stack.context.used_bytes();
            library::compile_source(stack, c"@user_script", code).map_err(format_compile_error)?;
            // The growth omits strings that other scripts share, which are no longer than the source.
            let compiled_bytes = stack.context.used_bytes().saturating_sub(initial_bytes).max(code.len());
            let estimated_bytes = compiled_bytes + ScriptCache::ENTRY_BYTES;
            Ok::<_, String>(CompiledScript { function: stack.create_registry_ref(), flags, estimated_bytes })
        });
        let compiled_script = compiled_script.ok_or_else(|| format_abort_message(self.vm.context()))??;
        self.evict_scripts(compiled_script.estimated_bytes, origin);
        self.vm.context().acquire_bytes(ScriptCache::ENTRY_BYTES, || ());
        self.cache.insert(digest, compiled_script, origin);
        Ok(digest)
    }

    /// Evicts scripts until the cache has `required_bytes` free for one from `origin`.
    fn evict_scripts(&mut self, required_bytes: usize, origin: ScriptOrigin) {
        let max_bytes = (self.vm.context().get_memory_limit() / 4).saturating_sub(required_bytes);
        while let Some(script) = self.cache.evict_script(max_bytes, origin) {
            self.vm.run_protected(None, |stack| stack.release_registry_ref(script.function));
            self.vm.context().release_bytes(ScriptCache::ENTRY_BYTES);
            self.evicted_count += 1;
        }
    }

    pub fn run_script(
        &mut self,
        invocation: ScriptInvocation,
        host: &mut dyn ScriptHost,
        reply: &mut ReplyWriter,
    ) -> Result<(), ScriptError> {
        let digest = match invocation.script {
            ScriptSource::Inline(source) => self.compile_script(source, ScriptOrigin::Eval, host)?,
            ScriptSource::Cached(digest) => digest,
        };
        let script = self.cache.get(&digest).ok_or(NOSCRIPT_MESSAGE)?;
        host.begin_script(script.flags)?;
        call_and_reply(&mut self.vm, &self.error_handler, &digest, host, reply, |stack| {
            set_keys_and_argv(stack, Some([invocation.keys, invocation.arguments]));
            stack.push_registry_ref(&script.function);
        })
    }

    /// Collects garbage if the heap has doubled or a script was stopped. Lua collects only while it allocates, so
    /// the garbage of a memory-intensive script would otherwise remain.
    pub fn run_maintenance(&mut self) {
        let context = self.vm.context();
        let abort_reason = context.abort_reason();
        if abort_reason.is_none() && context.used_bytes() <= 2 * self.bytes_after_gc + 256 * KIB {
            return;
        }
        context.reset_for_script();
        // The limit may have been lowered below the size of the cache.
        if abort_reason == Some(AbortReason::MemoryLimit) {
            self.evict_scripts(0, ScriptOrigin::Load);
        }
        self.vm.run_protected(None, |stack| {
            if self.has_argument_globals {
                set_keys_and_argv(stack, None);
            }
            // Each collection only halves Lua's stack, string table and concatenation buffer.
            loop {
                let initial_bytes = stack.context.used_bytes();
                stack.collect_garbage();
                if initial_bytes < stack.context.used_bytes() + 32 * KIB {
                    break;
                }
            }
        });
        self.bytes_after_gc = self.vm.context().used_bytes();
    }

    /// Updates `stats`. It takes the lock only if a value has changed, which is rare.
    pub fn report_usage(&mut self, stats: &Mutex<ScriptStats>) {
        let (script_count, used_bytes) = (self.cache.len(), self.vm.context().used_bytes());
        if self.evicted_count > 0 || self.reported_usage != (script_count, used_bytes) {
            let mut stats = stats.lock();
            *stats = ScriptStats {
                script_count,
                used_bytes,
                evicted_count: stats.evicted_count + mem::take(&mut self.evicted_count),
            };
            self.reported_usage = (script_count, used_bytes);
        }
    }
}

/// Calls the Lua function that `push_call` pushes with its arguments, and writes its result to `reply`. After an
/// error, `reply` is unchanged. `name` identifies the script or function in an error message.
fn call_and_reply(
    vm: &mut LuaVm,
    error_handler: &RegistryRef,
    name: &[u8],
    host: &mut dyn ScriptHost,
    reply: &mut ReplyWriter,
    push_call: impl FnOnce(&mut LuaStack),
) -> Result<(), ScriptError> {
    vm.context().reset_for_script();
    vm.context().start_timer();
    let checkpoint = reply.create_checkpoint();
    let run_result = vm.run_protected(Some(host), |stack| {
        stack.push_registry_ref(error_handler);
        let result_index = stack.get_top() + 1;
        push_call(stack);
        let has_succeeded = stack.call_protected(result_index, Some(result_index - 1));
        stack.check_limits();
        stack.truncate(result_index.min(stack.get_top()));
        let message = if !has_succeeded {
            stack.to_bytes(result_index).unwrap_or(b"ERR unknown error")
        } else if let Some(message) = get_error_message(stack, result_index) {
            message
        } else {
            write_result(stack, result_index, reply);
            return Ok(());
        };
        Err(truncate_message(message).to_vec())
    });
    let context = vm.context();
    run_result.unwrap_or_else(|| Err(format_abort_message(context))).map_err(|mut message| {
        reply.rewind_to_checkpoint(checkpoint);
        if let Some((source, line_number)) = context.error_location.take() {
            message.extend([b" script: ", name, format!(", on {source}:{line_number}.").as_bytes()].concat());
        }
        message
    })
}

fn format_compile_error(reason: String) -> String {
    format!("ERR Error compiling script (new function): {reason}")
}

/// Sets or clears `KEYS` and `ARGV`.
fn set_keys_and_argv(stack: &mut LuaStack, keys_and_arguments: Option<[Args; 2]>) {
    const GLOBAL_NAMES: [&CStr; 2] = [c"KEYS", c"ARGV"];
    let globals_index = stack.push_globals();
    for (index, name) in GLOBAL_NAMES.into_iter().enumerate() {
        match keys_and_arguments {
            Some(keys_and_arguments) => push_argument_table(stack, keys_and_arguments[index]),
            None => _ = stack.push_table(0, 0),
        }
        stack.set_field(globals_index, name);
    }
    stack.pop();
}

fn push_argument_table(stack: &mut LuaStack, arguments: Args) {
    let table_index = stack.push_table(arguments.len(), 0);
    for (argument_index, argument) in arguments.iter().enumerate() {
        stack.count_step();
        stack.push(LuaValue::String(argument));
        stack.set_item(table_index, argument_index + 1);
    }
}

/// Handles an uncaught error before the stack unwinds: records its source location, and converts it to the
/// text of an error reply.
fn handle_script_error(stack: &mut LuaStack) -> StackIndex {
    stack.context.error_location.set(stack.find_source_location());
    if stack.get(1) == LuaValue::Table {
        stack.push_field(1, c"err");
        return 1;
    }
    let function_index = stack.push_field(stack.push_globals(), c"tostring");
    stack.push_copy(1);
    stack.call_function(function_index);
    let message = [b"ERR ", truncate_message(stack.to_bytes(stack.get_top()).unwrap_or_default())].concat();
    stack.push(LuaValue::String(&message));
    1
}

fn truncate_message(message: &[u8]) -> &[u8] {
    &message[..message.len().min(64 * KIB)]
}

fn format_abort_message(context: &ScriptContext) -> ScriptError {
    match context.abort_reason() {
        Some(AbortReason::TimeLimit) => {
            "ERR Script ran for longer than 'script-timeout' and was stopped.".into()
        }
        Some(AbortReason::CompileTimeLimit) => {
            format_compile_error(format!("it took longer than {MAX_COMPILE_TIME:?}")).into()
        }
        Some(AbortReason::LoadTimeLimit) => {
            "ERR Error registering functions: ERR FUNCTION LOAD timeout".into()
        }
        Some(AbortReason::FunctionKilled) => "ERR Script killed by user with FUNCTION KILL...".into(),
        Some(AbortReason::Killed) => KILLED_MESSAGE.into(),
        Some(AbortReason::MemoryLimit) => format!(
            "ERR Script needed more than {} bytes of memory and was stopped.",
            context.get_memory_limit()
        )
        .into(),
        Some(AbortReason::OutOfMemory) => {
            "OOM Script needed more memory than 'maxmemory' leaves and was stopped.".into()
        }
        None => "ERR Script exceeded a Lua VM limit and was stopped.".into(),
    }
}
