"""A result as a notebook shows it: the text with its values marked, above those values."""

from collections.abc import Mapping
from html import escape
from itertools import pairwise


def as_html(
    text: str, answer: str, places: Mapping[str, tuple[int, int]], confidence: Mapping[str, float]
) -> str:
    marked = ""
    for start, end in pairwise(
        sorted({0, len(text), *(x for own in places.values() for x in own)})
    ):
        names = [name for name, (first, last) in places.items() if first <= start < last]
        title = escape(", ".join(f"{name}: {confidence.get(name, 1):.2f}" for name in names))
        piece = escape(text[start:end])
        marked += f'<mark title="{title}">{piece}</mark>' if names else piece
    style = 'style="white-space: pre-wrap"'
    return f'<div dir="auto" {style}>{marked}</div><pre {style}>{escape(answer)}</pre>'
