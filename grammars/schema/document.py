"""A JSON Schema that has been read and found sound, with the address of each of its parts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jsonschema
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from typedraft.decoding.errors import OutputValidationError, SchemaError
from typedraft.grammars import budget
from typedraft.grammars.json_text import pointer_step
from typedraft.grammars.lengths import counted_repeats
from typedraft.grammars.pattern import PatternError, parse_pattern
from typedraft.grammars.schema.dialects import modernise
from typedraft.grammars.schema.keywords import COUNTS, malformed, subschemas
from typedraft.grammars.schema.validation import DECODER, strict_validator
from typedraft.grammars.verbatim import VERBATIM, note_parsed

MAX_BYTES = 2_000_000
MAX_NESTING, MAX_PLACE_CHARS = 100, 4000
VALIDATION_SECONDS = 10.0
MAX_ERRORS = 100
"""Of an output's, the best of this many is reported."""

DRAFTS: dict[str, Any] = {
    "2020-12": jsonschema.Draft202012Validator,
    "2019-09": jsonschema.Draft201909Validator,
    "draft-07": jsonschema.Draft7Validator,
    "draft-06": jsonschema.Draft6Validator,
    "draft-04": jsonschema.Draft4Validator,
}
_BOUNDS = [
    ("minimum", "maximum"),
    *((f"min{name}", f"max{name}") for name in ("Length", "Items", "Properties")),
]
# Keywords that a validator reads as part of another.
_COMPANIONS = {"then": "if", "else": "if"}


@dataclass(frozen=True, eq=False)
class Part:
    """A subschema."""

    schema: Any
    resolver: Any
    place: str
    derived: bool = False
    """Made up to stand for the keyword at `place`, which is then the place of all inside it."""

    def at(self, keyword: str) -> str:
        return self.place if self.derived else self.place + pointer_step(keyword)


class SchemaDocument:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_BYTES:
            raise SchemaError(
                f"The schema has {len(text):,} characters; the limit is {MAX_BYTES:,}."
            )
        self.text, schema = text, json.loads(text)
        if not isinstance(schema, dict | bool):
            raise SchemaError(f"#: {schema!r:.100} is no object, so this is not a JSON Schema.")
        containers = [*_containers(schema)]
        self._places = {id(value): place for value, place in containers}
        objects = [value for value, _ in containers if isinstance(value, dict)]
        self.has_verbatim = any(each.get("format") == VERBATIM for each in objects)
        declared = _declared_draft(schema)
        draft = declared or _draft_for_addresses(objects)
        self._old_refs = bool(declared) and "dependentRequired" not in draft.VALIDATORS
        self._specification = specification_with(draft.ID_OF(draft.META_SCHEMA))
        self._checked: set[int] = set()
        self.largest_count = 0
        """Of the bounds on lengths and sizes, and of the lengths of listed values."""
        self._check_level(schema, "#")
        # The registry cannot retrieve anything, so no reference is ever fetched.
        self._validator = strict_validator(draft, self._old_refs)(schema, registry=Registry())
        resolver = Registry().resolver_with_root(self._specification.create_resource(schema))
        self.root = Part(schema, resolver, "#")
        self._check_parts()

    def keywords(self, part: Part) -> dict[str, Any]:
        """The part's keywords that assert something in this draft."""
        if not isinstance(schema := part.schema, dict):
            return {}
        if self._old_refs and "$ref" in schema:
            return {"$ref": schema["$ref"]}
        known = self._validator.VALIDATORS
        return {key: value for key, value in schema.items() if _COMPANIONS.get(key, key) in known}

    def child(self, part: Part, *path: str | int) -> Part:
        schema, place = part.schema, part.place
        for key in path:
            schema, place = schema[key], place if part.derived else place + pointer_step(key)
        resolver = part.resolver
        if isinstance(schema, dict):
            try:
                resolver = resolver.in_subresource(self._specification.create_resource(schema))
            except ValueError as error:
                raise SchemaError(f"{place}: its id is no URI ({error}).") from None
        return Part(schema, resolver, place, part.derived)

    def target(self, part: Part, keyword: str = "$ref") -> Part:
        budget.check()
        reference = part.schema[keyword]
        try:
            found = part.resolver.lookup(reference)
            if not isinstance(found.contents, dict | bool):
                raise TypeError
        except (Unresolvable, TypeError, ValueError, AttributeError):
            raise SchemaError(
                f"{part.at(keyword)}: {reference!r:.200} is no schema in this document. "
                "URLs and files are never fetched: copy the definition into $defs."
            ) from None
        place = self._places.get(id(found.contents), part.at(keyword))
        return Part(
            found.contents, found.resolver, part.place if part.derived else place, part.derived
        )

    def admits(self, part: Part, value: Any) -> bool:
        errors = self._validator.descend(value, part.schema, resolver=part.resolver)
        return next(errors, None) is None

    def parse(self, text: str) -> Any:
        try:
            value = DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise OutputValidationError(f"The output is not usable JSON: {error}.") from error
        self.validate(value)
        if self.has_verbatim:
            note_parsed(value)
        return value

    def validate(self, value: Any) -> None:
        too_slow = f"The output could not be checked in {VALIDATION_SECONDS:g} seconds."
        try:
            with budget.time_limit(VALIDATION_SECONDS, OutputValidationError(too_slow)):
                error = best_match(islice(self._validator.iter_errors(value), MAX_ERRORS))
        except (TimeoutError, RecursionError) as cause:
            raise OutputValidationError(
                "The output could not be checked: a pattern backtracks, or nesting is too deep."
            ) from cause
        if error is not None:
            where = "".join(map(pointer_step, error.absolute_path)) or "the top level"
            message = error.message  # it starts with the value, which may be long
            message = message if len(message) < 300 else f"{message[:100]} ... {message[-200:]}"
            raise OutputValidationError(f"The output is invalid at {where}: {message}.")

    def _check_level(self, schema: Any, place: str) -> None:
        if not isinstance(schema, dict) or id(schema) in self._checked:
            return
        self._checked.add(id(schema))
        modernise(schema)
        for keyword, kind in malformed(schema).items():
            raise SchemaError(
                f"{place}{pointer_step(keyword)}: {schema[keyword]!r:.200} is not {kind}, "
                "so this is not a JSON Schema."
            )

    def _check_parts(self) -> None:
        """Finds faults in all that the root can reach, so that none shows up during validation."""
        seen: dict[int, Part] = {}
        stack, referring = [self.root], list[tuple[Part, str]]()
        while stack or referring:
            budget.check()
            if not stack:  # last, since a look-up reads levels that must have been checked
                stack.append(self.target(*referring.pop()))
                self._check_level(stack[0].schema, stack[0].place)
            part = stack.pop()
            if isinstance(part.schema, dict) and seen.setdefault(id(part.schema), part) is part:
                keywords = self.keywords(part)
                _check_keywords(part, keywords)
                self.largest_count = max(self.largest_count, _largest_count(keywords))
                for path, inner in subschemas(keywords):
                    self._check_level(inner, part.place + "".join(map(pointer_step, path)))
                    stack.append(self.child(part, *path))
                referring += [(part, k) for k in ("$ref", "$dynamicRef") if k in keywords]
        if any("unevaluatedProperties" in part.schema for part in seen.values()):
            # For that keyword jsonschema runs the patterns itself, with no time limit.
            for part in seen.values():
                patterns = self.keywords(part).get("patternProperties", ())
                if any(parse_pattern(p).may_backtrack or r"\p" in p for p in patterns):
                    raise SchemaError(
                        f"{part.at('patternProperties')}: beside unevaluatedProperties, a pattern "
                        r"may have neither nested repetition nor \p. Use additionalProperties."
                    )


def _containers(schema: Any) -> Iterator[tuple[Any, str]]:
    """Each object and array, with its place."""
    stack = [(schema, "#", 0)]
    while stack:
        value, place, depth = stack.pop()
        if depth > MAX_NESTING or len(place) > MAX_PLACE_CHARS:
            raise SchemaError(
                f"The schema is nested more than {MAX_NESTING} levels deep, "
                f"or under keys of more than {MAX_PLACE_CHARS:,} characters."
            )
        if isinstance(value, dict | list):
            yield value, place
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inner = ((key, item) for key, item in items if isinstance(item, dict | list))
            stack += [(item, place + pointer_step(key), depth + 1) for key, item in inner]


def _declared_draft(schema: Any) -> Any:
    declared = str(schema.get("$schema")) if isinstance(schema, dict) else ""
    if "draft-03" in declared:
        raise SchemaError("#/$schema: draft 3 is not supported. Use draft 4 or later.")
    return next((draft for name, draft in DRAFTS.items() if name in declared), None)


def _draft_for_addresses(levels: list[dict[str, Any]]) -> Any:
    """The keywords of all drafts hold in each. They differ in how references find their target."""
    if any(str(level.get("$id")).startswith("#") for level in levels):
        return DRAFTS["draft-07"]
    has_old_tuples = any(isinstance(level.get("items"), list) for level in levels)
    return DRAFTS["2019-09" if has_old_tuples else "2020-12"]


def _largest_count(keywords: dict[str, Any]) -> int:
    listed = [keywords.get("const"), *keywords.get("enum", ())]
    return max(
        *(int(keywords.get(keyword, 0)) for keyword in COUNTS),
        *(len(value) for value in listed if isinstance(value, str | list)),
        len(keywords.get("prefixItems") or ()),
        len(keywords["items"]) if isinstance(keywords.get("items"), list) else 0,
        counted_repeats(keywords.get("pattern", "")),
    )


def _check_keywords(part: Part, keywords: dict[str, Any]) -> None:
    if "prefixItems" in keywords and isinstance(keywords.get("items"), list):
        raise SchemaError(f"{part.at('items')}: beside prefixItems, it must be one schema.")
    for low, high in _BOUNDS:
        if low in keywords and high in keywords and keywords[low] > keywords[high]:
            raise SchemaError(
                f"{part.place}: {low} ({keywords[low]}) is above {high} ({keywords[high]})."
            )
    patterns = [("patternProperties", source) for source in keywords.get("patternProperties", ())]
    patterns += [("pattern", keywords["pattern"])] if "pattern" in keywords else []
    for keyword, source in patterns:
        try:
            parse_pattern(source)
        except PatternError as error:
            raise SchemaError(
                f"{part.at(keyword)}: {source!r:.200} is no valid pattern: {error}."
            ) from None
