"""Generates the argument for each <name> in commands.txt: usually a common value, sometimes an edge case."""

import math
from random import Random

VALUE_TYPES = ("string", "hash", "list", "set", "zset", "stream")
KEYS = {
    value_type: [b"%b:%d" % (value_type.encode(), index) for index in range(3)] for value_type in VALUE_TYPES
}
# Only the lexicographic range templates use these keys, so all their scores stay equal.
LEXICAL_KEYS = [b"lexical:0", b"lexical:1"]
FUTURE_STREAM_KEY = b"future"
MIXED_KEYS = [*(key for keys in KEYS.values() for key in keys), b"", b"\x00\xff\r\n key"]
# Only their own templates write these keys, so they hold valid HyperLogLogs and geohashes.
DEDICATED_KEYS = {
    "hll": [b"hll:0", b"hll:1", b"hll:2"],
    "geo": [b"geo:0", b"geo:1"],
    "geo-result": [b"geo:result"],
}
ALL_KEYS = frozenset(
    [
        *MIXED_KEYS,
        *LEXICAL_KEYS,
        FUTURE_STREAM_KEY,
        *(key for keys in DEDICATED_KEYS.values() for key in keys),
    ]
)

# Absolute expiry times are within 10 s after this Unix time, in the year 2096.
FAR_FUTURE_MS = 4_000_000_000_000
# Much shorter than the difference between two generated times, and much longer than any scheduling delay.
TOLERANCE_MS = 600_000
MAX_INT64 = 2**63 - 1


def _encode_arguments(*arguments: object) -> list[bytes]:
    return [argument if isinstance(argument, bytes) else str(argument).encode() for argument in arguments]


BOUNDARY_INTEGERS = _encode_arguments(
    MAX_INT64, -MAX_INT64, -MAX_INT64 - 1, MAX_INT64 + 1, 2**31, -(2**31), 2**32
)
INVALID_ARGUMENTS = [
    *_encode_arguments("", " ", "x", "1x", " 1", "+1", "01", "1.5", "nan", "-", "(", 0, 1, -1, 2, b"\xff"),
    *BOUNDARY_INTEGERS,
]
SCORES = _encode_arguments(*range(-3, 8), 0.5, -1.25, 2.75, "1e3", "3.0", 2**40)
MEMBER_NAMES = _encode_arguments(
    *"abcdef", "", "ab", "A", 1, 2, 3, -7, "007", b"\x00", b"\xfe\r\n", "m1", "m50", "m129"
)

EDGE_CASE_IDS = _encode_arguments(
    *("0", "0-0", "0-1", "+3", "03-01", "3-", "-3", "1-2-3", "$", ">", "(", "(-", 2**64, f"3-{2**64 - 1}"),
    *(f"{2**64 - 1}-{2**64 - 1}", f"({2**64 - 1}-{2**64 - 1}", "(0-0"),
)

# Maps each placeholder name to its common values and its edge cases.
ARGUMENT_POOLS = {
    "member": (MEMBER_NAMES, [*_encode_arguments("l" * 70, "w" * 300, "h" * 9000), *BOUNDARY_INTEGERS]),
    "value": (
        _encode_arguments(
            "", "v", "hello world", 0, 1, 10, -5, 255, 2.5, b"\x00\x00", b"\xff\xff\xff", b"\x0f\xf0"
        ),
        [
            *_encode_arguments("l" * 70, '{"id":7,"tags":["a","b"]}' * 40, "large " * 3000, "huge " * 60_000),
            *INVALID_ARGUMENTS,
        ],
    ),
    "integer": (_encode_arguments(*range(-4, 5), 100, 127, 128, -129, 255, 70_000), BOUNDARY_INTEGERS),
    "increment": (_encode_arguments(1, -2, 0, 0.5, -0.25, "1e2", "3.0"), _encode_arguments("inf", "-inf")),
    "index": (
        _encode_arguments(*range(-6, 9), 0, 0, -1, -1),
        [*_encode_arguments(100, -100, 127, 300, -300), *BOUNDARY_INTEGERS],
    ),
    "count": (
        _encode_arguments(0, 1, 1, 2, 2, 3, 5, -1, -2),
        _encode_arguments(100, 1000, -20, MAX_INT64, -MAX_INT64 - 1),
    ),
    "offset": (
        _encode_arguments(*range(0, 40, 3), 7, 8),
        _encode_arguments(-1, 1000, 20_000, 400_000, 2**33, MAX_INT64),
    ),
    "bit": (_encode_arguments(0, 1), _encode_arguments(2, -1)),
    "width": (
        _encode_arguments("u1", "u4", "u8", "i8", "i5", "u16", "i32", "u63", "i64"),
        _encode_arguments("u64", "i0", "i65"),
    ),
    "bit-offset": (
        _encode_arguments(0, 1, 7, 8, 13, 100, "#0", "#1", "#3"),
        _encode_arguments(-1, "#-1", "#", 200_000),
    ),
    "db": (_encode_arguments(0, 0, 0, 0, 1), _encode_arguments(15, 16, -1)),
    "pattern": (
        _encode_arguments("*", "*:1", "s*", "?", "m1*", "[a-c]*", "[^a]"),
        _encode_arguments("", "\\*", "[", "*[0-1]", "a\\"),
    ),
    # The digests of the values "", "v", 0, 1 and 10.
    "digest": (
        _encode_arguments(
            "2d06800538d394c2", "F7042BE43FB80714", "1982e3a7bb241055", "65cd25028f98f158", "d0698444ed39c832"
        ),
        _encode_arguments("", "abc", "z" * 16),
    ),
    "unit": (_encode_arguments("km", "km", "km", "mi", "M", "ft"), _encode_arguments("yd", "")),
    "distance": (
        _encode_arguments(0.5, 5, 40, 150, 700, 2500, 9000, 60_000),
        _encode_arguments(0, -1, "inf", "1e9"),
    ),
    "group": (_encode_arguments("g", "g", "g", "h"), _encode_arguments("", "G")),
    "consumer": (_encode_arguments("alice", "alice", "bob", "carol"), _encode_arguments("", "l" * 70)),
    "policy": (_encode_arguments("KEEPREF", "DELREF", "ACKED"), _encode_arguments("acked")),
    "length": (_encode_arguments(2, 5, 10, 30, 100, 500), _encode_arguments(0, -1, MAX_INT64)),
    "idle": (_encode_arguments(0, 0, 3_600_000), _encode_arguments(-1, MAX_INT64)),
    "timeout": (_encode_arguments(0.002), _encode_arguments(-1, "soon")),
    "score": (SCORES, _encode_arguments("inf", "-inf", "+inf")),
    "score-bound": (
        [*SCORES, *(b"(" + score for score in SCORES), *_encode_arguments("-inf", "+inf") * 8],
        _encode_arguments("(inf", "(-inf", 100, "[1"),
    ),
    "name-bound": (
        [
            *(bound_prefix + name for name in MEMBER_NAMES for bound_prefix in (b"[", b"(")),
            *_encode_arguments("-", "+") * 10,
        ],
        MEMBER_NAMES,
    ),
}


class StableExpiry(bytes):
    """A fixed expiry time, or a TTL that is hours long and hours from any other, so timing affects no reply."""


class ArgumentGenerator:
    def __init__(self, seed: int, redis_version: str | None = None) -> None:
        """`redis_version`, 7.4 or 8.8, limits the commands to those for which that version is the reference."""
        self.redis_version = redis_version
        self.random = Random(seed)
        # Stream commands depend on much state, so some seeds send little else.
        self.prefers_streams = self.draw_boolean(0.25)
        self.last_stream_time_ms = 1
        # Odd multiples of 10**7 ensure that a TTL in seconds never equals a TTL in milliseconds.
        self._ttls = iter(self.random.sample(range(10**7, 10**11, 2 * 10**7), 2000))
        # Positions cluster around this one. They are never equal, because the order of equal distances is unspecified.
        self._center_degrees = {
            "longitude": self.random.uniform(-180, 180),
            "latitude": self.random.uniform(-85, 85),
        }

    def draw_coordinate(self, axis: str, max_degrees: float) -> bytes:
        """Returns a coordinate on `axis`, wrapped around to be within `max_degrees` of 0."""
        offset_degrees = self.random.uniform(-1, 1) * self.random.choice([0.01, 1, 10, max_degrees])
        return b"%.9f" % math.remainder(self._center_degrees[axis] + offset_degrees, 2 * max_degrees)

    def draw_boolean(self, probability: float) -> bool:
        return self.random.random() < probability

    def draw_stream_id(self) -> bytes:
        """Returns an ID that a recent entry may have, or an edge case."""
        if self.draw_boolean(0.03):
            return self.random.choice(EDGE_CASE_IDS)
        time_ms = max(1, self.last_stream_time_ms - int(self.random.expovariate(0.15)))
        return b"%d%b" % (time_ms, self.random.choice([b"", b"-0", b"-0", b"-1", b"-2", b"-40"]))

    def draw_argument(self, name: str) -> bytes:
        choice = self.random.choice
        if name in KEYS:
            return choice(MIXED_KEYS if self.draw_boolean(0.06) else KEYS[name])
        if name in DEDICATED_KEYS:
            return choice(DEDICATED_KEYS[name])
        match name:
            case "longitude":
                return self.draw_coordinate(name, 180)
            case "latitude":
                return self.draw_coordinate(name, 85.05112878)
            case "key":
                return choice(MIXED_KEYS)
            case "lexical":
                return choice(LEXICAL_KEYS)
            case "future":
                return FUTURE_STREAM_KEY
            case "future-id":
                return b"%d-%d" % (FAR_FUTURE_MS, self.random.randrange(4))
            case "past-ms":
                return b"%d" % self.random.randrange(1, 10**12)
            case "new-id":
                self.last_stream_time_ms += self.random.randrange(2)
                return b"%d-*" % self.last_stream_time_ms
            case "id":
                return self.draw_stream_id()
            case "read-id":
                return choice([b"0", b"$", b"+", self.draw_stream_id(), self.draw_stream_id()])
            case "id-bound":
                return choice([b"-", b"+", self.draw_stream_id(), b"(" + self.draw_stream_id()])
            case "ttl" | "at" | "at-ms" if self.draw_boolean(0.1):
                return choice(_encode_arguments(0, -1, MAX_INT64, -MAX_INT64 - 1))
            case "ttl":
                return StableExpiry(b"%d" % next(self._ttls))
            case "at":
                return StableExpiry(b"%d" % (FAR_FUTURE_MS // 1000 + self.random.randrange(10)))
            case "at-ms":
                return StableExpiry(b"%d" % (FAR_FUTURE_MS + self.random.randrange(0, 10_000, 250)))
        common_values, edge_cases = ARGUMENT_POOLS[name]
        return choice(edge_cases if self.draw_boolean(0.08) else common_values)
