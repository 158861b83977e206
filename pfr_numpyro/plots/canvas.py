"""What the plots share: their axes, their colours, and users' labels as plain text."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

MAIN, ACCENT, MUTED = "C0", "C3", "0.55"
# Without these, matplotlib reads a label with two dollar signs as a formula.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
BESIDE: dict[str, Any] = {
    "loc": "upper left",
    "bbox_to_anchor": (1, 1),
    "frameon": False,
    "fontsize": "small",
}
LONGEST_LABEL = 28
CHARACTERS_PER_AXIS = 50
MOST_TICKS = 40
MOST_NAMED_POINTS = 8
# Larger collections are stored as pixels in a PDF or SVG file.
MOST_VECTOR_POINTS = 2000
WIDE, SQUARE = (8.0, 3.6), (5.2, 4.6)


def canvas(ax: Axes | None, size: tuple[float, float]) -> tuple[Figure, Axes]:
    """The caller's axes or new ones, and the whole figure that holds them."""
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    return cast(Figure, ax.get_figure(root=True)), ax


def short(label: Any) -> str:
    """A label on one line. A long one loses its middle, since labels often differ only at their ends."""
    text, half = " ".join(str(label).split()), LONGEST_LABEL // 2
    if isinstance(label, pd.Timestamp):
        text = text.removesuffix(" 00:00:00")
    return text if len(text) <= LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"


def percent(prob: float) -> str:
    return f"{100 * prob:g}%"


def name_ticks(axis: Axis, labels: Iterable[Any], places: Any = None) -> None:
    """Put a label at each place. A row of labels that would not fit side by side is turned upright."""
    texts = [short(label) for label in labels]
    places = np.arange(len(texts)) if places is None else places
    room = CHARACTERS_PER_AXIS * np.diff(places).min(initial=places[-1] + 1) / (places[-1] + 1)
    crowded = axis is axis.axes.xaxis and max(map(len, texts)) > room
    style: dict[str, Any] = {"rotation": 90 * crowded, "fontsize": "x-small" if len(texts) > 20 else "small"}
    axis.set_ticks(places, texts, **style, **VERBATIM)


def add_legend(ax: Axes, handles: Sequence[Artist], labels: Iterable[Any], title: Any = None) -> None:
    """A legend beside the axes, where it hides nothing."""
    legend = ax.legend(
        handles,
        [short(label) for label in labels],
        title=None if title is None else short(title),
        **BESIDE,
    )
    for text in [*legend.get_texts(), legend.get_title()]:
        text.set(**VERBATIM)


def name_points(
    ax: Axes,
    x: Float[np.ndarray, " m"],
    y: Float[np.ndarray, " m"],
    labels: pd.Index,
    candidates: Int[np.ndarray, " _"],
) -> None:
    """Name the first few ``candidates`` whose names do not overlap. The axes' limits must be final."""
    ax.autoscale_view()
    candidates = candidates[: 10 * MOST_NAMED_POINTS]
    to_points = 72 / ax.figure.dpi
    anchors = ax.transData.transform(np.column_stack([x[candidates], y[candidates]])) * to_points
    taken: list[tuple[float, float, float]] = []
    for index, (anchor, height) in zip(candidates, anchors, strict=True):
        text = short(labels[index])
        width = 5.0 * len(text) + 6
        leftward = anchor + width > ax.bbox.x1 * to_points
        middle = anchor + (-width if leftward else width) / 2
        if any(abs(middle - m) < (width + w) / 2 and abs(height - h) < 10 for m, w, h in taken):
            continue
        ax.annotate(
            text,
            (x[index], y[index]),
            (-4 if leftward else 4, 2),
            textcoords="offset points",
            horizontalalignment="right" if leftward else "left",
            fontsize="x-small",
            **VERBATIM,
        )
        taken.append((middle, width, height))
        if len(taken) == MOST_NAMED_POINTS:
            break


def scatter_style(count: int) -> dict[str, Any]:
    """Settings for a scatter of ``count`` points, which get smaller as they get more."""
    return {
        "s": np.clip(4000 / max(count, 1), 4, 24),
        "linewidths": 0,
        "rasterized": count > MOST_VECTOR_POINTS,
    }
