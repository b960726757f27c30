"""Compares COMMAND and COMMAND DOCS with those of the Redis version that Larder reports."""

from collections.abc import Iterator
from typing import Any

import pytest

from harness import servers
from harness.wire import AggregateReply, Connection, LineReply, Reply

# These accept options of later Redis versions or Larder's own, in addition to those of Redis 7.4.
EXTENDED_COMMANDS = {
    "bitop",
    "xadd",
    "xreadgroup",
    "xtrim",
    "zinter",
    "zinterstore",
    "zunion",
    "zunionstore",
    "set",
}
# Larder never serves one dataset while it loads another.
IGNORED_FLAGS = {"no_async_loading"}
# SMOVE can fail for lack of memory, and the HELP of every container is in its subcommands' category.
ADDED_VALUES = {("smove", "flags"): {"denyoom"}, ("pubsub|help", "categories"): {"@pubsub"}}
# These require read permission only if they return entries; see docs/differences.md.
VARIABLE_USAGE_COMMANDS = {"xautoclaim", "xclaim"}
# Redis accepts a decimal number as the last value of these commands, but describes it as an integer.
DECIMAL_COMMANDS = {"zincrby", "zinter", "zinterstore", "zunion", "zunionstore"}


def to_python(reply: Reply) -> Any:
    match reply:
        case AggregateReply(b"%", items):
            return dict(zip(map(to_python, items[::2]), map(to_python, items[1::2]), strict=True))
        case AggregateReply(b"~", items) if not any(isinstance(item, AggregateReply) for item in items):
            return set(map(to_python, items))
        case AggregateReply(_, items):
            return list(map(to_python, items))
        case LineReply(text):
            return text[1:].decode()
        case bytes():
            return reply.decode()
    return reply


def format_argument(argument: dict[str, Any]) -> list[str]:
    """Returns the tokens, types and brackets of `argument`, without its names and redundant nesting."""
    children = [format_argument(child) for child in argument.get("arguments", [])]
    match argument["type"]:
        case "pure-token":
            words = []
        case "block":
            words = [word for child in children for word in child]
        case "oneof":
            words = ["<", *[word for child in children for word in (*child, "|")][:-1], ">"]
        case "key":
            words = [f"key{argument['key_spec_index']}"]
        case value_type:
            words = [value_type]
    token = [argument["token"]] if "token" in argument else []
    flags = argument.get("flags", set())
    if "multiple_token" in flags:
        words = ["(", *token, *words, ")..."]
    elif "multiple" in flags:
        words = [*token, "(", *words, ")..."]
    else:
        words = [*token, *words]
    return ["[", *words, "]"] if "optional" in flags else words


def iter_descriptions(infos: list[Any], docs: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, arity, flags, first_key, last_key, step, categories, tips, key_specs, subcommands in infos:
        arguments = docs[name].get("arguments", [])
        description = {
            "arity": arity,
            "flags": flags - IGNORED_FLAGS,
            "key range": (first_key, last_key, step),
            "categories": categories,
            "tips": tips,
            "key specs": [(spec["flags"], spec["begin_search"], spec["find_keys"]) for spec in key_specs],
            "group": docs[name]["group"],
            "syntax": " ".join(word for argument in arguments for word in format_argument(argument)),
        }
        yield name, description
        yield from iter_descriptions(subcommands, docs[name].get("subcommands", {}))


def describe_commands(port: int) -> dict[str, dict[str, Any]]:
    with Connection(port, 3) as connection:
        infos, docs = map(to_python, connection.run_pipeline([["COMMAND"], ["COMMAND", "DOCS"]]))
    return dict(iter_descriptions(infos, docs))


def is_subsequence(syntax: str, extended_syntax: str) -> bool:
    remaining_words = iter(extended_syntax.split())
    return all(word in remaining_words for word in syntax.split())


def test_command_metadata_matches_redis(larder):
    with servers.run_redis() as redis:
        expected_commands = describe_commands(redis.port)
    for (name, field), values in ADDED_VALUES.items():
        expected_commands[name][field] |= values
    for name in VARIABLE_USAGE_COMMANDS:
        key_flags, _, _ = expected_commands[name]["key specs"][0]
        key_flags.add("variable_flags")
    for name in DECIMAL_COMMANDS:
        expected_commands[name]["syntax"] = "double".join(
            expected_commands[name]["syntax"].rsplit("integer", 1)
        )
    actual_commands = describe_commands(larder.port)
    common_names = sorted(actual_commands.keys() & expected_commands.keys())
    assert len(common_names) > 250
    mismatches = []
    for name in common_names:
        for field, expected in expected_commands[name].items():
            actual = actual_commands[name][field]
            is_extended = field == "syntax" and name in EXTENDED_COMMANDS and is_subsequence(expected, actual)
            if actual != expected and not is_extended:
                mismatches.append(f"{name} {field}:\n  expected {expected}\n  actual   {actual}")
    if mismatches:
        pytest.fail("\n".join(mismatches), pytrace=False)
