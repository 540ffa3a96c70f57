"""Gets the model's next turn, and keeps it on the job.

The engine first says how likely the model is to call. If it wants to, or if it would stop short of
the job's end, the masks demand a call, and the answer's schema stays out of sight. A call that is
not sound is withdrawn before it runs, and the model is asked again without that tool. The prompt
stays the same throughout, so it is computed once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeVar

from typedraft._agents.execution import sameness
from typedraft._agents.second_looks import SecondLooks
from typedraft._agents.steps import Ask, Complete, Steps, Stream
from typedraft._agents.transcript import Transcript
from typedraft._agents.trimming import trimmed
from typedraft._agents.weighing import chance_of_calling, weighed_calls
from typedraft._prompts.messages import checked_message
from typedraft._requests import dispatch
from typedraft._requests.options import read_options
from typedraft._requests.plan import Plan, make_plan
from typedraft._requests.result import Result, content_of
from typedraft._tools.call import ToolCall
from typedraft.decoding.errors import OutputValidationError, SchemaError, TruncatedError
from typedraft.engine.handle import Engine
from typedraft.engine.request import total_usage

T = TypeVar("T")
WANTED, TO_BEGIN, TO_GO_ON = 0.5, 0.05, 1e-5
"""Chances of calling. Below the first, the model is pushed only if it reaches one of the others."""
SURE = 0.9
"""A change that the model makes unpushed, and is so sure of, needs no second look."""
ASKED_FOR = 0.25
"""A tool with less chance of being the goal is taken not to have been asked for."""
NOT_DONE = "\n\n[{} was not carried out. Do not say that it was.]"
MOST_WITHDRAWN, MOST_PUSHED = 4, 4
"""In a turn, and in a run. Among dozens of tools, there is always another to be pushed to."""


@dataclass
class Turn:
    result: Result[Any]
    rest: str
    """Of its text, that has not been streamed."""


class Decider:
    def __init__(
        self,
        engine: Engine,
        transcript: Transcript,
        messages: list[dict[str, Any]],
        options: Mapping[str, Any],
        streamed: bool,
    ) -> None:
        self._engine, self._transcript = engine, transcript
        self._options, self._streamed = dict(options), streamed
        self._earlier, self._asked = transcript.earlier(), list[Result[Any]]()
        self._done = {call.name for call in self._earlier if not call.failed}
        self._looks = SecondLooks(plan := self._plan({}), transcript.run.messages)
        self._messages, transcript.run.trimmed = trimmed(plan, messages)

    def next_turn(self) -> Steps[Turn]:
        """Its usage is that of all the attempts."""
        turn = yield from self._decided()
        usage = reduce(total_usage, (result.usage for result in self._asked))
        return Turn(replace(turn.result, usage=usage), turn.rest)

    def _decided(self) -> Steps[Turn]:
        plan = self._plan({})
        offered = [tool.name for tool in plan.settings.calling.callable_tools]
        chance = (yield Ask(plan, chance_of_calling(plan, self._messages))) if offered else None
        if chance is None:
            return (yield from self._ask({}))
        if self._options.get("tool_choice", "auto") != "auto":
            return (yield from self._called(offered, 1.0)) or (yield from self._ask({}))
        if chance < WANTED:
            may_push = chance >= (TO_GO_ON if self._earlier else TO_BEGIN)
            offered = (yield from self._still_needed(offered)) if may_push else []
        if turn := (yield from self._called(offered, chance)):
            return turn
        yield from self._say_what_was_not_done()
        if chance < WANTED and not plan.answer:  # it may yet call, after a few words of its own
            turn = yield from self._ask(asked := self._with_logprobs())
            if not turn.result.tool_calls or (yield from self._keeps(turn.result, asked, WANTED)):
                return turn
        return (yield from self._ask({"tool_choice": "none"}))

    def _say_what_was_not_done(self) -> Steps[None]:
        """For this turn alone, lest the answer report a change that was withdrawn. Told of one that
        nobody asked for, a model apologises in place of answering."""
        tools = self._transcript.tools
        names = {call.name for call in self._transcript.run.withdrawn} - self._done
        changes = sorted(x for x in names if x in tools and not tools[x].only_reads)
        goal = (yield from self._goal()) if changes else {}
        if changes := [name for name in changes if goal.get(name, 1) >= ASKED_FOR]:
            *before, last = self._messages
            content = checked_message(last)["content"] + NOT_DONE.format(", ".join(changes))
            self._messages = [*before, {**last, "content": content}]

    def _still_needed(self, offered: list[str]) -> Steps[list[str]]:
        """The tools to push the model towards: none, unless the job seems unfinished."""
        has_failed = bool(self._earlier) and self._earlier[-1].failed
        pushed = sum("pushed" in call.doubts for call in self._transcript.run.calls)
        if pushed >= MOST_PUSHED or any(map(self._transcript.was_refused, self._earlier)):
            return []
        if not has_failed and (yield from self._is_done()):
            return []
        goal, tools = (yield from self._goal()), self._transcript.tools
        return [
            name
            for name in offered
            if name not in self._done and (tools[name].only_reads or goal.get(name, 0) >= WANTED)
        ] or [name for name in offered if has_failed and tools[name].only_reads]

    def _called(self, offered: list[str], chance: float) -> Steps[Turn | None]:
        """None if no tool is left that the model could make a sound call to."""
        is_named = self._options.get("tool_choice") in offered
        while offered and len(self._asked) < MOST_WITHDRAWN:
            demand = self._with_logprobs()
            if not is_named:
                demand |= {"tool_choice": "required", "allowed_tools": offered}
            if chance < WANTED or self._asked:  # a model that is made to call does not know to stop
                demand |= {"parallel_tool_calls": False}
            self._asked.append(result := (yield Complete(self._messages, self._options | demand)))
            if isinstance(result.error, SchemaError):  # no tool has anything to be called with
                return None
            if result.error or (yield from self._keeps(result, demand, chance)):
                return Turn(result, "")
            offered = yield from self._second_choices(offered)
        return None

    def _second_choices(self, offered: list[str]) -> Steps[list[str]]:
        """They never change anything. In place of a change that the model was sure of, they are
        only those that can look at what it would have changed."""
        tried, tools = self._transcript.run.withdrawn[-1], self._transcript.tools
        reads = [name for name in offered if name != tried.name and tools[name].only_reads]
        if tools[tried.name].only_reads:
            return reads
        if (yield from self._is_done()):
            return []
        about = {name: tools[name].schema.get("properties", {}).keys() for name in reads}
        return [name for name in reads if tried.doubts or about[name] & tried.arguments.keys()]

    def _is_done(self) -> Steps[bool]:
        """Whether the tools that finish the job have run."""
        goal = yield from self._goal()
        return sum(goal[name] for name in goal.keys() - self._done) < WANTED

    def _keeps(self, result: Result[Any], asked: Mapping[str, Any], chance: float) -> Steps[bool]:
        """Whether any of its calls is sound. It is left with those."""
        plan = self._plan(asked)
        calls = yield Ask(plan, weighed_calls(plan, self._messages, result))
        result.tool_calls = yield from self._sound_ones(calls, chance)
        self._transcript.run.withdrawn += calls[len(result.tool_calls) :][:1]
        return bool(result.tool_calls)

    def _sound_ones(self, calls: list[ToolCall], chance: float) -> Steps[list[ToolCall]]:
        """Up to the first that is not. A later call that is in doubt may need an earlier one's
        result."""
        sound: list[ToolCall] = []
        for call in calls:
            if sound and call.doubts:
                break
            if chance < WANTED:
                call = replace(call, doubts=(*call.doubts, "pushed"))
            if self._transcript.tools[call.name].only_reads and len(calls) == 1:
                call = yield from self._aimed(call)
            if not (yield from self._is_sound(call, chance)):
                break
            sound.append(call)
        return sound

    def _aimed(self, call: ToolCall) -> Steps[ToolCall]:
        """At the record that the request speaks of, if that has not been read yet."""
        if (call.confidence or 0) > 0.99 or not (better := (yield from self._better(call))):
            return call
        aimed = replace(call, arguments=call.arguments | better, doubts=(*call.doubts, "aimed"))
        is_known = sameness(aimed) in map(sameness, self._earlier)
        return call if is_known or not self._transcript.tools[call.name].takes(aimed) else aimed

    def _is_sound(self, call: ToolCall, chance: float) -> Steps[bool]:
        tool, same = self._transcript.tools[call.name], self._transcript.earlier(call)
        is_first_choice = chance >= WANTED and len(self._asked) == 1
        if "forced" in call.doubts or (same and not is_first_choice):
            return False
        if self._goes_in_circles(call):
            return False
        is_sure = chance >= WANTED and (call.confidence or 0) >= SURE
        if tool.only_reads or tool.approval is True or is_sure:
            return True
        goal = yield from self._goal()
        if (call.doubts and goal.get(call.name, 1) < ASKED_FOR) or (yield from self._better(call)):
            return False
        is_goal = goal.get(call.name, 0) >= min(max(goal.values(), default=0), WANTED)
        if is_goal and not call.doubts:
            return True
        return (yield from self._look(self._looks.is_wanted(tool, call, self._earlier)))

    def _goes_in_circles(self, call: ToolCall) -> bool:
        """It has just failed, or has just given the same result twice."""
        last = [x for x in self._earlier[-2:] if sameness(x) == sameness(call)]
        if last and last[-1] is self._earlier[-1] and last[-1].failed:
            return True
        is_polled = not self._transcript.tools[call.name].once
        return len(last) == 2 and last[0].result == last[1].result and not is_polled

    def _better(self, call: ToolCall) -> Steps[dict[str, Any]]:
        return self._look(self._looks.better_arguments(call, self._earlier))

    def _goal(self) -> Steps[dict[str, float]]:
        tools = self._plan({}).settings.calling.tools
        if (names := tuple(tools)) not in self._transcript.goals:
            goal = yield from self._look(self._looks.goal([*tools.values()]))
            self._transcript.goals[names] = goal
        return self._transcript.goals[names]

    def _look(self, question: dispatch.Steps[T]) -> Steps[T]:
        answer: T = yield Ask(self._looks.plan, question)
        return answer

    def _ask(self, changed: Mapping[str, Any]) -> Steps[Turn]:
        options = {**self._options, **changed}
        last = (yield Stream(self._messages, options)) if self._streamed else None
        # A stream is never retried, but what nobody has seen can be.
        is_mendable = last and isinstance(last.result.error, OutputValidationError | TruncatedError)
        if last and (last.text or not is_mendable):
            turn = Turn(last.result, last.delta)
        else:
            result = yield Complete(self._messages, options)
            turn = Turn(result, content_of(result))
        self._asked.append(turn.result)
        return turn

    def _with_logprobs(self) -> dict[str, Any]:
        return {"logprobs": self._options.get("logprobs") or 0}

    def _plan(self, changed: Mapping[str, Any]) -> Plan:
        options = {**self._options, **changed}
        schema = options.pop("schema")
        return make_plan(self._engine, read_options(None, options), schema)
