"""The shapes of strings, keys and numbers, from all the parts that apply to them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

from typedraft.grammars import expr as e
from typedraft.grammars.expr import Abilities, Expr
from typedraft.grammars.pattern import parse_pattern
from typedraft.grammars.schema.document import Part, SchemaDocument
from typedraft.grammars.schema.formats import FORMATS, LOOSE_FORMATS
from typedraft.grammars.schema.shapes import Bound, Number, Text
from typedraft.grammars.schema.validation import DECODER, exact
from typedraft.grammars.spellings.found import Kind
from typedraft.grammars.spellings.slots import Slot, is_number, kind_of
from typedraft.grammars.verbatim import TRIMMED, VERBATIM

MAX_DIGITS = 30
"""Bounds with more digits on either side of the point are checked after generation."""
MAX_TRIE_DEPTH = 64
BOUNDS_AND_NOTES = {
    *("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("title", "description", "default", "examples"),
}
"""A number with only these needs no validator, which is too slow for each number of a prompt."""


def having(parts: list[Part], keyword: str) -> Iterator[tuple[Part, Any]]:
    return ((part, part.schema[keyword]) for part in parts if keyword in part.schema)


@dataclass(frozen=True)
class _Rule:
    """A language that a string must be in, or with `negated`, must not be in."""

    language: Expr
    places: tuple[str, ...]
    negated: bool = False


class Scalars:
    def __init__(
        self, document: SchemaDocument, abilities: Abilities, relax: Callable[[str], None]
    ) -> None:
        self._document = document
        self._abilities = abilities
        self._relax = relax

    def counts(self, parts: list[Part], what: str) -> tuple[int, int | None]:
        """The bounds on a length or size. Huge ones cost much and matter little, so they wait."""
        limit = self._abilities.max_repeat
        low, high = 0, None
        for keyword in (f"min{what}", f"max{what}"):
            for part, value in having(parts, keyword):
                if value > limit:
                    self._relax(part.at(keyword))
                if keyword.startswith("min"):
                    low = max(low, min(int(value), limit))
                elif value <= limit:
                    high = int(value) if high is None else min(high, int(value))
        return low, high

    def text(self, parts: list[Part]) -> Text | None:
        text = self._combine(self._text_rules(parts))
        is_copied = any(name == VERBATIM for _, name in having(parts, "format"))
        if text and not is_copied and (kind := next(filter(None, map(kind_of, text.like)), None)):
            text.slot = self._slot(kind, parts, "string")
        return text

    def _slot(self, kind: Kind, parts: list[Part], json_type: str) -> Slot:
        document = self._document

        @lru_cache(maxsize=1024)
        def admits(text: str) -> bool:
            if json_type != "string" and not is_number(text, integer=json_type == "integer"):
                return False
            value = text if json_type == "string" else DECODER.decode(text)
            return all(document.admits(part, value) for part in rules)

        rules = [part for part in parts if part.schema.keys() - {"type"}]
        return Slot(kind, json_type, repr([part.schema for part in rules]), admits)

    def key(
        self,
        names: list[Part],
        like: list[tuple[Part, str]],
        unlike: list[tuple[Part, str]],
        declared: list[str],
        declared_at: tuple[str, ...],
    ) -> Text | None:
        """An undeclared key that obeys `names` and matches the `like` patterns only."""
        if any(part.schema is False for part in names):
            return None
        names = [part for part in names if part.schema is not True]
        rules = [r for p, s in like for r in self._pattern(s, p.at("patternProperties"))]
        for keyword in ("const", "enum"):
            for part, value in having(names, keyword):
                words = [v for v in (value if keyword == "enum" else [value]) if isinstance(v, str)]
                rules.append(_Rule(_words(words), (part.at(keyword),)))
        if any("string" not in types for _, types in having(names, "type")):
            return None
        rules += self._text_rules(names) + self._none_of(declared, declared_at)
        for part, source in unlike:
            rules += self._pattern(source, part.at("patternProperties"), negated=True)
        return self._combine(rules)

    def _text_rules(self, parts: list[Part]) -> list[_Rule]:
        rules: list[_Rule] = []
        for part, source in having(parts, "pattern"):
            rules += self._pattern(source, part.at("pattern"))
        for part, name in having(parts, "format"):
            if name in FORMATS:
                rules += self._pattern(FORMATS[name], part.at("format"), whole=True)
            if name in LOOSE_FORMATS:
                self._relax(part.at("format"))
        low, high = self.counts(parts, "Length")
        shortest, longest = e.length_range(rules[0].language) if rules else (0, math.inf)
        if low > longest or (high is not None and high < shortest):
            return [_Rule(e.NOTHING, ())]
        if low > shortest or (high is not None and high < longest):
            places = [p.at(k) for k in ("minLength", "maxLength") for p, _ in having(parts, k)]
            rules.append(_Rule(e.repeat(e.ANY_CHAR, low, high), tuple(places)))
        if places := [p.at("format") for p, name in having(parts, "format") if name == VERBATIM]:
            rules += [_Rule(language, tuple(places)) for language in (TRIMMED, e.Stretch())]
        for part, negated in having(parts, "not"):
            if "pattern" in negated:
                rules += self._pattern(negated["pattern"], part.place, negated=True)
            else:
                values = negated["enum"] if "enum" in negated else [negated["const"]]
                rules += self._none_of([v for v in values if isinstance(v, str)], (part.place,))
        return rules

    def _pattern(
        self, source: str, place: str, *, whole: bool = False, negated: bool = False
    ) -> list[_Rule]:
        language, is_exact = parse_pattern(source).language(self._abilities.max_repeat, whole=whole)
        if not is_exact:
            self._relax(place)
        # The complement of a superset would block valid strings.
        return [_Rule(language, (place,), negated)] if is_exact or not negated else []

    def _none_of(self, words: list[str], places: tuple[str, ...]) -> list[_Rule]:
        if not words:
            return []
        if self._abilities.intersection or max(map(len, words)) > MAX_TRIE_DEPTH:
            return [_Rule(_words(words), places, negated=True)]
        return [_Rule(e.other_than(words), places)]

    def _combine(self, rules: list[_Rule]) -> Text | None:
        if any(rule.language == e.NOTHING and not rule.negated for rule in rules):
            return None
        if not self._abilities.intersection:
            kept = [rule for rule in rules if not rule.negated][:1]
            for place in (place for rule in rules if rule not in kept for place in rule.places):
                self._relax(place)
            rules = kept
        return Text(
            tuple(rule.language for rule in rules if not rule.negated),
            tuple(rule.language for rule in rules if rule.negated),
        )

    def number(self, parts: list[Part], integer: bool) -> Number | None:
        low = self._tightest(parts, "minimum", "exclusiveMinimum", 1)
        high = self._tightest(parts, "maximum", "exclusiveMaximum", -1)
        factors = [(part, exact(factor)) for part, factor in having(parts, "multipleOf")]
        integer |= any(factor.denominator == 1 for _, factor in factors)
        multiple = None
        for part, factor in factors:
            if integer and (factor := Fraction(factor.numerator)) == 1:
                continue
            simple = factor <= 100_000 if integer else factor.numerator == 1 and 1 / factor <= 1000
            bounds_fit = all(abs(bound.value) < 2**53 for bound in (low, high) if bound)
            if self._abilities.multiples and multiple is None and simple and bounds_fit:
                multiple = factor
            else:
                self._relax(part.at("multipleOf"))
        if step := multiple or Fraction(integer):
            low, high = _snap(low, step, 1), _snap(high, step, -1)
        if low and high and (high.value, not high.exclusive) <= (low.value, low.exclusive):
            return None
        json_type = "integer" if integer else "number"
        slot = self._slot("number", parts, json_type)
        if all(part.schema.keys() <= BOUNDS_AND_NOTES for part in parts):
            slot = replace(slot, admits=partial(_is_within, low, high, integer))
        return Number(integer, low, high, multiple, slot)

    def _tightest(self, parts: list[Part], closed: str, strict: str, sign: int) -> Bound | None:
        bounds = []
        for keyword in (closed, strict):
            for part, value in having(parts, keyword):
                bound = Bound(exact(value), keyword == strict)
                if max(abs(bound.value.numerator), bound.value.denominator) < 10**MAX_DIGITS:
                    bounds.append(bound)
                else:
                    self._relax(part.at(keyword))
        return max(bounds, key=lambda bound: (sign * bound.value, bound.exclusive), default=None)


def _is_within(low: Bound | None, high: Bound | None, integer: bool, text: str) -> bool:
    if not is_number(text, integer=integer):
        return False
    value = Decimal(text)
    is_above = low is None or value > low.value or (value == low.value and not low.exclusive)
    is_below = high is None or value < high.value or (value == high.value and not high.exclusive)
    return is_above and is_below


def _words(words: list[str]) -> Expr:
    return e.alt(*(e.seq(e.Lit(word)) for word in words))


def _snap(bound: Bound | None, step: Fraction, sign: int) -> Bound | None:
    """The nearest multiple of `step` that the bound admits."""
    if bound is None:
        return None
    steps = sign * bound.value / step
    return Bound(
        sign * step * (math.floor(steps) + 1 if bound.exclusive else math.ceil(steps)), False
    )
