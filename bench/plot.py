"""Draws how a run's times are distributed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from typedraft.decoding.errors import ConfigError


def check_can_plot(path: Path) -> None:
    """Asked before the run, so that none is wasted."""
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ConfigError("--plot needs matplotlib. Install typedraft's `plot` extra.") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ConfigError(f"--plot needs a .png, .svg or .pdf in a folder that exists, not {path}.")


def plot_times(path: Path, title: str, times: Mapping[str, Sequence[float]]) -> None:
    from matplotlib.figure import Figure

    panels = max(len(times), 1)
    figure = Figure(figsize=(1 + 3.5 * panels, 3.4), layout="constrained")
    figure.suptitle(title)
    row = figure.subplots(1, panels, sharey=True, squeeze=False)[0]
    row[0].set_ylabel("share of requests")
    for axes, (name, values) in zip(row, times.items(), strict=False):
        axes.ecdf(values)
        axes.set_xlabel(f"{name.replace('_', ' ')}, ms")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    figure.savefig(path)
