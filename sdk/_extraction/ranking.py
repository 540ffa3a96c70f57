"""Lets the model choose among the text's own values for a field that it was unsure of.

The model is asked for that one field, after the text and so on its cached keys. Its answer is not
generated: each candidate is scored. A value gives way only if the model is surer of another than it
was of that value, in either answer.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import regex

from typedraft._calls.dispatch import Steps
from typedraft._calls.follow_ups import chances_after
from typedraft._calls.plan import Plan
from typedraft._calls.prompts.messages import Framed, message_of
from typedraft._calls.result import SURE
from typedraft._documents.source import Source
from typedraft._extraction.findings import ExactNumber, Finding, overlap, words_of
from typedraft._extraction.places import Places
from typedraft.grammars.json_text import pointer_keys
from typedraft.grammars.schema.decimals import is_decimal_text
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.spellings.found import Kind
from typedraft.grammars.spellings.names import names_for
from typedraft.grammars.spellings.table import DOUBT, GUESS

MOST_CANDIDATES = 32
"""Of a long text's values, those nearest to the model's own are scored."""
NONE_OF_THEM = 0.01
"""If the candidates are less likely than this together, the model has something else in mind."""
_CURRENCY = regex.compile(r"\p{Lu}{0,3}\p{Sc}|\b\p{L}{2,3}\b")
_CELL_EDGE = regex.compile(r"\n|\t|  | \| |: ")


class RankedValue(NamedTuple):
    content: Any
    place: Source | None
    spellings: tuple[str, ...]
    """That the model might write it in."""


class Ranking:
    """Of the fields of one text."""

    def __init__(self, plan: Plan, prompt: Framed, places: Places) -> None:
        self._plan, self._prompt, self._places = plan, prompt, places

    def reconsider(self, name: str, node: Finding) -> Steps[None]:
        """Changes the node."""
        if (shown := self._currencies(node)) and node.content not in (x.content for x in shown):
            node.confidence = min(node.confidence, DOUBT)
        if node.confidence < SURE:
            vars(node).update(vars((yield from self.ranked(name, node))[0]))

    def ranked(self, name: str, node: Finding) -> Steps[list[Finding]]:
        """The likeliest comes first. The node's own value is always among them."""
        candidates = self._candidates(node)
        shares = (yield from self._shares(name, node, candidates)) if len(candidates) > 1 else []
        if not any(shares):
            return [node]
        # To agree with itself proves little, so that never makes the model sure.
        agreed = min((node.confidence + shares[0]) / 2, max(node.confidence, GUESS))
        own = replace(node, confidence=agreed)
        odds = {own: max(node.confidence, shares[0])}
        for (content, place, _), share in zip(candidates[1:], shares[1:], strict=True):
            other = replace(
                node, content=content, place=place, confidence=share * GUESS, origin="text"
            )
            # A value that stands in the text is given up only on clear odds.
            odds[other] = share if content is not None or share >= SURE else 0
        return sorted(odds, key=lambda each: -odds[each])

    def _shares(
        self, name: str, node: Finding, candidates: Sequence[RankedValue]
    ) -> Steps[list[float]]:
        keys, (*before, last) = pointer_keys(name), self._prompt
        about = str(node.rules.get("description", "")).rstrip(". ")
        question = f"What is the {' '.join(map(words_of, keys))}{f' ({about})' * bool(about)}?"
        asked = message_of("user", f"{last['content']}\n\n{question}")
        is_bare = _kind_of(node, self._places) == "number" and not node.is_verbatim
        is_bare &= "number" not in self._prompt.copied
        written = [
            (index, f" {text if is_bare or each.content is None else dumps(text)}{ending}")
            for index, each in enumerate(candidates)
            for text in each.spellings
            for ending in "},"
        ]
        prompt = Framed([*before, asked], self._prompt.text)
        scores = yield from chances_after(
            self._plan, prompt, f"{{{dumps(keys[-1])}:", [text for _, text in written]
        )
        chances = [0.0] * len(candidates)
        for (index, text), score in zip(written, scores or (), strict=False):
            chances[index] += math.exp(score) / sum(text == other for _, other in written)
        total = sum(chances)
        return [each / total * (total > NONE_OF_THEM) for each in chances] if total else []

    def _candidates(self, node: Finding) -> list[RankedValue]:
        """The node's own value comes first."""
        places, text = self._places, self._places.text
        found = self._currencies(node)
        if not node.is_choice and (kind := _kind_of(node, places)):
            found += self._spelled(node, kind)
        elif node.is_verbatim and node.place:
            found += [RankedValue(text[x.start : x.end], x, ()) for x in self._around(node.place)]
        if node.is_verbatim and not node.is_choice:
            # Where the model would have reworded a date, the masks may have led it anywhere.
            found += self._spelled(node, "date")
        if not (found or node.is_verbatim):  # it is written, and not copied
            return []
        at = node.place.start if node.place else 0
        nearest = sorted(found, key=lambda each: abs(each.place.start - at) if each.place else 0)
        merged = {
            _key(node.content): RankedValue(node.content, node.place, (_standard(node.content),))
        }
        for each in nearest:
            if (key := _key(each.content)) in merged or len(merged) < MOST_CANDIDATES:
                known = merged.get(key, each)
                spellings = (*known.spellings, *(each.spellings or [each.content]))
                merged[key] = known._replace(spellings=tuple(dict.fromkeys(spellings)))
        nulls = [RankedValue(None, None, ("null",))] * (node.admits(None) or not node.is_required)
        own, *others = merged.values()
        return [own, *(each for each in others if node.admits(each.content)), *nulls]

    def _spelled(self, node: Finding, kind: Kind) -> Iterator[RankedValue]:
        for place, found in self._places.spellings.items():
            written = self._places.text[place.start : place.end]
            for spelling, readings, is_whole, _ in found:
                if spelling.kind != kind or not (is_whole or kind in ("date-time", "duration")):
                    continue
                if node.is_verbatim:
                    if self._places.passage.is_stretch(place.start, place.end):
                        meant = readings[0].forms[:1] if kind == "date" else ()
                        yield RankedValue(written, place, (written, *meant))
                    continue
                usual = [each for each in readings if each.is_usual] or readings
                for forms in (each.forms + each.completed for each in usual):
                    values = (_as_value(form, node, kind) for form in forms)
                    if (value := next(filter(node.admits, values), None)) is not None:
                        standard = [_standard(value)] * (len(usual) > 1)
                        yield RankedValue(value, place, (spelling.texts[0], *standard))

    def _around(self, place: Source) -> Iterator[Source]:
        """The cell or the line that holds it."""
        text = self._places.text
        first, last = text.rfind("\n", 0, place.start) + 1, (text + "\n").index("\n", place.end)
        starts = [first, *(x.end() for x in _CELL_EDGE.finditer(text, first, place.start))]
        after = _CELL_EDGE.search(text, place.end, last)
        start, end = starts[-1], after.start() if after else last
        start, end = end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
        if self._places.passage.is_stretch(start, end):
            yield Source(start, end)

    def _currencies(self, node: Finding) -> list[RankedValue]:
        """Those that the text shows, if the node is a choice among currencies' codes."""
        options = [each for each in node.rules.get("enum", ()) if each is not None]
        if node.content is None or not options:
            return []
        if not all(isinstance(each, str) and regex.fullmatch("[A-Z]{3}", each) for each in options):
            return []
        known = names_for(self._places.locale).currencies
        return [
            RankedValue(code, Source(*found.span()), (code, found[0]))
            for found in _CURRENCY.finditer(self._places.text)
            for code in options
            if code in known.get(found[0], ()) and all(each in known for each in options)
        ]


def _kind_of(node: Finding, places: Places) -> Kind | None:
    """Of a typed value, or of what a verbatim one is for the most part."""
    if isinstance(node.content, bool) or node.content is None:
        return None
    if isinstance(node.content, int | float) or is_decimal_text(node.rules):
        return "number"
    if not node.is_verbatim:
        named = node.rules.get("format", node.rules.get("$comment"))
        return named if named in ("date", "time", "date-time", "duration") else None
    own = node.place
    touched = [
        (
            min(own.end, place.end) - max(own.start, place.start),
            place.end - place.start,
            x.spelling.kind,
        )
        for place, found in places.spellings.items()
        for x in found
        if own and x.is_whole and overlap(own, place)
    ]
    shared, _, kind = max(touched, default=(0, 0, None))
    return kind if 2 * shared >= len(node.content) else None


def _as_value(form: str, node: Finding, kind: Kind) -> Any:
    if kind != "number" or isinstance(node.content, str):
        return form
    return ExactNumber(form) if "." in form else int(form)


def _standard(value: Any) -> str:
    return value.text if isinstance(value, ExactNumber) else str(value)


def _key(value: Any) -> Any:
    is_number = isinstance(value, str) and regex.fullmatch(r"-?\d+\.\d+|-?\d+", value)
    return float(value) if is_number and len(value) < 16 else value
