"""`connect`: the whole SDK over a typedraft server. Validators and tools run here, tokens there."""

import contextlib
import json
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx
import tokenizers
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError

from typedraft._llm import LLM
from typedraft._remote import wire
from typedraft._remote.http import lines_of, open_client
from typedraft.decoding.errors import ConfigError, EngineClosedError, TypedraftError
from typedraft.decoding.prompt import Prompt
from typedraft.decoding.vocabulary import Vocabulary, text_encoder
from typedraft.engine.handle import Chat, Engine, Sink, notify
from typedraft.engine.request import Request, Stats, Update
from typedraft.grammars.compiler import Compiler

SILENCE_SECONDS = 120.0
"""The server writes at least every few seconds, so this much silence means that it is gone."""
BUSY_SECONDS = 60.0
"""How long to keep asking a server whose queue is full."""


def connect(url: str, *, api_key: str | None = None) -> LLM:
    """An `LLM` whose model runs in `typedraft serve`. The key defaults to `TYPEDRAFT_API_KEY`."""
    return RemoteLLM(_Server(url, api_key))


class RemoteLLM(LLM):
    def __init__(self, server: "_Server") -> None:
        try:
            description = wire.Description.model_validate_json(server.fetch("engine"))
        except ValidationError:
            raise ConfigError(f"{server.url} is not a typedraft server of this version.") from None
        chats = {}
        for each in description.chats:
            encoder = _RemoteEncoder(server, each)
            # xgrammar would import torch.
            chats[each.adapter] = Chat(encoder, Compiler(encoder.vocabulary, "llguidance"))
        self._attach(Engine(_RemoteLoop(server), *chats[None], description.info, chats))


class _Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url, self._client = url, open_client(url, api_key, SILENCE_SECONDS)
        weakref.finalize(self, self._client.close)

    def fetch(self, route: str, body: BaseModel | None = None) -> bytes:
        with self.stream(route, body) as response:
            return response.read()

    @contextlib.contextmanager
    def stream(self, route: str, body: BaseModel | None) -> Iterator[httpx.Response]:
        try:
            data = body.model_dump_json().encode() if body else None
        except PydanticSerializationError as error:
            raise ConfigError(f"The request is not text and plain JSON: {error}") from None
        method, deadline = "POST" if data else "GET", time.monotonic() + BUSY_SECONDS
        try:
            while True:
                with self._client.stream(method, f"{wire.ROOT}/{route}", content=data) as response:
                    if response.status_code == 200:
                        yield response
                        return
                    if response.status_code != 429 or time.monotonic() > deadline:
                        raise self._refusal(response.status_code, response.read())
                time.sleep(0.25)
        except httpx.HTTPError as error:
            raise EngineClosedError(f"The server at {self.url} does not answer: {error}") from None

    def _refusal(self, status: int, body: bytes) -> TypedraftError:
        if status == 401:
            return ConfigError(f"{self.url} refused the key. Pass the right api_key.")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            error = json.loads(body)["error"]
            if status != 404:
                return wire.named_error(error["cause"], error["message"])
        return ConfigError(f"{self.url} is not a typedraft server of this version ({status}).")


class _RemoteEncoder:
    def __init__(self, server: _Server, description: wire.Chat) -> None:
        self._server, self._adapter = server, description.adapter
        self._description = description.continuations
        self.abilities = description.abilities
        self.vocabulary = Vocabulary(
            description.pieces,
            description.special_ids,
            description.end_ids,
            text_encoder(description.continuations, description.spelled),
            leading_space=description.leading_space,
        )

    def encode_raw(self, text: str, limit: int) -> list[int]:
        return self._encode(wire.Conversation.model_construct(content=text)).tokens

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], limit: int, template_options: Mapping[str, Any]
    ) -> list[int]:
        return self.encode_with_pictures(messages, limit, template_options).tokens

    def encode_with_pictures(
        self, messages: Sequence[Mapping[str, Any]], limit: int, template_options: Mapping[str, Any]
    ) -> Prompt:
        content, options = [*map(dict, messages)], dict(template_options)
        images = {index: x.pop("images") for index, x in enumerate(content) if "images" in x}
        construct = wire.Conversation.model_construct
        return self._encode(construct(content=content, template_options=options, images=images))

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text

    @cached_property
    def _tokenizer(self) -> Any:
        return tokenizers.Tokenizer.from_str(self._description)

    def _encode(self, conversation: wire.Conversation) -> Prompt:
        conversation.adapter = self._adapter
        return wire.Encoded.model_validate_json(self._server.fetch("tokenize", conversation)).prompt


@dataclass
class _OpenRequest:
    sink: Sink
    connection: socket.socket | None = None


class _RemoteLoop:
    """A connection and a thread for each request. Dropping the connection aborts it."""

    def __init__(self, server: _Server) -> None:
        self._server = server
        self._open: dict[int, _OpenRequest] = {}
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise EngineClosedError("This LLM is closed. Open a new one.")

    def is_stuck(self) -> bool:
        return False

    def submit(self, request: Request, sink: Sink) -> None:
        self.check_open()
        entry = self._open[request.id] = _OpenRequest(sink)
        threading.Thread(target=self._follow, args=[request, entry], daemon=True).start()

    def abort(self, request: int) -> None:
        if entry := self._open.get(request):
            self._notify(Update.failure(request, EngineClosedError("The request was ended early.")))
            if connection := entry.connection:  # closing would not wake the thread that reads it
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def stats(self) -> Stats:
        return TypeAdapter(Stats).validate_json(self._server.fetch("stats"))

    def close(self) -> None:
        self._closed = True
        for request in list(self._open):
            self.abort(request)

    def _follow(self, request: Request, entry: _OpenRequest) -> None:
        failure: TypedraftError = EngineClosedError("The server broke off the request.")
        try:
            with self._server.stream("generate", wire.Submission(request=request)) as response:
                entry.connection = response.extensions["network_stream"].get_extra_info("socket")
                if request.id not in self._open:  # aborted while it connected
                    return
                for line in lines_of(response):
                    self._notify(wire.UpdateMessage.model_validate_json(line).as_update(request.id))
        except TypedraftError as error:
            failure = error
        except ValidationError:  # a line that the broken connection cut
            pass
        finally:
            self._notify(Update.failure(request.id, failure))

    def _notify(self, update: Update) -> None:
        take = self._open.pop if update.output else self._open.get
        if entry := take(update.request, None):
            notify(entry.sink, update)
