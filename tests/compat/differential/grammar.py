"""Parses the templates in commands.txt and commands-8.8.txt into functions that generate random commands."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from differential.values import ArgumentGenerator

Template = Callable[[ArgumentGenerator], list[bytes]]

MAX_REPETITIONS = 4
CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}


def load_templates(file_name: str) -> list[Template]:
    lines = Path(__file__).with_name(file_name).read_text().splitlines()
    return [parse_template(line) for line in lines if line and not line.startswith("#")]


def parse_template(line: str) -> Template:
    tokens = re.findall(r"[()\[\]{}|+]|[^\s()\[\]{}|+]+", line)
    return _parse_alternatives(iter([*tokens, ")"]), ")")


def _parse_alternatives(tokens: Iterator[str], closing_bracket: str) -> Template:
    branches: list[list[Template]] = [[]]
    while (token := next(tokens)) != closing_bracket:
        if token == "|":
            branches.append([])
        elif token == "+":
            branches[-1].append(_build_repetition(branches[-1].pop(), has_count_prefix=False))
        elif token in CLOSING_BRACKETS:
            branches[-1].append(_build_group(token, _parse_alternatives(tokens, CLOSING_BRACKETS[token])))
        else:
            branches[-1].append(_build_argument(token))
    return lambda argument_generator: [
        argument
        for part in argument_generator.random.choice(branches)
        for argument in part(argument_generator)
    ]


def _build_group(opening_bracket: str, inner: Template) -> Template:
    if opening_bracket == "[":
        return lambda argument_generator: (
            inner(argument_generator) if argument_generator.draw_boolean(0.5) else []
        )
    return _build_repetition(inner, has_count_prefix=True) if opening_bracket == "{" else inner


def _build_repetition(inner: Template, has_count_prefix: bool) -> Template:
    def expand_repetition(argument_generator: ArgumentGenerator) -> list[bytes]:
        repetition_count = argument_generator.random.randint(1, MAX_REPETITIONS)
        arguments = [argument for _ in range(repetition_count) for argument in inner(argument_generator)]
        return [b"%d" % repetition_count, *arguments] if has_count_prefix else arguments

    return expand_repetition


def _build_argument(token: str) -> Template:
    if token.startswith("<"):
        return lambda argument_generator: [argument_generator.draw_argument(token.strip("<>"))]
    return lambda _: [token.encode()]
