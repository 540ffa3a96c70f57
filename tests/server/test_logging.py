"""What the server logs, and what it keeps from its clients."""

import asyncio
import logging
import subprocess
import sys

import httpx
import pytest

from typedraft import LLM
from typedraft.server import app, model_routes, serve

from scripts import says

ASK = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}


def post(llm, body):
    async def ask():
        transport = httpx.ASGITransport(
            app.create_app(llm._engine, app.ServerOptions(model_name="m"))
        )
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return await client.post("/v1/chat/completions", json=body)

    return asyncio.run(ask())


def broken(*arguments, **options):
    raise KeyError("a bug")


@pytest.mark.parametrize("where", ["engine", "server"])
def test_a_traceback_goes_to_the_log_and_not_to_the_client(scripted, monkeypatch, caplog, where):
    llm = scripted(broken if where == "engine" else says("a"))
    if where == "server":
        monkeypatch.setattr(model_routes, "make_plan", broken)
    response = post(llm, ASK)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert ".py" not in response.text and "Traceback" not in response.text
    assert "Traceback" in caplog.text and "in broken" in caplog.text


def test_load_is_logged_only_while_there_is_some(llm, monkeypatch, caplog):
    monkeypatch.setattr(serve, "LOAD_LOG_SECONDS", 0.02)

    async def run():
        watch = asyncio.create_task(serve.log_load(llm._engine.loop))
        await asyncio.sleep(0.1)
        assert not caplog.records
        await llm.agenerate("hi", max_tokens=3)
        while not caplog.records:
            await asyncio.sleep(0.02)
        watch.cancel()

    with caplog.at_level(logging.INFO, "typedraft"):
        asyncio.run(asyncio.wait_for(run(), 30))
    assert "output tokens a second" in caplog.text


def test_the_sdk_is_quiet_by_default():
    script = "import logging, typedraft; logging.getLogger('typedraft.engine').error('loud')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


@pytest.mark.slow
def test_a_workers_log_reaches_this_process(model, caplog):
    with caplog.at_level(logging.INFO, "typedraft"):
        LLM(model, data_parallel_size=2).close()
    assert caplog.text.count("Loaded") == 2
