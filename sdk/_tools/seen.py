"""Marks parameters as `Seen` by their names, in a schema that somebody else has written."""

import json
from collections.abc import Iterable
from typing import Any

from typedraft._schemas.parts import branches, fields_of, inside
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.schema.document import Part, SchemaDocument
from typedraft.grammars.seen import SEEN


def with_seen(schema: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    if isinstance(names, str):
        raise ConfigError(f"seen is a list of names, not {names!r}.")
    if not (names := [*names]):
        return schema
    document = SchemaDocument(json.dumps(schema))
    for name in names:
        if not (found := parameter(document, name)):
            raise ConfigError(
                f"seen names {name!r}, which is no parameter that is a string or an integer."
            )
        for each in found:
            each[SEEN] = True
    marked: dict[str, Any] = document.root.schema
    return marked


def parameter(document: SchemaDocument, name: str) -> list[dict[str, Any]]:
    """The strings and integers at a path such as `lines.sku`, which passes through lists."""

    def element(part: Part) -> Part:
        return element(item) if (item := inside(document, part, "items")) else part

    part = document.root
    for key in name.split("."):
        if key not in (fields := fields_of(document, part)):
            return []
        part = element(fields[key])
    kinds = ((x.schema, x.schema.get("type", ())) for x in branches(document, part))
    return [schema for schema, kind in kinds if "string" in kind or "integer" in kind]
