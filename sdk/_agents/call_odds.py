"""What the engine can say of a turn: how likely a call is, and how much the model meant one."""

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from typedraft._calls.dispatch import Steps
from typedraft._calls.follow_ups import (
    from_where_they_differ,
    log_chances,
    request_for,
    scoring,
    shares,
)
from typedraft._calls.plan import Plan, make_plan
from typedraft._calls.result import Result
from typedraft._extraction.findings import read_findings
from typedraft._schemas.declared import as_spec
from typedraft._tools.call import Doubt, ToolCall
from typedraft._tools.function import ToolFunction
from typedraft.decoding.errors import TypedraftError
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.seen import SEEN, has_seen
from typedraft.grammars.tools.turns import read_turn

UNSURE, UNSURE_OF_A_CHANGE = 0.5, 0.9
FORCED = 0.25
"""If the masks left less than this share of the model's probability, they chose the value."""


def chance_of_calling(plan: Plan, messages: Sequence[Any]) -> Steps[float | None]:
    """That the turn begins with a call. None if the engine cannot say, or a thought comes first."""
    plan = make_plan(plan.engine, plan.settings, None)  # which shows no schema of the answer
    assert plan.constraint and plan.constraint.turn
    form, names = plan.engine.tokenizer.abilities.calls, [x for x, _ in plan.constraint.turn.tools]
    openings = {form.trigger} if form.trigger else {head[:2] for head in form.spellings(names[0])}
    if (plan.prompts.thinking and plan.prompts.thinking.is_certain) or form.repeats_when_done:
        return None
    try:
        request = request_for(plan, messages, may_call=True)
    except TypedraftError:  # the turn itself will report it
        return None
    encode = plan.engine.tokenizer.vocabulary.encode
    scores = yield from log_chances(
        plan.engine, request, [encode(x.encode()) for x in sorted(openings)]
    )
    return min(sum(map(math.exp, scores)), 1) if scores else None


def tool_odds(plan: Plan, messages: Sequence[Any], names: list[str]) -> Steps[dict[str, float]]:
    """Empty if the engine cannot say."""
    plan, form = make_plan(plan.engine, plan.settings, None), plan.engine.tokenizer.abilities.calls
    encode = plan.engine.tokenizer.vocabulary.encode
    heads = [form.opening + form.head(name) for name in names]
    starts = [encode(head.rstrip().encode()) for head in heads]
    if not names:
        return {}
    request = request_for(plan, messages, may_call=True)
    scores = yield from log_chances(plan.engine, *from_where_they_differ(request, starts))
    return dict(zip(names, shares(scores), strict=True)) if scores else {}


def weighed_calls(
    plan: Plan, messages: Sequence[Any], result: Result[Any]
) -> Steps[list[ToolCall]]:
    """The result's calls, with their confidence and their doubts."""
    assert plan.constraint and plan.constraint.turn and result.logprobs is not None
    vocabulary, tokens = plan.engine.tokenizer.vocabulary, result.token_ids
    written, ends = (
        vocabulary.decode(tokens),
        [*accumulate(len(vocabulary.pieces[x]) for x in tokens)],
    )
    text = written.decode(errors="replace")
    turn = read_turn(plan.constraint.turn, text, final=True)
    edges = [len(text[:end].encode()) for end in (len(turn.answer), *turn.ends)]
    extents = [*pairwise(edges)][: len(result.tool_calls)]
    extents += [(0, len(written))] * (len(result.tool_calls) - len(extents))

    calling = plan.settings.calling
    any_seen = calling.tool_choice in ("auto", "required") and any(
        has_seen(as_spec(x.schema)) for x in calling.tools.values()
    )

    def covering(start: int, end: int) -> range:
        return range(bisect_right(ends, start), min(bisect_left(ends, end) + 1, len(tokens)))

    def seen_in(call: ToolCall, start: int, end: int) -> Iterator[range]:
        """The tokens of each value that had to be seen, and the one that ends it. And those of the
        name, where a tool may have been off offer for want of such a value."""
        at = max(written.find(call.name.encode(), start) + len(call.name), start)
        if any_seen and not calling.tools[call.name].read_only and at > start:
            yield covering(at - len(call.name), at)
        for value in _seen_values(plan.settings.calling.tools[call.name], call):
            spelled = json.dumps(value, ensure_ascii=False).strip('"').encode()
            if (found := written.find(spelled, at, end)) >= 0:
                yield covering(found, (at := found + len(spelled)) + 1)

    values = [
        [*seen_in(call, *extent)] for call, extent in zip(result.tool_calls, extents, strict=True)
    ]
    removed = [0.0] * len(tokens)
    if stretches := [each for own in values for each in own]:
        first, last = min(x.start for x in stretches), max(x.stop for x in stretches)
        request = request_for(plan, messages, may_call=True)
        output = yield scoring(
            replace(request, prompt=request.prompt.extended(tokens[:first])), [tokens[first:last]]
        )
        for index, score in enumerate(output.scores[0] if output.scores else (), first):
            removed[index] = score.logprob - result.logprobs[index].logprob
    calls = []
    for call, extent, own in zip(result.tool_calls, extents, values, strict=True):
        left = [math.exp(sum(removed[index] for index in each)) for each in own]
        chance = math.exp(sum(result.logprobs[index].logprob for index in covering(*extent)))
        sure = UNSURE if calling.tools[call.name].read_only else UNSURE_OF_A_CHANGE
        doubts: list[Doubt] = ["unsure"] if (chance := chance * math.prod(left)) < sure else []
        doubts += ["forced"] if min(left, default=1) < FORCED else []
        calls.append(replace(call, confidence=min(chance, 1), doubts=tuple(doubts)))
    return calls


def _seen_values(tool: ToolFunction, call: ToolCall) -> list[Any]:
    if SEEN not in (text := as_spec(tool.schema).text):
        return []
    nodes = read_findings(SchemaDocument(text), call.arguments, {}).walk()
    return [x.content for _, x in nodes if x.rules.get(SEEN) and x.content is not None]
