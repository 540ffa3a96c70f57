"""Llama, and the families that differ from it by a bias, a norm or a window."""

import functools
from dataclasses import dataclass
from typing import Generic, TypeAlias

import torch
from torch import Tensor

from typedraft.engine.kernels.interface import (
    Activations,
    Attention,
    Kernels,
    Linear,
    Matrix,
    Norm,
    Precision,
)
from typedraft.engine.models.shard import WHOLE, Exchange, Shard
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.models.weights.checkpoint import Checkpoint

Columns: TypeAlias = tuple[int, slice]


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Norm
    qkv: Linear[Matrix]
    attention: Attention
    output: Linear[Matrix]
    mlp_norm: Norm
    gate_up: Matrix
    down: Linear[Matrix]


@dataclass(frozen=True)
class Llama(Generic[Matrix, Activations]):
    spec: ModelSpec
    kernels: Kernels[Matrix, Activations]
    shard: Shard
    frequencies: Tensor
    embedding: Matrix | None
    layers: list[Layer[Matrix]]
    head: tuple[Matrix, Norm] | None

    def forward(self, cache: Tensor) -> Activations:
        """`cache` is [blocks, layers, ...]."""
        k, shard = self.kernels, self.shard

        def shared(x: Activations, work: Exchange | None) -> Activations:
            return k.exchange(x, work) if work else x

        def added(x: Activations, update: Activations, linear: Linear[Matrix]) -> Activations:
            return shared(
                k.linear(update, linear, residual=None if shard.rank else x), shard.add_up
            )

        x = k.empty(self.spec.hidden) if self.embedding is None else k.embed(self.embedding)
        x = shared(x, shard.receive)
        angles = k.rotary(self.frequencies)
        for index, layer in enumerate(self.layers):
            qkv = k.linear(x, layer.qkv, norm=layer.attention_norm)
            attended = k.attention(qkv, angles, cache[:, index], layer.attention)
            if layer is self.layers[-1] and shard.is_last:  # only logit rows matter from here
                x, attended = k.select(x), k.select(attended)
            x = added(x, attended, layer.output)
            x = added(x, k.gated(x, layer.gate_up, layer.mlp_norm), layer.down)
        return k.head(x, *self.head) if self.head else shared(x, shard.send)


def load_llama(
    checkpoint: Checkpoint,
    whole: ModelSpec,
    kernels: Kernels[Matrix, Activations],
    dtype: torch.dtype | None,
    precision: Precision,
    shard: Shard = WHOLE,
) -> Llama[Matrix, Activations]:
    """With no `dtype`, weights keep the checkpoint's. Only the shard's part of a file is read."""
    spec, hidden = whole.part(shard), whole.hidden
    group = whole.heads // whole.kv_heads
    # Each is a whole width, and this rank's columns of it.
    queries = whole.heads * whole.head_dim, shard.columns(whole.kv_heads, group * whole.head_dim)
    keys = whole.kv_heads * whole.head_dim, shard.columns(whole.kv_heads, whole.head_dim)
    inner = whole.intermediate, shard.columns(whole.intermediate)
    residual, vocabulary = (hidden, slice(None)), (whole.vocab_size, slice(None))

    def weight(name: str, outputs: Columns, inputs: Columns) -> Tensor:
        tensor = checkpoint.tensor(f"{name}.weight", outputs[0], inputs[0])[outputs[1], inputs[1]]
        return tensor.to(dtype or tensor.dtype)

    def norm(name: str, size: int = hidden) -> Norm:
        return Norm(kernels.vector(checkpoint.tensor(f"{name}.weight", size)), spec.epsilon)

    def head_norm(name: str) -> Norm | None:
        return norm(name, spec.head_dim) if f"{name}.weight" in checkpoint else None

    def linear(inputs: Columns, parts: dict[str, Columns]) -> Linear[Matrix]:
        matrix = torch.cat([weight(name, outputs, inputs) for name, outputs in parts.items()])
        bias = None
        # Where the ranks' results are summed, one rank adds the bias.
        if any(f"{name}.bias" in checkpoint for name in parts) and (
            inputs is residual or not shard.rank
        ):
            biases = [checkpoint.tensor(f"{name}.bias", n)[own] for name, (n, own) in parts.items()]
            bias = kernels.vector(torch.cat(biases))
        return Linear(kernels.pack(matrix, precision), bias)

    def layer(index: int) -> Layer[Matrix]:
        name = f"model.layers.{index}"
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=linear(residual, qkv),
            attention=Attention(
                spec.heads,
                spec.kv_heads,
                spec.head_dim,
                whole.windows[index],
                head_norm(f"{attn}.q_norm"),
                head_norm(f"{attn}.k_norm"),
            ),
            output=linear(queries, {f"{attn}.o_proj": residual}),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            gate_up=kernels.pack_gated(
                weight(f"{mlp}.gate_proj", inner, residual),
                weight(f"{mlp}.up_proj", inner, residual),
                precision,
            ),
            down=linear(inner, {f"{mlp}.down_proj": residual}),
        )

    @functools.cache
    def table(name: str) -> Matrix:
        return kernels.pack(weight(name, vocabulary, residual), precision)

    assert whole.frequencies is not None
    head = "model.embed_tokens" if whole.tied else "lm_head"
    return Llama(
        spec,
        kernels,
        shard,
        kernels.vector(whole.frequencies),
        table("model.embed_tokens") if shard.has_embedding else None,
        [*map(layer, range(whole.layers)[shard.layers(whole.layers)])],
        (table(head), norm("model.norm")) if shard.has_head else None,
    )
