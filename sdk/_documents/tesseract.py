"""Reads lines in the scripts that RapidOCR lacks, if the program Tesseract has their languages."""

import csv
import functools
import io
import shutil
import statistics
import subprocess
from typing import Any

from typedraft._files.limits import PAGE_SECONDS, library

LANGUAGES = ("rus", "ukr", "ara", "heb", "kor", "hin", "vie", "ben", "tam", "kat", "hye")
"""Not Thai, whose words it runs together."""


def read_lines(crops: list[Any]) -> list[tuple[str, float]]:
    """Each in the one language that reads them best. A line that is not read is empty."""
    pages = [library("PIL.Image").fromarray(crop[..., ::-1]) for crop in crops]
    pages = [library("PIL.ImageOps").expand(x, 10, x.getpixel((0, 0))) for x in pages]
    pages[0].save(file := io.BytesIO(), "TIFF", save_all=True, append_images=pages[1:])
    readings = (_read(file.getvalue(), len(pages), language) for language in _installed())
    nothing = [("", 0.0)] * len(crops)
    return max(readings, key=lambda lines: sum(sure for _, sure in lines), default=nothing)


@functools.cache
def _installed() -> list[str]:
    listed = _run(b"", "--list-langs").split() if shutil.which("tesseract") else []
    return [language for language in LANGUAGES if language in listed]


def _read(pages: bytes, count: int, language: str) -> list[tuple[str, float]]:
    table = _run(pages, "-", "-", "-l", language, "--psm", "7", "-c", "tessedit_create_tsv=1")
    rows = [*csv.DictReader(io.StringIO(table), delimiter="\t", quoting=csv.QUOTE_NONE)]
    lines = []
    for page in range(1, count + 1):
        words = [x for x in rows if x["page_num"] == str(page) and (x["text"] or "").strip()]
        text = " ".join(x["text"] for x in words)
        sure = statistics.fmean([float(x["conf"]) / 100 for x in words] or [0])
        lines.append((text.replace("\u200e", "").replace("\u200f", ""), sure))
    return lines


def _run(given: bytes, *words: str) -> str:
    done = subprocess.run(
        ["tesseract", *words], input=given, capture_output=True, timeout=PAGE_SECONDS
    )
    return done.stdout.decode(errors="replace")
