"""`TypedraftModel` under the real pydantic-ai."""

from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ImageUrl, ModelRetry, ToolOutput

from typedraft import LLM, ConfigError, ToolCall, TruncatedError
from typedraft.pydantic_ai import TypedraftModel
from typedraft.testing import ScriptedLLM


class Bill(BaseModel):
    total: Decimal
    due: date


BILL = Bill(total=Decimal("12.50"), due=date(2026, 3, 16))


def look_up(customer: str) -> str:
    """Gives a customer's open bill."""
    return f"{customer} owes 12.50, due on 2026-03-16"


def test_tools_instructions_usage_and_a_typed_answer():
    llm = ScriptedLLM([ToolCall("look_up", {"customer": "Ada"}), BILL])
    agent = Agent(TypedraftModel(llm), tools=[look_up], output_type=Bill, instructions="Be exact.")
    run = agent.run_sync("What does Ada owe?")
    assert run.output == BILL
    assert run.usage.requests == 2 and run.usage.input_tokens > run.usage.output_tokens > 0
    roles = {message["role"]: message["content"] for message in llm.requests[1]}
    assert roles["system"].startswith("Be exact.") and roles["tool"] == look_up("Ada")


def test_the_masks_make_even_a_random_model_valid(llm):
    class Flags(BaseModel):
        paid: bool

    for kind in (Flags, ToolOutput(Flags)):
        agent = Agent(TypedraftModel(llm, parallel_tool_calls=False), output_type=kind, retries=0)
        assert isinstance(agent.run_sync("Paid?").output, Flags)


def test_a_validators_objection_reaches_the_model():
    llm = ScriptedLLM([BILL.model_copy(update={"total": Decimal(0)}), BILL])
    agent = Agent(TypedraftModel(llm), output_type=Bill)

    @agent.output_validator
    def positive(bill: Bill) -> Bill:
        if not bill.total:
            raise ModelRetry("The total is not zero.")
        return bill

    assert agent.run_sync("Bill?").output == BILL
    assert "The total is not zero." in str(llm.requests[1])


async def test_a_stream_has_pieces_calls_and_usage():
    llm = ScriptedLLM([ToolCall("look_up", {"customer": "Ada"}), "She owes 12.50."])
    async with Agent(TypedraftModel(llm), tools=[look_up]).run_stream("Ada?") as run:
        pieces = [text async for text in run.stream_text(delta=True, debounce_by=None)]
    assert len(pieces) > 3 and "".join(pieces) == "She owes 12.50."
    assert run.usage.tool_calls == 1 and run.usage.output_tokens > len("She owes 12.50.")


def test_a_cut_value_and_a_url_are_errors():
    agent = Agent(TypedraftModel(ScriptedLLM([BILL])), output_type=Bill)
    with pytest.raises(TruncatedError):
        agent.run_sync("Bill?", model_settings={"max_tokens": 5})
    with pytest.raises(ConfigError, match="picture's bytes"):
        agent.run_sync(["Bill?", ImageUrl("http://127.0.0.1:1/bill.png")])


@pytest.mark.slow
def test_an_agent_on_the_default_model():
    with LLM() as llm:
        agent = Agent(TypedraftModel(llm), tools=[look_up], output_type=Bill)
        assert agent.run_sync("What does the customer Ada owe?").output == BILL
