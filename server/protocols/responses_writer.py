"""Writes the objects and events of OpenAI's Responses API."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from typedraft import Result
from typedraft._interface.calls import Plan
from typedraft.decoding.errors import OutputValidationError
from typedraft.server.deltas import CallDelta, Delta
from typedraft.server.errors import failure_body
from typedraft.server.protocols.body import Json
from typedraft.server.protocols.chat_writer import described_logprobs
from typedraft.server.protocols.responses import ResponsesRequest
from typedraft.server.protocols.responses_tools import INPUT, flat_name
from typedraft.server.protocols.store import ResponseStore
from typedraft.server.replies import Writer

ECHOED = {
    *("instructions", "previous_response_id", "metadata", "max_output_tokens", "max_tool_calls"),
    *("temperature", "top_p", "top_logprobs", "text", "reasoning", "truncation", "store"),
    *("tool_choice", "parallel_tool_calls"),
}
ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
FUNCTION_CALL = ("function_call", "arguments")


class ResponsesWriter(Writer):
    def __init__(self, plan: Plan, model: str, body: ResponsesRequest, store: ResponseStore):
        self._plan, self._body, self._store = plan, body, store
        self._name, self._numbers = secrets.token_hex(16), itertools.count()
        self._output: list[Json] = []
        self._open: Json | None = None
        """The item that is being written, which is the last."""
        self._begun = False
        self._tools, self._compile = body.offered, plan.engine.compiler.compile
        self._arguments = ""
        """Of the call that is being written."""
        self._response: Json = {
            "id": f"resp_{self._name}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": self._output,
            "tools": [
                {"parameters": None, "strict": True} | x if x.get("type") == "function" else x
                for x in body.tools
            ],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **body.model_dump(include=ECHOED),
        }

    def write(self, delta: Delta) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield self._event("created", response=self._response)
            yield self._event("in_progress", response=self._response)
        if delta.thought:
            yield from self._think(delta.thought)
        is_empty_reply = delta.result and not (delta.calls or self._has_answered)
        if delta.text or is_empty_reply:
            yield from self._say(delta.text, described_logprobs(self._plan, delta.logprobs))
        for call in delta.calls:
            yield from self._call(call)
        if delta.result:
            yield from self._finish(delta.result)

    def fail(self, error: Exception) -> Iterator[Json]:
        message = failure_body(error)[1]["error"]["message"]
        if self._open:
            self._open["status"] = "incomplete"
        self._response["error"] = {"code": "server_error", "message": message}
        yield self._conclude("failed")

    def whole(self) -> Json:
        return self._response

    @property
    def _has_answered(self) -> bool:
        return any(item["type"] != "reasoning" for item in self._output)

    def _think(self, text: str) -> Iterator[Json]:
        if not (self._open and self._open["type"] == "reasoning"):
            yield from self._begin("reasoning", summary=[], content=[])
            yield self._begin_part({"type": "reasoning_text", "text": ""})
        self._output[-1]["content"][0]["text"] += text
        yield self._item_event("reasoning_text.delta", content_index=0, delta=text)

    def _say(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if not (self._open and self._open["type"] == "message"):
            yield from self._begin("message", role="assistant", content=[])
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            yield self._begin_part(part)
        [written] = self._output[-1]["content"]
        written["text"] += text
        written["logprobs"] += logprobs
        if text:
            fields = {"content_index": 0, "delta": text, "logprobs": logprobs}
            yield self._item_event("output_text.delta", **fields)

    def _call(self, call: CallDelta) -> Iterator[Json]:
        tool = self._tools[call.name]
        if call.is_first:
            kind, field = ("custom_tool_call", INPUT) if tool.is_custom else FUNCTION_CALL
            yield from self._begin(kind, call_id=call.id, **tool.identity, **{field: ""})
            self._arguments = ""
        self._arguments += call.arguments
        if call.arguments and not tool.is_custom:
            self._output[-1]["arguments"] = self._arguments
            yield self._item_event("function_call_arguments.delta", delta=call.arguments)

    def _end_custom_call(self, item: Json) -> Iterator[Json]:
        """Its input is sent once it is whole, since a Lark grammar is checked only then."""
        text = from_json(self._arguments or "{}", allow_partial=True).get(INPUT)
        grammar = self._tools[flat_name(item)].grammar
        if text is not None and grammar and not self._compile(grammar).accepts(text):
            raise OutputValidationError(f"The input of {item['name']} does not follow its grammar.")
        item[INPUT] = text or ""
        yield self._item_event("custom_tool_call_input.delta", delta=item[INPUT])
        yield self._item_event("custom_tool_call_input.done", input=item[INPUT])

    def _begin(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        index = len(self._output)
        item_id = f"{ID_PREFIXES[kind]}_{self._name}_{index}"
        self._open = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._output.append(self._open)
        yield self._event("output_item.added", output_index=index, item=self._open)

    def _begin_part(self, part: Json) -> Json:
        self._output[-1]["content"].append(part)
        return self._item_event("content_part.added", content_index=0, part=part)

    def _close(self, status: str) -> Iterator[Json]:
        if not (item := self._open):
            return
        if item["type"] == "custom_tool_call":
            yield from self._end_custom_call(item)
        elif item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": item["arguments"]}
            yield self._item_event("function_call_arguments.done", **fields)
        else:
            [part] = item["content"]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **fields)
            yield self._item_event("content_part.done", content_index=0, part=part)
        item["status"], self._open = status, None
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, result: Result[Any]) -> Iterator[Json]:
        is_cut = result.error or result.finish_reason == "length"
        status, usage = "incomplete" if is_cut else "completed", result.usage
        yield from self._close(status)
        thought = self._plan.engine.tokenizer.vocabulary.encode((result.reasoning or "").encode())
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(thought), usage.output_tokens)},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        if is_cut:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
        yield self._conclude(status)

    def _conclude(self, status: str) -> Json:
        """It is stored first, since the client may ask for it as soon as it sees this."""
        self._response["status"] = status
        if self._body.store:
            self._store.keep(self._response, self._body.items())
        return self._event(status, response=self._response)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        index = len(self._output) - 1
        return self._event(name, item_id=self._output[index]["id"], output_index=index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        """Its objects go on changing, so it has to be sent before the next is made."""
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
