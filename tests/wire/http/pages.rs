//! The read-through cache under `/pages`.

use std::io::{BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, RwLock};
use std::thread;

use super::auth::format_basic_auth;
use super::{HttpHead, HttpResponse};
use crate::embedded::TestServer;

/// A server with a mock origin, which returns the query's `name=value` pairs as response headers.
struct ProxyFixture {
    server: TestServer,
    origin_requests: Arc<Mutex<Vec<HttpHead>>>,
    /// The origin delays its responses while this is write-locked.
    origin_pause: Arc<RwLock<()>>,
}

impl ProxyFixture {
    fn start_with_settings(settings: &[(&str, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/base/", listener.local_addr().unwrap());
        let server = TestServer::start_with_settings(
            &[&[("origin", &*url), ("http-port", "1"), ("origin-timeout", "100")], settings].concat(),
        );
        let fixture = Self { server, origin_requests: Arc::default(), origin_pause: Arc::default() };
        let origin_state = (Arc::clone(&fixture.origin_requests), Arc::clone(&fixture.origin_pause));
        thread::spawn(move || {
            for (mut stream, (origin_requests, origin_pause)) in
                listener.incoming().flatten().zip(std::iter::repeat(origin_state))
            {
                thread::spawn(move || {
                    let request = HttpHead::read_from(&mut BufReader::new(&stream));
                    let mut origin_requests = origin_requests.lock().unwrap();
                    origin_requests.push(request.clone());
                    let response = build_origin_response(&request, origin_requests.len());
                    drop(origin_requests);
                    drop(origin_pause.read());
                    // The server may have timed out and closed the connection.
                    let _ = stream.write_all(response.as_bytes());
                });
            }
        });
        fixture
    }

    /// Returns the `X-Cache` header and the body of the response for `target`.
    fn get_page(&self, target: &str, headers: &[&str]) -> String {
        let page = self.server.send_request(&format!("GET /pages{target}"), headers);
        format!("{} {}", page.get_header("x-cache"), page.get_text())
    }

    fn list_origin_requests(&self) -> Vec<HttpHead> {
        self.origin_requests.lock().unwrap().clone()
    }

    /// Sends `client_count` concurrent requests for `target`. Once all have missed the cache, it calls
    /// `during_fetch`, and then lets the origin respond.
    fn send_concurrent_requests(
        &self,
        target: &str,
        client_count: u64,
        during_fetch: impl FnOnce(),
    ) -> Vec<HttpResponse> {
        let pause_guard = self.origin_pause.write().unwrap();
        let initial_miss_count = self.server.state.store.get_operation_stats().miss_count;
        let streams: Vec<_> = (0..client_count)
            .map(|_| self.server.start_request(&format!("GET /pages{target}"), &[], b""))
            .collect();
        while self.server.state.store.get_operation_stats().miss_count < initial_miss_count + client_count {
            thread::yield_now();
        }
        during_fetch();
        drop(pause_guard);
        streams.into_iter().map(HttpResponse::read_from).collect()
    }
}

/// Builds the origin's response. Its body is `fetch_number`, the language, the API key, and `size` spaces.
fn build_origin_response(request: &HttpHead, fetch_number: usize) -> String {
    let query = request.get_target_or_status().split_once('?').map_or("", |(_, query)| query);
    let header_lines: String = form_urlencoded::parse(query.as_bytes())
        .map(|(name, value)| format!("{name}: {value}\r\n"))
        .collect();
    let response_headers = HttpHead(header_lines);
    let status = response_headers.get_header("status").parse().unwrap_or(200);
    let padding_bytes = response_headers.get_header("size").parse().unwrap_or(0);
    let body = format!(
        "{fetch_number}{}{}{}",
        request.get_header("accept-language"),
        request.get_header("x-api-key"),
        " ".repeat(padding_bytes)
    );
    format!("HTTP/1.1 {status} Whatever\r\nConnection: close\r\n{}\r\n{body}", response_headers.0)
}

#[test]
fn page_is_cached_until_max_age_or_purge() {
    let fixture = ProxyFixture::start_with_settings(&[("origin-ttl", "100")]);
    let short_ttl_target = "/a?cache-control=max-age%3D10&etag=%22v1%22";
    assert_eq!(
        [short_ttl_target, short_ttl_target, "/b", "/b"].map(|target| fixture.get_page(target, &[])),
        ["MISS 1", "HIT 1", "MISS 2", "HIT 2"]
    );
    assert_eq!(fixture.list_origin_requests()[1].get_target_or_status(), "/base/b");
    fixture
        .server
        .send_request(&format!("GET /pages{short_ttl_target}"), &["If-None-Match: \"v1\""])
        .assert_status(304);

    fixture.server.state.store.clock.advance_time(10_000);
    assert_eq!(fixture.get_page(short_ttl_target, &[]), "MISS 3");
    assert_eq!(fixture.server.send_request("GET /pages/b", &[]).get_header("age"), "10");
    fixture.server.send_request("DELETE /pages/b", &[]).assert_status(204);
    assert_eq!(fixture.get_page("/b", &[]), "MISS 4");
}

#[test]
fn concurrent_misses_share_one_fetch() {
    for target in ["/plain", "/varied?vary=accept-language"] {
        let fixture = ProxyFixture::start_with_settings(&[]);
        assert!(
            fixture.send_concurrent_requests(target, 100, || {}).iter().all(|page| page.get_text() == "1")
        );
        assert_eq!(fixture.list_origin_requests().len(), 1);
    }
}

#[test]
fn waiters_for_private_page_fetch_separately() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    let mut pages: Vec<_> = fixture
        .send_concurrent_requests("/a?cache-control=private", 20, || {})
        .into_iter()
        .map(|page| page.body)
        .collect();
    pages.sort();
    pages.dedup();
    assert_eq!((pages.len(), fixture.server.state.store.get_database_stats(0).key_count), (20, 0));
}

#[test]
fn purge_during_fetch_prevents_caching_stale_page() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    fixture.send_concurrent_requests("/a", 1, || drop(fixture.server.send_request("DELETE /pages/a", &[])));
    assert_eq!(fixture.get_page("/a", &[]), "MISS 2");
}

#[test]
fn private_responses_are_not_cached() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    for target in [
        "/a?cache-control=public&set-cookie=a%3Db",
        "/a?cache-control=no-store",
        "/a?vary=*",
        "/a?status=500",
    ] {
        assert!(
            [(); 2].map(|()| fixture.get_page(target, &[])).iter().all(|page| page.starts_with("MISS")),
            "{target}"
        );
    }
    let pages = [&["Cookie: a=b"][..], &["Authorization: Bearer t"], &[], &["Cookie: a=b"], &[]]
        .map(|headers| fixture.get_page("/b", headers));
    assert_eq!(pages, ["MISS 9", "MISS 10", "MISS 11", "MISS 12", "HIT 11"]);
    assert_eq!(
        (
            fixture.list_origin_requests()[8].get_header("cookie"),
            fixture.list_origin_requests()[9].get_header("authorization")
        ),
        ("a=b", "Bearer t")
    );
}

#[test]
fn variants_are_cached_separately_and_purged_together() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    let target = "/a?vary=Accept-Encoding,Accept-Language";
    let get_page_in_language =
        |language| fixture.get_page(target, &[&format!("Accept-Language: {language}")]);
    assert_eq!(
        ["en", "fr", "en", "fr"].map(get_page_in_language),
        ["MISS 1en", "MISS 2fr", "HIT 1en", "HIT 2fr"]
    );
    // A hop-by-hop header is not forwarded to the origin, so it must not select a variant.
    assert_eq!(fixture.get_page(target, &["Accept-Language: de", "Connection: accept-language"]), "MISS 3");
    assert_eq!(get_page_in_language("de"), "MISS 4de");
    fixture.server.send_request(&format!("DELETE /pages{target}"), &[]).assert_status(204);
    assert_eq!(["fr", "en"].map(get_page_in_language), ["MISS 5fr", "MISS 6en"]);
}

#[test]
fn request_cannot_change_origin_or_leak_server_password() {
    let fixture = ProxyFixture::start_with_settings(&[("requirepass", "s3cret")]);
    let auth_header = &*format_basic_auth("default:s3cret");
    fixture.server.send_request("GET /pages/a", &[]).assert_status(401);
    for target in ["/../secret", "/%2e%2E/secret", "/a%2f..%5csecret", "/..;/secret"] {
        fixture.server.send_request(&format!("GET /pages{target}"), &[auth_header]).assert_status(400);
    }
    let headers = [
        auth_header,
        "Host: other.invalid",
        "X-Forwarded-Host: other.invalid",
        "Proxy-Authorization: Bearer s3cret",
    ];
    let redirect_response = fixture
        .server
        .send_request("GET /pages//@x.invalid/?status=302&location=/elsewhere", &headers)
        .assert_status(302);
    assert_eq!(redirect_response.get_header("location"), "/elsewhere");
    let [HttpHead(origin_request)] = &fixture.list_origin_requests()[..] else {
        panic!("one fetch is expected")
    };
    assert!(
        origin_request.starts_with("GET /base//@x.invalid/?")
            && !origin_request.contains("other")
            && !origin_request.contains("authorization"),
        "{origin_request}"
    );
    assert_eq!([(); 2].map(|()| fixture.get_page("/a", &[auth_header])), ["MISS 2", "HIT 2"]);
}

#[test]
fn read_only_user_populates_cache_but_cannot_purge() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    fixture.server.run_redis_command("ACL SETUSER reader on >pw %R~pages::/open/* +get +del");
    let auth_header = &*format_basic_auth("reader:pw");
    assert_eq!([(); 2].map(|()| fixture.get_page("/open/a", &[auth_header])), ["MISS 1", "HIT 1"]);
    fixture.server.send_request("DELETE /pages/open/a", &[auth_header]).assert_status(403);
    fixture.server.send_request("GET /pages/closed", &[auth_header, "Cookie: a=b"]).assert_status(403);
}

#[test]
fn oversized_page_is_forwarded_without_caching() {
    let fixture = ProxyFixture::start_with_settings(&[("maxmemory", "32mb")]);
    for (padding_bytes, second_status) in [(1_000_000, "HIT"), (5_000_000, "MISS")] {
        for expected_status in ["MISS", second_status] {
            let page = fixture.server.send_request(&format!("GET /pages/a?size={padding_bytes}"), &[]);
            assert_eq!((page.get_header("x-cache"), page.body.len()), (expected_status, padding_bytes + 1));
        }
    }
}

#[test]
fn origin_failure_returns_502_and_timeout_returns_504() {
    let fixture = ProxyFixture::start_with_settings(&[("origin-timeout", "1")]);
    fixture.server.send_request("GET /pages/a?content-length=99", &[]).assert_error(502, "origin_failed");
    let _pause_guard = fixture.origin_pause.write().unwrap();
    fixture.server.send_request("GET /pages/a", &[]).assert_error(504, "origin_too_slow");
}

#[test]
fn an_unknown_header_is_part_of_the_key_and_is_purged_with_the_page() {
    let alice_headers: &[&str] = &["X-Api-Key: alice"];
    let bob_headers: &[&str] = &["X-Api-Key: bob"];
    for target in ["/a", "/a?vary=accept-language", "/a?cache-control=public"] {
        let fixture = ProxyFixture::start_with_settings(&[]);
        let get_page = |headers| fixture.get_page(target, headers);
        assert_eq!([alice_headers, bob_headers, &[]].map(get_page), ["MISS 1alice", "MISS 2bob", "MISS 3"]);
        assert_eq!([alice_headers, bob_headers, &[]].map(get_page), ["HIT 1alice", "HIT 2bob", "HIT 3"]);
        assert!(
            !fixture
                .server
                .send_request("GET /caches/pages", &[])
                .assert_status(200)
                .get_text()
                .contains("alice")
        );
        fixture.server.send_request(&format!("DELETE /pages{target}"), &[]).assert_status(204);
        assert_eq!([&[], bob_headers, alice_headers].map(get_page), ["MISS 4", "MISS 5bob", "MISS 6alice"]);
        assert_eq!([&[], bob_headers, alice_headers].map(get_page), ["HIT 4", "HIT 5bob", "HIT 6alice"]);
        fixture.server.send_request(&format!("DELETE /pages{target}"), &[]).assert_status(204);
        assert_eq!([bob_headers, alice_headers].map(get_page), ["MISS 7bob", "MISS 8alice"]);
    }
}

#[test]
fn the_key_depends_on_header_names_and_values_but_not_on_their_order() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    let requests: [&[&str]; 8] = [
        &["A: 1", "B: 2"],
        &["B: 2", "A: 1"],
        &["A: 2", "B: 1"],
        &["A: 1", "A: 2"],
        &["A: "],
        &["User_Agent: x"],
        &["Accept: application/json"],
        &[],
    ];
    let expected = ["MISS 1", "HIT 1", "MISS 2", "MISS 3", "MISS 4", "MISS 5", "MISS 6", "MISS 7"];
    assert_eq!(requests.map(|headers| fixture.get_page("/a", headers)), expected);
}

#[test]
fn only_the_pages_route_serves_a_variant() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    let (server, headers) = (&fixture.server, ["X-Api-Key: alice"]);
    assert_eq!(fixture.get_page("/me", &headers), "MISS 1alice");
    let mut variant_keys = Vec::new();
    server.state.store.lock_worker_context(0).scan_keys(0, 0, 1_000_000, |key, _| {
        variant_keys.extend(key.contains(&b' ').then(|| String::from_utf8_lossy(key).replace(' ', "%20")));
    });
    let [variant_key] = &variant_keys[..] else { panic!("expected one variant: {variant_keys:?}") };
    let entry_path = variant_key.replace("pages::", "/caches/pages/");

    let listing = server.send_request("GET /caches/pages", &[]).assert_status(200).get_text().to_owned();
    assert_eq!(listing.matches("\"url\"").count(), 1, "{listing}");
    assert!(!listing.contains("%20"), "{listing}");
    assert!(server.send_request("GET /caches", &[]).assert_status(200).get_text().contains("\"keys\":1,"));
    server.send_request(&format!("GET {entry_path}"), &[]).assert_status(404);
    server.send_request(&format!("GET /keys?key={variant_key}"), &[]).assert_status(404);

    assert_eq!(fixture.get_page("/me", &headers), "HIT 1alice");
    server.send_request(&format!("DELETE {entry_path}"), &[]).assert_status(204);
    assert_eq!(fixture.get_page("/me", &headers), "MISS 2alice");
}

#[test]
fn accept_is_part_of_the_key_unless_it_prefers_a_browser_type() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    for (accept, expected) in [
        ("application/json, text/plain, */*", "MISS 1"),
        ("text/html,application/xml;q=0.9,*/*;q=0.8", "MISS 2"),
        ("*/*", "HIT 2"),
        ("text/css,*/*;q=0.1", "HIT 2"),
        ("image/avif,image/webp,*/*;q=0.8", "HIT 2"),
        ("*/*;q=0.1, application/json", "MISS 3"),
        ("image/png", "MISS 4"),
        ("application/json, text/plain, */*", "HIT 1"),
    ] {
        assert_eq!(fixture.get_page("/a", &[&format!("Accept: {accept}")]), expected, "{accept}");
    }
}

#[test]
fn concurrent_misses_share_a_fetch_only_with_the_same_api_key() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    let api_keys = ["alice", "bob", "carol"].repeat(5);
    let pause_guard = fixture.origin_pause.write().unwrap();
    let send_request =
        |api_key| fixture.server.start_request("GET /pages/a", &[&format!("X-Api-Key: {api_key}")], b"");
    let streams: Vec<_> = api_keys.iter().map(send_request).collect();
    while fixture.server.state.store.get_operation_stats().miss_count < api_keys.len() as u64 {
        thread::yield_now();
    }
    drop(pause_guard);
    for (stream, api_key) in streams.into_iter().zip(api_keys) {
        assert_eq!(&HttpResponse::read_from(stream).get_text()[1..], api_key);
    }
    assert_eq!(fixture.list_origin_requests().len(), 3);
}

#[test]
fn browser_and_tracing_headers_share_one_entry() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    let target = "/a?x-request-id=first";
    let browser_headers = [
        "User-Agent: Mozilla/5.0",
        "Accept: text/html,application/xml;q=0.9,*/*;q=0.8",
        "Accept-Language: en",
        "Accept-Encoding: gzip, br",
        "Sec-Ch-Ua-Platform: Linux",
        "Sec-Fetch-Site: same-origin",
        "Upgrade-Insecure-Requests: 1",
        "Traceparent: 00-1-2-01",
        "X-Request-Id: first",
        "Baggage: user=private",
        "Origin: http://private.invalid",
        "Referer: http://private.invalid/reset",
    ];
    assert_eq!(fixture.get_page(target, &browser_headers), "MISS 1en");
    let origin_request = &fixture.list_origin_requests()[0];
    assert_eq!(origin_request.get_header("traceparent"), "00-1-2-01");
    assert!(!origin_request.0.contains("private"), "{}", origin_request.0);

    let page = fixture
        .server
        .send_request(&format!("GET /pages{target}"), &["User-Agent: curl", "X-Request-Id: second"]);
    assert_eq!(
        ["x-cache", "x-request-id", "proxy-larder-keyed"].map(|name| page.get_header(name)),
        ["HIT", "", ""]
    );
}

#[test]
fn page_with_content_language_varies_by_language() {
    let fixture = ProxyFixture::start_with_settings(&[]);
    let get_page =
        |language| fixture.get_page("/a?content-language=x", &[&format!("Accept-Language: {language}")]);
    assert_eq!(["en", "fr", "en"].map(get_page), ["MISS 1en", "MISS 2fr", "HIT 1en"]);
}

#[test]
fn a_page_that_the_first_release_cached_is_fetched_again() {
    // A page and a vary marker, with their metadata as 0.1.0 wrote it.
    for (status, header_lines) in [(200_u16, &b"content-type:text/plain\n"[..]), (1, b"vary:accept\n")] {
        let fixture = ProxyFixture::start_with_settings(&[]);
        fixture.server.run_redis_command("SET pages::/a alice");
        {
            let mut store = fixture.server.state.store.lock_worker_context(0);
            let metadata = [&[0; 16][..], &status.to_le_bytes(), header_lines].concat();
            store.set_string_metadata(store.hash_key(0, b"pages::/a"), &metadata);
        }
        assert_eq!([(); 2].map(|()| fixture.get_page("/a", &[])), ["MISS 1", "HIT 1"]);
        assert_eq!(fixture.server.state.store.get_database_stats(0).key_count, 1);
    }
}
