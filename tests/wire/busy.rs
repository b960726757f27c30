//! What other clients can do while a script runs for longer than `busy-reply-threshold`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use redis_protocol::resp2::types::OwnedFrame;

use crate::embedded::{IO_TIMEOUT, RespClient, TestServer, create_ok_reply, encode_request};

const INFINITE_READ_SCRIPT: &str = "while true do redis.call('GET', 'key') end";
const INFINITE_WRITE_SCRIPT: &str = "redis.call('SET', 'key', 1) while true do end";

fn start_server(settings: &[(&str, &str)]) -> TestServer {
    TestServer::start_with_settings(
        &[&[("lua-time-limit", "10"), ("script-timeout", "600000")], settings].concat(),
    )
}

fn format_reply(reply: Option<OwnedFrame>) -> String {
    match reply.expect("the connection stays open") {
        OwnedFrame::Error(text) => text,
        OwnedFrame::SimpleString(text) => String::from_utf8(text).unwrap(),
        reply => format!("{reply:?}"),
    }
}

/// Asserts each of `cases`, a pair of an inline command and the prefix of its expected reply.
#[track_caller]
fn assert_replies(client: &mut RespClient, cases: &[(&str, &str)]) {
    for (command, expected_prefix) in cases {
        client.send_bytes(format!("{command}\r\n").as_bytes());
        let reply = format_reply(client.read_reply());
        assert!(reply.starts_with(expected_prefix), "{command}: {reply}");
    }
}

fn start_script(script_client: &mut RespClient, observer: &mut RespClient, script_source: &str) {
    script_client.send_bytes(&encode_request(&[b"EVAL", script_source.as_bytes(), b"0"]));
    wait_until_busy(observer);
}

fn wait_until_busy(client: &mut RespClient) {
    let deadline = Instant::now() + IO_TIMEOUT;
    while !format_reply(Some(client.run_command(&[b"PING"]))).starts_with("BUSY ") {
        assert!(Instant::now() < deadline, "no BUSY reply within {IO_TIMEOUT:?}");
    }
}

#[test]
fn every_client_gets_busy_until_the_script_is_killed() {
    // With 16mb, two workers share one worker context.
    for (thread_count, maxmemory) in [("1", "64mb"), ("2", "16mb"), ("3", "64mb")] {
        let server = start_server(&[("threads", thread_count), ("maxmemory", maxmemory)]);
        let mut script_client = server.connect();
        let mut clients: Vec<_> = (0..3).map(|_| server.connect()).collect();
        for _ in 0..2 {
            start_script(&mut script_client, &mut clients[0], INFINITE_READ_SCRIPT);
            clients.extend((0..3).map(|_| server.connect()));
            for client in &mut clients {
                assert_replies(client, &[("GET key", "BUSY Redis is busy running a script.")]);
            }
            assert_eq!(clients[2].run_command(&[b"SCRIPT", b"KILL"]), create_ok_reply());
            assert!(
                format_reply(script_client.read_reply())
                    .starts_with("ERR Script killed by user with SCRIPT KILL")
            );
            assert_replies(&mut script_client, &[("SCRIPT KILL", "NOTBUSY")]);
            for client in &mut clients {
                assert_replies(client, &[("SET key 1", "OK")]);
            }
        }
    }
}

#[test]
fn busy_function_is_described_and_killed_only_by_function_commands() {
    let server = start_server(&[]);
    let (mut script_client, mut client) = (server.connect(), server.connect());
    let library =
        format!("#!lua name=slow\nredis.register_function('spin', function() {INFINITE_READ_SCRIPT} end)");
    client.run_command(&[b"FUNCTION", b"LOAD", library.as_bytes()]);
    script_client.send_bytes(b"FCALL spin 0\r\n");
    wait_until_busy(&mut client);
    let OwnedFrame::Array(stats) = client.run_command(&[b"FUNCTION", b"STATS"]) else {
        panic!("expected an array")
    };
    assert!(
        matches!(&stats[1], OwnedFrame::Array(fields) if fields[1] == OwnedFrame::BulkString(b"spin".into()))
    );
    let busy_message = "BUSY Redis is busy running a script. You can only call FUNCTION KILL";
    assert_replies(
        &mut client,
        &[("PING", busy_message), ("SCRIPT KILL", busy_message), ("FUNCTION KILL", "OK")],
    );
    assert!(
        format_reply(script_client.read_reply()).starts_with("ERR Script killed by user with FUNCTION KILL")
    );

    start_script(&mut script_client, &mut client, INFINITE_READ_SCRIPT);
    assert_replies(
        &mut client,
        &[("FUNCTION KILL", "BUSY"), ("FUNCTION STATS", "BUSY"), ("SCRIPT KILL", "OK")],
    );
}

#[test]
fn connection_and_transaction_commands_reply_as_in_redis() {
    let server = start_server(&[("threads", "1")]);
    let (mut script_client, mut client, mut transaction_client) =
        (server.connect(), server.connect(), server.connect());
    assert_replies(&mut transaction_client, &[("MULTI", "OK"), ("SET key 1", "QUEUED")]);
    start_script(&mut script_client, &mut client, INFINITE_READ_SCRIPT);
    assert_replies(&mut transaction_client, &[("EXEC", "EXECABORT Transaction discarded because of: BUSY")]);
    let large_request_reply = client.run_command(&[b"SET", b"key", &vec![b'v'; 1 << 20]]);
    assert!(format_reply(Some(large_request_reply)).starts_with("BUSY"));
    assert_replies(
        &mut client,
        &[
            ("NOPE", "ERR unknown command"),
            ("GET", "ERR wrong number of arguments"),
            ("HELLO 2", "Array"),
            ("SHUTDOWN", "BUSY"),
            ("SHUTDOWN SAVE", "BUSY"),
            ("WATCH key", "OK"),
            ("UNWATCH", "OK"),
            ("MULTI", "OK"),
            ("SCRIPT KILL", "QUEUED"),
            ("SHUTDOWN NOSAVE", "ERR Command not allowed inside a transaction"),
            ("DISCARD", "OK"),
            ("RESET", "RESET"),
            ("MULTI", "OK"),
            ("SET key 1", "BUSY"),
        ],
    );
    assert_replies(&mut transaction_client, &[("SCRIPT KILL", "OK"), ("QUIT", "OK")]);
    script_client.read_reply();
    assert_replies(&mut client, &[("EXEC", "EXECABORT Transaction discarded because of previous errors")]);
    assert_replies(&mut client, &[("GET key", "Null")]);
}

#[test]
fn a_script_that_has_written_ends_only_with_an_authorized_shutdown() {
    let server = start_server(&[("requirepass", "s3cret")]);
    let (mut script_client, mut admin_client, mut guest_client) =
        (server.connect(), server.connect(), server.connect());
    assert_replies(&mut script_client, &[("AUTH s3cret", "OK"), ("ACL SETUSER guest on nopass +get", "OK")]);
    assert_replies(&mut admin_client, &[("AUTH s3cret", "OK")]);
    start_script(&mut script_client, &mut admin_client, INFINITE_WRITE_SCRIPT);
    assert_replies(
        &mut guest_client,
        &[
            ("SHUTDOWN NOSAVE", "NOAUTH"),
            ("AUTH wrong", "WRONGPASS"),
            ("AUTH guest any", "OK"),
            ("SHUTDOWN NOSAVE", "NOPERM"),
            ("SCRIPT KILL", "NOPERM"),
        ],
    );
    // This has the effect of SIGTERM. The server keeps listening while it waits for the script.
    server.state.request_shutdown();
    assert_replies(&mut server.connect(), &[("AUTH s3cret", "OK"), ("SCRIPT KILL", "UNKILLABLE")]);
    admin_client.send_bytes(b"SHUTDOWN NOSAVE\r\n");
    assert_eq!(admin_client.read_reply(), None);
    assert!(server.state.scripts.control.is_aborted());
}

#[test]
fn a_rejected_write_leaves_the_script_killable() {
    let server = start_server(&[]);
    let (mut script_client, mut client) = (server.connect(), server.connect());
    assert_replies(
        &mut script_client,
        &[("ACL SETUSER guest on nopass +eval", "OK"), ("AUTH guest any", "OK")],
    );
    start_script(&mut script_client, &mut client, "while true do redis.pcall('SET', 'key', 1) end");
    assert_replies(&mut client, &[("SCRIPT KILL", "OK")]);
    assert!(format_reply(script_client.read_reply()).starts_with("ERR Script killed"));
}

#[test]
fn workers_that_wait_to_run_their_own_scripts_keep_serving() {
    let server = start_server(&[("threads", "3")]);
    let mut script_clients: Vec<_> = (0..3).map(|_| server.connect()).collect();
    // Each worker locks its context during the PINGs, and so reaches its EVAL before another script can start.
    let pipeline = [
        "PING\r\n".repeat(2000).into_bytes(),
        encode_request(&[b"EVAL", INFINITE_WRITE_SCRIPT.as_bytes(), b"0"]),
    ];
    for script_client in &mut script_clients {
        script_client.send_bytes(&pipeline.concat());
    }
    let mut clients: Vec<_> = (0..3).map(|_| server.connect()).collect();
    for client in &mut clients {
        wait_until_busy(client);
    }
    clients[0].send_bytes(b"SHUTDOWN NOSAVE\r\n");
    assert_eq!(clients[0].read_reply(), None);
}

#[test]
fn a_blocked_command_resumes_after_the_script_and_http_gets_503() {
    let server = start_server(&[("threads", "1")]);
    let (mut script_client, mut client, mut blocked_client) =
        (server.connect(), server.connect(), server.connect());
    blocked_client.send_bytes(b"BLPOP list 0\r\n");
    while server.state.events.waiters.count_blocking_keys() == 0 {
        std::thread::yield_now();
    }
    // The script ends when the subscriber disconnects.
    let script_source = "redis.call('RPUSH', 'list', 'first') \
        while redis.call('PUBSUB', 'NUMSUB', 'hold')[2] > 0 do end redis.call('LPUSH', 'list', 'last')";
    let mut subscriber = server.connect();
    assert_replies(&mut subscriber, &[("SUBSCRIBE hold", "Array")]);
    start_script(&mut script_client, &mut client, script_source);

    let mut http_stream = TcpStream::connect(server.http_address).unwrap();
    let mut response = String::new();
    http_stream
        .write_all(b"GET /caches/a/b HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        .unwrap();
    http_stream.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 503") && response.contains("busy running a script"), "{response}");

    drop(subscriber);
    assert_eq!(script_client.read_reply(), Some(OwnedFrame::Null));
    let expected = [&b"list"[..], b"last"].map(crate::embedded::create_bulk_reply);
    assert_eq!(blocked_client.read_reply(), Some(OwnedFrame::Array(expected.into())));
}
