"""Keeps text in a CSV file from being a formula, and gives the text back from such a file."""

import re

_SIGNS = "-=+@\uff1d\uff0b\uff0d\uff20"
_AT_START = re.compile(rf"\A(?=\s*[{_SIGNS}]|[\t\r])")
# A spreadsheet that splits at semicolons ignores our quotes, so cells also start inside a text.
# There a dash or a plus is mostly a bullet or a sign, and can do harm only with a call after it.
_INSIDE = r'(?="*[=@\uff1d\uff20]|"*[-+\uff0b\uff0d][^;\n]*[(|])'


def guarded(text: str, *, inside: bool = True) -> str:
    text = re.sub(rf"(?<=[;\t\r\n]){_INSIDE}", "'", text) if inside else text
    return _AT_START.sub("'", text)


def unguarded(text: str) -> str:
    text = text[1:] if text.startswith("'") and _AT_START.match(text[1:]) else text
    return re.sub(rf"(?<=[;\t\r\n])'{_INSIDE}", "", text)
