"""The speculation options."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, Protocol, TypeVar

from typedraft.decoding.checks import check_int, check_names
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.options import check_choices, declared, option

T = TypeVar("T")

OTHER_METHODS = {
    "eagle": 'heads of EAGLE 1 and 2 are not read. Use "eagle3", for which learn-draft trains one',
    "medusa": 'Medusa\'s heads are not read. Use "eagle3"',
    "mlp_speculator": 'such heads are not read. Use "eagle3"',
    "dflash": 'it guesses a block at once, and drafts here follow the grammar. Use "eagle3"',
}
CONTROLLED = (
    *("disable_by_batch_size", "disable_padded_drafter_batch", "enforce_eager", "max_model_len"),
    *("suffix_decoding_max_tree_depth", "suffix_decoding_max_cached_requests"),
    *("suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob"),
)
"""vLLM's keys for when and how far to draft. They change no token, and here the clock decides."""
FIXED = {
    "draft_tensor_parallel_size": (1, "a drafter runs in the engine's own process"),
    "parallel_drafting": (False, "each guess follows the grammar from the one before"),
    "speculative_token_tree": (None, "drafts have no fixed shape"),
}


class Proposer(Protocol):
    """A source of drafts of your own. A wrong draft costs time, and never changes the output."""

    def propose(self, prompt: Sequence[int], output: Sequence[int]) -> Sequence[int]:
        """The token ids that probably follow `output`, or none. Runs on the engine's thread."""


def _from_vllm(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: each for key, each in options.items() if key not in CONTROLLED}
    for key, (usual, cause) in FIXED.items():
        if given.pop(key, usual) not in (usual, None):
            raise ConfigError(f"In speculative_config, {key} can only be {usual!r}: {cause}.")
    if str(given.get("method")).endswith("_mtp"):
        given["method"] = "mtp"
    if given.get("model") in ("ngram", "[ngram]"):
        given |= {"method": "ngram", "model": None}
    return given


def _taking_vllms_keys(config: type[T]) -> type[T]:
    """Makes the class take the same keys as the dict, and refuse others in the same words."""
    construct = config.__init__

    @functools.wraps(construct)
    def __init__(self: T, **options: Any) -> None:
        given = _from_vllm(options)
        check_names("speculative_config key", given, declared(config))
        construct(self, **given)

    config.__init__ = __init__  # type: ignore[assignment, method-assign]
    return config


@_taking_vllms_keys
@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """How the engine guesses ahead. No setting changes a token on the native kernels."""

    method: Literal["auto", "none", "ngram", "suffix", "draft_model", "eagle3", "mtp"] = option(
        "auto", "Where guesses come from."
    )
    model: str | PathLike[str] | None = option(
        None, "A smaller model with any tokenizer, an EAGLE-3 head, or Gemma 4's assistant."
    )
    revision: str | None = option(None, "Of that model, on the hub.")
    quantization: Literal["int8", "int4"] | None = option(
        None, 'On the CPU kernels, by default "int4" for a draft model, and "int8" for a head.'
    )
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
        if self.method in OTHER_METHODS:
            raise ConfigError(
                f"method={self.method!r} is not implemented: {OTHER_METHODS[self.method]}."
            )
        check_choices(self)
        check_int("num_speculative_tokens", self.num_speculative_tokens, 0, optional=True)
        check_int("prompt_lookup_min", self.prompt_lookup_min, 1)
        check_int("prompt_lookup_max", self.prompt_lookup_max, self.prompt_lookup_min)
        if self.method == "draft_model" and self.model is None:
            raise ConfigError('method="draft_model" needs `model`, the name of a smaller model.')
        if self.method == "eagle3" and self.model is None:
            raise ConfigError('method="eagle3" needs `model`: a head, such as learn-draft makes.')
        if self.model is not None and self.method in ("none", "ngram", "suffix"):
            raise ConfigError(
                f'method={self.method!r} uses no `model`. Use "auto" or "draft_model".'
            )
        if self.quantization and self.model is None and self.method != "mtp":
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
    return SpeculativeConfig(**{str(key): each for key, each in (value or {}).items()})
