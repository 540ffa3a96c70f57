"""Writes sdk/_signatures.py: the overloads of `LLM`'s methods, which differ only in a few types."""

from collections.abc import Iterator
from itertools import product

HEAD = '''"""What a type checker knows of `LLM`'s methods. Nothing here matters when the code runs.

tools/signatures.py writes this file. Change that, and run `make docs`.
"""

# A str is also an iterable of prompts. The overloads take it for one prompt, as the code does.
# mypy: disable-error-code="overload-overlap"

import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from typing import Any, Generic, Protocol, TypeAlias, Unpack, cast, overload

from pydantic import TypeAdapter
from typing_extensions import TypeForm, TypeVar

from typedraft._calls.options import Options
from typedraft._calls.prompts.messages import Prompt
from typedraft._calls.result import Partial, Result
from typedraft._documents.document import Document
from typedraft._schemas.constraint import Constraint
from typedraft.decoding.params import SamplingParams
from typedraft.engine.request import Stats
from typedraft.grammars.schema.render import Layout
from typedraft.grammars.specs import Choice, Grammar, Regex

K = TypeVar("K", bound=str | int)
T = TypeVar("T", default=str)
Signature = TypeVar("Signature")
Schema: TypeAlias = type[T] | TypeAdapter[T] | Constraint[T] | Regex | Choice | Grammar | None
"""With any `TypeForm`, the schemas whose value has a known type. Any other gives `Any`."""
Params: TypeAlias = SamplingParams | None
Pairs: TypeAlias = Iterable[tuple[K, Prompt]] | Mapping[K, Prompt]
Text: TypeAlias = str | os.PathLike[str] | Document
Texts: TypeAlias = Iterable[tuple[K, Text]] | Mapping[K, Text]


class AnyLLM(Protocol):
    """Stands for `LLM`, which imports this file."""

    def stats(self) -> Stats: ...


class TypedAs(Generic[Signature]):
    """`@TypedAs[Generate]()` leaves a function as it is, and gives it those overloads."""

    def __call__(self, function: Callable[..., Any]) -> Signature:
        return cast(Signature, function)'''

# mypy would read a TypeForm inside a union as a value, so it has an overload of its own.
SCHEMAS = [("TypeForm[T]", "T"), ("Schema[T]{default}", "T"), ("object", "Any")]
PROMPTS = [("prompt: Prompt", "{}"), ("prompt: Iterable[Prompt]", "list[{}]")]
TEXTS = [("text: Text", "{}"), ("text: Iterable[Text]", "list[{}]")]
VERBS = {
    "Generate": (PROMPTS, "{}"),
    "AsyncGenerate": (PROMPTS, "{}"),
    "Complete": (PROMPTS, "Result[{}]"),
    "AsyncComplete": (PROMPTS, "Result[{}]"),
    "Extract": (TEXTS, "Result[{}]"),
    "AsyncExtract": (TEXTS, "Result[{}]"),
    "Stream": (PROMPTS[:1], "Generator[Partial[{}], None, None]"),
    "AsyncStream": (PROMPTS[:1], "AsyncGenerator[Partial[{}], None]"),
    "Map": ([("pairs: Pairs[K]", "{}")], "Generator[tuple[K, Result[{}]], None, None]"),
    "ExtractEach": ([("pairs: Texts[K]", "{}")], "Generator[tuple[K, Result[{}]], None, None]"),
}
"""Each with its first parameters, and what it returns for one of them."""


def overload(parameters: list[str], returns: str, *, is_async: bool = False) -> str:
    lines = "".join(f"        {each},\n" for each in ["self", *parameters])
    keyword = "async def" if is_async else "def"
    return f"    @overload\n    {keyword} __call__(\n{lines}    ) -> {returns}: ..."


def overloads_of(verb: str) -> Iterator[str]:
    firsts, result = VERBS[verb]
    default = "" if "Extract" in verb else " = None"
    own = ["checkpoint: str | os.PathLike[str] | None = None"] * (verb in ("Map", "ExtractEach"))
    if verb == "ExtractEach":
        own += ["precision: float | None = None", "labels: Iterable[tuple[str, Any]] | None = None"]
        own += ["escalate_to: AnyLLM | None = None"]
    for (first, wrapper), (schema, value) in product(firsts, SCHEMAS):
        given = f"schema: {schema.format(default=default)}"
        yield overload(
            [
                first,
                "sampling_params: Params = None",
                "*",
                given,
                *own,
                "**options: Unpack[Options]",
            ],
            wrapper.format(result.format(value)),
            is_async=verb.startswith("Async") and verb != "AsyncStream",
        )


def main() -> None:
    classes = {verb: [*overloads_of(verb)] for verb in VERBS}
    classes["Compile"] = [
        overload(
            [f"schema: {schema.format(default='')}", "*", "layout: Layout | None = None"],
            f"Constraint[{value}]",
        )
        for schema, value in SCHEMAS
    ]
    bodies = ("\n".join([f"class {name}(Protocol):", *each]) for name, each in classes.items())
    print("\n\n\n".join([HEAD, *bodies]))


if __name__ == "__main__":
    main()
