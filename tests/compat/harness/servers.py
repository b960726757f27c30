"""Runs a server on a free loopback port, in a temporary directory, for the duration of a `with` block."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

START_TIMEOUT_SECONDS = 60
# The documented maximum of the peak resident size divided by `maxmemory`.
MAX_RESIDENT_RATIO = 1.02


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def get_peak_resident_bytes(self) -> int:
        return read_memory_bytes(self.pid, "VmHWM")

    def reset_peak_resident_bytes(self) -> None:
        """Sets the peak to the current resident size."""
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")


def read_memory_bytes(pid: int, field_name: str) -> int:
    """Returns the field `field_name`, such as VmHWM, of /proc/PID/status."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field_name}:")[1].split()[0]) * 1024


def run_larder(*flags: str) -> AbstractContextManager[Server]:
    """Runs the binary at the path in the environment variable SERVER_BINARY, with `flags`."""
    return run_server(os.environ["SERVER_BINARY"], "--port", "{port}", *flags)


def run_redis(*flags: str) -> AbstractContextManager[Server]:
    return run_server("redis-server", "--bind", "127.0.0.1", "--port", "{port}", "--save", "", *flags)


@contextmanager
def run_server(*command: str) -> Iterator[Server]:
    """Runs `command` with `{port}` replaced. Raises RuntimeError with its output if it exits prematurely."""
    port = find_free_port()
    arguments = [argument.replace("{port}", str(port)) for argument in command]
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryFile("w+", errors="replace") as log_file,
    ):
        process = subprocess.Popen(arguments, cwd=directory, stdout=log_file, stderr=log_file)
        try:
            wait_until_listening(process, port)
            yield Server(port, process.pid)
        finally:
            exited_prematurely = process.poll() is not None
            process.kill()
            process.wait()
            if exited_prematurely:
                log_file.seek(0)
                raise RuntimeError(
                    f"{command[0]} exited with status {process.returncode}:\n{log_file.read()}"
                )


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until_listening(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            return
        except ConnectionRefusedError:
            time.sleep(0.01)
    raise TimeoutError(
        f"process {process.pid} exited or did not listen on port {port} within {START_TIMEOUT_SECONDS} s"
    )
