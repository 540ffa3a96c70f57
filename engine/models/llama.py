"""Llama, and the families that differ from it by a bias, a norm or a window."""

from dataclasses import dataclass
from typing import Generic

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
from typedraft.engine.models.checkpoint import Checkpoint
from typedraft.engine.models.spec import ModelSpec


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
    embedding: Matrix
    layers: list[Layer[Matrix]]
    final_norm: Norm
    head: Matrix

    def forward(self, cache: Tensor) -> Activations:
        """`cache` is [blocks, layers, ...]."""
        k = self.kernels
        x = k.embed(self.embedding)
        angles = k.rotary(self.spec.frequencies)
        for index, layer in enumerate(self.layers):
            qkv = k.linear(x, layer.qkv, norm=layer.attention_norm)
            attended = k.attention(qkv, angles, cache[:, index], layer.attention)
            if layer is self.layers[-1]:  # the cache is written; only logit rows matter from here
                x, attended = k.select(x), k.select(attended)
            x = k.linear(attended, layer.output, residual=x)
            x = k.linear(k.gated(x, layer.gate_up, layer.mlp_norm), layer.down, residual=x)
        return k.head(x, self.head, self.final_norm)


def load_llama(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    kernels: Kernels[Matrix, Activations],
    dtype: torch.dtype | None,
    precision: Precision,
) -> Llama[Matrix, Activations]:
    """With no `dtype`, weights keep the checkpoint's."""

    def weight(name: str, outputs: int, inputs: int) -> Tensor:
        tensor = checkpoint.tensor(f"{name}.weight", outputs, inputs)
        return tensor.to(dtype or tensor.dtype)

    def vector(name: str, size: int) -> Tensor:
        return checkpoint.tensor(name, size).to(torch.float32, copy=True)

    def norm(name: str, size: int = spec.hidden) -> Norm:
        return Norm(vector(f"{name}.weight", size), spec.epsilon)

    def head_norm(name: str) -> Norm | None:
        return norm(name, spec.head_dim) if f"{name}.weight" in checkpoint else None

    def linear(inputs: int, parts: dict[str, int]) -> Linear[Matrix]:
        matrix = torch.cat([weight(name, outputs, inputs) for name, outputs in parts.items()])
        bias = None
        if any(f"{name}.bias" in checkpoint for name in parts):
            bias = torch.cat([vector(f"{name}.bias", outputs) for name, outputs in parts.items()])
        return Linear(kernels.pack(matrix, precision), bias)

    def layer(index: int) -> Layer[Matrix]:
        name = f"model.layers.{index}"
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = {f"{attn}.q_proj": width, f"{attn}.k_proj": kv_width, f"{attn}.v_proj": kv_width}
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=linear(spec.hidden, qkv),
            attention=Attention(
                spec.heads,
                spec.kv_heads,
                spec.head_dim,
                spec.windows[index],
                head_norm(f"{attn}.q_norm"),
                head_norm(f"{attn}.k_norm"),
            ),
            output=linear(width, {f"{attn}.o_proj": spec.hidden}),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            gate_up=kernels.pack_gated(
                weight(f"{mlp}.gate_proj", spec.intermediate, spec.hidden),
                weight(f"{mlp}.up_proj", spec.intermediate, spec.hidden),
                precision,
            ),
            down=linear(spec.intermediate, {f"{mlp}.down_proj": spec.hidden}),
        )

    def table(name: str) -> Matrix:
        return kernels.pack(weight(name, spec.vocab_size, spec.hidden), precision)

    embedding = table("model.embed_tokens")
    head = embedding if spec.tied else table("lm_head")
    layers = [layer(index) for index in range(spec.layers)]
    return Llama(spec, kernels, embedding, layers, norm("model.norm"), head)
