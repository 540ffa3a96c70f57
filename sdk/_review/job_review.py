"""A job under review. Its methods take and give what the page sends and reads."""

import contextlib
import json
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from typedraft._calls.result import SURE
from typedraft._documents import reading_process
from typedraft._documents.pdf import is_inside
from typedraft._jobs.checkpoint import Key, digest
from typedraft._jobs.columns import lowest_confidence
from typedraft._labels.checking import json_answer
from typedraft._labels.reviewed import Label
from typedraft._review.form import RowForm
from typedraft._review.job_rows import JobRows
from typedraft._review.row_work import RefusedError, RowWork
from typedraft._review.store import Store
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.specs import JsonSchema

LISTED_ROWS = 100
Json = Mapping[str, Any]


class JobReview:
    def __init__(self, out: Path, schema: Any = None) -> None:
        self.out, self.job = out, JobRows(out)
        if (schema := schema or self.job.texts.setting("schema")) is None:
            raise ConfigError(f"The schema of {out} is not kept beside it. Pass --schema.")
        self.answer = json_answer(schema)
        assert isinstance(self.answer.spec, JsonSchema)
        self._schema, self._locale = (
            SchemaDocument(self.answer.spec.text),
            self.job.texts.setting("locale"),
        )
        self._mark, self._lock = digest(self._schema.root.schema), threading.RLock()
        self.store = Store(out)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Inside, the job and the record are up to date, and nobody else changes the record."""
        with self._lock, self.store.locked():
            self.job.refresh()
            yield

    def work_on(self, key: Key) -> RowWork:
        document, _ = self.job.document(key)
        state = self.store.state(key, document.text)
        about = self.answer, self._schema, self._locale
        return RowWork(self.job.rows[key], document, state, self._label(key), *about)

    def show(self, request: Json) -> Json:
        """The row with that `key`, or so many `steps` from it. With no key, the first that is
        unchecked, from the row `after` on."""
        with self.current():
            ranked, states = self.job.ranked, self.states()
            if (key := request.get("key")) in states:
                at = ranked.index(key) + request.get("steps", 0)
                return self._view(self.work_on(ranked[min(max(at, 0), len(ranked) - 1)]))
            start = ranked.index(request["after"]) if request.get("after") in states else 0
            order = ranked[start:] + ranked[:start]
            return self._view(self.work_on(next((x for x in order if not states[x]), order[0])))

    def act(self, action: Json) -> Json:
        with self.current():
            work, problem = self.work_on(key := action["key"]), None
            text, label, before = work.document.text, work.label, work.revision
            try:
                if action["row"] != self._name_of(work):
                    raise RefusedError(
                        "The job has another text in this row now. Look at it again."
                    )
                work.apply(action)
            except RefusedError as error:
                problem = str(error)
            self.store.set_state(key, text, work.state)
            if work.label != label:
                self.store.set_label(key, text, work.label)
            node = work.nodes().get(action.get("field", ""))
            about = {"problem": problem, "before": before, "shown": node and work.shown(node)}
            return {**self._view(work), **about}

    def find(self, request: Json) -> Json:
        """The rows of one `kind` that have all the `words` in their key, values or text."""
        with self.current():
            words, states, rows = request["words"].casefold().split(), self.states(), self.job.rows

            def marks(key: Key) -> list[str]:
                lowest = lowest_confidence(rows[key])
                found = {
                    "failed": "error" in rows[key],
                    "unsure": lowest is not None and lowest < SURE,
                }
                return [states[key] or "unchecked", *(x for x, holds in found.items() if holds)]

            def has_words(key: Key) -> bool:
                value = (self._label(key) or rows[key]).get("value", "")
                text = (
                    f"{key} {json.dumps(value, ensure_ascii=False)} {self.job.text(key)}".casefold()
                )
                return all(word in text for word in words)

            keys = [x for x in self.job.ranked if request["kind"] in ("all", *marks(x))]
            keys = [*filter(has_words, keys)] if words else keys
            listed = [
                {
                    "key": key,
                    "marks": marks(key),
                    "text": " ".join(self.job.text(key)[:120].split()),
                }
                for key in keys[:LISTED_ROWS]
            ]
            return {"count": len(keys), "rows": listed}

    def words(self, request: Json) -> Json:
        """Those that a box on a page covers."""
        with self.current():
            document, _ = self.job.document(request["key"])
        box = request["box"]
        middle = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        covered = [
            word
            for word in document.words
            if word.page == request["page"]
            if is_inside(word.box, box) or is_inside(middle * 2, word.box)
        ]
        return {"text": " ".join(document.text[word.start : word.end] for word in covered)}

    def picture(self, key: Key, number: int) -> bytes:
        with self.current():
            document, file = self.job.document(key)
        if file is None:
            raise LookupError(key)
        jpeg: bytes = reading_process.ask(file, document.pages[number - 1])
        return jpeg

    def states(self) -> dict[Key, str]:
        """Of each row: "checked", "aside", or empty."""
        aside = self.store.set_aside()

        def state(key: Key) -> str:
            if self._label(key):
                return "checked"
            return "aside" if key in aside and digest(self.job.text(key)) in aside[key] else ""

        return {key: state(key) for key in self.job.rows}

    def _label(self, key: Key) -> Label | None:
        """One that was made under another schema counts only if it fits this one."""
        if not (label := self.store.label(key, self.job.text(key))):
            return None
        is_known = label.get("schema") == self._mark
        return label if is_known or self._schema.admits(self._schema.root, label["value"]) else None

    def _name_of(self, work: RowWork) -> str:
        return digest([work.row["key"], work.document.text])

    def _view(self, work: RowWork) -> Json:
        key, states = work.row["key"], self.states()
        counts = Counter(states.values())
        return {
            "key": key,
            "row": self._name_of(work),
            "revision": work.revision,
            "state": states[key],
            "may_undo": bool(work.state.earlier),
            "number": self.job.ranked.index(key) + 1,
            "counts": {"all": len(states), "checked": counts["checked"], "aside": counts["aside"]},
            "html": RowForm(work, has_pictures=bool(self.job.document(key)[1])).html(),
        }
