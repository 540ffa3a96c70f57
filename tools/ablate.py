"""Turns each part of `extract` off in turn, and prints the F1 and what `extract` spoils without it.

    python tools/ablate.py TASK.json [TASK.json ...] [-n 40] [--model NAME] [--quantization int4]

A task is as `public_tasks.py` makes one. "Spoiled" is the share of the values that `complete` has
right and `extract` has not.
"""

import argparse
import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from typedraft import LLM, Result
from typedraft._extraction.pairing import matches
from typedraft.grammars.json_text import leaves


def nothing(*_: object) -> Iterator[Any]:
    yield from ()


WITHOUT: dict[str, tuple[str, object] | None] = {
    "nothing": None,
    "ranking": ("ranking.Ranking.reconsider", nothing),
    "labels' names": ("many_labels.Labels.reconsider", nothing),
    "unmasked optional values": ("reader.with_optional_values_unmasked", lambda schema: schema),
    "used-up places": ("places.are_repeats", lambda items, places: [False] * len(items)),
    "closing loops": ("repetition._end_of_sense", lambda text, places: None),
}
"""What stands in for each part."""


def right_values(result: Result[Any], label: Any) -> Counter[tuple[str, str]]:
    """By their field and their label."""
    labelled = dict(leaves(label))
    found = () if result.error else matches(result.value, label)
    return Counter((re.sub(r"/\d+", "", at), str(labelled[at])) for _, at in found)


def count(value: Any) -> int:
    return sum(each not in (None, "") for _, each in leaves(value))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("-n", "--count", type=int, default=40)
    parser.add_argument("--model")
    parser.add_argument("--quantization", choices=("int8", "int4"))
    parser.add_argument("--without", nargs="+", choices=WITHOUT, default=[*WITHOUT])
    arguments = parser.parse_args()
    with LLM(arguments.model, quantization=arguments.quantization) as llm:
        for path in arguments.tasks:
            task = json.loads(path.read_text("utf-8"))
            cases = task["cases"][: arguments.count]
            texts: list[str] = [case["text"] for case in cases]
            labels = [case["value"] for case in cases]
            options: Any = {"schema": task["schema"], "system": task["system"], "progress": False}
            had = [*map(right_values, llm.complete(texts, max_tokens=400, **options), labels)]
            for name in arguments.without:
                with contextlib.ExitStack() as stack:
                    if part := WITHOUT[name]:
                        stack.enter_context(mock.patch(f"typedraft._extraction.{part[0]}", part[1]))
                    results = llm.extract(texts, **options)
                has = [*map(right_values, results, labels)]
                given = sum(count(result.value) for result in results if not result.error)
                f1 = 2 * sum(x.total() for x in has) / (given + sum(map(count, labels)))
                lost = sum((before - after).total() for before, after in zip(had, has, strict=True))
                spoiled = lost / max(sum(each.total() for each in had), 1)
                print(
                    f"{path.stem:10} without {name:26} F1 {f1:.3f}  spoiled {spoiled:.3f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
