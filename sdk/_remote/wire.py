"""What `connect` and the server send each other. It is private, so both ends check its version."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict

from typedraft.decoding import errors
from typedraft.decoding.prompt import Prompt
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.engine.handle import EngineInfo
from typedraft.engine.request import Request, Update

ROOT = "/v1/typedraft/4"


class _Message(BaseModel):
    model_config = ConfigDict(
        arbitrary_types_allowed=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        ser_json_inf_nan="constants",
    )


class Chat(_Message):
    """All that a client needs to compile grammars and read outputs by itself."""

    adapter: str | None
    pieces: list[bytes]
    special_ids: list[int]
    end_ids: list[int]
    leading_space: bool
    continuations: str
    spelled: dict[str, int]
    abilities: ChatAbilities


class Description(_Message):
    info: EngineInfo
    chats: list[Chat]


class Conversation(_Message):
    adapter: str | None = None
    content: str | list[dict[str, Any]]
    template_options: dict[str, Any] = {}
    images: dict[int, list[tuple[int, bytes]]] = {}
    """By the index of their message."""


class Encoded(_Message):
    prompt: Prompt


class Submission(_Message):
    request: Request


class UpdateMessage(_Message):
    update: Update
    error: tuple[str, str] | None = None

    @classmethod
    def of(cls, update: Update) -> "UpdateMessage":
        if update.output is None or (error := update.output.error) is None:
            return cls(update=update)
        plain = replace(update, output=replace(update.output, error=None))
        return cls(update=plain, error=(type(error).__name__, str(error)))

    def as_update(self, request: int) -> Update:
        if self.update.output and self.error:
            self.update.output.error = named_error(*self.error)
        return replace(self.update, request=request)


def named_error(name: str, message: str) -> errors.TypedraftError:
    kinds = {kind.__name__: kind for kind in errors.TypedraftError.__subclasses__()}
    return kinds.get(name, errors.ModelError)(message)
