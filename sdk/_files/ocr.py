"""The words in a picture, by RapidOCR, whose models are inside its wheel."""

import functools
import importlib.util
import math
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from typedraft._files.layout import Piece
from typedraft.engine.limits import thread_count

LONGEST_SIDE, DETECTED_PIXELS = 2400, 700_000
"""Lines are found in a small copy, and read from the large one."""
LEGIBLE = 0.9
"""With a lower mean confidence, the page is also tried the other way up."""
NEEDS_EXTRA = "needs OCR. Install typedraft's `ocr` extra"


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("rapidocr", "onnxruntime")))


def read_picture(picture: Any) -> tuple[list[Piece], int]:
    """With the quarter turns to the left that make it upright. Boxes are on the upright picture."""
    picture = picture.convert("RGB")
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    pixels, turns = np.asarray(picture)[..., ::-1], 0
    quads = _lines_in(pixels)
    widths, heights = (np.ptp(quads[..., axis], axis=1) for axis in (0, 1))
    if heights[heights > 2 * widths].sum() > widths[widths > 2 * heights].sum():
        turns = 1
        quads = _lines_in(np.rot90(pixels))
    pieces = _read(np.rot90(pixels, turns), quads)
    if pieces and _legibility(pieces) < LEGIBLE:
        turned = np.rot90(pixels, turns + 2)
        if _legibility(others := _read(turned, _lines_in(turned))) > _legibility(pieces):
            return others, turns + 2
    return pieces, turns


@functools.cache
def _engine() -> Any:
    from rapidocr import RapidOCR

    settings = {
        "Global.log_level": "critical",
        "Global.max_side_len": 4 * LONGEST_SIDE,
        "Det.limit_type": "max",
        "Det.limit_side_len": LONGEST_SIDE,
        "EngineConfig.onnxruntime.intra_op_num_threads": thread_count(),
    }
    return RapidOCR(params=settings)


def _lines_in(pixels: Any) -> Any:
    """Four corners for each, clockwise from the top left."""
    import cv2

    height, width = pixels.shape[:2]
    scale = min(math.sqrt(DETECTED_PIXELS / (height * width)), 2)
    size = max(round(width * scale), 32), max(round(height * scale), 32)
    small = cv2.resize(np.ascontiguousarray(pixels), size, interpolation=cv2.INTER_AREA)
    found = _engine()(small, use_det=True, use_cls=False, use_rec=False).boxes
    quads = np.zeros((0, 4, 2)) if found is None else np.asarray(found).reshape(-1, 4, 2)
    return (quads * [width / size[0], height / size[1]]).astype(np.float32)


def _read(pixels: Any, quads: Any) -> list[Piece]:
    from rapidocr.utils.process_img import get_rotate_crop_image

    if not len(quads):
        return []
    pixels = np.ascontiguousarray(pixels)
    crops = [get_rotate_crop_image(pixels, quad.copy()) for quad in quads]
    # One at a time, since a batch is padded to its widest line.
    lines = [_engine().recognize_txt([crop]) for crop in crops]
    runs = quads[:, 1] - quads[:, 0]
    longer = runs[runs[:, 0] >= np.median(runs[:, 0])]
    slope = float(np.median(longer[:, 1] / np.maximum(longer[:, 0], 1)))
    return [
        piece
        for quad, line in zip(quads, lines, strict=True)
        for piece in _words(line.txts[0], float(line.scores[0]), quad, slope, pixels.shape)
    ]


def _words(text: str, confidence: float, quad: Any, slope: float, shape: Any) -> Iterator[Piece]:
    """Each takes the share of the line's length that its characters have."""
    at = 0
    for word in text.split():
        at = text.index(word, at)
        shares = np.array([[at], [at := at + len(word)]]) / len(text)
        upper, lower = (
            quad[0] + shares * (quad[1] - quad[0]),
            quad[3] + shares * (quad[2] - quad[3]),
        )
        corners = np.vstack([upper, lower])
        (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
        level = [float(np.mean(side[:, 1] - slope * side[:, 0])) for side in (quad[:2], quad[2:])]
        box = left / shape[1], top / shape[0], right / shape[1], bottom / shape[0]
        yield Piece(word, left, level[0], right, level[1], box, confidence)


def _legibility(pieces: list[Piece]) -> float:
    return statistics.fmean([piece.confidence for piece in pieces] or [0])
