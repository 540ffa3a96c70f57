"""Finds the numbers in a text: 1,234.5 and 1.234,5, 12,34,567, 1'234, 1 234, .5, 007 and 1½."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from typedraft.grammars.spellings.found import DECIMAL_COMMA, DECIMAL_POINT, Reading, Spelling

BLANKS = " \u00a0\u202f\u2009"
SEPARATORS = f".,'’٫٬{BLANKS}"
MARKS = {".": DECIMAL_POINT, ",": DECIMAL_COMMA, "٫": ""}
MINUS = "−"
MOST_GROUPS = 6
MOST_CHARS = 200
FRACTION_DECIMALS = 6
FRACTION = r"(?:(?P<whole>\d{1,9})(?:[ \xa0-]|(?!\d)))?(?P<part>\d\d?[/⁄]\d\d?(?![\d/])|[¼-¾⅐-⅞])"

_FRACTION = re.compile(rf"(?<![\d.,/]){FRACTION}")
_RUN = re.compile(rf"(?:(?<![\w.])\.)?\d+(?:[.,'’٫٬]\d+|[{BLANKS}]\d{{3}}(?!\d))*")
_WHOLE = re.compile(
    rf"\d*|(?!0)\d{{1,3}}(?P<sign>[{SEPARATORS}])(?:\d{{3}}(?P=sign))*\d{{3}}"
    r"|(?!0)\d{1,2}(?P<lakh>,)(?:\d\d,)+\d{3}"
)


def find_numbers(text: str) -> Iterator[Spelling]:
    for run in _RUN.finditer(text):
        # Blanks also stand between numbers, so each run of groups is one: "2 100,50".
        groups = [*re.finditer(f"[^{BLANKS}]+", run[0])]
        for first, opening in enumerate(groups):
            for closing in groups[first : first + MOST_GROUPS]:
                start, end = run.start() + opening.start(), run.start() + closing.end()
                if end - start <= MOST_CHARS:
                    yield from _spellings(text, start, end)


def in_ascii(digits: str) -> str:
    return "".join(str(unicodedata.decimal(char, char)) for char in digits)


def find_fractions(text: str) -> Iterator[Spelling]:
    """Those that have a decimal form, which a third has not."""
    for found in _FRACTION.finditer(text):
        value = fraction_of(found[0])
        if value and 10**FRACTION_DECIMALS % value.denominator == 0:
            form = str(Decimal(value.numerator) / value.denominator)
            stumps = (in_ascii(found["whole"]),) if found["whole"] else ()
            is_doubtful = "/" in found[0] and not stumps  # as in "page 1/2"
            yield Spelling(
                "number",
                *found.span(),
                (found[0],),
                (Reading((form,)),),
                stumps,
                is_doubtful=is_doubtful,
            )


def fraction_of(written: str) -> Fraction | None:
    """Of a match of `FRACTION`. None unless it is a proper one."""
    found = _FRACTION.fullmatch(written)
    assert found
    above, below = map(int, re.split("[/⁄]", unicodedata.normalize("NFKC", found["part"])))
    return int(found["whole"] or 0) + Fraction(above, below) if 0 < above < below else None


def _spellings(text: str, start: int, end: int) -> Iterator[Spelling]:
    written = text[start:end]
    if readings := _readings(in_ascii(written)):
        texts = (written, re.sub(f"[{BLANKS}]", " ", written).replace("’", "'"))
        groups = re.split(f"[{SEPARATORS}]", written)
        is_grouped = readings[0].forms[0].partition(".")[0] != groups[0]
        yield Spelling("number", start, end, texts, readings, tuple(groups) * is_grouped)


def _readings(written: str) -> tuple[Reading, ...]:
    """With no fraction, and with the last separator as the decimal mark."""
    readings = []
    if whole := _WHOLE.fullmatch(written):
        by_sign = {",": DECIMAL_POINT, ".": DECIMAL_COMMA}
        readings.append(_reading(written, "", by_sign.get(whole["sign"] or whole["lakh"], "")))
    parts = re.fullmatch(r"(.*)([.,٫])(\d+)", written)
    if parts and parts[2] not in parts[1] and _WHOLE.fullmatch(parts[1]):
        reading = _reading(parts[1], parts[3], MARKS[parts[2]])
        readings.append(reading._replace(is_usual=not readings))
    return tuple(readings)


def _reading(grouped: str, fraction: str, convention: str) -> Reading:
    whole = int(re.sub(r"\D", "", grouped) or 0)
    point = f".{fraction}" if fraction else ""
    # 1.000 is not the integer 1 if it may be 1000.
    is_whole = bool(fraction) and not int(fraction) and len(fraction) != 3
    forms = (f"{whole}{point}", *[str(whole)] * is_whole)
    is_grouped = not grouped.isdigit() and whole >= 1000
    return Reading(forms, convention, variants=(f"{whole:,}{point}",) if is_grouped else ())


def negated(reading: Reading) -> Reading:
    return reading._replace(
        forms=tuple(f"-{form}" for form in reading.forms),
        variants=tuple(f"-{variant}" for variant in reading.variants),
    )


def whole_part(number: Spelling) -> Spelling | None:
    """1,234 of 1,234.56, where a model stops that has to write an integer."""
    whole, point, fraction = number.readings[0].forms[0].partition(".")
    cut = tuple(text[: -len(fraction) - 1] for text in number.texts)
    if not point or len(number.readings) > 1 or len(whole) < 4:
        return None
    reading = Reading((whole,), variants=(f"{int(whole):,}",))
    return number._replace(texts=cut, readings=(reading,), is_for_integers=True)
