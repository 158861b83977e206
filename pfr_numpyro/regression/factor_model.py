"""One factor model of X, and what it says of new rows: scores, gaps and distances."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from pfr_numpyro.core.alignment import PASSES, match_loadings
from pfr_numpyro.spectral.rank import principal_scores, residual_scale

FOLDS = 10
PRODUCTS_AT_ONCE = 2**20
GROSS_OUTLIER = 9  # median absolute deviations: six standard deviations of a normal


class SplitRows(NamedTuple):
    """Rows with zero for each gap, and masks as numbers: made once, they serve every draw's products."""

    values: Float[np.ndarray, "n p"]
    observed: Float[np.ndarray, "n p"]
    gaps: Float[np.ndarray, "n p"]

    @classmethod
    def of(cls, X: Float[np.ndarray, "n p"]) -> "SplitRows":
        gaps = np.isnan(X)
        return cls(np.where(gaps, 0, X), 1.0 * ~gaps, 1.0 * gaps)


class FactorModel(NamedTuple):
    """x = ``x_mean`` + ``loadings`` f + ``psi`` z, on the model's scale. Rows may have NaN for gaps."""

    loadings: Float[np.ndarray, "p k"]
    psi: Float[np.ndarray, " p"]
    x_mean: Float[np.ndarray, " p"]

    def scores(self, X: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n k"]:
        """E(f | x)."""
        if np.isnan(X).any():
            precision, linear = self._information(SplitRows.of(X))
            return np.linalg.solve(precision, linear[..., None])[..., 0]
        weighted = self.loadings / self.psi[:, None] ** 2
        precision = np.eye(weighted.shape[1]) + self.loadings.T @ weighted
        return np.linalg.solve(precision, ((X - self.x_mean) @ weighted).T).T

    def fill(self, X: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n p"]:
        """X with each gap's conditional mean."""
        gaps = np.isnan(X)
        return np.where(gaps, self.x_mean + self.scores(X) @ self.loadings.T, X) if gaps.any() else X

    def project(self, rows: SplitRows, beta: Float[np.ndarray, " p"]) -> Float[np.ndarray, "2 n"]:
        """The mean and variance of xᵀβ, given each row's observed entries."""
        precision, linear = self._information(rows)
        terms = np.vstack([beta * self.x_mean, (beta * self.psi) ** 2, beta * self.loadings.T])
        sums = rows.gaps @ terms.T
        exposure = sums[:, 2:]
        solved = np.linalg.solve(precision, exposure[..., None])[..., 0]
        mean = rows.values @ beta + sums[:, 0] + np.vecdot(solved, linear)
        return np.array([mean, sums[:, 1] + np.vecdot(solved, exposure)])

    def _information(self, rows: SplitRows) -> tuple[Float[np.ndarray, "n k k"], Float[np.ndarray, "n k"]]:
        """The precision and linear term of each row's scores, given its observed entries."""
        (n, p), k = rows.values.shape, self.loadings.shape[1]
        whitened = np.ascontiguousarray(self.loadings.T) / self.psi
        precision, pairs = np.empty((n, k, k)), np.array(np.triu_indices(k))
        for left, right in np.array_split(pairs, pairs.shape[1] * p // PRODUCTS_AT_ONCE + 1, axis=1):
            sums = rows.observed @ (whitened[left] * whitened[right]).T
            precision[:, left, right] = precision[:, right, left] = sums
        weighted = whitened / self.psi
        return np.eye(k) + precision, rows.values @ weighted.T - rows.observed @ (weighted * self.x_mean).T

    def distances(self, X: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n 2"]:
        """The length of each row's scores, and the root mean square of its standardised residuals."""
        scores = self.scores(X)
        residuals = (X - self.x_mean - scores @ self.loadings.T) / self.psi
        mean_square = np.nansum(residuals**2, axis=1) / np.maximum((~np.isnan(X)).sum(1), 1)
        return np.sqrt(np.column_stack([(scores**2).sum(1), mean_square]))


def typical_factor_model(
    loadings: Float[np.ndarray, "draw p k"],
    psi: Float[np.ndarray, "draw p"],
    x_mean: Float[np.ndarray, "draw p"],
) -> FactorModel:
    """The posterior mean, with the loadings of all draws rotated onto one another first.

    The factors are principal axes, strongest first, each signed so that its largest loading is positive.
    """
    mean_psi = psi.mean(axis=0, dtype=float)
    reference = loadings[0].astype(float)
    if not reference.size:
        return FactorModel(reference, mean_psi, x_mean.mean(axis=0, dtype=float))
    for _ in range(PASSES):
        reference = match_loadings(loadings.mT, reference.T).mean.T
    axes = reference @ np.linalg.eigh(reference.T @ reference)[1][:, ::-1]
    signs = np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=0)[None], axis=0))
    return FactorModel(axes * signs, mean_psi, x_mean.mean(axis=0, dtype=float))


def held_out_distances(
    X: Float[np.ndarray, "n p"], model: FactorModel, floor: float
) -> Float[np.ndarray, "n 2"]:
    """Each training row's distances from a quick refit of ``model`` without it.

    A row lies far closer to a model that was fitted to it than a new row does, so limits that were
    read from the fit itself would flag most new rows.
    """
    filled = model.fill(X)
    distances = np.zeros((len(X), 2))
    folds = np.arange(len(X)) % FOLDS
    for fold in np.unique(folds) if X.size else ():
        kept = filled[folds != fold]
        x_mean = kept.mean(axis=0)
        kept -= x_mean
        basis = principal_scores(kept / model.psi)[0][:, : min(model.loadings.shape[1], len(kept) - 2)]
        psi = np.maximum(residual_scale(kept, basis), max(floor, model.psi.min() / 2))
        refit = FactorModel(kept.T @ basis / np.sqrt(len(kept)), psi, x_mean)
        distances[folds == fold] = refit.distances(X[folds == fold])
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
