"""The wheel, built from the source distribution as an installer would build it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from typedraft.engine.kernels.cpu import abi

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
FOLDERS = ["bench", "cli", "decoding", "draft_models", "engine", "grammars", "server"]


@pytest.mark.parametrize("has_compiler", [True, False])
def test_the_wheel_is_whole_and_runs(tmp_path, model, has_compiler):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    broken = {} if has_compiler else {"CC": "false", "CXX": "false"}
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | broken, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    if has_compiler and sys.platform == "linux":
        repair = [sys.executable, "-m", "auditwheel", "repair", "-w", tmp_path / "dist", wheel]
        tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(repair, check=True, capture_output=True, env=os.environ | {"PATH": tools})
        [wheel] = (tmp_path / "dist").glob("*manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    no_compiler = os.environ | {"PATH": str(tmp_path / "nothing")}
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, wheel], check=True, capture_output=True, env=no_compiler)
    modules = [
        path.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")
    ]
    assert {f"typedraft/{path}" for path in [*modules, "py.typed", "_llm.py"]} <= names
    assert {name.split("/")[0].split("-")[0].removesuffix(".libs") for name in names} == {
        "typedraft"
    }

    # -S leaves out the editable install's import hook, which would find the checkout's libraries.
    paths = [str(tmp_path / "site"), *(path for path in sys.path if path.endswith("site-packages"))]
    script = "import sys, typedraft as t; m = t.LLM(sys.argv[1])\n"
    script += "print(m.generate('', schema=bool), m.stats().kernels)"
    environment = no_compiler | {"PYTHONPATH": os.pathsep.join(paths)}
    output = subprocess.check_output(
        [sys.executable, "-S", "-c", script, model], env=environment, cwd=tmp_path, text=True
    )
    kernels = abi.usable_instruction_sets()[0] if has_compiler else "torch"
    assert output.split() in (["True", kernels], ["False", kernels])
