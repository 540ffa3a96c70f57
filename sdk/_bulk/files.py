"""`typedraft extract`: one value for each row of a file, in a job that can be resumed."""

import contextlib
import csv
import io
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from typedraft._bulk.checkpoint import Checkpoint, Key, Row, digest
from typedraft._bulk.rows import as_row, open_checkpoint, run_rows
from typedraft._bulk.tables import guess_encoding, read_table
from typedraft._requests.plan import Plan
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.specs import JsonSchema

FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


class Extraction:
    """The checkpoint beside `out` is the record. `out` is only ever written from its rows."""

    def __init__(
        self,
        path: Path,
        column: str,
        key: str | None,
        out: Path,
        limit: int | None,
        encoding: str | None,
        notify: Callable[[str], object],
    ):
        """Reads the whole file, so that a fault in it is found before a model loads."""
        if out.suffix.lower() not in (".jsonl", ".ndjson", ".csv"):
            raise ConfigError(f"--out must end in .jsonl or .csv, and {out} does not.")
        self._out, self._checkpoint = out, out.with_name(out.name + ".checkpoint")
        if out.exists() and out.samefile(path):
            raise ConfigError("--out is the input file. Choose another name.")
        if out.exists() and out.stat().st_size and not self._checkpoint.exists():
            raise ConfigError(f"{out} exists, with no {self._checkpoint.name} to resume from.")
        self._notify = notify
        if encoding is None:
            encoding = guess_encoding(path)
            if encoding and not encoding.startswith(("ascii", "utf")):
                notify(
                    f"{path} is not Unicode, and is read as {encoding}. "
                    "If that is wrong, pass --encoding."
                )
        self._rows: Callable[[], Iterable[tuple[Key, str]]] = lambda: islice(
            read_table(path, column, key, encoding), limit
        )
        self._total = _count_distinct(self._rows())

    def run(self, plan: Plan) -> dict[str, Any]:
        line_of = _csv_lines(plan) if self._out.suffix.lower() == ".csv" else _json_line
        with open_checkpoint(plan, self._checkpoint) as checkpoint:
            before = self._rewrite(checkpoint, line_of).total()
            try:
                with (
                    self._out.open("a", encoding="utf-8", newline="", buffering=1) as out,
                    tqdm(total=self._total, initial=min(before, self._total), unit="row") as bar,
                ):

                    def show(row: Row) -> None:
                        out.write(line_of(row))
                        bar.update()

                    for key, result in run_rows(plan, self._texts(checkpoint, show), checkpoint):
                        show(as_row(plan, key, result))
            except BaseException:
                with contextlib.suppress(OSError):  # the first fault is the one to report
                    self._rewrite(checkpoint, line_of)
                raise
            counts = self._rewrite(checkpoint, line_of)
        return {
            "rows": counts.total(),
            "failed": counts["error"],
            "done_before": before,
            "out": str(self._out),
        }

    def _texts(
        self, checkpoint: Checkpoint, show: Callable[[Row], None]
    ) -> Iterator[tuple[Key, str]]:
        for key, text in self._rows():
            if text:
                yield key, text
            elif checkpoint.is_new(key, digest(text)):  # a model would make a value up
                row = {"key": key, "error": "The text is empty."}
                checkpoint.record({**row, "prompt": digest(text)})
                show(row)

    def _rewrite(
        self, checkpoint: Checkpoint, line_of: Callable[[Row | None], str]
    ) -> Counter[str]:
        counts: Counter[str] = Counter()
        fresh = self._out.with_name(self._out.name + ".partial")
        try:
            with fresh.open("w", encoding="utf-8", newline="") as out:
                out.write(line_of(None))
                for row in checkpoint.rows():
                    out.write(line_of(row))
                    counts["error" if "error" in row else "value"] += 1
            if self._is_edited(fresh, line_of(checkpoint.latest)):
                self._set_aside()
            os.replace(fresh, self._out)
        finally:
            fresh.unlink(missing_ok=True)
        return counts

    def _is_edited(self, fresh: Path, latest: str) -> bool:
        """Rows may be in any order, and a crash may have cut the latest one."""
        if not self._out.exists():
            return False
        (found, tail), (wanted, _) = _sum_of_lines(self._out), _sum_of_lines(fresh)
        latest_lines = latest.encode().split(b"\n")[:-1]
        without_latest = wanted - sum(hash(line + b"\n") for line in latest_lines)
        crashed = found in (without_latest, 0) and latest.encode().startswith(tail)
        return not crashed and (found, tail) != (wanted, b"")

    def _set_aside(self) -> None:
        names = (self._out.with_stem(f"{self._out.stem}.edited-{number}") for number in count(1))
        kept = self._out.rename(next(name for name in names if not name.exists()))
        self._notify(f"{self._out} differs from what this job wrote, so it is kept as {kept}.")


def _sum_of_lines(path: Path) -> tuple[int, bytes]:
    """Of the hashes of the whole lines, which ignores their order. And what follows them."""
    total = 0
    with path.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n"):
                return total, line
            total += hash(line)
    return total, b""


def _count_distinct(rows: Iterable[tuple[Key, str]]) -> int:
    total = 0
    with contextlib.closing(sqlite3.connect("")) as seen:
        seen.executescript("PRAGMA cache_size = -256; CREATE TABLE keys (key PRIMARY KEY)")
        for key, _ in rows:
            try:
                seen.execute("INSERT INTO keys VALUES (?)", [json.dumps(key)])
            except sqlite3.IntegrityError:
                raise ConfigError(f"The key {key!r} appears twice. Choose another --key.") from None
            total += 1
    return total


def _json_line(row: Row | None) -> str:
    """None stands for the header."""
    if row is None:
        return ""
    row = {name: value for name, value in row.items() if name != "prompt"}
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def _csv_lines(plan: Plan) -> Callable[[Row | None], str]:
    """An object's declared fields also get a column each."""
    spec = plan.answer.spec if plan.answer else None
    schema = json.loads(spec.text) if isinstance(spec, JsonSchema) else None
    fields = list(schema.get("properties", ())) if isinstance(schema, dict) else []
    columns = ["key", "value", "error", "confidence"]

    def line_of(row: Row | None) -> str:
        if row is None:
            cells = [*columns, *(f"value.{field}" for field in fields)]
        else:
            value = row["value"] if isinstance(row.get("value"), dict) else {}
            cells = [*map(row.get, columns), *map(value.get, fields)]  # type: ignore[list-item]
        # The mark tells a spreadsheet that the file is UTF-8.
        line = io.StringIO()
        line.write("\ufeff" if row is None else "")
        csv.writer(line).writerow(map(_cell, cells))
        return line.getvalue()

    return line_of


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    is_formula = value.lstrip().startswith(FORMULA_STARTS) or value.startswith(("\t", "\r"))
    text = value.encode(errors="backslashreplace").decode()
    return f"'{text}" if is_formula else text
