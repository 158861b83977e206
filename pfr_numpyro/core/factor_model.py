"""One normal distribution with a low-rank-plus-diagonal covariance, used without forming that matrix."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import cho_factor, cho_solve, solve_triangular

from pfr_numpyro.core.low_rank import ScorePosterior, score_posterior

PRODUCTS_AT_ONCE = 2**20

type Rows = Float[np.ndarray, "n p"]


class MaskedRows(NamedTuple):
    """Rows with zero for each gap, and masks as numbers: made once, they serve every draw's products."""

    values: Rows
    observed: Rows
    gaps: Rows

    @classmethod
    def of(cls, X: Rows) -> "MaskedRows":
        gaps = np.isnan(X)
        return cls(np.where(gaps, 0, X), 1.0 * ~gaps, 1.0 * gaps)


@dataclass(frozen=True)
class FactorModel:
    """x = ``mean`` + Bᵀf + Ψz with f and z standard normal, so Σ = BᵀB + Ψ². Rows have NaN for gaps.

    B is ``loadings``. A constant variable has no loadings and no noise: solves and densities leave it out.
    """

    loadings: Float[np.ndarray, "k p"]
    noise_variance: Float[np.ndarray, " p"]
    mean: Float[np.ndarray, " p"] | float = 0.0

    @property
    def factor_correlations(self) -> Float[np.ndarray, "k p"]:
        """Each factor's with each variable: its loading, in the variable's standard deviations."""
        sd = np.sqrt((self.loadings**2).sum(axis=0) + self.noise_variance)
        return self.loadings / np.where(sd > 0, sd, 1)

    @cached_property
    def _noise_precision(self) -> Float[np.ndarray, " p"]:
        noise = self.noise_variance
        return np.divide(1, noise, out=np.zeros(len(noise)), where=noise > 0)

    @cached_property
    def _posterior(self) -> ScorePosterior:
        """Of the scores, given a complete row."""
        return score_posterior(self.loadings, self._noise_precision)

    @cached_property
    def _root(self) -> Float[np.ndarray, "k k"]:
        return np.linalg.cholesky(self._posterior.precision)

    @cached_property
    def _woodbury(self) -> Float[np.ndarray, "k p"]:
        """W in Woodbury's identity Σ⁻¹ = Ψ⁻² - WᵀW."""
        return solve_triangular(self._root, self._posterior.projection, lower=True)

    @cached_property
    def log_determinant(self) -> float:
        noise = self.noise_variance
        return float(np.log(noise[noise > 0]).sum() + 2 * np.log(np.diagonal(self._root)).sum())

    def centered_marginal(self, kept: Bool[np.ndarray, " p"]) -> "FactorModel":
        return FactorModel(self.loadings[:, kept], self.noise_variance[kept])

    def multiply(self, vectors: Float[np.ndarray, "*m p"]) -> Float[np.ndarray, "*m p"]:
        return vectors @ self.loadings.T @ self.loadings + vectors * self.noise_variance

    def solve(self, vectors: Float[np.ndarray, "*m p"]) -> Float[np.ndarray, "*m p"]:
        return (vectors - self._complete_scores(vectors) @ self.loadings) * self._noise_precision

    def regress_on_scores(self, exposure: Float[np.ndarray, " k"]) -> tuple[Float[np.ndarray, " p"], float]:
        """The coefficients of E(exposureᵀf | x), and the variance that x leaves."""
        solved = cho_solve((self._root, True), exposure, check_finite=False)
        return solved @ self._posterior.projection, float(solved @ exposure)

    @cached_property
    def unexplained_share(self) -> Float[np.ndarray, " p"]:
        """One less each variable's leverage on the scores: the share of its noise that its residual keeps."""
        return 1 - (self._woodbury**2).sum(axis=0) * self.noise_variance

    def scores(self, X: Rows, weights: Rows | None = None) -> Float[np.ndarray, "n k"]:
        """E(f | each row's observed entries). ``weights`` multiply the cells' noise precisions."""
        if weights is None and not np.isnan(X).any():
            return self._complete_scores(X - self.mean)
        rows = MaskedRows.of(X)
        if weights is not None:
            rows = rows._replace(values=rows.values * weights, observed=rows.observed * weights)
        precision, linear = self._by_row(rows)
        return np.linalg.solve(precision, linear[..., None])[..., 0]

    def fill(self, X: Rows) -> Rows:
        """X with each gap's conditional mean."""
        gaps = np.isnan(X)
        return np.where(gaps, self.mean + self.scores(X) @ self.loadings, X) if gaps.any() else X

    def project(
        self, rows: MaskedRows, betas: Float[np.ndarray, "m p"]
    ) -> tuple[Float[np.ndarray, "n m"], Float[np.ndarray, "n m m"]]:
        """The means and covariances of each xᵀβ, given each row's observed entries."""
        precision, linear = self._by_row(rows)
        columns = np.vstack([betas * self.noise_variance, self.loadings])
        over_gaps = np.stack([rows.gaps @ (beta * columns).T for beta in betas], axis=-1)
        noise, exposures = np.split(over_gaps, [len(betas)], axis=1)
        solved = np.linalg.solve(precision, exposures).mT
        means = rows.values @ betas.T + rows.gaps @ (betas * self.mean).T + np.matvec(solved, linear)
        return means, noise + solved @ exposures

    def distances(self, X: Rows) -> Float[np.ndarray, "n 2"]:
        """The length of each row's scores, and the root mean square of its standardised residuals."""
        scores = self.scores(X)
        squares = (X - self.mean - scores @ self.loadings) ** 2 * self._noise_precision
        mean_square = np.nansum(squares, axis=1) / np.maximum((~np.isnan(X)).sum(1), 1)
        return np.sqrt(np.column_stack([(scores**2).sum(1), mean_square]))

    def mahalanobis(self, X: Rows) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
        """The squared Mahalanobis distance of each row's observed entries, and their log|2πΣ|."""
        deviations, log_determinants = self.condition_by_pattern(X)
        scores = self._complete_scores(deviations)
        squares = (deviations - scores @ self.loadings) ** 2 @ self._noise_precision + (scores**2).sum(axis=1)
        counts = (~np.isnan(X) & (self.noise_variance > 0)).sum(axis=1)
        return squares, log_determinants + np.log(2 * np.pi) * counts

    def condition_by_pattern(self, X: Rows) -> tuple[Rows, Float[np.ndarray, " n"]]:
        """``fill(X) - mean``, and log|Σ| of each row's observed block, where k may be as large as p.

        ``fill`` solves a k x k system for every row. This solves one for each pattern of gaps, in the scores
        or in the gaps, whichever are fewer.
        """
        gaps = np.isnan(X) & (self.noise_variance > 0)
        filled = np.nan_to_num(X - self.mean, copy=False)
        log_determinants = np.full(len(X), self.log_determinant)
        patterns: dict[bytes, list[int]] = {}
        for row in np.flatnonzero(gaps.any(axis=1)).tolist():
            patterns.setdefault(gaps[row].tobytes(), []).append(row)
        for members in patterns.values():
            gap = gaps[members[0]]
            if gap.sum() > len(self.loadings):
                observed = self.centered_marginal(~gap)
                means = observed._complete_scores(filled[members][:, ~gap]) @ self.loadings[:, gap]
                log_determinants[members] = observed.log_determinant
            else:
                part = self._woodbury[:, gap]
                root = cho_factor(np.diag(self._noise_precision[gap]) - part.T @ part)
                means = cho_solve(root, part.T @ (self._woodbury @ filled[members].T)).T
                log_determinants[members] += 2 * np.log(np.diagonal(root[0])).sum()
            filled[np.ix_(members, gap)] = means
        return filled, log_determinants

    def _complete_scores(self, deviations: Float[np.ndarray, "*m p"]) -> Float[np.ndarray, "*m k"]:
        linear = self._posterior.projection @ deviations.T
        return cho_solve((self._root, True), linear, check_finite=False).T

    def _by_row(self, rows: MaskedRows) -> tuple[Float[np.ndarray, "n k k"], Float[np.ndarray, "n k"]]:
        """The precision and linear term of each row's scores. No n x k x p array is formed."""
        loadings, (k, p) = np.ascontiguousarray(self.loadings), self.loadings.shape
        projection, pairs = loadings * self._noise_precision, np.array(np.triu_indices(k))
        information = np.empty((len(rows.values), k, k))
        for left, right in np.array_split(pairs, pairs.shape[1] * p // PRODUCTS_AT_ONCE + 1, axis=1):
            sums = rows.observed @ (projection[left] * loadings[right]).T
            information[:, left, right] = information[:, right, left] = sums
        linear = rows.values @ projection.T - rows.observed @ (projection * self.mean).T
        return np.eye(k) + information, linear
