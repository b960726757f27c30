//! Small memory limits with many threads or a disk tier, at startup and after CONFIG SET.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::limits::assert_peak_rss_within_tolerance;
use crate::process::{RespClient, ServerProcess, wait_until};

const THREAD_COUNT: usize = 32;
/// The minimum limit, plus 12 MiB in a debug build for its much larger code and stacks.
const LOW_LIMIT_MIB: usize = if cfg!(debug_assertions) { 28 } else { 16 };
const DISK_FLAGS: &str = "--disk-path tier --disk-size 1gb";

fn start_server(arguments: &str) -> (ServerProcess, Vec<RespClient<UnixStream>>) {
    let server = ServerProcess::start_with_arguments(&format!(
        "--port 0 --unixsocket socket --threads {THREAD_COUNT} {arguments}"
    ));
    let clients = (0..THREAD_COUNT).map(|_| server.connect()).collect();
    (server, clients)
}

/// Writes `size_mib` of new values of 4,000 bytes, from all clients at once.
fn write_values(clients: &mut [RespClient<UnixStream>], prefix: &str, size_mib: usize) {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..size_mib * 256 / clients.len() {
        for (index, client) in clients.iter_mut().enumerate() {
            let mut value = [0; 4000];
            rng.fill(&mut value);
            let key = format!("{prefix}:{round}:{index}");
            let header = format!("*3\r\n$3\r\nSET\r\n${}\r\n{key}\r\n$4000\r\n", key.len());
            client.send_bytes(&[header.as_bytes(), &value, b"\r\n"].concat());
        }
        for client in &mut *clients {
            assert_eq!(client.read_reply().unwrap(), "+OK", "round {round}");
        }
    }
}

#[track_caller]
fn assert_holds_keys(client: &mut RespClient<UnixStream>) {
    let key_count: usize = client.run_command("DBSIZE")[1..].parse().unwrap();
    assert!(key_count >= 250, "{key_count} keys");
}

#[test]
fn minimum_limit_holds_keys_with_many_threads() {
    for arguments in ["", DISK_FLAGS] {
        let (server, mut clients) = start_server(&format!("--maxmemory {LOW_LIMIT_MIB}mb {arguments}"));
        write_values(&mut clients, "key", 24);
        assert_holds_keys(&mut clients[0]);
        assert_peak_rss_within_tolerance(&server, LOW_LIMIT_MIB);
    }
}

#[test]
fn limit_lowered_to_the_minimum_holds_keys() {
    for arguments in ["--maxmemory 4gb", &format!("--maxmemory 256mb {DISK_FLAGS}")] {
        let (server, mut clients) = start_server(arguments);
        write_values(&mut clients, "before", 32);
        assert_eq!(clients[0].run_command(&format!("CONFIG SET maxmemory {LOW_LIMIT_MIB}mb")), "+OK");
        write_values(&mut clients, "during", 4);
        wait_until(|| server.read_rss_kib() <= LOW_LIMIT_MIB << 10);
        write_values(&mut clients, "after", 16);
        assert_holds_keys(&mut clients[0]);
        let rss_kib = server.read_rss_kib();
        assert!(rss_kib <= LOW_LIMIT_MIB << 10, "{arguments}: RSS is {rss_kib} KiB");
    }
}

#[test]
fn raising_the_limit_spreads_existing_connections_over_more_workers() {
    let (server, mut clients) = start_server("--maxmemory 16mb");
    assert_eq!([0, 1].map(|index| clients[index].run_command("PING")), ["+PONG"; 2]);
    clients[5].send_bytes(b"BLPOP queue 0\r\n");
    assert_eq!(server.count_threads("worker-", Duration::ZERO), 2);
    assert_eq!(clients[0].run_command("CONFIG SET maxmemory 1gb"), "+OK");
    // Only a worker that runs commands can reach this CPU time.
    wait_until(|| {
        write_values(&mut clients[6..], "key", 2);
        server.count_threads("worker-", Duration::from_millis(20)) >= THREAD_COUNT - 6
    });
    assert_eq!(clients[0].run_command("RPUSH queue job"), ":1");
    assert_eq!([(); 3].map(|()| clients[5].read_reply().unwrap()), ["*2", "queue", "job"]);
}
