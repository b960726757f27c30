//! Tests of the dispatcher's typed results, stage order and statistics.

use super::*;
use crate::command::testing::TestClient;
use crate::resp::{OwnedArgs, RespVersion};

/// Dispatches `arguments` as an HTTP request, and returns the result.
fn dispatch_http_request(client: &mut TestClient, acl_mode: AclMode, arguments: &[&str]) -> DispatchResult {
    let args = OwnedArgs::from_iter(arguments);
    let command = table::resolve_command(args.as_args()).unwrap();
    let reply = &mut ReplyWriter::new(&client.server.store.budget, RespVersion::Resp2);
    let result = with_client_dispatcher(&client.server, 0, &mut client.session, reply, |dispatcher| {
        dispatcher.dispatch(Request::new(command, args.as_args(), RequestOrigin::Http(acl_mode)), None)
    })
    .unwrap();
    assert!(result.is_ok() || reply.is_empty(), "{arguments:?} wrote its error as a reply");
    result
}

/// Returns the call, rejection and failure counts of `command_name`.
fn get_command_counts(client: &TestClient, command_name: &str) -> [u64; 3] {
    let totals = client.server.stats.sum_command_stats(table::find_command(command_name.as_bytes()).unwrap());
    [totals.call_count, totals.rejected_count, totals.failed_count]
}

#[test]
fn errors_distinguish_rejected_requests_from_failed_handlers() {
    let mut client = TestClient::with_settings(&[("user", "ann on nopass ~mine:* +@all")]);
    client.assert_transcript("AUTH ann any -> OK\n RPUSH mine:list a -> 1");
    let mut dispatch = |acl_mode, arguments: &[&str]| dispatch_http_request(&mut client, acl_mode, arguments);
    assert!(matches!(
        dispatch(AclMode::Enforce, &["GET", "their:key", "extra"]),
        Err(DispatchError::Rejected(CommandError::WrongArity("get")))
    ));
    assert!(matches!(
        dispatch(AclMode::Enforce, &["GET", "their:key"]),
        Err(DispatchError::Rejected(CommandError::NoPermission(_)))
    ));
    assert!(matches!(
        dispatch(AclMode::Enforce, &["GET", "mine:list"]),
        Err(DispatchError::Failed(CommandError::WrongType))
    ));
    assert!(dispatch(AclMode::Bypass, &["GET", "their:key"]).is_ok());
    assert_eq!(get_command_counts(&client, "get"), [2, 2, 1]);
}

#[test]
fn suspended_command_is_counted_once() {
    let mut writer = TestClient::new();
    let mut client = TestClient::connect_to(&writer.server);
    // The first call is a timed sample, and the second is not timed.
    for call_count in [1, 2] {
        client.assert_transcript("BZPOPMIN z 0 ->");
        writer.assert_transcript("ZADD z 1 a -> 1");
        client.assert_transcript(r#"-> ["z", "a", "1"]"#);
        assert_eq!(get_command_counts(&client, "bzpopmin"), [call_count, 0, 0]);
    }
    writer.assert_transcript("CLIENT PAUSE 60000 WRITE -> OK");
    client.assert_transcript("SET key value ->");
    writer.assert_transcript("CLIENT UNPAUSE -> OK");
    client.assert_transcript("-> OK");
    assert_eq!(get_command_counts(&client, "set"), [1, 0, 0]);
}
