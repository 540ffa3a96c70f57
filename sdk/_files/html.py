"""The text of a web page."""

import re

from typedraft._files.limits import library


def html_text(markup: str | bytes) -> str:
    """A table's cells have tabs between them."""
    text = library("bs4").UnicodeDammit(markup, is_html=True).unicode_markup
    text = re.sub(r"(?i)<table\b", r"<br>\g<0>", text)  # or it would be glued to a word before it
    styles = library("inscriptis.css_profiles").STRICT_CSS_PROFILE
    styles = styles | dict.fromkeys(("template", "noscript"), styles["script"])
    config = library("inscriptis.model.config").ParserConfig(styles, table_cell_separator="\t")
    lines = library("inscriptis").get_text(text, config).split("\n")
    return "\n".join(
        re.sub(" *\t *", "\t", line).strip(" ").rstrip() for line in lines if line.strip()
    )
