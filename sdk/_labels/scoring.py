"""Precision, recall and F1 over the values that are not null, and what confidence is worth."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from typedraft._calls.result import Result, content_of
from typedraft._extraction.pairing import counterpart, matches
from typedraft.grammars.json_text import leaves, pointer_keys

THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
WHOLE = "(value)"
"""The name of the only field of a value that is no object."""


class Mistake(NamedTuple):
    row: str
    field: str
    given: Any
    """None for a value that was missed."""
    wanted: list[Any]
    """The value of the same record, or else the field's labelled values that were not given."""
    confidence: float
    pointer: str


@dataclass
class Tally:
    right: int = 0
    given: int = 0
    wanted: int = 0

    def figures(self) -> dict[str, Any]:
        return {
            "precision": _share(self.right, self.given),
            "recall": _share(self.right, self.wanted),
            "f1": _share(2 * self.right, self.given + self.wanted),
            **vars(self),
        }


@dataclass
class Scores:
    """The items of a list are one field. Its records are paired before they are compared."""

    rows: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    fields: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    mistakes: list[Mistake] = field(default_factory=list)
    values: list[tuple[float, bool]] = field(default_factory=list)
    _records: list[tuple[float, bool]] = field(default_factory=list)
    """Both have a confidence, and whether it was right."""

    def add(self, row: str, answer: str, result: Result[Any]) -> list[Mistake]:
        """`answer` is the label as JSON. A result that failed misses all of it."""
        self.rows += 1
        self.failures.update([type(result.error).__name__] if result.error else [])
        label, given = json.loads(answer), None if result.error else json.loads(content_of(result))
        right = dict(matches(given, label))
        missing: defaultdict[str, list[Any]] = defaultdict(list)
        for pointer, name, value in _values_of(label):
            missing[name] += [] if pointer in right.values() else [value]
            self.fields[name].wanted += 1
        wrong = []
        for pointer, name, value in _values_of(given):
            self.fields[name].given += 1
            self.fields[name].right += pointer in right
            self.values.append((sure := result.confidence.get(pointer, 0.0), pointer in right))
            if pointer not in right:
                wanted = missing[name]
                with contextlib.suppress(KeyError):
                    wanted = counterpart(given, label, pointer_keys(pointer))
                wrong.append(Mistake(row, name, value, wanted, sure, pointer))
        for name in sorted(missing.keys() - {mistake.field for mistake in wrong}):
            if missing[name]:
                sure = result.confidence.get(f"/{name}", 0.0)
                wrong.append(Mistake(row, name, None, missing[name], sure, f"/{name}"))
        self._records.append((min(result.confidence.values(), default=0.0), not wrong))
        self.mistakes += wrong
        return wrong

    @property
    def total(self) -> Tally:
        tallies = [vars(tally).values() for tally in self.fields.values()]
        return Tally(*map(sum, zip(*tallies, strict=True)))

    def report(self, worst: int = 10) -> dict[str, Any]:
        """The worst mistakes are the surest."""
        ranked = sorted(self.mistakes, key=lambda mistake: -mistake.confidence)[:worst]
        return {
            "rows": self.rows,
            "failed": self.failures.total(),
            **self.total.figures(),
            "fields": [{"field": name, **tally.figures()} for name, tally in self.fields.items()],
            "unchecked": [*map(self._taken_at, THRESHOLDS)],
            "worst_mistakes": [
                {"row": x.row, "field": x.field, "confidence": round(x.confidence, 3)}
                | {"given": x.given, "wanted": x.wanted}
                for x in ranked
            ],
        }

    def _taken_at(self, threshold: float) -> dict[str, Any]:
        figures: dict[str, Any] = {"confidence": threshold}
        for name, every in (("values", self.values), ("rows", self._records)):
            taken = [is_right for confidence, is_right in every if confidence >= threshold]
            figures[f"{name}_taken"] = _share(len(taken), len(every))
            figures[f"{name}_right"] = _share(sum(taken), len(taken))
        return figures


def _values_of(answer: Any) -> Iterator[tuple[str, str, Any]]:
    """Each with its pointer, and the name of its field."""
    for pointer, value in leaves(answer):
        if value is not None and value != "":
            yield pointer, re.sub(r"/\d+(?=/|$)", "", pointer)[1:] or WHOLE, value


def _share(part: int, whole: int) -> float | None:
    return round(part / whole, 3) if whole else None
