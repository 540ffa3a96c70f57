"""A row as a form: its pages or its text, beside inputs for its values."""

import json
from collections.abc import Iterator
from html import escape
from itertools import groupby
from urllib.parse import quote

from typedraft._review.draft import DraftNode, is_container
from typedraft._review.row_work import RowWork
from typedraft._review.section import Field, Section, as_shown

SHOWN_OPTIONS = 8


class RowForm(Section):
    def __init__(self, work: RowWork, *, has_pictures: bool) -> None:
        notes = [f"Not read: {part}" for part in work.document.unread]
        if work.document.pages and not has_pictures:
            notes.append("The file has changed or is gone, so only its text can be shown.")
        super().__init__(work.review()._replace(mistakes=notes), "r")
        self._work, self._has_pictures = work, has_pictures

    def document(self) -> str:
        pages = range(1, len(self._work.document.pages) + 1) if self._has_pictures else ()
        drawn = f'<div class="pages">{"".join(map(self._page, pages))}</div>' if pages else ""
        return drawn + super().document()

    def rows(self) -> Iterator[str]:
        """The field that the model was least sure of comes first. A list keeps its order."""
        sure = self._work.row.get("confidence", {})
        nodes = self._work.nodes().values()
        fields = [[*own] for _, own in groupby(nodes, lambda node: node.address.split("/")[1:2])]
        if not isinstance(self._work.state.tree, list):
            fields.sort(key=lambda own: min(sure.get(node.address, 1) for node in own))
        for node in (node for own in fields for node in own):
            if cell := self._cell(node):
                yield self.row(Field(node.pointer, node.name or "value", node.tree), cell)

    def _cell(self, node: DraftNode) -> str:
        schema = self._work.schema
        may_go = node.is_optional or bool(node.part and schema.admits(node.part, None))
        remove = _button("remove", "Remove", node, f"Remove {node.name}")
        if not is_container(schema, node):
            return self._input(node) + remove * node.is_item + self._note(node)
        add = (
            ""
            if isinstance(node.tree, dict)
            else _button("add", "Add", node, f"Add to {node.name}")
        )
        return add + remove * (
            node.is_item or (may_go and isinstance(node.tree, dict) and bool(node.name))
        )

    def _input(self, node: DraftNode) -> str:
        about = f'data-field="{escape(node.address)}" aria-label="{escape(node.name or "value")}"'
        shown, hint = (
            self._work.shown(node),
            " / ".join(self._work.reader.options(node)[:SHOWN_OPTIONS]),
        )
        # An HTML parser would change line ends, so the exact text goes along as JSON.
        about += f' data-was="{escape(json.dumps(shown))}" placeholder="{escape(hint)}"'
        return f'<textarea rows="1" dir="auto" {about}>\n{escape(shown)}</textarea>'

    def _note(self, node: DraftNode) -> str:
        work = self._work
        if question := work.question(node):
            choices = "".join(
                _button("type", choice or "nothing", node, f"Take {choice}", choice)
                for choice in question.choices[:SHOWN_OPTIONS]
            )
            asked = f"{escape(question.message)} {choices}"
            return f'<div class="note question" role="alert">{asked}</div>'
        if work.is_corrected(node) and node.address in work.extracted:
            given = work.extracted[node.address]
            shown = "nothing" if given is None else as_shown(given)
            return f'<div class="note">The model gave: {escape(shown)}</div>'
        if node.tree is not None and node.pointer not in self.review.sources:
            return '<div class="note">This has no place of its own in the text.</div>'
        return ""

    def _page(self, number: int) -> str:
        marks = (
            f'<mark data-values="{self.numbers[pointer]}" title="{escape(pointer)}"'
            f'{self.look([pointer])} style="left:{left:.2%};top:{top:.2%};'
            f'width:{right - left:.2%};height:{bottom - top:.2%}"></mark>'
            for pointer, source in self.review.sources.items()
            if source.page == number
            for left, top, right, bottom in source.boxes
        )
        address = f"page?key={quote(json.dumps(self._work.row['key']))}&amp;number={number}"
        picture = f'<img loading="lazy" draggable="false" alt="Page {number}" src="{address}">'
        return f'<div class="page" data-page="{number}">{picture}{"".join(marks)}</div>'


def _button(action: str, words: str, node: DraftNode, label: str, text: str = "") -> str:
    about = f'data-field="{escape(node.address)}" data-text="{escape(text)}"'
    about += f' aria-label="{escape(label)}"'
    return f'<button data-action="{action}" {about}>{escape(words)}</button>'
