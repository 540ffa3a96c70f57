"""What goes into the engine and what comes out."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeAlias

from typedraft.decoding.errors import TypedraftError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.prompt import Prompt
from typedraft.decoding.sampler import TokenLogprob, TokenScore
from typedraft.grammars.recipe import Recipe

FinishReason: TypeAlias = Literal["stop", "length", "closed", "tool_calls", "error"]

request_ids = itertools.count()


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Prompt
    params: SamplingParams
    noise_key: bytes = b""
    grammar: Recipe | None = None
    top_logprobs: int | None = None
    seconds_left: float | None = None
    stream: bool = False
    starts_text: bool = True
    """Whether the output begins a text of its own, and does not continue the prompt's."""
    weighs_masks: bool = False
    """Whether to fill `Output.kept`."""
    is_follow_up: bool = False
    """Whether it is a question of the SDK's own, and no prompt of the caller's."""
    continuations: list[list[int]] | None = None
    """If set, nothing is sampled, and each of these is scored as what follows the prompt."""

    def aged(self, since: float) -> "Request":
        """With less time left, after waiting since that `time.monotonic()`."""
        if self.seconds_left is None:
            return self
        return replace(self, seconds_left=self.seconds_left - (time.monotonic() - since))


@dataclass
class Usage:
    """What a request cost, in tokens, steps and seconds."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    output_tokens: int = 0
    forced_tokens: int = 0
    """Output tokens that the grammar dictated."""
    drafted_tokens: int = 0
    """Guesses that were sent to the model."""
    accepted_tokens: int = 0
    """Guesses that were right."""
    steps: int = 0
    """Forward passes that the request took part in."""
    queue_seconds: float = 0.0
    first_token_seconds: float = 0.0
    """From arrival to the first sampled token."""
    total_seconds: float = 0.0


def total_usage(earlier: Usage, later: Usage) -> Usage:
    sums = {f.name: getattr(earlier, f.name) + getattr(later, f.name) for f in fields(Usage)}
    sums["first_token_seconds"] = earlier.first_token_seconds or later.first_token_seconds
    return Usage(**sums)


@dataclass
class Output:
    """A finished request."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason = "stop"
    whole: bool = False
    """Whether the grammar or an end token ended it, and not a limit or a stop string."""
    looped: bool = False
    """Whether it was cut for repeating itself."""
    error: TypedraftError | None = None
    usage: Usage = field(default_factory=Usage)
    kept: dict[int, float] = field(default_factory=dict)
    """For tokens amid figures, by index: the log of the share of the model's probability that the
    mask left."""
    scores: list[list[TokenScore]] = field(default_factory=list)
    """For each of the request's continuations, of each of its tokens."""


@dataclass(frozen=True)
class Update:
    request: int
    delta: str
    """Text since the last update. Only a streaming request gets any before its end."""
    output: Output | None = None
    logprobs: tuple[TokenLogprob, ...] = ()
    """Of a streaming request's tokens since the last update."""

    @classmethod
    def failure(cls, request: int, error: TypedraftError) -> "Update":
        return cls(request, "", Output(finish_reason="error", error=error))


@dataclass(frozen=True)
class Acceptance:
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Stats:
    """An engine's queue and KV cache now, and its counters since it was loaded."""

    running: int
    waiting: int
    free_blocks: int
    total_blocks: int
    cached_blocks: int
    """Free blocks that still hold a reusable prefix."""
    kv_cache_bytes: int
    """The part of the pool that has been touched, and so is resident."""
    preemptions: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    forced_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    """The token counts are of finished requests."""
    acceptance_by_proposer: dict[str, Acceptance]
    acceptance_by_position: list[Acceptance]
    kernels: str
    """The instruction set of the native kernels, or "torch" or "triton"."""
    transferred_tokens: int = 0
    """With `disaggregated_prefill`, the prompt tokens that the other process has computed."""
    failed_transfers: int = 0
    """With `disaggregated_prefill`, the prompts that had to be computed here after all."""
    seconds_spent_by_proposer: dict[str, float] = field(default_factory=dict)
    """On guessing, and on checking the guesses that were wrong."""
    seconds_saved_by_proposer: dict[str, float] = field(default_factory=dict)
    """An estimate: the share of a step that each right guess has made needless."""
    idle_steps_by_proposer: dict[str, int] = field(default_factory=dict)
    """For a draft model, a head or your own proposer, the steps in which it would not have paid."""

    def __str__(self) -> str:
        lines = [
            f"{self.output_tokens:,} output tokens in {self.steps:,} steps on {self.kernels}: "
            f"{self.output_tokens / max(self.steps, 1):.2f} tokens a step",
            f"  {self.forced_tokens:,} were dictated by a grammar, and "
            f"{self.accepted_tokens:,} were right guesses",
            f"  {self.cached_tokens:,} of {self.prompt_tokens:,} prompt tokens came from the cache",
        ]
        proposers = sorted({*self.acceptance_by_proposer, *self.idle_steps_by_proposer})
        return "\n".join([*lines, *(f"  {name}: {self._record_of(name)}" for name in proposers)])

    def _record_of(self, name: str) -> str:
        record = "no guesses"
        if counts := self.acceptance_by_proposer.get(name):
            gain = self.seconds_saved_by_proposer.get(name, 0)
            gain -= self.seconds_spent_by_proposer.get(name, 0)
            record = (
                f"{counts.drafted:,} guesses, {counts.accepted / counts.drafted:.0%} right, "
                f"{abs(gain):.2f} s {'saved' if gain >= 0 else 'lost'}"
            )
        if idle := self.idle_steps_by_proposer.get(name):
            record += f"; idle in {idle:,} of the steps, because it does not pay there"
        return record

    @classmethod
    def total(cls, each: "list[Stats]") -> "Stats":
        """The sum over several engines."""

        def added(parts: Iterable[Acceptance | None]) -> Acceptance:
            found = [part for part in parts if part]
            return Acceptance(sum(p.drafted for p in found), sum(p.accepted for p in found))

        counters = [field.name for field in fields(cls) if field.type is int]
        sums: dict[str, Any] = {name: sum(getattr(s, name) for s in each) for name in counters}
        for name in (
            "seconds_spent_by_proposer",
            "seconds_saved_by_proposer",
            "idle_steps_by_proposer",
        ):
            parts = [getattr(stats, name) for stats in each]
            sums[name] = {key: sum(x.get(key, 0) for x in parts) for own in parts for key in own}
        proposers = sorted({name for stats in each for name in stats.acceptance_by_proposer})
        positions = itertools.zip_longest(*(stats.acceptance_by_position for stats in each))
        return cls(
            acceptance_by_proposer={
                name: added(stats.acceptance_by_proposer.get(name) for stats in each)
                for name in proposers
            },
            acceptance_by_position=[*map(added, positions)],
            kernels=", ".join(sorted({stats.kernels for stats in each})),
            **sums,
        )
