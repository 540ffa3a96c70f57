"""Gathers the results of a call in the order of its prompts. One prompt's comes back alone."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from typedraft._calls.dispatch import Dispatcher, Event, SamplesOf
from typedraft._calls.plan import Plan
from typedraft._calls.prompts.messages import as_batch
from typedraft._calls.result import Result


def collect(
    plan: Plan, prompt: Any, samples_of: SamplesOf | None = None
) -> Result[Any] | list[Result[Any]]:
    with contextlib.closing(_Collector(plan, prompt)) as collector:
        with contextlib.closing(Dispatcher(plan, collector.prompts, samples_of).run()) as events:
            for event in events:
                collector.keep(event)
        return collector.results()


async def collect_async(
    plan: Plan, prompt: Any, samples_of: SamplesOf | None = None
) -> Result[Any] | list[Result[Any]]:
    with contextlib.closing(await asyncio.to_thread(_Collector, plan, prompt)) as collector:
        async with contextlib.aclosing(
            Dispatcher(plan, collector.prompts, samples_of).run_async()
        ) as events:
            async for event in events:
                collector.keep(event)
        return collector.results()


def values_of(results: Result[Any] | list[Result[Any]]) -> Any:
    if isinstance(results, Result):
        return results.value
    if not (failures := [(index, r.error) for index, r in enumerate(results) if r.error]):
        return [result.value for result in results]
    index, first = failures[0]
    error = type(first)(
        f"{len(failures)} of {len(results)} prompts failed; this error's `results` has them "
        f"all. At index {index}: {first}"
    )
    error.text, error.results = first.text, results
    raise error from first


class _Collector:
    def __init__(self, plan: Plan, prompt: Any) -> None:
        batch = as_batch(prompt)
        self.prompts = [prompt] if batch is None else batch
        self._is_batch, self._n = batch is not None, plan.settings.params.n
        self._finished: dict[int, Result[Any]] = {}
        self._bar: tqdm[Any] | None = None
        total = self._n * len(self.prompts)
        if plan.settings.progress and self._is_batch and total > 1:
            self._bar = tqdm(total=total, desc="Generating", unit="prompt", disable=None)

    def keep(self, event: Event) -> None:
        assert isinstance(event.item, Result)
        self._finished[event.sample] = event.item
        if self._bar:
            self._bar.update()

    def results(self) -> Result[Any] | list[Result[Any]]:
        samples = [result for _, result in sorted(self._finished.items())]
        results = [
            replace(samples[first], _others=samples[first + 1 : first + self._n])
            for first in range(0, len(samples), self._n)
        ]
        return results if self._is_batch else results[0]

    def close(self) -> None:
        if self._bar:
            self._bar.close()
