"""What shape a schema has, and the looser one that the model is asked with."""

import copy
from collections.abc import Iterator
from typing import Any

from typedraft._extraction.findings import UNMASKED
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.schema.keywords import levels
from typedraft.grammars.specs import Choice, JsonSchema, Spec
from typedraft.grammars.verbatim import VERBATIM

NULL = {"type": "null"}
NOTES = {"title", "description", "default", "examples"}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "$schema"}
COPIED = {"type": "string", "format": VERBATIM}
PLAIN_KEYWORDS = {"type", "format", "title", "description", "default", "maxLength", "examples"}


def with_optional_values_unmasked(schema: Any) -> Any:
    """A small model rarely answers null. Masks then turn what it makes up into a wrong stretch of
    the text, where without them it can be told from a real value, and left out."""
    schema = copy.deepcopy(schema)
    for level in [*levels(schema)]:
        for optional in _optional_in(level):
            is_plain = isinstance(optional, dict) and optional.keys() <= PLAIN_KEYWORDS
            if is_plain and optional.get("format") == VERBATIM:
                optional[UNMASKED] = optional.pop("format")
    return schema


def for_a_part(schema: Any) -> Any:
    """A part of a text may always say "not here": with null, or with no items."""

    def loosened(inner: Any, references: tuple[str, ...]) -> Any:
        if not isinstance(inner, dict):
            return inner
        if (reference := inner.get("$ref")) in definitions and reference not in references:
            rest = {keyword: rule for keyword, rule in inner.items() if keyword != "$ref"}
            return loosened(definitions[reference] | rest, (*references, reference))
        if _is_scalar(inner, definitions):
            shared = {
                key: inner[key] for key in ("$defs", "$schema", "description") if key in inner
            }
            return {"anyOf": [{k: v for k, v in inner.items() if k not in shared}, NULL], **shared}
        inner = dict(inner)
        if "prefixItems" not in inner:
            inner.pop("minItems", None)
        if "properties" in inner:
            inner["properties"] = {
                k: loosened(v, references) for k, v in inner["properties"].items()
            }
        return inner

    named = schema.get("$defs", {}) if isinstance(schema, dict) else {}
    definitions = {
        f"#/$defs/{name}": body for name, body in named.items() if isinstance(body, dict)
    }
    return loosened(schema, ())


def _is_scalar(schema: dict[str, Any], definitions: dict[str, Any]) -> bool:
    """And cannot be null as it is."""
    branches = [
        x for x in schema.get("anyOf", schema.get("oneOf", [schema])) if isinstance(x, dict)
    ]
    kinds = [
        definitions.get(x.get("$ref", ""), x).get("type", "enum" if "enum" in x else "object")
        for x in branches
    ]
    names = {name for kind in kinds for name in ([kind] if isinstance(kind, str) else kind)}
    return bool(names) and names.isdisjoint({"object", "array", "null"})


def as_json_schema(spec: Spec) -> Any:
    if isinstance(spec, JsonSchema):
        return SchemaDocument(spec.text).root.schema
    return {"enum": [*spec.options]} if isinstance(spec, Choice) else {"type": "string"}


def has_lists(schema: Any) -> bool:
    return any("items" in level for level in levels(schema))


def lists_choices(schema: Any) -> bool:
    """Such items have no place, so two parts could not tell that they had found the same one."""
    items = [x["items"] for x in levels(schema) if isinstance(x.get("items"), dict)]
    named = schema.get("$defs", {}) if items else {}
    resolved = (named.get(x.get("$ref", "").rpartition("/")[2], x) for x in items)
    return any("enum" in each or each.get("type") == "boolean" for each in resolved)


def plain_members(schema: Any) -> dict[str, Any]:
    """Empty if the object has rules that hold between its members."""
    is_plain = isinstance(schema, dict) and schema.keys() <= NOTES | OBJECT_KEYWORDS
    return dict(schema.get("properties", {})) if is_plain else {}


def is_plain_list(member: Any) -> bool:
    rules = without_notes(member)
    return without_notes(rules.pop("items", None)) == COPIED and rules == {"type": "array"}


def without_notes(schema: Any) -> dict[str, Any]:
    return {k: v for k, v in schema.items() if k not in NOTES} if isinstance(schema, dict) else {}


def _optional_in(level: dict[str, Any]) -> Iterator[Any]:
    """The subschemas whose value can be left out."""
    if isinstance(kinds := level.get("type"), list) and "null" in kinds:
        yield level
    if NULL in level.get("anyOf", ()):
        yield from level["anyOf"]
    if not (level.get("minItems") or level.get("prefixItems")):
        yield level.get("items")
    required = level.get("required", ())
    yield from (inner for key, inner in level.get("properties", {}).items() if key not in required)
