"""The C++ under the compiler's warnings and its sanitizers, and for Arm under an emulator."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

DRIVER = Path(__file__).with_name("sanitize.cpp")
SOURCES = Path(__file__).parents[2] / "engine/kernels/cpu/csrc"
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"]
FLAGS += ["-I", SOURCES, DRIVER]


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_pool_and_the_kernels_run_clean(tmp_path, sanitizer):
    program = tmp_path / "sanitize"
    checks = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-fno-sanitize=shift-base"]
    subprocess.run(["c++", *FLAGS, "-march=native", *checks, "-o", program], check=True)
    # Older sanitizers cannot map their shadow memory under a new kernel's address randomisation.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"]).returncode:
        fixed_addresses = []
    run = subprocess.run([*fixed_addresses, program], capture_output=True, text=True)
    assert run.returncode == 0 and run.stdout, run.stderr


@pytest.mark.skipif(
    not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_arm_computes_what_this_machine_does(tmp_path):
    def logits(compiler, *emulator):
        subprocess.run([*compiler, *FLAGS, "-o", tmp_path / "driver"], check=True)
        printed = subprocess.check_output([*emulator, tmp_path / "driver"], text=True)
        return np.loadtxt(printed.splitlines())

    wanted, found = logits(["c++"]), []
    for features in ("", "+dotprod", "+dotprod+i8mm"):
        compiler = ["aarch64-linux-gnu-g++", "-static", f"-march=armv8.2-a{features}"]
        found.append(logits(compiler, "qemu-aarch64", "-cpu", "max"))
    assert (abs(found[0] - wanted) < 0.02 * wanted.std(1, keepdims=True)).all()
    assert (found[0] == found[1]).all() and (found[0] == found[2]).all()  # integer sums are exact
