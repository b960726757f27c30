"""A page cache with GET and SETEX, using redis-py.

larder &
pip install redis
python3 examples/page_cache.py [PORT]
"""

import html
import sys
import time

import redis

TTL_SECONDS = 300


def render_page(path: str) -> bytes:
    """Simulates slow database queries and template rendering."""
    time.sleep(0.2)
    return f"<h1>{html.escape(path)}</h1><p>Rendered at {time.ctime()}</p>".encode()


def get_page(cache: redis.Redis, path: str) -> tuple[str, bytes]:
    """Returns "hit" or "miss" and the body of `path`. On a miss, renders the page and caches it."""
    key = f"page:{path}"
    if isinstance(cached := cache.get(key), bytes):
        return "hit", cached
    body = render_page(path)
    cache.setex(key, TTL_SECONDS, body)
    return "miss", body


with redis.Redis("127.0.0.1", int(sys.argv[1]) if len(sys.argv) > 1 else 6379) as cache:
    for path in ["/about", "/about", "/pricing"]:
        cache_status, body = get_page(cache, path)
        print(f"{cache_status:4} {path:8} {body.decode()}")
