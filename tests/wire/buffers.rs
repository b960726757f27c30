//! Request and reply buffers under the memory limit.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use larder::internal::{MIB, MemoryCategory};
use redis_protocol::resp2::types::OwnedFrame;

use crate::embedded::*;

#[test]
fn oversized_value_is_rejected_and_old_value_remains() {
    let server = TestServer::start_with_maxmemory("16mb");
    let mut client = server.connect();
    assert_eq!(client.run_command(&[b"SET", b"k", b"old"]), create_ok_reply());
    let reply = client.run_command(&[b"SET", b"k", &vec![0; 20 * MIB], b"EX", b"9"]);
    assert_eq!(reply, create_error_reply("OOM request is too large for 'maxmemory'."));
    assert_eq!(client.run_command(&[b"GET", b"k"]), create_bulk_reply(b"old"));
}

#[test]
fn full_cache_evicts_for_large_reply_and_rejects_oversized_reply() {
    let server = TestServer::start_with_maxmemory("32mb");
    let (mut client, value) = (server.connect(), generate_random_bytes(1, 10_000));
    for index in 0..4000 {
        assert_eq!(client.run_command(&[b"SET", index.to_string().as_bytes(), &value]), create_ok_reply());
    }
    let build_mget = |key_count| [vec![&b"MGET"[..]], vec![b"3999"; key_count]].concat();
    assert!(client.run_command(&build_mget(400)) == OwnedFrame::Array(vec![create_bulk_reply(&value); 400]));
    assert_eq!(
        client.run_command(&build_mget(40_000)),
        create_error_reply("OOM reply is too large for 'maxmemory'.")
    );
    assert!(server.state.store.get_database_stats(0).key_count > 2000);
}

#[test]
fn a_whole_pipeline_can_be_written_before_any_reply_is_read() {
    let server = TestServer::start_with_maxmemory("64mb");
    let (mut client, value) = (server.connect(), generate_random_bytes(2, 1000));
    client.send_bytes(
        &[encode_request(&[b"SET", b"k", &value]), encode_request(&[b"GET", b"k"])].concat().repeat(18_000),
    );
    assert!((0..18_000).all(|_| client.read_reply() == Some(create_ok_reply())
        && client.read_reply() == Some(create_bulk_reply(&value))));
}

#[test]
fn pipeline_may_exceed_client_buffer_limit() {
    let server = TestServer::start_with_maxmemory("16mb");
    let (key, value) = (generate_random_bytes(5, 2000), generate_random_bytes(6, 6000));
    assert_eq!(server.connect().run_command(&[b"SET", &key, &value]), create_ok_reply());
    let incremental_request = encode_request(&[b"DELMATCH", &[b'?'; 20_000]]);
    let cases = [
        (encode_request(&[b"GET", &key]), 5000, create_bulk_reply(&value)),
        (incremental_request, 500, OwnedFrame::Integer(0)),
    ];
    for (request, request_count, reply) in cases {
        let mut client = server.connect();
        let mut sender = client.stream.try_clone().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| sender.write_all(&request.repeat(request_count)).unwrap());
            assert!((0..request_count).all(|_| client.read_reply().as_ref() == Some(&reply)));
        });
    }
}

#[test]
fn concurrent_large_replies_are_serialized_without_disconnects() {
    let server = TestServer::start_with_maxmemory("64mb");
    let value = generate_random_bytes(7, 16_000);
    assert_eq!(server.connect().run_command(&[b"SET", b"k", &value]), create_ok_reply());
    let mget_request = encode_request(&[vec![&b"MGET"[..]], vec![b"k"; 800]].concat());
    let mut clients: Vec<_> = (0..8).map(|_| server.connect()).collect();
    for client in &mut clients {
        client.send_bytes(&mget_request);
    }
    let expected = [&b"*800\r\n"[..], &[b"$16000\r\n", &value[..], b"\r\n"].concat().repeat(800)].concat();
    thread::scope(|scope| {
        for client in &mut clients {
            scope.spawn(|| {
                let mut reply = vec![0; expected.len()];
                client.stream.read_exact(&mut reply).unwrap();
                assert!(reply == expected);
            });
        }
    });
}

#[test]
fn full_cache_without_evictable_keys_allows_reads_and_deletes() {
    for policy in ["noeviction", "volatile-lru", "volatile-and-strings"] {
        let server = TestServer::start_with_maxmemory("32mb");
        let (mut client, element) = (server.connect(), generate_random_bytes(8, 10_000));
        assert_eq!(
            client.run_command(&[b"CONFIG", b"SET", b"maxmemory-policy", policy.as_bytes()]),
            create_ok_reply()
        );
        while let OwnedFrame::Integer(_) = client.run_command(&[b"RPUSH", b"queue", &element]) {}
        let expected = OwnedFrame::Array(vec![create_bulk_reply(&element); 100]);
        assert!(client.run_command(&[b"LRANGE", b"queue", b"0", b"99"]) == expected);
        assert_eq!(
            client.run_command(&[vec![&b"DEL"[..]], vec![&element[..]; 50]].concat()),
            OwnedFrame::Integer(0)
        );
        assert!(client.run_command(&[b"LPOP", b"queue", b"100"]) == expected);
    }
}

#[test]
fn pop_with_oversized_reply_is_rejected_without_removing_elements() {
    let server = TestServer::start_with_maxmemory("16mb");
    let mut client = server.connect();
    for index in 0..20 {
        let element = generate_random_bytes(index, 200_000);
        client.run_command(&[b"RPUSH", b"list", &element]);
        client.run_command(&[b"ZADD", b"ranked", b"0", &element]);
    }
    for index in 0..500 {
        client.run_command(&[b"RPUSH", b"list", b"small"]);
        client.run_command(&[b"ZADD", b"ranked", b"1", index.to_string().as_bytes()]);
    }
    for (pop_command, length_command, key) in [("LPOP", "LLEN", "list"), ("ZPOPMIN", "ZCARD", "ranked")] {
        let reply = client.run_command(&[pop_command.as_bytes(), key.as_bytes(), b"20"]);
        assert!(reply == create_error_reply("OOM reply is too large for 'maxmemory'."));
        assert_eq!(
            client.run_command(&[length_command.as_bytes(), key.as_bytes()]),
            OwnedFrame::Integer(520)
        );
    }
}

#[test]
fn request_is_charged_for_per_argument_overhead() {
    let server = TestServer::start_with_maxmemory("32mb");
    let mut client = server.connect();
    let encode_del = |key_count| encode_request(&[vec![&b"DEL"[..]], vec![b"k"; key_count]].concat());
    client.send_bytes(&encode_del(400_000));
    assert_eq!(client.read_reply(), Some(create_error_reply("OOM request is too large for 'maxmemory'.")));

    let accepted_request = encode_del(150_000);
    let (first_part, last_byte) = accepted_request.split_at(accepted_request.len() - 1);
    client.send_bytes(first_part);
    let get_charged_bytes = || server.state.store.budget.get_charged_bytes(MemoryCategory::ClientBuffers);
    assert!((0..6000).any(|_| {
        thread::sleep(Duration::from_millis(5));
        get_charged_bytes() > 5 * MIB
    }));
    client.send_bytes(last_byte);
    assert_eq!(client.read_reply(), Some(OwnedFrame::Integer(0)));
}
