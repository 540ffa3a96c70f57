"""Values that must have been seen: a schema is narrowed to those in each request's texts."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from threading import Lock
from typing import Any, NamedTuple

import regex
from cachetools import LRUCache, cached

from typedraft.decoding.errors import SchemaError
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.schema.keywords import levels
from typedraft.grammars.specs import JsonSchema
from typedraft.grammars.verbatim import UNSPACED_CLASS

SEEN = "x-seen"
"""The keyword of such a string or integer."""
PHRASE_WORDS, MOST_PHRASES, LONGEST = 8, 3000, 300
"""Every word may be a value. So may the latest so many phrases of up to so many words."""
CACHED_CHARS = 2_000_000

_AROUND = "\"'`\u2018\u2019\u201c\u201d()[]{}<>.,;:!?*"
_PARTS = regex.compile(r"(?V1)[^\s=:;,/#|?&()\[\]{}<>\"'[\p{P}--\p{ASCII}]]+")
_RUNS = regex.compile(rf"(?V1)[{UNSPACED_CLASS}]+|[^{UNSPACED_CLASS}]+")
"""In a script without blanks, an id ends where the script changes."""
_ABBREVIATED = regex.compile(r"\p{L}+\.(\d[\w-]*)")
_INTEGER = re.compile(r"(?<!\d)(?<!\d\.)(?<![^\w]\.)(?<!^\.)(?:(?<!\w)-)?\d{1,30}(?!\.?\d)")
_CODE = re.compile(r"[A-Za-z]+[-_]?\d+")
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![.,]?\d)")
_NOTES = {"title", "description", "default", "examples"}


@dataclass(frozen=True)
class SeenValues:
    strings: tuple[str, ...]
    integers: tuple[int, ...]
    _fitting: dict[str, list[Any]] = field(default_factory=dict, compare=False)
    """By the rules of a field. Most fields have the same."""

    @classmethod
    def of(cls, texts: Iterable[str]) -> "SeenValues":
        """Only whole values count, so 510 has not been seen in 5108."""
        found = [*map(_values_in, texts)]
        phrases = islice((x for each in found[::-1] for x in each.phrases), MOST_PHRASES)
        strings = dict.fromkeys(chain(*(each.strings for each in found), phrases))
        return cls(tuple(strings), tuple(dict.fromkeys(chain(*(x.integers for x in found)))))

    def narrowed(self, schema: JsonSchema, most: int | None = None) -> JsonSchema:
        """Fields with the same rules refer to one list, of up to `most` values."""
        if not has_seen(schema):
            return schema
        root, lists = json.loads(schema.text), dict[str, str]()
        for level in [x for x in levels(root) if x.pop(SEEN, False)]:
            rules = json.dumps({k: v for k, v in level.items() if k not in _NOTES})
            if level is root or '"$' in rules or '"$id"' in schema.text:  # it cannot be moved
                own = json.dumps({"type": level.get("type", ["string", "integer", "null"])})
                level["allOf"] = [*level.get("allOf", ()), _listing(self._fit(own))]
                continue
            if rules not in lists:
                lists[rules] = name = f"{SEEN}-{len(lists)}"
                root.setdefault("$defs", {})[name] = _listing(self._fit(rules)[:most])
            level.clear()
            level["$ref"] = f"#/$defs/{lists[rules]}"
        return JsonSchema(json.dumps(root, ensure_ascii=False))

    def _fit(self, rules: str) -> list[Any]:
        if rules not in self._fitting:
            level = json.loads(rules)
            named = level.get("type", ["string", "integer", "null"])
            values = {"null": (None,), "string": self.strings, "integer": self.integers}
            kinds = {named} if isinstance(named, str) else set(named)
            branches = level.get("anyOf", ())
            if kinds - values.keys() or any(x.get("type") not in values for x in branches):
                raise SchemaError(f"Only a string or an integer can be Seen: {rules}.")
            found = [value for kind in values if kind in kinds for value in values[kind]]
            if level.keys() - {"type"}:
                document = SchemaDocument(rules)
                found = [value for value in found if document.admits(document.root, value)]
            self._fitting[rules] = found
        return self._fitting[rules]


def _listing(values: list[Any]) -> Any:
    return {"enum": values} if values else False


class _Found(NamedTuple):
    strings: list[str]
    integers: list[int]
    phrases: list[str]
    """The latest first."""


@cached(
    LRUCache(CACHED_CHARS, getsizeof=lambda x: 1 + sum(map(len, x.strings + x.phrases))),
    lock=Lock(),
)
def _values_in(text: str) -> _Found:
    """Each turn of a conversation asks again about all its earlier texts."""
    pieces, quoted = _pieces(text), set(re.findall(r'"([\w-]+)"', text))
    words = (form for piece in pieces for word in piece.split() for form in _forms(word))
    strings = dict.fromkeys(chain(map(str.strip, pieces), words))
    # A result's "C-442" is an id of another kind, and shows no 442.
    with_numbers = (x for x in pieces if not (x in quoted and _CODE.fullmatch(x)))
    numbers = (x for piece in with_numbers for p in (_INTEGER, _GROUPED) for x in p.findall(piece))
    phrases = (x for piece in pieces[::-1] for x in _phrases(piece) if 0 < len(x) <= LONGEST)
    return _Found(
        [each for each in strings if 0 < len(each) <= LONGEST],
        [*dict.fromkeys(int(number.replace(",", "")) for number in numbers)],
        [*islice(phrases, MOST_PHRASES)],
    )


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
        return [*_texts_in(json.loads(text))]
    return text.splitlines()


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        yield from value if isinstance(value, dict) else ()
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)
    elif not isinstance(value, bool | None):
        yield str(value)


def _forms(word: str) -> list[str]:
    bare = word.strip(_AROUND)
    if bare.isascii() and bare.isalnum():
        return [bare]
    parts = _PARTS.findall(bare)
    parts += [run for part in parts if not part.isascii() for run in _RUNS.findall(part)]
    parts = [part.strip(".!") for part in parts]
    return [bare, *parts, *(x[1] for x in map(_ABBREVIATED.fullmatch, parts) if x)]


def _phrases(piece: str) -> Iterator[str]:
    words = [*re.finditer(r"\S+", piece)]
    for index, first in enumerate(words):
        for last in words[index + 1 : index + PHRASE_WORDS]:
            phrase = piece[first.start() : last.end()]
            yield from dict.fromkeys([phrase.strip(_AROUND), phrase.strip("\"',;:!?")])
