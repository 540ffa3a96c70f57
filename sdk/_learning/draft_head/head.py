"""An EAGLE-3 head in torch, for training. Its tensors have the names that `speculators` gives
them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_DIM, ROPE_THETA, EPSILON = 64, 10_000.0, 1e-6


def layer_config(hidden: int, vocabulary: int, context: int) -> dict[str, Any]:
    """Small, since there is little to learn from, and each guess reads all of it."""
    heads = max(hidden // (2 * HEAD_DIM), 1)
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": HEAD_DIM,
        "hidden_act": "silu",
        "rms_norm_eps": EPSILON,
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": context,
        "vocab_size": vocabulary,
    }


class TrainableHead(nn.Module):
    def __init__(self, config: dict[str, Any], taps: int) -> None:
        super().__init__()
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        width = config["num_attention_heads"] * HEAD_DIM

        def linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({name: nn.Linear(*x, bias=False) for name, x in shapes.items()})

        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        layer = nn.ModuleDict({name: nn.RMSNorm(hidden, EPSILON) for name in norms})
        reading = {f"{name}_proj": (2 * hidden, width) for name in "qkv"}
        layer["self_attn"] = linears(**reading, o_proj=(width, hidden))
        layer["mlp"] = linears(
            gate_proj=(hidden, inner), up_proj=(hidden, inner), down_proj=(inner, hidden)
        )
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.layers: Any = nn.ModuleList([layer])
        self.norm = nn.RMSNorm(hidden, EPSILON)
        self._attend_to_itself(layer["self_attn"], hidden)

    def forward(self, states: Tensor, embeddings: Tensor, depth: int) -> list[Tensor]:
        """Normed outputs for each of `depth` guesses in a row. Row r of the k-th has gone on from
        the real feature r, and has read token r + 1 + k, which is row r + k of `embeddings`."""
        layer, attention = self.layers[0], self.layers[0].self_attn
        x, outputs = self.fc(states), []
        keys: list[Tensor] = []
        values: list[Tensor] = []
        for guess in range(depth):
            x = layer.hidden_norm(x[: (rows := len(embeddings) - guess)])
            both = torch.cat([layer.input_layernorm(embeddings[guess:]), x], -1)
            query, key, value = (
                attention[f"{name}_proj"](both).view(rows, -1, HEAD_DIM).transpose(0, 1)
                for name in "qkv"
            )
            keys.append(_turned(key, guess))
            values.append(value)
            # It sees the real features up to its own, and then only its own earlier guesses.
            own = [torch.eye(rows, each.shape[1], dtype=torch.bool) for each in keys[1:]]
            sees = torch.cat([torch.ones(rows, keys[0].shape[1], dtype=torch.bool).tril(), *own], 1)
            attended = functional.scaled_dot_product_attention(
                _turned(query, guess)[None],
                torch.cat(keys, 1)[None],
                torch.cat(values, 1)[None],
                sees,
            )
            x = x + attention.o_proj(attended[0].transpose(0, 1).flatten(1))
            normed = layer.post_attention_layernorm(x)
            x = x + layer.mlp.down_proj(
                functional.silu(layer.mlp.gate_proj(normed)) * layer.mlp.up_proj(normed)
            )
            outputs.append(self.norm(x))
        return outputs

    @staticmethod
    def _attend_to_itself(attention: Any, hidden: int) -> None:
        """The next token reaches the rest of the layer only through attention. With queries that
        equal their keys, it does so from the first step."""
        with torch.no_grad():
            attention.k_proj.weight.normal_(0, 1 / math.sqrt(2 * hidden))
            attention.q_proj.weight.copy_(attention.k_proj.weight)
            attention.v_proj.weight.normal_(0, 1 / math.sqrt(2 * hidden))


def _turned(heads: Tensor, first_position: int) -> Tensor:
    frequencies = ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = torch.outer(torch.arange(heads.shape[1]) + float(first_position), frequencies)
    low, high = heads.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
