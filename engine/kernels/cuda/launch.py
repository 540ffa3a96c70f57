"""The kernels on an NVIDIA GPU: cuBLAS for the linear layers, and Triton for the rest."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.runtime.errors import OutOfResources

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.cuda import triton_recurrent as recurrent
from typedraft.engine.kernels.cuda import triton_source as source
from typedraft.engine.kernels.cuda.step_buffers import TILE
from typedraft.engine.kernels.interface import Activation, Attention, Linear, Norm, Recurrence
from typedraft.engine.kernels.reference import TorchOps

BUSY_PROGRAMS = 256
"""With fewer attention programs than this, the keys are split to fill the card."""
MAX_SPLITS = 16
STRETCH = 4096
MAX_HEAD_DIM = 512
KEY_TILE_BYTES = 16384
SETTINGS = 4
"""Of a row that is sampled: its two key words, its temperature, and its lowest logit."""


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    if all(grid):
        kernel[grid](*arguments, **constants)


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Whatever modes the caller's thread is in."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        yield


class TritonKernels(TorchOps):
    """`GpuExecutor` sets `inputs`, and applies the masks after the forward pass."""

    name = "triton"
    is_asynchronous = True

    def __init__(
        self, device: str, dtype: str, cache_dtype: str | None = None, *, graphs: bool = True
    ) -> None:
        self.device, self.dtype = torch.device(device), getattr(torch, dtype)
        self.cache_dtype = cache_dtype or dtype
        self.graphs = graphs
        """Whether they work on this card."""
        self._too_large: set[tuple[int, ...]] = set()

    def normalise(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None or norm.groups > 1:
            return super().normalise(x, norm)
        out, width = torch.empty_like(x), x.shape[1]
        block = next_power_of_2(width)
        launch(source.rms_norm, (len(x),), x, norm.weight, out, width, norm.epsilon, BLOCK=block)
        return out

    def gated(
        self, x: Tensor, layer: Linear[Tensor], norm: Norm | None, activation: Activation = "silu"
    ) -> Tensor:
        if activation not in ("silu", "gelu"):
            return super().gated(x, layer, norm, activation)
        gate_up, width = self.linear(x, layer, norm=norm), len(layer.matrix) // 2
        out, grid = x.new_empty(len(x), width), (len(x), cdiv(width, 1024))
        launch(source.gate_times, grid, gate_up, out, width, GELU=activation == "gelu", BLOCK=1024)
        return out

    def attention(
        self, qkv: Tensor, angles: Tensor | None, cache: Tensor, spec: Attention
    ) -> Tensor:
        if spec.head_dim > MAX_HEAD_DIM:
            raise ModelError(f"head_dim {spec.head_dim} is above the limit, {MAX_HEAD_DIM}.")
        shape = {
            "HEADS": spec.heads,
            "DIM": spec.head_dim,
            "BLOCK_SIZE": spec.block_size(cache),
        }
        queries = qkv.new_empty(len(qkv), spec.heads * spec.head_dim)
        norms = (spec.query_norm, spec.key_norm or spec.query_norm, spec.value_norm)
        written_heads = 0 if spec.shares_keys else spec.kv_heads
        launch(
            source.rotate_and_write,
            (len(qkv), spec.heads + written_heads),
            *(qkv, qkv if angles is None else angles),
            *(norm.weight if norm else qkv for norm in norms),
            *(self.inputs.slots, queries, cache, cache.stride(0), spec.epsilon),
            KV_HEADS=written_heads,
            PAIRS=0 if angles is None else angles.shape[1] // 2,
            NORMS=spec.query_norm is not None,
            VALUE_NORM=spec.value_norm is not None,
            DIM_BLOCK=next_power_of_2(spec.head_dim),
            num_warps=1,
            **shape,
        )
        if spec.growth:
            queries *= self.growth(*spec.growth, spec.growth_offset)[:, None]
        return self._attend(queries, cache, spec, shape)

    def convolve(self, x: Tensor, taps: Tensor, cache: Tensor) -> Tensor:
        inputs, out, width = self.inputs, torch.empty_like(x), x.shape[1]
        block_size = self._write_rows(x, cache)
        launch(
            recurrent.convolve,
            (len(inputs.spans), cdiv(width, 256)),
            *(cache, inputs.spans, inputs.block_tables, inputs.positions, taps, out),
            *(cache.stride(0), width),
            TAPS=len(taps),
            BLOCK_SIZE=block_size,
            BLOCK=256,
        )
        return out

    def scan(
        self, qkv: Tensor, gates: Tensor, cache: Tensor, states: Tensor, net: Recurrence
    ) -> Tensor:
        inputs, out = self.inputs, qkv.new_empty(len(qkv), net.value_heads * net.value_dim)
        assert inputs.scans is not None
        block_size = self._write_rows(torch.cat([qkv, gates], 1), cache)
        launch(
            recurrent.scan_head,
            (len(inputs.scans), net.value_heads),
            *(cache, inputs.scans, inputs.block_tables, inputs.positions),
            *(net.taps, net.taps if net.bias is None else net.bias, net.decay_rates, net.time_bias),
            *(net.norm.weight if net.norm else net.skips, states, out),
            *(cache.stride(0), states.stride(0), net.norm.epsilon if net.norm else 0.0),
            MAMBA=net.skips is not None,
            BIASED=net.bias is not None,
            KEY_HEADS=net.key_heads,
            HEADS=net.value_heads,
            KEY_DIM=net.key_dim,
            DIM=net.value_dim,
            TILED=net.tiled,
            TAPS=len(net.taps),
            BLOCK_SIZE=block_size,
            KEY_BLOCK=next_power_of_2(net.key_dim),
            DIM_BLOCK=next_power_of_2(net.value_dim),
            num_warps=8,
        )
        return out

    def _write_rows(self, x: Tensor, cache: Tensor) -> int:
        """Returns the cache's block size."""
        width, block_size = x.shape[1], cache.shape[1] // x.shape[1]
        arguments = (x, self.inputs.slots, cache, cache.stride(0), width)
        grid = len(x), cdiv(width, 1024)
        launch(recurrent.write_rows, grid, *arguments, BLOCK_SIZE=block_size, BLOCK=1024)
        return block_size

    def _attend(
        self, queries: Tensor, cache: Tensor, spec: Attention, shape: dict[str, int]
    ) -> Tensor:
        """With the largest tiles for which the card has the shared memory."""
        group, dim_block = spec.heads // spec.kv_heads, max(next_power_of_2(spec.head_dim), 16)
        heads = min(next_power_of_2(group), 4 if spec.head_dim <= 256 else 1)
        keys = min(max(KEY_TILE_BYTES // (dim_block * self.dtype.itemsize), 16), 64)
        for tiles in ((heads, keys, 2), (heads, keys, 1), (min(heads, 2), 16, 1), (1, 16, 1)):
            if (dim_block, *tiles) not in self._too_large:
                with contextlib.suppress(OutOfResources):
                    return self._attend_in(tiles, queries, cache, spec, shape)
                self._too_large.add((dim_block, *tiles))
        raise ModelError(f"This card has too little shared memory for heads of {spec.head_dim}.")

    def _attend_in(
        self,
        tiles: tuple[int, int, int],
        queries: Tensor,
        cache: Tensor,
        spec: Attention,
        shape: dict[str, int],
    ) -> Tensor:
        inputs, group = self.inputs, spec.heads // spec.kv_heads
        tile_heads, keys, stages = tiles
        grid = len(inputs.spans), spec.kv_heads * cdiv(group, tile_heads)
        # This depends on no context length, so that one CUDA graph serves them all.
        splits = min(next_power_of_2(cdiv(BUSY_PROGRAMS, grid[0] * grid[1])), MAX_SPLITS)
        rows, dim_block = len(queries) * spec.heads, max(next_power_of_2(spec.head_dim), 16)
        out = parts = log_sums = torch.empty_like(queries)
        if splits > 1:
            parts = queries.new_empty(rows, splits, spec.head_dim, dtype=torch.float32)
            log_sums = queries.new_empty(rows, splits, dtype=torch.float32)
        launch(
            source.paged_attention,
            (*grid, splits),
            *(queries, cache, inputs.spans, inputs.block_tables, inputs.positions),
            inputs.positions if inputs.horizons is None else inputs.horizons,
            *(queries if spec.sinks is None else spec.sinks, parts, log_sums),
            *(cache.stride(0), spec.score_scale, float(spec.softcap or 0)),
            *(spec.window or 1 << 30, spec.chunk or 1 << 30),
            SINKS=spec.sinks is not None,
            GROUP=group,
            CAPPED=bool(spec.softcap),
            SPLIT=splits > 1,
            TILE=TILE,
            TILE_HEADS=tile_heads,
            KEYS=keys,
            DIM_BLOCK=dim_block,
            num_stages=stages,
            **shape,
        )
        if splits > 1:
            sizes = {"DIM": spec.head_dim, "SPLITS": splits, "DIM_BLOCK": dim_block}
            launch(source.join_splits, (rows,), parts, log_sums, out, **sizes)
        return out


def apply_bitmask(logits: Tensor, masks: Tensor) -> Tensor:
    """In float32, with -inf for each token whose bit is not set."""
    (rows, size), out = logits.shape, torch.empty_like(logits, dtype=torch.float32)
    arguments = (logits, masks, out, size, masks.shape[1])
    launch(source.apply_bitmask, (rows, cdiv(size, STRETCH)), *arguments, BLOCK=STRETCH)
    return out


def lowest_kept(logits: Tensor, cuts: Tensor) -> Tensor:
    """Each row's lowest logit that its cuts keep, as `Sampler` applies them. A row of `cuts` is its
    temperature, min-p, top-k (0 for none) and top-p."""
    temperature, min_p, top_k, top_p = cuts.float().T[:, :, None]
    ranked = logits.sort(descending=True).values
    scores = (ranked - ranked[:, :1]) / temperature
    last = torch.where(top_k > 0, top_k, ranked.shape[1]).clamp(max=ranked.shape[1]).long() - 1
    is_kept = (scores >= min_p.log()) & (ranked >= ranked.gather(1, last))
    sums = (scores.exp() * is_kept).cumsum(1)
    nucleus = torch.where(top_p < 1, (sums < top_p * sums[:, -1:]).sum(1, keepdim=True), last)
    return ranked.gather(1, nucleus.minimum(is_kept.sum(1, keepdim=True) - 1).clamp(min=0))[:, 0]


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """For each row: the sampled token, its log probability, and the likeliest token."""
    rows, size = logits.shape
    found = logits.new_empty(rows, cdiv(size, STRETCH), 6)
    launch(source.sample_stretch, found.shape[:2], logits, settings, found, size, BLOCK=STRETCH)
    scores, tokens, chosen, highest, likeliest, sums = found.unbind(-1)
    winner, leader = scores.argmax(1, keepdim=True), highest.argmax(1, keepdim=True)
    logprob = chosen.gather(1, winner) - (highest + sums.log()).logsumexp(1, keepdim=True)
    return torch.cat([tokens.gather(1, winner), logprob, likeliest.gather(1, leader)], 1)
