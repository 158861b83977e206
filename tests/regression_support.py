"""One small problem, so that most tests share a compiled program."""

import warnings

import numpy as np
import pandas as pd

from pfr_numpyro import ConvergenceWarning, PartialFactorRegressor, datasets
from pfr_numpyro.run.diagnostics import mixing

N, P = 40, 30


def problem(seed=0, new_rows=200):
    """Training X and y, then new ones, as pandas objects."""
    truth = datasets.make_sparse_regression(
        n_samples=N + new_rows, n_features=P, n_factors=2, n_informative=2, random_state=seed
    )
    X, y = pd.DataFrame(truth.X, columns=[f"x{j}" for j in range(P)]), pd.Series(truth.y)
    return X[:N], y[:N], X[N:], y[N:]


def short_fit(X, y, estimator=PartialFactorRegressor, groups=None, **settings):
    """A fit too short to converge, for tests of anything but the posterior."""
    settings = {"num_warmup": 50, "num_samples": 50, "num_chains": 2, "random_state": 0} | settings
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return estimator(**settings).fit(X, y, *([] if groups is None else [groups]))


def z_scores(first, second):
    """The differences of two runs' means, (chain, draw, quantity), in Monte Carlo standard errors."""
    variance = sum(draws.var(axis=(0, 1)) / mixing(draws).ess for draws in (first, second))
    return (first.mean(axis=(0, 1)) - second.mean(axis=(0, 1))) / np.sqrt(variance)
