"""Compares Larder's replies to random commands with those of Redis 7.4 and, for newer commands, of Redis 8.8."""

import os
from contextlib import ExitStack

import pytest

from differential.session import MismatchError, NormalizingConnection, Session, format_command
from harness import servers


def run_seed(ports, protocol, seed, redis_version):
    """Runs `seed` on both `ports`. Returns the command name and report of the first mismatch, or None."""
    with ExitStack() as stack:
        larder, redis = (stack.enter_context(NormalizingConnection(port, protocol)) for port in ports)
        listeners = [stack.enter_context(NormalizingConnection(port)) for port in ports if seed % 3 == 0]
        session = Session(larder, redis, seed * 2 + protocol % 2, listeners, redis_version)
        try:
            session.run_steps()
        except MismatchError as mismatch:
            recent_commands = "".join(f"\n    {format_command(command)}" for command in session.history[-14:])
            return mismatch.command[0], f"seed {seed}: {mismatch}\n  recent commands:{recent_commands}"
    return None


@pytest.mark.parametrize("redis_version", ["7.4", "8.8"], ids=["redis74", "redis88"])
def test_replies_match_redis(larder, protocol, redis_version, pytestconfig, monkeypatch):
    if redis_version == "8.8":
        monkeypatch.setenv("PATH", os.environ["NEWER_REDIS_DIRECTORY"], prepend=os.pathsep)
    first_seed = pytestconfig.getoption("first_seed")
    seed_count = pytestconfig.getoption("seeds")
    # Redis checks the timeouts of blocked commands once per timer tick, so a high `hz` shortens the test.
    with servers.run_redis("--hz", "500") as redis:
        mismatches = [
            run_seed([larder.port, redis.port], protocol, seed, redis_version)
            for seed in range(first_seed, first_seed + seed_count)
        ]
    if reports_by_command := dict(filter(None, mismatches)):
        pytest.fail("\n\n".join(reports_by_command.values()), pytrace=False)
