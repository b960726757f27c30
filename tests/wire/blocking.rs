//! Ordering between clients on different threads: blocking commands, pub/sub and leases.

use std::net::Shutdown;
use std::thread;

use redis_protocol::resp2::types::OwnedFrame::{self, Array, Integer};

use crate::embedded::*;

fn send_blocking_command(server: &TestServer, client: &mut RespClient, arguments: &[&[u8]]) {
    client.send_bytes(&encode_request(arguments));
    while server.state.events.waiters.count_blocking_keys() == 0 {
        thread::yield_now();
    }
}

#[test]
fn blocked_client_pops_element_before_push_reply() {
    let server = TestServer::start_with_maxmemory("64mb");
    let (mut push_client, mut waiter, mut observer) = (server.connect(), server.connect(), server.connect());
    for _ in 0..200 {
        send_blocking_command(&server, &mut waiter, &[b"BLPOP", b"q", b"0"]);
        assert_eq!(push_client.run_command(&[b"RPUSH", b"q", b"x"]), Integer(1));
        assert_eq!(observer.run_command(&[b"LLEN", b"q"]), Integer(0));
        assert_eq!(waiter.read_reply(), Some(Array(vec![create_bulk_reply(b"q"), create_bulk_reply(b"x")])));
    }
}

#[test]
fn blocked_move_completes_before_push_reply() {
    let server = TestServer::start_with_maxmemory("64mb");
    let (mut push_client, mut move_client, mut watcher) =
        (server.connect(), server.connect(), server.connect());
    for _ in 0..200 {
        send_blocking_command(&server, &mut move_client, &[b"BRPOPLPUSH", b"from", b"to", b"0"]);
        assert_eq!(
            [watcher.run_command(&[b"WATCH", b"to"]), watcher.run_command(&[b"MULTI"])],
            [create_ok_reply(), create_ok_reply()]
        );
        assert_eq!(push_client.run_command(&[b"LPUSH", b"from", b"x"]), Integer(1));
        assert_eq!(watcher.run_command(&[b"EXEC"]), OwnedFrame::Null);
        assert_eq!(move_client.read_reply(), Some(create_bulk_reply(b"x")));
    }
}

#[test]
fn client_is_unblocked_before_push_reply() {
    let server = TestServer::start_with_maxmemory("64mb");
    let (mut push_client, mut waiter) = (server.connect(), server.connect());
    for _ in 0..500 {
        send_blocking_command(&server, &mut waiter, &[b"BLPOP", b"q", b"0"]);
        push_client.send_bytes(b"RPUSH q x\r\nINFO clients\r\n");
        assert_eq!(push_client.read_reply(), Some(Integer(1)));
        let Some(OwnedFrame::BulkString(info)) = push_client.read_reply() else {
            panic!("expected a bulk string from INFO")
        };
        assert!(String::from_utf8(info).unwrap().contains("blocked_clients:0"));
        assert!(waiter.read_reply().is_some());
    }
}

#[test]
fn pipeline_of_half_closed_pusher_runs_to_completion() {
    let server = TestServer::start_with_maxmemory("64mb");
    let mut waiter = server.connect();
    for _ in 0..50 {
        send_blocking_command(&server, &mut waiter, &[b"BLPOP", b"q", b"0"]);
        let mut push_client = server.connect();
        push_client.send_bytes(b"RPUSH q x\r\nLLEN q\r\n");
        push_client.stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!([(); 3].map(|()| push_client.read_reply()), [Some(Integer(1)), Some(Integer(0)), None]);
        assert!(waiter.read_reply().is_some());
    }
}

#[test]
fn no_message_is_delivered_after_unsubscribe() {
    let server = TestServer::start_with_maxmemory("64mb");
    let (mut publisher, mut subscriber) = (server.connect(), server.connect());
    let has_type = |frame: &OwnedFrame, message_type: &[u8]| matches!(frame, Array(parts) if parts[0] == create_bulk_reply(message_type));
    for _ in 0..50 {
        assert!(has_type(&subscriber.run_command(&[b"SUBSCRIBE", b"c"]), b"subscribe"));
        publisher.send_bytes(&b"PUBLISH c m\r\n".repeat(200));
        subscriber.send_bytes(b"UNSUBSCRIBE\r\n");
        let received_count = std::iter::from_fn(|| subscriber.read_reply())
            .take_while(|frame| has_type(frame, b"message"))
            .count();
        let delivered_count = (0..200).filter(|_| publisher.read_reply() == Some(Integer(1))).count();
        assert_eq!(received_count, delivered_count);
        assert_eq!(subscriber.run_command(&[b"ECHO", b"next"]), create_bulk_reply(b"next"));
    }
}

#[test]
fn lease_passes_to_one_waiter_when_owner_disconnects() {
    let server = TestServer::start_with_maxmemory("64mb");
    let mut owner = server.connect();
    let waiters = [(); 40].map(|()| server.connect());
    std::assert_matches!(owner.run_command(&[b"GETLEASE", b"k", b"600000"]), Integer(_));
    let get_or_fill_key = |mut client: RespClient| match client.run_command(&[b"GETLEASE", b"k", b"600000"]) {
        Integer(token) => client.run_command(&[b"SET", b"k", b"v", b"LEASE", token.to_string().as_bytes()]),
        value => value,
    };
    let threads = waiters.map(|client| thread::spawn(move || get_or_fill_key(client)));
    drop(owner);
    let replies = threads.map(|thread| thread.join().unwrap());
    let count_replies = |expected| replies.iter().filter(|&reply| *reply == expected).count();
    assert_eq!((count_replies(create_ok_reply()), count_replies(create_bulk_reply(b"v"))), (1, 39));
}
