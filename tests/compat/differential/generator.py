"""Generates random commands, mutates some, and discards those whose result is not deterministic in Redis."""

import re
from itertools import chain, pairwise

from differential import streams
from differential.grammar import load_templates
from differential.values import (
    FUTURE_STREAM_KEY,
    INVALID_ARGUMENTS,
    KEYS,
    LEXICAL_KEYS,
    MAX_INT64,
    ArgumentGenerator,
    StableExpiry,
)

Command = list[bytes]

TEMPLATES = load_templates("commands.txt")
NEWER_TEMPLATES = load_templates("commands-8.8.txt")
NEWER_TEMPLATE_PROBABILITY = 0.4
BLOCKING_COMMANDS = {
    b"BLPOP",
    b"BRPOP",
    b"BLMPOP",
    b"BRPOPLPUSH",
    b"BLMOVE",
    b"BZPOPMIN",
    b"BZPOPMAX",
    b"BZMPOP",
    b"XREAD",
    b"XREADGROUP",
}
POSITIONAL_TTL_COMMANDS = {b"SETEX", b"PSETEX", b"EXPIRE", b"PEXPIRE", b"HEXPIRE", b"HPEXPIRE"}
TIME_OPTIONS = {b"EX", b"PX", b"EXAT", b"PXAT"}
OFFSET_WRITE_COMMANDS = {b"SETRANGE", b"SETBIT", b"BITFIELD"}
SAMPLING_COMMANDS = {b"SRANDMEMBER", b"HRANDFIELD", b"ZRANDMEMBER"}


def generate_command(argument_generator: ArgumentGenerator, may_block: bool) -> Command:
    """Returns a random command. If `may_block`, blocking commands are not mutated, to keep their timeout."""
    redis_version = argument_generator.redis_version
    while True:
        is_newer = redis_version != "7.4" and argument_generator.draw_boolean(NEWER_TEMPLATE_PROBABILITY)
        command = argument_generator.random.choice(NEWER_TEMPLATES if is_newer else TEMPLATES)(
            argument_generator
        )
        is_stream_command = command[0].startswith(b"X")
        if (
            argument_generator.prefers_streams
            and not is_stream_command
            and argument_generator.draw_boolean(0.97)
        ):
            continue
        has_reserved_key = any(key in command for key in (*LEXICAL_KEYS, FUTURE_STREAM_KEY))
        # Redis 8.8 has changed some errors of the older commands.
        has_same_errors = is_newer or redis_version != "8.8"
        may_mutate = has_same_errors and not (may_block and command[0] in BLOCKING_COMMANDS)
        if argument_generator.draw_boolean(0.15) and may_mutate:
            mutate_command(command, argument_generator, preserve_positions=has_reserved_key)
        # Redis 8.8 prints coordinates with other digits.
        if redis_version == "8.8" and (command[0] == b"GEOPOS" or b"WITHCOORD" in command):
            continue
        if is_stream_command and (
            streams.depends_on_timing(command) or streams.is_documented_difference(command, redis_version)
        ):
            continue
        if not (
            depends_on_timing(command) or needs_excessive_memory(command) or is_documented_difference(command)
        ):
            return command


def mutate_command(command: Command, argument_generator: ArgumentGenerator, preserve_positions: bool) -> None:
    """Mutates `command` in place. With `preserve_positions`, it only truncates or lowercases an argument."""
    random = argument_generator.random
    if len(command) == 1:
        command.append(random.choice(INVALID_ARGUMENTS))
        return
    index = random.randrange(1, len(command))
    match random.randrange(2 if preserve_positions else 7):
        case 0:
            del command[index:]
        case 1:
            command[index] = command[index].lower()
        case 2:
            del command[index]
        case 3:
            command.append(random.choice(command[1:]))
        case 4:
            command.insert(index, random.choice(INVALID_ARGUMENTS))
        case _:
            command[index] = random.choice(INVALID_ARGUMENTS)


def generate_bulk_insert(argument_generator: ArgumentGenerator) -> Command:
    """Returns a command that grows a collection to about the size at which servers change its encoding."""
    random = argument_generator.random
    if argument_generator.prefers_streams:
        argument_generator.last_stream_time_ms += 1
        time_ms = b"%d" % argument_generator.last_stream_time_ms
        key, group = random.choice(KEYS["stream"]), random.choice([b"g", b"h"])
        return [
            b"EVAL",
            streams.POPULATE_SCRIPT,
            b"1",
            key,
            time_ms,
            random.choice([b"2", b"30", b"140"]),
            group,
        ]
    value_type = random.choice(["hash", "list", "set", "zset", "hll", "geo", "lexical"])
    prefix = random.choice([b"m", b"m", b""])
    names = [b"%b%d" % (prefix, number) for number in range(random.choice([30, 62, 126, 200, 600]))]
    random.shuffle(names)
    draw_argument = argument_generator.draw_argument
    if value_type == "hll":
        return [b"PFADD", draw_argument("hll"), *(random.randbytes(random.randrange(20)) for _ in names * 3)]
    if value_type == "geo":
        triples = [(draw_argument("longitude"), draw_argument("latitude"), name) for name in names]
        return [b"GEOADD", draw_argument("geo"), *chain.from_iterable(triples)]
    if value_type == "lexical":
        return [
            b"ZADD",
            draw_argument(value_type),
            *(argument for name in names for argument in (b"0", name)),
        ]
    key = random.choice(KEYS[value_type])
    match value_type:
        case "hash":
            return [
                b"HSET",
                key,
                *(argument for name in names for argument in (name, draw_argument("integer"))),
            ]
        case "zset":
            return [
                b"ZADD",
                key,
                *(argument for name in names for argument in (draw_argument("score"), name)),
            ]
        case "list":
            return [
                b"RPUSH",
                key,
                *(
                    draw_argument("member") if argument_generator.draw_boolean(0.2) else name
                    for name in names
                ),
            ]
    return [b"SADD", key, *names]


def depends_on_timing(command: Command) -> bool:
    """Returns True if a mutation put an arbitrary number in a TTL or expiry time argument."""
    times = command[2:3] if command[0] in POSITIONAL_TTL_COMMANDS else []
    times += [time for option, time in pairwise(command) if option.upper() in TIME_OPTIONS]
    return any(
        0 < number < MAX_INT64
        for number in parse_integers([time for time in times if not isinstance(time, StableExpiry)])
    )


def needs_excessive_memory(command: Command) -> bool:
    """Returns True if `command` would allocate hundreds of megabytes."""
    if command[0] in OFFSET_WRITE_COMMANDS:
        return any(10**6 < number <= 2**32 for number in parse_integers(command))
    return command[0] in SAMPLING_COMMANDS and any(
        -MAX_INT64 <= number < -1000 for number in parse_integers(command)
    )


def is_documented_difference(command: Command) -> bool:
    """Returns True if docs/differences.md lists `command` as behaving differently from Redis."""
    match command[0]:
        case b"SCAN" | b"HSCAN" | b"SSCAN" | b"ZSCAN":
            return b" 1" in command[1:3]
        case b"EXPIRE" | b"PEXPIRE" | b"EXPIREAT" | b"PEXPIREAT":
            return any(re.search(rb"[^ -~]", argument) for argument in command[3:])
        case b"SET":
            options = [argument.upper() for argument in command[3:]]
            return b"GET" in options and any(
                option in (b"IFDEQ", b"IFDNE") and len(digest) != 16 for option, digest in pairwise(options)
            )
        case b"LSET":
            return any(abs(number) >= 2**31 for number in parse_integers(command[2:3]))
        case b"BITFIELD":
            return b"SAT" in map(bytes.upper, command) and any(
                number <= -MAX_INT64 for number in parse_integers(command)
            )
    return False


def parse_integers(arguments: list[bytes]) -> list[int]:
    return [int(argument) for argument in arguments if re.fullmatch(rb"-?\d{1,19}", argument)]
