"""How sure the model was of each field of a value."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate

from typedraft._calls.plan import Plan
from typedraft.decoding.sampler import TokenLogprob
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.engine.request import Output
from typedraft.grammars.spellings.conversion import Conversion


def confidence_of(
    plan: Plan, output: Output, conversion: Conversion | None, verbatim: Container[str]
) -> dict[str, float]:
    """Of a whole output. What the masks removed counts against all but the `verbatim` fields,
    whose masks are meant to choose among the text's stretches."""
    assert plan.constraint
    vocabulary, written = plan.engine.tokenizer.vocabulary, plan.split(output.text)[1]
    spans = [*plan.constraint.field_spans(conversion.whole(written) if conversion else written)]
    if conversion:
        offset = conversion.written_offset
        spans = [(offset(start), offset(end), pointer) for start, end, pointer in spans]
    unmasked = output.logprobs.copy()
    for index, share in output.kept.items():
        # The token that ends a number is no part of it, but says where the model would go on.
        if index and vocabulary.pieces[unmasked[index - 1].token_id][-1:].isdigit():
            index -= 1
        unmasked[index] = unmasked[index]._replace(logprob=unmasked[index].logprob + share)
    confidence = field_confidence(unmasked, vocabulary, written, spans)
    if copied := [span for span in spans if span[2] in verbatim]:
        confidence |= field_confidence(output.logprobs, vocabulary, written, copied)
    for edit in conversion.edits if conversion else ():
        for start, end, pointer in spans or [(0, len(written), "")]:
            confidence[pointer] *= edit.certainty if start <= edit.start < end else 1
    return confidence


def field_confidence(
    logprobs: Sequence[TokenLogprob],
    vocabulary: Vocabulary,
    text: str,
    spans: Iterable[tuple[int, int, str]],
) -> dict[str, float]:
    """`text` is the value's, and ends the output. A value with no fields is listed under ""."""
    token_ends = [*accumulate(len(vocabulary.pieces[entry.token_id]) for entry in logprobs)]
    offset = max(token_ends, default=0) - len(text.encode())
    in_bytes = [*accumulate((len(char.encode()) for char in text), initial=offset)]

    def chance(first: int, end: int) -> float:
        return min(math.exp(math.fsum(entry.logprob for entry in logprobs[first:end])), 1.0)

    fields = {
        pointer: chance(
            bisect_right(token_ends, in_bytes[start]), bisect_left(token_ends, in_bytes[end]) + 1
        )
        for start, end, pointer in sorted(spans)
    }
    return fields or {"": chance(bisect_right(token_ends, offset), len(logprobs))}
