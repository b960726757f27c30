mod streams;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use super::file::SnapshotError;
use super::*;
use crate::command::testing::{START_TIME_MS, TestClient};
use crate::memory::MemoryCategory;
use crate::store::force_demote_value;
use crate::store::serialization::chunk;

/// Written by format version 1 from [`populate_store`]. It must never change.
const VERSION_1_SNAPSHOT: &[u8] = include_bytes!("../../tests/fixtures/version-1.snapshot");

fn start_server(directory: &TempDir, settings: &[(&str, &str)]) -> TestClient {
    let client =
        TestClient::with_settings(&[&[("dir", directory.path().to_str().unwrap())], settings].concat());
    client.server.snapshots.load_snapshot(client.server.get_config().restore.as_deref()).unwrap();
    client
}

fn stop_server(client: TestClient) {
    client.server.snapshots.save_on_shutdown().unwrap();
}

fn list_file_names(directory: &TempDir) -> Vec<PathBuf> {
    let mut names: Vec<PathBuf> =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into()).collect();
    names.sort();
    names
}

/// Runs `command`, and waits until the save thread has finished.
fn run_save_command(client: &mut TestClient, command: &str) -> String {
    let mut reply = client.run_command(&[command]);
    while reply.is_empty() || client.server.snapshots.get_status().is_saving {
        thread::yield_now();
        reply += &client.run_command(&[""; 0]);
    }
    reply
}

fn generate_json_record(number: usize) -> String {
    let padding = "a field that is the same in every record, and so belongs in the dictionary";
    format!(r#"{{"id":{number},"note":"{padding}","price":{},"tags":["new","sale"]}}"#, number * 7919 % 1000)
}

/// Writes keys that cover every entry type, every value type in each encoding, and every codec.
fn populate_store(client: &mut TestClient) {
    // Values are compressed only once the cache is half full.
    client.server.store.set_memory_limit(8 << 20);
    for number in 0..40_000 {
        client.run_command(&["SET", &format!("record:{number}"), &generate_json_record(number)]);
        if number % 500 == 0 {
            client.server.store.train_dictionaries();
        }
    }
    for number in (0..40_000).filter(|number| number % 1000 != 0) {
        client.run_command(&["DEL", &format!("record:{number}")]);
    }
    for number in 0..600 {
        let element = format!("w{number}");
        client.run_command(&["RPUSH", "long list", &element]);
        client.run_command(&["SADD", "long set", &element]);
        client.run_command(&["ZADD", "long zset", &format!("{number}.5"), &element]);
        client.run_command(&["HSET", "long hash", &element, "v"]);
    }
    client.assert_transcript(
        r#"SET plain text PX 5000          -> OK
           RPUSH list a b                  -> 2
           SADD set a                      -> 1
           SADD numbers 70000 -3           -> 2
           ZADD zset 1.5 a -inf b          -> 2
           HSET hash f v                   -> 1
           HPEXPIRE "long hash" 7000 FIELDS 1 w7 -> [1]
           SELECT 9                        -> OK"#,
    );
    for mode in ["snappy", "gzip", "zstd"] {
        client.run_command(&["CONFIG", "SET", "compression", mode]);
        client.run_command(&["SET", mode, &generate_json_record(1).repeat(5)]);
    }
    client.run_command(&["SET", "blocks", &generate_json_record(2).repeat(2500)]);
    let store = &client.server.store;
    assert!(
        store.compress_next_large_string(&mut crate::codec::CodecContext::new(Arc::clone(&store.codecs)))
    );
}

fn assert_store_populated(client: &mut TestClient) {
    for number in (0..40_000).step_by(1000) {
        let expected = format!("\"{}\"", generate_json_record(number).as_bytes().escape_ascii());
        assert_eq!(client.run_command(&["GET", &format!("record:{number}")]), expected);
    }
    assert!(client.server.store.codecs.get_stats().dictionary_count > 0);
    client.assert_transcript(
        r#"DBSIZE                          -> 50
           GET plain                       -> "text"
           PTTL plain                      -> 5000
           LRANGE list 0 -1                -> ["a", "b"]
           SMEMBERS set                    -> ["a"]
           SMEMBERS numbers                -> ["-3", "70000"]
           ZRANGE zset 0 -1 WITHSCORES     -> ["b", "-inf", "a", "1.5"]
           HGETALL hash                    -> ["f", "v"]
           LRANGE "long list" 598 -1       -> ["w598", "w599"]
           SCARD "long set"                -> 600
           ZRANGE "long zset" -1 -1 WITHSCORES -> ["w599", "599.5"]
           HPTTL "long hash" FIELDS 2 w7 w599  -> [7000, -1]
           SELECT 9                        -> OK
           DBSIZE                          -> 4"#,
    );
    let values = ["snappy", "gzip", "zstd"].map(|mode| (mode, generate_json_record(1).repeat(5)));
    for (key, value) in values.into_iter().chain([("blocks", generate_json_record(2).repeat(2500))]) {
        assert!(
            client.run_command(&["GET", key]) == format!("\"{}\"", value.as_bytes().escape_ascii()),
            "{key}"
        );
    }
}

#[test]
fn shutdown_snapshot_is_loaded_exactly_once() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("dump.rdb"), "Redis's").unwrap();
    let mut client = start_server(&directory, &[]);
    populate_store(&mut client);
    stop_server(client);
    assert_eq!(
        fs::metadata(directory.path().join(SHUTDOWN_FILE_NAME)).unwrap().permissions().mode() & 0o777,
        0o600
    );

    assert_store_populated(&mut start_server(&directory, &[]));
    assert_eq!(list_file_names(&directory), ["dump.rdb", CONSUMED_FILE_NAME].map(PathBuf::from));
    // That server was dropped without a clean shutdown.
    start_server(&directory, &[]).assert_transcript("DBSIZE -> 0");
}

#[test]
fn format_version_1_loads() {
    let mut client = TestClient::new();
    read_snapshot(&client.server.store, VERSION_1_SNAPSHOT, drop).unwrap();
    assert_store_populated(&mut client);
}

#[test]
fn save_snapshot_loads_only_with_restore() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[]);
    client.assert_transcript("SET a saved -> OK \n SET brief v PX 100 -> OK \n wait 5000");
    assert_eq!(run_save_command(&mut client, "SAVE"), "OK");
    assert_eq!(run_save_command(&mut client, "BGSAVE"), "Background saving started");
    client.assert_transcript(&format!(
        "LASTSAVE -> {} \n SET a later -> OK \n SHUTDOWN NOSAVE ->",
        START_TIME_MS / 1000 + 5
    ));
    stop_server(client);

    let mut client = start_server(&directory, &[]);
    client.assert_transcript("DBSIZE -> 0 \n SET b stopped -> OK");
    stop_server(client);
    let save_path = directory.path().join(SAVE_FILE_NAME);
    start_server(&directory, &[("restore", save_path.to_str().unwrap())])
        .assert_transcript(r#"MGET a b -> ["saved", nil]"#);
    start_server(&directory, &[]).assert_transcript("DBSIZE -> 0");
}

#[test]
fn save_commands_fail_without_a_directory() {
    TestClient::new().assert_transcript(
        "SAVE                 -> ERR no snapshot directory is configured...
         BGSAVE               -> ERR no snapshot directory is configured...
         BGSAVE now           -> ERR syntax error
         SHUTDOWN SAVE        -> ERR no snapshot directory is configured...
         SHUTDOWN SAVE NOSAVE -> ERR syntax error",
    );
}

#[test]
fn two_servers_cannot_share_a_directory() {
    let directory = TempDir::new().unwrap();
    let first_client = start_server(&directory, &[]);
    let error = SnapshotManager::new(&first_client.server.store, Some(directory.path())).err().unwrap();
    assert!(error.to_string().ends_with("another server is using it"), "{error}");
}

#[test]
fn corrupt_snapshot_is_quarantined_and_loads_no_key() {
    let directory = TempDir::new().unwrap();
    let flip_bit = |offset: usize| {
        [&VERSION_1_SNAPSHOT[..offset], &[VERSION_1_SNAPSHOT[offset] ^ 2], &VERSION_1_SNAPSHOT[offset + 1..]]
            .concat()
    };
    let snapshot_len = VERSION_1_SNAPSHOT.len();
    let extended_snapshot = [VERSION_1_SNAPSHOT, b"\n"].concat();
    let corrupt_snapshots = [
        flip_bit(0),
        flip_bit(8),
        flip_bit(snapshot_len / 2),
        flip_bit(snapshot_len - 1),
        VERSION_1_SNAPSHOT[..snapshot_len - 12].into(),
        extended_snapshot,
    ];
    for (number, snapshot) in (1..).zip(corrupt_snapshots) {
        fs::write(directory.path().join(SHUTDOWN_FILE_NAME), &snapshot).unwrap();
        let mut client = start_server(&directory, &[]);
        client.assert_transcript("DBSIZE -> 0 \n SELECT 9 -> OK \n DBSIZE -> 0");
        stop_server(client);
        assert!(
            fs::read(directory.path().join(format!("{SHUTDOWN_FILE_NAME}.set-aside-{number}"))).unwrap()
                == snapshot
        );
    }
    fs::write(directory.path().join(SAVE_FILE_NAME), flip_bit(snapshot_len / 2)).unwrap();
    let load_result = TestClient::with_settings(&[("dir", directory.path().to_str().unwrap())])
        .server
        .snapshots
        .load_snapshot(Some(&directory.path().join(SAVE_FILE_NAME)));
    assert!(load_result.unwrap_err().to_string().contains("snapshot is corrupt"));
    assert!(!directory.path().join(SAVE_FILE_NAME).exists());
}

#[test]
fn every_truncation_and_bit_flip_is_detected() {
    let mut client = TestClient::new();
    client.assert_transcript("SET a 1 EX 9 -> OK \n HSET h f v -> 1");
    let store = &client.server.store;
    let snapshot = write_snapshot(store, Vec::new(), 0, || (), |_| true).unwrap();
    for offset in 0..snapshot.len() {
        assert!(matches!(read_snapshot(store, &snapshot[..offset], drop), Err(SnapshotError::Truncated)));
        let corrupted_snapshot =
            [&snapshot[..offset], &[snapshot[offset] ^ 1 << (offset % 8)], &snapshot[offset + 1..]].concat();
        assert!(read_snapshot(store, &corrupted_snapshot[..], drop).is_err(), "byte {offset}");
    }
}

#[test]
fn a_failed_save_keeps_the_earlier_file_and_the_cache() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[]);
    client.run_command(&["SET", "a", &"x".repeat(300_000)]);
    let full_device = fs::OpenOptions::new().write(true).open("/dev/full").unwrap();
    let error = write_snapshot(&client.server.store, full_device, 0, || (), |_| true).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);

    assert_eq!(run_save_command(&mut client, "SAVE"), "OK");
    let earlier_snapshot = fs::read(directory.path().join(SAVE_FILE_NAME)).unwrap();
    fs::create_dir(directory.path().join("larder-unfinished.tmp")).unwrap();
    client.assert_transcript("SET b 2 -> OK");
    assert!(run_save_command(&mut client, "BGSAVE").starts_with("ERR cannot save"));
    assert!(client.run_command(&["INFO", "persistence"]).contains("rdb_last_bgsave_status:err"));
    assert!(fs::read(directory.path().join(SAVE_FILE_NAME)).unwrap() == earlier_snapshot);
}

#[test]
fn a_snapshot_larger_than_the_limit_loads_what_fits() {
    let mut source_client = TestClient::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut value = vec![0; 4000];
    for number in 0..8000 {
        rng.fill(&mut value);
        source_client.run_command(&[b"SET", number.to_string().as_bytes(), &value]);
    }
    let snapshot = write_snapshot(&source_client.server.store, Vec::new(), 0, || (), |_| true).unwrap();
    for policy in ["allkeys-lru", "noeviction"] {
        let target_client = TestClient::with_settings(&[("maxmemory", "16mb"), ("maxmemory-policy", policy)]);
        let store = &target_client.server.store;
        read_snapshot(store, &snapshot[..], |_| {
            assert!(store.budget.estimate_used_bytes() <= store.budget.limit_bytes())
        })
        .unwrap();
        assert!(
            (2500..4200).contains(&store.get_database_stats(0).key_count),
            "{policy}: {:?}",
            store.get_database_stats(0)
        );
    }
}

#[test]
fn snapshot_excludes_concurrent_writes() {
    const KEYS: usize = 3000;
    let mut client = TestClient::new();
    let push_arguments: Vec<String> =
        ["RPUSH", "big"].into_iter().map(String::from).chain((0..20_000).map(generate_json_record)).collect();
    client.run_command(&push_arguments);
    for number in 0..KEYS {
        client.run_command(&["SET", &number.to_string(), "before"]);
    }
    client.assert_transcript("SELECT 1 -> OK \n SET flushed before -> OK \n SELECT 0 -> OK");
    let store = Arc::clone(&client.server.store);
    let mut rng = fastrand::Rng::with_seed(2);
    let heap_bytes = store.budget.get_charged_bytes(MemoryCategory::HeapObjects);
    let snapshot_result = write_snapshot(
        &store,
        Vec::new(),
        0,
        || (),
        |completed_fraction| {
            for _ in 0..10 {
                let [first_key, second_key] = [(); 2].map(|()| rng.usize(..2 * KEYS).to_string());
                let commands: [&[&str]; 5] = [
                    &["MSET", &first_key, "after!", &second_key, "after"],
                    &["DEL", &first_key],
                    &["RENAME", &first_key, &second_key],
                    &["PEXPIRE", &first_key, "9000"],
                    &["RPOP", "big"],
                ];
                client.run_command(commands[rng.usize(..5)]);
            }
            if completed_fraction == 0.25 {
                client.assert_transcript(
                    "SELECT 1 -> OK \n FLUSHDB -> OK \n SET new v -> OK \n SWAPDB 0 1 -> OK",
                );
            }
            assert!(
                store.budget.get_charged_bytes(MemoryCategory::Other)
                    + store.budget.get_charged_bytes(MemoryCategory::HeapObjects)
                    < heap_bytes + (1 << 20)
            );
            true
        },
    );

    let mut restored_client = TestClient::new();
    read_snapshot(&restored_client.server.store, &snapshot_result.unwrap()[..], drop).unwrap();
    for number in 0..KEYS {
        restored_client.assert_transcript(&format!("GET {number} -> \"before\" \n TTL {number} -> -1"));
    }
    restored_client.assert_transcript(
        r#"DBSIZE -> 3001
                    LLEN big -> 20000
                    SELECT 1 -> OK
                    KEYS * -> ["flushed"]"#,
    );
}

#[test]
fn large_values_are_compressed_to_fit_a_lower_limit() {
    let directory = TempDir::new().unwrap();
    let value = generate_json_record(1).repeat(2500);
    let mut client = start_server(&directory, &[]);
    for number in 0..80 {
        client.run_command(&["SET", &number.to_string(), &value]);
    }
    stop_server(client);
    start_server(&directory, &[("maxmemory", "16mb")]).assert_transcript("DBSIZE -> 80");
}

/// Zstandard's magic number for a dictionary, and the ID that marks one as holding only common strings.
const MARKED_DICTIONARY_PREFIX: &[u8] = b"\x37\xa4\x30\xec\x01\0\0\0";

fn serialize_snapshot(client: &TestClient) -> Vec<u8> {
    write_snapshot(&client.server.store, Vec::new(), 0, || (), |_| true).unwrap()
}

fn count_dictionaries(snapshot: &[u8]) -> usize {
    memchr::memmem::find_iter(snapshot, &MARKED_DICTIONARY_PREFIX[..4]).count()
}

/// Returns a snapshot with enough records for the trainer to accept a dictionary.
fn create_snapshot_of_records() -> Vec<u8> {
    let mut client = TestClient::new();
    client.server.store.set_memory_limit(8 << 20);
    for number in 0..40_000 {
        client.run_command(&["SET", &format!("record:{number}"), &generate_json_record(number)]);
        if number % 500 == 0 {
            client.server.store.train_dictionaries();
        }
    }
    serialize_snapshot(&client)
}

/// Returns `snapshot` with each dictionary ID replaced by one of the form that 0.1.0 used.
fn unmark_dictionaries(snapshot: &[u8]) -> Vec<u8> {
    let mut reader = file::SnapshotReader::from_source(snapshot).unwrap();
    let mut writer = file::SnapshotWriter::new(Vec::new(), reader.header).unwrap();
    while let Some(bytes) = reader.read_next_chunk().unwrap() {
        let mut content = chunk::verify_chunk(bytes).unwrap().to_vec();
        while let Some(offset) = memchr::memmem::find(&content, MARKED_DICTIONARY_PREFIX) {
            content[offset + 6] = 1;
        }
        writer.write_chunk(&chunk::encode_chunk(&content)).unwrap();
    }
    writer.write_trailer().unwrap()
}

fn assert_records_intact(client: &mut TestClient, numbers: impl Iterator<Item = usize>) {
    for number in numbers {
        let expected = format!("\"{}\"", generate_json_record(number).as_bytes().escape_ascii());
        assert_eq!(client.run_command(&["GET", &format!("record:{number}")]), expected);
    }
}

#[test]
fn marked_dictionaries_survive_a_restart_and_legacy_ones_are_replaced() {
    let marked_snapshot = create_snapshot_of_records();
    let client = TestClient::new();
    read_snapshot(&client.server.store, &marked_snapshot[..], drop).unwrap();
    while client.server.store.run_maintenance(true) {}
    assert!(client.server.store.codecs.get_stats().dictionary_count > 0);

    let mut client = TestClient::new();
    let store = Arc::clone(&client.server.store);
    read_snapshot(&store, &unmark_dictionaries(&marked_snapshot)[..], |_| _ = store.train_dictionaries())
        .unwrap();
    assert_ne!(store.codecs.find_collectable_dictionaries(), 0);
    while store.run_maintenance(true) {}
    let snapshot = serialize_snapshot(&client);
    assert_eq!(
        count_dictionaries(&snapshot),
        memchr::memmem::find_iter(&snapshot, MARKED_DICTIONARY_PREFIX).count()
    );
    assert!(
        snapshot.len() < marked_snapshot.len() * 11 / 10,
        "values must be re-encoded with a new dictionary"
    );
    assert_records_intact(&mut client, (0..40_000).step_by(97));
}

#[test]
fn a_legacy_dictionary_leaves_later_snapshots_even_if_its_values_are_on_disk() {
    let directory = TempDir::new().unwrap();
    // Without compression, values move to disk in the frames that they were loaded with.
    let mut client = TestClient::with_settings(&[
        ("disk-path", directory.path().to_str().unwrap()),
        ("disk-size", "64mb"),
        ("compression", "none"),
    ]);
    let store = Arc::clone(&client.server.store);
    read_snapshot(&store, VERSION_1_SNAPSHOT, drop).unwrap();
    for number in (0..40_000).step_by(2000) {
        let mut guard = store.lock_worker_context(0);
        let key = format!("record:{number}");
        let hashed_key = guard.hash_key(0, key.as_bytes());
        force_demote_value(&mut guard, hashed_key);
    }
    assert!(count_dictionaries(&serialize_snapshot(&client)) > 0);
    while store.run_maintenance(true) {}
    assert_eq!(count_dictionaries(&serialize_snapshot(&client)), 0);
    assert_eq!(store.disk_tier().unwrap().get_stats().value_count, 20);
    assert_records_intact(&mut client, (0..40_000).step_by(1000));
}

#[test]
fn a_reused_disk_buffer_does_not_write_a_deleted_value_again() {
    let directory = TempDir::new().unwrap();
    let mut client = TestClient::with_settings(&[
        ("disk-path", directory.path().to_str().unwrap()),
        ("disk-size", "64mb"),
        ("compression", "none"),
    ]);
    let store = Arc::clone(&client.server.store);
    for (key, value) in [("deleted", "secret".repeat(500)), ("kept", "x".repeat(100))] {
        client.run_command(&["SET", key, &value]);
        let mut guard = store.lock_worker_context(0);
        let hashed_key = guard.hash_key(0, key.as_bytes());
        force_demote_value(&mut guard, hashed_key);
        drop(guard);
        client.run_command(&["DEL", "deleted"]);
    }
    let file_bytes = fs::read(directory.path().join("larder-tier.data")).unwrap();
    let offset = memchr::memmem::find(&file_bytes, b"kept").unwrap();
    assert!(memchr::memmem::find(&file_bytes[offset..offset + 4000], b"secret").is_none());
}
