"""Compiles each launch of the real kernel code for two GPUs, in place of running it."""

import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from typedraft.decoding.spans import Span
from typedraft.engine.executors.local import flatten
from typedraft.engine.kernels.cuda import launch as gpu
from typedraft.engine.kernels.cuda.step_buffers import StepBuffers
from typedraft.engine.kernels.interface import Attention, DeltaNet, Norm

TYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float64": "fp64",
    "int32": "i32",
}
SHARED_BYTES = 99 * 1024  # of the smallest card from sm_80 on


def compile_only(kernel, grid, *arguments, **constants):
    options = {
        name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants
    }
    kinds = (
        "*" + TYPES[str(a.dtype).removeprefix("torch.")]
        if torch.is_tensor(a)
        else {int: "i32", float: "fp32"}[type(a)]
        for a in arguments
    )
    signature = dict(
        zip(kernel.arg_names, itertools.chain(kinds, itertools.repeat("constexpr")), strict=False)
    )
    for capability in (80, 90):
        target = GPUTarget("cuda", capability, 32)
        compiled = triton.compile(ASTSource(kernel, signature, constants), target, options)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES
        print(kernel.__name__, capability)


gpu.launch = compile_only
cpu, norm = torch.device("cpu"), Norm(torch.ones(128), 1e-6)
for name, spec, angles, gpu.BUSY_PROGRAMS in [
    ("bfloat16", Attention(32, 8, 128, None, norm, norm), torch.ones(1, 128), 256),
    ("float16", Attention(2, 2, 80, 9, softcap=30), None, 1),
    ("bfloat16", Attention(8, 1, 512, None, norm, norm, value_norm=norm), torch.ones(1, 128), 1),
]:
    kernels, dtype = gpu.TritonKernels("cpu", name), getattr(torch, name)
    kernels.inputs = StepBuffers(cpu, 4, 1).load(flatten([Span([0], 0, 1, [0], None)], 16))
    qkv = torch.ones(1, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, dtype=dtype)
    cache = torch.ones(1, spec.kv_heads * 2 * 16 * spec.head_dim, dtype=dtype)
    kernels.attention(qkv, angles, cache, spec)
    x = torch.ones(1, 128, dtype=dtype)
    kernels.gated(x, torch.ones(64, 128, dtype=dtype), norm)
    logits = gpu.apply_bitmask(x, torch.ones(1, 4, dtype=torch.int32))
kernels.convolve(x, torch.ones(3, 128), x.repeat(1, 16))
kernels.inputs = kernels.inputs._replace(scans=torch.zeros(1, 6, dtype=torch.int32))
net = DeltaNet(torch.ones(4, 512), 1, 2, 128, 128, False, torch.ones(2), torch.ones(2), norm)
kernels.delta_net(x.repeat(1, 4), x[:, :4], x.new_ones(1, 16 * 516), torch.ones(1, 1), net)
gpu.sample(logits, torch.ones(1, 3, dtype=torch.float64))
