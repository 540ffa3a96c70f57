"""Coverage and cost of the masks on a collection of schemas with valid and invalid instances."""

import json
import statistics
import time
from collections import Counter
from typing import Any

from tqdm import tqdm

from typedraft.decoding.errors import OutputValidationError, SchemaError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars.compiler import Compiled, Compiler
from typedraft.grammars.cursor import Cursor
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.specs import JsonSchema

OUTCOMES = (
    "right_by_masks_alone",
    "refused",
    "blocks_a_valid_instance",
    "admits_an_invalid_instance",
    "admits_one_with_nothing_listed",
    "invalid_past_validation",
)


def measure_schemas(rows: list[Any], vocabulary: Vocabulary, backend: str) -> dict[str, Any]:
    """Each row has a `schema`, and lists of `valid` and `invalid` instances."""
    compiler = Compiler(vocabulary, backend)
    compiler.compile(JsonSchema("true"))  # starts the backend
    counts: Counter[str] = Counter()
    compiles: list[float] = []
    masks: list[float] = []
    for row in tqdm(rows, disable=None, leave=False):
        started = time.perf_counter()
        try:
            compiled = compiler.compile(JsonSchema(json.dumps(row["schema"])))
        except SchemaError:
            counts["refused"] += 1
            continue
        compiles.append(time.perf_counter() - started)
        valid = [dumps(value) for value in row.get("valid", ())]
        passed = [text for text in valid if compiled.accepts(text)]
        admitted = [text for text in map(dumps, row.get("invalid", ())) if compiled.accepts(text)]
        counts["right_by_masks_alone"] += passed == valid and not admitted
        counts["blocks_a_valid_instance"] += passed != valid
        counts["admits_an_invalid_instance"] += bool(admitted)
        counts["admits_one_with_nothing_listed"] += bool(admitted) and not compiled.checked_after
        counts["invalid_past_validation"] += any(_validates(compiled, text) for text in admitted)
        if written := next(filter(compiled.can_write, passed), None):
            masks += _mask_seconds(compiled, vocabulary, written)
    return {
        "schemas": len(rows),
        **{outcome: counts[outcome] for outcome in OUTCOMES},
        "median_compile_ms": round(1e3 * statistics.median(compiles or [0]), 1),
        "longest_compile_ms": round(1e3 * max(compiles, default=0)),
        "mean_mask_us": round(1e6 * statistics.fmean(masks or [0])),
    }


def _validates(compiled: Compiled, text: str) -> bool:
    try:
        compiled.parse(text)
    except OutputValidationError:
        return False
    return True


def _mask_seconds(compiled: Compiled, vocabulary: Vocabulary, text: str) -> list[float]:
    """For each sampled token of `text`: its mask, and finding the tokens that it forces."""
    cursor = Cursor(vocabulary, compiled.new_matcher(), SamplingParams())
    data, times = text.encode(), list[float]()
    done = len(vocabulary.decode(cursor.advance()))
    while done < len(data) and len(times) < 200:
        token = vocabulary.encode(data[done : done + 40])[0]
        started = time.perf_counter()
        cursor.mask()
        forced = cursor.advance(token)
        times.append(time.perf_counter() - started)
        done += len(vocabulary.decode([token, *forced]))
    return times
