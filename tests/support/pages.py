"""PDFs and pictures with text at known places."""

import io

import matplotlib
import pypdf
from PIL import Image, ImageDraw, ImageFont
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

WIDTH, HEIGHT = 600, 800
RECEIPT = [
    "Harbour Freight Lines",
    "Invoice number 77120",
    "Total due 823.20",
    "Thank you for your order",
]


def dictionary(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def pdf_of(*pages):
    """Each page is a list of (x, y from the top, text), which are drawn in that order."""
    writer = pypdf.PdfWriter()
    names = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica"}
    font = dictionary(**{key: NameObject(value) for key, value in names.items()})
    for texts in pages:
        page, stream = writer.add_blank_page(WIDTH, HEIGHT), DecodedStreamObject()
        lines = (f"BT /F 10 Tf {x} {HEIGHT - y} Td ({text}) Tj ET" for x, y, text in texts)
        stream.set_data("\n".join(lines).encode())
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F=font))
        page.replace_contents(stream)
    return writer


def scan_of(lines=RECEIPT):
    """Line n begins at (40, 40 + 70 n)."""
    picture = Image.new("RGB", (700, 400), "white")
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", 32)
    for number, line in enumerate(lines):
        ImageDraw.Draw(picture).text((40, 40 + 70 * number), line, "black", font)
    return picture


def as_bytes(content, kind=None):
    file = io.BytesIO()
    content.save(file, kind) if kind else content.write(file)
    return file.getvalue()
