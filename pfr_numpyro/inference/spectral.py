"""A quick factor analysis by eigenvectors, from which chains and the optimiser start."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pfr_numpyro.priors.spectrum import principal_scores

WHITENING_ROUNDS = 6
MIN_NOISE_SHARE = 1e-5
VARIMAX_STEPS = 60
DETECTION_MARGIN = 1.5


class Spectral(NamedTuple):
    """Loadings by falling strength. Only the first ``rank`` stand above the noise."""

    loadings: Float[np.ndarray, "k p"]
    scores: Float[np.ndarray, "n k"]
    noise_variance: Float[np.ndarray, " p"]
    mean: Float[np.ndarray, " p"]
    rank: int


def spectral_fit(X: Float[np.ndarray, "n p"], max_rank: int) -> Spectral:
    """Alternate between the noise variances and the eigenvectors of the data divided by the noise.

    The rank counts eigenvalues beyond the edge of the Marchenko–Pastur law. Gaps take the current fit.
    X is roughly centred. Up to ``max_rank`` loadings come back.
    """
    n, p = X.shape
    missing = np.isnan(X)
    observed = n - missing.sum(axis=0)
    filled = np.where(missing, 0, X)
    variance = np.einsum("np,np->p", filled, filled) / (observed - 1)
    noise_variance, rank = variance, 0
    for _ in range(WHITENING_ROUNDS):
        mean = filled.mean(axis=0)
        centered = filled - mean
        # A filled gap has no noise, so a column with gaps would otherwise look quieter than it is.
        scores, singular = principal_scores(centered / np.sqrt(noise_variance * observed / n))
        scores, power = scores[:, :max_rank], singular[:max_rank] ** 2
        edge = (np.sqrt(n - 1 - rank) + np.sqrt(p - rank)) ** 2
        rank = min(int((power > edge * (1 + 2 * min(n, p) ** (-2 / 3))).sum()), 4 * (n - 1) // 5, p - 1)
        projections = scores.T @ centered
        signal_share = np.maximum(1 - (n - 1) / np.maximum(power, n - 1), 0.01)
        loadings = projections * np.sqrt(signal_share / (n - 1))[:, None]
        if not rank:
            break
        unexplained = np.einsum("np,np->p", centered, centered) - (n - 1) * (loadings[:rank] ** 2).sum(axis=0)
        # A column with few values is fitted exactly, so it is judged by one more of typical noise.
        share = unexplained / variance
        typical = np.median(share / np.maximum(observed - 1 - rank, 1))
        share = (share + typical) / (np.maximum(observed - 1 - rank, 0) + 1)
        noise_variance = variance * np.clip(share, MIN_NOISE_SHARE, 1)
        if missing.any():
            np.copyto(filled, mean + scores[:, :rank] @ projections[:rank], where=missing)
    return Spectral(loadings, scores * np.sqrt(n - 1), noise_variance, mean, rank)


def varimax(loadings: Float[np.ndarray, "k p"]) -> Float[np.ndarray, "k k"]:
    """The rotation that makes each factor's squared loadings most unequal (Kaiser 1958)."""
    rotation, criterion = np.eye(len(loadings)), 0.0
    for _ in range(VARIMAX_STEPS):
        rotated = rotation @ loadings
        squares = rotated**2
        left, values, right = np.linalg.svd(
            rotated * (squares - squares.mean(axis=1, keepdims=True)) @ loadings.T
        )
        rotation, previous, criterion = left @ right, criterion, values.sum()
        if criterion <= previous * (1 + 1e-5):
            break
    return rotation


def count_factors(whitened: Float[np.ndarray, "k width"], n: int, p: int) -> int:
    """How many factors stand above the noise, from loadings in units of each variable's noise.

    With n rows of p variables, a direction whose squared loadings sum to less than √(p/n) cannot be told
    from noise (Baik, Ben Arous and Péché 2005). Its largest loading is left out of the sum, since a factor
    on one variable is only that variable's noise.
    """
    _, directions = np.linalg.eigh(whitened @ whitened.T)
    squares = (directions.T @ whitened) ** 2
    strength = squares.sum(axis=-1) - squares.max(axis=-1)
    return int((strength > DETECTION_MARGIN * np.sqrt(p / n)).sum())
