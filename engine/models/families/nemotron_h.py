"""Nemotron-H: each layer is one part alone, which is Mamba-2, attention with no RoPE, an MLP with
no gate, or experts beside such an MLP."""

from typedraft.engine.kernels.interface import Routing
from typedraft.engine.models.config import (
    Config,
    check_mamba,
    read_activation,
    read_heads,
    read_model,
)
from typedraft.engine.models.families import Family
from typedraft.engine.models.spec import (
    ExpertsSpec,
    LayerSpec,
    MambaSpec,
    MlpSpec,
    ModelSpec,
    NoMixer,
    UnsupportedError,
)
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Renamed, Unstacked

NAMES = {
    "model.embed_tokens.": "model.embeddings.",
    "model.norm.": "model.norm_f.",
    "input_layernorm": "norm",
    ".expert_bias": ".gate.e_score_correction_bias",
    **dict.fromkeys((".mamba.", ".self_attn.", ".mlp."), ".mixer."),
    "model.": "backbone.",
}
SHARED = {f"mixer.{part}_proj": f"mixer.shared_experts.{part}_proj" for part in ("up", "down")}


def mamba(config: Config) -> MambaSpec:
    plain = config.mamba_hidden_act == "silu" and config.use_conv_bias and not config.use_bias
    check_mamba(config, plain=plain)
    return MambaSpec(
        config.n_groups,
        config.mamba_num_heads,
        config.ssm_state_size,
        config.mamba_head_dim,
        config.conv_kernel,
    )


def mlp(config: Config, *, routed: bool) -> MlpSpec:
    activation = read_activation(config.mlp_hidden_act)
    if not routed:
        return MlpSpec(config.intermediate_size, activation, gated=False)
    if config.n_group > 1 or config.values.get("moe_latent_size"):
        raise UnsupportedError
    experts = ExpertsSpec(
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        Routing(sigmoid=True, renormalise=config.norm_topk_prob, epsilon=1e-20),
        config.routed_scaling_factor,
        has_choice_bias=True,
    )
    return MlpSpec(config.moe_shared_expert_intermediate_size, activation, experts, gated=False)


def layer(config: Config, index: int) -> LayerSpec:
    match config.hybrid_override_pattern[index]:
        case "M":
            return LayerSpec(index, mamba(config), MlpSpec(0))
        case "*":
            return LayerSpec(index, read_heads(config), MlpSpec(0))
        case kind:
            return LayerSpec(index, NoMixer(), mlp(config, routed=kind == "E"))


def weights(source: Weights, spec: ModelSpec) -> Weights:
    source = Renamed(source, SHARED) if spec.has_experts else source
    return Unstacked(Renamed(source, NAMES), spec)


NEMOTRON_H = Family(
    lambda config: read_model(config, layer, epsilon=config.layer_norm_epsilon),
    weights,
    {"rope_parameters": None},
)
