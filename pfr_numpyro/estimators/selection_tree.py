"""The group of a fitted sparse regression's tree that holds its indicators and its labelled factors."""

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from pfr_numpyro.estimators.labels import coordinate
from pfr_numpyro.estimators.regression_tree import DRAW, SNAPSHOT
from pfr_numpyro.regression.sparse.selection import (
    INDICATORS,
    LabelledFactors,
    factors_in_use,
    label_factors,
    least_correlations,
    near_copy_groups,
)
from pfr_numpyro.run.runner import Run


def found_factors(run: Run, keep_all: bool) -> LabelledFactors:
    """The factors under one set of labels. Unless ``keep_all``, only as many as a typical draw uses."""
    loadings, theta = (np.concatenate(run.snapshots[name]) for name in ("loadings", "theta"))
    factors = label_factors(loadings, theta)
    if keep_all:
        return factors
    count = max(int(np.median(factors_in_use(loadings))), 1)
    return LabelledFactors(factors.loadings[:count], factors.membership[:count], factors.theta[:, :count])


def selection_group(
    run: Run, factors: LabelledFactors, X: Float[np.ndarray, "n p"], labels: pd.Index, y_scale: float
) -> xr.Dataset:
    indicators = {name: run.draws[name] for name in INDICATORS}
    order = np.lexsort([-values.sum(axis=(0, 1)) for values in indicators.values()])
    effects = y_scale * factors.theta.reshape(*run.snapshots["theta"].shape[:2], len(factors.loadings))
    leaders = near_copy_groups(X, order)
    purity = {
        name.replace("included", "min_correlation"): ("predictor", least_correlations(X, values, leaders))
        for name, values in indicators.items()
    }
    return xr.Dataset(
        {name: ((*DRAW, "predictor"), values) for name, values in indicators.items()}
        | {
            "leader": ("predictor", leaders),
            **purity,
            "membership": (("predictor", "factor"), factors.membership.T),
            "factor_effect": ((*SNAPSHOT, "factor"), effects),
        },
        {"predictor": coordinate(labels)},
    )
