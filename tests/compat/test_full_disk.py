"""Tests that a full disk, simulated with RLIMIT_FSIZE, fails saves or evicts values but causes no crash."""

import random
import resource

from harness import servers
from harness.wire import OK, Connection, is_error, is_null

MIB = 1 << 20


def generate_value(key):
    return random.Random(key).randbytes(20_000)


def write_keys(connection, keys):
    for key in keys:
        assert connection.run_command("SET", key, generate_value(key)) == OK


def test_a_failed_save_reports_the_cause_and_keeps_the_previous_snapshot(tmp_path):
    with (
        servers.run_larder("--maxmemory", "128mb", "--dir", str(tmp_path)) as server,
        Connection(server.port) as client,
    ):
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
        write_keys(client, range(10))
        assert client.run_command("SAVE") == OK
        expected_files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
        write_keys(client, range(200))
        reply = client.run_command("SAVE")
        assert is_error(reply) and "File too large" in repr(reply)
        assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == expected_files
        assert client.run_command("GET", 199) == generate_value(199)


def test_the_disk_tier_keeps_using_its_allocated_space_after_write_errors():
    flags = ["--maxmemory", "40mb", "--disk-path", "tier", "--disk-size", "1gb"]
    with servers.run_larder(*flags) as server, Connection(server.port) as client:
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (24 * MIB, 24 * MIB))
        write_keys(client, range(6000))
        info = client.get_info()
        assert int(info["disk_write_errors"]) > 0
        assert int(info["disk_keys"]) > 500
        replies = [client.run_command("GET", key) for key in range(6000)]
        assert all(is_null(reply) or reply == generate_value(key) for key, reply in enumerate(replies))
        assert is_null(replies[0]) and not any(map(is_null, replies[-1000:]))
