"""`typedraft eval`."""

import argparse
import time
from dataclasses import replace
from itertools import islice
from typing import Any

from typedraft.cli.asking import add_request_flags, compiled_without_model, request_options
from typedraft.cli.flags import Report, command, engine_arguments, positive
from typedraft.cli.inputs import add_input_flags, add_review_flags, input_of, labels_in
from typedraft.cli.terminal import notify


def add_command(commands: Any) -> None:
    parser = command(commands, "eval", _evaluate)
    add_input_flags(parser)
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N rows")
    add_review_flags(parser)
    add_request_flags(parser)


def _evaluate(arguments: argparse.Namespace) -> Report:
    """Score `extract` on labelled rows: by field, by confidence, and its worst mistakes."""
    from typedraft import LLM
    from typedraft._interface.calls import collect, engine_of, read_options
    from typedraft._interface.jobs import (
        Extractor,
        Scores,
        checked_rows,
        json_answer,
        promise,
        read_labels,
        review_with,
        trial_of,
        write_page,
    )

    answer = json_answer(schema := compiled_without_model(arguments.schema))
    read: dict[str, Any] = {}
    source = replace(
        input_of(arguments), remember=lambda path, reader: read.setdefault(str(path), reader(path))
    )
    labels = read_labels(source, answer, arguments.locale)
    rows = checked_rows(islice(labels.items(), arguments.limit), answer)
    texts, examples = (
        [x.text for x in rows.values()],
        labels_in(arguments.examples, arguments, schema),
    )
    asked, (model, options) = request_options(arguments), engine_arguments(arguments)
    with LLM(model, **options) as llm:
        settings = read_options(None, asked | {"examples": examples})
        extractor, started = Extractor(engine_of(llm), settings, schema), time.monotonic()
        # With the documents that the texts were read from, an unsure OCR counts.
        documents = [read.get(name, row.text) for name, row in rows.items()]
        results = collect(extractor.plan, documents, extractor.samples)
        pace = {"rows_per_minute": round(60 * len(texts) / (time.monotonic() - started), 1)}
    assert isinstance(results, list)
    if seen := sum(map(extractor.reader.has_seen, texts)):
        notify(
            f"{seen:,} of the texts are among the examples too, or were learnt from, "
            "so the scores are too high."
        )
    scores, reviews, trials = Scores(), [], []
    for (name, row), result in zip(rows.items(), results, strict=True):
        mistakes = scores.add(name, row.answer, result)
        if arguments.html:
            reviews.append(review_with(mistakes, name, row, result, answer))
        if not extractor.reader.has_seen(row.text):
            trials.append(trial_of(result, row.answer))
    report = pace | scores.report()
    if arguments.precision:
        report["promise"] = promise(trials, arguments.precision)
    if arguments.html:
        summary = f"F1 {report['f1']}. Texts with mistakes come before the others."
        write_page(arguments.html, str(arguments.file[0]), reviews, summary)
    return report
