//! Tests of the disk tier through commands: demotion, prefetching and reclamation.

mod faults;
mod memory_limit;
mod restarts;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use crate::command::testing::TestClient;
use crate::memory::{KIB, MIB};
use crate::store::disk::{DiskTierStats, PendingReads};
use crate::store::{MemoryPurpose, force_demote_value, reserve_for_command};

fn start_server(directory: &TempDir, settings: &[(&str, &str)]) -> TestClient {
    let default_settings =
        [("disk-path", directory.path().to_str().unwrap()), ("disk-size", "64mb"), ("maxmemory", "16mb")];
    let client = TestClient::with_settings(&[&default_settings, settings].concat());
    client.server.snapshots.load_snapshot(None).unwrap();
    client
}

fn start_eager_server(directory: &TempDir) -> TestClient {
    start_server(directory, &[("disk-eager", "yes")])
}

fn get_tier_path(directory: &TempDir) -> PathBuf {
    directory.path().join("larder-tier.data")
}

fn get_tier_stats(client: &TestClient) -> DiskTierStats {
    client.server.store.disk_tier().unwrap().get_stats()
}

fn is_on_disk(client: &TestClient, key_index: usize) -> bool {
    let store = &mut client.server.store.lock_worker_context(0);
    store.find_disk_location(store.hash_key(0, key_index.to_string().as_bytes())).is_some()
}

/// Returns `length_bytes` bytes of incompressible data.
fn generate_random_bytes(seed: usize, length_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; length_bytes];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

fn generate_value(key_index: usize) -> Vec<u8> {
    generate_random_bytes(key_index, if key_index % 500 == 7 { 300 * KIB } else { 8 * KIB })
}

/// Writes the keys named by `key_indexes`, and runs disk block reclamation after each.
fn write_keys(client: &mut TestClient, key_indexes: impl Iterator<Item = usize>) {
    let store = Arc::clone(&client.server.store);
    for key_index in key_indexes {
        let mut guard = store.lock_worker_context(0);
        let value = generate_value(key_index);
        reserve_for_command(&mut guard, value.len(), MemoryPurpose::Write).unwrap();
        guard
            .set_string(
                guard.hash_key(0, key_index.to_string().as_bytes()),
                &value,
                crate::store::ExpiryUpdate::Never,
            )
            .unwrap();
        drop(guard);
        store.reclaim_disk_blocks(Duration::ZERO);
        assert!(store.budget.estimate_used_bytes() <= store.budget.limit_bytes());
    }
}

/// Returns how many of the keys named by `key_indexes` exist. Panics if one has an incorrect value.
fn count_verified_keys(client: &mut TestClient, key_indexes: impl Iterator<Item = usize>) -> usize {
    let is_present = |&key_index: &usize| {
        let reply = client.send_bytes(format!("GET {key_index}\r\n").as_bytes());
        let value = generate_value(key_index);
        let is_hit = reply == [format!("${}\r\n", value.len()).as_bytes(), &value, b"\r\n"].concat();
        assert!(is_hit || reply == b"$-1\r\n", "key {key_index} has an incorrect value");
        is_hit
    };
    key_indexes.filter(is_present).count()
}

#[test]
fn cold_values_are_demoted_except_small_ones() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[]);
    client.assert_transcript("SET small 1 -> OK");
    write_keys(&mut client, 0..5000);
    assert_eq!(count_verified_keys(&mut client, 0..5000), 5000);
    client.assert_transcript(r#"GET small -> "1""#);
    let stats = get_tier_stats(&client);
    assert!(stats.value_count > 3000 && stats.read_count > 3000, "{stats:?}");
    assert!(
        stats.promotion_count < 50 && stats.synchronous_read_count == 0 && stats.bytes_rewritten == 0,
        "{stats:?}"
    );
    assert_eq!(fs::metadata(get_tier_path(&directory)).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(client.run_command(&["INFO", "disk"]).contains(&format!("disk_keys:{}", stats.value_count)));
}

#[test]
fn second_recent_read_promotes_value() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[]);
    write_keys(&mut client, 0..3000);
    assert_eq!(count_verified_keys(&mut client, [5; 10].into_iter()), 10);
    assert_eq!((get_tier_stats(&client).read_count, get_tier_stats(&client).promotion_count), (2, 1));
}

#[test]
fn commands_that_need_no_value_do_not_read_disk() {
    let directory = TempDir::new().unwrap();
    let mut client = start_eager_server(&directory);
    client.assert_transcript(
        r#"MSET a 1 b 22 c 3 d 4 -> OK
           RPUSH list x          -> 1
           EXISTS a b c d list   -> 5
           TYPE list             -> list
           GET list              -> WRONGTYPE...
           STRLEN b              -> 2
           PEXPIRE a 100         -> 1
           PTTL a                -> 100
           SCAN 0 MATCH b COUNT 100 -> ["0", ["b"]]
           SET c new NX          -> nil
           SET c new             -> OK
           DEL d list            -> 2
           wait 100
           GET a                 -> nil
           DBSIZE                -> 2"#,
    );
    // The one read is for the GET of the wrong type.
    assert_eq!((get_tier_stats(&client).demotion_count, get_tier_stats(&client).read_count), (5, 1));
}

#[test]
fn commands_pipelines_transactions_and_scripts_wait_for_the_disk_without_a_lock() {
    let directory = TempDir::new().unwrap();
    let mut client = start_eager_server(&directory);
    for element_range in [0..45_000, 45_000..90_000] {
        let arguments =
            ["RPUSH".into(), "long".into()].into_iter().chain(element_range.map(|number| number.to_string()));
        client.run_command(&arguments.collect::<Vec<String>>());
    }
    client.assert_transcript(
        r#"MSET a 1 b 2          -> OK
           HSET h f v            -> 1
           MGET a nothing b      -> ["1", nil, "2"]
           INCR a                -> 2
           SET a 5 GET           -> "2"
           RENAME b c            -> OK
           LMOVE long long RIGHT LEFT -> "89999"
           LRANGE long 0 1       -> ["89999", "0"]
           MOVE h 1              -> 1
           MULTI                 -> OK
           APPEND c x            -> QUEUED
           SELECT 1              -> QUEUED
           HGET h f              -> QUEUED
           SELECT 0              -> QUEUED
           EXEC                  -> [2, OK, "v", OK]
           EVAL "return redis.call('GET', KEYS[1])" 1 c -> "2x""#,
    );
    assert_eq!(
        client.send_bytes(b"GET a\r\nSET a 6\r\nGET a\r\nPING\r\nGET c\r\n"),
        b"$1\r\n5\r\n+OK\r\n$1\r\n6\r\n+PONG\r\n$2\r\n2x\r\n"
    );
    assert!(
        get_tier_stats(&client).read_count > 10 && get_tier_stats(&client).synchronous_read_count == 0,
        "{:?}",
        get_tier_stats(&client)
    );
    client.assert_transcript(
        r#"EXISTS a -> 1
                    EVAL "return redis.call('GET', 'a')" 0 -> "6""#,
    );
}

#[test]
fn pipeline_reads_start_concurrently() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[]);
    write_keys(&mut client, 0..3000);
    let requests: String = (10..30).map(|key_index| format!("GET {key_index}\r\n")).collect();
    let server = Arc::clone(&client.server);
    let initial_read_count = get_tier_stats(&client).read_count;
    let pipeline = &mut crate::command::RequestPipeline::new(&server, 0);
    pipeline.run_requests(&server, &mut client.session, &mut Default::default(), requests.as_bytes(), MIB);
    // The pipeline is never resumed, but every value is read.
    while get_tier_stats(&client).read_count < initial_read_count + 20 {
        assert!(server.store.disk_tier().unwrap().get_pending_read_bytes() > 0);
        std::thread::yield_now();
    }
    client.session.suspended_command = None;
}

#[test]
fn full_tier_evicts_oldest_values_and_stays_within_size() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[("disk-size", "16mb")]);
    write_keys(&mut client, 0..6000);
    assert!(fs::metadata(get_tier_path(&directory)).unwrap().len() <= 16 * MIB as u64);
    let key_count = client.server.store.get_database_stats(0).key_count;
    let stats = get_tier_stats(&client);
    assert_eq!(key_count + stats.eviction_count, 6000);
    // Ghost queue false positives keep a few new keys in memory, so only demoted keys are evicted in order:
    // every key after the oldest one on disk must exist.
    let oldest_index = (0..6000).find(|&key_index| is_on_disk(&client, key_index)).unwrap();
    assert_eq!(count_verified_keys(&mut client, oldest_index..6000), 6000 - oldest_index);
    // A tier this small keeps four blocks free and reclaims two at a time, so up to half may be unused.
    assert!(oldest_index > 2000 && stats.value_count > 800, "{oldest_index} {stats:?}");
    assert_eq!(get_tier_stats(&client).bytes_rewritten, 0);
}

#[test]
fn dead_space_is_reclaimed_before_a_key_is_evicted() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[("disk-size", "32mb")]);
    // 1/16 of the writes insert a new key, and the others overwrite existing keys.
    write_keys(
        &mut client,
        (0..12_000)
            .map(|write_index| if write_index % 16 == 0 { write_index + 2000 } else { write_index % 2000 }),
    );
    assert_eq!(count_verified_keys(&mut client, (2000..14_000).step_by(16)), 750);
    let stats = get_tier_stats(&client);
    assert!(
        stats.eviction_count == 0 && (1..stats.bytes_written / 3).contains(&stats.bytes_rewritten),
        "{stats:?}"
    );
}

#[test]
fn hash_with_field_ttls_is_not_demoted_and_expires_in_memory() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[]);
    client.assert_transcript(
        "HSET h a 1 b 2             -> 2
         HPEXPIRE h 100 FIELDS 1 a  -> [1]",
    );
    write_keys(&mut client, 0..4000);
    client.assert_transcript(
        r#"HLEN h    -> 2
           wait 100
           HGETALL h -> ["b", "2"]"#,
    );
    assert_eq!(
        (get_tier_stats(&client).read_count, client.server.store.get_operation_stats().evicted_key_count),
        (0, 0)
    );
}

#[test]
fn non_demotable_values_do_not_evict_stubs() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[("maxmemory-policy", "allkeys-lru")]);
    write_keys(&mut client, 0..3000);
    for key_index in 0..1000 {
        let key = format!("hash:{key_index}");
        client.run_command(&[b"HSET", key.as_bytes(), b"field", &generate_random_bytes(key_index, 30 * KIB)]);
        client.assert_transcript(&format!("HEXPIRE {key} 100 FIELDS 1 field -> [1]"));
    }
    for key_index in 0..20 {
        assert_eq!(
            client.run_command(&[
                b"SET",
                format!("huge:{key_index}").as_bytes(),
                &generate_random_bytes(key_index, 2 * MIB)
            ]),
            "OK"
        );
    }
    assert!(client.server.store.get_operation_stats().evicted_key_count > 450);
    assert_eq!(count_verified_keys(&mut client, 0..3000), 3000);
}

#[test]
fn write_amplification_is_bounded_with_non_evictable_values() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[("disk-size", "16mb"), ("maxmemory-policy", "volatile-lru")]);
    let write_with_ttl = |client: &mut TestClient, key_indexes| {
        for key_index in key_indexes {
            client.run_command(&[
                b"SET",
                format!("{key_index}").as_bytes(),
                &generate_random_bytes(key_index, 100 * KIB),
                b"EX",
                b"100",
            ]);
            client.server.store.reclaim_disk_blocks(Duration::ZERO);
        }
    };
    write_with_ttl(&mut client, 0..300);
    let persistent_keys: Vec<_> = (0..300).filter(|&key_index| is_on_disk(&client, key_index)).collect();
    for key_index in &persistent_keys {
        client.assert_transcript(&format!("PERSIST {key_index} -> 1"));
    }
    write_with_ttl(&mut client, 300..600);
    let stats = get_tier_stats(&client);
    assert!((1..=stats.bytes_written * 2 / 3).contains(&stats.bytes_rewritten), "{stats:?}");
    assert!(
        persistent_keys.len() > 50 && persistent_keys.iter().all(|&key_index| is_on_disk(&client, key_index))
    );
}
