"""Asks the engine about candidates. If it cannot say, their features stay as they are."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from typedraft._calls.dispatch import Steps, Together
from typedraft._calls.follow_ups import (
    from_where_they_differ,
    log_chances,
    request_for,
)
from typedraft._calls.plan import Plan
from typedraft._documents.source import Source
from typedraft._extraction.findings import Finding
from typedraft._extraction.fitted.candidates import MOST_LOG_ODDS, Candidate, Decision
from typedraft.decoding.errors import TypedraftError
from typedraft.engine.request import Request

SETTLED = 0.95
"""If the selector gives all other candidates less than the rest of this, the model is not asked."""
WORTH_SCORING = 0.04
"""An item that the model did not write, and that is less likely than this, is not asked about."""
DOUBTFUL = 5.0
"""The log odds on going on with a list, below which the model counts as having wanted to stop."""


def score_in_place(
    plan: Plan, prompt: object, reply: str, decisions: Sequence[Decision]
) -> Steps[None]:
    """What else the model might have written at a point of its reply: another value, an item
    that it has missed, or the end of a list. It is asked only where that is in doubt."""
    opening, encode = " " * plan.opens_with_space, plan.engine.tokenizer.vocabulary.encode

    def compared(start: int, texts: Sequence[str]) -> Steps[list[float]]:
        """Each of the others against the first."""
        outputs = [encode((opening + reply[:start] + x).encode(errors="replace")) for x in texts]
        scores = request and (
            yield from log_chances(plan.engine, *from_where_they_differ(request, outputs))
        )
        return [_bounded(score - scores[0]) for score in scores[1:]] if scores else []

    def closers(at: int) -> str:
        return re.split(r"[^\]},]", reply[at:], maxsplit=1)[0]

    def of_value(decision: Decision, start: int, end: int) -> Steps[None]:
        gap, others = " " * reply.startswith(" ", start), decision.candidates[1:]
        texts = [reply[start:end], *(gap + each.finding.as_json() for each in others)]
        scores = yield from compared(start, [text + closers(end) for text in texts])
        for candidate, score in zip(others, scores, strict=False):
            candidate.features |= {"score": score}

    def of_list(node: Finding, items: Sequence[Candidate], end: int) -> Steps[None]:
        """Once the model has wanted to stop, all that follows is in doubt."""

        def stopping(item: Finding, before: Finding) -> Steps[list[float]]:
            if min(item.confidence, before.confidence) > SETTLED or not item.span:
                return []
            start = item.span[0] - reply.startswith(",", item.span[0] - 1)
            going_on = re.match(r",? ?[\[{]*\"?", reply[start:])
            return (yield from compared(start, [going_on[0] if going_on else "", closers(end - 1)]))

        findings = [each.finding for each in items]
        odds = yield Together([*map(stopping, findings, [findings[0], *findings])])
        doubts = (max([0.0, *(each + DOUBTFUL for each in own)]) for own in odds)
        for item, doubt in zip(items, accumulate(doubts, max), strict=True):
            item.features["would stop"] = doubt

    def of_missed(node: Finding, missed: Candidate, place: Source, end: int) -> Steps[None]:
        """In place of the first item that does not stand before it, or else after the last."""
        later = (x.span for x in node.content if x.span and x.place and x.place.end > place.start)
        start, end = next(later, (end - 1, end - 1))
        gap = " " * reply.startswith(" ", start) if start < end else ", " * (reply[end - 1] != "[")
        texts = [reply[start:end], gap + missed.finding.as_json()]
        for score in (yield from compared(start, [text + closers(end) for text in texts])):
            missed.features["would write"] = MOST_LOG_ODDS + score

    lists: defaultdict[Finding, list[Candidate]] = defaultdict(list)
    work = []
    for each in decisions:
        first, span = each.candidates[0], each.node.span
        if not span:
            continue
        if each.kind == "value":
            if sum(other.chance for other in each.candidates[1:]) > 1 - SETTLED:
                work.append(of_value(each, *span))
        elif first.finding.span:
            lists[each.node].append(first)
        elif first.finding.place and first.chance > WORTH_SCORING:
            work.append(of_missed(each.node, first, first.finding.place, span[1]))
    work += [of_list(node, items, node.span[1]) for node, items in lists.items() if node.span]
    request = _request(plan, prompt) if work else None
    yield Together(work)


def _request(plan: Plan, prompt: object) -> Request | None:
    try:
        return request_for(plan, prompt)
    except TypedraftError:  # the context is too short for it
        return None


def _bounded(log_odds: float) -> float:
    return min(max(log_odds, -MOST_LOG_ODDS), MOST_LOG_ODDS)
