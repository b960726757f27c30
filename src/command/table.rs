//! The table of all commands, and lookup by name.

use std::sync::LazyLock;

use arrayvec::ArrayVec;

use super::context::CommandContext;
use super::error::{CommandError, CommandResult};
use super::handlers;
use super::spec::flags::ANY_STATE;
use super::spec::{CommandFlags, CommandSpec, define_command};
use super::syntax;
use crate::resp::Args;

/// Several times the number of commands, to keep probe sequences short.
const BUCKET_COUNT: usize = 2048;
const MAX_NAME_BYTES: usize = 40;

struct CommandTable {
    commands: Vec<CommandSpec>,
    /// An open-addressing hash table keyed by name. A bucket holds a command id plus 1, or 0 if it is empty.
    buckets: [u16; BUCKET_COUNT],
}

static COMMAND_TABLE: LazyLock<CommandTable> = LazyLock::new(|| {
    let mut commands = Vec::new();
    for group in handlers::build_command_groups() {
        let set_group = |command: CommandSpec| CommandSpec {
            group: if command.group.is_empty() { group.name } else { command.group },
            acl_category: group.acl_category,
            ..command
        };
        commands.extend(group.commands.iter().cloned().map(set_group));
    }
    for index in 0..commands.len() {
        let CommandSpec { name, flags, group, acl_category, .. } = commands[index];
        let is_subcommand = |command: &CommandSpec| get_parent_name(command) == Some(name);
        if commands.iter().any(is_subcommand) {
            commands[index].has_subcommands = true;
            let help_command = define_command(
                format!("{name}|help").leak(),
                2,
                CommandFlags::GENERATED_HELP | ANY_STATE,
                &[],
                handle_help,
                "Lists the subcommands.",
            );
            commands.push(CommandSpec { group, acl_category, ..help_command });
            for subcommand in commands.iter_mut().filter(|command| is_subcommand(command)) {
                subcommand.flags |= flags;
            }
        }
    }
    let mut buckets = [0; BUCKET_COUNT];
    for (id, command) in commands.iter_mut().enumerate() {
        command.id = id;
        let bucket_index = iter_probe_sequence(command.name.as_bytes())
            .find(|&index| buckets[index] == 0)
            .expect("BUCKET_COUNT exceeds the number of commands");
        buckets[bucket_index] = id as u16 + 1;
    }
    CommandTable { commands, buckets }
});

/// Returns every command and subcommand, indexed by id.
pub fn get_all_commands() -> &'static [CommandSpec] {
    &COMMAND_TABLE.commands
}

/// Finds a command, or a subcommand such as `client|id`, by its case-insensitive `name`.
#[inline]
pub fn find_command(name: &[u8]) -> Option<&'static CommandSpec> {
    let table = &*COMMAND_TABLE;
    let command_ids = iter_probe_sequence(&name[..name.len().min(MAX_NAME_BYTES)])
        .map_while(|bucket_index| usize::from(table.buckets[bucket_index]).checked_sub(1));
    command_ids
        .map(|id| &table.commands[id])
        .find(|command| command.name.as_bytes().eq_ignore_ascii_case(name))
}

pub fn iter_subcommands(parent: &CommandSpec) -> impl Iterator<Item = &'static CommandSpec> + Clone {
    get_all_commands().iter().filter(|command| get_parent_name(command) == Some(parent.name))
}

pub fn get_parent_name(command: &CommandSpec) -> Option<&'static str> {
    command.name.split_once('|').map(|(parent, _)| parent)
}

/// Returns the command or subcommand that `args` invokes, or the error for an unknown one.
#[inline]
pub fn resolve_command(args: Args) -> CommandResult<&'static CommandSpec> {
    match find_command(&args[0]) {
        Some(command) if command.has_subcommands && args.len() > 1 => resolve_subcommand(command, args),
        Some(command) if !command.is_subcommand => Ok(command),
        _ => Err(CommandError::from_unknown_command(args)),
    }
}

fn resolve_subcommand(parent: &CommandSpec, args: Args) -> CommandResult<&'static CommandSpec> {
    let mut full_name = ArrayVec::<u8, MAX_NAME_BYTES>::new();
    let is_complete = [parent.name.as_bytes(), b"|", &args[1]]
        .iter()
        .all(|part| full_name.try_extend_from_slice(part).is_ok());
    find_command(&full_name)
        .filter(|_| is_complete)
        .ok_or_else(|| CommandError::from_unknown_subcommand(args))
}

#[inline]
fn iter_probe_sequence(name: &[u8]) -> impl Iterator<Item = usize> {
    let hash =
        name.iter().fold(0usize, |hash, byte| hash.wrapping_mul(37).wrapping_add(usize::from(byte | 0x20)));
    (0..BUCKET_COUNT).map(move |probe_offset| hash.wrapping_add(probe_offset) % BUCKET_COUNT)
}

fn handle_help(context: &mut CommandContext) -> CommandResult {
    let parent = find_command(&context.args[0]).ok_or(CommandError::Syntax)?;
    context.reply.write_array_header(1 + 2 * iter_subcommands(parent).count());
    context
        .reply
        .write_status(format!("{} <subcommand> [<arg> ...]. Subcommands are:", parent.name.to_uppercase()));
    for subcommand in iter_subcommands(parent) {
        let name = subcommand.name[parent.name.len() + 1..].to_uppercase();
        context.reply.write_status(syntax::format_usage(&name, subcommand.syntax));
        context.reply.write_status(format!("    {}", subcommand.summary));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_command_finds_every_command_case_insensitively() {
        for command in get_all_commands() {
            assert_eq!(command.name, command.name.to_lowercase());
            assert_eq!(
                find_command(command.name.to_uppercase().as_bytes()).map(|found| found.id),
                Some(command.id),
                "{}",
                command.name
            );
            assert!(command.summary.ends_with('.'), "{}", command.name);
            assert!(!command.is_single_key || !command.is_valid_argument_count(1), "{}", command.name);
        }
    }
}
