"""ArviZ's trace and rank plots, for a few quantities out of the thousands in ``idata_``."""

import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int
from matplotlib.figure import Figure

from pfr_numpyro.estimators.column_names import find_one_each
from pfr_numpyro.estimators.covariance import FactorCovariance
from pfr_numpyro.estimators.display import is_nonlinear, strongest_predictors
from pfr_numpyro.plots.canvas import VERBATIM, short
from pfr_numpyro.plots.structure import Fitted, require_fitted
from pfr_numpyro.run.diagnostics import MIN_DRAWS

PANELS = 4
MOST_PANELS = 24


def trace(model: Fitted, features: Any = None, *, response: Any = None, ax: Any = None) -> Figure:
    """The chains of some columns' coefficients or, for ``FactorCovariance``, of their variances.

    ``features`` names columns, as ``covariates`` does. Without it, a regression shows its noise and largest
    coefficients, and ``FactorCovariance`` the entries that mixed worst. ``ax`` has axes for each panel.
    A joint fit shows each response's or class's largest coefficient, unless ``response`` names one.
    """
    from arviz_plots import plot_trace

    return _draw(plot_trace, model, features, response, ax)


def ranks(model: Fitted, features: Any = None, *, response: Any = None, ax: Any = None) -> Figure:
    """For the panels of ``trace``, how far each chain's ranks are from uniform. Flat lines are good."""
    from arviz_plots import plot_rank

    return _draw(plot_rank, model, features, response, ax)


def _draw(plot: Any, model: Fitted, features: Any, response: Any, ax: Any) -> Figure:
    from arviz_plots import PlotCollection

    require_fitted(model)
    if response is not None:
        require_fitted(model, regression=True)
        model = model._one_response(response)  # type: ignore[union-attr]
    titles, draws = _quantities(model, features)
    if draws.shape[1] < MIN_DRAWS:
        raise ValueError(
            f"This plot needs at least {MIN_DRAWS} draws a chain, and the fit has {draws.shape[1]}."
        )
    if ax is None:
        rows = (len(titles) + 1) // 2
        figure = plt.figure(figsize=(8, 0.4 + 2.1 * rows), layout="constrained")
        ax = [figure.add_subplot(rows, min(len(titles), 2), index + 1) for index in range(len(titles))]
    axes = np.ravel(np.array(ax, dtype=object))
    if len(axes) != len(titles):
        raise ValueError(f"This plot has {len(titles)} panels, and ax has {len(axes)}.")
    figure = axes[0].get_figure(root=True)

    dims = ("chain", "draw", "panel")
    coords = {name: np.arange(size) for name, size in zip(dims, draws.shape, strict=True)}
    posterior = xr.Dataset({"value": (dims, draws)}, coords)
    places = xr.Dataset(
        {"figure": np.array(figure, dtype=object), "plot": ("panel", axes)}, {"panel": coords["panel"]}
    )
    collection = PlotCollection(
        posterior, xr.DataTree(places), aes={"color": ["chain"], "overlay": ["chain"]}, backend="matplotlib"
    )
    tree = xr.DataTree.from_dict({"posterior": posterior})
    with warnings.catch_warnings():
        # The fit has given its own verdict on the ESS.
        warnings.filterwarnings("ignore", "At least one parameter has an ESS below", UserWarning)
        plot(tree, plot_collection=collection, visuals={"title": False})
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(title, fontsize="medium", **VERBATIM)
    return figure


def _quantities(model: Fitted, features: Any) -> tuple[list[str], Float[np.ndarray, "chain draw panel"]]:
    names = model._labels.to_flat_index()
    positions = None if features is None else _positions(names, features)
    if isinstance(model, FactorCovariance):
        rows = cols = positions
        if rows is None or cols is None:
            found = model.idata_["diagnostics"]
            worst = np.argsort(found["ess"].data)[:PANELS]
            rows, cols = found["row"].data[worst], found["col"].data[worst]
        titles = [f"Σ[{short(names[row])}, {short(names[col])}]" for row, col in zip(rows, cols, strict=True)]
        return titles, model.posterior_.entry_draws(rows, cols)
    posterior, titles, draws = model.idata_["posterior"], [], []
    part = ", linear part" * is_nonlinear(model)
    if (responses := model._responses) is not None:
        chosen = (
            strongest_predictors(model, 1) if positions is None else np.tile(positions, (len(responses), 1))
        )
        rows, cols = np.indices(chosen.shape)[0].ravel(), chosen.ravel()
        if positions is not None and len(rows) > MOST_PANELS:
            raise ValueError(
                f"That makes {len(rows)} panels, and the most is {MOST_PANELS}. Name one response."
            )
        titles = [
            f"β[{short(responses[row])}, {short(names[col])}]{part}"
            for row, col in zip(rows, cols, strict=True)
        ]
        return titles, posterior["beta"].data[..., rows, cols]
    if positions is None:
        scalar = "residual_sd" if "residual_sd" in posterior else "intercept"
        titles, draws = [scalar], [posterior[scalar].data[..., None]]
        positions = strongest_predictors(model, PANELS - 1)
    titles += [f"β[{short(names[position])}]{part}" for position in positions]
    return titles, np.concatenate([*draws, posterior["beta"].data[..., positions]], axis=-1)


def _positions(names: pd.Index, features: Any) -> Int[np.ndarray, " panel"]:
    wanted = list(features) if pd.api.types.is_list_like(features) else [features]
    if not 1 <= len(wanted) <= MOST_PANELS:
        raise ValueError(f"features must list from 1 to {MOST_PANELS} columns, not {len(wanted)}.")
    return find_one_each(wanted, names, "feature")
