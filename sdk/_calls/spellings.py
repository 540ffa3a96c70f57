"""Lets the model choose between the readings of a spelling that it has copied, such as 03/04/26."""

import math
import re
from collections.abc import Generator

from typedraft._calls.follow_ups import from_where_they_differ, log_chances
from typedraft._calls.plan import Plan
from typedraft.decoding.sampler import REACH
from typedraft.engine.request import Output, Request
from typedraft.grammars.spellings.conversion import Conversion
from typedraft.grammars.spellings.table import Option

NO_OPINION = math.exp(-REACH)
"""Chances below this are noise, so the readings then keep their own order."""
_CLOSERS = re.compile(r'"?[,\]})]*')


def settle(
    plan: Plan, request: Request, output: Output, conversion: Conversion
) -> Generator[Request, Output, None]:
    """Leaves each edit with one option, and with the model's odds on it as its certainty."""
    value, encode = plan.split(output.text)[1], plan.engine.tokenizer.vocabulary.encode
    lead = " " * plan.opens_with_space + output.text.removesuffix(value)
    conversion.whole(value)
    chosen: dict[str, float] = {}
    for edit in (edit for edit in conversion.edits if len(edit.options) > 1):
        for habit, odds in chosen.items():
            kept = tuple(option for option in edit.options if habit in _habits(option))
            if 0 < len(kept) < len(edit.options):
                edit.options, edit.certainty = kept, min(edit.certainty, odds)
        if len(edit.options) == 1:
            continue
        closers = _CLOSERS.match(value, edit.end)
        assert closers
        texts = [lead + value[: edit.start] + option.form + closers[0] for option in edit.options]
        outputs = [encode(text.encode(errors="replace")) for text in texts]
        scores = yield from log_chances(plan.engine, *from_where_they_differ(request, outputs))
        weights = [
            option.prior * (math.exp(score) + NO_OPINION)
            for option, score in zip(edit.options, scores or [0.0] * len(texts), strict=True)
        ]
        best, odds = edit.options[weights.index(max(weights))], max(weights) / sum(weights)
        edit.options, edit.certainty = (best,), min(edit.certainty, odds)
        chosen = dict.fromkeys(_habits(best), odds) | chosen


def _habits(option: Option) -> list[str]:
    """What holds for a whole text once it is chosen: a convention, and a year's century."""
    year = re.match(r"\d{4}-", option.form)
    return [*filter(None, (option.convention, year and year[0]))]
