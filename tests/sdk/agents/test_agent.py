"""The agent's loop, on `ScriptedLLM` as a user would test it."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel

from typedraft import (
    Agent,
    Choice,
    ConfigError,
    ModelError,
    OutputValidationError,
    Tool,
    ToolCall,
    ToolError,
    TruncatedError,
)
from typedraft.testing import ScriptedLLM


class Sum(BaseModel):
    total: int


def add(a: int, b: int = 1) -> dict:
    return {"sum": a + b}


def pay(amount: int) -> str:
    return f"paid {amount}"


async def collect(events):
    return [event async for event in events]


WAYS = {
    "run": lambda agent: agent.run("go"),
    "arun": lambda agent: asyncio.run(agent.arun("go")),
    "stream": lambda agent: [*agent.stream("go")][-1].run,
    "astream": lambda agent: asyncio.run(collect(agent.astream("go")))[-1].run,
}
each_way = pytest.mark.parametrize("go", WAYS.values(), ids=WAYS)


@each_way
def test_a_run(go):
    llm = ScriptedLLM([ToolCall("add", {"a": 2}), Sum(total=3)])
    run = go(Agent(llm, tools=[add], schema=Sum, system="Be exact."))
    [call] = run.calls
    assert (run.value, call.name, call.result) == (Sum(total=3), "add", '{"sum": 3}')
    function = {"name": "add", "arguments": '{"a": 2}'}
    assert json.loads(json.dumps(run.messages)) == [
        {"role": "user", "content": "go"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call.id, "content": '{"sum": 3}'},
        {"role": "assistant", "content": '{"total": 3}'},
    ]
    assert llm.requests[1][0]["content"].startswith("Be exact.")


def test_events_and_history():
    agent = Agent(llm := ScriptedLLM([ToolCall("add", {"a": 2}), "ok", "bye"]), [add])
    events = [*agent.stream("go")]
    assert [(e.kind, e.delta) for e in events] == [
        *[("call", ""), ("result", ""), ("text", "o"), ("text", "k"), ("done", "")]
    ]
    later = agent.run("thanks", history=events[-1].run.messages)
    assert (later.value, len(later.messages), len(llm.requests[-1])) == ("bye", 6, 5)


@each_way
def test_a_call_that_a_validator_refuses_is_asked_again_and_never_runs(go):
    def even(number):
        assert number % 2 == 0, "must be even"
        return number

    def half(number: Annotated[int, AfterValidator(even)]):
        return number // 2

    llm = ScriptedLLM([ToolCall("half", {"number": n}) for n in (3, 5, 4)] + ["2"])
    assert [call.result for call in go(Agent(llm, [half])).calls] == ["2"]
    assert "must be even" in llm.requests[2][-1]["content"]


def test_the_last_turn_must_answer():
    calls = [ToolCall("add", {"a": 1})] * 3
    llm = ScriptedLLM([*calls, "enough"])
    run = Agent(llm, [add], max_turns=3, tool_choice="required").run("go")
    assert (run.value, len(run.calls), run.turns[-1].attempts) == ("enough", 2, 2)


@each_way
def test_parallel_calls_run_at_once(go):
    barrier = threading.Barrier(3, timeout=20)

    def blocking():
        return barrier.wait()

    async def waiting():
        return await asyncio.to_thread(barrier.wait)

    tools = [Tool(blocking, once=False), waiting]
    llm = ScriptedLLM([[ToolCall("blocking"), ToolCall("waiting"), ToolCall("blocking")], "ok"])
    assert {call.result for call in go(Agent(llm, tools)).calls} == {"0", "1", "2"}


def test_async_tools_run_on_the_callers_loop_and_run_works_inside_one():
    loops = []

    async def where():
        loops.append(asyncio.get_running_loop())

    async def main():
        agent = Agent(ScriptedLLM([ToolCall("where"), "a"] * 2), [where])
        assert (await agent.arun("go")).value == agent.run("go").value == "a"
        assert loops[0] is asyncio.get_running_loop()

    asyncio.run(main())


@each_way
def test_tool_errors_time_outs_and_long_results_go_to_the_model(go):
    def fails():
        raise ToolError("no such city")

    def hangs():
        time.sleep(60)

    def rambles():
        return "x" * 150

    tools = [fails, Tool(hangs, timeout=0.05), rambles]
    llm = ScriptedLLM([[ToolCall("fails"), ToolCall("hangs"), ToolCall("rambles")], "sorry"])
    assert [(c.result, c.failed) for c in go(Agent(llm, tools, max_result_chars=100)).calls] == [
        ("Error: no such city", True),
        ("Error: no result after 0.05 seconds.", True),
        ("x" * 100 + "\n[50 more characters were cut.]", False),
    ]


@each_way
def test_any_other_exception_reaches_the_caller_with_the_transcript(go):
    broken = [TimeoutError("the tool's own")]

    def flaky():
        if broken:
            raise broken.pop()

    llm = ScriptedLLM([[ToolCall("flaky"), ToolCall("pay", {"amount": 5})], "ok"])
    agent = Agent(llm, [flaky, pay])
    with pytest.raises(TimeoutError, match="own") as caught:
        go(agent)
    assert caught.value.messages[-1]["content"] == "paid 5"
    assert [call.name for call in agent.resume(caught.value.messages).calls] == ["flaky"]


def test_approval():
    calls = [ToolCall("pay", {"amount": amount}) for amount in (5, 500, 900)]
    tool = Tool(pay, approval=lambda arguments: arguments["amount"] > 100)
    agent = Agent(ScriptedLLM([calls, "done"]), [tool])
    run = agent.run("go")
    assert ([call.result for call in run.calls], run.pending) == (["paid 5"], calls[1:])
    with pytest.raises(ConfigError, match="awaits approval"):
        _ = run.value
    with pytest.raises(ConfigError, match="has no result"):
        agent.run("more", history=run.messages)
    with pytest.raises(ConfigError, match="No call with the id"):
        agent.resume(run.messages, {"typo": True})
    first, second = (call.id for call in run.pending)
    run = agent.resume(run.messages, {first: True})
    assert ([call.result for call in run.calls], run.pending) == (["paid 500"], calls[2:])
    run = agent.resume(run.messages, {second: "Too much."})
    assert (run.value, run.calls[0].result) == ("done", "The user refused this call. Too much.")


def test_a_run_resumes_in_another_process_without_torch():
    run = Agent(ScriptedLLM([ToolCall("pay", {"amount": 7})]), [Tool(pay, approval=True)]).run("go")
    script = """
import json, sys
from typedraft import Agent, Tool
from typedraft.testing import ScriptedLLM
def pay(amount: int): return amount * 2
llm = ScriptedLLM([lambda messages: int(messages[-1]["content"])])
run = Agent(llm, [Tool(pay, approval=True)], schema=int).resume(json.loads(sys.argv[1]), True)
print(run.value, "torch" in sys.modules)
"""
    command = [sys.executable, "-c", script, json.dumps(run.messages)]
    assert subprocess.check_output(command, text=True) == "14 False\n"


def test_scripted_replies_meet_real_validation():
    llm = ScriptedLLM([{"total": "many"}, '{"total": 4}', "b", "c", "1234", ModelError("down")])
    result = llm.complete("x", schema=Sum)
    assert (result.value, result.attempts) == (Sum(total=4), 2)
    assert llm.complete("x", schema=Literal["a", "b"]).probabilities == {"b": 1, "a": 0}
    with pytest.raises(OutputValidationError):
        llm.generate("x", schema=Choice(["a", "b"]), retries=0)
    with pytest.raises(TruncatedError):
        llm.generate("x", schema=int, max_tokens=2)
    with pytest.raises(ModelError, match="down"):
        llm.generate("x")
    with pytest.raises(ConfigError, match="no reply for request 7"):
        llm.generate("x")


@pytest.mark.parametrize("call", [ToolCall("rain"), ToolCall("add"), ToolCall("add", {"c": 1})])
def test_a_scripted_call_must_be_valid_too(call):
    result = ScriptedLLM([call]).complete("x", tools=[add], retries=0)
    assert (type(result.error), result.tool_calls) == (OutputValidationError, [])
