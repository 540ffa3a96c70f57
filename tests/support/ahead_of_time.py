"""Compiles each launch of the real kernel code for the given GPUs, in place of running it.

Arguments are specialised by Triton's own binder, so these are the kernels that a card would get.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import create_function_from_signature

from typedraft.decoding.spans import Span
from typedraft.engine.executors.local import flatten
from typedraft.engine.kernels.cuda import launch as gpu
from typedraft.engine.kernels.cuda.step_buffers import StepBuffers
from typedraft.engine.kernels.interface import Attention, Linear, Norm, Recurrence

SHARED_KILOBYTES = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


def compiler_for(capability):
    backend = make_backend(target := GPUTarget("cuda", capability, 32))

    def compile_only(kernel, grid, *arguments, **constants):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, constants, *bind(*arguments, **constants))
        compiled = triton.compile(ASTSource(kernel, *source), target, vars(options))
        assert compiled.asm["cubin"] and "tt.divisibility" in compiled.asm["ttir"]
        if (shared := compiled.metadata.shared) > (limit := SHARED_KILOBYTES[capability] * 1024):
            raise OutOfResources(shared, limit, "shared memory")
        uses_float64 = any(
            f"{name}.f64" in compiled.asm["ptx"] for name in ("mul", "fma.rn", "add")
        )
        print(kernel.__name__, capability, *["float64"] * uses_float64)

    return compile_only


def launch_all(narrow):
    norm = Norm(torch.ones(512), 1e-6)
    for name, spec, angles, gpu.BUSY_PROGRAMS in [
        (narrow, Attention(32, 8, 128, None, norm, norm), torch.ones(1, 128), 256),
        ("float16", Attention(2, 2, 80, 9, softcap=30), None, 1),
        ("float32", Attention(8, 2, 256), torch.ones(1, 256), 1),
        (narrow, Attention(8, 2, 256), torch.ones(1, 256), 256),
        (narrow, Attention(8, 1, 512, None, norm, norm, value_norm=norm), torch.ones(1, 128), 1),
    ]:
        kernels, dtype = gpu.TritonKernels("cpu", name), getattr(torch, name)
        batch = flatten([Span([0], 0, 1, [0], None)], 16)
        kernels.inputs = StepBuffers(torch.device("cpu"), 4, 1).load(batch)
        qkv = torch.ones(1, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, dtype=dtype)
        cache = torch.ones(1, spec.kv_heads * 2 * 16 * spec.head_dim, dtype=dtype)
        kernels.attention(qkv, angles, cache, spec)
    x = torch.ones(1, 128, dtype=dtype)
    kernels.gated(x, Linear(torch.ones(64, 128, dtype=dtype)), norm)
    logits = gpu.apply_bitmask(x, torch.ones(1, 4, dtype=torch.int32))
    kernels.convolve(x, torch.ones(3, 128), x.repeat(1, 16))
    kernels.inputs = kernels.inputs._replace(scans=torch.zeros(1, 6, dtype=torch.int32))
    net = Recurrence(torch.ones(4, 512), 1, 2, 128, 128, False, torch.ones(2), torch.ones(2), norm)
    kernels.scan(x.repeat(1, 4), x[:, :4], x.new_ones(1, 16 * 516), torch.ones(1, 1), net)
    gpu.sample(logits, torch.ones(1, gpu.SETTINGS, dtype=torch.float64))


for capability in map(int, sys.argv[1:]):
    gpu.launch = compiler_for(capability)
    launch_all("bfloat16" if capability >= 80 else "float16")
