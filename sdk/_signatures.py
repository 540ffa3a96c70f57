"""What a type checker knows of `LLM`'s methods. Nothing here matters when the code runs.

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
        return cast(Signature, function)


class Generate(Protocol):
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> T: ...
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> T: ...
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Any: ...
    @overload
    def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> list[T]: ...
    @overload
    def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> list[T]: ...
    @overload
    def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Any]: ...


class AsyncGenerate(Protocol):
    @overload
    async def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> T: ...
    @overload
    async def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> T: ...
    @overload
    async def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Any: ...
    @overload
    async def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> list[T]: ...
    @overload
    async def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> list[T]: ...
    @overload
    async def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Any]: ...


class Complete(Protocol):
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Result[Any]: ...
    @overload
    def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Result[Any]]: ...


class AsyncComplete(Protocol):
    @overload
    async def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    async def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    async def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Result[Any]: ...
    @overload
    async def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    async def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    async def __call__(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Result[Any]]: ...


class Extract(Protocol):
    @overload
    def __call__(
        self,
        text: Text,
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    def __call__(
        self,
        text: Text,
        sampling_params: Params = None,
        *,
        schema: Schema[T],
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    def __call__(
        self,
        text: Text,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Result[Any]: ...
    @overload
    def __call__(
        self,
        text: Iterable[Text],
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    def __call__(
        self,
        text: Iterable[Text],
        sampling_params: Params = None,
        *,
        schema: Schema[T],
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    def __call__(
        self,
        text: Iterable[Text],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Result[Any]]: ...


class AsyncExtract(Protocol):
    @overload
    async def __call__(
        self,
        text: Text,
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    async def __call__(
        self,
        text: Text,
        sampling_params: Params = None,
        *,
        schema: Schema[T],
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    async def __call__(
        self,
        text: Text,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Result[Any]: ...
    @overload
    async def __call__(
        self,
        text: Iterable[Text],
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    async def __call__(
        self,
        text: Iterable[Text],
        sampling_params: Params = None,
        *,
        schema: Schema[T],
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    async def __call__(
        self,
        text: Iterable[Text],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Result[Any]]: ...


class Stream(Protocol):
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> Generator[Partial[T], None, None]: ...
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> Generator[Partial[T], None, None]: ...
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Generator[Partial[Any], None, None]: ...


class AsyncStream(Protocol):
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        **options: Unpack[Options],
    ) -> AsyncGenerator[Partial[T], None]: ...
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Partial[T], None]: ...
    @overload
    def __call__(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Partial[Any], None]: ...


class Map(Protocol):
    @overload
    def __call__(
        self,
        pairs: Pairs[K],
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> Generator[tuple[K, Result[T]], None, None]: ...
    @overload
    def __call__(
        self,
        pairs: Pairs[K],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> Generator[tuple[K, Result[T]], None, None]: ...
    @overload
    def __call__(
        self,
        pairs: Pairs[K],
        sampling_params: Params = None,
        *,
        schema: object,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> Generator[tuple[K, Result[Any]], None, None]: ...


class ExtractEach(Protocol):
    @overload
    def __call__(
        self,
        pairs: Texts[K],
        sampling_params: Params = None,
        *,
        schema: TypeForm[T],
        checkpoint: str | os.PathLike[str] | None = None,
        precision: float | None = None,
        labels: Iterable[tuple[str, Any]] | None = None,
        escalate_to: AnyLLM | None = None,
        **options: Unpack[Options],
    ) -> Generator[tuple[K, Result[T]], None, None]: ...
    @overload
    def __call__(
        self,
        pairs: Texts[K],
        sampling_params: Params = None,
        *,
        schema: Schema[T],
        checkpoint: str | os.PathLike[str] | None = None,
        precision: float | None = None,
        labels: Iterable[tuple[str, Any]] | None = None,
        escalate_to: AnyLLM | None = None,
        **options: Unpack[Options],
    ) -> Generator[tuple[K, Result[T]], None, None]: ...
    @overload
    def __call__(
        self,
        pairs: Texts[K],
        sampling_params: Params = None,
        *,
        schema: object,
        checkpoint: str | os.PathLike[str] | None = None,
        precision: float | None = None,
        labels: Iterable[tuple[str, Any]] | None = None,
        escalate_to: AnyLLM | None = None,
        **options: Unpack[Options],
    ) -> Generator[tuple[K, Result[Any]], None, None]: ...


class Compile(Protocol):
    @overload
    def __call__(
        self,
        schema: TypeForm[T],
        *,
        layout: Layout | None = None,
    ) -> Constraint[T]: ...
    @overload
    def __call__(
        self,
        schema: Schema[T],
        *,
        layout: Layout | None = None,
    ) -> Constraint[T]: ...
    @overload
    def __call__(
        self,
        schema: object,
        *,
        layout: Layout | None = None,
    ) -> Constraint[Any]: ...
