"""The text of a web page, as a reader sees it."""

import re

from typedraft._files.limits import library

RAISED_CHARS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻"
RAISED = str.maketrans("0123456789+-", RAISED_CHARS)
LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
"""Written level, 10⁶ would read as 106."""
_EMPTY_CELL = "\u2063"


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
    for table in page.find_all("table"):  # or it would be glued to a word before it
        table.insert_before(page.new_tag("br"))
    for cell in page.find_all(["td", "th"]):
        span = cell.get("colspan", "")
        for _ in range(min(int(span), 50) - 1 if span.isdecimal() else 0):
            cell.insert_after(page.new_tag("td", string=_EMPTY_CELL))
        if not cell.get_text().strip():
            cell.append(_EMPTY_CELL)
    styles = library("inscriptis.css_profiles").STRICT_CSS_PROFILE
    config = library("inscriptis.model.config").ParserConfig(styles, table_cell_separator="\t")
    lines = library("inscriptis").get_text(str(page), config).replace(_EMPTY_CELL, " ").split("\n")
    return "\n".join(
        re.sub(" *\t *", "\t", line).strip(" ").rstrip() for line in lines if line.strip()
    )
