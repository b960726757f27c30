//! The process under its limits on memory and file descriptors.

use std::process::Command;

use rustix::process::Signal;

use crate::process::{BINARY_PATH, ServerProcess, UNIX_SOCKET_FLAGS, wait_until};

/// For tests that fill the cache with SETRANGE, whose strings the default policy protects.
const ALLKEYS_POLICY_FLAG: &str = "--maxmemory-policy allkeys-lru";
/// The documented maximum of the peak RSS, as a percentage of `maxmemory`.
const MAX_PEAK_RSS_PERCENT: usize = 102;

#[track_caller]
pub fn assert_peak_rss_within_tolerance(server: &ServerProcess, maxmemory_mib: usize) {
    let limit_kib = maxmemory_mib << 10;
    let peak_kib = server.read_peak_rss_kib();
    assert!(
        peak_kib <= limit_kib * MAX_PEAK_RSS_PERCENT / 100,
        "peak RSS is {peak_kib} KiB with a limit of {limit_kib} KiB"
    );
}

#[test]
fn the_first_eviction_and_the_first_rejected_write_are_logged_once() {
    let mut server = ServerProcess::start_with_arguments(&format!(
        "{UNIX_SOCKET_FLAGS} --maxmemory 64mb --compression none"
    ));
    let mut client = server.connect();
    for index in 0..10 {
        assert_eq!(client.run_command(&format!("SET page:{index} text")), "+OK");
    }
    let is_rejected =
        |index: &usize| client.run_command(&format!("SETRANGE log:{index} 12000 x")).starts_with("-OOM");
    assert!((0..6000).filter(is_rejected).count() > 1);
    assert_eq!(client.run_command("EXISTS page:0 page:9 log:0"), ":1");
    let log = server.stop_with_signal(Signal::TERM);
    assert_eq!(log.matches("evicted the first key").count(), 1, "{log}");
    assert_eq!(log.matches("'maxmemory-policy' volatile-and-strings").count(), 1, "{log}");
}

#[test]
fn server_survives_file_descriptor_exhaustion() {
    let directory = tempfile::tempdir().unwrap();
    let mut shell_command = Command::new("sh");
    shell_command.current_dir(&directory).args([
        "-c",
        &format!("ulimit -n 48 && exec \"$0\" {UNIX_SOCKET_FLAGS}"),
        BINARY_PATH,
    ]);
    let mut server = ServerProcess::start_command(&mut shell_command, directory);
    server.wait_for_log("too few for maxclients");
    let mut existing_client = server.connect();
    assert_eq!(existing_client.run_command("SET k v"), "+OK");

    let mut excess_clients: Vec<_> = (0..60).map(|_| server.connect()).collect();
    server.wait_for_log("cannot accept connections");
    assert_eq!(existing_client.run_command("GET k"), "v");
    let mut queued_client = excess_clients.pop().unwrap();
    drop(excess_clients);
    assert_eq!(queued_client.run_command("GET k"), "v");
}

#[test]
#[cfg(target_os = "linux")]
fn lowering_maxmemory_reduces_rss() {
    let server = ServerProcess::start_with_arguments(&format!(
        "{UNIX_SOCKET_FLAGS} {ALLKEYS_POLICY_FLAG} --maxmemory 256mb --compression none"
    ));
    let (mut client, value) = (server.connect(), "x".repeat(2000));
    for key_index in 0..2500 {
        assert_eq!(client.run_command(&format!("SET small:{key_index} {value}")), "+OK");
        assert_eq!(client.run_command(&format!("SETRANGE large:{key_index} 40000 x")), ":40001");
    }
    assert!(server.read_rss_kib() > 90 << 10);
    assert_eq!(client.run_command("CONFIG SET maxmemory 48mb"), "+OK");
    wait_until(|| server.read_rss_kib() <= 48 << 10);
    assert_ne!(client.run_command("DBSIZE"), ":0");
}

#[test]
fn paused_request_keeps_rss_within_tolerance() {
    let server = ServerProcess::start_with_arguments(&format!(
        "{UNIX_SOCKET_FLAGS} {ALLKEYS_POLICY_FLAG} --maxmemory 128mb --compression none"
    ));
    let (mut writer, mut uploader) = (server.connect(), server.connect());
    let mut key_indexes = 0..;
    let mut write_keys = |key_count| {
        for key_index in key_indexes.by_ref().take(key_count) {
            assert_eq!(writer.run_command(&format!("SETRANGE key:{key_index} 12000 x")), ":12001");
        }
    };
    write_keys(12_000);
    let value = vec![b'v'; 12 << 20];
    let (first_part, second_part) = value.split_at(1_300_000);
    uploader.send_bytes(format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${}\r\n", value.len()).as_bytes());
    uploader.send_bytes(first_part);
    write_keys(12_000);
    uploader.send_bytes(second_part);
    assert_eq!(uploader.run_command(""), "+OK");
    assert_peak_rss_within_tolerance(&server, 128);
}

/// Each GET reply retains the value until EXEC ends, so each following APPEND must copy it.
#[test]
fn transaction_of_appends_and_gets_completes_or_is_rejected_whole() {
    const APPEND_COUNT: usize = 85;
    let server = ServerProcess::start_with_arguments(&format!(
        "{UNIX_SOCKET_FLAGS} --maxmemory 256mb --compression none"
    ));
    let mut client = server.connect();
    let suffix = "x".repeat(200_000);
    let mut run_transaction = |get_count| {
        assert_eq!(client.run_command("MULTI"), "+OK");
        for step in 0..APPEND_COUNT {
            client.send_bytes(format!("*3\r\n$6\r\nAPPEND\r\n$1\r\nk\r\n${}\r\n", suffix.len()).as_bytes());
            assert_eq!(client.run_command(&suffix), "+QUEUED");
            if step >= APPEND_COUNT - get_count {
                assert_eq!(client.run_command("GET k"), "+QUEUED");
            }
        }
        client.run_command("EXEC")
    };

    // The copies would take about twice the limit.
    assert!(run_transaction(43).starts_with("-EXECABORT Transaction discarded because of: OOM"));
    assert_eq!(run_transaction(6), format!("*{}", APPEND_COUNT + 6));
    for step in 0..APPEND_COUNT {
        let expected_len = (step + 1) * suffix.len();
        assert_eq!(client.read_reply().unwrap(), format!(":{expected_len}"));
        if step >= APPEND_COUNT - 6 {
            assert!(client.read_reply().unwrap() == suffix.repeat(step + 1), "GET at step {step}");
        }
    }
    assert_peak_rss_within_tolerance(&server, 256);
}

#[test]
fn concurrent_large_writes_all_succeed_and_keep_rss_within_tolerance() {
    for (maxmemory_mib, client_count, max_value_mib) in [(32, 4, 4), (128, 8, 20)] {
        let server = ServerProcess::start_with_arguments(&format!(
            "{UNIX_SOCKET_FLAGS} --maxmemory {maxmemory_mib}mb --threads {client_count}"
        ));
        let mut value = vec![0; max_value_mib << 20];
        fastrand::Rng::with_seed(1).fill(&mut value);
        std::thread::scope(|scope| {
            for client_index in 0..client_count {
                let (mut client, value) = (server.connect(), &value);
                scope.spawn(move || {
                    let mut rng = fastrand::Rng::with_seed(client_index);
                    for round in 0..10 {
                        let value = &value[..rng.usize(value.len() / 2..=value.len())];
                        let header =
                            format!("*3\r\n$3\r\nSET\r\n$2\r\n{client_index}{round}\r\n${}\r\n", value.len());
                        client.send_bytes(header.as_bytes());
                        client.send_bytes(value);
                        assert_eq!(
                            client.run_command(""),
                            "+OK",
                            "{} bytes at {maxmemory_mib}mb",
                            value.len()
                        );
                    }
                });
            }
        });
        assert_peak_rss_within_tolerance(&server, maxmemory_mib);
    }
}

#[test]
fn moving_a_large_list_element_in_a_full_cache_keeps_rss_within_tolerance() {
    let server = ServerProcess::start_with_arguments(&format!(
        "{UNIX_SOCKET_FLAGS} --maxmemory 64mb --compression none"
    ));
    let mut client = server.connect();
    let element = "e".repeat(8 << 20);
    client.send_bytes(format!("*3\r\n$5\r\nRPUSH\r\n$1\r\na\r\n${}\r\n", element.len()).as_bytes());
    assert_eq!(client.run_command(&element), ":1");
    let value = "v".repeat(50_000);
    for key_index in 0..1400 {
        assert_eq!(client.run_command(&format!("SET {key_index} {value}")), "+OK");
    }
    assert!(client.run_command("LMOVE a b LEFT LEFT") == element);
    assert_peak_rss_within_tolerance(&server, 64);
}
