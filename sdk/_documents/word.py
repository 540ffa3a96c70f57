"""The text of a Word file, as a reader sees it: with clause numbers, notes and tick boxes."""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from typedraft._documents.html import LOWERED, MOST_SPANNED, RAISED
from typedraft._documents.word_numbering import Numbering, attribute, child, children, name_of
from typedraft._files.limits import OLD_OFFICE, library
from typedraft.decoding.errors import ConfigError

MARKS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
UNSEEN = {"pPr", "rPr", "del", "moveFrom", "Fallback", "instrText", "sdtPr"}
"""Settings, what a tracked change removed, and the second copy of a text box."""
TICKS = {"F0FE": "☒", "F0FD": "☒", "F078": "☒", "F0FC": "✓", "F0A8": "☐", "F06F": "☐", "F071": "☐"}
"""In the font Wingdings."""
SCRIPTS = {"superscript": RAISED, "subscript": LOWERED}


class WordFile:
    def __init__(self, data: bytes) -> None:
        if data.startswith(OLD_OFFICE):
            raise ConfigError("is locked with a password, or is an old .doc file")
        if not zipfile.is_zipfile(io.BytesIO(data)):
            raise ConfigError("is empty or damaged, or is no Word file")
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        if not self._named(r"word/document\d*\.xml"):
            raise ConfigError("is a zip archive, and no Word file")
        self._numbering = Numbering(self._part("word/numbering.xml"), self._part("word/styles.xml"))
        self._notes: defaultdict[str, list[str]] = defaultdict(list)

    def text(self) -> str:
        headers, footers = (self._named(rf"word/{kind}\d*\.xml") for kind in ("header", "footer"))
        [body, *_] = self._named(r"word/document\d*\.xml")
        parts = ["".join(self._text_of(self._part(name))) for name in (*headers, body)]
        for kind in ("footnote", "endnote"):
            notes = {attribute(x, "id"): x for x in children(self._part(f"word/{kind}s.xml"), kind)}
            parts += [
                f"[{_label(kind, number)}] {''.join(self._text_of(notes[key])).strip()}"
                for number, key in enumerate(self._notes[kind], 1)
                if key in notes
            ]
        parts += ["".join(self._text_of(self._part(name))) for name in footers]
        return "\n\n".join(dict.fromkeys(filter(None, (part.strip("\n ") for part in parts))))

    def pictures(self) -> Iterator[tuple[str, bytes]]:
        return (
            (name.rpartition("/")[2], self._archive.read(name))
            for name in self._named("(word/)?media/.+")
            if not name.endswith((".svg", ".wdp"))  # Word keeps a plain copy beside these
        )

    def embedded(self) -> Iterator[tuple[str, bytes]]:
        names = self._named(r"word/(embeddings/.+|(?i:afchunk).*)")
        return ((name.rpartition("/")[2], self._archive.read(name)) for name in names)

    def _named(self, pattern: str) -> list[str]:
        return sorted(name for name in self._archive.namelist() if re.fullmatch(pattern, name))

    def _part(self, name: str) -> Any:
        if name not in self._archive.namelist():
            return None
        etree = library("lxml.etree")
        return etree.fromstring(self._archive.read(name), etree.XMLParser(resolve_entities=False))

    def _text_of(self, element: Any) -> Iterator[str]:
        for each in element:
            match name := name_of(each):
                case "t":
                    yield each.text or ""
                case "r":
                    if child(each, "rPr", "vanish") is None or attribute(
                        child(each, "rPr", "vanish")
                    ) in ("0", "false"):
                        script = SCRIPTS.get(attribute(child(each, "rPr", "vertAlign")), {})
                        yield "".join(self._text_of(each)).translate(script)
                case "p":
                    yield self._numbering.label(each) + "".join(self._text_of(each)) + "\n"
                case "tc":
                    span = attribute(child(each, "tcPr", "gridSpan"))
                    text = "".join(self._text_of(each)).strip()
                    if child(each, "tbl") is None:
                        text = re.sub(r"\s*[\t\n]\s*", " ", text)
                    yield text + "\t" * min(int(span or 1), MOST_SPANNED)
                case "tr":
                    skipped = min(
                        int(attribute(child(each, "trPr", "gridBefore")) or 0), MOST_SPANNED
                    )
                    yield "\t" * skipped + "".join(self._text_of(each)).rstrip("\t") + "\n"
                case "txbxContent":
                    yield "\n" + "".join(self._text_of(each))
                case "footnoteReference" | "endnoteReference":
                    (notes := self._notes[kind := name.removesuffix("Reference")]).append(
                        attribute(each, "id")
                    )
                    yield f"[{_label(kind, len(notes))}]"
                case "checkBox":
                    states = [
                        x for key in ("checked", "default") if (x := child(each, key)) is not None
                    ]
                    yield "☒" if states and attribute(states[0]) not in ("0", "false") else "☐"
                case "ddList":
                    chosen = attribute(child(each, "result")) or attribute(child(each, "default"))
                    entries = [*children(each, "listEntry")][int(chosen or 0) :]
                    yield attribute(entries[0]) if entries else ""
                case "sym":
                    yield TICKS.get(attribute(each, "char").upper(), "")
                case _ if name not in UNSEEN:
                    yield from self._text_of(each)
                    yield MARKS.get(name, "")


def _label(kind: str, number: int) -> str:
    return f"{'note' if kind == 'footnote' else 'endnote'} {number}"
