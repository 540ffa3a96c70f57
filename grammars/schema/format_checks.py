"""Validates formats with libraries, which share nothing with the masks and so can catch them."""

import re
from collections.abc import Callable
from urllib.parse import quote

from jsonschema import Draft202012Validator

from typedraft.grammars.pattern import parse_pattern
from typedraft.grammars.schema.formats import FORMATS

MINUTES_A_DAY = 24 * 60
ASCII = "".join(map(chr, range(128)))


def fits_format(name: str, text: str) -> bool:
    """Both the library and our own expression must agree. Other formats are annotations."""
    if name not in FORMATS:
        return True
    if not parse_pattern(FORMATS[name]).matches(text, whole=True):
        return False
    return _OWN_CHECKS[name](text) if name in _OWN_CHECKS else _conforms(name, text)


def _conforms(name: str, text: str) -> bool:
    return bool(Draft202012Validator.FORMAT_CHECKER.conforms(text, name))


def _is_moment(name: str, text: str) -> bool:
    """The library knows no leap second. One falls at 23:59 UTC."""
    if leap := re.search(r"(\d\d):(\d\d):60[.\d]*(?:([+-])(\d\d):(\d\d))?", text):
        hour, minute, sign, hours, minutes = leap.groups("0")
        offset = (60 * int(hours) + int(minutes)) * (-1 if sign == "-" else 1)
        if (60 * int(hour) + int(minute) - offset + 1) % MINUTES_A_DAY:
            return False
    return _conforms(name, text.replace(":60", ":59"))


def _is_hostname(text: str) -> bool:
    import idna

    try:
        for label in text.lower().split("."):
            if label.startswith("xn--"):
                idna.ulabel(label)
    except ValueError:
        return False
    return _conforms("hostname", text)


def _is_email(text: str) -> bool:
    """The library would also refuse domains that take no mail, such as those under `.test`."""
    from email_validator import EmailNotValidError, validate_email

    local, _, domain = text.rpartition("@")
    is_address = domain.startswith("[")
    try:
        validate_email(
            text if is_address else f"{local}@example.com",
            allow_quoted_local=True,
            allow_domain_literal=True,
            check_deliverability=False,
        )
    except EmailNotValidError:
        return False
    return is_address or _is_hostname(domain)


_OWN_CHECKS: dict[str, Callable[[str], bool]] = {
    "time": lambda text: _is_moment("time", text),
    "date-time": lambda text: _is_moment("date-time", text),
    "hostname": _is_hostname,
    "email": _is_email,
    # The library refuses a count with a zero in it.
    "relative-json-pointer": lambda text: _conforms(
        "relative-json-pointer", re.sub(r"^\d+", "1", text)
    ),
    # An IRI maps to a URI in this way. jsonschema's own library for it takes seconds to import.
    "iri": lambda text: _conforms("uri", quote(text, ASCII)),
    "iri-reference": lambda text: _conforms("uri-reference", quote(text, ASCII)),
}
