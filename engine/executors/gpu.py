"""Runs the spans of a step on a GPU: a graph replay, masks and sampling, then one wait."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from typedraft.decoding import bitmask, noise
from typedraft.decoding.errors import ModelError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import GREEDY, Logits, Sampler, TokenLogprob
from typedraft.decoding.spans import Drawn, Row, Span, Verdict, verify
from typedraft.engine.executors.local import LocalExecutor, Model, flatten
from typedraft.engine.kernels.cuda import launch as gpu
from typedraft.engine.kernels.cuda.step_buffers import Staged, StepBuffers

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)

Replay: TypeAlias = Callable[[], Tensor]


class GpuExecutor(LocalExecutor):
    """Under Triton's interpreter the device is the CPU, and a "graph" runs its code again."""

    def __init__(
        self, model: Model, blocks: int, block_size: int, max_tokens: int, *, graphs: bool
    ) -> None:
        kernels, spec = model.kernels, model.spec
        assert isinstance(kernels, gpu.TritonKernels)
        self._kernels: gpu.TritonKernels = kernels
        device = self._device = kernels.device
        super().__init__(model, blocks, block_size)
        self._model = model
        self._buffers = StepBuffers(device, max_tokens, min(blocks, -(-spec.context // block_size)))
        self._masks = Staged(device, torch.int32, max_tokens, bitmask.word_count(spec.vocab_size))
        self._settings = Staged(device, torch.float64, max_tokens, 3)
        self._wanted = Staged(device, torch.int64, max_tokens)
        self._graphs: dict[int, Replay] = {}
        if graphs:
            with self._on_device():
                self._capture([size for size in GRAPH_SIZES if size <= max_tokens])

    def execute(self, spans: Sequence[Span]) -> list[Verdict]:
        """Rows whose sampling needs more than a temperature go to the CPU's sampler."""
        rows = [(span.sampler, row) for span in spans for row in span.rows]
        with self._on_device():
            logits = self._masked_logits(spans)
            for settings, (sampler, row) in zip(self._settings.host, rows, strict=False):
                settings[2] = (
                    temperature if (temperature := sampler.params.temperature) >= GREEDY else 0
                )
                if settings[2]:
                    settings[:2] = noise.position_key(
                        sampler.key, row.position - sampler.prompt_length
                    )
            wanted = [index for index, (sampler, _) in enumerate(rows) if not sampler.is_plain]
            self._wanted.host[: len(wanted)] = wanted
            drawn, whole = self._fetch(
                gpu.sample(logits, self._settings.send(len(rows))),
                logits[self._wanted.send(len(wanted))],
            )
        contents: list[Logits | Drawn] = [
            Drawn(TokenLogprob(int(token), logprob), int(likeliest))
            for token, logprob, likeliest in drawn.tolist()
        ]
        for index, row_logits in zip(wanted, whole.numpy(), strict=True):
            contents[index] = row_logits
        each = iter(contents)
        return [verify(span, list(islice(each, len(span.rows)))) for span in spans]

    def logits(self, spans: Sequence[Span]) -> list[Logits]:
        with self._on_device():
            return list(self._fetch(self._masked_logits(spans))[0].numpy())

    def run(self, spans: Sequence[Span]) -> None:
        with self._on_device():
            self._launch(spans)
            self._fetch()

    def close(self) -> None:
        self._graphs.clear()
        del self._model, self.cache, self.states
        torch.cuda.empty_cache()

    def _launch(self, spans: Sequence[Span]) -> Tensor:
        batch = self.batch_of(spans)
        size = min((size for size in self._graphs if size >= len(batch.token_ids)), default=None)
        self._kernels.inputs = self._buffers.load(batch, size)
        logits = self._graphs[size]() if size else self._forward_pass()
        return logits[: len(batch.logit_rows)]

    def _forward_pass(self) -> Tensor:
        logits: Tensor = self._model.forward(self.cache, self.states)
        return logits

    def _masked_logits(self, spans: Sequence[Span]) -> Tensor:
        logits = self._launch(spans)
        # The device is at work by now, so gathering the masks costs no time.
        masks = (row.mask.view(np.int32) for span in spans for row in span.rows)
        for words, mask in zip(self._masks.host, masks, strict=False):
            words[:] = mask
        return gpu.apply_bitmask(logits, self._masks.send(len(logits)))

    def _fetch(self, *tensors: Tensor) -> list[Tensor]:
        """Copies to the host, and waits for the device: the step's one synchronisation."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return copies

    def _capture(self, sizes: list[int]) -> None:
        """Largest first, so that the smaller graphs fit in the memory that it leaves."""
        pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        sampler = Sampler(SamplingParams(), b"", 0)
        self._buffers.load(flatten([Span([0], 0, 1, [0], sampler)], self.block_size), 1)
        for size in reversed(sizes):

            def forward(size: int = size) -> Tensor:
                self._kernels.inputs = self._buffers.views(size, size, size)
                return self._forward_pass()

            self._graphs[size] = forward if pool is None else _graph_of(forward, pool)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            torch.cuda.device(self._device if self._device.type == "cuda" else -1),
        ):
            yield


def _graph_of(forward: Replay, pool: "torch.cuda._POOL_HANDLE") -> Replay:
    forward()  # compiles the kernels, which cannot happen during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        logits = forward()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def memory_for_cache(model: Model, utilization: float, block_size: int, max_tokens: int) -> int:
    """The card's share, less what is in use and what the largest step needs."""
    device, length = model.kernels.device, min(max_tokens, model.spec.context)
    blocks = range(-(-length // block_size))
    mask = bitmask.from_ids([0], model.spec.vocab_size)
    rows = [Row(position + 1, mask) for position in range(length)]
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    trial = GpuExecutor(model, len(blocks), block_size, max_tokens, graphs=False)
    trial.execute([Span([0] * length, 0, length, blocks, Sampler(SamplingParams(), b"", 0), rows)])
    step = torch.cuda.max_memory_allocated(device) - before
    trial.close()
    free, total = torch.cuda.mem_get_info(device)
    # The graphs keep about as much again as the largest step takes.
    if (left := int(total * utilization) - (total - free) - 2 * step) <= 0:
        raise ModelError(
            f"{(total - free) / 1e9:.1f} of the GPU's {total / 1e9:.1f} GB are in use, which "
            "leaves no room for the KV cache. Raise gpu_memory_utilization, or use a smaller model."
        )
    return left
