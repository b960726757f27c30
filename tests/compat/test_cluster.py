"""Tests cluster clients on one node and on six nodes, and runs short versions of the scenarios in faults/."""

import json
import os
import re
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import redis

from faults import failures, load_balancer, scaling
from harness import servers
from harness.cluster import create_client, run_cluster
from harness.wire import OK, Connection, get_items, is_error


@pytest.fixture(scope="module")
def six_node_cluster():
    with run_cluster(6, "--cluster-replicas", "1") as cluster:
        yield cluster


@pytest.fixture(params=["one_node", "six_nodes"])
def port(request):
    if request.param == "six_nodes":
        yield request.getfixturevalue("six_node_cluster").nodes[0].port
    else:
        with servers.run_larder("--cluster") as server:
            yield server.port


def run_program(*command, **options):
    """Runs `command` and returns its standard output. `options` are passed to `subprocess.run`."""
    arguments = [str(argument) for argument in command]
    return subprocess.run(
        arguments, check=True, timeout=120, text=True, stdout=subprocess.PIPE, **options
    ).stdout


def test_redis_py(port, protocol):
    values = {f"key:{number}": str(number) for number in range(200)}
    with redis.RedisCluster("127.0.0.1", port, protocol=protocol, decode_responses=True) as client:
        client.mset_nonatomic(values)
        assert client.mget_nonatomic(list(values)) == list(values.values())
        assert set(client.scan_iter("key:*")) == set(values)
        assert client.eval("return redis.call('GET', KEYS[1])", 1, "key:7") == "7"
        client.flushall()
        assert client.get("key:7") is None


def test_redis_py_publishes(port, protocol):
    with redis.RedisCluster("127.0.0.1", port, protocol=protocol, decode_responses=True) as client:
        with closing(client.pubsub()) as subscriber:
            subscriber.subscribe("orders")
            assert subscriber.get_message(timeout=60)["type"] == "subscribe"
            client.publish("orders", "created")
            assert subscriber.get_message(timeout=60)["data"] == "created"
        with closing(client.pubsub()) as subscriber:
            subscriber.ssubscribe("invoices")
            node = client.get_node_from_key("invoices")
            assert subscriber.get_sharded_message(timeout=60, target_node=node)["type"] == "ssubscribe"
            assert client.spublish("invoices", "paid") == 1
            assert subscriber.get_sharded_message(timeout=60, target_node=node)["data"] == "paid"


def test_node_clients(port):
    run_program(
        "node",
        "cluster.test.mjs",
        cwd=Path(__file__).with_name("node"),
        env=os.environ | {"SERVER_PORT": str(port)},
    )


def read_topology_like_lettuce(port):
    """Emulates Lettuce's RedisHandshake and DefaultClusterTopologyRefresh on the node at `port`.

    Returns a map from each node ID to the node's port, its primary's ID and its slots.
    """
    with Connection(port) as client:
        hello = get_items(client.run_command("HELLO", 3))
        hello = dict(zip(hello[::2], hello[1::2], strict=True))
        assert isinstance(hello[b"id"], int) and re.match(rb"\d+\.\d+\.\d+", hello[b"version"])
        assert hello[b"mode"] == b"cluster"
        assert client.run_command("READONLY") == OK
        assert client.run_command("CLIENT", "SETINFO", "lib-name", "Lettuce") == OK
        assert client.run_command("CLIENT", "SETINFO", "lib-ver", "7.7.0.RELEASE/abc") == OK
        # Redis also rejects this subcommand, and Lettuce ignores the error.
        assert is_error(client.run_command("CLIENT", "MAINT_NOTIFICATIONS", "on"))
        assert client.run_command("CLIENT", "SETNAME", "lettuce#ClusterTopologyRefresh") == OK
        node_table = client.run_command("CLUSTER", "NODES").decode().removeprefix("txt:")
        info = client.get_info()
    assert int(info["connected_clients"]) > 0 and int(info["master_repl_offset"]) >= 0
    topology = {}
    myself_entries = []
    for line in filter(None, node_table.split("\n")):
        node_id, address, flags, primary_id, ping_sent, pong_received, epoch, link_state, *ranges = (
            line.split(" ")
        )
        assert min(map(int, (ping_sent, pong_received, epoch))) >= 0 and link_state == "connected"
        host, node_port = address.split("@")[0].rsplit(":", 1)
        bounds = [list(map(int, text.split("-"))) for text in ranges]
        slots = [slot for pair in bounds for slot in range(pair[0], pair[-1] + 1)]
        assert host == "127.0.0.1" and flags.removeprefix("myself,") == ("master" if slots else "slave")
        topology[node_id] = (int(node_port), primary_id, slots)
        if "myself" in flags:
            myself_entries.append((int(node_port), bool(slots)))
    assert myself_entries == [(port, hello[b"role"] == b"master")]
    return topology


def test_lettuce_handshake_and_topology_refresh(port):
    topology = read_topology_like_lettuce(port)
    assert sorted(slot for *_, slots in topology.values() for slot in slots) == list(range(16384))
    for node_port, primary_id, slots in topology.values():
        assert slots or topology[primary_id][2]
        assert read_topology_like_lettuce(node_port) == topology


def test_redis_cli(port):
    for key in "abc":
        run_program("redis-cli", "-c", "-p", port, "SET", key, key)
        assert run_program("redis-cli", "-c", "-p", port, "GET", key).strip() == key


def test_benchmark_and_status(six_node_cluster):
    port = six_node_cluster.nodes[0].port
    assert "GET" in run_program(
        "redis-benchmark", "--cluster", "-p", port, "-t", "set,get", "-n", 600, "-c", 6, "-q"
    )
    assert (
        run_program(os.environ["SERVER_BINARY"], "cluster", "status", "--port", port).count("replica of") == 3
    )


def test_publish_is_delivered_on_every_node(six_node_cluster):
    subscribers = [create_client(node.port).pubsub() for node in six_node_cluster.nodes]
    for subscriber in subscribers:
        subscriber.subscribe("news")
        assert subscriber.get_message(timeout=60)["type"] == "subscribe"
    six_node_cluster.nodes[0].run_command("PUBLISH", "news", "hello")
    assert [subscriber.get_message(timeout=60)["data"] for subscriber in subscribers] == ["hello"] * 6


def test_scripts_updates_and_flushes_are_replicated(six_node_cluster):
    primary = six_node_cluster.get_key_owner("set")
    replica = create_client(six_node_cluster.get_replica(primary).port)
    replica.execute_command("READONLY")
    for request in [
        ("SADD", "set", *(f"member:{number}" for number in range(2000))),
        ("SREM", "set", "member:1"),
        ("EXPIRE", "set", 1000),
        ("EVAL", "redis.call('SPOP', KEYS[1], 5) redis.call('SADD', KEYS[1], 'new')", 1, "set"),
        ("FLUSHALL",),
    ]:
        primary.run_command(*request)
        assert primary.run_command("WAIT", 1, 0) == 1
        assert set(replica.execute_command("SMEMBERS", "set")) == set(primary.run_command("SMEMBERS", "set"))
        assert (replica.execute_command("TTL", "set") > 0) == (primary.run_command("TTL", "set") > 0)
    with pytest.raises(redis.ReadOnlyError):
        replica.execute_command("FLUSHALL")


def test_every_node_serves_http_requests_for_any_key(six_node_cluster):
    def send_request(node_index, method, path, body=None):
        with closing(
            HTTPConnection("127.0.0.1", six_node_cluster.nodes[node_index % 6].http_port, timeout=60)
        ) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read()

    keys = {f"k{number}" for number in range(30)}
    for node_index, key in enumerate(keys):
        assert send_request(node_index, "PUT", f"/caches/things/{key}", key)[0] == 201
        assert send_request(node_index + 1, "GET", f"/caches/things/{key}") == (200, key.encode())
    assert json.loads(send_request(1, "GET", "/caches")[1])["caches"][0]["keys"] == len(keys)
    listed_keys = []
    path = "/caches/things?count=7"
    while path:
        page = json.loads(send_request(len(listed_keys), "GET", path)[1])
        listed_keys += [entry["key"] for entry in page["keys"]]
        path = page["next"]
    assert sorted(listed_keys) == sorted(keys)
    assert json.loads(send_request(2, "DELETE", "/caches/things")[1]) == {"deleted": len(keys)}
    assert send_request(3, "GET", "/caches/things/k1")[0] == 404


def test_adding_and_removing_a_node():
    scaling.run_resize_scenario()


def test_failover():
    failures.run_failover_scenario(run_count=1, node_count=2)


def test_node_failure_without_a_replica():
    failures.run_no_replica_scenario()


def test_haproxy_serves_requests_during_a_failover():
    load_balancer.run_haproxy_scenario(node_count=4)
