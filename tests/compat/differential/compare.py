"""Compares Larder's reply with Redis's. They may differ only in order, random choices and elapsed time."""

import re
from collections import Counter
from collections.abc import Sequence

from differential import streams
from differential.values import FAR_FUTURE_MS, TOLERANCE_MS
from harness.wire import AggregateReply, LineReply, Reply

UNORDERED_COMMANDS = {b"KEYS", b"HKEYS", b"HVALS", b"SMEMBERS", b"SINTER", b"SUNION", b"SDIFF"}
RANDOM_COMMANDS = {b"RANDOMKEY", b"SPOP", b"SRANDMEMBER", b"HRANDFIELD", b"ZRANDMEMBER"}
SCAN_COMMANDS = {b"SCAN", b"HSCAN", b"SSCAN", b"ZSCAN"}
# The unit, in milliseconds, of each command that replies with a time.
TIME_UNITS_MS = {
    **dict.fromkeys([b"TTL", b"EXPIRETIME", b"HTTL", b"HEXPIRETIME"], 1000),
    **dict.fromkeys([b"PTTL", b"PEXPIRETIME", b"HPTTL", b"HPEXPIRETIME"], 1),
}
UNKNOWN_ARGUMENT_ERROR = b"-ERR unknown argument: "
# Larder quotes a binary or long argument differently; see docs/differences.md.
ALTERED_QUOTE_PATTERN = re.compile(UNKNOWN_ARGUMENT_ERROR + rb"(.*[^ -~]|.{128})")


def replies_match(command_name: bytes, actual: Reply, expected: Reply) -> bool:
    if actual == expected:
        return True
    if isinstance(actual, LineReply) and ALTERED_QUOTE_PATTERN.match(actual.text):
        return isinstance(expected, LineReply) and expected.text.startswith(UNKNOWN_ARGUMENT_ERROR)
    if command_name.startswith(b"X"):
        return streams.normalize_reply(command_name, actual) == streams.normalize_reply(
            command_name, expected
        )
    if command_name in RANDOM_COMMANDS:
        return get_reply_shape(actual) == get_reply_shape(expected)
    if command_name in TIME_UNITS_MS:
        return times_match(actual, expected, TIME_UNITS_MS[command_name])
    if not (
        isinstance(actual, AggregateReply)
        and isinstance(expected, AggregateReply)
        and actual.type_byte == expected.type_byte
    ):
        return False
    if command_name in UNORDERED_COMMANDS:
        return Counter(actual.items) == Counter(expected.items)
    if command_name == b"HGETALL":
        return Counter(to_pairs(actual.items)) == Counter(to_pairs(expected.items))
    # The content of one scan page is unspecified. `Session.compare_full_scan` compares complete scans.
    return command_name in SCAN_COMMANDS and len(actual.items) == len(expected.items)


def events_match(actual: list[bytes], expected: list[bytes], allowed_extra_events: list[bytes]) -> bool:
    """Returns True if `actual` is `expected` with each of `allowed_extra_events` inserted at most once.

    Events have the format `@database__:name key`. `allowed_extra_events` omit the database prefix.
    """
    matched_count = 0
    extra_events: Counter[bytes] = Counter()
    for event in actual:
        if matched_count < len(expected) and event == expected[matched_count]:
            matched_count += 1
        else:
            extra_events[event.partition(b"__:")[2]] += 1
    return matched_count == len(expected) and extra_events <= Counter(allowed_extra_events)


def to_pairs(elements: Sequence[Reply]) -> list[tuple[Reply, Reply]]:
    return list(zip(elements[::2], elements[1::2], strict=True))


def get_reply_shape(reply: Reply) -> object:
    if isinstance(reply, AggregateReply):
        return reply.type_byte, [get_reply_shape(item) for item in reply.items]
    if isinstance(reply, bytes):
        return "string"
    return "double" if repr(reply).startswith("<,") else reply


def times_match(actual: Reply, expected: Reply, unit_ms: int) -> bool:
    if (
        isinstance(actual, AggregateReply)
        and isinstance(expected, AggregateReply)
        and len(actual.items) == len(expected.items)
    ):
        return all(times_match(a, b, unit_ms) for a, b in zip(actual.items, expected.items, strict=True))
    if not (isinstance(actual, int) and isinstance(expected, int)):
        return False
    is_exact = expected < 0 or 0 <= expected * unit_ms - FAR_FUTURE_MS <= 10_000
    return actual == expected if is_exact else abs(actual - expected) * unit_ms < TOLERANCE_MS
