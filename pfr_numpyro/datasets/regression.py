"""Simulated regressions whose truth is known, most of them from the paper.

Each is a case of X = F Bᵀ + Z diag(ψ) and y = F θ + Z λ + σ ε, with F, Z and ε standard normal.
``random_state`` is anything that ``numpy.random.default_rng`` takes. The truth is drawn first, so it
does not change with ``n_samples``.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike


class RegressionSimulation(NamedTuple):
    """Data with zero true means, and the truth behind them.

    E(y | x) is ``x @ beta``, var(y | x) is ``residual_variance``, and the covariance of x is
    ``loadings @ loadings.T + diag(noise_variance)``. ``factor_effects`` is θ and ``direct_effects`` is λ.
    """

    X: Float[np.ndarray, "n p"]
    y: Float[np.ndarray, " n"]
    beta: Float[np.ndarray, " p"]
    loadings: Float[np.ndarray, "p k"]
    noise_variance: Float[np.ndarray, " p"]
    residual_variance: float
    factor_effects: Float[np.ndarray, " k"]
    direct_effects: Float[np.ndarray, " p"]

    @property
    def relevant(self) -> Bool[np.ndarray, " p"]:
        """Which coefficients are not zero. Those independent of y are zero exactly, not to rounding."""
        return self.beta != 0

    def relative_mspe(self, coef: ArrayLike, intercept: float = 0.0) -> float:
        """The exact mean squared error of ``intercept + x @ coef`` on a new row, over the least possible."""
        if np.shape(coef) != self.beta.shape:
            raise ValueError(f"coef must have shape {self.beta.shape}, not {np.shape(coef)}.")
        error = np.asarray(coef) - self.beta
        excess = np.sum((error @ self.loadings) ** 2) + error**2 @ self.noise_variance + intercept**2
        return float(1 + excess / self.residual_variance)


def make_factor_regression(
    case: int = 1,
    *,
    n_samples: int = 50,
    n_features: int = 80,
    n_factors: int = 10,
    random_state: Any = None,
) -> RegressionSimulation:
    """Section 2.1 of the paper: y follows the strongest factor alone (case 1), or the weakest (case 2)."""
    if case not in (1, 2):
        raise ValueError(f"case must be 1 or 2, not {case!r}.")
    rng = np.random.default_rng(random_state)
    loadings, psi = _ordered_loadings(rng, n_features, n_factors)
    theta = np.eye(n_factors)[0 if case == 1 else -1]
    return _simulate(rng, n_samples, loadings, psi, theta, np.zeros(n_features), sigma=0.2)


def make_sensitivity_study(
    *, n_samples: int = 40, n_features: int = 50, n_factors: int = 5, random_state: Any = None
) -> RegressionSimulation:
    """Appendix B of the paper: as section 2.1, whose σ it keeps, with standard normal θ."""
    rng = np.random.default_rng(random_state)
    loadings, psi = _ordered_loadings(rng, n_features, n_factors)
    theta = rng.normal(size=n_factors)
    return _simulate(rng, n_samples, loadings, psi, theta, np.zeros(n_features), sigma=0.2)


def make_selection_study(
    *, n_samples: int = 50, n_features: int = 20, n_factors: int | None = None, random_state: Any = None
) -> RegressionSimulation:
    """Table 4 of the paper: sparse B, θ and λ, with 0 to 5 factors unless ``n_factors`` is given.

    The paper leaves part of this open. Here ψ = σ = 1, the non-zero loadings are standard normal, and
    entries of B, θ and λ are non-zero at the rates of the paper's prior: 0.5, 0.9 and 0.1.
    """
    rng = np.random.default_rng(random_state)
    k = int(rng.integers(6)) if n_factors is None else n_factors
    loadings, theta, direct = (
        np.where(rng.random(shape) < rate, rng.normal(0, sd, shape), 0)
        for shape, rate, sd in (((n_features, k), 0.5, 1), ((k,), 0.9, 2), ((n_features,), 0.1, 0.5))
    )
    return _simulate(rng, n_samples, loadings, np.ones(n_features), theta, direct, sigma=1.0)


def make_sparse_regression(
    *,
    n_samples: int = 100,
    n_features: int = 400,
    n_factors: int = 3,
    n_informative: int = 5,
    effect: float = 1.0,
    noise: float = 1.0,
    random_state: Any = None,
) -> RegressionSimulation:
    """y depends on ``n_informative`` observed predictors, each with coefficient ±``effect``, and no others.

    The predictors are correlated through standard normal loadings, and ψ = 1.
    """
    rng = np.random.default_rng(random_state)
    loadings = rng.normal(size=(n_features, n_factors))
    beta = np.zeros(n_features)
    beta[rng.choice(n_features, n_informative, replace=False)] = rng.choice([-effect, effect], n_informative)
    return _simulate(rng, n_samples, loadings, np.ones(n_features), beta @ loadings, beta, sigma=noise)


def make_grouped_regression(
    *,
    n_samples: int = 100,
    n_groups: int = 6,
    group_size: int = 10,
    n_informative: int = 2,
    factors_per_group: int = 1,
    loading: float = 1.0,
    effect: float = 1.0,
    noise: float = 1.0,
    random_state: Any = None,
) -> RegressionSimulation:
    """Independent groups of adjacent predictors, of which ``n_informative`` affect y.

    A predictor loads on its group's first factor, and on each further one with probability 0.7. Loadings
    have random signs and sizes within 25% of ``loading``, and ψ = 1. The factors of a group that affects y
    have effects of equal size and random signs, whose squares sum to ``effect``².
    """
    rng = np.random.default_rng(random_state)
    p, members = n_groups * group_size, np.repeat(np.eye(n_groups), group_size, axis=0)
    informative, layers = np.zeros(0, int), []
    for layer in range(factors_per_group):
        sizes = loading * rng.uniform(0.75, 1.25, p) * rng.choice([-1, 1], p)
        theta, signs = np.zeros(n_groups), rng.choice([-1, 1], n_informative)
        if layer:
            sizes *= rng.random(p) < 0.7
        else:
            informative = rng.choice(n_groups, n_informative, replace=False)
        theta[informative] = signs * effect / factors_per_group**0.5
        layers.append((members * sizes[:, None], theta))
    loadings, theta = map(np.hstack, zip(*layers, strict=True))
    return _simulate(rng, n_samples, loadings, np.ones(p), theta, np.zeros(p), sigma=noise)


def _ordered_loadings(
    rng: np.random.Generator, p: int, k: int
) -> tuple[Float[np.ndarray, "p k"], Float[np.ndarray, " p"]]:
    """B and ψ of the paper's equation (15), with the factors in falling order of strength."""
    loadings = rng.normal(size=(p, k)) * np.sort(1 + np.abs(rng.standard_t(5, k)))[::-1]
    return loadings, np.linalg.norm(loadings, axis=1) / rng.uniform(0.25, 15, p)


def _simulate(
    rng: np.random.Generator,
    n: int,
    loadings: Float[np.ndarray, "p k"],
    psi: Float[np.ndarray, " p"],
    theta: Float[np.ndarray, " k"],
    direct: Float[np.ndarray, " p"],
    sigma: float,
) -> RegressionSimulation:
    p, k = loadings.shape
    scores, residuals = rng.normal(size=(n, k)), rng.normal(size=(n, p))
    X = scores @ loadings.T + residuals * psi
    y = scores @ theta + residuals @ direct + sigma * rng.normal(size=n)
    # Given x, y = xᵀγ + fᵀ(θ - Bᵀγ) + σ ε, and f is normal with precision I + Bᵀ diag(ψ)⁻² B.
    gamma = direct / psi
    net_theta = theta - gamma @ loadings
    weighted = loadings / psi[:, None] ** 2
    solved = np.linalg.solve(np.eye(k) + loadings.T @ weighted, net_theta)
    beta, variance = gamma + weighted @ solved, float(sigma**2 + net_theta @ solved)
    return RegressionSimulation(X, y, beta, loadings, psi**2, variance, theta, direct)
