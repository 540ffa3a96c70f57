"""`make gpu-check`: tests a card on a machine that has only torch, triton and a compiler.

gpu_check.py gather KIT [--python 3.12]    on a machine with a network
gpu_check.py run KIT REPORT                on the one with the card
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = [
    *("docstring-parser", "jsonschema>=4.24", "llguidance>=1.9.1,<2", "ml-dtypes", "numpy>=2"),
    *("psutil", "pydantic>=2.11", "pytest", "pytest-timeout", "transformers>=5.8"),
]
UNUSED = ("hf_xet", "typer", "rich", "markdown_it", "mdurl", "shellingham", "fsspec")
"""Dependencies of those that the checks do not import, or that come with torch."""
TOTAL_SECONDS = 450
TESTS = [
    "-m",
    "pytest",
    "-q",
    "-p",
    "no:cacheprovider",
    "--tb=short",
    "tests/engine/test_gpu.py",
    "-k",
]
DESCRIBE = """
import os, sys, torch, triton
print(sys.version, torch.__version__, triton.__version__, sep="\\n")
print("interpreted" if os.getenv("TRITON_INTERPRET") else torch.cuda.get_device_properties(0))
"""
BENCH = "from typedraft.cli.main import main; raise SystemExit(main(['bench', 'gpu']))"
CHECKS = [
    ("torch sees a card", 30, ["-c", DESCRIBE]),
    (
        "the self-check, graphs and sampling",
        90,
        [*TESTS, "self_check or graphs or the_cpus and not adapters"],
    ),
    ("the whole engine", 110, [*TESTS, "whole_engine or plain_torch"]),
    ("scoring and adapters", 60, [*TESTS, "scores_and_adapters"]),
    ("speed", 120, ["-c", BENCH]),
    ("each kernel", 90, [*TESTS, "norm_and or attention"]),
    ("each family", 240, [*TESTS, "a_family"]),
]
"""Those that matter most come first, each with its seconds. Each has a process of its own, since
a CUDA error can spoil one."""


def gather(kit: Path, python: str) -> None:
    machine = os.uname().machine
    platforms = [
        f"--platform=manylinux{each}_{machine}" for each in ("2014", "_2_27", "_2_28", "_2_31")
    ]
    for stale in kit.glob("*.whl"):
        stale.unlink()
    command = ["pip", "download", "--quiet", "--only-binary=:all:", f"--python-version={python}"]
    subprocess.run(
        [sys.executable, "-m", *command, *platforms, f"--dest={kit}", *PACKAGES], check=True
    )
    for wheel in [*kit.glob("*.whl")]:
        if wheel.name.startswith(UNUSED):
            wheel.unlink()
        else:
            _repack(wheel)
    megabytes = sum(wheel.stat().st_size for wheel in kit.glob("*.whl")) / 1e6
    print(f"{kit} has {megabytes:.1f} MB for Python {python}. Copy it with the checkout.")


def _repack(wheel: Path) -> None:
    """Smaller, and without its own tests. Only `run` has to read it."""
    with zipfile.ZipFile(wheel) as old:
        files = {name: old.read(name) for name in old.namelist() if "/tests/" not in name}
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as new:
        for name, data in files.items():
            new.writestr(name, data)


def run(kit: Path, report: Path) -> bool:
    deadline, verdicts, logs = time.monotonic() + TOTAL_SECONDS, [], []
    with tempfile.TemporaryDirectory() as unpacked:
        for wheel in kit.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(unpacked)
        paths = [str(ROOT / "build" / "view"), unpacked, os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "TYPEDRAFT_GPU_CHECK": "1",
            "HF_HUB_OFFLINE": "1",
        }
        for name, seconds, arguments in CHECKS:
            if os.environ.get("TRITON_INTERPRET") and BENCH in arguments:
                arguments = [*TESTS, "benchmark"]  # the same code, on a tiny model
            started = time.monotonic()
            verdict, log = _check(arguments, environment, min(seconds, deadline - started))
            verdicts.append(f"{verdict:12} {name} ({time.monotonic() - started:.0f} s)")
            logs.append(f"\n== {name}\n{log}")
            print(verdicts[-1], flush=True)
            report.write_text("\n".join([*verdicts, *logs]))
    print(f"The report is {report}.")
    return all(verdict.startswith("passed") for verdict in verdicts)


def _check(arguments: list[str], environment: dict[str, str], seconds: float) -> tuple[str, str]:
    if seconds <= 0:
        return "not run", "No time was left."
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return verdict, log.read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verb", choices=["gather", "run"])
    parser.add_argument("kit", type=Path)
    parser.add_argument("report", type=Path, nargs="?", default=Path("gpu-report.txt"))
    parser.add_argument("--python", default=f"{sys.version_info.major}.{sys.version_info.minor}")
    arguments = parser.parse_args()
    if arguments.verb == "gather":
        gather(arguments.kit, arguments.python)
        return 0
    return int(not run(arguments.kit, arguments.report))


if __name__ == "__main__":
    sys.exit(main())
