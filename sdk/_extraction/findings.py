"""A value as a tree, each node with its rules, its confidence and its place in the text."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from typedraft._documents.source import Source
from typedraft.grammars.json_text import pointer_step
from typedraft.grammars.schema.document import Part, SchemaDocument
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.verbatim import VERBATIM

UNMASKED = "x-verbatim"
"""Marks a verbatim string that the model writes freely, and that is looked up afterwards."""
MODEL = "model"


class ExactNumber(float):
    """A number that keeps its digits, of which a `Decimal` may want more than a float has."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(eq=False)
class Finding:
    content: Any
    """A list or a dict of findings, or a scalar."""
    rules: dict[str, Any] = field(default_factory=dict)
    """The keywords of the subschemas that apply to it."""
    kind: tuple[str, ...] = ()
    """Where in the schema those stand."""
    admits: Callable[[Any], bool] = lambda value: True
    """Whether the schema allows another value in its stead."""
    is_required: bool = True
    confidence: float = 1.0
    place: Source | None = None
    origin: str = MODEL
    """What proposed it."""
    span: tuple[int, int] | None = None
    """Where it stands in the model's reply."""

    @property
    def is_verbatim(self) -> bool:
        is_marked = self.rules.get("format") == VERBATIM or UNMASKED in self.rules
        return is_marked and isinstance(self.content, str)

    @property
    def is_choice(self) -> bool:
        return isinstance(self.content, bool) or not self.rules.keys().isdisjoint({"enum", "const"})

    @property
    def is_scalar(self) -> bool:
        return not isinstance(self.content, list | dict)

    @property
    def is_list(self) -> bool:
        """Of items that are alike, which a tuple's are not."""
        is_tuple = "prefixItems" in self.rules or isinstance(self.rules.get("items"), list)
        return isinstance(self.content, list) and not is_tuple

    @property
    def children(self) -> "dict[Any, Finding]":
        """Without the optional members that have lost their value, and cannot be null."""
        if isinstance(self.content, list):
            return dict(enumerate(self.content))
        members = self.content.items() if isinstance(self.content, dict) else ()
        return {key: member for key, member in members if not member.is_left_out}

    @property
    def is_left_out(self) -> bool:
        return self.content is None and not self.is_required and not self.admits(None)

    @property
    def value(self) -> Any:
        if isinstance(self.content, list):
            return [item.value for item in self.content]
        return self.content if self.is_scalar else {k: v.value for k, v in self.children.items()}

    def copy(self) -> "Finding":
        if isinstance(self.content, dict):
            return replace(self, content={key: x.copy() for key, x in self.content.items()})
        return replace(
            self, content=self.content if self.is_scalar else [x.copy() for x in self.content]
        )

    def as_json(self) -> str:
        if isinstance(self.content, list):
            return f"[{', '.join(item.as_json() for item in self.content)}]"
        if isinstance(self.content, dict):
            members = (f"{dumps(key)}: {each.as_json()}" for key, each in self.children.items())
            return f"{{{', '.join(members)}}}"
        return self.content.text if isinstance(self.content, ExactNumber) else dumps(self.content)

    @property
    def places(self) -> list[Source]:
        return [each.place for _, each in self.walk() if each.place and not each.is_choice]

    def walk(self, pointer: str = "") -> "Iterator[tuple[str, Finding]]":
        yield pointer, self
        for key, child in self.children.items():
            yield from child.walk(pointer + pointer_step(key))

    def fields(self, name: str = "") -> "Iterator[tuple[str, Finding]]":
        """Each node but a list's items, under its pointer with `*` for each item's index."""
        yield name, self
        for key, child in self.children.items():
            if not self.is_list:
                yield from child.fields(name + pointer_step(key))
            elif not child.is_scalar:
                yield from (
                    x for x in child.fields(f"{name}/*") if x[1] is not child or child.is_list
                )


def single_values(root: Finding) -> Iterator[tuple[str, Finding]]:
    """The scalars outside of lists, with their pointers."""
    return ((name, node) for name, node in root.fields() if node.is_scalar and "*" not in name)


def words_of(name: str) -> str:
    """The last key of a field's pointer, as a person would write it."""
    key = name.replace("/*", "").rpartition("/")[2]
    return re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])", " ", key).lower()


def overlap(one: Source, other: Source) -> bool:
    return one.start < other.end and other.start < one.end


def read_findings(document: SchemaDocument, value: Any, confidence: Mapping[str, float]) -> Finding:
    """`value` is valid under `document`."""

    def read(value: Any, declared: list[Part], pointer: str, is_required: bool) -> Finding:
        parts = [each for part in declared for each in _applying(document, part, value)]
        rules = {keyword: rule for part in parts for keyword, rule in part.schema.items()}
        required = {key for part in parts for key in part.schema.get("required", ())}

        def child(key: Any) -> Finding:
            inner = [found for part in parts if (found := _inside(document, part, key))]
            is_needed = isinstance(key, int) or key in required
            return read(value[key], inner, pointer + pointer_step(key), is_needed)

        def admits(other: Any) -> bool:
            return all(document.admits(part, other) for part in declared)

        content = value
        if isinstance(value, list):
            content = [*map(child, range(len(value)))]
        elif isinstance(value, dict):
            content = {key: child(key) for key in value}
        kind = tuple(part.place for part in parts)
        return Finding(content, rules, kind, admits, is_required, confidence.get(pointer, 1.0))

    return read(value, [document.root], "", True)


def _applying(document: SchemaDocument, part: Part, value: Any) -> Iterator[Part]:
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


def _inside(document: SchemaDocument, part: Part, key: str | int) -> Part | None:
    paths: list[tuple[str | int, ...]] = [("properties", key), ("additionalProperties",)]
    if isinstance(key, int):
        paths = [("prefixItems", key), ("items", key), ("items",)]
    for path in paths:
        with contextlib.suppress(LookupError, TypeError):
            return document.child(part, *path)
    return None
