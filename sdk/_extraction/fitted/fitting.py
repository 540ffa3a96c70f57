"""Fits the sources and the selector to the user's examples, once for each model and task.

The selector has to learn from texts that are as new to the model and to the taggers as the user's
will be. So some examples are kept from both, and read as any text is.
"""

import json
import random
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from typedraft._calls.dispatch import Steps, run_all
from typedraft._calls.options import Settings
from typedraft._extraction.findings import read_findings
from typedraft._extraction.fitted.priors import PRIOR
from typedraft._extraction.fitted.selector import Lesson, Selector, lessons_of
from typedraft._extraction.fitted.sources import Example, FittedSources
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.places import Places, ground
from typedraft._schemas.compiled import CompiledSchema
from typedraft.engine.handle import Loop
from typedraft.grammars.schema.document import Document

if TYPE_CHECKING:
    from typedraft._extraction.reader import Reader

TRIAL_TOKENS, TRIAL_SHARE = 7000, 0.4
"""The examples that are kept back have at most so many tokens, and are at most this share."""
REMEMBERED_TASKS = 8


class Judges(NamedTuple):
    sources: FittedSources
    selector: Selector


_lock = threading.Lock()
_known: WeakKeyDictionary[Loop, LRUCache[Any, Judges]] = WeakKeyDictionary()


def taught(
    reader: "Reader", rows: Sequence[Labelled], answer: CompiledSchema, settings: Settings
) -> Judges:
    engine, prompting = reader.plan.engine, settings.prompting
    task: tuple[Any, ...] = (
        engine.adapter,
        answer.spec,
        tuple(rows),
        prompting.system,
        prompting.describe_schema,
    )
    task += (prompting.reasoning_tokens, settings.locale, settings.params.cache_salt)
    with _lock:
        known = _known.setdefault(engine.loop, LRUCache(REMEMBERED_TASKS))
        judges = known.get(task)
    if judges is None:
        document = Document(json.dumps(reader.schema))
        examples = {row: as_example(document, row, answer.is_json, settings.locale) for row in rows}
        back = {row.text: row for row in _kept_back(reader, [*examples])}
        others = [example for row, example in examples.items() if row.text not in back]
        trial = Judges(FittedSources.fit(others), PRIOR)
        selector = calibrated(reader, trial, [examples[row] for row in back.values()])
        judges = Judges(
            FittedSources.fit([*examples.values()]) if back else trial.sources, selector
        )
        with _lock:
            known[task] = judges
    return judges


def as_example(
    document: Document, row: Labelled, is_json: bool = True, locale: str | None = None
) -> Example:
    label = read_findings(document, json.loads(row.answer) if is_json else row.answer, {})
    ground(label, places := Places(row.text, locale))
    return Example(places, label)


def calibrated(reader: "Reader", judges: Judges, unseen: Sequence[Example]) -> Selector:
    def tried(example: Example) -> Steps[list[Lesson]]:
        reading = yield from reader.consider(example.places.text, judges, is_trial=True)
        return [*lessons_of(reading.finding, reading.decisions, example.label.value)]

    lessons = run_all(reader.plan, [*map(tried, unseen)])
    return judges.selector.fitted([lesson for own in lessons for lesson in own])


def _kept_back(reader: "Reader", rows: Sequence[Labelled]) -> list[Labelled]:
    shown = {row.text for row in reader.prompts.shown}
    unseen = [row for row in rows if row.text not in shown]
    kept, tokens = [], 0
    for row in random.Random(0).sample(unseen, min(len(unseen), int(TRIAL_SHARE * len(rows)))):
        if (
            tokens := tokens + reader.prompts.count_tokens(row.text + row.answer) + 12
        ) > TRIAL_TOKENS:
            break
        kept.append(row)
    return kept
