"""Labels as people write them, and outputs that they have corrected."""

import csv
import json
import shutil
import subprocess
from datetime import date
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest
from pydantic import BaseModel

from typedraft import ModelError, Verbatim
from typedraft._jobs.inputs import Input
from typedraft._labels.checking import json_answer
from typedraft._labels.files import read_labels

from documents import save_workbook


class Item(BaseModel):
    name: str
    count: int


class Bill(BaseModel):
    code: Verbatim
    due_date: date | None = None
    total: Decimal | None = None
    paid: bool = False
    tags: list[str] = []
    items: list[Item] = []


TEXT = "=Bill 007 or 15.40;=due soon"
BILL = {
    "code": "007",
    "due_date": "2031-02-03",
    "total": "12.5",
    "paid": True,
    "tags": ["a", "b"],
    "items": [{"name": "Pen, red", "count": 2}],
}


def labels(name, **options):
    labels.notices = []
    source = Input([Path(name)], notify=labels.notices.append)
    return [*read_labels(source, json_answer(Bill), **options).values()]


@pytest.fixture
def extracted(run):
    def extract(out):
        Path("in.json").write_text(json.dumps([{"body": TEXT}, {"body": "fails"}]))
        run(
            *("extract", "in.json", "--column", "body", "--out", out),
            reply=lambda messages: BILL if "007" in messages[-1]["content"] else ModelError("No."),
            schema="test_labels:Bill",
        )
        return out

    return extract


def edit(name, changes, drop=None):
    """In the first row."""
    if name.endswith(".xlsx"):
        sheet = openpyxl.load_workbook(name).active
        for title, cell in zip(sheet[1], sheet[2], strict=True):
            if title.value in changes:
                cell.value = changes[title.value]
        sheet.parent.save(name)
        return
    with open(name, encoding="utf-8-sig", newline="") as file:
        first, *rest = csv.DictReader(file)
    with open(name, "w", newline="") as file:
        writer = csv.DictWriter(file, [x for x in first if x != drop], extrasaction="ignore")
        writer.writeheader()
        writer.writerows([first | changes, *rest])


EDITS = [
    ({}, {}),
    ({"value.code": "15.40"}, {"code": "15.40"}),
    ({"value.code": 15.4, "value.total": "1.234,50"}, {"code": "15.40", "total": "1234.50"}),
    ({"value.due_date": "25.12.2031"}, {"due_date": "2031-12-25"}),
    (
        {"value": json.dumps(BILL | {"paid": False}), "value.total": "3"},
        {"paid": False, "total": "3"},
    ),
    ({"readable.tags": "a; c; d"}, {"tags": ["a", "c", "d"]}),
    ({"value.tags": "['x']", "readable.tags": "x"}, {"tags": ["x"]}),
    (
        {"readable.items": "name: Pen, red, count: 3\nname: Ink, count: 1"},
        {"items": [{"name": "Pen, red", "count": 3}, {"name": "Ink", "count": 1}]},
    ),
]


@pytest.mark.parametrize("out", ["o.csv", "o.xlsx"])
@pytest.mark.parametrize(("changes", "meant"), EDITS)
def test_an_edit_counts_in_any_column_and_a_failed_row_is_skipped(extracted, out, changes, meant):
    edit(extracted(out), changes)
    assert labels(out) == [(TEXT, BILL | meant)] and "skipped" in labels.notices[0]


def test_json_lines_are_labels_and_examples_too(extracted, run):
    path = Path(extracted("o.jsonl"))
    path.write_text(path.read_text().replace('"code": "007"', '"code": "15.40"'))
    assert labels(path) == [(TEXT, BILL | {"code": "15.40"})]
    command = ("extract", "in.json", "--column", "body", "--examples", path, "--out", "new.csv")
    run(*command, reply=lambda messages: BILL, schema="test_labels:Bill")
    assert '"15.40"' in run.llm.requests[0][-2]["content"]


def test_columns_that_disagree_name_their_row(extracted):
    edit(extracted("o.csv"), {"value.tags": '["x"]', "readable.tags": "y"})
    assert "line 2 (key 1): its columns value.tags and readable.tags disagree" in str(
        labels("o.csv")[0]
    )
    edit("o.csv", {"readable.tags": "x"}, drop="fingerprint")
    assert labels("o.csv", other_columns=["body"])[0][1]["tags"] == ["x"]
    assert "line 2" in labels.notices[-1]


def test_an_emptied_cell_is_an_edit_too(extracted):
    edit(extracted("o.csv"), {"value.total": "", "readable.tags": ""})
    value = Bill.model_validate(labels("o.csv")[0][1])
    assert (value.total, value.tags, value.paid) == (None, [], True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
@pytest.mark.parametrize("out", ["o.csv", "o.xlsx"])
@pytest.mark.parametrize("saved_as", ["xlsx", "csv:Text - txt - csv (StarCalc):59,34,76"])
def test_a_correction_survives_a_real_spreadsheet(extracted, run, tmp_path, out, saved_as):
    edit(extracted(out), {"readable.tags": "a; c", "value.total": "15.40"})
    opening = ["--infilter=CSV:44,34,76,1,,1033,false,true"] if out == "o.csv" else []
    profile = f"-env:UserInstallation={tmp_path.as_uri()}/profile"
    command = ["soffice", profile, "--headless", *opening, "--convert-to", saved_as]
    subprocess.run([*command, "--outdir", "saved", out], check=True, capture_output=True)
    [saved], meant = Path("saved").iterdir(), BILL | {"tags": ["a", "c"], "total": "15.40"}
    [(text, value)] = labels(saved)
    assert text == TEXT and Bill.model_validate(value) == Bill.model_validate(meant)
    report = run("eval", saved, reply=lambda messages: value, schema="test_labels:Bill")
    assert report["f1"] == 1


@pytest.mark.parametrize(
    ("table", "locale", "meant"),
    [
        ("Text;Code;Due Date\nx;x;16 Mar 2031", None, {"due_date": "2031-03-16"}),
        ("text,value.code,due-date\nx,x,3/4/2031", "en_US", {"due_date": "2031-03-04"}),
        ("text,code,DueDate\nx,x,3/4/2031\nx,x,25/4/2031", None, {"due_date": "2031-04-03"}),
        ('text,code,total\nx,x,"$1,234.50"', None, {"total": "1234.50"}),
        ("text;code;total\nx;x;1.234\nx;x;2,50 €", None, {"total": "1234"}),
        ('text,code,tags\nx,x,"[\'a\', ""b\'s""]"', None, {"tags": ["a", "b's"]}),
    ],
)
def test_labels_as_people_and_pandas_write_them(tmp_path, table, locale, meant):
    (path := tmp_path / "labels.csv").write_text(table)
    assert labels(path, locale=locale)[0] == ("x", {"code": "x", **meant})
    assert "no column for" in labels.notices[-1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [("due_date\nx,x,3/4/2031", "2031-04-03 or 2031-03-04"), ("tags\nx,x,['a' 'b']", "array")],
)
def test_a_label_with_no_one_meaning_is_named(run, row, cause):
    Path("labels.csv").write_text(f"text,code,{row}")
    message = run("eval", "labels.csv", schema="test_labels:Bill")
    assert "line 2" in message and cause in message


def test_a_cells_number_counts_and_not_the_rounded_one_that_it_shows(tmp_path):
    rows = [["text", "code", "total"], ["007", (7, "000"), (12.75, "0")]]
    path = save_workbook(tmp_path / "labels.xlsx", Sheet=rows)
    assert labels(path) == [("007", {"code": "007", "total": 12.75})]


def test_examples_follow_the_jobs_column_and_encoding(run):
    Path("in.csv").write_text("body,words\nИван и Ада,Иван\n", "koi8-r")
    flags = ("--column", "body", "--encoding", "koi8-r", "--out", "o.csv")
    run("extract", "in.csv", "--examples", "in.csv", *flags)
    assert run.llm.requests[0][-3]["content"] == "Иван и Ада"
