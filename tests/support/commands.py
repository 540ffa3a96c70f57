"""A schema and a scripted reply for the tests of the command line."""

import json
import re
from pathlib import Path

SCHEMA = json.dumps(
    {"properties": {"words": {"type": "array", "items": {"type": "string", "format": "verbatim"}}}}
)


def capitalised(messages):
    return {"words": re.findall(r"\b[A-Z]\w+", messages[-1]["content"])}


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]
