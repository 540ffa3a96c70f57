"""Labelled texts, checked against the schema, and written as the model would have to write them."""

from dataclasses import dataclass
from typing import Any

from typedraft._calls.prompts.examples import example_answer
from typedraft._schemas.compiled import CompiledSchema
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.verbatim import Passage, held_to


@dataclass(frozen=True)
class Labelled:
    text: str
    answer: str


def labelled(name: str, example: Any, schema: CompiledSchema) -> Labelled:
    """`name` is how an error refers to it."""
    match example:
        case [str(text), value] | {"text": str(text), "value": value}:
            with held_to(Passage(text)):
                return Labelled(text, example_answer(name, value, schema))
    raise ConfigError(f"{name} is not a (text, value) pair: {example!r:.200}.")
