"""Principal components as a quick factor model or regression, and what they make of unseen rows."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.spectral.rank import centered, noise_floor, principal_scores, residual_scale
from pfr_numpyro.spectral.screening import unit_columns

FILLING_ROUNDS = 4
SCREENED_COLUMNS = 10
PENALTIES = np.geomspace(1e-7, 1, 15)


def fit_components(
    X: Float[np.ndarray, "n p"], n_factors: int, units: Float[np.ndarray, " p"], floor: float
) -> FactorModel:
    """From the principal components of a table without gaps, whose columns are divided by ``units``."""
    mean = X.mean(axis=0)
    deviations = X - mean
    count = min(n_factors, len(X) - 2)
    basis = principal_scores(deviations / units)[0][:, :count] if count > 0 else np.zeros((len(X), 0))
    noise_sd = np.maximum(residual_scale(deviations, basis), floor)
    return FactorModel(basis.T @ deviations / np.sqrt(len(X)), noise_sd**2, mean)


def least_noise(X: Float[np.ndarray, "n p"], n_factors: int) -> float:
    """A floor for ``fit_components``, as under the default prior."""
    return noise_floor(X, n_factors, share=0.5, least=1e-6)


def fill_gaps(X: Float[np.ndarray, "n p"], n_factors: int) -> Float[np.ndarray, "n p"]:
    """A table of about unit spread, with each gap as a few components predict it."""
    gaps = np.isnan(X)
    if not gaps.any():
        return X
    filled = np.where(gaps, np.nansum(X - centered(X), axis=0) / np.maximum((~gaps).sum(axis=0), 1), X)
    for _ in range(FILLING_ROUNDS):
        model = fit_components(filled, n_factors, np.ones(X.shape[1]), 1e-6)
        filled[gaps.any(axis=1)] = model.fill(X[gaps.any(axis=1)])
    return filled


def held_out_models(
    X: Float[np.ndarray, "n p"],
    n_factors: int,
    units: Float[np.ndarray, " p"],
    floor: float,
    n_folds: int,
    fitted: Bool[np.ndarray, " n"] | bool = True,
) -> Iterator[tuple[Bool[np.ndarray, " n"], FactorModel]]:
    """Each fold of the rows, with ``fit_components`` of the other rows that may be ``fitted``.

    A row lies far closer to a model that was fitted to it than a new row does.
    """
    folds = np.arange(len(X)) % n_folds
    for fold in np.unique(folds):
        yield folds == fold, fit_components(X[(folds != fold) & fitted], n_factors, units, floor)


def held_out_ridge(
    X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"], choosing: Bool[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """Each y from the other rows: the mean of ridge regressions on all columns, and on y's best few.

    Only the ``choosing`` rows choose those, and so have predictions that flatter them.
    """
    units, y, predictions = unit_columns(centered(X)), y - y.mean(), []
    for columns in (units, units[:, np.argsort(-np.abs(y * choosing @ units))[:SCREENED_COLUMNS]]):
        vectors, singular = principal_scores(columns)
        shares = singular[:, None] ** 2 / (singular[:, None] ** 2 + PENALTIES * singular[0] ** 2)
        errors = (y[:, None] - vectors * (y @ vectors) @ shares) / (1 - 1 / len(y) - vectors**2 @ shares)
        predictions.append(y - errors[:, np.argmin((errors**2).sum(axis=0))])
    return np.mean(predictions, axis=0)
