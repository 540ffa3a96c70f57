"""Runs a library where it can be killed, and where a stack overflow harms nobody."""

import contextlib
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any

from typedraft.decoding.errors import SchemaError
from typedraft.grammars import budget
from typedraft.grammars.matcher import PrintedGrammar

MEMORY_BYTES = 1 << 30
STACK_BYTES = 4 << 20
"""Half of a thread's usual stack, so that what passes here has room in the engine."""
SAFE_RULES = 500
"""No chain of so few rules is deep enough to overflow a stack."""
POLL_SECONDS = 0.05

_PROGRAM = """
import contextlib, os, pickle, resource, sys, threading, traceback
{code}
def main():
    try:
        pickle.dump(work(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
os.nice(10)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with contextlib.suppress(OSError, ValueError):  # not on every system
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[5]) * resource.getpagesize() + {memory}
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
threading.stack_size({stack})
threading.Thread(target=main).start()
"""
_children = threading.Semaphore(2)


def try_first(source: PrintedGrammar, code: str, *arguments: Any) -> None:
    """Raises if compiling a source that might be too much for its library proves to be."""
    if source.is_foreign or source.text.count("\n") > SAFE_RULES:
        run_isolated(source.backend, code, *arguments)


def run_isolated(library: str, code: str, *arguments: Any) -> Any:
    """The result of the function `work` that `code` defines."""
    program = _PROGRAM.format(code=code, memory=MEMORY_BYTES, stack=STACK_BYTES)
    with contextlib.ExitStack() as stack:
        while not _children.acquire(timeout=POLL_SECONDS):
            budget.check()
        stack.callback(_children.release)
        job, answer, log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        pickle.dump(arguments, job)
        job.seek(0)
        command = [sys.executable, "-P", "-c", program]
        child = stack.enter_context(subprocess.Popen(command, stdin=job, stdout=answer, stderr=log))
        stack.callback(child.kill)
        while child.returncode is None:
            budget.check()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(POLL_SECONDS)
        answer.seek(0)
        log.seek(0)
        if not child.returncode:
            return pickle.load(answer)
        problem = log.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
    if child.returncode in (-signal.SIGSEGV, -signal.SIGBUS):
        problem = "its rules refer to each other in too long a chain"
    elif child.returncode < 0:
        problem = f"it needs more than {MEMORY_BYTES >> 20:,} MB"
    raise SchemaError(f"{library} cannot compile the grammar: {problem}.")
