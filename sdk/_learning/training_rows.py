"""Labelled rows as tokens, with the choices that the masks leave at each of the answer's."""

from typing import NamedTuple

import numpy as np

from typedraft._extraction.labelled import Labelled
from typedraft._extraction.reader import Reader
from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import ConfigError, ContextLengthError
from typedraft.grammars.verbatim import Passage

LISTED = 2000
"""With more tokens allowed than this, a choice counts as among all."""


class MaskedToken(NamedTuple):
    position: int
    token: int
    allowed: np.ndarray | None


class TrainingRow(NamedTuple):
    tokens: list[int]
    """What the model reads, up to its last choice."""
    choices: list[MaskedToken]


def lesson_of(reader: Reader, name: str, row: Labelled) -> TrainingRow:
    """In the very tokens that `extract` will ask with, and under its masks."""
    plan, vocabulary = reader.plan, reader.plan.engine.tokenizer.vocabulary
    shown, written = reader.form.exchange(Labelled(row.text.strip(), row.answer))
    answer = vocabulary.encode((" " * plan.opens_with_space + written).encode())
    framed, end = reader.prompts.prompt(shown), max(vocabulary.end_ids)
    try:
        prompt = plan.prompts.encode(framed, [], may_call=False)
        plan.engine.check_prompt(len(prompt) + len(answer))
    except ContextLengthError as error:
        raise ConfigError(f"{name} is too long to learn from. {error}") from None
    recipe = plan.recipe(prompt, Passage(shown), plan.spellings(framed))
    assert recipe
    matcher, choices, is_held = recipe.matcher(plan.engine.compiler), [], True
    for position, token in enumerate([*answer, end], len(prompt) - 1):
        allowed = None
        if is_held:
            ends = [end] * matcher.is_accepting()
            allowed = _listed(matcher.mask() & vocabulary.text_mask, [token, *ends])
            # The masks may split a forced stretch otherwise than the tokenizer does.
            is_held = token == end or matcher.consume(token)
        if allowed is None or len(allowed) > 1:
            choices.append(MaskedToken(position, token, allowed))
    return TrainingRow(
        (prompt.tokens + answer)[: choices[-1].position + 1] if choices else [], choices
    )


def _listed(mask: Bitmask, also: list[int]) -> np.ndarray | None:
    ids = np.flatnonzero(bitmask.to_flags(mask))
    return np.union1d(ids, also).astype(np.int32) if len(ids) <= LISTED else None
