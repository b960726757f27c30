"""The test data: groups of keys of every value type, each group written by one transaction.

A group's values are derived from its index and version, so a `State` only maps each group to its version.
"""

import random
from collections.abc import Sequence

from harness.wire import Argument, Connection, flatten_reply, get_strings, is_error

GROUP_COUNT = 300
State = dict[int, int]
Command = Sequence[Argument]

WRITE_COMMANDS = {
    "random": "SET",
    "text": "SET",
    "list": "RPUSH",
    "set": "SADD",
    "zset": "ZADD",
    "hash": "HSET",
}


class VerificationError(Exception):
    pass


def generate_values(group: int, version: int) -> dict[str, list[bytes]]:
    rng = random.Random(group << 32 | version)
    members = [
        b"member %05d of version %d" % (index, version) for index in range(rng.choice([1, 5, 20, 20, 600]))
    ]
    return {
        "random": [rng.randbytes(rng.choice([10, 4000, 9000, 20_000, 400_000]))],
        "text": [
            b'{"version":%d,"group":%d,"note":"much the same in all"}' % (version, group) * rng.randint(1, 90)
        ],
        "list": members,
        "set": members,
        "zset": [part for index, member in enumerate(members) for part in (b"%d" % index, member)],
        "hash": [part for member in members for part in (member, member[::-1])],
    }


def build_write_commands(group: int, version: int | None) -> list[Command]:
    """Returns a transaction that replaces `group` with `version`, or deletes it if `version` is None."""
    commands: list[Command] = [
        ["MULTI"],
        ["DEL", f"version:{group}", *(f"{name}:{group}" for name in WRITE_COMMANDS)],
    ]
    if version is not None:
        commands += [
            [WRITE_COMMANDS[name], f"{name}:{group}", *parts]
            for name, parts in generate_values(group, version).items()
        ]
        commands.append(["SET", f"version:{group}", version, "EX", 86400])
    return [*commands, ["EXEC"]]


def execute_commands(connection: Connection, commands: Sequence[Command]) -> None:
    for reply in connection.run_pipeline(commands):
        if any(map(is_error, flatten_reply(reply))):
            raise VerificationError(f"a write failed: {reply!r}")


def read_verified_state(connection: Connection) -> State:
    """Returns the server's state. Raises `VerificationError` if a group is partial or has a wrong value."""
    state = {}
    for group in range(GROUP_COUNT):
        version, random_bytes, text, items, members, scored_members, fields = map(
            get_strings,
            connection.run_pipeline(
                [
                    ["GET", f"version:{group}"],
                    ["GET", f"random:{group}"],
                    ["GET", f"text:{group}"],
                    ["LRANGE", f"list:{group}", 0, -1],
                    ["SMEMBERS", f"set:{group}"],
                    ["ZRANGE", f"zset:{group}", 0, -1, "WITHSCORES"],
                    ["HGETALL", f"hash:{group}"],
                ]
            ),
        )
        actual = {
            "random": random_bytes,
            "text": text,
            "list": items,
            "set": sorted(members),
            "zset": [
                part for pair in zip(scored_members[1::2], scored_members[::2], strict=True) for part in pair
            ],
            "hash": [part for pair in sorted(zip(fields[::2], fields[1::2], strict=True)) for part in pair],
        }
        if version:
            state[group] = int(version[0])
        expected = generate_values(group, state[group]) if version else {name: [] for name in WRITE_COMMANDS}
        if mismatched_names := [name for name in WRITE_COMMANDS if actual[name] != expected[name]]:
            raise VerificationError(
                f"group {group} at version {state.get(group)} "
                f"has incorrect values for {' and '.join(mismatched_names)}"
            )
    return state
