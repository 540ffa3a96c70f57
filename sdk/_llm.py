"""`LLM`: a model, and all the ways to ask it."""

# A str is also an iterable of prompts. The overloads take it for one prompt, as the code does.
# mypy: disable-error-code="overload-overlap"

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from typing import Any, Self, TypeAlias, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from typedraft._bulk.checkpoint import Key
from typedraft._bulk.rows import run_bulk
from typedraft._engine_options import EngineOptions, engine_config, read_config
from typedraft._prompts.messages import as_batch
from typedraft._requests.attempts import Task
from typedraft._requests.collect import Batch
from typedraft._requests.dispatch import Call
from typedraft._requests.options import Options, Prompt, read_options
from typedraft._requests.result import Partial, Result
from typedraft._requests.stream import Pieces
from typedraft._schemas.constraint import Constraint, compile_constraint
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.params import SamplingParams
from typedraft.engine.handle import Engine, Loop
from typedraft.engine.request import Stats
from typedraft.grammars.schema.render import Layout
from typedraft.grammars.specs import Choice, Grammar, Regex

K = TypeVar("K", bound=Key)
T = TypeVar("T", default=str)
Schema: TypeAlias = type[T] | TypeForm[T] | Constraint[T] | Regex | Choice | Grammar | None
"""The schemas whose value has a known type. Any other gives `Any`."""
Params: TypeAlias = SamplingParams | None
Pairs: TypeAlias = Iterable[tuple[K, Prompt]] | Mapping[K, Prompt]


class LLM:
    """A model from the hub or a folder. Any number of threads and event loops may share one."""

    def __init__(
        self, model: str | os.PathLike[str] | None = None, **options: Unpack[EngineOptions]
    ) -> None:
        config = engine_config(model, options)

        from typedraft.engine.start import start_engine  # imports torch

        self._attach(start_engine(config))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Unpack[EngineOptions]) -> Self:
        """Opens the model and options in a file that `typedraft tune` wrote."""
        model, options = read_config(path)
        return cls(model, **{**options, **overrides})

    @classmethod
    def _over(cls, engine: Engine) -> Self:
        llm = cls.__new__(cls)
        llm._attach(engine)
        return llm

    def _attach(self, engine: Engine) -> None:
        self._engine = engine
        self._close = weakref.finalize(self, _close_unless_forked, engine.loop, os.getpid())

    @overload
    def generate(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> T: ...
    @overload
    def generate(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Any: ...
    @overload
    def generate(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> list[T]: ...
    @overload
    def generate(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Any]: ...
    def generate(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Any:
        """A validated value of `schema`, or text without one. A list of them for a batch."""
        return self._batch("generate", prompt, sampling_params, schema, options).run().values()

    @overload
    def complete(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    def complete(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Result[Any]: ...
    @overload
    def complete(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    def complete(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Result[Any]]: ...
    def complete(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Any:
        """Like `generate`, but gives a `Result`, which holds a prompt's failure as `error`."""
        return self._batch("complete", prompt, sampling_params, schema, options).run().results()

    @overload
    def stream(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> Generator[Partial[T], None, None]: ...
    @overload
    def stream(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Generator[Partial[Any], None, None]: ...
    def stream(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Generator[Partial[Any], None, None]:
        """Yields the output as it grows. If it fails, the error follows the last piece."""
        task = self._task("stream", prompt, sampling_params, schema, options)
        pieces = Pieces(task, prompt)
        with contextlib.closing(Call(task, [prompt]).run()) as events:
            for event in events:
                if piece := pieces.next(event.news):
                    yield piece
                    if piece.result and piece.result.error:
                        raise piece.result.error

    @overload
    def map(
        self,
        pairs: Pairs[K],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> Generator[tuple[K, Result[T]], None, None]: ...
    @overload
    def map(
        self,
        pairs: Pairs[K],
        sampling_params: Params = None,
        *,
        schema: object,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> Generator[tuple[K, Result[Any]], None, None]: ...
    def map(
        self,
        pairs: Any,
        sampling_params: Params = None,
        *,
        schema: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Generator[tuple[Any, Result[Any]], None, None]:
        """Yields (key, result) for each (key, prompt) as it finishes, reading `pairs` lazily.

        With a `checkpoint`, each row is saved before it is yielded, and saved rows are skipped.
        """
        task = self._task("map", "", sampling_params, schema, options)
        yield from run_bulk(task, pairs, checkpoint)

    @overload
    async def agenerate(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> T: ...
    @overload
    async def agenerate(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Any: ...
    @overload
    async def agenerate(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> list[T]: ...
    @overload
    async def agenerate(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Any]: ...
    async def agenerate(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Any:
        return (await self._run("generate", prompt, sampling_params, schema, options)).values()

    @overload
    async def acomplete(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> Result[T]: ...
    @overload
    async def acomplete(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> Result[Any]: ...
    @overload
    async def acomplete(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> list[Result[T]]: ...
    @overload
    async def acomplete(
        self,
        prompt: Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> list[Result[Any]]: ...
    async def acomplete(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Any:
        return (await self._run("complete", prompt, sampling_params, schema, options)).results()

    @overload
    def astream(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: Schema[T] = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Partial[T], None]: ...
    @overload
    def astream(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        schema: object,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Partial[Any], None]: ...
    async def astream(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> AsyncGenerator[Partial[Any], None]:
        task = await asyncio.to_thread(
            self._task, "stream", prompt, sampling_params, schema, options
        )
        pieces = Pieces(task, prompt)
        async with contextlib.aclosing(Call(task, [prompt]).run_async()) as events:
            async for event in events:
                if piece := pieces.next(event.news):
                    yield piece
                    if piece.result and piece.result.error:
                        raise piece.result.error

    @overload
    def compile(self, schema: Schema[T], *, layout: Layout | None = None) -> Constraint[T]: ...
    @overload
    def compile(self, schema: object, *, layout: Layout | None = None) -> Constraint[Any]: ...
    def compile(self, schema: Any, *, layout: Layout | None = None) -> Constraint[Any]:
        """Says how `schema` will be enforced, or raises `SchemaError`."""
        return compile_constraint(self._engine.compiler, schema, layout)

    def stats(self) -> Stats:
        return self._engine.loop.stats()

    def close(self) -> None:
        """Frees the model. Requests in flight end with `EngineClosedError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _task(
        self, verb: str, prompt: Any, params: Params, schema: Any, options: Mapping[str, Any]
    ) -> Task:
        settings = read_options(params, options)
        if settings.params.n > 1 and verb != "complete":
            raise ConfigError(f"{verb} gives one sample. For n above 1, use complete(...).samples.")
        if settings.tools and verb in ("generate", "map"):
            raise ConfigError(f"{verb} returns no calls. Use complete(...).tool_calls or an Agent.")
        if verb == "stream" and as_batch(prompt) is not None:
            raise ConfigError("stream takes one prompt. For a batch, use generate or complete.")
        stream, detailed = verb == "stream", verb != "generate"
        return Task(self._engine, settings, schema, stream=stream, detailed=detailed)

    def _batch(self, verb: str, prompt: Any, *arguments: Any) -> Batch:
        return Batch(self._task(verb, prompt, *arguments), prompt)

    async def _run(self, *arguments: Any) -> Batch:
        return await (await asyncio.to_thread(self._batch, *arguments)).run_async()


def _close_unless_forked(loop: Loop, process: int) -> None:
    if os.getpid() == process:
        loop.close()
