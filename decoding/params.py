"""The options of one request."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from typedraft.decoding.checks import check_choice, check_int, check_number
from typedraft.decoding.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample and when to stop. Each field is also a keyword of `generate`."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 keeps all tokens."""
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    max_tokens: int | None = None
    """By default, the context that is left."""
    min_tokens: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each token's log probability, and this many of the likeliest tokens."""
    logit_bias: Mapping[int, float] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    priority: int = 0
    """Lower goes first, unless the `scheduling_policy` is "fcfs"."""
    timeout: float | None = None
    """Seconds, queueing and retries included."""
    retries: int = 2
    """How often to ask again after an output fails validation."""
    on_limit: Literal["raise", "close"] = "raise"
    cache_salt: str | None = None
    """Requests share cached prefixes and drafts only if their salts are equal."""
    prediction: str | None = None
    """Text that the output is likely to repeat. It feeds the drafts, and changes no token."""

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_number("top_p", self.top_p, 0, 1, above_low=True)
        check_int("top_k", self.top_k, -1)
        check_number("min_p", self.min_p, 0, 1)
        check_int("seed", self.seed, optional=True)
        check_int("n", self.n, 1)
        check_int("max_tokens", self.max_tokens, 1, optional=True)
        check_int("min_tokens", self.min_tokens, 0)
        check_choice("ignore_eos", self.ignore_eos, [False, True])
        check_int("logprobs", self.logprobs, 0, optional=True)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0, above_low=True)
        check_int("priority", self.priority)
        check_int("retries", self.retries, 0)
        check_choice("on_limit", self.on_limit, ["raise", "close"])
        if self.timeout is not None:
            check_number("timeout", self.timeout, 0, above_low=True)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ConfigError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})."
            )
        for name in ("cache_salt", "prediction"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ConfigError(f"{name} must be a string, not {value!r}.")
        self._copy_collections()

    def _copy_collections(self) -> None:
        """The engine reads these on its own thread, so it must not share the caller's."""
        if self.stop is not None:
            many = isinstance(self.stop, Iterable) and not isinstance(self.stop, str)
            stops = tuple(self.stop) if many else (self.stop,)
            if not all(isinstance(stop, str) and stop for stop in stops):
                raise ConfigError(f"stop must be non-empty strings, not {self.stop!r}.")
            object.__setattr__(self, "stop", stops)
        if self.stop_token_ids is not None:
            if not isinstance(self.stop_token_ids, Iterable):
                raise ConfigError(f"stop_token_ids must be a list, not {self.stop_token_ids!r}.")
            object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
            for token in self.stop_token_ids:
                check_int("Each of stop_token_ids", token, 0)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise ConfigError(f"logit_bias must map token ids to numbers: {self.logit_bias!r}.")
            object.__setattr__(self, "logit_bias", dict(self.logit_bias))
            for token, bias in self.logit_bias.items():
                check_int("Each key of logit_bias", token, 0)
                check_number("Each value of logit_bias", bias, -1e30, 1e30)
