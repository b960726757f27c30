"""Compares Lua's library with Redis's, and measures the resident memory of scripts."""

import random
from pathlib import Path

import pytest
import redis

from harness import servers

SCRIPT = (Path(__file__).with_name("differential") / "library_calls.lua").read_text()
CALLS_PER_ROUND = 13
ROUND_COUNT = 500
LIMIT_BYTES = 64 << 20
QUOTA_BYTES = LIMIT_BYTES // 4
VALUE_BYTES = 10_000


def test_lua_library_matches_redis(larder):
    with servers.run_redis() as reference:
        clients = [redis.Redis(port=server.port, socket_timeout=60) for server in (larder, reference)]
        for seed in range(10):
            actual_lines, expected_lines = (client.eval(SCRIPT, 0, seed, ROUND_COUNT) for client in clients)
            assert len(expected_lines) == CALLS_PER_ROUND * ROUND_COUNT
            for actual_line, expected_line in zip(actual_lines, expected_lines, strict=True):
                assert actual_line == expected_line, f"seed {seed}"


@pytest.mark.parametrize(
    "source",
    [
        "local text = 'x' while true do text = text .. text end",
        "local items = {} while true do items[#items + 1] = ('x'):rep(200) .. #items end",
        "local text = ('x'):rep(1e4) text:gsub('.', function() return text end)",
        # Each round frees most of its strings, but keeps one in each page of their size class.
        """local kept = {}
        for size = 200, 4000, 200 do
            local items, prefix = {}, ('x'):rep(size)
            for index = 1, 6e6 / size do items[index] = prefix .. index end
            for index = 1, #items, 16 do kept[#kept + 1] = items[index] end
        end""",
    ],
    ids=["concatenation", "table", "buffer", "fragmentation"],
)
def test_script_takes_only_its_quota_from_a_full_cache(source):
    with servers.run_larder("--maxmemory", str(LIMIT_BYTES), "--script-timeout", "120000") as server:
        client = redis.Redis(port=server.port, socket_timeout=120)
        rng = random.Random(0)
        for batch_number in range(LIMIT_BYTES // VALUE_BYTES // 50):
            client.mset({f"{batch_number}:{index}": rng.randbytes(VALUE_BYTES) for index in range(50)})
        initial_key_count = client.dbsize()
        with pytest.raises(redis.ResponseError, match=f"Script needed more than {QUOTA_BYTES} bytes"):
            client.eval(source, 0)
        assert server.get_peak_resident_bytes() <= servers.MAX_RESIDENT_RATIO * LIMIT_BYTES
        # The allocator may keep 1/8 of the limit as dirty pages.
        assert (initial_key_count - client.dbsize()) * VALUE_BYTES <= QUOTA_BYTES + LIMIT_BYTES // 8
