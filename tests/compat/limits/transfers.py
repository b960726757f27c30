"""Writes and reads strings over RESP or HTTP, at full speed or throttled."""

import http.client
import socket
from dataclasses import dataclass
from functools import cache
from random import Random
from threading import Event
from typing import Any, Protocol

from harness.wire import OK, TIMEOUT_SECONDS, Connection, LineReply, Reply
from limits.scenario import KIB, MIB

# Every policy except noeviction can evict a key with a TTL.
TTL_SECONDS = 3600
THROTTLE_INTERVAL_SECONDS = 0.05
THROTTLED_SOCKET_BUFFER_BYTES = 64 * KIB
SOURCE_BYTES = 128 * MIB


@cache
def generate_source(is_compressible: bool) -> memoryview:
    """Returns the buffer that values are sliced from, so that a model can hold them without copying."""
    random = Random(0)
    if not is_compressible:
        return memoryview(random.randbytes(SOURCE_BYTES))
    text = b"".join(b'{"id": %d, "state": "open"}, ' % random.getrandbits(24) for _ in range(100_000))
    return memoryview(text * (SOURCE_BYTES // len(text) + 1))


def draw_value(random: Random, length: int, is_compressible: bool = False) -> memoryview:
    start = random.randrange(SOURCE_BYTES - length)
    return generate_source(is_compressible)[start : start + length]


@dataclass(frozen=True)
class Throttle:
    bytes_per_second: int
    # Once this is set, transfers run at full speed.
    release_event: Event
    # The number of bytes at the start of each send that are not throttled.
    burst_bytes: int = 0


class ThrottledSocket(socket.socket):
    def __init__(self, throttle: Throttle) -> None:
        super().__init__()
        self._throttle = throttle
        self._step_bytes = max(1, int(throttle.bytes_per_second * THROTTLE_INTERVAL_SECONDS))
        # Larger kernel buffers would hide the client's speed from the server.
        self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, THROTTLED_SOCKET_BUFFER_BYTES)

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        view = memoryview(data)
        super().sendall(view[: self._throttle.burst_bytes], flags)
        for offset in range(self._throttle.burst_bytes, len(view), self._step_bytes):
            step = view[offset : offset + self._step_bytes]
            super().sendall(step, flags)
            self._wait_for_transfer(len(step))

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        received_bytes = super().recv_into(buffer, min(nbytes or len(buffer), self._step_bytes), flags)
        self._wait_for_transfer(received_bytes)
        return received_bytes

    def _wait_for_transfer(self, size_bytes: int) -> None:
        self._throttle.release_event.wait(size_bytes / self._throttle.bytes_per_second)


class StringClient(Protocol):
    """Returns RESP replies, whichever protocol it uses."""

    def write_value(self, key: str, value: memoryview) -> Reply: ...

    def read_value(self, key: str) -> Reply: ...

    def close(self) -> None: ...


class RespStringClient:
    def __init__(self, port: int, transport: socket.socket) -> None:
        self._connection = Connection(port, transport=transport)

    def write_value(self, key: str, value: memoryview) -> Reply:
        return self._connection.run_command("SET", f"values::{key}", bytes(value), "EX", TTL_SECONDS)

    def read_value(self, key: str) -> Reply:
        return self._connection.run_command("GET", f"values::{key}")

    def close(self) -> None:
        self._connection.close()


class HttpStringClient:
    def __init__(self, port: int, transport: socket.socket) -> None:
        transport.settimeout(TIMEOUT_SECONDS)
        transport.connect(("127.0.0.1", port))
        transport.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
        self._connection.sock = transport

    def write_value(self, key: str, value: memoryview) -> Reply:
        return self._send_request("PUT", f"{key}?ttl={TTL_SECONDS}", value)

    def read_value(self, key: str) -> Reply:
        return self._send_request("GET", key, None)

    def close(self) -> None:
        self._connection.close()

    def _send_request(self, method: str, path: str, body: memoryview | None) -> Reply:
        try:
            self._connection.request(method, f"/caches/values/{path}", body)
            response = self._connection.getresponse()
            content = response.read()
        except http.client.HTTPException as error:
            raise ConnectionError(f"{method} {path} got an incomplete response") from error
        match response.status:
            case 200:
                return content
            case 201 | 204:
                return OK
            case 404:
                return LineReply(b"$-1")
            case 408:
                raise ConnectionError(f"{method} {path} timed out: {content!r}")
            case 507:
                return LineReply(b"-OOM " + content)
            case status:
                return LineReply(b"-HTTP %d %b" % (status, content))


@dataclass(frozen=True)
class Endpoints:
    resp_port: int
    http_port: int

    def connect_client(self, is_http: bool, throttle: Throttle | None = None) -> StringClient:
        transport = ThrottledSocket(throttle) if throttle else socket.socket()
        if is_http:
            return HttpStringClient(self.http_port, transport)
        return RespStringClient(self.resp_port, transport)
