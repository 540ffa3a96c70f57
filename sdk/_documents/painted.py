"""Which of a PDF page's characters can be seen.

Text may be invisible, clipped, covered, white on white, or in a layer that is off. One test finds
all of these: the page is drawn with the text and without it, and the pixels are compared.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from typedraft._files.limits import library

LONGEST_SIDE = 2000
FAINT, INK = 2, 48
"""Of 255: the difference that does not show, and that between ink and paper."""
MOST_LAYERS = 4


@contextlib.contextmanager
def hidden(objects: Iterable[Any]) -> Iterator[None]:
    raw, objects = library("pypdfium2.raw"), [*objects]
    for each in objects:
        raw.FPDFPageObj_SetIsActive(each, False)
    try:
        yield
    finally:
        for each in objects:
            raw.FPDFPageObj_SetIsActive(each, True)


class Paint:
    """Boxes are rows of an array, in shares of the page as it is shown."""

    def __init__(self, page: Any, objects: Sequence[Any]) -> None:
        self._page, self._objects = page, objects
        with hidden(objects):
            self._paper = self._drawn()

    def shows(self, boxes: Any, owners: Any) -> Any:
        """For each character, given the index of its text object."""
        edges, layers = self._in_pixels(boxes), self._layers(boxes, owners)
        shown = np.zeros(len(boxes), bool)
        for layer in np.unique(layers):
            with hidden(x for x, own in zip(self._objects, layers, strict=True) if own != layer):
                drawn = self._drawn()
            change = np.maximum(drawn, self._paper) - np.minimum(drawn, self._paper) > FAINT
            change = change[..., 0] | change[..., 1] | change[..., 2]
            for at in np.flatnonzero(layers[owners] == layer):
                left, top, right, bottom = edges[at]
                shown[at] = change[top:bottom, left:right].any()
        return shown

    def has_ink(self, box: Any) -> bool:
        """Whether something other than text is drawn there, such as a scan's letters."""
        left, top, right, bottom = self._in_pixels(np.array([box]))[0]
        patch = self._paper[top:bottom, left:right]
        return bool(patch.size and np.ptp(patch, axis=(0, 1)).max() > INK)

    def _layers(self, boxes: Any, owners: Any) -> Any:
        """Objects that lie on each other are drawn apart, or a hidden one would borrow the other's
        pixels."""
        middles = np.tile((boxes[:, :2] + boxes[:, 2:]) / 2, 2)
        cores = (boxes + middles) / 2
        extents = np.tile([np.inf, np.inf, -np.inf, -np.inf], (len(self._objects), 1))
        np.minimum.at(extents[:, :2], owners, cores[:, :2])
        np.maximum.at(extents[:, 2:], owners, cores[:, 2:])
        taken = np.zeros((MOST_LAYERS, *self._paper.shape[:2]), bool)
        layers = np.zeros(len(extents), int)
        for index, (left, top, right, bottom) in enumerate(self._in_pixels(extents)):
            place = taken[:, top:bottom, left:right]
            layers[index] = next((n for n, each in enumerate(place) if not each.any()), 0)
            place[layers[index]] = True
        return layers

    def _in_pixels(self, boxes: Any) -> list[list[int]]:
        scaled = np.clip(boxes, 0, 1) * np.tile(self._paper.shape[1::-1], 2)
        edges = np.hstack([np.floor(scaled[:, :2]), np.ceil(scaled[:, 2:])])
        return edges.astype(int).tolist()  # type: ignore[no-any-return]

    def _drawn(self) -> Any:
        scale = min(LONGEST_SIDE / max(self._page.get_size()), 1.25)
        return self._page.render(scale=scale, draw_annots=False, may_draw_forms=False).to_numpy()
