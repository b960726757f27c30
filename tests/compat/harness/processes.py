"""Runs the processes of a cluster in one working directory, with one log file per process."""

import random
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import redis

from .servers import wait_until_listening

Process = subprocess.Popen[bytes]

WAIT_TIMEOUT_SECONDS = 120
# Below the ephemeral port range, so that no outgoing connection takes a port before its server binds it.
CANDIDATE_PORTS = iter(random.sample(range(15_000, 32_000), 17_000))


def find_free_port() -> int:
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(CANDIDATE_PORTS))):
            return port


def wait_until(condition: Callable[[], object], description: str) -> None:
    """Polls `condition` until it is true, ignoring Redis errors. A timeout error includes `description`."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(redis.RedisError):
            if condition():
                return
        time.sleep(0.05)
    raise TimeoutError(f"timed out after {WAIT_TIMEOUT_SECONDS} s waiting for {description}")


def get_cpu_seconds(process: Process) -> float:
    """Returns the total CPU time of the live threads of `process`."""
    schedstat_paths = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in schedstat_paths) / 1e9


class ProcessManager:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.processes: list[Process] = []

    def start_process(self, name: str, port: int, *command: object) -> Process:
        """Starts `command`, appends its output to `{name}.log`, and waits until it listens on `port`."""
        with (self.directory / f"{name}.log").open("a") as log_file:
            process = subprocess.Popen(
                list(map(str, command)), cwd=self.directory, stdout=log_file, stderr=log_file
            )
        self.processes.append(process)
        wait_until_listening(process, port)
        return process

    def kill_processes(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()
