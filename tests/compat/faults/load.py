"""A background workload that verifies every reply."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import redis

from harness.cluster import Cluster
from harness.processes import wait_until

KEY_COUNT = 600


@contextmanager
def repeat_in_background(*functions: Callable[[], None]) -> Iterator[None]:
    """Calls each of `functions` in a loop on its own thread. Re-raises their exceptions on exit."""
    stop_event = threading.Event()

    def repeat_until_stopped(function: Callable[[], None]) -> None:
        while not stop_event.is_set():
            function()

    with ThreadPoolExecutor(len(functions)) as pool:
        futures = [pool.submit(repeat_until_stopped, function) for function in functions]
        try:
            yield
        finally:
            stop_event.set()
            for future in futures:
                future.result()


class VerifiedWorkload:
    """Writes, deletes and reads through a cluster client, and compares every reply with a model."""

    def __init__(self, cluster: Cluster) -> None:
        self.client: Any = redis.RedisCluster(
            "127.0.0.1", cluster.nodes[0].port, socket_timeout=60, decode_responses=True
        )
        self.expected_values: dict[str, str] = {}
        self.step_count = 0
        self.expected_queue = [f"{index:050}" for index in range(1000)]
        self.client.rpush("queue", *self.expected_queue)
        for _ in range(KEY_COUNT):
            self.run_step()

    def run_step(self) -> None:
        self.step_count += 1
        key = f"key:{self.step_count * 7 % KEY_COUNT}"
        if self.step_count % 11 == 0:
            assert self.client.getdel(key) == self.expected_values.pop(key, None)
        elif self.step_count % 13 == 0:
            self.expected_queue.append(str(self.step_count))
            assert self.client.rpush("queue", self.step_count) == len(self.expected_queue)
        else:
            assert self.client.set(key, self.step_count, ex=3600, get=True) == self.expected_values.get(key)
            self.expected_values[key] = str(self.step_count)

    def verify_all_keys(self, cluster: Cluster) -> None:
        """Asserts that the primaries of `cluster` store exactly the model's keys and values."""
        assert {key: self.client.get(key) for key in self.expected_values} == self.expected_values
        assert all(self.client.ttl(key) > 0 for key in list(self.expected_values)[::20])
        assert self.client.lrange("queue", 0, -1) == self.expected_queue
        primaries = cluster.get_primaries()
        expected_key_count = len(self.expected_values) + 1
        wait_until(
            lambda: sum(node.run_command("DBSIZE") for node in primaries) == expected_key_count,
            f"the primaries' total DBSIZE to be {expected_key_count}",
        )
