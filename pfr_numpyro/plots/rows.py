"""The rows' factor scores, and their outlier distances."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pfr_numpyro.estimators.covariance import FactorCovariance
from pfr_numpyro.estimators.regression_base import PartialFactorEstimator
from pfr_numpyro.plots.canvas import (
    ACCENT,
    BESIDE,
    MAIN,
    MUTED,
    SQUARE,
    VERBATIM,
    WIDE,
    add_legend,
    canvas,
    name_points,
    percent,
    scatter_style,
    short,
)
from pfr_numpyro.plots.structure import Fitted, chosen_factors, mean_factor_model, require_fitted
from pfr_numpyro.regression.factor_model import distance_limits
from pfr_numpyro.run.diagnostics import interval_tails

MOST_GROUPS = 10
FEWEST_ROWS_FOR_LIMITS = 10


def scores(
    model: Fitted, X: Any, *, factors: Any = None, color: Any = None, ax: Axes | None = None
) -> Figure:
    """The rows' scores on two factors, by default the strongest. One factor is set against row number.

    ``color`` has a value for each row. Floats get a colour bar, and up to ten other values a legend.
    """
    require_fitted(model)
    chosen = chosen_factors(model, factors, default=2)
    if len(chosen) > 2:
        raise ValueError(f"factors must name one or two factors, not {len(chosen)}.")
    values = np.asarray(model.transform(X))[:, chosen]
    x, y = values.T if len(chosen) == 2 else (np.arange(len(values)), values[:, 0])
    colors = None if color is None else value_of_each_row(color, X, "color")
    continuous = colors is not None and (
        colors.dtype.kind == "f" or (colors.dtype.kind in "iu" and colors.nunique() > MOST_GROUPS)
    )
    if colors is not None and not continuous and colors.nunique(dropna=False) > MOST_GROUPS:
        raise ValueError(f"color must hold numbers, or at most {MOST_GROUPS} different labels.")

    figure, ax = canvas(ax, SQUARE)
    style = scatter_style(len(x))
    if colors is None:
        ax.scatter(x, y, color=MAIN, **style)
    elif continuous:
        shades = colors.to_numpy(float, na_value=np.nan)
        ax.scatter(x[np.isnan(shades)], y[np.isnan(shades)], color=MUTED, **style)
        bar = ax.figure.colorbar(ax.scatter(x, y, c=shades, **style), ax=ax)
        bar.set_label("" if colors.name is None else short(colors.name), **VERBATIM)
    else:
        codes, groups = pd.factorize(colors, sort=colors.dtype != object, use_na_sentinel=False)
        handles = [
            ax.scatter(x[codes == code], y[codes == code], color=f"C{code}", **style)
            for code in range(len(groups))
        ]
        add_legend(ax, handles, groups, colors.name)
    names = ["row", *model.get_feature_names_out()[chosen]]
    ax.set(xlabel=names[-2], ylabel=names[-1], title="Factor scores")
    return figure


def outliers(model: Fitted, X: Any, *, prob: float = 0.99, ax: Axes | None = None) -> Figure:
    """Each row's distance within the factor space against its distance from it, with their limits.

    A regression's limits are those of ``outlier_distances``. ``FactorCovariance`` keeps none, so its
    limits are read from the rows shown: give it many rows, most of them ordinary.
    """
    require_fitted(model)
    interval_tails(prob)
    table = model._read_new(X)
    if isinstance(model, FactorCovariance):
        if len(table.values) < FEWEST_ROWS_FOR_LIMITS:
            raise ValueError(
                f"The limits are read from X, so it needs at least {FEWEST_ROWS_FOR_LIMITS} rows."
            )
        posterior = model.posterior_
        distances = mean_factor_model(model).distances(
            posterior.deviations(table.values)[:, posterior.varies]
        )
        limits = distance_limits(distances, prob)
    else:
        found = model.outlier_distances(X, prob)
        distances = found[["score_distance", "residual_distance"]].to_numpy()
        limits = found[["score_limit", "residual_limit"]].to_numpy()[0]
    excess = np.divide(distances, limits, out=np.zeros_like(distances), where=limits > 0).max(axis=1)
    beyond, (x, y) = excess > 1, distances.T

    figure, ax = canvas(ax, SQUARE)
    ax.scatter(x, y, c=np.where(beyond, ACCENT, MAIN), **scatter_style(len(x)))
    ax.axvline(limits[0], color=MUTED, linewidth=0.8, linestyle="--")
    ax.axhline(limits[1], color=MUTED, linewidth=0.8, linestyle="--")
    right, top = 1.1 * np.maximum(distances.max(axis=0), limits)
    ax.set(xlim=(0, right or 1), ylim=(0, top or 1), xlabel="score distance", ylabel="residual distance")
    labels = pd.RangeIndex(len(x)) if table.rows is None else table.rows
    name_points(ax, x, y, labels, np.argsort(-excess)[: beyond.sum()])
    ax.set_title(f"{beyond.sum():,} of {len(x):,} rows beyond the {percent(prob)} limits")
    return figure


def training_outliers(model: PartialFactorEstimator, *, ax: Axes | None = None) -> Figure:
    """Each training row's distance from the factors, against the probability that its response is wrong.

    The rows that ``training_outliers()`` names are coloured by what the fit did, and the oddest are labelled.
    """
    require_fitted(model, regression=True)
    found = model.training_outliers()
    x, y = found["distance"].fillna(1).to_numpy(), found["wrong_probability"].fillna(0).to_numpy()
    codes, actions = pd.factorize(found["action"].replace("", "left as it is"), sort=True)

    figure, ax = canvas(ax, WIDE)
    colors = (f"C{index}" for index in itertools.count())
    handles = [
        ax.scatter(
            x[codes == code],
            y[codes == code],
            color=MUTED if action == "left as it is" else next(colors),
            **scatter_style(len(x)),
        )
        for code, action in enumerate(actions)
    ]
    ax.legend(handles, [action.replace("; ", ",\n") for action in actions], **BESIDE)
    ax.set(xlabel="distance from the factors, over the median row's", ylabel="P(response is wrong)")
    ax.set(xscale="log" if x.max() > 10 else "linear", ylim=(-0.05, 1.1))
    odd = np.flatnonzero(found["outlier"])
    name_points(ax, x, y, found.index, odd[np.argsort(-(x[odd] + 10 * y[odd]))])
    ax.set_title(f"{len(odd):,} of {len(x):,} training rows are outliers")
    return figure


def value_of_each_row(values: Any, X: Any, name: str) -> pd.Series:
    """``values`` in the order of X's rows. A series that has X's row labels is matched by them."""
    if isinstance(values, pd.DataFrame):
        values = values.squeeze(axis=1)
    if not isinstance(values, pd.Series):
        values = pd.Series(np.ma.asarray(values, dtype=object).filled(np.nan).ravel()).infer_objects()
    elif isinstance(X, pd.DataFrame) and values.index.is_unique and set(values.index) == set(X.index):
        values = values.loc[X.index]
    if len(values) != len(X):
        raise ValueError(f"{name} has {len(values)} values, and X has {len(X)} rows.")
    return values
