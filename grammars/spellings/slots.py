"""The places in a schema that take a number, a date, a time or a duration."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, NamedTuple, TypeAlias

from typedraft.grammars import expr as e
from typedraft.grammars.expr import Expr, Lit
from typedraft.grammars.pattern import DIGIT
from typedraft.grammars.spellings.found import Kind

MOST_DIGITS, MOST_DECIMALS = 100, 30
"""In the masks, after a number's first digit and after its point, so that no number is endless."""
OUTLINES: dict[Kind, str] = {
    "number": r"-?\d+(\.\d+)?",
    "date": r"\d{4}-\d\d-\d\d",
    "time": r"\d\d?:\d\d(:\d\d.*)?",
    "date-time": r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*",
    "duration": r"-?P(T?\d+[YMWDHS])*T?",
}
_STANDARD_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")

Decimality: TypeAlias = Literal["no", "maybe", "yes"]
"""Whether a number is a `Decimal`. One that only may be is quoted only to save its digits."""


@dataclass(frozen=True)
class Slot:
    """Places with equal rules share one."""

    kind: Kind
    json_type: str
    rules: str
    """The keywords that apply, as text."""
    admits: Callable[[str], bool] = field(compare=False)
    """Whether a value that is spelled so, without quotes, is valid here."""
    decimality: Decimality = "no"

    def masks(self, text: str) -> bool:
        """Whether the schema's own masks can write it."""
        whole, _, fraction = text.partition(".")
        return self.admits(text) and len(whole) <= MOST_DIGITS and len(fraction) <= MOST_DECIMALS


class Opening(NamedTuple):
    """A slot, with what the syntax puts around a value there."""

    slot: Slot
    before: str
    after: str
    quote: str = ""
    """What the syntax would put around a bare number to make it a string."""
    standard: Expr | None = None
    """Set for a number in quotes that the caller gets without them: its standard forms."""


def is_number(text: str, *, integer: bool) -> bool:
    return bool(_STANDARD_NUMBER.fullmatch(text)) and not (integer and "." in text)


def is_rounded(text: str) -> bool:
    """Whether it is a number that a float would change."""
    return is_number(text, integer=False) and Decimal(text) != Decimal(repr(float(text)))


def kind_of(language: Expr) -> Kind | None:
    """Told from one of its strings, so that a pattern counts as well as a format does."""
    example = _example(language)
    return next(
        (kind for kind, outline in OUTLINES.items() if re.fullmatch(outline, example)), None
    )


def _example(language: Expr) -> str:
    match language:
        case Lit(text):
            return text
        case e.Chars(ranges) if ranges:
            return chr(ranges[0][0])
        case e.Seq(items):
            return "".join(map(_example, items))
        case e.Alt(items) if items:
            return _example(items[0])
        case e.Repeat(item, low, high):
            # A pattern with no anchor has any text around it, and is then no slot.
            return _example(item) * min(low or int(item == e.ANY_CHAR and high is None), 20)
    return "?"


def with_an_end(language: Expr, most: int = MOST_DIGITS) -> Expr:
    """The language with a limit on each run of digits."""
    match language:
        case e.Repeat(item, low, None) if item == DIGIT:
            return e.repeat(DIGIT, low, max(low, most))
        case e.Repeat(item, low, high):
            return e.repeat(with_an_end(item, most), low, high)
        case e.Alt(items):
            return e.alt(*(with_an_end(item, most) for item in items))
        case e.Both(items, but_not):
            return e.Both(tuple(with_an_end(item, most) for item in items), but_not)
        case e.Seq(items):
            limited = []
            for item in items:
                limited.append(with_an_end(item, most))
                most = MOST_DECIMALS if item in (Lit("."), e.one_of(".")) else most
            return e.seq(*limited)
    return language
