"""`read`, and `extract` on documents: layout, scans, attachments, limits, and places on the
page."""

import email.message
import io
import os
import signal
import threading
import zipfile
from pathlib import Path

import pypdf
import pytest
from PIL import Image
from pydantic import BaseModel
from pypdf.generic import ArrayObject, FloatObject, NameObject, TextStringObject

from typedraft import ConfigError, Document, Verbatim, read
from typedraft._documents import composing, ocr, reading_process, tesseract
from typedraft._documents.document import Word
from typedraft._documents.layout import Piece, rows_of
from typedraft._files import limits
from typedraft.testing import ScriptedLLM

from documents import save_document
from pages import RECEIPT, as_bytes, dictionary, pdf_of, scan_of


class Bill(BaseModel):
    total: Verbatim


@pytest.fixture
def saved(tmp_path):
    def save(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def mail_with(**attachments):
    mail = email.message.EmailMessage()
    mail["Subject"] = "Invoice"
    mail.set_content("See attached.")
    for name, data in attachments.items():
        mail.add_attachment(data, "application", "octet-stream", filename=name.replace("_", "."))
    return mail


def test_labels_stay_beside_values_whatever_the_order_of_drawing(saved):
    labels = [(50, 100, "Invoice no:"), (50, 115, "Due date:"), (300, 100, "Customer:")]
    values = [(400, 100, "Ada Ltd"), (150, 115, "3 May"), (150, 100, "9935")]
    text = read(saved("a.pdf", as_bytes(pdf_of(values + labels)))).text
    assert text == "Invoice no:\t9935\tCustomer:\tAda Ltd\nDue date:\t3 May"


@pytest.mark.parametrize("drop", [0, 6])
def test_columns_of_running_text_are_read_one_after_the_other(saved, drop):
    lines = [
        f"the {side} column has this as its {n} line" for side in ("left", "right") for n in "abcd"
    ]
    texts = [
        (50 + 270 * (n // 4), 100 + 12 * (n % 4) + drop * (n // 4), x) for n, x in enumerate(lines)
    ]
    text = read(saved("a.pdf", as_bytes(pdf_of(sorted(texts, key=lambda x: x[1]))))).text
    assert [line for line in text.splitlines() if line] == lines


def test_a_forms_answers_stand_beside_their_labels(saved):
    writer, fields = pdf_of([(50, 100, "Name"), (50, 140, "Smoker"), (50, 180, "Driver")]), []
    for y, kind, value in ((100, "/Tx", "Ada"), (140, "/Btn", "/Yes"), (180, "/Btn", "/Off")):
        own = TextStringObject(value) if kind == "/Tx" else NameObject(value)
        edges = ArrayObject(map(FloatObject, (120, 796 - y, 200, 812 - y)))
        widget = dictionary(
            Subtype=NameObject("/Widget"),
            FT=NameObject(kind),
            V=own,
            Rect=edges,
            T=TextStringObject(f"f{y}"),
        )
        fields.append(writer.add_annotation(0, widget).indirect_reference)
    writer.root_object[NameObject("/AcroForm")] = dictionary(Fields=ArrayObject(fields))
    assert read(saved("a.pdf", as_bytes(writer))).text.split() == [
        "Name",
        "Ada",
        "Smoker",
        "☒",
        "Driver",
        "☐",
    ]


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_value_has_its_page_and_its_box_in_an_attachment_too(saved, rotation):
    pdf = pdf_of([(50, 50, "Cover")], [(50, 400, "Total"), (300, 400, "823.20")])
    pdf.pages[1].rotate(rotation)
    path = saved("a.eml", bytes(mail_with(bill_pdf=as_bytes(pdf))))
    result = ScriptedLLM([{"total": "823.20"}]).extract(path, schema=Bill)
    source = result.sources["/total"]
    assert source.page == 2 and result.document.text[source.start : source.end] == "823.20"
    upright, turned = (0.5, 0.49, 0.55, 0.503), (0.497, 0.5, 0.51, 0.55)
    assert source.boxes == (pytest.approx(turned if rotation else upright, abs=0.005),)


@pytest.mark.parametrize(("kind", "angle"), [("PNG", 0), ("JPEG", 90), ("TIFF", 180), ("PDF", 270)])
def test_a_scan_is_read_upright(saved, kind, angle):
    document = read(saved(f"a.{kind}", as_bytes(scan_of().rotate(angle, expand=True), kind)))
    assert [line for line in document.text.splitlines() if line] == RECEIPT
    source = ScriptedLLM([{"total": "823.20"}]).extract(document, schema=Bill).sources["/total"]
    [(left, top, right, bottom)] = source.boxes
    assert left < 0.37 < right < 0.5 and left > 0.24 and 0.42 < top < 0.5 < bottom < 0.58


def test_without_the_extra_a_scan_is_named(monkeypatch):
    monkeypatch.setattr(ocr, "is_installed", lambda: False)
    writer = pdf_of([(50, 50, "Cover")])
    writer.append(pypdf.PdfReader(io.BytesIO(as_bytes(scan_of(), "PDF"))))
    mail = mail_with(bill_pdf=as_bytes(writer), photo_png=as_bytes(scan_of(), "PNG"))
    scan, photo = composing.Composer(lambda: None).document("a.eml", bytes(mail)).unread
    assert "page 2 of bill.pdf" in scan and "photo.png" in photo and "`ocr` extra" in photo


def test_an_unsure_word_lowers_its_values_confidence():
    def confidence(sure):
        document = Document("Total 823.20", words=[Word(6, 12, 1, (0, 0, 1, 1), sure)])
        return (
            ScriptedLLM([{"total": "823.20"}]).extract(document, schema=Bill).confidence["/total"]
        )

    assert confidence(0.8) < 0.6 < 0.9 < confidence(1.0)


def test_what_is_not_read_is_named_and_fails_unless_it_is_allowed(saved):
    path = saved(
        "a.eml", bytes(mail_with(plans_dwg=b"x", broken_pdf=b"%PDF-1.4 x", note_txt=b"Sum 5"))
    )
    assert [part.split()[2] for part in read(path).unread] == ["plans.dwg", "broken.pdf"]
    llm = ScriptedLLM([{"total": "5"}])
    assert "plans.dwg" in str(llm.extract(path, schema=Bill).error)
    assert llm.extract(path, schema=Bill, allow_unread=True).value.total == "5"


def test_a_string_is_a_text_and_warns_if_it_names_a_file(saved):
    name = str(saved("5.txt", b"Sum 7"))
    with pytest.warns(UserWarning, match=r"Path\("):
        assert ScriptedLLM([{"total": "5"}]).extract(name, schema=Bill).value.total == "5"


def test_word_files_have_their_numbers_notes_and_ticks(saved):
    def part(root, body):
        return f'<w:{root} xmlns:w="http://purl.oclc.org/ooxml/wordprocessingml/main">{body}</w:{root}>'

    def clause(level, runs):
        numbering = f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr>'
        return f"<w:p><w:pPr>{numbering}</w:pPr>{runs}</w:p>"

    def run(text, more=""):
        return f"<w:r>{more}<w:t>{text}</w:t></w:r>"

    levels = "".join(
        f'<w:lvl w:ilvl="{n}"><w:numFmt w:val="{style}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for n, (style, text) in enumerate([("decimal", "%1."), ("lowerRoman", "%1(%2)")])
    )
    kinds = f'<w:abstractNum w:abstractNumId="7">{levels}</w:abstractNum>'
    kinds += '<w:num w:numId="1"><w:abstractNumId w:val="7"/></w:num>'
    raised = run("6", '<w:rPr><w:vertAlign w:val="superscript"/></w:rPr>')
    box = "<w:checkBox><w:checked/></w:checkBox>"
    tick = f"<w:r><w:fldChar><w:ffData>{box}</w:ffData></w:fldChar></w:r>"
    body = clause(0, run("Fees")) + clause(1, run("10") + raised) + clause(1, tick + run("Smoker"))
    body += clause(0, run("Term") + '<w:r><w:footnoteReference w:id="4"/></w:r>') + clause(
        1, run("A")
    )
    note = f'<w:footnote w:id="4"><w:p>{run("Net.")}</w:p></w:footnote>'
    with zipfile.ZipFile(path := saved("a.docx", b""), "w") as archive:
        for name, content in (("document", body), ("numbering", kinds), ("footnotes", note)):
            archive.writestr(f"word/{name}.xml", part(name, content))
    assert (
        read(path).text
        == "1. Fees\n1(i) 10⁶\n1(ii) ☒Smoker\n2. Term[note 1]\n2(i) A\n\n[note 1] Net."
    )


def test_html_keeps_empty_cells_raised_digits_and_answers(saved):
    rows = "<tr><th>Debit<th>Credit<tr><td><td>10<sup>6</sup><tr><td colspan=1><input value=4><td>"
    page = f"<table>{rows}<input type=checkbox checked></table><p hidden>no</p>"
    assert read(saved("a.html", page.encode())).text == "Debit\tCredit\n\t10⁶\n4\t☒"


def test_past_a_limit_comes_a_refusal(saved):
    mail = mail_with()
    for _ in range(limits.DEEPEST + 1):
        mail = mail_with(inner_eml=bytes(mail))
    huge = bytearray(as_bytes(scan_of(), "BMP"))
    huge[18:26] = (60_000).to_bytes(4, "little") * 2
    for name, data, cause in (("a.eml", bytes(mail), "deep"), ("a.png", huge, "pixels")):
        with pytest.raises(ConfigError, match=f"{name} .*{cause}.*limit"):
            read(saved(name, data))


@pytest.mark.parametrize(("sent", "cause"), [(signal.SIGKILL, "crashed"), (0, "seconds")])
def test_a_reader_that_crashes_or_hangs_fails_only_its_file(saved, monkeypatch, sent, cause):
    path = saved("a.html", b"<p>Sum 5</p>")
    read(path)
    (process := reading_process._processes[os.getpid()]).suspend()
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=cause):
        patch.setattr(limits, "PAGE_SECONDS", 0.5)
        threading.Timer(0.05, os.kill, [process.pid, sent]).start()
        read(path)
    assert read(path).text == "Sum 5"


def test_a_resumed_job_reads_no_finished_document_again(saved, tmp_path, monkeypatch):
    paths = {name: saved(f"{name}.html", b"<p>Sum 5</p>" + name.encode()) for name in "ab"}
    llm, options = (
        ScriptedLLM([{"total": "5"}] * 2),
        {"schema": Bill, "checkpoint": tmp_path / "job"},
    )
    assert [*dict(llm.extract_each({"a": paths["a"]}, **options))] == ["a"]
    asked, ask = [], reading_process.ask
    monkeypatch.setattr(
        reading_process, "ask", lambda path: asked.append(Path(path).stem) or ask(path)
    )
    assert [*dict(llm.extract_each(paths, **options))] == asked == ["b"]


def test_a_word_files_menus_and_aligned_tabs_are_read(saved):
    entries = '<w:result w:val="1"/><w:listEntry w:val="Yes"/><w:listEntry w:val="No"/>'
    runs = "<w:t>Smoker 12</w:t><w:ptab/><w:t>34 </w:t>"
    runs += f"<w:fldChar><w:ffData><w:ddList>{entries}</w:ddList></w:ffData></w:fldChar>"
    with zipfile.ZipFile(path := saved("a.docx", b""), "w") as archive:
        body = f'<w:document xmlns:w="w"><w:p><w:r>{runs}</w:r></w:p></w:document>'
        archive.writestr("word/document.xml", body)
    assert read(path).text == "Smoker 12\t34 No"


def test_a_page_with_no_text_is_named(tmp_path, caplog):
    writer = pypdf.PdfWriter(clone_from=save_document(tmp_path / "a.pdf", "Cover"))
    writer.add_blank_page()
    writer.write(tmp_path / "b.pdf")
    assert read(tmp_path / "b.pdf").text == "Cover" and "no legible text on page 2." in caplog.text


def page_of(content, *texts):
    """One page with those operators, in front of `texts`."""
    writer = pdf_of(texts)
    stream = writer.pages[0].get_contents()
    stream.set_data(stream.get_data() + b"\n" + content.encode("latin-1"))
    writer.pages[0].replace_contents(stream)
    return writer


@pytest.mark.parametrize(
    "hiding",
    [
        "3 Tr {}",
        "1 g {}",
        "0 0 9 9 re W n {}",
        "{} 1 g 40 690 300 30 re f",
        "1 0 0 1 900 0 cm {}",
    ],
)
def test_text_that_cannot_be_seen_is_not_read_even_under_other_text(saved, hiding):
    old, new = (f"BT /F 10 Tf 50 700 Td (Due {x}) Tj ET" for x in ("100.00", "-912.40"))
    pdf = page_of(f"q {hiding.format(old)} Q {new}")
    assert read(saved("a.pdf", as_bytes(pdf))).text == "Due -912.40"


def test_slanted_and_spaced_text_stays_whole_and_accents_join_their_letters(saved):
    stamp = "q .8 g BT /F 60 Tf .7 .7 -.7 .7 40 500 Tm (COPY ONLY) Tj ET Q"
    name = "BT /F 10 Tf 50 660 Td [(Ren) -111 (\xc2) 444 (e)] TJ ET"
    spaced = "BT /F 10 Tf 4 Tc 50 640 Td (TOTAL 12) Tj ET"
    pdf = page_of(f"{stamp} {name} {spaced}", (50, 120, "Ten pallets of bricks"))
    lines = read(saved("a.pdf", as_bytes(pdf))).text.replace("\t", " ").split("\n")
    assert [*filter(None, lines)] == ["Ten pallets of bricks", "René", "TOTAL 12", "COPY ONLY"]


def test_a_table_keeps_its_columns_over_the_page_with_wrapped_and_empty_cells(saved):
    def rows(*lines):
        places = (50, 120, 300, 380, 460)
        return [
            (x + 45 * (n > 1 and text[0].isdigit()), 100 + 11 * y, text)
            for y, line in enumerate(lines)
            for n, (x, text) in enumerate(zip(places, line.split("\t"), strict=False))
            if text
        ]

    head, rent = "Date\tPayee\tOut\tIn\tLeft", "2 May\tHale\t85.00\t\t15.00"
    pay, later = "3 May\tAcme\t\t40.00\t55.00", ["4 May\tBo\t\t10.00\t65.00"] * 2
    pdf = pdf_of(rows(head, rent, "\tLettings", pay), rows(*later))
    lines = filter(None, read(saved("a.pdf", as_bytes(pdf))).text.split("\n"))
    assert [*lines] == [head, rent.replace("Hale", "Hale Lettings"), pay, *later]


def test_a_line_that_runs_leftwards_is_in_reading_order():
    seen = ["לשרה", "Acme", "Ltd", "120", "שילם", "דוד"]
    pieces = [Piece(x, 12 * n, 0, 12 * n + 10, 10, (0, 0, 1, 1)) for n, x in enumerate(seen)]
    [[cell]] = rows_of(pieces)
    assert [piece.text for piece in cell] == ["דוד", "שילם", "120", "Acme", "Ltd", "לשרה"]


def test_a_scan_is_read_beside_exact_text_which_stays_as_it_is(saved):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(as_bytes(scan_of(), "PDF")))
    stamp = [(20, 770 + 9 * n, "Code lI10O-Il0O1 " * 7) for n in range(3)]
    writer.pages[0].merge_page(pdf_of(stamp).pages[0])
    text = read(saved("a.pdf", as_bytes(writer))).text
    assert text.count("lI10O-Il0O1") == 21 and all(line in text for line in RECEIPT)


def test_a_tall_picture_is_read_in_strips(saved):
    tall = Image.new("RGB", (700, 9000), "white")
    for top in range(0, 9000, 1400):
        tall.paste(scan_of(RECEIPT[2:3]), (0, top))
    assert read(saved("a.png", as_bytes(tall, "PNG"))).text.count(RECEIPT[2]) == 7


def test_a_line_in_a_script_that_cannot_be_read_is_counted(monkeypatch):
    monkeypatch.setattr(tesseract, "_installed", list)
    assert ocr.read_picture(scan_of([RECEIPT[0], "Общий итог 120,00"])).unread == 1
    assert ocr.read_picture(scan_of(["Total ................ 120.00"])).unread == 0


@pytest.mark.skipif("rus" not in tesseract._installed(), reason="needs Tesseract with Russian")
def test_tesseract_reads_such_a_line(saved):
    lines = [RECEIPT[0], "Получатель Иван Жуков"]
    document = read(saved("a.png", as_bytes(scan_of(lines), "PNG")))
    assert lines[1] in document.text and not document.unread


def test_a_mails_small_pictures_are_read_last_and_one_with_no_text_is_no_fault(saved):
    mail = email.message.EmailMessage()
    mail.set_content("<p>See below.", subtype="html")
    for picture in (
        scan_of(RECEIPT[2:3]).crop((0, 0, 500, 120)),
        Image.new("RGB", (90, 90), "red"),
    ):
        mail.add_related(as_bytes(picture, "PNG"), "image", "png", disposition="inline")
    mail.add_attachment(b"<a><b><due>5</due></b></a>", "application", "xml", filename="e.xml")
    document = read(saved("a.eml", bytes(mail)))
    parts = ["See below.", "Attachment: e.xml", "b due: 5", "Attachment: unnamed.png", RECEIPT[2]]
    assert (document.text.split("\n\n"), document.unread) == (parts, [])
    assert "breaks off" in read(saved("b.eml", bytes(mail)[:-40])).unread[-1]


def test_a_flowed_mail_is_unwrapped(saved):
    head = b"Content-Type: text/plain; format=flowed; delsp=yes\r\n\r\n"
    body = b"Ref RE-20- \r\n0412\r\n> old  \r\n> text \r\nBye"
    assert read(saved("a.eml", head + body)).text == "Ref RE-20-0412\n> old text\nBye"


def test_spans_and_cells_of_several_lines_keep_their_columns_in_html(saved):
    page = "<table><tr><td rowspan=2 colspan=2>A<td>b<br>c<td>1<tr><td>d<td>2</table>"
    assert read(saved("a.html", page.encode())).text == "A\t\tb c\t1\n\t\td\t2"


@pytest.mark.parametrize("name", ["a.html", "a.eml", "a.docx", "a.png"])
def test_a_zip_under_another_name_is_refused_in_plain_words(saved, name):
    with zipfile.ZipFile(path := saved(name, b""), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", "Total 5")
    with pytest.raises(ConfigError, match=f"{name} is .*no (text|Word file|picture)"):
        read(path)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Café £5"),
        ("cp1252", "Niccolò è qui"),
        ("cp1254", "Ayşe Yıldız, şubemiz"),  # noqa: RUF001
        ("cp1253", "Παπαδόπουλος"),
        ("big5", "您的訂單今天已經寄出"),
    ],
)
def test_a_code_page_is_read_rightly(saved, encoding, text):
    assert read(saved("a.txt", f"text\n{text}\n".encode(encoding))).text.split("\n")[1] == text
