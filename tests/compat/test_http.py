"""Tests the HTTP port with curl, nginx as the origin, promtool, Schemathesis and Chromium."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest
import redis
from playwright.sync_api import expect, sync_playwright

from harness import servers

# Each response body is a unique request ID, so equal bodies come from the same origin fetch.
NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid;
events { worker_connections 1024; }
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    ssl_certificate CERTIFICATE_DIRECTORY/server.pem; ssl_certificate_key CERTIFICATE_DIRECTORY/server.key;
    server {
        listen 127.0.0.1:HTTP_PORT; listen 127.0.0.1:HTTPS_PORT ssl;
        location /public { expires 1h; limit_rate 200; return 200 "$request_id"; }
        location /private { add_header Cache-Control private; return 200 "$request_id"; }
        location /cookie { expires 1h; add_header Set-Cookie a=b; return 200 "$request_id"; }
        location / { default_type text/plain; return 200 "$request_id"; }
    }
}
"""


@dataclass
class HttpServer:
    url: str
    port: int
    redis_client: redis.Redis


@contextmanager
def run_http_server(*flags, password=None):
    port = servers.find_free_port()
    password_flags = ["--requirepass", password] if password else []
    with servers.run_larder(
        "--maxmemory", "256mb", "--http-port", str(port), *flags, *password_flags
    ) as server:
        yield HttpServer(
            f"http://127.0.0.1:{port}", port, redis.Redis("127.0.0.1", server.port, password=password)
        )


@pytest.fixture
def origin_ports(tmp_path, certificate_directory):
    """Runs nginx as the origin server, and yields its HTTP port and its HTTPS port."""
    https_port = servers.find_free_port()
    config_path = tmp_path / "nginx.conf"
    config_path.write_text(
        NGINX_CONFIG.replace("CERTIFICATE_DIRECTORY", str(certificate_directory)).replace(
            "HTTPS_PORT", str(https_port)
        )
    )
    start_command = (
        f"sed -i s/HTTP_PORT/{{port}}/ {config_path} && exec nginx -e stderr -p {tmp_path} -c {config_path}"
    )
    with servers.run_server("sh", "-c", start_command) as nginx:
        yield nginx.port, https_port


@pytest.fixture
def http_server(origin_ports):
    with run_http_server("--origin", f"http://127.0.0.1:{origin_ports[0]}") as http_server:
        yield http_server


def run_curl(*arguments, **options):
    command = ["curl", "--silent", "--noproxy", "*", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=60, **options).stdout


def test_a_document_is_read_back_by_both_protocols_and_then_expires(http_server):
    url = f"{http_server.url}/caches/books/42"
    document = '<book id="42"/>'
    run_curl("-X", "PUT", url, "-H", "Content-Type: application/xml", "--data-binary", document)
    assert run_curl(url, "--write-out", " %{content_type}") == f"{document} application/xml"
    assert http_server.redis_client.get("books::42") == document.encode()
    run_curl("-X", "PUT", f"{url}?ttl=1", "--data-binary", document)
    time.sleep(1.1)
    assert '"not_found"' in run_curl(url)


@pytest.mark.parametrize(("page", "expected_fetch_count"), [("public", 1), ("private", 500), ("cookie", 500)])
def test_concurrent_requests_are_coalesced_only_for_shareable_responses(
    http_server, page, expected_fetch_count
):
    with ExitStack() as stack:
        clients = [
            stack.enter_context(socket.create_connection(("127.0.0.1", http_server.port))) for _ in range(500)
        ]
        for client in clients:
            client.sendall(f"GET /pages/{page} HTTP/1.0\r\n\r\n".encode())
        responses = [client.makefile("rb").read() for client in clients]
    assert {response.split()[1] for response in responses} == {b"200"}
    assert len({response.split()[-1] for response in responses}) == expected_fetch_count


def test_an_https_origin_must_be_trusted(origin_ports, certificate_directory, monkeypatch):
    for ca_file, expected_status in [("ca.pem", "200"), ("client.pem", "502")]:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate_directory / ca_file))
        with run_http_server("--origin", f"https://127.0.0.1:{origin_ports[1]}") as http_server:
            assert run_curl(f"{http_server.url}/pages/a", "--write-out", "%{http_code}").endswith(
                expected_status
            )


def test_the_http_port_uses_the_tls_settings(certificate_directory):
    flags = ["--tls-port", str(servers.find_free_port())]
    for flag, name in [("cert", "server.pem"), ("key", "server.key"), ("ca-cert", "ca.pem")]:
        flags += [f"--tls-{flag}-file", str(certificate_directory / name)]
    with run_http_server(*flags) as http_server:
        https_arguments = [f"https://127.0.0.1:{http_server.port}/healthz", "--cacert", "ca.pem"]
        assert (
            run_curl(
                *https_arguments, "--cert", "client.pem", "--key", "client.key", cwd=certificate_directory
            )
            == "ok\n"
        )
        assert run_curl(*https_arguments, cwd=certificate_directory) == ""
        assert "ok" not in run_curl(f"{http_server.url}/healthz")


def test_promtool_accepts_the_metrics(http_server):
    http_server.redis_client.pipeline().set("a", "b").incr("a").execute(raise_on_error=False)
    metrics = run_curl(f"{http_server.url}/metrics")
    assert 'larder_errors_total{code="ERR"}' in metrics
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)


def test_schemathesis_checks_pass(http_server, tmp_path):
    command = f"schemathesis run {http_server.url}/openapi.json --checks all --seed 1 --max-examples 10"
    subprocess.run(command.split(), cwd=tmp_path, env=os.environ | {"NO_PROXY": "*"}, check=True)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-proxy-server"])


def test_the_dashboard_renders_charts_and_escapes_keys(browser):
    with run_http_server(password="s3cret") as http_server:
        markup = "<img src=x>"
        http_server.redis_client.set(markup, markup)
        page = browser.new_page(http_credentials={"username": "default", "password": "s3cret"})
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(http_server.url)
        expect(page.locator("svg.chart")).to_have_count(6)
        expect(page.locator("#charts")).to_contain_text("of 256 MiB")
        http_server.redis_client.set("another", 1)
        expect(page.locator("#facts")).to_contain_text("Keys2")
        page.get_by_label("Look up a key").fill(markup)
        page.get_by_role("button").click()
        expect(page.locator("#result pre")).to_have_text(markup)
        assert (page.locator("#result img").count(), errors) == (0, [])


def test_the_dashboard_and_the_metrics_show_the_disk_tier(browser):
    with run_http_server("--disk-path", "tier", "--disk-size", "64mb", "--disk-eager", "yes") as http_server:
        http_server.redis_client.mset({"a": "first", "b": "second"})
        assert http_server.redis_client.mget("a", "b") == [b"first", b"second"]
        page = browser.new_page()
        page.goto(http_server.url)
        expect(page.locator("svg.chart")).to_have_count(8)
        expect(page.locator("#charts")).to_contain_text("keys, 0 errors")
        metrics = page.request.get(f"{http_server.url}/metrics").text().splitlines()
        assert {"larder_disk_keys 2", "larder_disk_reads_total 2"} <= set(metrics)


def test_the_api_page_sends_requests(browser, http_server):
    page = browser.new_page()
    page.goto(f"{http_server.url}/docs")
    put_section = page.locator("details").first
    put_section.locator("summary").click()
    put_section.get_by_role("button").click()
    expect(put_section).to_contain_text("201 Created")
    assert http_server.redis_client.get("greetings::en") == b"Hello"


def test_stored_scripts_and_cross_origin_requests_are_blocked(browser, http_server, origin_ports):
    http_server.redis_client.set("c::k", "kept")
    script = "<p>inert</p><script>document.body.textContent = 'ran'</script>"
    run_curl("-X", "PUT", f"{http_server.url}/caches/c/page", "-H", "Content-Type: text/html", "-d", script)
    page = browser.new_page()
    page.goto(f"{http_server.url}/caches/c/page")
    expect(page.locator("p")).to_have_text("inert")

    page.goto(f"http://127.0.0.1:{origin_ports[0]}/elsewhere")
    fetch_script = (
        "([url, options]) => fetch(url, options).then(response => response.text(), () => 'rejected')"
    )
    for options in [{}, {"mode": "no-cors"}, {"method": "PUT", "body": "changed"}, {"method": "DELETE"}]:
        assert page.evaluate(fetch_script, [f"{http_server.url}/caches/c/k", options]) == "rejected"
    assert http_server.redis_client.get("c::k") == b"kept"
