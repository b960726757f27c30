"""Runs jobs to their end with real queue libraries, while cache traffic keeps the same server evicting."""

import itertools
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import redis

from harness import servers

LIMIT_BYTES = 48 << 20
VALUE_BYTES = 10_000
BATCH_SIZE = 50
TIMEOUT_SECONDS = 180
DIRECTORY = Path(__file__).parent


class CacheTraffic:
    """Writes incompressible entries, half of them with a TTL."""

    def __init__(self, client):
        self.client = client
        self.key_numbers = itertools.count()
        self.rng = random.Random(0)
        self.stop_event = threading.Event()

    def write_batch(self):
        pipeline = self.client.pipeline(transaction=False)
        for number in itertools.islice(self.key_numbers, BATCH_SIZE):
            pipeline.set(f"cache:{number}", self.rng.randbytes(VALUE_BYTES), ex=3600 if number % 2 else None)
        pipeline.execute()

    def replace_all_entries(self):
        for _ in range(2 * LIMIT_BYTES // (BATCH_SIZE * VALUE_BYTES)):
            self.write_batch()

    def run_until_stopped(self):
        """Writes steadily, and answers each item of `turnover-requests` after replacing the whole cache."""
        while not self.stop_event.wait(0.05):
            self.write_batch()
            if request := self.client.lpop("turnover-requests"):
                self.replace_all_entries()
                self.client.rpush("turnovers", request)


@pytest.fixture
def full_server():
    with servers.run_larder("--maxmemory", str(LIMIT_BYTES)) as server, ThreadPoolExecutor() as executor:
        client = redis.Redis(port=server.port, socket_timeout=TIMEOUT_SECONDS)
        traffic = CacheTraffic(client)
        traffic.replace_all_entries()
        initial_evicted_count = client.info("stats")["evicted_keys"]
        writer = executor.submit(traffic.run_until_stopped)
        try:
            yield server
        finally:
            traffic.stop_event.set()
        writer.result()
        assert client.info("stats")["evicted_keys"] - initial_evicted_count > LIMIT_BYTES // VALUE_BYTES


@pytest.mark.parametrize(
    ("module", "worker_command"),
    [
        ("rq_app", "rq worker --with-scheduler --url {url}"),
        ("dramatiq_app", "dramatiq jobs.dramatiq_app --processes 1"),
        ("celery_app", "celery --app jobs.celery_app worker --concurrency 2"),
    ],
    ids=["rq", "dramatiq", "celery"],
)
def test_python_library_finishes_every_job_once(full_server, module, worker_command):
    url = f"redis://127.0.0.1:{full_server.port}"
    options = {"cwd": DIRECTORY, "env": os.environ | {"SERVER_URL": url}}
    names = ["slow", "flaky", *(f"plain-{number}" for number in range(10))]
    expected_names = sorted([*names, "delayed", "dependent"])
    client = redis.Redis(port=full_server.port, decode_responses=True)

    worker = subprocess.Popen(worker_command.format(url=url).split(), **options)
    try:
        submit_source = f"from jobs.{module} import submit_jobs; submit_jobs({names})"
        subprocess.run([sys.executable, "-c", submit_source], check=True, timeout=TIMEOUT_SECONDS, **options)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while client.llen("finished") < len(expected_names) and time.monotonic() < deadline:
            assert worker.poll() is None
            time.sleep(0.1)
    finally:
        worker.terminate()
        worker.wait(TIMEOUT_SECONDS)

    finished_names = client.lrange("finished", 0, -1)
    assert sorted(finished_names) == expected_names
    assert finished_names.index("slow") < finished_names.index("dependent")
    assert client.get("attempts") == "2"


def test_bullmq(full_server):
    environment = os.environ | {"SERVER_PORT": str(full_server.port)}
    subprocess.run(
        ["node", "bullmq.test.mjs"],
        cwd=DIRECTORY / "node",
        env=environment,
        check=True,
        timeout=TIMEOUT_SECONDS,
    )
