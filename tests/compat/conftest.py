import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import servers


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--first-seed", type=int, default=0, help="first seed of the differential test")
    parser.addoption("--seeds", type=int, default=60, help="number of differential test seeds per protocol")


@pytest.fixture
def larder() -> Iterator[servers.Server]:
    with servers.run_larder("--maxmemory", "512mb") as server:
        yield server


@pytest.fixture(params=[2, 3], ids=["resp2", "resp3"])
def protocol(request: pytest.FixtureRequest) -> int:
    return int(request.param)


@pytest.fixture(scope="session")
def certificate_directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Returns a directory with a .pem and a .key file for each of `ca`, `server` and `client`."""
    directory = tmp_path_factory.mktemp("tls")
    base_command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1"
    ca_flags = "-addext keyUsage=keyCertSign"
    leaf_flags = (
        "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1"
    )
    for name, flags in [("ca", ca_flags), ("server", leaf_flags), ("client", leaf_flags)]:
        command = f"{base_command} -subj /CN={name} -keyout {name}.key -out {name}.pem {flags}"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory
