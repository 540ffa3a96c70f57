"""Writes a user's file so that it is always either the old one or the whole new one."""

import contextlib
import glob
import os
import shutil
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

import psutil


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the file to write, which then takes the place of `path`, with its mode. If `path` is
    a link, it stays one."""
    real = path.resolve()
    fresh = real.with_name(f".{real.name}.{os.getpid()}.partial")
    _remove_leftovers(real)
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
    except OSError as error:
        if error.errno and error.filename in (None, str(fresh)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        fresh.unlink(missing_ok=True)


def append_whole(file: FileIO, data: bytes) -> int:
    """All of it or, on a full disk, none. Returns where it starts."""
    start, done = file.seek(0, os.SEEK_END), 0
    try:
        while done < len(data):
            done += file.write(data[done:])
    except OSError as error:
        file.truncate(start)
        raise OSError(error.errno, error.strerror, str(file.name)) from None
    return start


def _remove_leftovers(path: Path) -> None:
    """Of processes that were killed while they wrote."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        process = partial.name.split(".")[-2]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            with contextlib.suppress(OSError):
                partial.unlink()
