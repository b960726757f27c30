"""A minimal RESP client that preserves each reply's wire type, which client libraries discard."""

import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

Argument = bytes | str | int

TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class LineReply:
    """A single-line reply, such as a status, error, null or double. `text` includes the type byte."""

    text: bytes

    def __repr__(self) -> str:
        return f"<{self.text.decode(errors='backslashreplace')}>"


@dataclass(frozen=True)
class AggregateReply:
    """An array, set, push or map, depending on `type_byte`. A map's `items` alternate keys and values."""

    type_byte: bytes
    items: tuple["Reply", ...]

    def __repr__(self) -> str:
        return f"{self.type_byte.decode()}{list(self.items)}"


Reply = bytes | int | LineReply | AggregateReply

OK = LineReply(b"+OK")


def is_error(reply: Reply) -> bool:
    return isinstance(reply, LineReply) and reply.text.startswith(b"-")


def is_out_of_memory(reply: Reply) -> bool:
    return isinstance(reply, LineReply) and reply.text.startswith(b"-") and b"OOM" in reply.text


def is_null(reply: Reply) -> bool:
    return isinstance(reply, LineReply) and reply.text in (b"_", b"$-1", b"*-1")


def get_items(reply: Reply) -> tuple[Reply, ...]:
    if not isinstance(reply, AggregateReply):
        raise TypeError(f"expected an aggregate, got {reply!r}")
    return reply.items


def flatten_reply(reply: Reply) -> list[Reply]:
    """Returns the scalars in `reply`, so that RESP2's flat pairs and RESP3's nested pairs compare equal."""
    if isinstance(reply, AggregateReply):
        return [leaf for item in reply.items for leaf in flatten_reply(item)]
    return [reply]


def get_strings(reply: Reply) -> list[bytes]:
    """Returns the bulk strings in `reply`, at any nesting depth."""
    return [leaf for leaf in flatten_reply(reply) if isinstance(leaf, bytes)]


def encode_command(command: Sequence[Argument]) -> bytes:
    arguments = [argument if isinstance(argument, bytes) else str(argument).encode() for argument in command]
    return b"*%d\r\n" % len(arguments) + b"".join(
        b"$%d\r\n%b\r\n" % (len(argument), argument) for argument in arguments
    )


class Connection:
    def __init__(self, port: int, protocol: int = 2, transport: socket.socket | None = None) -> None:
        """`transport` is an unconnected socket to use instead of a default one."""
        self.socket = transport or socket.socket()
        self.socket.settimeout(TIMEOUT_SECONDS)
        self.socket.connect(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self.socket.makefile("rb")
        if protocol != 2:
            get_items(self.run_command("HELLO", protocol))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def send_commands(self, commands: Iterable[Sequence[Argument]]) -> None:
        self.socket.sendall(b"".join(map(encode_command, commands)))

    def run_command(self, *command: Argument) -> Reply:
        self.send_commands([command])
        return self.read_reply()

    def run_pipeline(self, commands: Sequence[Sequence[Argument]]) -> list[Reply]:
        self.send_commands(commands)
        return [self.read_reply() for _ in commands]

    def get_info(self) -> dict[str, str]:
        lines = get_strings(self.run_command("INFO"))[0].decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def read_reply(self) -> Reply:
        line = self._reader.readline()
        if not line.endswith(b"\r\n"):
            raise ConnectionError(f"the server closed the connection after {line!r}")
        type_byte = line[:1]
        payload = line[1:-2]
        if type_byte == b":":
            return int(payload)
        if type_byte in b"$=" and payload != b"-1":
            body = self._reader.read(int(payload))
            if self._reader.read(2) != b"\r\n":
                raise ConnectionError(f"expected CRLF after a bulk string of {int(payload)} bytes")
            return body
        if type_byte in b"*~>%" and payload != b"-1":
            item_count = int(payload) * (2 if type_byte == b"%" else 1)
            return AggregateReply(type_byte, tuple(self.read_reply() for _ in range(item_count)))
        return LineReply(line[:-2])
