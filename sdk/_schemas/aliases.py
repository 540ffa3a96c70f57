"""Puts each field where pydantic will look for it, which its own JSON Schema does not always do."""

from collections.abc import Mapping, Sequence
from typing import Any

from typedraft.decoding.errors import SchemaError

Path = Sequence[str | int]


def input_path(name: str, alias: Any, *, by_alias: bool, by_name: bool) -> Path:
    """`alias` is as a core schema has it: a key, a path, or a list of paths."""
    if alias is None or not by_alias:
        return [name]
    paths = (
        [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    )
    plain = [path for path in paths if len(path) == 1]
    return plain[0] if plain else [name] if by_name else paths[0]


def with_real_names(
    schema: dict[str, Any], fields: Mapping[str, tuple[str, Any]], *, by_alias: bool, by_name: bool
) -> dict[str, Any]:
    """`fields` has each field's name and core schema, by its key in `schema`."""
    placed = {**schema, "properties": {}}
    placed.pop("required", None)
    for key, inner in schema["properties"].items():
        name, field = fields[key]
        path = input_path(name, field.get("validation_alias"), by_alias=by_alias, by_name=by_name)
        _place(placed, path, inner, key in schema.get("required", ()), name)
    return placed


def _place(parent: dict[str, Any], path: Path, inner: Any, is_required: bool, name: str) -> None:
    step, *rest = path
    if rest:
        empty = (
            {"type": "object", "properties": {}, "additionalProperties": False}
            if isinstance(rest[0], str)
            else {"type": "array", "prefixItems": [], "items": False}
        )
    if isinstance(step, str) and "properties" in parent:
        child = parent["properties"].setdefault(step, empty if rest else inner)
        if is_required and step not in parent.setdefault("required", []):
            parent["required"].append(step)
    elif isinstance(step, int) and step >= 0 and "prefixItems" in parent:
        items = parent["prefixItems"]
        items += [{} for _ in range(step + 1 - len(items))]
        child = items[step] = items[step] or (empty if rest else inner)
        parent["minItems"] = max(parent.get("minItems", 0), (step + 1) * is_required)
    else:
        raise SchemaError(
            f"The AliasPath of {name} counts from the end, or goes through another field. "
            "Give it a plain alias too, with AliasChoices."
        )
    if rest:
        _place(child, rest, inner, is_required, name)
