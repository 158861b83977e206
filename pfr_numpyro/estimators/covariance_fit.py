"""From a user's table to the covariance posterior's tree."""

import dataclasses
import hashlib
import json

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int

from pfr_numpyro.covariance.chains import CovarianceRunner, ShardDraws
from pfr_numpyro.covariance.combiner import combine_shards, shard_tree
from pfr_numpyro.covariance.factors import signal_entries
from pfr_numpyro.covariance.posterior import CovariancePosterior
from pfr_numpyro.estimators.inputs import Table, name_some
from pfr_numpyro.estimators.labels import coordinate
from pfr_numpyro.estimators.scaling import Scaling, fit_scaling
from pfr_numpyro.run.convergence import Attempt, sample_until_converged
from pfr_numpyro.run.diagnostics import mixing

# A variance is the square of a scale, and must itself be a normal floating-point number.
SCALE_RANGE = (1e-150, 1e150)
# What thinning="auto" starts with, and what it moves to for a table that is small enough.
FIRST_THINNING, SECOND_THINNING = 2, 10
SMALL_TABLE = 250_000


def checked_scaling(table: Table, standardize: bool) -> Scaling:
    """The columns' scaling, or an error that names those whose variance cannot be estimated."""
    scarce = (~np.isnan(table.values)).sum(axis=0) < 2
    if scarce.any():
        raise ValueError(f"Column {name_some(table.labels[scarce])} of X has fewer than two values. Drop it.")
    scaling = fit_scaling(table.values, standardize)
    if not scaling.varies.any():
        raise ValueError("Every column of X is constant, so there is no covariance to estimate.")
    extreme = (scaling.scale < SCALE_RANGE[0]) | (scaling.scale > SCALE_RANGE[1])
    if extreme.any():
        raise ValueError(
            f"The variance of column {name_some(table.labels[extreme])} is beyond floating point. "
            "Change its units."
        )
    return scaling


def combine_draws(draws: ShardDraws, table: Table, scaling: Scaling) -> CovariancePosterior:
    """Label each shard's draws, add the constant columns, combine, and diagnose."""
    labels, varying = coordinate(table.labels), np.flatnonzero(scaling.varies)
    complete = ~np.isnan(table.values).any(axis=0)
    run = hashlib.sha256(draws.noise_variance[:, -1].tobytes()).hexdigest()[:16]

    def tree(
        shard: int,
        position: Int[np.ndarray, " width"],
        loadings: Float[np.ndarray, "chain draw k width"],
        mean: Float[np.ndarray, "chain draw width"],
        noise: Float[np.ndarray, "chain draw width"],
    ) -> xr.DataTree:
        facts = {"position": position, "shard": np.full(len(position), shard), "feature": labels[position]}
        facts |= {"center": scaling.center[position], "scale": scaling.scale[position]}
        result = shard_tree(
            loadings, mean, noise, np.array(draws.rho, float), facts | {"complete": complete[position]}
        )
        result["posterior"].attrs = {"run": run, "n_features": len(labels)}
        return result

    arrays = (draws.loadings, draws.mean, draws.noise_variance)
    trees = [
        tree(shard, varying[columns[:size]], *(array[:, :, shard, ..., :size] for array in arrays))
        for shard, (columns, size) in enumerate(
            zip(draws.partition.columns, draws.partition.real.sum(axis=1), strict=True)
        )
        if size
    ]
    constant = np.flatnonzero(~scaling.varies)
    if len(constant):
        zeros = (np.zeros((*array[:, :, 0].shape[:-1], len(constant)), array.dtype) for array in arrays)
        trees.append(tree(-1, constant, *zeros))
    posterior = combine_shards(trees)
    posterior.tree["diagnostics"] = _diagnostics(posterior)
    posterior.tree["diagnostics"].attrs["prior"] = json.dumps(dataclasses.asdict(draws.prior))
    return posterior


def sample_posterior(
    runner: CovarianceRunner, thinning: int | str, table: Table, scaling: Scaling
) -> Attempt[CovariancePosterior]:
    """Warm up and sample. With ``"auto"``, a small table whose chains mix poorly gets one longer run."""

    def sample(step: int) -> Attempt[CovariancePosterior]:
        posterior = combine_draws(runner.sample(step), table, scaling)
        return Attempt(posterior, posterior.draw_shape, step, worst_tenth(posterior.tree))

    automatic = isinstance(thinning, str)
    first = FIRST_THINNING if automatic else int(thinning)
    most = SECOND_THINNING if automatic and table.values.size <= SMALL_TABLE else first
    runner.warm_up()
    return sample_until_converged(sample, first, most, SECOND_THINNING // FIRST_THINNING, runner.agreed)


def worst_tenth(tree: xr.DataTree) -> pd.DataFrame:
    """The R-hat and ESS that nine in ten of the entries with signal reach.

    An entry that the model holds at zero, as between independent shards, has neither and is left out.
    """
    found = tree["diagnostics"].to_dataset().to_dataframe()
    columns = {"r_hat": found["r_hat"].quantile(0.9), "ess": found["ess"].quantile(0.1)}
    return pd.DataFrame(columns, index=["the worst tenth of the entries with signal"])


def _diagnostics(posterior: CovariancePosterior) -> xr.Dataset:
    """R-hat and ESS of the entries that carry signal."""
    rows, cols = signal_entries(posterior)
    draws: Float[np.ndarray, "chain draw entry"] = posterior.entry_draws(rows, cols)
    columns = {"row": rows, "col": cols, **mixing(draws)._asdict()}
    return xr.Dataset({name: ("entry", values) for name, values in columns.items()})
