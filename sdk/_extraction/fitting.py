"""Fits the sources and the selector to the user's examples, once for each model and task.

The selector has to learn from texts that are as new to the model and to the taggers as the user's
will be. So some examples are kept from both, and read as any text is.
"""

import json
import random
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from typedraft._calls.dispatch import Steps, run_all
from typedraft._calls.options import Settings
from typedraft._calls.plan import Plan
from typedraft._extraction.findings import read_findings
from typedraft._extraction.fitted.priors import PRIOR
from typedraft._extraction.fitted.selector import LabelledDecision, Selector, labelled_decisions
from typedraft._extraction.fitted.sources import Example, FittedSources
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.places import Places, ground
from typedraft._extraction.prompts import Prompts
from typedraft._schemas.compiled import CompiledSchema
from typedraft.engine.handle import Loop
from typedraft.grammars.schema.document import SchemaDocument

TRIAL_TOKENS, TRIAL_SHARE = 7000, 0.4
"""The examples that are kept back have at most so many tokens, and are at most this share."""
REMEMBERED_TASKS = 8


class FittedModels(NamedTuple):
    sources: FittedSources
    selector: Selector


class TrialReader(Protocol):
    """What fitting needs of the reader, to try the models on examples that were kept back."""

    plan: Plan
    prompts: Prompts
    schema: Any

    def consider(self, text: str, fitted: FittedModels, *, is_trial: bool) -> Steps[Any]: ...


_lock = threading.Lock()
_known: WeakKeyDictionary[Loop, LRUCache[Any, FittedModels]] = WeakKeyDictionary()


def fitted_models(
    reader: TrialReader, rows: Sequence[Labelled], answer: CompiledSchema, settings: Settings
) -> FittedModels:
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
        fitted = known.get(task)
    if fitted is None:
        document = SchemaDocument(json.dumps(reader.schema))
        examples = {row: as_example(document, row, answer.is_json, settings.locale) for row in rows}
        back = {row.text: row for row in _kept_back(reader, [*examples])}
        others = [example for row, example in examples.items() if row.text not in back]
        trial = FittedModels(FittedSources.fit(others), PRIOR)
        selector = calibrated(reader, trial, [examples[row] for row in back.values()])
        fitted = FittedModels(
            FittedSources.fit([*examples.values()]) if back else trial.sources, selector
        )
        with _lock:
            known[task] = fitted
    return fitted


def as_example(
    document: SchemaDocument, row: Labelled, is_json: bool = True, locale: str | None = None
) -> Example:
    label = read_findings(document, json.loads(row.answer) if is_json else row.answer, {})
    ground(label, places := Places(row.text, locale))
    return Example(places, label)


def calibrated(reader: TrialReader, fitted: FittedModels, unseen: Sequence[Example]) -> Selector:
    def tried(example: Example) -> Steps[list[LabelledDecision]]:
        reading = yield from reader.consider(example.places.text, fitted, is_trial=True)
        return [*labelled_decisions(reading.finding, reading.decisions, example.label.value)]

    lessons = run_all(reader.plan, [*map(tried, unseen)])
    return fitted.selector.fitted([lesson for own in lessons for lesson in own])


def _kept_back(reader: TrialReader, rows: Sequence[Labelled]) -> list[Labelled]:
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
