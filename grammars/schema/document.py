"""A JSON Schema that has been read and found sound, with the address of each of its parts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jsonschema
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from typedraft.decoding.errors import OutputValidationError, SchemaError
from typedraft.grammars.json_text import pointer_step
from typedraft.grammars.pattern import PatternError, parse_pattern
from typedraft.grammars.schema.validation import DECODER, strict_validator

MAX_BYTES = 2_000_000
MAX_NESTING = 100

DRAFTS: dict[str, Any] = {
    "2020-12": jsonschema.Draft202012Validator,
    "2019-09": jsonschema.Draft201909Validator,
    "draft-07": jsonschema.Draft7Validator,
    "draft-06": jsonschema.Draft6Validator,
    "draft-04": jsonschema.Draft4Validator,
}
_MAPS = {"properties", "patternProperties", "dependencies", "dependentSchemas"}
_APPLICATORS = _MAPS | {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_BOUNDS = [
    ("minimum", "maximum"),
    *((f"min{name}", f"max{name}") for name in ("Length", "Items", "Properties")),
]
# Keywords that a validator reads as part of another.
_COMPANIONS = {"then": "if", "else": "if", "exclusiveMinimum": "type", "exclusiveMaximum": "type"}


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


class Document:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_BYTES:
            raise SchemaError(
                f"The schema has {len(text):,} characters; the limit is {MAX_BYTES:,}."
            )
        schema = json.loads(text)
        self._places = _places(schema)
        draft = _draft_of(schema)
        self._old_refs = "dependentRequired" not in draft.VALIDATORS
        self._specification = specification_with(draft.ID_OF(draft.META_SCHEMA))
        # The registry cannot retrieve anything, so no reference is ever fetched.
        self._validator = strict_validator(draft)(schema, registry=Registry())
        resolver = Registry().resolver_with_root(self._specification.create_resource(schema))
        self.root = Part(schema, resolver, "#")
        self._check_parts(draft)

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
            resolver = resolver.in_subresource(self._specification.create_resource(schema))
        return Part(schema, resolver, place, part.derived)

    def target(self, part: Part, keyword: str = "$ref") -> Part:
        reference = part.schema[keyword]
        try:
            found = part.resolver.lookup(reference)
            if not isinstance(found.contents, dict | bool):
                raise TypeError
        except (Unresolvable, TypeError, ValueError, AttributeError):
            raise SchemaError(
                f"{part.at(keyword)}: {reference!r} is no schema in this document. "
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
        return value

    def validate(self, value: Any) -> None:
        try:
            error = best_match(self._validator.iter_errors(value))
        except (TimeoutError, RecursionError) as cause:
            raise OutputValidationError(
                "The output could not be checked: a pattern backtracks, or nesting is too deep."
            ) from cause
        if error is not None:
            where = "".join(map(pointer_step, error.absolute_path)) or "the top level"
            message = error.message  # it starts with the value, which may be long
            message = message if len(message) < 300 else f"{message[:100]} ... {message[-200:]}"
            raise OutputValidationError(f"The output is invalid at {where}: {message}.")

    def _check_parts(self, draft: Any) -> None:
        """Finds faults in all that the root can reach, so that none shows up during validation."""
        seen: dict[int, Part] = {}
        targets, stack = list[Part](), [self.root]
        while stack or targets:
            if not stack:  # reached only by reference, so perhaps outside the meta-schema's view
                stack.append(target := targets.pop())
                known = target.place.count("/") == 2 and target.place.startswith(
                    _definitions(draft)
                )
                if id(target.schema) not in seen and not known:
                    _check_against(draft, target.schema, target.place)
            part = stack.pop()
            if isinstance(part.schema, dict) and seen.setdefault(id(part.schema), part) is part:
                part.schema.pop("$schema", None)  # it would switch jsonschema back to its own class
                keywords = self.keywords(part)
                _check_keywords(part, keywords)
                stack += self._children(part, keywords)
                targets += [self.target(part, k) for k in ("$ref", "$dynamicRef") if k in keywords]
        if any("unevaluatedProperties" in part.schema for part in seen.values()):
            # For that keyword jsonschema runs the patterns itself, with no time limit.
            for part in seen.values():
                patterns = self.keywords(part).get("patternProperties", ())
                if any(parse_pattern(p).may_backtrack or r"\p" in p for p in patterns):
                    raise SchemaError(
                        f"{part.at('patternProperties')}: beside unevaluatedProperties, a pattern "
                        r"may have neither nested repetition nor \p. Use additionalProperties."
                    )

    def _children(self, part: Part, keywords: dict[str, Any]) -> Iterator[Part]:
        for keyword in keywords.keys() & _APPLICATORS:
            value = keywords[keyword]
            if keyword in _MAPS:
                yield from (self.child(part, keyword, key) for key in value)
            elif isinstance(value, list):
                yield from (self.child(part, keyword, index) for index in range(len(value)))
            else:
                yield self.child(part, keyword)


def _definitions(draft: Any) -> tuple[str, ...]:
    modern = "dependentRequired" in draft.VALIDATORS
    return ("#/definitions/", "#/$defs/") if modern else ("#/definitions/",)


def _places(schema: Any) -> dict[int, str]:
    places, stack = {}, [(schema, "#", 0)]
    while stack:
        value, place, depth = stack.pop()
        if depth > MAX_NESTING:
            raise SchemaError(f"The schema is nested more than {MAX_NESTING} levels deep.")
        if isinstance(value, dict | list):
            places[id(value)] = place
            items = value.items() if isinstance(value, dict) else enumerate(value)
            stack += [(item, place + pointer_step(key), depth + 1) for key, item in items]
    return places


def _draft_of(schema: Any) -> Any:
    """The declared draft. With none declared, the latest under which the schema is well formed."""
    declared = str(schema.get("$schema")) if isinstance(schema, dict) else ""
    if "draft-03" in declared:
        raise SchemaError("#/$schema: draft 3 is not supported. Use draft 4 or later.")
    errors = []
    for draft in [d for name, d in DRAFTS.items() if name in declared] or DRAFTS.values():
        try:
            _check_against(draft, schema, "#")
        except SchemaError as error:
            errors.append(error)
        else:
            return draft
    raise errors[0]


def _check_against(draft: Any, schema: Any, place: str) -> None:
    error = next(draft(draft.META_SCHEMA).iter_errors(schema), None)
    if error is not None and not isinstance(schema, bool):
        error = best_match([error])
        place += "".join(map(pointer_step, error.absolute_path))
        raise SchemaError(f"{place}: {error.message[:300]}, so this is not a JSON Schema.")


def _check_keywords(part: Part, keywords: dict[str, Any]) -> None:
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
                f"{part.at(keyword)}: {source!r} is no valid pattern: {error}."
            ) from None
