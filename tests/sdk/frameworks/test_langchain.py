"""`ChatTypedraft` under the real LangChain, and its standard tests for chat models."""

from datetime import date
from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests
from pydantic import BaseModel

from typedraft import LLM, ToolCall, TruncatedError
from typedraft.langchain import ChatTypedraft
from typedraft.testing import ScriptedLLM


class Bill(BaseModel):
    total: Decimal
    due: date


BILL = Bill(total=Decimal("12.50"), due=date(2026, 3, 16))


def look_up(customer: str) -> str:
    """Gives a customer's open bill."""
    return f"{customer} owes 12.50, due on 2026-03-16"


def ask(llm):
    agent = create_agent(ChatTypedraft(llm=llm), [look_up], response_format=Bill)
    return agent.invoke({"messages": "What does the customer Ada owe?"})["structured_response"]


def test_an_agent_with_tools_and_a_typed_answer():
    llm = ScriptedLLM([ToolCall("look_up", {"customer": "Ada"}), BILL])
    assert ask(llm) == BILL
    assert llm.requests[1][-1]["content"] == look_up("Ada")


def test_structured_output_is_validated_and_asked_for_again():
    chat = ChatTypedraft(llm=ScriptedLLM([{"total": 1, "due": "soon"}, BILL, BILL, BILL]))
    assert chat.with_structured_output(Bill).invoke("Bill?") == BILL
    both = chat.with_structured_output(Bill, include_raw=True).invoke("Bill?")
    assert both["parsed"] == BILL and both["raw"].usage_metadata["output_tokens"] > 10
    with pytest.raises(TruncatedError):
        chat.with_structured_output(Bill, max_tokens=5).invoke("Bill?")


def test_a_stream_adds_up_to_the_message():
    chat = ChatTypedraft(llm=ScriptedLLM(["Hello there.", ToolCall("look_up", {"customer": "A"})]))
    first, *rest = chat.stream("Hi")
    assert len(rest) > 3 and sum(rest, first).text == "Hello there."
    first, *rest = chat.bind_tools([look_up]).stream("A?")
    assert [(x["name"], x["args"]) for x in sum(rest, first).tool_calls] == [
        ("look_up", {"customer": "A"})
    ]


class Untimed:
    """Speed is for the benchmarks."""

    @pytest.fixture
    def benchmark(self):
        return lambda function: function()


class TestStandardUnits(Untimed, ChatModelUnitTests):
    chat_model_class = ChatTypedraft
    chat_model_params = property(lambda _: {"llm": ScriptedLLM([])})
    supports_model_override = False


@pytest.fixture(scope="module")
def default_llm():
    with LLM() as llm:
        yield llm


@pytest.mark.slow
def test_an_agent_on_the_default_model(default_llm):
    assert ask(default_llm) == BILL


@pytest.mark.slow
class TestStandardOnTheDefaultModel(Untimed, ChatModelIntegrationTests):
    chat_model_class = ChatTypedraft
    chat_model_params = property(lambda self: {"llm": self.llm})
    supports_model_override = False

    @pytest.fixture(autouse=True)
    def _open(self, default_llm):
        self.llm = default_llm
