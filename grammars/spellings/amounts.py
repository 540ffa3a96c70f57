"""Takes in what stands around a number's digits and belongs to its value: a sign on either side,
accounting brackets, a scale word, and the currency between those."""

from collections.abc import Iterator
from decimal import Context, Decimal
from typing import NamedTuple

import regex

from typedraft.grammars.spellings.found import Reading, Spelling
from typedraft.grammars.spellings.names import WORD, Names, key
from typedraft.grammars.spellings.numbers import BLANKS, MOST_CHARS, negated

DASHES = "-−–‒‑﹣－"
ABBREVIATION_CHARS = 2
"""A scale word as short as m or k is as often a unit."""
REACH = 12
"""The most characters that a currency takes."""

_BIDI = "\u200e\u200f\u061c"
_GAP = f"[{_BIDI}]*[{BLANKS}]?[{_BIDI}]*"
_SYMBOL = r"\p{Lu}{0,3}\p{Sc}(?:\p{Lu}{1,2}(?!\p{L}))?"
_LETTERS = r"(?<!\p{L})(?P<letters>\p{L}[\p{L}\p{M}]{0,3}\.?)(?!\p{L})"
_CURRENCY_BEFORE = regex.compile(rf"(?r)(?:{_SYMBOL}|{_LETTERS}){_GAP}")
_CURRENCY_AFTER = regex.compile(rf"{_GAP}(?:{_SYMBOL}|{_LETTERS})")
_DASH_BEFORE = regex.compile(rf"(?r)[{_BIDI}]*[{DASHES}][{_BIDI}]*")
_BIDI_BEFORE = regex.compile(rf"(?r)[{_BIDI}]+")
_DASH_AFTER = regex.compile(rf"[{DASHES}](?![\w\p{{Sc}}{DASHES}>])")
_JOINS = regex.compile(rf"(?r)[\w%)/{DASHES}]|\d{_GAP}\p{{Sc}}")
"""Before a dash that makes a range or a code, and is no sign."""
_WORDS_AFTER = [
    regex.compile(rf"[{BLANKS}]?({words})(?![\d²³/])")
    for words in (rf"{WORD}+[{BLANKS}]{WORD}+", rf"{WORD}+\.?", r"[\p{Han}\p{Hangul}]")
]
_EXACT = Context(prec=2 * MOST_CHARS)


class _Marks(NamedTuple):
    start: int
    end: int
    without_currency: str
    is_negative: bool
    is_bracketed: bool
    powers: list[int]
    """Of ten, that its scale word may mean."""
    scale: str
    has_currency: bool


def with_marks(text: str, number: Spelling, names: Names) -> Iterator[Spelling]:
    """`number` is the digits alone."""
    marks = _marks(text, number, names)
    if marks.powers and text[marks.end : marks.end + 1].isdigit():  # as in 1万2000
        return
    whole = text[marks.start : marks.end]
    plain = [regex.sub(f"[{BLANKS}]", " ", each) for each in (whole, marks.without_currency)]
    texts = (whole, whole.strip(_BIDI), marks.without_currency, *plain)
    number = number._replace(has_currency=marks.has_currency)
    if not (marks.is_negative or marks.is_bracketed or marks.powers):
        yield number._replace(texts=tuple(dict.fromkeys((*number.texts, *texts))))
        return
    signed = [negated(x) if marks.is_negative else x for x in number.readings]
    readings = [_scaled(x, power) for power in marks.powers for x in signed] or signed
    is_money = marks.has_currency or not number.texts[0].isdigit()
    may_be_a_unit = _is_short(marks.scale) and not marks.has_currency
    may_be_a_hyphen = whole[-1] in DASHES and not is_money
    if may_be_a_unit:
        readings += [each._replace(is_usual=False) for each in signed]
    if marks.is_bracketed and not marks.is_negative:  # or they only set it apart
        readings = [*map(negated, readings), *(x._replace(is_usual=False) for x in readings)]
    if marks.is_negative:
        texts += tuple(f"-{digits}{marks.scale}" for digits in number.texts)
    marked = number._replace(
        start=marks.start, end=marks.end, texts=texts, readings=tuple(readings), digits=number
    )
    if may_be_a_hyphen or may_be_a_unit or (marks.is_bracketed and not is_money):
        yield marked._replace(is_doubtful=True)
        marked = number._replace(readings=tuple(signed)) if may_be_a_unit else number
        if marks.is_negative and may_be_a_unit:
            marked = marked._replace(texts=tuple(f"-{x}" for x in number.texts), digits=number)
    yield marked


def _marks(text: str, number: Spelling, names: Names) -> _Marks:
    start, end = number.start, number.end
    inner = _before(_DASH_BEFORE, text, start)
    currency = _currency(_before(_CURRENCY_BEFORE, text, start - len(inner)), names)
    outer = "" if inner else _before(_DASH_BEFORE, text, start - len(currency))
    dash_at = start - len(inner) if inner else start - len(currency) - len(outer)
    follows_a_code = inner and currency and not _before(_JOINS, text, dash_at - len(currency))
    if _before(_JOINS, text, dash_at) and not follows_a_code:
        inner, outer, currency = "", "", "" if inner else currency
    start -= len(inner + currency + outer)
    start -= len(_before(_BIDI_BEFORE, text, start))

    scale, powers = _scale(text, end, names)
    if " " in scale and _is_short(scale) and not currency:
        scale, powers = "", []
    end += len(scale)
    trailing = "" if inner or outer else _after(_DASH_AFTER, text, end)
    end += len(trailing)
    unit = "" if currency else _currency(_after(_CURRENCY_AFTER, text, end), names)
    end += len(unit)
    if unit and not (inner or outer or trailing):
        end += len(trailing := _after(_DASH_AFTER, text, end))

    bare = inner + outer + number.texts[0] + scale + trailing
    if is_bracketed := text[start - 1 : start] + text[end : end + 1] == "()":
        start, end, bare = start - 1, end + 1, f"({bare})"
    is_negative, has_currency = bool(inner or outer or trailing), bool(currency or unit)
    return _Marks(start, end, bare, is_negative, is_bracketed, powers, scale, has_currency)


def _is_short(scale: str) -> bool:
    return 0 < len(word := scale.strip()) <= ABBREVIATION_CHARS and word.isascii()


def _before(pattern: regex.Pattern[str], text: str, end: int) -> str:
    found = pattern.match(text[max(0, end - REACH) : end])
    return found[0] if found else ""


def _after(pattern: regex.Pattern[str], text: str, start: int) -> str:
    found = pattern.match(text[start : start + REACH])
    return found[0] if found else ""


def _currency(written: str, names: Names) -> str:
    """As much of it as is a currency. A full stop after one may end the sentence."""
    if not written or regex.search(r"\p{Sc}", written):
        return written
    known = (
        x
        for x in (written, written.removesuffix("."))
        if x.strip(BLANKS + _BIDI) in names.currencies
    )
    return next(known, "")


def _scale(text: str, start: int, names: Names) -> tuple[str, list[int]]:
    for pattern in _WORDS_AFTER:
        if (found := pattern.match(text, start)) and (powers := names.scales.get(key(found[1]))):
            is_abbreviated = len(key(found[1])) <= ABBREVIATION_CHARS + 1
            return found[0] if is_abbreviated else found[0].removesuffix("."), powers
    return "", []


def _scaled(reading: Reading, power: int) -> Reading:
    form = format(Decimal(reading.forms[0]).scaleb(power, _EXACT).normalize(_EXACT), "f")
    return reading._replace(forms=(form,), variants=())
