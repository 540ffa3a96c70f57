"""The files in a folder or a glob. Links are followed, and each folder is visited once."""

import glob
import os
from collections import deque
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path


def is_glob(path: Path) -> bool:
    return glob.escape(str(path)) != str(path) and not path.exists()


def folder_of(path: Path) -> Path:
    if is_glob(path):
        return Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))
    return path if path.is_dir() else path.parent


def files_of(path: Path, notify: Callable[[str], object]) -> Iterator[Path]:
    """Without hidden files, and without those that Office keeps beside an open document."""
    if not is_glob(path):
        path.stat()
    pattern = Path(glob.escape(str(path)), "**") if path.is_dir() else path
    for each in _matches(pattern, notify) if path.is_dir() or is_glob(path) else [path]:
        if not each.exists():
            notify(f"{each} is a link to nothing.")
        elif each.is_file() and not each.name.startswith("~$"):
            yield each


def _matches(pattern: Path, notify: Callable[[str], object]) -> Iterator[Path]:
    """glob's own `**` goes round a loop of links."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern)))
        return
    at = pattern.parts.index("**")
    for top in glob.glob(str(Path(*pattern.parts[:at]))):
        for folder in _folders(Path(top), notify):
            rest = pattern.parts[at + 1 :] or ["*"]
            yield from _matches(Path(glob.escape(str(folder)), *rest), notify)


def _folders(top: Path, notify: Callable[[str], object]) -> Iterator[Path]:
    """Linked ones come last, so that a folder goes by its own name where it has one."""
    seen, waiting = set[Path](), deque([top] if top.is_dir() else [])
    while waiting:
        if (real := (folder := waiting.popleft()).resolve()) in seen:
            continue
        seen.add(real)
        try:
            names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        except OSError as error:
            notify(f"{folder} cannot be read: {error.strerror}.")
            continue
        yield folder
        for inner in filter(Path.is_dir, map(folder.joinpath, names)):
            (waiting.append if inner.is_symlink() else waiting.appendleft)(inner)
