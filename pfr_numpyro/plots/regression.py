"""A regression's coefficients, their inclusion probabilities, and its predictions."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pfr_numpyro.estimators.bands import band_table
from pfr_numpyro.estimators.classifier import PartialFactorClassifier
from pfr_numpyro.estimators.display import is_nonlinear
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.estimators.regression_base import PartialFactorEstimator
from pfr_numpyro.estimators.regression_design import split_responses
from pfr_numpyro.estimators.regressor import PartialFactorRegressor
from pfr_numpyro.plots.canvas import (
    ACCENT,
    MAIN,
    MUTED,
    SQUARE,
    VERBATIM,
    WIDE,
    canvas,
    name_points,
    name_ticks,
    percent,
    scatter_style,
    short,
)
from pfr_numpyro.plots.columns import FeatureAxis, feature_axis
from pfr_numpyro.plots.responses import is_joint, panels
from pfr_numpyro.plots.rows import value_of_each_row
from pfr_numpyro.plots.structure import require_fitted
from pfr_numpyro.run.diagnostics import describe

GOLDEN_RATIO = (1 + 5**0.5) / 2
BAND_STYLES = {
    True: ("band with a positive sum", "tab:orange"),
    False: ("band with a negative sum", "tab:purple"),
}

type Values = Float[np.ndarray, " point"]
type Mask = Bool[np.ndarray, " point"]


def coefficients(
    model: PartialFactorEstimator,
    *,
    prob: float = 0.9,
    standardized: bool = False,
    wavelengths: Any = None,
    bands: Any = None,
    response: Any = None,
    ax: Axes | None = None,
) -> Figure:
    """The predictors' mean coefficients and central intervals: for spectra, a curve in a band.

    ``standardized`` multiplies each by its column's scale in the fit, so that columns in different units
    can be compared. Red marks an interval that excludes zero. Of a nonlinear fit this is the linear part.
    Along a spectrum, shading marks the bands whose sum excludes zero: those that ``band_effects`` finds, or
    those among ``bands``. A joint fit gets a panel for each response or class, unless ``response`` names one.
    """
    require_fitted(model, regression=True)
    if is_joint(model, response):
        draw = partial(
            coefficients, prob=prob, standardized=standardized, wavelengths=wavelengths, bands=bands
        )
        return panels(model, response, ax, WIDE, lambda one, _, ax: draw(one, ax=ax))
    columns = feature_axis(model, wavelengths)
    scale = model.idata_["constant_data"]["scale"].data if standardized else 1
    statistics = describe(model.idata_["posterior"]["beta"].data, prob) * scale
    mean, _, lower, upper = statistics[:, columns.positions]
    excludes_zero = (lower > 0) | (upper < 0)
    figure, ax = canvas(ax, WIDE)
    ax.axhline(0, color=MUTED, linewidth=0.8)
    columns.label_axis(ax)
    if columns.spectral_name is None:
        _intervals(ax, columns.x, mean, lower, upper, excludes_zero)
        _name_largest(ax, columns, mean, np.abs(mean), np.abs(mean) > np.abs(mean).max() / 10)
    else:
        x, curve, low, high = columns.curve(mean, lower, upper)
        ax.fill_between(x, low, high, color=MAIN, alpha=0.25, linewidth=0)
        ax.plot(x, curve, color=MAIN, linewidth=1.2)
        style = scatter_style(2 * len(mean))
        ax.scatter(columns.x[excludes_zero], mean[excludes_zero], color=ACCENT, zorder=3, **style)
    if bands is not None or columns.spectral_name is not None or model.spectrum_:
        _shade_bands(ax, model, columns, bands, prob)
    ax.set_ylabel("standardised coefficient" if standardized else "coefficient")
    ax.set_title(f"Coefficients{' of the linear part' * is_nonlinear(model)}, with {percent(prob)} intervals")
    return figure


def inclusion(
    model: PartialFactorEstimator, *, direct: bool = False, wavelengths: Any = None, ax: Axes | None = None
) -> Figure:
    """A sparse fit's probability that each coefficient, or each ``direct`` effect, is not zero.

    Red marks those above one half.
    """
    require_fitted(model, regression=True)
    if not hasattr(model, "inclusion_probability_"):
        raise ValueError("Only a sparse fit has inclusion probabilities. Fit with sparse=True.")
    columns = feature_axis(model, wavelengths)
    name = "direct_inclusion_probability_" if direct else "inclusion_probability_"
    probability = getattr(model, name)[columns.positions]
    likely = probability > 0.5
    figure, ax = canvas(ax, WIDE)
    ax.axhline(0.5, color=MUTED, linewidth=0.8, linestyle="--")
    _intervals(ax, columns.x, probability, np.zeros(len(likely)), probability, likely)
    columns.label_axis(ax)
    ax.set(ylim=(-0.02, 1.08), ylabel="probability")
    _name_largest(ax, columns, probability, probability, probability > 0.25)
    kind = "a direct effect" if direct else "a non-zero coefficient"
    ax.set_title(f"Probability of {kind}: {likely.sum():,} of {len(likely):,} above ½")
    return figure


def predictions(
    model: PartialFactorEstimator,
    X: Any,
    y: Any,
    *,
    prob: float = 0.9,
    response: Any = None,
    ax: Axes | None = None,
) -> Figure:
    """Predicted against observed y, with central intervals. Red marks an interval that misses.

    For a classifier, the probability of the second of two classes, or of the observed one of more, with
    mistakes in red. Rows without a y are left out. Several responses get a panel each, unless ``response``
    names one, and then y may be that column alone.
    """
    require_fitted(model, regression=True)
    if isinstance(model, PartialFactorRegressor) and is_joint(model, response):

        def draw(one: Any, label: Any, ax: Axes | None) -> Figure:
            alone = response is not None and split_responses(y) is None
            return predictions(one, X, y if alone else model._response_columns(y)[label], prob=prob, ax=ax)

        return panels(model, response, ax, SQUARE, draw)
    if response is not None:
        raise ValueError("A classifier's predictions are one plot, so it takes no response.")
    observed = value_of_each_row(y, X, "y")
    if not observed.count():
        raise ValueError("Every y is missing, so there is nothing to set the predictions against.")
    if isinstance(model, PartialFactorClassifier):
        return _class_probabilities(model, X, observed, ax)
    assert isinstance(model, PartialFactorRegressor)
    known = observed.notna().to_numpy()
    truth, mean = observed[known].to_numpy(float), model.predict(X)[known]
    lower, upper = model.predict_interval(X, prob)[known].T
    missed = (truth < lower) | (truth > upper)
    figure, ax = canvas(ax, SQUARE)
    _intervals(ax, truth, mean, lower, upper, missed)
    ax.axline((truth.mean(), truth.mean()), slope=1, color=MUTED, linewidth=0.8, zorder=0)
    name = "y" if observed.name is None else short(observed.name)
    ax.set_xlabel(f"observed {name}", **VERBATIM)
    ax.set_ylabel(f"predicted {name}", **VERBATIM)
    error = np.sqrt(np.mean((mean - truth) ** 2))
    ax.set_title(f"RMSE {error:.3g}; {(~missed).sum():,} of {len(truth):,} in {percent(prob)} intervals")
    return figure


def _class_probabilities(
    model: PartialFactorClassifier, X: Any, observed: pd.Series, ax: Axes | None
) -> Figure:
    known = observed.notna().to_numpy()
    is_class = observed[known].to_numpy(object)[:, None] == model.classes_.astype(object)
    if len(unseen := observed[known][~is_class.any(axis=1)]):
        raise ValueError(f"y holds {name_some(unseen.unique())}, which is not among the fitted classes.")
    probabilities, truth, count = model.predict_proba(X)[known], is_class.argmax(axis=1), len(model.classes_)
    wrong = probabilities.argmax(axis=1) != truth
    shown, name = probabilities[is_class], "the observed class"
    if count == 2:
        shown, name = probabilities[:, 1], short(model.classes_[1])
    jitter = (np.arange(len(truth)) * GOLDEN_RATIO % 1 - 0.5) * 0.6
    figure, ax = canvas(ax, SQUARE)
    ax.axhline(0.5, color=MUTED, linewidth=0.8, linestyle="--")
    ax.scatter(truth + jitter, shown, c=np.where(wrong, ACCENT, MAIN), **scatter_style(len(truth)))
    name_ticks(ax.xaxis, model.classes_)
    ax.set(xlim=(-0.5, count - 0.5), ylim=(-0.03, 1.03), xlabel="observed class")
    ax.set_ylabel(f"probability of {name}", **VERBATIM)
    brier = ((probabilities - is_class) ** 2).sum(axis=1).mean() / 2
    ax.set_title(f"{(~wrong).sum():,} of {len(wrong):,} right; Brier score {brier:.3f}")
    return figure


def _shade_bands(
    ax: Axes, model: PartialFactorEstimator, columns: FeatureAxis, bands: Any, prob: float
) -> None:
    found, ends = model._bands(bands, prob)
    effects = band_table(model.idata_["posterior"].dataset["beta"], found, ends, prob)
    margin, handles = np.median(np.abs(np.diff(columns.x))) / 2 if len(columns.x) > 1 else 0.5, {}
    for band, lower, upper in zip(found, effects["lower"], effects["upper"], strict=True):
        if lower > 0 or upper < 0:
            x = columns.x[np.searchsorted(columns.positions, band)]
            name, color = BAND_STYLES[bool(lower > 0)]
            style: dict[str, Any] = {"color": color, "alpha": 0.18, "linewidth": 0, "zorder": 0}
            handles[name] = ax.axvspan(x.min() - margin, x.max() + margin, **style)
    if handles:
        ax.legend(handles.values(), handles, fontsize="small", frameon=False)


def _intervals(ax: Axes, x: Values, point: Values, lower: Values, upper: Values, marked: Mask) -> None:
    """Points on vertical lines. The marked ones go on top, and stay visible among thousands of others."""
    for chosen, color, count in ((~marked, MAIN, len(x)), (marked, ACCENT, int(marked.sum()))):
        style = scatter_style(count)
        # One broken line draws many times faster than a collection of segments.
        ends = np.column_stack([lower, upper, np.full(len(x), np.nan)])[chosen].ravel()
        ax.plot(
            np.repeat(x[chosen], 3), ends, color=color, alpha=0.45, lw=1.2, rasterized=style["rasterized"]
        )
        ax.scatter(x[chosen], point[chosen], color=color, zorder=2, **style)


def _name_largest(ax: Axes, columns: FeatureAxis, height: Values, size: Values, eligible: Mask) -> None:
    if not columns.few:
        order = np.argsort(-size, kind="stable")
        name_points(ax, columns.x, height, columns.labels, order[eligible[order]])
