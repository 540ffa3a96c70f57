"""What a person can do to one row: type, add, remove, accept, set aside, and undo."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from typedraft._documents.document import Document
from typedraft._extraction.fitting import as_example
from typedraft._extraction.labelled import Labelled, labelled
from typedraft._jobs.checkpoint import Row, digest
from typedraft._jobs.rows import sources_of
from typedraft._labels.reviewed import Label
from typedraft._review.draft import (
    DraftNode,
    blank,
    changed,
    is_container,
    nodes_of,
    tree_of,
    value_of,
)
from typedraft._review.section import Review, as_shown
from typedraft._review.store import State
from typedraft._review.typed_text import FieldReader, Question
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.parts import inside
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.schema import document as schemas

MOST_UNDONE = 200
CHANGED_ELSEWHERE = "This row was changed in another tab. Look at it as it is now, and try again."


class RefusedError(Exception):
    """Its message is for the person."""


class RowWork:
    def __init__(
        self,
        row: Row,
        document: Document,
        state: State | None,
        label: Label | None,
        answer: CompiledSchema,
        schema: schemas.SchemaDocument,
        locale: str | None,
    ) -> None:
        self.row, self.document, self.label, self.schema = row, document, label, schema
        self._answer, self._locale = answer, locale
        self.reader = FieldReader(schema, document, locale)
        self._given = row.get("value", row.get("invalid"))
        has_answer = "value" in row or "invalid" in row
        first = tree_of(self._given, self._given) if has_answer else blank(schema, schema.root)
        self.state = state or State(first)
        if label and label["value"] != self.value:  # it was made elsewhere, or its file was edited
            self.state.tree = tree_of(label["value"], self._given)

    @property
    def value(self) -> Any:
        return value_of(self.state.tree)

    @property
    def revision(self) -> str:
        return digest(
            [self.state.tree, self.state.questions, self.state.is_aside, bool(self.label)]
        )

    def nodes(self) -> dict[str, DraftNode]:
        return {node.address: node for node in nodes_of(self.schema, self.state.tree)}

    @cached_property
    def extracted(self) -> dict[str, Any]:
        """The model's own values, by their addresses."""
        tree = tree_of(self._given, self._given)
        return {node.address: node.tree for node in nodes_of(self.schema, tree)}

    def question(self, node: DraftNode) -> Question | None:
        found = self.state.questions.get(node.address)
        return Question(*found) if found else None

    def shown(self, node: DraftNode) -> str:
        """What its input holds."""
        if question := self.question(node):
            return question.typed
        return "" if node.tree is None else as_shown(node.tree)

    def is_corrected(self, node: DraftNode) -> bool:
        return bool(self.extracted.get(node.address) != node.tree)

    def apply(self, action: Mapping[str, Any]) -> None:
        """One that has been applied before does nothing. A refusal may leave questions."""
        state, kind = self.state, action["action"]
        if action["id"] in state.actions:
            return
        if kind in ("accept", "aside", "undo") and action["revision"] != self.revision:
            raise RefusedError(CHANGED_ELSEWHERE)
        before = {"tree": state.tree, "questions": {**state.questions}, "is_aside": state.is_aside}
        label, revision = self.label, self.revision
        match kind:
            case "type":
                self._type(action["field"], action["was"], action["text"])
            case "add":
                self._add(self._node(action["field"]), action["id"])
            case "remove":
                self._remove(self._node(action["field"]))
            case "accept":
                self.label, state.is_aside = self.as_label(), False
            case "aside":
                self.label, state.is_aside = None, True
            case "undo" if state.earlier:
                self.label = (last := state.earlier.pop()).pop("label")
                self.state = state = replace(state, **last)
        if kind in ("type", "add", "remove") and self.revision != revision:
            self.label, state.is_aside = None, False
        if kind != "undo" and self.revision != revision:
            state.earlier = [*state.earlier, before | {"label": label}][-MOST_UNDONE:]
        state.actions = [*state.actions, action["id"]][-MOST_UNDONE:]

    def as_label(self) -> Label:
        """Refuses a value that is not valid, and leaves a question beside each field at fault."""
        text, nodes = self.document.text, [*self.nodes().values()]
        if not text.strip():
            raise RefusedError("This row has no text, so it cannot be accepted. Set it aside.")
        for node in nodes:
            is_open = not (is_container(self.schema, node) or self.question(node))
            if is_open and (question := self.reader.question_about(node, self.shown(node))):
                self.state.questions[node.address] = question
        if self.state.questions:
            raise RefusedError("Answer the questions beside the fields first.")
        mended = self.reader.mended_text(nodes)
        try:
            labelled("The row", (mended, self.value), self._answer)
        except ConfigError as error:
            raise RefusedError(str(error)) from None
        label = {"key": self.row["key"], "text": mended, "value": self.value}
        label["schema"] = digest(self.schema.root.schema)
        return label | ({"read": text} if mended != text else {})

    def review(self) -> Review:
        """What is still as it was extracted keeps its place and its confidence."""
        leaves = [x for x in self.nodes().values() if not isinstance(x.tree, dict | list)]
        kept = {x.address: x.pointer for x in leaves if not self.is_corrected(x)}
        confidence = {kept[x]: p for x, p in self.row.get("confidence", {}).items() if x in kept}
        sources = {kept[x]: place for x, place in sources_of(self.row).items() if x in kept}
        if corrected := {node.pointer for node in leaves if node.address not in kept}:
            row = Labelled(self.document.text, json.dumps(self.value))
            for pointer, found in as_example(self.schema, row, locale=self._locale).label.walk():
                if pointer in corrected and found.place and not found.is_choice:
                    sources[pointer] = self.document.located(found.place)
        error = None if self.label else self.row.get("error")
        return Review(
            str(self.row["key"]), self.document.text, self.value, confidence, sources, error
        )

    def _node(self, address: str, typed: str | None = None) -> DraftNode:
        if node := self.nodes().get(address):
            return node
        lost = "" if typed is None else f" You had typed: {typed}"
        raise RefusedError(f"That item was removed in another tab.{lost}")

    def _type(self, address: str, was: str, typed: str) -> None:
        """`was` is what the person saw in the field."""
        state, node = self.state, self._node(address, typed)
        if (now := self.shown(node)) not in (was, typed):
            message = "Another tab has changed this too. Which is right?"
            state.questions[address] = Question(typed, message, [now, typed])
        elif isinstance(value := self.reader.read(node, typed), Question):
            state.questions[address] = value
        else:
            state.questions.pop(address, None)
            is_null = value is None and node.part and not self.schema.admits(node.part, None)
            if value != node.tree or type(value) is not type(node.tree):
                state.tree = changed(
                    state.tree, address, tree_of(value, None), removes=bool(is_null)
                )

    def _add(self, node: DraftNode, name: str) -> None:
        if item := node.part and inside(self.schema, node.part, "items"):
            added = {f"new{digest(name)[:8]}": blank(self.schema, item)}
            new = [(node.tree[0] if node.tree else {}) | added]
        else:
            new = node.tree or blank(self.schema, node.part)
        self.state.tree = changed(self.state.tree, node.address, new)

    def _remove(self, node: DraftNode) -> None:
        state, removes = self.state, node.is_item or node.is_optional
        state.tree = changed(state.tree, node.address, removes=removes)
        inner = f"{node.address}/"
        state.questions = {
            x: y for x, y in state.questions.items() if not f"{x}/".startswith(inner)
        }
