"""A model with a LoRA, and its loss on lessons."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peft
import safetensors.torch
import torch
import transformers
from peft.tuners.lora import Linear as LoraLinear

from typedraft._files.replacing import replacing
from typedraft._learning.frozen_layers import AdaptedLinear, FrozenLinear, open_products
from typedraft._learning.training_rows import MaskedToken, TrainingRow
from typedraft.decoding.prompt import shared_length
from typedraft.engine.limits import thread_count

MOST_LANES, PASS_TOKENS = 4, 384
"""The most tokens in one forward pass, unless one row has more. This bounds memory."""
CHECKPOINTED_TOKENS = 1024
"""With a longer row, activations are computed twice and not kept."""


class Student:
    def __init__(
        self, folder: Path, device: str, rank: int, seed: int, longest: int, rows: int = 1
    ) -> None:
        """`rows` is how many a step has."""
        self._device = torch.device(device)
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
        config = peft.LoraConfig(
            r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._model: Any = peft.get_peft_model(base, config)
        self.lanes = min(thread_count(), rows, MOST_LANES) if self._device.type == "cpu" else 1
        """The threads that each take some of a step's rows. Torch's own and the kernels' would
        fight."""
        products = open_products(self._device, self.lanes)
        for name in [name for name, x in base.named_modules() if isinstance(x, LoraLinear)]:
            if products and FrozenLinear.suits((layer := base.get_submodule(name)).base_layer):
                base.set_submodule(name, AdaptedLinear(layer, products))
        self._model.to(self._device, torch.float32)
        self._is_bfloat16 = self._device.type == "cuda" and torch.cuda.is_bf16_supported()
        self.weights = [each for each in self._model.parameters() if each.requires_grad]
        # The head is applied here, and only to the tokens that are allowed.
        self._head = base.get_output_embeddings().weight
        base.set_output_embeddings(torch.nn.Identity())
        self._config = base.config.get_text_config()
        self._logit_cap = getattr(self._config, "final_logit_softcapping", None)
        self._config.final_logit_softcapping = None
        if longest > CHECKPOINTED_TOKENS:
            self._model.activation_checkpointing_enable({"use_reentrant": False})
            self._model.train()
        elif self._device.type == "cpu" and longest <= PASS_TOKENS:
            # The fused kernel's backward pass is the slower here, but long rows need its thrift.
            self._model.set_attn_implementation("eager")

    def losses(self, lessons: Sequence[TrainingRow]) -> Iterator[torch.Tensor]:
        """The sum over the choices, for each of as few passes as hold the lessons."""
        packed: list[TrainingRow] = []
        for lesson in lessons:
            if packed and not self._fit_one_pass([*packed, lesson]):
                yield self._loss(packed)
                packed = []
            packed.append(lesson)
        yield self._loss(packed)

    def save(self, folder: Path, base: str) -> None:
        config = self._model.peft_config["default"]
        config.base_model_name_or_path, config.inference_mode = base, True
        config.save_pretrained(folder)
        named = self._model.named_parameters()
        learnt = {
            k.replace(".default.", "."): x.detach().cpu() for k, x in named if x.requires_grad
        }
        with replacing(folder / "adapter_model.safetensors") as fresh:
            fresh.write_bytes(safetensors.torch.save(learnt, {"format": "pt"}))

    def _fit_one_pass(self, lessons: Sequence[TrainingRow]) -> bool:
        """A mask keeps rows apart only in attention, and takes the place of any window's."""
        kinds = getattr(self._config, "layer_types", None) or ["full_attention"]
        window = getattr(self._config, "sliding_window", None) or PASS_TOKENS
        lengths = [len(lesson.tokens) for lesson in lessons]
        total = sum(lengths) - (len(lessons) - 1) * _shared(lessons)
        is_plain = {*kinds} <= {"full_attention", "sliding_attention"}
        return is_plain and total <= PASS_TOKENS and max(lengths) <= window

    def _loss(self, lessons: Sequence[TrainingRow]) -> torch.Tensor:
        """The rows stand end to end after one copy of the instructions, and see only that."""
        shared = _shared(lessons)
        tokens, positions, owners = lessons[0].tokens[:shared], [*range(shared)], [-1] * shared
        rows: list[int] = []
        for owner, lesson in enumerate(lessons):
            rows += [len(tokens) + choice.position - shared for choice in lesson.choices]
            tokens += lesson.tokens[shared:]
            positions += range(shared, len(lesson.tokens))
            owners += [owner] * (len(lesson.tokens) - shared)
        inputs = {"input_ids": self._tensor([tokens]), "position_ids": self._tensor([positions])}
        if len(lessons) > 1:
            own = self._tensor(owners)
            sees = ((own[:, None] == own) | (own < 0)).tril()
            inputs["attention_mask"] = torch.where(sees, 0.0, -torch.inf)[None, None]
        with torch.autocast(self._device.type, torch.bfloat16, self._is_bfloat16):
            states = self._model(**inputs, use_cache=False).logits[0, rows].float()
        choices = [choice for lesson in lessons for choice in lesson.choices]
        groups = (
            [n for n, choice in enumerate(choices) if (choice.allowed is None) == is_free]
            for is_free in (True, False)
        )
        losses = [self._surprise(states[own], [choices[n] for n in own]) for own in groups if own]
        return torch.stack(losses).sum()

    def _surprise(self, states: torch.Tensor, choices: Sequence[MaskedToken]) -> torch.Tensor:
        wanted, head = np.array([choice.token for choice in choices]), self._head
        barred = None
        if lists := [choice.allowed for choice in choices if choice.allowed is not None]:
            columns = np.unique(np.concatenate(lists))
            wanted, head = columns.searchsorted(wanted), head[self._tensor(columns)]
            barred = np.full((len(lists), len(columns)), -np.inf, np.float32)
            for row, allowed in enumerate(lists):
                barred[row, columns.searchsorted(allowed)] = 0
        logits = states @ head.T
        if self._logit_cap:
            logits = self._logit_cap * torch.tanh(logits / self._logit_cap)
        logits = logits if barred is None else logits + self._tensor(barred)
        return torch.nn.functional.cross_entropy(logits, self._tensor(wanted), reduction="sum")

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self._device)


def _shared(lessons: Sequence[TrainingRow]) -> int:
    before_choices = [lesson.tokens[: lesson.choices[0].position] for lesson in lessons]
    return shared_length(before_choices) if len(lessons) > 1 else 0
