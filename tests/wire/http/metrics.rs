//! The metrics, statistics and OpenAPI routes.

use crate::embedded::TestServer;

#[test]
fn metrics_and_stats_count_http_requests_as_commands() {
    let server = TestServer::start_with_maxmemory("64mb");
    server.send_put("/caches/c/k?ttl=9", &["Content-Type: text/plain"], "value");
    for key in ["k", "k", "none"] {
        server.send_request(&format!("GET /caches/c/{key}"), &[]);
    }
    let key_info = server.send_request("GET /keys?key=c::k", &[]).parse_json();
    assert_eq!(
        (&key_info["ttl"], &key_info["content_type"], &key_info["start"]),
        (&9.into(), &"text/plain".into(), &"value".into())
    );

    let metrics_response = server.send_request("GET /metrics", &[]).assert_status(200);
    for expected_line in [
        "# TYPE larder_hits_total counter",
        "larder_hits_total 2",
        "larder_misses_total 1",
        "larder_memory_limit_bytes 67108864",
        "larder_keys{db=\"0\"} 1",
        "larder_command_calls_total{command=\"get\"} 4",
        "larder_command_duration_seconds_bucket{le=\"+Inf\"} 6",
    ] {
        assert!(
            metrics_response.get_text().lines().any(|actual_line| actual_line == expected_line),
            "{expected_line} in {}",
            metrics_response.get_text()
        );
    }
    let stats = server.send_request("GET /stats", &[]).parse_json();
    assert_eq!(
        (&stats["compression"]["raw_bytes"], &stats["keyspace"]["db0"]["expires"]),
        (&5.into(), &1.into())
    );
}

#[test]
fn openapi_document_lists_allowed_methods_of_each_path() {
    let server = TestServer::start_with_settings(&[("origin", "http://127.0.0.1:1"), ("http-port", "1")]);
    for (path, operations) in
        server.send_request("GET /openapi.json", &[]).parse_json()["paths"].as_object().unwrap()
    {
        let options_response =
            server.send_request(&format!("OPTIONS {}", path.replace(['{', '}'], "")), &[]).assert_status(204);
        for method in ["get", "put", "delete", "post"] {
            assert_eq!(
                operations.get(method).is_some(),
                options_response.get_header("allow").contains(&method.to_uppercase()),
                "{method} {path}"
            );
        }
    }
}
