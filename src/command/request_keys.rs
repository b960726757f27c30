//! Enumerates the keys of a request, or of all the commands in a transaction.

use super::key_spec::{KeySpec, KeyUsage};
use super::parse;
use super::session::ClientSession;
use super::spec::{CommandFlags, CommandSpec};
use crate::resp::Args;
use crate::store::MAX_INLINE_VALUE_BYTES;

/// One key argument of a command.
pub struct RequestKey<'a> {
    pub database: u8,
    pub name: &'a [u8],
    pub command: &'static CommandSpec,
    spec: &'static KeySpec,
    pub args: Args<'a>,
}

impl RequestKey<'_> {
    /// Returns true if the command reads the key's value. A wrong result costs an unnecessary or a synchronous
    /// disk read, but never changes a reply.
    pub fn is_value_required(&self) -> bool {
        let is_overwritten = self.command.flags.contains(CommandFlags::OVERWRITES_TARGET)
            && matches!(
                self.spec.get_usage(self.args),
                KeyUsage::Overwrite | KeyUsage::Create | KeyUsage::Remove
            );
        !is_overwritten && !self.command.flags.contains(CommandFlags::IGNORES_VALUES)
    }

    /// Returns true if the command's reply may share the key's string instead of copying it.
    pub fn may_share_string(&self) -> bool {
        let is_short_range = || match [2, 3].map(|index| parse::parse_i64(self.args.get_argument(index))) {
            [Ok(start_index), Ok(end_index)] => {
                (start_index >= 0) == (end_index >= 0)
                    && end_index.saturating_sub(start_index) < MAX_INLINE_VALUE_BYTES as i64
            }
            _ => true,
        };
        self.command.flags.contains(CommandFlags::SHARES_STRING)
            || (self.command.flags.contains(CommandFlags::SHARES_STRING_RANGE) && !is_short_range())
    }
}

/// Returns the commands that a request runs: the queued commands of `session` for EXEC, else `command` itself.
#[inline]
pub fn iter_commands<'a>(
    session: &'a ClientSession,
    command: &'static CommandSpec,
    args: Args<'a>,
) -> impl Iterator<Item = (&'static CommandSpec, Args<'a>)> {
    let transaction =
        session.transaction.as_deref().filter(|_| command.flags.contains(CommandFlags::RUNS_TRANSACTION));
    let single_command = transaction.is_none().then_some((command, args));
    single_command
        .into_iter()
        .chain(transaction.into_iter().flat_map(|transaction| transaction.iter_queued_commands()))
}

/// Returns the keys of `commands` in order. They are in `database` until one of the commands selects another.
#[inline]
pub fn iter_keys<'a>(
    commands: impl Iterator<Item = (&'static CommandSpec, Args<'a>)>,
    mut database: u8,
) -> impl Iterator<Item = RequestKey<'a>> {
    commands.flat_map(move |(command, args)| {
        if command.flags.contains(CommandFlags::SELECTS_DATABASE) {
            database = parse::parse_database_index(args.get_argument(1)).unwrap_or(database);
        }
        command.iter_key_indexes(args).map(move |(index, spec)| RequestKey {
            database,
            name: args.get_argument(index),
            command,
            spec,
            args,
        })
    })
}
