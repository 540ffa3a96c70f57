"""Prompts to token ids, and token ids to bytes."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2

from typedraft.decoding.errors import ConfigError, ContextLengthError, ModelError
from typedraft.decoding.vocabulary import Vocabulary, text_encoder
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.grammars.tool_formats import FALLBACK, FORMATS

RESERVED = {"chat_template", "tokenize", "add_generation_prompt", "continue_final_message"}
"""Arguments of `apply_chat_template` itself. The first would let a client run its own."""


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer

        try:
            self._chat = AutoTokenizer.from_pretrained(
                checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code
            )
            self._prompts = self._chat.backend_tokenizer
        except Exception as error:
            raise ModelError(
                f"Cannot load the tokenizer of {checkpoint.name!r}: {error}"
            ) from error
        self._prompts.no_truncation()
        self._prompts.no_padding()
        description = json.loads(self._prompts.to_str())
        self._special = {t["content"]: t["id"] for t in description["added_tokens"] if t["special"]}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        added = (token["content"] for token in description["added_tokens"] if not token["special"])
        self.markers = [text for text in added if re.fullmatch(r"<.+>|\[.+\]", text)]
        self.vocabulary = self._read_vocabulary(checkpoint, description)

    def _read_vocabulary(self, checkpoint: Checkpoint, description: dict[str, Any]) -> Vocabulary:
        ids = self._prompts.get_vocab()
        if len(ids) <= len(self._special):
            raise ModelError(f"{checkpoint.name!r} has no tokenizer files.")
        size = checkpoint.model_config.get_text_config().vocab_size
        if beyond := [t for t, i in ids.items() if i >= size and t not in self._special]:
            raise ModelError(
                f"The tokenizer of {checkpoint.name!r} has tokens, such as {beyond[0]!r}, "
                f"past the model's {size} embeddings."
            )
        to_bytes = _byte_reader(description, checkpoint.name)
        added = {token["content"] for token in description["added_tokens"]}
        pieces = [b""] * size
        for text, token in ids.items():
            if token < size:
                pieces[token] = text.encode() if text in added else to_bytes(text)

        leading_space = _drop_prefix_space(description)
        self.continuations = json.dumps(description)
        """The tokenizer of text that continues other text, in the `tokenizers` library's format."""
        self._encode_text = text_encoder(self.continuations, {})
        # Mistral opens its calls with a special token, which the grammar must be able to ask for.
        triggers = {form.trigger for form in FORMATS.values()}
        self.spelled = {text: token for text, token in self._special.items() if text in triggers}
        ends = [self._chat.eos_token_id]
        for config in (checkpoint.config, checkpoint.read_json("generation_config.json")):
            listed = config.get("eos_token_id")
            ends += listed if isinstance(listed, list) else [listed]
        if not (end_ids := [token for token in ends if token is not None and token < size]):
            raise ModelError(f"{checkpoint.name!r} names no end token (eos_token_id).")
        return Vocabulary(
            pieces,
            (t for text, t in self._special.items() if t < size and text not in self.spelled),
            end_ids,
            text_encoder(self.continuations, self.spelled) if self.spelled else self._encode_text,
            leading_space=leading_space,
        )

    @cached_property
    def tool_format(self) -> str:
        """The format that the chat template writes a call in, if it also shows the tools."""
        call = {"name": "probe", "arguments": {}}
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": "?"},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "a" * 9, "type": "function", "function": call}],
            },
            {"role": "tool", "content": "!", "tool_call_id": "a" * 9},
        ]
        parameters = {"type": "object", "properties": {}}
        tool = {"name": "probe", "description": "is it shown", "parameters": parameters}
        try:
            text = self._render(messages, {"tools": [{"type": "function", "function": tool}]})
        except ConfigError:
            return FALLBACK
        own = (name for name, form in FORMATS.items() if form.opening + form.head("probe") in text)
        return next(own, FALLBACK) if "is it shown" in text else FALLBACK

    def encode_raw(self, text: str, limit: int) -> list[int]:
        """Text that the caller has formatted, so control tokens in it are control tokens."""
        self._check(text, limit)
        return self._encode(text, add_special_tokens=True)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], limit: int, template_options: Mapping[str, Any]
    ) -> list[int]:
        """Only the template can write control tokens. Text that spells one stays text."""
        # Such text passes through the template in disguise, so that the two can be told apart.
        mark = f"<{secrets.token_hex(8)}>"

        def disguise(value: Any) -> Any:
            if isinstance(value, str):
                return self._special_text.sub(lambda m: mark + m[0].encode().hex() + mark, value)
            if isinstance(value, Mapping):
                return {disguise(key): disguise(item) for key, item in value.items()}
            return [*map(disguise, value)] if isinstance(value, list | tuple) else value

        rendered = self._render(disguise(messages), disguise(template_options))
        self._check(rendered, limit)
        if mark not in rendered:
            return self._encode(rendered, add_special_tokens=False)
        ids: list[int] = []
        controls = [self._special[text] for text in self._special_text.findall(rendered)]
        for index, between in enumerate(self._special_text.split(rendered)):
            text = re.sub(f"{mark}(.*?){mark}", lambda m: bytes.fromhex(m[1]).decode(), between)
            ids += self._encode_text(text) + controls[index : index + 1]
        return ids

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """As a batch of one, since only that lets other threads run meanwhile."""
        [encoding] = self._prompts.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def _render(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        if not self._chat.chat_template:  # a base model
            turns = "".join(
                f"{str(m.get('role')).title()}: {m.get('content')}\n\n" for m in messages
            )
            return f"{self._chat.bos_token or ''}{turns}Assistant:\n"
        if reserved := options.keys() & RESERVED:
            raise ConfigError(f"chat_template_kwargs cannot set {min(reserved)}.")
        try:
            rendered: str = self._chat.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise ConfigError(f"The model's chat template refused the messages: {error}") from error
        return rendered

    def _check(self, text: str, limit: int) -> None:
        # Spares tokenizing megabytes that cannot fit.
        if len(text) > limit * max(self.vocabulary.longest_piece, 64):
            raise ContextLengthError(
                f"The prompt has {len(text):,} characters, far more than fit in {limit:,} tokens. "
                "Split it into parts."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(
                f"The prompt holds a lone surrogate, {text[error.start]!r}, which is not text. "
                "Check the encoding that it was read with."
            ) from None


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or decoder, with sequences flattened."""
    if part is None:
        return []
    nested = part.get("normalizers") or part.get("pretokenizers") or part.get("decoders") or []
    return [part, *(step for inner in nested for step in _steps(inner))]


def _byte_reader(description: dict[str, Any], name: str) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in _steps(description["decoder"])}
    if "ByteLevel" in kinds:
        # Printable bytes stand for themselves, and the others count up from U+0100.
        others = [*range(33), *range(127, 161), 173]
        table = {256 + index: byte for index, byte in enumerate(others)}
        return lambda text: text.translate(table).encode("latin-1", "ignore")
    if kinds & {"ByteFallback", "Metaspace"}:
        return lambda text: (
            bytes.fromhex(text[3:5])
            if re.fullmatch("<0x[0-9A-F]{2}>", text)
            else text.replace("\u2581", " ").encode()
        )
    raise ModelError(
        f"The tokenizer of {name!r} is neither byte-level BPE nor SentencePiece-style."
    )


def _drop_prefix_space(description: dict[str, Any]) -> bool:
    """Edits the tokenizer so that it adds no space before a text. Says whether it added one."""
    found = False
    for step in _steps(description["normalizer"]) + _steps(description["pre_tokenizer"]):
        for key, off in (("prepend", ""), ("prepend_scheme", "never"), ("add_prefix_space", False)):
            if step.get(key, off) != off:
                step[key], found = off, True
    return found
