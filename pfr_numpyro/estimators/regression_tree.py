"""The tree that holds a fitted regression: ArviZ's groups, and what predictions need beside them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from pfr_numpyro.estimators.inputs import Table
from pfr_numpyro.estimators.labels import coordinate
from pfr_numpyro.estimators.regression_design import Design, Response, has_response
from pfr_numpyro.estimators.regression_samples import Samples
from pfr_numpyro.regression.factor_model import STORED, from_stored, held_out_distances, mean_loadings
from pfr_numpyro.run.runner import Run
from pfr_numpyro.spectral.alignment import match_loadings
from pfr_numpyro.spectral.guard import Guard

DRAW = ("chain", "draw")
SNAPSHOT = ("chain", "snapshot")
# A wild row counts towards the training range unless it is over five times the usual size.
LEAST_WEIGHT_IN_RANGE = 5.0**-2


def posterior_groups(
    run: Run,
    table: Table,
    samples: Samples,
    design: Design,
    response: Response,
    noise_sites: Sequence[str],
    term_names: Sequence[str],
) -> dict[str, xr.Dataset]:
    """The groups in the user's units. A sample has its first row's label, and NaN if it has no response."""
    draws, (y, y_center, y_scale, attrs, labels) = run.draws, response
    (chains, count), labelled = draws["level"].shape[:2], has_response(y)
    each = DRAW if labels is None else (*DRAW, "response")
    names = {"observation": coordinate(table.row_labels)[samples.first_rows[labelled]]}
    features = {"feature": coordinate(table.labels)}
    steps = {"chain": np.arange(chains), "draw": np.arange(count)}

    at_center = np.array([np.einsum("...f,f->...", chain, design.center) for chain in draws["beta"]])
    posterior = {
        "beta": ((*each, "feature"), draws["beta"]),
        "intercept": (each, y_center + y_scale * draws["level"].astype(float) - at_center),
    }
    units = dict.fromkeys((*noise_sites, "group_sd"), y_scale) | {"error_rate": 1.0}
    posterior |= {
        name: (each[: draws[name].ndim], unit * draws[name].astype(float))
        for name, unit in units.items()
        if name in draws
    }
    posterior["share"] = (*each, "term"), draws["share"]
    if "kernel_scale" in draws:
        scales = np.expand_dims(y_scale, -1) * draws["kernel_scale"].astype(float)
        posterior["kernel_scale"] = (*each, "kernel"), scales
        posterior["kernel_coefficients"] = (
            (*each, "kernel", "basis"),
            draws["kernel_coefficients"][..., : len(y)],
        )
    coef = draws["beta"].mean(axis=(0, 1), dtype=float)
    scans = (
        {}
        if labels is not None
        else {"scan_variance": samples.scan_covariance(table.values, coef[None]).item()}
    )
    log_likelihood = draws["log_likelihood"][..., : len(y)]  # Later rows are padding.
    log_likelihood = log_likelihood if labelled.all() else log_likelihood[..., labelled]

    return {
        "posterior": xr.Dataset(posterior, steps | features | {"term": list(term_names)}, scans),
        "log_likelihood": xr.Dataset({"y": ((*DRAW, "observation"), log_likelihood)}, steps | names),
        "observed_data": xr.Dataset(
            {"y": (("observation", "response")[: y.ndim], y[labelled])}, names, attrs
        ),
        "constant_data": xr.Dataset(
            {name: ("feature", value) for name, value in design._asdict().items()}, features
        ),
    }


def factor_groups(
    run: Run,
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
            coords | {"snapshot": run.snapshot_draws},
        ),
        "factor_model": xr.Dataset(
            {name: (dims[name], value) for name, value in zip(STORED, means, strict=True)}
            | {"held_out": distances},
            coords | {"factor": np.arange(len(loadings)), "distance": ["score", "residual"]},
        ),
    }


def guard_group(table: Table, samples: Samples, design: Design) -> xr.Dataset:
    """The guard on the standardised predictors. New rows are single scans, so it is fitted to such."""
    rows = design.predictors(np.where(samples.gross_cells, np.nan, table.values))
    in_range = samples.weights[samples.of_row] >= LEAST_WEIGHT_IN_RANGE
    *by_column, loadings, n_rows = Guard.fit(rows[samples.first_rows[samples.ordinary]], rows[in_range])
    variables = {name: ("predictor", values) for name, values in zip(Guard._fields, by_column, strict=False)}
    return xr.Dataset({**variables, "loadings": (("component", "predictor"), loadings), "n_rows": n_rows})


def read_guard(idata: xr.DataTree) -> Guard | None:
    if "guard" not in idata.children:
        return None
    *arrays, n_rows = (idata["guard"].dataset[name].values for name in Guard._fields)
    return Guard._make([*arrays, int(n_rows)])
