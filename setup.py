"""Finds the packages, and builds the CPU kernels: one source, once for each instruction set."""

import contextlib
import copy
import os
import platform
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

FOLDERS = ["bench", "cli", "decoding", "draft_models", "engine", "grammars", "server"]
ROOTS = {"typedraft": "sdk"} | {f"typedraft.{folder}": folder for folder in FOLDERS}
SOURCES = Path("engine/kernels/cpu/csrc")
# Contraction is off because the compiler could fuse a multiply-add in one tile shape and not in
# another, and a row's bits would then depend on its batch.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
# Python's own flags make ints wrap, which keeps the compiler from folding a tile's offsets.
FLAGS += ["-fno-wrapv", "-Wall", "-Wextra"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS |= {
        "avx2": AVX2,
        "avx_vnni": [*AVX2, "-mavxvnni"],
        "avx512": AVX512,
        "avx512_vnni": [*AVX512, "-mavx512vnni"],
    }
elif platform.machine().lower() in ("aarch64", "arm64"):
    INSTRUCTION_SETS["neon_dot"] = ["-march=armv8.2-a+dotprod"]
    INSTRUCTION_SETS["neon_i8mm"] = ["-march=armv8.2-a+dotprod+i8mm"]
if platform.system() == "Darwin":
    # python.org's Python builds for two architectures, of which one would refuse each set's flags,
    # and for a macOS that is too old for C++17's library.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", "11.0")


def best_of_this_machine() -> str:
    """The last instruction set all of whose macros the compiler also defines for this processor."""

    def macros(flags: list[str]) -> set[str]:
        command = [*shlex.split(os.environ.get("CXX", "c++")), *flags, "-dM", "-E", "-xc++", "-"]
        lines = subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout
        return {word for word in lines.split() if word.startswith(("__AVX", "__ARM_FEATURE"))}

    native = macros(["-march=native"])
    return [name for name, flags in INSTRUCTION_SETS.items() if macros(flags) <= native][-1]


def instruction_sets() -> list[str]:
    """All of them by default, since an image is often built on one machine and run on another."""
    if os.environ.get("TYPEDRAFT_BUILD") == "native":
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return [best_of_this_machine()]
    return [*INSTRUCTION_SETS]


class BuildKernels(build_ext):
    """Builds side by side. The libraries share a source, so each gets its own object folder."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


def library(name: str, source: str, flags: list[str]) -> Extension:
    return Extension(
        f"typedraft.engine.kernels.cpu._{name}",
        sources=[str(SOURCES / source)],
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        extra_compile_args=[*FLAGS, *flags, "-pthread"],
        extra_link_args=["-pthread"],
        language="c++",
        py_limited_api=True,
        # Without a compiler the package runs on plain torch. A wheel for others must not.
        optional=not os.environ.get("TYPEDRAFT_REQUIRE_KERNELS"),
    )


setup(
    package_dir=ROOTS,
    packages=[
        *ROOTS,
        *(f"{root}.{x}" for root, folder in ROOTS.items() for x in find_packages(folder)),
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    ext_modules=[
        *(library(name, "program.cpp", INSTRUCTION_SETS[name]) for name in instruction_sets()),
        library("processor", "processor.cpp", []),
    ],
)
