"""Tests replication and slot migration under memory pressure."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

from harness.cluster import Node, run_cluster
from harness.processes import wait_until
from harness.servers import MAX_RESIDENT_RATIO, read_memory_bytes
from harness.wire import OK, Connection, is_error, is_null

from .scaling import MIB, remove_key_owner

MAXMEMORY_MIB = 48


def generate_value(key: int, version: int = 0) -> bytes:
    """Returns a seeded value of 100 B to 200 KB, usually small, and compressible if `key` is even."""
    random = Random(key + version)
    length = random.choices([100, 2000, 20_000, 200_000], [200, 50, 10, 1])[0]
    return random.randbytes(length) if key % 2 else random.randbytes(length // 20).hex().encode() * 10


def write_keys(node: Node, keys: range, version: int = 0) -> None:
    with Connection(node.port) as client:
        for start in range(0, len(keys), 200):
            commands = [("SET", key, generate_value(key, version)) for key in keys[start : start + 200]]
            assert set(client.run_pipeline(commands)) == {OK}


def count_verified_keys(node: Node, keys: range, version: int = 0) -> int:
    """Returns how many of `keys` exist on `node`. Asserts that each has the value of `version`."""
    key_count = 0
    with Connection(node.port) as client:
        assert client.run_command("READONLY") == OK
        for start in range(0, len(keys), 50):
            batch = keys[start : start + 50]
            replies = client.run_pipeline([("GET", key) for key in batch])
            for key, reply in zip(batch, replies, strict=True):
                if not (is_null(reply) or is_error(reply)):
                    assert reply == generate_value(key, version), (
                        f"key {key} on port {node.port} does not have the value of version {version}"
                    )
                    key_count += 1
    return key_count


def run_full_memory_scenario(key_count: int) -> str:
    """Adds a replica to a primary at `maxmemory`, then overwrites all `key_count` keys from two clients."""
    keys = range(key_count)
    with run_cluster(1, "--cluster-replicas", "1", "--maxmemory", f"{MAXMEMORY_MIB}mb") as cluster:
        (primary,) = cluster.nodes
        write_keys(primary, keys)
        replica = cluster.add_node()
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda offset: write_keys(primary, keys[offset::2], version=1), (0, 1)))
        assert primary.run_command("WAIT", 1, 60_000) == 1
        evicted_count = int(primary.get_info("INFO", "stats")["evicted_keys"])
        assert evicted_count > 0, f"{key_count} keys caused no eviction with maxmemory {MAXMEMORY_MIB} MiB"
        primary_key_count = count_verified_keys(primary, keys, version=1)
        replica_key_count = count_verified_keys(replica, keys, version=1)
        assert replica_key_count > primary_key_count / 2, (
            f"the replica has {replica_key_count} keys, expected over half of {primary_key_count}"
        )
        primary_peak_mib = read_memory_bytes(primary.process.pid, "VmHWM") / MIB
        replica_peak_mib = read_memory_bytes(replica.process.pid, "VmHWM") / MIB
        memory_summary = (
            f"peak RSS is {primary_peak_mib:.1f} MiB on the primary and {replica_peak_mib:.1f} MiB "
            f"on the replica, with maxmemory {MAXMEMORY_MIB} MiB"
        )
        assert max(primary_peak_mib, replica_peak_mib) <= MAX_RESIDENT_RATIO * MAXMEMORY_MIB, memory_summary
        return f"{memory_summary}; they store {primary_key_count} and {replica_key_count} keys"


def run_disk_tier_scenario(key_count: int) -> str:
    """Asserts that values on disk survive a full sync, a slot migration, a failover and a node removal."""
    keys = range(key_count)
    flags = f"--cluster-replicas 1 --maxmemory {MAXMEMORY_MIB}mb --disk-path disk-{{port}} --disk-size 1gb"
    with run_cluster(1, *flags.split()) as cluster:
        (first_primary,) = cluster.nodes
        write_keys(first_primary, keys)
        disk_key_count = int(first_primary.get_info("INFO", "disk")["disk_keys"])
        assert disk_key_count > 0, f"none of {key_count} values was demoted to disk"
        replica = cluster.add_node()
        cluster.wait_until_converged()
        assert count_verified_keys(replica, keys) == key_count
        second_primary = cluster.add_node()
        cluster.wait_until_converged()
        cluster.kill_node(first_primary)
        cluster.wait_until_converged()
        assert count_verified_keys(replica, keys) + count_verified_keys(second_primary, keys) == key_count
        remove_key_owner(cluster, "0")
        wait_until(lambda: cluster.nodes[0].run_command("DBSIZE") == key_count, f"DBSIZE to be {key_count}")
        assert count_verified_keys(cluster.nodes[0], keys) == key_count
        return f"all {key_count} keys preserved, of which {disk_key_count} were on disk"
