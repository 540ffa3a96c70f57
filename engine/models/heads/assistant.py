"""Gemma 4's assistant: a few layers with no keys of their own, which attend to the target's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.interface import AnyKernels, Linear, Outputs
from typedraft.engine.models import layers
from typedraft.engine.models.config import Config, with_rope_parameters
from typedraft.engine.models.decoder import Decoder
from typedraft.engine.models.families import gemma4
from typedraft.engine.models.heads import DraftHead, by_inputs
from typedraft.engine.models.layers import Pass, Rows
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.spec import AttentionSpec, LayerSpec, ModelSpec, Rope
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.files import ModelFiles


def is_assistant(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


class AssistantLoader:
    name = "mtp"

    def __init__(self, files: Checkpoint, target: ModelFiles, spec: ModelSpec) -> None:
        self._files, self._target, self.taps = files, spec, (spec.last_layer + 1,)
        self._refusal = ModelError(
            f"{files.name!r} is the assistant of another model than {target.name!r}."
        )
        values = with_rope_parameters(files.config["text_config"]) | {"num_kv_shared_layers": 0}
        own = gemma4.model(Config(values, lambda: files.model_config.get_text_config(), None))
        sizes = files.config.get("backbone_hidden_size"), own.vocab_size
        if sizes != (spec.hidden_size, spec.vocab_size):
            raise self._refusal
        self._spec = replace(own, layers=tuple(map(self._sharing, own.layers)), logit_softcap=None)

    def _sharing(self, layer: LayerSpec) -> LayerSpec:
        """It reads the last layer of its kind that has keys."""

        def kind(attention: AttentionSpec) -> tuple[bool, int, int]:
            return attention.window is None, attention.kv_heads, attention.head_dim

        own = layer.mixer
        assert isinstance(own, AttentionSpec)
        alike = [
            each.index
            for each in self._target.layers
            if isinstance(x := each.mixer, AttentionSpec) and x.cache_width and kind(x) == kind(own)
        ]
        if not alike:
            raise self._refusal
        return replace(layer, mixer=replace(own, keys_from=alike[-1]))

    def load(self, target: Decoder, packer: WeightPacker) -> DraftHead:
        spec, kernels, width = self._spec, packer.kernels, self._target.hidden_size
        packer = WeightPacker(self._files, kernels, packer.precision)
        loader = gemma4.Loader(spec, packer)
        *parts, head = loader.load().parts
        last = target.parts[-1]
        assert isinstance(head, layers.Head) and isinstance(last, layers.Head)
        of_token, of_feature = by_inputs(packer, {"pre_projection": spec.hidden_size}, width, 2)
        back = packer.linear({"post_projection": width}, spec.hidden_size)
        ropes = {attention.rope for attention in spec.attentions if attention.rope}
        turns = {loader.rotary(rope): _one_further(kernels, rope) for rope in ropes}

        def fuse(tapped: Sequence[Rows]) -> Rows:
            return kernels.add(tapped[0], norm=last.norm)

        def layer(step: Pass, feature: Rows) -> Outputs[Rows]:
            # Its row stands at the last key that it sees, but it asks from the position after that.
            step.known_angles = {r: kernels.linear(step.angles(r), x) for r, x in turns.items()}
            embedded = kernels.add(step.embeddings, scale=self._target.embedding_scale)
            x = kernels.linear(feature, of_feature, residual=kernels.linear(embedded, of_token))
            for part in parts:
                x = part(step, x)
            return Outputs(head(step, x), (kernels.linear(x, back, norm=head.norm),))

        # What it reads and predicts are features of the target's width.
        return DraftHead(
            replace(spec, hidden_size=width), kernels, target.embedding, fuse, layer, None
        )


def _one_further(kernels: AnyKernels, rope: Rope) -> Linear[Any]:
    """From a position's cosines and sines to those of the next."""
    cos, sin = (np.diag(wave(rope.frequencies)) for wave in (np.cos, np.sin))
    return Linear(kernels.pack([np.block([[cos, -sin], [sin, cos]]).astype(np.float32)], "exact"))
