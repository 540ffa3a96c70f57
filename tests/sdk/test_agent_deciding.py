"""When an agent pushes the model, and which calls it withdraws. What the model thinks is given."""

from dataclasses import replace

import pytest

from typedraft import Agent, Tool, ToolCall, ToolError
from typedraft._agents import deciding, second_looks
from typedraft._agents.second_looks import SecondLooks
from typedraft._llm import engine_of
from typedraft._requests.dispatch import run_all
from typedraft._requests.options import read_options
from typedraft._requests.plan import make_plan
from typedraft._tools.tool import function_of, read_tools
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
        goals = {name: float(name in goal) for name in ("list_orders", "track", "cancel")}
        monkeypatch.setattr(deciding, "chance_of_calling", lambda *_: answered(next(left)))
        monkeypatch.setattr(deciding, "weighed_calls", weighed)
        monkeypatch.setattr(SecondLooks, "goal", lambda *_: answered(goals))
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


@pytest.mark.parametrize("is_wanted", [False, True])
def test_an_unsure_change_needs_a_second_look_though_its_tool_is_the_goal(run, is_wanted):
    options = {"goal": "cancel", "sure": {"cancel": 0.1}, "is_wanted": is_wanted}
    rest = ["Done."] if is_wanted else [TRACK, "Not done."]
    done = run([LIST, CANCEL, *rest], [0.9, 0.6, 0], **options)
    assert [call.name for call in done.calls] == ["list_orders", "cancel" if is_wanted else "track"]


def test_an_answer_is_told_of_a_change_that_was_withdrawn(run):
    done = run([LIST, CANCEL, TRACK, "No."], [0.9, 0.1, 0], goal="cancel")
    assert done.withdrawn == [CANCEL] and "not carried out" not in str(done.messages)
    assert "cancel was not carried out" in run.llm.requests[-1][-1]["content"]


def test_a_change_that_nobody_asked_for_goes_without_a_word_or_another_call(run):
    options = {"goal": "list_orders", "sure": {"cancel": 0.3}, "is_wanted": True}
    done = run([LIST, CANCEL, "A kettle and a tent."], [0.9, 0.6], **options)
    assert done.withdrawn == [CANCEL] and len(done.calls) == 1
    assert "not carried out" not in str(run.llm.requests)


def test_a_change_that_the_model_is_sure_of_runs_though_it_is_not_the_last(run):
    done = run([CANCEL, LIST, "Done."], [0.6, 0.9, 0], goal="list_orders")
    assert [call.name for call in done.calls] == ["cancel", "list_orders"]


def test_a_read_that_gives_the_same_twice_is_not_made_a_third_time(run):
    done = run([LIST, LIST, LIST, TRACK, "Lost."], [0.9, 0.9, 0.9, 0], goal="track")
    assert [call.name for call in done.calls] == ["list_orders", "list_orders", "track"]


def test_among_many_tools_pushing_ends(run, monkeypatch):
    monkeypatch.setattr(deciding, "MOST_PUSHED", 1)
    assert len(run([LIST, "Hm."], [0.2, 0.2], goal="track").calls) == 1


def test_a_request_may_have_several_goals_and_only_a_short_reply_needs_its_context(monkeypatch):
    def text_chances(plan, question, replies):
        asked.append(question)
        likely = {"cancel": -0.1, "cancel, refund": -0.2}
        return answered([likely.get(reply, -9.0) for reply in replies])

    asked, llm = [], ScriptedLLM([])
    monkeypatch.setattr(second_looks, "text_chances", text_chances)
    tools = [track, cancel, Tool(cancel, name="refund"), Tool(cancel, name="resend")]
    functions = [*map(function_of, read_tools(tools).values())]
    plan = make_plan(engine_of(llm), read_options(None, {}), None)
    before = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Shall I?"}]
    for last in ("Yes.", "Cancel the order of the kettle, and then refund it."):
        looks = SecondLooks(plan, [*before, {"role": "user", "content": last}])
        [goal] = run_all(plan, [looks.goal(functions)])
        assert [name for name in goal if goal[name] > 0.5] == ["cancel", "refund"]
        assert ("Shall I?" in asked[-1]) == (last == "Yes.")


def test_a_read_is_aimed_at_the_record_that_is_meant_but_a_change_never_is(run):
    options = {"goal": "cancel", "item": "tent", "sure": {"cancel": 0.3}, "is_wanted": True}
    done = run([LIST, CANCEL, TRACK, "Lost."], [0.9, 0.9, 0], **options)
    assert done.withdrawn == [CANCEL]
    assert (done.calls[1].arguments, done.calls[1].doubts) == ({"order_id": 2}, ("aimed",))


def test_a_rule_for_approval_sees_the_doubts(run):
    options = {
        "goal": "cancel",
        "is_wanted": True,
        "rule": lambda arguments, call: bool(call.doubts),
    }
    assert run([CANCEL], [0.9], sure={"cancel": 0.3}, **options).pending == [CANCEL]
    assert not run([CANCEL, "Done."], [0.9, 0], **options).pending
