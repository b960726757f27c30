//! Diagnostic commands: INFO, MONITOR and SLOWLOG.

use super::prelude::*;
use crate::command::instrumentation::SlowlogEntry;
use crate::command::instrumentation::info::InfoSection;
use crate::command::spec::define_container;
use crate::resp::ReplyWriter;
use crate::util::number::parse_integer;

const TYPICAL_INFO_BYTES: usize = 4096;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("info [section...]", -1, DANGEROUS | ANY_STATE, NO_KEYS, handle_info, "Returns the server's metrics, by section.")
            .with_tips(&[NONDETERMINISTIC, ALL_SHARDS, SPECIAL_REPLIES]),
        define_command("monitor", 1, ADMIN | ANY_STATE, NO_KEYS, handle_monitor, "Streams the commands that the server runs to this connection."),
        define_container("slowlog", "Manages the log of slow commands.").with_flags(ANY_STATE),
        define_command("slowlog|get [count]", -2, SCRIPT_ADMIN, NO_KEYS, handle_slowlog_get, "Returns the latest slow commands.")
            .with_tips(&[NONDETERMINISTIC, ALL_NODES]),
        define_command("slowlog|len", 2, SCRIPT_ADMIN, NO_KEYS, handle_slowlog_len, "Counts the commands in the slow log.")
            .with_tips(&[NONDETERMINISTIC, ALL_NODES, SUM_REPLIES]),
        define_command("slowlog|reset", 2, SCRIPT_ADMIN, NO_KEYS, handle_slowlog_reset, "Clears the slow log.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED]),
    ];
    CommandGroup { name: "server", acl_category: None, commands }
}

fn handle_info(context: &mut CommandContext) -> CommandResult {
    let args = context.args;
    let is_requested = |section_name: &str| {
        args.skip(1).iter().any(|argument| argument.eq_ignore_ascii_case(section_name.as_bytes()))
    };
    let includes_all = is_requested("all") || is_requested("everything");
    let includes_defaults = context.args.len() == 1 || is_requested("default");
    let sections = InfoSection::get_all_sections().iter().filter(|section| {
        includes_all || (includes_defaults && section.is_default) || is_requested(section.title)
    });
    let mut text = String::with_capacity(TYPICAL_INFO_BYTES);
    for section in sections {
        text.extend([if text.is_empty() { "# " } else { "\r\n# " }, section.title, "\r\n"]);
        section.collect_fields(context).write_lines(&mut text);
    }
    context.reply.write_verbatim_string(b"txt", text);
    Ok(())
}

fn handle_monitor(context: &mut CommandContext) -> CommandResult {
    if context.is_nested {
        return Err(CommandError::other("MONITOR isn't allowed for DENY BLOCKING client"));
    }
    if !context.session.is_monitor() {
        context.session.set_monitor(true);
        context.reply.write_ok();
    }
    Ok(())
}

fn handle_slowlog_get(context: &mut CommandContext) -> CommandResult {
    let max_entry_count = match (context.args.get(2).map(parse_integer), context.args.len()) {
        (_, 4..) => return Err(CommandError::Syntax),
        (None, _) => 10,
        (Some(Some(max_entry_count @ -1..)), _) => usize::try_from(max_entry_count).unwrap_or(usize::MAX),
        _ => return Err(CommandError::other("count should be greater than or equal to -1")),
    };
    let slowlog = context.server.instrumentation.lock_slowlog();
    let entries = slowlog.iter().take(max_entry_count);
    context.reply.write_array_header(entries.len());
    entries.for_each(|entry| write_slowlog_entry(context.reply, entry));
    Ok(())
}

fn write_slowlog_entry(reply: &mut ReplyWriter, entry: &SlowlogEntry) {
    reply.write_array_header(6);
    reply.write_integer(entry.id as i64);
    reply.write_integer(entry.unix_seconds);
    reply.write_integer(entry.duration.as_micros() as i64);
    reply.write_bulk_array(entry.arguments.as_args().iter());
    reply.write_bulk(&entry.client_address);
    reply.write_bulk(&*entry.client_name);
}

fn handle_slowlog_len(context: &mut CommandContext) -> CommandResult {
    context.reply.write_count(context.server.instrumentation.lock_slowlog().iter().len());
    Ok(())
}

fn handle_slowlog_reset(context: &mut CommandContext) -> CommandResult {
    context.server.instrumentation.lock_slowlog().clear();
    context.reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::TestClient;

    #[track_caller]
    fn assert_contains_all(text: &str, substrings: &[&str]) {
        for substring in substrings {
            assert!(text.contains(substring), "{substring} in {text}");
        }
    }

    #[test]
    fn info_reports_command_and_keyspace_counters() {
        let mut client = TestClient::new();
        client.send_bytes(b"SET a 1\r\nSET b 22 EX 5\r\nGET a\r\nGET c\r\nGET\r\nINCRBY a x\r\n");
        assert_contains_all(
            &client.run_command(&["INFO", "all"]),
            &[
                "redis_version:7.4.0\\r\\n",
                "keyspace_hits:1\\r\\nkeyspace_misses:1\\r\\n",
                "raw_bytes:3\\r\\n",
                "maxmemory_human:64.00M",
                "cmdstat_get:calls=2,",
                "rejected_calls=1,failed_calls=0",
                "rejected_calls=0,failed_calls=1",
                "errorstat_ERR:count=2",
                "db0:keys=2,expires=1,",
            ],
        );
    }

    #[test]
    fn info_returns_only_requested_sections() {
        let mut client = TestClient::new();
        client.assert_transcript(
            r##"INFO Cluster nope KEYSPACE -> "# Cluster\r\ncluster_enabled:0\r\n\r\n# Keyspace\r\n""##,
        );
        assert!(!client.run_command(&["INFO"]).contains("Commandstats"));
    }

    #[test]
    fn ops_per_second_is_computed_from_samples() {
        let mut client = TestClient::new();
        let server = client.server.clone();
        server.stats.record_rate_sample(&server.store);
        client.send_bytes(&b"PING\r\n".repeat(100));
        server.store.clock.advance_time(500);
        server.stats.record_rate_sample(&server.store);
        assert_contains_all(&client.run_command(&["INFO", "stats"]), &["instantaneous_ops_per_sec:200\\r"]);
    }

    #[test]
    fn latency_sample_is_weighted_by_preceding_calls() {
        let mut client = TestClient::new();
        client.send_bytes(&b"PING\r\n".repeat(129));
        assert_eq!(client.server.stats.build_latency_histogram().bucket_counts.iter().sum::<u64>(), 129);
    }

    #[test]
    fn slowlog_truncates_entries_and_redacts_passwords() {
        let mut client =
            TestClient::with_settings(&[("slowlog-log-slower-than", "0"), ("slowlog-max-len", "2")]);
        client.run_command(&["PING"]);
        client.run_command(&["HELLO", "2", "AUTH", "default", "s3cret", "SETNAME", "shop"]);
        client.run_command(&[&["MGET", &"k".repeat(130)][..], &["k"; 40]].concat());
        assert_contains_all(
            &client.run_command(&["SLOWLOG", "GET", "-1"]),
            &[
                r#"k... (2 more bytes)", "k""#,
                r#""... (11 more arguments)"], "127.0.0.1:6379", "shop"]"#,
                r#"["HELLO", "2", "AUTH", "(redacted)", "(redacted)", "SETNAME", "shop"]"#,
            ],
        );
        client.assert_transcript("SLOWLOG LEN -> 2 \n SLOWLOG RESET -> OK \n SLOWLOG LEN -> 1");
    }

    #[test]
    fn slowlog_redacts_secret_settings() {
        let mut client = TestClient::with_settings(&[("slowlog-log-slower-than", "0")]);
        for name in ["user", "Cluster-Secret", "cluster-etcd-password", "masterauth", "requirepass"] {
            client.run_command(&["CONFIG", "SET", "timeout", "7", name, "s3cret"]);
            assert_contains_all(
                &client.run_command(&["SLOWLOG", "GET", "1"]),
                &[&format!(r#""7", "{name}", "(redacted)"]"#)],
            );
        }
    }

    #[test]
    fn monitor_receives_commands_until_reset() {
        let mut monitor = TestClient::new();
        let mut client = TestClient::connect_to(&monitor.server);
        monitor.assert_transcript("MONITOR -> OK");
        client.send_bytes(b"GET a\r\nGET \"it's\\n\\xff\"\r\nSLOWLOG LEN\r\nAUTH default s3cret\r\n");
        let output = String::from_utf8(monitor.send_bytes(b"")).unwrap();
        let lines: Vec<_> =
            output.lines().map(|line| line.split_once(" [0 127.0.0.1:6379] ").unwrap().1).collect();
        assert_eq!(lines, [r#""GET" "a""#, r#""GET" "it's\n\xff""#, r#""AUTH" "(redacted)" "(redacted)""#]);
        monitor.send_bytes(b"RESET\r\n");
        client.run_command(&["PING"]);
        assert_eq!(monitor.send_bytes(b""), b"");
    }
}
