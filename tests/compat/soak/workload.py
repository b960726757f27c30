"""Generates random operations on every value type, with their effect on the model."""

import json
import time
from math import inf
from random import Random
from typing import Any

from harness.wire import OK, Argument, flatten_reply
from soak.model import Operation, parse_dict_reply, parse_set_reply

PHASE_SECONDS = 5
# The range of string lengths in each phase. Changing the value sizes over time causes heap fragmentation.
PHASE_LENGTH_RANGES = [(10, 200), (500, 4000), (10_000, 60_000), (10, 20_000)]
HUGE_VALUE_BYTES = 1_000_000
KEYS_PER_TYPE = 40_000


class Workload:
    def __init__(
        self, seed: int, keys_per_type: int = KEYS_PER_TYPE, max_value_bytes: int = HUGE_VALUE_BYTES
    ) -> None:
        self.random = random = Random(seed)
        self._keys_per_type = keys_per_type
        self._max_value_bytes = max_value_bytes
        self._prefix = f"soak{seed}"
        records = [
            {"id": random.getrandbits(24), "state": random.choice(["open", "paid"]), "total": random.random()}
            for _ in range(50_000)
        ]
        # Values are views into these buffers, so the model's memory does not grow with the bytes written.
        self._sources = [
            memoryview(json.dumps(records).encode()),
            memoryview(random.randbytes(3 * HUGE_VALUE_BYTES)),
        ]

    def generate_key(self, value_type: str) -> str:
        """Returns a key from a distribution skewed to low indexes, so that few keys are hot."""
        return f"{self._prefix}:{value_type}:{int(self._keys_per_type ** self.random.random() ** 0.5)}"

    def generate_operation(self) -> Operation:
        random = self.random
        generators = {
            "string": self._generate_string_operation,
            "hash": self._generate_hash_operation,
            "list": self._generate_list_operation,
            "set": self._generate_set_operation,
            "zset": self._generate_zset_operation,
        }
        (value_type,) = random.choices(list(generators), weights=[8, 2, 1, 1, 1])
        key = self.generate_key(value_type)
        selector = random.random()
        if selector < 0.03:
            return Operation(["DEL", key], lambda old_value: (int(old_value is not None), None))
        if selector < 0.08:
            ttl_ms = self._generate_ttl_ms()
            return Operation(
                ["PEXPIRE", key, ttl_ms],
                lambda old_value: (int(old_value is not None), old_value),
                ttl_seconds=ttl_ms / 1000,
            )
        return generators[value_type](key, random.random())

    def _generate_string_operation(self, key: str, selector: float) -> Operation:
        if selector < 0.45:
            return Operation(["GET", key], lambda old_value: (old_value and bytes(old_value), old_value))
        if selector < 0.48:
            return Operation(["STRLEN", key], lambda old_value: (len(old_value or b""), old_value))
        if selector < 0.51:
            suffix = bytes(self._generate_value(20))
            return Operation(
                ["APPEND", key, suffix],
                lambda old_value: (len(old_value or b"") + len(suffix), bytes(old_value or b"") + suffix),
            )
        min_length, max_length = PHASE_LENGTH_RANGES[
            int(time.monotonic() / PHASE_SECONDS) % len(PHASE_LENGTH_RANGES)
        ]
        value = self._generate_value(
            HUGE_VALUE_BYTES if self.random.random() < 0.001 else self.random.randint(min_length, max_length)
        )
        if selector < 0.8:
            return Operation(["SET", key, bytes(value)], lambda _: (OK, value), ttl_seconds=inf)
        ttl_ms = self._generate_ttl_ms()
        return Operation(
            ["SET", key, bytes(value), "PX", ttl_ms], lambda _: (OK, value), ttl_seconds=ttl_ms / 1000
        )

    def _generate_hash_operation(self, key: str, selector: float) -> Operation:
        if selector < 0.4:
            return Operation(
                ["HGETALL", key], lambda old_value: (old_value or {}, old_value), parse_dict_reply
            )
        if selector < 0.5:
            return self._generate_removal("HDEL", key)
        fields = {
            name: bytes(self._generate_value(self.random.randint(1, 100)))
            for name in self._generate_members()
        }
        return build_merge_operation(
            ["HSET", key, *(argument for pair in fields.items() for argument in pair)], fields
        )

    def _generate_set_operation(self, key: str, selector: float) -> Operation:
        if selector < 0.4:
            return Operation(
                ["SMEMBERS", key], lambda old_value: (set(old_value or ()), old_value), parse_set_reply
            )
        if selector < 0.5:
            return self._generate_removal("SREM", key)
        members = self._generate_members()
        return build_merge_operation(["SADD", key, *members], dict.fromkeys(members))

    def _generate_zset_operation(self, key: str, selector: float) -> Operation:
        if selector < 0.4:
            return Operation(
                ["ZRANGE", key, 0, -1],
                lambda old_value: (sort_by_score(old_value or {}), old_value),
                flatten_reply,
            )
        if selector < 0.5:
            return self._generate_removal("ZREM", key)
        scores = {member: self.random.randrange(1000) for member in self._generate_members()}
        arguments: list[Argument] = [
            argument for member, score in scores.items() for argument in (score, member)
        ]
        return build_merge_operation(["ZADD", key, *arguments], scores)

    def _generate_list_operation(self, key: str, selector: float) -> Operation:
        if selector < 0.3:
            return Operation(
                ["LRANGE", key, 0, -1], lambda old_value: (old_value or [], old_value), flatten_reply
            )
        if selector < 0.6:
            return Operation(
                ["LPOP", key], lambda old_value: (old_value[0], old_value[1:]) if old_value else (None, None)
            )
        added = self._generate_members()
        return Operation(
            ["RPUSH", key, *added],
            lambda old_value: (len(old_value or []) + len(added), (old_value or []) + added),
        )

    def _generate_removal(self, command: str, key: str) -> Operation:
        removed_members = set(self._generate_members())

        def apply_to_value(old_value: dict[bytes, Any] | None) -> tuple[int, dict[bytes, Any]]:
            kept = {name: value for name, value in (old_value or {}).items() if name not in removed_members}
            return len(old_value or {}) - len(kept), kept

        return Operation([command, key, *sorted(removed_members)], apply_to_value)

    def _generate_members(self) -> list[bytes]:
        count, population_size = (
            (200, 1000) if self.random.random() < 0.01 else (self.random.randint(1, 5), 30)
        )
        return [b"member:%d" % index for index in self.random.sample(range(population_size), count)]

    def _generate_value(self, length: int) -> memoryview:
        length = min(length, self._max_value_bytes)
        source = self.random.choice(self._sources)
        start = self.random.randrange(len(source) - length)
        return source[start : start + length]

    def _generate_ttl_ms(self) -> int:
        """Returns a TTL from 1 ms to 60 s, distributed log-uniformly."""
        return int(60_000 ** self.random.random())


def build_merge_operation(command: list[Argument], added: dict[bytes, Any]) -> Operation:
    return Operation(
        command, lambda old_value: (len(added.keys() - (old_value or {}).keys()), (old_value or {}) | added)
    )


def sort_by_score(scores: dict[bytes, int]) -> list[bytes]:
    return sorted(scores, key=lambda member: (scores[member], member))
