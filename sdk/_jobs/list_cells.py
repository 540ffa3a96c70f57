"""Lists and records as a person would write them into one cell, and read back from there."""

import json
import re
from collections.abc import Callable
from typing import Any

from typedraft._schemas.parts import fields_of, inside, required_of
from typedraft.grammars.schema.document import Part, SchemaDocument


def readable(value: Any) -> str:
    """Records get a line each, and other items a semicolon between them."""
    if isinstance(value, dict):
        return ", ".join(
            f"{key}: {text}" for key, item in value.items() if (text := readable(item))
        )
    if isinstance(value, list):
        is_flat = not any(isinstance(item, dict | list) for item in value)
        return ("; " if is_flat else "\n").join(map(readable, value))
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def read_back(
    text: str, document: SchemaDocument, part: Part, scalar: Callable[[str, Part], Any]
) -> Any:
    """The inverse of `readable`, where the values hold none of its separators."""
    if not text.strip():
        return scalar("", part)
    if item := inside(document, part, "items"):
        is_flat = not (inside(document, item, "items") or fields_of(document, item))
        pieces = filter(str.strip, re.split(r"[;\n]" if is_flat else "\n", text))
        return [read_back(piece, document, item, scalar) for piece in pieces]
    if not (fields := fields_of(document, part)):
        return scalar(text.strip(), part)
    before, *pairs = re.split(rf"(?:^\s*|,\s*)({'|'.join(map(re.escape, fields))}):", text)
    if before:  # it is no record, which validation will say
        return text
    given = dict(zip(pairs[::2], pairs[1::2], strict=True))
    required = required_of(document, part)
    return {
        name: read_back(given.get(name, ""), document, inner, scalar)
        for name, inner in fields.items()
        if name in given or name in required
    }
