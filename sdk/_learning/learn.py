"""`learn`: from labelled rows, or a teacher's, to an adapter that makes a small model good at one
task."""

import contextlib
import importlib.util
import json
import os
import random
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from typedraft._calls.options import read_options
from typedraft._calls.result import SURE, Result
from typedraft._engine_options import engine_config
from typedraft._extraction.adapter_card import AdapterCard, text_mark
from typedraft._extraction.fitted.priors import STUDENT
from typedraft._extraction.fitted.sources import FittedSources
from typedraft._extraction.fitting import as_example
from typedraft._extraction.forms import MarksFormat
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.precision import row_confidence, trial_of
from typedraft._extraction.prompts import usual_chars
from typedraft._extraction.reader import Reader
from typedraft._extraction.short_form import ShortFormat
from typedraft._jobs.checkpoint import digest
from typedraft._labels.checking import checked_rows, json_answer
from typedraft._labels.scoring import Scores
from typedraft._learning.augmentation import Swaps
from typedraft._learning.teacher_labels import TeacherLabels, teacher_labels
from typedraft._learning.teachers import labelled_by
from typedraft._learning.training_rows import TrainingRow, lesson_of
from typedraft._llm import LLM, engine_of
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.constraint import Constraint
from typedraft.decoding.checks import check_choice, check_int, check_number
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.vocabulary import byte_vocabulary
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.specs import JsonSchema

FEWEST_ROWS = 5
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 200
TRAINING_TOKENS, FEWEST_EPOCHS, MOST_EPOCHS = 36_000, 2, 10
"""By default, at most as many epochs within those bounds as show the model about so many tokens."""
MARKED_CHARS, MARKABLE_SHARE = 1000, 0.98
"""Marks are learnt where texts are short enough to copy, and hardly any values overlap."""
MOST_WATCHED, MOST_CHECKED = 50, 2000
"""Of the rows kept back after each epoch, and of the teacher's doubted labels at the end."""
Named = dict[str, Labelled]


@dataclass(frozen=True)
class Learned:
    """What `learn` did. The scores are the F1 of `extract` on your own rows that it kept back."""

    adapter: Path
    trained_rows: int
    held_out_rows: int
    epochs: int
    f1_before: float | None
    f1_after: float | None
    seconds: float
    teacher_labels: Path | None = None
    """The file that keeps them."""
    agreement: float | None = None
    """The F1 against labels of the teacher's that were kept back. It is no measure of accuracy."""
    disputed: tuple[str, ...] = ()
    """The keys of the teacher's labels that the student did not learn from, and is sure are
    wrong."""
    unlabelled_rows: int = 0
    """The texts that the teacher failed on."""


def learn(
    rows: Iterable[tuple[str, Any] | Mapping[str, Any]] | Mapping[str, tuple[str, Any]] = (),
    *,
    schema: Any,
    out: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    system: str | None = None,
    unlabelled: Iterable[str] = (),
    teacher: LLM | str | os.PathLike[str] | None = None,
    teacher_url: str | None = None,
    teacher_quantization: Literal["int8", "int4"] | None = None,
    form: Literal["shortest", "json"] = "shortest",
    epochs: int | None = None,
    rank: int = 16,
    learning_rate: float = 1e-3,
    seed: int = 0,
    device: str = "auto",
    progress: bool = True,
) -> Learned:
    """Trains a LoRA on `(text, value)` pairs, into the new folder `out`, for `LLM(adapter=out)`.

    A `teacher` first labels the `unlabelled` texts. It is a local model, or one at `teacher_url`.
    Errors name a bad row by its number, or if `rows` is a dict, by its key. After an interruption,
    the same call goes on.
    """
    started, folder = time.monotonic(), Path(out).expanduser().resolve()
    _check(folder, form, epochs, rank, learning_rate, seed)
    config, answer = engine_config(model, {"device": device}), json_answer(schema)
    named = [*(rows.items() if isinstance(rows, Mapping) else _numbered(rows))]
    texts = _checked_texts(unlabelled, bool(teacher or teacher_url))
    own = checked_rows(named, answer) if named or not texts else {}

    from typedraft.engine.models.weights.checkpoint import Checkpoint
    from typedraft.engine.models.weights.lora import PROMPTING_FILE
    from typedraft.engine.runtime.loading import ModelLoader

    if not texts:
        _check_enough(own)
    if not isinstance(files := (source := ModelLoader.of(config)).files, Checkpoint):
        raise ConfigError("A GGUF file cannot be trained. Name the model that it was made from.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    taught, kept = TeacherLabels({}, {}, {}, 0), folder.with_name(f"{folder.name}.teacher.jsonl")
    if texts:
        known = {row.text for row in own.values()}
        engine = {"device": device, "quantization": teacher_quantization}
        label = partial(labelled_by, teacher, teacher_url, engine, answer, system, [*own.values()])
        others = (text for text in texts if text not in known)
        taught = teacher_labels(kept, others, answer, label, progress=progress)
    own |= taught.corrected
    _check_enough(own | taught.trusted)
    # Beside a teacher's many labels, the user's few are worth more as a test.
    training, held_out = _divided(own, 0.5 if taught.trusted else HELD_OUT_SHARE, seed)
    trusted, unseen = _divided(taught.trusted, HELD_OUT_SHARE, seed)
    training |= trusted
    card = _card(answer, system, form, [*training.values()])
    extract = partial(_extract, answer=answer, system=system, progress=progress)

    from typedraft._learning.student import Student
    from typedraft._learning.training import own_tokens, step_rows, train

    saved, fresh = (folder.with_name(f".{folder.name}.{x}") for x in ("progress", "partial"))
    with LLM(model, device=device) as llm:
        reader = Reader(engine_of(llm), read_options(None, {}), answer, card)
        plain, kept_back = (_lessons(reader, each) for each in (training, held_out | unseen))
        if not plain:
            raise ConfigError("The schema leaves the model nothing to choose, or to learn.")
        affordable = round(TRAINING_TOKENS / (own_tokens(plain) * len(plain)))
        most = epochs or min(max(affordable, FEWEST_EPOCHS), MOST_EPOCHS)
        swaps = Swaps(
            SchemaDocument(json.dumps(card.schema)), [*training.values()], random.Random(seed)
        )
        varied = [
            _lessons(reader, {name: swaps.varied(row) for name, row in training.items()})
            if swaps.may_vary
            else plain
            for _ in range(most - 1)
        ]
        # A model that has not learnt may ramble for minutes.
        enough = (
            2 * max(reader.prompts.count_tokens(row.answer) for row in held_out.values())
            if held_out
            else 1
        )
        before = _f1(held_out, extract(llm, held_out, max_tokens=enough, on_limit="close"))
    del llm, reader
    longest = max(len(lesson.tokens) for lesson in plain)
    student = Student(
        files.weights_folder, source.runtime().device, rank, seed, longest, step_rows(plain)
    )
    epochs = train(
        student,
        lambda epoch, is_last: plain if is_last else varied[epoch],
        [] if epochs else kept_back[:MOST_WATCHED],
        epochs=most,
        rate=learning_rate,
        seed=seed,
        saved=saved,
        job=digest([str(config.model), [x.tokens for x in plain], most, rank, learning_rate, seed]),
        progress=progress,
    )
    with contextlib.ExitStack() as cleaning:
        cleaning.callback(shutil.rmtree, fresh, ignore_errors=True)
        base = Path(config.model).expanduser()
        student.save(fresh, str(base.resolve() if base.exists() else config.model))
        del student
        (fresh / PROMPTING_FILE).write_text(card.dumps(), encoding="utf-8")
        checked = unseen | dict([*taught.doubted.items()][:MOST_CHECKED])
        with LLM(model, device=device, adapter=fresh) as llm:
            results = extract(llm, held_out | checked)
        trials = [trial_of(results[name], row.answer) for name, row in held_out.items()]
        (fresh / PROMPTING_FILE).write_text(replace(card, trials=trials).dumps(), encoding="utf-8")
        if folder.exists():
            shutil.copymode(folder, fresh)
        fresh.replace(folder)
    saved.unlink()
    return Learned(
        *(folder, len(training), len(held_out), epochs, before, _f1(held_out, results)),
        seconds=round(time.monotonic() - started, 1),
        teacher_labels=kept if texts else None,
        agreement=_f1(unseen, results),
        disputed=tuple(key for key, row in checked.items() if _disputes(results[key], row)),
        unlabelled_rows=taught.failed,
    )


def _check(
    folder: Path, form: str, epochs: int | None, rank: int, learning_rate: float, seed: int
) -> None:
    check_choice("form", form, ["shortest", "json"])
    check_int("epochs", epochs, 1, optional=True)
    check_int("rank", rank, 1)
    check_int("seed", seed, 0)
    check_number("learning_rate", learning_rate, 0, 1, above_low=True)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(
            f"{folder} exists. Name a new folder for the adapter, or remove this one."
        )
    if importlib.util.find_spec("peft") is None:
        raise ConfigError("Learning needs peft. Install typedraft's `learn` extra.")


def _checked_texts(unlabelled: Iterable[str], has_teacher: bool) -> list[str]:
    texts = [None] if isinstance(unlabelled, str) else [*unlabelled]
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError("unlabelled is a list of texts.")
    if bool(texts) != has_teacher:
        raise ConfigError("Unlabelled texts need a teacher, and a teacher needs unlabelled texts.")
    return [*map(str, texts)]


def _check_enough(rows: Named) -> None:
    if len({row.text for row in rows.values()}) < FEWEST_ROWS:
        raise ConfigError(
            f"Learning needs at least {FEWEST_ROWS} different texts, and better a hundred. "
            "Pass fewer to extract, as examples."
        )


def _numbered(rows: Iterable[Any]) -> Iterable[tuple[str, Any]]:
    return ((f"Row {number}", row) for number, row in enumerate(rows, 1))


def _divided(rows: Named, share: float, seed: int) -> tuple[Named, Named]:
    """Those to train on, and those to keep back. A text that comes twice is never in both."""
    texts = [*dict.fromkeys(row.text for row in rows.values())]
    count = min(max(round(share * len(texts)), 1), MOST_HELD_OUT, len(texts))
    back = set(random.Random(seed).sample(texts, count))
    held_out = {name: row for name, row in rows.items() if row.text in back}
    return {name: row for name, row in rows.items() if name not in held_out}, held_out


def _card(
    answer: CompiledSchema, system: str | None, form: str, rows: Sequence[Labelled]
) -> AdapterCard:
    assert isinstance(answer.spec, JsonSchema)
    schema = json.loads(answer.spec.text)
    if form == "shortest":
        form = (
            "marks"
            if _suits_marks(schema, rows)
            else "short"
            if ShortFormat.suits(schema)
            else "json"
        )
    seen = frozenset(text_mark(row.text) for row in rows)
    document = SchemaDocument(answer.spec.text)
    taggers = FittedSources.fit([as_example(document, row) for row in rows]).taggers
    return AdapterCard(system, schema, usual_chars(rows), {**taggers}, form, STUDENT, seen=seen)


def _suits_marks(schema: Any, rows: Sequence[Labelled]) -> bool:
    marking = MarksFormat.of(schema, byte_vocabulary())
    if not marking or usual_chars(rows) > MARKED_CHARS:
        return False
    return sum(map(marking.can_write, rows)) >= MARKABLE_SHARE * len(rows)


def _lessons(reader: Reader, rows: Named) -> list[TrainingRow]:
    lessons = (lesson_of(reader, name, row) for name, row in rows.items())
    return [lesson for lesson in lessons if lesson.choices]


def _extract(
    llm: LLM, rows: Named, *, answer: CompiledSchema, **options: Any
) -> dict[str, Result[Any]]:
    texts = [row.text for row in rows.values()]
    results = llm.extract(texts, schema=Constraint(answer), **options)
    return dict(zip(rows, results, strict=True))


def _f1(rows: Named, results: Mapping[str, Result[Any]]) -> float | None:
    scores = Scores()
    for name, row in rows.items():
        scores.add(name, row.answer, results[name])
    f1: float | None = scores.total.figures()["f1"]
    return f1


def _disputes(result: Result[Any], row: Labelled) -> bool:
    return row_confidence(result) >= SURE and bool(Scores().add("", row.answer, result))
