"""Trains a LoRA with PEFT, on token ids."""

import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import peft
import peft.helpers
import torch
import transformers
from tqdm.auto import tqdm

from typedraft.decoding.errors import ModelError

STEP_TOKENS, MOST_STEP_ROWS = 250, 4
"""Long rows go fewer to a step. With a few hundred rows, more steps teach more."""
PASS_TOKENS = 768
"""The most in one forward pass, padding included, unless one row has more. This bounds memory."""
CHECKPOINTED_TOKENS = 1024
"""With a longer row, activations are computed twice and not kept."""
WARM_UP_SHARE = 0.06
SORTED_STEPS = 8
"""The rows of so many steps are grouped by length, which saves padding."""


class Lesson(NamedTuple):
    prompt: list[int]
    answer: list[int]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


class Trainer:
    def __init__(self, folder: Path, device: str, rank: int, seed: int) -> None:
        self._device, self._chance = torch.device(device), random.Random(seed)
        self._is_fast_in_bfloat16 = _has_bfloat16(self._device)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.bfloat16 if self._is_fast_in_bfloat16 else torch.float32,
            use_kernels=False,
        )
        config = peft.LoraConfig(
            r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._model: Any = peft.get_peft_model(base, config).to(self._device)

    def train(self, epochs: Sequence[Sequence[Lesson]], rate: float, *, progress: bool) -> None:
        steps = [step for lessons in epochs for step in self._steps(lessons)]
        lengths = [lesson.length for step in steps for lesson in step]
        if max(lengths) > CHECKPOINTED_TOKENS:
            self._model.activation_checkpointing_enable({"use_reentrant": False})
        elif self._device.type == "cpu":  # where the fused kernel's backward pass is the slower
            self._model.set_attn_implementation("eager")
        weights = [each for each in self._model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(weights, lr=rate, fused=True)
        warm_up = 1 + int(WARM_UP_SHARE * len(steps))
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, warm_up, len(steps))
        self._model.train()
        bar = tqdm(
            total=sum(lengths), desc="Learning", unit="token", smoothing=0, disable=not progress
        )
        # Under autocast, PEFT would only copy each input to float32 for it to be copied back.
        with bar, peft.helpers.disable_input_dtype_casting(self._model):
            for step in steps:
                loss = sum(self._backward(lessons, step) for lessons in _passes(step))
                if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                    raise ModelError("Training diverged. Lower the learning rate.")
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update(sum(lesson.length for lesson in step))

    def save(self, folder: Path, base: str) -> None:
        self._model.peft_config["default"].base_model_name_or_path = base
        self._model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # a model card of empty headings

    def _steps(self, lessons: Sequence[Lesson]) -> list[list[Lesson]]:
        usual = statistics.fmean(lesson.length for lesson in lessons)
        rows = min(max(round(STEP_TOKENS / usual), 1), MOST_STEP_ROWS)
        shuffled, size = self._chance.sample(lessons, len(lessons)), rows * SORTED_STEPS
        steps = []
        for start in range(0, len(shuffled), size):
            alike = sorted(shuffled[start : start + size], key=lambda lesson: lesson.length)
            steps += [alike[n : n + rows] for n in range(0, len(alike), rows)]
        return self._chance.sample(steps, len(steps))

    def _backward(self, lessons: Sequence[Lesson], step: Sequence[Lesson]) -> float:
        """Rows are padded at the left, so that only the last positions need logits."""
        width = max(lesson.length for lesson in lessons)
        kept = max(len(lesson.answer) for lesson in lessons)
        tokens = torch.zeros(len(lessons), width, dtype=torch.long)
        real, wanted = torch.zeros_like(tokens), torch.full((len(lessons), kept), -100)
        for row, lesson in enumerate(lessons):
            tokens[row, -lesson.length :] = torch.tensor(lesson.prompt + lesson.answer)
            real[row, -lesson.length :] = 1
            wanted[row, -len(lesson.answer) :] = torch.tensor(lesson.answer)
        inputs = {
            "input_ids": tokens,
            "attention_mask": real,
            "position_ids": (real.cumsum(1) - 1).clamp(min=0),
        }
        inputs = {name: each[:, :-1].to(self._device) for name, each in inputs.items()}
        last = torch.arange(
            width - 1 - kept, width - 1, device=self._device
        )  # a slice is far slower
        with torch.autocast(self._device.type, torch.bfloat16, self._is_fast_in_bfloat16):
            logits = self._model(**inputs, logits_to_keep=last, use_cache=False).logits[:, -kept:]
        total = torch.nn.functional.cross_entropy(
            logits.float().flatten(0, 1), wanted.flatten().to(self._device), reduction="sum"
        )
        loss = total / sum(len(lesson.answer) for lesson in step)
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.item()


def _passes(step: Sequence[Lesson]) -> list[Sequence[Lesson]]:
    count = max(PASS_TOKENS // max(lesson.length for lesson in step), 1)
    return [step[start : start + count] for start in range(0, len(step), count)]


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
