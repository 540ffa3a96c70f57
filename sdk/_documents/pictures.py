"""Scans and photos: PNG, JPEG and TIFF."""

import io
import math
from collections.abc import Iterator
from typing import Any

from typedraft._files.limits import MOST_PIXELS, check_pages, library
from typedraft.decoding.errors import ConfigError
from typedraft.engine.images import FORMATS, as_shown

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")
SMALL_PIXELS, ICON_SIDE, READ_PIXELS = 250_000, 64, 50_000_000


def size_of(data: bytes) -> tuple[int, int] | None:
    """None for a drawing in a format of Office's, or for what is no picture."""
    try:
        width, height = _opened(data).size
    except ConfigError:
        return None
    return width, height


def frames(data: bytes) -> Iterator[Any]:
    """Its pages, one at a time. Only a TIFF has several."""
    picture = _opened(data)
    check_pages(count := picture.n_frames if picture.format == "TIFF" else 1)
    return (frame(picture, number) for number in range(count))


def frame(picture: Any, number: int) -> Any:
    """As a viewer shows it: turned as the camera says, and on white. `picture` may be its bytes."""
    picture = _opened(picture) if isinstance(picture, bytes) else picture
    picture.seek(number)
    if (pixels := picture.width * picture.height) > MOST_PIXELS:
        raise ConfigError(f"has a picture of {pixels:,} pixels. The limit is {MOST_PIXELS:,}")
    scale = min(math.sqrt(READ_PIXELS / pixels), 1)
    picture.draft(None, (picture.width * scale, picture.height * scale))
    shown = as_shown(picture)
    across, down = picture.info.get("dpi", (1, 1))
    if across and down and abs(across / down - 1) > 0.2:  # a fax has oblong pixels
        shown = shown.resize((shown.width, round(shown.height * across / down)))
    return shown.reduce(math.ceil(math.sqrt(shown.width * shown.height / READ_PIXELS)))


def _opened(data: bytes) -> Any:
    images = library("PIL.Image")
    images.MAX_IMAGE_PIXELS = None  # this is the reader's own process, and `frame` has the limit
    try:
        return images.open(io.BytesIO(data), formats=FORMATS)
    except OSError:
        raise ConfigError("is empty or damaged, or is no picture") from None
