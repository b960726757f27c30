"""Tests function libraries against a real Redis, across a restart, and in a cluster."""

from harness import servers
from harness.cluster import run_cluster
from harness.processes import wait_until
from harness.wire import OK, Connection, get_strings

# Each follows a valid first line. Most of them are rejected.
LIBRARY_BODIES = """
    return 1
    not Lua
    counter = 1
    return math.floor(1)
    return redis.call('PING')
    redis.register_function()
    redis.register_function('f')
    redis.register_function('f', 1)
    redis.register_function(nil, function() end)
    redis.register_function('f', function() end) redis.register_function('f', function() end)
    redis.register_function{1}
    redis.register_function{[{}] = 1}
    redis.register_function{function_name = 'f'}
    redis.register_function{callback = function() end}
    redis.register_function{function_name = {}}
    redis.register_function{callback = 1}
    redis.register_function{description = {}}
    redis.register_function{flags = 1}
    redis.register_function{flags = {'other'}}
    redis.register_function{Function_Name = 'F', description = 5, flags = {'NO-writes'}, callback = function() end}
    redis.register_function('f', function(keys, args) return {keys, args, type(cjson), _VERSION} end)
    redis.register_function('f', function() error('failed') end)
    redis.register_function('f', function() return KEYS end)
    redis.register_function('f', function() counter = 1 end)
    redis.register_function('f', function() return redis.replicate_commands() end)
    redis.register_function('f', function(keys) return redis.call('INCRBY', keys[1], 'x') end)
    local api = redis api.register_function('f', function() api.register_function('g', type) end)
""".strip().splitlines()
INVALID_FIRST_LINES = [
    "",
    "#!lua",
    "#! name=a",
    "#!js name=a",
    "#!lua name=a-b",
    "#!lua name=a name=b",
    "#!lua name=a flags=no-writes",
    '#!lua name="a',
]


def format_library(name, result):
    # The comment is long enough for Redis to compress the library.
    return (
        f"#!lua name={name}\n--{'=' * 500}\nredis.register_function('{name}', function() return {result} end)"
    )


def test_replies_match_redis(larder, protocol):
    commands = [["FUNCTION", "LOAD", f"{line}\nreturn 1"] for line in INVALID_FIRST_LINES]
    for body in LIBRARY_BODIES:
        commands += [
            ["FUNCTION", "LOAD", "REPLACE", f"#!lua name=library\n{body}"],
            ["FUNCTION", "LIST", "WITHCODE"],
            ["FCALL", "f", 1, "key", "argument"],
            ["FCALL_RO", "f", 0],
            ["FUNCTION", "STATS"],
        ]
    for arguments in [
        "LIST x",
        "LIST LIBRARYNAME",
        "LOAD x y",
        "FLUSH x",
        "FLUSH x y",
        "RESTORE x",
        "RESTORE x y",
    ]:
        commands.append(["FUNCTION", *arguments.split()])
    with (
        servers.run_redis() as redis,
        Connection(redis.port, protocol) as expected,
        Connection(larder.port, protocol) as actual,
    ):
        for command in commands:
            assert actual.run_command(*command) == expected.run_command(*command), command


def test_payloads_restore_in_both_directions(larder):
    with servers.run_redis() as redis, Connection(redis.port) as first, Connection(larder.port) as second:
        for index, (source, target) in enumerate([(first, second), (second, first)]):
            source.run_command("FUNCTION", "LOAD", format_library(f"f{index}", index))
            assert (
                target.run_command("FUNCTION", "RESTORE", source.run_command("FUNCTION", "DUMP"), "FLUSH")
                == OK
            )
            assert target.run_command("FCALL", f"f{index}", 0) == index
        assert first.run_command("FCALL", "f0", 0) == 0


def test_libraries_survive_a_restart(tmp_path):
    with servers.run_larder("--dir", str(tmp_path)) as server, Connection(server.port) as connection:
        connection.run_command("FUNCTION", "LOAD", format_library("kept", 7))
        assert connection.run_command("SAVE") == OK
    with (
        servers.run_larder("--restore", str(tmp_path / "larder-save.snapshot")) as server,
        Connection(server.port) as connection,
    ):
        assert connection.get_info()["number_of_functions"] == "1"
        assert connection.run_command("FCALL", "kept", 0) == 7


def list_library_strings(node):
    with Connection(node.port) as connection:
        return get_strings(connection.run_command("FUNCTION", "LIST", "WITHCODE"))


def test_libraries_reach_replicas_and_new_shards():
    with run_cluster(1, "--cluster-replicas", "1") as cluster:
        [founder] = cluster.nodes
        founder.run_command("FUNCTION", "LOAD", format_library("early", 1))
        expected_strings = list_library_strings(founder)
        for _ in range(3):
            cluster.add_node()
        cluster.wait_until_converged()
        assert len(cluster.get_primaries()) == 2
        assert all(list_library_strings(node) == expected_strings for node in cluster.nodes)

        primary = cluster.get_key_owner("key")
        replica = cluster.get_replica(primary)
        with Connection(primary.port) as connection:
            connection.run_command("FUNCTION", "LOAD", format_library("late", 2))
            connection.run_command("FUNCTION", "DELETE", "early")
            assert connection.run_command("WAIT", 1, 0) == 1
        assert list_library_strings(replica) == list_library_strings(primary) != expected_strings
        cluster.kill_node(primary)
        wait_until(lambda: replica.get_info("INFO")["role"] == "master", "the failover")
        assert replica.run_command("FCALL", "late", 0) == 2
