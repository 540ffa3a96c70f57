"""Values that must have been seen: a schema is narrowed to those in each request's texts."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from typedraft.decoding.errors import SchemaError
from typedraft.grammars.json_text import leaves
from typedraft.grammars.schema.keywords import levels
from typedraft.grammars.specs import JsonSchema

SEEN = "x-seen"
"""The keyword of such a string or integer."""
PHRASE_WORDS, MOST_PHRASES, LONGEST = 8, 3000, 300
"""Every word may be a value. So may the latest so many phrases of up to so many words."""

_AROUND = "\"'`\u2018\u2019\u201c\u201d()[]{}<>.,;:!?*"
_PARTS = re.compile(r"[^\s=:;,/#|?&()\[\]{}<>\"'\u2019]+")
_INTEGER = re.compile(r"(?<![\d.])(?:(?<!\w)-)?\d{1,30}(?!\.?\d)")
_CODE = re.compile(r"[A-Za-z]+[-_]?\d+")
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![.,]?\d)")


@dataclass(frozen=True)
class SeenValues:
    strings: tuple[str, ...]
    integers: tuple[int, ...]

    @classmethod
    def of(cls, texts: Iterable[str]) -> "SeenValues":
        """Only whole values count, so 510 has not been seen in 5108."""
        found = [(piece, text) for text in texts for piece in _pieces(text)]
        pieces = [piece for piece, _ in found]
        # A result's "C-442" is an id of another kind, and shows no 442.
        with_numbers = [x for x, text in found if not (_CODE.fullmatch(x) and f'"{x}"' in text)]
        words = [form for piece in pieces for word in piece.split() for form in _forms(word)]
        phrases = islice((x for piece in pieces[::-1] for x in _phrases(piece)), MOST_PHRASES)
        strings = dict.fromkeys([*map(str.strip, pieces), *words, *phrases])
        numbers = (
            x for piece in with_numbers for p in (_INTEGER, _GROUPED) for x in p.findall(piece)
        )
        integers = dict.fromkeys(int(number.replace(",", "")) for number in numbers)
        return cls(tuple(x for x in strings if 0 < len(x) <= LONGEST), tuple(integers))

    def narrowed(self, schema: JsonSchema) -> JsonSchema:
        if not has_seen(schema):
            return schema
        root = json.loads(schema.text)
        for level in [x for x in levels(root) if x.pop(SEEN, False)]:
            named = level.get("type", ["string", "integer", "null"])
            values = {"string": self.strings, "integer": self.integers, "null": (None,)}
            kinds = {named} if isinstance(named, str) else set(named)
            if kinds - values.keys() or any(
                x.get("type") not in values for x in level.get("anyOf", ())
            ):
                raise SchemaError(f"Only a string or an integer can be Seen: {json.dumps(level)}.")
            allowed = [value for kind in values if kind in kinds for value in values[kind]]
            level["allOf"] = [*level.get("allOf", ()), {"enum": allowed} if allowed else False]
        return JsonSchema(json.dumps(root, ensure_ascii=False))


def has_seen(spec: object) -> bool:
    return isinstance(spec, JsonSchema) and f'"{SEEN}"' in spec.text


def without_seen(schema: Any) -> Any:
    """For a prompt, which so is the same with the keyword and without."""
    copied = json.loads(json.dumps(schema))
    for level in levels(copied):
        level.pop(SEEN, None)
    return copied


def _pieces(text: str) -> list[str]:
    """Of JSON, its values and keys. Any other text is one piece, and so is each of its lines."""
    text = text.encode(errors="replace").decode()
    with contextlib.suppress(ValueError, RecursionError):
        found = [*leaves(json.loads(text))]
        keys = (x.replace("~1", "/").replace("~0", "~") for at, _ in found for x in at.split("/"))
        # A list's indices are no values.
        named = [key for key in dict.fromkeys(keys) if json.dumps(key, ensure_ascii=False) in text]
        return [*(str(x) for _, x in found if not isinstance(x, bool | None)), *named]
    return text.splitlines()


def _forms(word: str) -> list[str]:
    bare = word.strip(_AROUND)
    return [bare, *(part.strip(".!") for part in _PARTS.findall(bare))]


def _phrases(piece: str) -> Iterator[str]:
    words = [*re.finditer(r"\S+", piece)]
    for index, first in enumerate(words):
        for last in words[index + 1 : index + PHRASE_WORDS]:
            phrase = piece[first.start() : last.end()]
            yield from dict.fromkeys([phrase.strip(_AROUND), phrase.strip("\"',;:!?")])
