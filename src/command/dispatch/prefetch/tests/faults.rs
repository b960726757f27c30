//! Corrupt data and I/O errors in the disk tier.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use super::*;
use crate::persistence;

#[test]
fn corrupt_value_is_a_cache_miss() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[]);
    write_keys(&mut client, 0..4000);
    let tier_file = OpenOptions::new().read(true).write(true).open(get_tier_path(&directory)).unwrap();
    // Overwritten bytes, valid chunks at the wrong offset, and a truncated file.
    for corruption_index in 0..20 {
        tier_file.write_all_at(b"damage", (MIB + corruption_index * 100_000) as u64).unwrap();
    }
    let mut block = vec![0; MIB];
    tier_file.read_exact_at(&mut block, 4 * MIB as u64).unwrap();
    tier_file.write_all_at(&block, 5 * MIB as u64).unwrap();
    tier_file.set_len(12 * MIB as u64).unwrap();
    let verified_count = count_verified_keys(&mut client, 0..4000);
    assert!((2000..3500).contains(&verified_count), "{verified_count}");
    assert_eq!(get_tier_stats(&client).read_error_count as usize, 4000 - verified_count);
    assert_eq!(client.server.store.get_database_stats(0).key_count as usize, verified_count);
}

fn inject_errors(client: &TestClient, error_kind: ErrorKind, error_count: usize) {
    client.server.store.disk_tier().unwrap().inject_errors(error_kind, error_count);
}

#[test]
fn a_transient_read_or_write_error_is_retried() {
    for error_kind in
        [ErrorKind::WouldBlock, ErrorKind::Interrupted, ErrorKind::OutOfMemory, ErrorKind::Other]
    {
        let directory = TempDir::new().unwrap();
        let mut client = start_eager_server(&directory);
        client.assert_transcript("SET k v -> OK");
        inject_errors(&client, error_kind, 2);
        client.assert_transcript("EXISTS k -> 1");
        inject_errors(&client, error_kind, 1);
        client.assert_transcript(r#"GET k -> "v""#);
        let stats = get_tier_stats(&client);
        assert_eq!((stats.read_count, stats.read_error_count, stats.write_error_count), (1, 0, 0));
    }
}

#[test]
fn a_persistent_read_error_fails_commands_and_saves_and_keeps_the_keys() {
    let directory = TempDir::new().unwrap();
    let mut client = start_eager_server(&directory);
    client.assert_transcript("SET k 1 -> OK\n HSET h f v -> 1\n EXISTS k h -> 2");
    inject_errors(&client, ErrorKind::Other, 1000);
    for request in ["GET k", "MGET k", "INCR k", "APPEND k x", "RENAME k l", "HGET h f", "HSET h g v"] {
        client.assert_transcript(&format!("{request} -> IOERR cannot read the value from the disk tier..."));
    }
    let error =
        persistence::write_snapshot(&client.server.store, Vec::new(), 0, || (), |_| true).unwrap_err();
    assert!(error.to_string().starts_with("cannot read a value from the disk tier"), "{error}");
    inject_errors(&client, ErrorKind::Other, 0);
    client.assert_transcript("GET k -> \"1\"\n HGETALL h -> [\"f\", \"v\"]");
}

#[test]
fn a_read_error_during_a_rewrite_keeps_the_key() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[("disk-size", "16mb")]);
    let store = Arc::clone(&client.server.store);
    // Each value takes a block of its own, so all blocks are sparse.
    for key_index in 0..12 {
        client.assert_transcript(&format!("SET {key_index} v -> OK"));
        let guard = &mut store.lock_worker_context(0);
        let key = key_index.to_string();
        let hashed_key = guard.hash_key(0, key.as_bytes());
        force_demote_value(guard, hashed_key);
    }
    inject_errors(&client, ErrorKind::Other, 1000);
    store.reclaim_disk_blocks(Duration::ZERO);
    assert!(get_tier_stats(&client).read_error_count > 0);
    inject_errors(&client, ErrorKind::Other, 0);
    store.reclaim_disk_blocks(Duration::ZERO);
    for key_index in 0..12 {
        client.assert_transcript(&format!("GET {key_index} -> \"v\""));
    }
}

#[test]
fn unreadable_snapshot_fails_startup_and_is_not_renamed() {
    let directory = TempDir::new().unwrap();
    // Opening a directory succeeds, and reading it fails.
    let snapshot_path = directory.path().join("larder-stop.snapshot");
    fs::create_dir(&snapshot_path).unwrap();
    let client = TestClient::with_settings(&[("dir", directory.path().to_str().unwrap())]);
    assert!(client.server.snapshots.load_snapshot(None).unwrap_err().to_string().starts_with("cannot read"));
    assert!(snapshot_path.exists());
}
