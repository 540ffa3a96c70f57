"""`typedraft learn`."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from typedraft.cli.asking import add_locale_flag, compiled_without_model
from typedraft.cli.flags import Report, command, given_options, positive, positive_number
from typedraft.cli.inputs import add_input_flags, input_of
from typedraft.cli.terminal import notify
from typedraft.decoding.errors import ConfigError

OPTIONS: tuple[str, ...] = ("model", "system", "epochs", "rank", "learning_rate", "seed", "device")
OPTIONS += ("form", "teacher", "teacher_url", "teacher_quantization")
OF_A_TEACHER = ("teacher_labels", "agreement", "disputed", "unlabelled_rows")


def add_command(commands: Any) -> None:
    parser = command(commands, "learn", _learn)
    add_input_flags(parser, is_needed=False)
    add_locale_flag(parser)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the adapter")
    parser.add_argument("--model", help="a name on the hub, or a folder")
    parser.add_argument("--system", help="instructions for the model")
    parser.add_argument(
        "--unlabelled", type=Path, metavar="FILE", help="a table or a folder of texts for a teacher"
    )
    parser.add_argument("--teacher", metavar="MODEL", help="labels them: a local model, or a URL")
    parser.add_argument("--teacher-url", metavar="URL", help="of a server that has that model")
    parser.add_argument(
        "--teacher-quantization", choices=("int8", "int4"), help="of a local teacher"
    )
    parser.add_argument(
        "--form", choices=("shortest", "json"), help="that it answers in (default: shortest)"
    )
    parser.add_argument(
        "--epochs", type=positive, metavar="N", help="by default, until it stops improving"
    )
    parser.add_argument("--rank", type=positive, metavar="N", help="of the LoRA (default: 16)")
    parser.add_argument(
        "--learning-rate", type=positive_number, metavar="X", help="(default: 0.001)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="(default: 0)")
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N (default: auto)")


def _learn(arguments: argparse.Namespace) -> Report:
    """Train a LoRA on labelled rows, or on a teacher's labels, for `extract --adapter`."""
    from typedraft import learn
    from typedraft._interface.jobs import json_answer, read_labels

    schema = compiled_without_model(arguments.schema)
    if not (arguments.file or arguments.unlabelled):
        raise ConfigError("Name a file of labelled rows, or --unlabelled texts and a --teacher.")
    source, columns, rows = input_of(arguments), arguments.column, {}
    if arguments.file:  # beside unlabelled texts, --column may be only for those
        own = replace(source, columns=()) if arguments.unlabelled else source
        rows = read_labels(own, json_answer(schema), arguments.locale, columns)
    options: dict[str, Any] = given_options(arguments, OPTIONS) | {"unlabelled": _texts(arguments)}
    learned = learn(rows, schema=schema, out=arguments.out, **options)
    report = asdict(learned) | {"adapter": str(learned.adapter)}
    if learned.teacher_labels is None:
        return {name: value for name, value in report.items() if name not in OF_A_TEACHER}
    if learned.f1_after is None:
        notify("With no labels of yours, this measured only agreement with the teacher.")
    return report | {"teacher_labels": str(learned.teacher_labels), "disputed": [*learned.disputed]}


def _texts(arguments: argparse.Namespace) -> list[str]:
    if arguments.unlabelled is None:
        return []
    source = replace(input_of(arguments), paths=[arguments.unlabelled], sheet=None)
    columns = (source.columns or ["text"]) if source.is_table else ()
    texts = []
    for record in replace(source, columns=columns).records():
        if cause := record.error or " ".join(record.document.unread if record.document else ()):
            notify(f"{record.place} is left out. {cause}")
        else:
            texts.append(record.text)
    return texts
