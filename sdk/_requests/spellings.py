"""Asks the model about the values of an output that the spellings alone leave open.

Between two readings of what it copied, it says which it prefers. And where it has written a value
that is not in the text, but like one that the text spells in another way, it may have slipped: 66
for 66,037. Or it may have computed it. So it writes that value again, with the text's spellings in
standard form. Only if that gives the text's own value does the first give way.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import replace

from typedraft._requests.follow_ups import from_where_they_differ, going_on, log_chances, shares
from typedraft._requests.plan import Plan
from typedraft.engine.request import Output, Request
from typedraft.grammars.spellings.conversion import Conversion, Edit
from typedraft.grammars.spellings.table import GUESS, Option, identity

VALUE_ENDS = (",", '"', "}", "]", ")", "<", "\n")
"""In every syntax, one of these follows a standard form."""
VALUE_TOKENS = 40


def settle(
    plan: Plan,
    request: Request,
    output: Output,
    conversion: Conversion,
    plainly: Callable[[], Request | None],
) -> Generator[Request, Output, None]:
    """Leaves each edit with one option. `plainly` gives the request with standard forms."""
    thought, value = plan.split(output.text)
    lead = " " * plan.opens_with_space + output.text.removesuffix(value)
    conversion.whole(value)
    chosen: dict[str, float] = {}
    for edit in (edit for edit in conversion.edits if edit.is_open):
        written = (lead + conversion.applied(value[: edit.start])).encode()
        if len(edit.options) > 1:
            yield from _choose(plan, request, written, edit, chosen)
        elif thought is None and (plain := plainly()):  # a thought would repeat the slip
            yield from _look_again(plan, plain, written, edit)
        edit.rivals = ()


def _choose(
    plan: Plan, request: Request, written: bytes, edit: Edit, chosen: dict[str, float]
) -> Generator[Request, Output, None]:
    """One text has one convention, so those that were `chosen` for earlier values hold."""
    odds = [chosen.get(option.convention, 0.0) for option in edit.options]
    if not any(odds):
        encode = plan.engine.tokenizer.vocabulary.encode
        texts = [encode(written + option.form.encode()) for option in edit.options]
        scores = yield from log_chances(plan.engine, *from_where_they_differ(request, texts))
        chances = shares(scores or [0.0] * len(odds))
        odds = [option.prior * chance for option, chance in zip(edit.options, chances, strict=True)]
        odds = [each / sum(odds) for each in odds]
    best = edit.options[odds.index(max(odds))]
    if best.convention:
        chosen.setdefault(best.convention, max(odds))
    edit.options, edit.certainty = (best,), min(edit.certainty, max(odds))


def _look_again(
    plan: Plan, plain: Request, written: bytes, edit: Edit
) -> Generator[Request, Output, None]:
    before = plan.engine.tokenizer.vocabulary.encode(written)
    if len(plain.prompt) + len(before) >= plan.engine.info.context:
        return
    asking = going_on(plain, before, stop=VALUE_ENDS, max_tokens=VALUE_TOKENS)
    again = yield replace(asking, top_logprobs=0)
    if again.error:
        return
    kind = edit.slot.kind
    meant = identity(kind, again.text.strip())
    if meant == identity(kind, edit.options[0].form):
        edit.certainty = 1.0
    elif rival := next((x for x in edit.rivals if identity(kind, x.form) == meant), None):
        chance = math.exp(sum(entry.logprob for entry in again.logprobs))
        edit.options, edit.certainty = (Option(rival.form),), min(chance, GUESS)
    else:
        edit.certainty = min(edit.certainty, GUESS)
