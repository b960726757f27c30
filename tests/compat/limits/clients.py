"""The concurrent clients of a scenario. Each has its own keys, and verifies every reply."""

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from random import Random
from threading import Event

from harness.wire import (
    OK,
    AggregateReply,
    Argument,
    Connection,
    Reply,
    flatten_reply,
    is_error,
    is_null,
    is_out_of_memory,
)
from limits.scenario import (
    KIB,
    CheckError,
    Scenario,
    TransferProfile,
    compute_atomic_write_bytes,
    draw_log_uniform,
)
from limits.scratch import COMMAND_CASE_BUILDERS, SCRIPT_CASE_BUILDERS, is_memory_error
from limits.transfers import TTL_SECONDS, Endpoints, StringClient, Throttle, draw_value
from soak.model import Model
from soak.workload import KEYS_PER_TYPE, Workload

# The key count of each type that a mixed client uses if the policy protects some of its keys.
PROTECTED_KEYS_PER_TYPE = 20
WRITING_SCRIPT = """
for index, key in ipairs(KEYS) do
    redis.call('SET', key, string.rep(ARGV[1], ARGV[2]), 'EX', ARGV[3])
end
return #KEYS
"""


@dataclass(frozen=True)
class Client:
    """Each `run_*` method sends requests until `stop_event` is set, and returns the count of checked replies."""

    scenario: Scenario
    endpoints: Endpoints
    stop_event: Event
    index: int
    random: Random

    def run_transfers(self, profile: TransferProfile) -> int:
        values: dict[str, list[memoryview]] = {}
        if profile.bytes_per_second is None:
            with closing(self.endpoints.connect_client(profile.is_http)) as client:
                try:
                    return self._transfer_values(client, client, profile, values)
                except OSError as error:
                    raise CheckError(f"a fast client was disconnected: {profile}: {error!r}") from error
        checked_count = 0
        while not self.stop_event.is_set():
            burst_bytes = self.random.choice([0, profile.min_value_bytes * 2 // 3])
            throttle = Throttle(profile.bytes_per_second, self.stop_event, burst_bytes)
            # The server may disconnect a slow client whose memory another client needs.
            with (
                suppress(ConnectionError),
                closing(self.endpoints.connect_client(profile.is_http, throttle)) as client,
                closing(self.endpoints.connect_client(profile.is_http)) as fast_client,
            ):
                writer = self.random.choice([client, fast_client])
                checked_count += self._transfer_values(writer, client, profile, values)
        return checked_count

    def _transfer_values(
        self,
        writer: StringClient,
        reader: StringClient,
        profile: TransferProfile,
        values: dict[str, list[memoryview]],
    ) -> int:
        """`values` maps each key to the values that it can have. An interrupted write leaves two."""
        random = self.random
        key_count = 2 * self.scenario.initial_limit_bytes // profile.max_value_bytes
        checked_count = 0
        key = ""
        while not self.stop_event.is_set():
            if not key or random.random() < 0.5:
                key = f"{self.index}:{draw_log_uniform(random, 1, key_count)}"
                length = random.randint(profile.min_value_bytes, profile.max_value_bytes)
                value = draw_value(random, length, is_compressible=random.random() < 0.3)
                values.setdefault(key, []).append(value)
                if self._is_accepted(writer.write_value(key, value), f"a write of {length} bytes"):
                    values[key] = [value]
                else:
                    values[key].pop()
            else:
                if random.random() < 0.5:
                    key = f"{self.index}:{draw_log_uniform(random, 1, key_count)}"
                self._check_value(key, reader.read_value(key), values.get(key, []))
            checked_count += 1
        return checked_count

    def run_mixed_commands(self) -> int:
        """Runs the soak test's workload, in pipelines that fit in the client buffer quota."""
        evicts_all_keys = self.scenario.policy.startswith("allkeys")
        workload = Workload(
            self.random.getrandbits(32),
            KEYS_PER_TYPE if evicts_all_keys else PROTECTED_KEYS_PER_TYPE,
            self.scenario.min_limit_bytes // 1024,
        )
        model = Model()
        with Connection(self.endpoints.resp_port, self.random.choice([2, 3])) as connection:
            while not self.stop_event.is_set():
                operations = [workload.generate_operation() for _ in range(self.random.choice([1, 8, 32]))]
                sent_at = time.monotonic()
                replies = connection.run_pipeline([operation.command for operation in operations])
                received_at = time.monotonic()
                for operation, reply in zip(operations, replies, strict=True):
                    if self._is_accepted(reply, f"{operation.command!r:.100}"):
                        model.check_reply(operation, reply, sent_at, received_at)
        return model.checked_count

    def run_atomic_writes(self) -> int:
        """Checks that a transaction or a script writes either all of its keys or none."""
        random = self.random
        values: dict[str, list[bytes]] = {}
        checked_count = 0
        with Connection(self.endpoints.resp_port) as connection:
            while not self.stop_event.is_set():
                keys = [f"atomic{self.index}:{index}" for index in random.sample(range(2000), 20)]
                keys = keys[: random.randint(2, len(keys))]
                pattern = random.randbytes(100)
                max_bytes = compute_atomic_write_bytes(self.scenario.min_limit_bytes)
                repeat_count = draw_log_uniform(random, 4 * KIB, max_bytes) // len(keys) // len(pattern)
                value = pattern * repeat_count
                commands: list[list[Argument]]
                if random.random() < 0.5:
                    commands = [
                        ["EVAL", WRITING_SCRIPT, len(keys), *keys, pattern, repeat_count, TTL_SECONDS]
                    ]
                    expected: Reply = len(keys)
                else:
                    commands = [["SET", key, value, "EX", TTL_SECONDS] for key in keys]
                    commands = [["MULTI"], *commands, ["EXEC"]]
                    expected = AggregateReply(b"*", (OK,) * len(keys))
                description = f"{commands[0][0]!r} of {len(keys)} writes of {len(value)} bytes"
                replies = connection.run_pipeline(commands)
                # A rejection while queueing makes EXEC return EXECABORT.
                if self._is_accepted(next(filter(is_error, replies), OK), description):
                    if replies[-1] != expected:
                        raise CheckError(f"{description} returned {replies[-1]!r:.500}")
                    values |= {key: [value] for key in keys}
                for key in keys:
                    self._check_value(key, connection.run_command("GET", key), values.get(key, []))
                checked_count += 1
        return checked_count

    def run_scratch_commands(self) -> int:
        """Checks that a command that needs working memory returns its full result, or is rejected."""
        checked_count = 0
        with Connection(self.endpoints.resp_port) as connection:
            while not self.stop_event.wait(0.05):
                build_case = self.random.choice(COMMAND_CASE_BUILDERS + SCRIPT_CASE_BUILDERS)
                size_bytes = draw_log_uniform(self.random, 256 * KIB, 2 * self.scenario.initial_limit_bytes)
                case = build_case(f"scratch{self.index}", size_bytes)
                if case.create_inputs(connection):
                    reply = connection.run_command(*case.command)
                    is_correct = is_memory_error(reply) or flatten_reply(reply) == case.expected
                    # Other clients' writes may have evicted an input key.
                    if not is_correct and case.has_all_inputs(connection):
                        raise CheckError(f"{case.command!r:.200} returned {reply!r:.200}")
                    checked_count += 1
                case.delete_inputs(connection)
                if self.random.random() < 0.05:
                    connection.run_command("BGSAVE")
        return checked_count

    def _is_accepted(self, reply: Reply, description: str) -> bool:
        """Returns False for an OOM error that the policy permits. Raises CheckError for any other error."""
        if is_out_of_memory(reply) and not self.scenario.can_evict:
            return False
        if is_error(reply):
            raise CheckError(f"{description} returned {reply!r:.200}")
        return True

    def _check_value(self, key: str, reply: Reply, expected: list[memoryview] | list[bytes]) -> None:
        if not self._is_accepted(reply, f"a read of {key}"):
            return
        # Comparing bytes is much faster than comparing a memoryview.
        if not is_null(reply) and not any(reply == bytes(value) for value in expected):
            lengths = [len(value) for value in expected]
            raise CheckError(f"{key} was {reply!r:.100}, which is none of its values of {lengths} bytes")
