"""Asks the engine about candidates. If it cannot say, their features stay as they are."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from typedraft._extraction.candidates import MOST_LOG_ODDS, Candidate, Decision
from typedraft._extraction.findings import Finding, words_of
from typedraft._prompts.messages import Message, message_of
from typedraft._requests.dispatch import Steps, Together
from typedraft._requests.follow_ups import (
    from_where_they_differ,
    log_chances,
    request_for,
    text_chances,
)
from typedraft._requests.plan import Plan
from typedraft._requests.result import Source
from typedraft.decoding.errors import TypedraftError
from typedraft.engine.request import Request

SETTLED = 0.95
"""If the selector gives all other candidates less than the rest of this, the model is not asked."""
WORTH_SCORING = 0.04
"""An item that the model did not write, and that is less likely than this, is not asked about."""
DOUBTFUL = 5.0
"""The log odds on going on with a list, below which the model counts as having wanted to stop."""
LEAST_ANSWER = 0.05
"""A model that is less likely to say either yes or no has not understood the question."""
CONTEXT_CHARS = 50
SHOWN_ANSWERS = [
    (
        "Extract the timesheet.",
        "Mill Lane depot  112.50",
        '"Mill Lane depot" one of the shifts',
        "Yes",
    ),
    (
        "List what the report names.",
        "Tom Ash said that the storm reached Derby",
        '"Tom Ash" one of the rivers',
        "No",
    ),
    (
        "Extract the flight request.",
        "get me to Porto by Friday",
        '"Friday" the departure day',
        "Yes",
    ),
    ("Extract the timesheet.", "Sum due  202.50", '"Sum due" one of the shifts', "No"),
    ("Extract the policy.", "EXCESS 250.00", '"250.00" the premium', "No"),
    (
        "Extract the recipe.",
        "stir in the butter and two eggs",
        '"butter" one of the ingredients',
        "Yes",
    ),
    ("Extract the flight request.", "get me to Porto by Friday", '"me" the passenger', "No"),
    ("Extract the policy.", "ANNUAL PREMIUM GBP 412.80", '"412.80" the premium', "Yes"),
    (
        "List what the report names.",
        "the storm reached Derby on Monday",
        '"Derby" one of the towns',
        "Yes",
    ),
    (
        "Extract the recipe.",
        "bake for 20 minutes in a tin",
        '"20 minutes" one of the ingredients',
        "No",
    ),
    ("Extract the shipment.", "Shipped 12 May 2019, 14:20", '"14:20" the weight', "No"),
    (
        "Extract the shipment.",
        "Harbour Freight Lines, Quay 4",
        '"Harbour Freight Lines" the carrier',
        "Yes",
    ),
]
"""Made up. Without them, a small model's yes and no are no better than chance."""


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
            candidate.features |= {"score": score, "preferred": max(score, 0)}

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


def second_reading(plan: Plan, task: str, text: str, decisions: Sequence[Decision]) -> Together:
    """Asks of each single value and each record, with only its surroundings, whether it is one."""

    def asked(decision: Decision, candidate: Candidate, place: Source) -> Steps[None]:
        role = "the" if decision.kind == "value" else "one of the"
        claim = f'"{text[place.start : place.end]}" {role} {words_of(decision.name) or "values"}'
        turns = [*SHOWN_ANSWERS, (task, _surroundings(text, place), claim, "")]
        messages = [message for turn in turns for message in _exchange(*turn)][:-1]
        scores = yield from text_chances(plan, messages, ["Yes", "No"])
        if scores and max(scores) > math.log(LEAST_ANSWER):
            candidate.features["second reading"] = _bounded(scores[0] - scores[1])

    return Together(
        [
            asked(decision, decision.candidates[0], places[0])
            for decision in decisions
            if decision.kind == "record" or (decision.kind == "value" and "*" not in decision.name)
            if (places := decision.candidates[0].finding.places)
        ]
    )


def _exchange(task: str, passage: str, claim: str, answer: str) -> list[Message]:
    question = f"{task}\n{passage}\nIs {claim}?".lstrip()
    return [message_of("user", question), message_of("assistant", answer)]


def _surroundings(text: str, place: Source) -> str:
    """Whole words on its line, and the line before if the value stands alone."""
    before = text[max(0, place.start - CONTEXT_CHARS) : place.start]
    after = text[place.end : place.end + CONTEXT_CHARS]
    before = (
        before.partition(" ")[2] if place.start > CONTEXT_CHARS and "\n" not in before else before
    )
    after = (
        after.partition("\n")[0]
        if "\n" in after or len(after) < CONTEXT_CHARS
        else after.rpartition(" ")[0]
    )
    lines = before.split("\n")
    before = "\n".join(lines[-1 if lines[-1].strip() or after.strip() else -2 :])
    return before + text[place.start : place.end] + after


def _request(plan: Plan, prompt: object) -> Request | None:
    try:
        return request_for(plan, prompt)
    except TypedraftError:  # the context is too short for it
        return None


def _bounded(log_odds: float) -> float:
    return min(max(log_odds, -MOST_LOG_ODDS), MOST_LOG_ODDS)
