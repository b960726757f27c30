//! Commands that find keys by pattern. Full database scans run incrementally and yield to other clients.

use std::ops::ControlFlow;

use super::prelude::*;
use crate::acl::KeyPermissions;
use crate::resp::{OwnedArgs, ReplyWriter};
use crate::store::{DATABASE_COUNT, KeyScan, MemoryPurpose, ScanProgress, ValueType, reserve_memory};
use crate::util::glob;

/// Returns the number of keys to examine before yielding. It decreases with the length of `pattern`, because
/// a match costs up to pattern length times key length.
fn compute_scan_batch_size(pattern: &[u8]) -> usize {
    1000usize.div_ceil(1 + pattern.len() / 64)
}

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("scan cursor [MATCH pattern] [COUNT count] [TYPE type]", -2, READ | MANUAL_LOCKING | FILTERS_KEYS, NO_KEYS, handle_scan, "Returns a page of keys and the next cursor.")
            .with_tips(&[NONDETERMINISTIC, SPECIAL_ROUTING, SPECIAL_REPLIES]),
        define_command("keys pattern", 2, READ | DANGEROUS | MANUAL_LOCKING | FILTERS_KEYS | UNRESERVED_OUTPUT, NO_KEYS, handle_keys, "Returns all keys that match a pattern.")
            .with_tips(&[UNORDERED, ALL_SHARDS]),
        define_command("randomkey", 1, READ, NO_KEYS, handle_randomkey, "Returns a random key.")
            .with_tips(&[NONDETERMINISTIC, ALL_SHARDS, SPECIAL_REPLIES]),
        define_command("delmatch pattern", 2, WRITE | DANGEROUS | FILTERS_KEYS, NO_KEYS, handle_delmatch, "Deletes all keys that match a pattern.")
            .with_tips(&[ALL_SHARDS, SUM_REPLIES]),
    ];
    CommandGroup { name: "generic", acl_category: Some("keyspace"), commands }
}

/// The options that SCAN shares with HSCAN, SSCAN and ZSCAN.
pub struct ScanOptions<'a> {
    pub pattern: &'a [u8],
    pub count_hint: usize,
}

impl<'a> ScanOptions<'a> {
    /// Parses MATCH and COUNT, and calls `parse_other_option` for any other keyword.
    pub fn parse(
        mut options: OptionParser<'a>,
        mut parse_other_option: impl FnMut(&[u8], &mut OptionParser<'a>) -> CommandResult,
    ) -> CommandResult<Self> {
        let mut scan_options = Self { pattern: b"*", count_hint: 10 };
        while let Some(keyword) = options.next_keyword() {
            match keyword.as_bytes() {
                b"MATCH" => scan_options.pattern = options.next_value()?,
                b"COUNT" => {
                    scan_options.count_hint = usize::try_from(options.parse_i64()?)
                        .ok()
                        .filter(|&count| count > 0)
                        .ok_or(CommandError::Syntax)?
                }
                other_keyword => parse_other_option(other_keyword, &mut options)?,
            }
        }
        Ok(scan_options)
    }
}

pub fn parse_cursor(argument: &[u8]) -> CommandResult<u64> {
    str::from_utf8(argument)
        .ok()
        .and_then(|digits| digits.parse().ok())
        .ok_or(CommandError::other("invalid cursor"))
}

/// Creates a scan of the selected database for the keys that the user may see and that pass `filter`.
pub fn create_key_scan(
    context: &CommandContext,
    filter: impl Fn(&[u8], ValueType) -> bool + Send + Sync + 'static,
) -> KeyScan {
    let key_access = context.session.get_key_access(context.command, context.args, KeyPermissions::empty());
    KeyScan::new(context.session.database, move |key, value_type| {
        key_access.allows_key(key) && filter(key, value_type)
    })
}

/// The keys matched so far, encoded as RESP.
pub struct KeyMatches {
    encoded_keys: ReplyWriter,
    pub key_count: usize,
}

impl KeyMatches {
    fn new(context: &CommandContext) -> Self {
        Self {
            encoded_keys: ReplyWriter::new(&context.server.store.budget, context.reply.protocol),
            key_count: 0,
        }
    }

    /// Writes an array of the first `max_key_count` keys, the limit that was passed to [`run_key_scan`].
    pub fn write_keys(&mut self, reply: &mut ReplyWriter, max_key_count: usize) {
        reply.write_array_header(self.key_count.min(max_key_count));
        reply.append(&mut self.encoded_keys);
    }
}

/// Runs `key_scan` in steps of `step_key_count` keys. It counts all matches, keeps the first `max_key_count`,
/// and passes them to `write_reply` with the next cursor.
pub fn run_key_scan(
    context: &mut CommandContext,
    mut key_scan: KeyScan,
    step_key_count: usize,
    max_key_count: usize,
    write_reply: impl Fn(&mut ReplyWriter, &mut KeyMatches, u64) + Send + 'static,
) -> CommandResult {
    let mut matches = KeyMatches::new(context);
    context.run_incrementally(move |context| {
        let previous_bytes = matches.encoded_keys.len();
        let progress = key_scan.run_step(context.store, step_key_count, |key| {
            if matches.key_count < max_key_count {
                matches.encoded_keys.write_bulk(key);
            }
            matches.key_count += 1;
        });
        let has_memory = reserve_memory(
            context.store,
            matches.encoded_keys.len() - previous_bytes,
            MemoryPurpose::Temporary,
        )
        .is_ok()
            || context.server.store.budget.get_available_bytes() >= 0;
        match progress {
            _ if !has_memory || matches.encoded_keys.exceeds_hard_limit() => {
                return Err(CommandError::ReplyTooLarge);
            }
            ScanProgress::OutOfMemory => return Err(CommandError::ReplyTooLarge),
            ScanProgress::Pending => {}
            ScanProgress::Restarted => matches = KeyMatches::new(context),
            ScanProgress::Finished { next_cursor } => {
                write_reply(context.reply, &mut matches, next_cursor);
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(matches.encoded_keys.get_heap_bytes()))
    })
}

/// `SCAN cursor [MATCH pattern] [COUNT count] [TYPE type]`
fn handle_scan(context: &mut CommandContext) -> CommandResult {
    let cursor = parse_cursor(&context.args[1])?;
    let mut type_name = None;
    let options = ScanOptions::parse(OptionParser::new(context.args, 2), |name, options| match name {
        b"TYPE" => options.next_value().map(|name| type_name = Some(OptionKeyword::new(name))),
        b"NOVALUES" => Err(CommandError::other("NOVALUES option can only be used in HSCAN")),
        _ => Err(CommandError::Syntax),
    })?;
    let pattern = options.pattern.to_vec();
    let step_key_count = compute_scan_batch_size(&pattern);
    let key_scan = create_key_scan(context, move |key, value_type| {
        type_name.is_none_or(|name| name.as_bytes().eq_ignore_ascii_case(value_type.as_str().as_bytes()))
            && glob::matches_pattern(&pattern, key)
    });
    let key_scan = key_scan.with_range(cursor, options.count_hint);
    run_key_scan(context, key_scan, step_key_count, usize::MAX, |reply, matches, next_cursor| {
        reply.write_array_header(2);
        reply.write_formatted_bulk(next_cursor);
        matches.write_keys(reply, usize::MAX);
    })
}

fn handle_keys(context: &mut CommandContext) -> CommandResult {
    let pattern = context.args.get_argument(1).to_vec();
    let step_key_count = compute_scan_batch_size(&pattern);
    let key_scan = create_key_scan(context, move |key, _| glob::matches_pattern(&pattern, key));
    run_key_scan(context, key_scan, step_key_count, usize::MAX, |reply, matches, _| {
        matches.write_keys(reply, usize::MAX)
    })
}

fn handle_randomkey(context: &mut CommandContext) -> CommandResult {
    let key = context.store.get_random_key(context.session.database);
    context.reply.write_bulk_or_null(key);
    Ok(())
}

fn handle_delmatch(context: &mut CommandContext) -> CommandResult {
    delete_matching_keys(context, ReplyWriter::write_count)
}

/// Runs the DELMATCH request in `context` incrementally, and passes the number of deleted keys to `on_finished`.
pub fn delete_matching_keys(
    context: &mut CommandContext,
    on_finished: impl Fn(&mut ReplyWriter, usize) + Send + 'static,
) -> CommandResult {
    // Revoke leases first, so that a concurrent fill is either rejected or visible to the scan.
    let key_access = context.session.get_key_access(context.command, context.args, KeyPermissions::WRITE);
    let selected_database = context.session.database;
    context.server.events.revoke_leases(|database, key| {
        database == selected_database
            && key_access.allows_key(key)
            && glob::matches_pattern(context.args.get_argument(1), key)
    });
    // One cursor for each physical database, so that a SWAPDB between two steps skips no key.
    let mut cursors = [0; DATABASE_COUNT];
    let mut deleted_count = 0;
    context.run_incrementally(move |context| {
        let pattern = context.args.get_argument(1);
        let database = context.session.database;
        let mut keys_to_delete = OwnedArgs::default();
        let key_access = context.session.get_key_access(context.command, context.args, KeyPermissions::WRITE);
        let cursor = &mut cursors[usize::from(context.store.get_physical_database(database))];
        *cursor = context.store.scan_keys(database, *cursor, compute_scan_batch_size(pattern), |key, _| {
            if key_access.allows_key(key) && glob::matches_pattern(pattern, key) {
                keys_to_delete.push(key);
            }
        });
        for key in keys_to_delete.as_args().iter() {
            deleted_count +=
                usize::from(super::key::delete_key(context, context.store.hash_key(database, key)));
            context.store.unlock_keys();
        }
        if *cursor != 0 {
            return Ok(ControlFlow::Continue(0));
        }
        on_finished(context.reply, deleted_count);
        Ok(ControlFlow::Break(()))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use crate::command::RequestPipeline;
    use crate::command::testing::{TestClient, assert_transcript};
    use crate::memory::{MIB, MemoryCategory};

    fn set_keys(client: &mut TestClient, prefix: &str, key_count: usize) {
        let pairs = (0..key_count).flat_map(|index| [format!("{prefix}{index}"), "v".into()]);
        assert_eq!(client.run_command(&["MSET".into()].into_iter().chain(pairs).collect::<Vec<_>>()), "OK");
    }

    /// Runs the first step of `request`, then `interleave` on another connection, then the remaining steps.
    fn run_interleaved(
        client: &mut TestClient,
        request: &str,
        interleave: impl FnOnce(&mut TestClient),
    ) -> String {
        let server = client.server.clone();
        let input = format!("{request}\r\n");
        RequestPipeline::new(&server, 0).run_requests(
            &server,
            &mut client.session,
            &mut Default::default(),
            input.as_bytes(),
            MIB,
        );
        assert!(client.session.suspended_command.is_some());
        interleave(&mut TestClient::connect_to(&server));
        client.run_command(&[""; 0])
    }

    fn sort_strings(reply: &str) -> Vec<&str> {
        let mut strings: Vec<_> = reply.split('"').skip(1).step_by(2).collect();
        strings.sort_unstable();
        strings
    }

    #[test]
    fn keys_and_scan_return_point_in_time_results() {
        for request in ["KEYS *", "SCAN 0 COUNT 100000 TYPE string"] {
            let mut client = TestClient::new();
            set_keys(&mut client, "old:", 3000);
            for index in 0..50 {
                client.assert_transcript(&format!("PEXPIRE old:{index} {} -> 1", 1 + index % 2));
                client.assert_transcript(&format!("HSET hash:{index} f v -> 1"));
                client
                    .assert_transcript(&format!("HPEXPIRE hash:{index} {} FIELDS 1 f -> [1]", 1 + index % 2));
            }
            client.assert_transcript("wait 1");
            let expected = client.run_command(&request.split(' ').collect::<Vec<_>>());
            let reply = run_interleaved(&mut client, request, |writer| {
                writer.assert_transcript("wait 1");
                for index in 0..50 {
                    writer.assert_transcript(&format!("EXISTS old:{index} hash:{index} -> 0"));
                    writer.assert_transcript(&format!("RENAME old:1{index:02} new:{index} -> OK"));
                    writer.assert_transcript(&format!(
                        "DEL old:2{index:02} -> 1\n SET old:2{index:02} v -> OK"
                    ));
                    writer.assert_transcript(&format!("SADD set m -> 1\n RENAME set old:3{index:02} -> OK"));
                    writer.assert_transcript(&format!("MOVE old:4{index:02} 2 -> 1"));
                }
                writer.assert_transcript("SWAPDB 0 1 -> OK");
            });
            assert_eq!(sort_strings(&reply), sort_strings(&expected), "{request}");
        }
    }

    #[test]
    fn a_scan_step_returns_no_removed_key_beyond_its_cursor() {
        let mut client = TestClient::new();
        set_keys(&mut client, "key:", 5000);
        let first_page = run_interleaved(&mut client, "SCAN 0 COUNT 2000", |writer| {
            writer.assert_transcript("DELMATCH * -> 5000");
            set_keys(writer, "key:", 5000);
        });
        let second_page = client.run_command(&["SCAN", sort_strings(&first_page)[0], "COUNT", "100000"]);
        let keys = [&sort_strings(&first_page)[1..], &sort_strings(&second_page)[1..]].concat();
        assert_eq!((keys.len(), BTreeSet::from_iter(&keys).len()), (5000, 5000));
    }

    #[test]
    fn a_scan_returns_keys_that_are_overwritten_with_an_expired_value() {
        let mut client = TestClient::new();
        let keys: Vec<String> = (0..500).map(|index| format!("key:{index}")).collect();
        keys.iter().for_each(|key| _ = client.run_command(&["SET", key, "value"]));
        let server = client.server.clone();
        let mut match_count = 0;
        let mut key_scan = crate::store::KeyScan::new(0, |_, _| true);
        let mut run_step = || {
            key_scan.run_step(&mut server.store.lock_worker_context(0), 10, |_| match_count += 1)
                == crate::store::ScanProgress::Pending
        };
        assert!(run_step());
        keys.iter().for_each(|key| assert_eq!(client.run_command(&["SET", key, "value", "PXAT", "1"]), "OK"));
        while run_step() {}
        assert_eq!(match_count, keys.len());
    }

    #[test]
    fn flush_restarts_running_keys_command() {
        let mut client = TestClient::new();
        set_keys(&mut client, "old:", 3000);
        let reply = run_interleaved(&mut client, "KEYS *", |writer| {
            writer.assert_transcript(
                "MULTI -> OK\n FLUSHDB -> QUEUED\n SET new 1 -> QUEUED\n EXEC -> [OK, OK]",
            );
        });
        assert_eq!(reply, r#"["new"]"#);
    }

    #[test]
    fn the_change_log_of_keys_is_charged_bounded_and_freed() {
        let mut client = TestClient::with_settings(&[("maxmemory", "16mb")]);
        set_keys(&mut client, "filler:", 5000);
        let budget = client.server.store.budget.clone();
        let reply = run_interleaved(&mut client, "KEYS long*", |writer| {
            for index in 0..600 {
                writer.run_command(&["SET", &format!("long{index:030000}"), "v"]);
            }
            assert!(
                budget
                    .get_charged_bytes(MemoryCategory::ClientBuffers)
                    .abs_diff(budget.get_client_buffer_hard_limit())
                    < MIB
            );
        });
        assert!(reply.starts_with("OOM reply is too large"), "{reply}");
        assert!(budget.get_charged_bytes(MemoryCategory::ClientBuffers) < MIB);
    }

    #[test]
    fn delmatch_skips_no_key_after_a_swap() {
        let mut client = TestClient::new();
        set_keys(&mut client, "key:", 3000);
        run_interleaved(&mut client, "DELMATCH *", |writer| {
            writer.assert_transcript("SWAPDB 0 1 -> OK");
            set_keys(writer, "key:", 3000);
        });
        client.assert_transcript("DBSIZE -> 0");
    }

    #[test]
    fn keyspace_reads_never_observe_partial_transaction() {
        let mut reader = TestClient::new();
        reader.assert_transcript("SET token:0 v -> OK");
        let mut writer = TestClient::connect_to(&reader.server);
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for index in 0..2000 {
                    writer.send_bytes(
                        format!("MULTI\nDEL token:{index}\nSET token:{} v\nEXEC\n", index + 1).as_bytes(),
                    );
                }
                is_done.store(true, Relaxed);
            });
            while !is_done.load(Relaxed) {
                reader.assert_transcript("DBSIZE -> 1");
                assert!(reader.run_command(&["INFO", "keyspace"]).contains("db0:keys=1,"));
                for request in [&["KEYS", "*"][..], &["SCAN", "0"], &["RANDOMKEY"]] {
                    assert_eq!(reader.run_command(request).matches("token").count(), 1, "{request:?}");
                }
            }
        });
    }

    #[test]
    fn scan_filters_by_pattern_and_type() {
        assert_transcript(
            r#"
            MSET eu:cart 1 eu:user 1              -> OK
            SCAN 0 MATCH *cart* COUNT 100000      -> ["0", ["eu:cart"]]
            SCAN 0 TYPE STRING MATCH *r           -> ["0", ["eu:user"]]
            SCAN 0 TYPE hash                      -> ["0", []]
            SCAN 18446744073709551615             -> ["0", []]
            SCAN x                                -> ERR invalid cursor
            SCAN 0 COUNT 0                        -> ERR syntax error
        "#,
        );
    }

    #[test]
    fn scan_returns_fewer_keys_when_keys_are_long() {
        let mut client = TestClient::new();
        for index in 0..200 {
            client.run_command(&["SET", &format!("long{index:030000}"), "v"]);
        }
        assert!(
            (1..50).contains(&client.run_command(&["SCAN", "0", "COUNT", "1000"]).matches("long").count())
        );
        client.assert_transcript("DELMATCH long* -> 200");
    }

    #[test]
    fn incremental_commands_visit_every_key() {
        let mut client = TestClient::new();
        for index in 0..5000 {
            client.run_command(&["SET", &format!("{}:{index}", ["even", "odd"][index % 2]), "v"]);
        }
        assert_eq!(client.run_command(&["KEYS", "odd:*"]).matches("odd").count(), 2500);
        client.assert_transcript(
            r#"
            DELMATCH odd:*   -> 2500
            DBSIZE           -> 2500
            KEYS *:4998      -> ["even:4998"]
        "#,
        );
        assert!(client.run_command(&["RANDOMKEY"]).starts_with("\"even:"));
    }
}
