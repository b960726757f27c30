use std::thread;

use crate::command::testing::{TestClient, assert_transcript};
use crate::memory::MemoryCategory;

/// Returns a client that holds a 1 s lease on `k`, and its token.
fn create_lease_owner() -> (TestClient, u64) {
    let mut owner = TestClient::new();
    let token = owner.run_command(&["GETLEASE", "k", "1000"]).parse().unwrap();
    (owner, token)
}

fn create_lease_waiter(owner: &TestClient) -> TestClient {
    let mut waiter = TestClient::connect_to(&owner.server);
    waiter.assert_transcript("GETLEASE k 1000 ->");
    waiter
}

fn read_lease_token(client: &mut TestClient) -> u64 {
    client.run_command(&[""; 0]).parse().unwrap()
}

#[test]
fn waiters_receive_value_stored_with_lease() {
    let (mut owner, token) = create_lease_owner();
    let mut waiter = create_lease_waiter(&owner);
    owner.assert_transcript(&format!(
        r#"
        SET k v LEASE 0                 -> nil
        SET other v LEASE {token}       -> nil
        SET k v EX 10 LEASE {token}     -> OK
        SET k w LEASE {token}           -> nil
        GETLEASE k 1000                 -> "v"
        TTL k                           -> 10
    "#
    ));
    waiter.assert_transcript(r#"-> "v""#);
    assert!(owner.server.events.listener_count.is_empty());
}

#[test]
fn invalidating_key_revokes_lease() {
    for invalidation in [
        "DEL k -> 0",
        "UNLINK a k -> 0",
        "GETDEL k -> nil",
        "SET k v PX 1 -> OK\n wait 1",
        "DELMATCH ? -> 0",
        "FLUSHDB -> OK",
        "SELECT 1 -> OK\n FLUSHALL -> OK",
        "SWAPDB 0 1 -> OK",
        "wait 1000",
    ] {
        let (mut owner, token) = create_lease_owner();
        let mut waiter = create_lease_waiter(&owner);
        TestClient::connect_to(&owner.server).assert_transcript(invalidation);
        owner.assert_transcript(&format!("SET k stale LEASE {token} -> nil"));
        let next_token = read_lease_token(&mut waiter);
        owner.assert_transcript(&format!(
            "SET k stale LEASE {token} -> nil\n SET k fresh LEASE {next_token} -> OK"
        ));
    }
}

#[test]
fn changes_to_other_keys_keep_lease() {
    let (mut owner, token) = create_lease_owner();
    owner.assert_transcript(&format!(
        "GET k -> nil\n DELMATCH k? -> 0\n SELECT 1 -> OK\n DEL k -> 0\n DELMATCH * -> 0\n FLUSHDB -> OK
         SWAPDB 1 2 -> OK\n SELECT 0 -> OK\n wait 999\n SET k v LEASE {token} -> OK"
    ));
}

#[test]
fn one_waiter_acquires_lease_when_owner_disconnects() {
    let (owner, token) = create_lease_owner();
    let mut first_waiter = create_lease_waiter(&owner);
    let mut second_waiter = create_lease_waiter(&owner);
    drop(owner);
    let next_token = read_lease_token(&mut first_waiter);
    second_waiter.assert_transcript("->");
    first_waiter
        .assert_transcript(&format!("SET k old LEASE {token} -> nil\n SET k new LEASE {next_token} -> OK"));
    second_waiter.assert_transcript(r#"-> "new""#);
}

#[test]
fn token_stays_valid_after_disconnect_until_reacquired() {
    let (owner, token) = create_lease_owner();
    let mut other_client = TestClient::connect_to(&owner.server);
    drop(owner);
    other_client.assert_transcript(&format!("SET k v LEASE {token} -> OK"));
}

#[test]
fn getlease_does_not_block_in_transaction_and_can_be_unblocked() {
    let (mut owner, _) = create_lease_owner();
    let mut waiter = create_lease_waiter(&owner);
    owner
        .assert_transcript("MULTI -> OK\n GETLEASE k 1000 -> QUEUED\n EXEC -> [nil]\n CLIENT UNBLOCK 2 -> 1");
    waiter.assert_transcript("-> nil");
}

#[test]
fn invalid_arguments_are_rejected() {
    assert_transcript(
        "
        GETLEASE k 0                    -> ERR invalid expire time in 'getlease' command
        GETLEASE k 9223372036854775807  -> ERR invalid expire time in 'getlease' command
        GETLEASE k soon                 -> ERR value is not an integer or out of range
        SET k v LEASE                   -> ERR syntax error
        SET k v LEASE x                 -> ERR value is not an integer or out of range
        GETEX k LEASE 1                 -> ERR syntax error
    ",
    );
}

#[test]
fn unfilled_leases_are_bounded_and_swept() {
    let mut client = TestClient::with_settings(&[("maxmemory", "16mb"), ("slowlog-log-slower-than", "-1")]);
    let server = client.server.clone();
    let initial_bytes = server.store.budget.get_charged_bytes(MemoryCategory::Other);
    for index in 0..5000 {
        client.run_command(&["GETLEASE", &index.to_string(), "1000"]);
    }
    assert!((1000..2500).contains(&server.events.leases.count_leases()));
    client.assert_transcript("wait 1000");
    server.events.remove_expired_leases(server.store.clock.get_time_ms());
    assert_eq!(server.store.budget.get_charged_bytes(MemoryCategory::Other), initial_bytes);
}

#[test]
fn concurrent_misses_grant_exactly_one_lease() {
    let server = TestClient::new().server;
    let request_lease = |_| {
        let mut client = TestClient::connect_to(&server);
        (client.run_command(&["GETLEASE", "page", "5000"]), client)
    };
    let clients: Vec<(String, TestClient)> = thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| (0..250).map(request_lease).collect::<Vec<_>>()));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let (waiters, mut owners): (Vec<_>, Vec<_>) =
        clients.into_iter().partition(|(reply, _)| reply.is_empty());
    let [(token, owner)] = &mut owners[..] else { panic!("{} clients got a reply", owners.len()) };
    owner.assert_transcript(&format!("SET page html LEASE {token} -> OK"));
    assert_eq!(waiters.len(), 999);
    waiters.into_iter().for_each(|(_, mut client)| client.assert_transcript(r#"-> "html""#));
}
