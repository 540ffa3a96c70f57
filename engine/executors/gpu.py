"""Runs the spans of a step on a GPU: a graph replay, masks and sampling, then one wait."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from typedraft.decoding import bitmask, noise
from typedraft.decoding.errors import EngineClosedError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import GREEDY, Logits, Sampler, TokenLogprob
from typedraft.decoding.spans import Drawn, Row, Span, Verdict, verify
from typedraft.engine.executors.local import LocalExecutor, Model, flatten, nothing
from typedraft.engine.kernels.cuda import launch as gpu
from typedraft.engine.kernels.cuda.graphs import Recorder
from typedraft.engine.kernels.cuda.step_buffers import Shape, Staged, StepBuffers, shape_of
from typedraft.engine.kernels.interface import Outputs

GRAPH_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
TOKENS_PER_TILE = (1, 3, 8)
"""Each size has a graph for each: the fewer the tiles, the more the keys are split."""
SORTED_ROWS = 64
"""At a time, for top-k and top-p, which bounds the memory that they take."""


class GpuExecutor(LocalExecutor):
    """Under Triton's interpreter the device is the CPU."""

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
        self._settings = Staged(device, torch.float64, max_tokens, gpu.SETTINGS)
        self._cuts = Staged(device, torch.float64, max_tokens, 5)
        self._wanted = Staged(device, torch.int64, max_tokens)
        self._graphs: dict[Shape, Callable[[], Outputs[Tensor]]] = {}
        """The smallest first."""
        if graphs and kernels.graphs:
            with self._on_device():
                self._capture([size for size in GRAPH_TOKENS if size <= max_tokens])

    def execute(
        self, spans: Sequence[Span], meanwhile: Callable[[], None] = nothing
    ) -> list[Verdict]:
        """A row that needs more than a plain sample goes whole to the CPU's sampler."""
        rows = [(span.sampler, row) for span in spans for row in span.all_rows]
        with self._on_device():
            logits = self._masked_logits(spans)
            wanted = [
                i
                for i, (each, row) in enumerate(rows)
                if row.weighing or row.given or not each.is_plain
            ]
            self._wanted.host[: len(wanted)] = wanted
            drawn, whole = self._fetch(
                gpu.sample(logits, self._settings_for(rows, logits)),
                logits[self._wanted.send(len(wanted))],
                meanwhile=meanwhile,
            )
        contents: list[Logits | Drawn] = [
            Drawn(TokenLogprob(int(token), logprob), int(likeliest))
            for token, logprob, likeliest in drawn.tolist()
        ]
        for index, row_logits in zip(wanted, whole.numpy(), strict=True):
            contents[index] = row_logits
        each = iter(contents)
        return [verify(span, list(islice(each, len(span.all_rows)))) for span in spans]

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
        with contextlib.suppress(RuntimeError):  # the card may be lost
            torch.cuda.empty_cache()

    def _launch(self, spans: Sequence[Span]) -> Tensor:
        tokens, tiles = shape_of(batch := self.prepare(spans))
        padded = next((s for s in self._graphs if s.tokens >= tokens and s.tiles >= tiles), None)
        padded = padded if batch.is_text else None  # no graph reads pictures
        self._kernels.inputs = self._buffers.load(batch, padded).with_pictures(batch)
        logits, self.hidden_states = self._graphs[padded]() if padded else self._forward_pass()
        return logits[: len(batch.logit_rows)]

    def _settings_for(self, rows: Sequence[tuple[Sampler, Row]], logits: Tensor) -> Tensor:
        self._settings.host[: len(rows)] = 0, 0, 0, -np.inf
        cut = 0
        for index, (sampler, row) in enumerate(rows):
            if (params := sampler.params).temperature >= GREEDY:
                key = noise.position_key(sampler.key, row.position - sampler.prompt_length)
                self._settings.host[index, :3] = *key, params.temperature
            if sampler.cuts and sampler.is_plain:
                limits = params.min_p, min(params.top_k, self.vocab_size), params.top_p
                self._cuts.host[cut], cut = (index, params.temperature, *limits), cut + 1
        settings = self._settings.send(len(rows))
        for cuts in torch.split(self._cuts.send(cut), SORTED_ROWS) if cut else ():
            indices = cuts[:, 0].long()
            settings[indices, 3] = gpu.lowest_kept(logits[indices], cuts[:, 1:]).double()
        return settings

    def _forward_pass(self) -> Outputs[Tensor]:
        return self._model.forward(self.cache, self.states)

    def _masked_logits(self, spans: Sequence[Span]) -> Tensor:
        logits = self._launch(spans)
        # The device is at work by now, so gathering the masks costs no time.
        masks = (row.mask.view(np.int32) for span in spans for row in span.all_rows)
        for words, mask in zip(self._masks.host, masks, strict=False):
            words[:] = mask
        return gpu.apply_bitmask(logits, self._masks.send(len(logits)))

    def _fetch(self, *tensors: Tensor, meanwhile: Callable[[], None] = nothing) -> list[Tensor]:
        """Copies to the host, and waits for the device: the step's one synchronisation."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        meanwhile()
        self._wait()
        return copies

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _capture(self, sizes: list[int]) -> None:
        """Largest first, so that the smaller graphs fit in the memory that it leaves."""
        recorder, sampler = Recorder(self._device), Sampler(SamplingParams(), b"", 0)
        self._buffers.load(flatten([Span([0], 0, 1, [0], sampler)], self.block_size))
        shapes = {Shape(size, -(-size // each)) for size in sizes for each in TOKENS_PER_TILE}
        # A graph would otherwise keep logits of its own, which add up to gigabytes.
        logits = torch.empty(
            sizes[-1], self.vocab_size, dtype=self._kernels.dtype, device=self._device
        )

        def forward(shape: Shape) -> Outputs[Tensor]:
            self._kernels.inputs = self._buffers.views(shape.tokens, *shape)
            outputs = self._forward_pass()
            return outputs._replace(logits=logits[: shape.tokens].copy_(outputs.logits))

        graphs = {s: recorder.record(partial(forward, s)) for s in sorted(shapes, reverse=True)}
        self._graphs = dict(reversed(graphs.items()))
        self._wait()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with gpu.on_device(self._device):
                yield
        except RuntimeError as error:
            try:
                self._wait()
            except RuntimeError:  # CUDA now fails every call, until the process ends
                raise EngineClosedError(f"The GPU is lost. Restart the process. {error}") from error
            raise
