"""Runs one seed's pipelines, transactions and scripts on two servers, and compares the data after each."""

from collections.abc import Sequence

from differential import generator
from differential.compare import RANDOM_COMMANDS, SCAN_COMMANDS, events_match, replies_match, to_pairs
from differential.generator import Command
from differential.values import ALL_KEYS, ArgumentGenerator
from harness.wire import (
    AggregateReply,
    Connection,
    LineReply,
    Reply,
    flatten_reply,
    get_items,
    get_strings,
    is_error,
    is_null,
)

STEP_COUNT = 60
SCRIPT = b"return redis.pcall(unpack(ARGV))"
LIBRARY = b"#!lua name=differential\nredis.register_function('run', function(_, ARGV) %b end)" % SCRIPT
END_OF_EVENTS = b"__keyevent@end"
FULL_READ_COMMANDS = {
    b"+none": [b"EXISTS"],
    b"+string": [b"GET"],
    b"+hash": [b"HGETALL"],
    b"+list": [b"LRANGE", b"0", b"-1"],
    b"+set": [b"SMEMBERS"],
    b"+zset": [b"ZRANGE", b"0", b"-1", b"WITHSCORES"],
    b"+stream": [b"XRANGE", b"-", b"+"],
}


class MismatchError(Exception):
    def __init__(self, command: Command, actual: object, expected: object) -> None:
        super().__init__(f"{format_command(command)}\n  larder: {actual!r:.400}\n  redis:  {expected!r:.400}")
        self.command = command


class NormalizingConnection(Connection):
    """Normalizes a score of -0 to 0. Which one Redis returns depends on the size of the sorted set."""

    def read_reply(self) -> Reply:
        reply = super().read_reply()
        return b"0" if reply == b"-0" else LineReply(b",0") if reply == LineReply(b",-0") else reply


def format_command(command: Command) -> str:
    return " ".join(repr(argument[:40])[1:] for argument in command[:16])


class Session:
    def __init__(
        self,
        larder: Connection,
        redis: Connection,
        seed: int,
        listeners: Sequence[Connection] = (),
        redis_version: str | None = None,
    ) -> None:
        """`listeners` holds an extra connection to each server. If given, keyspace events are compared too."""
        self.listeners = listeners
        self.larder = larder
        self.redis = redis
        self.argument_generator = ArgumentGenerator(seed, redis_version)
        self.history: list[Command] = []
        # The events, as `name key`, that only Larder may emit in the current step.
        self.allowed_extra_events: list[bytes] = []

    def run_steps(self) -> None:
        """Runs `STEP_COUNT` random steps. Raises `MismatchError` at the first difference."""
        self.compare_pipeline([[b"FLUSHALL"], [b"FUNCTION", b"LOAD", b"REPLACE", LIBRARY]])
        self.compare_pipeline(
            [[b"CONFIG", b"SET", b"notify-keyspace-events", b"EAn" if self.listeners else b""]]
        )
        for listener in self.listeners:
            listener.run_command("PSUBSCRIBE", "__keyevent@*")
        random = self.argument_generator.random
        steps = [
            self.run_pipeline_step,
            self.run_single_command_step,
            self.run_transaction_step,
            self.run_script_step,
            self.run_bulk_insert_step,
        ]
        for step in random.choices(steps, weights=[4, 4, 2, 2, random.choice([0, 2])], k=STEP_COUNT):
            history_start = len(self.history)
            step()
            if self.listeners:
                self.compare_events()
            self.compare_data(
                sorted(
                    {argument for command in self.history[history_start:] for argument in command} & ALL_KEYS
                )
            )

    def run_pipeline_step(self) -> None:
        self.compare_pipeline(self.generate_commands(may_block=True))

    def run_bulk_insert_step(self) -> None:
        self.compare_pipeline([generator.generate_bulk_insert(self.argument_generator)])

    def run_transaction_step(self) -> None:
        commands = self.generate_commands(may_block=False)
        replies = self.compare_pipeline([[b"MULTI"], *commands])[1:]
        if self.argument_generator.draw_boolean(0.1):
            self.compare_pipeline([[b"DISCARD"]])
            return
        queued = [command for command, reply in zip(commands, replies, strict=True) if not is_error(reply)]
        actual, expected = self.call_both_servers([b"EXEC"])
        if not (
            isinstance(actual, AggregateReply)
            and isinstance(expected, AggregateReply)
            and len(actual.items) == len(queued)
        ):
            self.assert_replies_match([b"EXEC"], actual, expected)
            return
        for command, actual_reply, expected_reply in zip(queued, actual.items, expected.items, strict=True):
            self.assert_replies_match(command, actual_reply, expected_reply)

    def run_script_step(self) -> None:
        callee = [b"EVAL", SCRIPT] if self.argument_generator.draw_boolean(0.5) else [b"FCALL", b"run"]
        for command in self.generate_commands(may_block=False):
            self.assert_replies_match(command, *self.call_both_servers([*callee, b"0", *command]))

    def run_single_command_step(self) -> None:
        """Sends commands one at a time, so that scans and random replies can be verified completely."""
        for _ in range(6):
            command = generator.generate_command(self.argument_generator, may_block=True)
            if command[0] in SCAN_COMMANDS:
                self.compare_full_scan(command)
            elif command[0] in RANDOM_COMMANDS:
                self.compare_random_reply(command)
            else:
                self.compare_pipeline([command])

    def compare_full_scan(self, command: Command) -> None:
        cursor_index = 1 if command[0] == b"SCAN" else 2
        if is_error(self.compare_pipeline([command])[0]) or command[cursor_index] != b"0":
            return
        has_pairs = command[0] in (b"HSCAN", b"ZSCAN") and b"NOVALUES" not in map(bytes.upper, command)
        actual, expected = (
            collect_scan_results(server, command, cursor_index, has_pairs)
            for server in (self.larder, self.redis)
        )
        if actual != expected:
            raise MismatchError(command, actual - expected, expected - actual)

    def compare_random_reply(self, command: Command) -> None:
        """Checks that the randomly returned elements exist. After SPOP, makes Larder's set equal Redis's."""
        existing_elements = [] if len(command) == 1 else self.read_full_value(command[1])[1]
        actual, expected = self.call_both_servers(command)
        self.assert_replies_match(command, actual, expected)
        returned_elements = flatten_reply(actual)
        if is_error(actual) or is_null(actual) or not returned_elements:
            return
        if command[0] == b"RANDOMKEY":
            existing_elements = flatten_reply(self.redis.run_command("KEYS", "*"))
        returned_items: Sequence[object] = (
            to_pairs(returned_elements) if len(command) == 4 else returned_elements
        )
        allowed = set(to_pairs(existing_elements) if len(command) == 4 else existing_elements)
        may_repeat = len(command) > 2 and command[2].startswith(b"-")
        if not allowed.issuperset(returned_items) or (
            not may_repeat and len(set(returned_items)) < len(returned_items)
        ):
            raise MismatchError(command, actual, f"distinct elements of {allowed}")
        if command[0] == b"SPOP" and set(returned_elements) != set(flatten_reply(expected)):
            # This leaves Redis's set unchanged, but makes both servers emit the same keyspace events.
            for server, popped_members in ((self.larder, actual), (self.redis, expected)):
                server.run_command("SADD", command[1], *get_strings(popped_members))
                server.run_command("SREM", command[1], *get_strings(expected))

    def compare_data(self, keys: list[bytes]) -> None:
        for key in keys:
            value_type, content = self.read_full_value(key)
            self.compare_pipeline([[b"PEXPIRETIME", key]], add_to_history=False)
            if value_type == b"+stream":
                self.compare_pipeline(
                    [[b"XINFO", b"STREAM", key, b"FULL", b"COUNT", b"40"]], add_to_history=False
                )
            if value_type == b"+hash":
                fields = [field for field in content[::2] if isinstance(field, bytes)]
                self.compare_pipeline(
                    [[b"HPEXPIRETIME", key, b"FIELDS", b"%d" % len(fields), *fields]], add_to_history=False
                )

    def compare_events(self) -> None:
        """Compares the keyspace events that the two servers emitted since the previous call."""
        self.compare_pipeline([[b"PUBLISH", END_OF_EVENTS, b""]], add_to_history=False)
        actual, expected = map(read_events, self.listeners)
        if not events_match(actual, expected, self.allowed_extra_events):
            raise MismatchError([b"keyspace events"], actual, expected)
        self.allowed_extra_events.clear()

    def read_full_value(self, key: bytes) -> tuple[bytes, list[Reply]]:
        (value_type,) = self.compare_pipeline([[b"TYPE", key]], add_to_history=False)
        assert isinstance(value_type, LineReply)
        name, *arguments = FULL_READ_COMMANDS[value_type.text]
        return value_type.text, flatten_reply(
            self.compare_pipeline([[name, key, *arguments]], add_to_history=False)[0]
        )

    def generate_commands(self, may_block: bool) -> list[Command]:
        """Returns up to 12 commands. Excludes SPOP, which needs `compare_random_reply` to resynchronize data."""
        commands = [
            generator.generate_command(self.argument_generator, may_block)
            for _ in range(self.argument_generator.random.randint(1, 12))
        ]
        return [command for command in commands if command[0] != b"SPOP"]

    def compare_pipeline(self, commands: list[Command], add_to_history: bool = True) -> list[Reply]:
        if add_to_history:
            self.history += commands
        self.redis.send_commands(commands)
        replies = []
        for command, actual in zip(commands, self.larder.run_pipeline(commands), strict=True):
            replies.append(self.redis.read_reply())
            self.assert_replies_match(command, actual, replies[-1])
        return replies

    def call_both_servers(self, command: Command) -> tuple[Reply, Reply]:
        self.history.append(command)
        return self.larder.run_command(*command), self.redis.run_command(*command)

    def assert_replies_match(self, command: Command, actual: Reply, expected: Reply) -> None:
        if not replies_match(command[0], actual, expected):
            raise MismatchError(command, actual, expected)
        # Only Larder emits an event if such a command extends the string; see docs/differences.md.
        if is_failed_bitfield_write(command, expected):
            self.allowed_extra_events.append(b"setbit " + command[1])


def is_failed_bitfield_write(command: Command, reply: Reply) -> bool:
    """Returns True if `command` is a BITFIELD whose writes all returned null because of OVERFLOW FAIL."""
    if command[0] != b"BITFIELD" or not isinstance(reply, AggregateReply):
        return False
    write_count = sum(argument.upper() in (b"SET", b"INCRBY") for argument in command[2:])
    return write_count > 0 and sum(map(is_null, reply.items)) == write_count


def read_events(listener: Connection) -> list[bytes]:
    events: list[bytes] = []
    while (message := get_strings(listener.read_reply()))[2] != END_OF_EVENTS:
        # Redis emits `new` for the destination of RENAME and COPY even if it existed; see docs/differences.md.
        if message[2].endswith((b":rename_from", b":copy_to")) and events and b"__:new " in events[-1]:
            events.pop()
        events.append(b" ".join(message[2:]).removeprefix(b"__keyevent"))
    return events


def collect_scan_results(
    server: Connection, command: Command, cursor_index: int, has_pairs: bool
) -> set[object]:
    """Runs the scan in `command` until the cursor returns to 0, and returns all results."""
    results: set[object] = set()
    command = list(command)
    while True:
        cursor, page = get_items(server.run_command(*command))
        results.update(to_pairs(get_items(page)) if has_pairs else get_items(page))
        if cursor == b"0":
            return results
        command[cursor_index] = get_strings(cursor)[0]
