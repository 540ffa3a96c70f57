"""Test code that uses typedraft, with no model and no torch, and with real validation."""

import json
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from typedraft._llm import LLM
from typedraft._tools.call import ToolCall
from typedraft.decoding.errors import (
    ConfigError,
    EngineClosedError,
    OutputValidationError,
    TypedraftError,
)
from typedraft.decoding.prompt import Prompt
from typedraft.decoding.sampler import TokenLogprob, TokenScore
from typedraft.decoding.vocabulary import byte_vocabulary
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.engine.handle import Engine, EngineInfo, Sink
from typedraft.engine.request import Output, Request, Stats, Update, Usage
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.schema.render import dumps

__all__ = ["ScriptedLLM"]

_CONTEXT = 1 << 24


class ScriptedLLM(LLM):
    """An `LLM` that gives `replies`, one for each request and each retry.

    A reply is text, a value to write as JSON, a `ToolCall` or a list of them, an error to fail
    with, or a function from the request's messages to one of these. The reply to `score` is its
    list of numbers. A token is a byte, and any `adapter` is unknown.
    """

    def __init__(self, replies: Iterable[Any]) -> None:
        if isinstance(replies, str | Mapping) or not isinstance(replies, Iterable):
            raise ConfigError(f"ScriptedLLM takes a list of replies, not {replies!r:.100}.")
        script = _Script(replies)
        self.requests = script.requests
        """The messages of each request so far, with the SDK's instructions."""
        info = EngineInfo("script", _CONTEXT, _CONTEXT, 8, name="script")
        self._attach(Engine(script, script, script.compiler, info))


class _Script:
    """Stands in for both the loop and the tokenizer."""

    abilities = ChatAbilities(
        tool_format="hermes", tools_go_in="template", shows_calls=True, shows_results=True
    )

    def __init__(self, replies: Iterable[Any]) -> None:
        self.vocabulary = byte_vocabulary()
        self.compiler = Compiler(self.vocabulary, "llguidance")
        self.requests: list[list[dict[str, Any]]] = []
        self._replies = deque(replies)
        self._cut: dict[bytes, Any] = {}
        """The replies that a later request may go on with, by their prompt."""
        self._lock = threading.Lock()
        self._closed = False

    def encode_raw(self, text: str, limit: int) -> list[int]:
        return self.encode_chat([{"role": "user", "content": text}], limit, {})

    def decode(self, tokens: Sequence[int]) -> str:
        return self.vocabulary.decode(tokens).decode(errors="replace")

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], limit: int, template_options: Mapping[str, Any]
    ) -> list[int]:
        return list(json.dumps([*map(dict, messages)], default=str).encode())

    def encode_with_pictures(
        self, messages: Sequence[Mapping[str, Any]], limit: int, template_options: Mapping[str, Any]
    ) -> Prompt:
        """A request's messages say how many `images` each has."""
        counted = [{**x, "images": len(x["images"])} if "images" in x else x for x in messages]
        return Prompt(self.encode_chat(counted, limit, template_options))

    def check_open(self) -> None:
        if self._closed:
            raise EngineClosedError("This LLM is closed. Open a new one.")

    def is_stuck(self) -> bool:
        return False

    def submit(self, request: Request, sink: Sink) -> None:
        self.check_open()
        done = len(request.grammar.consumed) if request.grammar else 0
        prompt = bytes(request.prompt.tokens[: len(request.prompt) - done])
        if request.is_follow_up:
            sink(Update.failure(request.id, ConfigError("A script has nothing to add to a reply.")))
            return
        reply = self._cut.pop(prompt) if done else self._next_reply(prompt)
        if request.continuations is not None:
            sink(Update(request.id, "", _scored(request.continuations, reply)))
            return
        if (output := self._output(request, reply, done)).finish_reason == "length":
            self._cut[prompt] = reply
        for char in output.text if request.stream else "":
            sink(Update(request.id, char))
        sink(Update(request.id, "" if request.stream else output.text, output))

    def _next_reply(self, prompt: bytes) -> Any:
        messages, _ = json.JSONDecoder().raw_decode(prompt.decode())
        with self._lock:
            self.requests.append(messages)
            spent = ConfigError(f"The script has no reply for request {len(self.requests)}.")
            reply = self._replies.popleft() if self._replies else spent
        return reply(messages) if callable(reply) else reply

    def _output(self, request: Request, reply: Any, done: int) -> Output:
        if isinstance(reply, TypedraftError):
            return Output(finish_reason="error", error=reply)
        source = request.grammar.source if request.grammar else None
        text = _as_text(reply, is_json=source is not None and source.is_json)
        tokens = [*text.encode(), *self.vocabulary.end_ids][done:]
        kept = tokens[: request.params.max_tokens]
        output = Output(
            self.vocabulary.decode(kept).decode(errors="ignore"),
            kept,
            [TokenLogprob(token, 0.0, ((token, 0.0),)) for token in kept],
            "stop" if kept == tokens else "length",
            whole=kept == tokens,
            usage=Usage(prompt_tokens=len(request.prompt), output_tokens=len(kept), steps=1),
        )
        if output.whole and source and source.masks_only:
            matcher = self.compiler.load(source)()
            if not (all(map(matcher.consume, text.encode())) and matcher.is_accepting()):
                output.error = OutputValidationError(f"{text!r} does not fit the constraint.")
        return output

    def abort(self, request: int) -> None:
        pass

    def stats(self) -> Stats:
        return Stats.total([])

    def close(self) -> None:
        self._closed = True


def _scored(continuations: list[list[int]], reply: Any) -> Output:
    if isinstance(reply, TypedraftError):
        return Output(finish_reason="error", error=reply)
    if not (isinstance(reply, list) and len(reply) == len(continuations)):
        error = ConfigError(f"The reply to score is a number for each text, not {reply!r:.100}.")
        return Output(finish_reason="error", error=error)
    return Output(scores=[[TokenScore(0, score)] for score in reply])


def _as_text(reply: Any, *, is_json: bool) -> str:
    def as_json(value: Any) -> str:
        return dumps(to_jsonable_python(value, by_alias=True))

    calls = reply if isinstance(reply, list) else [reply]
    if calls and all(isinstance(call, ToolCall) for call in calls):
        return _Script.abilities.calls.write((c.name, as_json(c.arguments)) for c in calls)
    if not isinstance(reply, str):
        return as_json(reply)
    if is_json:
        try:
            json.loads(reply)
        except ValueError:
            return as_json(reply)
    return reply
