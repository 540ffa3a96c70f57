"""Unfolds references and combinators into alternatives, each a list of parts that all apply."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from typedraft.decoding.errors import SchemaError
from typedraft.grammars import budget
from typedraft.grammars.schema.document import Part, SchemaDocument

MAX_COMBINATIONS = 64
TYPES = ("object", "array", "string", "number", "boolean", "null")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
UNFOLDED = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", *DEPENDENCIES}


@dataclass(eq=False)
class Fork:
    place: str
    branches: list[list[Part]]
    exclusive: bool = False
    """Exact only if no value fits two branches."""


Item = Part | Fork


class Unfolder:
    def __init__(self, document: SchemaDocument, relax: Callable[[str], None]) -> None:
        self._document = document
        self._relax = relax
        self._unfolded: dict[tuple[int, bool], list[Item]] = {}
        self._parts: list[Part] = []  # keeps the ids above from being reused
        self._keys: dict[Fork, list[str]] = {}

    def flatten(self, parts: list[Part], inside: tuple[int, ...] = ()) -> list[Item]:
        """In document order, which decides the order of an object's keys."""
        items: list[Item] = []
        for part in parts:
            budget.check()
            if id(part.schema) in inside:
                raise SchemaError(f"{part.place} refers to itself without ever reaching a value.")
            if not isinstance(part.schema, dict):
                items.append(part)
                continue
            if (key := (id(part.schema), part.derived)) not in self._unfolded:
                self._parts.append(part)
                self._unfolded[key] = [*self._unfold(part, (*inside, id(part.schema)))]
            items += self._unfolded[key]
        return list(dict.fromkeys(items))

    def _unfold(self, part: Part, inside: tuple[int, ...]) -> Iterator[Item]:
        document, keywords = self._document, self._document.keywords(part)
        if own := {key: value for key, value in keywords.items() if key not in UNFOLDED}:
            itself = replace(part, schema=own)
            if "properties" not in own:
                yield itself
        for keyword, value in keywords.items():
            place = part.at(keyword)
            if keyword == "properties":
                yield itself
            elif keyword == "$ref":
                yield from self.flatten([document.target(part)], inside)
            elif keyword in ("allOf", "anyOf", "oneOf"):
                branches = [document.child(part, keyword, index) for index in range(len(value))]
                if keyword == "allOf":
                    yield from self.flatten(branches, inside)
                else:
                    yield self._choice(place, branches, exclusive=keyword == "oneOf")
            elif keyword == "not":
                yield Fork(place, self._negation(document.child(part, keyword), place))
            elif keyword == "if" and keywords.keys() & {"then", "else"}:
                yield self._conditional(part, place)
            elif keyword in DEPENDENCIES:
                yield from (self._dependency(part, keyword, key) for key in value)

    def _choice(self, place: str, branches: list[Part], *, exclusive: bool) -> Fork:
        # "Exactly one of these keys" is common, and its negations are small.
        keywords = [self._document.keywords(branch) for branch in branches]
        if not (
            exclusive
            and len(branches) <= MAX_COMBINATIONS
            and all(found.keys() == {"required"} for found in keywords)
        ):
            return Fork(place, [[branch] for branch in branches], exclusive)
        negated = [_derived(branch, place, {"not": branch.schema}) for branch in branches]
        return Fork(place, [[b, *negated[:i], *negated[i + 1 :]] for i, b in enumerate(branches)])

    def _conditional(self, part: Part, place: str) -> Fork:
        condition = self._document.child(part, "if")
        then, otherwise = (
            [self._document.child(part, keyword)] if keyword in part.schema else []
            for keyword in ("then", "else")
        )
        holds = [_derived(condition, place, condition.schema), *then]
        return Fork(place, [holds, *([*b, *otherwise] for b in self._negation(condition, place))])

    def _dependency(self, part: Part, keyword: str, key: str) -> Fork:
        place, needs = part.at(keyword), part.schema[keyword][key]
        present = [_derived(part, place, {"required": [key]})]
        if isinstance(needs, list):
            present.append(_derived(part, place, {"required": needs}))
        else:
            present.append(self._document.child(part, keyword, key))
        return Fork(place, [[_derived(part, place, {"properties": {key: False}})], present])

    def _negation(self, part: Part, place: str) -> list[list[Part]]:
        """The ways to break `part`. Where they cannot be listed, anything is let through."""
        if part.schema is False:
            return [[]]
        ways: list[Any] = []
        for keyword, value in self._document.keywords(part).items():
            names = [value] if isinstance(value, str) else value
            if keyword == "type" and ("integer" not in names or "number" in names):
                ways.append({"type": [name for name in TYPES if name not in names]})
            elif keyword == "required":
                ways += [{"type": "object", "properties": {key: False}} for key in value]
            elif keyword == "properties":
                ways += [
                    {"type": "object", "required": [key], "properties": {key: {"not": inner}}}
                    for key, inner in value.items()
                ]
            elif keyword == "anyOf":
                ways.append({"allOf": [{"not": inner} for inner in value]})
            elif keyword == "allOf":
                ways += [{"not": inner} for inner in value]
            elif keyword not in ("enum", "const", "pattern"):
                self._relax(place)
                return [[]]
        branches = [[_derived(part, place, way)] for way in ways]
        for keyword in self._document.keywords(part).keys() & {"enum", "const", "pattern"}:
            branches.append(
                [Negated({"not": {keyword: part.schema[keyword]}}, part.resolver, place, True)]
            )
        return branches

    def keys_in(self, fork: Fork) -> list[str]:
        """All that its branches, and the forks in them, declare or require."""
        if fork not in self._keys:
            keys = self._keys[fork] = []
            parts = [part for branch in fork.branches for part in branch]
            for item in self.flatten([part for part in parts if not isinstance(part, Negated)]):
                if isinstance(item, Fork):
                    keys += self.keys_in(item)
                elif isinstance(item.schema, dict):
                    declared = item.schema.get("properties", {}).items()
                    keys += [key for key, inner in declared if inner is not False]
                    keys += item.schema.get("required", ())
            self._keys[fork] = list(dict.fromkeys(keys))
        return self._keys[fork]

    def branch(self, items: list[Item], fork: Fork, parts: list[Part]) -> list[Item]:
        """`items` with `fork` replaced by one of its branches."""
        at = items.index(fork)
        unfolded = [
            i for p in parts for i in ([p] if isinstance(p, Negated) else self.flatten([p]))
        ]
        return list(dict.fromkeys([*items[:at], *unfolded, *items[at + 1 :]]))


class Negated(Part):
    """`not` around one `enum`, `const` or `pattern`, which unfolds no further."""


def _derived(origin: Part, place: str, schema: Any) -> Part:
    return Part(schema, origin.resolver, place, derived=True)
