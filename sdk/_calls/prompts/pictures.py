"""The pictures in chat messages, in the spellings that other libraries have made usual."""

import base64
import binascii
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from typedraft.decoding.errors import ConfigError
from typedraft.engine import images

MOST_BYTES = 200_000_000


@runtime_checkable
class PillowImage(Protocol):
    def getbands(self) -> tuple[str, ...]: ...


Image: TypeAlias = str | os.PathLike[str] | bytes | PillowImage


class Shown(NamedTuple):
    """A picture in a checked message."""

    at: int
    """In the message's text."""
    image: Image


def image_of(part: Mapping[str, Any]) -> Any:
    """None if the part is no picture. A string is base64 or a data URL, and never a path, so that
    a message which came as JSON cannot open a file."""
    if part.get("type") not in ("image", "image_url", "input_image"):
        return None
    match part:
        case {"image_url": {"url": image}} | {"source": {"type": "base64", "data": image}}:
            return image
        case {"source": {"url": image}}:
            return image
    for key in ("image", "image_url", "url", "base64"):
        if part.get(key) is not None:
            return part[key]
    raise ConfigError(f'A message\'s part has no picture under "image": {part!r:.100}.')


def given_images(option: Any) -> list[Image]:
    """Of the option `images`, where a string may be a path."""
    each = option if isinstance(option, list | tuple) else [] if option is None else [option]
    is_path = [isinstance(x, str) and not x.startswith(("data:", "http:", "https:")) for x in each]
    return [Path(x) if path else x for x, path in zip(each, is_path, strict=True)]


def bytes_of(image: object) -> bytes:
    match image:
        case bytes() | bytearray():
            return bytes(image)
        case str():
            return _decoded(image)
        case os.PathLike():
            return _read(Path(image).expanduser())
        case PillowImage():
            images.as_shown(image).save(file := io.BytesIO(), "PNG", compress_level=1)
            return file.getvalue()
    raise ConfigError(f"A picture is a Path, bytes or a PIL image, not {image!r:.100}.")


def as_data_url(image: Image) -> str:
    """For a message that is to be saved as JSON."""
    return f"data:application/octet-stream;base64,{base64.b64encode(bytes_of(image)).decode()}"


def _decoded(text: str) -> bytes:
    if text.startswith(("http:", "https:", "file:")):
        raise ConfigError("A picture's URL is not fetched. Send its bytes, or base64.")
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except (binascii.Error, ValueError):
        raise ConfigError(
            f"The picture {text!r:.60} is not base64. In Python, pass a file as a Path."
        ) from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the picture {str(path)!r}: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise ConfigError(f"The picture {str(path)!r} has more than {MOST_BYTES:,} bytes.")
    return data
