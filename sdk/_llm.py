"""`LLM`: a model, and all the ways to ask it. Each verb makes a plan, and runs it."""

import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, Unpack

from typedraft import _signatures as signatures
from typedraft._calls.collect import collect, collect_async, values_of
from typedraft._calls.dispatch import Dispatcher, run_all, run_all_async
from typedraft._calls.options import read_options
from typedraft._calls.plan import Plan, make_plan
from typedraft._calls.prompts.messages import Prompt, as_batch
from typedraft._calls.result import Partial, Result
from typedraft._calls.scoring import ScoreOptions, reply_scorer, totals
from typedraft._calls.stream import PartialReader
from typedraft._documents.document import Document
from typedraft._engine_options import EngineOptions, default_model, engine_config, read_config
from typedraft._extraction.extractor import Extractor
from typedraft._jobs.job import Job
from typedraft._jobs.rows import plan_rows, run_bulk
from typedraft._schemas.constraint import Constraint, compile_schema
from typedraft._signatures import Params, TypedAs
from typedraft._stored import default_model_of
from typedraft.decoding.errors import ConfigError
from typedraft.engine.handle import Engine, Loop
from typedraft.engine.request import Stats
from typedraft.grammars.budget import in_thread
from typedraft.grammars.schema.render import Layout


class LLM:
    """A model from the hub or a folder. Any number of threads and event loops may share one."""

    _options_if_unnamed: EngineOptions | None = None

    def __init__(
        self, model: str | os.PathLike[str] | None = None, **options: Unpack[EngineOptions]
    ) -> None:
        config = engine_config(model, options)
        self._options_if_unnamed = options if model is None else None

        from typedraft.engine.runtime.start import start_engine  # imports torch

        self._attach(start_engine(config))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Unpack[EngineOptions]) -> Self:
        """Opens the model and options in a file that `typedraft tune` wrote."""
        model, options = read_config(path)
        return cls(model, **{**options, **overrides})

    @property
    def name(self) -> str:
        """The model's name on the hub, or its path."""
        return self._engine.info.name

    @TypedAs[signatures.Generate]()
    def generate(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Any:
        """A validated value of `schema`, or text without one. A list of them for a batch."""
        return values_of(collect(self._plan_values(sampling_params, schema, options), prompt))

    @TypedAs[signatures.Complete]()
    def complete(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Any:
        """Like `generate`, but gives a `Result`, which holds a prompt's failure as `error`."""
        return collect(self._plan_results(sampling_params, schema, options), prompt)

    @TypedAs[signatures.Extract]()
    def extract(
        self, text: Any, sampling_params: Params = None, *, schema: Any, **options: Any
    ) -> Any:
        """The `Result` of `schema` that a text of any length holds. A list of them for a batch.

        A text may also be a `Path` or a `Document`. Unlike `complete`, it words the prompt, learns
        from any number of `examples`, and corrects the output.
        """
        extractor = Extractor(self._engine, read_options(sampling_params, options), schema)
        if isinstance(text, os.PathLike | Document):
            return run_all(extractor.plan, [extractor.extract(text)])[0]
        return collect(extractor.plan, text, extractor.samples)

    @TypedAs[signatures.ExtractEach]()
    def extract_each(
        self,
        pairs: Any,
        sampling_params: Params = None,
        *,
        schema: Any,
        checkpoint: str | os.PathLike[str] | None = None,
        precision: float | None = None,
        labels: Any = None,
        escalate_to: "LLM | None" = None,
        **options: Any,
    ) -> Generator[tuple[Any, Result[Any]], None, None]:
        """`extract` as a job: it yields (key, result) for each (key, text or path), as `map` does.

        With a `precision`, each result is `accepted` or not, by a threshold that is chosen on
        `labels` or on the rows that an adapter kept back. Unsure rows go to `escalate_to`.
        """
        if not isinstance(escalate_to, LLM | None):
            raise ConfigError(f"escalate_to is an LLM, not {escalate_to!r:.100}.")
        settings, larger = (
            read_options(sampling_params, options),
            engine_of(escalate_to) if escalate_to else None,
        )
        with self._for_job(checkpoint) as llm:
            job = Job(
                engine_of(llm), settings, schema, precision=precision, labels=labels, larger=larger
            )
            yield from job.run_with(pairs, checkpoint)

    @TypedAs[signatures.Stream]()
    def stream(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Generator[Partial[Any], None, None]:
        """Yields the output as it grows. If it fails, the error follows the last piece."""
        plan = self._plan_stream(prompt, sampling_params, schema, options)
        reader = PartialReader(plan, prompt)
        with contextlib.closing(Dispatcher(plan, [prompt]).run()) as events:
            for event in events:
                yield from _then_its_error(reader.read(event.item))

    @TypedAs[signatures.Map]()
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
        settings = read_options(sampling_params, options)
        with self._for_job(checkpoint) as llm:
            yield from run_bulk(plan_rows(engine_of(llm), settings, schema), pairs, checkpoint)

    def score(
        self, prompt: Prompt, continuations: Iterable[str], **options: Unpack[ScoreOptions]
    ) -> list[float]:
        """The log probability of each text as the start of the reply, or with `raw=True`, as what
        follows the prompt. The prompt is computed once for all of them."""
        return totals(reply_scorer(self._engine, prompt, continuations, options).run())

    async def ascore(
        self, prompt: Prompt, continuations: Iterable[str], **options: Unpack[ScoreOptions]
    ) -> list[float]:
        """`score`, without blocking the event loop."""
        scorer = await in_thread(reply_scorer, self._engine, prompt, continuations, options)
        return totals(await scorer.run_async())

    @TypedAs[signatures.AsyncGenerate]()
    async def agenerate(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Any:
        """`generate`, without blocking the event loop. Cancelling it ends its requests."""
        plan = await in_thread(self._plan_values, sampling_params, schema, options)
        return values_of(await collect_async(plan, prompt))

    @TypedAs[signatures.AsyncComplete]()
    async def acomplete(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> Any:
        """`complete`, without blocking the event loop."""
        plan = await in_thread(self._plan_results, sampling_params, schema, options)
        return await collect_async(plan, prompt)

    @TypedAs[signatures.AsyncExtract]()
    async def aextract(
        self, text: Any, sampling_params: Params = None, *, schema: Any, **options: Any
    ) -> Any:
        """`extract`, without blocking the event loop."""
        settings = read_options(sampling_params, options)
        extractor = await in_thread(Extractor, self._engine, settings, schema)
        if isinstance(text, os.PathLike | Document):
            return (await run_all_async(extractor.plan, [extractor.extract(text)]))[0]
        return await collect_async(extractor.plan, text, extractor.samples)

    @TypedAs[signatures.AsyncStream]()
    async def astream(
        self, prompt: Any, sampling_params: Params = None, *, schema: Any = None, **options: Any
    ) -> AsyncGenerator[Partial[Any], None]:
        """`stream`, without blocking the event loop."""
        plan = await in_thread(self._plan_stream, prompt, sampling_params, schema, options)
        reader = PartialReader(plan, prompt)
        async with contextlib.aclosing(Dispatcher(plan, [prompt]).run_async()) as events:
            async for event in events:
                for piece in _then_its_error(reader.read(event.item)):
                    yield piece

    @TypedAs[signatures.Compile]()
    def compile(self, schema: Any, *, layout: Layout | None = None) -> Constraint[Any]:
        """Says how `schema` will be enforced, or raises `SchemaError`."""
        return Constraint(compile_schema(self._engine.compiler, schema, layout))

    def stats(self) -> Stats:
        """The queue, the KV cache, and the counters since the model was loaded."""
        return self._engine.loop.stats()

    def close(self) -> None:
        """Frees the model. Requests in flight end with `EngineClosedError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _attach(self, engine: Engine) -> None:
        """Ends the constructor, also of the subclasses whose engine is not a local one."""
        self._engine = engine
        self._close = weakref.finalize(self, _close_unless_forked, engine.loop, os.getpid())

    def _for_job(
        self, checkpoint: str | os.PathLike[str] | None
    ) -> "contextlib.AbstractContextManager[LLM]":
        """Where no model is named, a job goes on with the default that it began on."""
        if checkpoint is not None and (options := self._options_if_unnamed) is not None:
            model = default_model(options, default_model_of(Path(checkpoint)))
            if model != default_model(options):
                return LLM(model, **options)
        return contextlib.nullcontext(self)

    def _plan_values(self, params: Params, schema: Any, options: Mapping[str, Any]) -> Plan:
        settings = read_options(params, options)
        settings.check_one_value("generate")
        return make_plan(self._engine, settings, schema, with_confidence=False)

    def _plan_results(self, params: Params, schema: Any, options: Mapping[str, Any]) -> Plan:
        return make_plan(self._engine, read_options(params, options), schema)

    def _plan_stream(
        self, prompt: Any, params: Params, schema: Any, options: Mapping[str, Any]
    ) -> Plan:
        settings = read_options(params, options)
        settings.check_one_sample("stream")
        if as_batch(prompt) is not None:
            raise ConfigError("stream takes one prompt. For a batch, use generate or complete.")
        return make_plan(self._engine, settings, schema, stream=True)


def engine_of(llm: LLM) -> Engine:
    """For the parts of typedraft that make plans of their own."""
    return llm._engine  # noqa: SLF001 (the one way in from the public view)


def _then_its_error(piece: Partial[Any] | None) -> Iterator[Partial[Any]]:
    if piece:
        yield piece
        if piece.result and piece.result.error:
            raise piece.result.error


def _close_unless_forked(loop: Loop, process: int) -> None:
    if os.getpid() == process:
        loop.close()
