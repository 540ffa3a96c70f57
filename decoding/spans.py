"""What a step asks of the model and what comes back. Only these cross to an executor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import ModelError
from typedraft.decoding.prompt import Picture
from typedraft.decoding.sampler import (
    REACH,
    Logits,
    Sampler,
    TokenLogprob,
    TokenScore,
    bad_logit,
    logprob_of,
    scores_of,
)


class Weighing(NamedTuple):
    """Asks how much of the model's probability a mask leaves."""

    allowed: Bitmask
    harmless: Bitmask
    """With the masked tokens that would have given the same value."""


class Given(NamedTuple):
    """Asks for the scores of these tokens, and for so many of the likeliest."""

    tokens: Sequence[int]
    top: int = 0


@dataclass(slots=True)
class Row:
    """A position whose token is sampled, unless some are given."""

    position: int
    mask: Bitmask
    """The tokens whose logits are computed."""
    weighing: Weighing | None = None
    """Set if those are more than the grammar allows."""
    given: Given | None = None

    @property
    def allowed(self) -> Bitmask:
        return self.weighing.allowed if self.weighing else self.mask


class Leaf(NamedTuple):
    """Another guess for a position of the draft, with the row that follows it. It is computed after
    the span's tokens, sees only those before its position, and is seen by none."""

    token: int
    row: Row

    @property
    def position(self) -> int:
        return self.row.position - 1


@dataclass(slots=True)
class Span:
    """One sequence's part of a step: compute `tokens[start:end]`, then sample `rows`.

    `tokens` is the committed tokens followed by the draft. A prefill chunk has no rows.
    """

    tokens: Sequence[int]
    start: int
    end: int
    blocks: Sequence[int]
    sampler: Sampler
    rows: Sequence[Row] = ()
    request: int | None = None
    committed: int = 0
    """How many of `tokens` are. With `request`, it lets an executor keep a state between steps."""
    copy_from: int | None = None
    """A block to copy to the one with `start` in it, before anything is computed."""
    adapter: str | None = None
    leaves: Sequence[Leaf] = ()
    pictures: Sequence[Picture] = ()
    """All of the prompt's."""

    @property
    def size(self) -> int:
        """How many tokens are computed."""
        return self.end - self.start + len(self.leaves)

    @property
    def all_rows(self) -> Sequence[Row]:
        return [*self.rows, *(leaf.row for leaf in self.leaves)] if self.leaves else self.rows

    def through(self, leaf: Leaf) -> "Span":
        """As if the draft had ended with that guess."""
        tokens = [*self.tokens[: leaf.position], leaf.token]
        return replace(self, tokens=tokens, end=len(tokens), rows=[leaf.row], leaves=())


@dataclass(slots=True)
class Verdict:
    samples: list[TokenLogprob] = field(default_factory=list)
    """One for each row, up to and including the first that differs from the draft."""
    hints: list[int] = field(default_factory=list)
    """The likeliest token of each later row. These follow a wrong token, so only guide drafts."""
    error: ModelError | None = None
    kept: dict[int, float] = field(default_factory=dict)
    """By position, for the rows with a weighing: the log of the share that was left."""
    scores: dict[int, list[TokenScore]] = field(default_factory=dict)
    """By position, for the rows with given tokens."""
    after_leaf: TokenLogprob | None = None
    """One more sample, if the last one differs from the draft but is a leaf's token."""


class Drawn(NamedTuple):
    """A row that a device has sampled, so that its logits need not leave it."""

    sample: TokenLogprob
    likeliest: int


def verify(span: Span, rows: Sequence[Logits | Drawn]) -> Verdict:
    """Samples row after row for as long as the samples equal the draft. `rows` go with
    `span.all_rows`."""
    verdict = Verdict()
    rows, of_leaves = rows[: len(span.rows)], rows[len(span.rows) :]
    for index, (row, content) in enumerate(zip(span.rows, rows, strict=True)):
        try:
            if row.given and not isinstance(content, Drawn):
                verdict.scores[row.position] = scores_of(row.given.tokens, content, row.given.top)
                continue
            if row.weighing and not isinstance(content, Drawn):
                content, verdict.kept[row.position] = _weighed(content, row.weighing)
            verdict.samples.append(sample := _sample(span, row, content))
        except ModelError as error:
            verdict.error = error
            break
        if row.position < span.end and sample.token_id != span.tokens[row.position]:
            verdict.hints = [
                later.likeliest if isinstance(later, Drawn) else int(later.argmax())
                for later in rows[index + 1 :]
            ]
            for leaf, own in zip(span.leaves, of_leaves, strict=True):
                if (leaf.position, leaf.token) == (row.position, sample.token_id):
                    # If that fails, so will the next step, which has the same logits.
                    verdict.after_leaf = next(iter(verify(span.through(leaf), [own]).samples), None)
            break
    return verdict


def _weighed(logits: Logits, weighing: Weighing) -> tuple[Logits, float]:
    """The masked logits, and the log of the share that is harmless."""
    if not math.isfinite(peak := float(logits.max())):
        raise bad_logit(peak)
    likely = np.flatnonzero(logits >= peak - REACH)
    weights = np.exp(logits[likely] - peak, dtype=np.float64)
    share = weights[bitmask.to_flags(weighing.harmless)[likely]].sum() / weights.sum()
    allowed = bitmask.to_ids(weighing.allowed)
    masked = np.full_like(logits, -np.inf)
    masked[allowed] = logits[allowed]
    return masked, math.log(share) if share else -REACH


def _sample(span: Span, row: Row, content: Logits | Drawn) -> TokenLogprob:
    if isinstance(content, Drawn):
        if not math.isfinite(content.sample.logprob):
            raise bad_logit(content.sample.logprob)
        return content.sample
    token, top = span.sampler.pick(content, span.tokens, row.position), span.sampler.top_logprobs
    return TokenLogprob(token, 0.0) if top is None else logprob_of(token, content, top)
