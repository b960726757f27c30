"""A model of the valid replies to each command. The only nondeterminism is that any key can be evicted."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

from harness.wire import Argument, Reply, flatten_reply, is_null

# The server stores expiry times with millisecond resolution.
CLOCK_TOLERANCE_SECONDS = 0.002


@dataclass(frozen=True)
class Entry:
    value: Any
    # The latest monotonic time at which the key can expire.
    expires_at: float = inf


@dataclass(frozen=True)
class Operation:
    command: list[Argument]
    # Maps the key's current value (None if missing) to the expected reply and the new value.
    apply_to_value: Callable[[Any], tuple[object, Any]]
    # Converts a reply to the representation that `apply_to_value` returns.
    parse_reply: Callable[[Reply], object] = lambda reply: None if is_null(reply) else reply
    # The TTL that the command sets, or None if it keeps the expiry time.
    ttl_seconds: float | None = None

    @property
    def key(self) -> Argument:
        return self.command[1]


def parse_dict_reply(reply: Reply) -> object:
    elements = flatten_reply(reply)
    return dict(zip(elements[::2], elements[1::2], strict=False)) if len(elements) % 2 == 0 else reply


def parse_set_reply(reply: Reply) -> object:
    return set(flatten_reply(reply))


class UnexpectedReplyError(Exception):
    pass


class Model:
    """Tracks every state of each key that is consistent with the replies so far. Absence is always valid."""

    def __init__(self) -> None:
        self._states: dict[Argument, list[Entry]] = {}
        self.checked_count = 0
        # The number of replies that prove that their key existed.
        self.hit_count = 0

    def check_reply(self, operation: Operation, reply: Reply, sent_at: float, received_at: float) -> None:
        known_entries = self._states.pop(operation.key, [])
        live_entries = [
            entry for entry in known_entries if entry.expires_at + CLOCK_TOLERANCE_SECONDS >= sent_at
        ]
        actual = operation.parse_reply(reply)
        candidates = [
            (entry, *operation.apply_to_value(entry.value)) for entry in [*live_entries, Entry(None)]
        ]
        matches = [(entry, value) for entry, expected, value in candidates if expected == actual]
        if not matches:
            expected = [expected for _, expected, _ in candidates]
            raise UnexpectedReplyError(
                f"{operation.command!r:.200} returned {reply!r:.300}, expected one of {expected!r:.600}"
            )
        self.checked_count += 1
        self.hit_count += matches[-1][0].value is not None

        states: list[Entry] = []
        for entry, value in matches:
            next_entry = Entry(
                value,
                entry.expires_at if operation.ttl_seconds is None else received_at + operation.ttl_seconds,
            )
            if value and next_entry not in states:
                states.append(next_entry)
        if states:
            self._states[operation.key] = states
