use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::command::testing::{TestClient, assert_transcript};
use crate::memory::MemoryCategory;

/// Returns a RESP3 client with tracking enabled by `options`, and a second client for writes.
fn create_tracking_clients(options: &str, settings: &[(&str, &str)]) -> (TestClient, TestClient) {
    let mut reader = TestClient::with_settings(settings);
    reader.assert_transcript(&format!("HELLO 3 -> {{...\n CLIENT TRACKING ON {options} -> OK"));
    let writer = TestClient::connect_to(&reader.server);
    (reader, writer)
}

#[test]
fn a_read_is_invalidated_once_by_a_write_an_expiry_or_a_flush() {
    let (mut reader, mut writer) = create_tracking_clients("", &[]);
    reader.assert_transcript("MGET k other -> [nil, nil]");
    writer.assert_transcript("DEL other -> 0\n SET k 1 -> OK\n SET k 2 PX 10 -> OK");
    reader.assert_transcript(
        r#"
        GET k       -> push["invalidate", ["k"]] "2"
        wait 10
        EXISTS k    -> 0 push["invalidate", ["k"]]
        SET k 3     -> OK push["invalidate", ["k"]]
        SWAPDB 0 1  -> OK push["invalidate", nil]
        FLUSHDB     -> OK push["invalidate", nil]
        SET other 1 -> OK
    "#,
    );
}

#[test]
fn an_evicted_key_is_invalidated() {
    let (mut reader, mut writer) =
        create_tracking_clients("", &[("maxmemory", "16mb"), ("compression", "none")]);
    reader.assert_transcript("SET k v -> OK\n TYPE k -> string");
    for index in 0..5000 {
        writer.run_command(&["SET", &index.to_string(), &"x".repeat(8000)]);
    }
    reader.assert_transcript(r#"-> push["invalidate", ["k"]]"#);
}

#[test]
fn client_caching_applies_to_next_command_or_transaction() {
    for (options, keyword, invalidated_keys) in [("OPTIN", "YES", ["a", "c"]), ("OPTOUT", "NO", ["b", "d"])] {
        let (mut reader, mut writer) = create_tracking_clients(options, &[]);
        reader.assert_transcript(&format!(
            "CLIENT CACHING {keyword} -> OK\n GET a -> nil\n GET b -> nil
             CLIENT CACHING {keyword} -> OK\n MULTI -> OK\n PING -> QUEUED\n GET c -> QUEUED\n EXEC -> [PONG, nil]
             GET d -> nil"
        ));
        writer.assert_transcript("MSET a 1 b 1 c 1 d 1 -> OK");
        reader.assert_transcript(&format!(
            "-> {}",
            invalidated_keys.map(|key| format!(r#"push["invalidate", ["{key}"]]"#)).join(" ")
        ));
    }
}

#[test]
fn broadcast_groups_invalidated_keys_by_prefix() {
    let (mut reader, mut writer) = create_tracking_clients("BCAST PREFIX a: PREFIX b: NOLOOP", &[]);
    writer.assert_transcript("MSET a:2 v b:1 v c:1 v a:1 v -> OK");
    reader.assert_transcript(
        r#"
                         -> push["invalidate", ["a:1", "a:2"]] push["invalidate", ["b:1"]]
        SET a:1 v PX 1   -> OK
        wait 1
        GET a:1          -> nil push["invalidate", ["a:1"]]
        CLIENT TRACKINGINFO -> {"flags": set["on", "bcast", "noloop"], "redirect": 0, "prefixes": ["a:", "b:"]}
        CLIENT TRACKING ON BCAST PREFIX a -> ERR Prefix 'a' overlaps with an existing prefix 'a:'...
        CLIENT TRACKING ON BCAST PREFIX x PREFIX xy -> ERR Prefix 'x' overlaps with another provided prefix 'xy'...
        CLIENT TRACKING ON -> ERR You can't switch BCAST mode...
        RESET            -> RESET
    "#,
    );
    assert!(reader.server.events.listener_count.is_empty());
}

#[test]
fn invalidations_are_redirected_until_target_disconnects() {
    let (mut reader, mut target) = create_tracking_clients("", &[]);
    target.assert_transcript("SUBSCRIBE __redis__:invalidate -> [...");
    reader.assert_transcript(
        "CLIENT TRACKING ON REDIRECT 2 -> OK\n CLIENT GETREDIR -> 2\n MGET a b -> [nil, nil]\n SET a 1 -> OK",
    );
    target.assert_transcript(r#"-> ["message", "__redis__:invalidate", ["a"]]"#);
    drop(target);
    reader.assert_transcript(
        r#"
        SET b 1              -> OK push["tracking-redir-broken", 2]
        CLIENT TRACKINGINFO  -> {"flags": set["on", "broken_redirect"]...
    "#,
    );
}

#[test]
fn incompatible_options_are_rejected() {
    assert_transcript(
        "
        CLIENT TRACKING ON PREFIX a       -> ERR PREFIX option requires BCAST mode to be enabled
        CLIENT TRACKING ON BCAST OPTIN    -> ERR OPTIN and OPTOUT are not compatible with BCAST
        CLIENT TRACKING ON OPTIN OPTOUT   -> ERR You can't specify both OPTIN mode and OPTOUT mode
        CLIENT TRACKING ON REDIRECT 99    -> ERR The client ID you want redirect to does not exist
        CLIENT TRACKING maybe             -> ERR syntax error
        CLIENT CACHING YES                -> ERR CLIENT CACHING can be called only...
        CLIENT GETREDIR                   -> -1
    ",
    );
}

#[test]
fn tracking_table_is_bounded_and_invalidates_evicted_entries() {
    let (mut reader, _) =
        create_tracking_clients("", &[("maxmemory", "16mb"), ("slowlog-log-slower-than", "-1")]);
    let server = reader.server.clone();
    let get_charged_bytes = || server.store.budget.get_charged_bytes(MemoryCategory::Other);
    let tracking = &server.events.tracking;
    let initial_bytes = get_charged_bytes();
    let mut invalidation_count = 0;
    for index in 0..3000 {
        invalidation_count +=
            reader.run_command(&["GET", &format!("{index:01000}")]).matches("invalidate").count();
        assert!(get_charged_bytes() - initial_bytes <= server.store.budget.limit_bytes() / 16);
    }
    assert_eq!(invalidation_count + tracking.count_tracked_keys(), 3000);
    invalidation_count +=
        reader.run_command(&["CONFIG", "SET", "tracking-table-max-keys", "10"]).matches("invalidate").count();
    assert_eq!(
        (invalidation_count, tracking.count_tracked_keys(), tracking.count_tracked_items()),
        (2990, 10, 10)
    );
    reader.assert_transcript("CLIENT TRACKING OFF -> OK");
    assert_eq!(get_charged_bytes(), initial_bytes);
}

#[test]
fn concurrent_writes_never_leave_cached_value_stale() {
    let (mut reader, mut writer) = create_tracking_clients("", &[]);
    for _ in 0..300 {
        let mut cached_value = None;
        let is_done = AtomicBool::new(false);
        let mut refresh_cache = || {
            let output =
                reader.run_command(if cached_value.is_some() { &["PING"][..] } else { &["GET", "k"] });
            for token in output.split(' ').filter(|token| *token != "PONG" && !token.contains("\"k\"")) {
                cached_value = (!token.starts_with("push")).then(|| token.to_string());
            }
        };
        let last_value = thread::scope(|scope| {
            let writer_thread = scope.spawn(|| {
                let last_value = (0..5).map(|_| writer.run_command(&["INCR", "k"])).last();
                is_done.store(true, Relaxed);
                last_value.unwrap()
            });
            while !is_done.load(Relaxed) {
                refresh_cache();
            }
            writer_thread.join().unwrap()
        });
        refresh_cache();
        assert!(
            cached_value.as_ref().is_none_or(|cached_value| *cached_value == format!("\"{last_value}\"")),
            "{cached_value:?} for {last_value}"
        );
    }
}
