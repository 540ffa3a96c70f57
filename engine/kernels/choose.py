"""Picks the fastest kernels that can run here."""

import functools
import os
import sys
import warnings

from typedraft.decoding.checks import check_choice
from typedraft.decoding.errors import ConfigError
from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.native import NativeKernels
from typedraft.engine.kernels.interface import AnyKernels
from typedraft.engine.limits import thread_count, usable_cores

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/nvgpu", "/dev/nvhost-gpu", "/dev/dxg", "/dev/kfd")
"""With none of these there is no card, and torch need not be imported to ask."""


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


def choose_kernels(
    device: str, dtype: str, cache_dtype: str | None, *, native: bool, siblings: int
) -> AnyKernels:
    """Only a GPU computes in `dtype`. A model on transformers' code cannot use `native` kernels."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device != "cpu" or (interpreted and os.environ.get("TYPEDRAFT_KERNELS") == "triton"):
        try:
            from typedraft.engine.kernels.cuda.launch import TritonKernels
        except ImportError as error:
            raise ConfigError(f'A GPU needs Triton ({error}). Or pass device="cpu".') from error
        return TritonKernels(device, dtype, cache_dtype)
    if native and (name := _cpu_kernels()) != "torch":
        threads = max(1, min(thread_count(), usable_cores() // siblings))
        return NativeKernels(name, threads, cache_dtype or "float32")
    from typedraft.engine.kernels.reference import TorchKernels

    return TorchKernels(cache_dtype or "float32")


def _cpu_kernels() -> str:
    usable = [*abi.usable_instruction_sets(), "torch"]
    name = os.environ.get("TYPEDRAFT_KERNELS") or usable[0]
    check_choice("On this machine, TYPEDRAFT_KERNELS", name, usable)
    if usable == ["torch"]:
        _warn_once()
    return name


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "typedraft was installed without its native kernels, so it runs on plain torch: several "
        "times slower, and not batch-invariant. Install a C++ compiler and reinstall it.",
        RuntimeWarning,
        stacklevel=2,
    )
