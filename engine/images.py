"""From a picture's bytes to what a viewer would show."""

import io
from typing import Any

from typedraft.decoding.errors import ConfigError

FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF")
MOST_PIXELS = 64_000_000


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise ConfigError("Pictures need Pillow. Install typedraft's `vision` extra.") from None
    return PIL


def decode(data: bytes) -> Any:
    pil = pillow()
    try:
        picture = pil.Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MOST_PIXELS:
            raise pil.Image.DecompressionBombError
        # A phone's JPEG has its preview as a second frame.
        if picture.format != "MPO" and getattr(picture, "is_animated", False):
            raise ConfigError("A picture has several pages or frames. Pass each by itself.")
        return as_shown(picture)
    except ConfigError:
        raise
    except pil.Image.DecompressionBombError:
        raise ConfigError(f"A picture has more than {MOST_PIXELS:,} pixels.") from None
    except pil.UnidentifiedImageError:
        kinds = ", ".join(FORMATS)
        raise ConfigError(f"A picture is empty, or is not in one of the formats {kinds}.") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ConfigError(f"A picture is damaged: {error}.") from None


def as_shown(picture: Any) -> Any:
    """In RGB, turned as the camera says, and on white where it is transparent."""
    pil = pillow()
    shown = pil.ImageOps.exif_transpose(picture)
    if shown.mode.startswith("I"):  # 16 bits, which converting would clip
        shown = shown.convert("I").point(lambda value: value / 256).convert("L")
    if not shown.has_transparency_data:
        return shown.convert("RGB")
    paper = pil.Image.new("RGBA", shown.size, "white")
    paper.alpha_composite(shown.convert("RGBA"))
    return paper.convert("RGB")
