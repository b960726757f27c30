//! Stopping a process while a script that has written is busy, and what the process logs about commands.

use rustix::process::Signal;

use crate::process::{ServerProcess, UNIX_SOCKET_FLAGS, build_command};

const DIRECTORY_ARGUMENTS: &str = "--dir data --busy-reply-threshold 10";
/// Ends when the channel `hold` loses its subscriber.
const TRANSFER_REQUEST: &str = "EVAL \"redis.call('SET', 'debit', 1) \
    while redis.call('PUBSUB', 'NUMSUB', 'hold')[2] > 0 do end redis.call('SET', 'credit', 1)\" 0\r\n";
const INCREMENT_REQUEST: &str = "EVAL \"redis.call('INCR', 'credit')\" 0\r\n";

/// Sends `requests`, and SIGTERM during their [`TRANSFER_REQUEST`]. Then ends the script or shuts down, restarts
/// the server, and returns the values of `debit` and `credit`.
fn interrupt_transfer(requests: &str, shutdown_command: Option<&str>) -> [String; 2] {
    let mut server =
        ServerProcess::start_with_arguments(&format!("{UNIX_SOCKET_FLAGS} {DIRECTORY_ARGUMENTS}"));
    let (mut script_client, mut subscriber) = (server.connect(), server.connect());
    subscriber.run_command("SUBSCRIBE hold");
    script_client.send_bytes(requests.as_bytes());
    server.wait_for_log("other clients get BUSY");
    server.send_signal(Signal::TERM);
    server.wait_for_log("received SIGTERM");
    let mut admin_client = server.connect();
    assert!(admin_client.run_command("SCRIPT KILL").starts_with("-UNKILLABLE"));
    match shutdown_command {
        Some(command) => assert_eq!(admin_client.run_command(command), ""),
        None => drop(subscriber),
    }
    server.stop_with_signal(Signal::TERM);

    let directory = std::mem::replace(&mut server.directory, tempfile::tempdir().unwrap());
    let mut command = build_command(directory.path(), &format!("{UNIX_SOCKET_FLAGS} {DIRECTORY_ARGUMENTS}"));
    let restarted_server = ServerProcess::start_command(&mut command, directory);
    ["GET debit", "GET credit"].map(|request| restarted_server.connect().run_command(request))
}

#[test]
fn sigterm_waits_for_the_script_and_saves_all_of_its_writes() {
    assert_eq!(interrupt_transfer(TRANSFER_REQUEST, None), ["1", "1"]);
}

#[test]
fn a_pipelined_script_does_not_start_after_sigterm() {
    let requests = format!(
        "{TRANSFER_REQUEST}{INCREMENT_REQUEST}EVAL \"redis.call('DEL', 'debit') while true do end\" 0\r\n"
    );
    assert_eq!(interrupt_transfer(&requests, None), ["1", "1"]);
}

#[test]
fn sigterm_waits_for_all_scripts_of_a_started_transaction() {
    let requests = format!("MULTI\r\n{TRANSFER_REQUEST}{INCREMENT_REQUEST}EXEC\r\n");
    assert_eq!(interrupt_transfer(&requests, None), ["1", "2"]);
}

#[test]
fn shutdown_nosave_exits_during_the_script_and_saves_none_of_its_writes() {
    assert_eq!(interrupt_transfer(TRANSFER_REQUEST, Some("SHUTDOWN NOSAVE")), ["$-1", "$-1"]);
}

#[test]
fn an_unknown_command_is_logged_once_without_its_arguments() {
    let mut server = ServerProcess::start_with_arguments(UNIX_SOCKET_FLAGS);
    let mut client = server.connect();
    for _ in 0..3 {
        assert!(client.run_command("VADD vectors s3cret").starts_with("-ERR unknown command"));
    }
    let log = server.stop_with_signal(Signal::TERM);
    assert_eq!(log.matches("unknown command 'vadd'").count(), 1, "{log}");
    assert!(!log.contains("s3cret"), "{log}");
}
