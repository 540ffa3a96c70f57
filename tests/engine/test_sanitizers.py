"""The C++ under the compiler's warnings and its sanitizers."""

import platform
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

DRIVER = Path(__file__).with_name("sanitize.cpp")
SOURCES = Path(__file__).parents[2] / "engine/kernels/cpu/csrc"
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-march=native", "-Wall", "-Wextra", "-Werror"]


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_pool_and_the_kernels_run_clean(tmp_path, sanitizer):
    program = tmp_path / "sanitize"
    checks = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-fno-sanitize=shift-base"]
    subprocess.run(["c++", *FLAGS, *checks, "-I", SOURCES, DRIVER, "-o", program], check=True)
    # Older sanitizers cannot map their shadow memory under a new kernel's address randomisation.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"]).returncode:
        fixed_addresses = []
    run = subprocess.run([*fixed_addresses, program], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "right\n"), run.stderr
