"""Small documents of each kind, as their usual writers save them."""

import datetime
from email.message import EmailMessage

import docx
import xlsxwriter
from matplotlib import rc_context
from matplotlib.figure import Figure


def save_document(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix.lower():
        case ".pdf":
            figure = Figure()
            figure.text(0.1, 0.5, text)
            with rc_context({"pdf.fonttype": 42}):
                figure.savefig(path)
        case ".docx":
            document = docx.Document()
            document.add_paragraph(text)
            document.save(path)
        case ".eml":
            message = EmailMessage()
            message.set_content(f"<p>{text}</p>", subtype="html", cte="quoted-printable")
            path.write_bytes(bytes(message))
        case ".html":
            path.write_text(
                f"<meta charset=utf-8><script>x()</script><p>{text}<!-- no -->", "utf-8"
            )
        case _:
            path.write_text(text, "utf-8")
    return path


def save_workbook(path, **sheets):
    """With a table of shared strings, as Excel has. A cell may be (value, number format)."""
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                for column, cell in enumerate(row):
                    value, form = cell if isinstance(cell, tuple) else (cell, None)
                    sheet.write(
                        number, column, value, form and book.add_format({"num_format": form})
                    )
    return path


DAY = datetime.datetime(2031, 2, 3, 16, 5)
