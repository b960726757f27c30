//! Restarts of a full cache, and stops while a snapshot loads.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::Signal;

use crate::limits::assert_peak_rss_within_tolerance;
use crate::process::{ServerProcess, UNIX_SOCKET_FLAGS, build_command};

const LIMIT_MIB: usize = 24;

fn spawn_server(data_directory: &Path, arguments: &str) -> ServerProcess {
    let (directory, data_directory) = (tempfile::tempdir().unwrap(), data_directory.display());
    let arguments = format!(
        "{UNIX_SOCKET_FLAGS} --maxmemory {LIMIT_MIB}mb --dir {data_directory} {}",
        arguments.replace("TIER", &format!("{data_directory}/tier"))
    );
    ServerProcess::spawn_process(&mut build_command(directory.path(), &arguments), directory)
}

fn start_server(data_directory: &Path, arguments: &str) -> ServerProcess {
    let mut server = spawn_server(data_directory, arguments);
    server.wait_for_log("is ready on");
    server
}

/// Runs `command` followed by 20 copies of `element` until it is rejected, restarts, and compares the replies to
/// `size_command`. In both templates, `#` becomes a unique number and `@` random text.
fn assert_full_cache_survives_restart(command: &str, element: &str, size_command: &str) {
    for arguments in ["--maxmemory-policy noeviction", "--disk-path TIER --disk-size 64mb"] {
        let data_directory = tempfile::tempdir().unwrap();
        let mut server = start_server(data_directory.path(), arguments);
        let mut client = server.connect();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut numbers = 0..;
        let mut expand_template = |template: &str| {
            let text: String = (0..100).map(|_| rng.alphanumeric()).collect();
            template.replace('#', &numbers.next().unwrap().to_string()).replace('@', &text)
        };
        let rejection = loop {
            let elements: Vec<String> = (0..20).map(|_| expand_template(element)).collect();
            let reply = client.run_command(&format!("{} {}", expand_template(command), elements.join(" ")));
            if !reply.starts_with(':') {
                break reply;
            }
        };
        assert!(rejection.starts_with("-OOM"), "{rejection}");
        let expected = client.run_command(size_command);
        server.stop_with_signal(Signal::TERM);

        let server = start_server(data_directory.path(), arguments);
        assert_eq!(server.connect().run_command(size_command), expected, "{arguments}");
        assert_peak_rss_within_tolerance(&server, LIMIT_MIB);
    }
}

#[test]
fn hash_that_fills_the_cache_survives_a_restart() {
    assert_full_cache_survives_restart("HSET key", "# @", "HLEN key");
}

#[test]
fn list_that_fills_the_cache_survives_a_restart() {
    assert_full_cache_survives_restart("RPUSH key", "@", "LLEN key");
}

#[test]
fn set_that_fills_the_cache_survives_a_restart() {
    assert_full_cache_survives_restart("SADD key", "@", "SCARD key");
}

#[test]
fn sorted_set_that_fills_the_cache_survives_a_restart() {
    assert_full_cache_survives_restart("ZADD key", "# @", "ZCARD key");
}

#[test]
fn small_keys_that_fill_the_cache_survive_a_restart() {
    assert_full_cache_survives_restart("HSET key:#", "# #", "DBSIZE");
}

/// The snapshot is replaced by a pipe that delivers only half of it, so the load never ends.
#[test]
fn stop_or_kill_during_the_load_leaves_the_snapshot_and_the_disk_tier() {
    const ARGUMENTS: &str = "--disk-path TIER --disk-size 64mb --disk-eager yes";
    let data_directory = tempfile::tempdir().unwrap();
    let snapshot_path = data_directory.path().join("larder-stop.snapshot");
    let mut server = start_server(data_directory.path(), ARGUMENTS);
    let (mut client, value) = (server.connect(), "v".repeat(500));
    assert_eq!(
        [client.run_command(&format!("SET key {value}")), client.run_command("GET key")],
        ["+OK", &value]
    );
    server.stop_with_signal(Signal::TERM);
    let snapshot = fs::read(&snapshot_path).unwrap();
    fs::remove_file(&snapshot_path).unwrap();
    mknodat(CWD, &snapshot_path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();

    for should_kill in [false, true] {
        let mut server = spawn_server(data_directory.path(), ARGUMENTS);
        // This blocks until the server opens the pipe.
        let mut pipe = File::options().write(true).open(&snapshot_path).unwrap();
        pipe.write_all(&snapshot[..snapshot.len() / 2]).unwrap();
        if !should_kill {
            assert!(server.stop_with_signal(Signal::TERM).contains("without changing the snapshot"));
        }
        drop(server);
        assert_eq!(fs::read_dir(&data_directory).unwrap().count(), 2);
        fs::symlink_metadata(&snapshot_path).unwrap();
    }

    fs::remove_file(&snapshot_path).unwrap();
    fs::write(&snapshot_path, snapshot).unwrap();
    assert_eq!(start_server(data_directory.path(), ARGUMENTS).connect().run_command("GET key"), value);
}
