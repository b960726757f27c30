//! FUNCTION and FCALL: named Lua functions in libraries that are saved and replicated.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use super::database::is_flush_mode;
use super::prelude::*;
use super::scripting::{
    Callee, EVAL_FLAGS, READ_COUNTED_KEYS, READ_WRITE_COUNTED_KEYS, WritePolicy, convert_script_error,
    kill_busy_script, run_script,
};
use crate::command::CommandFlags;
use crate::command::spec::define_container;
use crate::memory::Quota;
use crate::persistence::rdb::{self, RdbError};
use crate::resp::ReplyWriter;
use crate::script::{CompiledFunction, parse_library_name};
use crate::store::{LibraryChange, LibrarySource, MemoryPurpose, reserve_memory};
use crate::util::glob;

const ENGINE_NAME: &str = "LUA";
/// Libraries are not keys, so no key rule applies to them.
const CHANGE_FLAGS: CommandFlags = WRITE.union(EXCLUSIVE).union(FILTERS_KEYS).union(NO_SCRIPT);

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("fcall function numkeys [key...] [arg...]", -3, EVAL_FLAGS | MAY_WRITE, READ_WRITE_COUNTED_KEYS, |context| handle_fcall(context, WritePolicy::Allowed), "Calls a library's function."),
        define_command("fcall_ro function numkeys [key...] [arg...]", -3, EVAL_FLAGS, READ_COUNTED_KEYS, |context| handle_fcall(context, WritePolicy::Denied), "Calls a function that has the no-writes flag."),
        define_container("function", "Manages the function libraries."),
        define_command("function|load [REPLACE] code", -3, CHANGE_FLAGS | DENY_OOM, NO_KEYS, handle_function_load, "Adds a library, and returns its name.")
            .with_tips(&[ALL_SHARDS, ALL_SUCCEEDED]),
        define_command("function|delete library", 3, CHANGE_FLAGS, NO_KEYS, handle_function_delete, "Removes a library.")
            .with_tips(&[ALL_SHARDS, ALL_SUCCEEDED]),
        define_command("function|flush [ASYNC | SYNC]", -2, CHANGE_FLAGS, NO_KEYS, handle_function_flush, "Removes all libraries.")
            .with_tips(&[ALL_SHARDS, ALL_SUCCEEDED]),
        define_command("function|restore payload [FLUSH | APPEND | REPLACE]", -3, CHANGE_FLAGS | DENY_OOM, NO_KEYS, handle_function_restore, "Adds the libraries in a payload from FUNCTION DUMP.")
            .with_tips(&[ALL_SHARDS, ALL_SUCCEEDED]),
        define_command("function|dump", 2, NO_SCRIPT | EXCLUSIVE, NO_KEYS, handle_function_dump, "Returns all libraries in Redis's payload format."),
        define_command("function|list [LIBRARYNAME glob] [WITHCODE]", -2, NO_SCRIPT | EXCLUSIVE, NO_KEYS, handle_function_list, "Describes the libraries and their functions.")
            .with_tips(&[UNORDERED]),
        define_command("function|stats", 2, NO_SCRIPT | ALLOW_BUSY, NO_KEYS, handle_function_stats, "Describes the busy function, and counts the libraries and functions.")
            .with_tips(&[NONDETERMINISTIC, ALL_SHARDS, SPECIAL_REPLIES]),
        define_command("function|kill", 2, NO_SCRIPT | ALLOW_BUSY, NO_KEYS, |context| kill_busy_script(context, true), "Stops a busy function that has not written.")
            .with_tips(&[ALL_SHARDS, ONE_SUCCEEDED]),
    ];
    CommandGroup { name: "scripting", acl_category: Some("scripting"), commands }
}

fn handle_fcall(context: &mut CommandContext, write_policy: WritePolicy) -> CommandResult {
    let function_name = context.args.get_argument(1);
    let functions = &context.server.functions;
    if !functions.contains_function(function_name) {
        let compile_error = context.server.compile_stored_libraries(context.store).err();
        if !functions.contains_function(function_name) {
            return Err(compile_error.map_or(CommandError::other("Function not found"), convert_script_error));
        }
    }
    parse::parse_i64(&context.args[2]).map_err(|_| CommandError::other("Bad number of keys provided"))?;
    run_script(context, Callee::Function(function_name), write_policy)
}

fn handle_function_load(context: &mut CommandContext) -> CommandResult {
    let options = context.args.take(context.args.len() - 1).skip(2);
    if let Some(option) = options.iter().find(|option| !option.eq_ignore_ascii_case(b"REPLACE")) {
        return Err(CommandError::other(format!("Unknown option given: {}", truncate_for_message(option))));
    }
    let source = create_source(context, context.args.get_argument(context.args.len() - 1))?;
    let name = Arc::clone(&source.name);
    let replaced_source = context.server.store.libraries.find_source(name.as_bytes());
    if replaced_source.is_some() && options.is_empty() {
        let name = truncate_for_message(name.as_bytes());
        return Err(CommandError::other(format!("Library '{name}' already exists")));
    }
    install_libraries(context, vec![source], replaced_source.as_slice())?;
    context.reply.write_bulk(&*name);
    Ok(())
}

fn handle_function_restore(context: &mut CommandContext) -> CommandResult {
    if context.args.len() > 4 {
        return Err(CommandError::from_subcommand_syntax(context.args));
    }
    let (flushes, replaces) = match OptionKeyword::new(context.args.get(3).unwrap_or(b"APPEND")).as_bytes() {
        b"APPEND" => (false, false),
        b"REPLACE" => (false, true),
        b"FLUSH" => (true, true),
        _ => {
            return Err(CommandError::other(
                "Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE.",
            ));
        }
    };
    let libraries = &context.server.store.libraries;
    let quota_bytes = get_quota_bytes(context);
    let convert_rdb_error = |error| match error {
        RdbError::TooLarge(_) => build_quota_error(quota_bytes),
        error => CommandError::other(error.to_string()),
    };
    let mut sources = Vec::new();
    let mut replaced_sources = if flushes { libraries.list_sources() } else { Vec::new() };
    let mut names = BTreeSet::new();
    let mut total_bytes = 0;
    for code in
        rdb::decode_function_payload(context.args.get_argument(2), quota_bytes).map_err(convert_rdb_error)?
    {
        let source = create_source(context, &code.map_err(convert_rdb_error)?)?;
        let replaced_source = libraries.find_source(source.name.as_bytes());
        if !names.insert(Arc::clone(&source.name)) || (replaced_source.is_some() && !replaces) {
            let name = truncate_for_message(source.name.as_bytes());
            return Err(CommandError::other(format!("Library {name} already exists")));
        }
        total_bytes += source.get_memory_bytes();
        if total_bytes > quota_bytes {
            return Err(build_quota_error(quota_bytes));
        }
        replaced_sources.extend(replaced_source.filter(|_| !flushes));
        sources.push(source);
    }
    install_libraries(context, sources, &replaced_sources)?;
    context.reply.write_ok();
    Ok(())
}

fn get_quota_bytes(context: &CommandContext) -> usize {
    context.server.store.budget.get_quota_bytes(Quota::Libraries)
}

fn build_quota_error(quota_bytes: usize) -> CommandError {
    CommandError::with_code(format!(
        "OOM function libraries are limited to {quota_bytes} bytes by 'maxmemory'."
    ))
}

/// Reclaims memory for a copy of `code`, and returns the copy with the name from its first line.
fn create_source(context: &mut CommandContext, code: &[u8]) -> CommandResult<Arc<LibrarySource>> {
    if code.len() > get_quota_bytes(context) {
        return Err(build_quota_error(get_quota_bytes(context)));
    }
    let name = parse_library_name(code).map_err(CommandError::other)?;
    // Releases the request's reservation. A compressed payload needs more, and so does the compiler.
    context.store.unlock_keys();
    let _reservation = reserve_memory(context.store, code.len(), MemoryPurpose::Write)?;
    Ok(LibrarySource::new(&context.server.store.budget, &name, code))
}

fn install_libraries(
    context: &mut CommandContext,
    sources: Vec<Arc<LibrarySource>>,
    replaced_sources: &[Arc<LibrarySource>],
) -> CommandResult {
    let sum_bytes = |sources: &[Arc<LibrarySource>]| {
        sources.iter().map(|source| source.get_memory_bytes()).sum::<usize>()
    };
    let used_bytes = context.server.store.libraries.get_used_bytes();
    if used_bytes - sum_bytes(replaced_sources) + sum_bytes(&sources) > get_quota_bytes(context) {
        return Err(build_quota_error(get_quota_bytes(context)));
    }
    context.server.install_libraries(context.store, sources, replaced_sources).map_err(convert_script_error)
}

fn handle_function_delete(context: &mut CommandContext) -> CommandResult {
    let source = context.server.store.libraries.find_source(&context.args[2]);
    let name = Arc::clone(&source.ok_or(CommandError::other("Library not found"))?.name);
    context.server.apply_library_change(context.store, &LibraryChange::Delete(name));
    context.reply.write_ok();
    Ok(())
}

fn handle_function_flush(context: &mut CommandContext) -> CommandResult {
    if context.args.len() > 3 {
        return Err(CommandError::from_subcommand_syntax(context.args));
    }
    if !is_flush_mode(context.args.skip(2)) {
        return Err(CommandError::other("FUNCTION FLUSH only supports SYNC|ASYNC option"));
    }
    context.server.apply_library_change(context.store, &LibraryChange::Flush);
    context.reply.write_ok();
    Ok(())
}

fn handle_function_dump(context: &mut CommandContext) -> CommandResult {
    let libraries = &context.server.store.libraries;
    // The payload and its copy in the reply.
    let _reservation =
        reserve_memory(context.store, 2 * libraries.get_used_bytes(), MemoryPurpose::Temporary)?;
    let sources = libraries.list_sources();
    context.reply.write_bulk(rdb::encode_function_payload(sources.iter().map(|source| &*source.code)));
    Ok(())
}

fn handle_function_list(context: &mut CommandContext) -> CommandResult {
    let mut pattern = None;
    let mut includes_code = false;
    let mut arguments = context.args.skip(2).iter();
    while let Some(argument) = arguments.next() {
        match OptionKeyword::new(argument).as_bytes() {
            b"WITHCODE" if !includes_code => includes_code = true,
            b"LIBRARYNAME" if pattern.is_none() => {
                pattern =
                    Some(arguments.next().ok_or(CommandError::other("library name argument was not given"))?)
            }
            _ => {
                return Err(CommandError::other(format!(
                    "Unknown argument {}",
                    truncate_for_message(argument)
                )));
            }
        }
    }
    // A library that does not compile is listed without functions, so that it can be found and deleted.
    let _ = context.server.compile_stored_libraries(context.store);
    let mut sources = context.server.store.libraries.list_sources();
    sources.retain(|source| {
        pattern.is_none_or(|pattern| glob::matches_pattern_ignore_case(pattern, source.name.as_bytes()))
    });
    let reply = &mut *context.reply;
    reply.write_array_header(sources.len());
    for source in sources {
        reply.write_map_header(3 + usize::from(includes_code));
        for text in ["library_name", &source.name, "engine", ENGINE_NAME, "functions"] {
            reply.write_bulk(text);
        }
        context.server.functions.inspect_library(&source.name, |functions| {
            reply.write_array_header(functions.len());
            functions.iter().for_each(|function| write_function(reply, function));
        });
        if includes_code {
            reply.write_bulk("library_code");
            reply.write_bulk(&source.code);
        }
    }
    Ok(())
}

fn write_function(reply: &mut ReplyWriter, function: &CompiledFunction) {
    reply.write_map_header(3);
    for text in ["name", &function.name, "description"] {
        reply.write_bulk(text);
    }
    reply.write_bulk_or_null(function.description.as_deref());
    reply.write_bulk("flags");
    reply.write_set_header(function.flags.iter_flag_names().count());
    function.flags.iter_flag_names().for_each(|name| reply.write_status(name));
}

fn handle_function_stats(context: &mut CommandContext) -> CommandResult {
    let control = &context.server.scripts.control;
    let busy_function = control.lock_busy_function();
    if busy_function.is_none() && control.lock_busy_state().is_some() {
        return Err(CommandError::Busy { is_function: false });
    }
    let reply = &mut *context.reply;
    reply.write_map_header(2);
    reply.write_bulk("running_script");
    match &*busy_function {
        None => reply.write_null(),
        Some(function) => {
            reply.write_map_header(3);
            reply.write_bulk("name");
            reply.write_bulk(function.request.as_args().get_argument(1));
            reply.write_bulk("command");
            reply.write_bulk_array(function.request.as_args().iter());
            reply.write_bulk("duration_ms");
            reply.write_integer(function.started_at.elapsed().as_millis() as i64);
        }
    }
    reply.write_bulk("engines");
    reply.write_map_header(1);
    reply.write_bulk(ENGINE_NAME);
    reply.write_map_header(2);
    reply.write_bulk("libraries_count");
    reply.write_count(context.server.store.libraries.count_libraries());
    reply.write_bulk("functions_count");
    reply.write_count(context.server.functions.get_stats().function_count);
    Ok(())
}
