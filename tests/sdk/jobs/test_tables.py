"""Reading files as people save them, and what `typedraft extract` says about them."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from typedraft import ConfigError
from typedraft._jobs.inputs import Input
from typedraft.cli.main import main
from typedraft.testing import ScriptedLLM

ROWS = [("007", "Café, 5 € each"), ("8", 'She said "no";\nthen left'), ("9", "a\tb")]


def read(path, column="text", key=None):
    return [(r.key, r.text.replace("\r\n", "\n")) for r in Input([path], [column], key).records()]


def csv_text(delimiter=",", header=("id", "text"), ending="\n"):
    def line(row):
        return delimiter.join('"' + cell.replace('"', '""') + '"' for cell in row) + ending

    return delimiter.join(header) + ending + "".join(map(line, ROWS))


JSON_LINES = "\r\n\r\n".join(json.dumps({"ID": k, "Text": t}, ensure_ascii=False) for k, t in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        *(csv_text().encode(e) for e in ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be")),
        *(csv_text(delimiter).encode() for delimiter in (";", "\t", "|", ", ")),
        csv_text().replace("\n", "\r\n").encode(),
        csv_text(ending="\n,\n\n").encode(),
        csv_text(header=(" ID", "TEXT ")).encode(),
        b"sep=;\nText\nTickets, all of them\n\n" + csv_text(";").encode(),
        *(JSON_LINES.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (path := tmp_path / "in.txt").write_bytes(content)
    assert read(path, "text", "id") == ROWS
    assert [key for key, _ in read(path)] == [1, 2, 3]


def test_parquet_and_a_single_column(tmp_path):
    path = tmp_path / "in.data"
    parquet.write_table(pyarrow.table({"id": [7, 8], "Text": ["a", None]}), path)
    assert read(path, "text", "id") == [(7, "a"), (8, "")]
    path.write_text('text\na, b; c\n"d\ne"\n')
    assert read(path) == [(1, "a, b; c"), (2, "d\ne")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,body\n1,a", "no column 'text'. Its columns: id, body"),
        (b"id,Text,TEXT\n1,a,b", "more than one column"),
        (b"id,text\n1,a\n2,b, c", "line 3, has 3 cells"),
        (b'id,text\n1,"a\n2,b', "from line 2, has a stray quote"),
        (b"id,text\n,a", "line 2: the key, id, is empty"),
        (b"id,channel,note\n1,phone,aa\n2,text,bb\n3,web,cc", "no column 'text'.*line 1.*line 3"),
        (b"body\nfirst\ntext\nlast", "no column 'text'.*line 1.*line 3"),
        (b'{"id": 1, "text": "a"}\n{"id": 2', "line 2, is not JSON"),
        (b"PK\x03\x04", "workbook"),
        (b"\n", "is empty"),
    ],
)
def test_an_ambiguous_file_names_the_cause(tmp_path, content, message):
    (path := tmp_path / "in.csv").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read(path, "text", "id")


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nfirst\nFive stars; text\nlast\n", ["first", "Five stars; text", "last"]),
        ("text\na, text\nb\nc, d\n", ["a, text", "b", "c, d"]),
        ("text\ngood, cheap\nbad, dear\n", ["good, cheap", "bad, dear"]),
        ("text\na\ntext\nb\n", ["a", "text", "b"]),
        ("Text\nid,text\n1,a\n2,text\n", ["a", "text"]),
        ("Report,,\nMade,today,\nid,text,more\n1,a,b\n", ["a"]),
        ("Report\n\ntext\na\n", ["a"]),
    ],
)
def test_no_row_is_dropped_for_a_header(tmp_path, content, texts):
    (path := tmp_path / "in.csv").write_text(content)
    assert [text for _, text in read(path)] == texts


@pytest.fixture
def extract(tmp_path, monkeypatch, capsys):
    """Runs the command with a model that repeats each text. Returns its status and its notices."""

    def run(content, *flags, out="out.jsonl"):
        (source := tmp_path / "in.csv").write_bytes(content)
        echo = [lambda messages: json.dumps(messages[-1]["content"])] * 99
        monkeypatch.setattr("typedraft.LLM", lambda *_: ScriptedLLM(echo))
        named = ["--column", "text", "--schema", '{"type": "string"}', "--out", str(tmp_path / out)]
        status = main(["extract", str(source), *named, *flags])
        said = capsys.readouterr().err.splitlines()
        return status, " ".join(line for line in said if line.startswith("typedraft:"))

    return run


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Le café était déjà froid, à 5 € la tasse"),
        ("cp1251", "Заказ пришёл с опозданием на неделю"),  # noqa: RUF001
        ("cp1250", "Zamówienie przyszło z tygodniowym opóźnieniem, proszę o zwrot"),
        ("cp932", "注文した商品が一週間遅れて届きました"),
    ],
)
def test_a_legacy_encoding_is_guessed_and_named(extract, tmp_path, encoding, text):
    status, notice = extract(f"text\n{text}\n".encode(encoding))
    assert status == 0 and f"read as {encoding}" in notice
    assert json.loads((tmp_path / "out.jsonl").read_text())["value"] == text


def test_the_encoding_can_be_named(extract, tmp_path):
    assert extract("text\nΩ\n".encode("cp1253"), "--encoding", "cp1253") == (0, "")
    assert json.loads((tmp_path / "out.jsonl").read_text())["value"] == "Ω"
    assert "See --encoding" in extract(b"text\n\xff\n", "--encoding", "utf8", out="b.csv")[1]


def test_what_cannot_be_done_is_said(extract):
    assert extract(b"text\nlong enough\n", "--max-tokens", "2")[0] == 1
    assert "more tokens" in extract(b"text\nlong enough\n", "--max-tokens", "99")[1]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_resume_keeps_an_edited_output(extract, tmp_path, name):
    content, out = b'id,text\n1,"a\nb"\n2,\n3,c\n4,d\n5,e\n', tmp_path / name
    assert extract(content, "--limit", "2", out=name) == (0, "")
    assert extract(content, "--limit", "3", out=name) == (0, "")
    out.write_bytes(out.read_bytes()[:-4])  # as a crash leaves it
    assert extract(content, "--limit", "4", out=name) == (0, "")
    out.write_bytes(edited := out.read_bytes().replace(b"empty", b"fine"))
    status, notice = extract(content, out=name)
    kept = out.with_stem("out.edited-1")
    assert status == 0 and str(kept) in notice and kept.read_bytes() == edited
