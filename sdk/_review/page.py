"""The review page: each text with its values marked where they stand, the unsure ones first."""

import contextlib
import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import count, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from typedraft._replacing import replacing
from typedraft.grammars.json_text import leaves

if TYPE_CHECKING:
    from typedraft._requests.result import Result, Source

SURE = 0.9
"""A value with less confidence is shown as unsure."""
MAX_REVIEWS = 1000
OPENING = '<!doctype html><meta charset="utf-8"><meta name="generator" content="typedraft">'
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
.typedraft { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
  border: 1px solid #d8d8d8; border-radius: 6px; margin: 14px 0; padding: 12px 16px;
  display: grid; grid-template-columns: minmax(0, 3fr) minmax(0, 2fr); gap: 4px 24px; }
.typedraft h2, .typedraft .fault { grid-column: 1 / -1; margin: 0; font-size: 15px;
  overflow-wrap: anywhere; }
.typedraft .fault { color: #a11; }
.typedraft .text, .typedraft .values { max-height: 32em; overflow: auto; overflow-wrap: anywhere; }
.typedraft .text { white-space: pre-wrap; }
.typedraft table { border-collapse: collapse; width: 100%; }
.typedraft td { padding: 2px 8px; text-align: left; vertical-align: top; white-space: pre-wrap; }
.typedraft td:first-child { color: #555; }
.typedraft td:last-child { text-align: right; white-space: nowrap; }
.typedraft a { color: inherit; }
.typedraft mark { background: #d3ecd6; border-radius: 3px; color: inherit; }
.typedraft .unsure { background: #ffe8a3; }
.typedraft mark.unsure { text-decoration: underline dotted; }
.typedraft mark:target { outline: 2px solid #1c1c1c; }
@media (max-width: 700px) { .typedraft { grid-template-columns: minmax(0, 1fr); } }
"""
_fragments = count()


class Review(NamedTuple):
    title: str
    text: str
    value: Any
    """As JSON."""
    confidence: Mapping[str, float]
    sources: Mapping[str, "Source"]
    error: str | None = None
    mistakes: Sequence[str] = ()


def review_of(title: str, text: str, result: "Result[Any]") -> Review:
    if result.error:
        return Review(title, text, None, {}, {}, f"{type(result.error).__name__}: {result.error}")
    value = result.message["content"]
    with contextlib.suppress(ValueError):  # a choice or a pattern is no JSON
        value = json.loads(value)
    return Review(title, text, value, result.confidence, result.sources)


def fragment(review: Review) -> str:
    return f"<style>{STYLE}</style>{_section(review, f'n{next(_fragments)}')}"


def is_a_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(OPENING)) in (OPENING.encode(), b"")


def write_page(path: Path, title: str, reviews: Iterable[Review], summary: str = "") -> None:
    counter = count()
    shown = heapq.nsmallest(
        MAX_REVIEWS, (r for r, _ in zip(reviews, counter, strict=False)), key=_urgency
    )
    order = f"{len(shown):,} of {next(counter):,} texts, the least sure first."
    key = f"Yellow has a confidence under {SURE}. A value links to its place."
    page = [
        OPENING,
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{STYLE}",
        "body { font: 15px system-ui, sans-serif; max-width: 80em; margin: auto; padding: 1em; }",
        f"</style><h1>{escape(title)}</h1><p>{escape(summary)} {order} {key}</p>",
        *(_section(review, f"r{number}") for number, review in enumerate(shown)),
    ]
    with replacing(path) as fresh:
        fresh.write_text("\n".join(page), encoding="utf-8", errors="backslashreplace")


def _urgency(review: Review) -> tuple[bool, float]:
    return not (review.error or review.mistakes), min(review.confidence.values(), default=0.0)


def _section(review: Review, name: str) -> str:
    title = f"<h2>{escape(review.title)}</h2>" if review.title else ""
    faults = filter(None, [review.error, *review.mistakes])
    return (
        f'<section class="typedraft">{title}'
        + "".join(f'<p class="fault">{escape(fault)}</p>' for fault in faults)
        + f'<div class="text" dir="auto">{"".join(_marked(review, name))}</div>'
        + f'<div class="values"><table>{"".join(_rows(review, name))}</table></div></section>'
    )


def _marked(review: Review, name: str) -> Iterator[str]:
    """Values may overlap, so the text is cut at every edge of one."""
    starting: defaultdict[int, list[str]] = defaultdict(list)
    for pointer, source in review.sources.items():
        starting[source.start].append(pointer)
    edges = {0, len(review.text), *starting, *(source.end for source in review.sources.values())}
    inside: list[str] = []
    for start, end in pairwise(sorted(edges)):
        inside = [p for p in inside + starting[start] if review.sources[p].end > start]
        text = escape(review.text[start:end])
        if inside:
            label, look = escape(", ".join(inside)), _look(review, inside)
            text = f'<mark id="{name}-{start}" title="{label}"{look}>{text}</mark>'
        yield text


def _rows(review: Review, name: str) -> Iterator[str]:
    values = {} if review.error else dict(leaves(review.value))
    parents = {pointer[:at] for pointer in values for at, char in enumerate(pointer) if char == "/"}
    values |= {
        pointer: []
        for pointer in review.confidence
        if pointer not in values and pointer not in parents
    }
    for pointer in sorted(values, key=lambda each: min(review.confidence.get(each, 1), SURE)):
        value = values[pointer]
        text = escape(value if isinstance(value, str) else json.dumps(value))
        if source := review.sources.get(pointer):
            text = f'<a href="#{name}-{source.start}">{text}</a>'
        cells = escape(pointer[1:] or "value"), text, f"{review.confidence.get(pointer, 1):.2f}"
        yield f"<tr{_look(review, [pointer])}>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _look(review: Review, pointers: Sequence[str]) -> str:
    is_unsure = any(review.confidence.get(pointer, 1) < SURE for pointer in pointers)
    return ' class="unsure"' if is_unsure else ""
