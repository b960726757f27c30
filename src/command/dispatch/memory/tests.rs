//! Tests of how commands, transactions and scripts obtain memory from a full cache.

use crate::codec::CodecContext;
use crate::command::testing::TestClient;
use crate::memory::{KIB, MIB, MemoryCategory, Quota};
use crate::store::{BLOB_BLOCK_BYTES, MemoryPurpose};

const SCRATCH_ERROR: &str = "OOM temporary memory of the command is too large for 'maxmemory'.";

fn start_server(policy: &str) -> TestClient {
    TestClient::with_settings(&[("maxmemory", "32mb"), ("compression", "none"), ("maxmemory-policy", policy)])
}

/// Writes strings until one is rejected or a key is evicted.
fn fill_cache(client: &mut TestClient) {
    let value = "v".repeat(4000);
    for index in 0.. {
        if client.run_command(&["SET", &format!("fill:{index}"), &value]) != "OK"
            || count_evictions(client) > 0
        {
            return;
        }
    }
}

fn count_evictions(client: &TestClient) -> u64 {
    client.server.store.get_operation_stats().evicted_key_count
}

fn add_elements(client: &mut TestClient, command: &str, key: &str, elements: impl Iterator<Item = String>) {
    for batch in elements.collect::<Vec<_>>().chunks(1000) {
        let reply = client.run_command(&[&[command.to_owned(), key.to_owned()], batch].concat());
        assert!(reply.parse::<usize>().is_ok(), "{reply}");
    }
}

#[test]
fn command_over_its_scratch_quota_is_rejected_without_eviction() {
    let mut client = start_server("volatile-and-strings");
    client.assert_transcript("SETRANGE weight:1 9999 x -> 10000\n SETRANGE bits 5000000 x -> 5000001");
    add_elements(&mut client, "RPUSH", "list", (0..20_000).map(|_| "1".into()));
    for key in ["a", "b"] {
        add_elements(&mut client, "SADD", key, (0..60_000).map(|index| format!("{key}{index:012}")));
    }
    fill_cache(&mut client);
    for request in [
        "SORT_RO list BY weight:* ALPHA LIMIT 0 1",
        "SORT list GET weight:*",
        "SORT list BY nosort GET weight:* STORE target",
        "SUNIONSTORE target a b",
        "ZUNIONSTORE target 2 a b",
        "ZDIFFSTORE target 2 a b",
        "BITOP NOT target bits",
    ] {
        let eviction_count = count_evictions(&client);
        assert_eq!(client.run_command(&request.split(' ').collect::<Vec<_>>()), SCRATCH_ERROR, "{request}");
        // A write command first reclaims for the writes before it.
        assert!(count_evictions(&client) - eviction_count < 30, "{request}");
        assert_eq!(client.server.store.budget.get_charged_bytes(MemoryCategory::Reserved), 0);
    }
}

#[test]
fn command_within_its_scratch_quota_evicts_other_keys_than_its_operands() {
    let mut client = start_server("allkeys-lru");
    // The operands are the oldest keys, and every other key is read more often.
    client.assert_transcript("SETRANGE first 2000000 x -> 2000001\n SETRANGE second 0 y -> 1");
    let value = "v".repeat(4000);
    let budget = client.server.store.budget.clone();
    for index in (0..).take_while(|_| budget.get_available_bytes() > 2 * MIB as isize) {
        let key = format!("hot:{index}");
        client.run_command(&["SET", &key, &value]);
        client.run_command(&["TOUCH", &key, &key, &key]);
    }
    let eviction_count = count_evictions(&client);
    client.assert_transcript("BITOP OR target first second -> 2000001\n EXISTS first second target -> 3");
    let evicted_bytes = (count_evictions(&client) - eviction_count) as usize * value.len();
    let quota_bytes = budget.get_quota_bytes(Quota::CommandMemory);
    assert!((1..quota_bytes).contains(&evicted_bytes), "{evicted_bytes}");
}

#[test]
fn scratch_memory_beyond_the_quota_may_use_free_memory() {
    start_server("allkeys-lru")
        .assert_transcript("SETRANGE bits 5000000 x -> 5000001\n BITOP NOT target bits -> 5000001");
}

/// Calls `run_writes` with new key prefixes until it returns false, and checks that each call wrote all keys or none.
fn assert_all_or_nothing(mut run_writes: impl FnMut(&mut TestClient, &[String]) -> bool) {
    let mut client = start_server("noeviction");
    let mut rejection_count = 0;
    for round in 0.. {
        let keys: Vec<String> = (0..40).map(|index| format!("{round}:{index}")).collect();
        let is_applied = run_writes(&mut client, &keys);
        let key_count = client.run_command(&[&["EXISTS".to_owned()], &keys[..]].concat());
        assert_eq!(key_count, if is_applied { "40" } else { "0" }, "round {round}");
        rejection_count += usize::from(!is_applied);
        if rejection_count == 10 {
            break;
        }
    }
    let budget = &client.server.store.budget;
    assert!((24 * MIB..32 * MIB - 512 * KIB).contains(&budget.estimate_used_bytes()));
}

#[test]
fn transaction_that_grows_values_is_rejected_whole_or_completes() {
    assert_all_or_nothing(|client, keys| {
        client.assert_transcript("MULTI -> OK");
        for key in keys {
            client.run_command(&["SETRANGE", key, "12000", "x"]);
        }
        !client.run_command(&["EXEC"]).starts_with("EXECABORT")
    });
}

#[test]
fn script_is_rejected_at_its_first_write_or_completes() {
    const SCRIPT: &str = "for _, key in ipairs(KEYS) do redis.call('SET', key, string.rep('v', 12000)) end";
    assert_all_or_nothing(|client, keys| {
        let reply = client.run_command(&[&["EVAL", SCRIPT, "40"].map(str::to_owned), keys].concat());
        assert!(reply == "nil" || reply.starts_with("OOM"), "{reply}");
        reply == "nil"
    });
}

#[test]
fn script_past_the_atomic_reserve_fails_and_leaves_memory_for_reads() {
    let mut client = start_server("noeviction");
    let script = "for index = 1, 1e6 do redis.call('SETRANGE', index, 12000, 'x') end";
    assert!(client.run_command(&["EVAL", script, "0"]).starts_with("OOM"));
    client.assert_transcript("SET k v -> OOM...");
    let reply = client.run_command(&[vec!["MGET"], vec!["1"; 50]].concat());
    assert!(reply.len() > 50 * 12000, "{reply}");
}

#[test]
fn transaction_is_rejected_whole_if_its_edits_would_copy_too_much() {
    let mut client = start_server("noeviction");
    client.assert_transcript("SETRANGE k 2000000 x -> 2000001");
    let mut run_transaction = |read_request: &str, edit_request: &str| {
        client.assert_transcript("MULTI -> OK");
        for _ in 0..20 {
            client.assert_transcript(&format!("{read_request} -> QUEUED\n {edit_request} -> QUEUED"));
        }
        client.run_command(&["EXEC"])
    };
    for edit_request in ["APPEND k y", "SETRANGE k 0 y", "SETBIT k 0 1", "BITFIELD k INCRBY u8 0 1"] {
        for read_request in ["GET k", "MGET k", "GETEX k", "GETRANGE k 0 -1", "GETRANGE k 0 99999"] {
            let reply = run_transaction(read_request, edit_request);
            assert!(reply.starts_with("EXECABORT"), "{read_request}, {edit_request}: {reply:.100}");
        }
        for read_request in ["GETBIT k 0", "GETRANGE k 0 9", "GETRANGE k -10 -1"] {
            let reply = run_transaction(read_request, edit_request);
            assert!(!reply.contains("OOM"), "{read_request}, {edit_request}: {reply:.100}");
        }
    }
}

#[test]
fn script_does_not_evict_a_key_that_it_has_accessed() {
    const SCRIPT: &str = "redis.call('SET', 'first', 'v')
        for index = 1, 5000 do redis.call('SETRANGE', index, 12000, 'x') end
        return redis.call('GET', 'first')";
    let mut client = start_server("allkeys-lru");
    assert_eq!(client.run_command(&["EVAL", SCRIPT, "0"]), client.run_command(&["ECHO", "v"]));
    assert!(count_evictions(&client) > 1000);
}

#[test]
fn stream_entry_above_the_scratch_quota_evicts_like_any_write() {
    let mut client = start_server("allkeys-lru");
    fill_cache(&mut client);
    let reply = client.run_command(&["XADD", "stream", "1-1", "field", &"v".repeat(6 * MIB)]);
    assert!(reply.contains("1-1"), "{reply}");
}

#[test]
fn large_write_may_use_the_read_reserve_that_its_request_restores() {
    let mut client = start_server("volatile-lru");
    let store = client.server.store.clone();
    let value = "v".repeat(4 * MIB);
    let other_bytes = store.get_max_usable_bytes(MemoryPurpose::Temporary) as usize - 5 * MIB;
    let _charge = store.budget.charge_bytes(MemoryCategory::Other, other_bytes);
    client.assert_transcript("SETRANGE k 4000000 x -> OOM...");
    assert_eq!(client.run_command(&["SET", "k", &value]), "OK");
}

#[test]
fn bitfield_reserves_the_blocks_that_it_decompresses() {
    const BLOCK_COUNT: usize = 60;
    let mut client = TestClient::with_settings(&[("maxmemory", "32mb"), ("maxmemory-policy", "noeviction")]);
    let store = client.server.store.clone();
    client.assert_transcript("CONFIG SET compression zstd -> OK");
    assert_eq!(client.run_command(&["SET", "k", &"w".repeat(BLOCK_COUNT * BLOB_BLOCK_BYTES)]), "OK");
    let mut codec_context = CodecContext::new(store.codecs.clone());
    while store.compress_next_large_string(&mut codec_context) {}
    store.run_maintenance(true);
    assert!(store.budget.get_dataset_bytes() < 2 * MIB);
    let other_bytes = store.get_max_usable_bytes(MemoryPurpose::Write) as usize - 3 * MIB;
    let _charge = store.budget.charge_bytes(MemoryCategory::Other, other_bytes);
    let operations: String =
        (0..BLOCK_COUNT).map(|index| format!(" SET u8 {} 1", 8 * index * BLOB_BLOCK_BYTES)).collect();
    client.assert_transcript(&format!("BITFIELD k{operations} -> OOM...\n GETBIT k 1 -> 1"));
}

#[test]
fn write_and_transaction_wait_for_memory_that_other_clients_hold() {
    let value = "v".repeat(MIB);
    for (is_transaction, holder_bytes) in [(false, 5 * MIB), (true, 5 * MIB), (false, 20 * MIB)] {
        let mut client = start_server("allkeys-lru");
        let (store, events) = (client.server.store.clone(), client.server.events.clone());
        let mut request = vec!["SET", "k", &value];
        if is_transaction {
            client.assert_transcript("MULTI -> OK");
            assert_eq!(client.run_command(&request), "QUEUED");
            request = vec!["EXEC"];
        }
        let holder_charge = store.budget.charge_bytes(MemoryCategory::RemovedValues, holder_bytes);
        let other_bytes = store.get_max_usable_bytes(MemoryPurpose::Write) as usize - MIB / 2;
        let _charge = store.budget.charge_bytes(MemoryCategory::Other, other_bytes);
        assert_eq!(client.run_command(&request), "");
        drop(holder_charge);
        events.clients.disconnect_stalled_clients();
        client.assert_transcript(if is_transaction { "-> [OK]" } else { "-> OK" });
    }
}

#[test]
fn write_is_repeated_if_other_clients_have_released_the_memory_since_it_failed() {
    let client = start_server("allkeys-lru");
    let (clients, store) = (&client.server.events.clients, &client.server.store);
    let requeue_client =
        |size_bytes| clients.requeue_client(&client.session.client, store, size_bytes, MemoryPurpose::Write);
    assert_eq!(requeue_client(40 * MIB), None);
    assert_eq!(std::iter::from_fn(|| requeue_client(4 * MIB)).take(100).count(), 16);
}

#[test]
fn large_write_takes_the_memory_of_open_segments() {
    let mut client = start_server("allkeys-lru");
    fill_cache(&mut client);
    fill_cache(&mut TestClient::connect_to(&client.server));
    let store = client.server.store.clone();
    assert!(store.get_sealable_bytes() >= 512 * KIB as isize);
    let other_bytes = store.get_max_usable_bytes(MemoryPurpose::Write) as usize - 4 * MIB;
    let _charge = store.budget.charge_bytes(MemoryCategory::Other, other_bytes);
    assert_eq!(client.run_command(&["SET", "k", &"v".repeat(4 * MIB + 100 * KIB)]), "OK");
}
