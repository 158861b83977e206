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


def curved_spectra(n, seed=0, p=24):
    """Spectra of three peaks on a baseline, and a response's linear and curved parts, each of variance 1."""
    rng, axis = np.random.default_rng(seed), np.linspace(0, 1, p)
    amounts = rng.uniform(-1, 1, (n, 3))
    peaks = np.exp(-(((axis - np.array([[0.2], [0.5], [0.8]])) / 0.15) ** 2))
    X = (3 + amounts) @ peaks + 0.3 * rng.normal(size=(n, 1)) + 0.01 * rng.normal(size=(n, p))
    table = pd.DataFrame(X, columns=[f"nm{1100 + 2 * channel}" for channel in range(p)])
    return table, np.sqrt(3) * amounts[:, 0], (amounts[:, 1] ** 2 - 1 / 3) * np.sqrt(45 / 4)


def scattered_spectra(n, seed=0, p=100):
    """Spectra of three peaks, each with a gain and an offset, and a noisy measure of the first peak."""
    rng, axis = np.random.default_rng(seed), np.linspace(0, 1, p)
    amounts = rng.uniform(-1, 1, (n, 3))
    peaks = np.exp(-(((axis - np.array([[0.25], [0.55], [0.8]])) / 0.08) ** 2))
    pure = 1 + 2 * axis + (0.5 + 0.1 * amounts) @ peaks + 1e-3 * rng.normal(size=(n, p))
    X = rng.uniform(0.7, 1.3, (n, 1)) * pure + rng.uniform(0, 0.5, (n, 1))
    return pd.DataFrame(X, columns=1100 + 2 * np.arange(p)), amounts[:, 0] + 0.05 * rng.normal(size=n)


def short_fit(X, y, estimator=PartialFactorRegressor, groups=None, **settings):
    """A fit too short to converge, for tests of anything but the posterior."""
    settings = {"num_warmup": 50, "num_samples": 50, "num_chains": 2, "random_state": 0} | settings
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return estimator(**settings).fit(X, y, *([] if groups is None else [groups]))


def z_scores(first, second):
    """The differences of two runs' means, (chain, draw, quantity), in Monte Carlo standard errors."""
    variance = sum(draws.var(axis=(0, 1)) / mixing(draws).ess for draws in (first, second))
    return (first.mean(axis=(0, 1)) - second.mean(axis=(0, 1))) / np.sqrt(variance)
