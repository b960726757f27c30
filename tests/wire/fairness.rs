//! Clients that compete for the client buffer quota, over RESP and HTTP.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use larder::internal::{MIB, MemoryCategory};
use redis_protocol::resp2::types::OwnedFrame;

use crate::embedded::*;
use crate::http::HttpHead;

#[derive(Clone, Copy, Debug)]
enum WriteFormat {
    Set,
    SetWithTtl,
    Mset,
    Transaction,
    HttpPut,
    ChunkedHttpPut,
}

use WriteFormat::*;

impl WriteFormat {
    /// Encodes a write of `value`, which is split among several keys if the format allows it.
    fn encode_write(self, value: &[u8]) -> Vec<u8> {
        let pieces = value.chunks(value.len().div_ceil(16));
        let build_put = |header: &str, body: &[u8]| {
            [format!("PUT /caches/c/k HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n").as_bytes(), body]
                .concat()
        };
        match self {
            Set => encode_request(&[b"SET", b"k", value]),
            SetWithTtl => encode_request(&[b"set", b"k", value, b"EX", b"100"]),
            Mset => {
                let pairs = pieces.flat_map(|piece| [&b"k"[..], piece]);
                encode_request(&[&b"MSET"[..]].into_iter().chain(pairs).collect::<Vec<_>>())
            }
            Transaction => {
                let writes: Vec<_> = pieces.map(|piece| Set.encode_write(piece)).collect();
                [b"MULTI\r\n", &writes.concat()[..], b"EXEC\r\n"].concat()
            }
            HttpPut => build_put(&format!("Content-Length: {}", value.len()), value),
            ChunkedHttpPut => {
                let chunk = [format!("{:x}\r\n", value.len()).as_bytes(), value, b"\r\n0\r\n\r\n"].concat();
                build_put("Transfer-Encoding: chunked", &chunk)
            }
        }
    }

    fn connect(self, server: &TestServer) -> TcpStream {
        if matches!(self, HttpPut | ChunkedHttpPut) {
            server.send_raw_http(b"")
        } else {
            server.connect().stream
        }
    }

    #[track_caller]
    fn assert_success(self, mut stream: &TcpStream) {
        let expected = match self {
            Set | SetWithTtl | Mset => "+OK\r\n".into(),
            Transaction => format!("+OK\r\n{}*16\r\n{}", "+QUEUED\r\n".repeat(16), "+OK\r\n".repeat(16)),
            HttpPut | ChunkedHttpPut => "HTTP/1.1 20".into(),
        };
        let mut reply = vec![0; expected.len()];
        stream.read_exact(&mut reply).unwrap_or_else(|error| panic!("{self:?}: {error}"));
        assert_eq!(String::from_utf8_lossy(&reply), expected, "{self:?}");
    }

    #[track_caller]
    fn write_value(self, server: &TestServer, value: &[u8]) {
        let mut stream = self.connect(server);
        stream.write_all(&self.encode_write(value)).unwrap();
        self.assert_success(&stream);
    }
}

impl TestServer {
    fn start_uncompressed(maxmemory: &str) -> Self {
        Self::start_with_settings(&[("maxmemory", maxmemory), ("compression", "none")])
    }

    fn fill_cache(&self) {
        let (mut client, value) = (self.connect(), generate_random_bytes(0, 10_000));
        for index in 0..self.state.store.budget.limit_bytes() / value.len() {
            let reply = client.run_command(&[b"SET", format!("fill:{index}").as_bytes(), &value]);
            assert_eq!(reply, create_ok_reply());
        }
    }

    fn count_evicted_clients(&self) -> u64 {
        self.state.events.clients.evicted_client_count.load(Relaxed)
    }

    fn get_charged_bytes(&self, category: MemoryCategory) -> usize {
        self.state.store.budget.get_charged_bytes(category)
    }

    /// Sends the inline `request` on 12 connections, and then passes each reply of `reply_bytes` to `check_reply`.
    fn read_concurrent_replies(&self, request: &str, reply_bytes: usize, check_reply: impl Fn(&[u8]) + Sync) {
        let mut clients: Vec<_> = (0..12).map(|_| self.connect()).collect();
        for client in &mut clients {
            client.send_bytes(format!("{request}\r\n").as_bytes());
        }
        thread::scope(|scope| {
            for client in &mut clients {
                scope.spawn(|| {
                    let mut reply = vec![0; reply_bytes];
                    client.stream.read_exact(&mut reply).unwrap_or_else(|error| panic!("{request}: {error}"));
                    check_reply(&reply);
                });
            }
        });
    }

    /// Requests the entry `key` of the cache `c`, and reads only the start of the reply.
    fn start_slow_read(&self, key: &str, is_http: bool) -> TcpStream {
        let (mut stream, request) = if is_http {
            (self.send_raw_http(b""), format!("GET /caches/c/{key} HTTP/1.0\r\n\r\n"))
        } else {
            (self.connect().stream, format!("GET c::{key}\r\n"))
        };
        socket2::SockRef::from(&stream).set_recv_buffer_size(64 * 1024).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_exact(&mut [0]).unwrap();
        stream
    }
}

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + IO_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition did not hold within {IO_TIMEOUT:?}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A writer that had to wait would get the paused upload disconnected.
#[test]
fn paused_upload_does_not_delay_other_writers() {
    let server = TestServer::start_uncompressed("64mb");
    server.fill_cache();
    let value = generate_random_bytes(1, 10 * MIB);
    for paused_format in [SetWithTtl, Mset, HttpPut] {
        let (mut stream, request) = (paused_format.connect(&server), paused_format.encode_write(&value));
        stream.write_all(&request[..7 * MIB]).unwrap();
        wait_until(|| server.get_charged_bytes(MemoryCategory::ClientBuffers) >= 7 * MIB);
        for format in [Set, SetWithTtl, Mset, Transaction, HttpPut, ChunkedHttpPut] {
            format.write_value(&server, &value[..MIB]);
        }
        SetWithTtl.write_value(&server, &value[..7 * MIB]);
        stream.write_all(&request[7 * MIB..]).unwrap();
        paused_format.assert_success(&stream);
    }
    assert_eq!(server.count_evicted_clients(), 0);
}

#[test]
fn announced_lengths_take_little_memory_and_delay_no_writer() {
    let server = TestServer::start_uncompressed("64mb");
    let value = generate_random_bytes(2, 20 * MIB);
    let mut streams = Vec::new();
    for format in [Set, HttpPut] {
        let request = format.encode_write(&value);
        for _ in 0..10 {
            streams.push(format.connect(&server));
            streams.last().unwrap().write_all(&request[..20_000]).unwrap();
        }
    }
    Set.write_value(&server, &value[..MIB]);
    assert!(server.get_charged_bytes(MemoryCategory::ClientBuffers) < 10 * MIB);
    Set.write_value(&server, &value);
}

#[test]
fn concurrent_writers_all_succeed() {
    for (maxmemory, writer_count, value_bytes) in
        [("64mb", 100, MIB), ("32mb", 12, 4 * MIB), ("16mb", 120, 200_000)]
    {
        let server = TestServer::start_uncompressed(maxmemory);
        server.fill_cache();
        let value = generate_random_bytes(3, value_bytes);
        let formats = [Set, SetWithTtl, Mset, Transaction, HttpPut, ChunkedHttpPut];
        thread::scope(|scope| {
            for format in formats.into_iter().cycle().take(writer_count) {
                let (server, value) = (&server, &value);
                scope.spawn(move || format.write_value(server, value));
            }
        });
        assert_eq!(server.count_evicted_clients(), 0, "{maxmemory}");
    }
}

#[test]
fn concurrent_pipelines_can_each_be_written_whole() {
    let server = TestServer::start_uncompressed("64mb");
    let value = generate_random_bytes(4, 4000);
    let pipeline = [Set.encode_write(&value), encode_request(&[b"GET", b"k"])].concat().repeat(4000);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut client = server.connect();
                client.send_bytes(&pipeline);
                assert!((0..4000).all(|_| client.read_reply() == Some(create_ok_reply())
                    && client.read_reply() == Some(create_bulk_reply(&value))));
            });
        }
    });
}

#[test]
fn concurrent_commands_with_unreserved_replies_all_succeed() {
    let server = TestServer::start_uncompressed("64mb");
    let (mut writer, element) = (server.connect(), generate_random_bytes(10, 10_000));
    for _ in 0..1000 {
        writer.run_command(&[b"RPUSH", b"list", &element]);
    }
    server.fill_cache();
    let elements = [b"$10000\r\n", &element[..], b"\r\n"].concat().repeat(1000);
    let script = "EVAL \"local e, t = redis.call('LINDEX', 'list', 0), {} for i = 1, 1000 do t[i] = e end return t\" 0";
    for (request, reply_prefix) in [
        ("MULTI\r\nLRANGE list 0 -1\r\nEXEC", "+OK\r\n+QUEUED\r\n*1\r\n"),
        (&format!("MULTI\r\n{script}\r\nEXEC"), "+OK\r\n+QUEUED\r\n*1\r\n"),
        (script, ""),
        ("SORT list BY nosort", ""),
    ] {
        let expected = [reply_prefix.as_bytes(), b"*1000\r\n", &elements[..]].concat();
        server.read_concurrent_replies(request, expected.len(), |reply| {
            assert!(reply == expected, "{request}")
        });
    }
}

#[test]
fn concurrent_keys_commands_all_succeed() {
    let server = TestServer::start_uncompressed("64mb");
    let mut writer = server.connect();
    for index in 0..20_000 {
        writer.run_command(&[b"INCR", format!("{index:0500}").as_bytes()]);
    }
    server.fill_cache();
    let reply_bytes = "*20000\r\n".len() + 20_000 * ("$500\r\n\r\n".len() + 500);
    server.read_concurrent_replies("KEYS 0*", reply_bytes, |reply| {
        assert!(reply.starts_with(b"*20000\r\n") && reply.ends_with(b"\r\n"));
    });
}

#[test]
fn publisher_waits_for_a_reading_subscriber_but_not_for_a_stalled_one() {
    const MESSAGE_COUNT: usize = 100;
    let message = generate_random_bytes(11, MIB);
    let pipeline = encode_request(&[b"PUBLISH", b"news", &message]).repeat(MESSAGE_COUNT);
    let expected = encode_request(&[b"message", b"news", &message]);
    for (is_cache_full, is_reading) in [(true, true), (false, true), (true, false)] {
        let server = TestServer::start_uncompressed("64mb");
        if is_cache_full {
            server.fill_cache();
        }
        let (mut publisher, mut subscriber) = (server.connect(), server.connect());
        subscriber.run_command(&[b"SUBSCRIBE", b"news"]);
        thread::scope(|scope| {
            scope.spawn(|| {
                publisher.send_bytes(&pipeline);
                assert!(
                    (0..MESSAGE_COUNT)
                        .all(|_| matches!(publisher.read_reply(), Some(OwnedFrame::Integer(_))))
                );
            });
            let mut reply = vec![0; expected.len()];
            for _ in 0..if is_reading { MESSAGE_COUNT } else { 0 } {
                // Slower than the publisher.
                thread::sleep(Duration::from_millis(10));
                subscriber.stream.read_exact(&mut reply).unwrap();
                assert!(reply == expected);
            }
        });
        assert_eq!(server.count_evicted_clients(), u64::from(!is_reading), "is_cache_full: {is_cache_full}");
    }
}

#[test]
fn stalled_writer_is_disconnected_when_another_needs_its_memory() {
    let value = &generate_random_bytes(5, 8 * MIB);
    thread::scope(|scope| {
        for format in [Set, Transaction, HttpPut] {
            scope.spawn(move || {
                let server = TestServer::start_uncompressed("32mb");
                server.fill_cache();
                let mut stream = format.connect(&server);
                stream.write_all(&format.encode_write(value)[..7 * MIB]).unwrap();
                wait_until(|| server.get_charged_bytes(MemoryCategory::ClientBuffers) >= 6 * MIB);
                Set.write_value(&server, value);
                assert_eq!(server.count_evicted_clients(), 1, "{format:?}");
            });
        }
    });
}

#[test]
fn slow_readers_share_a_live_value() {
    let server = TestServer::start_uncompressed("64mb");
    let value = generate_random_bytes(6, 16 * MIB);
    server.send_put("/caches/c/live", &[], &value).assert_status(201);
    let streams: Vec<_> = (0..20).map(|index| server.start_slow_read("live", index % 2 == 1)).collect();
    assert!(server.get_charged_bytes(MemoryCategory::ClientBuffers) < MIB);
    Set.write_value(&server, &value);
    assert_eq!(server.count_evicted_clients(), 0);

    assert_eq!(server.run_redis_command("DEL c::live"), OwnedFrame::Integer(1));
    wait_until(|| server.get_charged_bytes(MemoryCategory::RemovedValues) == value.len());
    let mut http_stream = std::io::BufReader::new(&streams[1]);
    HttpHead::read_from(&mut http_stream);
    let mut body = Vec::new();
    http_stream.read_to_end(&mut body).unwrap();
    assert!(body == value);
    drop(streams);
    wait_until(|| server.get_charged_bytes(MemoryCategory::RemovedValues) == 0);
}

#[test]
fn value_counts_as_removed_once_no_key_has_it() {
    let server = TestServer::start_uncompressed("128mb");
    let value = generate_random_bytes(7, 16 * MIB);
    server.send_put("/caches/c/k", &[], &value).assert_status(201);
    let _stream = server.start_slow_read("k", false);
    for (command, removed_bytes) in [("RENAME c::k renamed", 0), ("SETRANGE renamed 0 x", value.len())] {
        assert!(!matches!(server.run_redis_command(command), OwnedFrame::Error(_)), "{command}");
        assert_eq!(server.get_charged_bytes(MemoryCategory::RemovedValues), removed_bytes, "{command}");
    }
}

/// Evicting these values frees nothing until their readers are disconnected.
#[test]
fn write_waits_while_slow_readers_share_every_value() {
    let value = &generate_random_bytes(9, 10 * MIB);
    thread::scope(|scope| {
        for is_http in [false, true] {
            scope.spawn(move || {
                let server = TestServer::start_uncompressed("96mb");
                let (mut writer, mut streams) = (server.connect(), Vec::new());
                for index in 0..12 {
                    if is_http {
                        server.send_put(&format!("/caches/c/{index}"), &[], value).assert_status(201);
                    } else {
                        let key = format!("c::{index}");
                        let counter = encode_request(&[b"INCR", b"count"]);
                        writer.send_bytes(
                            &[encode_request(&[b"SET", key.as_bytes(), value]), counter].concat(),
                        );
                        assert_eq!(writer.read_reply(), Some(create_ok_reply()), "{key}");
                        assert_eq!(writer.read_reply(), Some(OwnedFrame::Integer(index + 1)));
                    }
                    streams.push(server.start_slow_read(&index.to_string(), is_http));
                    // At least six values fit in the cache, and four exceed the quota.
                    let value_count =
                        server.state.store.get_database_stats(0).key_count as i64 - i64::from(!is_http);
                    assert!(value_count >= (index + 1).min(3), "{value_count} values after write {index}");
                }
            });
        }
    });
}

#[test]
fn slow_readers_of_overwritten_values_take_only_the_quota_from_the_cache() {
    let value = &generate_random_bytes(8, 10 * MIB);
    thread::scope(|scope| {
        for is_http in [false, true] {
            scope.spawn(move || {
                let server = TestServer::start_uncompressed("96mb");
                server.fill_cache();
                let count_keys = || server.state.store.get_database_stats(0).key_count;
                let initial_count = count_keys();
                let _streams: Vec<_> = (0..10)
                    .map(|_| {
                        assert!(server.send_put("/caches/c/k", &[], value).status < 300);
                        server.start_slow_read("k", is_http)
                    })
                    .collect();
                assert!(server.count_evicted_clients() >= 5);
                // The quota is 37% of the limit. The stored value and its replacement take another 21%.
                assert!(count_keys() > initial_count * 3 / 10, "{} of {initial_count} keys", count_keys());
            });
        }
    });
}
