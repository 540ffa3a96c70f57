"""An agent's tools beyond plain functions: MCP, context, edited approvals, and calls run once."""

import asyncio
import json
import socket
import subprocess
import sys
from datetime import date
from pathlib import Path

import psutil
import pytest
from pydantic import PositiveInt

from typedraft import Agent, ConfigError, Context, MCPTools, Tool, ToolCall
from typedraft.testing import ScriptedLLM

from serving import eventually

SERVER = [sys.executable, str(Path(__file__).parents[2] / "support" / "mcp_server.py")]
CALLS = [ToolCall("divide", {"a": 6, "b": 4}), ToolCall("divide", {"a": 1, "b": 0})]


def test_an_mcp_server_over_stdio_ends_with_the_agent():
    llm = ScriptedLLM([[*CALLS, ToolCall("process")], "Done.", CALLS[0], "Done."])
    with Agent(llm, [MCPTools(SERVER)]) as agent:
        good, bad, process = agent.run("go").calls
        assert (good.result, good.failed, bad.failed) == ("1.5", False, True)
        assert asyncio.run(agent.arun("go")).calls[0].result == "1.5"
        assert psutil.pid_exists(int(process.result))
    assert not psutil.pid_exists(int(process.result))


def test_an_mcp_server_that_dies_is_an_error_for_the_model_and_is_started_again():
    llm = ScriptedLLM([ToolCall("crash"), CALLS[0], "Sorry."])
    with Agent(llm, [MCPTools(SERVER)]) as agent:
        run = agent.run("go")
    assert [call.failed for call in run.calls] == [True, False] and run.value == "Sorry."


def test_an_mcp_server_over_http():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with psutil.Popen([*SERVER, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(process.net_connections)
            tools = MCPTools(f"http://127.0.0.1:{port}/mcp", only=["divide"], approval=["divide"])
            with Agent(ScriptedLLM([CALLS[0], "Done."]), [tools]) as agent:
                paused = agent.run("go")
                with pytest.raises(ConfigError, match="edited arguments of divide"):
                    agent.resume(paused.messages, {paused.pending[0].id: {"a": "x", "b": 1}})
                assert agent.resume(paused.messages, True).calls[0].result == "1.5"
            with pytest.raises(ConfigError, match="no tool 'div'"):
                Agent(ScriptedLLM([]), [MCPTools(tools.server, approval=["div"])])
        finally:
            process.kill()


@pytest.mark.parametrize("command", [["no-such-program"], [sys.executable, "-c", "pass"], "a b"])
def test_an_mcp_server_that_does_not_start(command):
    with pytest.raises(ConfigError, match="MCP server"):
        Agent(ScriptedLLM([]), [MCPTools(command)])


class Bank:
    def __init__(self):
        self.paid = []


def pay(bank: Context[Bank], /, amount: PositiveInt, on: date = date(2030, 1, 1)) -> str:
    bank.paid.append((amount, on))
    return f"payment {len(bank.paid)}"


def test_the_context_reaches_the_tool_and_not_the_model():
    assert [*Tool(pay).schema["properties"]] == ["amount", "on"]
    agent, bank = Agent(ScriptedLLM([ToolCall("pay", {"amount": 3}), "Done."]), [pay]), Bank()
    for wrong in (None, "bank"):
        with pytest.raises(ConfigError, match="needs context= of the type Bank"):
            agent.run("go", context=wrong)
    agent.run("go", context=bank)
    assert bank.paid == [(3, date(2030, 1, 1))]


def test_a_pending_call_is_typed_and_can_be_edited():
    written, bank = {"amount": 30, "on": "2031-02-03"}, Bank()
    agent = Agent(ScriptedLLM([ToolCall("pay", written), "Done."]), [Tool(pay, approval=True)])
    paused = agent.run("go", context=bank)
    [call], saved = paused.pending, json.dumps(paused.messages)
    assert call.arguments == written
    assert call.typed_arguments == {"amount": 30, "on": date(2031, 2, 3)}
    for edit in ({"amount": -1}, {}, {"amount": 1, "to": "x"}):
        with pytest.raises(ConfigError, match="edited arguments"):
            agent.resume(paused.messages, {call.id: edit}, context=bank)
    edit = call.typed_arguments | {"amount": 3}
    run = agent.resume(paused.messages, {call.id: edit}, context=bank)
    assert bank.paid == [(3, date(2031, 2, 3))] and json.dumps(paused.messages) == saved
    told = run.messages[1]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(told) == written | {"amount": 3}


@pytest.mark.parametrize("paused", [False, True])
def test_identical_calls_of_one_turn_can_run_once(paused):
    turn = [ToolCall("pay", {"amount": amount}) for amount in (3, 3, 4)]
    llm, bank = ScriptedLLM([turn, turn[0], "Done."]), Bank()
    agent = Agent(llm, [Tool(pay, approval=paused)])
    run = agent.run("go", context=bank)
    while run.pending:
        run = agent.resume(run.messages, {run.pending[0].id: True}, context=bank)
    assert sorted(amount for amount, _ in bank.paid) == [3, 3, 4]
    results = [message["content"] for message in run.messages if message["role"] == "tool"]
    assert len(results) == 4 and results[1].startswith(results[0] + "\n[This repeats")


def test_mcp_results_are_whole_and_its_tools_may_change_hang_or_share_names():
    calls = [ToolCall(name) for name in ("a_find", "a_unlock", "a_vault", "hang")]
    servers = [MCPTools(SERVER, prefix="a_"), MCPTools(SERVER, timeout=0.3)]
    with Agent(ScriptedLLM([*calls, "Done."]), servers) as agent:
        found, _, opened, hung = agent.run("go").calls
    assert all(part in found.result for part in ("Found one.", "5108", "file:///bills/77.pdf"))
    assert opened.result == "open" and hung.failed
