"""Benchmark cases: OpenAI chat requests with their expected answers, and the scoring of replies."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema
from referencing import Registry

from typedraft.decoding.errors import ConfigError


@dataclass(frozen=True)
class Case:
    request: dict[str, Any]
    expected: Any = None
    """The answer's value, or for a request with tools, its calls."""
    category: str = ""

    @property
    def schema(self) -> Any:
        form = self.request.get("response_format") or {}
        if form.get("type") == "json_object":
            return {"type": "object"}
        return form.get("json_schema", {}).get("schema")

    def score_calls(self, calls: Sequence[tuple[str, str]]) -> float | None:
        """1 if they are exactly the expected calls, or None if they are not valid."""
        tools = {tool["function"]["name"]: tool["function"] for tool in self.request["tools"]}
        if not calls and self.request.get("tool_choice") == "required":
            return None
        try:
            made = [(name, json.loads(arguments)) for name, arguments in calls]
            for name, arguments in made:
                jsonschema.validate(
                    arguments, tools[name].get("parameters", {}), registry=Registry()
                )
        except (KeyError, ValueError, jsonschema.ValidationError):
            return None
        if self.expected is None:
            return 1.0
        found = [
            any(name == wanted["name"] and _fits(got, wanted["arguments"]) for name, got in made)
            for wanted in self.expected
        ]
        return float(len(made) == len(found) and all(found))

    def score(self, text: str) -> float | None:
        """The share of expected fields that are right, or None if the reply is not valid."""
        if self.schema is None:
            return 1.0
        try:
            value = json.loads(text)
            jsonschema.validate(value, self.schema, registry=Registry())
        except (ValueError, jsonschema.ValidationError):
            return None
        if not (isinstance(self.expected, dict) and self.expected and isinstance(value, dict)):
            return float(self.expected is None or same_value(value, self.expected))
        right = sum(same_value(value.get(key), wanted) for key, wanted in self.expected.items())
        return right / len(self.expected)


def same_value(got: Any, wanted: Any) -> bool:
    if isinstance(got, str) and isinstance(wanted, str):
        return got.strip().casefold() == wanted.strip().casefold()
    return bool(got == wanted)


def _fits(got: Any, wanted: Any) -> bool:
    """An object lists the right values of each key, with "" among them if it may be left out."""
    if not (isinstance(got, dict) and isinstance(wanted, dict)):
        return same_value(got, wanted)
    choices = {key: value if isinstance(value, list) else [value] for key, value in wanted.items()}
    return not got.keys() - choices.keys() and all(
        any(_fits(got.get(key, ""), value) for value in values) for key, values in choices.items()
    )


def read_rows(path: Path, key: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSON Lines file, which must all have `key`, with their line numbers."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"Cannot read the dataset: {error}") from error
    if not text.strip():
        raise ConfigError(f"{path} is empty.")
    for number, line in enumerate(text.split("\n"), 1):  # strings may hold other line separators
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}, is not JSON: {error}.") from error
        if not isinstance(row, dict) or key not in row:
            raise ConfigError(f'{path}, line {number}, has no "{key}".')
        yield number, row


def read_cases(path: Path) -> list[Case]:
    cases = []
    for number, row in read_rows(path, "request"):
        match row["request"]:
            case {"messages": [_, *_]} as request:
                expected = row.get("expected_calls" if request.get("tools") else "expected")
                cases.append(
                    Case(request, expected, re.sub(r"[-_]?\d+$", "", str(row.get("id", ""))))
                )
            case _:
                raise ConfigError(f'{path}, line {number}, has a request with no "messages".')
    return cases


_ORDER = {
    "type": "object",
    "properties": {
        "customer": {"type": "string"},
        "item": {"type": "string"},
        "quantity": {"type": "integer"},
        "city": {"type": "string"},
        "shipping": {"enum": ["standard", "express", "freight"]},
    },
    "required": ["customer", "item", "quantity", "city", "shipping"],
    "additionalProperties": False,
}
_VALUES: dict[str, list[Any]] = {
    "customer": [
        f"{name} {trade}"
        for name in ("Harbour", "Juniper", "Redwood", "Old Mill", "Northgate", "Silver Birch")
        for trade in ("Bakery", "Dental", "Cycles", "Library", "Studios")
    ],
    "item": ["desk lamps", "oak shelves", "paper towels", "label printers", "steel lockers"],
    "quantity": [*range(2, 400)],
    "city": ["Leeds", "Porto", "Gdansk", "Osaka", "Halifax", "Nairobi", "Valparaiso", "Tampere"],
    "shipping": ["standard", "express", "freight"],
}
_TEXTS = [
    "{customer} ordered {quantity} {item}, to go to {city} by {shipping} shipping.",
    "Please send {quantity} {item} to {customer} in {city}. They paid for {shipping} delivery.",
    "New {shipping} order for {city}: {item}, {quantity} of them. The buyer is {customer}.",
]


def made_up_cases(count: int) -> list[Case]:
    """Order notes made from templates, the same ones every time."""
    chance = random.Random(0)
    system = f"Extract the order as JSON.\nSchema: {json.dumps(_ORDER['properties'])}"
    cases = []
    for _ in range(count):
        order = {key: chance.choice(values) for key, values in _VALUES.items()}
        request = {
            "messages": [
                {"role": "system", "content": system},
                {"role": "user", "content": chance.choice(_TEXTS).format(**order)},
            ],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "order", "schema": _ORDER, "strict": True},
            },
            "max_tokens": 120,
        }
        cases.append(Case(request, order))
    return cases
