"""The rules by which stream commands are generated and compared."""

from dataclasses import dataclass
from itertools import pairwise

from differential.values import TOLERANCE_MS
from harness.wire import AggregateReply, LineReply, Reply

TIME_FIELDS = {b"idle", b"inactive", b"seen-time", b"active-time"}
# These describe Redis's encoding, or were added after 7.4.
IGNORED_FIELDS = {
    *(b"radix-tree-keys", b"radix-tree-nodes", b"nacked-count", b"idmp-duration", b"idmp-maxsize"),
    *(b"pids-tracked", b"iids-tracked", b"iids-added", b"iids-duplicates"),
}
SUBCOMMANDS = frozenset(b"CREATE SETID DESTROY CREATECONSUMER DELCONSUMER STREAM GROUPS CONSUMERS".split())
# Adds entries and a group, and makes some of them pending.
POPULATE_SCRIPT = b"""
for sequence = 0, ARGV[2] do redis.call('XADD', KEYS[1], ARGV[1] .. '-' .. sequence, 'field', sequence) end
redis.pcall('XGROUP', 'CREATE', KEYS[1], ARGV[3], 0)
return redis.call('XREADGROUP', 'GROUP', ARGV[3], 'alice', 'COUNT', ARGV[2], 'STREAMS', KEYS[1], '>')"""


@dataclass(eq=False, frozen=True)
class ApproximateTime:
    """A time or duration in milliseconds. -1, which means none, equals only itself."""

    value_ms: Reply

    def __eq__(self, other: object) -> bool:
        match self.value_ms, other:
            case int(left_ms), ApproximateTime(int(right_ms)):
                return abs(left_ms - right_ms) < TOLERANCE_MS and (left_ms < 0) == (right_ms < 0)
        return False


def normalize_reply(command_name: bytes, reply: Reply) -> object:
    """Returns `reply` without what may differ between the servers."""
    match reply:
        case LineReply(text) if text.startswith((b"-NOGROUP", b"-ERR Unrecognized")):
            # Redis cuts a name at a zero byte, and Larder replaces invalid UTF-8.
            return text if text.isascii() and (b"'stream:" in text or b"option '" in text) else text[:8]
        case AggregateReply(_, items) if command_name == b"XINFO" and items[:1] in ((b"length",), (b"name",)):
            fields = zip(items[::2], items[1::2], strict=True)
            return reply.type_byte, [
                (name, normalize_field(name, value)) for name, value in fields if name not in IGNORED_FIELDS
            ]
        # A pending entry, or an entry that XREADGROUP claimed.
        case AggregateReply(_, (bytes() as entry_id, *details, int() as time_ms, int() as delivery_count)):
            return entry_id, details, ApproximateTime(time_ms), delivery_count
        case AggregateReply(type_byte, items):
            return type_byte, [normalize_reply(command_name, item) for item in items]
    return reply


def normalize_field(name: Reply, value: Reply) -> object:
    return ApproximateTime(value) if name in TIME_FIELDS else normalize_reply(b"XINFO", value)


def depends_on_timing(command: list[bytes]) -> bool:
    """Returns True if a mutation made an idle time so short that the test's own duration could reach it."""
    idle_times = command[4:5] if command[0] in (b"XCLAIM", b"XAUTOCLAIM") else []
    for option, value in pairwise(command):
        if option.upper() == b"CLAIM":
            # Entries that were delivered in the same millisecond are claimed in any order.
            idle_times.append(b"1" if value == b"0" else value)
        elif option.upper() == b"IDLE" and command[0] == b"XPENDING":
            idle_times.append(value)
    return any(time.isdigit() and 0 < int(time) < TOLERANCE_MS for time in idle_times)


def is_documented_difference(command: list[bytes], redis_version: str | None) -> bool:
    # The batches of an approximate trim equal Redis's nodes only if entries are small and none was deleted.
    is_partial_trim = any(
        argument == b"~" and (b"LIMIT" in map(bytes.upper, command) or threshold != b"0")
        for argument, threshold in pairwise(command)
    )
    # In a script, the error for an unknown subcommand ends with its name.
    has_unknown_subcommand = command[0] in (b"XGROUP", b"XINFO") and not SUBCOMMANDS.issuperset(
        map(bytes.upper, command[1:2])
    )
    # Redis 8.8 limits ENTRIESREAD to the number of entries added. In Redis 7.4 the next read overflows the maximum.
    has_different_read_count = b"ENTRIESREAD" in command and (
        redis_version != "7.4" or b"%d" % (2**63 - 1) in command
    )
    return is_partial_trim or has_unknown_subcommand or has_different_read_count
