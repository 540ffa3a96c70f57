"""Where a value stands in a text, and on its page."""

from dataclasses import dataclass, field

Box = tuple[float, float, float, float]


@dataclass(frozen=True, order=True)
class Source:
    """Where a value stands in the text: at `text[start:end]`."""

    start: int
    end: int
    page: int | None = field(default=None, compare=False)
    """From 1, in a document that has pages."""
    boxes: tuple[Box, ...] = field(default=(), compare=False)
    """One for each of its lines on that page: left, top, right and bottom, as shares of the
    page."""

    def moved(self, by: int) -> "Source":
        return Source(self.start + by, self.end + by)
