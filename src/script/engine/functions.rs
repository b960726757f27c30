//! Loads function libraries into a VM, and calls their functions.

use std::sync::Arc;

use super::{ScriptEngine, call_and_reply, format_abort_message, push_argument_table, truncate_message};
use crate::memory::MemoryBudget;
use crate::resp::{Args, ReplyWriter};
use crate::script::functions::{CompiledFunction, FunctionMap};
use crate::script::library::{self, registration};
use crate::script::{ScriptError, ScriptHost};

impl ScriptEngine {
    pub fn for_functions(budget: &Arc<MemoryBudget>) -> Self {
        let mut engine = Self::new(budget);
        engine.has_argument_globals = false;
        engine.vm.run_protected(None, registration::install_function_api).expect("no host denies memory");
        engine
    }

    pub fn get_used_bytes(&self) -> usize {
        self.vm.context().used_bytes()
    }

    /// Runs the top-level `code` of a library, and returns the functions that it registers. The caller must pass
    /// them to [`Self::release_functions`] in the end.
    pub fn load_library(
        &mut self,
        code: &[u8],
        host: &mut dyn ScriptHost,
    ) -> Result<FunctionMap, ScriptError> {
        const REGISTRATION_ERROR_PREFIX: &[u8] = b"ERR Error registering functions: ";
        self.vm.context().reset_for_script();
        self.vm.context().registered_functions.replace(Some(FunctionMap::new()));
        let run_result = self.vm.run_protected(Some(host), |stack| {
            stack.push_registry_ref(&self.error_handler);
            library::compile_source(stack, c"@user_function", code)
                .map_err(|reason| format!("ERR Error compiling function: {reason}"))?;
            let result_index = stack.get_top();
            registration::select_globals(stack, true);
            stack.context.start_timer();
            let has_succeeded = stack.call_protected(result_index, Some(result_index - 1));
            stack.check_limits();
            if has_succeeded {
                return Ok(());
            }
            let message = stack.to_bytes(result_index).unwrap_or(b"ERR unknown error");
            Err([REGISTRATION_ERROR_PREFIX, truncate_message(message)].concat())
        });
        let context = self.vm.context();
        let functions = context.registered_functions.take().unwrap_or_default();
        let result = run_result.unwrap_or_else(|| Err(format_abort_message(context))).and_then(|()| {
            if functions.is_empty() { Err("ERR No functions registered".into()) } else { Ok(()) }
        });
        context.reset_for_script();
        self.vm
            .run_protected(None, |stack| registration::select_globals(stack, false))
            .expect("no host denies memory");
        match result {
            Ok(()) => Ok(functions),
            Err(message) => {
                self.release_functions(functions.into_values());
                Err(message)
            }
        }
    }

    pub fn release_functions(&mut self, functions: impl IntoIterator<Item = CompiledFunction>) {
        self.vm.run_protected(None, |stack| {
            for CompiledFunction { name, description, callback, .. } in functions {
                stack.release_registry_ref(callback);
                stack.context.release_bytes(CompiledFunction::estimate_bytes(&name, description.as_deref()));
            }
        });
        // Their variables may fill the heap, and a denied allocation collects no garbage. This makes maintenance do so.
        if self.get_used_bytes() > self.vm.context().get_memory_limit() / 2 {
            self.bytes_after_gc = 0;
        }
    }

    pub fn call_function(
        &mut self,
        function: &CompiledFunction,
        keys_and_arguments: [Args; 2],
        host: &mut dyn ScriptHost,
        reply: &mut ReplyWriter,
    ) -> Result<(), ScriptError> {
        host.begin_script(Some(function.flags))?;
        call_and_reply(&mut self.vm, &self.error_handler, function.name.as_bytes(), host, reply, |stack| {
            stack.push_registry_ref(&function.callback);
            keys_and_arguments.into_iter().for_each(|arguments| push_argument_table(stack, arguments));
        })
    }
}
