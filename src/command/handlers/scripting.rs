//! Lua scripting commands. A script runs with exclusive access to the store, and its commands go through the
//! dispatcher like a client's.

mod watchdog;

use std::time::Duration;

use super::prelude::*;
use crate::command::dispatch::permission;
use crate::command::spec::define_container;
use crate::command::{
    ClientSession, CommandFlags, CommandSpec, DispatchError, Dispatcher, Request, RequestOrigin, ServerState,
    table,
};
use crate::resp::{Args, ReplyWriter};
use crate::script::{
    self, AbortReason, BusyState, ScriptDigest, ScriptError, ScriptHost, ScriptInvocation, ScriptPermit,
    ScriptSource,
};
use crate::store::{MemoryPurpose, StoreGuard, reserve_memory};
use watchdog::Watchdog;

pub(super) const EVAL_FLAGS: CommandFlags = EXCLUSIVE
    .union(MANUAL_LOCKING)
    .union(NO_SCRIPT)
    .union(RUNS_SCRIPT)
    .union(ALLOW_STALE)
    .union(UNRESERVED_OUTPUT);
pub(super) const READ_WRITE_COUNTED_KEYS: &[KeySpec] = &[KeyUsage::ReadWrite.with_count_at(2)];
pub(super) const READ_COUNTED_KEYS: &[KeySpec] = &[KeyUsage::Read.with_count_at(2)];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("eval script numkeys [key...] [arg...]", -3, EVAL_FLAGS | MAY_WRITE, READ_WRITE_COUNTED_KEYS, |context| handle_eval(context, WritePolicy::Allowed), "Runs a Lua script."),
        define_command("eval_ro script numkeys [key...] [arg...]", -3, EVAL_FLAGS, READ_COUNTED_KEYS, |context| handle_eval(context, WritePolicy::Denied), "Runs a Lua script that only reads."),
        define_command("evalsha sha1 numkeys [key...] [arg...]", -3, EVAL_FLAGS | MAY_WRITE, READ_WRITE_COUNTED_KEYS, |context| handle_evalsha(context, WritePolicy::Allowed), "Runs a cached script."),
        define_command("evalsha_ro sha1 numkeys [key...] [arg...]", -3, EVAL_FLAGS, READ_COUNTED_KEYS, |context| handle_evalsha(context, WritePolicy::Denied), "Runs a cached script that only reads."),
        define_container("script", "Manages the cache of scripts."),
        define_command("script|load script", 3, NO_SCRIPT | ALLOW_STALE, NO_KEYS, handle_script_load, "Caches a script, and returns its SHA-1.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED]),
        define_command("script|exists sha1...", -3, NO_SCRIPT, NO_KEYS, handle_script_exists, "Checks which of the given scripts are cached.")
            .with_tips(&[ALL_SHARDS, AND_REPLIES]),
        define_command("script|flush [ASYNC | SYNC]", -2, NO_SCRIPT, NO_KEYS, handle_script_flush, "Clears the script cache.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED]),
        define_command("script|kill", 2, NO_SCRIPT | ALLOW_BUSY, NO_KEYS, |context| kill_busy_script(context, false), "Stops a busy script that has not written.")
            .with_tips(&[ALL_SHARDS, ONE_SUCCEEDED]),
    ];
    CommandGroup { name: "scripting", acl_category: Some("scripting"), commands }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WritePolicy {
    Allowed,
    Denied,
}

#[derive(Clone, Copy)]
pub(super) enum Callee<'a> {
    Script(ScriptSource<'a>),
    /// The name of a library's function.
    Function(&'a [u8]),
}

fn handle_eval(context: &mut CommandContext, write_policy: WritePolicy) -> CommandResult {
    run_script(context, Callee::Script(ScriptSource::Inline(context.args.get_argument(1))), write_policy)
}

fn handle_evalsha(context: &mut CommandContext, write_policy: WritePolicy) -> CommandResult {
    let digest = ScriptDigest::parse(context.args.get_argument(1))
        .ok_or(CommandError::with_code(script::NOSCRIPT_MESSAGE))?;
    run_script(context, Callee::Script(ScriptSource::Cached(digest)), write_policy)
}

/// Runs `callee` with the keys and arguments of `EVAL script numkeys key... argument...`.
pub(super) fn run_script(
    context: &mut CommandContext,
    callee: Callee,
    write_policy: WritePolicy,
) -> CommandResult {
    let arguments = context.args.skip(3);
    let key_count = match usize::try_from(parse::parse_i64(context.args.get_argument(2))?) {
        Ok(key_count) if key_count <= arguments.len() => key_count,
        Ok(_) => return Err(CommandError::other("Number of keys can't be greater than number of args")),
        Err(_) => return Err(CommandError::other("Number of keys can't be negative")),
    };
    let (keys, arguments) = (arguments.take(key_count), arguments.skip(key_count));
    // EXEC holds one permit for all scripts of its transaction.
    let _permit = if context.is_nested { None } else { Some(acquire_permit(context.server)?) };
    // The pipeline has already prefetched the first key.
    context.store.prefetch_keys(
        keys.skip(1).iter().map(|key_name| context.store.hash_key(context.session.database, key_name)),
    );
    let _atomic_group = context.server.effects.begin_atomic_group();
    // A SELECT inside the script must not change the session's database after the script returns.
    let original_database = context.session.database;
    context.session.is_in_script = true;
    // A script that may write is itself one of the transaction's queued writes.
    let has_other_writes =
        context.is_nested && write_policy == WritePolicy::Allowed && context.session.queued_write_count > 1;
    let function_call = matches!(callee, Callee::Function(_)).then_some((context.command, context.args));
    let watchdog = Watchdog::new(context.server, has_other_writes, function_call);
    let mut host = ServerScriptHost {
        store: context.store,
        server: context.server,
        session: context.session,
        write_policy,
        watchdog,
    };
    let result = match callee {
        Callee::Script(script) => context.server.scripts.run_script(
            ScriptInvocation { script, keys, arguments },
            &mut host,
            context.reply,
        ),
        Callee::Function(name) => {
            context.server.functions.call_function(name, [keys, arguments], &mut host, context.reply)
        }
    };
    drop(host);
    context.session.database = original_database;
    context.session.is_in_script = false;
    result.map_err(convert_script_error)
}

pub(super) fn acquire_permit(server: &ServerState) -> CommandResult<ScriptPermit<'_>> {
    server
        .scripts
        .control
        .acquire_permit()
        .ok_or_else(|| CommandError::with_code(script::SHUTTING_DOWN_MESSAGE))
}

pub(super) fn convert_script_error(message: ScriptError) -> CommandError {
    CommandError::with_code(String::from_utf8_lossy_owned(message))
}

fn handle_script_load(context: &mut CommandContext) -> CommandResult {
    let write_policy = WritePolicy::Denied;
    let watchdog = Watchdog::new(context.server, false, None);
    let host = &mut ServerScriptHost {
        store: context.store,
        server: context.server,
        session: context.session,
        write_policy,
        watchdog,
    };
    let digest = context
        .server
        .scripts
        .load_script(context.args.get_argument(2), host)
        .map_err(convert_script_error)?;
    context.reply.write_bulk(&*digest);
    Ok(())
}

fn handle_script_exists(context: &mut CommandContext) -> CommandResult {
    context.reply.write_array_header(context.args.len() - 2);
    for digest_text in context.args.skip(2).iter() {
        context.reply.write_flag(
            ScriptDigest::parse(digest_text)
                .is_some_and(|digest| context.server.scripts.contains_script(&digest)),
        );
    }
    Ok(())
}

fn handle_script_flush(context: &mut CommandContext) -> CommandResult {
    if !super::database::is_flush_mode(context.args.skip(2)) {
        return Err(CommandError::other("SCRIPT FLUSH only support SYNC|ASYNC option"));
    }
    context.server.scripts.flush_scripts();
    context.reply.write_ok();
    Ok(())
}

/// Implements FUNCTION KILL if `kills_function`, and otherwise SCRIPT KILL.
pub(super) fn kill_busy_script(context: &mut CommandContext, kills_function: bool) -> CommandResult {
    let is_function = context.server.scripts.control.is_function_busy();
    match &mut *context.server.scripts.control.lock_busy_state() {
        None => Err(CommandError::with_code("NOTBUSY No scripts in execution right now.")),
        Some(_) if is_function != kills_function => Err(CommandError::Busy { is_function }),
        Some(BusyState::HasWritten) => Err(CommandError::with_code(
            "UNKILLABLE Sorry the script already executed write commands against the dataset. You can either wait \
             the script termination or kill the server in a hard way using the SHUTDOWN NOSAVE command.",
        )),
        Some(state) => {
            *state = BusyState::Killed;
            context.reply.write_ok();
            Ok(())
        }
    }
}

/// The server's implementation of the callbacks that a running script uses.
struct ServerScriptHost<'a, 's> {
    server: &'s ServerState,
    store: &'a mut StoreGuard<'s>,
    session: &'a mut ClientSession,
    write_policy: WritePolicy,
    watchdog: Watchdog<'a, 's>,
}

impl ServerScriptHost<'_, '_> {
    /// Returns the error message if `command` violates a script-specific restriction. The dispatcher does the
    /// other checks.
    fn get_rejection_reason(&self, command: &CommandSpec, args: Args) -> Option<&'static str> {
        if !command.is_valid_argument_count(args.len()) {
            Some("ERR Wrong number of args calling Redis command from script")
        } else if command.flags.contains(CommandFlags::NO_SCRIPT) {
            Some("ERR This Redis command is not allowed from script")
        } else if command.flags.intersects(WRITE | MAY_REPLICATE) && self.write_policy == WritePolicy::Denied
        {
            Some("ERR Write commands are not allowed from read-only scripts.")
        } else {
            None
        }
    }
}

impl ScriptHost for ServerScriptHost<'_, '_> {
    fn begin_script(&mut self, flags: Option<script::ScriptFlags>) -> Result<(), ScriptError> {
        match flags {
            Some(flags)
                if flags.contains(script::ScriptFlags::NO_CLUSTER) && self.server.cluster.is_some() =>
            {
                return Err("ERR Can not run script on cluster, 'no-cluster' flag is set.".into());
            }
            Some(flags) if flags.contains(script::ScriptFlags::NO_WRITES) => {
                self.write_policy = WritePolicy::Denied
            }
            Some(_) if self.write_policy == WritePolicy::Denied => {
                return Err("ERR Can not execute a script with write flag using *_ro command.".into());
            }
            Some(flags)
                if !flags.contains(script::ScriptFlags::ALLOW_OOM)
                    && reserve_memory(self.store, 1, MemoryPurpose::Write).is_err() =>
            {
                return Err(CommandError::OutOfMemory.to_string().into());
            }
            _ => {}
        }
        Ok(())
    }

    fn call_command(&mut self, args: Args, reply: &mut ReplyWriter) {
        let resolved_command =
            table::resolve_command(args).map(|command| (command, self.get_rejection_reason(command, args)));
        let mut dispatcher = Dispatcher {
            server: self.server,
            store: self.store,
            session: self.session,
            reply,
            is_nested: true,
        };
        match resolved_command {
            Err(_) => {
                let command_name = self.server.stats.unknown_commands.record_request(self.session, args);
                reply.write_error(format!("ERR Unknown Redis command called from script: '{command_name}'"));
            }
            Ok((command, Some(message))) => {
                dispatcher.reject_request(Some(command), CommandError::with_code(message))
            }
            Ok((command, None)) if command.flags.contains(CommandFlags::WRITE) => {
                let has_run = self.watchdog.run_write(|| {
                    let result = dispatcher.dispatch(Request::new(command, args, RequestOrigin::Resp), None);
                    if let Err(error) = &result {
                        dispatcher.reply.write_error(error.to_string());
                    }
                    !matches!(result, Err(DispatchError::Rejected(_)))
                });
                if !has_run {
                    reply.write_error(script::KILLED_MESSAGE);
                }
            }
            Ok((command, None)) => dispatcher.dispatch_command(command, args, None),
        }
    }

    fn is_command_permitted(&mut self, args: Args) -> Result<bool, &'static str> {
        match table::resolve_command(args) {
            Ok(command) if command.is_valid_argument_count(args.len()) => Ok(self
                .session
                .user()
                .rules()
                .check_request(&permission::build_acl_request(command, args))
                .is_ok()),
            Ok(_) => Err("ERR Wrong number of args for redis.acl_check_cmd()"),
            Err(_) => Err("ERR Invalid command passed to redis.acl_check_cmd()"),
        }
    }

    fn try_reclaim_memory(&mut self, required_bytes: usize) -> bool {
        reserve_memory(self.store, required_bytes, MemoryPurpose::Temporary).is_ok()
    }

    fn check_elapsed_time(&mut self, elapsed_time: Duration) -> Option<AbortReason> {
        self.watchdog.check_elapsed_time(self.store, elapsed_time)
    }
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn scripts_run_commands_on_any_key() {
        assert_transcript(
            r#"
            EVAL "return redis.call('SET', KEYS[1], ARGV[1])" 1 k v                    -> OK
            EVAL "redis.call('SELECT', 1) return redis.call('INCRBY', 'k', 2^53 - 1)" 0 -> 9007199254740991
            EVAL_RO "return redis.call('MGET', 'k', 'absent')" 0                       -> ["v", nil]
            EVAL "redis.call('SET', 'kept', 1) redis.call('INCR', 'k')" 0              -> ERR value is not an integer or out of range script: ...
            EXISTS kept                                                                -> 1
            EVAL "redis.call('SETRANGE', 'big', 3e5, 'x') return #redis.call('GET', 'big')" 0 -> 300001
            EVAL "return 1" 2 k     -> ERR Number of keys can't be greater than number of args
            EVAL "return 1" -1      -> ERR Number of keys can't be negative
            MULTI                   -> OK
            EVAL "return redis.call('GET', 'k')" 0 -> QUEUED
            EXEC                    -> ["v"]
        "#,
        );
    }

    #[test]
    fn each_run_has_its_own_keys_and_arguments() {
        assert_transcript(
            r#"
            EVAL "return 1" 1 earlier earlier          -> 1
            EVAL "return {KEYS[1], ARGV[1]}" 1 a b     -> ["a", "b"]
            EVAL "return {KEYS[1], ARGV[1]}" 1 c d     -> ["c", "d"]
            EVAL "return {KEYS[1], ARGV[1]}" 0         -> []
        "#,
        );
    }

    #[test]
    fn scripts_are_cached_by_their_digest() {
        assert_transcript(
            r#"
            EVALSHA e0e1f9fabfc9d4800c877a703b823ac0578ff8db 0         -> NOSCRIPT No matching script. Please use EVAL.
            SCRIPT LOAD "return 1"                                     -> "e0e1f9fabfc9d4800c877a703b823ac0578ff8db"
            EVALSHA_RO E0E1F9FABFC9D4800C877A703B823AC0578FF8DB 0      -> 1
            SCRIPT EXISTS short e0e1f9fabfc9d4800c877a703b823ac0578ff8db -> [0, 1]
            SCRIPT FLUSH later                                         -> ERR SCRIPT FLUSH only support SYNC|ASYNC option
            SCRIPT FLUSH ASYNC                                         -> OK
            EVALSHA e0e1f9fabfc9d4800c877a703b823ac0578ff8db 0         -> NOSCRIPT...
            SCRIPT KILL                                                -> NOTBUSY...
        "#,
        );
    }

    #[test]
    fn restricted_commands_are_rejected_in_scripts() {
        assert_transcript(
            r##"
            EVAL "return redis.pcall('NOPE')" 0                 -> ERR Unknown Redis command called from script: 'nope'
            EVAL "return redis.pcall('GET')" 0                  -> ERR Wrong number of args calling Redis command from script
            EVAL "return redis.pcall('EVAL', '', 0)" 0          -> ERR This Redis command is not allowed from script
            EVAL "return redis.pcall('SCRIPT', 'FLUSH')" 0      -> ERR This Redis command is not allowed from script
            EVAL "return redis.pcall('MULTI')" 0                -> ERR This Redis command is not allowed from script
            EVAL_RO "return redis.pcall('DEL', 'k')" 0          -> ERR Write commands are not allowed from read-only scripts.
            EVAL_RO "return redis.pcall('PUBLISH', 'c', 'm')" 0 -> ERR Write commands are not allowed from read-only scripts.
            EVAL "#!lua flags=no-writes\nredis.call('DEL', 'k')" 0 -> ERR Write commands are not allowed...
            EVAL_RO "#!lua\nreturn 1" 0                         -> ERR Can not execute a script with write flag using *_ro command.
        "##,
        );
    }

    #[test]
    fn script_runs_with_caller_permissions() {
        assert_transcript(
            r#"
            ACL SETUSER app on nopass ~app:* +@all     -> OK
            AUTH app any                               -> OK
            EVAL "return redis.pcall('GET', 'other')" 0 -> ERR ACL failure in script: No permissions to access a key
            EVAL "return {redis.acl_check_cmd('GET', 'app:1'), redis.acl_check_cmd('GET', 'other')}" 0 -> [1, nil]
            ACL LOG 1 -> [["count", 1, "reason", "key", "context", "lua"...
        "#,
        );
    }

    #[test]
    fn script_errors_are_counted_once() {
        let mut client = TestClient::new();
        client.assert_transcript(
            r#"
            EVAL "return redis.error_reply('MINE no')" 0   -> MINE no
            EVAL "return redis.call('SELECT', 99)" 0       -> ERR DB index is out of range script: ...
        "#,
        );
        let error_stats = client.run_command(&["INFO", "errorstats"]);
        assert!(
            error_stats.contains("errorstat_MINE:count=1") && error_stats.contains("errorstat_ERR:count=1"),
            "{error_stats}"
        );
    }

    #[test]
    fn timeout_aborts_only_scripts_without_partial_writes() {
        let busy_loop = "local start = os.clock() while os.clock() - start < 0.1 do end";
        TestClient::with_settings(&[("script-timeout", "20"), ("busy-reply-threshold", "10")])
            .assert_transcript(&format!(
                r#"
            EVAL "while true do pcall(redis.call, 'PING') end" 0 -> ERR Script ran for longer...
            EVAL "redis.call('SET', 'debit', 1) {busy_loop} return redis.call('INCR', 'credit')" 0 -> 1
            MULTI                                                -> OK
            INCR debit                                           -> QUEUED
            EVAL "{busy_loop} return redis.call('INCR', 'credit')" 0  -> QUEUED
            EVAL_RO "while true do end" 0                        -> QUEUED
            EXEC                                                 -> [2, 2, ERR Script ran for longer...
            MULTI                                                -> OK
            GET debit                                            -> QUEUED
            EVAL "while true do end" 0                           -> QUEUED
            EXEC                                                 -> ["2", ERR Script ran for longer...
            SCRIPT KILL                                          -> NOTBUSY...
        "#
            ));
    }

    #[test]
    fn no_script_starts_after_a_stop_request() {
        let mut client = TestClient::new();
        client.assert_transcript(r#"EVAL "return 1" 0 -> 1"#);
        client.server.request_shutdown();
        client.assert_transcript(
            r#"
            EVAL "return 1" 0    -> ERR Scripts cannot start while the server is shutting down
            EVALSHA_RO e0e1f9fabfc9d4800c877a703b823ac0578ff8db 0 -> ERR Scripts cannot start...
            MULTI                -> OK
            INCR counter         -> QUEUED
            EVAL_RO "return 1" 0 -> QUEUED
            EXEC                 -> EXECABORT Transaction discarded because of: Scripts cannot start...
            MULTI                -> OK
            INCR counter         -> QUEUED
            EXEC                 -> [1]
        "#,
        );
    }

    const FILL_SCRIPT: &str = "for key = 1, 10000 do redis.call('SET', key, ('v'):rep(4000)) end";

    #[test]
    fn script_writes_and_allocations_trigger_eviction() {
        let mut client = TestClient::with_settings(&[
            ("maxmemory", "16mb"),
            ("compression", "none"),
            ("script-timeout", "600000"),
        ]);
        let count_keys = |client: &mut TestClient| client.run_command(&["DBSIZE"]).parse::<usize>().unwrap();
        assert_eq!(client.run_command(&["EVAL", FILL_SCRIPT, "0"]), "nil");
        assert!(client.server.store.budget.estimate_used_bytes() <= client.server.store.budget.limit_bytes());
        let initial_key_count = count_keys(&mut client);
        client.assert_transcript(r#"EVAL "return #('x'):rep(18e5)" 0 -> 1800000"#);
        assert!(count_keys(&mut client) + 300 < initial_key_count);
    }

    #[test]
    fn without_eviction_a_script_can_still_read_and_delete() {
        let mut client = TestClient::with_settings(&[
            ("maxmemory", "16mb"),
            ("compression", "none"),
            ("maxmemory-policy", "noeviction"),
        ]);
        assert!(client.run_command(&["EVAL", FILL_SCRIPT, "0"]).starts_with("OOM command not allowed"));
        let _memory_charge =
            client.server.store.budget.charge_bytes(crate::memory::MemoryCategory::Other, 1 << 20);
        client.assert_transcript(
            r##"
            EVAL "return #('x'):rep(18e5)" 0                                  -> OOM Script needed more memory...
            EVAL "#!lua\nreturn 1" 0                                          -> OOM command not allowed...
            EVAL "#!lua flags=allow-oom\nreturn #redis.call('GETDEL', 1)" 0   -> 4000
        "##,
        );
    }

    #[test]
    fn scripts_on_many_threads_are_isolated() {
        let mut first_client = TestClient::new();
        let script = "local n = (redis.call('GET', 'left') or 0) + 1 redis.call('SET', 'left', n) redis.call('SET', 'right', n)";
        let run_client = |mut client: TestClient| {
            for _ in 0..300 {
                assert_eq!(client.run_command(&["EVAL", script, "0"]), "nil");
                let mget_reply = client.run_command(&["MGET", "left", "right"]);
                assert!(
                    mget_reply[1..mget_reply.len() - 1]
                        .split_once(", ")
                        .is_some_and(|(left, right)| left == right)
                );
            }
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|_| _ = scope.spawn(|| run_client(TestClient::connect_to(&first_client.server))))
        });
        first_client.assert_transcript(r#"GET right -> "1200""#);
    }
}
