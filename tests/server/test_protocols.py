"""The Responses and Messages APIs, through the official clients, strictly by their own types."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter
from starlette.exceptions import HTTPException

from typedraft import Verbatim
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.server.protocols.chat import ChatRequest
from typedraft.server.protocols.store import ResponseStore

from serving import KEY, serving

TEXT = "Ada lives in London."
HI = [{"role": "user", "content": TEXT}]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["London", "Paris"]}},
    "required": ["city"],
}
ASK = {"model": "tiny", "input": TEXT, "temperature": 0, "max_output_tokens": 200}
TOOL = {"type": "function", "name": "find", "parameters": PARAMETERS}
SAY = {"model": "tiny", "messages": HI, "max_tokens": 200, "extra_body": {"temperature": 0}}


class Person(BaseModel):
    name: Verbatim = Field(max_length=6)
    ok: bool


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--allowed-origins", "http://app.test/") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    strict = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, **strict) as opened:
        yield opened


@pytest.fixture(scope="module")
def claude(server):
    strict = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, **strict) as opened:
        yield opened


def events_of(server, path, body, kind):
    frames = server.http.post(path, json=body | {"stream": True}).text.strip().split("\n\n")
    events = []
    for name, data in (frame.split("\n") for frame in frames):
        events.append(TypeAdapter(kind).validate_json(data.removeprefix("data: "), strict=True))
        assert name == f"event: {events[-1].type}"
    return events


def kinds(events):
    names = [event.type.removeprefix("response.") for event in events]
    return [name for name, before in zip(names, ["", *names], strict=False) if name != before]


def test_all_protocols_give_the_same_tokens(client, claude, llm):
    wanted = llm.complete(HI, system="Be brief.", max_tokens=20)
    ask = ASK | {"instructions": "Be brief.", "max_output_tokens": 20}
    say = SAY | {"system": [{"type": "text", "text": "Be brief."}], "max_tokens": 20}
    response, message = client.responses.create(**ask), claude.messages.create(**say)
    last = [*client.responses.create(**ask, stream=True)][-1]
    with claude.messages.stream(**say) as stream:
        streamed = stream.get_final_message()
    for each in (response, last.response):
        assert (each.output_text, each.status) == (wanted.text, "incomplete")
        assert each.usage.input_tokens == wanted.usage.prompt_tokens
    for each in (message, streamed):
        assert (each.content[0].text, each.stop_reason) == (wanted.text, "max_tokens")
        assert (each.usage.input_tokens, each.usage.output_tokens) == (
            wanted.usage.prompt_tokens,
            20,
        )
    counted = claude.messages.count_tokens(model="tiny", messages=HI, system="Be brief.")
    assert counted.input_tokens == wanted.usage.prompt_tokens


def test_typed_answers(client, claude, llm):
    wanted = llm.generate(HI, schema=Person, describe_schema=False)
    assert client.responses.parse(**ASK, text_format=Person).output_parsed == wanted
    with client.responses.stream(**ASK, text_format=Person) as stream:
        assert stream.get_final_response().output_parsed == wanted
    form = {"type": "json_schema", "schema": Person.model_json_schema()}
    message = claude.messages.create(**SAY, output_config={"format": form})
    assert Person.model_validate_json(message.content[0].text) == wanted
    assert message.stop_reason == "end_turn" and wanted.name in TEXT


def test_the_events_of_a_response_come_in_order(server):
    choice = {"type": "function", "name": "find"}
    body = ASK | {"tools": [TOOL], "tool_choice": choice, "reasoning_tokens": 4}
    events = events_of(server, "/v1/responses", body, ResponseStreamEvent)
    assert kinds(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.delta", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert events[0].response.output == []
    call = events[-1].response.output[1]
    assert {e.item.call_id for e in events if hasattr(e, "item") and e.output_index} == {
        call.call_id
    }
    pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(pieces) == call.arguments and json.loads(call.arguments)["city"]


def test_an_empty_reply(server, claude):
    silent = {"logit_bias": {2: 100}}
    events = events_of(server, "/v1/responses", ASK | silent, ResponseStreamEvent)
    assert events[-1].response.output[0].content[0].text == "" and events[-1].type.endswith(
        "completed"
    )
    assert claude.messages.create(**SAY | {"extra_body": silent}).content == []
    warmed = claude.messages.create(**SAY | {"max_tokens": 0})
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)


def test_a_stream_that_fails_says_so(server):
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 2, "contains": {"const": 2}}
    form = {"type": "json_schema", "name": "x", "schema": schema}
    last = events_of(
        server, "/v1/responses", ASK | {"text": {"format": form}}, ResponseStreamEvent
    )[-1]
    assert last.response.status == "failed" and "invalid" in last.response.error.message
    body = {"messages": HI, "max_tokens": 99, "output_config": {"format": form}}
    kind = anthropic.types.RawMessageStreamEvent | anthropic.types.ErrorResponse
    assert events_of(server, "/v1/messages", body, kind)[-1].type == "error"


def test_a_stored_response_carries_the_conversation(client, server):
    ask = ASK | {"tools": [TOOL], "parallel_tool_calls": False}
    first = client.responses.create(**ask, tool_choice="required", instructions="Only now.")
    Response.model_validate_json(server.http.get(f"/v1/responses/{first.id}").text, strict=True)
    assert client.responses.retrieve(first.id) == first
    [call] = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "found"}
    ask |= {"tool_choice": "none", "max_output_tokens": 9}
    replies = [
        client.responses.create(**ask | {"input": [result]}, previous_response_id=first.id),
        client.responses.create(**ask | {"input": [*HI, call, result]}, store=False),
        client.responses.create(**ask | {"input": [*HI, {"id": call.id}, result]}),
    ]
    assert len({(reply.output_text, reply.usage.input_tokens) for reply in replies}) == 1
    client.responses.delete(first.id)
    for gone in (first.id, replies[1].id):
        with pytest.raises(openai.NotFoundError, match="expired, was deleted"):
            client.responses.create(**ASK, previous_response_id=gone)
    assert client.responses.create(**ask, previous_response_id=replies[0].id).output


def test_the_store_is_bounded_in_size_and_age():
    now = [0]
    store = ResponseStore(max_bytes=3000, clock=lambda: now[0])
    for name in "abc":
        store.keep({"id": name, "output": []}, [{"content": "x" * 1000}])
    assert store.response("b")["id"] == "b"
    with pytest.raises(HTTPException):
        store.response("a")
    now[0] = 3601
    with pytest.raises(HTTPException):
        store.response("c")


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "function_call_output", "call_id": "c7", "output": ""}]}, "c7"),
        ({"input": []}, "input"),
    ],
)
def test_what_a_response_cannot_do_is_refused_by_name(client, extra, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(**ASK | extra)


def test_a_tool_loop_with_thinking_in_messages(claude, server):
    tools = [{"name": "find", "input_schema": PARAMETERS}]
    more = {"tools": tools, "thinking": {"type": "enabled", "budget_tokens": 4}}
    more |= {"tool_choice": {"type": "tool", "name": "find"}}
    first = claude.messages.create(**SAY, **more)
    with claude.messages.stream(**SAY, **more) as stream:
        streamed = stream.get_final_message()
    for message in (first, streamed):
        thought, call = message.content
        assert (thought.thinking, call.input) == (first.content[0].thinking, first.content[1].input)
        assert thought.signature and message.stop_reason == "tool_use"
    body = {"messages": HI, "max_tokens": 200, "temperature": 0, **more}
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(
        events_of(server, "/v1/messages", body, anthropic.types.RawMessageStreamEvent)
    ) == [*("message_start", *block, *block, "message_delta", "message_stop")]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "found"}
    turns = [*HI, {"role": "assistant", "content": streamed.content}]
    turns.append({"role": "user", "content": [result]})
    final = claude.messages.create(
        **SAY | {"messages": turns}, tools=tools, tool_choice={"type": "none"}
    )
    assert final.content[0].type == "text"


def test_the_stop_sequence_is_named(claude):
    body = {"structured_outputs": {"regex": "one, two"}}
    message = claude.messages.create(**SAY | {"extra_body": body}, stop_sequences=["two", ","])
    assert (message.content[0].text, message.stop_reason) == ("one", "stop_sequence")
    assert message.stop_sequence == ","


@pytest.mark.parametrize(
    ("extra", "key", "status", "kind"),
    [
        ({}, "wrong", 401, "authentication_error"),
        ({"model": "other"}, KEY, 404, "not_found_error"),
        ({"thread": {"type": "create"}}, KEY, 400, "thread_unsupported_request"),
        ({"max_tokens": None}, KEY, 400, "invalid_request_error"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, KEY, 400, "bash_20250124"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, KEY, 400, "below max_tokens"),
        ({"messages": [*HI, {"role": "assistant", "content": "{"}]}, KEY, 400, "prefill"),
    ],
)
def test_errors_have_anthropics_shape(server, extra, key, status, kind):
    headers = {"x-api-key": key, "Authorization": ""}
    body = {"messages": HI, "max_tokens": 9} | extra
    reply = server.http.post("/v1/messages", json=body, headers=headers)
    anthropic.types.ErrorResponse.model_validate_json(reply.text, strict=True)
    assert reply.status_code == status and kind in reply.text


def test_what_clients_send_is_honoured_or_let_pass(client, llm):
    ask = {"model": "tiny", "messages": HI, "max_tokens": 12, "top_p": 0}
    extras = {"skip_special_tokens": True, "include_stop_str_in_output": False}
    reply = client.chat.completions.create(
        **ask, reasoning_effort="high", verbosity="low", extra_body=extras
    )
    assert reply.choices[0].message.content == llm.generate(HI, max_tokens=12)
    with pytest.raises(openai.BadRequestError, match="include_stop_str_in_output"):
        client.chat.completions.create(**ask, extra_body={"include_stop_str_in_output": True})


def test_an_effort_sets_the_thinking_of_a_model_that_thinks():
    def options(effort):
        body = ChatRequest(messages=HI, reasoning_effort=effort)
        found = body.options(ChatAbilities(thinking_switch="think"))
        return found["chat_template_kwargs"], found["reasoning_tokens"]

    assert [*map(options, [None, "none", "low"])] == [
        (None, None),
        ({"think": False}, None),
        (None, 512),
    ]


def test_tokenize_and_back(server, llm):
    chat = server.http.post("/tokenize", json={"messages": HI, "return_token_strs": True}).json()
    assert chat["count"] == llm.complete(HI, max_tokens=1).usage.prompt_tokens
    assert chat["token_strs"][0] == "<|im_start|>"
    long = server.http.post("/tokenize", json={"prompt": "caf\u00e9 <|im_end|>" * 900}).json()
    assert long["count"] > long["max_model_len"]
    back = server.http.post("/detokenize", json={"tokens": long["tokens"]}).json()
    assert back == {"prompt": "caf\u00e9 <|im_end|>" * 900}
    assert server.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


def test_only_allowed_origins_may_call_from_a_browser(server):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        reply = server.http.options("/v1/responses", headers=headers)
        return reply.headers.get("access-control-allow-origin")

    assert (allowed("http://app.test"), allowed("http://other.test")) == ("http://app.test", None)
