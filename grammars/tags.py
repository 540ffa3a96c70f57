"""Free text with constrained islands: its grammar, and reading it back."""

import re
from collections.abc import Mapping

from typedraft.decoding.errors import OutputValidationError
from typedraft.grammars import budget
from typedraft.grammars import expr as e
from typedraft.grammars.expr import Abilities, Expr, Lit, Ref, Rules
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.schema.validation import DECODER
from typedraft.grammars.specs import StructuralTags, Tagged


def tags_grammar(
    spec: StructuralTags, values: Mapping[str, Expr], abilities: Abilities, rules: Rules
) -> Expr:
    """`values` has the grammar of each tag's JSON, by the tag's `begin`."""
    islands = {
        trigger: e.alt(
            *(
                e.seq(Lit(tag.begin.removeprefix(trigger)), values[tag.begin], Lit(tag.end))
                for tag in spec.tags
                if tag.begin.startswith(trigger)
            )
        )
        for trigger in spec.triggers
    }
    return text_with_islands(islands, abilities, rules)


def text_with_islands(
    islands: dict[str, Expr], abilities: Abilities, rules: Rules, *, last: bool = False
) -> Expr:
    """Free text, in which a trigger is followed by its island. With `last`, that ends the text."""
    if abilities.intersection:
        return _by_lexemes(islands, last)
    return _by_automaton(islands, rules, last)


def _by_lexemes(islands: dict[str, Expr], last: bool) -> Expr:
    triggered = e.seq(e.ANY_TEXT, e.alt(*map(Lit, islands)), e.ANY_TEXT)
    overrun = e.seq(triggered, e.ANY_CHAR)
    stretches = (
        e.seq(e.lexeme(e.Both((e.seq(e.ANY_TEXT, Lit(trigger)),), (overrun,))), island)
        for trigger, island in islands.items()
    )
    plain = e.lexeme(e.Both((e.repeat(e.ANY_CHAR, 1),), (triggered,)))
    if last:
        return e.alt(*stretches, plain)
    return e.seq(e.repeat(e.alt(*stretches)), e.optional(plain))


def _by_automaton(islands: dict[str, Expr], rules: Rules, last: bool) -> Expr:
    """One rule for each start of a trigger that the text may end in."""
    starts = sorted({trigger[:n] for trigger in islands for n in range(len(trigger))})
    states = {start: Ref(f"text{index}") for index, start in enumerate(starts)}
    alphabet = sorted({char for trigger in islands for char in trigger})

    def after(text: str) -> Expr:
        while text not in islands and text not in states:
            budget.check()
            text = text[1:]
        if text in islands:
            return e.seq(islands[text], e.EMPTY if last else states[""])
        return states[text]

    for start, state in states.items():
        budget.check()
        moves = {c: target for c in alphabet if (target := after(start + c)) != states[""]}
        onward = e.alt(e.EMPTY, *(e.seq(Lit(char), target) for char, target in moves.items()))
        plain = ~e.one_of(moves)
        rules[state.rule] = (
            e.alt(onward, e.seq(plain, states[""])) if start else e.seq(e.repeat(plain), onward)
        )
    return states[""]


def read_tags(
    text: str, spec: StructuralTags, documents: Mapping[str, SchemaDocument]
) -> list[str | Tagged]:
    triggers = re.compile("|".join(map(re.escape, spec.triggers)))
    pieces: list[str | Tagged] = []
    at = 0
    while found := triggers.search(text, at):
        pieces.append(text[at : found.start()])
        try:
            [tag] = (tag for tag in spec.tags if text.startswith(tag.begin, found.start()))
            value, at = DECODER.raw_decode(text, found.start() + len(tag.begin))
            if not text.startswith(tag.end, at):
                raise ValueError(f"{tag.end!r} is missing")
        except (ValueError, RecursionError) as error:
            raise OutputValidationError(f"The tag at {found[0]!r} is broken: {error}.") from error
        documents[tag.begin].validate(value)
        pieces.append(Tagged(tag.begin, value))
        at += len(tag.end)
    return [piece for piece in (*pieces, text[at:]) if piece]
