"""Who may call the server, and what coding agents send it.

The requests have the shapes that Claude Code 2.1 and Codex 0.177 send to a server of their user's.
"""

import base64
import json
import logging
import threading
from multiprocessing import Pipe

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from typedraft.engine.process import workers
from typedraft.grammars.tools.formats import FORMATS
from typedraft.server.app import ServerOptions, create_app

import tiny
from documents import save_document
from scripts import says
from serving import serving

HI = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
NOTHING = {"type": "object", "properties": {}}


@pytest.fixture
def client(scripted, tmp_path):
    def open_client(answer="Hello", **options):
        path = tiny.save_model(tmp_path / "model", max_position_embeddings=4096)
        llm = scripted(says(answer), path=path)
        http = TestClient(create_app(llm._engine, ServerOptions(model_name="m", **options)))
        http.prompt = lambda: llm.script.vocabulary.decode(llm.script.prompts[-1]).decode()
        return http

    return open_client


def test_only_the_servers_own_user_is_answered_and_an_unread_log_holds_nothing_up(model):
    flags = ("--allowed-origins", "http://app.test", "--allowed-hosts", "proxy.test")
    statuses = {
        ("Origin", "http://app.test"): 200,
        ("Origin", "https://page.test"): 403,
        ("Origin", "null"): 403,
        ("Host", "localhost:1"): 200,
        ("Host", "[::1]:1"): 200,
        ("Host", "PROXY.test:443"): 200,
        ("Host", "page.test"): 403,
        ("Host", "127.0.0.1.page.test"): 403,
        ("Host", "page.test@localhost"): 403,
    }
    with serving(model, *flags) as server:
        for path in ("/v1/models", "/metrics"):
            got = {x: server.http.get(path, headers=dict([x])).status_code for x in statuses}
            assert got == statuses
        assert all(server.http.get("/" + "x" * 200).status_code == 404 for _ in range(400))


def test_each_reply_has_an_id_that_the_log_shows_with_the_path(client, caplog):
    http = client(api_key="key")
    with caplog.at_level(logging.INFO, "typedraft"):
        refused = http.post("/v1/messages", json=HI)
        own = {"x-api-key": "key", "x-request-id": "mine-1"}
        answered = http.post("/v1/chat/completions", json=HI | {"stream": True}, headers=own)
    assert f"{refused.headers['request-id']} POST '/v1/messages' 401" in caplog.messages
    assert answered.headers["x-request-id"] == "mine-1"
    assert "mine-1 POST '/v1/chat/completions' 200" in caplog.messages


def test_what_a_request_refers_to_counts_towards_its_size(client):
    http = client("word " * 60, max_body_bytes=5000)
    first = http.post("/v1/responses", json={"input": "hi", "top_logprobs": 20}).json()
    reference = {"id": first["output"][0]["id"]}
    statuses = [
        http.post("/v1/responses", json={"input": [reference] * count, "max_output_tokens": 1})
        for count in (2, 30)
    ]
    assert [each.status_code for each in statuses] == [200, 413]


def test_a_worker_that_can_start_no_thread_still_answers(monkeypatch):
    class Refusing(threading.Thread):
        def start(self):
            if self._target.__name__ == "answer":
                raise RuntimeError("can't start new thread")
            super().start()

    class Hosted:
        def __init__(self, *arguments): ...

        def call(self, method):
            if method == "exit":
                raise SystemExit
            return "answered", None

    monkeypatch.setattr(workers.threading, "Thread", Refusing)
    monkeypatch.setattr(workers, "Hosted", Hosted)
    monkeypatch.setattr(workers.signal, "signal", lambda *arguments: None)
    monkeypatch.setattr(workers.logging, "getLogger", lambda name=None: logging.Logger("unused"))
    exited = threading.Event()
    monkeypatch.setattr(workers.os, "_exit", lambda status: exited.set())
    ours, theirs = Pipe()
    monkeypatch.setattr(workers, "Connection", lambda descriptor: theirs)
    for message in (workers.WorkerSpec(int, (), workers.ALONE), (1, "poll", ()), (2, "exit", ())):
        ours.send(message)
    with pytest.raises(SystemExit):
        workers.serve(theirs.fileno())
    assert ours.recv() == (1, "answered", None)
    ours.close()
    assert exited.wait(30)  # or the real exit would end this process, once the patch is undone


def test_claude_codes_requests_are_honoured(client, tmp_path, caplog):
    pdf = base64.b64encode(save_document(tmp_path / "a.pdf", "Invoice 7").read_bytes()).decode()
    source = {"type": "base64", "media_type": "application/pdf", "data": pdf}
    found = [
        {"type": "tool_reference", "tool_name": "Found"},
        {"type": "document", "source": source},
    ]
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Gone"}}
    body = {
        "max_tokens": 32000,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            {"role": "user", "content": "hi"},
            {"role": "system", "content": [removal], "output_config": {"effort": "medium"}},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "Search", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}],
            },
        ],
        "tools": [
            *({"name": name, "input_schema": NOTHING} for name in ("Search", "Gone")),
            *(
                {"name": x, "input_schema": NOTHING, "defer_loading": True}
                for x in ("Found", "Far")
            ),
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    http = client()
    with caplog.at_level(logging.INFO, "typedraft"):
        assert http.post("/v1/messages?beta=true", json=body).json()["stop_reason"] == "end_turn"
    shown = ["Be brief.", '"Search"', '"Found"', "Invoice 7"]
    assert [x for x in (*shown, "billing", "Gone", "Far", "web_") if x in http.prompt()] == shown
    assert sum("left out" in line for line in caplog.messages) == 1
    forced = body | {"tool_choice": {"type": "tool", "name": "web_search"}}
    compacting = body | {"context_management": {"edits": [{"type": "compact_20260112"}]}}
    for refused, name in ((forced, "web_search"), (compacting, "compact")):
        assert name in http.post("/v1/messages", json=refused).json()["error"]["message"]


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "run " /[a-z\\n]+/'}
CODEX = {
    "input": [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [
                {
                    "type": "namespace",
                    "name": "functions",
                    "tools": [{"type": "custom", "name": "exec", "format": GRAMMAR}],
                }
            ],
        },
        {"type": "message", "id": "msg_1", "role": "user", "content": "hi"},
    ],
    "tools": [
        {
            "type": "namespace",
            "name": "clock",
            "description": "Time.",
            "tools": [{"type": "function", "name": "sleep", "parameters": NOTHING}],
        },
        {"type": "web_search", "external_web_access": False},
    ],
    "client_metadata": {"session_id": "1"},
    "include": ["reasoning.encrypted_content"],
    "temperature": 0,
}


@pytest.mark.parametrize("stream", [False, True])
def test_codex_gets_calls_of_its_namespaces_and_custom_tools(client, stream):
    calls = FORMATS["list"].write([("clock.sleep", "{}"), ("exec", '{"input": "run a\\nb"}')])
    http = client(lambda prompt: "Done" if "slept" in prompt else calls)
    reply = http.post("/v1/responses", json=CODEX | {"stream": stream})
    if stream:
        lines = (x.removeprefix("data: ") for x in reply.text.split("\n") if x.startswith("data"))
        response = [*map(TypeAdapter(ResponseStreamEvent).validate_json, lines)][-1].response
    else:
        response = Response.model_validate_json(reply.text)
    sleep, run = response.output
    assert (sleep.type, sleep.namespace, sleep.name) == ("function_call", "clock", "sleep")
    assert (run.type, run.name, run.input) == ("custom_tool_call", "exec", "run a\nb")
    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": "slept"}
        for call in response.output
    ]
    later = CODEX | {"input": results, "previous_response_id": response.id}
    assert http.post("/v1/responses", json=later).json()["output"][0]["type"] == "message"
    assert "clock.sleep" in http.prompt() and json.dumps("run a\nb") in http.prompt()


def test_a_custom_tools_input_that_breaks_its_grammar_is_an_error(client):
    http = client(FORMATS["list"].write([("exec", '{"input": "walk"}')]))
    reply = http.post("/v1/responses", json=CODEX)
    assert reply.status_code == 422 and "grammar" in reply.text
