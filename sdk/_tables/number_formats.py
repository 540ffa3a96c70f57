"""A workbook's number or date as its cell shows it, for the formats that people use."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_NUMBER_PARTS = re.compile(rf"{_LITERAL}|[0#?.,]*[0#?][0#?.,]*(?:E[+-]0+)?|.", re.IGNORECASE)
_DATE_PARTS = re.compile(rf"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|\.0+|.", re.IGNORECASE)
BY_LOCALE = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
"""These two stand for the short date of whoever opens the file, so they get the unambiguous one."""
ASIAN_DATE_FORMATS = {*range(27, 37), *range(50, 59), *range(71, 82)}
"""The ids of built-in ones, which a file does not spell out."""
_NOT_COVERED = re.compile(r"\[[<>=]|\[(DB|Nat)Num|\[\$[^]]*-([0-9a-f]{5,}|[^]]*,)|上午|^;|;;", re.I)
"""Conditions, other digits, other calendars, other halves of the day, and empty sections."""


def shown(value: Any, number_format: str) -> str:
    """A wrong reading is worse than a plain one, so any other format gives the plain value."""
    number_format = BY_LOCALE.get(number_format, number_format)
    sections = re.findall(rf"(?:{_LITERAL}|[^;])+", number_format)
    if isinstance(value, bool) or not sections or _NOT_COVERED.search(number_format):
        return plain(value)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in sections[0])
    if isinstance(value, datetime.time):
        day = datetime.date(1900, 1, 1)
        return _date(datetime.datetime.combine(day, value), sections[0]) or plain(value)
    if isinstance(value, datetime.date):
        return _date(value, sections[0]) or plain(value)
    if not isinstance(value, int | float):
        return plain(value)
    has_own_sign = value < 0 and len(sections) > 1
    written = _number(abs(Decimal(plain(value))), sections[has_own_sign])
    if written is None or (has_own_sign and not re.search("[-(\u2212]", written)):
        return plain(value)  # a colour alone does not show that it is negative
    return "-" * (value < 0 and not has_own_sign) + written


def plain(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{Decimal(f'{value:.15g}'):f}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _number(number: Decimal, section: str) -> str | None:
    """None for the general format, for fractions, and for groups of other kinds."""
    parts = _NUMBER_PARTS.findall(section)
    digits = [part for part in parts if re.match(r"[.,]*[0#?]", part)]
    if not digits or "/" in parts or any(map(_is_code, parts)):
        return None
    number *= 100 ** parts.count("%")
    if len(digits) > 1:  # as in 000-00-0000
        if number % 1 or "".join(digits).strip("0#"):
            return None
        written = f"{number:.0f}".zfill("".join(digits).count("0"))
        if len(written) <= len("".join(digits[1:])):  # its first group would be empty
            return None
        for index in reversed([i for i, part in enumerate(parts) if part in digits]):
            count = len(parts[index]) if index != parts.index(digits[0]) else len(written)
            written, parts[index] = written[: -count or None], written[-count:]
        return "".join(map(_literal, parts)).strip()
    return "".join(_digits(number, p) if p in digits else _literal(p) for p in parts).strip()


def _is_code(part: str) -> bool:
    """Letters that stand for themselves have quotes around them."""
    return part.isascii() and part.isalpha()


def _digits(number: Decimal, pattern: str) -> str:
    pattern, has_exponent, _ = pattern.upper().partition("E")
    number /= 1000 ** (len(pattern) - len(pattern.rstrip(",")))
    whole, _, fraction = pattern.rstrip(",").partition(".")
    if has_exponent:
        return f"{float(number):.{len(fraction)}E}"
    with localcontext(rounding=ROUND_HALF_UP):
        before, _, after = f"{number:{',' * (',' in whole)}.{len(fraction)}f}".partition(".")
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    return before.zfill(whole.count("0")) + f".{after}" * bool(after)


def _date(moment: Any, section: str) -> str | None:
    """None if it has a code that is not known here, such as an era's."""
    parts = _DATE_PARTS.findall(section)
    codes = [part.lower() for part in parts]
    letters = [(index, code[0]) for index, code in enumerate(codes) if code[0] in "ymdhs"]
    for (_, before), (index, own), (_, after) in zip(
        [(0, ""), *letters], letters, [*letters[1:], (0, "")], strict=False
    ):
        if own == "m" and (before == "h" or after == "s"):
            codes[index] = codes[index].replace("m", "n")
    hour = "%I" if "am/pm" in codes else "%H"
    padded = {"mm": "%m", "dd": "%d", "hh": hour, "nn": "%M", "ss": "%S"}
    named = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
    fields = {code: moment.strftime(form) for code, form in (padded | named).items()}
    fields |= {code[0]: str(int(fields[code])) for code in padded} | {"am/pm": f"{moment:%p}"}
    if any(code not in fields and (_is_code(code) or code.startswith(".0")) for code in codes):
        return None
    return "".join(
        fields.get(code, _literal(part)) for code, part in zip(codes, parts, strict=True)
    )


def _literal(part: str) -> str:
    if currency := re.match(r"\[\$([^-\]]*)", part):
        return currency[1]
    if part.startswith(("[", "_", "*", "@")):  # a colour, or padding
        return ""
    return part[1:] if part.startswith("\\") else part.strip('"')
