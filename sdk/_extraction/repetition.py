"""Ends an output that goes round in circles. If that is in a list, the next field is still read."""

import contextlib
import json
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from typedraft._calls.attempts import Sample
from typedraft._calls.plan import Plan
from typedraft._extraction.places import Places, are_repeats
from typedraft.decoding.errors import SchemaError
from typedraft.decoding.repetition import LOOP_TOKENS, LoopWatch
from typedraft.decoding.sampler import TokenLogprob
from typedraft.engine.request import Output, Request, request_ids, total_usage
from typedraft.grammars.json_text import json_tokens, leaves, value_end
from typedraft.grammars.matcher import PrintedGrammar

REPEATS_IN_A_LOOP = 3
LONGEST_ROUND = LOOP_TOKENS + 64
"""Room for a loop, and for some tokens before it."""
CLOSERS = ("],", "]}", "]]", "]")
"""As much as the grammar allows is written at once, so that it is split into the usual tokens."""


def without_loops(
    sample: Sample, plan: Plan, places: Places, usual_tokens: int, *, has_lists: bool
) -> Sample:
    """The output is written in rounds, and looked at after each. Most end in the first."""
    try:
        request = next(sample)
        while True:
            output = yield from _in_rounds(request, plan, places, usual_tokens, has_lists)
            request = sample.send(output)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


def _in_rounds(
    request: Request, plan: Plan, places: Places, usual_tokens: int, has_lists: bool
) -> Generator[Request, Output, Output]:
    if request.continuations is not None or (request.grammar and request.grammar.consumed):
        return (yield request)
    assert request.grammar and request.grammar.source and request.params.max_tokens
    info, vocabulary = plan.engine.info, plan.engine.tokenizer.vocabulary
    room = info.context - len(request.prompt)
    left, total = request.params.max_tokens, Output()
    round_tokens = min(usual_tokens, LONGEST_ROUND)
    while True:
        kept = [entry.token_id for entry in total.logprobs]
        seconds = request.seconds_left and request.seconds_left - total.usage.total_seconds
        output = yield replace(
            request,
            id=next(request_ids),
            prompt=request.prompt.extended(kept),
            params=replace(request.params, max_tokens=min(left, round_tokens), min_tokens=0),
            grammar=replace(request.grammar, consumed=(*request.grammar.consumed, *kept)),
            noise_key=b"%s/%d" % (request.noise_key, len(kept)),
            seconds_left=seconds,
        )
        if kept:
            tokens = kept + output.token_ids
            text = vocabulary.decode(tokens).decode(errors="ignore")
            output = replace(
                output,
                text=text.removeprefix(" " * plan.opens_with_space),
                token_ids=tokens,
                logprobs=total.logprobs + output.logprobs,
                kept=total.kept | {len(kept) + at: share for at, share in output.kept.items()},
                usage=total_usage(total.usage, output.usage),
            )
        left -= round_tokens
        if output.finish_reason != "length" or left <= 0:
            return output
        total, is_looping = output, _is_looping(request.grammar.source, output.logprobs)
        if has_lists and (is_looping or len(output.token_ids) >= usual_tokens):
            total = _cut_short(request, plan, output, places)
        if is_looping and total is output and plan.settings.params.max_tokens is None:
            return replace(output, looped=True)
        if len(total.logprobs) >= room:
            return output


def _is_looping(source: PrintedGrammar, logprobs: list[TokenLogprob]) -> bool:
    """The engine's own guard is off for a request with a `max_tokens`, as each round is."""
    watch = LoopWatch(source.repeats)
    return any(watch.add([entry.token_id]) for entry in logprobs)


def _cut_short(request: Request, plan: Plan, output: Output, places: Places) -> Output:
    """The output with its looping list closed, or as it is."""
    assert request.grammar
    vocabulary, value = plan.engine.tokenizer.vocabulary, plan.split(output.text)[1]
    if (end := _end_of_sense(value, places)) is None:
        return output
    written = vocabulary.decode(output.token_ids)
    end = written.rfind(value.encode()) + len(value[:end].encode())
    starts = [*accumulate((len(vocabulary.pieces[t]) for t in output.token_ids), initial=0)]
    count = sum(start < end for start in starts) - 1
    for closer in CLOSERS:
        added = vocabulary.encode(written[starts[count] : end] + closer.encode())
        with contextlib.suppress(SchemaError):
            consumed = (*request.grammar.consumed, *output.token_ids[:count], *added)
            replace(request.grammar, consumed=consumed).matcher(plan.engine.compiler)
            logprobs = output.logprobs[:count] + [TokenLogprob(token, 0.0) for token in added]
            kept = {at: share for at, share in output.kept.items() if at < count}
            return replace(output, logprobs=logprobs, kept=kept)
    return output


def _end_of_sense(text: str, places: Places) -> int | None:
    """In cut JSON with a list that loops, where the last item ends that was no repeat."""
    for start in _open_lists(text):
        items, ends = [], []
        for item, end in _items(text, start):
            items.append(item)
            ends.append(end)
        # A list of labels repeats itself, but has no more items than its text has words.
        copies = [[x for _, x in leaves(item) if not isinstance(x, bool | None)] for item in items]
        repeats = are_repeats([*zip(items, copies, strict=True)], places)
        if len(items) > len(places.text.split()):
            repeats = [item in items[:index] for index, item in enumerate(items)]
        if sum(repeats) >= REPEATS_IN_A_LOOP:
            return max(end for end, is_repeat in zip(ends, repeats, strict=True) if not is_repeat)
    return None


def _open_lists(text: str) -> list[int]:
    stack = []
    for token in json_tokens(text):
        if token[0] in ("[", "{"):
            stack.append(token)
        elif token[0] in ("]", "}"):
            stack.pop()
    return [token.end() for token in stack if token[0] == "["]


def _items(text: str, start: int) -> Iterator[tuple[Any, int]]:
    """The whole ones of a list that is cut, each with its end."""
    while (end := value_end(text, start)) < len(text):
        yield _value_of(text[start:end]), end
        if not text.startswith(",", end):
            return
        start = end + 1


def _value_of(item: str) -> Any:
    """One with a number that is still spelled as in the text stands for its string values."""
    try:
        return json.loads(item)
    except ValueError:
        tokens = [token[0] for token in json_tokens(item)]
        strings = (a for a, b in pairwise([*tokens, ""]) if a.startswith('"') and b != ":")
        return {item: [*map(json.loads, strings)]}
