"""Accuracy of the SDK's own prompts on a labelled workload, and how well confidence predicts it."""

from typing import Any

from typedraft import LLM
from typedraft.bench.workload import Case, same_value
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.json_text import pointer_step

THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def measure_accuracy(llm: LLM, cases: list[Case], count: int, shots: int) -> dict[str, Any]:
    """The model gets each case's last message, the schema, and as examples the last cases."""
    schema = cases[0].schema
    if len(cases) <= shots or not all(
        c.schema == schema and isinstance(c.expected, dict) for c in cases
    ):
        raise ConfigError(
            f"This needs more than {shots} cases with one schema and `expected` objects."
        )
    pairs = [(case.request["messages"][-1]["content"], case.expected) for case in cases]
    tested, examples = pairs[: len(pairs) - shots][:count], pairs[len(pairs) - shots :]
    results = llm.complete(
        [text for text, _ in tested], schema=schema, examples=examples, max_tokens=512
    )
    fields = [
        (
            result.confidence.get(pointer_step(key), 0),
            result.error is None and same_value(result.value.get(key), wanted),
        )
        for result, (_, expected) in zip(results, tested, strict=True)
        for key, wanted in expected.items()
    ]
    rows = []
    for threshold in THRESHOLDS:
        if kept := [right for confidence, right in fields if confidence >= threshold]:
            share, accuracy = len(kept) / len(fields), sum(kept) / len(kept)
            rows.append(f"at least {threshold:.2f}: {share:.0%} of fields, {accuracy:.3f} right")
    accuracy = round(sum(right for _, right in fields) / len(fields), 3)
    return {"cases": len(tested), "examples": shots, "accuracy": accuracy, "by_confidence": rows}
