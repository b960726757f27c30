"""Runs a real etcd cluster of one or more members."""

import json
import shutil
import ssl
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from .processes import Process, ProcessManager, find_free_port, wait_until


class Etcd:
    def __init__(
        self, process_manager: ProcessManager, member_count: int, certificate_directory: Path | None
    ) -> None:
        """If `certificate_directory` is given, the client ports use TLS with its server certificate."""
        self.process_manager = process_manager
        self.certificate_directory = certificate_directory
        self.scheme = "https" if certificate_directory else "http"
        self.ports = [find_free_port() for _ in range(member_count)]
        self.peer_urls = [f"http://127.0.0.1:{find_free_port()}" for _ in range(member_count)]
        self.members: list[Process] = []
        self.extra_flags: list[str] = []

    def start_members(self) -> None:
        """Starts all members and waits for a leader. A restart reuses the existing data directories."""
        self.members = [self.start_member(index) for index in range(len(self.ports))]
        wait_until(self.is_ready, f"etcd on ports {self.ports} to start")

    def start_member(self, member_index: int) -> Process:
        name = f"etcd{member_index}"
        port = self.ports[member_index]
        client_url = f"{self.scheme}://127.0.0.1:{port}"
        peer_url = self.peer_urls[member_index]
        initial_cluster = ",".join(f"etcd{index}={url}" for index, url in enumerate(self.peer_urls))
        flags = f"""--name {name} --listen-client-urls {client_url} --advertise-client-urls {client_url}
            --listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url}
            --initial-cluster {initial_cluster}"""
        if directory := self.certificate_directory:
            flags += f" --cert-file {directory}/server.pem --key-file {directory}/server.key"
        return self.process_manager.start_process(name, port, "etcd", *flags.split(), *self.extra_flags)

    def stop_members(self) -> None:
        for member in self.members:
            member.kill()
            member.wait()

    def save_backup(self) -> None:
        """Stops a one-member etcd, copies its data directory and restarts it."""
        directory = self.process_manager.directory
        self.stop_members()
        shutil.copytree(directory / "etcd0.etcd", directory / "backup")
        self.start_members()

    def restore_backup(self) -> None:
        """Rolls keys, leases and revisions back to `save_backup`, as `etcdctl snapshot restore` does."""
        directory = self.process_manager.directory
        self.stop_members()
        shutil.rmtree(directory / "etcd0.etcd")
        shutil.copytree(directory / "backup", directory / "etcd0.etcd")
        self.start_members()

    def is_ready(self) -> bool:
        """Returns True if every member responds and reports a leader."""
        try:
            return all(
                "leader" in self.send_request("maintenance/status", index) for index in range(len(self.ports))
            )
        except OSError:
            return False

    def get_leader_index(self) -> int:
        statuses = [self.send_request("maintenance/status", index) for index in range(len(self.ports))]
        return [status["header"]["member_id"] for status in statuses].index(statuses[0]["leader"])

    def send_request(self, path: str, member_index: int = 0, /, **fields: object) -> Any:
        """Posts `fields` as JSON to `/v3/{path}` on member `member_index`. Returns the parsed response."""
        tls_context = None
        if self.certificate_directory:
            tls_context = ssl.create_default_context(cafile=self.certificate_directory / "ca.pem")
        url = f"{self.scheme}://127.0.0.1:{self.ports[member_index]}/v3/{path}"
        with urlopen(url, json.dumps(fields).encode(), timeout=60, context=tls_context) as response:
            return json.load(response)
