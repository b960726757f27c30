"""Commands and scripts whose working memory is much larger than their request."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.wire import Argument, Connection, Reply, is_error, is_out_of_memory
from limits.scenario import CheckError
from limits.transfers import TTL_SECONDS

ELEMENT_BYTES = 4000

Command = list[Argument]


@dataclass(frozen=True)
class ScratchCase:
    command: Command
    # The scalars of the correct reply.
    expected: list[Reply]
    # The commands that create the input keys. The second argument of each is its key.
    setup: list[Command]

    def create_inputs(self, connection: Connection) -> bool:
        """Returns False if an input key was rejected. Raises CheckError after any other error."""
        replies = [
            reply
            for command in self.setup
            for reply in connection.run_pipeline([command, ["EXPIRE", command[1], TTL_SECONDS]])
        ]
        if errors := [reply for reply in replies if is_error(reply) and not is_out_of_memory(reply)]:
            raise CheckError(f"the setup of {self.command!r:.100} returned {errors[0]!r}")
        return not any(map(is_error, replies))

    def has_all_inputs(self, connection: Connection) -> bool:
        return 0 not in connection.run_pipeline([["EXISTS", command[1]] for command in self.setup])

    def delete_inputs(self, connection: Connection) -> None:
        connection.run_pipeline([["DEL", key] for key in {command[1] for command in self.setup}])


def build_element(index: int) -> bytes:
    return (b"%08d" % index).ljust(ELEMENT_BYTES, b".")


def build_sort_case(key: str, size_bytes: int) -> ScratchCase:
    element_count = size_bytes // ELEMENT_BYTES + 1
    setup: list[Command] = [["SET", f"{key}:1", build_element(0)]]
    setup += [
        ["RPUSH", key, *[1] * min(2000, element_count - start)] for start in range(0, element_count, 2000)
    ]
    return ScratchCase(["SORT_RO", key, "BY", f"{key}:*", "ALPHA", "LIMIT", 0, 1], [b"1"], setup)


def build_sample_case(key: str, size_bytes: int) -> ScratchCase:
    element_count = size_bytes // ELEMENT_BYTES + 1
    member = build_element(0)
    return ScratchCase(
        ["SRANDMEMBER", key, -element_count], [member] * element_count, [["SADD", key, member]]
    )


def build_multiple_get_case(key: str, size_bytes: int) -> ScratchCase:
    element_count = size_bytes // ELEMENT_BYTES + 1
    value = build_element(0)
    return ScratchCase(["MGET", *[key] * element_count], [value] * element_count, [["SET", key, value]])


def build_subsequence_case(key: str, size_bytes: int) -> ScratchCase:
    length = min(int(size_bytes**0.5) // 2, 2000)
    return ScratchCase(["LCS", key, key], [b"x" * length], [["SET", key, b"x" * length]])


def build_script_case(source: str, size_bytes: int, bytes_per_element: int) -> ScratchCase:
    """`source` finds `items` filled with 1,000-byte strings, and must return a multiple of their count."""
    element_count = size_bytes // 1000 + 1
    prelude = "local text, items = string.rep('x', 1000), {} for i = 1, ARGV[1] do items[i] = text end "
    return ScratchCase(["EVAL", prelude + source, 0, element_count], [element_count * bytes_per_element], [])


COMMAND_CASE_BUILDERS: list[Callable[[str, int], ScratchCase]] = [
    build_sort_case,
    build_sample_case,
    build_multiple_get_case,
    build_subsequence_case,
]
SCRIPT_CASE_BUILDERS: list[Callable[[str, int], ScratchCase]] = [
    lambda _, size_bytes: build_script_case("return #cjson.encode(items) - 1", size_bytes, 1003),
    lambda _, size_bytes: build_script_case("return #cjson.decode(cjson.encode(items))", size_bytes, 1),
    lambda _, size_bytes: build_script_case("return #cmsgpack.unpack(cmsgpack.pack(items))", size_bytes, 1),
    lambda _, size_bytes: build_script_case("return #table.concat(items)", size_bytes, 1000),
    lambda _, size_bytes: build_script_case(
        "for i = 1, #items do items[i] = text .. i end return #items", size_bytes, 1
    ),
]


def is_memory_error(reply: Reply) -> bool:
    """Returns True for OOM, and for the error of a script that exceeded its memory quota."""
    return is_out_of_memory(reply) or (is_error(reply) and "memory" in repr(reply))
