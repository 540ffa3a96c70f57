"""Shows a job's rows, applies a person's edits, and saves each valid one as a label."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from typedraft._bulk.checkpoint import digest
from typedraft._bulk.rows import review_of_row
from typedraft._correcting.edits import Editor
from typedraft._correcting.form import Form
from typedraft._correcting.rows import JobRow, JobRows
from typedraft._extraction.labelled import Labelled, labelled
from typedraft._extraction.pairing import matches
from typedraft._extraction.teaching import as_example
from typedraft._files import reading_process
from typedraft._files.pdf import is_inside
from typedraft._learning.rows import json_answer
from typedraft._review.labels import labels_path, save_label, saved_labels
from typedraft._review.section import Review
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.schema.document import Document
from typedraft.grammars.specs import JsonSchema

CHANGED_ELSEWHERE = (
    "This row was changed in another tab, and is shown as it is now. Your edit was not made."
)


class Desk:
    """Its methods take and give what the page sends and reads. A row goes by its rank."""

    def __init__(self, out: Path, schema: Any = None) -> None:
        self._rows, self._out, self.labels = JobRows(out), out, labels_path(out)
        if (schema := schema or self._rows.texts.setting("schema")) is None:
            raise ConfigError(f"The schema of {out} is not kept beside it. Pass --schema.")
        self._answer = json_answer(schema)
        assert isinstance(self._answer.spec, JsonSchema)
        self._schema = Document(self._answer.spec.text)
        self._editor = Editor(self._schema, self._rows.texts.setting("locale"))
        self._lock = threading.RLock()
        self._stamp: object = None
        self._saved: Mapping[Any, Mapping[str, Any]] = {}
        self._labels()

    def show(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """With no `row`, the first that is unchecked after the row `after`."""
        with self._lock:
            index, keys = request.get("row"), self._rows.keys
            if index is None:
                start, checked = request.get("after", -1) + 1, self._labels()
                order = (at % len(keys) for at in range(start, start + len(keys)))
                index = next(
                    (at for at in order if keys[at] not in checked), min(start, len(keys) - 1)
                )
            return self._view(range(len(keys))[index])

    def edit(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """A value that is not valid yet is not saved. The page keeps it, and sends it as
        `draft`."""
        with self._lock:
            entry = self._rows[index := request["row"]]
            value, text = self._value_of(entry), entry.document.text
            if request["revision"] != digest([entry.row["key"], value]):
                return self._view(index) | {"problem": CHANGED_ELSEWHERE}
            value, pointer = request.get("draft", [value])[0], request.get("pointer", "")
            try:
                match request["action"]:
                    case "type":
                        value = self._editor.typed(value, pointer, request["text"], text)
                    case "add":
                        value = self._editor.added(value, pointer)
                    case "remove":
                        value = self._editor.removed(value, pointer)
                if not text.strip():
                    raise ConfigError("This row has no text, so it cannot be a label.")
                labelled("The value", (text, value), self._answer)
                save_label(
                    self.labels, {"key": entry.row["key"], "text": text, "value": value}, self._out
                )
            except (ConfigError, OSError) as error:
                return self._view(index, [value]) | {"problem": f"Not saved. {error}"}
            return self._view(index)

    def words(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """The stretch of text that a box on a page covers."""
        with self._lock:
            document = self._rows[request["row"]].document
        page, box = request["page"], request["box"]
        middle = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        words = [
            word
            for word in document.words
            if word.page == page and (is_inside(word.box, box) or is_inside(middle * 2, word.box))
        ]
        return {"text": document.text[words[0].start : words[-1].end] if words else ""}

    def picture(self, index: int, number: int) -> bytes:
        with self._lock:
            entry = self._rows[index]
        if entry.file is None:
            raise LookupError(index)
        jpeg: bytes = reading_process.ask(entry.file, entry.document.pages[number - 1])
        return jpeg

    def _labels(self) -> Mapping[Any, Mapping[str, Any]]:
        """Read again only if the file has changed, which another process may do."""
        found = self.labels.stat() if self.labels.exists() else None
        if (stamp := found and (found.st_ino, found.st_mtime_ns, found.st_size)) != self._stamp:
            self._saved, self._stamp = saved_labels(self.labels), stamp
        return self._saved

    def _value_of(self, entry: JobRow) -> Any:
        row = self._labels().get(entry.row["key"], entry.row)
        return row["value"] if "value" in row else self._editor.blank(self._schema.root)

    def _view(self, index: int, draft: list[Any] | None = None) -> dict[str, Any]:
        entry, labels = self._rows[index], self._labels()
        key, value = entry.row["key"], self._value_of(entry)
        review = self._review(entry, (draft or [value])[0], is_checked=key in labels)
        form = Form(review, self._editor, entry.document if entry.file else None, index)
        return {
            "row": index,
            "id": digest([str(self.labels.absolute()), key]),
            "rows": len(self._rows.keys),
            "checked": sum(each in labels for each in self._rows.keys),
            "is_checked": key in labels,
            "revision": digest([key, value]),
            "html": form.html(),
        } | ({"draft": draft} if draft else {})

    def _review(self, entry: JobRow, value: Any, *, is_checked: bool) -> Review:
        """What is still as it was extracted keeps its place and its confidence."""
        text = entry.document.text
        first = review_of_row(entry.row, text)
        same = dict(matches(value, first.value))
        sources = {new: first.sources[old] for new, old in same.items() if old in first.sources}
        confidence = {
            new: first.confidence[old] for new, old in same.items() if old in first.confidence
        }
        if value == first.value:
            sources, confidence = dict(first.sources), dict(first.confidence)
        else:
            label = as_example(self._schema, Labelled(text, json.dumps(value))).label
            found = {at: entry.document.located(x.place) for at, x in label.walk() if x.place}
            sources = found | sources
        error = None if is_checked else first.error
        return Review(first.title, text, value, confidence, sources, error)
