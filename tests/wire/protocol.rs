//! RESP framing and the connection lifecycle.

use std::net::Shutdown;

use redis_protocol::resp2::types::OwnedFrame;

use crate::embedded::*;

#[test]
fn binary_values_round_trip_with_any_read_boundaries() {
    let server = TestServer::start_with_maxmemory("64mb");
    let mut client = server.connect();
    let mut rng = fastrand::Rng::with_seed(1);
    let pairs: Vec<_> = (0..60)
        .map(|seed| {
            (
                generate_random_bytes(seed, 1 + seed as usize),
                generate_random_bytes(seed, rng.usize(..1 << (seed % 21))),
            )
        })
        .collect();
    let requests = pairs
        .iter()
        .flat_map(|(key, value)| [encode_request(&[b"SET", key, value]), encode_request(&[b"GET", key])]);
    let mut unsent_input = &requests.collect::<Vec<_>>().concat()[..];
    while !unsent_input.is_empty() {
        let length_bits = rng.u32(..17);
        client.send_bytes(
            unsent_input.split_off(..rng.usize(1..=1 << length_bits).min(unsent_input.len())).unwrap(),
        );
    }
    for (_, value) in &pairs {
        assert!(
            client.read_reply() == Some(create_ok_reply())
                && client.read_reply() == Some(create_bulk_reply(value))
        );
    }
}

#[test]
fn framing_error_follows_earlier_replies_and_closes_connection() {
    let server = TestServer::start_with_maxmemory("16mb");
    let mut client = server.connect();
    client.send_bytes(b"SET a 1\r\n*1\r\n:1\r\nSET b 2\r\n");
    assert_eq!(client.read_reply(), Some(create_ok_reply()));
    assert_eq!(client.read_reply(), Some(create_error_reply("ERR Protocol error: expected '$', got ':'")));
    assert_eq!(client.read_reply(), None);
    assert_eq!(server.connect().run_command(&[b"DBSIZE"]), OwnedFrame::Integer(1));
}

#[test]
fn half_closed_client_receives_all_replies() {
    let server = TestServer::start_with_maxmemory("64mb");
    let (mut client, value) = (server.connect(), generate_random_bytes(2, 300_000));
    for index in 0..3000 {
        client.send_bytes(&encode_request(&[b"SET", index.to_string().as_bytes(), b""]));
    }
    client.send_bytes(
        &[encode_request(&[b"SET", b"k", &value]), b"GET k\n".repeat(50), b"KEYS k\n".to_vec()].concat(),
    );
    client.stream.shutdown(Shutdown::Write).unwrap();
    let replies: Vec<_> = std::iter::from_fn(|| client.read_reply()).skip(3001).collect();
    assert!(
        replies
            == [vec![create_bulk_reply(&value); 50], vec![OwnedFrame::Array(vec![create_bulk_reply(b"k")])]]
                .concat()
    );
}

#[test]
fn shutdown_stops_the_server() {
    let server = TestServer::start_with_maxmemory("16mb");
    let (mut first_client, mut second_client) = (server.connect(), server.connect());
    assert_eq!(second_client.run_command(&[b"ECHO", b"here"]), create_bulk_reply(b"here"));
    first_client.send_bytes(b"SHUTDOWN NOSAVE\r\n");
    assert_eq!((first_client.read_reply(), second_client.read_reply()), (None, None));
}
