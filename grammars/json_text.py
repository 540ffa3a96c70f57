"""Finds where things stand in JSON text, which may be cut off. It checks nothing."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|[\[\]{}:,]|[^ \t\r\n"\[\]{}:,]+', re.DOTALL)


def pointer_step(key: object) -> str:
    return "/" + str(key).replace("~", "~0").replace("/", "~1")


def pointer_keys(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def leaves(value: Any, pointer: str = "") -> Iterator[tuple[str, Any]]:
    """The JSON pointer and value of all that is no container, in the order of the text."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, pointer + pointer_step(key))
    else:
        yield pointer, value


def json_tokens(text: str, start: int = 0) -> Iterator[re.Match[str]]:
    """Strings, punctuation, and bare literals such as numbers."""
    return _TOKEN.finditer(text, start)


def without_blanks(text: str) -> str:
    """The same for every layout."""
    return "".join(token[0] for token in json_tokens(text))


def value_end(text: str, start: int) -> int:
    """Of the value that begins at `start`, or of the text if that ends first."""
    depth = 0
    for token in json_tokens(text, start):
        depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token[0], 0)
        if not depth:
            return token.end()
    return len(text)


@dataclass
class _Container:
    start: int
    pointer: str
    index: int | None
    """Of an array's present item. None in an object."""


def value_spans(text: str) -> Iterator[tuple[int, int, str]]:
    """The start, end and JSON pointer of each value in whole JSON, with the blanks before it."""
    containers: list[_Container] = []
    pointer, start, expects_key = "", 0, False
    for token in json_tokens(text):
        if token[0] in ("{", "["):
            expects_key = token[0] == "{"
            containers.append(_Container(start, pointer, None if expects_key else 0))
            pointer += "/0"
        elif token[0] in ("}", "]"):
            closed, expects_key = containers.pop(), False
            yield closed.start, token.end(), closed.pointer
        elif token[0] == ",":
            inside = containers[-1]
            expects_key = inside.index is None
            if inside.index is not None:
                inside.index += 1
                pointer = f"{inside.pointer}/{inside.index}"
        elif expects_key:
            pointer = containers[-1].pointer + pointer_step(json.loads(token[0]))
            expects_key = False
        elif token[0] != ":":
            yield start, token.end(), pointer
        start = token.end()
