"""Tests HAProxy as a load balancer for the nodes' HTTP ports."""

import os
import time
from contextlib import closing
from http.client import HTTPConnection

from harness.cluster import run_cluster
from harness.processes import find_free_port, wait_until

from .load import repeat_in_background

# The configuration from docs/cluster.md.
HAPROXY_CONFIG = """
defaults
    mode http
    timeout connect 1s
    timeout client 30s
    timeout server 30s
listen larder
    bind 127.0.0.1:{port}
    option httpchk GET /healthz
    option http-buffer-request
    option redispatch 1
    retry-on conn-failure empty-response
"""


class HttpWorkload:
    """Writes keys to the cache `cache_name` and reads them back. Asserts that no request fails."""

    def __init__(self, port: int, cache_name: str) -> None:
        self.port = port
        self.cache_name = cache_name
        self.step_count = 0
        self.miss_count = 0
        self.max_latency_seconds = 0.0

    def send_request(self, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """Returns the status and the body of the response."""
        started_at = time.monotonic()
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            self.max_latency_seconds = max(self.max_latency_seconds, time.monotonic() - started_at)
            return response.status, response.read()

    def run_step(self) -> None:
        path = f"/caches/{self.cache_name}/{self.step_count}"
        body = b"value %d" % self.step_count
        put_response = self.send_request("PUT", path, body)
        get_response = self.send_request("GET", path)
        assert put_response[0] in (201, 204), f"PUT {path} returned {put_response}"
        # A miss is valid, because a failover can lose the latest writes.
        is_miss = get_response[0] == 404
        assert is_miss or get_response == (200, body), (
            f"GET {path} returned {get_response}, expected {body!r}"
        )
        self.miss_count += is_miss
        self.step_count += 1


def run_haproxy_scenario(node_count: int = 6) -> str:
    """Kills a primary while HTTP clients send requests through HAProxy."""
    with run_cluster(node_count, "--cluster-replicas", "1") as cluster:
        port = find_free_port()
        server_lines = "".join(
            f"    server {node.port} 127.0.0.1:{node.http_port} check\n" for node in cluster.nodes
        )
        config_path = cluster.process_manager.directory / "haproxy.cfg"
        config_path.write_text(HAPROXY_CONFIG.format(port=port) + server_lines)
        library_path = f"LD_LIBRARY_PATH={os.environ['HAPROXY_LIBRARIES']}"
        cluster.process_manager.start_process(
            "haproxy", port, "env", library_path, "haproxy", "-db", "-f", "haproxy.cfg"
        )
        workloads = [HttpWorkload(port, cache_name) for cache_name in "abc"]

        def wait_for_progress() -> None:
            target_counts = {workload: workload.step_count + 50 for workload in workloads}
            wait_until(
                lambda: all(workload.step_count >= count for workload, count in target_counts.items()),
                "each HTTP client to complete 50 more steps",
            )

        with repeat_in_background(*(workload.run_step for workload in workloads)):
            wait_for_progress()
            cluster.kill_node(cluster.get_primaries()[0])
            cluster.wait_until_converged()
            wait_for_progress()
    request_count = sum(2 * workload.step_count for workload in workloads)
    miss_count = sum(workload.miss_count for workload in workloads)
    max_latency_seconds = max(workload.max_latency_seconds for workload in workloads)
    return (
        f"no error in {request_count} requests, {miss_count} writes lost, "
        f"maximum latency {max_latency_seconds:.1f} s"
    )
