"""The folder for what is slow to make and can be made again. Any fault in it only costs time."""

import contextlib
import hashlib
import json
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from typedraft.engine.limits import usable_cores
from typedraft.engine.memory import untouched_zeros

MAGIC, VERSION = b"typedraft-cache\n", 2
"""A file is MAGIC, the header's length in 8 bytes, the header as JSON, the arrays, and then the
checksum of all that. Each array begins at a multiple of ALIGNMENT."""
ALIGNMENT, CHECKSUM_BYTES, PIECE_BYTES = 64, 8, 16 << 20
ABANDONED_SECONDS = 24 * 3600

Arrays = list[NDArray[np.uint8]]

_log = logging.getLogger(__name__)


class CacheEntry:
    """What was made from the files `sources`, in the way that `variant` describes.

    It is stale once those change, or `maker` does.
    """

    def __init__(self, sources: Iterable[Path], variant: str, maker: str = "") -> None:
        paths = sorted(str(path.resolve()) for path in sources)
        # A program can set the time of a file's last write, but not that of its last change.
        stamps = [[x.st_size, x.st_mtime_ns, x.st_ctime_ns] for x in map(os.stat, paths)]
        self._key = {"version": VERSION, "sources": paths, "stamps": stamps, "maker": maker}
        name = hashlib.sha256(json.dumps([paths, variant]).encode()).hexdigest()[:24]
        folder = _folder()
        self._path = folder / f"{name}.cache" if folder else None

    def read(self, *, shared: bool = False) -> tuple[Any, Arrays] | None:
        """The arrays are copied to huge pages, which a step reads faster than a file's small ones.

        If `shared`, they are mapped instead, so that processes hold one copy between them.
        """
        if self._path is None:
            return None
        try:
            header, mapped, at = _open(self._path)
            if header["key"] != self._key:
                return None
            size = len(mapped) - CHECKSUM_BYTES
            copy = None if shared else untouched_zeros((size,), np.uint8)
            if _checksum(self._path, size, copy) != mapped[size:].tobytes():
                return None
            data, arrays = mapped if copy is None else copy, []
            for length in header["sizes"]:
                arrays.append(data[at : at + length])
                at += length + -length % ALIGNMENT
            return (header["content"], arrays) if at == size else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def write(self, content: Any, arrays: Sequence[NDArray[np.uint8]] = ()) -> None:
        """Under another name first, so that no reader ever sees a part."""
        if self._path is None:
            return
        sizes, folder = [len(array) for array in arrays], self._path.parent
        header = json.dumps({"key": self._key, "sizes": sizes, "content": content}).encode()
        header += b" " * (-(len(MAGIC) + 8 + len(header)) % ALIGNMENT)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_orphans(folder)
            if shutil.disk_usage(folder).free < 2 * sum(sizes):
                raise OSError("the disk is nearly full")
            with tempfile.NamedTemporaryFile(dir=folder, suffix=".partial", delete=False) as file:
                try:
                    file.write(MAGIC + len(header).to_bytes(8, "little") + header)
                    for array in arrays:
                        file.writelines([array.data, bytes(-len(array) % ALIGNMENT)])
                    file.flush()
                    file.write(_checksum(Path(file.name), file.tell()))
                    file.flush()
                    os.fsync(file.fileno())
                    os.replace(file.name, self._path)
                finally:
                    Path(file.name).unlink(missing_ok=True)
        except OSError as error:
            _log.info("Cannot write to %s, so the next start is as slow: %s", folder, error)


def _folder() -> Path | None:
    if chosen := os.environ.get("TYPEDRAFT_CACHE"):
        return None if chosen == "off" else Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "typedraft")


def _open(path: Path) -> tuple[dict[str, Any], NDArray[np.uint8], int]:
    """The header, the whole file as a mapping, and where its first array begins."""
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if pages.read(len(MAGIC)) != MAGIC:
        raise ValueError
    length = min(int.from_bytes(pages.read(8), "little"), len(pages))
    return json.loads(pages.read(length)), np.frombuffer(pages, np.uint8), pages.tell()


def _checksum(path: Path, size: int, keep: NDArray[np.uint8] | None = None) -> bytes:
    """Of the first `size` bytes, which threads read in pieces, and leave in `keep` if given."""
    with path.open("rb") as file, ThreadPoolExecutor(min(usable_cores(), 8)) as threads:

        def of_piece(start: int) -> bytes:
            end = min(start + PIECE_BYTES, size)
            piece = untouched_zeros((end - start,), np.uint8) if keep is None else keep[start:end]
            os.preadv(file.fileno(), [piece.data], start)
            return xxhash.xxh3_64_digest(piece.data)

        return xxhash.xxh3_64_digest(b"".join(threads.map(of_piece, range(0, size, PIECE_BYTES))))


def _remove_orphans(folder: Path) -> None:
    """Entries whose model has been deleted, and what a killed writer left."""
    for path in folder.glob("*.cache"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if not all(map(os.path.exists, _open(path)[0]["key"]["sources"])):
                path.unlink()
    for path in folder.glob("*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()
