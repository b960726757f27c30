"""Tests the disk tier with random commands, and in a cluster."""

import random

import redis

from differential import generator
from differential.values import ArgumentGenerator
from harness import servers
from harness.cluster import create_client, run_cluster
from harness.wire import Connection


def test_key_arguments_cause_no_synchronous_disk_reads():
    flags = [
        "--maxmemory",
        "512mb",
        "--disk-path",
        "tier",
        "--disk-size",
        "4gb",
        "--disk-eager",
        "yes",
    ]
    argument_generator = ArgumentGenerator(0)
    with servers.run_larder(*flags) as server, Connection(server.port) as client:
        for step in range(2000):
            command = (
                generator.generate_command(argument_generator, may_block=False)
                if step % 50
                else generator.generate_bulk_insert(argument_generator)
            )
            # Like a script, SORT with a pattern accesses keys that cannot be prefetched.
            if not (command[0].startswith(b"SORT") and any(b"*" in argument for argument in command)):
                client.run_pipeline(
                    [[b"MULTI"], command, [b"EXEC"]]
                    if command[0] in generator.BLOCKING_COMMANDS
                    else [command]
                )
                assert client.get_info()["disk_reads_in_place"] == "0", command
        assert int(client.get_info()["disk_reads"]) > 500


def test_values_on_disk_are_replicated_and_migrated():
    values = {f"key:{number}": random.Random(number).randbytes(20_000).hex() for number in range(3000)}
    flags = [
        "--cluster-replicas",
        "1",
        "--compression",
        "none",
        "--disk-size",
        "512mb",
        "--disk-path",
        "tier-{port}",
    ]
    with run_cluster(1, *flags, use_proxies=False) as cluster:
        with create_client(cluster.nodes[0].port) as client:
            for key, value in values.items():
                client.set(key, value)
        assert int(cluster.nodes[0].get_info("INFO", "disk")["disk_keys"]) > 1000
        for _ in range(3):
            cluster.add_node()
            cluster.wait_until_converged()
        with redis.RedisCluster("127.0.0.1", cluster.nodes[0].port, decode_responses=True) as client:
            assert all(client.get(key) == value for key, value in values.items())
        assert sum(node.run_command("DBSIZE") for node in cluster.nodes) == 2 * len(values)
        assert {node.get_info("INFO", "disk")["disk_reads_in_place"] for node in cluster.nodes} == {"0"}
