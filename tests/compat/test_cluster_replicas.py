"""Tests that a replica stays consistent with its primary, and that updates are replicated as small deltas."""

from contextlib import ExitStack

import pytest

from differential import generator
from differential.session import SCRIPT, Session
from differential.values import ALL_KEYS, ArgumentGenerator
from faults.load import repeat_in_background
from harness.cluster import run_cluster
from harness.processes import wait_until
from harness.wire import OK, Connection, get_items, is_error

ELEMENTS = [f"element:{number:020}" for number in range(3000)]
LARGE_VALUE_COMMANDS = {
    "{t}string": ("SET", "".join(ELEMENTS)),
    "{t}list": ("RPUSH", *ELEMENTS),
    "{t}list2": ("RPUSH", *ELEMENTS),
    "{t}set": ("SADD", *ELEMENTS),
    "{t}set2": ("SADD", *(name.upper() for name in ELEMENTS)),
    "{t}hash": ("HSET", *(argument for name in ELEMENTS for argument in (name, 1))),
    "{t}zset": ("ZADD", *(argument for name in ELEMENTS for argument in (1, name))),
}
SMALL_UPDATE_COMMANDS = f"""
    APPEND {{t}}string more
    SETRANGE {{t}}string 50000 other
    SETBIT {{t}}string 77 1
    BITFIELD {{t}}string INCRBY u8 800 3
    EXPIRE {{t}}string 1000
    GETEX {{t}}string PERSIST
    LPUSH {{t}}list new
    BRPOP {{t}}none {{t}}list 1
    BLMPOP 1 2 {{t}}none {{t}}list LEFT COUNT 3
    BLMOVE {{t}}list {{t}}list2 LEFT RIGHT 1
    RPOPLPUSH {{t}}list {{t}}list
    SPOP {{t}}set 5
    SMOVE {{t}}set2 {{t}}set {ELEMENTS[0].upper()}
    HINCRBYFLOAT {{t}}hash {ELEMENTS[0]} 0.5
    HEXPIRE {{t}}hash 1000 FIELDS 1 {ELEMENTS[1]}
    ZINCRBY {{t}}zset 2 {ELEMENTS[0]}
    BZPOPMIN {{t}}zset 1
    ZMPOP 1 {{t}}zset MAX COUNT 2
""".strip().splitlines()


class ReplicationPair:
    def __init__(self, cluster, exit_stack):
        primary = cluster.get_key_owner("key")
        self.cluster = cluster
        self.primary = exit_stack.enter_context(Connection(primary.port))
        self.replica = exit_stack.enter_context(Connection(cluster.get_replica(primary).port))
        assert self.replica.run_command("READONLY") == OK

    def wait_for_replication(self):
        """Waits for the replica to acknowledge all writes. Returns the total bytes sent between the nodes."""
        assert self.primary.run_command("WAIT", 1, 0) == 1
        return self.cluster.bus_byte_count

    def assert_keys_equal(self, keys):
        self.wait_for_replication()
        Session(self.replica, self.primary, 0).compare_data([key.encode() for key in keys])

    def write_large_values(self):
        """Replaces all data with the large values. Returns the total bytes sent between the nodes."""
        self.primary.run_command("FLUSHALL")
        self.primary.run_pipeline(
            [(name, key, *arguments) for key, (name, *arguments) in LARGE_VALUE_COMMANDS.items()]
        )
        return self.wait_for_replication()


@pytest.fixture(scope="module")
def replication_pair():
    with run_cluster(2, "--cluster-replicas", "1", use_proxies=True) as cluster, ExitStack() as exit_stack:
        yield ReplicationPair(cluster, exit_stack)


def test_a_small_update_of_a_large_value_is_replicated_as_a_delta(replication_pair):
    bytes_before = replication_pair.write_large_values()
    for update in SMALL_UPDATE_COMMANDS:
        for request in (update.split(), ["EVAL", SCRIPT, 0, *update.split()]):
            assert not is_error(replication_pair.primary.run_command(*request))
            bytes_after = replication_pair.wait_for_replication()
            assert bytes_after - bytes_before < 2000, update
            bytes_before = bytes_after
    replication_pair.assert_keys_equal(LARGE_VALUE_COMMANDS)


def test_field_expiry_is_replicated_as_a_delta(replication_pair):
    bytes_before = replication_pair.write_large_values()
    replication_pair.primary.run_command("HPEXPIRE", "{t}hash", 50, "FIELDS", 2, *ELEMENTS[:2])
    wait_until(
        lambda: replication_pair.primary.run_command("HLEN", "{t}hash") == len(ELEMENTS) - 2,
        "2 hash fields to expire",
    )
    assert replication_pair.wait_for_replication() - bytes_before < 5000
    replication_pair.assert_keys_equal(["{t}hash"])


def test_replication_resumes_after_a_disconnect_without_a_full_sync(replication_pair):
    bytes_before = replication_pair.write_large_values()
    replication_pair.cluster.abort_bus_connections()
    replication_pair.primary.run_command("SET", "{t}small", "new")
    assert replication_pair.wait_for_replication() - bytes_before < 5000
    replication_pair.assert_keys_equal(["{t}small", *LARGE_VALUE_COMMANDS])


def test_zremrangebylex_with_unequal_scores_keeps_the_replica_consistent(replication_pair):
    for iteration in range(3):
        replication_pair.primary.run_pipeline(
            [("ZADD", "{t}mixed", hash((iteration, name)) % 99, name) for name in ELEMENTS]
        )
        replication_pair.wait_for_replication()
        replication_pair.primary.run_command(
            "ZREMRANGEBYLEX", "{t}mixed", f"[{ELEMENTS[1000]}", f"[{ELEMENTS[2000]}"
        )
        replication_pair.assert_keys_equal(["{t}mixed"])


def test_a_replica_applies_commands_and_transactions_atomically(replication_pair):
    replication_pair.write_large_values()
    replication_pair.primary.run_pipeline([("RPUSH", "{t}short", 1, 2, 3), ("MSET", "{t}a", 0, "{t}b", 0)])
    replication_pair.wait_for_replication()
    move_commands = [("LMOVE", "{t}list", "{t}short", "LEFT", "RIGHT"), ("RPOPLPUSH", "{t}short", "{t}list")]
    transfer_transaction = [("MULTI",), ("INCR", "{t}a"), ("DECR", "{t}b"), ("EXEC",)]
    unrelated_writes = [("SET", f"other:{number}", number) for number in range(50)]
    read_transaction = [
        ("MULTI",),
        ("LLEN", "{t}list"),
        ("LLEN", "{t}short"),
        ("GET", "{t}a"),
        ("GET", "{t}b"),
        ("EXEC",),
    ]
    observed_counters = set()
    with repeat_in_background(
        lambda: replication_pair.primary.run_pipeline(
            unrelated_writes + move_commands * 3 + transfer_transaction
        )
    ):
        while len(observed_counters) < 100:
            long_length, short_length, counter_a, counter_b = map(
                int, get_items(replication_pair.replica.run_pipeline(read_transaction)[-1])
            )
            assert (long_length + short_length, counter_a + counter_b) == (len(ELEMENTS) + 3, 0)
            observed_counters.add(counter_a)


@pytest.mark.parametrize("seed", range(4))
def test_random_commands_keep_the_replica_consistent(replication_pair, seed):
    argument_generator = ArgumentGenerator(seed)
    tagged_keys = {key: b"{t}" + key for key in ALL_KEYS if key.isascii() and key}
    replication_pair.primary.run_command("FLUSHALL")
    for step in range(12):
        commands = [generator.generate_bulk_insert(argument_generator) for _ in range(4)]
        commands += [generator.generate_command(argument_generator, may_block=True) for _ in range(120)]
        if step == 6:
            replication_pair.cluster.abort_bus_connections()
        for command in commands:
            replication_pair.primary.run_command(
                *(tagged_keys.get(argument, argument) for argument in command)
            )
        replication_pair.assert_keys_equal([key.decode() for key in tagged_keys.values()])
