"""The head for multi-token prediction that comes inside Qwen3.5's checkpoints and GGUF files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from typedraft.engine.kernels.interface import Outputs
from typedraft.engine.kernels.stored import Stored
from typedraft.engine.models import layers
from typedraft.engine.models.decoder import Decoder, DecoderLoader
from typedraft.engine.models.families import qwen3_5
from typedraft.engine.models.heads import DraftHead, by_inputs
from typedraft.engine.models.layers import Pass, Rows
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.spec import AttentionSpec, ModelSpec
from typedraft.engine.models.weights.files import ModelFiles

NAMES = {
    "token_norm": ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
    "feature_norm": ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
    "fc": ("mtp.fc", "nextn.eh_proj"),
    "final_norm": ("mtp.norm", "nextn.shared_head_norm"),
}
"""In a checkpoint, and in a GGUF file, where the head is one more layer."""


@dataclass(frozen=True)
class _HeadWeights:
    files: ModelFiles
    layer: str

    def __contains__(self, name: str) -> bool:
        return self._own(name) in self.files

    def tensor(self, name: str, *shape: int) -> Stored:
        return self.files.tensor(self._own(name), *shape)

    def _own(self, name: str) -> str:
        is_gguf, (stem, _, kind) = "mtp.fc.weight" not in self.files, name.rpartition(".")
        if stem in NAMES:
            return f"{f'{self.layer}.' * is_gguf}{NAMES[stem][is_gguf]}.{kind}"
        return name if is_gguf else name.replace(self.layer, "mtp.layers.0")


class MtpLoader:
    name = "mtp"

    def __init__(self, files: ModelFiles, spec: ModelSpec) -> None:
        index, self.taps = spec.last_layer + 1, (spec.last_layer + 1,)
        attending = [x for x in spec.layers if isinstance(x.mixer, AttentionSpec)]
        self._spec = replace(
            spec, layers=tuple(replace(x, index=index) for x in attending[:1]), last_layer=index
        )
        self._weights = _HeadWeights(files, f"model.layers.{index}")
        self.exists = (
            "qwen3_5" in str(files.config.get("model_type")) and "fc.weight" in self._weights
        )

    def load(self, target: Decoder, packer: WeightPacker) -> DraftHead:
        spec, kernels, head = self._spec, packer.kernels, target.parts[-1]
        assert isinstance(head, layers.Head)
        packer = WeightPacker(qwen3_5.weights(self._weights, spec), kernels, packer.precision)
        parts = DecoderLoader(spec, packer)
        of_token, of_feature = by_inputs(packer, {"fc": spec.hidden_size}, spec.hidden_size, 2)
        token_norm, feature_norm, norm = (
            parts.norm(f"{x}_norm") for x in ("token", "feature", "final")
        )
        own = [*parts.layer(spec.layers[0])]
        output_head = replace(head.linear, loras=None)

        def fuse(tapped: Sequence[Rows]) -> Rows:
            return kernels.add(tapped[0], norm=head.norm)

        def layer(step: Pass, feature: Rows) -> Outputs[Rows]:
            x = kernels.linear(step.embeddings, of_token, norm=token_norm)
            x = kernels.linear(feature, of_feature, norm=feature_norm, residual=x)
            for part in own:
                x = part(step, x)
            return Outputs(kernels.head(x, output_head, norm), (kernels.add(x, norm=norm),))

        return DraftHead(spec, kernels, target.embedding, fuse, layer, None)
