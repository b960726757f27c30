//! Tests of which keys are evicted under the default `maxmemory-policy`.

use std::time::Duration;

use tempfile::TempDir;

use super::testing::TestClient;
use crate::memory::{KIB, MIB, MemoryCategory};
use crate::persistence;
use crate::store::{MemoryPurpose, force_demote_value, reserve_for_command};

const OOM_ERROR: &str = "OOM command not allowed when used memory > 'maxmemory'.";

fn start_server(settings: &[(&str, &str)]) -> TestClient {
    TestClient::with_settings(&[&[("maxmemory", "16mb")], settings].concat())
}

fn generate_random_bytes(length_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; length_bytes];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Sets `key_count` new keys to incompressible values, with `options` after each value. Every write must succeed.
#[track_caller]
fn write_entries(client: &mut TestClient, prefix: &str, key_count: usize, value_bytes: usize, options: &str) {
    let value = generate_random_bytes(value_bytes);
    for index in 0..key_count {
        let key = format!("{prefix}:{index}");
        let mut request = vec![b"SET", key.as_bytes(), &value];
        request.extend(options.split_whitespace().map(str::as_bytes));
        assert_eq!(client.run_command(&request), "OK", "{key}");
        client.server.store.reclaim_disk_blocks(Duration::ZERO);
    }
}

/// Writes and touches 6 times `maxmemory` of entries, which evicts every previously evictable key.
#[track_caller]
fn cycle_cache(client: &mut TestClient) {
    write_touched_entries(client, 6);
}

/// Writes and touches `limit_multiple` times `maxmemory` of entries.
#[track_caller]
fn write_touched_entries(client: &mut TestClient, limit_multiple: usize) {
    let value = generate_random_bytes(12 * KIB);
    for index in 0..limit_multiple * client.server.store.budget.limit_bytes() / value.len() {
        let key = format!("page:{index}");
        assert_eq!(client.run_command(&[b"SET", key.as_bytes(), &value]), "OK", "{key}");
        client.run_command(&["TOUCH", &key]);
        // The window queue keeps up to 1/64 of `maxmemory` until newer records displace it. Incompressible
        // values bypass it, but a record that is rewritten with a near expiry time enters it in every mode.
        if index % 16 == 0 {
            client.assert_transcript(&format!("EXPIRE {key} 1 -> 1 \n PERSIST {key} -> 1"));
        }
        client.server.store.reclaim_disk_blocks(Duration::ZERO);
    }
}

/// Writes keys whose prefix, `kept:` or `evicted:`, states the expected result of eviction.
fn write_key_of_every_class(client: &mut TestClient) {
    let large_value = generate_random_bytes(40 * KIB);
    for key in ["kept:large-appended", "evicted:large"] {
        client.run_command(&[b"SET", key.as_bytes(), &large_value]);
    }
    client.run_command(&[b"RPUSH", &b"kept:large-list"[..], &large_value]);
    client.run_command(&["APPEND", "kept:compressible", &"a line of a log\n".repeat(200)]);
    let commands = "
        HSET kept:hash field value; RPUSH kept:list job; SADD kept:set member; ZADD kept:zset 1 job
        INCR kept:counter; INCRBYFLOAT kept:float 0.5; SETBIT kept:bitmap 9 1; BITFIELD kept:bitfield SET u8 0 7
        PFADD kept:hll a; PFMERGE kept:merged-hll kept:hll; INCREX kept:bounded UBOUND 5
        SET kept:initialised 0; INCR kept:initialised
        SET kept:patched abc; SETRANGE kept:patched 1 x
        APPEND kept:large-appended x; SETRANGE kept:sparse 300000 x
        INCR kept:persisted; EXPIRE kept:persisted 100; PERSIST kept:persisted
        INCR old; RENAME old kept:renamed; COPY kept:bitmap kept:copied
        SELECT 1; INCR kept:moved; MOVE kept:moved 0; SELECT 0
        SET kept:lock token NX EX 30; SET kept:numeric-lock 1 NX EX 86400
        SETNX kept:setnx token; EXPIRE kept:setnx 30
        SET kept:pexpire token NX EX 5; PEXPIRE kept:pexpire 60000
        SET kept:getex token NX EX 5; GETEX kept:getex EX 60
        SET kept:xx token NX EX 5; SET kept:xx other XX EX 60
        SET kept:keepttl token NX EX 5; SET kept:keepttl other KEEPTTL
        SET old token NX EX 30; RENAME old kept:renamed-lock
        SET evicted:string value; MSET evicted:number 5; SETEX evicted:volatile 100 value
        SETNX evicted:setnx value
        SET evicted:persisted value EX 100; PERSIST evicted:persisted
        INCR evicted:counter; EXPIRE evicted:counter 100
        HSET evicted:hash field value; EXPIRE evicted:hash 100
        INCR evicted:reset; SET evicted:reset 0
        SET evicted:former-lock token NX EX 30; SET evicted:former-lock other
        INCR evicted:replaced; SET old 2; RENAME old evicted:replaced";
    for command in commands.split([';', '\n']).filter(|command| !command.is_empty()) {
        let reply = client.run_command(&command.split_whitespace().collect::<Vec<_>>());
        assert!(!reply.starts_with("ERR"), "{command}: {reply}");
    }
}

fn list_keys(client: &mut TestClient, pattern: &str) -> Vec<String> {
    let reply = client.run_command(&["KEYS", pattern]);
    let mut keys: Vec<String> = reply.split('"').skip(1).step_by(2).map(String::from).collect();
    keys.sort();
    keys
}

/// Pushes jobs to `queue:0`, `queue:1` and so on until one is rejected, and returns the number of queues.
fn fill_with_queues(client: &mut TestClient, job_bytes: usize) -> usize {
    let job = generate_random_bytes(job_bytes);
    let is_rejected = |index: &usize| {
        client.run_command(&[b"RPUSH", format!("queue:{index}").as_bytes(), &job]) == OOM_ERROR
    };
    (0..32 * MIB / job_bytes)
        .find(is_rejected)
        .expect("a write is rejected before twice maxmemory is written")
}

#[test]
fn only_state_and_locks_survive_cache_traffic_before_and_after_a_restart() {
    for compression in ["auto", "none", "zstd"] {
        let mut client = start_server(&[("compression", compression)]);
        write_key_of_every_class(&mut client);
        let expected_keys = list_keys(&mut client, "kept:*");
        assert_eq!(expected_keys.len(), 29);
        let snapshot_bytes =
            persistence::write_snapshot(&client.server.store, Vec::new(), 0, || (), |_| true).unwrap();
        let mut restarted_client = start_server(&[("compression", compression)]);
        persistence::read_snapshot(&restarted_client.server.store, &snapshot_bytes[..], |_| ()).unwrap();
        for client in [&mut client, &mut restarted_client] {
            cycle_cache(client);
            assert_eq!(list_keys(client, "kept:*"), expected_keys, "compression {compression}");
            client.assert_transcript("KEYS evicted:* -> []");
        }
    }
}

#[test]
fn state_survives_a_full_disk_tier() {
    let directory = TempDir::new().unwrap();
    let mut client =
        start_server(&[("disk-path", directory.path().to_str().unwrap()), ("disk-size", "16mb")]);
    client.server.snapshots.load_snapshot(None).unwrap();
    write_key_of_every_class(&mut client);
    // A value reaches the disk only while it has a TTL.
    client.run_command(&[b"APPEND", &b"kept:on-disk"[..], &generate_random_bytes(4 * KIB)]);
    client.assert_transcript("EXPIRE kept:on-disk 100 -> 1");
    let mut store = client.server.store.lock_worker_context(0);
    let hashed_key = store.hash_key(0, b"kept:on-disk");
    force_demote_value(&mut store, hashed_key);
    assert!(store.find_disk_location(store.hash_key(0, b"kept:on-disk")).is_some());
    drop(store);
    client.assert_transcript("PERSIST kept:on-disk -> 1");
    let expected_keys = list_keys(&mut client, "kept:*");
    cycle_cache(&mut client);
    assert!(client.server.store.disk_tier().unwrap().get_stats().eviction_count > 0);
    assert_eq!(list_keys(&mut client, "kept:*"), expected_keys);
}

#[test]
fn entries_added_with_nx_neither_exhaust_memory_nor_displace_locks() {
    for (key_count, value_bytes, ttl_seconds) in [(17_000, 60, 3600), (9000, 1000, 5), (500, 40 * KIB, 60)] {
        let mut client = start_server(&[]);
        // Long keys fill the cache with fewer writes.
        let (prefix, options) = (format!("kkk:{}", "k".repeat(1000)), format!("NX EX {ttl_seconds}"));
        client.assert_transcript("SET lock:before token NX EX 600 -> OK");
        write_entries(&mut client, &format!("{prefix}:first"), key_count / 2, value_bytes, &options);
        client.assert_transcript("SET lock:during token NX EX 600 -> OK \n SETNX lock:setnx 1 -> 1");
        client.assert_transcript("EXPIRE lock:setnx 30 -> 1 \n EXPIRE lock:before 900 -> 1");
        write_entries(&mut client, &format!("{prefix}:second"), key_count / 2, value_bytes, &options);
        client.assert_transcript("SET lock:after token NX EX 600 -> OK");
        write_touched_entries(&mut client, 3);
        assert_eq!(list_keys(&mut client, "lock:*").len(), 4, "values of {value_bytes} bytes");
        // Tokens may take 3/8 of the 2 MiB quota, and a share of the rest for each of their key lengths.
        let retained_bytes = list_keys(&mut client, "kkk*").len() * (prefix.len() + value_bytes);
        assert!(retained_bytes < 3 * MIB / 2, "{retained_bytes} bytes in values of {value_bytes} bytes");
    }
}

/// Acquires a lock in each way that clients do, and renews or renames some. Returns the number of locks.
fn acquire_locks(client: &mut TestClient, phase: &str, token: &str) -> usize {
    let script = "if redis.call('exists', KEYS[1]) == 1 then return 0 end \
                  redis.call('set', KEYS[1], ARGV[1], 'PX', 600000) return 1";
    client.assert_transcript(&format!(
        r#"SET lock:{phase}:short {token} NX EX 5 -> OK
           SET lock:{phase}:same {token} NX EX 300 -> OK
           SET lock:{phase}:long {token} NX EX 3600 -> OK
           SET lock:{phase}:day {token} NX EX 86400 -> OK
           EVAL "{script}" 1 lock:{phase}:script {token} -> 1
           SETNX lock:{phase}:setnx {token} -> 1
           EXPIRE lock:{phase}:setnx 3600 -> 1
           SET lock:{phase}:rewritten 1 NX EX 5 -> OK
           SET lock:{phase}:rewritten {token} XX EX 3600 -> OK
           SET lock:old {token} NX EX 3600 -> OK
           RENAME lock:old lock:{phase}:renamed -> OK"#
    ));
    8
}

#[test]
fn locks_survive_nx_entries_of_any_size_and_ttl_renewal_and_import() {
    for (value_bytes, ttl_seconds) in [(1, 5), (40, 300), (100, 300), (1000, 86400)] {
        let mut client = start_server(&[("maxmemory", "20mb")]);
        let (prefix, options, token) =
            (format!("kkk:{}", "k".repeat(2000)), format!("NX EX {ttl_seconds}"), "t".repeat(40));
        let mut lock_count = acquire_locks(&mut client, "before", &token);
        for phase in ["during", "after"] {
            write_entries(&mut client, &format!("{prefix}:{phase}"), 800, value_bytes, &options);
            lock_count += acquire_locks(&mut client, phase, &token);
        }
        client.assert_transcript("EXPIRE lock:before:short 3600 -> 1 \n EXPIRE lock:before:day 86400 -> 1");
        client.assert_transcript("RENAME lock:before:long lock:moved -> OK");
        // Replication uses the same importer as snapshots.
        let snapshot_bytes =
            persistence::write_snapshot(&client.server.store, Vec::new(), 0, || (), |_| true).unwrap();
        let mut restarted_client = start_server(&[]);
        persistence::read_snapshot(&restarted_client.server.store, &snapshot_bytes[..], |_| ()).unwrap();
        for client in [&mut client, &mut restarted_client] {
            write_touched_entries(client, 3);
            assert_eq!(list_keys(client, "lock:*").len(), lock_count, "{value_bytes} bytes, {ttl_seconds} s");
            assert!(
                list_keys(client, "kkk*").len() * (prefix.len() + value_bytes)
                    < client.server.store.budget.limit_bytes() / 8
            );
        }
    }
}

#[test]
fn a_rejected_write_evicts_no_keys() {
    let mut client = start_server(&[("maxmemory", "64mb"), ("threads", "1")]);
    let job = generate_random_bytes(64 * KIB);
    for _ in 0..48 * MIB / job.len() {
        client.run_command(&[b"RPUSH", &b"queue"[..], &job]);
    }
    write_entries(&mut client, "page", 2000, 12 * KIB, "");
    let store = &client.server.store;
    let key_count = store.get_database_stats(0).key_count;
    assert!(key_count > 500);
    // These sizes either exceed the limit or would consume the read reserve.
    for size_mib in [13, 14, 15, 20] {
        assert!(
            reserve_for_command(&mut store.lock_worker_context(0), size_mib * MIB, MemoryPurpose::Write)
                .is_err(),
            "{size_mib} MiB"
        );
        assert!(store.get_database_stats(0).key_count > key_count * 9 / 10, "{size_mib} MiB");
    }
    assert!(reserve_for_command(&mut store.lock_worker_context(0), 6 * MIB, MemoryPurpose::Write).is_ok());
}

#[test]
fn snapshot_load_drops_evictable_keys_and_fails_if_protected_keys_do_not_fit() {
    let directory = TempDir::new().unwrap();
    let create_server = |memory_limit| {
        TestClient::with_settings(&[("dir", directory.path().to_str().unwrap()), ("maxmemory", memory_limit)])
    };
    let mut client = create_server("128mb");
    client.server.snapshots.load_snapshot(None).unwrap();
    let job = generate_random_bytes(64 * KIB);
    write_entries(&mut client, "before", 1500, 12 * KIB, "");
    for _ in 0..320 {
        client.run_command(&[b"RPUSH", &b"queue"[..], &job]);
    }
    write_entries(&mut client, "after", 1500, 12 * KIB, "");
    client.server.snapshots.save_on_shutdown().unwrap();
    drop(client);

    let error = create_server("16mb").server.snapshots.load_snapshot(None).unwrap_err().to_string();
    assert!(error.contains("1 keys that 'maxmemory-policy' protects do not fit in 'maxmemory'"), "{error}");

    let mut client = create_server("32mb");
    client.server.snapshots.load_snapshot(None).unwrap();
    client.assert_transcript("LLEN queue -> 320");
    assert!(client.server.store.get_database_stats(0).key_count < 1500);
}

#[test]
fn deleted_and_expired_locks_release_quota() {
    for command in ["DELMATCH held:*[0-9] -> 1000", "wait 31000", "FLUSHALL -> OK"] {
        let mut client = start_server(&[]);
        // All keys are in the same size and TTL classes, so only quota usage affects the result.
        let prefix = format!("held:{}", "k".repeat(2000));
        write_entries(&mut client, &prefix, 1000, 8, "NX EX 30");
        client.assert_transcript(&format!("SET {prefix}:old 12345678 NX EX 600 -> OK"));
        client.assert_transcript(command);
        while client.server.store.run_maintenance(true) {}
        client.assert_transcript(&format!("SET {prefix}:new 12345678 NX EX 600 -> OK"));
        cycle_cache(&mut client);
        client.assert_transcript(&format!("EXISTS {prefix}:new -> 1 \n EXISTS {prefix}:old -> 0"));
    }
}

#[test]
fn locks_that_grow_or_get_a_long_ttl_stay_within_the_quota() {
    let mut client = start_server(&[]);
    let value = generate_random_bytes(8 * KIB);
    for index in 0..3000 {
        let (grown_key, extended_key) = (format!("grown:{index}"), format!("{}:{index}", "k".repeat(1000)));
        assert_eq!(client.run_command(&["SET", &grown_key, "token", "NX", "EX", "10"]), "OK");
        assert_eq!(client.run_command(&[b"SET", grown_key.as_bytes(), &value, b"KEEPTTL"]), "OK");
        assert_eq!(client.run_command(&["SET", &extended_key, "token", "NX", "EX", "10"]), "OK");
        assert_eq!(client.run_command(&["EXPIRE", &extended_key, "86400"]), "1");
    }
    client.assert_transcript("SET lock token NX EX 600 -> OK");
    cycle_cache(&mut client);
    client.assert_transcript("EXISTS lock -> 1");
}

#[test]
fn a_lower_limit_shrinks_the_lock_quota() {
    let mut client = start_server(&[("maxmemory", "1gb"), ("threads", "1")]);
    client.assert_transcript("SET lock:before token NX EX 600 -> OK");
    write_entries(&mut client, "entry", 2500, 8 * KIB, "NX EX 60");
    client.assert_transcript("CONFIG SET maxmemory 16mb -> OK");
    while client.server.store.run_maintenance(true) {}
    cycle_cache(&mut client);
    client.assert_transcript("SET lock:after token NX EX 600 -> OK");
    cycle_cache(&mut client);
    client.assert_transcript("EXISTS lock:before lock:after -> 2");
}

#[test]
fn writes_are_rejected_while_only_protected_keys_remain() {
    for job_bytes in [2 * KIB, 100 * KIB] {
        let mut client = start_server(&[]);
        write_entries(&mut client, "page", 500, 12 * KIB, "");
        let queue_count = fill_with_queues(&mut client, job_bytes);
        assert!(queue_count * job_bytes > 11 * MIB, "{queue_count} jobs of {job_bytes} bytes");
        assert_eq!(list_keys(&mut client, "queue:*").len(), queue_count);
        // A connection charges its request, and a large write relies on that to restore the read reserve.
        // As `ClientBuffers`, this charge would look like another client's, and the write would wait for it.
        let request_charge = client.server.store.budget.charge_bytes(MemoryCategory::Other, MIB);
        assert_eq!(client.run_command(&[b"SET", &b"page"[..], &generate_random_bytes(MIB)]), OOM_ERROR);
        drop(request_charge);
        client.assert_transcript("LLEN queue:0 -> 1 \n LPOP queue:0 -> \"... \n DEL queue:1 -> 1");

        // A TTL ends the protection immediately.
        for index in (2..queue_count).step_by(4) {
            client.assert_transcript(&format!("EXPIRE queue:{index} 1000 -> 1"));
        }
        cycle_cache(&mut client);
        let stats = client.server.store.get_database_stats(0);
        assert!((stats.expiring_key_count as usize) < queue_count / 8, "{stats:?}");
        for index in (2..queue_count).filter(|index| index % 4 != 2) {
            client.assert_transcript(&format!("EXISTS queue:{index} -> 1"));
        }
    }
}

#[test]
fn a_change_of_policy_applies_to_keys_that_were_protected() {
    for (policy, expected_count) in [("allkeys-lrm", 0), ("volatile-lrm", 2)] {
        let mut client = start_server(&[]);
        client.assert_transcript("INCR counter -> 1 \n RPUSH queue job -> 1");
        write_entries(&mut client, "before", 3000, 12 * KIB, "EX 100");
        client.assert_transcript("EXISTS counter queue -> 2");
        client.assert_transcript(&format!("CONFIG SET maxmemory-policy {policy} -> OK"));
        write_entries(&mut client, "after", 3000, 12 * KIB, "EX 100");
        client.assert_transcript(&format!("EXISTS counter queue -> {expected_count}"));
    }
}

/// Symfony's RedisTagAwareAdapter requires `noeviction` or the prefix `volatile-` in this field.
#[test]
fn info_reports_a_volatile_policy() {
    assert!(
        TestClient::new().run_command(&["INFO", "Memory"]).contains("maxmemory_policy:volatile-and-strings")
    );
}
