"""The memory and cores that this process may really use, inside a container too."""

import contextlib
import math
import os
import resource
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

BACKGROUND_NICENESS = 7


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders and their parents, whose limits apply as well."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2, version 1
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(*candidates: Path) -> str:
    for path in candidates:
        try:
            return path.read_text().strip()
        except OSError:
            continue
    return ""


def free_memory(root: Path = Path("/")) -> int:
    free = psutil.virtual_memory().available
    for group in _control_groups("memory", root):
        limit = _read(group / "memory.max", group / "memory.limit_in_bytes")
        used = _read(group / "memory.current", group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            # Usage counts the page cache, the checkpoint's included, which the kernel gives back.
            cache = sum(
                int(stat.get(f"total_{name}", stat.get(name, 0)))
                for name in ("active_file", "inactive_file")
            )
            free = min(free, int(limit) - int(used) + cache)
    sizes = psutil.Process().memory_info()
    for limit_name, size_name in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (most := resource.getrlimit(limit_name)[0]) != resource.RLIM_INFINITY:
            free = min(free, most - getattr(sizes, size_name, 0))
    return max(free, 0)


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    usable = cores or 1
    for group in _control_groups("cpu", root):
        quota, _, period = _read(group / "cpu.max", group / "cpu.cfs_quota_us").partition(" ")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            usable = min(usable, math.ceil(int(quota) / int(period)))
    return usable


def thread_count() -> int:
    """As many as torch uses, or would if it were imported."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (asked.isdigit() and int(asked)) or psutil.cpu_count(logical=False) or 1


def set_thread_count(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def yield_to_the_kernels() -> None:
    """Lowers this thread's priority for good. A step waits for its slowest thread, so one that
    loses its core to a long compile holds up every request."""
    if sys.platform == "linux":  # where a priority is a thread's, and not the process's
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), BACKGROUND_NICENESS)
