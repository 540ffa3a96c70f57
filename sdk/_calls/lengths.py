"""Finds a string that the masks ended at its `maxLength`, where the model would have gone on."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from typedraft._calls.follow_ups import scoring
from typedraft._calls.plan import Plan
from typedraft._schemas.parts import branches, part_at
from typedraft._tools.call import ToolCall
from typedraft.decoding.errors import OutputValidationError
from typedraft.engine.request import Output, Request
from typedraft.grammars.json_text import leaves
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.specs import JsonSchema

NEAR = 16
"""A string that has room for so many more characters has room for nearly any token."""
FIXED_FORMS = {"enum", "const", "pattern"}


def cut_string(
    plan: Plan, request: Request, output: Output, content: str, calls: Sequence[ToolCall]
) -> Generator[Request, Output, OutputValidationError | None]:
    """`content` is the answer as JSON. It scores the last tokens of each string near its limit."""
    vocabulary = plan.engine.tokenizer.vocabulary
    for pointer, value, limit in _near_their_limits(plan, content, calls):
        written = vocabulary.decode(output.token_ids)
        spellings = (
            x.encode(errors="replace") for x in (dumps(value)[1:], value + "<", value + "\n")
        )
        if not (found := next((x for x in spellings if x in written), None)):
            continue
        start = written.rindex(found)
        end, room = start + len(found) - 1, limit - len(value)
        edges = [*accumulate((len(vocabulary.pieces[x]) for x in output.token_ids), initial=0)]
        first = bisect_left(edges, max(start, end + room - NEAR))
        tokens = output.token_ids[first : bisect_right(edges, end)]
        if not tokens or len(request.prompt) + first + len(tokens) > plan.engine.info.context:
            continue
        so_far = replace(request, prompt=request.prompt.extended(output.token_ids[:first]))
        scored = yield replace(scoring(so_far, [tokens]), top_logprobs=1)
        for at, score in zip(
            edges[first:], scored.scores[0] if scored.scores else (), strict=False
        ):
            wanted = vocabulary.pieces[score.top[0][0]].partition(b'"')[0] if score.top else b""
            if score.rank > 1 and _chars(wanted) > room + _chars(written[at:end]):
                return OutputValidationError(
                    f"The text at {pointer or 'the top level'} does not end within {limit} "
                    "characters. It must be much shorter."
                )
    return None


def _near_their_limits(
    plan: Plan, content: str, calls: Sequence[ToolCall]
) -> Iterator[tuple[str, str, int]]:
    turn, answer = plan.constraint and plan.constraint.turn, plan.answer and plan.answer.spec
    values: list[tuple[JsonSchema, Any]] = []
    if calls and turn:
        values = [(dict(turn.tools)[call.name], call.arguments) for call in calls]
    elif isinstance(answer, JsonSchema) and '"maxLength"' in answer.text and content:
        values = [(answer, json.loads(content))]
    for schema, whole in (each for each in values if '"maxLength"' in each[0].text):
        document = SchemaDocument(schema.text)
        for pointer, value in leaves(whole):
            if isinstance(value, str) and (part := part_at(document, pointer)):
                rules = {k: v for each in branches(document, part) for k, v in each.schema.items()}
                limit = rules.get("maxLength", len(value) + NEAR)
                if 0 <= limit - len(value) < NEAR and FIXED_FORMS.isdisjoint(rules):
                    yield pointer, value, limit


def _chars(data: bytes) -> int:
    return len(data.decode(errors="replace").rstrip("\n"))
