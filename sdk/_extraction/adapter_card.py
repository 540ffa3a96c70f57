"""The file beside a learnt adapter that says how it was prompted."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from typedraft._extraction.tagger import Tagger
from typedraft.decoding.errors import ModelError

FORMAT, VERSION = "typedraft-adapter", 2


@dataclass(frozen=True)
class AdapterCard:
    """A prompt is the system message if there is one, and the text as the user's."""

    system: str | None
    schema: Any
    text_chars: int
    """The length of the longer ones of its texts."""
    taggers: dict[str, Tagger] = field(default_factory=dict)
    """By JSON pointer."""
    marks: bool = False
    """Whether an answer is the text with its values marked, and not JSON. New in version 2."""

    def dumps(self) -> str:
        taggers = {pointer: tagger.as_json() for pointer, tagger in self.taggers.items()}
        content = {"format": FORMAT, "version": VERSION, **vars(self), "taggers": taggers}
        return json.dumps(content, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str) -> Self:
        try:
            content = json.loads(text)
            if content["format"] == FORMAT and content["version"] > VERSION:
                raise ModelError("The adapter is from a later version. Upgrade typedraft.")
            taggers = {k: Tagger.from_json(v) for k, v in content.get("taggers", {}).items()}
            chars, marks = int(content["text_chars"]), bool(content.get("marks"))
            return cls(content["system"], content["schema"], chars, taggers, marks)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ModelError(f"The adapter's typedraft.json is damaged: {error!r}.") from None
