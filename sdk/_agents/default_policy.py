"""The policy that an agent has unless it is given another.

Inside a conversation, a small model is carried along by its own last turns: it stops early, and
reports what it only meant to do. Asked afresh, it knows better what the user wants. So each
decision here rests on a short question to the model, which is only scored.
"""

import asyncio
import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from typedraft._agents.execution import sameness
from typedraft._agents.policy import PolicyTurn
from typedraft._agents.run import Intervention
from typedraft._calls.follow_ups import shares
from typedraft._calls.prompts.messages import REFUSAL, checked_message
from typedraft._tools.call import ToolCall

LIKELY = 0.5
"""What the model would say or do, if it took the likelier side."""
CLEAR_YES = 0.85
"""A small model leans to yes or to no whatever it is asked, but faintly."""
TO_BEGIN = 0.05
"""A model with lower odds on any call at all is left to answer, as it would a greeting."""
CLEARLY = 20
"""A record is the one that is meant if the request is so many times as likely beside it."""
MOST_PUSHES = 4
"""In a run. Among dozens of tools, there is always another to be pushed to."""
MOST_RECORDS, QUOTED_CHARS = 16, 600
"""These bound the time of a question about records. A request is never shortened."""
SHORT_REPLY = 40
"""A message of fewer characters, such as "Yes, go ahead", means little without what it answers."""
NO_TOOL = "none"
NOT_ASKED_FOR = "Go on with what the user has asked for."


class DefaultPolicy:
    """Pushes a model that stops early into a read, reminds it of a change that is still undone,
    and takes a second look at a change that it was in doubt about."""

    def __repr__(self) -> str:
        return "DefaultPolicy()"

    async def before_turn(self, turn: PolicyTurn) -> Intervention | None:
        if turn.calling is None or turn.calling >= LIKELY:
            return None
        if not (turn.calls or turn.interventions or turn.calling >= TO_BEGIN):
            return None
        done = {call.name for call in turn.calls if not call.failed}
        stopped = {x.name for x in turn.calls if str(x.result).startswith(REFUSAL)}
        stopped |= {x.name for x in turn.run.withdrawn if "forced" not in x.doubts}
        goals = await _goals(turn)
        undone = {name: chance for name, chance in goals.items() if name not in done | stopped}
        has_changed = any(name in turn.tools and not turn.tools[name].read_only for name in done)
        has_failed = bool(turn.calls) and turn.calls[-1].failed
        # A change that the model made by itself is a better sign of the goal than its guess.
        is_over = has_changed and sum(goals.get(name, 0) for name in done) < LIKELY
        if is_over or (sum(undone.values()) < LIKELY and not has_failed):
            return None
        odds = await turn.tool_odds()
        needed = [
            name
            for name in sorted(odds, key=lambda name: -odds[name])
            if name not in done | stopped
            if turn.tools[name].read_only or undone.get(name, 0) >= LIKELY
        ]
        tried = {each.kind for each in turn.interventions}
        if not needed or sum(x.kind == "push" for x in turn.run.interventions) >= MOST_PUSHES:
            return None
        if not turn.tools[needed[0]].read_only and "remind" not in tried:
            reason = (
                f"You have not called {needed[0]} yet. If my request asks for that, call it now."
            )
            return Intervention("remind", f"{reason} If not, answer my request.")
        reads = [name for name in needed if turn.tools[name].read_only]
        if reads and "push" not in tried:
            return Intervention(
                "push", "The request needs more than has been looked up.", tools=reads
            )
        return None

    async def review_call(self, turn: PolicyTurn, call: ToolCall) -> Intervention | None:
        if "forced" in call.doubts:
            return _withdrawn(call, "It has a value that nobody has given. Look that up first.")
        if "repeated" in call.doubts:
            return _withdrawn(call, "It has just been tried, and would end the same way.")
        if turn.tools[call.name].read_only:
            return await _aimed(turn, call)
        # Where no tool is declared read-only, the call may well be a look-up, which no ban covers.
        is_a_change = "reminded" in call.doubts or any(x.read_only for x in turn.tools.values())
        if not call.doubts or (not is_a_change and (call.confidence or 0) >= LIKELY):
            return None
        if await _better_arguments(turn, call):
            return _withdrawn(call, "The request speaks of another record than this one.")
        facts = "".join(f"{_written(x)} gave: {x.result}\n" for x in turn.calls if not x.failed)
        yes = await _chance_of_yes(
            turn,
            f"{facts}\nNext step: {_written(call)}: {_summary(turn, call.name)}\n\n"
            f"{_request(turn)}\n\nDoes the next step do what the user told us to do?",
        )
        if yes is None:
            return _withdrawn(call, NOT_ASKED_FOR) if "reminded" in call.doubts else None
        least = LIKELY if is_a_change else 1 - CLEAR_YES
        return None if yes >= least else _withdrawn(call, NOT_ASKED_FOR)

    async def review_answer(self, turn: PolicyTurn, answer: str) -> Intervention | None:
        goals = await _goals(turn)
        meant = [*(x.name for x in turn.run.withdrawn), *(x for x in goals if goals[x] >= LIKELY)]
        done = {call.name for call in turn.calls if not call.failed}
        undone = [x for x in meant if x in turn.tools.keys() - done and not turn.tools[x].read_only]
        if not undone or any(x.kind == "withdraw" and not x.call for x in turn.interventions):
            return None
        question = (
            f"The action: {_summary(turn, undone[0])}\n\nThe reply: {answer}\n\n"
            "Does the reply say that this action has been carried out?"
        )
        if (await _chance_of_yes(turn, question) or 0) < CLEAR_YES:
            return None
        return Intervention(
            "withdraw",
            f"{undone[0]} has not been carried out, so the answer must not say that it was.",
        )


async def _goals(turn: PolicyTurn) -> dict[str, float]:
    """Each tool's chance of being one that finishes the job, which may take several changes."""
    if (key := ("goals", *turn.tools)) in turn.notes:
        return dict(turn.notes[key])
    listed = "Tools:\n" + "\n".join(f"{name}: {_summary(turn, name)}" for name in turn.tools)
    *earlier, request = [each["content"] for each in _spoken(turn)[-3:]] or [""]
    request = "\n".join([*earlier, request]) if len(request) < SHORT_REPLY else request
    question = (
        f"{listed}\n\nSeveral may be called in a row. Which one gives what the request asks for in "
        f"the end? Answer with its name alone, or with {NO_TOOL}.\n\nRequest: {request}"
    )
    *chances, none = shares(await turn.score(question, [*turn.tools, NO_TOOL]) or [0.0])
    goals = {
        x: p / (1 - none) for x, p in zip(turn.tools, chances, strict=False) if none < CLEAR_YES
    }
    named = sorted(goals, key=lambda name: -goals[name])[:1]
    question = (
        f"{listed}\n\nWhich of them does the request ask for? Answer with their names alone, "
        f"separated by commas.\n\nRequest: {request}"
    )
    while named and (
        others := [x for x, tool in turn.tools.items() if not (tool.read_only or x in named)]
    ):
        answers = [", ".join(named), *(", ".join([*named, name]) for name in others)]
        scores = await turn.score(question, answers)
        if not scores or (chance := math.exp(max(scores[1:]) - scores[0])) < LIKELY:
            break
        named.append(others[scores[1:].index(max(scores[1:]))])
        goals[named[-1]] = max(goals[named[-1]], chance)
    turn.notes[key] = goals
    return goals


async def _aimed(turn: PolicyTurn, call: ToolCall) -> Intervention | None:
    """A small model reads the first record of a list, whichever the request speaks of."""
    if (call.confidence or 1) > 0.99 or not (better := await _better_arguments(turn, call)):
        return None
    aimed = replace(call, arguments=call.arguments | better)
    if sameness(aimed) in map(sameness, turn.calls):
        return None
    return Intervention("aim", "The request speaks of another record than the model chose.", aimed)


async def _better_arguments(turn: PolicyTurn, call: ToolCall) -> dict[str, Any]:
    """Asked which record it means, a small model goes by their order. So this compares how likely
    the request is beside each."""
    better, request = {}, _spoken(turn)[-1]["content"]
    for name, value in call.arguments.items() if len(request) <= QUOTED_CHARS else ():
        lists = (each for x in turn.calls[::-1] for each in _lists_in(x.result, name))
        records = next((x for x in lists if value in (record[name] for record in x)), [])
        if not 2 <= len(records) <= MOST_RECORDS:
            continue
        shown = (json.dumps(record, ensure_ascii=False)[:QUOTED_CHARS] for record in records)
        asked = (turn.score(f"{each}\n\nWrite a message about it.", [request]) for each in shown)
        scores = [each[0] for each in await asyncio.gather(*asked) if each]
        if len(scores) == len(records):
            own = max(x for x, record in zip(scores, records, strict=True) if record[name] == value)
            if max(scores) - own > math.log(CLEARLY):
                better[name] = records[scores.index(max(scores))][name]
    return better


async def _chance_of_yes(turn: PolicyTurn, question: str) -> float | None:
    scores = await turn.score(f"{question.lstrip()} Answer Yes or No.", ["Yes", "No"])
    return shares(scores)[0] if scores else None


def _withdrawn(call: ToolCall, why: str) -> Intervention:
    return Intervention("withdraw", f"{call.name} was not run. {why}", call)


def _spoken(turn: PolicyTurn) -> list[Any]:
    messages = map(checked_message, turn.run.messages)
    return [x for x in messages if x["role"] != "tool" and x["content"] and not x.get("tool_calls")]


def _request(turn: PolicyTurn) -> str:
    """With the instructions and all that was said before it, since a ban may stand anywhere."""
    *earlier, last = _spoken(turn) or [{"content": ""}]
    lines = [f"Instructions: {turn.system}"] * bool(turn.system)
    lines += [f"Earlier, the {each['role']} wrote: {each['content']}" for each in earlier]
    return "\n".join([*lines, f"The user wrote: {last['content']}"])


def _summary(turn: PolicyTurn, name: str) -> str:
    return " ".join(turn.tools[name].description.split())[:QUOTED_CHARS] or name


def _written(call: ToolCall) -> str:
    return f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})"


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
