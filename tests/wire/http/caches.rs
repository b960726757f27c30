//! The REST API under `/caches`.

use std::collections::BTreeSet;
use std::io::Read;
use std::thread;

use super::HttpResponse;
use crate::embedded::{TestServer, create_bulk_reply, generate_random_bytes};

#[test]
fn http_and_resp_share_an_entry_until_it_expires() {
    let server = TestServer::start_with_maxmemory("64mb");
    server.send_put("/caches/docs/a%20b/c?ttl=60", &["Content-Type: text/plain"], "old").assert_status(201);
    let put_response = server
        .send_put(
            "/caches/docs/a%20b/c",
            &["Content-Type: application/xml", "Cache-Control: max-age=30"],
            "<a/>",
        )
        .assert_status(204);
    assert_eq!(server.connect().run_command(&[b"GET", b"docs::a b/c"]), create_bulk_reply(b"<a/>"));

    server.state.store.clock.advance_time(10_000);
    for (method, body) in [("GET", "<a/>"), ("HEAD", "")] {
        let response = server.send_request(&format!("{method} /caches/docs/a%20b/c"), &[]).assert_status(200);
        let headers =
            ["content-type", "content-length", "cache-control", "etag"].map(|name| response.get_header(name));
        assert_eq!(
            (response.get_text(), headers),
            (body, ["application/xml", "4", "max-age=20", put_response.get_header("etag")])
        );
    }
    server.state.store.clock.advance_time(20_000);
    server.send_request("GET /caches/docs/a%20b/c", &[]).assert_error(404, "not_found");
}

#[test]
fn resp_write_changes_etag_and_resets_content_type() {
    let server = TestServer::start_with_maxmemory("64mb");
    for value_bytes in [4, 300_000] {
        let mut etags = BTreeSet::from([server
            .send_put("/caches/c/k", &["Content-Type: a/b"], generate_random_bytes(1, value_bytes))
            .get_header("etag")
            .to_owned()]);
        for command in ["SETRANGE c::k 0 x", "APPEND c::k y", "SET c::k z"] {
            server.run_redis_command(command);
            let response = server.send_request("GET /caches/c/k", &[]);
            assert_eq!(
                (response.get_header("content-type"), response.get_header("cache-control")),
                ("application/octet-stream", "no-cache")
            );
            assert!(etags.insert(response.get_header("etag").into()), "{command}");
            server
                .send_request(
                    "GET /caches/c/k",
                    &[&format!("If-None-Match: \"other\", W/{}", response.get_header("etag"))],
                )
                .assert_status(304);
        }
    }
}

#[test]
fn writes_check_preconditions() {
    let server = TestServer::start_with_maxmemory("64mb");
    server.send_put("/caches/c/k", &["If-Match: *"], "a").assert_error(412, "precondition_failed");
    let first_response = server.send_put("/caches/c/k", &["If-None-Match: *"], "a").assert_status(201);
    server.send_put("/caches/c/k", &["If-None-Match: *"], "b").assert_status(412);
    server
        .send_put("/caches/c/k", &[&format!("If-Match: W/{}", first_response.get_header("etag"))], "b")
        .assert_status(412);
    let condition_header = format!("If-Match: {}", first_response.get_header("etag"));
    server.send_put("/caches/c/k", &[&condition_header], "b").assert_status(204);
    server.send_request("DELETE /caches/c/k", &[&condition_header]).assert_status(412);
    server.send_request("DELETE /caches/c/k", &[]).assert_status(204);
    server.send_request("DELETE /caches/c/k", &[]).assert_status(404);
}

#[test]
fn compare_and_set_loses_no_update() {
    let server = TestServer::start_with_maxmemory("64mb");
    server.run_redis_command("SET c::n 0");
    let increment_counter = || loop {
        let current_response = server.send_request("GET /caches/c/n", &[]);
        let next_value = current_response.get_text().parse::<u32>().unwrap() + 1;
        if server
            .send_put(
                "/caches/c/n",
                &[&format!("If-Match: {}", current_response.get_header("etag"))],
                next_value.to_string(),
            )
            .status
            == 204
        {
            return;
        }
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..25 {
                    increment_counter();
                }
            });
        }
    });
    assert_eq!(server.run_redis_command("GET c::n"), create_bulk_reply(b"100"));
}

#[test]
fn range_requests_work_for_small_and_large_values() {
    let server = TestServer::start_with_maxmemory("64mb");
    for value_bytes in [100, 1_000_000] {
        let value = generate_random_bytes(2, value_bytes);
        server.send_put("/caches/c/k", &[], &value);
        let send_get = |headers: &[&str]| server.send_request("GET /caches/c/k", headers);
        for (range, expected_range) in [
            ("0-0", 0..1),
            ("7-", 7..value_bytes),
            ("-9", value_bytes - 9..value_bytes),
            ("50-99999999", 50..value_bytes),
        ] {
            let partial_response = send_get(&[&format!("Range: bytes={range}")]).assert_status(206);
            assert_eq!(
                partial_response.get_header("content-range"),
                format!("bytes {}-{}/{value_bytes}", expected_range.start, expected_range.end - 1)
            );
            assert!(partial_response.body == value[expected_range]);
        }
        assert_eq!(
            send_get(&[&format!("Range: bytes={value_bytes}-")])
                .assert_status(416)
                .get_header("content-range"),
            format!("bytes */{value_bytes}")
        );
        for ignored_headers in
            [&["Range: bytes=0-1,5-6"][..], &["Range: lines=1"], &["Range: bytes=0-1", "If-Range: \"old\""]]
        {
            assert!(send_get(ignored_headers).assert_status(200).body == value);
        }
    }
    server.send_put("/caches/c/empty", &[], "").assert_status(201);
    server.send_request("GET /caches/c/empty", &["Range: bytes=0-"]).assert_status(416);
}

fn decompress_gzip(gzip_member: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::new();
    flate2::read::GzDecoder::new(gzip_member).read_to_end(&mut decoded).unwrap();
    decoded
}

#[test]
fn blocks_of_large_value_are_sent_as_one_gzip_member() {
    const BLOCK_BYTES: usize = 128 * 1024;
    let server = TestServer::start_with_settings(&[("compression", "gzip")]);
    let generate_text = |text_bytes| {
        (0..).flat_map(|line_number| format!("line {line_number}\n").into_bytes()).take(text_bytes).collect()
    };
    let values: [Vec<u8>; 5] = [
        generate_text(BLOCK_BYTES),
        generate_text(2 * BLOCK_BYTES),
        generate_text(3 * BLOCK_BYTES + 5000),
        generate_text(BLOCK_BYTES + 1),
        [
            generate_random_bytes(1, BLOCK_BYTES),
            generate_text(BLOCK_BYTES),
            generate_random_bytes(2, BLOCK_BYTES + 70_000),
        ]
        .concat(),
    ];
    for value in values {
        server.send_put("/caches/c/k", &[], &value);
        // Large values are compressed in the background.
        let mut attempts = (0..20_000).map(|_| {
            std::thread::sleep(std::time::Duration::from_millis(5));
            server.send_request("GET /caches/c/k", &["Accept-Encoding: gzip"])
        });
        let response = attempts.find(|response| response.get_header("content-encoding") == "gzip").unwrap();
        assert!(response.body.len() < value.len() && decompress_gzip(&response.body) == value);
        assert_eq!(response.get_header("content-length"), response.body.len().to_string());

        let identity_response = server.send_request("GET /caches/c/k", &[]);
        assert!(identity_response.body == value && identity_response.get_header("vary") == "Accept-Encoding");
        server
            .send_request("DELETE /caches/c/k", &[&format!("If-Match: {}", response.get_header("etag"))])
            .assert_status(204);
    }
}

#[test]
fn gzip_value_is_sent_without_decompression() {
    let server = TestServer::start_with_settings(&[("compression", "gzip")]);
    let value = "a line of text\n".repeat(500);
    let put_response = server.send_put("/caches/c/k", &[], &value);
    let response = server.send_request("GET /caches/c/k", &["Accept-Encoding: br, GZIP;q=0.5"]);
    assert_eq!(
        (response.get_header("content-encoding"), response.get_header("vary")),
        ("gzip", "Accept-Encoding")
    );
    assert_eq!(server.state.store.codecs.get_stats().decompression_count, 0);
    assert_eq!(decompress_gzip(&response.body), value.as_bytes());

    assert_eq!(server.send_request("GET /caches/c/k", &["Accept-Encoding: gzip;q=0"]).get_text(), value);
    assert_eq!(
        server.send_request("GET /caches/c/k", &["Accept-Encoding: gzip", "Range: bytes=2-5"]).get_text(),
        "line"
    );
    assert_ne!(response.get_header("etag"), put_response.get_header("etag"));
    server
        .send_put("/caches/c/k", &[&format!("If-Match: {}", response.get_header("etag"))], "new")
        .assert_status(204);
}

#[test]
fn cache_listing_is_paginated_and_delete_clears_one_cache() {
    let server = TestServer::start_with_maxmemory("64mb");
    server.connect().run_command(&[
        b"EVAL",
        b"for n = 1, 300 do redis.call('MSET', 'a*::' .. n, 1, 'ab::' .. n, 1, n, 1) end",
        b"0",
    ]);
    let caches = server.send_request("GET /caches", &[]).parse_json();
    assert_eq!(caches["caches"][0], serde_json::json!({ "name": "a*", "keys": 300, "url": "/caches/a%2A" }));

    let mut next_url = Some("/caches/a%2A?count=50".to_owned());
    let mut page_count = 0;
    let mut keys = Vec::new();
    while let Some(target) = next_url {
        let page = server.send_request(&format!("GET {target}"), &[]).parse_json();
        keys.extend(
            page["keys"]
                .as_array()
                .unwrap()
                .iter()
                .map(|key| key["key"].as_str().unwrap().parse::<u32>().unwrap()),
        );
        next_url = page["next"].as_str().map(String::from);
        page_count += 1;
    }
    keys.sort_unstable();
    assert!(keys.into_iter().eq(1..=300) && page_count > 3);
    assert_eq!(server.send_request("DELETE /caches/a%2A", &[]).parse_json()["deleted"], 300);
    assert_eq!(server.state.store.get_database_stats(0).key_count, 600);
}

#[test]
fn invalid_requests_return_error_code_and_change_nothing() {
    let server = TestServer::start_with_maxmemory("32mb");
    server.send_put("/caches/c/k", &[], "kept");
    for target in [
        "/caches/c/k?ttl=0",
        "/caches/c/k?tll=5",
        "/caches/c/k?ttl=1&ttl=2",
        "/caches/a::b/k",
        "/caches/a:/k",
        "/caches//k",
        "/caches/c/",
    ] {
        server.send_put(target, &[], "x").assert_error(400, "bad_request");
    }
    server.send_put("/caches/c/k", &["Content-Encoding: gzip"], "x").assert_error(415, "encoded_body");
    server.send_put("/caches/c/k", &[], vec![0; 12 << 20]).assert_error(413, "too_large");
    server.send_put(&format!("/caches/c/{}", "k".repeat(9000)), &[], "x").assert_error(414, "too_large");
    server.send_request("GET /caches/c/k", &[&format!("X-Long: {}", "x".repeat(100_000))]).assert_status(431);

    let chunk = [&b"100000\r\n"[..], &[0; 1 << 20], b"\r\n"].concat();
    let oversized_request =
        [&b"PUT /caches/c/k HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"[..], &chunk.repeat(12)].concat();
    HttpResponse::read_from(server.send_raw_http(&oversized_request)).assert_error(413, "too_large");
    let truncated_request =
        server.send_raw_http(b"PUT /caches/c/k HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf");
    truncated_request.shutdown(std::net::Shutdown::Write).unwrap();
    HttpResponse::read_from(truncated_request).assert_error(400, "bad_request");

    server.run_redis_command("SADD c::set a");
    server.send_request("GET /caches/c/set", &[]).assert_error(409, "wrong_type");
    assert_eq!(
        server.send_request("POST /caches/c/k", &[]).assert_status(405).get_header("allow"),
        "GET, HEAD, PUT, DELETE, OPTIONS"
    );
    assert_eq!(
        server.send_request("OPTIONS /caches", &[]).assert_status(204).get_header("allow"),
        "GET, HEAD, OPTIONS"
    );
    assert_eq!(server.send_request("GET /caches/c/k", &[]).get_text(), "kept");
}

#[test]
fn rejected_upload_announces_that_the_connection_closes() {
    let server =
        TestServer::start_with_settings(&[("maxmemory", "32mb"), ("maxmemory-policy", "noeviction")]);
    let value = generate_random_bytes(0, 500_000);
    assert!((0..100).any(|index| server.send_put(&format!("/caches/c/{index}"), &[], &value).status == 507));
    for (target, body_bytes, status) in [("k", 4 << 20, 507), ("k", 12 << 20, 413), ("k?ttl=0", 1 << 20, 400)]
    {
        let head = format!(
            "PUT /caches/c/{target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {body_bytes}\r\n\r\n"
        );
        let stream = server.send_raw_http(&[head.into_bytes(), vec![0; body_bytes]].concat());
        assert_eq!(HttpResponse::read_from(stream).assert_status(status).get_header("connection"), "close");
    }
}

#[test]
fn full_cache_with_noeviction_returns_507() {
    let server =
        TestServer::start_with_settings(&[("maxmemory", "16mb"), ("maxmemory-policy", "noeviction")]);
    let mut responses = (0..40).map(|index| {
        server.send_put(&format!("/caches/c/{index}"), &[], generate_random_bytes(index, 500_000))
    });
    responses.find(|response| response.status != 201).unwrap().assert_error(507, "out_of_memory");
    server.send_request("DELETE /caches/c/0", &[]).assert_status(204);
}

#[test]
fn entry_on_disk_keeps_content_type_and_etag() {
    let directory = tempfile::TempDir::new().unwrap();
    let disk_settings =
        [("disk-path", directory.path().to_str().unwrap()), ("disk-size", "64mb"), ("disk-eager", "yes")];
    let server = TestServer::start_with_settings(&[&disk_settings[..], &[("maxmemory", "64mb")]].concat());
    for body in [generate_random_bytes(1, 5000), generate_random_bytes(2, 300_000)] {
        let put_response = server.send_put("/caches/images/a", &["Content-Type: image/png"], &body);
        let response = server.send_request("GET /caches/images/a", &[]).assert_status(200);
        assert_eq!(
            [response.get_header("content-type"), response.get_header("etag")],
            ["image/png", put_response.get_header("etag")]
        );
        assert!(response.body == body);
    }
    let disk_stats = &server.send_request("GET /stats", &[]).parse_json()["disk"];
    assert_eq!([&disk_stats["disk_reads"], &disk_stats["disk_reads_in_place"]], [2, 0]);
}
