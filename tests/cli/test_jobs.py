"""A job leaves the user's files as they were, or whole, and passes nothing over in silence."""

import csv
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from email.message import EmailMessage
from pathlib import Path

import numpy as np
import openpyxl
import pypdf
import pytest
from matplotlib.figure import Figure
from PIL import Image

from typedraft._jobs.inputs import Input
from typedraft.testing import ScriptedLLM

from commands import SCHEMA, capitalised, lines
from documents import save_document
from pages import as_bytes

OUTPUTS = ["o.jsonl", "o.csv", "o.xlsx"]
TABLE = ("extract", "in.csv", "--column", "text", "--out")


def contents():
    return {path.name: path.read_bytes() for path in Path().glob("o.*")}


@pytest.mark.parametrize("out", OUTPUTS)
def test_a_resume_that_is_refused_changes_no_file(run, out):
    Path("in.csv").write_text("text\nAda\nBob\n")
    run(*TABLE, out)
    before = contents()
    Path("in.csv").write_text("text\nAda\nCy\nDi\n")
    assert "row 2 has changed" in run(*TABLE, out, "--limit", 1) and contents() == before


def test_a_workbook_keeps_the_texts_of_rows_that_have_left_the_input(run):
    Path("in.csv").write_text("text,id\nAda,a\n")
    run(*TABLE, "o.xlsx", "--key", "id")
    before = Path("o.xlsx").read_bytes()
    Path("in.csv").write_text("text,id\nBob,b\n")
    run(*TABLE, "o.xlsx", "--key", "id")
    assert "o.earlier-1.xlsx" in run.notices and Path("o.earlier-1.xlsx").read_bytes() == before


@pytest.mark.parametrize("out", OUTPUTS)
def test_an_outputs_mode_and_link_are_kept(run, out):
    Path("in.csv").write_text("text\nAda\n")
    Path("real").touch(0o640)
    Path(out).symlink_to("real")
    Path("o.html").touch(0o600)
    run(*TABLE, out, "--html", "o.html")
    modes = [Path(name).stat().st_mode & 0o777 for name in (out, f"{out}.checkpoint", "o.html")]
    assert Path(out).is_symlink() and Path("real").stat().st_size and modes == [0o640, 0o640, 0o600]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_a_workbook_with_the_finished_rows(run, request, number):
    inherited = signal.signal(number, signal.SIG_DFL)  # under nohup, a hang-up is ignored
    request.addfinalizer(lambda: signal.signal(number, inherited))

    def reply(messages):
        if messages[-1]["content"] == "Row 99":
            os.kill(os.getpid(), number)
            time.sleep(5)
        return capitalised(messages)

    Path("in.csv").write_text("text\n" + "".join(f"Row {n}\n" for n in range(200)))
    run(*TABLE, "o.xlsx", reply=reply)
    assert openpyxl.load_workbook("o.xlsx").active.max_row == len(lines("o.xlsx.checkpoint")) > 50
    assert signal.getsignal(number) == signal.SIG_DFL


FULL_DISK = """
import resource, signal, sys
from typedraft import _llm
from typedraft.cli.main import main
from typedraft.testing import ScriptedLLM
_llm.LLM = lambda *_, **__: ScriptedLLM([True] * 999)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize("room", [3000, 20_000])
def test_a_full_disk_is_one_message(tmp_path, room):
    (tmp_path / "in.csv").write_text("text\n" + "".join(f"Row {n}\n" for n in range(100)))
    command = [sys.executable, "-Bc", FULL_DISK, str(room), *TABLE, "o.xlsx", "--schema", "true"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and re.search("too large|disk is full", done.stderr)
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["o.jsonl", "o.csv"])
def test_an_output_of_an_earlier_release_is_no_edit(run, name):
    data = Path(__file__).parents[1] / "released/data"
    Path(f"{name}.checkpoint").write_bytes((data / "checkpoint_v2.jsonl").read_bytes())
    Path(name).write_bytes((data / f"output_v2{Path(name).suffix}").read_bytes())
    Path("in.csv").write_text("text\nAda\nBob\n")
    assert run(*TABLE, name, "--system", "Names.")["done"] == 2 and not [*Path().glob("*edited*")]


def test_an_earlier_releases_document_that_reads_otherwise_runs_again(run):
    save_document(Path("in/a.html"), "Ada")
    run("extract", "in", "--out", "o.jsonl")
    header, row = lines("o.jsonl.checkpoint")
    Path("in/a.html").write_text("<p>Bob")
    assert "has changed" in run("extract", "in", "--out", "o.jsonl")
    del header["default model"]
    Path("o.jsonl.checkpoint").write_text(f"{json.dumps(header)}\n{json.dumps(row)}\n")
    run("extract", "in", "--out", "o.jsonl")
    words = [lines(name)[0]["value"]["words"] for name in ("o.earlier-1.jsonl", "o.jsonl")]
    assert words == [["Ada"], ["Bob"]]


def test_no_text_is_a_formula_whatever_the_separator(run):
    texts = ["x;=1+1;", "a\t@SUM(1)", "b\n-cmd|x", 'c;"=2', "d;-5\n- a list"]
    Path("in.json").write_text(json.dumps([{"text": text} for text in texts]))
    run("extract", "in.json", "--column", "text", "--out", "o.csv")
    written = Path("o.csv").read_text("utf-8-sig")
    for separator in ",;\t":
        cells = [x for row in csv.reader(io.StringIO(written), delimiter=separator) for x in row]
        assert not [cell for cell in cells if cell.startswith(("=", "@", "-cmd"))]
    assert texts[-1] in written
    run("eval", "o.csv")
    assert [messages[-1]["content"] for messages in run.llm.requests] == texts


def test_a_files_text_cannot_steer_the_terminal(run):
    Path("in.csv").write_text("\x1b]0;title\x07,\x9b2J\n1,2\n")
    message = run(*TABLE, "o.csv")
    assert "\\x1b]0;title" in message and not {*message} & {*"\x1b\x07\x9b"}


def test_stray_quotes_swallow_no_rows_in_silence(run):
    table = 'id,text\n1,"Great value\n2,fine\n3,it is 15"\n4,ok\n'
    Path("in.csv").write_text(table.replace(",", "\t"))
    run(*TABLE, "tabs.jsonl")
    assert [row["text"] for row in lines("tabs.jsonl")][::2] == ['"Great value', 'it is 15"']
    Path("in.csv").write_text(table)
    assert run(*TABLE, "commas.jsonl")["rows"] == 2 and "lines 2 to 4" in run.notices
    Path("in.csv").write_text('id,text\n1,"12 High St\nLeeds, UK"\n')
    assert run(*TABLE, "sound.jsonl")["rows"] == 1 and "typedraft" not in run.notices


def test_merged_cells_are_filled_and_unsaved_formulas_are_named(tmp_path):
    sheet = openpyxl.Workbook().active
    for row in (["Title"], ["who", "text", "sum"], ["Acme", "one", "=2*3"], [None, "two", 7]):
        sheet.append(row)
    for cells in ("A1:C1", "A3:A4"):
        sheet.merge_cells(cells)
    sheet.parent.save(path := tmp_path / "in.xlsx")
    notices = []
    records = Input([path], ["text"], notify=notices.append).records()
    assert [each.cells["who"].text for each in records] == ["Acme", "Acme"] and "C3" in notices[0]


@pytest.mark.parametrize("pattern", ["in", "in/**/*.*"])
def test_links_are_followed_once_and_a_review_page_is_no_input(run, pattern):
    for name in ("in/real/a.txt", "elsewhere/b.txt"):
        save_document(Path(name), "Ada")
    links = {"again": "real", "real/up": "..", "linked": "../elsewhere", "gone.txt": "nothing"}
    for name, target in links.items():
        Path("in", name).symlink_to(target)
    for _ in range(2):
        run("extract", pattern, "--out", "o.jsonl", "--html", "in/review.html")
    assert [row["key"] for row in lines("o.jsonl")] == ["linked/b.txt", "real/a.txt"]
    assert "gone.txt" in run.notices


def scanned(path, stamp):
    figure = Figure()
    figure.add_axes((0, 0, 1, 1)).imshow(np.eye(9), aspect="auto")
    figure.axes[0].axis("off")
    figure.text(0.1, 0.9, stamp)
    figure.savefig(path)
    return path


def test_a_document_with_a_part_that_is_not_read_is_an_error(run):
    cover = save_document(Path("in/whole.pdf"), "Cover")
    writer = pypdf.PdfWriter(clone_from=cover)
    writer.append(scanned(Path("in/stamped.pdf"), "Received"))
    writer.write("in/mixed.pdf")
    writer = pypdf.PdfWriter(clone_from=cover)
    writer.add_attachment("bill.pdf", cover.read_bytes())
    writer.write("in/portfolio.pdf")
    mail = EmailMessage()
    mail.set_content("See Below")
    mail.add_alternative('<p>See Below<img src="cid:logo">', subtype="html")
    logo = as_bytes(Image.new("RGB", (120, 80), "teal"), "PNG")
    mail.get_payload()[1].add_related(logo, "image", "png", cid="<logo>")
    Path("in/logo.eml").write_bytes(bytes(mail))
    outer = EmailMessage()
    outer.set_content("Forwarded")
    outer.add_attachment(mail)
    Path("in/forwarded.eml").write_bytes(bytes(outer))
    mail.add_attachment(b"%PDF", "application", "pdf", filename="bill.pdf")
    Path("in/attached.eml").write_bytes(bytes(mail))
    run("extract", "in", "--out", "o.jsonl")
    rows = {row["key"]: row.get("error") or row["value"]["words"] for row in lines("o.jsonl")}
    assert rows["whole.pdf"] == ["Cover"] and rows["logo.eml"] == ["See", "Below"]
    assert rows["forwarded.eml"] == ["Forwarded", "Attachment", "See", "Below"]
    assert rows["mixed.pdf"] == ["Cover", "Received"]
    assert rows["portfolio.pdf"] == ["Cover", "Attachment", "Cover"]
    assert "bill.pdf" in rows["attached.eml"] and "damaged" in rows["attached.eml"]


def test_a_long_texts_time_is_not_the_sum_of_its_parts():
    llm = ScriptedLLM([lambda messages: time.sleep(0.01) or {"words": []}] * 99)
    started = time.monotonic()
    usage = llm.extract("So. " * 6000, schema=SCHEMA).usage
    assert 0.02 < usage.total_seconds <= time.monotonic() - started
