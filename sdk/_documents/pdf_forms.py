"""What has been filled into a PDF's forms, or typed onto its pages."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from typedraft._files.limits import library


class Answer(NamedTuple):
    name: str
    text: str
    bounds: tuple[float, float, float, float]


def answers(page: Any) -> Iterator[Answer]:
    raw = library("pypdfium2.raw")
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note, rect = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        raw.FPDFAnnot_GetRect(note, rect)
        kind, name, value = raw.FPDFAnnot_GetSubtype(note), "", ""
        if kind == raw.FPDF_ANNOT_FREETEXT:
            value = _entry(note, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET:
            name, value = _field(page.pdf.formenv, note)
        is_hidden = raw.FPDFAnnot_GetFlags(note) & raw.FPDF_ANNOT_FLAG_HIDDEN
        raw.FPDFPage_CloseAnnot(note)
        if value.strip() and not is_hidden:
            bounds = rect.left, rect.bottom, rect.right, rect.top
            yield Answer(name, " ".join(value.split()), bounds)


def _field(form: Any, widget: Any) -> tuple[str, str]:
    raw, name = library("pypdfium2.raw"), _entry(widget, b"TU") or _entry(widget, b"T")
    if form is None:
        return name, _entry(widget, b"V")
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        value = _entry(widget, b"V") if kind == raw.FPDF_FORMFIELD_CHECKBOX else ""
        return name, "☐" if (value or _entry(widget, b"AS")) in ("", "Off") else "☒"
    return name, _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)


def _entry(note: Any, key: bytes) -> str:
    return _string(library("pypdfium2.raw").FPDFAnnot_GetStringValue, note, key)


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(size := getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), size)
    return buffer.raw[: max(size - 2, 0)].decode("utf-16-le", "replace")
