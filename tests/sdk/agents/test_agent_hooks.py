"""What a program can add to an agent: hooks, checks, limits and tracing."""

import asyncio
import json
import sqlite3
import time
from typing import Annotated, Literal

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import AfterValidator, BaseModel

from typedraft import Agent, OutputValidationError, RequestTimeoutError, Tool, ToolCall
from typedraft.testing import ScriptedLLM


def add(a: int) -> int:
    return a + 1


def pay(amount: int) -> str:
    return f"paid {amount}"


def adds(count):
    return [ToolCall("add", {"a": a}) for a in range(count)]


def test_prepare_picks_each_turns_tools_and_instructions():
    def prepare(turn):
        turn.tools = ["pay"] if turn.run.calls else ["add"]
        turn.system = f"{turn.context} {turn.number}"

    early = ToolCall("pay", {"amount": 1})
    llm = ScriptedLLM([early, *adds(1), early, "ok"])
    run = Agent(llm, [add, pay], prepare=prepare).run("go", context="Turn")
    assert [call.name for call in run.calls] == ["add", "pay"]
    assert [asked[0]["content"] for asked in llm.requests] == [
        "Turn 0",
        "Turn 0",
        "Turn 1",
        "Turn 2",
    ]


def test_a_check_sends_an_answer_back():
    async def check(answer, run):
        return None if run.calls else "Nothing has been paid."

    llm = ScriptedLLM(["Paid.", ToolCall("pay", {"amount": 1}), "Paid now."])
    run = Agent(llm, [pay], check=check).run("go")
    assert run.value == "Paid now." and "Nothing has been paid." in llm.requests[1][-1]["content"]
    assert "Paid." not in json.dumps(run.messages)
    with pytest.raises(OutputValidationError, match="Nothing has been paid"):
        Agent(ScriptedLLM(["Paid."] * 2), [pay], check=check).run("go", retries=1)


def test_validators_get_the_context():
    def is_known(name, info):
        assert name in info.context, "unknown"
        return name

    class Pick(BaseModel):
        name: Annotated[str, AfterValidator(is_known)]

    llm = ScriptedLLM([{"name": "a"}, {"name": "b"}])
    assert llm.generate("x", schema=Pick, context={"b"}).name == "b"


def test_a_call_can_be_refused_before_anyone_is_asked():
    tool = Tool(
        pay, approval=True, check=lambda given: "Too much." if given["amount"] > 9 else None
    )
    llm = ScriptedLLM([ToolCall("pay", {"amount": 50}), ToolCall("pay", {"amount": 5})])
    run = Agent(llm, [tool]).run("go")
    assert run.calls[0].failed and "Too much." in run.calls[0].result
    assert [call.arguments for call in run.pending] == [{"amount": 5}]


def test_a_change_that_is_repeated_runs_again_only_if_the_model_insists():
    paid = []
    again = ToolCall("pay", {"amount": 3})
    tool = Tool(lambda amount: paid.append(amount), name="pay")
    Agent(ScriptedLLM([again, again, "ok"]), [tool]).run("go")
    assert paid == [3]
    Agent(ScriptedLLM([again, again, again, "ok"]), [tool]).run("go")
    assert paid == [3, 3, 3]


@pytest.mark.parametrize("limit", [{"max_calls": 2}, {"max_turns": 3}])
def test_a_limit_forces_an_answer_and_says_so(limit):
    run = Agent(ScriptedLLM([*adds(3), "ok"]), [add], **limit).run("go")
    assert (len(run.calls), run.value, [run.limit]) == (2, "ok", [*limit])
    assert Agent(ScriptedLLM([*adds(1), "ok"]), [add], **limit).run("go").limit is None


def test_limits_go_on_across_a_pause():
    agent = Agent(ScriptedLLM([*adds(1), "ok"]), [Tool(add, approval=True)], max_total_tokens=20)
    saved = json.dumps(agent.run("go").messages)
    run = agent.resume(json.loads(saved), True)
    assert run.limit == "max_total_tokens" and "typedraft" not in json.dumps(run.messages)


def test_the_timeout_is_for_the_whole_run():
    slow = Tool(lambda a: time.sleep(0.2), name="add")
    with pytest.raises(RequestTimeoutError) as raised:
        Agent(ScriptedLLM([*adds(7), "ok"]), [slow], timeout=0.5).run("go")
    assert len(raised.value.messages) < 8


def test_a_run_has_options_of_its_own_and_an_agent_closes_asynchronously():
    async def main():
        async with Agent(llm, [add], system="Usual.") as agent:
            await agent.arun("go", system="Own.")
            await agent.arun("go")

    llm = ScriptedLLM(["a", "b"])
    asyncio.run(main())
    assert [asked[0]["content"] for asked in llm.requests] == ["Own.", "Usual."]


def test_rows_of_a_database_are_shown_by_their_values():
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.row_factory = sqlite3.Row
    tool = Tool(lambda: database.execute("SELECT 7 AS id").fetchall(), name="rows")
    [call] = Agent(ScriptedLLM([ToolCall("rows"), "ok"]), [tool]).run("go").calls
    assert call.result == '[{"id": 7}]'


def test_the_schema_is_not_shown_before_the_first_call():
    class Receipt(BaseModel):
        refunded: bool

    llm = ScriptedLLM([*adds(1), Receipt(refunded=True)])
    Agent(llm, [add], schema=Receipt).run("go")
    assert ["refunded" in json.dumps(asked) for asked in llm.requests] == [False, True]


def test_spans_follow_the_conventions_and_hold_no_text_unless_asked(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)

    def spans():
        exporter.clear()
        Agent(ScriptedLLM([*adds(1), "ok"]), [add]).run("a secret")
        return exporter.get_finished_spans()

    *inner, whole = spans()
    assert [span.name for span in inner] == ["chat script", "execute_tool add", "chat script"]
    assert {span.parent.span_id for span in inner} == {whole.context.span_id}
    assert inner[0].attributes["gen_ai.usage.output_tokens"] > 0
    assert not any("secret" in span.to_json() for span in (*inner, whole))
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    assert "secret" in spans()[0].to_json()


def test_a_streamed_answer_shows_no_half_written_number_or_choice():
    class Bill(BaseModel):
        note: str
        total: float
        state: Literal["paid", "paid in part"]
        is_due: bool

    whole = {"note": 'A "b" 1', "total": 1250.5, "state": "paid in part", "is_due": False}
    events = Agent(ScriptedLLM([whole]), [add], schema=Bill).stream("go")
    shown = [event.data for event in events if event.data]
    assert shown[-1] == whole and {"note": "A "} in shown
    assert all(each.get(k, whole[k]) == whole[k] for each in shown for k in [*whole][1:])


def test_a_long_conversation_is_trimmed_oldest_results_first(open_llm):
    history, shown = [{"role": "user", "content": "first question"}], []
    for name in "abc":
        call = {"id": name, "type": "function", "function": {"name": "add", "arguments": "{}"}}
        history.append({"role": "assistant", "content": None, "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": name, "content": f"§{name} " * 80})
    agent = Agent(open_llm(), schema=bool, max_tokens=20)
    run = agent.resume(history, on_prompt=shown.append)
    assert run.trimmed and run.messages[:-1] == history
    assert "§a" not in shown[0] and all(x in shown[0] for x in ("§c", "first question", "left out"))
