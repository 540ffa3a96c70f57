"""The file beside a learnt adapter that says how it was prompted."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from typedraft._extraction.fitted.selector import Selector
from typedraft._extraction.fitted.tagger import Tagger
from typedraft._extraction.precision import Trial
from typedraft.decoding.errors import ModelError

FORMAT, VERSION = "typedraft-adapter", 3


@dataclass(frozen=True)
class AdapterCard:
    """A prompt is the system message if there is one, and the text as the user's."""

    system: str | None
    schema: Any
    text_chars: int
    """The length of the longer ones of its texts."""
    taggers: dict[str, Tagger] = field(default_factory=dict)
    """By the field's name."""
    form: str = "json"
    """That it answers in. Version 2 has only the flag `marks`, and version 1 only JSON."""
    selector: Selector | None = None
    """New in version 3, whose adapters have learnt only the choices that the masks leave."""
    trials: Sequence[Trial] = ()
    """How it did on the user's rows that it was not trained on."""
    seen: frozenset[str] = frozenset()
    """The `text_mark` of each text that it was trained on."""

    def dumps(self) -> str:
        taggers = {pointer: tagger.as_json() for pointer, tagger in self.taggers.items()}
        content = {"format": FORMAT, "version": VERSION, **vars(self), "taggers": taggers}
        content |= {"selector": self.selector and self.selector.weights, "seen": sorted(self.seen)}
        return json.dumps(content) + "\n"

    @classmethod
    def loads(cls, text: str) -> Self:
        try:
            content = json.loads(text)
            if content["format"] == FORMAT and content["version"] > VERSION:
                raise ModelError("The adapter is from a later version. Upgrade typedraft.")
            taggers = {k: Tagger.from_json(v) for k, v in content.get("taggers", {}).items()}
            form = content.get("form", "marks" if content.get("marks") else "json")
            selector = Selector(dict(content["selector"])) if content.get("selector") else None
            chars = int(content["text_chars"])
            tried = (
                [Trial(*each) for each in content.get("trials", ())],
                frozenset(content.get("seen", ())),
            )
            return cls(content["system"], content["schema"], chars, taggers, form, selector, *tried)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ModelError(f"The adapter's typedraft.json is damaged: {error!r}.") from None


def text_mark(text: str) -> str:
    """Short enough that nothing of a text can be read from it."""
    return f"{zlib.crc32(text.strip().encode(errors='replace')):08x}"


def card_for(stored: str, schema: Any) -> AdapterCard | None:
    """None unless the adapter was trained on the schema's fields."""
    card = _loaded(stored) if stored else None
    return card if card and _fields_of(card.schema) == _fields_of(schema) else None


_loaded = lru_cache(maxsize=16)(AdapterCard.loads)


def _fields_of(schema: Any) -> set[str]:
    return {*schema.get("properties", ())} if isinstance(schema, dict) else set()
