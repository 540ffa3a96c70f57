"""Gathers the results of a call in the order of its prompts."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from typedraft._prompts.messages import as_batch
from typedraft._requests.attempts import Task
from typedraft._requests.dispatch import Call, Event
from typedraft._requests.result import Result


class Batch:
    """One prompt is a batch too, whose result comes back alone."""

    def __init__(self, task: Task, prompt: Any) -> None:
        prompts = as_batch(prompt)
        self._is_one, self._n = prompts is None, task.settings.params.n
        self._total = self._n * (1 if prompts is None else len(prompts))
        self._call = Call(task, [prompt] if prompts is None else prompts)
        self._show = task.settings.progress and len(prompts or ()) * self._n > 1
        self._finished: dict[int, Result[Any]] = {}
        self._bar: tqdm[Any] | None = None

    def run(self) -> "Batch":
        with self._progress(), contextlib.closing(self._call.run()) as events:
            for event in events:
                self._keep(event)
        return self

    async def run_async(self) -> "Batch":
        with self._progress():
            async with contextlib.aclosing(self._call.run_async()) as events:
                async for event in events:
                    self._keep(event)
        return self

    def results(self) -> Any:
        samples = [self._finished[index] for index in range(self._total)]
        for first in range(0, self._total, self._n):
            samples[first]._others = samples[first + 1 : first + self._n]
        return samples[0] if self._is_one else samples[:: self._n]

    def values(self) -> Any:
        results = self.results()
        if self._is_one:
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

    @contextlib.contextmanager
    def _progress(self) -> Iterator[None]:
        if not self._show:
            yield
            return
        with tqdm(total=self._total, desc="Generating", unit="prompt") as self._bar:
            yield

    def _keep(self, event: Event) -> None:
        assert isinstance(event.news, Result)
        self._finished[event.job] = event.news
        if self._bar:
            self._bar.update()
