"""A fitted regression's factor model of X: its posterior mean, and limits on new rows' distances from it."""

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.spectral.alignment import procrustes_mean
from pfr_numpyro.spectral.components import held_out_models

# The arrays of a factor model in a sampler's snapshots and in a fit's tree, where loadings are (p, k).
STORED = ("loadings", "psi", "x_mean")
FOLDS = 10
GROSS_OUTLIER = 9  # median absolute deviations: six standard deviations of a normal


def from_stored(*arrays: np.ndarray) -> FactorModel:
    """The model of the arrays that ``STORED`` names."""
    loadings, psi, x_mean = (np.asarray(array, float) for array in arrays)
    return FactorModel(loadings.T, psi**2, x_mean)


def mean_loadings(draws: Float[np.ndarray, "draw k p"]) -> Float[np.ndarray, "k p"]:
    """The mean of the draws, once they are rotated onto one another.

    The factors are principal axes, strongest first, each signed so that its largest loading is positive.
    """
    if not draws.size:
        return draws[0].astype(float)
    mean = procrustes_mean(draws, draws[0].astype(float)).mean
    axes = np.linalg.eigh(mean @ mean.T)[1][:, ::-1].T @ mean
    return axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1, keepdims=True), axis=1))


def held_out_distances(
    X: Float[np.ndarray, "n p"], model: FactorModel, floor: float
) -> Float[np.ndarray, "n 2"]:
    """Each training row's distances from a quick refit of ``model`` without it."""
    filled, psi, distances = model.fill(X), np.sqrt(model.noise_variance), np.zeros((len(X), 2))
    if X.size:
        for rows, refit in held_out_models(
            filled, len(model.loadings), psi, max(floor, psi.min() / 2), FOLDS
        ):
            distances[rows] = refit.distances(X[rows])
    return distances


def distance_limits(held_out: Float[np.ndarray, "n 2"], prob: float) -> Float[np.ndarray, " 2"]:
    """Limits that a new ordinary row keeps to, both at once, with probability about ``prob``.

    Squared distances are roughly scaled chi-squares, whose cube roots are close to normal. Gross
    outliers among the training rows are left out, or they would hide the next one.
    """
    roots = held_out ** (2 / 3)
    deviations = np.abs(roots - np.median(roots, axis=0))
    roots = np.where(deviations <= GROSS_OUTLIER * np.median(deviations, axis=0), roots, np.nan)
    n = len(roots)
    margin = stdtrit(n - 1, (1 + prob) / 2) * np.sqrt(1 + 1 / n)
    return (np.nanmean(roots, axis=0) + margin * np.nanstd(roots, axis=0, ddof=1)) ** 1.5
