"""A value as a tree, each node with its rules, its confidence and its place in the text."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from typedraft._requests.result import Source
from typedraft._requests.sources import locate
from typedraft.grammars.json_text import pointer_step
from typedraft.grammars.schema.document import Document, Part
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.verbatim import VERBATIM, Passage

UNMASKED = "x-verbatim"
"""Marks a verbatim string that the model writes freely, and that is looked up afterwards."""


class ExactNumber(float):
    """A number that keeps its digits, of which a `Decimal` may want more than a float has."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(eq=False)
class Finding:
    content: Any
    """A list or a dict of findings, or a scalar."""
    rules: dict[str, Any]
    """The keywords of the subschemas that apply to it."""
    kind: tuple[str, ...]
    """Where in the schema those stand."""
    is_required: bool
    confidence: float
    place: Source | None = None
    """Any scalar that stands in the text has one. Only a verbatim one's is its source."""

    @property
    def is_verbatim(self) -> bool:
        is_marked = self.rules.get("format") == VERBATIM or UNMASKED in self.rules
        return is_marked and isinstance(self.content, str)

    @property
    def may_be_null(self) -> bool:
        branches = [self.rules, *self.rules.get("anyOf", ()), *self.rules.get("oneOf", ())]
        return any(isinstance(each, dict) and "null" in each.get("type", ()) for each in branches)

    @property
    def is_scalar(self) -> bool:
        return not isinstance(self.content, list | dict)

    @property
    def children(self) -> "dict[Any, Finding]":
        if isinstance(self.content, list):
            return dict(enumerate(self.content))
        return self.content if isinstance(self.content, dict) else {}

    @property
    def value(self) -> Any:
        if isinstance(self.content, list):
            return [item.value for item in self.content]
        return self.content if self.is_scalar else {k: v.value for k, v in self.content.items()}

    def as_json(self) -> str:
        if isinstance(self.content, list):
            return f"[{', '.join(item.as_json() for item in self.content)}]"
        if isinstance(self.content, dict):
            members = (f"{dumps(key)}: {each.as_json()}" for key, each in self.content.items())
            return f"{{{', '.join(members)}}}"
        return self.content.text if isinstance(self.content, ExactNumber) else dumps(self.content)

    @property
    def places(self) -> list[Source]:
        return [each.place for _, each in self.walk() if each.place]

    def walk(self, pointer: str = "") -> "Iterator[tuple[str, Finding]]":
        yield pointer, self
        for key, child in self.children.items():
            yield from child.walk(pointer + pointer_step(key))

    def find_places(self, passage: Passage, offset: int = 0) -> None:
        """`passage` begins at `offset` in the whole text. A value keeps a place that it has in
        `passage` already."""
        nodes = {pointer: each for pointer, each in self.walk() if each.is_scalar}
        spelled = {
            pointer: node.content if isinstance(node.content, str) else node.as_json()
            for pointer, node in nodes.items()
            if not isinstance(node.content, bool | None)
        }
        for pointer, at in locate(
            passage, {p: s for p, s in spelled.items() if passage.has(s)}
        ).items():
            own = nodes[pointer].place
            place = own if own and passage.text[own.start : own.end] == spelled[pointer] else at
            nodes[pointer].place = Source(offset + place.start, offset + place.end)


def read_findings(document: Document, value: Any, confidence: Mapping[str, float]) -> Finding:
    """`value` is valid under `document`."""

    def read(value: Any, parts: list[Part], pointer: str, is_required: bool) -> Finding:
        parts = [each for part in parts for each in _applying(document, part, value)]
        rules = {keyword: rule for part in parts for keyword, rule in part.schema.items()}
        required = {key for part in parts for key in part.schema.get("required", ())}

        def child(key: Any) -> Finding:
            inner = [found for part in parts if (found := _inside(document, part, key))]
            return read(value[key], inner, pointer + pointer_step(key), key in required)

        content = value
        if isinstance(value, list):
            content = [*map(child, range(len(value)))]
        elif isinstance(value, dict):
            content = {key: child(key) for key in value}
        kind = tuple(part.place for part in parts)
        return Finding(content, rules, kind, is_required, confidence.get(pointer, 1.0))

    return read(value, [document.root], "", True)


def _applying(document: Document, part: Part, value: Any) -> Iterator[Part]:
    """The part, what it refers to, and of each union the first branch that the value fits."""
    if not isinstance(part.schema, dict):
        return
    yield part
    inner = [document.target(part)] if "$ref" in part.schema else []
    for keyword in ("allOf", "anyOf", "oneOf"):
        count = len(part.schema.get(keyword, ()))
        branches = [document.child(part, keyword, index) for index in range(count)]
        if keyword != "allOf":
            branches = [branch for branch in branches if document.admits(branch, value)][:1]
        inner += branches
    for each in inner:
        yield from _applying(document, each, value)


def _inside(document: Document, part: Part, key: str | int) -> Part | None:
    paths: list[tuple[str | int, ...]] = [("properties", key), ("additionalProperties",)]
    if isinstance(key, int):
        paths = [("prefixItems", key), ("items", key), ("items",)]
    for path in paths:
        with contextlib.suppress(LookupError, TypeError):
            return document.child(part, *path)
    return None
