"""Tests real clients over TLS as a restricted ACL user, and 10,000 concurrent connections."""

import resource
import socket
import subprocess
from contextlib import ExitStack

import pytest
import redis

from harness import servers

SHOP_USER_RULES = ["shop", "on", ">s3cret", "~shop:*", "+@all", "-@dangerous"]


@pytest.fixture
def tls_port(certificate_directory):
    port = servers.find_free_port()
    flags = ["--tls-port", str(port), "--user", "default", "off", "--user", *SHOP_USER_RULES]
    for flag, name in [("cert", "server.pem"), ("key", "server.key"), ("ca-cert", "ca.pem")]:
        flags += [f"--tls-{flag}-file", str(certificate_directory / name)]
    with servers.run_larder(*flags):
        yield port


def test_cli_as_a_restricted_user_over_tls(tls_port, certificate_directory):
    command = f"redis-cli -p {tls_port} --tls --cacert ca.pem --cert client.pem --key client.key"
    input_commands = "GET shop:a\nAUTH shop s3cret\nSET shop:a 1\nGET shop:a\nGET other\nFLUSHALL\n"
    result = subprocess.run(
        command.split(),
        cwd=certificate_directory,
        input=input_commands,
        text=True,
        capture_output=True,
        check=True,
    )
    replies = [line.split()[0] for line in result.stdout.splitlines() if line]
    assert replies == ["NOAUTH", "OK", "OK", "1", "NOPERM", "NOPERM"]


def test_redis_py_as_a_restricted_user_over_tls(tls_port, certificate_directory, protocol):
    tls_options = {"ssl": True, "ssl_ca_certs": certificate_directory / "ca.pem"}
    tls_options |= {
        "ssl_certfile": certificate_directory / "client.pem",
        "ssl_keyfile": certificate_directory / "client.key",
    }
    credentials = {"username": "shop", "password": "s3cret"}
    with redis.Redis(
        "127.0.0.1", tls_port, protocol=protocol, socket_timeout=60, **tls_options, **credentials
    ) as client:
        page = bytes(range(256)) * 400
        pipeline = client.pipeline(transaction=False)
        for index in range(200):
            pipeline.set(f"shop:{index}", page).get(f"shop:{index}")
        assert pipeline.execute()[1::2] == [page] * 200
        assert client.acl_whoami() in ("shop", b"shop")
        with pytest.raises(redis.exceptions.NoPermissionError):
            client.get("other")


def test_ten_thousand_connections_stay_within_maxmemory():
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with servers.run_larder("--maxmemory", "64mb", "--maxclients", "10010") as server, ExitStack() as stack:
        address = ("127.0.0.1", server.port)
        connections = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(10_000)]
        for index, connection in enumerate(connections):
            connection.sendall(b"INCRBY key:%d %d\r\n" % (index, index))
        assert [connection.recv(100) for connection in connections] == [
            b":%d\r\n" % index for index in range(10_000)
        ]
        assert server.get_peak_resident_bytes() <= 64 << 20
