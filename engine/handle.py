"""An engine as its callers see it, on a thread, in other processes or on a server."""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

from typedraft.decoding.errors import ConfigError, ContextLengthError, EngineClosedError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.prompt import Prompt
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.engine.request import Request, Stats, Update
from typedraft.grammars.compiler import Compiler

MAX_CONTINUATIONS = 256
"""In one request that scores."""
Sink: TypeAlias = Callable[[Update], object]
"""Called on the engine's thread, so it should only pass the update on."""


class Loop(Protocol):
    def check_open(self) -> None:
        """Raises `EngineClosedError` if the engine takes no more requests."""

    def is_stuck(self) -> bool:
        """Whether a step has taken far too long, or a process has fallen silent. Never blocks."""

    def submit(self, request: Request, sink: Sink) -> None:
        """Unless this raises, the sink gets exactly one update with an output, as its last."""

    def abort(self, request: int) -> None: ...

    def stats(self) -> Stats: ...

    def close(self) -> None: ...


def check_not_forked(process: int) -> None:
    """A loop's threads and workers stay with the process that opened it."""
    if os.getpid() != process:
        raise EngineClosedError("This LLM belongs to the parent process. Open one after the fork.")


def notify(sink: Sink, update: Update) -> None:
    with contextlib.suppress(RuntimeError):  # its event loop has closed
        sink(update)


class PromptEncoder(Protocol):
    vocabulary: Vocabulary
    abilities: ChatAbilities

    def encode_raw(self, text: str, limit: int) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str:
        """With the control tokens spelled out."""

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], limit: int, template_options: Mapping[str, Any]
    ) -> list[int]: ...

    def encode_with_pictures(
        self, messages: Sequence[Mapping[str, Any]], limit: int, template_options: Mapping[str, Any]
    ) -> Prompt:
        """A message's `images` are pairs of a place in its text and a picture's bytes."""


class Chat(NamedTuple):
    """All that depends on a chat template."""

    tokenizer: PromptEncoder
    compiler: Compiler


class AdapterInfo(NamedTuple):
    name: str
    fingerprint: str
    prompting: str


class EngineInfo(NamedTuple):
    identity: str
    """Tells one model, and one precision of it, from another."""
    max_model_len: int
    kv_cache_tokens: int
    max_num_seqs: int
    """How many requests can run at once."""
    adapter_prompting: str = ""
    adapters: tuple[AdapterInfo, ...] = ()
    """Those that a request may pick."""
    name: str = ""

    @property
    def context(self) -> int:
        """The most tokens that one request can have, with its output."""
        return min(self.max_model_len, self.kv_cache_tokens)


@dataclass(frozen=True)
class Engine:
    loop: Loop
    tokenizer: PromptEncoder
    compiler: Compiler
    info: EngineInfo
    chats: Mapping[str | None, Chat] = field(default_factory=dict)
    """By adapter. One that is not here has the model's own."""
    adapter: str | None = None
    """The one that requests through this view get."""

    def with_adapter(self, name: str | None) -> "Engine":
        """The same engine, as one that had this adapter merged would look."""
        if name in (None, self.adapter):
            return self
        if not (found := next((each for each in self.info.adapters if each.name == name), None)):
            known = ", ".join(repr(each.name) for each in self.info.adapters)
            raise ConfigError(
                f"There is no adapter {name!r}. "
                + (f"This LLM has {known}." if known else "Pass adapters={name: folder} to LLM.")
            )
        info = self.info._replace(
            identity=f"{self.info.identity} adapter={found.fingerprint}",
            adapter_prompting=found.prompting,
        )
        tokenizer, compiler = self.chats.get(name, (self.tokenizer, self.compiler))
        return replace(self, tokenizer=tokenizer, compiler=compiler, info=info, adapter=name)

    def check_ids(self, name: str, tokens: Collection[int] | None) -> None:
        size = self.tokenizer.vocabulary.size
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < size:
                raise ConfigError(
                    f"{name} names token {token}, but the model's ids end at {size - 1}."
                )

    def check_params(self, params: SamplingParams) -> None:
        self.check_ids("logit_bias", params.logit_bias)
        self.check_ids("stop_token_ids", params.stop_token_ids)

    def check_prompt(self, length: int) -> None:
        context, kv_cache_tokens = self.info.max_model_len, self.info.kv_cache_tokens
        if length >= context:
            raise ContextLengthError(
                f"The prompt has {length:,} tokens, and the context holds {context:,}, "
                "the output included. Shorten or split the prompt."
            )
        if length >= kv_cache_tokens:
            raise ContextLengthError(
                f"The prompt has {length:,} tokens, and the KV cache holds {kv_cache_tokens:,}, "
                "the output included. Shorten the prompt or raise kv_cache_memory_bytes."
            )
