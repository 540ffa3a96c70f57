"""What the host can do beside a fast card: the real step loop, over a card that is simulated."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from typedraft._interface.calls import make_plan, read_options
from typedraft.bench.workload import Case
from typedraft.decoding import bitmask
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.sampler import TokenLogprob
from typedraft.decoding.spans import Drawn, Row, Span, Verdict, verify
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.speculator import Speculator
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.config import EngineConfig
from typedraft.engine.core.block_pool import BlockPool
from typedraft.engine.core.loop import EngineLoop
from typedraft.engine.core.scheduler import Scheduler
from typedraft.engine.core.step import EngineCore, open_sequence
from typedraft.engine.handle import Engine, EngineInfo
from typedraft.engine.request import Request
from typedraft.engine.runtime.loading import ModelLoader
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.verbatim import Passage

WARM_UP_SHARE = 0.4
"""Of the timed seconds, that come before them."""


class Replay:
    """Takes `step_seconds` for a step, and writes each request's expected output as far as its
    masks allow. Its own work is done within that time, as a card's would be."""

    def __init__(self, vocabulary: Vocabulary, step_seconds: float) -> None:
        self._vocabulary, self._step_seconds = vocabulary, step_seconds
        self.answers: dict[int | None, bytes] = {}
        self.waited_seconds = 0.0
        self._next: dict[bytes, list[int]] = {}

    def execute(self, spans: list[Span], meanwhile: Callable[[], None]) -> list[Verdict]:
        started = time.perf_counter()
        verdicts = [verify(span, [*self._all_rows(span)]) for span in spans]
        replayed = time.perf_counter()
        meanwhile()
        overlapped = time.perf_counter() - replayed
        while time.perf_counter() < started + self._step_seconds:
            pass  # as a wait for a card does
        self.waited_seconds += time.perf_counter() - started - overlapped
        return verdicts

    def close(self) -> None:
        pass

    def _all_rows(self, span: Span) -> Iterator[Drawn]:
        for path in (span, *map(span.through, span.leaves)):
            yield from self._rows(path)

    def _rows(self, span: Span) -> Iterator[Drawn]:
        """After a wrong guess it has no opinion, where a model's would help the next draft."""
        rest, position, is_right = self.answers[span.request], span.sampler.prompt_length, True
        for row in span.rows:
            written = self._vocabulary.decode(span.tokens[position : row.position])
            is_right = is_right and rest.startswith(written)
            rest, position = rest[len(written) :], row.position
            token = self._token(rest, row) if is_right else -1
            if token < 0 and row.position == span.committed:  # it has left the expected output
                token = bitmask.to_ids(row.allowed)[0]
            yield Drawn(TokenLogprob(token, 0.0), token)
            is_right = is_right and row.position < span.end and token == span.tokens[row.position]

    def _token(self, rest: bytes, row: Row) -> int:
        vocabulary, start = self._vocabulary, rest[:32]
        if start not in self._next:
            shorter = (vocabulary.ids.get(start[:n]) for n in range(len(start), 0, -1))
            usual = vocabulary.encode(start)[:1] if start else sorted(vocabulary.end_ids)
            self._next[start] = usual + [token for token in shorter if token is not None]
        allowed = (token for token in self._next[start] if bitmask.allows(row.allowed, token))
        return next(allowed, None) or bitmask.to_ids(row.allowed)[0]


def measure_host(
    config: EngineConfig, cases: Sequence[Case], concurrency: int, step_ms: float, seconds: float
) -> dict[str, Any]:
    if config.speculative_config.model or config.ranks * config.data_parallel_size > 1:
        raise ConfigError("bench host simulates one card, with no draft model.")
    config = config.for_a_card()
    source = ModelLoader.of(config)
    tokenizer, context = Tokenizer(source.files, source.spec.vocab_size), source.spec.context
    vocabulary, size = tokenizer.vocabulary, config.block_size
    compiler, card = Compiler(vocabulary, config.grammar_backend), Replay(vocabulary, step_ms / 1e3)

    def new_core(blocks: int) -> EngineCore:
        pool = BlockPool(blocks, size, caching=config.enable_prefix_caching, idle_limit=None)
        scheduler = Scheduler[Any](pool, config.sequence_budget, config.token_budget)
        speculator = Speculator(
            config.speculative_config,
            vocabulary,
            source.spec.attention_parity,
            on_card=True,
            leaves=source.spec.only_attends,
        )
        return EngineCore(scheduler, speculator, card, vocabulary, context)

    idle = EngineLoop(new_core(1), {None: compiler}, 1.0)
    try:
        engine = Engine(idle, tokenizer, compiler, EngineInfo("", context, context, concurrency))
        requests = [_prepared(engine, case) for case in cases]
    finally:
        idle.close()
    longest = max(len(request.prompt) + (request.params.max_tokens or 0) for request, _ in requests)
    core = new_core((concurrency + len(requests)) * (longest // size + 1))
    arrivals, running = enumerate(itertools.cycle(requests)), 0

    def run(seconds: float) -> tuple[int, int, float]:
        """The output tokens and steps of the requests that end, and the time that it took."""
        nonlocal running
        started, tokens, steps = time.perf_counter(), 0, 0
        while time.perf_counter() - started < seconds or not tokens:
            for number, (request, answer) in itertools.islice(arrivals, concurrency - running):
                card.answers[number], running = answer, running + 1
                matcher = request.grammar.matcher(compiler) if request.grammar else None
                core.add(open_sequence(replace(request, id=number), matcher, vocabulary, context))
            core.step()
            for update in core.take_updates():
                assert update.output
                if update.output.error:
                    raise update.output.error
                del card.answers[update.request]
                usage, running = update.output.usage, running - 1
                tokens, steps = tokens + usage.output_tokens, steps + usage.steps
        return tokens, steps, time.perf_counter() - started

    run(WARM_UP_SHARE * seconds)
    card.waited_seconds = 0.0
    tokens, steps, taken = run(seconds)
    core.close()
    return {
        "simulated_step_ms": step_ms,
        "concurrency": concurrency,
        "tokens_per_second": round(tokens / taken, 1),
        "tokens_per_step": round(tokens / max(steps, 1), 2),
        "host_microseconds_per_token": round(1e6 * (taken - card.waited_seconds) / tokens, 1),
    }


def _prepared(engine: Engine, case: Case) -> tuple[Request, bytes]:
    """Tokenizing is not timed, since a server does it in another process."""
    if case.expected is None or case.request.get("tools"):
        raise ConfigError('bench host replays outputs, so each row needs "expected", and no tools.')
    is_text = case.schema is None and isinstance(case.expected, str)
    answer = (case.expected if is_text else dumps(case.expected)).encode()
    limit = case.request.get("max_tokens") or len(answer) + 1
    settings = read_options(None, {"describe_schema": False, "max_tokens": limit})
    plan, messages = make_plan(engine, settings, case.schema), case.request["messages"]
    prompt = plan.prompts.encode(messages, [], may_call=False)
    recipe = plan.recipe(prompt, Passage(plan.prompts.text_of(messages)))
    return Request(0, plan.prompt(prompt), settings.params, grammar=recipe), answer
