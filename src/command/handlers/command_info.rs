//! COMMAND and its subcommands, which expose the command table to clients.

use std::sync::OnceLock;

use super::prelude::*;
use crate::command::key_spec::KeyPosition;
use crate::command::spec::{CommandFlags, CommandSpec};
use crate::command::syntax::{self, Argument, ArgumentType};
use crate::command::table;
use crate::resp::ReplyWriter;
use crate::util::glob;

const FLAG_NAMES: &[(CommandFlags, &str)] = &[
    (CommandFlags::WRITE, "write"),
    (CommandFlags::READ, "readonly"),
    (CommandFlags::DENY_OOM, "denyoom"),
    (CommandFlags::ADMIN, "admin"),
    (CommandFlags::NO_SCRIPT, "noscript"),
    (CommandFlags::BLOCKING, "blocking"),
    (CommandFlags::ALLOW_LOADING, "loading"),
    (CommandFlags::ALLOW_STALE, "stale"),
    (CommandFlags::RUNS_SCRIPT, "skip_monitor"),
    (CommandFlags::RUNS_TRANSACTION, "skip_slowlog"),
    (CommandFlags::FAST, "fast"),
    (CommandFlags::NO_AUTH, "no_auth"),
    (CommandFlags::RUNS_SCRIPT, "no_mandatory_keys"),
    (CommandFlags::NO_MULTI, "no_multi"),
];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("command", -1, ANY_STATE, NO_KEYS, handle_command_info, "Describes every command.")
            .with_tips(&[UNORDERED]),
        define_command("command|info [command...]", -2, NONE, NO_KEYS, handle_command_info, "Describes commands: their arity, flags and keys.")
            .with_tips(&[UNORDERED]),
        define_command("command|docs [command...]", -2, NONE, NO_KEYS, handle_command_docs, "Returns the summaries and arguments of commands.")
            .with_tips(&[UNORDERED]),
        define_command("command|count", 2, NONE, NO_KEYS, handle_command_count, "Counts the commands."),
        define_command("command|list [FILTERBY <MODULE module | ACLCAT category | PATTERN pattern>]", -2, NONE, NO_KEYS, handle_command_list, "Lists the commands' names.")
            .with_tips(&[UNORDERED]),
        define_command("command|getkeys command [arg...]", -3, NONE, NO_KEYS, |context| handle_command_getkeys(context, false), "Finds the keys in a request."),
        define_command("command|getkeysandflags command [arg...]", -3, NONE, NO_KEYS, |context| handle_command_getkeys(context, true), "Finds the keys in a request, with their access flags."),
    ];
    CommandGroup { name: "server", acl_category: Some("connection"), commands }
}

fn iter_top_level_commands() -> impl Iterator<Item = &'static CommandSpec> {
    table::get_all_commands().iter().filter(|command| !command.is_subcommand)
}

/// Looks up the commands named in the arguments. Returns all top-level commands if none is named.
fn find_requested_commands(context: &CommandContext) -> Vec<Option<&'static CommandSpec>> {
    match context.args.len() {
        ..=2 => iter_top_level_commands().map(Some).collect(),
        _ => context.args.skip(2).iter().map(table::find_command).collect(),
    }
}

fn handle_command_count(context: &mut CommandContext) -> CommandResult {
    context.reply.write_count(iter_top_level_commands().count());
    Ok(())
}

fn handle_command_info(context: &mut CommandContext) -> CommandResult {
    /// One reply per RESP version. Cluster clients request the full table on connect, and it never changes.
    static CACHED_FULL_REPLY: [OnceLock<Vec<u8>>; 2] = [const { OnceLock::new() }; 2];
    if context.args.len() > 2 {
        let commands = find_requested_commands(context);
        write_command_infos(context.reply, &commands);
        return Ok(());
    }
    let full_reply = CACHED_FULL_REPLY[usize::from(context.reply.is_resp3())].get_or_init(|| {
        let mut reply = ReplyWriter::new(&context.server.store.budget, context.reply.protocol);
        let mut encoded_reply = Vec::new();
        write_command_infos(&mut reply, &find_requested_commands(context));
        reply.drain_into_vec(&mut encoded_reply).expect("replies are read from memory");
        encoded_reply
    });
    context.reply.write_raw_bytes(full_reply);
    Ok(())
}

fn write_command_infos(reply: &mut ReplyWriter, commands: &[Option<&CommandSpec>]) {
    reply.write_array_header(commands.len());
    for command in commands {
        match command {
            _ if reply.exceeds_hard_limit() => break,
            Some(command) => write_command_info(reply, command),
            None => reply.write_null(),
        }
    }
}

fn write_command_info(reply: &mut ReplyWriter, command: &CommandSpec) {
    let shard_channel_specs = command.shard_channel_specs;
    let key_specs = shard_channel_specs.unwrap_or(command.key_specs);
    let ((first_index, last_index, step), has_other_keys) = compute_legacy_key_range(key_specs);
    let is_pubsub = command.group == "pubsub"
        && !command.has_subcommands
        && !command.flags.contains(CommandFlags::GENERATED_HELP);
    // A container has flags only for its subcommands to inherit.
    let flags =
        FLAG_NAMES.iter().filter(|(flag, _)| !command.is_container() && command.flags.contains(*flag));
    let flags = flags.map(|&(_, name)| name);
    let is_readonly_script = command.flags.contains(CommandFlags::RUNS_SCRIPT) && !command.may_write();
    let flags = flags.chain(is_readonly_script.then_some("readonly"));
    let flags = is_pubsub.then_some("pubsub").into_iter().chain(flags);
    let flags = flags.chain(command.is_allowed_while_busy().then_some("allow_busy"));
    reply.write_array_header(10);
    reply.write_bulk(command.name);
    reply.write_integer(command.arity.into());
    write_status_set(reply, &flags.chain(has_other_keys.then_some("movablekeys")).collect::<Vec<_>>());
    for number in [first_index as i64, last_index as i64, step as i64] {
        reply.write_integer(number);
    }
    write_status_set(
        reply,
        &command.get_acl_categories().iter().map(|category| format!("@{category}")).collect::<Vec<_>>(),
    );
    reply.write_set_header(command.tips.len());
    command.tips.iter().for_each(|tip| reply.write_bulk(tip));
    reply.write_set_header(key_specs.len());
    for spec in key_specs {
        let flags = if shard_channel_specs.is_some() { &["not_key"] } else { spec.usage.get_flag_names() };
        let variable_flag = spec.has_dynamic_usage().then_some("variable_flags");
        write_key_spec(reply, spec, &[flags, variable_flag.as_slice()].concat());
    }
    let subcommands = collect_subcommands(command);
    if subcommands.is_empty() {
        reply.write_set_header(0)
    } else {
        reply.write_array_header(subcommands.len())
    }
    subcommands.into_iter().for_each(|subcommand| write_command_info(reply, subcommand));
}

fn collect_subcommands(command: &CommandSpec) -> Vec<&'static CommandSpec> {
    if command.has_subcommands { table::iter_subcommands(command).collect() } else { Vec::new() }
}

/// Returns the single (first, last, step) key range that older clients use, and whether any key is outside
/// it.
fn compute_legacy_key_range(key_specs: &[KeySpec]) -> ((usize, isize, usize), bool) {
    let mut key_range = None;
    let mut has_other_keys = false;
    for spec in key_specs {
        match (key_range, spec.position) {
            (None, KeyPosition::Range { first: first_index, last: last_index, step }) => {
                key_range = Some((first_index, last_index, step))
            }
            (
                Some((range_start, range_end, 1)),
                KeyPosition::Range { first: first_index, last: last_index, step: 1 },
            ) if first_index as isize == range_end + 1 => {
                key_range = Some((range_start, last_index, 1));
            }
            _ => has_other_keys = true,
        }
    }
    (key_range.unwrap_or_default(), has_other_keys)
}

fn write_key_spec(reply: &mut ReplyWriter, spec: &KeySpec, flags: &[&str]) {
    reply.write_map_header(3);
    reply.write_bulk("flags");
    write_status_set(reply, flags);
    let (start_index, search_type, fields): (_, _, &[_]) = match (spec.position, spec.keyword) {
        (KeyPosition::Range { first: first_index, last: last_index, step }, _) => {
            let last_index = if last_index < 0 { last_index } else { last_index - first_index as isize };
            (Some(first_index), "range", &[("lastkey", last_index), ("keystep", step as isize), ("limit", 0)])
        }
        (KeyPosition::Counted { count_index, step }, _) => {
            (Some(count_index), "keynum", &[("keynumidx", 0), ("firstkey", 1), ("keystep", step as isize)])
        }
        (KeyPosition::Dynamic(_), Some(_)) => {
            (None, "range", &[("lastkey", 0), ("keystep", 1), ("limit", 0)])
        }
        (KeyPosition::DynamicRange(_), Some(_)) => {
            (None, "range", &[("lastkey", -1), ("keystep", 1), ("limit", 2)])
        }
        (_, None) => (None, "unknown", &[]),
    };
    match (start_index, spec.keyword) {
        (Some(start_index), _) => {
            write_search_header(reply, "begin_search", "index", 1);
            write_integer_field(reply, "index", start_index as isize);
        }
        (None, Some((keyword, start_index))) => {
            write_search_header(reply, "begin_search", "keyword", 2);
            write_text_field(reply, "keyword", keyword);
            write_integer_field(reply, "startfrom", start_index as isize);
        }
        (None, None) => write_search_header(reply, "begin_search", "unknown", 0),
    }
    write_search_header(reply, "find_keys", search_type, fields.len());
    fields.iter().for_each(|&(name, value)| write_integer_field(reply, name, value));
}

/// Writes one step of a key spec, up to its `field_count` parameters.
fn write_search_header(reply: &mut ReplyWriter, step_name: &str, search_type: &str, field_count: usize) {
    reply.write_bulk(step_name);
    reply.write_map_header(2);
    write_text_field(reply, "type", search_type);
    reply.write_bulk("spec");
    reply.write_map_header(field_count);
}

fn write_integer_field(reply: &mut ReplyWriter, name: &str, value: isize) {
    reply.write_bulk(name);
    reply.write_integer(value as i64);
}

fn write_text_field(reply: &mut ReplyWriter, name: &str, value: &str) {
    reply.write_bulk(name);
    reply.write_bulk(value);
}

fn write_status_set(reply: &mut ReplyWriter, values: &[impl AsRef<[u8]>]) {
    reply.write_set_header(values.len());
    values.iter().for_each(|value| reply.write_status(value));
}

fn handle_command_docs(context: &mut CommandContext) -> CommandResult {
    let commands: Vec<_> = find_requested_commands(context).into_iter().flatten().collect();
    write_docs(context.reply, &commands);
    Ok(())
}

fn write_docs(reply: &mut ReplyWriter, commands: &[&CommandSpec]) {
    reply.write_map_header(commands.len());
    for command in commands {
        if reply.exceeds_hard_limit() {
            return;
        }
        reply.write_bulk(command.name);
        let arguments = syntax::parse_syntax(command.syntax);
        reply.write_map_header(2 + usize::from(!arguments.is_empty()) + usize::from(command.has_subcommands));
        write_text_field(reply, "summary", command.summary);
        write_text_field(reply, "group", command.group);
        if !arguments.is_empty() {
            write_arguments(reply, &arguments, command.key_specs.len(), &mut 0);
        }
        if command.has_subcommands {
            reply.write_bulk("subcommands");
            write_docs(reply, &collect_subcommands(command));
        }
    }
}

/// Writes the `arguments` field. Keys match the command's key specs in order, and the last spec covers any others.
fn write_arguments(
    reply: &mut ReplyWriter,
    arguments: &[Argument],
    key_spec_count: usize,
    next_key_spec_index: &mut usize,
) {
    reply.write_bulk("arguments");
    reply.write_array_header(arguments.len());
    for argument in arguments {
        let is_key = argument.value_type == ArgumentType::Key;
        let flags = [
            (argument.is_optional, "optional"),
            (argument.is_repeated, "multiple"),
            (argument.is_token_repeated, "multiple_token"),
        ];
        let flags: Vec<_> = flags.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)).collect();
        let optional_fields = [is_key, argument.token.is_some(), !flags.is_empty()];
        reply.write_map_header(3 + optional_fields.into_iter().filter(|&is_present| is_present).count());
        write_text_field(reply, "name", &argument.name);
        write_text_field(reply, "type", argument.value_type.get_name());
        if argument.children.is_empty() {
            write_text_field(reply, "display_text", &argument.name);
        }
        if is_key {
            let key_spec_index = (*next_key_spec_index).min(key_spec_count - 1);
            write_integer_field(reply, "key_spec_index", key_spec_index as isize);
            *next_key_spec_index += 1;
        } else if argument.value_type == ArgumentType::Pattern {
            // In a command with a key spec for patterns, which is SORT, all of its patterns share the second spec.
            *next_key_spec_index = 2;
        }
        if let Some(token) = argument.token {
            write_text_field(reply, "token", token);
        }
        if !flags.is_empty() {
            reply.write_bulk("flags");
            write_status_set(reply, &flags);
        }
        if !argument.children.is_empty() {
            write_arguments(reply, &argument.children, key_spec_count, next_key_spec_index);
        }
    }
}

fn handle_command_list(context: &mut CommandContext) -> CommandResult {
    let get_keyword = |index| OptionKeyword::new(context.args.get(index).unwrap_or_default());
    let filter_value = context.args.get(4).unwrap_or_default();
    let matches_filter: &dyn Fn(&CommandSpec) -> bool =
        match (context.args.len(), get_keyword(2).as_bytes(), get_keyword(3).as_bytes()) {
            (2, ..) => &|_| true,
            (5, b"FILTERBY", b"MODULE") => &|_| false,
            (5, b"FILTERBY", b"PATTERN") => {
                &|command| glob::matches_pattern_ignore_case(filter_value, command.name.as_bytes())
            }
            (5, b"FILTERBY", b"ACLCAT") => &|command| {
                command
                    .get_acl_categories()
                    .iter()
                    .any(|name| name.as_bytes().eq_ignore_ascii_case(filter_value))
            },
            _ => return Err(CommandError::Syntax),
        };
    let names: Vec<_> = table::get_all_commands()
        .iter()
        .filter(|command| matches_filter(command))
        .map(|command| command.name)
        .collect();
    context.reply.write_bulk_array(names);
    Ok(())
}

fn handle_command_getkeys(context: &mut CommandContext, with_flags: bool) -> CommandResult {
    let request_args = context.args.skip(2);
    let command =
        table::resolve_command(request_args).map_err(|_| CommandError::other("Invalid command specified"))?;
    if command.key_specs.is_empty() {
        return Err(CommandError::other("The command has no key arguments"));
    }
    if !command.is_valid_argument_count(request_args.len()) {
        return Err(CommandError::other("Invalid number of arguments specified for command"));
    }
    let key_count = command.iter_key_indexes(request_args).count();
    if key_count == 0 && !command.flags.contains(CommandFlags::RUNS_SCRIPT) {
        return Err(CommandError::other("Invalid arguments specified for command"));
    }
    context.reply.write_array_header(key_count);
    for (index, spec) in command.iter_key_indexes(request_args) {
        if with_flags {
            context.reply.write_array_header(2);
        }
        context.reply.write_bulk(&request_args[index]);
        if with_flags {
            write_status_set(context.reply, spec.get_usage(request_args).get_flag_names());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn info_returns_arity_flags_and_key_positions() {
        assert_transcript(
            r#"
            COMMAND INFO nope MSET   -> [nil, ["mset", -3, [write, denyoom], 1, -1, 2, [@string, @write, @slow], ["request_policy:multi_shard", ...
            COMMAND INFO rename      -> [["rename", 3, [write...
            COMMAND DOCS nope get    -> ["get", ["summary", "Returns a string.", "group", "string", "arguments", [["name", "key", "type", "key", "display_text", "key", "key_spec_index", 0]]]]
            COMMAND LIST FILTERBY PATTERN PSETE? -> ["psetex"]
        "#,
        );
        assert!(TestClient::new().run_command(&["COMMAND", "INFO", "rename"]).contains("], 1, 2, 1, ["));
    }

    #[test]
    fn info_reports_the_pubsub_flag_and_shard_channel_positions() {
        assert_transcript(
            r#"
            COMMAND INFO publish       -> [["publish", 3, [pubsub, loading, stale, fast], 0, 0, 0, ...
            COMMAND INFO pubsub|numpat -> [["pubsub|numpat", 2, [pubsub, loading, stale], 0, 0, 0, ...
            COMMAND INFO pubsub        -> [["pubsub", -2, [], 0, 0, 0, ...
            COMMAND INFO spublish      -> [["spublish", 3, [pubsub, loading, stale, fast], 1, 1, 1, [@pubsub, @fast], [], [["flags", [not_key], ...
            COMMAND INFO ssubscribe    -> [["ssubscribe", -2, [pubsub, noscript, loading, stale], 1, -1, 1, ...
            COMMAND INFO sunsubscribe  -> [["sunsubscribe", -1, [pubsub, noscript, loading, stale], 1, -1, 1, ...
            COMMAND GETKEYS spublish a b -> ERR The command has no key arguments
        "#,
        );
    }

    #[test]
    fn cached_full_reply_equals_info_for_all_commands() {
        let mut client = TestClient::new();
        let names: Vec<_> = super::iter_top_level_commands().map(|command| command.name).collect();
        for protocol in ["2", "3", "2"] {
            client.run_command(&["HELLO", protocol]);
            let named_reply = client.send_bytes(format!("COMMAND INFO {}\r\n", names.join(" ")).as_bytes());
            assert!(client.send_bytes(b"COMMAND\r\n") == named_reply, "RESP{protocol}");
        }
    }

    #[test]
    fn getkeys_extracts_keys_from_request() {
        assert_transcript(
            r#"
            COMMAND GETKEYS mset a 1 b 2         -> ["a", "b"]
            COMMAND GETKEYS memory usage a       -> ["a"]
            COMMAND GETKEYSANDFLAGS get a        -> [["a", [RO, access]]]
            COMMAND GETKEYSANDFLAGS set a 1      -> [["a", [OW, update]]]
            COMMAND GETKEYSANDFLAGS set a 1 GET  -> [["a", [RW, access, update]]]
            COMMAND GETKEYS ping                 -> ERR The command has no key arguments
            COMMAND GETKEYS get                  -> ERR Invalid number of arguments specified for command
            COMMAND GETKEYS nope                 -> ERR Invalid command specified
        "#,
        );
    }
}
