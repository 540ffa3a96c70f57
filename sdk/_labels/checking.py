"""Checks labelled rows against their schema, before any model loads."""

from collections.abc import Iterable
from typing import Any

from typedraft._extraction.labelled import Labelled, labelled
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.constraint import compile_schema
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.vocabulary import byte_vocabulary
from typedraft.grammars.compiler import Compiler

NAMED_FAULTS = 20


def json_answer(schema: Any) -> CompiledSchema:
    answer = compile_schema(Compiler(byte_vocabulary()), schema, "line")
    if not answer.is_json:
        raise ConfigError(
            "Labelled rows need a type or a JSON Schema. For a choice, use a Literal."
        )
    return answer


def checked_rows(rows: Iterable[tuple[str, Any]], schema: CompiledSchema) -> dict[str, Labelled]:
    """`rows` each have a name. All bad ones are named in one error."""
    good, faults = {}, []
    for name, row in rows:
        try:
            if isinstance(row, ConfigError):
                raise row
            if not (example := labelled(name, row, schema)).text.strip():
                raise ConfigError(f"{name} has no text.")
            good[name] = example
        except ConfigError as error:
            faults.append(str(error))
    if faults:
        more = [f"And {len(faults) - NAMED_FAULTS:,} more."] * (len(faults) > NAMED_FAULTS)
        heading = f"{len(faults):,} of {len(faults) + len(good):,} labelled rows are bad:"
        raise ConfigError("\n".join([heading, *faults[:NAMED_FAULTS], *more]))
    if not good:
        raise ConfigError("There are no labelled rows.")
    return good
