//! Compiled function libraries. They have their own VM, because SCRIPT FLUSH must not reset their variables.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ahash::AHashMap;
use parking_lot::Mutex;

use super::engine::ScriptEngine;
use super::lua::RegistryRef;
use super::{ScriptError, ScriptFlags, ScriptHost, truncate_for_message};
use crate::memory::MemoryBudget;
use crate::resp::{Args, ReplyWriter, split_arguments};
use crate::store::LibrarySource;

/// The memory of a function outside the Lua heap, besides its description and the copies of its name.
const OVERHEAD_BYTES_PER_FUNCTION: usize = 256;

pub struct CompiledFunction {
    pub name: Box<str>,
    pub description: Option<Box<[u8]>>,
    pub flags: ScriptFlags,
    pub(super) callback: RegistryRef,
}

impl CompiledFunction {
    /// Returns the bytes that a function counts against the VM's memory limit.
    pub(super) fn estimate_bytes(name: &str, description: Option<&[u8]>) -> usize {
        OVERHEAD_BYTES_PER_FUNCTION + 3 * name.len() + description.map_or(0, <[u8]>::len)
    }
}

/// Functions by their lower-case names.
pub(super) type FunctionMap = BTreeMap<Box<[u8]>, CompiledFunction>;

#[derive(Clone, Copy, Default)]
pub struct FunctionStats {
    pub library_count: usize,
    pub function_count: usize,
    /// The VM's memory.
    pub used_bytes: usize,
}

pub struct FunctionManager {
    budget: Arc<MemoryBudget>,
    registry: Mutex<FunctionRegistry>,
    /// Has its own lock, because it is read while a function runs.
    stats: Mutex<FunctionStats>,
}

#[derive(Default)]
struct FunctionRegistry {
    /// Exists only while there are libraries.
    engine: Option<ScriptEngine>,
    /// By lower-case name.
    functions: AHashMap<Box<[u8]>, CompiledFunction>,
    /// The keys in `functions` of each library.
    libraries: BTreeMap<Arc<str>, Vec<Box<[u8]>>>,
}

impl FunctionManager {
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self { budget: Arc::clone(budget), registry: Mutex::default(), stats: Mutex::default() }
    }

    /// Compiles `sources`, and replaces the libraries of `replaced_sources` with them. After an error, nothing has
    /// changed.
    pub fn install_libraries(
        &self,
        sources: &[Arc<LibrarySource>],
        replaced_sources: &[Arc<LibrarySource>],
        host: &mut dyn ScriptHost,
    ) -> Result<(), ScriptError> {
        self.update_registry(|registry| {
            let engine = registry.engine.get_or_insert_with(|| ScriptEngine::for_functions(&self.budget));
            let mut new_libraries = Vec::new();
            let result = sources.iter().try_for_each(|source| {
                let code = &source.code[memchr::memchr(b'\n', &source.code).unwrap_or(0)..];
                engine.load_library(code, host).map(|functions| new_libraries.push(functions))
            });
            if let Err(message) = result.and_then(|()| registry.check_names(&new_libraries, replaced_sources))
            {
                registry.release_functions(new_libraries.into_iter().flat_map(FunctionMap::into_values));
                return Err(message);
            }
            replaced_sources.iter().for_each(|source| registry.remove_library(&source.name));
            for (source, functions) in sources.iter().zip(new_libraries) {
                registry.libraries.insert(Arc::clone(&source.name), functions.keys().cloned().collect());
                registry.functions.extend(functions);
            }
            Ok(())
        })
    }

    pub fn remove_library(&self, name: &str) {
        self.update_registry(|registry| registry.remove_library(name));
    }

    pub fn flush_libraries(&self) {
        self.update_registry(|registry| registry.libraries.clear());
    }

    pub fn contains_library(&self, name: &str) -> bool {
        self.registry.lock().libraries.contains_key(name)
    }

    pub fn contains_function(&self, name: &[u8]) -> bool {
        self.registry.lock().functions.contains_key(&*to_lowercase(name))
    }

    /// Calls `inspect` with the functions of the library `name`.
    pub fn inspect_library(&self, name: &str, inspect: impl FnOnce(&[&CompiledFunction])) {
        let registry = self.registry.lock();
        let keys = registry.libraries.get(name).into_iter().flatten();
        inspect(&keys.map(|key| &registry.functions[key]).collect::<Vec<_>>());
    }

    /// Calls the function `name`, as [`ScriptManager::run_script`](super::ScriptManager::run_script) runs a script.
    pub fn call_function(
        &self,
        name: &[u8],
        keys_and_arguments: [Args; 2],
        host: &mut dyn ScriptHost,
        reply: &mut ReplyWriter,
    ) -> Result<(), ScriptError> {
        self.update_registry(|FunctionRegistry { engine, functions, .. }| {
            let (engine, function) =
                engine.as_mut().zip(functions.get(&*to_lowercase(name))).ok_or("ERR Function not found")?;
            engine.call_function(function, keys_and_arguments, host, reply)
        })
    }

    pub fn get_stats(&self) -> FunctionStats {
        *self.stats.lock()
    }

    fn update_registry<R>(&self, update: impl FnOnce(&mut FunctionRegistry) -> R) -> R {
        let registry = &mut *self.registry.lock();
        let result = update(registry);
        if registry.libraries.is_empty() {
            *registry = FunctionRegistry::default();
        }
        registry.engine.iter_mut().for_each(ScriptEngine::run_maintenance);
        *self.stats.lock() = FunctionStats {
            library_count: registry.libraries.len(),
            function_count: registry.functions.len(),
            used_bytes: registry.engine.as_ref().map_or(0, ScriptEngine::get_used_bytes),
        };
        result
    }
}

impl FunctionRegistry {
    /// Fails if two functions would have the same name after the replacement.
    fn check_names(
        &self,
        new_libraries: &[FunctionMap],
        replaced_sources: &[Arc<LibrarySource>],
    ) -> Result<(), ScriptError> {
        let replaced_keys: BTreeSet<_> =
            replaced_sources.iter().filter_map(|source| self.libraries.get(&source.name)).flatten().collect();
        let mut new_keys = BTreeSet::new();
        for (key, function) in new_libraries.iter().flatten() {
            if !new_keys.insert(key) || (self.functions.contains_key(key) && !replaced_keys.contains(key)) {
                let name = truncate_for_message(function.name.as_bytes());
                return Err(format!("ERR Function {name} already exists").into());
            }
        }
        Ok(())
    }

    fn remove_library(&mut self, name: &str) {
        let keys = self.libraries.remove(name).unwrap_or_default();
        let functions: Vec<_> = keys.iter().filter_map(|key| self.functions.remove(key)).collect();
        self.release_functions(functions);
    }

    fn release_functions(&mut self, functions: impl IntoIterator<Item = CompiledFunction>) {
        if let Some(engine) = &mut self.engine {
            engine.release_functions(functions);
        }
    }
}

fn to_lowercase(name: &[u8]) -> Cow<'_, [u8]> {
    if name.iter().any(u8::is_ascii_uppercase) { name.to_ascii_lowercase().into() } else { name.into() }
}

/// Returns `name` if it is valid. `subject` is `Library` or `Function`, for the error message.
pub(super) fn check_name<'a>(subject: &str, name: &'a [u8]) -> Result<&'a str, String> {
    let is_valid = |name: &&str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    str::from_utf8(name).ok().filter(is_valid).ok_or_else(|| {
        format!(
            "{subject} names can only contain letters, numbers, or underscores(_) and must be at least one \
             character long"
        )
    })
}

/// Returns the name in the first line of a library, such as `#!lua name=shop`. An error has no error code.
pub fn parse_library_name(code: &[u8]) -> Result<String, String> {
    if !code.starts_with(b"#!") {
        return Err("Missing library metadata".into());
    }
    let first_line = memchr::memchr(b'\n', code).map(|line_bytes| &code[..line_bytes]);
    let words = first_line.and_then(split_arguments).ok_or("Invalid library metadata")?;
    let words = words.as_args();
    let mut name = None;
    for option in words.skip(1).iter() {
        let Some((_, value)) =
            option.split_at_checked(5).filter(|(key, _)| key.eq_ignore_ascii_case(b"name="))
        else {
            return Err(format!("Invalid metadata value given: {}", truncate_for_message(option)));
        };
        if name.replace(value).is_some() {
            return Err("Invalid metadata value, name argument was given multiple times".into());
        }
    }
    let name = check_name("Library", name.ok_or("Library name was not given")?)?;
    match &words.get_argument(0)[2..] {
        engine_name if engine_name.eq_ignore_ascii_case(b"lua") => Ok(name.to_owned()),
        engine_name => Err(format!("Engine '{}' not found", truncate_for_message(engine_name))),
    }
}
