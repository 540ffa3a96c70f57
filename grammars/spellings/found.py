"""A value as a text spells it, and the ways in which that can be read."""

from typing import Literal, NamedTuple, TypeAlias, get_args

Kind: TypeAlias = Literal["number", "date", "time", "date-time", "duration"]
KINDS: frozenset[Kind] = frozenset(get_args(Kind))

DAY_FIRST, MONTH_FIRST = "day first", "month first"
DECIMAL_POINT, DECIMAL_COMMA = "decimal point", "decimal comma"


def year_first(separator: str) -> str:
    """Where 2026-04-25 is usual, 25/04/26 is still no date with the year first."""
    return f"year first {separator.strip()}"


class Reading(NamedTuple):
    forms: tuple[str, ...]
    """The value's standard spellings. A slot takes the first that it allows."""
    convention: str = ""
    """What a writer who meant this has followed, where others write differently."""
    is_usual: bool = True
    """False if few writers mean this, so that it needs evidence."""
    variants: tuple[str, ...] = ()
    """What a model writes that copies the value into a style of its own."""
    completed: tuple[str, ...] = ()
    """Forms with a part that the text lacks, for a slot that demands it. They are guesses."""


class Spelling(NamedTuple):
    kind: Kind
    start: int
    end: int
    texts: tuple[str, ...]
    """The stretch, with and without what may stand around it, such as a weekday."""
    readings: tuple[Reading, ...]
    """The likeliest comes first."""
    stumps: tuple[str, ...] = ()
    """Parts of it that are values too, but other ones: 23 for 23,262."""
    is_for_integers: bool = False
    digits: "Spelling | None" = None
    """Of a number with a sign or a scale word: the same without those."""
    is_doubtful: bool = False
    """Whether it is as likely to be something else, as the brackets in "thirty (30) days" are."""
    has_currency: bool = False
