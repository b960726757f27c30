use crate::command::testing::{TestClient, assert_transcript};
use crate::memory::MIB;

/// Returns a client of a server whose stream `s` has the IDs `1-0` to `entry_count-0`, and the unread group `g`.
fn create_stream(entry_count: usize) -> TestClient {
    let mut client = TestClient::new();
    for number in 1..=entry_count {
        client.run_command(&["XADD", "s", &number.to_string(), "f", "v"]);
    }
    client.assert_transcript("XGROUP CREATE s g 0 MKSTREAM -> OK");
    client
}

#[test]
fn xadd_generates_increasing_ids() {
    let mut client = TestClient::new();
    client.assert_transcript(
        r#"
        XADD s NOMKSTREAM * f v      -> nil
        XADD s 0-0 f v               -> ERR The ID specified in XADD must be greater than 0-0
        XADD s * f v odd             -> ERR wrong number of arguments for 'xadd' command
        EXISTS s                     -> 0
        XADD s 0-* f v               -> "0-1"
        XADD s 5 a 1 b 2             -> "5-0"
        XADD s 5-* f v               -> "5-1"
        XADD s 4-* f v               -> ERR The ID specified in XADD is equal or smaller...
        XADD s * f v                 -> "1800000000000-0"
        XADD s * f v                 -> "1800000000000-1"
        XRANGE s (0-1 5 COUNT 1      -> [["5-0", ["a", "1", "b", "2"]]]
        XREVRANGE s 5 - COUNT 1      -> [["5-1", ["f", "v"]]]
        XSETID s 18446744073709551615-18446744073709551615 -> OK
        XADD s * f v                 -> ERR The stream has exhausted the last possible ID...
    "#,
    );
}

#[test]
fn emptied_stream_keeps_its_key_and_last_id() {
    assert_transcript(
        r#"
        XADD s MAXLEN 0 7 f v  -> "7-0"
        XLEN s                 -> 0
        TYPE s                 -> stream
        OBJECT ENCODING s      -> "stream"
        SCAN 0 TYPE stream     -> ["0", ["s"]]
        MEMORY USAGE s         -> 36
        GET s                  -> WRONGTYPE...
        COPY s copy            -> 1
        RENAME copy renamed    -> OK
        XADD renamed 7 f v     -> ERR The ID specified in XADD is equal or smaller...
    "#,
    );
}

#[test]
fn copy_has_its_own_entries_and_groups() {
    create_stream(2).assert_transcript(
        r#"
        COPY s copy                                  -> 1
        XREADGROUP GROUP g c COUNT 1 STREAMS copy >  -> [["copy", [["1-0", ["f", "v"]]]]]
        XDEL copy 2                                  -> 1
        XPENDING s g                                 -> [0, nil, nil, nil]
        XLEN s                                       -> 2
    "#,
    );
}

#[test]
fn approximate_trim_removes_whole_batches() {
    create_stream(1000).assert_transcript(
        "
        XTRIM s MAXLEN ~ 555                     -> 400
        XTRIM s MINID ~ 560                      -> 100
        XTRIM s MAXLEN ~ 0 LIMIT 150             -> 100
        XTRIM s MAXLEN 390                       -> 10
        XTRIM s MAXLEN ~ 250                     -> 90
        CONFIG SET stream-node-max-entries 10    -> OK
        XTRIM s MAXLEN ~ 255                     -> 40
        XTRIM s MAXLEN 1 LIMIT 1                 -> ERR syntax error, LIMIT cannot be used without the special ~ option
        XTRIM s MAXLEN ~ 0                       -> 260
    ",
    );
}

#[test]
fn reference_policy_decides_what_happens_to_pending_entries() {
    let mut client = create_stream(6);
    client.run_command(&["XREADGROUP", "GROUP", "g", "c", "COUNT", "5", "STREAMS", "s", ">"]);
    client.assert_transcript(
        r#"
        XACK s g 2 9                          -> 1
        XTRIM s MAXLEN 0 ACKED                -> 1
        XDELEX s ACKED IDS 3 1 2 6            -> [2, -1, 2]
        XDELEX s DELREF IDS 1 1               -> [1]
        XDELEX s IDS 1 3                      -> [1]
        XACKDEL s g ACKED IDS 2 4 6           -> [1, -1]
        XPENDING s g                          -> [2, "3-0", "5-0", [["c", "2"]]]
        XREADGROUP GROUP g c STREAMS s 0      -> [["s", [["3-0", nil], ["5-0", ["f", "v"]]]]]
        XAUTOCLAIM s g other 0 - JUSTID       -> ["0-0", ["5-0"], ["3-0"]]
    "#,
    );
}

#[test]
fn claims_depend_on_idle_time_and_count_deliveries() {
    create_stream(3).assert_transcript(
        r#"
        XREADGROUP GROUP g a COUNT 2 STREAMS s >   -> [["s", [["1-0", ["f", "v"]], ["2-0", ["f", "v"]]]]]
        wait 50
        XCLAIM s g b 51 1                          -> []
        XCLAIM s g b 50 1 1 3                      -> [["1-0", ["f", "v"]]]
        wait 5
        XPENDING s g - + 9                         -> [["1-0", "b", 5, 2], ["2-0", "a", 55, 1]]
        XPENDING s g IDLE 6 - + 9                  -> [["2-0", "a", 55, 1]]
        XINFO CONSUMERS s g -> [["name", "a", "pending", 1, "idle", 55, "inactive", 55], ["name", "b", "pending", 1, "idle", 5, "inactive", 5]]
        XREADGROUP GROUP g b CLAIM 9 STREAMS s >   -> [["s", [["2-0", ["f", "v"], 55, 1], ["3-0", ["f", "v"], 0, 0]]]]
        XNACK s g SILENT IDS 2 3 1                 -> 2
        XPENDING s g 3 3 1                         -> [["3-0", "", -1, 0]]
        XREADGROUP GROUP g a COUNT 1 CLAIM 99 STREAMS s > -> [["s", [["3-0", ["f", "v"], 1800000000055, 0]]]]
        XGROUP DELCONSUMER s g b                   -> 1
        XPENDING s g                               -> [2, "1-0", "3-0", [["a", "1"]]]
    "#,
    );
}

#[test]
fn lag_is_unknown_while_a_deleted_entry_is_ahead() {
    let mut client = create_stream(4);
    let mut assert_progress = |command: &str, expected: &str| {
        client.run_command(&command.split(' ').collect::<Vec<_>>());
        let reply = client.run_command(&["XINFO", "GROUPS", "s"]);
        assert!(reply.ends_with(expected), "{command}: {reply}");
    };
    assert_progress("XREADGROUP GROUP g c COUNT 1 STREAMS s >", r#""entries-read", 1, "lag", 3]]"#);
    assert_progress("XDEL s 3", r#""entries-read", 1, "lag", nil]]"#);
    assert_progress("XREADGROUP GROUP g c COUNT 1 STREAMS s >", r#""entries-read", nil, "lag", nil]]"#);
    assert_progress("XREADGROUP GROUP g c STREAMS s >", r#""entries-read", 4, "lag", 0]]"#);
}

#[test]
fn repeated_key_sees_the_effect_of_its_first_read() {
    create_stream(2).assert_transcript(
        r#"XREADGROUP GROUP g c COUNT 1 STREAMS s s s > > > -> [["s", [["1-0", ["f", "v"]]]], ["s", [["2-0", ["f", "v"]]]]]"#,
    );
}

#[test]
fn repeated_key_creates_its_consumer_once() {
    let mut client = create_stream(0);
    let mut listener = TestClient::connect_to(&client.server);
    listener.run_command(&["SUBSCRIBE", "__keyspace@0__:s"]);
    client.assert_transcript(
        "CONFIG SET notify-keyspace-events Kt -> OK
         XREADGROUP GROUP g c STREAMS s s > > -> nil",
    );
    listener.assert_transcript(r#"-> ["message", "__keyspace@0__:s", "xgroup-createconsumer"]"#);
}

#[test]
fn idempotent_xadd_returns_the_first_id_until_it_expires() {
    assert_transcript(
        r#"
        XADD s IDMP p one * f v          -> "1800000000000-0"
        XADD s IDMP p one * f other      -> "1800000000000-0"
        XADD s IDMPAUTO q * a 1 b 2      -> "1800000000000-1"
        XADD s IDMPAUTO q * b 2 a 1      -> "1800000000000-1"
        XADD s IDMP p two 9 f v          -> ERR syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs
        wait 100000
        XADD s IDMP p one * f v          -> "1800000100000-0"
        XCFGSET s IDMP-MAXSIZE 1         -> OK
        XADD s IDMP p one * f v          -> "1800000100000-1"
        XADD s IDMP p two * f v          -> "1800000100000-2"
        XADD s IDMP p one * f v          -> "1800000100000-3"
    "#,
    );
}

#[test]
fn blocked_readers_all_get_an_entry_and_one_consumer_does() {
    let mut writer = create_stream(0);
    let [mut first_consumer, mut reader, mut second_consumer] =
        [(); 3].map(|()| TestClient::connect_to(&writer.server));
    first_consumer.assert_transcript("XREADGROUP GROUP g first BLOCK 0 STREAMS s > ->");
    reader.assert_transcript("XREAD BLOCK 0 STREAMS other s $ $ ->");
    second_consumer.assert_transcript("XREADGROUP GROUP g second BLOCK 10 STREAMS s > ->");
    writer.assert_transcript(r#"XADD s 1 f v -> "1-0""#);
    first_consumer.assert_transcript(r#"-> [["s", [["1-0", ["f", "v"]]]]]"#);
    reader.assert_transcript(r#"-> [["s", [["1-0", ["f", "v"]]]]]"#);
    second_consumer.assert_transcript("-> \n wait 10 \n -> nil");
}

#[test]
fn blocked_consumer_fails_when_its_group_is_gone() {
    for (command, expected) in [
        ("DEL s -> 1", "NOGROUP"),
        ("FLUSHALL -> OK", "NOGROUP"),
        ("XGROUP DESTROY s g -> 1", "NOGROUP"),
        ("SET s text -> OK", "WRONGTYPE"),
    ] {
        let mut writer = create_stream(0);
        let [mut consumer, mut reader] = [(); 2].map(|()| TestClient::connect_to(&writer.server));
        consumer.assert_transcript("XREADGROUP GROUP g c BLOCK 0 STREAMS s > ->");
        reader.assert_transcript("XREAD BLOCK 0 STREAMS s $ ->");
        writer.assert_transcript(command);
        consumer.assert_transcript(&format!("-> {expected}..."));
        reader.assert_transcript("->");
    }
}

#[test]
fn blocked_claim_wakes_when_an_entry_is_idle_or_released() {
    let mut owner = create_stream(1);
    let mut consumer = TestClient::connect_to(&owner.server);
    owner.assert_transcript("XREADGROUP GROUP g owner STREAMS s > -> [[...");
    consumer.assert_transcript(
        r#"
        XREADGROUP GROUP g c BLOCK 0 CLAIM 500 STREAMS s > ->
        wait 499
        ->
        wait 1
        -> [["s", [["1-0", ["f", "v"], 500, 1]]]]
        XREADGROUP GROUP g c BLOCK 0 CLAIM 500 STREAMS s > ->
    "#,
    );
    owner.assert_transcript("XNACK s g FAIL IDS 1 1 -> 1");
    consumer.assert_transcript(r#"-> [["s", [["1-0", ["f", "v"], 1800000000500, 2]]]]"#);
}

#[test]
fn only_a_change_of_entries_aborts_a_watching_transaction() {
    let mut writer = create_stream(1);
    let mut watcher = TestClient::connect_to(&writer.server);
    watcher.assert_transcript("WATCH s -> OK");
    writer.assert_transcript("XREADGROUP GROUP g c STREAMS s > -> [[... \n XACK s g 1 -> 1");
    watcher.assert_transcript("MULTI -> OK \n EXEC -> [] \n WATCH s -> OK");
    writer.assert_transcript("XDEL s 1 -> 1");
    watcher.assert_transcript("MULTI -> OK \n EXEC -> nil");
}

#[test]
fn full_server_keeps_its_stream_and_lets_consumers_drain_it() {
    let mut client = TestClient::with_settings(&[("maxmemory", "16mb"), ("compression", "none")]);
    client.assert_transcript("XGROUP CREATE s g 0 MKSTREAM -> OK");
    let value = "v".repeat(4000);
    let mut entry_count = 0;
    while !client.run_command(&["XADD", "s", "1-*", "f", &value]).starts_with("OOM") {
        entry_count += 1;
    }
    assert!((2 * MIB..16 * MIB).contains(&(entry_count * value.len())), "{entry_count} entries");
    client.assert_transcript(&format!(
        r#"
        XREADGROUP GROUP g c STREAMS s >          -> OOM...
        XPENDING s g                              -> [0, nil, nil, nil]
        XLEN s                                    -> {entry_count}
        XREADGROUP GROUP g c COUNT 2 STREAMS s >  -> [["s", [["1-0", ...
        XACKDEL s g IDS 2 1-0 1-1                 -> [1, 1]
    "#
    ));
}
