"""The speculation options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any, Literal, Protocol, Self

from typedraft.decoding.checks import check_choice, check_int, check_names
from typedraft.decoding.errors import ConfigError

METHODS = ("auto", "none", "ngram", "suffix", "draft_model")


class Proposer(Protocol):
    """A source of drafts of your own. A wrong draft costs time, and never changes the output."""

    def propose(self, prompt: Sequence[int], output: Sequence[int]) -> Sequence[int]:
        """The token ids that probably follow `output`, or none. Runs on the engine's thread."""


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: Literal["auto", "none", "ngram", "suffix", "draft_model"] = "auto"
    model: str | PathLike[str] | None = None
    """A smaller model with the same tokenizer, for `auto` and `draft_model`."""
    quantization: Literal["int8"] | None = None
    """Of the draft model."""
    num_speculative_tokens: int | None = None
    """The most guesses for one request in one step. Forced tokens do not count."""
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 6
    adaptive: bool = True
    """Whether to draft only as far as measured time says that it pays."""
    proposer: Proposer | None = None
    """Asked beside those of `method`, or alone if that is "none"."""

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("quantization", self.quantization, [None, "int8"])
        check_int("num_speculative_tokens", self.num_speculative_tokens, 0, optional=True)
        check_int("prompt_lookup_min", self.prompt_lookup_min, 1)
        check_int("prompt_lookup_max", self.prompt_lookup_max, self.prompt_lookup_min)
        check_choice("adaptive", self.adaptive, [True, False])
        if self.method == "draft_model" and self.model is None:
            raise ConfigError('method="draft_model" needs `model`, the name of a smaller model.')
        if self.model is not None and self.method not in ("auto", "draft_model"):
            raise ConfigError(
                f'method={self.method!r} uses no `model`. Use "auto" or "draft_model".'
            )
        if self.quantization and self.model is None:
            raise ConfigError(
                "A speculative_config's quantization is its draft model's: set `model`."
            )
        if self.proposer is not None and not callable(getattr(self.proposer, "propose", None)):
            raise ConfigError(f"proposer needs a `propose` method, which {self.proposer!r} lacks.")

    @classmethod
    def _of(cls, value: Self | Mapping[str, Any] | None) -> Self:
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping | None):
            raise ConfigError(f"speculative_config must be a dict, not {value!r}.")
        check_names("speculative_config key", value or (), [f.name for f in fields(cls)])
        return cls(**(value or {}))
