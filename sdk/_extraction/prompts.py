"""What the model is shown with a text, and how much text it is shown at once."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np

from typedraft._extraction.adapter_card import AdapterCard
from typedraft._extraction.forms import Form
from typedraft._extraction.labelled import Labelled
from typedraft._prompts.describe import describe
from typedraft._prompts.messages import Message, message_of
from typedraft._schemas.compiled import CompiledSchema
from typedraft.engine.handle import Engine
from typedraft.grammars.json_text import leaves

FEWEST_EXAMPLES, EXAMPLE_TOKENS = 2, 1000
"""So many are shown, or as many more as have so many tokens."""
CONSIDERED_EXAMPLES = 300
TURN_TOKENS = 12
"""About what a template adds for an example."""
PART_CHARS, LIST_CHARS, FEWEST_CHARS = 3000, 800, 300
"""A part has the first. Lists are found better in shorter parts."""
WHOLE_CHARS = 20_000
"""Up to this, the model first tries the whole text."""


class Prompts:
    """All texts get the same instructions and examples, which so are computed only once."""

    def __init__(
        self,
        engine: Engine,
        schema: CompiledSchema,
        form: Form,
        card: AdapterCard | None,
        system: str | None,
        examples: Sequence[Labelled] = (),
        describes: bool = True,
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
        self.shown = self._chosen(examples, form)
        for question, answer in map(form.exchange, self.shown):
            self._messages.append(message_of("user", question))
            self._messages.append(message_of("assistant", self.lead + answer))

    def messages(self, text: str) -> list[Message]:
        return [*self._messages, message_of("user", text.replace("\r\n", "\n"))]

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

    def _chosen(self, examples: Sequence[Labelled], form: Form) -> list[Labelled]:
        """In their own order. Each is the one that shows the most that has seldom been shown."""
        traits = {row: _traits(row) for row in islice(examples, CONSIDERED_EXAMPLES)}
        lengths = {x: self.count_tokens("".join(form.exchange(x))) + TURN_TOKENS for x in traits}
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


def _traits(row: Labelled) -> set[object]:
    """Each field, with its value if that is no stretch of the text: a null, or a choice."""
    try:
        values = leaves(json.loads(row.answer))
    except ValueError:  # a choice or a pattern
        return {row.answer}
    return {(pointer, str(value) in row.text or value) for pointer, value in values}


def usual_chars(examples: Sequence[Labelled]) -> int:
    return int(np.quantile([len(each.text) for each in examples], 0.9)) if examples else 0
