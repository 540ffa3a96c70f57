"""The server's API, through the official client and through `connect`."""

import asyncio
import json
import subprocess
import sys
from typing import Literal

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from pydantic import BaseModel, Field

import typedraft
from typedraft import Agent, Choice, Grammar, Regex, StructuralTags, Tag
from typedraft._calls.options import read_options
from typedraft._calls.plan import make_plan
from typedraft._remote.wire import ROOT
from typedraft._tools.tool import function_of
from typedraft.cli.main import main
from typedraft.server.deltas import Delta
from typedraft.server.protocols.chat import ChatRequest
from typedraft.server.protocols.chat_writer import ChatWriter

import tiny
from serving import KEY, serving

HI = [{"role": "user", "content": "Ada lives in London, and Bob in Paris."}]
ASK = {"model": "tiny", "messages": HI, "temperature": 0, "max_tokens": 300}
CHAT = "/v1/chat/completions"


class Person(BaseModel):
    name: str = Field(pattern="^.{0,6}$")
    ok: bool
    city: Literal["London", "Paris"]


def locate(city: Literal["London", "Paris"], exact: bool) -> str:
    return "found"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--max-body-bytes", 100_000) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def remote(server):
    with typedraft.connect(server.url, api_key=KEY) as connected:
        yield connected


def test_chat_equals_the_sdk_whole_and_streamed(client, llm):
    options = {"temperature": 0.9, "seed": 3, "n": 2, "max_tokens": 30, "stop": ["zz"]}
    wanted = llm.complete(HI, logprobs=2, **options).samples
    asked = ASK | options | {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in (whole, streamed):
        assert reply.usage.completion_tokens == sum(s.usage.output_tokens for s in wanted)
        for choice, sample in zip(reply.choices, wanted, strict=True):
            assert (choice.message.content, choice.finish_reason) == (
                sample.text,
                sample.finish_reason,
            )
            texts = [e for e in sample.logprobs if e.token_id > tiny.TURN_END]
            assert [e.logprob for e in choice.logprobs.content] == [e.logprob for e in texts]
    assert streamed.usage.prompt_tokens_details.cached_tokens >= 16
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_the_client_follows_a_stream_whose_last_choice_is_the_quickest(llm):
    plan = make_plan(llm._engine, read_options(None, {"n": 3}), None, stream=True)
    writer, state = (
        ChatWriter(plan, "tiny", ChatRequest(messages=[{}]), ()),
        ChatCompletionStreamState(),
    )
    for sample in (2, 0, 1):
        for event in writer.write(Delta(sample, "", f"text {sample}", (), (), None)):
            state.handle_chunk(ChatCompletionChunk(**event))
    texts = [choice.message.content for choice in state.current_completion_snapshot.choices]
    assert texts == ["text 0", "text 1", "text 2"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(client, llm):
    wanted = llm.complete(["Ada", "Bob"], raw=True, max_tokens=16)
    ask = {"model": "tiny", "temperature": 0}
    reply = client.completions.create(prompt=["Ada", "Bob"], logprobs=1, **ask)
    assert [choice.text for choice in reply.choices] == [result.text for result in wanted]
    assert reply.choices[0].logprobs.text_offset[0] == 0
    ids = llm._engine.tokenizer.encode_raw("Ada", 99)
    chunks = client.completions.create(prompt=ids, stream=True, **ask)
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted[0].text


def test_parse_with_a_pydantic_model(client, llm):
    parts = [{"type": "text", "text": HI[0]["content"]}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    reply = client.chat.completions.parse(**ASK | {"messages": messages}, response_format=Person)
    wanted = llm.generate(HI, schema=Person, system="Be brief.", describe_schema=False)
    assert reply.choices[0].message.parsed == wanted
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**ASK, max_completion_tokens=3, response_format=Person)


def test_a_tool_loop_whole_and_streamed(client):
    ask = ASK | {
        "tools": [function_of(typedraft.Tool(locate)).definition],
        "tool_choice": "required",
    }
    ask |= {"logit_bias": {}, "max_tokens": 900}
    choice = client.chat.completions.create(**ask).choices[0]
    with client.chat.completions.stream(**ask) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    calls = [
        [(c.function.name, json.loads(c.function.arguments)) for c in each.message.tool_calls]
        for each in (choice, streamed)
    ]
    assert calls[0] == calls[1] and choice.finish_reason == streamed.finish_reason == "tool_calls"
    assert [c.index for c in streamed.message.tool_calls] == [*range(len(calls[0]))]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "found"}
        for call in choice.message.tool_calls
    ]
    ask |= {"messages": [*HI, choice.message, *results], "tool_choice": "none"}
    form = {
        "type": "json_schema",
        "json_schema": {
            "name": "p",
            "schema": Person.model_json_schema() | {"additionalProperties": False},
        },
    }
    final = client.chat.completions.create(**ask, response_format=form).choices[0]
    assert Person.model_validate_json(final.message.content) and final.finish_reason == "stop"


@pytest.mark.parametrize(
    ("extra", "texts"),
    [
        ({"guided_choice": ["yes", "no"], "top_k": 5, "min_p": 0.1}, ["yes", "no"]),
        ({"guided_regex": "[ab]", "priority": 2, "cache_salt": "x"}, ["a", "b"]),
        ({"guided_json": '{"const": 7}', "chat_template_kwargs": {"a": 1}}, ["7"]),
        ({"structured_outputs": {"grammar": 'root ::= "x" | "y"'}}, ["x", "y"]),
        ({"structured_outputs": {"json": {"type": "null"}}, "user": "me"}, ["null"]),
    ],
)
def test_the_extras_of_vllm(client, extra, texts):
    assert (
        client.chat.completions.create(**ASK, extra_body=extra).choices[0].message.content in texts
    )


def test_a_prediction_feeds_the_drafts_and_changes_nothing(open_llm):
    llm = open_llm(speculative_config={"method": "ngram", "adaptive": False})
    plain = llm.complete("hi", schema=Regex("[a-z ]{80}"))
    helped = llm.complete("hi", schema=Regex("[a-z ]{80}"), prediction=plain.text)
    assert helped.text == plain.text and helped.usage.steps < 0.7 * plain.usage.steps


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (schema_format({"pattern": "[a-"}), 400, "no valid pattern"),
        (schema_format('"pyproject.toml"'), 400, "is an object"),
        ({"guided_json": "pyproject.toml"}, 400, "not valid JSON"),
        ({"response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, 400, "more than one"),
        ({"guided_whatever": "a"}, 400, "guided_whatever: this field is not supported"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, 400, "function"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "no picture"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, 400, "tool call"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "JSON"),
        ({"messages": [{"role": "user", "content": "qz" * 3000}]}, 400, "context holds"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set"),
        ({"logit_bias": {"99999": 1}}, 400, "ids end at"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 1000}, 400, "n: "),
        ({"model": "gpt-4"}, 404, "has the model 'tiny'"),
        ({"user": "x" * 200_000}, 413, "larger than"),
    ],
)
def test_a_bad_request_is_an_error_in_openais_shape(server, change, status, message, stream):
    response = server.http.post(CHAT, content=json.dumps(ASK | change | {"stream": stream}))
    assert response.status_code == status and message in response.json()["error"]["message"]


def test_output_that_fails_validation_is_an_error_in_a_stream_too(client):
    never = {"type": "string", "pattern": "^[ab]{20}$", "allOf": [{"pattern": "(?=c)"}]}
    with pytest.raises(openai.UnprocessableEntityError, match="invalid"):
        client.chat.completions.create(**ASK, extra_body=schema_format(never))
    with pytest.raises(openai.APIError, match="invalid"):
        list(client.chat.completions.create(**ASK, stream=True, extra_body=schema_format(never)))


@pytest.mark.parametrize("key", ["", "Bearer wrong", KEY])
def test_every_v1_route_needs_the_key(server, key):
    private = [f"{ROOT}/{name}" for name in ("engine", "stats", "tokenize", "generate")]
    for path in (CHAT, "/v1/completions", "/v1/models", "/v1/models/tiny", "/v1/x", *private):
        for method in ("GET", "POST"):
            response = server.http.request(method, path, headers={"Authorization": key})
            assert response.status_code == 401
    assert server.http.get("/health", headers={"Authorization": key}).status_code == 200


def test_metrics(server, client):
    names = ("generation_tokens_total", "time_to_first_token_seconds_count")
    before = [*map(server.metric, names)]
    client.chat.completions.create(**ASK | {"max_tokens": 5}, extra_body={"ignore_eos": True})
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [5, 1]


@pytest.mark.parametrize(
    "schema",
    [
        None,
        Person,
        Literal["Paris", "Pa", "London"],
        Choice(["a b", "a"]),
        Regex(r"\d{3}"),
        Grammar('root ::= "x"+ "y"'),
        StructuralTags([Tag("<a>", bool, "</a>")]),
    ],
)
def test_connect_gives_the_sdks_own_results(remote, open_llm, schema):
    options = {"temperature": 0.7, "seed": 5, "max_tokens": 14, "on_limit": "close", "logprobs": 2}
    options |= {"logit_bias": {70: 1.5}, "stop": "zzz", "schema": schema}
    got, wanted = (
        x.complete("hi", **options) for x in (remote, open_llm(grammar_backend="llguidance"))
    )
    for name in ("value", "token_ids", "confidence", "probabilities", "logprobs", "finish_reason"):
        assert getattr(got, name) == getattr(wanted, name)
    assert "".join(piece.delta for piece in remote.stream("hi", **options)) == wanted.text


def test_connect_has_batches_async_calls_agents_and_errors(server, remote, llm):
    assert remote.generate(["a", "b"], schema=Person) == llm.generate(["a", "b"], schema=Person)
    assert asyncio.run(remote.agenerate("a", schema=bool)) == llm.generate("a", schema=bool)
    options = {"tool_choice": "locate", "max_turns": 2, "schema": Person}
    run = Agent(remote, [locate], **options).run("Where?")
    assert run.calls[0].result == "found" and isinstance(run.value, Person)
    with pytest.raises(typedraft.ContextLengthError):
        remote.generate("qz" * 3000)
    with pytest.raises(typedraft.RequestTimeoutError):
        remote.generate("hi", ignore_eos=True, timeout=0.01)
    with pytest.raises(typedraft.ConfigError, match="refused the key"):
        typedraft.connect(server.url)
    before = remote.stats().output_tokens
    next(remote.stream("hi", ignore_eos=True, temperature=1))
    server.wait_until_idle()
    assert remote.stats().output_tokens - before < 1900


def test_connect_imports_no_torch(server):
    script = f"""
import sys, typedraft
llm = typedraft.connect({server.url + "/v1"!r}, api_key={KEY!r})
print(llm.generate("", schema=typedraft.Grammar('root ::= "x"')), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "x False\n"


@pytest.mark.parametrize("prompt", [[], [-1], [10**6], [5] * 3000])
def test_token_ids_from_a_client_are_checked(server, prompt):
    private = {"request": {"id": 0, "prompt": prompt, "params": {}}}
    assert server.http.post(f"{ROOT}/generate", json=private).status_code == 400
    assert server.http.post("/v1/completions", json={"prompt": prompt}).status_code == 400


def test_bench_serve(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TYPEDRAFT_API_KEY", KEY)
    row = json.dumps({"request": {"messages": HI, "max_tokens": 8}})
    (dataset := tmp_path / "cases.jsonl").write_text(f"{row}\n" * 7)
    command = ["bench", "serve", "--base-url", server.url, "--dataset", str(dataset), "--json"]
    command += ["--request-rate", "50", "--plot", str(tmp_path / "plot.png")]
    for target, met in (("1e6", True), ("1e-6", False)):
        assert main([*command, "--max-ttft-ms", target]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["valid"], report["goodput_per_second"] > 0) == (6, met)
        assert 0 < report["first_token_p50_ms"] <= report["end_to_end_p99_ms"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
