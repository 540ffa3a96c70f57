"""The kernels in plain torch: the oracle for the others, and the fallback without a compiler."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import ConfigError
from typedraft.engine.kernels.interface import (
    Activation,
    Attention,
    Batch,
    Experts,
    Forward,
    LayerNorm,
    Linear,
    Norm,
    Outputs,
    Precision,
    Recurrence,
)
from typedraft.engine.kernels.stored import FLOAT_TYPES, Array, LowRank, Stored, dense, stacked
from typedraft.engine.memory import untouched_zeros

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "exact_gelu": functional.gelu,
    "squared_relu": lambda x: x.relu().square(),
}
UNIT_EPSILON = 1e-6


def as_tensor(array: Array) -> Tensor:
    """It shares the array's memory. torch cannot take numpy's bfloat16 as such."""
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


class Inputs(NamedTuple):
    """A `Batch` on the kernels' device."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    adapters: Tensor
    spans: Tensor
    """Where the spans lie among the tokens, in the form that `attention` reads."""
    block_tables: Tensor
    scans: Tensor | None = None
    is_selected: bool = False
    """Whether the pass has come to where only the logit rows go on."""
    horizons: Tensor | None = None
    rope_positions: Tensor | None = None
    picture_indices: Tensor | None = None
    picture_rows: Tensor | None = None

    def with_pictures(self, batch: Batch) -> "Inputs":
        names = ("horizons", "rope_positions", "picture_indices", "picture_rows")
        given = {name: x for name in names if (x := getattr(batch, name)) is not None}
        sent: dict[str, Any] = {
            name: torch.from_numpy(x).to(self.positions.device) for name, x in given.items()
        }
        return self._replace(**sent)


class Loras(NamedTuple):
    """All adapters' changes to some columns of a layer, with their ranks side by side. Each row
    computes them all and keeps its own, so the shapes depend on no batch."""

    columns: slice
    down: Tensor
    up: Tensor
    owners: Tensor
    """The adapter of each rank."""


class TorchOps:
    """The operations on tensors. Whoever runs a step sets `inputs` first."""

    name: str
    device: torch.device
    dtype: torch.dtype
    cache_dtype: str
    inputs: Inputs
    is_asynchronous = False

    @property
    def weight_bytes(self) -> int:
        return self.dtype.itemsize

    def vector(self, values: Array) -> Tensor:
        return torch.from_numpy(values.astype(np.float32, order="C")).to(self.device)

    def pages(self, shape: tuple[int, int], dtype: str) -> Tensor:
        if self.device.type == "cpu":
            return as_tensor(untouched_zeros(shape, FLOAT_TYPES[dtype]))
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def pack(self, weights: Sequence[Stored], precision: Precision) -> Tensor:
        if precision not in ("exact", "fast"):
            raise ConfigError(
                f"Quantization needs the native CPU kernels, and these are {self.name}'s. "
                'Pass device="cpu", with typedraft installed where there is a C++ compiler.'
            )
        return as_tensor(dense(stacked(weights)).copy()).to(self.device, self.dtype)

    def pack_gated(self, gate: Stored, up: Stored, precision: Precision) -> Tensor:
        return self.pack([gate, up], precision)

    def pack_loras(
        self, matrix: Tensor, changes: Sequence[Sequence[LowRank]], *, gated: bool, exact: bool
    ) -> list[Loras]:
        packed, end = [], 0
        for each in zip(*changes, strict=True):
            columns = slice(end, end := end + each[0].shape[0])
            owners = np.repeat(range(len(each)), [len(change.down) for change in each])
            down, up = np.vstack([x.down for x in each]), np.hstack([x.up for x in each])
            factors = self.pack([down], "exact"), self.pack([up], "exact")
            packed += [Loras(columns, *factors, self.vector(owners))] * bool(len(owners))
        return packed

    def embed(self, table: Tensor) -> Tensor:
        return functional.embedding(self.inputs.token_ids, table)

    def rotary(
        self, frequencies: Tensor, magnitude: float = 1.0, axes: Tensor | None = None
    ) -> Tensor:
        positions = self.inputs.positions[:, None]
        if axes is not None and self.inputs.rope_positions is not None:
            positions = self.inputs.rope_positions[:, axes.long()]
        angles = positions.float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * magnitude

    def pictures(self, x: Tensor, part: int, parts: int) -> Tensor:
        indices, rows = self.inputs.picture_indices, self.inputs.picture_rows
        if indices is None or rows is None:
            return x
        if self.inputs.is_selected:
            indices = indices[self.inputs.logit_rows]
        own = rows[indices, part].to(x.dtype)
        return torch.where(indices[:, None] < 0, x, x + own if part else own)

    def normalise(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        parts = torch.unflatten(x.float(), -1, (norm.groups, -1))
        normed = functional.rms_norm(parts, parts.shape[-1:], None, norm.epsilon)
        weighted: Tensor = normed.flatten(-2) * norm.weight
        return weighted.to(x.dtype)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)

    def activated(
        self, x: Tensor, layer: Linear[Tensor], norm: Norm | None, activation: Activation
    ) -> Tensor:
        return ACTIVATIONS[activation](self.linear(x, layer, norm=norm))

    def linear(
        self,
        x: Tensor,
        layer: Linear[Tensor],
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x, bias = self.normalise(x, norm), None if layer.bias is None else layer.bias.to(x.dtype)
        if residual is None:
            sums = functional.linear(x, layer.matrix, bias)
        else:
            sums = torch.addmm(residual if bias is None else residual + bias, x, layer.matrix.T)
        for columns, down, up, owners in layer.loras or ():
            adapters = self.inputs.adapters
            if self.inputs.is_selected:
                adapters = adapters.index_select(0, self.inputs.logit_rows)
            low = torch.where(adapters[:, None] == owners, functional.linear(x, down), 0)
            sums[:, columns] += functional.linear(low, up)
        return sums

    def gated(
        self, x: Tensor, layer: Linear[Tensor], norm: Norm | None, activation: Activation = "silu"
    ) -> Tensor:
        gate, up = self.linear(x, layer, norm=norm).chunk(2, -1)
        return self.multiply(up, gate, activation)

    def add(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = self.normalise(x, norm)
        return x * scale if residual is None else torch.add(residual, x, alpha=scale)

    def multiply(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return x * ACTIVATIONS[activation](gate)

    def experts(self, x: Tensor, logits: Tensor, experts: Experts[Tensor], norm: Norm) -> Tensor:
        weights, chosen = _routes(logits.float(), experts)
        x, results = self.normalise(x, norm), x.new_empty(*chosen.shape, x.shape[1])
        for expert in chosen.unique().tolist():  # type: ignore[no-untyped-call]
            rows, ranks = torch.where(chosen == expert)
            own = x[rows]
            if experts.routing.weighs_inputs:
                own = own * weights[rows, ranks, None].to(x.dtype)
            results[rows, ranks] = self._expert(own, experts, expert)
        weighed = results if experts.routing.weighs_inputs else results * weights[..., None]
        return weighed.sum(1).to(x.dtype)

    def _expert(self, x: Tensor, experts: Experts[Tensor], index: int) -> Tensor:
        inner, outer = (
            Linear(matrices[index], None if biases is None else biases[index])
            for matrices, biases in [
                (experts.gate_up, experts.gate_up_biases),
                (experts.down, experts.down_biases),
            ]
        )
        if experts.activation == "clamped":
            gate, up = self.linear(x, inner).clamp(max=experts.limit).chunk(2, -1)
            x = gate * (1.702 * gate).sigmoid() * (up.clamp(min=-experts.limit) + 1)
        else:
            x = (self.gated if experts.gated else self.activated)(
                x, inner, None, experts.activation
            )
        return self.linear(x, outer)

    def attention(
        self, qkv: Tensor, angles: Tensor | None, cache: Tensor, spec: Attention
    ) -> Tensor:
        inputs, dim, size = self.inputs, spec.head_dim, spec.block_size(cache)
        cache = torch.unflatten(cache, 1, (spec.kv_heads, 2, -1))
        heads = qkv.view(len(qkv), -1, dim)
        queries = _rotate(self.normalise(heads[:, : spec.heads], spec.query_norm), angles)
        if spec.growth:
            queries = queries * self.growth(*spec.growth, spec.growth_offset)[:, None, None]
        # Both as [blocks, block_size, kv_heads, head_dim]. Keys are stored transposed.
        key_cache = torch.unflatten(cache[:, :, 0], -1, (dim, size)).permute(0, 3, 1, 2)
        value_cache = torch.unflatten(cache[:, :, 1], -1, (size, dim)).permute(0, 2, 1, 3)
        if not spec.shares_keys:
            keys, values = heads[:, spec.heads :].chunk(2, 1)
            where = inputs.slots // size, inputs.slots % size
            key_cache[where] = _rotate(self.normalise(keys, spec.key_norm), angles).to(cache.dtype)
            value_cache[where] = self.normalise(values, spec.value_norm).to(cache.dtype)

        outputs = []
        for table, (start, end) in zip(
            inputs.block_tables, pairwise(inputs.spans.tolist()), strict=True
        ):
            seen = torch.arange(int(inputs.positions[start]) + end - start, device=self.device)
            distance = inputs.positions[start:end, None] - seen
            visible = (distance > 0) & (distance < (spec.window or len(seen)))
            if spec.chunk:
                visible &= inputs.positions[start:end, None] // spec.chunk == seen // spec.chunk
            if inputs.horizons is not None:
                visible |= (distance < 0) & (seen <= inputs.horizons[start:end, None])
            visible |= seen[start - end :, None] == seen
            where = table[seen // size], seen % size
            grouped = torch.unflatten(queries[start:end], 1, (spec.kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, key_cache[where].float())
            scores *= spec.score_scale
            if spec.softcap:
                scores = spec.softcap * (scores / spec.softcap).tanh()
            weights = scores.masked_fill_(~visible, -torch.inf).softmax(-1)
            if spec.sinks is not None:
                sinks = spec.sinks.view(spec.kv_heads, -1, 1, 1)
                weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
            attended = torch.einsum("hgqk,khd->qhgd", weights, value_cache[where].float())
            outputs.append(attended.flatten(1))
        return torch.cat(outputs)

    def growth(self, rate: float, period: int, offset: int) -> Tensor:
        return 1 + rate * ((self.inputs.positions + offset) // period).log1p()

    def convolve(self, x: Tensor, taps: Tensor, cache: Tensor) -> Tensor:
        return torch.cat([_convolved(h, taps)[start:] for h, start in self._histories(x, cache)])

    def scan(
        self, qkv: Tensor, gates: Tensor, cache: Tensor, states: Tensor, net: Recurrence
    ) -> Tensor:
        assert self.inputs.scans is not None
        heads, key_width = (
            torch.arange(net.value_heads, device=self.device),
            net.key_heads * net.key_dim,
        )
        ratio = net.value_heads // net.key_heads
        key_heads = heads % net.key_heads if net.tiled else heads // ratio

        def by_head(x: Tensor) -> Tensor:
            x = x.view(-1, net.key_heads, 1, net.key_dim)[:, key_heads]
            if net.skips is not None:
                return x
            return x * (x.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()

        outputs, histories = [], self._histories(torch.cat([qkv, gates], 1), cache)
        for (history, start), (slot, folded, kept) in zip(
            histories, self.inputs.scans.tolist(), strict=True
        ):
            mixed = _convolved(history[:, : qkv.shape[1]], net.taps)
            mixed = functional.silu(mixed if net.bias is None else mixed + net.bias)
            queries, keys = (
                by_head(mixed[:, :key_width]),
                by_head(mixed[:, key_width : 2 * key_width]),
            )
            values = mixed[:, 2 * key_width :].view(-1, net.value_heads, 1, net.value_dim)
            strengths = history[:, qkv.shape[1] :, None, None].sigmoid()
            times = functional.softplus(history[:, -net.value_heads :] + net.time_bias)
            decays = (-net.decay_rates * times).exp()
            state = qkv.new_zeros(net.value_heads, net.key_dim, net.value_dim)
            if folded:
                state = states[slot].view_as(state)
            for at in range(folded, len(history)):
                state = state * decays[at, :, None, None]
                if net.skips is None:
                    change = (values[at] - keys[at] @ state) * strengths[at, : net.value_heads]
                else:
                    change = values[at] * times[at, :, None, None]
                state = state + keys[at].mT @ change
                if slot >= 0 and at + 1 == kept:
                    states[slot] = state.flatten()
                if at >= start:
                    read, skips = queries[at] @ state, net.skips
                    outputs.append(
                        read * net.key_dim**-0.5
                        if skips is None
                        else read + values[at] * skips[:, None, None]
                    )
        return self.normalise(torch.stack(outputs), net.norm).flatten(1)

    def _histories(self, x: Tensor, cache: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Writes the rows. Yields each span's from position 0 on, and its own first position."""
        inputs, size = self.inputs, cache.shape[1] // x.shape[1]
        cache = torch.unflatten(cache, 1, (size, -1))
        cache[inputs.slots // size, inputs.slots % size] = x.to(cache.dtype)
        for table, (start, end) in zip(
            inputs.block_tables, pairwise(inputs.spans.tolist()), strict=True
        ):
            seen = torch.arange(int(inputs.positions[end - 1]) + 1, device=self.device)
            yield cache[table[seen // size], seen % size].float(), int(inputs.positions[start])

    def select(self, x: Tensor) -> Tensor:
        self.inputs = self.inputs._replace(is_selected=True)
        return x.index_select(0, self.inputs.logit_rows)

    def head(
        self, x: Tensor, layer: Linear[Tensor], norm: Norm, softcap: float | None = None
    ) -> Tensor:
        logits = self.linear(x, layer, norm=norm)
        return self.masked(softcap * (logits / softcap).tanh() if softcap else logits)

    def masked(self, logits: Tensor) -> Tensor:
        """Unchanged, where the executor applies the masks after the forward pass."""
        return logits

    def empty(self, width: int) -> Tensor:
        return torch.empty(len(self.inputs.token_ids), width, dtype=self.dtype, device=self.device)

    def exchange(self, x: Tensor, work: Callable[[Tensor], object]) -> Tensor:
        if len(x := x.contiguous()):
            work(x)
        return x

    def close(self) -> None:
        pass


class TorchKernels(TorchOps):
    """In float32. They run on a card too, where Triton's do not."""

    name = "torch"
    dtype = torch.float32

    def __init__(self, cache_dtype: str = "float32", device: str = "cpu") -> None:
        self.cache_dtype, self.device = cache_dtype, torch.device(device)

    def compile(self, model: Callable[[], Outputs[Tensor]], max_tokens: int) -> Forward:
        def forward(batch: Batch) -> Outputs[NDArray[np.float32]]:
            arrays = (batch.token_ids, batch.positions, batch.slots, batch.logit_rows)
            others = (batch.adapters, batch.query_starts, batch.block_tables, batch.scans)
            self.inputs = Inputs(*map(self._on_device, (*arrays, *others))).with_pictures(batch)  # type: ignore[arg-type]
            self._masks: Bitmask = batch.masks
            with torch.no_grad():
                return model().map(lambda x: x.cpu().numpy())

        return forward

    def given(self, rows: NDArray[np.float32], width: int) -> Tensor:
        return self._on_device(rows[: len(self.inputs.token_ids), :width])

    def masked(self, logits: Tensor) -> Tensor:
        allowed = self._on_device(bitmask.to_flags(self._masks)[:, : logits.shape[1]])
        return logits.masked_fill(~allowed, -torch.inf)

    def _on_device(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _routes(logits: Tensor, experts: Experts[Tensor]) -> tuple[Tensor, Tensor]:
    """Each row's weights, and the experts that they are for."""
    routing = experts.routing
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    merits = logits if experts.choice_bias is None else scores + experts.choice_bias
    chosen = merits.topk(experts.chosen).indices
    weights = scores.gather(1, chosen)
    if routing.renormalise:
        weights /= weights.sum(-1, keepdim=True) + routing.epsilon
    return weights if experts.scales is None else weights * experts.scales[chosen], chosen


def _rotate(heads: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return heads
    cos, sin = angles[:, None].chunk(2, -1)
    low, high = heads[..., : angles.shape[1]].chunk(2, -1)
    rest = heads[..., angles.shape[1] :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def _convolved(x: Tensor, taps: Tensor) -> Tensor:
    padded = functional.pad(x, (0, 0, len(taps) - 1, 0))
    return (padded.unfold(0, len(taps), 1) * taps.T).sum(-1)
