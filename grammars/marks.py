"""A copy of the request's text with labelled stretches in it: `I met { Ada | person } today.`"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from typedraft.grammars import expr as e

SIGNS = "{|}"
"""Neither the text nor a label may have any of these."""
_MARK = re.compile(r"\{ ([^|]+) \| ([^}]+) \}")


class Mark(NamedTuple):
    start: int
    end: int
    """Both in the text without marks."""
    label: str


def marked_language(labels: Iterable[str]) -> e.Expr:
    closings = e.alt(*(e.Lit(f" | {label} }}") for label in labels))
    plain = e.repeat(~e.one_of("{|"))
    in_turn = e.seq(plain, e.repeat(e.seq(e.Lit("{"), plain, e.Lit("|"), plain)))
    return e.lexeme(e.Both((e.WholeText(before=e.Lit("{ "), after=closings), in_turn)))


def write_marks(text: str, marks: Iterable[Mark]) -> str:
    """`marks` do not overlap."""
    for start, end, label in sorted(marks, reverse=True):
        text = f"{text[:start]}{{ {text[start:end]} | {label} }}{text[end:]}"
    return text


def read_marks(output: str) -> list[Mark]:
    marks, added = [], 0
    for found in _MARK.finditer(output):
        start = found.start() - added
        marks.append(Mark(start, start + len(found[1]), found[2]))
        added += len(found[0]) - len(found[1])
    return marks


def mark_spans(output: str) -> Iterator[tuple[int, int, str]]:
    """Where the whole stands in the output, and each mark, with its JSON pointer as a list's."""
    yield 0, len(output), ""
    for index, found in enumerate(_MARK.finditer(output)):
        yield found.start(), found.end(), f"/{index}"
