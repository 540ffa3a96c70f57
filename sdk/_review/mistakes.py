"""A result beside its label, for the review page."""

import json
from collections.abc import Sequence
from typing import Any

from typedraft._calls.result import Result
from typedraft._extraction.fitting import as_example
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.pairing import matches
from typedraft._labels.scoring import Mistake
from typedraft._review.section import Review
from typedraft._review.static_page import review_of
from typedraft._schemas.compiled import CompiledSchema
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.specs import JsonSchema


def review_with(
    mistakes: Sequence[Mistake],
    name: str,
    row: Labelled,
    result: Result[Any],
    answer: CompiledSchema,
) -> Review:
    assert isinstance(answer.spec, JsonSchema)
    review = review_of(name, row.text, result)
    found = dict(matches(review.value, json.loads(row.answer))).values()
    label = as_example(SchemaDocument(answer.spec.text), row).label
    return review._replace(
        mistakes=[*map(_in_words, mistakes)],
        wrong={mistake.pointer for mistake in mistakes},
        wanted={at: each.place for at, each in label.walk() if each.place and at not in found},
    )


def _in_words(mistake: Mistake) -> str:
    wanted = ", ".join(json.dumps(each, ensure_ascii=False) for each in mistake.wanted) or "nothing"
    if mistake.given is None:
        return f"{mistake.field}: missed {wanted}"
    given = json.dumps(mistake.given, ensure_ascii=False)
    return f"{mistake.field}: gave {given}, and the label has {wanted}"
