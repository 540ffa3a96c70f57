"""Brings the pictures of a conversation through its chat template, and finds them in the tokens."""

import secrets
from collections.abc import Sequence
from typing import Any

from typedraft.decoding.errors import ConfigError, ContextLengthError, ModelError
from typedraft.decoding.prompt import Picture
from typedraft.engine.chat.template import Message
from typedraft.engine.models.vision import Vision

MOST_PICTURES = 32


class ChatPictures:
    """A message's `images` are pairs of a place in its text and a picture's bytes."""

    def __init__(self, messages: Sequence[Message], vision: Vision, limit: int) -> None:
        self._vision, self._spot = vision, f"<{secrets.token_hex(8)}>"
        self._data = [data for message in messages for _, data in message.get("images", ())]
        if len(self._data) > MOST_PICTURES:
            raise ConfigError(
                f"A request has {len(self._data)} pictures, and the limit is {MOST_PICTURES}."
            )
        self._shapes: list[tuple[int, int, int]] = []
        self._texts: list[str] = []
        for data in self._data:
            tiles = vision.tiles(data)
            self._shapes.append((len(tiles.patches), *tiles.grid))
            self._texts.append(tiles.text)
            if self._token_count >= limit:
                raise ContextLengthError(
                    f"The first {len(self._texts)} pictures take {self._token_count:,} tokens, and "
                    f"the context holds {limit:,}. Send fewer at a time."
                )

    @property
    def _token_count(self) -> int:
        return sum(count * rows * columns for count, rows, columns in self._shapes)

    def as_text(self, message: Message) -> Message:
        """With a spot for each picture, so that it can be joined to others like any text."""
        text = message.get("content")
        for at, _ in reversed(message.get("images", ())):
            text = f"{str(text)[:at]}{self._spot}{str(text)[at:]}"
        return {key: value for key, value in message.items() if key != "images"} | {"content": text}

    def as_parts(self, message: Message) -> Message:
        """As templates take it."""
        first, *rest = str(message["content"]).split(self._spot)
        parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        return (
            {**message, "content": [x for x in parts if x.get("text") != ""]} if rest else message
        )

    def expanded(self, rendered: str) -> str:
        first, *rest = rendered.split(self._vision.placeholder)
        if len(rest) != len(self._texts):
            raise ModelError(f"The chat template shows {len(rest)} of {len(self._texts)} pictures.")
        return first + "".join(text + after for text, after in zip(self._texts, rest, strict=True))

    def placed(self, tokens: Sequence[int], token: int | None) -> tuple[Picture, ...]:
        places = [place for place, each in enumerate(tokens) if each == token]
        if len(places) != self._token_count:
            raise ModelError(f"The model's tokenizer has no control token {self._vision.token}.")
        pictures, first = [], 0
        for data, (count, rows, columns) in zip(self._data, self._shapes, strict=True):
            end = first + count * rows * columns
            pictures.append(
                Picture(data, tuple(places[first : end : rows * columns]), rows, columns)
            )
            first = end
        return tuple(pictures)


def check_pictures(pictures: Sequence[Picture], vision: Vision, length: int) -> None:
    """For a prompt that was put together elsewhere."""
    tiles = [tile for picture in pictures for tile in picture.tiles]
    edges = [0, *(edge for tile in tiles for edge in (tile.start, tile.stop)), length]
    if len(pictures) > MOST_PICTURES or edges != sorted(edges):
        raise ConfigError("The prompt has too many pictures, or they do not lie in it in order.")
    for picture in pictures:
        own = vision.tiles(picture.data)
        if (len(own.patches), *own.grid) != (len(picture.starts), picture.rows, picture.columns):
            raise ConfigError("A picture has other tiles than the prompt has room for.")
