"""The confidence at which a stated share of the accepted values is right."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import Any, NamedTuple

from typedraft._calls.result import Result, content_of
from typedraft._extraction.pairing import matches
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.json_text import leaves

RISK = 0.05
"""The chance that the labelled rows were lucky enough to break the promise."""
FIRST_STEP, STEP = 2.5, 1.15
"""The first threshold has so many times the values that could prove the precision with no mistake,
which leaves room for a few, and at least a tenth of all. Each later one has so many times the
values of the one before."""


class Trial(NamedTuple):
    """How `extract` did on a labelled row that nothing had learnt from."""

    confidence: float
    right: int
    given: int


def row_confidence(result: Result[Any]) -> float:
    return 0.0 if result.error else round(min(result.confidence.values(), default=0.0), 4)


def trial_of(result: Result[Any], answer: str) -> Trial:
    """`answer` is the label as JSON. Only values that are not null count."""
    value = None if result.error else json.loads(content_of(result))
    given = {pointer for pointer, each in leaves(value) if each not in (None, "")}
    right = given.intersection(dict(matches(value, json.loads(answer))))
    return Trial(row_confidence(result), len(right), len(given))


def threshold_for(trials: Sequence[Trial], precision: float) -> float:
    """The lowest that is proved to keep `precision`. Raises if none is.

    The thresholds are tested from the highest down, and the first that fails ends the test. So all
    of them together run one test's risk, where trying each in turn would run it many times over.
    """
    lowest: float | None = None
    for threshold, right, given in _thresholds(trials, precision):
        if not _proves(right, given, precision):
            break
        lowest = threshold
    if lowest is None:
        raise ConfigError(_what_it_takes(trials, precision))
    return lowest


def _thresholds(trials: Sequence[Trial], precision: float) -> Iterator[tuple[float, int, int]]:
    """Each with the right and the given values that reach it. Which are taken must not depend on
    which values are right."""
    total, right, given = sum(trial.given for trial in trials), 0, 0
    wanted = max(_fewest(precision), total / 10)
    for confidence, tied in groupby(sorted(trials, reverse=True), key=lambda x: x.confidence):
        for trial in tied:
            right, given = right + trial.right, given + trial.given
        if given >= min(wanted, total):
            yield confidence, right, given
            wanted = given * STEP


def _fewest(precision: float) -> float:
    return FIRST_STEP * math.log(RISK) / math.log(precision)


def promise(trials: Sequence[Trial], precision: float) -> dict[str, Any]:
    """For a report."""
    try:
        threshold = threshold_for(trials, precision)
    except ConfigError as error:
        return {"precision": precision, "threshold": None, "why": str(error)}
    accepted = [trial for trial in trials if trial.confidence >= threshold]
    given = sum(trial.given for trial in accepted)
    return {
        "precision": precision,
        "threshold": threshold,
        "rows_accepted": round(len(accepted) / len(trials), 3),
        "values_accepted": round(given / sum(trial.given for trial in trials), 3),
        "values_right": round(sum(trial.right for trial in accepted) / given, 3),
    }


def _proves(right: int, given: int, precision: float) -> bool:
    """Whether so few mistakes would be unlikely at that precision: the exact binomial test."""
    if right <= precision * given:
        return False

    def chance_of(wrong: int) -> float:
        ways = math.lgamma(given + 1) - math.lgamma(wrong + 1) - math.lgamma(given - wrong + 1)
        return math.exp(
            ways + wrong * math.log1p(-precision) + (given - wrong) * math.log(precision)
        )

    return math.fsum(map(chance_of, range(given - right + 1))) <= RISK


def _what_it_takes(trials: Sequence[Trial], precision: float) -> str:
    """If further rows are like these, and with the best share of them that could be accepted."""
    ranked, needs = sorted(trials, reverse=True), []
    for size in {max(len(ranked) * tenths // 10, 1) for tenths in range(2, 11)}:
        right, given = (sum(each[n] for each in ranked[:size]) for n in (1, 2))
        if right > (precision + (1 - precision) / 10) * given:
            factors = (1.05**step for step in count(1))
            enough = (x for x in factors if _proves(int(right * x), int(given * x), precision))
            factor = next(enough)
            if size < len(ranked):  # the test begins with no fewer values than this
                factor = max(factor, _fewest(precision) / given)
            needs.append(math.ceil(len(trials) * (factor - 1)))
    start = f"{len(trials):,} labelled rows cannot promise a precision of {precision:g}."
    if needs:
        return f"{start} It takes about {min(needs):,} more like them, that were not learnt from."
    return f"{start} Even the surest are wrong too often. Ask for less, or use a better model."
