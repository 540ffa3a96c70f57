"""Writes a user's file so that it is always either the old one or the whole new one."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the file to write, which then takes the place of `path`, with its mode. If `path` is
    a link, it stays one."""
    real = path.resolve()
    fresh = real.with_name(f".{real.name}.{os.getpid()}.partial")
    try:
        fresh.touch(0o600 if real.exists() else 0o666)
        yield fresh
        with fresh.open("rb") as file:
            os.fsync(file.fileno())
        if real.exists():
            shutil.copymode(real, fresh)
            with contextlib.suppress(PermissionError):
                os.chown(fresh, real.stat().st_uid, real.stat().st_gid)
        fresh.replace(real)
    finally:
        fresh.unlink(missing_ok=True)
