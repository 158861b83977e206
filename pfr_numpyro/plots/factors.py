"""The factors: their loadings, their number, and the variance and correlations that they explain."""

import math
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pfr_numpyro.estimators.base import require_count
from pfr_numpyro.plots import structure
from pfr_numpyro.plots.canvas import MAIN, MOST_TICKS, MUTED, WIDE, add_legend, canvas, name_ticks, percent
from pfr_numpyro.plots.columns import feature_axis
from pfr_numpyro.plots.structure import Fitted, require_fitted
from pfr_numpyro.run.diagnostics import describe
from pfr_numpyro.spectral.alignment import simple_axes

CURVES = 4
LEAST_LOADING = 0.1
DEFAULT_COLUMNS = 300
MOST_COLUMNS = 5000


def loadings(
    model: Fitted,
    *,
    factors: Any = None,
    wavelengths: Any = None,
    max_columns: int = DEFAULT_COLUMNS,
    ax: Axes | None = None,
) -> Figure:
    """The aligned mean loadings, as each factor's correlation with each column.

    Spectra get a curve for each of the four strongest factors. Other columns get a heat map of all factors,
    with the columns in order of their strongest factor, and at most ``max_columns`` of them.
    """
    require_fitted(model)
    columns = feature_axis(model, wavelengths)
    chosen = structure.chosen_factors(model, factors, None if columns.spectral_name is None else CURVES)
    values, names = structure.factor_correlations(model)[chosen], model.get_feature_names_out()[chosen]
    if columns.spectral_name is not None:
        figure, ax = canvas(ax, WIDE)
        ax.axhline(0, color=MUTED, linewidth=0.8)
        add_legend(ax, [ax.plot(*columns.curve(row), linewidth=1.2)[0] for row in values], names)
        columns.label_axis(ax)
        ax.set(ylabel="correlation with the factor", title="Loadings")
        return figure
    shown, groups = _order_by_factor(values, max_columns)
    figure, ax = canvas(ax, WIDE)
    _heat_map(ax, values[:, shown], np.abs(values).max() or 1, "correlation with the factor", aspect="auto")
    step = math.ceil(2 * len(names) / MOST_TICKS)
    name_ticks(ax.yaxis, names[::step], np.arange(len(names))[::step])
    name_ticks(ax.xaxis, *_ticks(columns.labels[shown], groups))
    ax.set_title(f"Loadings{_subtitle(len(shown), values.shape[1])}")
    return figure


def correlations(model: Fitted, *, max_columns: int = DEFAULT_COLUMNS, ax: Axes | None = None) -> Figure:
    """The model's correlations between columns, in order of their strongest varimax factor.

    Beyond ``max_columns`` columns, each factor's strongest members stand for it.
    """
    require_fitted(model)
    structure.chosen_factors(model)
    values = structure.factor_correlations(model)
    shown, groups = _order_by_factor(simple_axes(values) @ values, max_columns)
    matrix = structure.correlation_matrix(model, shown)
    figure, ax = canvas(ax, (6.2, 5.2))
    # The diagonal would take the whole range of colours from weak correlations.
    _heat_map(ax, matrix, np.abs(np.triu(matrix, 1)).max() or 1, "correlation", aspect="equal")
    for axis in (ax.xaxis, ax.yaxis):
        name_ticks(axis, *_ticks(feature_axis(model).labels[shown], groups))
    ax.set_title(f"Correlations{_subtitle(len(shown), values.shape[1])}")
    return figure


def variance_explained(model: Fitted, *, prob: float = 0.9, ax: Axes | None = None) -> Figure:
    """Each factor's share of the variance of X, on the scale that ``standardize`` sets, with its interval."""
    require_fitted(model)
    factors = structure.chosen_factors(model)
    mean, _, lower, upper = describe(structure.explained_share_draws(model), prob)
    figure, ax = canvas(ax, (5.2, 3.6))
    ax.bar(factors, mean, color=MAIN, alpha=0.6)
    ax.vlines(factors, lower, upper, color="black", linewidth=1.2)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlim=(-0.6, len(factors) - 0.4), xlabel="factor", ylabel=f"share, with {percent(prob)} interval")
    ax.set_title(f"The factors explain {mean.sum():.1%} of the variance")
    return figure


def n_factors(model: Fitted, *, ax: Axes | None = None) -> Figure:
    """The posterior of the number of factors, for ``FactorCovariance`` or a sparse regression."""
    require_fitted(model)
    probability = structure.n_factors_probability(model)
    figure, ax = canvas(ax, (5.2, 3.6))
    ax.bar(probability.index, probability.to_numpy(), color=MAIN, alpha=0.6)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlim(max(probability.index.min() - 2, 0) - 0.6, probability.index.max() + 2.6)
    ax.set(ylim=(0, 1.02), xlabel="number of factors", ylabel="probability", title="Number of factors")
    return figure


def _order_by_factor(
    values: Float[np.ndarray, "k p"], most: int
) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " m"]]:
    """At most ``most`` columns, grouped by their strongest factor and falling within it, and those factors.

    Columns are chosen round-robin by factor, strongest first, so a small factor is not lost among large ones.
    Columns that belong to no factor come last.
    """
    require_count("max_columns", most, 1)
    if min(most, values.shape[1]) > MOST_COLUMNS:
        raise ValueError(f"A heat map shows at most {MOST_COLUMNS} columns. Lower max_columns.")
    group = np.abs(values).argmax(axis=0)
    loading = values[group, np.arange(len(group))]
    unassigned = np.abs(loading) < LEAST_LOADING
    group[unassigned] = len(values)
    rank_in_group = pd.Series(-np.abs(loading)).groupby(group).rank(method="first").to_numpy()
    kept = np.lexsort([-np.abs(loading), rank_in_group, unassigned])[:most]
    kept = kept[np.lexsort([-loading[kept], group[kept]])]
    return kept, group[kept]


def _ticks(labels: pd.Index, groups: Int[np.ndarray, " m"]) -> tuple[pd.Index, Int[np.ndarray, " _"]]:
    """Tick labels and positions: all of a few columns, or the first of each group that is wide enough."""
    places = np.arange(len(labels))
    if len(labels) > MOST_TICKS:
        _, starts, sizes = np.unique(groups, return_index=True, return_counts=True)
        places = starts[sizes >= len(labels) / MOST_TICKS] if sizes.max() >= len(labels) / 20 else starts
        places = places[:: math.ceil(len(places) / MOST_TICKS)]
    return labels[places], places


def _heat_map(
    ax: Axes, values: Float[np.ndarray, "row column"], limit: float, label: str, aspect: Any
) -> None:
    image = ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect=aspect, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=label, shrink=0.85)


def _subtitle(shown: int, total: int) -> str:
    return ", ordered by factor" if shown == total else f" of {shown:,} of the {total:,} columns, by factor"
