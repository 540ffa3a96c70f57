"""The file of a teacher's labels. It is only ever added to, so a person's corrections stay."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tqdm.auto import tqdm

from typedraft._extraction.labelled import Labelled
from typedraft._jobs.checkpoint import Row, digest
from typedraft._labels.checking import checked_rows
from typedraft._labels.reviewed import labels_path, saved_labels
from typedraft._learning.teachers import Rows
from typedraft._schemas.compiled import CompiledSchema
from typedraft.decoding.errors import ConfigError, ModelError

VERSION, FAILURES_IN_A_ROW = 1, 12
TRUSTED_SHARE = 0.8
"""Of the teacher's labels, the student learns from this share: those that it was surest of."""


class TeacherLabels(NamedTuple):
    """Each by its row's key."""

    trusted: dict[str, Labelled]
    doubted: dict[str, Labelled]
    corrected: dict[str, Labelled]
    """By a person, in the file or with `typedraft review`."""
    failed: int


def teacher_labels(
    path: Path,
    texts: Iterable[str],
    answer: CompiledSchema,
    label: Callable[[Mapping[str, str]], Rows],
    *,
    progress: bool,
) -> TeacherLabels:
    """`label` gets only the texts that have no label yet."""
    wanted = {digest(text): text for text in texts if text.strip()}
    rows = _stored(path)
    corrections = {label["key"]: label for label in saved_labels(labels_path(path))}
    known = {key for key, row in rows.items() if "value" in row} | corrections.keys()
    if lacking := {key: text for key, text in wanted.items() if key not in known}:
        with contextlib.closing(label(lacking)) as made:
            bar = tqdm(
                made, "Labelling", len(lacking), unit="row", disable=None if progress else True
            )
            rows |= _appended(path, bar, wanted, may_give_up=not known)
    values = {key: rows[key] for key in wanted if "value" in rows.get(key, ())}
    values |= {
        key: row for key, row in corrections.items() if isinstance(key, str) and key in wanted
    }
    if not values:
        raise ModelError(f"The teacher has labelled no text. Its errors are in {path}.")
    names = {key: f"{path}, key {key}" for key in values}
    checked = checked_rows(((names[k], (wanted[k], x["value"])) for k, x in values.items()), answer)
    edited = {k for k, x in values.items() if x.get("as_labelled") != _mark(x["value"])}
    ranked = sorted(values.keys() - edited, key=lambda key: (-_sureness(values[key]), key))
    has_confidence = any("confidence" in row for row in values.values())
    cut = round(TRUSTED_SHARE * len(ranked)) if has_confidence else len(ranked)
    groups = (
        {k: checked[names[k]] for k in keys}
        for keys in (ranked[:cut], ranked[cut:], sorted(edited))
    )
    trusted, doubted, corrected = groups
    return TeacherLabels(trusted, doubted, corrected, len(wanted) - len(values))


def _stored(path: Path) -> dict[str, Row]:
    """A crash may have cut the last line, which is dropped."""
    rows: dict[str, Row] = {}
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                row = json.loads(line)
                rows[digest(row["text"])] = row
                if row.get("version", VERSION) > VERSION:
                    raise ConfigError(f"{path} is from a later version. Upgrade typedraft.")
        except (json.JSONDecodeError, UnicodeError, LookupError, TypeError):
            if number < len(lines):
                raise ConfigError(
                    f"Line {number} of {path} is damaged. Mend or delete it."
                ) from None
            with path.open("r+b") as file:
                file.truncate(path.stat().st_size - len(line))
    return rows


def _appended(
    path: Path, made: Iterable[Row], texts: Mapping[str, str], *, may_give_up: bool
) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    is_open_line = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write("\n" * is_open_line)
        for row in made:
            row |= {"text": texts[row["key"]], "version": VERSION}
            row |= {"as_labelled": _mark(row["value"])} if "value" in row else {}
            print(json.dumps(row, ensure_ascii=False), file=file, flush=True)
            rows[row["key"]], may_give_up = row, may_give_up and "error" in row
            if may_give_up and len(rows) >= FAILURES_IN_A_ROW:
                raise ModelError(f"The teacher has failed on all texts so far. {row['error']}")
    return rows


def _mark(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True))


def _sureness(row: Row) -> float:
    return fmean(row.get("confidence", {}).values() or [1.0])
