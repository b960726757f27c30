//! HTTP authentication, ACLs and cross-site request protection.

use base64::Engine;

use super::HttpResponse;
use crate::embedded::{TestServer, create_bulk_reply};

pub fn format_basic_auth(credentials: &str) -> String {
    format!("Authorization: Basic {}", base64::engine::general_purpose::STANDARD.encode(credentials))
}

#[test]
fn password_protects_every_data_route() {
    let server = TestServer::start_with_settings(&[("requirepass", "s3:cret")]);
    for target in ["/", "/caches", "/caches/c", "/caches/c/k", "/keys?key=k", "/metrics", "/stats"] {
        let send_get = |headers: &[&str]| server.send_request(&format!("GET {target}"), headers);
        assert!(send_get(&[]).assert_status(401).get_header("www-authenticate").starts_with("Basic"));
        for invalid_header in
            [&*format_basic_auth("default:no"), "Authorization: Bearer no", "Authorization: Digest s3:cret"]
        {
            send_get(&[invalid_header]).assert_error(401, "unauthorized");
        }
        for valid_header in [
            &*format_basic_auth(":s3:cret"),
            "Authorization: bearer s3:cret",
            "Authorization: Bearer default:s3:cret",
        ] {
            assert_ne!(send_get(&[valid_header]).status, 401, "{target} {valid_header}");
        }
    }
    server.send_request("GET /healthz", &[]).assert_status(200);
}

#[test]
fn authentication_applies_to_one_request_only() {
    let server = TestServer::start_with_settings(&[("requirepass", "s3cret")]);
    let pipelined_requests = b"GET /caches HTTP/1.1\r\nAuthorization: Bearer s3cret\r\n\r\nGET /caches HTTP/1.1\r\nConnection: close\r\n\r\n";
    assert!(
        HttpResponse::read_from(server.send_raw_http(pipelined_requests))
            .assert_status(200)
            .get_text()
            .contains("HTTP/1.1 401")
    );
}

#[test]
fn acl_rules_apply_to_http_requests() {
    let server = TestServer::start_with_maxmemory("64mb");
    server.run_redis_command("MSET mine::k 1 theirs::k 2 inbox::k 3");
    server.run_redis_command("ACL SETUSER ann on >pw ~mine::* %W~inbox::* +@all -info");
    let auth_header = &*format_basic_auth("ann:pw");
    server.send_put("/caches/mine/k", &[auth_header], "new").assert_status(204);
    for request_line in [
        "GET /caches/theirs/k",
        "PUT /caches/theirs/k",
        "DELETE /caches/theirs/k",
        "GET /keys?key=theirs::k",
        "GET /metrics",
    ] {
        server.send_request(request_line, &[auth_header]).assert_error(403, "forbidden");
    }
    server.send_put("/caches/inbox/k", &[auth_header, "If-Match: \"a guess\""], "x").assert_status(403);
    assert!(!server.send_request("GET /caches", &[auth_header]).get_text().contains("theirs"));
    assert_eq!(
        server.send_request("GET /caches/theirs", &[auth_header]).parse_json()["keys"],
        serde_json::json!([])
    );
    assert_eq!(server.send_request("DELETE /caches/theirs", &[auth_header]).parse_json()["deleted"], 0);
}

#[test]
fn paused_request_is_checked_against_current_acl_rules() {
    let server = TestServer::start_with_settings(&[("user", "ann on >pw ~* +@all")]);
    server.run_redis_command("SET c::k old");
    server.run_redis_command("CLIENT PAUSE 600000 WRITE");
    let paused_request = server.start_request("PUT /caches/c/k", &[&format_basic_auth("ann:pw")], b"new");
    while !server.send_request("GET /stats", &[]).get_text().contains(r#""blocked_clients":1"#) {}
    server.run_redis_command("ACL SETUSER ann -set");
    server.run_redis_command("CLIENT UNPAUSE");
    HttpResponse::read_from(paused_request).assert_error(403, "forbidden");
    assert_eq!(server.run_redis_command("GET c::k"), create_bulk_reply(b"old"));
}

#[test]
fn cross_site_and_dns_rebinding_requests_are_rejected() {
    let server = TestServer::start_with_settings(&[("http-hosts", "cache.example")]);
    let send_put = |headers: &[&str]| server.send_put("/caches/c/k", headers, "<script></script>").status;
    let cross_site_headers: [&[&str]; 5] = [
        &["Sec-Fetch-Site: cross-site"],
        &["Sec-Fetch-Site: same-site"],
        &["Host: localhost:80", "Origin: http://localhost:81"],
        &["Host: localhost", "Origin: null"],
        &["Host: rebound.example:80", "Origin: http://rebound.example:80"],
    ];
    assert_eq!(cross_site_headers.map(send_put), [403; 5]);
    assert_eq!(
        send_put(&["Host: localhost:80", "Origin: http://localhost:80", "Content-Type: text/html"]),
        201
    );
    for host in ["127.0.0.1:80", "[::1]:80", "larder", "Cache.Example:80"] {
        let page = server.send_request("GET /caches/c/k", &[&format!("Host: {host}")]).assert_status(200);
        assert_eq!(
            (page.get_header("content-security-policy"), page.get_header("x-content-type-options")),
            ("sandbox", "nosniff")
        );
    }
}

#[test]
fn connections_beyond_maxclients_get_503() {
    let server = TestServer::start_with_settings(&[("maxclients", "1")]);
    let mut first_client = server.connect();
    first_client.run_command(&[b"PING"]);
    server.send_request("GET /caches", &[]).assert_error(503, "unavailable");
}
