"""The one decoder: it builds any family's spec from its weights, on any kernel set."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from typedraft.engine.kernels.interface import AnyKernels, Attention, Linear, Norm, Precision
from typedraft.engine.models import layers
from typedraft.engine.models.layers import Part, Pass, Projection, Residual, Rows
from typedraft.engine.models.spec import LayerSpec, ModelSpec, Rope
from typedraft.engine.models.weights.source import Weights

EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    kernels: AnyKernels
    embedding: Any | None
    """With none, the first part fills in the rows."""
    parts: tuple[Part, ...]
    fits_a_graph: bool = True
    """Whether a CUDA graph can record all that `forward` does."""

    def forward(self, cache: Tensor) -> Rows:
        step = Pass(self.kernels, self.spec.split_cache(cache))
        if self.embedding is None:
            x = self.kernels.empty(self.spec.hidden_size)
        else:
            x = self.kernels.embed(self.embedding)
        for part in self.parts:
            x = part(step, x)
        return x


@dataclass
class DecoderLoader:
    """Packs one matrix at a time, so that the model is never in memory twice."""

    spec: ModelSpec
    weights: Weights
    kernels: AnyKernels
    precision: Precision
    dtype: torch.dtype | None = None
    """What the weights are rounded to. By default they keep the checkpoint's type."""

    def __post_init__(self) -> None:
        self._frequencies: dict[Rope, Tensor] = {}

    def load(self) -> Decoder:
        spec = self.spec
        embedding = self._table(EMBEDDING) if spec.has_embedding else None
        parts: list[Part] = []
        for layer in spec.layers:
            parts += [self._attention(layer), self._mlp(layer)]
        if spec.has_head:
            head = embedding if spec.tied else None
            if head is None:
                head = self._table(EMBEDDING if spec.tied else "lm_head")
            parts.append(layers.Head(self._norm("model.norm"), head))
        return Decoder(spec, self.kernels, embedding, tuple(parts))

    def _attention(self, layer: LayerSpec) -> Residual:
        spec, name, hidden = layer.mixer, f"{layer.name}.self_attn", self.spec.hidden_size
        widths = {"q_proj": spec.query_width, "k_proj": spec.key_width, "v_proj": spec.key_width}
        attention = Attention(
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            window=spec.window,
            query_norm=self._norm(f"{name}.q_norm", spec.head_dim) if spec.qk_norm else None,
            key_norm=self._norm(f"{name}.k_norm", spec.head_dim) if spec.qk_norm else None,
            scale=spec.scale,
            softcap=spec.softcap,
        )
        inner = layers.SelfAttention(
            self._norm(f"{layer.name}.input_layernorm"),
            self._linear({f"{name}.{part}": width for part, width in widths.items()}, hidden),
            attention,
            self._shared_frequencies(spec.rope) if spec.rope else None,
            layer.index,
        )
        output = Projection(self._linear({f"{name}.o_proj": hidden}, spec.query_width))
        return Residual(inner, output, selects=layer.index == self.spec.last_layer)

    def _mlp(self, layer: LayerSpec) -> Residual:
        name, width, hidden = f"{layer.name}.mlp", layer.mlp.width, self.spec.hidden_size
        gate_up = self.kernels.pack_gated(
            self._matrix(f"{name}.gate_proj", width, hidden),
            self._matrix(f"{name}.up_proj", width, hidden),
            self.precision,
        )
        inner = layers.GatedMlp(self._norm(f"{layer.name}.post_attention_layernorm"), gate_up)
        return Residual(inner, Projection(self._linear({f"{name}.down_proj": hidden}, width)))

    def _shared_frequencies(self, rope: Rope) -> Tensor:
        """Layers with one RoPE get one tensor, so that a pass computes its angles once."""
        if rope not in self._frequencies:
            self._frequencies[rope] = self.kernels.vector(torch.tensor(rope.frequencies))
        return self._frequencies[rope]

    def _table(self, name: str) -> Any:
        matrix = self._matrix(name, self.spec.vocab_size, self.spec.hidden_size)
        return self.kernels.pack(matrix, self.precision)

    def _linear(self, outputs: dict[str, int], inputs: int) -> Linear[Any]:
        """The named layers side by side, each with its number of outputs."""
        matrix = torch.cat([self._matrix(name, width, inputs) for name, width in outputs.items()])
        bias = None
        if any(f"{name}.bias" in self.weights for name in outputs):
            biases = [self.weights.tensor(f"{name}.bias", width) for name, width in outputs.items()]
            bias = self.kernels.vector(torch.cat(biases))
        return Linear(self.kernels.pack(matrix, self.precision), bias)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        matrix = self.weights.tensor(f"{name}.weight", outputs, inputs)
        return matrix.to(self.dtype or matrix.dtype)

    def _norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.tensor(f"{name}.weight", width or self.spec.hidden_size)
        return Norm(self.kernels.vector(weight), self.spec.epsilon)
