"""What the singular values of X say about the number of factors and the size of the noise.

Two rules read the number from X, since neither serves both models. ``spectral_fit``'s rank in place of
``choose_n_factors`` raised a regression's test MSE by 13 to 27% on three of eight datasets where they
differ much, and its time on seven. And ``choose_n_factors`` finds none of ``make_grouped_covariance``'s 24
factors, where ``spectral_fit`` finds all. ``count_factors`` reads posterior draws, not X.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

SPARE_FACTORS = 2
WHITENING_ROUNDS = 3


def centered(X: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n p"]:
    """X less its column means, with zero for each gap."""
    gaps = np.isnan(X)
    means = np.nansum(X, axis=0) / np.maximum((~gaps).sum(axis=0), 1)
    return np.where(gaps, 0.0, X - means)


def principal_scores(X: Float[np.ndarray, "n p"]) -> tuple[Float[np.ndarray, "n r"], Float[np.ndarray, " r"]]:
    """The left singular vectors and singular values of a centred X, through its smaller Gram matrix."""
    n, p = X.shape
    values, vectors = np.linalg.eigh(X @ X.T if n <= p else X.T @ X)
    rank = min(n - 1, p)
    values, vectors = values[::-1][:rank], vectors[:, ::-1][:, :rank]
    singular = np.sqrt(np.maximum(values, max(values.max(initial=0) * 1e-14, 1e-300)))
    return (vectors if n <= p else X @ vectors / singular), singular


def residual_scale(X: Float[np.ndarray, "n p"], basis: Float[np.ndarray, "n k"]) -> Float[np.ndarray, " p"]:
    """Each centred column's residual standard deviation about an orthonormal basis."""
    residuals = X - basis @ (basis.T @ X)
    return np.sqrt(np.einsum("np,np->p", residuals, residuals) / max(len(X) - 1 - basis.shape[1], 1))


def most_factors(n: int, p: int) -> int:
    """The most factors that leave the noise something to explain."""
    return max(min(n - 2, p - 1), 0)


def most_automatic_factors(n: int, p: int) -> int:
    return min(n - 1, p) // 2


def choose_n_factors(X: Float[np.ndarray, "n p"]) -> int:
    """Count the singular values above the noise (Gavish and Donoho 2014), and add a margin.

    The threshold assumes equal noise in all columns, so they are weighted by their residuals first.
    Too many factors cost little, and too few cost much.
    """
    X = centered(X)
    n, p = X.shape
    most = most_automatic_factors(n, p)
    if most == 0:
        return 0
    aspect = min(n - 1, p) / max(n - 1, p)
    threshold = np.polyval([0.56, -0.95, 1.82, 1.43], aspect)
    for _ in range(WHITENING_ROUNDS + 1):
        vectors, singular = principal_scores(X)
        count = min(int(np.sum(singular > threshold * np.median(singular))), most)
        basis = vectors[:, :count]
        # A column that a factor was fitted to looks less noisy than it is.
        leverage = np.sum((X.T @ basis / singular[:count]) ** 2, axis=1)
        noise = residual_scale(X, basis) / np.maximum(1 - leverage, 0.05)
        X = X / np.maximum(noise, max(np.median(noise) / 2, singular[0] * 1e-8))
    return min(count + SPARE_FACTORS, most)


def count_factors(whitened: Float[np.ndarray, "k width"], n: int, p: int, row_variance: float = 1.0) -> int:
    """How many of a posterior draw's factors stand above the noise, from loadings in units of that noise.

    With n rows of p variables, a direction whose squared loadings sum to less than √(p/n) cannot be told
    from noise (Baik, Ben Arous and Péché 2005). Its largest loading is left out of the sum, since a factor
    on one variable is only that variable's noise. A row with ``row_variance`` times the usual noise variance
    can pass for a factor too, which raises the threshold.
    """
    _, directions = np.linalg.eigh(whitened @ whitened.T)
    squares = (directions.T @ whitened) ** 2
    strength = squares.sum(axis=-1) - squares.max(axis=-1)
    margin = 1 + 4 * max(min(n, p), 20) ** (-1 / 3)
    return int((strength > margin * np.sqrt(p / n) + (row_variance - 1) * p / n).sum())


def noise_floor(X: Float[np.ndarray, "n p"], n_factors: int, share: float, least: float) -> float:
    """A lower bound on ψ: ``share`` of the median column's residual deviation, and at least ``least``."""
    if share == 0 or X.shape[1] == 0:
        return least
    return max(least, share * _median_residual(centered(X), n_factors))


def _median_residual(X: Float[np.ndarray, "n p"], n_factors: int) -> float:
    return float(np.median(residual_scale(X, principal_scores(X)[0][:, :n_factors])))


def refuse_improper(X: Float[np.ndarray, "n p"], n_factors: int, labels: Sequence[Any]) -> None:
    """Without a floor under ψ, columns that the factors can fit exactly make the posterior improper."""
    remedy = 'Use prior="default", which keeps the noise above a floor.'
    improper = f"so this prior's posterior is improper. {remedy}"
    X = centered(X)
    if (flat := np.ptp(X, axis=0) == 0).any():
        raise ValueError(f"Column {labels[flat.argmax()]!r} never varies, {improper}")
    X /= np.linalg.norm(X, axis=0)
    # Equal columns have equal projections on any direction, so they become neighbours in this order.
    order = np.argsort(np.abs(np.random.default_rng(0).standard_normal(len(X)) @ X))
    repeated = np.abs(np.einsum("np,np->p", X[:, order[1:]], X[:, order[:-1]])) > 1 - 1e-13
    if repeated.any():
        pair = ", ".join(repr(labels[column]) for column in np.sort(order[repeated.argmax() :][:2]))
        raise ValueError(
            f"Columns {pair} repeat each other, so this prior's posterior can be improper. {remedy}"
        )
    if _median_residual(X, n_factors) < 1e-8:
        raise ValueError(f"{n_factors} factors fit X exactly, {improper}")
