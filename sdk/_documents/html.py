"""The text of a web page as a reader sees it, and the values in XML."""

import re
from pathlib import Path
from typing import Any

from typedraft._files.limits import library

RAISED = str.maketrans("0123456789+-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻")
LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
"""Written level, 10⁶ would read as 106."""
OUR_OPENING = '<!doctype html><meta charset="utf-8"><meta name="generator" content="typedraft">'
MOST_SPANNED = 50
_EMPTY_CELL = "\u2063"


def is_a_page(path: Path) -> bool:
    """Whether it is a static review page, or empty."""
    with path.open("rb") as file:
        return file.read(len(OUR_OPENING)) in (OUR_OPENING.encode(), b"")


def html_text(markup: str | bytes) -> str:
    """A table's cells have tabs between them."""
    page = library("bs4").BeautifulSoup(markup, "lxml")
    for name, table in (("sup", RAISED), ("sub", LOWERED)):
        for text in [text for tag in page.find_all(name) for text in tag.find_all(string=True)]:
            text.replace_with(text.translate(table))
    for tag in page.select(
        "[hidden], template, noscript, input[type=hidden], input[type=password]"
    ):
        tag.extract()
    for field in page.find_all("input"):
        tick = "☒" if field.has_attr("checked") else "☐"
        is_tick = field.get("type", "").lower() in ("checkbox", "radio")
        field.replace_with(f" {tick if is_tick else field.get('value', '')} ")
    for choice in page.find_all("select"):
        chosen = choice.select("option[selected]") or choice.select("option")[:1]
        choice.replace_with(f" {', '.join(option.get_text() for option in chosen)} ")
    for table in page.find_all("table"):
        table.insert_before(page.new_tag("br"))  # or it would be glued to a word before it
        _square(page, table)
    styles = library("inscriptis.css_profiles").STRICT_CSS_PROFILE
    config = library("inscriptis.model.config").ParserConfig(styles, table_cell_separator="\t")
    lines = library("inscriptis").get_text(str(page), config).replace(_EMPTY_CELL, " ").split("\n")
    return "\n".join(
        re.sub(" *\t *", "\t", line).strip(" ").rstrip() for line in lines if line.strip()
    )


def xml_text(data: bytes) -> str:
    """A line for each value, under its name and its parent's. An e-invoice's markup is ten times
    as long."""
    etree = library("lxml.etree")
    lines = []
    for element in etree.fromstring(data, etree.XMLParser(resolve_entities=False)).iter("{*}*"):
        texts = [element.text, *(inner.tail for inner in element)]
        text = re.sub(r"[\w+/=]{1000,}", "[encoded data]", " ".join(filter(None, texts)))
        own = (f"{name}={value}" for name, value in element.items() if "}" not in name)
        if values := " ".join([*text.split(), *own]):
            names = (
                etree.QName(x).localname for x in (element.getparent(), element) if x is not None
            )
            lines.append(f"{' '.join(names)}: {values}")
    return "\n".join(lines)


def _square(page: Any, table: Any) -> None:
    """Puts an empty cell wherever another spans, and a cell of a row of several on one line."""
    spanned: dict[int, int] = {}
    """By column, the first row that is free again."""
    rows = [row for row in table.find_all("tr") if row.find_parent("table") is table]
    for number, row in enumerate(rows):
        cells, column = row.find_all(["td", "th"], recursive=False), 0
        is_record = sum(bool(cell.get_text().strip()) for cell in cells) > 1 and not row.table
        for cell in cells:
            while spanned.get(column, 0) > number:
                cell.insert_before(page.new_tag("td", string=_EMPTY_CELL))
                column += 1
            across, down = (
                max(int(x), 1) if (x := cell.get(name, "").strip()).isdecimal() else 1
                for name in ("colspan", "rowspan")
            )
            for offset in range(min(across, MOST_SPANNED)):
                spanned[column], column = number + down, column + 1
                if offset:
                    cell.insert_after(page.new_tag("td", string=_EMPTY_CELL))
            for block in cell.find_all(["br", "p", "div"]) if is_record else ():
                block.insert_before(" ")
                block.insert_after(" ")
                block.name = "span"
            if not cell.get_text().strip():
                cell.append(_EMPTY_CELL)
