"""Tests node joins and graceful removals."""

import os
import subprocess
import time
from base64 import b64decode, b64encode
from random import Random
from statistics import median

from harness.cluster import Cluster, run_cluster
from harness.processes import get_cpu_seconds
from harness.servers import read_memory_bytes
from harness.wire import OK, Connection

from .load import VerifiedWorkload, repeat_in_background

MIB = 1 << 20


def remove_key_owner(cluster: Cluster, key: str) -> None:
    """Runs `larder cluster leave` on the primary that owns `key`, and waits for that node to exit."""
    leaving_node = cluster.get_key_owner(key)
    command = [os.environ["SERVER_BINARY"], "cluster", "leave", "--port", str(leaving_node.port)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    cluster.nodes.remove(leaving_node)
    cluster.wait_until_converged()
    assert leaving_node.process.wait(60) == 0


def run_resize_scenario() -> str:
    """Scales a cluster from three nodes to four and back, under load."""
    with run_cluster(3) as cluster:
        workload = VerifiedWorkload(cluster)
        with repeat_in_background(workload.run_step):
            cluster.add_node()
            cluster.wait_until_converged()
            remove_key_owner(cluster, "queue")
        workload.verify_all_keys(cluster)
        return f"{workload.step_count} verified requests"


def measure_idle_usage(cluster: Cluster, duration_seconds: float = 5) -> str:
    """Returns a summary of the nodes' CPU and memory usage and etcd's CPU usage over `duration_seconds`."""
    processes = [node.process for node in cluster.nodes]
    processes += [member for member in cluster.etcd.members if member.poll() is None]
    initial_cpu_seconds = list(map(get_cpu_seconds, processes))
    time.sleep(duration_seconds)
    cpu_usages = [
        (get_cpu_seconds(process) - initial_seconds) / duration_seconds
        for process, initial_seconds in zip(processes, initial_cpu_seconds, strict=True)
    ]
    node_cpu_usages = cpu_usages[: len(cluster.nodes)]
    etcd_cpu_usages = cpu_usages[len(cluster.nodes) :]
    resident_mib = median(read_memory_bytes(node.process.pid, "RssAnon") for node in cluster.nodes) / MIB
    summary = (
        f"the median node uses {median(node_cpu_usages):.2%} of a core (maximum {max(node_cpu_usages):.2%}) "
        f"and {resident_mib:.1f} MiB of anonymous memory"
    )
    return summary + "".join(f"; etcd uses {usage:.1%} of a core" for usage in etcd_cpu_usages)


def check_slot_balance(cluster: Cluster) -> str:
    """Asserts that the nodes' slot counts differ by at most 1, and returns a summary of the counts."""
    # Each shard's list alternates between the first and the last slot of a range.
    shard_bounds = [shard[1] for shard in cluster.nodes[0].run_command("CLUSTER", "SHARDS")]
    slot_counts = [sum(bounds[1::2]) - sum(bounds[::2]) + len(bounds) // 2 for bounds in shard_bounds]
    assert len(slot_counts) == len(cluster.nodes) and max(slot_counts) - min(slot_counts) <= 1
    return f"{min(slot_counts)} to {max(slot_counts)} slots each"


def run_large_cluster_scenario(node_count: int) -> str:
    """Measures a cluster of `node_count` nodes while it is idle, adds a node, and runs without etcd."""
    started_at = time.monotonic()
    with run_cluster(node_count, "--threads", "1") as cluster:
        slot_summary = check_slot_balance(cluster)
        lines = [f"{node_count} nodes have {slot_summary} after {time.monotonic() - started_at:.1f} s"]
        expected_ids = [node.run_command("CLUSTER", "MYID") for node in cluster.nodes]
        response = cluster.etcd.send_request("kv/range", key=b64encode(b"/larder/larder/topology").decode())
        lines.append(f"the topology size is {len(b64decode(response['kvs'][0]['value'])) / 1024:.0f} KiB")
        lines.append(f"idle, {measure_idle_usage(cluster)}")
        workload = VerifiedWorkload(cluster)
        with repeat_in_background(workload.run_step):
            started_at = time.monotonic()
            cluster.add_node()
            cluster.wait_until_converged()
        lines.append(
            f"a new node joins in {time.monotonic() - started_at:.1f} s, with {check_slot_balance(cluster)}"
        )
        cluster.etcd.members[0].kill()
        time.sleep(5)
        lines.append(f"without etcd, {measure_idle_usage(cluster)}")
        workload.verify_all_keys(cluster)
        actual_ids = [node.run_command("CLUSTER", "MYID") for node in cluster.nodes[:-1]]
        assert actual_ids == expected_ids, f"node IDs changed from {expected_ids} to {actual_ids}"
        return "\n  ".join(lines)


def run_data_transfer_scenario(data_mib: int) -> str:
    """Measures a full sync of `data_mib` MiB of incompressible values, then a migration of half the slots."""
    with run_cluster(1, "--cluster-replicas", "1", "--maxmemory", f"{2 * data_mib}mb") as cluster:
        (primary,) = cluster.nodes
        random = Random(0)
        lines = []
        with Connection(primary.port) as client:
            for batch in range(data_mib):
                commands = [("SET", f"key:{batch}:{index}", random.randbytes(1024)) for index in range(1024)]
                assert set(client.run_pipeline(commands)) == {OK}
        for description, key_fraction in (
            ("a replica's full sync", 1),
            ("a migration of half the slots", 0.5),
        ):
            started_at = time.monotonic()
            initial_cpu_seconds = get_cpu_seconds(primary.process)
            receiver = cluster.add_node()
            cluster.wait_until_converged()
            elapsed_seconds = time.monotonic() - started_at
            sender_cpu_seconds = get_cpu_seconds(primary.process) - initial_cpu_seconds
            assert abs(receiver.run_command("DBSIZE") / (1024 * data_mib) - key_fraction) < 0.02
            lines.append(
                f"{description}, {data_mib * key_fraction:.0f} MiB in values of 1 KiB, "
                f"takes {elapsed_seconds:.1f} s: {sender_cpu_seconds:.2f} s of CPU to send "
                f"and {get_cpu_seconds(receiver.process):.2f} s to receive"
            )
        return "\n  ".join(lines)
