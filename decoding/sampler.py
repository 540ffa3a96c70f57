"""Picks one token from one row of masked logits, by Gumbel-max. Ties go to the lowest id."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from typedraft.decoding import noise
from typedraft.decoding.errors import ModelError
from typedraft.decoding.params import SamplingParams

Logits: TypeAlias = NDArray[np.float32]

# No noise can lift a token this far below the best, and its probability is under 1e-11.
REACH = noise.HIGHEST - noise.LOWEST
LARGEST = 1e35
GREEDY = 1e-5
"""A temperature below this counts as 0."""


class TokenLogprob(NamedTuple):
    """A token's log probability under the masked distribution at temperature 1."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens and their log probabilities, best first."""


class TokenScore(NamedTuple):
    """A given token's log probability under the model's whole distribution."""

    token_id: int
    logprob: float
    rank: int = 1
    """1 for the likeliest token."""
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Sampler:
    params: SamplingParams
    key: bytes
    prompt_length: int
    top_logprobs: int | None = None
    """How many alternatives to report, or None to spare the log probability too."""

    @property
    def is_plain(self) -> bool:
        """Whether a device can sample for it: from its row alone, and with no alternatives."""
        return not (self._adjusts or self.top_logprobs)

    @property
    def cuts(self) -> bool:
        """Whether top-k, top-p or min-p keep some tokens from being picked."""
        params = self.params
        is_cut = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
        return is_cut and params.temperature >= GREEDY

    @property
    def _adjusts(self) -> bool:
        params = self.params
        counted = params.presence_penalty or params.frequency_penalty
        return bool(counted or params.logit_bias or params.repetition_penalty != 1)

    @cached_property
    def _bias(self) -> tuple[NDArray[np.intp], Logits]:
        bias = self.params.logit_bias or {}
        return np.array([*bias], np.intp), np.array([*bias.values()], np.float32)

    def pick(self, logits: Logits, tokens: Sequence[int], position: int) -> int:
        """The token at `position`, after `tokens[:position]`."""
        logits = self._adjusted(logits, tokens, position)
        best = int(logits.argmax())
        if not math.isfinite(peak := logits.item(best)):
            raise bad_logit(peak)
        temperature = self.params.temperature
        if temperature < GREEDY:
            return best
        candidates = np.flatnonzero(logits >= np.float32(max(peak - REACH * temperature, -3e38)))
        scores = (logits[candidates].astype(np.float64) - peak) / temperature
        if (floor := self._floor(scores)) > -math.inf:
            candidates, scores = candidates[scores >= floor], scores[scores >= floor]
        scores += noise.gumbel(self.key, position - self.prompt_length, candidates)
        return int(candidates[scores.argmax()])

    def _adjusted(self, logits: Logits, tokens: Sequence[int], position: int) -> Logits:
        params = self.params
        if not self._adjusts:
            return logits
        logits = logits.copy()
        if params.logit_bias:
            ids, biases = self._bias
            logits[ids] += biases
        if params.repetition_penalty != 1:
            seen = np.array(tokens[:position], np.intp)
            logits[seen] = _penalised(logits[seen], params.repetition_penalty)
        if params.presence_penalty or params.frequency_penalty:
            output = np.array(tokens[self.prompt_length : position], np.intp)
            seen, counts = np.unique(output, return_counts=True)
            logits[seen] -= params.presence_penalty + params.frequency_penalty * counts
        return logits

    def _floor(self, scores: NDArray[np.float64]) -> float:
        """The lowest score that min-p, top-k and top-p keep, applied in that order."""
        params = self.params
        floor = math.log(params.min_p) if params.min_p else -math.inf
        if 0 < params.top_k < len(scores):
            floor = max(floor, float(np.partition(scores, -params.top_k)[-params.top_k]))
        if params.top_p < 1:
            kept = scores[scores >= floor]
            total = np.exp(kept).sum()
            # Tokens this unlikely cannot make up 1 - top_p together, so they need no sorting.
            ranked = np.sort(kept[kept >= math.log((1 - params.top_p) / len(kept))])[::-1]
            last = np.searchsorted(np.exp(ranked).cumsum(), params.top_p * total)
            floor = float(ranked[min(last, len(ranked) - 1)])
        return floor


def _penalised(logits: Logits, penalty: float) -> Logits:
    """Finite logits stay finite, however extreme the penalty."""
    penalty = min(max(penalty, 1 / LARGEST), LARGEST)
    with np.errstate(over="ignore"):
        scaled = np.where(logits > 0, logits / penalty, logits * penalty)
    return np.where(np.isfinite(logits), scaled.clip(-LARGEST, LARGEST), logits)


def bad_logit(value: float) -> ModelError:
    return ModelError(f"The model produced a logit of {value}. Its weights may be damaged.")


def logprob_of(token: int, logits: Logits, top: int = 0) -> TokenLogprob:
    peak = float(logits.max())
    weights = np.exp(logits[logits >= peak - REACH] - peak)
    normaliser = peak + math.log(weights.sum(dtype=np.float64))
    alternatives: list[int] = []
    if top:
        ids = np.flatnonzero(logits > -math.inf)
        if top < len(ids):
            ids = ids[logits[ids] >= np.partition(logits[ids], -top)[-top]]
        alternatives = ids[np.argsort(-logits[ids], kind="stable")[:top]].tolist()
    return TokenLogprob(
        token,
        logits.item(token) - normaliser,
        tuple((other, logits.item(other) - normaliser) for other in alternatives),
    )


def scores_of(tokens: Sequence[int], logits: Logits, top: int = 0) -> list[TokenScore]:
    if not math.isfinite(peak := logits.item(best := int(logits.argmax()))):
        raise bad_logit(peak)
    _, logprob, alternatives = logprob_of(best, logits, top)
    return [
        TokenScore(
            token,
            logprob + logits.item(token) - peak,
            1 + int(np.count_nonzero(logits > logits[token])),
            alternatives,
        )
        for token in tokens
    ]
