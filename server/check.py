"""Compiles a schema that is named on the command line, with no model and no download."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from typedraft._constraint import Constraint, compile_constraint
from typedraft.decoding.errors import SchemaError
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars.compiler import Compiler


def compile_without_model(argument: str, backend: str) -> Constraint[Any]:
    """What is enforced how depends on no tokenizer, so one with a token for each byte will do."""
    pieces = [*(bytes([byte]) for byte in range(256)), b""]
    vocabulary = Vocabulary(pieces, [], [256], lambda text: list(text.encode()))
    return compile_constraint(Compiler(vocabulary, backend), _named_schema(argument), None)


def _named_schema(argument: str) -> Any:
    if not re.fullmatch(r"[\w.]+:[\w.]+", argument) or Path(argument).exists():
        return argument
    sys.path.insert(0, "")
    try:
        return pkgutil.resolve_name(argument)
    except (ImportError, AttributeError, ValueError) as error:
        raise SchemaError(f"Cannot import {argument!r}: {error}.") from error
