"""The words in a picture, by RapidOCR, whose models are inside its wheel."""

import functools
import importlib.util
import math
import statistics
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from typedraft._documents import tesseract
from typedraft._documents.layout import Piece, direction_of
from typedraft._documents.source import Box
from typedraft.engine.limits import thread_count

DETECTED_PIXELS, STRIP_PIXELS, LEAST_HEIGHT = 700_000, 2_000_000, 12
"""Lines are found in a small copy, strip by strip, and read from the picture itself. Where they are
lower than that in the copy, it is made larger."""
LEGIBLE = 0.9
"""With a lower mean confidence, the page is also tried the other way up."""
ILLEGIBLE, LINE_LENGTH, UNREAD_STRETCH = 0.7, 4, 2
"""A line is not read if it is so many times as long as high and has less confidence, or if a
stretch of so many heights has ink and gave no character."""
HALF_KNOWN = "ơưƠƯ"
"""The recogniser has these Vietnamese letters, and drops most of that alphabet's others."""
NEEDS_EXTRA = "needs OCR. Install typedraft's `ocr` extra"


class Seen(NamedTuple):
    pieces: list[Piece]
    """Their boxes are on the upright picture."""
    turns: int
    """The quarter turns to the left that make it upright."""
    unread: int
    """How many lines were found and not read."""


class _Line(NamedTuple):
    quad: Any
    crop: Any
    text: str
    confidence: float
    is_read: bool


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("rapidocr", "onnxruntime")))


def read_picture(picture: Any, is_known: Callable[[Box], bool] | None = None) -> Seen:
    """With `is_known`, the picture is not turned, and the lines of which it holds are left out."""
    pixels, turns = np.asarray(picture.convert("RGB"))[..., ::-1], 0
    quads = _lines_in(pixels)
    widths, heights = (np.ptp(quads[..., axis], axis=1) for axis in (0, 1))
    if is_known:
        quads = quads[[not is_known(_box(quad, pixels.shape)) for quad in quads]]
    elif heights[heights > 2 * widths].sum() > widths[widths > 2 * heights].sum():
        quads = _lines_in(np.rot90(pixels, turns := 1))
    lines = _read(np.rot90(pixels, turns), quads)
    if lines and not is_known and _legibility(lines) < LEGIBLE:
        turned = np.rot90(pixels, turns + 2)
        others = _read(turned, _lines_in(turned))
        if _legibility(others) > max(_legibility(lines), ILLEGIBLE):
            lines, turns = others, turns + 2
    lines = _in_other_scripts(lines)
    pieces = _words(lines, np.rot90(pixels, turns).shape) if lines else ()
    return Seen([*pieces], turns, sum(not line.is_read for line in lines))


@functools.cache
def _engine() -> Any:
    from rapidocr import RapidOCR

    settings = {
        "Global.log_level": "critical",
        "Global.max_side_len": STRIP_PIXELS,
        "Det.limit_type": "max",
        "Det.limit_side_len": STRIP_PIXELS,
        "EngineConfig.onnxruntime.intra_op_num_threads": thread_count(),
    }
    return RapidOCR(params=settings)


def _lines_in(pixels: Any) -> Any:
    """Four corners for each, clockwise from the top left."""
    short, long = sorted(pixels.shape[:2])
    scale = min(math.sqrt(DETECTED_PIXELS / (short * min(long, 3 * short))), 2)
    while True:
        quads = np.concatenate([*_in_strips(pixels, scale)])
        heights = np.ptp(quads, axis=1).min(axis=1) * scale
        is_fine = np.median(heights) >= LEAST_HEIGHT if len(quads) else scale > 0.25
        if is_fine or scale >= 1:
            return quads
        scale = min(2 * scale, 1)


def _in_strips(pixels: Any, scale: float) -> Iterator[Any]:
    """Strips overlap, and a line belongs to the one that has its middle."""
    import cv2

    height, width = pixels.shape[:2]
    size = max(round(width * scale), 32), max(round(height * scale), 32)
    small = cv2.resize(np.ascontiguousarray(pixels), size, interpolation=cv2.INTER_AREA)
    step, margin = max(STRIP_PIXELS // size[0], 256), 64
    for top in range(0, size[1], step):
        first = max(top - margin, 0)
        strip = small[first : top + step + margin]
        found = _engine()(strip, use_det=True, use_cls=False, use_rec=False).boxes
        quads = np.zeros((0, 4, 2)) if found is None else np.asarray(found).reshape(-1, 4, 2)
        quads = quads + np.array([0, first])
        middles = quads[..., 1].mean(axis=1)
        own = quads[(top <= middles) & (middles < top + step)]
        yield (own * [width / size[0], height / size[1]]).astype(np.float32)


def _read(pixels: Any, quads: Any) -> list[_Line]:
    from rapidocr.ch_ppocr_rec import TextRecInput
    from rapidocr.utils.process_img import get_rotate_crop_image

    pixels, lines = np.ascontiguousarray(pixels), []
    for quad in quads:  # one at a time, since a batch is padded to its widest line
        crop = get_rotate_crop_image(pixels, quad.copy())
        found = _engine()._load_rec_model()(TextRecInput([crop], True))  # noqa: SLF001
        text, confidence, [places] = found.txts[0], float(found.scores[0]), found.word_results
        middles = sorted((x + 0.5) / places.line_txt_len for own in places.word_cols for x in own)
        is_long = crop.shape[1] >= LINE_LENGTH * crop.shape[0]
        is_unread = (is_long and confidence < ILLEGIBLE) or _has_unread_ink(crop, middles)
        lines.append(_Line(quad, crop, text, confidence, not is_unread))
    if any(letter in line.text for line in lines for letter in HALF_KNOWN):
        return [x._replace(is_read=x.is_read and not any(map(str.isalpha, x.text))) for x in lines]
    return lines


def _has_unread_ink(crop: Any, middles: list[float]) -> bool:
    """`middles` are those of the characters, in shares of the line. Leaders and rules are thin, so
    they do not count."""
    grey = crop.mean(axis=2)
    ink = abs(grey - np.median(grey)) > np.ptp(grey) / 3
    height, width = ink.shape
    for start, end in pairwise([0, *middles, 1]):
        stretch = ink[:, round(start * width) : round(end * width)]
        if stretch.shape[1] > UNREAD_STRETCH * height:
            middle = stretch[:, height // 2 : -height // 2]
            if middle.any(axis=0).mean() > 0.5 and (middle.mean(axis=1) > 0.05).mean() > 0.3:
                return True
    return False


def _in_other_scripts(lines: list[_Line]) -> list[_Line]:
    if not (unread := [at for at, line in enumerate(lines) if not line.is_read]):
        return lines
    lines, again = [*lines], tesseract.read_lines([lines[at].crop for at in unread])
    for at, (text, confidence) in zip(unread, again, strict=True):
        if confidence >= LEGIBLE:
            lines[at] = lines[at]._replace(text=text, confidence=confidence, is_read=True)
    return lines


def _words(lines: list[_Line], shape: Any) -> Iterator[Piece]:
    """Each takes the share of its line's length that its characters have."""
    runs = np.array([line.quad[1] - line.quad[0] for line in lines])
    longer = runs[runs[:, 0] >= np.median(runs[:, 0])]
    slope = float(np.median(longer[:, 1] / np.maximum(longer[:, 0], 1)))
    for quad, _, text, confidence, _ in lines:
        level = [float(np.mean(side[:, 1] - slope * side[:, 0])) for side in (quad[:2], quad[2:])]
        runs_left, at = direction_of(text) == "R", 0
        for word in text.split():
            at = text.index(word, at)
            shares = np.array([[at], [at := at + len(word)]]) / len(text)
            shares = 1 - shares if runs_left else shares
            sides = [a + shares * (b - a) for a, b in (quad[:2], quad[:1:-1])]
            box = _box(np.vstack(sides), shape)
            yield Piece(
                word, box[0] * shape[1], level[0], box[2] * shape[1], level[1], box, confidence
            )


def _box(corners: Any, shape: Any) -> Box:
    (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
    return left / shape[1], top / shape[0], right / shape[1], bottom / shape[0]


def _legibility(lines: list[_Line]) -> float:
    return statistics.fmean([x.confidence for x in lines for _ in x.text.split()] or [0])
