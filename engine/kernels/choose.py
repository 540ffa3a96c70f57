"""Picks the fastest kernels that can run here."""

import functools
import os
import warnings

import torch

from typedraft.decoding.checks import check_choice
from typedraft.decoding.errors import ConfigError
from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.native import NativeKernels
from typedraft.engine.kernels.interface import AnyKernels
from typedraft.engine.kernels.reference import TorchKernels
from typedraft.engine.limits import usable_cores

CPU = torch.device("cpu")


def choose_device(asked: str, index: int = 0) -> torch.device:
    """A machine's ranks and replicas take the cards from the one that is asked for on."""
    cards = torch.cuda.device_count() if asked != "cpu" else 0
    if asked == "cpu" or (asked == "auto" and not cards):
        return torch.device("cpu")
    if (index := index + int(asked.partition(":")[2] or 0)) >= cards:
        raise ConfigError(
            f"The engine needs cuda:{index}, and torch {torch.__version__} sees {cards} GPUs. "
            'Use fewer ranks or replicas, or device="cpu".'
        )
    return torch.device("cuda", index)


def choose_kernels(
    device: torch.device = CPU,
    dtype: torch.dtype = torch.float32,
    *,
    native: bool = True,
    siblings: int = 1,
) -> AnyKernels:
    """Only a GPU computes in `dtype`. A model on transformers' code cannot use `native` kernels."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type == "cuda" or (interpreted and os.environ.get("TYPEDRAFT_KERNELS") == "triton"):
        try:
            from typedraft.engine.kernels.cuda.launch import TritonKernels
        except ImportError as error:
            raise ConfigError(f'A GPU needs Triton ({error}). Or pass device="cpu".') from error
        return TritonKernels(device, dtype)
    if not native:
        return TorchKernels()
    usable = [*abi.usable_instruction_sets(), "torch"]
    name = os.environ.get("TYPEDRAFT_KERNELS") or usable[0]
    check_choice("On this machine, TYPEDRAFT_KERNELS", name, usable)
    if usable == ["torch"]:
        _warn_once()
    if name == "torch":
        return TorchKernels()
    return NativeKernels(name, max(1, min(torch.get_num_threads(), usable_cores() // siblings)))


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "typedraft was installed without its native kernels, so it runs on plain torch: several "
        "times slower, and not batch-invariant. Install a C++ compiler and reinstall it.",
        RuntimeWarning,
        stacklevel=2,
    )
