use crate::command::testing::{TestClient, assert_transcript};
use crate::memory::{KIB, MIB, MemoryCategory};

fn create_client_pair(settings: &[(&str, &str)]) -> (TestClient, TestClient) {
    let first_client = TestClient::with_settings(settings);
    let second_client = TestClient::connect_to(&first_client.server);
    (first_client, second_client)
}

#[test]
fn publish_delivers_to_channels_and_patterns_but_not_shard_channels() {
    let (mut reader, mut writer) = create_client_pair(&[]);
    reader.assert_transcript(
        r#"
        SUBSCRIBE news news  -> ["subscribe", "news", 1] ["subscribe", "news", 1]
        PSUBSCRIBE n*        -> ["psubscribe", "n*", 2]
        SSUBSCRIBE news      -> ["ssubscribe", "news", 1]
    "#,
    );
    writer.assert_transcript(
        r#"
        PUBLISH news a              -> 2
        SPUBLISH news b             -> 1
        PUBLISH sport c             -> 0
        PUBSUB CHANNELS             -> ["news"]
        PUBSUB SHARDCHANNELS s*     -> []
        PUBSUB NUMSUB news sport    -> ["news", 1, "sport", 0]
        PUBSUB NUMPAT               -> 1
    "#,
    );
    reader.assert_transcript(
        r#"-> ["message", "news", "a"] ["pmessage", "n*", "news", "a"] ["smessage", "news", "b"]"#,
    );
    drop(reader);
    writer.assert_transcript("PUBLISH news a -> 0\n PUBSUB NUMPAT -> 0\n PUBSUB SHARDCHANNELS -> []");
}

#[test]
fn resp2_subscriber_is_restricted_to_subscription_commands() {
    assert_transcript(
        r#"
        UNSUBSCRIBE     -> ["unsubscribe", nil, 0]
        SUBSCRIBE a b   -> ["subscribe", "a", 1] ["subscribe", "b", 2]
        PING            -> ["pong", ""]
        GET k           -> ERR Can't execute 'get': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context
        UNSUBSCRIBE     -> ["unsubscribe", "a", 1] ["unsubscribe", "b", 0]
        PING            -> PONG
        SSUBSCRIBE a    -> ["ssubscribe", "a", 1]
        RESET           -> RESET
        SPUBLISH a m    -> 0
    "#,
    );
}

#[test]
fn a_resp3_subscriber_gets_its_own_message_between_replies() {
    let mut client = TestClient::new();
    client.assert_transcript(
        r#"HELLO 3 -> {...
        SUBSCRIBE a -> push["subscribe", "a", 1]"#,
    );
    let expected = b":1\r\n>3\r\n$7\r\nmessage\r\n$1\r\na\r\n$1\r\nm\r\n+PONG\r\n";
    assert_eq!(client.send_bytes(b"PUBLISH a m\r\nPING\r\n"), expected);
}

#[test]
fn subscriptions_are_charged_and_a_large_message_only_once() {
    let mut writer = TestClient::with_settings(&[("slowlog-log-slower-than", "-1")]);
    let budget = writer.server.store.budget.clone();
    let initial_bytes = budget.get_charged_bytes(MemoryCategory::Other);
    let mut readers: Vec<_> = (0..50).map(|_| TestClient::connect_to(&writer.server)).collect();
    readers.iter_mut().for_each(|reader| _ = reader.run_command(&["SUBSCRIBE", &"c".repeat(100)]));
    assert!(budget.get_charged_bytes(MemoryCategory::Other) > initial_bytes + 50 * 100);

    let message = "m".repeat(MIB);
    assert_eq!(writer.run_command(&["PUBLISH", &"c".repeat(100), &message]), "50");
    assert!(budget.get_charged_bytes(MemoryCategory::ClientBuffers) < MIB + 200 * KIB);
    assert!(
        readers
            .iter_mut()
            .all(|reader| reader.send_bytes(b"").ends_with(format!("{message}\r\n").as_bytes()))
    );
    drop(readers);
    assert_eq!(budget.get_charged_bytes(MemoryCategory::Other), initial_bytes);
}

#[test]
fn slow_subscriber_of_keyspace_events_is_disconnected_within_maxmemory() {
    let (mut reader, mut writer) = create_client_pair(&[
        ("maxmemory", "16mb"),
        ("compression", "none"),
        ("notify-keyspace-events", "Eg"),
    ]);
    reader.run_command(&["SUBSCRIBE", "__keyevent@0__:del"]);
    let text = "x".repeat(8000);
    let budget = writer.server.store.budget.clone();
    for index in 0..2500 {
        writer.run_command(&["SET", &index.to_string(), &text]);
    }
    for _ in 0..1000 {
        assert_eq!(writer.run_command(&["SET", &text, "v"]), "OK");
        assert_eq!(writer.run_command(&["DEL", &text]), "1");
        assert!(budget.estimate_used_bytes() <= budget.limit_bytes());
    }
    assert!(reader.session.client.is_killed());
}

#[test]
fn subscriber_is_disconnected_when_channel_permission_is_revoked() {
    let (mut reader, mut admin) = create_client_pair(&[]);
    admin.assert_transcript("ACL SETUSER ann on nopass +@all &a &b -> OK");
    reader.assert_transcript("AUTH ann x -> OK\n SUBSCRIBE a -> [...");
    admin.assert_transcript("ACL SETUSER ann resetchannels &a -> OK");
    assert!(!reader.session.client.is_killed());
    admin.assert_transcript("ACL SETUSER ann resetchannels &b -> OK\n PUBLISH a secret -> 1");
    assert!(reader.session.client.is_killed());
    reader.assert_transcript("->");
}

#[test]
fn replacing_a_value_publishes_overwritten_and_type_changed() {
    let (mut reader, mut writer) = create_client_pair(&[("notify-keyspace-events", "Koc")]);
    reader.assert_transcript("SUBSCRIBE __keyspace@0__:k -> [...");
    for (transcript, expected_events) in [
        ("SET k 1 -> OK\n INCR k -> 2\n APPEND k x -> 2\n SADD s a -> 1\n RENAMENX s k -> 0", &[][..]),
        ("MSET k v -> OK", &["overwritten"]),
        ("SUNIONSTORE k s -> 1", &["overwritten", "type_changed"]),
        ("COPY s k REPLACE -> 1", &["overwritten"]),
        ("SET t v -> OK\n BITOP NOT k t -> 1", &["overwritten", "type_changed"]),
        ("RENAME s k -> OK", &["overwritten", "type_changed"]),
    ] {
        writer.assert_transcript(transcript);
        let messages =
            expected_events.iter().map(|event| format!(r#" ["message", "__keyspace@0__:k", "{event}"]"#));
        reader.assert_transcript(&format!("->{}", String::from_iter(messages)));
    }
}

#[test]
fn overwrite_events_name_the_logical_database_after_swapdb() {
    let (mut reader, mut writer) = create_client_pair(&[("notify-keyspace-events", "Koc")]);
    reader.assert_transcript("SUBSCRIBE __keyspace@0__:k __keyspace@1__:k -> [...");
    writer.assert_transcript("SWAPDB 0 1 -> OK\n SADD k a -> 1\n SET k v -> OK");
    reader.assert_transcript(
        r#"-> ["message", "__keyspace@0__:k", "overwritten"] ["message", "__keyspace@0__:k", "type_changed"]"#,
    );
    writer.assert_transcript("COPY k k DB 1 -> 1\n COPY k k DB 1 REPLACE -> 1");
    reader.assert_transcript(r#"-> ["message", "__keyspace@1__:k", "overwritten"]"#);
}

#[test]
fn keyspace_events_follow_the_setting() {
    let (mut reader, mut writer) = create_client_pair(&[("notify-keyspace-events", "K$")]);
    reader.assert_transcript(
        "SUBSCRIBE __keyspace@0__:k __keyevent@0__:new __keyevent@0__:expired __keyevent@0__:keymiss -> [...",
    );
    writer.assert_transcript("SET k v -> OK\n DEL k -> 1");
    reader.assert_transcript(r#"-> ["message", "__keyspace@0__:k", "set"]"#);

    writer.assert_transcript(
        "CONFIG SET notify-keyspace-events Exnm -> OK\n SET k v PX 5 -> OK\n wait 5\n GET k -> nil",
    );
    let events =
        ["new", "expired", "keymiss"].map(|event| format!(r#"["message", "__keyevent@0__:{event}", "k"]"#));
    reader.assert_transcript(&format!("-> {}", events.join(" ")));

    writer.assert_transcript("CONFIG SET notify-keyspace-events A -> OK\n SET k v -> OK");
    reader.assert_transcript("->");
    assert!(writer.server.events.listener_count.is_empty());
}
