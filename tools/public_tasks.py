"""Makes extraction tasks from your copies of public data sets, and prints their table of scores.

docs/accuracy.md says which repository each task takes.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

Rows = Iterator[tuple[str, dict[str, Any]]]

VERBATIM = {"type": "string", "format": "verbatim"}
OPTIONAL = VERBATIM | {"type": ["string", "null"]}
SLOTS = ("first_name", "last_name", "people", "date", "time")
KINDS = {"musicalartist": "artists", "band": "bands", "album": "albums", "song": "songs"}
KINDS |= {"musicgenre": "genres"}
EVENTS = {"Adverse_event": "adverse", "Potential_therapeutic_event": "therapeutic"}
ITEM = {"menu.nm": "name", "menu.cnt": "count", "menu.price": "price"}
CASES = 100


def record(**fields: Any) -> dict[str, Any]:
    rules = {"required": [*fields], "additionalProperties": False}
    return {"type": "object", "properties": fields, **rules}


def list_of(item: Any) -> dict[str, Any]:
    return {"type": "array", "items": item}


def bookings(clone: Path) -> Rows:
    """Turns of five words or more."""
    for turn in json.loads((clone / "span_extraction/restaurant8k/test.json").read_bytes()):
        text = turn["userInput"].get("text", "")
        spans = {label["slot"]: label["valueSpan"] for label in turn.get("labels", ())}
        said = {slot: text[x.get("startIndex", 0) : x["endIndex"]] for slot, x in spans.items()}
        if len(text.split()) >= 5:
            yield text, {slot: said.get(slot) for slot in SLOTS}


def entities(clone: Path) -> Rows:
    for sentence in (clone / "ner_data/music/test.txt").read_text("utf-8").strip().split("\n\n"):
        tagged = [line.split("\t") for line in sentence.split("\n")]
        value: dict[str, Any] = {field: [] for field in KINDS.values()}
        for word, tag in tagged:
            if field := KINDS.get(tag[2:]):
                value[field].append(f"{value[field].pop()} {word}" if tag[0] == "I" else word)
        yield " ".join(word for word, _ in tagged), value


def intents(clone: Path) -> Rows:
    with (clone / "banking_data/test.csv").open(encoding="utf-8", newline="") as file:
        yield from ((row["text"], {"intent": row["category"]}) for row in csv.DictReader(file))


def events(clone: Path) -> Rows:
    """Only sentences in which each of the arguments is one stretch."""
    for line in (clone / "data/json/train.json").read_text("utf-8").strip().split("\n"):
        found, is_plain = [], True
        for event in (row := json.loads(line))["annotations"][0]["events"]:
            parts = [event.get("Treatment", {}).get("Drug"), event.get("Effect")]
            parts.append(event.get("Subject", {}).get("Age"))
            mentions: list[Any] = [part["text"] if part else [] for part in parts]
            is_plain &= all(len(pieces) == 1 for own in mentions for pieces in own)
            drugs, effects, ages = ([pieces[0] for pieces in own] for own in mentions)
            if kind := EVENTS.get(event["event_type"]):
                age = next(iter(ages), None)
                found.append({"kind": kind, "drugs": drugs, "effects": effects, "age": age})
        if is_plain:
            yield row["context"], {"events": found}


def orders(clone: Path) -> Rows:
    """Only bills with no sub-items, whose items each have one name and one price."""
    for path in sorted(clone.glob("CORD-r/jsons/*.json")):
        bill = json.loads(path.read_bytes())
        letters = {x["id"]: x["text"] for piece in bill["document"] for x in piece["words"]}
        items: list[dict[str, str]] = []
        said: dict[str, str] = {}
        for entity in bill["label_entities"]:
            said[entity["label"]] = "".join(letters[n] for n in entity["word_idx"]).strip()
            if field := ITEM.get(entity["label"]):
                if not items or field in items[-1]:
                    items.append({})
                items[-1][field] = said[entity["label"]]
        total = said.get("total.total_price", "")
        total = total[next((n for n, x in enumerate(total) if x.isdigit()), len(total)) :]
        is_whole = all({"name", "price"} <= item.keys() for item in items)
        if items and total and is_whole and not any("sub." in label for label in said):
            counts = ("".join(filter(str.isdigit, x.get("count", "").split(".")[0])) for x in items)
            listed = [
                {"name": x["name"], "count": int(count) if count else None, "price": x["price"]}
                for x, count in zip(items, counts, strict=True)
            ]
            yield lines_of(bill["document"]), {"items": listed, "total": total}


def lines_of(pieces: list[dict[str, Any]]) -> str:
    """A piece is on a line if its middle is within the height of that line's first."""
    placed, bottom, line = [], -1, 0
    for piece in sorted(pieces, key=lambda x: x["box"][1] + x["box"][3]):
        left, top, _, own_bottom = piece["box"]
        if (top + own_bottom) / 2 > bottom:
            bottom, line = own_bottom, line + 1
        placed.append((line, left, piece["text"]))
    lines = groupby(sorted(placed), key=lambda x: x[0])
    return "\n".join("  ".join(text for _, _, text in own) for _, own in lines)


def receipts(clone: Path) -> Rows:
    """One for each company, so that none is in both the examples and the cases."""
    companies = set()
    for path in sorted(clone.glob("data/key/*.json")):
        label = json.loads(path.read_bytes())
        boxes = (clone / "data/box" / f"{path.stem}.csv").read_text("utf-8", "replace")
        if label["company"] not in companies:
            companies.add(label["company"])
            text = "\n".join(line.split(",", 8)[-1] for line in boxes.splitlines())
            yield text, {field: label.get(field, "") for field in ("company", "date", "total")}


class Task(NamedTuple):
    rows: Callable[[Path], Rows]
    system: str
    examples: int
    schema: dict[str, Any] | None
    """None for a choice among the labels that the rows have."""


EVENT = record(
    kind={"enum": [*EVENTS.values()]},
    drugs=list_of(VERBATIM),
    effects=list_of(VERBATIM),
    age=OPTIONAL,
)
LINE = record(name=VERBATIM, count={"type": ["integer", "null"]}, price=VERBATIM)
TASKS = {
    "bookings": Task(
        bookings, "Extract the restaurant booking.", 200, record(**dict.fromkeys(SLOTS, OPTIONAL))
    ),
    "entities": Task(
        entities,
        "List what the text mentions.",
        100,
        record(**dict.fromkeys(KINDS.values(), list_of(VERBATIM))),
    ),
    "intents": Task(intents, "Classify the bank customer's message.", 770, None),
    "events": Task(events, "Extract what the drugs did.", 200, record(events=list_of(EVENT))),
    "orders": Task(
        orders,
        "Extract the bill. An item's price is that of its whole line.",
        200,
        record(items=list_of(LINE), total=VERBATIM),
    ),
    "receipts": Task(
        receipts,
        "Extract the receipt.",
        100,
        record(company=VERBATIM, date=VERBATIM, total=VERBATIM),
    ),
}


def make(name: str, clone: Path, folder: Path) -> None:
    from typedraft._labels.checking import checked_rows, json_answer
    from typedraft.decoding.errors import ConfigError

    def is_valid(row: tuple[str, Any]) -> bool:
        try:
            return bool(checked_rows([("", row)], answer))
        except ConfigError:  # such as a label that does not stand in its text
            return False

    task = TASKS[name]
    rows = [*dict(task.rows(clone)).items()]
    schema = task.schema or record(intent={"enum": sorted({x["intent"] for _, x in rows})})
    answer = json_answer(schema)
    if not (rows := [*filter(is_valid, rows)]):
        raise ValueError("it has no rows")
    random.Random(0).shuffle(rows)
    cut = min(CASES, len(rows) // 2)
    (out := folder / name).mkdir(parents=True, exist_ok=True)
    (out / "schema.json").write_text(json.dumps(schema))
    for part, own in (("cases", rows[:cut]), ("examples", rows[cut:][: task.examples])):
        lines = (json.dumps({"text": text, "value": value}) + "\n" for text, value in own)
        (out / f"{part}.jsonl").write_text("".join(lines))


def table(folder: Path, flags: list[str]) -> None:
    """Each cell has F1, and the rows a minute in brackets."""
    print("| Task | No examples | All the examples |\n|---|---|---|")
    for name in [name for name in TASKS if (folder / name).is_dir()]:
        own, cells = folder / name, []
        command = [str(Path(sys.executable).with_name("typedraft")), "eval", f"{own}/cases.jsonl"]
        command += ["--schema", f"{own}/schema.json", "--system", TASKS[name].system, "--json"]
        for examples in ([], ["--examples", f"{own}/examples.jsonl"]):
            report = json.loads(subprocess.check_output([*command, *examples, *flags]))
            cells.append(f"{report['f1']:.2f} ({report['rows_per_minute']:,.0f})")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    maker = commands.add_parser("make", help="writes a task into FOLDER")
    maker.add_argument("task", choices=TASKS)
    maker.add_argument("clone", type=Path)
    maker.add_argument("folder", type=Path)
    scorer = commands.add_parser("table", help="scores FOLDER's tasks; other flags go to eval")
    scorer.add_argument("folder", type=Path)
    arguments, others = parser.parse_known_args()
    if arguments.command == "table":
        table(arguments.folder, others)
    else:
        try:
            make(arguments.task, arguments.clone, arguments.folder)
        except (OSError, LookupError, ValueError) as error:
            parser.error(f"{arguments.clone} is not the data of {arguments.task}: {error!r}")
