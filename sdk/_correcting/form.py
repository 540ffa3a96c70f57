"""A row as a form: its pages or its text, beside inputs for its values."""

from collections.abc import Iterator
from html import escape

from typedraft._correcting.edits import Editor
from typedraft._files.document import Document
from typedraft._review.section import Field, Review, Section, as_shown, fields_of

SHOWN_OPTIONS = 8


class Form(Section):
    def __init__(self, review: Review, editor: Editor, document: Document | None, row: int) -> None:
        """`document` is None unless its pages can be drawn."""
        super().__init__(review, "r")
        self._editor, self._document, self._row = editor, document, row

    def document(self) -> str:
        pages = range(1, len(self._document.pages) + 1) if self._document else ()
        drawn = f'<div class="pages">{"".join(map(self._page, pages))}</div>' if pages else ""
        return drawn + super().document()

    def rows(self) -> Iterator[str]:
        editor = self._editor
        lists = set()
        for field in fields_of(editor.with_all_fields(self.review.value, editor.part_at(""))):
            part, cell = editor.part_at(field.pointer), ""
            if isinstance(field.value, list) or (field.value is None and editor.is_list(part)):
                lists.add(field.pointer)
                cell = _button("Add", "Add to", field)
            elif not isinstance(field.value, dict):
                cell = _input(field, [*map(as_shown, editor.options(part))])
            if field.pointer and field.pointer.rpartition("/")[0] in lists:
                cell += _button("Remove", "Remove", field)
            if cell:
                yield self.row(field, cell)

    def _page(self, number: int) -> str:
        marks = (
            f'<mark data-values="{self.numbers[pointer]}" title="{escape(pointer)}"'
            f'{self.look([pointer])} style="left:{left:.2%};top:{top:.2%};'
            f'width:{right - left:.2%};height:{bottom - top:.2%}"></mark>'
            for pointer, source in self.review.sources.items()
            if source.page == number
            for left, top, right, bottom in source.boxes
        )
        address = f"/page/{self._row}/{number}"
        picture = f'<img loading="lazy" draggable="false" alt="Page {number}" src="{address}">'
        return f'<div class="page" data-page="{number}">{picture}{"".join(marks)}</div>'


def _button(word: str, verb: str, field: Field) -> str:
    about = f'data-pointer="{escape(field.pointer)}" aria-label="{verb} {escape(field.name)}"'
    return f'<button data-action="{word.lower()}" {about}>{word}</button>'


def _input(field: Field, options: list[str]) -> str:
    about = f'data-pointer="{escape(field.pointer)}" aria-label="{escape(field.name)}"'
    text = "" if field.value is None else escape(as_shown(field.value))
    hint = escape(" / ".join(options[:SHOWN_OPTIONS]))
    return f'<textarea rows="1" dir="auto" {about} placeholder="{hint}">\n{text}</textarea>'
