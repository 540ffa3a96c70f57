"""What a step asks of the model and what comes back. Only these cross to an executor."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import ModelError
from typedraft.decoding.sampler import Logits, Sampler, TokenLogprob, logprob_of


@dataclass(slots=True)
class Row:
    """A position whose token is sampled."""

    position: int
    mask: Bitmask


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


@dataclass(slots=True)
class Verdict:
    samples: list[TokenLogprob] = field(default_factory=list)
    """One for each row, up to and including the first that differs from the draft."""
    hints: list[int] = field(default_factory=list)
    """The likeliest token of each later row. These follow a wrong token, so only guide drafts."""
    error: ModelError | None = None


def verify(span: Span, logits: Sequence[Logits]) -> Verdict:
    """Samples row after row for as long as the samples equal the draft."""
    verdict, sampler = Verdict(), span.sampler
    for index, (row, row_logits) in enumerate(zip(span.rows, logits, strict=True)):
        try:
            token = sampler.pick(row_logits, span.tokens, row.position)
        except ModelError as error:
            verdict.error = error
            break
        if sampler.top_logprobs is None:
            verdict.samples.append(TokenLogprob(token, 0.0))
        else:
            verdict.samples.append(logprob_of(token, row_logits, sampler.top_logprobs))
        if row.position < span.end and token != span.tokens[row.position]:
            verdict.hints = [int(later.argmax()) for later in logits[index + 1 :]]
            break
    return verdict
