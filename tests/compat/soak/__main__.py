"""Runs the soak test on a new server and prints the results. Exits with status 1 if a check fails."""

import argparse
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, wait
from multiprocessing import Manager

from harness import servers
from harness.servers import MAX_RESIDENT_RATIO
from harness.wire import OK, Connection
from soak import client
from soak.model import UnexpectedReplyError

MIB = 1 << 20
CLIENT_COUNT = 2
MAX_LATENCY_RATIO = 1.5
# In a shorter run, other processes affect latency more than any degradation of the server does.
MIN_LATENCY_CHECK_SECONDS = 300
MIN_EVICTED_KEYS = 1000
# A slow host needs longer to fill the cache, so a run is extended by up to this time to reach eviction.
EVICTION_TIMEOUT_SECONDS = 120
PROGRESS_INTERVAL_SECONDS = 60


def measure_write_latency(connection: Connection) -> float:
    """Returns the latency of one small SET, in milliseconds."""
    start = time.perf_counter()
    if (reply := connection.run_command("SET", "probe", "x" * 100)) != OK:
        raise UnexpectedReplyError(f"latency probe: expected OK, got {reply!r}")
    return (time.perf_counter() - start) * 1000


def compute_p50_p99(latencies: list[float]) -> tuple[float, float]:
    cut_points = statistics.quantiles(latencies, n=100)
    return cut_points[49], cut_points[98]


def is_run_complete(connection: Connection, overtime_seconds: float) -> bool:
    """Returns True if the run may end, `overtime_seconds` after its requested duration."""
    if overtime_seconds < 0:
        return False
    evicted_count = int(connection.get_info()["evicted_keys"])
    return evicted_count >= MIN_EVICTED_KEYS or overtime_seconds >= EVICTION_TIMEOUT_SECONDS


def run_soak_test(server: servers.Server, duration_seconds: int, limit_bytes: int) -> dict[str, bool]:
    """Runs the clients for at least `duration_seconds`. Returns each check's description and result."""
    start = time.monotonic()
    latencies: list[float] = []
    # The manager exits first, so that an exception in this process also ends the clients.
    with (
        ProcessPoolExecutor(CLIENT_COUNT) as pool,
        Manager() as manager,
        Connection(server.port) as connection,
    ):
        stop_event = manager.Event()
        clients = [
            pool.submit(client.run_client, server.port, seed, stop_event) for seed in range(CLIENT_COUNT)
        ]
        next_progress = start + PROGRESS_INTERVAL_SECONDS
        reported_count = 0
        # A client finishes before `stop_event` only if it fails. Its `result` then raises the exception.
        while not wait(clients, timeout=0.005).done:
            latencies.append(measure_write_latency(connection))
            if time.monotonic() >= next_progress:
                p50, p99 = compute_p50_p99(latencies[reported_count:])
                peak_mib = server.get_peak_resident_bytes() / MIB
                print(
                    f"{next_progress - start:5.0f} s: "
                    f"p50 {p50:.2f} ms, p99 {p99:.2f} ms, peak {peak_mib:.1f} MiB"
                )
                next_progress += PROGRESS_INTERVAL_SECONDS
                reported_count = len(latencies)
            if is_run_complete(connection, time.monotonic() - start - duration_seconds):
                break
        stop_event.set()
        checked_count, hit_count = map(sum, zip(*(future.result() for future in clients), strict=True))
        info = connection.get_info()

    resident_ratio = server.get_peak_resident_bytes() / limit_bytes
    evicted_count = int(info["evicted_keys"])
    expired_count = int(info["expired_keys"])
    checks = {
        f"{checked_count} replies were correct, including {hit_count} hits": hit_count > checked_count / 20,
        f"peak resident memory was {resident_ratio:.3f} of the limit": resident_ratio <= MAX_RESIDENT_RATIO,
        f"{expired_count} keys expired": expired_count > 0,
        f"{evicted_count} keys were evicted (minimum {MIN_EVICTED_KEYS})": evicted_count >= MIN_EVICTED_KEYS,
    }
    # Exclude the first quarter of the samples, during which the cache is still filling.
    quarter_length = len(latencies) // 4
    early = compute_p50_p99(latencies[quarter_length : 2 * quarter_length])
    late = compute_p50_p99(latencies[-quarter_length:])
    latency_checks = {
        f"{name} went from {before:.2f} to {after:.2f} ms": after <= MAX_LATENCY_RATIO * before
        for name, before, after in zip(["p50", "p99"], early, late, strict=True)
    }
    if duration_seconds >= MIN_LATENCY_CHECK_SECONDS:
        return checks | latency_checks
    print(
        f"latency is not checked in runs shorter than {MIN_LATENCY_CHECK_SECONDS} s:",
        "; ".join(latency_checks),
    )
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=1200)
    parser.add_argument("--megabytes", type=int, default=64, help="the server's memory limit")
    arguments = parser.parse_args()
    # The workload's collections have no TTL and exceed the limit, so that keys of every type are evicted.
    flags = ["--maxmemory", f"{arguments.megabytes}mb", "--maxmemory-policy", "allkeys-lru"]
    with servers.run_larder(*flags) as server:
        checks = run_soak_test(server, arguments.seconds, arguments.megabytes * MIB)
    for description, passed in checks.items():
        print("ok:    " if passed else "FAILED:", description)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
