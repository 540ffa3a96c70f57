"""What the model is shown with a text, and how much text it is shown at once."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, islice

import numpy as np

from typedraft._calls.prompts.describe import describe
from typedraft._calls.prompts.messages import Framed, Message, message_of
from typedraft._extraction.adapter_card import AdapterCard
from typedraft._extraction.forms import AnswerFormat
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.similarity import TextIndex
from typedraft._schemas.compiled import CompiledSchema
from typedraft.engine.handle import Engine
from typedraft.grammars.json_text import leaves
from typedraft.grammars.spellings.prompt import spelled_kinds

FEWEST_EXAMPLES, EXAMPLE_TOKENS = 2, 1000
"""So many are shown, or as many more as have so many tokens."""
NEAR, NEAR_TOKENS = 0.35, 200
"""After those come the examples that are so like the text, up to so many tokens, since these are
not cached. One from the same sender teaches more than any other."""
CONSIDERED_EXAMPLES = 300
TURN_TOKENS = 12
"""About what a template adds for an example."""
PART_CHARS, LIST_CHARS, FEWEST_CHARS = 3000, 800, 300
"""A part has the first. Lists are found better in shorter parts."""
WHOLE_CHARS = 20_000
"""Up to this, the model first tries the whole text."""
TABLE_COLUMNS = 3
"""Lines with fewer are mostly labels and their values."""


class Prompts:
    """All texts begin with the same instructions and examples, which so are computed only once."""

    def __init__(
        self,
        engine: Engine,
        schema: CompiledSchema,
        form: AnswerFormat,
        card: AdapterCard | None,
        system: str | None,
        examples: Sequence[Labelled] = (),
        describes: bool = True,
        locale: str | None = None,
    ) -> None:
        self._vocabulary = engine.tokenizer.vocabulary
        self._usual = card.text_chars if card else usual_chars(examples)
        instruction, self.lead = describe(schema.spec) if describes and not card else ("", "")
        system = card.system if card and system is None else system
        opening = "\n\n".join(filter(None, (system, instruction)))
        self._share = (
            max(engine.info.context - self.count_tokens(opening) - 4 * TURN_TOKENS, 0) // 3
        )
        """The tokens that the examples, the text and the answer may each count on."""
        self._messages = [message_of("system", opening)] if opening else []
        self._system, self._locale = system, locale
        self._described = schema if instruction and not examples else None
        self._form, self._examples = form, examples
        self.shown = self._chosen(examples)
        self._messages += self._turns(self.shown)
        self._near_tokens = min(NEAR_TOKENS, self._share - sum(map(self._length, self.shown)))

    def prompt(self, text: str, added: Sequence[Message] = (), *, is_trial: bool = False) -> Framed:
        """A trial is of an example's own text, and so is not shown that example."""
        shown = text.replace("\r\n", "\n")
        # Examples and adapters have taught the model the text as it is.
        question = message_of("user", _with_bars(shown) if self._described else shown)
        if (schema := self._described) and (
            copied := spelled_kinds(text, schema.grammar, self._locale)
        ):
            instruction = describe(schema.spec, copied).instruction
            opening = message_of("system", "\n\n".join(filter(None, (self._system, instruction))))
            return Framed([opening, question, *added], text, copied)
        near = self._turns(self._nearest(text, is_trial)) if self._examples else []
        return Framed([*self._messages, *near, question, *added], text)

    def sizes(self, *, has_lists: bool) -> tuple[int, int, int]:
        """In characters: the longest text that is only read whole, the longest that is tried whole,
        and a longer one's parts. A model that has seen answers is kept to texts like theirs."""
        if has_lists and self._usual:
            size = max(self._usual, FEWEST_CHARS)
            return 2 * size, 2 * size, size
        whole = max(PART_CHARS, 2 * self._usual)
        return whole, max(whole, WHOLE_CHARS), LIST_CHARS if has_lists else whole

    def chars_that_fit(self, text: str, shares: int = 1) -> int:
        """How much of its start the context has room for."""
        tokens, room = self._vocabulary.encode(text.encode(errors="replace")), shares * self._share
        if len(tokens) <= room or not room:  # with no room, the prompt is refused
            return len(text)
        return len(self._vocabulary.decode(tokens[:room]).decode(errors="ignore"))

    def count_tokens(self, text: str) -> int:
        return len(self._vocabulary.encode(text.encode(errors="replace")))

    def _turns(self, rows: Sequence[Labelled]) -> list[Message]:
        return [
            turn
            for question, answer in map(self._form.exchange, rows)
            for turn in (message_of("user", question), message_of("assistant", self.lead + answer))
        ]

    def _length(self, row: Labelled) -> int:
        return self.count_tokens("".join(self._form.exchange(row))) + TURN_TOKENS

    @cached_property
    def _index(self) -> TextIndex:
        return TextIndex([row.text for row in self._examples])

    def _nearest(self, text: str, is_trial: bool) -> list[Labelled]:
        """The nearest comes last."""
        likeness, near = self._index.similarities(text), list[Labelled]()
        room = self._near_tokens
        for index in np.argsort(-likeness, kind="stable")[: np.count_nonzero(likeness >= NEAR)]:
            row = self._examples[index]
            if row in self.shown or (is_trial and self._form.shown(row.text) == text):
                continue
            if (room := room - self._length(row)) < 0:
                break
            near.insert(0, row)
        return near

    def _chosen(self, examples: Sequence[Labelled]) -> list[Labelled]:
        """In their own order. Each is the one that shows the most that has seldom been shown."""
        traits = {row: _traits(row) for row in islice(examples, CONSIDERED_EXAMPLES)}
        lengths = {row: self._length(row) for row in traits}
        common = Counter(trait for own in traits.values() for trait in own)
        shown: Counter[object] = Counter()
        chosen: list[Labelled] = []

        def worth(row: Labelled) -> float:
            return sum(common[trait] ** 0.5 / (1 + shown[trait]) ** 2 for trait in traits[row])

        while True:
            room = (
                self._share if len(chosen) < FEWEST_EXAMPLES else min(self._share, EXAMPLE_TOKENS)
            )
            room -= sum(lengths[row] for row in chosen)
            if not (fitting := [x for x in traits if x not in chosen and lengths[x] <= room]):
                return [row for row in traits if row in chosen]
            chosen.append(max(fitting, key=lambda row: worth(row) / lengths[row] ** 0.5))
            shown.update(traits[chosen[-1]])


def _with_bars(text: str) -> str:
    """Tables in Markdown's form, in which a model keeps the columns apart better than by tabs."""
    lines: list[str] = []
    for _, run in groupby(text.split("\n"), lambda line: "\t" in line):
        rows = [line.split("\t") for line in run]
        is_table = len(rows) > 1 and any(sum(map(bool, row)) >= TABLE_COLUMNS for row in rows)
        lines += [f"| {' | '.join(row)} |" if is_table else "\t".join(row) for row in rows]
    return "\n".join(lines)


def _traits(row: Labelled) -> set[object]:
    """Each field, with its value if that is no stretch of the text: a null, or a choice."""
    try:
        values = leaves(json.loads(row.answer))
    except ValueError:  # a choice or a pattern
        return {row.answer}
    return {(pointer, str(value) in row.text or value) for pointer, value in values}


def usual_chars(examples: Sequence[Labelled]) -> int:
    return int(np.quantile([len(each.text) for each in examples], 0.9)) if examples else 0
