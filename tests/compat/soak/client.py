"""A client that verifies replies. Its keys are private, so only eviction and expiry can also change them."""

import time
from threading import Event

from harness.wire import OK, Argument, Connection, LineReply, Reply, encode_command, get_items
from soak.model import Model, UnexpectedReplyError
from soak.workload import Workload

SCRIPT = "return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))"
QUEUED = LineReply(b"+QUEUED")


def run_client(port: int, seed: int, stop_event: Event) -> tuple[int, int]:
    """Sends requests until `stop_event` is set. Returns the counts of checked replies and hits."""
    workload = Workload(seed)
    model = Model()
    random = workload.random
    while not stop_event.is_set():
        with Connection(port, random.choice([2, 3])) as connection:
            for _ in range(20):
                operations = [workload.generate_operation() for _ in range(random.choice([1, 8, 32]))]
                (send_commands,) = random.choices(
                    [Connection.run_pipeline, send_in_transaction, send_in_scripts], weights=[6, 1, 1]
                )
                sent_at = time.monotonic()
                replies = send_commands(connection, [operation.command for operation in operations])
                received_at = time.monotonic()
                for operation, reply in zip(operations, replies, strict=True):
                    model.check_reply(operation, reply, sent_at, received_at)
            send_unfinished_request(connection, workload)
    return model.checked_count, model.hit_count


def send_in_transaction(connection: Connection, commands: list[list[Argument]]) -> list[Reply]:
    *queue_replies, results = connection.run_pipeline([["MULTI"], *commands, ["EXEC"]])
    if queue_replies != [OK] + [QUEUED] * len(commands):
        raise UnexpectedReplyError(f"expected OK and QUEUED replies in a transaction, got {queue_replies}")
    return list(get_items(results))


def send_in_scripts(connection: Connection, commands: list[list[Argument]]) -> list[Reply]:
    return connection.run_pipeline(
        [["EVAL", SCRIPT, 1, key, name, *arguments] for name, key, *arguments in commands]
    )


def send_unfinished_request(connection: Connection, workload: Workload) -> None:
    """Sends a request that the disconnect interrupts. It must change no key; the model would detect that."""
    key = workload.generate_key("string")
    unfinished_requests = [
        encode_command(["SET", key, b"half" * 50_000])[:100_000],
        encode_command(["WATCH", key])
        + encode_command(["MULTI"])
        + encode_command(["SET", key, "never committed"]),
        b"".join(encode_command(["GET", workload.generate_key("string")]) for _ in range(50)),
        encode_command(["SUBSCRIBE", key]),
        encode_command(["BLPOP", "always empty", 0]),
    ]
    connection.socket.sendall(workload.random.choice(unfinished_requests))
