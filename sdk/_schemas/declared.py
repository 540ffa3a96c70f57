"""From whatever is passed as `schema` to a spec, and the Python types that its values become."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from typedraft._schemas.python_types import adapt
from typedraft.decoding.errors import SchemaError
from typedraft.grammars.schema.dialects import unwrapped
from typedraft.grammars.specs import (
    Choice,
    Grammar,
    JsonSchema,
    MarkedText,
    Regex,
    Spec,
    StructuralTags,
)


@dataclass(frozen=True)
class DeclaredSchema:
    """A constraint before it meets a tokenizer."""

    spec: Spec
    adapters: Mapping[str, TypeAdapter[Any]]
    """Of the Python types in it: the whole value's under "", a tag's under its `begin`, a tool's
    under its name."""
    given: Any = None
    """What the caller passed."""


def read_schema(schema: Any) -> DeclaredSchema:
    if isinstance(schema, Regex | Choice | Grammar | MarkedText):
        return DeclaredSchema(schema, {}, schema)
    if isinstance(schema, StructuralTags):
        sources = {tag.begin: read_schema(tag.schema) for tag in schema.tags}
        if not all(isinstance(source.spec, JsonSchema) for source in sources.values()):
            raise SchemaError("A Tag's schema must be a type or a JSON Schema.")
        tags = [replace(tag, schema=sources[tag.begin].spec) for tag in schema.tags]
        adapters = {begin: s.adapters[""] for begin, s in sources.items() if s.adapters}
        return DeclaredSchema(StructuralTags(tags, schema.triggers), adapters, schema)
    if isinstance(schema, str | os.PathLike | Mapping | bool):
        given = _read_json(schema) if isinstance(schema, str | os.PathLike) else schema
        return DeclaredSchema(as_spec(unwrapped(given)), {}, given)
    if isinstance(schema, list | tuple | set):
        raise SchemaError("For one of a few strings, pass Choice([...]) or a Literal, not a list.")
    try:
        hash(schema)
    except TypeError:
        return _python_source.__wrapped__(schema, "")
    return _python_source(schema, repr(schema))


@lru_cache(maxsize=256)
def _python_source(python_type: Any, spelling: str) -> DeclaredSchema:
    """`spelling` tells apart the unions and literals that are equal but for their order."""
    adapter, schema = adapt(python_type)
    return DeclaredSchema(as_spec(schema), {"": adapter}, python_type)


def as_spec(schema: Any) -> JsonSchema:
    try:
        return JsonSchema(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"The schema is not plain JSON: {error}.") from error


def _read_json(schema: str | os.PathLike[str]) -> Any:
    """A string that looks like JSON is the schema itself, and any other is a path."""
    text = schema.lstrip("\ufeff").strip() if isinstance(schema, str) else ""
    inline = text.startswith(("{", "[")) or text in ("true", "false")
    name = "The schema" if inline else os.fspath(schema)[:200]
    try:
        # Given bytes, json finds the encoding itself: UTF-8, -16 or -32, with or without a BOM.
        return json.loads(text if inline else Path(schema).expanduser().read_bytes())
    except OSError as error:
        raise SchemaError(f"Cannot read the schema file {name!r}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SchemaError(f"{name} is not UTF-8 or UTF-16. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"{name} is not valid JSON: {error}.") from error
