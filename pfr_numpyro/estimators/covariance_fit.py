"""From a user's table to the covariance posterior's tree."""

import dataclasses
import hashlib
import json
import math
import time
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pfr_numpyro.covariance.chains import CovarianceRunner, ShardDraws
from pfr_numpyro.covariance.combiner import interleave, posterior_tree
from pfr_numpyro.covariance.factors import signal_entries
from pfr_numpyro.covariance.map import ModeSearch
from pfr_numpyro.covariance.posterior import CovariancePosterior
from pfr_numpyro.estimators.covariance_training import Training
from pfr_numpyro.estimators.labels import coordinate
from pfr_numpyro.estimators.scaling import Scaling
from pfr_numpyro.run.convergence import MIN_ESS, Attempt, progress_text
from pfr_numpyro.run.diagnostics import mixing
from pfr_numpyro.run.stores import Job

# What thinning="auto" starts with, and what it moves to for a table that is small enough.
FIRST_THINNING, SECOND_THINNING = 2, 10
SMALL_TABLE = 250_000
# With fewer draws than this in all, it is their number that falls short, and thinning cannot help.
FEWEST_DRAWS_TO_EXTEND = 10 * MIN_ESS


class PreparedFit(NamedTuple):
    """A fit that is checked and set up, and has drawn nothing."""

    training: Training
    scaling: Scaling
    method: CovarianceRunner | ModeSearch

    @property
    def job(self) -> Job | None:
        """The first run of the chains. A search for the mode has none."""
        return self.method.job if isinstance(self.method, CovarianceRunner) else None


def combine_draws(draws: ShardDraws, training: Training, scaling: Scaling) -> CovariancePosterior:
    """Put the shards' draws in X's order, with zeros for its constant columns, and diagnose them."""
    varying, constant = np.flatnonzero(scaling.varies), np.flatnonzero(~scaling.varies)
    positions = [varying[columns[columns >= 0]] for columns in draws.partition.columns]
    shard = np.full(len(scaling.varies), -1)
    for label, position in enumerate(positions):
        shard[position] = label

    def in_order(array: np.ndarray) -> np.ndarray:
        parts = [array[:, :, label, ..., : len(position)] for label, position in enumerate(positions)]
        if not len(constant):
            return interleave(parts, positions)
        zeros = np.zeros((*parts[0].shape[:-1], len(constant)), array.dtype)
        return interleave([*parts, zeros], [*positions, constant])

    columns = {
        "position": np.arange(len(shard)),
        "shard": shard,
        "feature": np.arange(len(shard)) if training.columns is None else coordinate(training.columns),
    }
    columns |= {
        "center": scaling.center,
        "scale": scaling.scale,
        "complete": training.hosts.join(~np.isnan(training.values).any(0)),
    }
    loadings, mean, noise = map(in_order, (draws.loadings, draws.mean, draws.noise_variance))
    tree = posterior_tree(loadings, mean, noise, np.array(draws.rho, float), columns)
    if draws.tail_dof is not None:
        tree["posterior"]["tail_dof"] = xr.DataArray(np.array(draws.tail_dof, float), dims=("chain", "draw"))
    run = hashlib.sha256(draws.noise_variance[:, -1].tobytes()).hexdigest()[:16]
    tree["posterior"].attrs = {"run": run, "n_features": len(shard)}
    posterior = CovariancePosterior(tree)
    rows, cols = signal_entries(posterior)
    found = {"row": rows, "col": cols, **mixing(posterior.entry_draws(rows, cols))._asdict()}
    attrs = {"prior": json.dumps(dataclasses.asdict(draws.prior))}
    tree["diagnostics"] = xr.Dataset({name: ("entry", values) for name, values in found.items()}, attrs=attrs)
    return posterior


def sample_posterior(
    runner: CovarianceRunner, thinning: int | str, training: Training, scaling: Scaling
) -> Attempt[CovariancePosterior]:
    """Warm up and sample. With ``"auto"``, a small table whose chains mix poorly gets one longer run."""

    def sample(step: int) -> Attempt[CovariancePosterior]:
        posterior = combine_draws(runner.sample(step), training, scaling)
        runner.watch.report(progress_text(found := worst_tenth(posterior.tree)))
        return Attempt(posterior, posterior.draw_shape, step, found, runner.seconds)

    runner.warm_up()
    attempt = sample(FIRST_THINNING if isinstance(thinning, str) else int(thinning))
    could_help = runner.n * runner.p <= SMALL_TABLE and math.prod(attempt.shape) >= FEWEST_DRAWS_TO_EXTEND
    in_time = time.monotonic() + SECOND_THINNING / FIRST_THINNING * attempt.seconds < runner.watch.deadline
    if not (isinstance(thinning, str) and could_help and runner.agreed(in_time and not attempt.converged)):
        return attempt
    del attempt  # Two runs' draws need not fit in memory together.
    return sample(SECOND_THINNING)


def worst_tenth(tree: xr.DataTree) -> pd.DataFrame:
    """The R-hat and ESS that nine in ten of the entries with signal reach.

    An entry that the model holds at zero, as between independent shards, has neither and is left out.
    """
    found = tree["diagnostics"].to_dataset().to_dataframe()
    columns = {"r_hat": found["r_hat"].quantile(0.9), "ess": found["ess"].quantile(0.1)}
    return pd.DataFrame(columns, index=["the worst tenth of the entries with signal"])
