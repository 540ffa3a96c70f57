"""Writes the objects and events of Anthropic's Messages API."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from typedraft import Result
from typedraft._interface.calls import Plan
from typedraft.server.deltas import Delta
from typedraft.server.errors import anthropic_body, failure_body
from typedraft.server.protocols.body import Json
from typedraft.server.protocols.messages import MessagesRequest
from typedraft.server.replies import Writer

SIGNATURE = "unsigned"
"""Clients drop a thinking block that has none. Nothing checks it."""


class MessagesWriter(Writer):
    def __init__(self, plan: Plan, model: str, body: MessagesRequest, input_tokens: int) -> None:
        self._plan, self._body = plan, body
        self._blocks: list[Json] = []
        self._begun = False
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": input_tokens, "output_tokens": 0},
        }

    def write(self, delta: Delta) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield {"type": "message_start", "message": self._message}
        if self._body.max_tokens:
            yield from self._content(delta)
        if delta.result:
            yield from self._close()
            ending = self._ending(delta.result)
            usage = self._message["usage"]
            usage["output_tokens"] = min(delta.result.usage.output_tokens, self._body.max_tokens)
            self._message |= ending
            yield {"type": "message_delta", "delta": ending, "usage": usage}
            yield {"type": "message_stop"}

    def fail(self, error: Exception) -> Iterator[Json]:
        yield anthropic_body(*failure_body(error))

    def whole(self) -> Json:
        return self._message | {"content": self._blocks}

    def _content(self, delta: Delta) -> Iterator[Json]:
        if delta.thought:
            yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            if not (self._body.thinking and self._body.thinking.display == "omitted"):
                yield self._add("thinking", delta.thought)
        if delta.text:
            yield from self._open({"type": "text", "text": ""})
            yield self._add("text", delta.text)
        for call in delta.calls:
            yield from self._open(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            )
            if self._plan.stream:
                yield self._delta({"type": "input_json_delta", "partial_json": call.arguments})
            else:
                self._blocks[-1]["input"] = json.loads(call.arguments)

    def _open(self, block: Json) -> Iterator[Json]:
        """Unless it is open already."""
        last = self._blocks[-1] if self._blocks else {}
        if (last.get("type"), last.get("id")) != (block["type"], block.get("id")):
            yield from self._close()
            self._blocks.append(block)
            index = len(self._blocks) - 1
            yield {"type": "content_block_start", "index": index, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            if self._blocks[-1]["type"] == "thinking":
                yield self._add("signature", SIGNATURE)
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _add(self, field: str, text: str) -> Json:
        self._blocks[-1][field] += text
        return self._delta({"type": f"{field}_delta", field: text})

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _ending(self, result: Result[Any]) -> Json:
        written = self._plan.engine.tokenizer.vocabulary.decode(result.token_ids)
        stops = self._plan.settings.params.stop or ()
        stop = next((s for s in stops if (result.text + s).encode() in written), None)
        if result.finish_reason == "length" or not self._body.max_tokens:
            is_spent = result.usage.output_tokens >= self._body.max_tokens
            reason, stop = "max_tokens" if is_spent else "model_context_window_exceeded", None
        elif result.tool_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop or result.error else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}
