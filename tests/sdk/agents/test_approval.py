"""An approval rule sees what the function will really get."""

import asyncio
import functools
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from typedraft import Agent, Tool, ToolCall
from typedraft.testing import ScriptedLLM


class Terms(BaseModel):
    amount: Decimal = Decimal(500)
    due: date = Field(date(2031, 1, 2), alias="dueOn")


def plain(order: int, amount: int = 500): ...
def by_field(order: int, amount: int = Field(default_factory=lambda: 500)): ...
def in_cents(order: int, amount: Annotated[int, AfterValidator(lambda n: 100 * n)]): ...
def nested(order: int, terms: Terms): ...


def declared(call, amount):
    schema = {"properties": {"order": {}, "amount": amount}}
    return functools.partial(Tool.from_schema, "pay", "", schema, call)


def named(function):
    return functools.partial(Tool, function, name="pay")


@pytest.mark.parametrize(
    ("tool", "written", "real"),
    [
        (named(plain), {}, {"amount": 500}),
        (named(by_field), {}, {"amount": 500}),
        (named(functools.partial(plain, amount=900)), {}, {"amount": 900}),
        (named(in_cents), {"amount": 5}, {"amount": 500}),
        (named(nested), {"terms": {}}, {"terms": {"amount": 500, "dueOn": "2031-01-02"}}),
        (declared(lambda arguments: "", {"default": 500}), {}, {"amount": 500}),
        (declared(plain, {"default": 1}), {}, {"amount": 500}),
    ],
)
def test_a_rule_sees_defaults_and_what_validators_made(tool, written, real):
    seen = []
    llm = ScriptedLLM([ToolCall("pay", {"order": 1, **written})])
    run = Agent(llm, [tool(approval=lambda arguments: seen.append(arguments) or True)]).run("Go")
    assert run.pending and seen == [{"order": 1, **real}]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("amount", [5, 500])
def test_an_async_rule_is_awaited(is_async, amount):
    async def is_large(arguments):
        await asyncio.sleep(0)
        return arguments["amount"] > 100

    llm = ScriptedLLM([ToolCall("plain", {"order": 1, "amount": amount}), "Done."])
    agent = Agent(llm, [Tool(plain, approval=is_large)])
    run = asyncio.run(agent.arun("Go")) if is_async else agent.run("Go")
    assert (len(run.pending), len(run.calls)) == ((1, 0) if amount > 100 else (0, 1))
