"""Picks the fastest kernels that can run here."""

import functools
import os
import sys
import warnings
from typing import Any

from typedraft.decoding.checks import check_choice
from typedraft.decoding.errors import ConfigError, ModelError
from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.native import NativeKernels
from typedraft.engine.kernels.interface import AnyKernels
from typedraft.engine.limits import thread_count, usable_cores

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/nvgpu", "/dev/nvhost-gpu", "/dev/dxg", "/dev/kfd")
"""With none of these there is no card, and torch need not be imported to ask."""
SLOWER_PATHS = {
    "eager": "without CUDA graphs",
    "torch": "on plain torch on the card, in float32, which is much slower",
    "cpu": "on the CPU",
}


def choose_device(asked: str, index: int = 0) -> str:
    """A machine's ranks and replicas take the cards from the one that is asked for on."""
    may_have_cards = "torch" in sys.modules or any(map(os.path.exists, GPU_DRIVERS))
    if asked == "cpu" or (asked == "auto" and not may_have_cards):
        return "cpu"
    import torch

    cards = torch.cuda.device_count()
    if asked == "auto" and not cards:
        return "cpu"
    if (index := index + int(asked.partition(":")[2] or 0)) >= cards:
        raise ConfigError(
            f"The engine needs cuda:{index}, and torch {torch.__version__} sees {cards} GPUs. "
            'Use fewer ranks or replicas, or device="cpu".'
        )
    return f"cuda:{index}"


def card_bytes(device: str) -> int:
    import torch

    return int(torch.cuda.get_device_properties(device).total_memory)


def say_quantized(name: str) -> None:
    if choose_device("auto") != "cpu":
        _warn(f"{name} is quantized, so it runs on the CPU and not on the GPU.")


def checked_path(
    asked: str, device: str, dtype: str, shapes: tuple[Any, ...], *, eager: bool
) -> str:
    """The fastest that works on the card. Only under "auto" may that be a slower one."""
    from typedraft.engine.kernels.cuda.self_check import check_card

    path, cause = check_card(device, dtype, shapes)
    if cause and not (eager and path == "eager"):
        if asked != "auto":
            way = "enforce_eager=True" if path == "eager" else 'device="auto" or "cpu"'
            raise ModelError(f"{device} failed its check, since {cause}. Pass {way}.")
        _warn(f"{device} failed its check, since {cause}. The model runs {SLOWER_PATHS[path]}.")
    return path


def choose_kernels(
    device: str,
    dtype: str,
    cache_dtype: str | None,
    *,
    native: bool,
    siblings: int,
    path: str = "graphs",
) -> AnyKernels:
    """Only a GPU computes in `dtype`. A model on transformers' code cannot use `native` kernels."""
    if _is_triton_forced() or (device != "cpu" and path != "torch"):
        from typedraft.engine.kernels.cuda.launch import TritonKernels
        from typedraft.engine.kernels.cuda.self_check import usable_dtype

        dtype = usable_dtype(device, dtype)
        return TritonKernels(device, dtype, cache_dtype, graphs=path == "graphs")
    if native and device == "cpu" and (name := _cpu_kernels()) != "torch":
        threads = max(1, min(thread_count(), usable_cores() // siblings))
        return NativeKernels(name, threads, cache_dtype or "float32")
    from typedraft.engine.kernels.reference import TorchKernels

    return TorchKernels(cache_dtype or "float32", device)


def has_bfloat16(device: str) -> bool:
    if device == "cpu" and not _is_triton_forced():
        return True
    from typedraft.engine.kernels.cuda.self_check import usable_dtype

    return usable_dtype(device, "bfloat16") == "bfloat16"


def _is_triton_forced() -> bool:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return interpreted and os.environ.get("TYPEDRAFT_KERNELS") == "triton"


def _cpu_kernels() -> str:
    usable = [*abi.usable_instruction_sets(), "torch"]
    name = os.environ.get("TYPEDRAFT_KERNELS") or usable[0]
    check_choice("On this machine, TYPEDRAFT_KERNELS", name, usable)
    if usable == ["torch"]:
        _warn(
            "typedraft was installed without its native kernels, so it runs on plain torch: "
            "several times slower, and not batch-invariant. "
            "Install a C++ compiler and reinstall it."
        )
    elif usable[0] == "portable" and abi.lacks_a_build():
        _warn(
            "typedraft's kernels for this processor were not built, so it runs on the portable "
            "ones, which are several times slower. `pip install -v` shows the compiler's errors."
        )
    return name


@functools.cache
def _warn(message: str) -> None:
    """Once for a process."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)
