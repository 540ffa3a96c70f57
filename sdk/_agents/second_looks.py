"""Short questions to the model about the job, asked apart from the conversation and only scored.

Inside a conversation a small model is carried along by its own last turns. Asked afresh, it knows
better what the user wants.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from typedraft._prompts.messages import checked_message
from typedraft._requests.dispatch import Steps, Together
from typedraft._requests.follow_ups import shares, text_chances
from typedraft._requests.options import read_options
from typedraft._requests.plan import Plan, make_plan
from typedraft._tools.call import ToolCall
from typedraft._tools.function import ToolFunction

QUOTED_CHARS, MOST_RECORDS = 600, 16
SHORT_REPLY = 40
"""A message of fewer characters, such as "Yes, go ahead", means little without what it answers."""
APPROVING = 0.85
"""A small model says yes to most things, but faintly."""
CLEARLY = 20
"""A record is the one that is meant if the request is so many times as likely beside it."""


class SecondLooks:
    def __init__(self, plan: Plan, messages: Sequence[Mapping[str, Any]]) -> None:
        salt = plan.settings.params.cache_salt
        settings = replace(read_options(None, {"cache_salt": salt}), adapter=plan.settings.adapter)
        self.plan = make_plan(plan.engine, settings, None, may_think=False)
        said = [x for x in map(checked_message, messages) if x["role"] in ("user", "assistant")]
        spoken = [x for x in said if x["content"] and not x.get("tool_calls")]
        is_reply = spoken and len(spoken[-1]["content"]) < SHORT_REPLY
        quoted = spoken[-3:] if is_reply else spoken[-1:]
        self._request = "\n".join(x["content"][-QUOTED_CHARS:] for x in quoted)

    def goal(self, tools: Sequence[ToolFunction]) -> Steps[dict[str, float]]:
        """Each tool's chance of being one that finishes the job, which may take several changes.
        Empty if there is no saying."""
        listed = "Tools:\n" + "\n".join(f"{tool.name}: {_summary(tool)}" for tool in tools)
        question = (
            f"{listed}\n\nSeveral may be called in a row. Which one gives what the request "
            f"asks for in the end? Answer with its name alone.\n\nRequest: {self._request}"
        )
        names = [tool.name for tool in tools]
        if not (scores := (yield from text_chances(self.plan, question, names))):
            return {}
        goal = dict(zip(names, shares(scores), strict=True))
        question = (
            f"{listed}\n\nWhich of them does the request ask for? Answer with their names alone, "
            f"separated by commas.\n\nRequest: {self._request}"
        )
        named = [max(goal, key=goal.__getitem__)]
        while others := [x.name for x in tools if not (x.only_reads or x.name in named)]:
            answers = [", ".join(named), *(", ".join([*named, name]) for name in others)]
            scores = yield from text_chances(self.plan, question, answers)
            if not scores or (chance := math.exp(max(scores[1:]) - scores[0])) < 0.5:
                break
            named.append(others[scores[1:].index(max(scores[1:]))])
            goal[named[-1]] = max(goal[named[-1]], chance)
        return goal

    def is_wanted(
        self, tool: ToolFunction, call: ToolCall, earlier: Sequence[ToolCall]
    ) -> Steps[bool]:
        facts = "".join(
            f"{_written(x)} gave: {str(x.result)[:QUOTED_CHARS]}\n" for x in earlier if not x.failed
        )
        question = (
            f"{facts}\nNext step: {_written(call)}: {_summary(tool)}\n\n"
            f"The user wrote: {self._request}\n\n"
            "Does the next step do what the user told us to do? Answer Yes or No."
        )
        scores = yield from text_chances(self.plan, question.lstrip(), ["Yes", "No"])
        return scores is not None and shares(scores)[0] >= APPROVING

    def better_arguments(
        self, call: ToolCall, earlier: Sequence[ToolCall]
    ) -> Steps[dict[str, Any]]:
        """Those that name one record of a list, while the request clearly speaks of another."""
        better = {}
        for name, value in call.arguments.items():
            lists = (each for x in earlier[::-1] for each in _lists_in(x.result, name))
            records = next((x for x in lists if value in (record[name] for record in x)), [])
            if not 2 <= len(records) <= MOST_RECORDS:
                continue
            scores = yield Together([self._chance_beside(record) for record in records])
            if None in scores:
                continue
            own = max(x for x, record in zip(scores, records, strict=True) if record[name] == value)
            if max(scores) - own > math.log(CLEARLY):
                better[name] = records[scores.index(max(scores))][name]
        return better

    def _chance_beside(self, record: Mapping[str, Any]) -> Steps[float | None]:
        """Of the request. Asked which record it means, a small model goes by their order."""
        shown = json.dumps(record, ensure_ascii=False)[:QUOTED_CHARS]
        question = f"{shown}\n\nWrite a message about it."
        scores = yield from text_chances(self.plan, question, [self._request[-QUOTED_CHARS:]])
        return scores[0] if scores else None


def _summary(tool: ToolFunction) -> str:
    return " ".join(tool.description.split())[: QUOTED_CHARS // 2]


def _written(call: ToolCall) -> str:
    return f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)[:QUOTED_CHARS]})"


def _lists_in(result: str | None, key: str) -> Iterator[list[dict[str, Any]]]:
    """The lists of records with that key, at any depth of a result that is JSON."""

    def lists(value: Any) -> Iterator[list[dict[str, Any]]]:
        if isinstance(value, list) and all(isinstance(x, dict) and key in x for x in value):
            yield value
        elif isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from lists(inner)

    with contextlib.suppress(ValueError, RecursionError):
        yield from lists(json.loads(result or ""))
