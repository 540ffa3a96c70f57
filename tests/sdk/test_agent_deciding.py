"""When an agent pushes the model, and which calls it withdraws. What the model thinks is given."""

from dataclasses import replace

import pytest

from typedraft import Agent, Tool, ToolCall, ToolError
from typedraft._agents import deciding
from typedraft._agents.second_looks import SecondLooks
from typedraft.testing import ScriptedLLM

LIST, TRACK = ToolCall("list_orders"), ToolCall("track", {"order_id": 1})
CANCEL = ToolCall("cancel", {"order_id": 1})


def list_orders() -> list:
    return [{"order_id": 1, "item": "kettle"}, {"order_id": 2, "item": "tent"}]


def track(order_id: int) -> str:
    if order_id > 2:
        raise ToolError("No such order.")
    return "lost"


def cancel(order_id: int) -> str:
    return "Cancelled."


def answered(value):
    return value
    yield


@pytest.fixture
def run(monkeypatch):
    def go(replies, chances, *, goal, sure=None, is_wanted=False, item="kettle", rule=False):
        def weighed(plan, messages, result):
            own = [(x, (sure or {}).get(x.name, 0.98)) for x in result.tool_calls]
            return answered(
                [replace(x, confidence=p, doubts=("unsure",) * (p < 0.5)) for x, p in own]
            )

        left = iter(chances)
        monkeypatch.setattr(deciding, "chance_of_calling", lambda *_: answered(next(left)))
        monkeypatch.setattr(deciding, "weighed_calls", weighed)
        monkeypatch.setattr(SecondLooks, "goal", lambda *_: answered({goal: 1.0}))
        monkeypatch.setattr(SecondLooks, "is_wanted", lambda *_: answered(is_wanted))
        monkeypatch.setattr(
            SecondLooks, "_chance_beside", lambda _, x: answered(9.0 * (x["item"] == item))
        )
        go.llm = ScriptedLLM(replies)
        tools = [list_orders, track, Tool(cancel, approval=rule)]
        return Agent(go.llm, tools, retries=0).run("go")

    return go


def test_the_model_is_pushed_until_the_goal_is_reached_and_no_further(run):
    done = run([LIST, TRACK, "Lost."], [0.2, 0.01, 0.3], goal="track")
    assert [(x.name, x.doubts) for x in done.doubtful] == [
        ("list_orders", ("pushed",)),
        ("track", ("pushed",)),
    ]
    assert run(["Hello."], [0.001], goal="track").value == "Hello."


def test_it_does_not_give_up_at_an_error_or_repeat_it(run):
    bad = ToolCall("track", {"order_id": 9})
    done = run([bad, bad, LIST, TRACK, "Lost."], [0.9, 0.01, 0.9, 0], goal="track")
    assert [x.failed for x in done.calls] == [True, False, False] and done.withdrawn == [bad]


@pytest.mark.parametrize("is_wanted", [False, True])
def test_a_pushed_change_needs_a_second_look(run, is_wanted):
    rest = ["Done."] if is_wanted else [TRACK, "Not done."]
    done = run([LIST, CANCEL, *rest], [0.9, 0.1, 0], goal="cancel", is_wanted=is_wanted)
    assert [call.name for call in done.calls] == ["list_orders", "cancel" if is_wanted else "track"]


def test_an_answer_is_told_of_a_change_that_was_withdrawn(run):
    done = run([CANCEL, LIST, "No."], [0.6, 0], goal="list_orders")
    assert done.withdrawn == [CANCEL] and "not carried out" not in str(done.messages)
    assert "cancel was not carried out" in run.llm.requests[-1][-1]["content"]


def test_a_read_is_aimed_at_the_record_that_is_meant_but_a_change_never_is(run):
    options = {"goal": "cancel", "item": "tent", "sure": {"cancel": 0.3}}
    done = run([LIST, CANCEL, TRACK, "Lost."], [0.9, 0.9, 0], **options)
    assert done.withdrawn == [CANCEL]
    assert (done.calls[1].arguments, done.calls[1].doubts) == ({"order_id": 2}, ("aimed",))


def test_a_rule_for_approval_sees_the_doubts(run):
    options = {"goal": "cancel", "rule": lambda arguments, call: bool(call.doubts)}
    assert run([CANCEL], [0.9], sure={"cancel": 0.3}, **options).pending == [CANCEL]
    assert not run([CANCEL, "Done."], [0.9, 0], **options).pending
