"""The options of one request."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from typedraft.decoding.checks import check_int, check_number
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.options import check_choices, option


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample and when to stop. Each field is also a keyword of `generate`."""

    temperature: float = option(0.0, "0 takes the likeliest token. Higher values take more risks.")
    top_p: float = option(1.0, "Samples from the likeliest tokens that make up this probability.")
    top_k: int = option(0, "Samples from this many of the likeliest tokens. 0 or -1 keeps all.")
    min_p: float = option(0.0, "Drops tokens with less than this share of the best one's chance.")
    seed: int | None = option(None, "Makes sampling repeatable. By default it is random.")
    n: int = option(1, "How many samples to draw. Above 1, only for `complete`.")
    stop: str | Sequence[str] | None = option(None, "Text that ends the output, and is left out.")
    stop_token_ids: Sequence[int] | None = option(None, "Tokens that end the output.")
    max_tokens: int | None = option(
        None,
        "The most output tokens, forced ones included. By default, the context that is left, but "
        "an output that repeats itself exactly for 512 tokens is cut there.",
    )
    min_tokens: int = option(0, "The output does not stop of its own accord before this many.")
    ignore_eos: bool = option(False, "Goes on past the model's end token.")
    logprobs: int | None = option(
        None, "Reports each token's log probability, and this many of the likeliest tokens."
    )
    logit_bias: Mapping[int, float] | None = option(None, "Added to logits, by token id.")
    presence_penalty: float = option(0.0, "Taken from the logit of each token in the output.")
    frequency_penalty: float = option(0.0, "The same, for each time that the token is there.")
    repetition_penalty: float = option(
        1.0, "Above 1, shrinks the logits of the tokens in the prompt and the output."
    )
    priority: int = option(0, 'Lower goes first, unless the `scheduling_policy` is "fcfs".')
    timeout: float | None = option(None, "In seconds, queueing and retries included.")
    retries: int = option(
        2,
        "How often to ask again, with the error, after an output fails validation. "
        "Never after a cut, in a stream or with `raw`.",
    )
    on_limit: Literal["raise", "close"] = option(
        "raise", '"close" gives a value that was cut the shortest valid ending that is found.'
    )
    cache_salt: str | None = option(
        None, "Requests share cached prefixes and drafts only if their salts are equal."
    )
    prediction: str | None = option(
        None, "Text that the output is likely to repeat. It feeds the drafts, and changes no token."
    )
    speculate: bool = option(
        True, "False turns guessing off for this request, to compare. It changes no token."
    )

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_number("top_p", self.top_p, 0, 1, above_low=True)
        check_int("top_k", self.top_k, -1)
        check_number("min_p", self.min_p, 0, 1)
        check_int("seed", self.seed, optional=True)
        check_int("n", self.n, 1)
        check_int("max_tokens", self.max_tokens, 1, optional=True)
        check_int("min_tokens", self.min_tokens, 0)
        check_int("logprobs", self.logprobs, 0, optional=True)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0, above_low=True)
        check_int("priority", self.priority)
        check_int("retries", self.retries, 0)
        check_choices(self)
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
