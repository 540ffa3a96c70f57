"""`connect`: the whole SDK over a typedraft server. Validators and tools run here, tokens there."""

import contextlib
import http.client
import json
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError

from typedraft._llm import LLM
from typedraft._remote import wire
from typedraft.decoding.errors import ConfigError, EngineClosedError, TypedraftError
from typedraft.decoding.vocabulary import Vocabulary, text_encoder
from typedraft.engine.handle import Engine, Sink, notify
from typedraft.engine.request import Request, Stats, Update
from typedraft.grammars.compiler import Compiler

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 120.0
"""The server writes at least every few seconds, so this much silence means that it is gone."""
BUSY_SECONDS = 60.0
"""How long to keep asking a server whose queue is full."""


def connect(url: str, *, api_key: str | None = None) -> LLM:
    """An `LLM` whose model runs in `typedraft serve`. The key defaults to `TYPEDRAFT_API_KEY`."""
    return RemoteLLM(_Server(url, api_key or os.environ.get("TYPEDRAFT_API_KEY")))


class RemoteLLM(LLM):
    def __init__(self, server: "_Server") -> None:
        try:
            description = wire.Description.model_validate_json(server.fetch("engine"))
        except ValidationError:
            raise ConfigError(f"{server.url} is not a typedraft server of this version.") from None
        encoder = _RemoteEncoder(server, description)
        compiler = Compiler(encoder.vocabulary, "llguidance")  # xgrammar would import torch
        self._attach(Engine(_RemoteLoop(server), encoder, compiler, description.info))


class _Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            self._parts = urlsplit(url)
            usable = self._parts.scheme in ("http", "https") and self._parts.port != 0
        except (AttributeError, ValueError):
            usable = False
        if not usable or not self._parts.hostname:
            raise ConfigError(f"The URL must be like http://127.0.0.1:8000, not {url!r}.")
        self.url, self._root = url, self._parts.path.rstrip("/").removesuffix("/v1") + wire.ROOT
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def connection(self) -> http.client.HTTPConnection:
        secure = self._parts.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        return kind(self._parts.hostname or "", self._parts.port, timeout=CONNECT_SECONDS)

    def fetch(self, route: str, body: BaseModel | None = None) -> bytes:
        return b"".join(self.lines(self.connection(), route, body))

    def lines(
        self, connection: http.client.HTTPConnection, route: str, body: BaseModel | None
    ) -> Iterator[bytes]:
        try:
            data = body.model_dump_json().encode() if body else None
        except PydanticSerializationError as error:
            raise ConfigError(f"The request is not text and plain JSON: {error}") from None
        patience = time.monotonic() + BUSY_SECONDS
        try:
            while True:
                connection.request(
                    "POST" if data else "GET", f"{self._root}/{route}", data, self._headers
                )
                connection.sock.settimeout(SILENCE_SECONDS)
                if (response := connection.getresponse()).status == 200:
                    yield from response
                    return
                refusal = self._refusal(response.status, response.read())
                if response.status != 429 or time.monotonic() > patience:
                    raise refusal
                time.sleep(0.25)
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, TypedraftError):
                raise
            raise EngineClosedError(f"The server at {self.url} does not answer: {error}") from None
        finally:
            connection.close()

    def _refusal(self, status: int, body: bytes) -> TypedraftError:
        if status == 401:
            return ConfigError(f"{self.url} refused the key. Pass the right api_key.")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            error = json.loads(body)["error"]
            if status != 404:
                return wire.named_error(error["cause"], error["message"])
        return ConfigError(f"{self.url} is not a typedraft server of this version ({status}).")


class _RemoteEncoder:
    def __init__(self, server: _Server, description: wire.Description) -> None:
        self._server = server
        self.tool_format, self.markers = description.tool_format, description.markers
        self.vocabulary = Vocabulary(
            description.pieces,
            description.special_ids,
            description.end_ids,
            text_encoder(description.continuations, description.spelled),
            leading_space=description.leading_space,
        )

    def encode_raw(self, text: str, limit: int) -> list[int]:
        return self._encode(wire.Prompt.model_construct(content=text))

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], limit: int, template_options: Mapping[str, Any]
    ) -> list[int]:
        content, options = [*map(dict, messages)], dict(template_options)
        return self._encode(wire.Prompt.model_construct(content=content, template_options=options))

    def _encode(self, prompt: wire.Prompt) -> list[int]:
        tokens: list[int] = json.loads(self._server.fetch("tokenize", prompt))
        return tokens


class _RemoteLoop:
    """A connection and a thread for each request. Dropping the connection aborts it."""

    def __init__(self, server: _Server) -> None:
        self._server = server
        self._open: dict[int, tuple[http.client.HTTPConnection, Sink]] = {}
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise EngineClosedError("This LLM is closed. Open a new one.")

    def submit(self, request: Request, sink: Sink) -> None:
        self.check_open()
        connection = self._server.connection()
        self._open[request.id] = connection, sink
        threading.Thread(target=self._follow, args=[request, connection], daemon=True).start()

    def abort(self, request: int) -> None:
        if entry := self._open.get(request):
            self._notify(Update.failure(request, EngineClosedError("The request was ended early.")))
            with contextlib.suppress(OSError, AttributeError):  # it may not be connected yet
                entry[0].sock.shutdown(socket.SHUT_RDWR)

    def stats(self) -> Stats:
        return TypeAdapter(Stats).validate_json(self._server.fetch("stats"))

    def close(self) -> None:
        self._closed = True
        for request in list(self._open):
            self.abort(request)

    def _follow(self, request: Request, connection: http.client.HTTPConnection) -> None:
        failure: TypedraftError = EngineClosedError("The server broke off the request.")
        try:
            for line in self._server.lines(
                connection, "generate", wire.Submission(request=request)
            ):
                if request.id not in self._open:
                    break
                if line.strip():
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
            notify(entry[1], update)
