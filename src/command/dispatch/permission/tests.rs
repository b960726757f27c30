//! Tests of ACL enforcement in the dispatcher.
use crate::command::testing::TestClient;

#[test]
fn keyless_commands_access_only_permitted_keys() {
    TestClient::with_settings(&[("user", "ann on nopass ~mine:* %R~shared:* +@all")]).assert_transcript(
        r#"
        MSET mine:1 a shared:1 b their:1 c -> OK
        AUTH ann any       -> OK
        KEYS [mt]*         -> ["mine:1"]
        SCAN 0 MATCH [st]* COUNT 100000 -> ["0", ["shared:1"]]
        RANDOMKEY          -> NOPERM No permissions to access a key
        FLUSHALL           -> NOPERM No permissions to access a key
        DELMATCH *         -> 1
        DBSIZE             -> 2
    "#,
    );
}

#[test]
fn acl_rules_apply_inside_scripts_and_transactions() {
    let mut admin = TestClient::with_settings(&[("user", "ann on nopass ~mine:* ~soon:* +@all -incr")]);
    let mut restricted_client = TestClient::connect_to(&admin.server);
    restricted_client.assert_transcript(
        r#"
        AUTH ann any -> OK
        EVAL "return redis.call('GET', 'their:1')" 0  -> ERR ACL failure in script: No permissions to access a key...
        EVAL "return redis.call('INCR', 'mine:1')" 0  -> ERR ACL failure in script: User ann has no permissions to run the 'incr' command...
        MULTI          -> OK
        SET their:1 v  -> NOPERM No permissions to access a key
        EXEC           -> EXECABORT...
        MULTI          -> OK
        SET soon:1 v   -> QUEUED
    "#,
    );
    admin.assert_transcript("ACL SETUSER ann resetkeys ~mine:* -> OK");
    restricted_client.assert_transcript("EXEC -> [NOPERM...");
    admin.assert_transcript("DBSIZE -> 0");
}

#[test]
fn blocked_command_is_denied_after_permission_is_revoked() {
    let mut admin = TestClient::with_settings(&[("user", "ann on nopass ~queue +@all")]);
    let mut restricted_client = TestClient::connect_to(&admin.server);
    restricted_client.assert_transcript("AUTH ann any -> OK\nBLPOP queue 0 ->");
    admin.assert_transcript("ACL SETUSER ann resetkeys -> OK\nRPUSH queue job -> 1");
    restricted_client.assert_transcript("-> NOPERM No permissions to access a key");
    admin.assert_transcript("LLEN queue -> 1");
    let command_stats = admin.run_command(&["INFO", "commandstats"]);
    assert!(
        command_stats
            .split("cmdstat_")
            .any(|line| line.starts_with("blpop") && line.contains("rejected_calls=1"))
    );
}

#[test]
fn broadcast_tracking_requires_readable_prefixes() {
    TestClient::with_settings(&[("user", "ann on nopass ~mine:* ~exact %W~drop:* +@all")]).assert_transcript(
        r#"
        AUTH ann any -> OK
        CLIENT TRACKING ON BCAST               -> NOPERM...
        CLIENT TRACKING ON BCAST PREFIX mine   -> NOPERM...
        CLIENT TRACKING ON BCAST PREFIX exact  -> NOPERM...
        CLIENT TRACKING ON BCAST PREFIX drop:  -> NOPERM...
        CLIENT TRACKING ON BCAST PREFIX mine:a -> OK
    "#,
    );
}

#[test]
fn reset_does_not_extend_authentication_deadline() {
    let mut client = TestClient::with_settings(&[("requirepass", "s3cret")]);
    let anonymous_since_ms = client.session.client.get_anonymous_since_ms().unwrap();
    client.assert_transcript("wait 5000\nRESET -> RESET");
    assert_eq!(client.session.client.get_anonymous_since_ms(), Some(anonymous_since_ms));
    client.assert_transcript("AUTH s3cret -> OK\nwait 5000\nRESET -> RESET");
    assert_eq!(client.session.client.get_anonymous_since_ms(), Some(anonymous_since_ms + 10_000));
}

#[test]
fn selector_keys_apply_only_to_selector_commands() {
    TestClient::with_settings(&[("user", "ann on nopass ~mine:* +@all (~* +strlen)")]).assert_transcript(
        r#"
        MSET mine:1 a their:1 b     -> OK
        AUTH ann any                -> OK
        KEYS *                      -> ["mine:1"]
        SORT mine:list GET their:*  -> ERR GET option of SORT denied...
        DELMATCH *                  -> 1
        STRLEN their:1              -> 1
    "#,
    );
}
