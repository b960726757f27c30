"""Tests Redis's operational tools: redis-cli, redis-benchmark and the Prometheus exporter."""

import csv
import re
import subprocess
import urllib.request

import pytest

from harness import servers
from harness.wire import Connection, encode_command


def run_tool(tool, server, *arguments, stdin=b""):
    """Runs `tool` against `server`, asserts that it succeeds, and returns its standard output."""
    command = [tool, "-h", "127.0.0.1", "-p", str(server.port), *arguments]
    result = subprocess.run(command, input=stdin, capture_output=True, check=False, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout.decode()


@pytest.fixture
def populated_server(larder):
    with Connection(larder.port) as connection:
        connection.run_pipeline([["SET", f"key:{index}", "x" * index] for index in range(500)])
        connection.run_command("SET", "page", "x" * 100_000)
        connection.run_command("HSET", "hash", *range(600))
        connection.run_command("RPUSH", "list", *range(40))
        connection.run_command("SADD", "set", *range(30))
        connection.run_command("ZADD", "zset", *range(40))
    return larder


def test_cli_pipe(larder):
    commands = b"".join(encode_command(["SET", f"key:{index}", index]) for index in range(20_000))
    assert "errors: 0, replies: 20000" in run_tool("redis-cli", larder, "--pipe", stdin=commands)
    assert run_tool("redis-cli", larder, "DBSIZE") == "20000\n"


def test_cli_scan(populated_server):
    scanned_keys = run_tool("redis-cli", populated_server, "--scan", "--pattern", "key:*").split()
    assert set(scanned_keys) == {f"key:{index}" for index in range(500)}


def test_cli_stat(populated_server):
    # `redis-cli --stat` runs until it is killed, and without stdbuf it buffers its output to a pipe.
    command = ["stdbuf", "-oL", "redis-cli", "-h", "127.0.0.1", "-p", str(populated_server.port), "--stat"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(3)]
        process.kill()
    assert re.match(r"505 +[\d.]+[KMG] +\d+ +0 +\d+ ", lines[2]), lines


def test_cli_bigkeys(populated_server):
    report = run_tool("redis-cli", populated_server, "--bigkeys")
    largest_keys = re.findall(r'^Biggest +\w+ found "(\w+)" has (\d+)', report, re.MULTILINE)
    assert dict(largest_keys) == {"page": "100000", "hash": "300", "list": "40", "set": "30", "zset": "20"}


def test_cli_memkeys(populated_server):
    report = run_tool("redis-cli", populated_server, "--memkeys")
    assert "Sampled 505 keys" in report
    assert re.search(r'^Biggest +hash found "hash" has \d{4,5} bytes', report, re.MULTILINE), report


def test_benchmark_runs_its_default_tests(larder):
    test_names = "ping,set,get,incr,lpush,rpush,lpop,rpop,sadd,hset,spop,zadd,zpopmin,lrange_100,mset"
    rows = list(
        csv.DictReader(
            run_tool("redis-benchmark", larder, "-n", "500", "--csv", "-t", test_names).splitlines()
        )
    )
    assert len(rows) == 17
    assert run_tool("redis-cli", larder, "GET", "counter:__rand_int__") == "500\n"


def test_prometheus_exporter(populated_server):
    flags = [f"-redis.addr=127.0.0.1:{populated_server.port}", "-web.listen-address=127.0.0.1:{port}"]
    proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with servers.run_server("prometheus-redis-exporter", *flags) as exporter:
        lines = (
            proxyless_opener.open(f"http://127.0.0.1:{exporter.port}/metrics").read().decode().splitlines()
        )
    metrics = {
        name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")
    }
    assert metrics["redis_up"] == 1
    assert metrics['redis_db_keys{db="db0"}'] == 505
    assert metrics["redis_memory_max_bytes"] == metrics["redis_config_maxmemory"] == 512 << 20
    assert metrics['redis_commands_total{cmd="set"}'] == 501
