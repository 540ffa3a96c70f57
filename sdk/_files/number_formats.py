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


def shown(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    sections = re.findall(rf"(?:{_LITERAL}|[^;])+", BY_LOCALE.get(number_format, number_format))
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    if isinstance(value, datetime.date):
        return _date(value, sections[0])
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in sections[0])
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    has_own_sign = value < 0 and len(sections) > 1
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    written = _number(abs(number), sections[has_own_sign] if sections else "")
    if written is None:
        return f"{number:f}"
    return "-" * (value < 0 and not has_own_sign) + written


def _number(number: Decimal, section: str) -> str | None:
    """None for the general format, and for fractions."""
    parts = _NUMBER_PARTS.findall(section)
    digits = [part for part in parts if re.match(r"[.,]*[0#?]", part)]
    if not digits or "/" in parts:
        return None
    number *= 100 ** parts.count("%")
    if len(digits) > 1:  # as in 000-00-0000
        written = f"{number:.0f}".zfill("".join(digits).count("0"))
        for index in reversed([i for i, part in enumerate(parts) if part in digits]):
            count = len(parts[index]) if index != parts.index(digits[0]) else len(written)
            written, parts[index] = written[: -count or None], written[-count:]
        return "".join(map(_literal, parts)).strip()
    return "".join(_digits(number, p) if p in digits else _literal(p) for p in parts).strip()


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


def _date(moment: Any, section: str) -> str:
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
    return "".join(
        fields.get(code, _literal(part)) for code, part in zip(codes, parts, strict=True)
    )


def _literal(part: str) -> str:
    if currency := re.match(r"\[\$([^-\]]*)", part):
        return currency[1]
    if part.startswith(("[", "_", "*", "@")):  # a colour, or padding
        return ""
    return part[1:] if part.startswith("\\") else part.strip('"')
