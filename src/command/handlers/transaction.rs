//! Transaction commands. The dispatcher queues commands after MULTI, and EXEC runs them with their keys
//! locked.

use super::prelude::*;
use super::scripting::acquire_permit;
use crate::command::CommandFlags;
use crate::command::dispatch::buffer_wait::{wait_for_transaction_memory, wait_for_transaction_quota};
use crate::command::dispatch::estimate_write_bytes;
use crate::command::transaction::Transaction;
use crate::memory::Quota;
use crate::store::{MemoryPurpose, reserve_memory};

const TRANSACTION_CONTROL_FLAGS: CommandFlags = NO_SCRIPT.union(NO_QUEUE).union(ANY_STATE);

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("multi", 1, FAST | TRANSACTION_CONTROL_FLAGS | ALLOW_BUSY, NO_KEYS, handle_multi, "Starts a transaction."),
        define_command("exec", 1, EXCLUSIVE | CommandFlags::MANUAL_ISOLATION | TRANSACTION_CONTROL_FLAGS | RUNS_TRANSACTION, NO_KEYS, handle_exec, "Runs the queued commands atomically."),
        define_command("discard", 1, FAST | TRANSACTION_CONTROL_FLAGS | ALLOW_BUSY, NO_KEYS, handle_discard, "Discards the queued commands."),
        define_command("watch key...", -2, FAST | MANUAL_LOCKING | TRANSACTION_CONTROL_FLAGS | ALLOW_BUSY | IGNORES_VALUES, INSPECT_ALL_KEYS, handle_watch, "Makes the next transaction fail if these keys change."),
        define_command("unwatch", 1, FAST | NO_SCRIPT | ALLOW_BUSY | ANY_STATE, NO_KEYS, handle_unwatch, "Stops watching all keys."),
    ];
    CommandGroup { name: "transactions", acl_category: Some("transaction"), commands }
}

fn handle_multi(context: &mut CommandContext) -> CommandResult {
    if context.session.is_queueing() {
        return Err(CommandError::other("MULTI calls can not be nested"));
    }
    context.session.get_or_create_transaction().start_queueing();
    context.reply.write_ok();
    Ok(())
}

fn handle_exec(context: &mut CommandContext) -> CommandResult {
    let is_queueing = context.session.is_queueing();
    let transaction = context
        .session
        .transaction
        .take_if(|_| is_queueing)
        .ok_or(CommandError::other("EXEC without MULTI"))?;
    if transaction.has_failed() {
        return Err(CommandError::with_code("EXECABORT Transaction discarded because of previous errors."));
    }
    transaction.lock_keys(context.store, context.session.database);
    context.session.transaction = Some(transaction);
    let is_deferred = wait_for_transaction_quota(context.session, context.command, context.args)
        || context.defer_to_waiters();
    let transaction = context.session.transaction.take_if(|_| !is_deferred);
    let result = transaction.map_or(Ok(()), |mut transaction| {
        if try_admit_writes(context, &transaction).map_err(|error| error.to_exec_abort())? {
            return run_queued_commands(context, &mut transaction);
        }
        context.session.transaction = Some(transaction);
        Ok(())
    });
    context.store.release_transaction_keys();
    result
}

/// Reclaims memory for all writes of `transaction`, so that a full cache rejects it before any of it runs. Returns false
/// if EXEC is suspended, because other clients hold that memory.
fn try_admit_writes(context: &mut CommandContext, transaction: &Transaction) -> CommandResult<bool> {
    let write_commands = transaction
        .iter_queued_commands()
        .filter(|(command, _)| command.flags.contains(CommandFlags::DENY_OOM));
    let write_bytes @ 1.. = write_commands.map(|(_, args)| estimate_write_bytes(args)).sum::<usize>() else {
        return Ok(true);
    };
    let retained_bytes = transaction.estimate_retained_bytes(context.store, context.session.database);
    if retained_bytes > context.server.store.budget.get_quota_bytes(Quota::ClientBuffers) {
        return Err(CommandError::ReplyTooLarge);
    }
    let required_bytes = write_bytes + retained_bytes;
    // Each command reserves its own part.
    match reserve_memory(context.store, required_bytes, MemoryPurpose::Write).map(drop) {
        Ok(()) => context.store.admit_atomic_commands(),
        Err(_)
            if wait_for_transaction_memory(
                context.session,
                context.command,
                context.args,
                required_bytes,
            ) =>
        {
            return Ok(false);
        }
        Err(error) => return Err(error.into()),
    }
    Ok(true)
}

fn run_queued_commands(context: &mut CommandContext, transaction: &mut Transaction) -> CommandResult {
    let has_script =
        transaction.iter_queued_commands().any(|(command, _)| command.flags.contains(RUNS_SCRIPT));
    let permit = has_script.then(|| acquire_permit(context.server));
    let _permit = permit.transpose().map_err(|error| error.to_exec_abort())?;
    if !transaction.validate_and_clear_watches(context.store) {
        context.reply.write_null_array();
        return Ok(());
    }
    context.reply.write_array_header(transaction.iter_queued_commands().len());
    let _atomic_group = context.server.effects.begin_atomic_group();
    let mut dispatcher = context.create_nested_dispatcher();
    for (command, args) in transaction.iter_queued_commands() {
        dispatcher.dispatch_command(command, args, None);
    }
    Ok(())
}

fn handle_discard(context: &mut CommandContext) -> CommandResult {
    if !context.session.is_queueing() {
        return Err(CommandError::other("DISCARD without MULTI"));
    }
    handle_unwatch(context)
}

fn handle_watch(context: &mut CommandContext) -> CommandResult {
    if context.session.is_queueing() {
        return Err(CommandError::other("WATCH inside MULTI is not allowed"));
    }
    let database = context.session.database;
    let transaction = context.session.get_or_create_transaction();
    transaction.reserve_watch_memory(context.store, context.args.skip(1))?;
    for key_name in context.args.skip(1).iter() {
        let key = context.store.hash_key(database, key_name);
        // While a script is busy the key cannot be read. If it exists at EXEC, it counts as changed.
        let key_exists = !context.store.is_restricted() && context.store.contains_key(key);
        transaction.watch_key(&context.server.events, database, key, key_exists);
        context.store.unlock_keys();
    }
    context.reply.write_ok();
    Ok(())
}

fn handle_unwatch(context: &mut CommandContext) -> CommandResult {
    context.session.transaction = None;
    context.reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};
    use crate::memory::MemoryCategory;

    #[test]
    fn queued_command_error_does_not_abort_transaction() {
        assert_transcript(
            r#"
            MULTI         -> OK
            SET k one     -> QUEUED
            MULTI         -> ERR MULTI calls can not be nested
            WATCH k       -> ERR WATCH inside MULTI is not allowed
            INCR k        -> QUEUED
            SELECT 1      -> QUEUED
            KEYS *        -> QUEUED
            EXEC          -> [OK, ERR value is not an integer or out of range, OK, []]
            GET k         -> nil
            EXEC          -> ERR EXEC without MULTI
            DISCARD       -> ERR DISCARD without MULTI
        "#,
        );
    }

    #[test]
    fn constant_time_transaction_runs_while_another_worker_is_busy() {
        let mut client = TestClient::new();
        let server = std::sync::Arc::clone(&client.server);
        let _worker_guard = server.store.lock_worker_context(client.session.client.id as usize + 1);
        client.assert_transcript(
            "WATCH w -> OK\n MULTI -> OK\n INCR a -> QUEUED\n HSET h f v -> QUEUED\n EXEC -> [1, 1]",
        );
    }

    #[test]
    fn concurrent_transactions_are_atomic() {
        let server = TestClient::new().server;
        std::thread::scope(|scope| {
            // PING has no key, so its transaction locks the entire store.
            for (first_key, second_key, extra_command) in
                [("a", "b", "TTL a"), ("b", "a", "TTL c"), ("a", "b", "PING")]
            {
                let mut client = TestClient::connect_to(&server);
                scope.spawn(move || {
                    for _ in 0..300 {
                        client.send_bytes(
                            format!("MULTI\nINCR {first_key}\n{extra_command}\nINCR {second_key}\nEXEC\n")
                                .as_bytes(),
                        );
                        let reply = client.run_command(&["MGET", "a", "b"]);
                        let (first_value, second_value) =
                            reply.trim_matches(['[', ']']).split_once(", ").unwrap();
                        assert_eq!(first_value, second_value);
                    }
                });
            }
        });
        TestClient::connect_to(&server).assert_transcript(r#"MGET a b -> ["900", "900"]"#);
    }

    #[test]
    fn rejected_command_discards_transaction() {
        for (final_commands, last_reply) in [
            (
                "NOPE -> ERR unknown...\n GET k -> QUEUED\n EXEC",
                "EXECABORT Transaction discarded because of previous errors.",
            ),
            ("GET -> ERR wrong number...\n EXEC", "EXECABORT..."),
            ("SHUTDOWN -> ERR Command not allowed inside a transaction\n EXEC", "EXECABORT..."),
            (
                "EXEC now",
                "EXECABORT Transaction discarded because of: wrong number of arguments for 'exec' command",
            ),
            ("DISCARD", "OK"),
            ("RESET", "RESET"),
        ] {
            assert_transcript(&format!(
                "MULTI -> OK\n SET k 1 -> QUEUED\n {final_commands} -> {last_reply}\n GET k -> nil"
            ));
        }
    }

    #[test]
    fn only_modification_of_watched_key_aborts_exec() {
        let cases = [
            ("held", "SET held 1 -> OK", false),
            ("held", "PERSIST held -> 1", false),
            ("held", "wait 1000", false),
            ("held", "FLUSHALL -> OK", false),
            ("held", "COPY held held DB 1 -> 1\n SWAPDB 0 1 -> OK", false),
            ("absent", "SET absent 1 -> OK\n DEL absent -> 1", false),
            ("absent", "SELECT 1 -> OK\n SET absent 1 -> OK\n SWAPDB 0 1 -> OK", false),
            ("held", "GET held -> \"1\"\n SETNX held 2 -> 0\n SWAPDB 0 0 -> OK", true),
            ("held", "SELECT 1 -> OK\n SET held 2 -> OK\n FLUSHDB -> OK", true),
            ("absent", "GET absent -> nil\n DEL absent -> 0\n FLUSHALL -> OK\n SWAPDB 0 1 -> OK", true),
            ("stale", "DEL stale -> 0", true),
        ];
        for (key, concurrent_commands, should_commit) in cases {
            let mut client = TestClient::new();
            client.assert_transcript(&format!(
                "SET held 1 PX 1000 -> OK\n SET stale 1 PX 1 -> OK\n wait 2\n WATCH {key} -> OK"
            ));
            TestClient::connect_to(&client.server).assert_transcript(concurrent_commands);
            client.assert_transcript(&format!("WATCH {key} -> OK\n MULTI -> OK"));
            assert_eq!(
                client.run_command(&["EXEC"]),
                if should_commit { "[]" } else { "nil" },
                "{concurrent_commands}"
            );
            assert!(client.server.events.listener_count.is_empty());
        }
    }

    #[test]
    fn unwatch_and_disconnect_remove_watches() {
        let mut client = TestClient::new();
        client.assert_transcript(
            "WATCH k -> OK\n SET k 1 -> OK\n UNWATCH -> OK\n MULTI -> OK\n EXEC -> []\n WATCH k -> OK",
        );
        let server = client.server.clone();
        drop(client);
        assert!(server.events.listener_count.is_empty());
        assert_eq!(server.store.budget.get_charged_bytes(MemoryCategory::ClientBuffers), 0);
    }

    #[test]
    fn transaction_queue_is_bounded_by_client_buffer_limit() {
        let mut client = TestClient::with_settings(&[("maxmemory", "16mb")]);
        let value = "v".repeat(100_000);
        let budget = client.server.store.budget.clone();
        client.assert_transcript("MULTI -> OK");
        let error_reply =
            (0..100).map(|_| client.run_command(&["SET", "k", &value])).find(|reply| reply != "QUEUED");
        assert_eq!(error_reply.unwrap(), "OOM transaction is too large for 'maxmemory'.");
        assert!(
            budget
                .get_charged_bytes(MemoryCategory::ClientBuffers)
                .abs_diff(budget.get_client_buffer_hard_limit())
                < 2 * value.len()
        );
        client.assert_transcript("EXEC -> EXECABORT...\n EXISTS k -> 0");
        assert!(budget.get_charged_bytes(MemoryCategory::ClientBuffers) < value.len());
    }

    #[test]
    fn full_cache_evicts_for_transaction_or_rejects_it_atomically() {
        let mut client = TestClient::with_settings(&[("maxmemory", "16mb"), ("compression", "none")]);
        let value = "v".repeat(4000);
        for round in 0..100 {
            client.assert_transcript("MULTI -> OK");
            for key_index in 0..100 {
                assert_eq!(client.run_command(&["SET", &format!("{round}:{key_index}"), &value]), "QUEUED");
            }
            assert_eq!(client.run_command(&["EXEC"]), format!("[{}]", ["OK"; 100].join(", ")));
            assert!(
                client.server.store.budget.estimate_used_bytes() <= client.server.store.budget.limit_bytes()
            );
        }

        let mut client = TestClient::with_settings(&[
            ("maxmemory", "16mb"),
            ("compression", "none"),
            ("maxmemory-policy", "noeviction"),
        ]);
        client.assert_transcript("MULTI -> OK\n SET first 1 -> QUEUED");
        client.run_command(&["SET", "second", &value.repeat(3)]);
        let mut other_client = TestClient::connect_to(&client.server);
        assert!((0..5000).any(|key_index| {
            other_client.run_command(&["SET", &key_index.to_string(), &value]).starts_with("OOM")
        }));
        client.assert_transcript(
            "EXEC -> EXECABORT Transaction discarded because of: OOM...\n EXISTS first second -> 0",
        );
        client.assert_transcript("MULTI -> OK\n STRLEN 1 -> QUEUED\n DEL 1 -> QUEUED\n EXEC -> [4000, 1]");
    }

    #[test]
    fn transactions_on_many_threads_are_isolated() {
        let mut first_client = TestClient::new();
        first_client.assert_transcript("MSET left 0 right 0 guarded 0 -> OK");
        let run_client = |mut client: TestClient| {
            for _ in 0..200 {
                client.assert_transcript("MULTI -> OK\n INCR left -> QUEUED");
                client.assert_transcript("INCR right -> QUEUED\n EXEC -> [...");
                let mget_reply = client.run_command(&["MGET", "left", "right"]);
                assert!(
                    mget_reply[1..mget_reply.len() - 1]
                        .split_once(", ")
                        .is_some_and(|(left, right)| left == right)
                );
                loop {
                    client.assert_transcript("WATCH guarded -> OK");
                    let next_value =
                        client.run_command(&["GET", "guarded"]).trim_matches('"').parse::<u32>().unwrap() + 1;
                    client.assert_transcript(&format!("MULTI -> OK\n SET guarded {next_value} -> QUEUED"));
                    if client.run_command(&["EXEC"]) != "nil" {
                        break;
                    }
                }
            }
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|_| _ = scope.spawn(|| run_client(TestClient::connect_to(&first_client.server))))
        });
        first_client.assert_transcript(r#"MGET left right guarded -> ["800", "800", "800"]"#);
    }
}
