"""Tests failures of cluster nodes and etcd members."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import redis

from harness.cluster import Cluster, Node, create_client, run_cluster
from harness.processes import wait_until

from .load import VerifiedWorkload, repeat_in_background


class ListWriter:
    """Appends to the list `key` on `node`, ignoring redirects, and records which writes succeed."""

    def __init__(self, node: Node, key: str) -> None:
        self.client = create_client(node.port)
        self.key = key
        self.port = node.port
        self.sent_count = 0
        # The monotonic send time of each accepted write.
        self.accepted_send_times: list[float] = []
        self.first_accepted_at: float | None = None
        # The elements for which WAIT reported a replica's acknowledgment.
        self.replicated_elements: list[str] = []

    def append_element(self) -> None:
        self.sent_count += 1
        element = f"{self.port}:{self.sent_count}"
        sent_at = time.monotonic()
        with suppress(redis.RedisError):
            self.client.execute_command("RPUSH", self.key, element)
            self.accepted_send_times.append(sent_at)
            self.first_accepted_at = self.first_accepted_at or time.monotonic()
            if self.client.execute_command("WAIT", 1, 200):
                self.replicated_elements.append(element)
        time.sleep(0.01)


def measure_failover(cluster: Cluster, fault: str) -> float:
    """Injects `fault` into a primary, and returns the seconds until its replica accepts a write.

    `fault` is "killed", "paused" or "partitioned".
    """
    key = f"list:{time.monotonic()}"
    primary = cluster.get_key_owner(key)
    replica = cluster.get_replica(primary)
    primary.run_command("RPUSH", key, *["filler" * 10] * 500)
    primary_writer = ListWriter(primary, key)
    replica_writer = ListWriter(replica, key)
    with repeat_in_background(primary_writer.append_element, replica_writer.append_element):
        wait_until(lambda: len(primary_writer.replicated_elements) > 20, "WAIT to confirm over 20 writes")
        if fault == "partitioned":
            cluster.partition_node(primary)
        else:
            primary.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        failed_at = time.monotonic()
        if fault == "killed":
            # Restart immediately, as a supervisor does, before the other nodes detect the failure.
            cluster.kill_node(primary)
            cluster.add_node(port=primary.port)
        try:
            wait_until(
                lambda: len(replica_writer.accepted_send_times) > 2,
                f"the replica on port {replica.port} to be promoted",
            )
        finally:
            primary.is_partitioned = False
            primary.process.send_signal(signal.SIGCONT)
        cluster.wait_until_converged()
    assert cluster.get_replica(replica).port == primary.port
    promoted_at = replica_writer.first_accepted_at
    last_primary_write_at = max(primary_writer.accepted_send_times)
    assert promoted_at and last_primary_write_at < promoted_at, (
        f"the old primary accepted a write at {last_primary_write_at}, after the promotion at {promoted_at}"
    )
    elements = replica.run_command("LRANGE", key, 500, -1)
    lost_elements = set(primary_writer.replicated_elements + replica_writer.replicated_elements) - set(
        elements
    )
    assert not lost_elements, f"writes confirmed by WAIT were lost: {lost_elements}"
    duplicate_count = len(elements) - len(set(elements))
    assert duplicate_count == 0, f"{duplicate_count} writes were replayed twice"
    return promoted_at - failed_at


def run_failover_scenario(run_count: int, node_count: int = 6) -> str:
    """Measures `run_count` failovers for each fault type."""
    with run_cluster(node_count, "--cluster-replicas", "1", use_proxies=True) as cluster:
        durations_by_fault = {
            fault: [measure_failover(cluster, fault) for _ in range(run_count)]
            for fault in ("killed", "paused", "partitioned")
        }
    return "; ".join(
        f"{len(durations)} {fault}: {min(durations):.1f} to {max(durations):.1f} s"
        for fault, durations in durations_by_fault.items()
    )


def run_no_replica_scenario() -> str:
    """Asserts that a paused node's slots are reassigned empty, and that it drops its keys when it resumes."""
    with run_cluster(2) as cluster:
        owner = cluster.get_key_owner("key")
        other_node = next(node for node in cluster.nodes if node is not owner)
        owner.run_command("SET", "key", "old")
        owner.process.send_signal(signal.SIGSTOP)
        wait_until(
            lambda: other_node.run_command("GET", "key") is None,
            f"the slots to be reassigned to the node on port {other_node.port}",
        )
        owner.process.send_signal(signal.SIGCONT)
        with suppress(redis.RedisError):
            assert owner.run_command("GET", "key") is None
        cluster.wait_until_converged()
        assert [node.run_command("DBSIZE") for node in cluster.nodes] == [0, 0]
        return "no stale value"


@contextmanager
def assert_availability(cluster: Cluster) -> Iterator[VerifiedWorkload]:
    """Runs a workload during the `with` block. Fails if a node becomes unavailable or changes its ID."""
    workload = VerifiedWorkload(cluster)
    nodes_with_ids = [(node, node.run_command("CLUSTER", "MYID")) for node in cluster.nodes]

    def check_cluster_state() -> None:
        assert all(node.get_info("CLUSTER", "INFO")["cluster_state"] == "ok" for node, _ in nodes_with_ids)
        time.sleep(0.05)

    with repeat_in_background(workload.run_step, check_cluster_state):
        yield workload
        # A join requires etcd, so it proves that the nodes have reconnected to etcd.
        cluster.add_node()
        cluster.wait_until_converged()
    assert all(node.run_command("CLUSTER", "MYID") == expected_id for node, expected_id in nodes_with_ids)
    workload.verify_all_keys(cluster)


def run_etcd_outage_scenario(outage_seconds: float) -> str:
    flags = ("--cluster-replicas", "1", "--script-timeout", "4000")
    with run_cluster(6, *flags) as cluster, assert_availability(cluster) as workload:
        cluster.etcd.members[0].kill()
        time.sleep(outage_seconds)
        # A node must continue to renew its peers' leases while a script locks its store.
        with suppress(redis.ResponseError):
            cluster.get_primaries()[0].run_command("EVAL", "while true do end", 0)
        cluster.etcd.start_members()
    return f"available throughout {outage_seconds:.0f} s, {workload.step_count} verified requests"


def run_etcd_member_scenario(fault_seconds: float) -> str:
    """Pauses the etcd member that the nodes use, one of three, for `fault_seconds`. Then kills the leader."""
    with run_cluster(3, etcd_member_count=3) as cluster, assert_availability(cluster) as workload:
        etcd = cluster.etcd
        etcd.members[0].send_signal(signal.SIGSTOP)
        time.sleep(fault_seconds)
        etcd.members[0].send_signal(signal.SIGCONT)
        wait_until(etcd.is_ready, "etcd to elect a leader")
        etcd.members[etcd.get_leader_index()].kill()
        time.sleep(fault_seconds)
    return f"available throughout, {workload.step_count} verified requests"
