//! Reads from the disk tier stay within the memory limit and their quota.

use super::*;

/// Starts a server with a 16 MiB limit, and demotes keys `0` to `39`, each with 1 MiB written by `command`.
fn start_with_large_disk_values(directory: &TempDir, command: &str) -> TestClient {
    let mut client = start_server(directory, &[("disk-size", "128mb")]);
    for key_index in 0..40 {
        let key = key_index.to_string();
        client.run_command(&[command.as_bytes(), key.as_bytes(), &generate_random_bytes(key_index, MIB)]);
        let store = &mut client.server.store.lock_worker_context(0);
        let hashed_key = store.hash_key(0, key.as_bytes());
        force_demote_value(store, hashed_key);
    }
    assert_eq!(get_tier_stats(&client).value_count, 40);
    client
}

#[test]
fn command_that_loads_more_than_memory_limit_is_rejected() {
    for (write_command, read_command) in [("SET", "MGET"), ("SADD", "SINTER")] {
        let directory = TempDir::new().unwrap();
        let mut client = start_with_large_disk_values(&directory, write_command);
        let arguments: Vec<String> =
            [read_command.into()].into_iter().chain((0..40).map(|key_index| key_index.to_string())).collect();
        assert!(client.run_command(&arguments).starts_with("OOM values on disk are too large"));
        let reply = client.run_command(&arguments[..3]);
        assert!(reply.starts_with('['), "{read_command}: {reply:.100}");
        assert_eq!(
            (
                client.server.store.get_database_stats(0).key_count,
                get_tier_stats(&client).synchronous_read_count
            ),
            (40, 0)
        );
    }
}

#[test]
fn transaction_loads_more_than_memory_limit_sequentially() {
    let directory = TempDir::new().unwrap();
    let mut client = start_with_large_disk_values(&directory, "RPUSH");
    client.assert_transcript("MULTI -> OK");
    for key_index in 0..40 {
        client.assert_transcript(&format!("LLEN {key_index} -> QUEUED"));
    }
    client.assert_transcript(&format!("EXEC -> {:?}", [1; 40]));
    assert!(client.server.store.budget.estimate_used_bytes() <= client.server.store.budget.limit_bytes());
}

#[test]
fn client_waits_while_read_memory_quota_is_exhausted() {
    let directory = TempDir::new().unwrap();
    let client = start_with_large_disk_values(&directory, "SET");
    let (server, tier) = (&client.server, client.server.store.disk_tier().unwrap());
    let mut other_reads = PendingReads::default();
    for key in [b"0", b"1", b"2"] {
        let store = &mut server.store.lock_worker_context(0);
        store.find_disk_location(store.hash_key(0, key)).unwrap().start_reads(&mut other_reads);
    }
    let mut reader = TestClient::connect_to(server);
    let pending_bytes = tier.get_pending_read_bytes();
    let pipeline = &mut crate::command::RequestPipeline::new(server, 0);
    pipeline.run_requests(server, &mut reader.session, &mut Default::default(), b"GETRANGE 9 0 9\r\n", MIB);
    assert!(reader.session.suspended_command.is_some() && tier.get_pending_read_bytes() == pending_bytes);
    drop(other_reads);
    assert_eq!(reader.send_bytes(b""), [b"$10\r\n", &generate_random_bytes(9, MIB)[..10], b"\r\n"].concat());
    assert_eq!(tier.get_stats().synchronous_read_count, 0);
}

#[test]
fn reads_stay_within_memory_limit_under_noeviction() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[]);
    write_keys(&mut client, 0..3000);
    client.assert_transcript("CONFIG SET maxmemory-policy noeviction -> OK");
    assert_eq!(
        count_verified_keys(&mut client, (8..500).chain(508..1000).flat_map(|key_index| [key_index; 2])),
        1968
    );
    assert!(client.server.store.budget.estimate_used_bytes() <= client.server.store.budget.limit_bytes());
}
