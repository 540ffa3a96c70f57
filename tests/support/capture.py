"""Stands in for a CUDA graph where there is no card.

Like a capture, it records operations on tensors with all their other arguments fixed, and a replay
runs no Python of ours. So a value that was read on the host while recording goes stale, as it would
on a card. Anything that would wait for the device fails.
"""

from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from typedraft.engine.kernels.cuda import launch

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
SENDS = {"tensor", "as_tensor"}
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _NoWaits(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function.__name__ not in READS | SENDS, f"{function.__name__} waits for the device"
        return function(*arguments, **options or {})


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert not WAITS & set(function.tags), f"{function} waits for the device"
        result = function(*arguments, **(options := options or {}))

        def again():
            fresh = function(*arguments, **options)
            for kept, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if "empty" in function.__name__ and kept.is_floating_point():
                    kept.fill_(torch.nan)
                elif kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        self.steps.append(again)
        return result


class Capture:
    def __init__(self, device):
        pass

    def record(self, work):
        tape, run = _Tape(), launch.launch

        def launched(*arguments, **constants):
            tape.steps.append(lambda: run(*arguments, **constants))

        with mock.patch.object(launch, "launch", launched), _NoWaits(), tape:
            result = work()

        def replay():
            with _disable_current_modes():
                for step in tape.steps:
                    step()
            return result

        return replay
