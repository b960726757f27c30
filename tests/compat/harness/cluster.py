"""Runs etcd and a cluster on loopback. Optional TCP proxies on the links simulate network partitions."""

import asyncio
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .etcd import Etcd
from .processes import Process, ProcessManager, find_free_port, wait_until


def create_client(port: int, password: str | None = None) -> Any:
    """Returns a redis-py client for the node on `port`, with retries and response callbacks disabled."""
    client = redis.Redis(
        "127.0.0.1",
        port,
        password=password,
        protocol=2,
        socket_timeout=60,
        retry=Retry(NoBackoff(), 0),
        decode_responses=True,
    )
    client.response_callbacks.clear()
    return client


@dataclass
class Node:
    process: Process
    port: int
    http_port: int
    password: str | None
    is_partitioned: bool = False
    # Set by `Cluster.partition_node`, so that the proxies can identify this node's outgoing links.
    id: str = ""

    def run_command(self, *arguments: object) -> Any:
        with create_client(self.port, self.password) as client:
            return client.execute_command(*arguments)

    def get_info(self, *command: str) -> dict[str, str]:
        """Runs `command`, such as INFO or CLUSTER INFO, and parses the `name:value` lines of its reply."""
        return dict(line.split(":", 1) for line in self.run_command(*command).splitlines() if ":" in line)


class Cluster:
    def __init__(
        self, process_manager: ProcessManager, etcd: Etcd, flags: tuple[str, ...], use_proxies: bool
    ) -> None:
        self.process_manager = process_manager
        self.etcd = etcd
        self.flags = flags
        self.use_proxies = use_proxies
        self.nodes: list[Node] = []
        # The proxies maintain these two attributes, which cover node-to-node links only.
        self.bus_byte_count = 0
        self.bus_writers: list[asyncio.StreamWriter] = []
        self.proxy_event_loop = asyncio.new_event_loop()
        threading.Thread(target=self.proxy_event_loop.run_forever, daemon=True).start()

    def build_node_command(self, port: int, *flags: object) -> list[str]:
        """Returns the command line of a node on `port`. `flags` come last, so they override the defaults."""
        bus_port = find_free_port()
        etcd_urls = ",".join(
            f"{self.etcd.scheme}://127.0.0.1:{self.start_proxy(port, etcd_port)}"
            for etcd_port in self.etcd.ports
        )
        default_flags = f"""--port {port} --threads 2 --maxmemory 64mb
            --cluster-etcd {etcd_urls} --cluster-secret for-tests
            --cluster-port {bus_port} --cluster-announce-bus-port {self.start_proxy(port, bus_port)}"""
        arguments = (os.environ["SERVER_BINARY"], *default_flags.split(), *self.flags, *flags)
        return [str(argument).replace("{port}", str(port)) for argument in arguments]

    def add_node(self, *flags: object, port: int = 0, password: str | None = None) -> Node:
        """Starts a node on `port`, or on a free port if it is 0. Does not wait for the node to join."""
        port = port or find_free_port()
        http_port = find_free_port()
        password_flags = ("--requirepass", password) if password else ()
        command = self.build_node_command(port, "--http-port", http_port, *password_flags, *flags)
        process = self.process_manager.start_process(str(port), port, *command)
        node = Node(process, port, http_port, password)
        self.nodes.append(node)
        return node

    def kill_node(self, node: Node) -> None:
        """Kills `node` with SIGKILL and removes it from `nodes`."""
        self.nodes.remove(node)
        node.process.kill()
        node.process.wait()

    def partition_node(self, node: Node) -> None:
        """Blocks the traffic of `node` to its peers and etcd until `node.is_partitioned` is cleared."""
        node.id = node.run_command("CLUSTER", "MYID")
        node.is_partitioned = True

    def abort_bus_connections(self) -> None:
        """Aborts every node-to-node connection and discards its in-flight data."""
        while self.bus_writers:
            self.proxy_event_loop.call_soon_threadsafe(self.bus_writers.pop().transport.abort)

    def get_node_by_port(self, port: object) -> Node:
        return next(node for node in self.nodes if str(node.port) == str(port))

    def get_key_owner(self, key: str) -> Node:
        """Returns the primary that serves the slot of `key`."""
        slot = self.nodes[-1].run_command("CLUSTER", "KEYSLOT", key)
        slot_ranges = self.nodes[-1].run_command("CLUSTER", "SLOTS")
        return self.get_node_by_port(
            next(
                primary[1]
                for first_slot, last_slot, primary, *_ in slot_ranges
                if first_slot <= slot <= last_slot
            )
        )

    def get_replica(self, primary: Node) -> Node:
        """Returns the first replica of `primary`."""
        return self.get_node_by_port(primary.run_command("ROLE")[2][0][1])

    def get_primaries(self) -> list[Node]:
        return [node for node in self.nodes if node.run_command("ROLE")[0] == "master"]

    def wait_until_converged(self) -> None:
        """Waits until the nodes serve one topology, no slot is migrating and all replicas are in sync."""

        def get_cluster_state(node: Node) -> tuple[str, ...]:
            info = node.get_info("CLUSTER", "INFO")
            return tuple(
                info[f"cluster_{name}"] for name in ("state", "known_nodes", "slots_moving", "my_epoch")
            )

        def is_converged() -> bool:
            first_state = get_cluster_state(self.nodes[0])
            return first_state[:3] == ("ok", str(len(self.nodes)), "0") and all(
                get_cluster_state(node) == first_state
                and node.get_info("INFO", "replication").get("master_link_status") != "down"
                for node in self.nodes
            )

        wait_until(is_converged, f"the cluster of {len(self.nodes)} nodes to converge")

    def start_proxy(self, node_port: int, target_port: int) -> int:
        """Returns the port of a new TCP proxy to `target_port`, or `target_port` without `use_proxies`.

        The proxy forwards no data while the node on `node_port`, or the connecting node, is partitioned.
        """
        if not self.use_proxies:
            return target_port
        is_bus = target_port not in self.etcd.ports

        async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            hello_message = b""
            source_node_id = None

            async def forward_data(
                source: asyncio.StreamReader, sink: asyncio.StreamWriter, data: bytes
            ) -> None:
                """Writes `data` to `sink`, then copies `source` to `sink` until EOF or an error."""
                with suppress(OSError):
                    while data := data or await source.read(1 << 16):
                        while any(
                            node.is_partitioned and (node.port == node_port or node.id == source_node_id)
                            for node in self.nodes
                        ):
                            await asyncio.sleep(0.05)
                        if is_bus:
                            self.bus_byte_count += len(data)
                        sink.write(data)
                        await sink.drain()
                        data = b""
                sink.close()

            with suppress(OSError, EOFError):
                if is_bus:
                    # The header is 8 bytes, of which the first 4 are the length of the JSON that follows.
                    hello_message = await reader.readexactly(8)
                    hello_message += await reader.readexactly(int.from_bytes(hello_message[:4]))
                    source_node_id = json.loads(hello_message[8:])["Hello"]["id"]
                target_reader, target_writer = await asyncio.open_connection("127.0.0.1", target_port)
                if is_bus:
                    self.bus_writers.append(writer)
                await asyncio.gather(
                    forward_data(reader, target_writer, hello_message),
                    forward_data(target_reader, writer, b""),
                )
            writer.close()

        server_future = asyncio.run_coroutine_threadsafe(
            asyncio.start_server(handle_connection, "127.0.0.1", 0), self.proxy_event_loop
        )
        return int(server_future.result().sockets[0].getsockname()[1])


@contextmanager
def run_cluster(
    node_count: int,
    *flags: str,
    use_proxies: bool = False,
    etcd_member_count: int = 1,
    etcd_certificate_directory: Path | None = None,
) -> Iterator[Cluster]:
    """Runs etcd and `node_count` nodes during the `with` block, and prints the nodes' logs if it raises.

    `{port}` in `flags` is replaced with each node's port.
    """
    with tempfile.TemporaryDirectory() as directory:
        process_manager = ProcessManager(Path(directory))
        etcd = Etcd(process_manager, etcd_member_count, etcd_certificate_directory)
        cluster = Cluster(process_manager, etcd, flags, use_proxies)
        try:
            etcd.start_members()
            for _ in range(node_count):
                cluster.add_node()
            if node_count:
                cluster.wait_until_converged()
            yield cluster
        except BaseException:
            for log_path in Path(directory).glob("[0-9]*.log"):
                print(log_path.name, *log_path.read_text().splitlines()[-25:], sep="\n")
            raise
        finally:
            process_manager.kill_processes()
