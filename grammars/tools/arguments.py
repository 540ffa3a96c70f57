"""Reads a call's arguments, in any syntax, as JSON text."""

import contextlib
import functools
import re
from typing import NamedTuple

from typedraft.grammars.expr import Abilities
from typedraft.grammars.json_text import json_tokens, value_end
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.schema.prepare import prepare
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.schema.shapes import Constant, Number, Object, Shape, json_type
from typedraft.grammars.schema.validation import DECODER, identity
from typedraft.grammars.specs import JsonSchema
from typedraft.grammars.tools.formats import Syntax
from typedraft.grammars.tools.syntaxes import (
    BARE_KEY,
    FUNCTION_END,
    PARAMETER,
    PARAMETER_END,
    QUOTE,
)

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
PUNCTUATION = {"(": "{", ")": "}", "=": ": ", ":": ": ", ",": ", "}
_REST = rf"|(?P<key>{BARE_KEY.pattern})(?=[=:])|{BARE_KEY.pattern}|[=:,()\[\]{{}}]|(?P<blank>\s+)"
_TOKENS = {
    "python": re.compile(rf'"(?:[^"\\]|\\.)*+"{_REST}', re.DOTALL),
    "gemma": re.compile(rf"{re.escape(QUOTE)}(?P<text>.*?){re.escape(QUOTE)}{_REST}", re.DOTALL),
}
_PARAMETER = re.compile(f"{PARAMETER}(.*?)>\n(.*?){PARAMETER_END}", re.DOTALL)
_ANY_BACKEND = Abilities(True, False, True, max_repeat=0, max_distinct=0)


class Arguments(NamedTuple):
    json: str
    """As much as there is of JSON. Other syntaxes give nothing until they are whole."""
    end: int


def read_arguments(syntax: Syntax, text: str, start: int, schema: JsonSchema) -> Arguments:
    if syntax == "xml":
        return _read_xml(text, start, schema)
    if syntax in _TOKENS:
        return _read_tokens(_TOKENS[syntax], text, start)
    end = value_end(text, start)
    return Arguments(text[start:end], end)


def _read_tokens(tokens: re.Pattern[str], text: str, at: int) -> Arguments:
    pieces, depth = [], 0
    while token := tokens.match(text, at):
        at = token.end()
        if token.lastgroup in ("key", "text"):
            pieces.append(dumps(token[token.lastgroup]))
        elif token.lastgroup != "blank":
            pieces.append(PUNCTUATION.get(token[0]) or PYTHON_WORDS.get(token[0], token[0]))
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if not depth:
            return Arguments("".join(pieces), at)
    return Arguments("", len(text))


def _read_xml(text: str, at: int, schema: JsonSchema) -> Arguments:
    members = []
    while parameter := _PARAMETER.match(text, at):
        (key, value), at = parameter.groups(), parameter.end()
        members.append(f"{dumps(key)}: {_typed(value, _shapes_of(schema, key))}")
    if not text.startswith(FUNCTION_END, at):
        return Arguments("", len(text))
    return Arguments(f"{{{', '.join(members)}}}", at + len(FUNCTION_END))


def _typed(written: str, shapes: list[Shape]) -> str:
    """Only the schema tells the string "3" from the number. Where both fit, it is the number."""
    words = json_tokens(written)
    as_json = " ".join(PYTHON_WORDS.get(word[0], word[0]) for word in words)
    with contextlib.suppress(ValueError, RecursionError):
        value = DECODER.decode(as_json)
        if not isinstance(value, str) and any(_fits(value, shape) for shape in shapes):
            return dumps(value)
    return dumps(written)


def _fits(value: object, shape: Shape) -> bool:
    if isinstance(shape, Constant):
        return shape.identity == identity(value)
    if isinstance(shape, Number):
        is_decimal = shape.slot and shape.slot.decimality == "yes"
        if is_decimal or (shape.integer and isinstance(value, float)):
            return False
    return json_type(shape) == json_type(Constant(value))


def _shapes_of(schema: JsonSchema, key: str) -> list[Shape]:
    return [
        shape
        for each in _objects(schema)
        for node in ([each.members[key]] if key in each.members else [n for _, n in each.others])
        for shape in node.shapes
    ]


@functools.lru_cache(maxsize=256)
def _objects(schema: JsonSchema) -> list[Object]:
    root = prepare(SchemaDocument(schema.text), _ANY_BACKEND, any_keys=False).root
    return [shape for shape in root.shapes if isinstance(shape, Object)]
