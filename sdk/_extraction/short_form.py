"""JSON without keys: a record is a list of its members, in the schema's order.

It is still JSON under a schema, so masks, spellings and confidence work as for any other. A model
has to be trained to write it.
"""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from typedraft._calls.result import Result, content_of
from typedraft._extraction.findings import ExactNumber, Finding, read_findings
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.schemas import NOTES, NULL, OBJECT_KEYWORDS
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.json_text import pointer_step
from typedraft.grammars.schema.document import SchemaDocument

LIST_KEYWORDS = NOTES | {"type", "items", "minItems", "maxItems", "$defs", "$schema"}
MOST_MEMBERS = 12
"""In a longer record, a model loses count of its place without the keys."""


@dataclass(frozen=True)
class _Layout:
    """How the values of one subschema are written. With no `members` and no `item`, as they are."""

    schema: Any
    members: "dict[str, _Layout]" = field(default_factory=dict)
    item: "_Layout | None" = None
    is_absent_as_null: bool = False
    default: Any = None

    def shortened(self, value: Any) -> Any:
        if self.members and value is not None:
            return [x.shortened(value.get(name, x.default)) for name, x in self.members.items()]
        return [*map(self.item.shortened, value)] if self.item and value else value

    def expanded(self, value: Any) -> Any:
        if self.members and value is not None:
            named = zip(self.members.items(), value, strict=True)
            kept = (
                each for each in named if not (each[1] is None and each[0][1].is_absent_as_null)
            )
            return {name: layout.expanded(member) for (name, layout), member in kept}
        return [*map(self.item.expanded, value)] if self.item and value else value

    def names(self) -> list[Any]:
        return (
            [self.item.names()] if self.item else [(k, x.names()) for k, x in self.members.items()]
        )

    def pointer(self, short: str) -> str:
        """Of the expanded value."""
        if not short or not (inner := self.item or self.members):
            return short
        step, slash, rest = short[1:].partition("/")
        name, layout = (step, inner) if isinstance(inner, _Layout) else [*inner.items()][int(step)]
        return pointer_step(name) + layout.pointer(slash + rest)


@dataclass(frozen=True)
class ShortFormat:
    schema: Any

    def constraint(self, schema: Any) -> Any:
        short = _layout_of(json.dumps(schema)).schema
        shared = {key: schema[key] for key in ("$defs", "definitions", "$schema") if key in schema}
        return short | shared

    def shown(self, text: str) -> str:
        return text

    def exchange(self, row: Labelled) -> tuple[str, str]:
        value = json.loads(row.answer, parse_float=ExactNumber)
        short = _layout_of(json.dumps(self.schema)).shortened(value)
        return row.text, read_findings(SchemaDocument("{}"), short, {}).as_json()

    def read(self, document: SchemaDocument, result: Result[Any], text: str) -> Finding:
        layout = _layout_of(document.text)
        value = layout.expanded(json.loads(content_of(result), parse_float=ExactNumber))
        confidence = {layout.pointer(at): chance for at, chance in result.confidence.items()}
        return read_findings(document, value, confidence)

    @classmethod
    def like(cls, learnt: Any, schema: Any) -> "ShortFormat":
        if _layout_of(json.dumps(learnt)).names() != _layout_of(json.dumps(schema)).names():
            raise ConfigError(
                "The adapter knows fields only by their order, and this schema has another order "
                "or shape than the one that it learnt. Use that one, or learn again."
            )
        return cls(schema)

    @classmethod
    def suits(cls, schema: Any) -> bool:
        """It has a record to shorten, and refers to nothing that would move."""
        targets = json.dumps(schema).split('"$ref": "')[1:]
        is_movable = all(x.startswith(("#/$defs/", "#/definitions/")) for x in targets)
        return is_movable and _layout_of(json.dumps(schema)).schema != schema


@lru_cache(maxsize=32)
def _layout_of(text: str) -> _Layout:
    root = json.loads(text)
    named = root.get("$defs", {}) if isinstance(root, dict) else {}
    definitions = {f"#/$defs/{name}": body for name, body in named.items()}

    def of(schema: Any, inside: tuple[str, ...]) -> _Layout:
        if not isinstance(schema, dict):
            return _Layout(schema)
        rules = schema.keys() - NOTES - {"$defs"}
        if rules == {"$ref"} and (target := schema["$ref"]) in definitions.keys() - {*inside}:
            return of(definitions[target], (*inside, target))
        if rules == {"anyOf"} and len(schema["anyOf"]) == 2 and NULL in schema["anyOf"]:
            inner = of(schema["anyOf"][1 - schema["anyOf"].index(NULL)], inside)
            return _Layout({"anyOf": [inner.schema, NULL]}, inner.members, inner.item)
        if schema.get("type") == "array" and "items" in schema and schema.keys() <= LIST_KEYWORDS:
            item = of(schema["items"], inside)
            return _Layout(schema | {"items": item.schema}, item=item)
        fields = schema.get("properties", {})
        is_record = schema.get("type") == "object" and schema.keys() <= NOTES | OBJECT_KEYWORDS
        is_closed = not schema.get("additionalProperties") and {*schema.get("required", ())} <= {
            *fields
        }
        if not (is_record and is_closed and 0 < len(fields) <= MOST_MEMBERS):
            return _Layout(schema)
        members = {name: member(schema, name, inside) for name in fields}
        listed = [each.schema for each in members.values()]
        short = {"type": "array", "prefixItems": listed, "items": False, "minItems": len(listed)}
        return _Layout(short, members)

    def member(record: dict[str, Any], name: str, inside: tuple[str, ...]) -> _Layout:
        """One that may be left out is written as null, or if null is a value of its own, as its
        default."""
        layout = of(own := record["properties"][name], inside)
        if name in record.get("required", ()):
            return layout
        document = SchemaDocument(json.dumps({"allOf": [own], "$defs": named}))
        if document.admits(document.root, None):
            default = own.get("default") if isinstance(own, dict) else None
            return _Layout(layout.schema, layout.members, layout.item, default=default)
        return _Layout({"anyOf": [layout.schema, NULL]}, layout.members, layout.item, True)

    return of(root, ())
