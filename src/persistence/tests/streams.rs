//! Streams in snapshots and in the disk tier.

use super::*;

/// Written by format version 2 from [`populate_streams`]. It must never change.
const VERSION_2_SNAPSHOT: &[u8] = include_bytes!("../../../tests/fixtures/version-2.snapshot");
const EVENT_COUNT: usize = 200;

fn generate_event(number: usize) -> String {
    generate_json_record(number).repeat(4)
}

/// Writes a packed stream, an empty one, and a large one with compressed entries and every other type of element.
fn populate_streams(client: &mut TestClient) {
    for number in 1..=EVENT_COUNT {
        client.run_command(&["XADD", "hot", &number.to_string(), "event", &generate_event(number)]);
    }
    // Entries are compressed once they are cold and memory is needed. RENAME resets the access frequency.
    client.assert_transcript("RENAME hot large -> OK");
    client.server.store.set_memory_limit(8 << 20);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut filler_value = [0; 8000];
    for number in 0..3000 {
        rng.fill(&mut filler_value);
        client.run_command(&[&b"SET"[..], format!("filler:{number}").as_bytes(), &filler_value]);
        if number % 100 == 0 {
            client.server.store.run_maintenance(false);
        }
    }
    client.assert_transcript(
        r#"DELMATCH filler:*                                   -> ...
           XADD packed 1-2 a b c d                             -> "1-2"
           XADD empty MAXLEN 0 7 f v                           -> "7-0"
           XADD large IDMP producer first * f v                -> "1800000000000-0"
           XGROUP CREATE large group 0                         -> OK
           XGROUP CREATECONSUMER large group idle              -> 1
           XREADGROUP GROUP group busy COUNT 3 STREAMS large > -> [["large", ...
           XNACK large group FATAL IDS 1 2                     -> 1
           XDEL large 3 100                                    -> 2"#,
    );
}

fn assert_streams_populated(client: &mut TestClient) {
    for number in [1, 99, 101, EVENT_COUNT] {
        let event = generate_event(number);
        let expected = format!(r#"[["{number}-0", ["event", "{}"]]]"#, event.as_bytes().escape_ascii());
        assert_eq!(
            client.run_command(&["XRANGE", "large", &number.to_string(), "+", "COUNT", "1"]),
            expected
        );
    }
    client.assert_transcript(
        r#"wait 5
           XRANGE packed - +                    -> [["1-2", ["a", "b", "c", "d"]]]
           XADD empty 7 f v                     -> ERR The ID specified in XADD is equal or smaller...
           XLEN large                           -> 199
           XADD large IDMP producer first * f v -> "1800000000000-0"
           XPENDING large group - + 9           -> [["1-0", "busy", 5, 1], ["2-0", "", -1, 9223372036854775807], ["3-0", "busy", 5, 1]]
           XINFO GROUPS large                   -> [["name", "group", "consumers", 2, "pending", 3, "last-delivered-id", "3-0", "entries-read", 3, "lag", nil]]
           XINFO CONSUMERS large group          -> [["name", "busy", "pending", 2, "idle", 5, "inactive", 5], ["name", "idle", "pending", 0, "idle", 5, "inactive", -1]]"#,
    );
}

fn assert_entries_compressed(client: &mut TestClient) {
    let memory_bytes: usize = client.run_command(&["MEMORY", "USAGE", "large"]).parse().unwrap();
    assert!(memory_bytes < EVENT_COUNT * generate_event(1).len() / 2, "{memory_bytes} bytes");
}

#[test]
fn streams_survive_a_restart_compressed() {
    let directory = TempDir::new().unwrap();
    let mut client = start_server(&directory, &[]);
    populate_streams(&mut client);
    assert_entries_compressed(&mut client);
    stop_server(client);
    let mut client = start_server(&directory, &[]);
    assert_entries_compressed(&mut client);
    assert_streams_populated(&mut client);
}

#[test]
fn format_version_2_loads() {
    let mut client = TestClient::new();
    read_snapshot(&client.server.store, VERSION_2_SNAPSHOT, drop).unwrap();
    assert_streams_populated(&mut client);
}

#[test]
fn streams_survive_demotion_to_disk_before_every_command() {
    let directory = TempDir::new().unwrap();
    let disk_path = directory.path().to_str().unwrap();
    let mut client =
        TestClient::with_settings(&[("disk-path", disk_path), ("disk-size", "64mb"), ("disk-eager", "yes")]);
    let large_value = "v".repeat(300_000);
    client.run_command(&["XADD", "s", "1", "f", &large_value]);
    client.assert_transcript(
        r#"XGROUP CREATE s g $              -> OK
           XADD s 2 f v                     -> "2-0"
           XREADGROUP GROUP g c STREAMS s > -> [["s", [["2-0", ["f", "v"]]]]]
           XPENDING s g                     -> [1, "2-0", "2-0", [["c", "1"]]]"#,
    );
    assert!(
        client.run_command(&["XRANGE", "s", "1", "1"]) == format!(r#"[["1-0", ["f", "{large_value}"]]]"#)
    );
    assert!(client.server.store.disk_tier().unwrap().get_stats().read_count >= 5);
}
