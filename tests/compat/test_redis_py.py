"""Tests typical application usage of redis-py, in RESP2 and RESP3."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from redis.cache import CacheConfig

from harness import servers

WAIT_TIMEOUT_SECONDS = 60


@pytest.fixture
def client(larder, protocol):
    with redis.Redis("127.0.0.1", larder.port, protocol=protocol, socket_timeout=60) as client:
        yield client


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"condition not met within {WAIT_TIMEOUT_SECONDS} s"
        time.sleep(0.01)


def test_page_cache(client):
    page = "<p>Grüße</p>".encode() * 5000 + bytes(range(256))
    assert client.get("page") is None
    assert client.set("page", page, ex=3600)
    assert client.get("page") == page
    assert 3000 < client.ttl("page") <= 3600
    assert client.pexpire("page", 1)
    wait_until(lambda: client.get("page") is None)


def test_long_pipeline_is_written_before_any_reply_is_read(client):
    pipeline = client.pipeline(transaction=False)
    for index in range(5000):
        pipeline.set(f"key:{index}", str(index) * 200).get(f"key:{index}")
    assert pipeline.execute()[1::2] == [str(index).encode() * 200 for index in range(5000)]
    assert len(set(client.scan_iter("key:1*", count=100))) == 1111


def test_collections(client):
    assert client.hset("user", mapping={"name": "a", "visits": 1}) == 2
    assert client.hincrby("user", "visits", 2) == 3
    assert client.hgetall("user") == {b"name": b"a", b"visits": b"3"}
    assert client.rpush("jobs", "a", "b") == 2
    assert client.lrange("jobs", 0, -1) == [b"a", b"b"]
    assert client.sadd("tags", "x", "y") == 2
    assert client.smembers("tags") == {b"x", b"y"}
    assert client.zadd("board", {"a": 2.5, "b": 1}) == 2
    assert [tuple(pair) for pair in client.zrange("board", 0, -1, withscores=True)] == [
        (b"b", 1),
        (b"a", 2.5),
    ]


def test_watch_loses_no_update(client):
    def increment_counter(pipeline):
        value = int(pipeline.get("counter") or 0)
        pipeline.multi()
        pipeline.set("counter", value + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.transaction(increment_counter, "counter"), range(200)))
    assert client.get("counter") == b"200"


def test_lock_reloads_its_scripts(client):
    with client.lock("lock", timeout=600) as lock:
        assert not client.lock("lock").acquire(blocking=False)
        client.script_flush()
        assert lock.extend(600)
    assert not client.exists("lock")


def test_blpop_is_unblocked_by_rpush(client):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(client.blpop, ["jobs"], 0)
        try:
            wait_until(lambda: client.info("clients")["blocked_clients"] == 1)
        finally:
            client.rpush("jobs", "work")
        assert tuple(future.result()) == (b"jobs", b"work")


def test_pattern_subscriber_receives_messages(client):
    with client.pubsub() as subscriber:
        subscriber.psubscribe("news.*")
        assert subscriber.get_message(timeout=60)["type"] == "psubscribe"
        assert client.publish("news.tech", "hello") == 1
        message = subscriber.get_message(timeout=60)
        assert (message["channel"], message["data"]) == (b"news.tech", b"hello")


def test_client_side_cache_is_invalidated(larder, client):
    with redis.Redis("127.0.0.1", larder.port, protocol=3, cache_config=CacheConfig()) as caching_client:
        client.set("key", "old")
        assert caching_client.get("key") == b"old"
        assert caching_client.get_cache().size == 1
        client.set("key", "new")
        wait_until(lambda: caching_client.get("key") == b"new")


def test_password_name_and_database(protocol):
    with servers.run_larder("--requirepass", "secret") as server:
        options = {"host": "127.0.0.1", "port": server.port, "protocol": protocol, "retry": None}
        with pytest.raises(redis.AuthenticationError):
            redis.Redis(**options, password="wrong").ping()
        client = redis.Redis(**options, password="secret", client_name="app", db=3)
        assert client.set("key", 1)
        assert (client.client_info()["name"], client.client_info()["db"]) == ("app", 3)
        assert client.info("keyspace")["db3"]["keys"] == 1
