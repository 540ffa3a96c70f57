"""A call's progress as one stream of deltas, which each protocol writes in its own way."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from typedraft import Result
from typedraft._interface.calls import (
    Dispatcher,
    PartialReader,
    Plan,
    SamplesOf,
    as_message_part,
    content_of,
    new_call_id,
)
from typedraft.decoding.errors import TruncatedError
from typedraft.decoding.sampler import TokenLogprob
from typedraft.engine.request import Update


class CallDelta(NamedTuple):
    number: int
    id: str
    name: str
    arguments: str
    """The next piece of their JSON."""
    is_first: bool = True


@dataclass(frozen=True)
class Delta:
    """What a sample has added, in this order. Without streaming, a sample is one delta."""

    sample: int
    thought: str
    text: str
    calls: Sequence[CallDelta]
    logprobs: Sequence[TokenLogprob]
    result: Result[Any] | None
    """On the last. Its error can only be that it was cut: any other is raised."""


async def deltas(
    plan: Plan, prompts: list[Any], samples_of: SamplesOf | None
) -> AsyncGenerator[Delta, None]:
    """With `samples_of`, the results are at hand, and nothing is generated."""
    is_streamed, n = plan.stream and not samples_of, plan.settings.params.n
    samples = [_Sample(plan, each) for each in prompts for _ in range(n * is_streamed)]
    async with contextlib.aclosing(Dispatcher(plan, prompts, samples_of).run_async()) as events:
        async for index, item in events:
            if isinstance(item, Result):
                if item.error and not isinstance(item.error, TruncatedError):
                    raise item.error
                yield samples[index].read(index, item) if is_streamed else _whole(index, item)
            else:
                samples[index].logprobs += item.logprobs
                if not item.output:  # then the result follows, and may be a refusal
                    yield samples[index].read(index, item)


def _whole(index: int, result: Result[Any]) -> Delta:
    calls = [
        CallDelta(number, call.id, call.name, as_message_part(call)["function"]["arguments"])
        for number, call in enumerate(result.tool_calls)
    ]
    thought, logprobs = result.reasoning or "", result.logprobs or ()
    return Delta(index, thought, content_of(result), calls, logprobs, result)


class _Sample:
    """What has been sent of a streaming one."""

    def __init__(self, plan: Plan, prompt: Any) -> None:
        self.logprobs: list[TokenLogprob] = []
        """Those that wait for something to be sent with."""
        self._reader = PartialReader(plan, prompt, parse=False)
        self._thought_chars = 0
        self._ids: list[str] = []
        self._argument_chars: defaultdict[int, int] = defaultdict(int)

    def read(self, index: int, item: Update | Result[Any]) -> Delta:
        piece = self._reader.read(item)
        thought = ((piece and piece.reasoning) or "")[self._thought_chars :]
        self._thought_chars += len(thought)
        text, calls = piece.delta if piece else "", [*self._calls()]
        result, logprobs = item if isinstance(item, Result) else None, []
        if thought or text or calls or result:
            logprobs, self.logprobs = self.logprobs, []
        return Delta(index, thought, text, calls, logprobs, result)

    def _calls(self) -> Iterator[CallDelta]:
        for number, (name, arguments) in enumerate(self._reader.turn.calls):
            if is_first := number == len(self._ids):
                self._ids.append(new_call_id())
            if (more := arguments[self._argument_chars[number] :]) or is_first:
                self._argument_chars[number] = len(arguments)
                yield CallDelta(number, self._ids[number], name, more, is_first)
