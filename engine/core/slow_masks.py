"""Takes slow grammars out of the shared step. Their requests wait, and the others go on."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from typedraft.decoding.sampler import TokenLogprob
from typedraft.engine.core.sequence import Sequence
from typedraft.engine.limits import yield_to_the_kernels

THREADS = 2
WAIT_SECONDS = 0.005


class SlowMasks:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "typedraft-masks", yield_to_the_kernels)
        self._parked: dict[Sequence, tuple[TokenLogprob, Future[list[int]]]] = {}

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._parked

    def park(self, sequence: Sequence, sample: TokenLogprob) -> None:
        self._parked[sequence] = sample, self._threads.submit(sequence.advance, sample)

    def take_ready(self) -> Iterator[tuple[Sequence, TokenLogprob, Future[list[int]]]]:
        for sequence in [s for s, (_, forced) in self._parked.items() if forced.done()]:
            yield sequence, *self._parked.pop(sequence)

    def wait(self) -> None:
        """Briefly, so that the loop still sees new requests and timeouts."""
        wait([forced for _, forced in self._parked.values()], WAIT_SECONDS, FIRST_COMPLETED)

    def forget(self, sequence: Sequence) -> None:
        if parked := self._parked.pop(sequence, None):
            parked[1].cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
