"""A turn that holds tool calls or an answer: its grammar, and reading it while it grows."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from typedraft.decoding.errors import OutputValidationError
from typedraft.grammars import expr as e
from typedraft.grammars.expr import Abilities, Expr, Lit, Ref, Rules
from typedraft.grammars.pattern import parse_pattern
from typedraft.grammars.specs import ToolTurn
from typedraft.grammars.tags import text_with_islands
from typedraft.grammars.tools.arguments import read_arguments
from typedraft.grammars.tools.formats import FORMATS

ARGUMENTS_START = {"python": "(", "gemma": "{"}
"""Where a head ends with the name, this tells it from the start of a longer name."""


def turn_grammar(
    spec: ToolTurn,
    arguments: Mapping[str, Expr],
    answer: Expr | None,
    abilities: Abilities,
    rules: Rules,
) -> Expr:
    """`arguments` has each tool's grammar by its name. With no `answer`, that is free text."""
    form = FORMATS[spec.format]
    added = e.optional(parse_pattern(form.before_tail).tree) if form.before_tail else e.EMPTY
    tail = e.lexeme(e.seq(added, Lit(form.tail)))

    def one_call(before: str, skip: int = 0) -> Expr:
        def heads(name: str) -> Expr:
            return e.alt(*(Lit((before + head)[skip:]) for head in form.spellings(name)))

        return e.alt(*(e.seq(heads(name), value, tail) for name, value in arguments.items()))

    def calls(skip: int) -> Expr:
        """Without their first `skip` characters."""
        if not spec.max_calls:
            return e.NOTHING
        rules["another_call"] = one_call(form.separator)
        more = e.repeat(Ref("another_call"), 0, spec.max_calls - 1)
        declined = e.NOTHING if spec.required or not form.no_calls else Lit(form.no_calls[skip:])
        return e.alt(e.seq(one_call(form.opening, skip), more, Lit(form.closing)), declined)

    if form.answer_opening and spec.max_calls and not spec.required:
        answer = e.lexeme(e.not_starting_with(form.tags)) if answer is None else answer
        return e.alt(calls(0), e.seq(Lit(form.answer_opening), answer))
    if spec.required or answer is not None:
        return e.alt(calls(0), e.NOTHING if answer is None or spec.required else answer)
    if not form.trigger:
        heads = [head for name in arguments for head in form.spellings(name)]
        return e.alt(calls(0), e.lexeme(e.not_starting_with([*heads, *form.tags])))
    text = text_with_islands({form.trigger: calls(len(form.trigger))}, abilities, rules, last=True)
    if not form.never_starts_text:
        return text
    return e.alt(calls(0), e.seq(e.lexeme(~e.one_of(form.never_starts_text)), e.optional(text)))


@dataclass
class Turn:
    """What a turn's text says so far. More text only ever adds to the answer and to the calls."""

    answer: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    """Each call's name, and as much of its arguments' JSON as there is."""
    calling: bool = False
    """Whether the calls have begun, even if none has a name yet."""
    ends: list[int] = field(default_factory=list)
    """Where in the text each whole call ends."""


def read_turn(spec: ToolTurn, text: str, *, final: bool = False) -> Turn:
    """Until the text is `final`, what may turn out to begin the calls is held back."""
    form = FORMATS[spec.format]
    heads = {head: (name, schema) for name, schema in spec.tools for head in form.spellings(name)}
    follows, start = ARGUMENTS_START.get(form.syntax, ""), 0
    if form.answer_opening and form.answer_opening.startswith(text[: len(form.answer_opening)]):
        return Turn(text[len(form.answer_opening) :])
    if spec.answer is None and form.trigger and not spec.required:
        if (start := text.find(form.trigger)) < 0:
            held = next(
                n for n in range(len(form.trigger), -1, -1) if text.endswith(form.trigger[:n])
            )
            return Turn(text if final else text[: len(text) - held].rstrip())
    elif not spec.required:
        openings = [form.opening + head for head in heads] + [form.no_calls] * bool(form.no_calls)
        if not (spec.max_calls and text.startswith(tuple(openings))):
            undecided = not final and any(opening.startswith(text) for opening in openings)
            return Turn("" if undecided else text)
    turn, at, before = Turn(text[:start].rstrip(), calling=True), start, form.opening
    tail = re.compile(f"({form.before_tail})?{re.escape(form.tail)}")
    while head := next((h for h in heads if text.startswith(before + h + follows, at)), None):
        name, schema = heads[head]
        arguments = read_arguments(form.syntax, text, at + len(before + head), schema)
        turn.calls.append((name, arguments.json))
        if not (arguments.json and (ended := tail.match(text, arguments.end))):
            break
        at, before = ended.end(), form.separator
        turn.ends.append(at)
    return turn


def before_loop(spec: ToolTurn, text: str) -> str:
    """If `text` has some call twice, the whole turn that ends before the repeat. Else empty."""
    turn = read_turn(spec, text, final=True)
    for count, call in enumerate(turn.calls):
        if call in turn.calls[:count]:
            return text[: turn.ends[count - 1]] + FORMATS[spec.format].closing
    return ""


def parse_turn(
    spec: ToolTurn,
    text: str,
    tools: Mapping[str, Callable[[str], Any]],
    answer: Callable[[str], Any],
) -> tuple[Any, list[tuple[str, Any]]]:
    """The validated answer, and the name and validated arguments of each call."""
    form, turn = FORMATS[spec.format], read_turn(spec, text, final=True)
    if not turn.calling:
        return answer(turn.answer), []
    if turn.calls:
        is_whole = len(turn.ends) == len(turn.calls) and text[turn.ends[-1] :] == form.closing
    else:
        is_whole = bool(form.no_calls) and text.endswith(form.no_calls)
    if not (is_whole and spec.required <= len(turn.calls) <= spec.max_calls):
        raise OutputValidationError(
            f"The output is not {int(spec.required)} to {spec.max_calls} calls out of "
            f"{', '.join(tools)}."
        )
    calls = []
    for name, arguments in turn.calls:
        try:
            calls.append((name, tools[name](arguments)))
        except OutputValidationError as error:
            raise OutputValidationError(f"In the call to {name}: {error}") from error.__cause__
    return turn.answer if spec.answer is None else None, calls
