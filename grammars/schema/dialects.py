"""Other ways to write a schema: older drafts, OpenAPI's `nullable`, and the wrappers of APIs."""

from typing import Any

from typedraft.decoding.errors import SchemaError
from typedraft.grammars.schema.keywords import KINDS, PATTERN_FLAGS, TYPE_NAMES

WRAPPERS = ("json_schema", "schema", "function", "parameters", "input_schema", "inputSchema")
BESIDE_WRAPPED = {"name", "title", "description", "strict", "type"}
WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "const")
ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "definitions", "deprecated"),
    *("readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema", "nullable"),
}


def unwrapped(schema: Any) -> Any:
    """Refuses a dict that would constrain nothing, and so is unlikely to be what was meant."""
    if not isinstance(schema, dict):
        return schema
    match [key for key in schema if key not in BESIDE_WRAPPED]:
        case [key] if key in WRAPPERS and schema.get("type") in WRAPPER_TYPES:
            if isinstance(schema[key], dict) and _is_wrapper(key, schema):
                return unwrapped(schema[key])
    if unknown := _field_names(schema):
        raise SchemaError(
            f"{unknown[0]!r:.100} is no keyword of JSON Schema, so this would constrain nothing. "
            'Fields go inside {"type": "object", "properties": {...}, "required": [...]}.'
        )
    return schema


def _is_wrapper(key: str, schema: dict[str, Any]) -> bool:
    """And not a map of fields, one of which happens to be called `schema`."""
    return not any(isinstance(value, dict) for other, value in schema.items() if other != key)


def _field_names(schema: dict[Any, Any]) -> list[Any]:
    def looks_like_a_field(value: Any) -> bool:
        return (value.get("type") if isinstance(value, dict) else value) in TYPE_NAMES

    if schema.keys() & {"$schema", "type", "properties", "enum", *IN_PLACE}:
        return []
    unknown = [
        key
        for key in schema
        if key not in KINDS and key not in ANNOTATIONS and not str(key).startswith(("$", "x-"))
    ]
    if schema.keys() & {*KINDS, "definitions", "$defs"}:
        return [key for key in unknown if looks_like_a_field(schema[key])]
    return unknown or [
        key for key in schema.keys() & {"title", "description"} if looks_like_a_field(schema[key])
    ]


def modernise(schema: dict[str, Any]) -> None:
    """Rewrites one level in the words of the latest draft. What is malformed is left as it is."""
    schema.pop("$schema", None)  # it would switch jsonschema back to its own class
    if not isinstance(schema.get("id", ""), str):
        del schema["id"]
    _move_exclusive_flags(schema)
    _move_required_flags(schema)
    _apply_pattern_flags(schema)
    if schema.pop("nullable", None) is True:
        _admit_null(schema)


def _move_exclusive_flags(schema: dict[str, Any]) -> None:
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def _move_required_flags(schema: dict[str, Any]) -> None:
    """Draft 3 says it on the property."""
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    properties = schema.get("properties")
    if isinstance(properties, dict) and isinstance(required := schema.get("required", []), list):
        inner = ((key, value) for key, value in properties.items() if isinstance(value, dict))
        if flagged := [key for key, value in inner if value.get("required") is True]:
            schema["required"] = required + flagged


def _apply_pattern_flags(schema: dict[str, Any]) -> None:
    if flags := schema.pop(PATTERN_FLAGS, None):
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = f"(?{flags}){schema['pattern']}"
        if isinstance(patterns := schema.get("patternProperties"), dict):
            schema["patternProperties"] = {f"(?{flags}){p}": inner for p, inner in patterns.items()}


def _admit_null(schema: dict[str, Any]) -> None:
    if isinstance(types := schema.get("type"), str | list):
        schema["type"] = [types, "null"] if isinstance(types, str) else [*types, "null"]
    if isinstance(schema.get("enum"), list):
        schema["enum"] = [*schema["enum"], None]
    if applied := {keyword: schema.pop(keyword) for keyword in IN_PLACE if keyword in schema}:
        schema["anyOf"] = [applied, {"type": "null"}]
