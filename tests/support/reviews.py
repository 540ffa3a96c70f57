"""A small job over PDFs, and its review."""

import contextlib
import datetime
import json
import threading
from pathlib import Path

from pydantic import BaseModel

from typedraft import Verbatim
from typedraft._review.job_review import JobReview
from typedraft._review.server import ReviewServer

from pages import as_bytes, pdf_of


class Line(BaseModel):
    name: Verbatim
    count: int


class Bill(BaseModel):
    lines: list[Line]
    total: Verbatim
    due: datetime.date | None
    is_paid: bool


SCHEMA = json.dumps(Bill.model_json_schema())
LINES = [{"name": "tea", "count": 2}, {"name": "pie", "count": 3}]
REPLY = {"lines": LINES, "total": "15.40", "due": None, "is_paid": True}
HOSTILE = "<img src=x onerror=alert`1`>"


def save_bills(names="ab", shop="SON BHD"):
    Path("bills").mkdir(exist_ok=True)
    texts = [(50, 100, "2 tea"), (300, 100, "15.40"), (50, 112, "3 pie"), (300, 112, "9.00")]
    texts += [(50, 700, "Total"), (500, 700, "823.20"), (50, 200, HOSTILE)]
    for name in names:
        pdf = pdf_of([*texts, (50, 50, f"Shop {name} {shop}")])
        Path(f"bills/{name}.pdf").write_bytes(as_bytes(pdf))


def labels():
    path = Path("out.labels.jsonl")
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {row["key"]: row["value"] for row in rows}


@contextlib.contextmanager
def reviewing(out="out.jsonl", port=0):
    with ReviewServer(JobReview(Path(out).absolute()), port) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.url
        server.shutdown()
