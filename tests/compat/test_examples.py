"""Tests the programs in examples/, and the data migration procedure in docs/moving-from-redis.md."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import redis

from harness import servers
from harness.cluster import run_cluster
from harness.processes import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_example(interpreter, example, port):
    """Runs `example` against `port`. Returns the first token of each output line: "hit" or "miss"."""
    command = [interpreter, REPOSITORY_ROOT / "examples" / example, str(port)]
    result = subprocess.run(command, check=True, capture_output=True, text=True, timeout=120)
    return [line.split()[0] for line in result.stdout.splitlines()]


def test_page_cache(larder):
    assert run_example(sys.executable, "page_cache.py", larder.port) == ["miss", "hit", "miss"]
    assert 0 < redis.Redis("127.0.0.1", larder.port).ttl("page:/about") <= 300


@pytest.fixture(params=["one_node", "three_nodes"])
def cluster_port(request):
    if request.param == "one_node":
        with servers.run_larder("--cluster") as server:
            yield server.port
    else:
        with run_cluster(3, use_proxies=False) as cluster:
            yield cluster.nodes[0].port


def test_item_cache(cluster_port):
    assert run_example("node", "item_cache.mjs", cluster_port) == ["miss"] * 3 + ["hit"] * 3
    assert 0 < redis.RedisCluster("127.0.0.1", cluster_port).ttl("item:1") <= 60


def test_data_is_imported_from_an_append_only_file(larder, tmp_path):
    expires_at = int(time.time()) + 3600
    with servers.run_redis("--dir", str(tmp_path), "--aof-use-rdb-preamble", "no") as redis_server:
        source, destination = (
            redis.Redis("127.0.0.1", server.port, db=3) for server in (redis_server, larder)
        )
        source.set("string", bytes(range(256)) * 1000, exat=expires_at)
        source.hset("hash", mapping={str(number): number for number in range(1000)})
        source.hexpireat("hash", expires_at, "7")
        source.rpush("list", *range(1000))
        source.sadd("set", *range(1000))
        source.zadd("zset", {str(number): number / 7 for number in range(1000)})
        source.xadd("stream", {"field": "value"})
        source.xgroup_create("stream", "group", "0")
        source.xreadgroup("group", "consumer", {"stream": ">"})
        source.bgrewriteaof()
        wait_until(
            lambda: not source.info("persistence")["aof_rewrite_in_progress"], "the AOF rewrite to finish"
        )

        [base_aof_path] = tmp_path.glob("appendonlydir/*.base.aof")
        pipe_command = ["redis-cli", "-p", str(larder.port), "--pipe"]
        result = subprocess.run(
            pipe_command, input=base_aof_path.read_bytes(), capture_output=True, check=False, timeout=120
        )
        assert b"errors: 0," in result.stdout, result.stdout
        for request in [
            "GET string",
            "EXPIRETIME string",
            "HGETALL hash",
            "XRANGE stream - +",
            "XPENDING stream group",
            "HEXPIRETIME hash FIELDS 2 7 8",
            "LRANGE list 0 -1",
            "SMEMBERS set",
            "ZRANGE zset 0 -1 WITHSCORES",
        ]:
            assert destination.execute_command(*request.split()) == source.execute_command(
                *request.split()
            ), request
