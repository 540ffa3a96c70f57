"""Gets the model's next turn, and carries out what a policy says about it.

    before_turn ──> the model writes ──> review_call, review_answer ──> the turn stands
         ^                                        │ withdrawn
         └──────── the model is told why ─────────┘

What the model is told here is for this turn alone, and stays out of the run's messages.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from typedraft._agents.call_odds import chance_of_calling, tool_odds, weighed_calls
from typedraft._agents.execution import sameness
from typedraft._agents.policy import Policy, PolicyTurn, Verdict
from typedraft._agents.run import AgentEvent, Intervention
from typedraft._agents.steps import Ask, CompleteStep, Steps, StreamStep, awaited
from typedraft._agents.transcript import Transcript
from typedraft._agents.trimming import trimmed
from typedraft._calls.dispatch import run_all_async
from typedraft._calls.follow_ups import chances_after
from typedraft._calls.options import read_options
from typedraft._calls.plan import Plan, make_plan
from typedraft._calls.prompts.messages import ERROR, Correction, correction
from typedraft._calls.result import Result, content_of
from typedraft._tools.call import Doubt, ToolCall, as_message_part
from typedraft.decoding.errors import (
    ConfigError,
    OutputValidationError,
    SchemaError,
    TruncatedError,
)
from typedraft.engine.handle import Engine
from typedraft.engine.request import total_usage

MOST_ATTEMPTS = 4
"""After so many withdrawals in one turn, the model has to answer."""


@dataclass
class ModelTurn:
    result: Result[Any]
    rest: str
    """Of its text, that has not been streamed."""


class TurnTaker:
    def __init__(
        self,
        engine: Engine,
        transcript: Transcript,
        policy: Policy | None,
        messages: list[dict[str, Any]],
        options: Mapping[str, Any],
        streamed: bool,
    ) -> None:
        self._engine, self._transcript, self._policy = engine, transcript, policy
        self._options, self._streamed = dict(options), streamed
        self._asked: list[Result[Any]] = []
        self._plan = self._plan_with({})
        self._messages, transcript.run.trimmed = trimmed(self._plan, messages)
        offered = {tool.name for tool in self._plan.settings.calling.callable_tools}
        self._may_call = bool(offered)
        self._view = PolicyTurn(
            run=transcript.run,
            system=options.get("system"),
            tools={x.name: x for x in options["tools"] if x.name in offered or not offered},
            calls=transcript.earlier(),
            score=self._score,
            tool_odds=self._tool_odds,
            notes=transcript.policy_notes,
        )

    def take(self) -> Steps[ModelTurn]:
        """Its usage is that of all the attempts."""
        for _ in range(MOST_ATTEMPTS):
            if turn := (yield from self._attempt()):
                break
        else:
            turn = yield from self._ask({"tool_choice": "none"})
        usage = reduce(total_usage, (result.usage for result in self._asked))
        return ModelTurn(replace(turn.result, usage=usage), turn.rest)

    def _attempt(self) -> Steps[ModelTurn | None]:
        """None if the model has to be asked again."""
        view, policy = self._view, self._policy
        is_free = self._may_call and self._options.get("tool_choice", "auto") == "auto"
        view.calling = None if self._may_call else 0.0
        if is_free and (policy or self._plan.answer):
            view.calling = yield Ask(self._plan, chance_of_calling(self._plan, self._messages))
        step = policy and (yield from self._checked(policy.before_turn(view), "remind", "push"))
        changed: dict[str, Any] = {}
        if step and step.kind == "push":
            if not is_free:
                step = None
            # A model that is made to call does not know when to stop.
            demand = {"tool_choice": "required", "parallel_tool_calls": False}
            changed = demand | {"allowed_tools": [*step.tools]} if step else {}
        elif step:
            self._messages = [*self._messages, Correction(role="user", content=step.reason)]
            if is_free and self._plan.answer:
                view.calling = yield Ask(self._plan, chance_of_calling(self._plan, self._messages))
        if is_free and self._plan.answer and view.calling is not None and not changed:
            # A schema's masks would turn the words that the model meant to write into a call.
            changed = {"tool_choice": "required" if view.calling >= 0.5 else "none"}
        if step:
            yield from self._record(step)
        turn = yield from self._ask(changed)
        if isinstance(turn.result.error, SchemaError) and changed.get("tool_choice") == "required":
            # No tool has anything to be called with.
            return None if step else (yield from self._ask({"tool_choice": "none"}))
        if turn.result.error:
            return turn
        if turn.result.tool_calls:
            return turn if (yield from self._keeps_calls(turn.result, changed)) else None
        return turn if (yield from self._keeps_answer(turn.result)) else None

    def _keeps_calls(self, result: Result[Any], changed: Mapping[str, Any]) -> Steps[bool]:
        """The result is left with those before the first that is withdrawn, since a later call may
        need an earlier one's result."""
        plan, calls = self._plan_with({**changed, **self._logprobs()}), result.tool_calls
        if result.reasoning is None:
            calls = yield Ask(plan, weighed_calls(plan, self._messages, result))
        result.tool_calls = []
        for call in calls:
            call = replace(call, doubts=(*call.doubts, *self._doubts_about(call, changed)))
            verdict = self._policy.review_call(self._view, call) if self._policy else None
            step = yield from self._checked(verdict, "withdraw", "aim")
            if step and step.kind == "withdraw":
                call = replace(call, reason=step.reason)
                self._transcript.run.withdrawn.append(call)
                yield from self._record(replace(step, call=call))
                self._messages = [*self._messages, *_refused(call)]
                break
            if step and self._may_aim(call, step):
                assert step.call
                doubts = (*call.doubts, "aimed")
                call = replace(
                    call, arguments=step.call.arguments, doubts=doubts, reason=step.reason
                )
                yield from self._record(replace(step, call=call))
            result.tool_calls.append(call)
        return bool(result.tool_calls)

    def _keeps_answer(self, result: Result[Any]) -> Steps[bool]:
        if not (self._policy and self._view.interventions):
            return True
        answer = content_of(result)
        if step := (
            yield from self._checked(self._policy.review_answer(self._view, answer), "withdraw")
        ):
            yield from self._record(step)
            told = correction(answer, OutputValidationError(step.reason))
            self._messages = [*self._messages, *told]  # type: ignore[list-item]
        return step is None

    def _doubts_about(self, call: ToolCall, changed: Mapping[str, Any]) -> list[Doubt]:
        view = self._view
        last = [each for each in view.calls[-2:] if sameness(each) == sameness(call)]
        has_failed = bool(last) and last[-1] is view.calls[-1] and last[-1].failed
        is_stale = len(last) == 2 and last[0].result == last[1].result
        was_withdrawn = any(
            x.kind == "withdraw" and x.call and sameness(x.call) == sameness(call)
            for x in view.interventions
        )
        found: dict[Doubt, bool] = {
            "pushed": "allowed_tools" in changed,
            "reminded": any(
                x.kind == "remind" or (not x.call and x.kind == "withdraw")
                for x in view.interventions
            ),
            "repeated": was_withdrawn
            or (self._transcript.tools[call.name].once and (has_failed or is_stale)),
        }
        return [doubt for doubt, holds in found.items() if holds]

    def _checked(self, verdict: Verdict, *kinds: str) -> Steps[Intervention | None]:
        step = yield from awaited(verdict)
        if step is None:
            return None
        if not isinstance(step, Intervention) or step.kind not in kinds:
            raise ConfigError(
                f"Here a policy returns None, or may {' or '.join(kinds)}, not {step!r:.100}."
            )
        for name in step.tools or [""] if step.kind == "push" else ():
            self._check_read_only(name, "push")
        return step

    def _may_aim(self, call: ToolCall, step: Intervention) -> bool:
        self._check_read_only(call.name, "aim")
        return step.call is not None and self._transcript.tools[call.name].takes(step.call)

    def _check_read_only(self, name: str, verb: str) -> None:
        if not (name in self._view.tools and self._view.tools[name].read_only):
            raise ConfigError(f"A policy may {verb} only a read-only tool, and {name!r} is none.")

    def _record(self, step: Intervention) -> Steps[None]:
        self._view.interventions.append(step)
        self._transcript.run.interventions.append(step)
        yield AgentEvent("intervention", call=step.call, intervention=step)

    async def _score(self, question: str, answers: Sequence[str]) -> list[float] | None:
        own = {name: self._options.get(name) for name in ("cache_salt", "adapter", "timeout")}
        plan = make_plan(self._engine, read_options(None, own), None, may_think=False)
        return (await run_all_async(plan, [chances_after(plan, question, "", answers)]))[0]

    async def _tool_odds(self) -> dict[str, float]:
        names = [*self._view.tools] if self._may_call else []
        return (await run_all_async(self._plan, [tool_odds(self._plan, self._messages, names)]))[0]

    def _ask(self, changed: Mapping[str, Any]) -> Steps[ModelTurn]:
        """After an intervention nothing is streamed, since the policy may withdraw it."""
        options = {**self._options, **changed, **self._logprobs()}
        is_streamed = self._streamed and not self._view.interventions
        last = (yield StreamStep(self._messages, options)) if is_streamed else None
        # A stream is never retried, but what nobody has seen can be.
        is_mendable = last and isinstance(last.result.error, OutputValidationError | TruncatedError)
        if last and (last.text or not is_mendable):
            turn = ModelTurn(last.result, last.delta)
        else:
            result = yield CompleteStep(self._messages, options)
            turn = ModelTurn(result, content_of(result))
        self._asked.append(turn.result)
        return turn

    def _logprobs(self) -> dict[str, Any]:
        return {"logprobs": self._options.get("logprobs") or 0}

    def _plan_with(self, changed: Mapping[str, Any]) -> Plan:
        options = {**self._options, **changed}
        schema = options.pop("schema")
        return make_plan(self._engine, read_options(None, options), schema)


def _refused(call: ToolCall) -> list[dict[str, Any]]:
    """As an error, whose words count for nothing that has to be `Seen`."""
    return [
        {"role": "assistant", "content": None, "tool_calls": [as_message_part(call)]},
        {"role": "tool", "tool_call_id": call.id, "content": f"{ERROR}{call.reason}"},
    ]
