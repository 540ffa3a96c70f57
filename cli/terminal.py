"""What the commands print. The text of a file, or its name, must not steer the terminal."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def notify(notice: object) -> None:
    print(printable(f"typedraft: {notice}"), file=sys.stderr)
