"""Runs one scenario for each seed on a new server, until the time is up. Exits with status 1 if one fails."""

import argparse
import itertools
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from random import Random
from threading import Event

from harness import servers
from harness.wire import OK, TIMEOUT_SECONDS, Connection
from limits.checks import SequentialChecks
from limits.clients import Client
from limits.scenario import LIMIT_CHOICES_MIB, MIB, CheckError, Scenario, draw_scenario
from limits.transfers import Endpoints, generate_source
from soak.model import UnexpectedReplyError

# A full cache holds at least this fraction of the limit's part above 12 MiB, and 1 MiB.
MIN_CAPACITY_RATIO = 0.7


class LimitMonitor:
    """Changes the server's limit, and checks the peak resident size under each value."""

    def __init__(self, server: servers.Server, connection: Connection, limit_bytes: int) -> None:
        self._server = server
        self._connection = connection
        self.limit_bytes = limit_bytes
        self.max_resident_ratio = 0.0

    def check_peak(self, phase: str) -> None:
        ratio = self._server.get_peak_resident_bytes() / self.limit_bytes
        self.max_resident_ratio = max(self.max_resident_ratio, ratio)
        if ratio > servers.MAX_RESIDENT_RATIO:
            raise CheckError(
                f"peak resident size was {ratio:.3f} of {self.limit_bytes // MIB} MiB in {phase}"
            )

    def change_limit(self, limit_bytes: int) -> None:
        self.check_peak("the concurrent load")
        if (reply := self._connection.run_command("CONFIG", "SET", "maxmemory", limit_bytes)) != OK:
            raise CheckError(f"CONFIG SET maxmemory {limit_bytes} returned {reply!r}")
        self.limit_bytes = limit_bytes
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (resident_bytes := self._server.get_peak_resident_bytes()) > limit_bytes:
            if time.monotonic() > deadline:
                raise CheckError(f"resident size stayed at {resident_bytes} under a limit of {limit_bytes}")
            time.sleep(0.02)
            self._server.reset_peak_resident_bytes()


def run_concurrent_load(
    scenario: Scenario, endpoints: Endpoints, monitor: LimitMonitor, duration_seconds: float
) -> int:
    """Runs the scenario's clients and limit changes. Returns the count of checked replies."""
    random = Random(scenario.seed)
    stop_event = Event()
    roles: list[Callable[[Client], int]] = [
        *(partial(Client.run_transfers, profile=profile) for profile in scenario.transfer_profiles),
        *[Client.run_mixed_commands] * scenario.mixed_client_count,
        *[Client.run_atomic_writes] * scenario.atomic_client_count,
        *[Client.run_scratch_commands] * scenario.scratch_client_count,
    ]
    deadline = time.monotonic() + duration_seconds
    with ThreadPoolExecutor(len(roles)) as pool:
        futures = [
            pool.submit(run_role, Client(scenario, endpoints, stop_event, index, Random(random.random())))
            for index, run_role in enumerate(roles)
        ]
        try:
            while time.monotonic() < deadline:
                if wait(futures, random.uniform(0.05, 1.5), FIRST_EXCEPTION).done:
                    break
                limit_bytes = random.choice(scenario.limits_mib) * MIB
                if scenario.can_evict or limit_bytes > monitor.limit_bytes:
                    monitor.change_limit(limit_bytes)
        finally:
            stop_event.set()
        return sum(future.result() for future in futures)


def run_scenario(scenario: Scenario, load_seconds: float) -> str:
    """Returns a summary of the results, or raises the first failure."""
    http_port = servers.find_free_port()
    with (
        servers.run_larder(*scenario.build_flags(), "--http-port", str(http_port)) as server,
        Connection(server.port) as connection,
    ):
        # The RESP port accepts connections before the HTTP port is bound.
        connection.run_command("PING")
        endpoints = Endpoints(server.port, http_port)
        monitor = LimitMonitor(server, connection, scenario.initial_limit_bytes)
        checks = SequentialChecks(scenario, endpoints, connection, Random(scenario.seed))

        def check_capacity() -> None:
            cached_bytes = checks.fill_cache(monitor.limit_bytes)
            usable_bytes = monitor.limit_bytes - 12 * MIB - scenario.overhead_bytes
            if cached_bytes < MIB + MIN_CAPACITY_RATIO * usable_bytes:
                raise CheckError(f"a full cache of {monitor.limit_bytes} bytes held {cached_bytes} bytes")

        def check_slow_readers() -> None:
            if scenario.can_evict:
                checks.check_slow_readers_stay_within_quota()

        for run_check in [
            checks.check_slow_upload_delays_no_client,
            check_capacity,
            checks.check_oversized_request_evicts_nothing,
            check_slow_readers,
        ]:
            run_check()
            monitor.check_peak(run_check.__name__)
        if not scenario.can_evict:
            # The load then crosses the point at which writes are rejected.
            connection.run_command("FLUSHALL", "SYNC")
        checked_count = run_concurrent_load(scenario, endpoints, monitor, load_seconds)
        monitor.check_peak("the concurrent load")
        connection.run_command("FLUSHALL", "SYNC")
        check_capacity()
        monitor.check_peak("the final fill")
    return (
        f"{checked_count} correct replies, peak resident size {monitor.max_resident_ratio:.3f} of the limit"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/limits", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first scenario's seed")
    parser.add_argument("--seconds", type=float, default=1200, help="0 runs one scenario")
    parser.add_argument("--load-seconds", type=float, default=8, help="each scenario's concurrent load")
    parser.add_argument("--min-megabytes", type=int, default=LIMIT_CHOICES_MIB[0], help="the smallest limit")
    parser.add_argument("--max-megabytes", type=int, default=LIMIT_CHOICES_MIB[-1], help="the largest limit")
    parser.add_argument(
        "--overhead-megabytes", type=int, default=0, help="the binary's memory beyond an optimized one's"
    )
    arguments = parser.parse_args()
    for is_compressible in [False, True]:
        generate_source(is_compressible)
    deadline = time.monotonic() + arguments.seconds
    failed_seeds = []
    for seed in itertools.count(arguments.seed):
        scenario = draw_scenario(
            seed, arguments.min_megabytes, arguments.max_megabytes, arguments.overhead_megabytes
        )
        print(scenario)
        try:
            print("    ok:", run_scenario(scenario, arguments.load_seconds))
        except (CheckError, UnexpectedReplyError, OSError, RuntimeError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            functions = [frame.name for frame in frames if frame.name.startswith(("check_", "run_"))]
            print(f"    FAILED in {' > '.join(functions[1:])}: {type(error).__name__}: {error}")
            failed_seeds.append(seed)
        if time.monotonic() >= deadline:
            break
    for seed in failed_seeds:
        print(
            f"to repeat: scripts/limits --seed {seed} --seconds 0 --load-seconds {arguments.load_seconds:g}",
            f"--min-megabytes {arguments.min_megabytes} --max-megabytes {arguments.max_megabytes}",
            f"--overhead-megabytes {arguments.overhead_megabytes}",
        )
    return 1 if failed_seeds else 0


if __name__ == "__main__":
    sys.exit(main())
