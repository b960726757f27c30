"""Checks that run one at a time on an otherwise idle server, so that their effect on the keys is known."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from random import Random
from threading import Event

from harness.wire import OK, Connection, flatten_reply, is_error, is_out_of_memory
from limits.scenario import (
    KIB,
    CheckError,
    Scenario,
    compute_client_quota_bytes,
    compute_script_quota_bytes,
    draw_log_uniform,
)
from limits.scratch import COMMAND_CASE_BUILDERS, SCRIPT_CASE_BUILDERS, is_memory_error
from limits.transfers import TTL_SECONDS, Endpoints, Throttle, draw_value

FILLER_BYTES = 10_000
FILLER_BATCH_KEYS = 16
# Eviction frees whole segments and keeps some memory free, so it removes more than a request needs.
EVICTION_SLACK_BYTES = 1536 * KIB
EVICTION_SLACK_DIVISOR = 32
# The time for the server to receive the start of a slow transfer.
SLOW_START_SECONDS = 0.2
SLOW_READER_COUNT = 8


@dataclass(frozen=True)
class SequentialChecks:
    scenario: Scenario
    endpoints: Endpoints
    connection: Connection
    random: Random

    def check_slow_upload_delays_no_client(self) -> None:
        """The cache must be empty. The slow upload ends only after the fast client's, or after 8 seconds."""
        random = self.random
        quota_bytes = compute_client_quota_bytes(self.scenario.initial_limit_bytes)
        slow_value = draw_value(random, random.randint(quota_bytes // 4, quota_bytes // 2))
        fast_value = draw_value(random, draw_log_uniform(random, 100 * KIB, quota_bytes // 4))
        burst_bytes = len(slow_value) * 2 // 3
        throttle = Throttle((len(slow_value) - burst_bytes) // 8, Event(), burst_bytes)
        with (
            closing(self.endpoints.connect_client(random.random() < 0.5, throttle)) as slow_client,
            closing(self.endpoints.connect_client(random.random() < 0.5)) as fast_client,
            ThreadPoolExecutor(1) as pool,
        ):
            slow_upload = pool.submit(slow_client.write_value, "slow", slow_value)
            time.sleep(SLOW_START_SECONDS)
            replies = [fast_client.write_value("fast", fast_value), fast_client.read_value("fast")]
            has_waited = slow_upload.done()
            throttle.release_event.set()
            replies.append(slow_upload.result())
        if has_waited or replies != [OK, bytes(fast_value), OK]:
            raise CheckError(
                f"a fast client's {len(fast_value)} bytes beside a slow upload of {len(slow_value)} bytes: "
                f"waited: {has_waited}, replies: {[repr(reply)[:100] for reply in replies]}"
            )
        self.connection.run_command("FLUSHALL", "SYNC")

    def fill_cache(self, size_bytes: int) -> int:
        """Writes `size_bytes` of incompressible strings, and returns the bytes that the cache then holds."""
        prefix = f"filler{self.random.getrandbits(32)}"
        for start in range(0, size_bytes // FILLER_BYTES, FILLER_BATCH_KEYS):
            replies = self.connection.run_pipeline(
                [
                    [
                        "SET",
                        f"{prefix}:{index}",
                        bytes(draw_value(self.random, FILLER_BYTES)),
                        "EX",
                        TTL_SECONDS,
                    ]
                    for index in range(start, start + FILLER_BATCH_KEYS)
                ]
            )
            for reply in replies:
                if reply != OK and (self.scenario.can_evict or not is_out_of_memory(reply)):
                    raise CheckError(f"a write of {FILLER_BYTES} bytes returned {reply!r}")
        return self._count_cached_bytes()

    def check_oversized_request_evicts_nothing(self) -> None:
        """The cache must be full."""
        size_bytes = 2 * self.scenario.initial_limit_bytes
        case = self.random.choice(COMMAND_CASE_BUILDERS + SCRIPT_CASE_BUILDERS)("oversized", size_bytes)
        case.create_inputs(self.connection)
        cached_bytes = self._count_cached_bytes()
        reply = self.connection.run_command(*case.command)
        if self.scenario.can_evict and not is_memory_error(reply) and flatten_reply(reply) != case.expected:
            raise CheckError(f"{case.command!r:.200} returned {reply!r:.200}")
        # A script's needs are unknown until it runs, and so is the size of a reply.
        quota_bytes = {
            "EVAL": compute_script_quota_bytes(self.scenario.initial_limit_bytes),
            "SORT_RO": 0,
        }.get(str(case.command[0]), compute_client_quota_bytes(self.scenario.initial_limit_bytes))
        self._check_eviction(cached_bytes, quota_bytes, f"{case.command!r:.200}")

        cached_bytes = self.fill_cache(self.scenario.initial_limit_bytes // 2)
        reply = self.connection.run_command("SETRANGE", "oversized:string", size_bytes, "x")
        if not is_error(reply):
            raise CheckError(f"SETRANGE at offset {size_bytes} returned {reply!r}")
        self._check_eviction(cached_bytes, 0, f"SETRANGE at offset {size_bytes}")

    def check_slow_readers_stay_within_quota(self) -> None:
        """The cache must be full. Each reader keeps a value alive that has since been overwritten."""
        quota_bytes = compute_client_quota_bytes(self.scenario.initial_limit_bytes)
        value_bytes = quota_bytes // self.random.choice([3, 5])
        throttle = Throttle(100 * KIB, Event())
        cached_bytes = self._count_cached_bytes()

        def read_slowly(is_http: bool) -> None:
            with (
                suppress(ConnectionError),
                closing(self.endpoints.connect_client(is_http, throttle)) as reader,
            ):
                reader.read_value("retained")

        with (
            ThreadPoolExecutor(SLOW_READER_COUNT) as pool,
            closing(self.endpoints.connect_client(is_http=False)) as writer,
            ExitStack() as stack,
        ):
            stack.callback(throttle.release_event.set)
            for _ in range(SLOW_READER_COUNT):
                if (reply := writer.write_value("retained", draw_value(self.random, value_bytes))) != OK:
                    raise CheckError(f"a write of {value_bytes} bytes beside slow readers returned {reply!r}")
                pool.submit(read_slowly, self.random.random() < 0.25)
                time.sleep(SLOW_START_SECONDS / 2)
            # The key's current value and its replacement are data, not buffers.
            self._check_eviction(
                cached_bytes, quota_bytes + 2 * value_bytes, f"slow readers of {value_bytes} bytes"
            )

    def _count_cached_bytes(self) -> int:
        key_count = self.connection.run_command("DBSIZE")
        assert isinstance(key_count, int), key_count
        return key_count * FILLER_BYTES

    def _check_eviction(self, previous_bytes: int, quota_bytes: int, description: str) -> None:
        evicted_bytes = previous_bytes - self._count_cached_bytes()
        slack_bytes = EVICTION_SLACK_BYTES + self.scenario.initial_limit_bytes // EVICTION_SLACK_DIVISOR
        if evicted_bytes > quota_bytes + slack_bytes:
            raise CheckError(
                f"{description} evicted {evicted_bytes} of {previous_bytes} bytes; its quota is {quota_bytes}"
            )
