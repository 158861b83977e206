"""The tree that holds a fitted regression: ArviZ's groups, and what predictions need beside them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from pfr_numpyro.estimators.inputs import Table
from pfr_numpyro.estimators.labels import coordinate
from pfr_numpyro.estimators.regression_design import Design, Response
from pfr_numpyro.regression.factor_model import STORED, from_stored, held_out_distances, mean_loadings
from pfr_numpyro.run.runner import Run
from pfr_numpyro.run.schedule import Schedule
from pfr_numpyro.spectral.alignment import match_loadings

DRAW = ("chain", "draw")
SNAPSHOT = ("chain", "snapshot")


def posterior_groups(
    run: Run,
    table: Table,
    design: Design,
    response: Response,
    noise_sites: Sequence[str],
) -> dict[str, xr.Dataset]:
    """The groups in the user's units. The response has NaN for the rows without a response."""
    draws, (y, y_center, y_scale, attrs) = run.draws, response
    chains, count = draws["level"].shape
    labelled = ~np.isnan(y)
    samples = coordinate(pd.RangeIndex(len(y)) if table.rows is None else table.rows)[labelled]
    features = {"feature": coordinate(table.labels)}
    steps = {"chain": np.arange(chains), "draw": np.arange(count)}

    at_center = np.array([np.einsum("df,f->d", chain, design.center) for chain in draws["beta"]])
    posterior = {
        "beta": ((*DRAW, "feature"), draws["beta"]),
        "intercept": (DRAW, y_center + y_scale * draws["level"].astype(float) - at_center),
    }
    posterior |= {name: (DRAW, y_scale * draws[name].astype(float)) for name in noise_sites}
    log_likelihood = draws["log_likelihood"] if labelled.all() else draws["log_likelihood"][..., labelled]

    return {
        "posterior": xr.Dataset(posterior, steps | features),
        "log_likelihood": xr.Dataset({"y": ((*DRAW, "sample"), log_likelihood)}, steps | {"sample": samples}),
        "observed_data": xr.Dataset({"y": ("sample", y[labelled])}, {"sample": samples}, attrs),
        "constant_data": xr.Dataset(
            {name: ("feature", value) for name, value in design._asdict().items()}, features
        ),
    }


def factor_groups(
    run: Run,
    schedule: Schedule,
    X: Float[np.ndarray, "n p"],
    labels: pd.Index,
    n_factors: int,
    floor: float,
    axes: Float[np.ndarray, "rank p"] | None = None,
) -> dict[str, xr.Dataset]:
    """The factor model of the standardised predictors: some draws of it, and their aligned mean.

    The mean is rotated as close to the loadings ``axes`` as it will go, if they are given.
    """
    snapshots = {**run.snapshots, "loadings": run.snapshots["loadings"][..., :n_factors]}
    dims = {"loadings": ("predictor", "factor"), "psi": ("predictor",), "x_mean": ("predictor",)}
    coords = {"predictor": coordinate(labels), "factor": np.arange(n_factors)}
    loadings, psi, x_mean = (np.concatenate(snapshots[name]) for name in STORED)
    loadings = mean_loadings(loadings.mT)
    if axes is not None and axes.size:
        loadings = match_loadings(loadings[None], axes).mean
    means = (loadings.T, psi.mean(axis=0, dtype=float), x_mean.mean(axis=0, dtype=float))
    distances = (("row", "distance"), held_out_distances(X, from_stored(*means), floor))
    return {
        "factor_draws": xr.Dataset(
            {name: ((*SNAPSHOT, *dims[name]), snapshots[name]) for name in dims},
            coords | {"snapshot": np.array(schedule.snapshot_draws)},
        ),
        "factor_model": xr.Dataset(
            {name: (dims[name], value) for name, value in zip(STORED, means, strict=True)}
            | {"held_out": distances},
            coords | {"factor": np.arange(len(loadings)), "distance": ["score", "residual"]},
        ),
    }
