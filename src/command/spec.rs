//! The definition of a command. The dispatcher, ACLs, COMMAND and the docs read it, and never match command names.

use super::context::CommandContext;
use super::error::{CommandError, CommandResult};
use super::key_spec::KeySpec;
use crate::acl::AclRequest;
use crate::resp::Args;

pub type CommandHandler = fn(&mut CommandContext) -> CommandResult;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct CommandFlags: u64 {
        /// Reads keys and changes nothing, so it can be retried.
        const READ = 1 << 0;
        const WRITE = 1 << 1;
        /// May allocate memory, so it is rejected if none can be reserved.
        const DENY_OOM = 1 << 2;
        /// In Redis's `fast` category.
        const FAST = 1 << 3;
        /// Its cost is bounded by the size of its request, although it is not in the `fast` category.
        const CONSTANT_TIME = 1 << 4;
        const ADMIN = 1 << 5;
        /// In the `dangerous` ACL category, like all admin commands.
        const DANGEROUS = 1 << 6;
        const BLOCKING = 1 << 7;
        const NO_SCRIPT = 1 << 8;
        /// Allowed before authentication.
        const NO_AUTH = 1 << 9;
        /// Runs with all workers locked, so it may access any key.
        const EXCLUSIVE = 1 << 10;
        /// The handler locks its keys itself.
        const MANUAL_LOCKING = 1 << 11;
        /// With `EXCLUSIVE`: the handler isolates itself, and may lock only some keys instead of all workers.
        const MANUAL_ISOLATION = 1 << 12;
        /// Writes its reply first, and changes nothing if the reply is truncated for lack of memory.
        const REPLY_BEFORE_WRITE = 1 << 13;
        /// Allowed on a RESP2 connection that has subscriptions.
        const ALLOW_SUBSCRIBED = 1 << 14;
        /// Allowed while a script is busy. The handler must not access keys if the store is restricted.
        const ALLOW_BUSY = 1 << 15;
        /// Runs immediately between MULTI and EXEC.
        const NO_QUEUE = 1 << 16;
        /// Rejected between MULTI and EXEC.
        const NO_MULTI = 1 << 17;
        /// Runs the queued commands, whose keys count as its own.
        const RUNS_TRANSACTION = 1 << 18;
        const RUNS_SCRIPT = 1 << 19;
        /// Is routed and paused as a write, because it may run write commands.
        const MAY_WRITE = 1 << 20;
        /// Publishes a message or caches a result in its key. CLIENT PAUSE WRITE and read-only scripts treat it as
        /// a write.
        const MAY_REPLICATE = 1 << 21;
        /// Replies with push messages, which CLIENT REPLY does not suppress.
        const PUSH_REPLY = 1 << 22;
        /// Argument 1 is the database of the commands that follow it.
        const SELECTS_DATABASE = 1 << 23;
        /// Edits or extends a string of any length, which it must copy first if a reply shares it.
        const EDITS_STRING = 1 << 24;
        /// Does not consume the override of CLIENT CACHING.
        const KEEPS_CACHING_OVERRIDE = 1 << 25;
        /// Has no key arguments, but needs no permission for all keys: it skips forbidden keys, or only counts.
        const FILTERS_KEYS = 1 << 26;
        /// Never reads the values of its keys, so they are not loaded from the disk tier.
        const IGNORES_VALUES = 1 << 27;
        /// Replaces its write-only keys, so only the values of its other keys are loaded from the disk tier.
        const OVERWRITES_TARGET = 1 << 28;
        /// A HELP subcommand that the table generated.
        const GENERATED_HELP = 1 << 29;
        /// Its result depends only on its arguments and its one key, so an update is logged as the request itself.
        const VERBATIM = 1 << 30;
        /// May produce a long reply or push messages, and cannot run again after it has learned their size.
        const UNRESERVED_OUTPUT = 1 << 31;
        /// Its reply shares a large string with the store, which keeps the key.
        const SHARES_STRING = 1 << 32;
        /// Like `SHARES_STRING`, if the range between the indexes in arguments 2 and 3 is large.
        const SHARES_STRING_RANGE = 1 << 33;
        /// Needs no loaded data.
        const ALLOW_LOADING = 1 << 34;
        /// Needs no replica data that is up to date.
        const ALLOW_STALE = 1 << 35;
    }
}

/// Short flag names for command definitions.
pub mod flags {
    use super::CommandFlags;

    pub const NONE: CommandFlags = CommandFlags::empty();
    pub const READ: CommandFlags = CommandFlags::READ;
    pub const WRITE: CommandFlags = CommandFlags::WRITE;
    /// A write that may allocate memory.
    pub const DENY_OOM: CommandFlags = CommandFlags::WRITE.union(CommandFlags::DENY_OOM);
    /// A write that removes the elements that it returns.
    pub const WRITE_AFTER_REPLY: CommandFlags = CommandFlags::WRITE.union(CommandFlags::REPLY_BEFORE_WRITE);
    pub const FAST: CommandFlags = CommandFlags::FAST;
    pub const CONSTANT_TIME: CommandFlags = CommandFlags::CONSTANT_TIME;
    pub const ADMIN: CommandFlags =
        CommandFlags::ADMIN.union(CommandFlags::DANGEROUS).union(CommandFlags::NO_SCRIPT);
    /// An admin command that scripts may call.
    pub const SCRIPT_ADMIN: CommandFlags = ADMIN.difference(CommandFlags::NO_SCRIPT);
    pub const DANGEROUS: CommandFlags = CommandFlags::DANGEROUS;
    pub const BLOCKING: CommandFlags = CommandFlags::BLOCKING;
    pub const NO_SCRIPT: CommandFlags = CommandFlags::NO_SCRIPT;
    pub const ALLOW_SUBSCRIBED: CommandFlags = CommandFlags::ALLOW_SUBSCRIBED;
    pub const NO_AUTH: CommandFlags = CommandFlags::NO_AUTH;
    pub const EXCLUSIVE: CommandFlags = CommandFlags::EXCLUSIVE;
    pub const NO_QUEUE: CommandFlags = CommandFlags::NO_QUEUE;
    pub const NO_MULTI: CommandFlags = CommandFlags::NO_MULTI;
    pub const ALLOW_BUSY: CommandFlags = CommandFlags::ALLOW_BUSY;
    pub const IGNORES_VALUES: CommandFlags = CommandFlags::IGNORES_VALUES;
    pub const OVERWRITES_TARGET: CommandFlags = CommandFlags::OVERWRITES_TARGET;
    pub const RUNS_TRANSACTION: CommandFlags = CommandFlags::RUNS_TRANSACTION;
    pub const RUNS_SCRIPT: CommandFlags = CommandFlags::RUNS_SCRIPT;
    pub const UNRESERVED_OUTPUT: CommandFlags = CommandFlags::UNRESERVED_OUTPUT;
    pub const MAY_WRITE: CommandFlags = CommandFlags::MAY_WRITE;
    pub const MAY_REPLICATE: CommandFlags = CommandFlags::MAY_REPLICATE;
    pub const PUSH_REPLY: CommandFlags = CommandFlags::PUSH_REPLY;
    pub const SELECTS_DATABASE: CommandFlags = CommandFlags::SELECTS_DATABASE;
    pub const EDITS_STRING: CommandFlags = CommandFlags::EDITS_STRING;
    pub const SHARES_STRING: CommandFlags = CommandFlags::SHARES_STRING;
    pub const SHARES_STRING_RANGE: CommandFlags = CommandFlags::SHARES_STRING_RANGE;
    pub const KEEPS_CACHING_OVERRIDE: CommandFlags = CommandFlags::KEEPS_CACHING_OVERRIDE;
    pub const FILTERS_KEYS: CommandFlags = CommandFlags::FILTERS_KEYS;
    pub const VERBATIM: CommandFlags = CommandFlags::VERBATIM;
    pub const MANUAL_LOCKING: CommandFlags = CommandFlags::MANUAL_LOCKING;
    pub const ALLOW_STALE: CommandFlags = CommandFlags::ALLOW_STALE;
    /// Does not depend on the state of the data.
    pub const ANY_STATE: CommandFlags = CommandFlags::ALLOW_LOADING.union(CommandFlags::ALLOW_STALE);
}

/// The tips of COMMAND, which tell a cluster client or a proxy where to send a request and how to merge the replies.
pub mod tips {
    pub const NONDETERMINISTIC: &str = "nondeterministic_output";
    pub const UNORDERED: &str = "nondeterministic_output_order";
    pub const ALL_NODES: &str = "request_policy:all_nodes";
    pub const ALL_SHARDS: &str = "request_policy:all_shards";
    pub const MULTI_SHARD: &str = "request_policy:multi_shard";
    pub const SPECIAL_ROUTING: &str = "request_policy:special";
    pub const ALL_SUCCEEDED: &str = "response_policy:all_succeeded";
    pub const ONE_SUCCEEDED: &str = "response_policy:one_succeeded";
    pub const SUM_REPLIES: &str = "response_policy:agg_sum";
    pub const MIN_REPLY: &str = "response_policy:agg_min";
    pub const AND_REPLIES: &str = "response_policy:agg_logical_and";
    pub const SPECIAL_REPLIES: &str = "response_policy:special";
}

/// The commands that one module in `handlers` defines.
pub struct CommandGroup {
    /// The group in COMMAND DOCS, such as `string` or `sorted-set`.
    pub name: &'static str,
    /// The ACL category of all its commands, in addition to those that their flags imply.
    pub acl_category: Option<&'static str>,
    pub commands: Vec<CommandSpec>,
}

#[derive(Clone)]
pub struct CommandSpec {
    /// Lower case. A subcommand is named like `client|id`.
    pub name: &'static str,
    /// The arguments after the name, in the notation of [`super::syntax`].
    pub syntax: &'static str,
    /// The argument count, including the name. A negative arity is the negated minimum count.
    pub arity: i32,
    pub flags: CommandFlags,
    pub key_specs: &'static [KeySpec],
    pub handler: CommandHandler,
    pub summary: &'static str,
    pub tips: &'static [&'static str],
    /// Adds the channels or key prefixes that a request needs permission for, in addition to its keys.
    pub add_acl_resources: Option<for<'a> fn(Args<'a>, &mut AclRequest<'a>)>,
    /// ACL categories that neither the group nor the flags imply.
    pub extra_acl_categories: &'static [&'static str],
    /// Returns true if the argument at an index must be hidden from MONITOR and the slow log.
    pub is_secret_argument: fn(Args, usize) -> bool,
    /// Shard channel arguments, which COMMAND reports as keys because cluster clients route by them. They are not in
    /// `key_specs`, because key locks and ACL key rules do not apply to them.
    pub shard_channel_specs: Option<&'static [KeySpec]>,
    /// The index in the command table. The table sets this field and those below it.
    pub id: usize,
    pub group: &'static str,
    pub acl_category: Option<&'static str>,
    pub has_subcommands: bool,
    pub is_subcommand: bool,
    /// True if its only key is argument 1.
    pub is_single_key: bool,
}

/// Returns the spec of a command. `usage` is its name followed by its syntax. The `with_` methods of
/// [`CommandSpec`] set the optional properties.
pub fn define_command(
    usage: &'static str,
    arity: i32,
    flags: CommandFlags,
    key_specs: &'static [KeySpec],
    handler: CommandHandler,
    summary: &'static str,
) -> CommandSpec {
    let is_single_key = matches!(key_specs, [only_key_spec] if only_key_spec.is_first_argument());
    let (name, syntax) = usage.split_once(' ').unwrap_or((usage, ""));
    CommandSpec {
        name,
        syntax,
        arity,
        flags,
        key_specs,
        handler,
        summary,
        tips: &[],
        add_acl_resources: None,
        extra_acl_categories: &[],
        is_secret_argument: |_, _| false,
        shard_channel_specs: None,
        id: 0,
        group: "",
        acl_category: None,
        has_subcommands: false,
        is_subcommand: name.contains('|'),
        is_single_key,
    }
}

/// Returns the spec of a command that only has subcommands. They inherit its flags, and the table adds HELP.
pub fn define_container(name: &'static str, summary: &'static str) -> CommandSpec {
    define_command(
        name,
        -2,
        CommandFlags::empty(),
        &[],
        |context| Err(CommandError::WrongArity(context.command.name)),
        summary,
    )
}

impl CommandSpec {
    pub fn with_flags(self, flags: CommandFlags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    /// Sets a group that differs from that of the command's module.
    pub fn with_group(self, group: &'static str) -> Self {
        Self { group, ..self }
    }

    pub fn with_tips(self, tips: &'static [&'static str]) -> Self {
        Self { tips, ..self }
    }

    pub fn with_acl_resources(self, add_acl_resources: for<'a> fn(Args<'a>, &mut AclRequest<'a>)) -> Self {
        Self { add_acl_resources: Some(add_acl_resources), ..self }
    }

    pub fn with_acl_categories(self, extra_acl_categories: &'static [&'static str]) -> Self {
        Self { extra_acl_categories, ..self }
    }

    pub fn with_secret_arguments(self, is_secret_argument: fn(Args, usize) -> bool) -> Self {
        Self { is_secret_argument, ..self }
    }

    pub fn with_shard_channels(self, specs: &'static [KeySpec]) -> Self {
        Self { shard_channel_specs: Some(specs), ..self }
    }

    #[inline]
    pub fn is_constant_time(&self) -> bool {
        self.flags.intersects(CommandFlags::FAST | CommandFlags::CONSTANT_TIME)
    }

    /// Returns true if the command can run again after its reply was truncated for lack of memory.
    #[inline]
    pub fn is_retryable(&self) -> bool {
        self.flags.intersects(CommandFlags::READ | CommandFlags::REPLY_BEFORE_WRITE)
            && !self.flags.contains(CommandFlags::MANUAL_LOCKING)
    }

    #[inline]
    pub fn is_valid_argument_count(&self, argument_count: usize) -> bool {
        if self.arity >= 0 {
            argument_count == self.arity as usize
        } else {
            argument_count >= self.arity.unsigned_abs() as usize
        }
    }

    /// Returns true if the command cannot run without a subcommand.
    pub fn is_container(&self) -> bool {
        self.has_subcommands && !self.is_valid_argument_count(1)
    }

    /// Returns true for the commands that Redis runs while a script is busy.
    pub fn is_allowed_while_busy(&self) -> bool {
        self.flags.intersects(CommandFlags::NO_AUTH | CommandFlags::ALLOW_BUSY)
    }

    /// Returns true for a write command, and for a script command that is not read-only.
    pub fn may_write(&self) -> bool {
        self.flags.intersects(CommandFlags::WRITE | CommandFlags::MAY_WRITE)
    }

    /// Returns `args` with passwords and other secrets replaced, for MONITOR and the slow log.
    pub fn redact_arguments<'a>(&self, args: Args<'a>) -> impl Iterator<Item = &'a [u8]> {
        args.iter().enumerate().map(move |(index, argument)| {
            if (self.is_secret_argument)(args, index) { b"(redacted)" } else { argument }
        })
    }

    pub fn get_acl_categories(&self) -> Vec<&'static str> {
        let speed_category = if self.flags.contains(CommandFlags::FAST) { "fast" } else { "slow" };
        let implied_categories = [
            (CommandFlags::READ, "read"),
            (CommandFlags::WRITE, "write"),
            (CommandFlags::ADMIN, "admin"),
            (CommandFlags::BLOCKING, "blocking"),
            (CommandFlags::DANGEROUS, "dangerous"),
        ];
        let implied_categories = implied_categories
            .into_iter()
            .filter(|&(flag, _)| self.flags.contains(flag))
            .map(|(_, name)| name);
        self.acl_category
            .filter(|_| !self.is_container())
            .into_iter()
            .chain(self.extra_acl_categories.iter().copied())
            .chain(implied_categories)
            .chain([speed_category])
            .collect()
    }

    /// Returns the index of each key in `args`, with the key spec that it matches.
    pub fn iter_key_indexes(&self, args: Args) -> impl Iterator<Item = (usize, &'static KeySpec)> {
        self.key_specs
            .iter()
            .flat_map(move |spec| spec.iter_key_indexes(args).map(move |index| (index, spec)))
    }
}
