"""Picks the fastest kernels that can run here."""

import functools
import os
import warnings

import torch

from typedraft.decoding.checks import check_choice
from typedraft.engine.kernels import abi
from typedraft.engine.kernels.interface import AnyKernels
from typedraft.engine.kernels.native import NativeKernels
from typedraft.engine.kernels.plain import TorchKernels
from typedraft.engine.limits import usable_cores


def choose_kernels() -> AnyKernels:
    usable = [*abi.usable_instruction_sets(), "torch"]
    name = os.environ.get("TYPEDRAFT_KERNELS") or usable[0]
    check_choice("On this machine, TYPEDRAFT_KERNELS", name, usable)
    if usable == ["torch"]:
        _warn_once()
    if name == "torch":
        return TorchKernels()
    return NativeKernels(name, min(torch.get_num_threads(), usable_cores()))


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "typedraft was installed without its native kernels, so it runs on plain torch: several "
        "times slower, and not batch-invariant. Install a C++ compiler and reinstall it.",
        RuntimeWarning,
        stacklevel=2,
    )
