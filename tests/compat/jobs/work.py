"""The job bodies that all libraries share."""

import os
import time

import redis

SERVER_URL = os.environ["SERVER_URL"]
client = redis.Redis.from_url(SERVER_URL)


def run_job(name: str) -> str:
    """Adds `name` to the list `finished`. The job `flaky` fails once, and `slow` outlasts every cache entry."""
    if name == "flaky" and client.incr("attempts") == 1:
        raise RuntimeError("the first attempt fails")
    if name == "slow":
        client.rpush("turnover-requests", name)
        while not client.lpop("turnovers"):
            time.sleep(0.05)
    client.rpush("finished", name)
    return name.upper()
