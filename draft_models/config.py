"""The speculation options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Literal, Protocol

from typedraft.decoding.checks import check_int, check_names
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.options import check_choices, declared, option


class Proposer(Protocol):
    """A source of drafts of your own. A wrong draft costs time, and never changes the output."""

    def propose(self, prompt: Sequence[int], output: Sequence[int]) -> Sequence[int]:
        """The token ids that probably follow `output`, or none. Runs on the engine's thread."""


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """How the engine guesses ahead. No setting changes a token on the native kernels."""

    method: Literal["auto", "none", "ngram", "suffix", "draft_model"] = option(
        "auto", "Where guesses come from."
    )
    model: str | PathLike[str] | None = option(
        None, "A smaller model, with any tokenizer, for `auto` and `draft_model`."
    )
    quantization: Literal["int8", "int4"] | None = option(None, "Of the draft model.")
    num_speculative_tokens: int | None = option(
        None,
        "The most guesses for one request in one step, forced tokens aside. "
        "By default 48, or 8 if not `adaptive`.",
    )
    prompt_lookup_min: int = option(1, "The shortest n-gram to look for, in tokens.")
    prompt_lookup_max: int = option(6, "The longest.")
    adaptive: bool = option(True, "Drafts only as far as measured time says that it pays.")
    proposer: Proposer | None = option(
        None, 'Your own drafter. It is asked beside those of `method`, or alone if that is "none".'
    )

    def __post_init__(self) -> None:
        check_choices(self)
        check_int("num_speculative_tokens", self.num_speculative_tokens, 0, optional=True)
        check_int("prompt_lookup_min", self.prompt_lookup_min, 1)
        check_int("prompt_lookup_max", self.prompt_lookup_max, self.prompt_lookup_min)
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


def read_speculative_config(value: object) -> SpeculativeConfig:
    if isinstance(value, SpeculativeConfig):
        return value
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"speculative_config must be a dict, not {value!r}.")
    check_names("speculative_config key", value or (), declared(SpeculativeConfig))
    return SpeculativeConfig(**(value or {}))
