"""Plots of a joint fit: one panel for each response or class, or one of them on the caller's axes."""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pfr_numpyro.estimators.joint_tree import response_labels
from pfr_numpyro.estimators.regression_base import PartialFactorEstimator
from pfr_numpyro.plots.canvas import SQUARE, VERBATIM, short

SQUARES_IN_A_ROW = 3


def is_joint(model: PartialFactorEstimator, response: Any) -> bool:
    """Whether a plot must first pick responses. Picking one from a single fit is refused there."""
    return response is not None or response_labels(model.idata_) is not None


def panels(
    model: PartialFactorEstimator,
    response: Any,
    ax: Axes | None,
    size: tuple[float, float],
    draw: Callable[[Any, Any, Axes | None], Figure],
) -> Figure:
    """``draw`` takes the model of one response, its label and its axes."""
    labels, axes = [response], [ax]
    if response is None:
        if ax is not None:
            raise ValueError("This fit has several responses or classes. With ax, name one in response.")
        labels = list(model._responses)  # type: ignore[arg-type]
        columns = min(len(labels), SQUARES_IN_A_ROW) if size == SQUARE else 1
        rows = -(-len(labels) // columns)
        figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(labels))]
        for panel in figure.axes:
            panel.spines[["top", "right"]].set_visible(False)
    for label, own in zip(labels, axes, strict=True):
        figure = draw(model._one_response(label), label, own)
        own = figure.axes[0] if own is None else own
        own.set_title(f"{short(label)}: {own.get_title()}", **VERBATIM)
    return figure
