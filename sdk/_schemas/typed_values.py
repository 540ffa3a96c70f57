"""From JSON text to a Python type's value."""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from decimal import Decimal
from itertools import pairwise
from typing import Any

from pydantic import TypeAdapter, ValidationError

from typedraft.decoding.errors import OutputValidationError
from typedraft.grammars.json_text import json_tokens, pointer_step

FRACTION = re.compile(r"-?\d+\.\d+([eE][+-]?\d+)?")
_context: ContextVar[Any] = ContextVar("context", default=None)


@contextlib.contextmanager
def validating_with(context: Any) -> Iterator[None]:
    """Inside, pydantic's validators get it as `info.context`."""
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)


def validated(adapter: TypeAdapter[Any], text: str) -> Any:
    try:
        return adapter.validate_json(_keep_digits(adapter, text), context=_context.get())
    except ValidationError as error:
        problems = [
            f"{''.join(map(pointer_step, found['loc'])) or 'the top level'}: {found['msg']}"
            for found in error.errors()[:5]
        ]
        raise OutputValidationError(
            f"The output is invalid at {'; at '.join(problems)}."
        ) from error


def _keep_digits(adapter: TypeAdapter[Any], text: str) -> str:
    """pydantic reads a Decimal by way of a float, so numbers that this would round get quotes."""
    rounded = [
        token
        for token in json_tokens(text)
        if FRACTION.fullmatch(token[0]) and Decimal(token[0]) != Decimal(repr(float(token[0])))
    ]
    if not rounded or "'type': 'decimal'" not in repr(adapter.core_schema):
        return text
    cuts = [0, *(edge for token in rounded for edge in token.span()), len(text)]
    return '"'.join(text[start:end] for start, end in pairwise(cuts))
