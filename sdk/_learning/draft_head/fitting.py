"""Fits a head to the target's whole distribution, at each recorded token, within a time."""

import json
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional
from tqdm.auto import tqdm

from typedraft._learning.draft_head.head import TrainableHead, layer_config
from typedraft._learning.draft_head.recording import load, tokens_of
from typedraft._learning.frozen_layers import FrozenLinear, open_products
from typedraft._learning.progress import Progress
from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.stored import dense
from typedraft.engine.models.decoder import EMBEDDING, HEAD
from typedraft.engine.models.heads.eagle3 import OWN_KEY, VERSION
from typedraft.engine.runtime.loading import ModelLoader

DRAFT_TOKENS, DEPTH = 16_384, 2
RATE_AT_WIDTH_1024, WARM_UP_STEPS, MOST_EPOCHS = 1.5e-3, 20, 20
PROMPT_WEIGHT, SHARPNESS = 0.3, 1.5
"""Only answers are drafted, and mostly at a low temperature."""
SCALED_EXCHANGES = 32


class Fitter:
    """The recorded states are those of `taps`, and after them the last layer's output."""

    def __init__(
        self, target: ModelLoader, taps: Sequence[int], paths: Sequence[Path], seed: int
    ) -> None:
        self._taps, self._paths, self._seed, self._spec = taps, paths, seed, target.spec
        spec, weights = target.spec, target.weights()
        size, hidden = spec.vocab_size, spec.hidden_size
        counts = np.bincount(np.concatenate([*map(tokens_of, paths)]), minlength=size)
        self._ids = np.sort(np.argsort(-counts, kind="stable")[:DRAFT_TOKENS])
        self._embedding = weights.tensor(f"{EMBEDDING}.weight", size, hidden)
        table = (
            weights.tensor(f"{HEAD}.weight", size, hidden)
            if f"{HEAD}.weight" in weights
            else self._embedding
        )
        # The head shares the target's last step, so it starts out knowing every token's meaning.
        self._norm = _tensor(weights.tensor("model.norm.weight", hidden)) * spec.logit_scale
        self._table = _tensor(table[self._ids])
        output = torch.nn.Linear(hidden, len(self._ids), bias=False).requires_grad_(False)
        output.weight.copy_(self._table)
        products = open_products(torch.device("cpu"))
        self._output = (
            FrozenLinear(output, products) if products and FrozenLinear.suits(output) else output
        )
        self._config = layer_config(hidden, size, spec.context)
        # A few channels are hundreds of times the others. Their scales go into fc when it is saved.
        sample = torch.cat([_states_of(path)[0][1:, :-1] for path in paths[:SCALED_EXCHANGES]])
        self._scales = 1 / (1.5 * sample.abs().mean(0).flatten() + 1e-6)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.head = TrainableHead(self._config, len(taps))
        self.head.norm.weight.data.copy_(self._norm)

    def fit(self, seconds: float, saved: Path, job: str, *, progress: bool) -> None:
        weights, count = [*self.head.parameters()], len(self._paths)
        rate = min(RATE_AT_WIDTH_1024 * 1024 / self._spec.hidden_size, 3e-3)
        optimizer = torch.optim.AdamW(weights, rate, (0.9, 0.95), weight_decay=0.1, fused=True)
        state: dict[str, Any] = {"step": 0, "seconds": 0.0}
        shape = "{l_bar}{bar}| {n:.0f}/{total:.0f} s{postfix}"
        with (
            Progress(saved, job, weights, optimizer, state) as kept,
            tqdm(
                None,
                "Training",
                seconds,
                initial=min(state["seconds"], seconds),
                bar_format=shape,
                disable=None if progress else True,
            ) as bar,
        ):
            started, right = time.monotonic() - state["seconds"], 0.0
            while (
                done := max(state["seconds"] / seconds, state["step"] / (MOST_EPOCHS * count))
            ) < 1:
                epoch, index = divmod(state["step"], count)
                path = random.Random(f"{self._seed}/{epoch}").sample(self._paths, count)[index]
                optimizer.param_groups[0]["lr"] = rate * min(
                    (state["step"] + 1) / WARM_UP_STEPS, 1 - done
                )
                optimizer.zero_grad()
                loss, own = self.loss(path)
                loss.backward()  # type: ignore[no-untyped-call]
                if not torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True).isfinite():
                    raise ModelError("Training diverged.")
                with kept.changing():
                    optimizer.step()
                    state |= {"step": state["step"] + 1, "seconds": time.monotonic() - started}
                right += (own - right) / min(state["step"], 30)
                bar.set_postfix(epoch=epoch + 1, right=f"{right:.2f}", refresh=False)
                bar.update(min(state["seconds"], seconds) - bar.n)

    def loss(self, path: Path) -> tuple[torch.Tensor, float]:
        """With the share of the answer's first guesses that are right."""
        states, tokens, prompt_length = _states_of(path)
        with torch.no_grad():
            last = functional.rms_norm(
                states[1:, -1], [states.shape[-1]], self._norm, self._spec.epsilon
            )
            logits = self._output(last)
            if cap := self._spec.logit_softcap:
                logits = cap * torch.tanh(logits / cap)
            wanted = (SHARPNESS * logits).softmax(-1)
        is_answer = torch.arange(1, len(tokens)) >= prompt_length - 1
        weights = torch.where(is_answer, 1.0, PROMPT_WEIGHT)
        inputs = states[:-1, :-1].flatten(1) * self._scales
        outputs = self.head(inputs, _tensor(self._embedding[tokens[1:]]), DEPTH)
        guesses = [self._output(output) for output in outputs]
        losses = (
            functional.cross_entropy(guess, wanted[n:], reduction="none") @ weights[n:] * 0.5**n
            for n, guess in enumerate(guesses)
        )
        right = (guesses[0].argmax(-1) == wanted.argmax(-1))[is_answer].float().mean()
        return torch.stack([*losses]).sum() / weights.sum(), float(right.nan_to_num())

    def save(self, folder: Path, verifier: dict[str, Any]) -> None:
        tensors = self.head.state_dict() | {"lm_head.weight": self._table}
        tensors["fc.weight"] = tensors["fc.weight"] * self._scales
        tensors = {name: each.to(torch.bfloat16).contiguous() for name, each in tensors.items()}
        tensors["d2t"] = torch.from_numpy(self._ids - np.arange(len(self._ids)))
        tensors["t2d"] = torch.from_numpy(np.isin(np.arange(self._spec.vocab_size), self._ids))
        (folder / "model.safetensors").write_bytes(
            safetensors.torch.save(tensors, {"format": "pt"})
        )
        proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
        config = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [proposal],
                "verifier": verifier,
            },
            "transformer_layer_config": self._config,
            "draft_vocab_size": len(self._ids),
            "eagle_aux_hidden_state_layer_ids": [*self._taps],
            "norm_before_residual": True,
            "dtype": "bfloat16",
            OWN_KEY: {"version": VERSION},
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _tensor(stored: Any) -> torch.Tensor:
    return torch.from_numpy(dense(stored).astype(np.float32))


def _states_of(path: Path) -> tuple[torch.Tensor, Any, int]:
    tokens, states, prompt_length = load(path)
    return torch.from_numpy(states).view(torch.bfloat16).float(), tokens, prompt_length
