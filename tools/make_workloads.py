"""Turns your copy of a public data set into a workload for `typedraft bench`.

docs/performance.md says which file each workload takes.
"""

import argparse
import csv
import json
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

VENUE = {
    "name": ("name", {"type": "string"}),
    "eatType": ("venue_type", {"enum": ["coffee shop", "pub", "restaurant", None]}),
    "food": (
        "cuisine",
        {
            "enum": [
                "Chinese",
                "English",
                "Fast food",
                "French",
                "Indian",
                "Italian",
                "Japanese",
                None,
            ]
        },
    ),
    "priceRange": (
        "price_range",
        {"enum": ["cheap", "moderate", "high", "less than £20", "£20-25", "more than £30", None]},
    ),
    "customer rating": (
        "customer_rating",
        {"enum": ["low", "average", "high", "1 out of 5", "3 out of 5", "5 out of 5", None]},
    ),
    "area": ("area", {"enum": ["city centre", "riverside", None]}),
    "familyFriendly": ("family_friendly", {"type": ["boolean", "null"]}),
    "near": ("near", {"type": ["string", "null"]}),
}
"""By E2E's name for a slot: the field, and its schema."""


def extract(path: Path) -> Iterator[Row]:
    """Only the rows that the cleaning left unaltered, whose text and record agree."""
    properties = dict(VENUE.values())
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    system = (
        "Extract the venue from the user's text as JSON. Use null for anything the text does not "
        f"say.\nSchema: {json.dumps(properties, ensure_ascii=False)}"
    )
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if row["fixed"] == "0":
                expected: Row = dict.fromkeys(properties)
                for slot, value in re.findall(r"(\w[\w ]*)\[(.*?)\]", row["mr"]):
                    expected[VENUE[slot][0]] = {"yes": True, "no": False}.get(value, value)
                messages = [message("system", system), message("user", row["ref"])]
                yield {"request": request(messages, 200, schema), "expected": expected}


def json_mode(path: Path) -> Iterator[Row]:
    from pyarrow import parquet

    for row in parquet.read_table(path).to_pylist():
        asked = request(row["prompt"], 500, json.loads(row["schema"]))
        yield {"request": asked, "expected": json.loads(row["completion"])}


def text(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        for row in map(json.loads, file):
            yield {"request": request([message("user", row["turns"][0])], 128)}


def message(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def request(messages: list[Row], max_tokens: int, schema: Any = None) -> Row:
    made: Row = {"messages": messages, "max_tokens": max_tokens}
    if schema is not None:
        described = {"name": "result", "schema": schema}
        made["response_format"] = {"type": "json_schema", "json_schema": described}
    return made


WORKLOADS: dict[str, Callable[[Path], Iterator[Row]]] = {
    "extract": extract,
    "json_mode": json_mode,
    "text": text,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("file", type=Path)
    parser.add_argument("-n", "--count", type=int, default=200, help="cases, drawn at random")
    arguments = parser.parse_args()
    try:
        rows = [*WORKLOADS[arguments.workload](arguments.file)]
    except (OSError, LookupError, ValueError) as error:
        parser.error(f"{arguments.file} is not the data of {arguments.workload}: {error!r}")
    random.Random(0).shuffle(rows)
    for row in rows[: arguments.count]:
        print(json.dumps(row))
