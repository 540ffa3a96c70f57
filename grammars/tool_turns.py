"""A turn that holds tool calls or an answer: its grammar, and reading it while it grows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from typedraft.decoding.errors import OutputValidationError
from typedraft.grammars import expr as e
from typedraft.grammars.expr import Abilities, Expr, Lit, Ref, Rules
from typedraft.grammars.json_text import value_end
from typedraft.grammars.specs import ToolTurn
from typedraft.grammars.tags import text_with_islands
from typedraft.grammars.tool_formats import FORMATS


def turn_grammar(
    spec: ToolTurn,
    arguments: Mapping[str, Expr],
    answer: Expr | None,
    abilities: Abilities,
    rules: Rules,
) -> Expr:
    """`arguments` has each tool's grammar by its name. With no `answer`, that is free text."""
    form = FORMATS[spec.format]

    def one_call(before: str, skip: int = 0) -> Expr:
        heads = ((before + form.head(name))[skip:] for name in arguments)
        values = arguments.values()
        return e.alt(*(e.seq(Lit(h), v, Lit("}")) for h, v in zip(heads, values, strict=True)))

    def calls(skip: int) -> Expr:
        """Without their first `skip` characters."""
        if not spec.max_calls:
            return e.NOTHING
        rules["another_call"] = one_call(form.separator)
        more = e.repeat(Ref("another_call"), 0, spec.max_calls - 1)
        declined = e.NOTHING if spec.required or not form.no_calls else Lit(form.no_calls[skip:])
        return e.alt(e.seq(one_call(form.opening, skip), more, Lit(form.closing)), declined)

    if spec.required or answer is not None:
        return e.alt(calls(0), e.NOTHING if answer is None or spec.required else answer)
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


def read_turn(spec: ToolTurn, text: str, *, final: bool = False) -> Turn:
    """Until the text is `final`, what may turn out to begin the calls is held back."""
    form = FORMATS[spec.format]
    names = [name for name, _ in spec.tools]
    if spec.required:
        start = 0
    elif spec.answer is None:
        start = text.find(form.trigger)
        held = next(
            (n for n in range(len(form.trigger), 0, -1) if text[-n:] == form.trigger[:n]), 0
        )
        if start < 0:
            return Turn(text if final else text[: len(text) - held].rstrip())
    else:
        heads = [form.opening + form.head(name) for name in names] + [form.no_calls]
        start = 0
        if not (spec.max_calls and text.startswith(tuple(filter(None, heads)))):
            undecided = not final and any(head.startswith(text) for head in heads)
            return Turn("" if undecided else text)
    turn, at, before = Turn(text[:start].rstrip(), calling=True), start, form.opening
    while name := next((n for n in names if text.startswith(before + form.head(n), at)), None):
        at += len(before + form.head(name))
        end = value_end(text, at)
        turn.calls.append((name, text[at:end]))
        at, before = end + 1, form.separator
    return turn


def before_loop(spec: ToolTurn, text: str) -> str:
    """If `text` has some call twice, the whole turn that ends before the repeat. Else empty."""
    turn = read_turn(spec, text, final=True)
    for count, call in enumerate(turn.calls):
        if call in turn.calls[:count]:
            return turn.answer + FORMATS[spec.format].write(turn.calls[:count])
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
    whole = form.write(turn.calls) if turn.calls or spec.required else form.no_calls
    if not (whole and text.endswith(whole) and spec.required <= len(turn.calls) <= spec.max_calls):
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
