"""Prompts to token ids, and token ids to bytes."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from typedraft.decoding.errors import ConfigError, ContextLengthError, ModelError
from typedraft.decoding.prompt import Prompt
from typedraft.decoding.vocabulary import Vocabulary, text_encoder
from typedraft.engine.chat.folding import fold
from typedraft.engine.chat.pictures import ChatPictures
from typedraft.engine.chat.probe import probe
from typedraft.engine.chat.template import RESERVED, ChatTemplate, Message
from typedraft.engine.models.vision import Vision
from typedraft.engine.models.weights.files import ModelFiles
from typedraft.engine.models.weights.lora import Adapter

_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED = re.compile(r"<[|\uff5c].*|.*[|\uff5c]>")


def _blind() -> Vision:
    raise ConfigError("This model cannot be shown a picture.")


class Tokenizer:
    def __init__(
        self,
        files: ModelFiles,
        size: int,
        adapter: Adapter | None = None,
        vision: Callable[[], Vision] = _blind,
    ) -> None:
        """`size` is the number of the model's embeddings."""
        self.vision = vision
        own = adapter.chatting(files.tokenizer_files()) if adapter else files.tokenizer_files()
        self._chat_start = own.chat_start
        description = json.loads(own.description) | {"truncation": None, "padding": None}
        self._description = json.dumps(description)
        added = {token["content"]: token for token in description["added_tokens"]}
        self._template = ChatTemplate(own.templates, own.named_tokens)
        self.abilities = probe(self._template, added)
        self.special = {text: token["id"] for text, token in added.items() if token["special"]}
        self._control = {
            text: token["id"]
            for text, token in added.items()
            if token["special"] or self._is_tag(text)
        }
        self._strips = {text for text, token in added.items() if token["rstrip"]}
        self.spelled = {t: self.special[t] for t in self.abilities.own_tags if t in self.special}
        """Special tokens that count as text, since a grammar must be able to ask for them."""
        pieces = _pieces(description, size, files.name)
        if sum(map(bool, pieces)) <= len(self.special):
            raise ModelError(f"{files.name!r} has no tokenizer files.")
        ends = [*own.end_ids, *(added[t]["id"] for t in self.abilities.calls.ends if t in added)]
        inside = [
            self._control.get(tag) for tag in self.abilities.own_tags
        ] * self.abilities.has_channels
        if not (end_ids := [token for token in ends if token < size and token not in inside]):
            raise ModelError(f"{files.name!r} names no end token (eos_token_id).")
        leading_space = _drop_prefix_space(description)
        self.continuations = json.dumps(description) if leading_space else self._description
        """The tokenizer of text that continues other text, in the `tokenizers` library's format."""
        self.vocabulary = Vocabulary(
            pieces,
            (t for text, t in self.special.items() if t < size and text not in self.spelled),
            end_ids,
            text_encoder(self.continuations, self.spelled),
            leading_space=leading_space,
        )

    def _is_tag(self, added: str) -> bool:
        """Whether a token gives a prompt its structure. Some vocabularies also add HTML's tags."""
        is_used = added in self._template.source or added in self.abilities.own_tags
        return bool(_BARRED.fullmatch(added) or (is_used and _TAG.fullmatch(added)))

    def encode_raw(self, text: str, limit: int, add_special_tokens: bool = True) -> list[int]:
        """Text that the caller has formatted, so control tokens in it are control tokens."""
        self._check(text, limit)
        return self._encode(text, add_special_tokens=add_special_tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        """With the control tokens spelled out."""
        text: str = self._prompts.decode(tokens, skip_special_tokens=False)
        return text

    def text_of(self, token: int) -> str:
        """A control token is spelled out, and part of a character is escaped."""
        return self.vocabulary.pieces[token].decode(errors="backslashreplace") or self.decode(
            [token]
        )

    def names(self, tokens: Sequence[int]) -> list[str]:
        return [*map(self._prompts.id_to_token, tokens)]

    def encode_chat(
        self, messages: Sequence[Message], limit: int, template_options: Mapping[str, Any]
    ) -> list[int]:
        return self._chat_ids(messages, limit, template_options)

    def encode_with_pictures(
        self, messages: Sequence[Message], limit: int, template_options: Mapping[str, Any]
    ) -> Prompt:
        vision = self.vision()
        pictures = ChatPictures(messages, vision, limit)
        ids = self._chat_ids([*map(pictures.as_text, messages)], limit, template_options, pictures)
        return Prompt(ids, pictures=pictures.placed(ids, self._control.get(vision.token)))

    def _chat_ids(
        self,
        messages: Sequence[Message],
        limit: int,
        template_options: Mapping[str, Any],
        pictures: ChatPictures | None = None,
    ) -> list[int]:
        """Only the template can write control tokens. Text that spells one stays text, but for the
        model's own tags in its turns and in instructions."""
        if reserved := template_options.keys() & RESERVED:
            raise ConfigError(f"chat_template_kwargs cannot set {min(reserved)}.")
        # Such text passes through the template in disguise, so that the two can be told apart.
        mark = f"<{secrets.token_hex(8)}>"

        def disguise(value: Any, kept: Sequence[str] = ()) -> Any:
            if isinstance(value, str):
                return self._control_text.sub(
                    lambda m: m[0] if m[0] in kept else mark + m[0].encode().hex() + mark, value
                )
            if isinstance(value, Mapping):
                return {disguise(key): disguise(item) for key, item in value.items()}
            return [*map(disguise, value)] if isinstance(value, list | tuple) else value

        def disguised(message: Message) -> Message:
            is_own = (
                message.get("role") in ("assistant", "system") and not self.abilities.has_channels
            )
            content = disguise(message.get("content"), self.abilities.own_tags if is_own else ())
            return {**disguise(dict(message, content=None)), "content": content}

        turns = fold([*map(disguised, messages)], self.abilities)
        turns = [*map(pictures.as_parts, turns)] if pictures else turns
        rendered = self._template.render(turns, True, disguise(template_options))
        rendered = pictures.expanded(rendered) if pictures else rendered
        self._check(rendered, limit)
        ids = self._undisguised(rendered, mark)
        start = self._chat_start
        return ids if start is None or ids[:1] == [start] else [start, *ids]

    def _undisguised(self, rendered: str, mark: str) -> list[int]:
        if mark not in rendered:
            return self._encode(rendered, add_special_tokens=False)
        ids: list[int] = []
        tags = ["", *self._control_text.findall(rendered)]
        for tag, after in zip(tags, self._control_text.split(rendered), strict=True):
            text = re.sub(f"{mark}(.*?){mark}", lambda m: bytes.fromhex(m[1]).decode(), after)
            ids += [self._control[tag]] if tag else []
            ids += self._encode_plainly(text.lstrip() if tag in self._strips else text)
        return ids

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """As a batch of one, since only that lets other threads run meanwhile."""
        [encoding] = self._prompts.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    @cached_property
    def _prompts(self) -> Any:
        return tokenizers.Tokenizer.from_str(self._description)

    @cached_property
    def _control_text(self) -> re.Pattern[str]:
        return _any_of(self._control)

    @cached_property
    def _encode_plainly(self) -> Callable[[str], list[int]]:
        """Finds no control token."""
        description = json.loads(self.continuations)
        for token in description["added_tokens"]:
            token["special"] = token["content"] in self._control
        return text_encoder(json.dumps(description), {})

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


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _pieces(description: dict[str, Any], size: int, name: str) -> list[bytes]:
    to_bytes, vocab = _byte_reader(description, name), description["model"]["vocab"]
    if isinstance(vocab, list):  # a unigram model's pieces and scores
        vocab = {text: token for token, (text, _) in enumerate(vocab)}
    by_id = {token: to_bytes(text) for text, token in vocab.items()}
    for token in description["added_tokens"]:
        by_id[token["id"]] = (
            b"" if token["special"] and token["id"] >= size else token["content"].encode()
        )
    if beyond := [piece for token, piece in by_id.items() if token >= size and piece]:
        raise ModelError(
            f"The tokenizer of {name!r} has tokens, such as {beyond[0]!r}, "
            f"past the model's {size} embeddings."
        )
    return [by_id.get(token, b"") for token in range(size)]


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
