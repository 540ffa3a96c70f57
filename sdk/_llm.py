"""`LLM`: a model, and all the ways to ask it."""

# A str is also an iterable of prompts. The overloads take it for one prompt, as the code does.
# mypy: disable-error-code="overload-overlap"

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from typedraft._call import Call
from typedraft._constraint import Constraint, compile_constraint
from typedraft._job import Task
from typedraft._options import Options, Prompt, read_options
from typedraft._prompts import as_batch
from typedraft._result import Partial, Result
from typedraft._stream import Pieces
from typedraft.decoding.checks import check_names
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.params import SamplingParams
from typedraft.draft_models.config import SpeculativeConfig
from typedraft.engine.config import EngineConfig
from typedraft.engine.request import Stats
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.schema.render import Layout
from typedraft.grammars.specs import Choice, Grammar, Regex

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

T = TypeVar("T", default=str)
Schema: TypeAlias = type[T] | TypeForm[T] | Constraint[T] | Regex | Choice | Grammar | None
"""The schemas whose value has a known type. Any other gives `Any`."""
Params: TypeAlias = SamplingParams | None


class EngineOptions(TypedDict, total=False):
    revision: str | None
    dtype: Literal["auto", "bfloat16", "float16", "float32"]
    quantization: Literal["int8"] | None
    device: str
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    kv_cache_memory_bytes: int | None
    gpu_memory_utilization: float
    enable_prefix_caching: bool
    scheduling_policy: Literal["fcfs", "priority"]
    grammar_backend: Literal["auto", "llguidance", "xgrammar", "outlines"]
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    speculative_config: SpeculativeConfig | Mapping[str, Any] | None


def default_model() -> str:
    return os.environ.get("TYPEDRAFT_MODEL") or DEFAULT_MODEL


class LLM:
    """A model from the hub or a folder. Any number of threads and event loops may share one."""

    def __init__(
        self, model: str | os.PathLike[str] | None = None, **options: Unpack[EngineOptions]
    ) -> None:
        check_names("option", options, EngineOptions.__annotations__)
        given: dict[str, Any] = dict(options)
        given["speculative_config"] = SpeculativeConfig._of(options.get("speculative_config"))
        config = EngineConfig(model=default_model() if model is None else model, **given)

        from typedraft.engine.build import build_engine  # imports torch

        self._engine = build_engine(config)
        self._compiler = Compiler(self._engine.tokenizer.vocabulary, config.grammar_backend)
        self._window = 2 * config.max_num_seqs
        self._close = weakref.finalize(self, self._engine.loop.close)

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
        call = self._call("generate", prompt, sampling_params, schema, options)
        for _ in call.run():
            pass
        return _values(call)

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
        call = self._call("complete", prompt, sampling_params, schema, options)
        for _ in call.run():
            pass
        return _results(call)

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
        call = self._call("stream", prompt, sampling_params, schema, options)
        pieces = Pieces(call)
        with contextlib.closing(call.run()) as updates:
            yield from filter(None, map(pieces.next, updates))
        yield pieces.last()
        _values(call)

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
        return _values(await self._run("generate", prompt, sampling_params, schema, options))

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
        return _results(await self._run("complete", prompt, sampling_params, schema, options))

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
        call = await asyncio.to_thread(
            self._call, "stream", prompt, sampling_params, schema, options
        )
        pieces = Pieces(call)
        async with contextlib.aclosing(call.run_async()) as updates:
            async for update in updates:
                if piece := pieces.next(update):
                    yield piece
        yield pieces.last()
        _values(call)

    @overload
    def compile(self, schema: Schema[T], *, layout: Layout | None = None) -> Constraint[T]: ...
    @overload
    def compile(self, schema: object, *, layout: Layout | None = None) -> Constraint[Any]: ...
    def compile(self, schema: Any, *, layout: Layout | None = None) -> Constraint[Any]:
        """Says how `schema` will be enforced, or raises `SchemaError`."""
        return compile_constraint(self._compiler, schema, layout)

    def stats(self) -> Stats:
        return self._engine.loop.stats()

    def close(self) -> None:
        """Frees the model. Requests in flight end with `EngineClosedError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(
        self, verb: str, prompt: Any, params: Params, schema: Any, options: Mapping[str, Any]
    ) -> Call:
        self._engine.loop.check_open()
        settings, batch = read_options(params, options), as_batch(prompt)
        if settings.params.n > 1 and verb != "complete":
            raise ConfigError(f"{verb} gives one sample. For n above 1, use complete(...).samples.")
        if batch is not None and verb == "stream":
            raise ConfigError("stream takes one prompt. For a batch, use generate or complete.")
        constraint = None if schema is None else self.compile(schema, layout=settings.layout)
        task = Task(self._engine, settings, constraint, verb == "stream", verb != "generate")
        return Call(
            task, [prompt] if batch is None else batch, self._window, is_batch=batch is not None
        )

    async def _run(self, *arguments: Any) -> Call:
        call = await asyncio.to_thread(self._call, *arguments)
        async for _ in call.run_async():
            pass
        return call


def _results(call: Call) -> Any:
    return call.results() if call.is_batch else call.results()[0]


def _values(call: Call) -> Any:
    results = call.results()
    if not call.is_batch:
        return results[0].value
    if not (failures := [(index, r.error) for index, r in enumerate(results) if r.error]):
        return [result.value for result in results]
    index, first = failures[0]
    error = type(first)(
        f"{len(failures)} of {len(results)} prompts failed; this error's `results` has them all. "
        f"At index {index}: {first}"
    )
    error.text, error.results = first.text, results
    raise error from first
