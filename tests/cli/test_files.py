"""`extract`, `eval` and `learn` on workbooks and folders, and their outputs for people."""

import csv
import datetime
import io
import json
import re
import shutil
import sys
import tracemalloc
import zipfile
from decimal import Decimal
from pathlib import Path

import docx
import openpyxl
import pypdf
import pytest
from bs4 import BeautifulSoup
from pydantic import BaseModel

from typedraft import ConfigError, Verbatim
from typedraft._files import limits
from typedraft._jobs.inputs import Input
from typedraft._tables import workbook
from typedraft.cli.main import main
from typedraft.testing import ScriptedLLM

from commands import SCHEMA, capitalised, lines
from documents import DAY, save_document, save_workbook


class Bill(BaseModel):
    payer: Verbatim
    due: datetime.date
    total: Decimal
    count: int


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (7, "00000", "00007"),
        (0.1 + 0.2, "General", "0.3"),
        (1234.5, '#,##0.00 "kr"', "1,234.50 kr"),
        (-2.675, "[$\u20ac-407]0.00;[Red]([$\u20ac-407]0.00)", "(\u20ac2.68)"),
        (0.256, "0.0%", "25.6%"),
        (5551234, "000-0000", "555-1234"),
        (12345678901, "General", "12345678901"),
        (True, None, "TRUE"),
        (950, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "950"),
        (-5, "0;[Red]0", "-5"),
        (-5, "0;;0", "-5"),
        (1234.56, r"#\ ##0.00", "1234.56"),
        (12, r"##\,##\,##0", "12"),
        (12, "[DBNum1]0", "12"),
        (DAY.date(), 31, "2031-02-03"),
        (DAY.date(), '[$-411]ggge"年"m"月"d"日"', "2031-02-03"),
        (DAY.date(), "[$-1070000]d/m/yyyy", "2031-02-03"),
        (DAY.date(), 'yyyy"年"m"月"d"日"', "2031年2月3日"),
        (DAY, "d/m/yy h:mm A/P", "2031-02-03 16:05:00"),
        (DAY, "dd/mm/yyyy hh:mm", "03/02/2031 16:05"),
        (DAY, "d mmm yy, h:mm AM/PM", "3 Feb 31, 4:05 PM"),
        (DAY, 14, "2031-02-03"),
        (1.5, "[h]:mm", "36:00"),
        ("a\r\nb_x0041_", None, "a\r\nb_x0041_"),
    ],
)
def test_a_cell_reads_as_its_user_sees_it(tmp_path, value, form, text):
    rows = [["Report"], [], ["id", "Text"], [1, (value, form)]]
    path = save_workbook(tmp_path / "in.xlsx", Notes=[["x"]], Data=rows)
    assert [each.text for each in Input([path], ["text"], sheet="data").records()] == [text]


def test_one_table_in_any_format_gives_one_result(run, monkeypatch):
    rows = [["id", "subject", "body"], ["007", "Hi", "Ada, and Bob"], ["8", "", " Cy\n3.5"]]
    with open("in.csv", "w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
    Path("in.json").write_text(
        json.dumps([dict(zip(rows[0], r, strict=True)) for r in rows[1:]], indent=1)
    )
    save_workbook("in.xlsx", Sheet=[rows[0], [(7, "000"), *rows[1][1:]], [8, *rows[2][1:]]])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("in.csv").read_bytes())))
    for name in ("in.csv", "in.json", "in.xlsx", "-"):
        run(
            "extract",
            name,
            "--column",
            "subject",
            "--column",
            "body",
            "--key",
            "id",
            f"--out=o{name}.jsonl",
        )
        assert lines(f"o{name}.jsonl") == lines("oin.csv.jsonl")
    assert run.llm.requests[0][-1]["content"] == "subject: Hi\n\nbody: Ada, and Bob"
    assert [(row["key"], row["value"]["words"]) for row in lines("o-.jsonl")] == [
        ("007", ["Hi", "Ada", "Bob"]),
        ("8", ["Cy"]),
    ]


def test_sources_are_offsets_into_the_cell_as_it_is(run):
    Path("in.jsonl").write_text(json.dumps({"text": (text := "  a\r\nb\r\n Ada ")}))
    run("extract", "in.jsonl", "--column", "text", "--out", "o.jsonl")
    assert lines("o.jsonl")[0]["sources"] == {"/words/0": {"start": text.index("A"), "end": 12}}


def test_a_workbooks_text_is_not_held_in_memory(tmp_path):
    rows = [["text"], *([f"{number} " * 3000] for number in range(1000))]
    path = save_workbook(tmp_path / "in.xlsx", Sheet=rows)
    tracemalloc.start()
    size = sum(len(record.text) for record in Input([path], ["text"]).records())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size > 11_000_000 and peak < size / 4


def test_a_workbook_that_cannot_be_read_names_the_cause(run, monkeypatch):
    save_workbook("in.xlsx", One=[["text"], ["a" * 30_000]], Two=[["x"]])
    Path("locked.xlsx").write_bytes(limits.OLD_OFFICE + bytes(99))
    flags = ("--column", "text", "--out", "o.csv")
    assert "Its sheets: One, Two" in run("extract", "in.xlsx", "--sheet", "Three", *flags)
    assert "'Two', has no column 'text'" in run("extract", "in.xlsx", "--sheet", "Two", *flags)
    assert "password" in run("extract", "locked.xlsx", *flags)
    monkeypatch.setattr(workbook, "WORKBOOK_BYTES", (20_000, 20_000))
    assert "unpacks to" in run("extract", "in.xlsx", *flags)


def test_a_folder_of_documents(run):
    good = ["a.txt", "b.MD", "c.html", "sub/d.eml", "sub/e.docx", "z.pdf"]
    for name in [*good, ".hidden/x.txt", "~$open.docx", "picture.png"]:
        save_document(Path("in", name), "by Zo\u00eb")
    Path("in/cut.docx").write_bytes(Path("in/sub/e.docx").read_bytes()[:999])
    save_document(Path("in/scan.pdf"), "")
    writer = pypdf.PdfWriter("in/z.pdf")
    writer.encrypt("secret", algorithm="AES-256")
    writer.write("in/locked.pdf")
    with zipfile.ZipFile("in/large.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b"")
        archive.infolist()[0].file_size = 3 * 10**9
    report = run("extract", "in", "--out", "o.jsonl")
    assert (report["done"], report["failed_by_cause"]) == (6, {"UnreadableFile": 5})
    rows = {row["key"]: row for row in lines("o.jsonl")}
    assert [*rows] == sorted(rows) and all(
        rows[key]["value"] == {"words": ["Zo\u00eb"]} for key in good
    )
    causes = {
        "cut.docx": "damaged",
        "scan.pdf": "no text",
        "locked.pdf": "password",
        "large.docx": "limit",
        "picture.png": "damaged",
    }
    for key, cause in causes.items():
        assert cause in rows[key]["error"]
    shutil.copy("in/z.pdf", "in/scan.pdf")
    assert run("extract", "in", "--out", "o.jsonl")["done"] == 7 and len(run.llm.requests) == 1
    run("extract", "in/**/*.[ed]*", "--out", "glob.jsonl")
    assert [row["key"] for row in lines("glob.jsonl")][-2:] == ["sub/d.eml", "sub/e.docx"]


def test_tables_and_headers_of_documents_are_read(tmp_path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Acme Ltd"
    document.add_paragraph("Due\tnow")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Pens", "4"), strict=True):
        cell.text = text
    document.save(tmp_path / "a.docx")
    page = "<h1>Acme Ltd</h1>Due\n <span>n</span>ow<template>x</template>"
    page += "<table><tr><td>Pens<td>4</table>"
    (tmp_path / "b.html").write_text(page)
    assert [each.text for each in Input([tmp_path]).records()] == [
        "Acme Ltd\n\nDue\tnow\nPens\t4",
        "Acme Ltd\nDue now\nPens\t4",
    ]


def test_a_workbook_for_a_person(run, monkeypatch):
    from typedraft._calls import parsing

    save_workbook("in.xlsx", S=[["key", "text", "on"], ["=A1", "=Ada()\x07", (DAY, "d/m/yyyy")]])
    monkeypatch.setattr(parsing, "confidence_of", lambda *_, **__: {"/due": 0.4})
    reply = {"payer": "=Ada", "due": "2031-02-03", "total": "12.50", "count": 10**17}
    command = ["extract", "in.xlsx", "--column", "text", "--out", "o.xlsx"]
    assert run(*command, reply=reply, schema="test_files:Bill")["unsure"] == 1
    book = openpyxl.load_workbook("o.xlsx")
    cells = {title.value: cell for title, cell in zip(*book.active.rows, strict=True)}
    assert [*cells][:5] == ["key", "value", "error", "confidence", "value.payer"]
    wanted = {
        "value.payer": "=Ada",
        "value.due": datetime.datetime(2031, 2, 3),
        "value.total": 12.5,
    }
    wanted |= {
        "value.count": str(10**17),
        "input.key": "=A1",
        "on": DAY,
        "lowest_confidence": pytest.approx(0.3, abs=0.1),
    }
    assert {name: cells[name].value for name in wanted} == wanted
    assert all(cell.data_type != "f" for cell in cells.values())
    assert [name for name, c in cells.items() if c.fill.fill_type] == [
        "value.due",
        "value.total",
        "value.count",
        "lowest_confidence",
    ]
    run(*command, schema="test_files:Bill")
    assert not Path("o.edited-1.xlsx").exists()
    book.save("o.xlsx")
    run(*command, schema="test_files:Bill")
    assert Path("o.edited-1.xlsx").exists()


def test_only_failed_rows_are_retried_and_they_may_have_more_room(run):
    Path("in.csv").write_text("text,note\nAda,=1\nBob and Cy and Di,\nEve,\n")
    command = ["extract", "in.csv", "--column", "text", "--out", "o.csv", "--max-tokens"]
    report = run(*command, 20)
    assert (
        report["failed_by_cause"] == {"TruncatedError": 1} and "--retry-failed" in report["next"][0]
    )
    assert "add --retry-failed" in run(*command, 99)
    assert run(*command, 99, "--retry-failed")["failed"] == 0 and len(run.llm.requests) == 1
    assert run(*command, 99)["done_before"] == 3 and not [*Path().glob("*edited*")]
    with open("o.csv", encoding="utf-8-sig", newline="") as file:
        rows = [(r["readable.words"], r["text"], r["note"]) for r in csv.DictReader(file)]
    assert rows[:2] == [("Ada", "Ada", "'=1"), ("Bob; Cy; Di", "Bob and Cy and Di", "")]


def test_a_job_of_version_1_goes_on_as_it_began(run):
    Path("in.jsonl").write_text(
        "".join(f'{{"k": "{k}", "t": " {t}\\r\\n"}}\n' for k, t in ("a1", "b2", "c3"))
    )
    first = ScriptedLLM([1, ConfigError("busy")])
    list(
        first.map(
            [("a", "1"), ("b", "2")], schema={"type": "integer"}, checkpoint="o.csv.checkpoint"
        )
    )
    command = [
        "extract",
        "in.jsonl",
        "--column",
        "t",
        "--key",
        "k",
        "--out",
        "o.csv",
        "--retry-failed",
    ]
    options = {
        "reply": lambda messages: int(messages[-1]["content"]),
        "schema": '{"type": "integer"}',
    }
    assert "differs in its sampling" in run(*command, "--max-tokens", 9, **options)
    assert run(*command, **options)["done"] == 3 and run.llm.requests[0] == first.requests[1]
    assert Path("o.csv").read_text("utf-8-sig").splitlines()[0] == "key,value,error,confidence"
    assert lines("o.csv.checkpoint")[0]["version"] == 1


def test_a_job_of_version_2_resumes(run):
    shutil.copy(
        Path(__file__).parents[1] / "released/data/checkpoint_v2.jsonl", "o.jsonl.checkpoint"
    )
    Path("in.csv").write_text("text\nAda\nBob\n")
    report = run("extract", "in.csv", "--column", "text", "--out", "o.jsonl", "--system", "Names.")
    assert (report["done_before"], report["done"]) == (1, 2)


def test_the_review_page_keeps_text_as_text(run):
    text = '<script src="//x">Ada</script> & <img src=x onerror=Bob>'
    Path("in.jsonl").write_text(json.dumps({"k": "<b>", "text": text}))
    run(
        "extract",
        "in.jsonl",
        "--column",
        "text",
        "--key",
        "k",
        "--out",
        "o.jsonl",
        "--html",
        "o.html",
    )
    result = ScriptedLLM([capitalised]).extract(text, schema=SCHEMA)
    for markup in (Path("o.html").read_text(), result._repr_html_()):
        page = BeautifulSoup(markup, "html.parser")
        assert page.select_one("div[dir]").text == text and not page(["img", "b"])
        assert not any(script.get("src") or "Ada" in script.text for script in page("script"))
        assert [mark.text for mark in page("mark")] == ["Ada", "Bob"]
    Path("mine.html").write_text("<p>A document")
    with pytest.raises(SystemExit):
        run("extract", "mine.html", "--out", "b.jsonl", "--html", "mine.html")


LABELS = [("Ada met Bob", ["Ada", "Bob"]), ("Then cy left", ["cy"]), ("nobody", [])]


def test_eval_scores_labels_from_any_file(run, capsys):
    Path("a.jsonl").write_text(
        "\n".join(json.dumps({"text": t, "value": {"words": w}}) for t, w in LABELS)
    )
    save_workbook(
        "a.xlsx", S=[["Text", "value.words"], *([t, "; ".join(w) or "[]"] for t, w in LABELS)]
    )
    for number, (text, words) in enumerate(LABELS):
        save_document(Path(f"a/{number}.docx"), text).with_suffix(".json").write_text(
            json.dumps({"words": words})
        )
    for name in ("a.jsonl", "a.xlsx", "a"):
        report = run("eval", name, "--html", "o.html")
        assert report["fields"] == [
            {"field": "words", "precision": 0.667, "recall": 0.667, "f1": 0.667}
            | {"right": 2, "given": 3, "wanted": 3}
        ]
        assert [(m["given"], m["wanted"]) for m in report["worst_mistakes"]] == [("Then", ["cy"])]
        assert report["unchecked"][0]["rows_right"] == 0.667
    assert BeautifulSoup(Path("o.html").read_text(), "html.parser").mark.text == "Then"
    run.llm = ScriptedLLM([capitalised] * 3)
    assert main(["eval", "a.jsonl", "--examples", "a.xlsx", "--schema", SCHEMA]) == 0
    out, err = capsys.readouterr()
    assert re.search(r"words +0.667", out) and "scores are too high" in err


def test_bad_labels_are_all_named_before_a_model_loads(run):
    rows = [("Ada", ["Bob"]), ("Ada", ["Ada"]), ("Ada", 3), ("", [])]
    Path("a.jsonl").write_text(
        "\n".join(json.dumps({"text": t, "value": {"words": w}}) for t, w in rows)
    )
    message = run("learn", "a.jsonl", "--out", "new", "--model", "no/such")
    assert (
        re.findall(r"line (\d)", message) == ["1", "3", "4"] and "not stand in the text" in message
    )
