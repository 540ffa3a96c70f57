"""EAGLE-3 heads, in the layout of the `speculators` package and in the authors' own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.interface import Attention, Outputs
from typedraft.engine.models import layers
from typedraft.engine.models.config import Config, read_model, with_rope_parameters
from typedraft.engine.models.decoder import EMBEDDING, Decoder, DecoderLoader
from typedraft.engine.models.families import llama
from typedraft.engine.models.heads import DraftHead, by_inputs
from typedraft.engine.models.layers import Pass, Rotary, Rows
from typedraft.engine.models.packer import WeightPacker, stack_of
from typedraft.engine.models.spec import ModelSpec, UnsupportedError
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.files import ModelFiles
from typedraft.engine.models.weights.lora import base_differs
from typedraft.engine.models.weights.transforms import Mapped, Renamed

OWN_KEY, VERSION = "typedraft", 1
"""What `learn-draft` adds to the config."""
DEFAULTS = {"head_dim": None, "hidden_act": "silu", "rope_theta": 10_000.0, "rms_norm_eps": 1e-6}
DEFAULTS |= {"max_position_embeddings": 2048, "tie_word_embeddings": False}
LAYER, TAPS = "layers.0", "eagle_aux_hidden_state_layer_ids"


def is_eagle3(config: dict[str, Any]) -> bool:
    named = f"{config.get('speculators_model_type')} {config.get('architectures')}"
    return "eagle3" in named.lower() or "draft_vocab_size" in config


class Eagle3Loader:
    name = "eagle3"

    def __init__(self, files: Checkpoint, target: ModelFiles, spec: ModelSpec) -> None:
        self._files, self._target = files, spec
        if not is_eagle3(config := files.config):
            raise self._refusal("it is no EAGLE-3 head")
        if config.get(OWN_KEY, {}).get("version", VERSION) > VERSION:
            raise self._refusal("it is from a later version of typedraft")
        self._options = {**(config.get("eagle_config") or {}), **config}
        self._layer = {**DEFAULTS, **config.get("transformer_layer_config", config)}
        try:
            values = with_rope_parameters({"model_type": "llama", **self._layer})
            self._spec = read_model(Config(values, object, None), llama.layer)
        except (UnsupportedError, AttributeError, LookupError, TypeError) as error:
            raise self._refusal(f"its layer is not one of Llama's ({error!r})") from None
        last = spec.last_layer
        # `speculators` names layers by their input, and the authors' layout by their output.
        outputs = (config.get("eagle_config") or {}).get(TAPS) or ()
        named = config.get(TAPS) or [layer + 1 for layer in outputs]
        self.taps = tuple(named or (2, (last + 1) // 2, last - 2))
        self._check(target)

    def _check(self, target: ModelFiles) -> None:
        own, spec, options = self._spec, self._target, self._options
        for what, its, targets in (
            ("hidden size", options.get("target_hidden_size") or own.hidden_size, spec.hidden_size),
            ("vocabulary", own.vocab_size, spec.vocab_size),
        ):
            if its != targets:
                cause = f"its {what} is {its:,}, and that of {target.name!r} is {targets:,}"
                raise self._refusal(f"it is for another model: {cause}")
        if not all(0 <= layer <= spec.last_layer + 1 for layer in self.taps):
            raise self._refusal(f"it is for another model, with the layers {self.taps}")
        verifier = (options.get("speculators_config") or {}).get("verifier") or {}
        if (base := verifier.get("name_or_path")) and base_differs(base, target):
            raise self._refusal(
                f"it is for another model, {base!r}. If those are the same weights, change "
                "the verifier's name_or_path in its config.json"
            )
        if len(own.layers) != 1:
            raise self._refusal(f"it has {len(own.layers)} layers, and only heads of one are run")
        if options.get("parallel_drafting"):
            raise self._refusal("parallel_drafting is not implemented")
        if options.get("norm_before_fc") and not options.get("norm_before_residual"):
            raise self._refusal("norm_before_fc is implemented only with norm_before_residual")
        if options.get("use_aux_hidden_state") is False:
            raise self._refusal("it reads no inner layers, as a head of EAGLE 1 or 2 does")

    def load(self, target: Decoder, packer: WeightPacker) -> DraftHead:
        files, options, hidden = self._files, self._options, self._spec.hidden_size
        names = (
            {"model.": "", LAYER: "midlayer"}
            if "midlayer.hidden_norm.weight" in files
            else {"model.": ""}
        )
        packer = WeightPacker(Renamed(files, names), packer.kernels, packer.precision)
        if options.get("norm_before_fc"):
            # A feature is normed wherever it is read, so of this norm only the weights matter.
            gains = packer.values("input_norm.weight", len(self.taps) * self._target.hidden_size)
            packer = replace(
                packer, weights=Mapped(packer.weights, r"^fc\.weight$", lambda x: x * gains)
            )
        size = options.get("draft_vocab_size") or self._spec.vocab_size
        spec, kernels = replace(self._spec, vocab_size=size), packer.kernels
        parts, [shape] = DecoderLoader(spec, packer), spec.attentions
        fusing = by_inputs(packer, {"fc": hidden}, self._target.hidden_size, len(self.taps))
        tap_norms = [
            parts.norm(f"fc_norm.{n}", self._target.hidden_size) if options.get("fc_norm") else None
            for n in range(len(self.taps))
        ]
        name, order = f"{LAYER}.self_attn", sorted({*self.taps})
        widths = {f"{name}.q_proj": shape.query_width}
        widths |= {f"{name}.{part}_proj": shape.key_width for part in "kv"}
        of_token, of_feature = by_inputs(packer, widths, hidden, 2)
        token_norm, feature_norm, mlp_norm = (
            parts.norm(f"{LAYER}.{each}")
            for each in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        query_norm, key_norm = (
            parts.norm(each, shape.head_dim) if f"{each}.weight" in packer.weights else None
            for each in (f"{name}.q_norm", f"{name}.k_norm")
        )
        attention = Attention(
            shape.heads, shape.kv_heads, shape.head_dim, self._window, query_norm, key_norm
        )
        assert shape.rope
        rotary = Rotary(kernels.vector(np.array(shape.rope.frequencies)), shape.rope.magnitude)
        output = parts.projection(f"{name}.o_proj", shape.query_width)
        mlp = layers.Residual(*parts.dense_mlp(spec.layers[0], mlp_norm))
        norm, head = parts.norm("norm"), packer.linear({"lm_head": size}, hidden)

        def fuse(tapped: Sequence[Rows]) -> Rows:
            total = None
            for layer, linear, own in zip(self.taps, fusing, tap_norms, strict=True):
                total = kernels.linear(tapped[order.index(layer)], linear, norm=own, residual=total)
            return total

        def layer(step: Pass, feature: Rows) -> Outputs[Rows]:
            normed = kernels.add(feature, norm=feature_norm)
            qkv = kernels.linear(step.embeddings, of_token, norm=token_norm)
            qkv = kernels.linear(normed, of_feature, residual=qkv)
            attended = kernels.attention(qkv, step.angles(rotary), step.caches[0], attention)
            residual = normed if options.get("norm_before_residual") else feature
            x = mlp(step, output(step, kernels.select(attended), kernels.select(residual)))
            following = kernels.add(x, norm=norm) if options.get("norm_output") else x
            return Outputs(kernels.head(x, head, norm), (following,))

        embedding = target.embedding
        if f"{EMBEDDING}.weight" in packer.weights:
            embedding = packer.table(*stack_of({EMBEDDING: self._spec.vocab_size}, hidden))
        elif hidden != self._target.hidden_size:
            raise self._refusal("it has no embeddings, and the model's have another size")
        ids: Any = np.arange(size) + (
            files.tensor("d2t", size).astype(np.intp) if "d2t" in files else 0
        )
        if not 0 <= ids.min() <= ids.max() < self._target.vocab_size:
            raise self._refusal("it is for another model, whose tokens it names")
        return DraftHead(spec, kernels, embedding, fuse, layer, ids)

    @property
    def _window(self) -> int | None:
        kinds = self._layer.get("layer_types")
        slides = kinds[0] == "sliding_attention" if kinds else self._layer.get("use_sliding_window")
        return None if slides is False else self._layer.get("sliding_window")

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(f"Cannot draft with {self._files.name!r}: {reason}.")
