//! Tests of blocking commands: wake-up order, timeouts and deferral of other clients.
use std::thread;

use crate::command::testing::{TestClient, assert_transcript};
use crate::memory::MemoryCategory;

/// Returns a writer client, and one blocked client for each of `requests`.
fn create_blocked_clients<const N: usize>(requests: [&str; N]) -> (TestClient, [TestClient; N]) {
    let writer = TestClient::with_settings(&[("slowlog-log-slower-than", "-1")]);
    let waiters = requests.map(|request| {
        let mut waiter = TestClient::connect_to(&writer.server);
        waiter.assert_transcript(&format!("{request} ->"));
        waiter
    });
    (writer, waiters)
}

#[test]
fn waiters_are_served_fifo_before_next_command_of_writer() {
    let (mut writer, [mut first_waiter, mut second_waiter, mut third_client]) =
        create_blocked_clients(["BLPOP q 0", "BLPOP other q q 0", "BLPOP q 0"]);
    writer.assert_transcript("RPUSH q a b -> 2\n LLEN q ->");
    second_waiter.assert_transcript("->");
    first_waiter.assert_transcript(r#"-> ["q", "a"]"#);
    second_waiter.assert_transcript(r#"-> ["q", "b"]"#);
    third_client.assert_transcript("->");
    writer.assert_transcript("-> 0");
}

#[test]
fn writer_waits_for_chained_blocking_moves() {
    let (mut writer, [mut first_waiter, mut second_waiter]) =
        create_blocked_clients(["BRPOPLPUSH a b 0", "BRPOPLPUSH b c 0"]);
    writer.assert_transcript("RPUSH a x -> 1\n LLEN c ->");
    first_waiter.assert_transcript(r#"-> "x""#);
    writer.assert_transcript("->");
    second_waiter.assert_transcript(r#"-> "x""#);
    writer.assert_transcript("-> 1");
}

#[test]
fn wakeup_skips_disconnected_failed_and_wrong_type_waiters() {
    let (mut writer, [disconnected_client, mut failing_waiter, mut zset_waiter, mut last_waiter]) =
        create_blocked_clients(["BLPOP q 0", "BRPOPLPUSH q text 0", "BZPOPMIN q 0", "BLPOP q 0"]);
    writer.assert_transcript("SET text v -> OK\n RPUSH q a -> 1");
    drop(disconnected_client);
    failing_waiter.assert_transcript("-> WRONGTYPE...");
    zset_waiter.assert_transcript("->");
    last_waiter.assert_transcript(r#"-> ["q", "a"]"#);
    writer.assert_transcript("ZADD q 1 m -> 1");
    zset_waiter.assert_transcript(r#"-> ["q", "m", "1"]"#);
}

#[test]
fn spurious_wakeup_preserves_queue_order_and_timeout() {
    let (mut writer, [mut first_waiter, mut second_waiter]) =
        create_blocked_clients(["BLPOP q 1", "BLPOP q 1"]);
    writer
        .assert_transcript("wait 600\n MULTI -> OK\n RPUSH q a -> QUEUED\n DEL q -> QUEUED\n EXEC -> [1, 1]");
    first_waiter.assert_transcript("->");
    writer.assert_transcript("RPUSH q b -> 1");
    second_waiter.assert_transcript("->");
    first_waiter.assert_transcript(r#"-> ["q", "b"]"#);
    second_waiter.assert_transcript("wait 399\n ->\n wait 1\n -> nil");
}

#[test]
fn every_way_of_creating_key_wakes_waiter() {
    for transcript in [
        "RPUSH a x -> 1\n RENAME a q -> OK",
        "RPUSH a x -> 1\n COPY a q -> 1",
        "SELECT 1 -> OK\n RPUSH q x -> 1\n MOVE q 0 -> 1",
        "SELECT 1 -> OK\n RPUSH q x -> 1\n SWAPDB 0 1 -> OK",
        r#"EVAL "return redis.call('rpush', 'q', 'x')" 0 -> 1"#,
    ] {
        let (mut writer, [mut waiter]) = create_blocked_clients(["BLPOP q 0"]);
        writer.assert_transcript(transcript);
        waiter.assert_transcript(r#"-> ["q", "x"]"#);
        assert!(writer.server.events.listener_count.is_empty());
    }
}

#[test]
fn client_unblock_wakes_blocked_client() {
    let (mut admin, [mut first_waiter, mut second_waiter]) =
        create_blocked_clients(["BLPOP q 0", "BLPOP q 0"]);
    let blocked_bytes = admin.server.store.budget.get_charged_bytes(MemoryCategory::Other);
    admin.assert_transcript("CLIENT UNBLOCK 1 -> 0\n CLIENT UNBLOCK 2 -> 1\n CLIENT UNBLOCK 3 ERROR -> 1");
    first_waiter.assert_transcript("-> nil");
    second_waiter.assert_transcript("-> UNBLOCKED client unblocked via CLIENT UNBLOCK");
    assert!(admin.server.store.budget.get_charged_bytes(MemoryCategory::Other) < blocked_bytes);
}

#[test]
fn timeout_parsing_matches_redis() {
    assert_transcript(
        "
        BLPOP q soon      -> ERR timeout is not a float or out of range
        BLPOP q -1        -> ERR timeout is negative
        BLPOP q 1e16      -> ERR timeout is out of range
        BLPOP q 0.0001    ->
        wait 1
                          -> nil
    ",
    );
}

#[test]
fn concurrent_pops_neither_lose_nor_duplicate_elements() {
    const REQUESTS_PER_THREAD: usize = 300;
    let server = TestClient::new().server;
    let run_requests = |format_request: &dyn Fn(usize) -> String| {
        let mut client = TestClient::connect_to(&server);
        let run_to_completion = |index| {
            let mut reply = client.run_command(&format_request(index).split(' ').collect::<Vec<_>>());
            while reply.is_empty() {
                thread::yield_now();
                reply = client.run_command(&[""; 0]);
            }
            reply
        };
        (0..REQUESTS_PER_THREAD).map(run_to_completion).collect::<Vec<_>>()
    };
    let mut popped_replies: Vec<String> = thread::scope(|scope| {
        for key in ["a", "b"] {
            scope.spawn(move || run_requests(&|index| format!("RPUSH {key} {index}")));
        }
        let consumers = ["BLPOP a b 0", "BLPOP b a 0"]
            .map(|request| scope.spawn(move || run_requests(&|_| request.into())));
        consumers.into_iter().flat_map(|consumer| consumer.join().unwrap()).collect()
    });
    popped_replies.sort();
    popped_replies.dedup();
    assert_eq!(popped_replies.len(), 2 * REQUESTS_PER_THREAD);
}

#[test]
fn a_third_client_runs_only_after_the_waiter_is_served() {
    for (request, expected) in [
        ("LPOP q", "nil"),
        ("LLEN q", "0"),
        ("RPUSH q b", "1"),
        ("DEL other q", "0"),
        ("MOVE q 1", "0"),
        ("BLPOP q 0", ""),
        ("MULTI -> OK\n LPOP q -> QUEUED\n EXEC", "[nil]"),
        ("SELECT 1 -> OK\n MULTI -> OK\n SELECT 0 -> QUEUED\n LPOP q -> QUEUED\n EXEC", "[OK, nil]"),
        (r#"EVAL "return redis.call('lpop', KEYS[1])" 1 q"#, "nil"),
    ] {
        let (mut writer, [mut waiter]) = create_blocked_clients(["BLPOP q 0"]);
        let mut third_client = TestClient::connect_to(&writer.server);
        writer.assert_transcript("RPUSH q a -> 1");
        third_client.assert_transcript(&format!("GET unrelated -> nil\n {request} ->"));
        waiter.assert_transcript(r#"-> ["q", "a"]"#);
        third_client.assert_transcript(&format!("-> {expected}"));
        assert!(!writer.server.events.waiters.has_active_round());
    }
}

#[test]
fn deferred_commands_resume_in_order_even_if_one_disconnects() {
    let (mut writer, [mut first_waiter, mut second_waiter, _third_waiter]) =
        create_blocked_clients(["BZPOPMIN z 0"; 3]);
    let [mut disconnected_client, mut zadd_client, mut reader] =
        [(); 3].map(|()| TestClient::connect_to(&writer.server));
    writer.assert_transcript("ZADD z 1 a -> 1");
    disconnected_client.assert_transcript("ZPOPMIN z ->");
    zadd_client.assert_transcript("ZADD z 0 b ->");
    reader.assert_transcript("ZCARD z ->");
    first_waiter.assert_transcript(r#"-> ["z", "a", "1"]"#);
    drop(disconnected_client);
    reader.assert_transcript("->");
    zadd_client.assert_transcript("-> 1");
    reader.assert_transcript("->");
    second_waiter.assert_transcript(r#"-> ["z", "b", "0"]"#);
    reader.assert_transcript("-> 0");
}

#[test]
fn a_waiter_does_not_take_the_element_of_an_earlier_waiter() {
    let (mut writer, [mut first_waiter, mut second_waiter]) =
        create_blocked_clients(["BLPOP a 0", "BLPOP a b 0"]);
    writer.assert_transcript("RPUSH a x -> 1");
    TestClient::connect_to(&writer.server).assert_transcript("RPUSH b y -> 1");
    second_waiter.assert_transcript("->");
    first_waiter.assert_transcript(r#"-> ["a", "x"]"#);
    second_waiter.assert_transcript(r#"-> ["b", "y"]"#);
}

#[test]
fn a_waiter_is_served_before_the_next_command_after_swapdb() {
    let (mut writer, [mut waiter]) = create_blocked_clients(["BLPOP q 0"]);
    writer
        .assert_transcript("SELECT 1 -> OK\n RPUSH q x -> 1\n SELECT 0 -> OK\n SWAPDB 0 1 -> OK\n LLEN q ->");
    waiter.assert_transcript(r#"-> ["q", "x"]"#);
    writer.assert_transcript("-> 0");
}
