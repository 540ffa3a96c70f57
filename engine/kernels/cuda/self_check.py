"""Finds the fastest path that works on a card, by trying each against the reference on the CPU."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from typedraft.decoding import bitmask
from typedraft.engine.kernels.interface import Attention, Batch, Linear, Norm, Outputs
from typedraft.engine.kernels.reference import TorchKernels

OLDEST_CAPABILITY = (7, 5)
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
TOKENS, BLOCK_SIZE, VOCABULARY = 40, 16, 5000

Path: TypeAlias = Literal["graphs", "eager", "torch", "cpu"]
Heads: TypeAlias = tuple[int, int, int]
"""An attention layer's query heads, KV heads, and their size."""


class CheckResult(NamedTuple):
    path: Path
    cause: str = ""
    """Why it is no faster one."""


@functools.cache
def check_card(device: str, dtype: str, shapes: tuple[Heads, ...]) -> CheckResult:
    if cause := _failure_of(check_torch, device):
        return CheckResult("cpu", f"torch cannot use it: {cause}")
    path: Path = "torch"
    if not (cause := _failure_of(check_kernels, device, usable_dtype(device, dtype), shapes)):
        path, cause = "eager", _failure_of(check_graph, device, usable_dtype(device, dtype))
    if not cause:
        return CheckResult("graphs")
    what = "a CUDA graph" if path == "eager" else "Triton's kernels"
    # Some faults leave the card unusable for this process.
    return CheckResult(
        "cpu" if _failure_of(check_torch, device) else path, f"{what} failed: {cause}"
    )


def usable_dtype(device: str, dtype: str) -> str:
    is_old = device != "cpu" and torch.cuda.get_device_capability(device) < (8, 0)
    return "float16" if dtype == "bfloat16" and is_old else dtype


def _failure_of(check: Callable[..., None], *arguments: Any) -> str:
    try:
        with torch.no_grad():
            check(*arguments)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return ""


def check_torch(device: str) -> None:
    x = _random(8, 64)
    _compare(x.to(device) @ x.T.to(device), x @ x.T, "float16")  # a card may round to 10 bits


def check_kernels(device: str, dtype: str, shapes: tuple[Heads, ...]) -> None:
    if device != "cpu" and (found := torch.cuda.get_device_capability(device)) < OLDEST_CAPABILITY:
        raise RuntimeError(f"the card's compute capability is {found}, and 7.5 is needed")
    from typedraft.engine.kernels.cuda import launch
    from typedraft.engine.kernels.cuda.step_buffers import StepBuffers

    kernels, reference = launch.TritonKernels(device, dtype), TorchKernels()
    with launch.on_device(kernels.device):
        kernels.inputs = StepBuffers(kernels.device, TOKENS, TOKENS).load(batch := _batch())
        for heads in shapes:
            layer = reference.compile(functools.partial(_layer, reference, heads), TOKENS)
            _compare(_layer(kernels, heads).logits, torch.from_numpy(layer(batch).logits), dtype)
        logits, allowed = _random(1, VOCABULARY), range(1, VOCABULARY, 3)
        mask = torch.from_numpy(bitmask.from_ids(allowed, VOCABULARY).view(np.int32))[None]
        masked = launch.apply_bitmask(logits.to(device), mask.to(device))
        greedy = torch.zeros(1, launch.SETTINGS, dtype=torch.float64, device=device)
        if launch.sample(masked, greedy)[0, 0].item() != allowed[int(logits[0, 1::3].argmax())]:
            raise RuntimeError("the sampler picked a wrong token")


def check_graph(device: str, dtype: str) -> None:
    from typedraft.engine.kernels.cuda import launch
    from typedraft.engine.kernels.cuda.graphs import Recorder

    kernels, weights = launch.TritonKernels(device, dtype), _random(128, 64) / 8
    with launch.on_device(kernels.device):
        x, matrix = (each.to(device, kernels.dtype) for each in (torch.zeros(8, 64), weights))
        replay = Recorder(kernels.device).record(lambda: kernels.gated(x, Linear(matrix), None))
        x.copy_(later := _random(8, 64))
        _compare(replay(), TorchKernels().gated(later, Linear(weights), None), dtype)


def _layer(kernels: Any, heads: Heads) -> Outputs[Tensor]:
    (count, kv_heads, dim), width = heads, (heads[0] + 2 * heads[1]) * heads[2]
    qkv, matrix = (
        kernels.pack([each.numpy()], "fast")
        for each in (_random(TOKENS, width), _random(64, count * dim) / (count * dim) ** 0.5)
    )
    cache = kernels.pages((TOKENS, kv_heads * 2 * BLOCK_SIZE * dim), kernels.cache_dtype)
    angles = kernels.rotary(kernels.vector(0.8 ** np.arange(dim // 2)))
    attended = kernels.attention(qkv, angles, cache, Attention(*heads))
    gated: Tensor = kernels.gated(
        attended, Linear(matrix), Norm(kernels.vector(np.ones(count * dim)), 1e-5)
    )
    return Outputs(gated)


def _batch() -> Batch:
    """One prompt, in blocks that follow each other."""
    counting, nothing = np.arange(TOKENS, dtype=np.int32), np.empty(0, np.int32)
    return Batch(
        token_ids=counting,
        positions=counting,
        slots=counting,
        query_starts=np.array([0, TOKENS], np.int32),
        block_tables=counting[None],
        logit_rows=nothing,
        masks=np.empty((0, 0), np.uint32),
        scans=nothing,
        adapters=np.full(TOKENS, -1, np.int32),
    )


def _random(*shape: int) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _compare(got: Tensor, wanted: Tensor, dtype: str) -> None:
    tolerance = TOLERANCES[dtype]
    if not torch.allclose(got.float().cpu(), wanted, rtol=tolerance, atol=tolerance):
        raise RuntimeError("its result differs from the CPU's")
