"""The static review page: each text with its values marked, the mistaken and the unsure first."""

import base64
import contextlib
import hashlib
import heapq
import json
from collections.abc import Iterable
from html import escape
from itertools import count
from pathlib import Path
from typing import Any

from typedraft._calls.result import SURE, Result
from typedraft._documents.html import OUR_OPENING
from typedraft._files.replacing import replacing
from typedraft._jobs.checkpoint import Row
from typedraft._jobs.rows import sources_of
from typedraft._review.section import Review, Section

MAX_REVIEWS = 1000


def asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def review_of(title: str, text: str, result: Result[Any]) -> Review:
    if result.error:
        return Review(title, text, None, {}, {}, f"{type(result.error).__name__}: {result.error}")
    value = result.message["content"]
    with contextlib.suppress(ValueError):  # a choice or a pattern is no JSON
        value = json.loads(value)
    return Review(title, text, value, result.confidence, result.sources)


def review_of_row(row: Row, text: str) -> Review:
    about = row.get("confidence", {}), sources_of(row), row.get("error")
    return Review(str(row["key"]), text, row.get("value", row.get("invalid")), *about)


def write_page(path: Path, title: str, reviews: Iterable[Review], summary: str = "") -> None:
    counter, script = count(), asset("page.js")
    shown = heapq.nsmallest(
        MAX_REVIEWS, (r for r, _ in zip(reviews, counter, strict=False)), key=_urgency
    )
    order = f"{len(shown):,} of {next(counter):,} texts, the least sure first."
    key = f"Yellow has a confidence under {SURE}. A value links to its place."
    if any(review.mistakes for review in shown):
        key += " Red is wrong, and blue is what the label has."
    signature = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{signature}'"
    page = [
        OUR_OPENING,
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{asset('page.css')}",
        "body { font: 15px system-ui, sans-serif; max-width: 80em; margin: auto; padding: 1em; }",
        f"</style><h1>{escape(title)}</h1><p>{order} {key}</p><p>{escape(summary)}</p>",
        *(Section(review, f"r{number}").html() for number, review in enumerate(shown)),
        f"<script>{script}</script>",
    ]
    with replacing(path) as fresh:
        fresh.write_text("\n".join(page), encoding="utf-8", errors="backslashreplace")


def _urgency(review: Review) -> tuple[bool, float]:
    return not (review.error or review.mistakes), min(review.confidence.values(), default=0.0)
