//! Startup, shutdown, the log and the subcommands.

use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;

use crate::process::{
    RespClient, ServerProcess, UNIX_SOCKET_FLAGS, build_command, find_free_port, wait_until,
};

#[test]
fn failed_startup_prints_one_line_and_exits_with_status_1() {
    let directory = tempfile::tempdir().unwrap();
    let occupied_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    std::fs::write(directory.path().join("users.acl"), "user ann on +gett").unwrap();
    let tls_arguments =
        format!("--port 0 --tls-port {} --tls-cert-file users.acl --tls-key-file key", find_free_port());
    for (arguments, expected_message) in [
        ("--prot 1", "'--port'"),
        ("--maxmemory 1mb", "--maxmemory: argument must be at least 16mb"),
        ("--appendonly yes", "appendonly no"),
        ("missing.conf", "cannot read the configuration file missing.conf"),
        (
            &format!("--hz 1 --port {}", occupied_listener.local_addr().unwrap().port()),
            "cannot listen on 127.0.0.1:",
        ),
        (&format!("{UNIX_SOCKET_FLAGS} --aclfile users.acl"), "aclfile users.acl, line 1: \"+gett\""),
        (&tls_arguments, "tls-cert-file users.acl does not hold a certificate"),
    ] {
        let output = build_command(directory.path(), arguments).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
        assert!(message.contains(expected_message), "{message}");
    }
}

#[test]
fn sigterm_and_sigint_shut_down_cleanly() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut server = ServerProcess::start_with_arguments(UNIX_SOCKET_FLAGS);
        let mut client = server.connect();
        assert_eq!(client.run_command("PING"), "+PONG");
        assert!(server.stop_with_signal(signal).ends_with("stopped\n"));
        assert!(!server.directory.path().join("socket").exists());
    }
}

#[test]
fn json_log_contains_no_secrets() {
    let mut server = ServerProcess::start_with_arguments(&format!(
        "{UNIX_SOCKET_FLAGS} --log-format json --loglevel debug --requirepass hunter1 --hz 5"
    ));
    let mut client = server.connect();
    for request in [
        "AUTH hunter2",
        "AUTH hunter1",
        "SET k hunter3",
        "ACL SETUSER ann >hunter4 bad",
        "CONFIG SET masterauth hunter5",
    ] {
        client.run_command(request);
    }
    let log = server.stop_with_signal(Signal::TERM);
    assert!(log.lines().all(|line| line.starts_with(r#"{"timestamp":"#) && line.ends_with('}')), "{log}");
    for expected_message in ["no effect in Larder: hz", "no effect in Larder: masterauth", "memory limit is"]
    {
        assert!(log.contains(expected_message), "{expected_message:?} is missing from {log}");
    }
    assert!(!log.contains("hunter"), "{log}");
}

#[test]
fn failed_startup_is_logged_as_json_at_any_level() {
    let directory = tempfile::tempdir().unwrap();
    for log_level in ["notice", "nothing"] {
        let arguments =
            format!("{UNIX_SOCKET_FLAGS} --log-format json --loglevel {log_level} --restore missing");
        let output = build_command(directory.path(), &arguments).output().unwrap();
        let line: serde_json::Value = serde_json::from_slice(&output.stderr).unwrap();
        assert_eq!((output.status.code(), &line["level"]), (Some(1), &"ERROR".into()));
        assert!(line["message"].as_str().unwrap().starts_with("cannot restore missing"), "{line}");
    }
}

#[test]
fn safe_configuration_logs_no_warning() {
    let collect_log = |arguments| {
        ServerProcess::start_with_arguments(&format!(
            "--port {} --maxclients 9 {arguments}",
            find_free_port()
        ))
        .stop_with_signal(Signal::TERM)
    };
    assert!(!collect_log("").contains("WARN"));
    // With no port, nothing listens on the address.
    assert!(!collect_log("--bind 0.0.0.0 --port 0 --unixsocket socket").contains("WARN"));
}

#[test]
fn ping_connects_to_http_only_server() {
    let arguments = format!("--port 0 --http-port {} --requirepass secret", find_free_port());
    let mut server = ServerProcess::start_with_arguments(&arguments);
    assert!(server.run_ping(&arguments));
    server.stop_with_signal(Signal::TERM);
    assert!(!server.run_ping(&arguments));
}

#[test]
fn log_level_changes_at_runtime() {
    let mut server = ServerProcess::start_with_arguments(UNIX_SOCKET_FLAGS);
    assert_eq!(server.connect().run_command("CONFIG SET loglevel nothing"), "+OK");
    // A later connection is accepted by the thread that applies the level.
    assert_eq!(server.connect().run_command("CONFIG SET hz 1"), "+OK");
    assert!(!server.stop_with_signal(Signal::TERM).contains("stopped"));
}

#[test]
fn ping_uses_server_settings() {
    let directory = tempfile::tempdir().unwrap();
    let port = find_free_port();
    std::fs::write(
        directory.path().join("redis.conf"),
        format!("port {port}\nrequirepass \"a b\"\nunixsocket socket"),
    )
    .unwrap();
    let mut server =
        ServerProcess::start_command(&mut build_command(directory.path(), "redis.conf"), directory);
    assert!(server.run_ping("redis.conf") && server.run_ping("redis.conf --port 0"));
    assert!(
        !server.run_ping(&format!("--port {port}")) && !server.run_ping("redis.conf --requirepass other")
    );
    let output = build_command(server.directory.path(), "ping --timeout 0")
        .env("LARDER_CONFIG", "redis.conf")
        .output();
    assert_eq!(output.unwrap().stdout, b"PONG\n");
    server.stop_with_signal(Signal::TERM);
    assert!(!server.run_ping("redis.conf --port 0"));
}

#[test]
fn users_survive_a_restart_through_the_aclfile() {
    let directory = tempfile::tempdir().unwrap();
    let port = find_free_port();
    let acl_path = directory.path().join("users.acl");
    std::fs::write(&acl_path, "user default off\nuser root on >r ~* &* +@all\n").unwrap();
    let arguments = format!("--port {port} --aclfile {}", acl_path.display());
    let connect = || RespClient::new(TcpStream::connect(("127.0.0.1", port)).unwrap());

    let mut server = ServerProcess::start_with_arguments(&arguments);
    let mut root_client = connect();
    for request in ["AUTH root r", "ACL SETUSER ann on >hunter2 +ping", "ACL SAVE"] {
        assert_eq!(root_client.run_command(request), "+OK");
    }
    assert!(server.run_ping(&arguments) && !std::fs::read_to_string(&acl_path).unwrap().contains("hunter2"));
    server.stop_with_signal(Signal::TERM);

    let _server = ServerProcess::start_with_arguments(&arguments);
    let (mut root_client, mut user_client) = (connect(), connect());
    assert_eq!(
        [
            root_client.run_command("AUTH root r"),
            user_client.run_command("AUTH ann hunter2"),
            user_client.run_command("PING")
        ],
        ["+OK", "+OK", "+PONG"]
    );
    std::fs::write(&acl_path, "user root on >r ~* &* +@all\nnonsense").unwrap();
    assert!(
        root_client.run_command("ACL LOAD").contains("line 2") && user_client.run_command("PING") == "+PONG"
    );
    std::fs::write(&acl_path, "user default off\nuser root on >r ~* &* +@all\n").unwrap();
    assert_eq!(root_client.run_command("ACL LOAD"), "+OK");
    wait_until(|| !user_client.run_command("PING").starts_with(['+', '-']));
}

#[test]
fn completion_scripts_include_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = build_command(".".as_ref(), &format!("completions {shell}")).output().unwrap().stdout;
        assert!(String::from_utf8(script).unwrap().contains("maxmemory-policy"), "{shell}");
    }
}
