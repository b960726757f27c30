"""Repeatedly kills and restarts a server. Exits with status 1 if a start fails or loads an invalid state."""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness import servers
from harness.wire import Connection, is_error
from kills import content
from kills.content import GROUP_COUNT, State, VerificationError


class CrashTest:
    def __init__(self, directory: Path, seed: int, flags: list[str]) -> None:
        self.directory = directory
        self.flags = flags
        self.rng = random.Random(seed)
        self.manual_snapshot_path = directory / "snapshots" / "larder-save.snapshot"
        self.versions = itertools.count()
        self.state: State = {}
        # The states that are valid after a start without --restore, and in the SAVE or BGSAVE snapshot.
        self.valid_startup_states: list[State] = [{}]
        self.valid_snapshot_states: list[State] = []
        self.startup_seconds = 0.1
        self.shutdown_seconds = 0.1
        self.start_counts: Counter[str] = Counter()

    def start_server(self, *extra_flags: str) -> None:
        self.port = servers.find_free_port()
        command = [
            os.environ["SERVER_BINARY"],
            "--port",
            str(self.port),
            "--dir",
            "snapshots",
            *self.flags,
            *extra_flags,
        ]
        with (self.directory / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=self.directory, stderr=log)

    def kill_server(self) -> None:
        self.process.kill()
        self.process.wait()

    def start_and_verify(self) -> None:
        should_restore = (
            self.valid_startup_states == [{}]
            and self.manual_snapshot_path.exists()
            and self.rng.random() < 0.7
        )
        valid_states = self.valid_snapshot_states if should_restore else self.valid_startup_states
        started_at = time.monotonic()
        self.start_server(*(["--restore", str(self.manual_snapshot_path)] if should_restore else []))
        servers.wait_until_listening(self.process, self.port)
        with Connection(self.port) as connection:
            connection.run_command("PING")
            elapsed_seconds = time.monotonic() - started_at
            self.state = content.read_verified_state(connection)
            if self.state not in valid_states:
                raise VerificationError(f"the {len(self.state)} loaded groups match no saved state")
            self.start_counts["restored" if should_restore else "warm" if self.state else "empty"] += 1
            self.start_counts["with values on disk"] += connection.get_info().get("disk_keys", "0") != "0"
            self.startup_seconds = elapsed_seconds if self.state else self.startup_seconds
            for group in [group for group in range(GROUP_COUNT) if group not in self.state]:
                self.rewrite_group(connection, group)
        self.valid_startup_states = [{}]

    def rewrite_group(self, connection: Connection, group: int) -> None:
        version = next(self.versions) if self.rng.random() < 0.9 else None
        self.state = {
            other_group: other_version
            for other_group, other_version in self.state.items()
            if other_group != group
        }
        self.state |= {} if version is None else {group: version}
        content.execute_commands(connection, content.build_write_commands(group, version))

    def kill_during_writes(self, with_bgsave: bool) -> None:
        timer = threading.Timer(self.rng.uniform(0, 3 * self.shutdown_seconds), self.process.kill)
        with Connection(self.port) as connection, suppress(ConnectionError):
            # Create a snapshot first: on a slow disk, every BGSAVE might be killed before it completes.
            if with_bgsave and not self.manual_snapshot_path.exists():
                self.valid_snapshot_states.append(self.state)
                content.execute_commands(connection, [["SAVE"]])
            timer.start()
            while True:
                if with_bgsave:
                    self.valid_snapshot_states.append(self.state)
                    if is_error(connection.run_command("BGSAVE")):
                        self.valid_snapshot_states.pop()
                for group in self.rng.sample(range(GROUP_COUNT), 5):
                    self.rewrite_group(connection, group)
        timer.join()
        self.kill_server()

    def kill_during_shutdown(self) -> None:
        self.process.terminate()
        time.sleep(self.rng.uniform(0, 1.2 * self.shutdown_seconds))
        self.kill_server()
        self.valid_startup_states = [self.state] if self.process.returncode == 0 else [self.state, {}]

    def kill_during_load(self) -> None:
        started_at = time.monotonic()
        self.process.terminate()
        if self.process.wait() != 0:
            raise VerificationError(f"graceful shutdown exited with status {self.process.returncode}")
        self.shutdown_seconds = time.monotonic() - started_at
        self.start_server()
        time.sleep(self.rng.uniform(0, 1.2 * self.startup_seconds))
        self.kill_server()
        has_shutdown_snapshot = (self.directory / "snapshots" / "larder-stop.snapshot").exists()
        self.valid_startup_states = [self.state if has_shutdown_snapshot else {}]

    def run_scenarios(self, kill_count: int) -> None:
        scenarios: list[Callable[[], None]] = [
            self.kill_during_load,
            self.kill_during_shutdown,
            lambda: self.kill_during_writes(with_bgsave=True),
            lambda: self.kill_during_writes(with_bgsave=False),
        ]
        self.start_and_verify()
        for completed_count, run_scenario in enumerate(
            itertools.islice(itertools.cycle(scenarios), kill_count), 1
        ):
            run_scenario()
            self.start_and_verify()
            if completed_count % 20 == 0 or completed_count == kill_count:
                print(f"{completed_count} kills; starts: {dict(self.start_counts)}")
        if quarantined_files := list(self.directory.glob("snapshots/*set-aside*")):
            raise VerificationError(f"corrupt snapshot file after a kill: {quarantined_files[0].name}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--disk", action="store_true", help="enable a disk tier and set maxmemory below the data size"
    )
    parser.add_argument("--extra-megabytes", type=int, default=0, help="added to maxmemory for a debug build")
    arguments = parser.parse_args()
    megabytes = (32 if arguments.disk else 64) + arguments.extra_megabytes
    # Only evictable keys move to disk, and the collections must too.
    tier_flags = ["--disk-path", "tier", "--disk-size", "256mb", "--maxmemory-policy", "allkeys-lru"]
    disk_flags = tier_flags if arguments.disk else []
    flags = ["--maxmemory", f"{megabytes}mb", *disk_flags]
    with tempfile.TemporaryDirectory() as directory:
        crash_test = CrashTest(Path(directory), arguments.seed, flags)
        try:
            crash_test.run_scenarios(arguments.kills)
        except (VerificationError, OSError) as error:
            print(f"FAILED: {error}\n{(crash_test.directory / 'log').read_text()}")
            return 1
        finally:
            crash_test.kill_server()
    print("ok: every start succeeded, and loaded either one complete saved state or no data")
    return 0


if __name__ == "__main__":
    sys.exit(main())
