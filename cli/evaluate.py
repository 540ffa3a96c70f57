"""`typedraft eval`."""

import argparse
import json
import time
from itertools import islice
from typing import TYPE_CHECKING, Any

from typedraft.cli.asking import add_request_flags, compiled_without_model, request_options
from typedraft.cli.flags import Report, command, engine_arguments, positive
from typedraft.cli.inputs import add_input_flags, add_review_flags, examples_of, input_of
from typedraft.cli.terminal import notify

if TYPE_CHECKING:
    from typedraft._learning.scoring import Mistake


def add_command(commands: Any) -> None:
    parser = command(commands, "eval", _evaluate)
    add_input_flags(parser)
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N rows")
    add_review_flags(parser)
    add_request_flags(parser)


def _evaluate(arguments: argparse.Namespace) -> Report:
    """Score `extract` on labelled rows: by field, by confidence, and its worst mistakes."""
    from typedraft._learning.labels import read_labels
    from typedraft._learning.rows import checked_rows, json_answer
    from typedraft._learning.scoring import Scores
    from typedraft._llm import LLM
    from typedraft._review.page import review_of, write_page

    answer = json_answer(schema := compiled_without_model(arguments.schema))
    labels = read_labels(input_of(arguments), answer, arguments.locale)
    rows = checked_rows(islice(labels.items(), arguments.limit), answer)
    texts, examples = [row.text for row in rows.values()], examples_of(arguments, schema)
    if seen := len({text for text, _ in examples}.intersection(texts)):
        notify(f"{seen:,} of the texts are among the examples too, so the scores are too high.")
    asked, (model, options) = request_options(arguments), engine_arguments(arguments)
    with LLM(model, **options) as llm:
        started = time.monotonic()
        results = llm.extract(texts, schema=schema, examples=examples, **asked)
        pace = {"rows_per_minute": round(60 * len(texts) / (time.monotonic() - started), 1)}
    scores, reviews = Scores(), []
    for (name, row), result in zip(rows.items(), results, strict=True):
        mistakes = [*map(_in_words, scores.add(name, row.answer, result))]
        reviews.append(review_of(name, row.text, result)._replace(mistakes=mistakes))
    report = pace | scores.report()
    if arguments.html:
        summary = f"F1 {report['f1']}. Texts with mistakes come before the others."
        write_page(arguments.html, str(arguments.file[0]), reviews, summary)
    return report


def _in_words(mistake: "Mistake") -> str:
    wanted = ", ".join(json.dumps(each, ensure_ascii=False) for each in mistake.wanted) or "nothing"
    if mistake.given is None:
        return f"{mistake.field}: missed {wanted}"
    given = json.dumps(mistake.given, ensure_ascii=False)
    return f"{mistake.field}: gave {given}, and the label has {wanted}"
