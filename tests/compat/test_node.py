"""Runs the tests in node/, which use ioredis and node-redis."""

import os
import subprocess
from pathlib import Path


def test_node_clients(larder):
    environment = os.environ | {"SERVER_PORT": str(larder.port)}
    subprocess.run(
        ["node", "clients.test.mjs"],
        cwd=Path(__file__).with_name("node"),
        env=environment,
        check=True,
        timeout=120,
    )
