"""Simulated data whose covariance matrix is low-rank plus diagonal, and known."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float


class CovarianceSimulation(NamedTuple):
    """Rows with mean zero, and the factors of their covariance matrix."""

    X: Float[np.ndarray, "n p"]
    loadings: Float[np.ndarray, "p k"]
    noise_variance: Float[np.ndarray, " p"]

    @property
    def covariance(self) -> Float[np.ndarray, "p p"]:
        return self.loadings @ self.loadings.T + np.diag(self.noise_variance)


def make_sparse_covariance(
    *, n_samples: int = 200, n_features: int = 1000, n_factors: int = 15, random_state: Any = None
) -> CovarianceSimulation:
    """The design of Bhattacharya and Dunson (2011).

    The k factors have from 2k down to k + 1 non-zero loadings, each N(0, 9), at random places. Noise
    precisions are exponential with mean 4.
    """
    if n_features < 2 * n_factors:
        raise ValueError(f"{n_factors} sparse factors need n_features of at least {2 * n_factors}.")
    rng = np.random.default_rng(random_state)
    loadings = np.zeros((n_features, n_factors))
    for factor in range(n_factors):
        size = 2 * n_factors - factor
        loadings[rng.choice(n_features, size, replace=False), factor] = rng.normal(0, 3, size)
    return _simulate(rng, n_samples, loadings, 1 / rng.exponential(4, n_features))


def make_dense_covariance(
    *,
    n_samples: int = 200,
    n_features: int = 1000,
    n_factors: int = 15,
    noise_variance: float | tuple[float, float] = 0.5,
    random_state: Any = None,
) -> CovarianceSimulation:
    """Standard normal loadings. ``noise_variance`` is one number, or the bounds of uniform ones."""
    rng = np.random.default_rng(random_state)
    loadings = rng.standard_normal((n_features, n_factors))
    low, high = np.broadcast_to(noise_variance, 2)
    return _simulate(rng, n_samples, loadings, rng.uniform(low, high, n_features))


def make_grouped_covariance(
    *,
    n_samples: int = 100,
    n_features: int = 1008,
    n_factors: int = 24,
    noise_variance: float | tuple[float, float] = 0.5,
    random_state: Any = None,
) -> CovarianceSimulation:
    """Each factor links a small random group of ⌊log p⌋ variables, by loadings uniform from 0.1 to 3.

    ``noise_variance`` is one number, or the bounds of uniform ones.
    """
    rng, size = np.random.default_rng(random_state), int(np.log(n_features))
    loadings = np.zeros((n_features, n_factors))
    for factor in range(n_factors):
        loadings[rng.choice(n_features, size, replace=False), factor] = rng.uniform(0.1, 3, size)
    low, high = np.broadcast_to(noise_variance, 2)
    return _simulate(rng, n_samples, loadings, rng.uniform(low, high, n_features))


def make_returns(
    *,
    n_samples: int = 125,
    n_features: int = 300,
    n_sectors: int = 8,
    tail_dof: float = 5.0,
    random_state: Any = None,
) -> CovarianceSimulation:
    """Daily returns, as fractions: a market factor, sector factors and unequal specific risks.

    Rows are multivariate Student t, so that large moves hit all assets on the same days.
    """
    if not tail_dof > 2:
        raise ValueError(f"tail_dof must exceed 2 for the covariance to exist, not {tail_dof!r}.")
    rng = np.random.default_rng(random_state)
    market = 0.01 * rng.normal(1, 0.3, (n_features, 1))
    members = rng.permutation(n_features)[:, None] % max(n_sectors, 1) == np.arange(n_sectors)
    loadings = np.hstack([market, 0.006 * members * rng.normal(1, 0.3, (n_features, 1))])
    simulation = _simulate(rng, n_samples, loadings, (0.015 * rng.lognormal(0, 0.35, n_features)) ** 2)
    volatility = np.sqrt((tail_dof - 2) / rng.chisquare(tail_dof, (n_samples, 1)))
    return simulation._replace(X=volatility * simulation.X)


def _simulate(
    rng: np.random.Generator,
    n_samples: int,
    loadings: Float[np.ndarray, "p k"],
    noise_variance: Float[np.ndarray, " p"],
) -> CovarianceSimulation:
    p, k = loadings.shape
    noise = rng.standard_normal((n_samples, p)) * np.sqrt(noise_variance)
    scores = rng.standard_normal((n_samples, k))
    return CovarianceSimulation(scores @ loadings.T + noise, loadings, noise_variance)
