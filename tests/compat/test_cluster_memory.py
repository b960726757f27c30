"""Tests that replication and slot migration lose no keys under memory pressure."""

import os

from harness.cluster import run_cluster
from harness.processes import wait_until
from harness.wire import OK, Connection, is_error


def write_random_values(node, keys, length):
    """Sets each of `keys` to `length` random bytes on `node`. Returns the number of successful writes."""
    with Connection(node.port) as client:
        return sum(client.run_command("SET", key, os.urandom(length)) == OK for key in keys)


def test_a_retransmitted_large_value_replaces_the_old_value_on_the_replica():
    with run_cluster(
        2, "--cluster-replicas", "1", "--maxmemory", "128mb", "--maxmemory-policy", "noeviction"
    ) as cluster:
        primary = cluster.get_key_owner("key")
        with Connection(primary.port) as client, Connection(cluster.get_replica(primary).port) as replica:
            for length in [100_000] * 600 + [1_000_000]:
                assert not is_error(client.run_command("RPUSH", "list", os.urandom(length)))
                assert client.run_command("WAIT", 1, 0) == 1
            assert replica.run_pipeline([("READONLY",), ("LLEN", "list")]) == [OK, 601]


def test_slot_migration_waits_for_free_memory_under_noeviction():
    with run_cluster(2, "--maxmemory-policy", "noeviction") as cluster:
        leaving_node = cluster.get_key_owner("key")
        (remaining_node,) = (node for node in cluster.nodes if node is not leaving_node)
        assert sum(write_random_values(node, range(5000), 12_000) for node in cluster.nodes) == 5000
        leaving_node.run_command("CLUSTER", "LEAVE")
        log_path = cluster.process_manager.directory / f"{remaining_node.port}.log"
        wait_until(
            lambda: "slot migration rejected" in log_path.read_text(),
            f"node {remaining_node.port} to reject the slot migration",
        )
        remaining_node.run_command("CONFIG", "SET", "maxmemory", "256mb")
        assert leaving_node.process.wait(60) == 0
        assert remaining_node.run_command("DBSIZE") == 5000


def test_a_replica_prefetches_values_from_disk_before_applying_deltas():
    flags = [
        "--cluster-replicas",
        "1",
        "--maxmemory-policy",
        "allkeys-lru",
        "--disk-path",
        "disk-{port}",
        "--disk-size",
        "256mb",
    ]
    with run_cluster(2, *flags) as cluster:
        primary = cluster.get_key_owner("key")
        replica = cluster.get_replica(primary)
        with Connection(primary.port) as client:
            for key in range(6000):
                client.run_command("HSET", key, "field", os.urandom(12_000))
            assert client.run_command("WAIT", 1, 0) == 1
            client.run_pipeline([("HSET", key, "other", 1) for key in range(200)])
            assert client.run_command("WAIT", 1, 0) == 1
        disk_info = replica.get_info("INFO", "disk")
        assert int(disk_info["disk_reads"]) > 0 and disk_info["disk_reads_in_place"] == "0"
