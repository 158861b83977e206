"""One low-rank-plus-diagonal covariance matrix, used without forming it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import cho_factor, cho_solve, solve_triangular


def expand_shards(
    loadings: Float[np.ndarray, "k p"], shard: Int[np.ndarray, " p"], rho: float
) -> Float[np.ndarray, "r p"]:
    """Loadings on the shared scores and then on each shard's own, all of them independent."""
    if rho == 1:
        return loadings
    members = shard == np.arange(shard.max() + 1)[:, None]
    weights = np.vstack([np.full(len(shard), np.sqrt(rho)), np.sqrt(1 - rho) * members])
    return (weights[:, None] * loadings).reshape(-1, len(shard))


@dataclass(frozen=True)
class FactoredCovariance:
    """Σ = ``loadings``ᵀ ``loadings`` + diag(``noise_variance``). Rows are centred, with NaN for gaps.

    A constant variable has no loadings and no noise. Solves and densities pass over it.
    """

    loadings: Float[np.ndarray, "r p"]
    noise_variance: Float[np.ndarray, " p"]

    @cached_property
    def _weights(self) -> Float[np.ndarray, " p"]:
        noise = self.noise_variance
        return np.divide(1, noise, out=np.zeros(len(noise)), where=noise > 0)

    @cached_property
    def _root(self) -> Float[np.ndarray, "r r"]:
        """The Cholesky factor of the scores' precision."""
        whitened = self.loadings * np.sqrt(self._weights)
        return np.linalg.cholesky(np.eye(len(whitened)) + whitened @ whitened.T)

    @cached_property
    def _correction(self) -> Float[np.ndarray, "r p"]:
        """B in Woodbury's identity Σ⁻¹ = Ω⁻¹ - BᵀB."""
        return solve_triangular(self._root, self.loadings * self._weights, lower=True)

    @cached_property
    def log_determinant(self) -> float:
        noise = self.noise_variance
        return float(np.log(noise[noise > 0]).sum() + 2 * np.log(np.diagonal(self._root)).sum())

    def marginal(self, kept: Bool[np.ndarray, " p"]) -> "FactoredCovariance":
        return FactoredCovariance(self.loadings[:, kept], self.noise_variance[kept])

    def multiply(self, rows: Float[np.ndarray, "*m p"]) -> Float[np.ndarray, "*m p"]:
        return rows @ self.loadings.T @ self.loadings + rows * self.noise_variance

    def solve(self, rows: Float[np.ndarray, "*m p"]) -> Float[np.ndarray, "*m p"]:
        return (rows - self._complete_scores(rows) @ self.loadings) * self._weights

    def regress_on_scores(self, exposure: Float[np.ndarray, " r"]) -> tuple[Float[np.ndarray, " p"], float]:
        """The coefficients of E(exposureᵀ scores | x), and the variance that x leaves."""
        solved = cho_solve((self._root, True), exposure, check_finite=False)
        return solved @ self.loadings * self._weights, float(solved @ exposure)

    def scores(self, rows: Float[np.ndarray, "m p"]) -> Float[np.ndarray, "m r"]:
        """E(scores | the observed entries)."""
        return self._complete_scores(self._fill(rows)[0])

    def distances(
        self, rows: Float[np.ndarray, "m p"]
    ) -> tuple[Float[np.ndarray, " m"], Float[np.ndarray, " m"]]:
        """The squared Mahalanobis length of each row's observed entries, and their log|2πΣ|."""
        filled, log_determinants = self._fill(rows)
        scores = self._complete_scores(filled)
        squares = (filled - scores @ self.loadings) ** 2 @ self._weights + (scores**2).sum(axis=1)
        counts = (~np.isnan(rows) & (self._weights > 0)).sum(axis=1)
        return squares, log_determinants + np.log(2 * np.pi) * counts

    def _complete_scores(self, rows: Float[np.ndarray, "*m p"]) -> Float[np.ndarray, "*m r"]:
        return cho_solve((self._root, True), self.loadings @ (rows * self._weights).T, check_finite=False).T

    def _fill(
        self, rows: Float[np.ndarray, "m p"]
    ) -> tuple[Float[np.ndarray, "m p"], Float[np.ndarray, " m"]]:
        """Rows with each gap's conditional mean, and the log determinant of each row's observed block."""
        gaps = np.isnan(rows) & (self._weights > 0)
        filled, log_determinants = np.nan_to_num(rows), np.full(len(rows), self.log_determinant)
        patterns: dict[bytes, list[int]] = {}
        for row in np.flatnonzero(gaps.any(axis=1)).tolist():
            patterns.setdefault(gaps[row].tobytes(), []).append(row)
        for members in patterns.values():
            gap = gaps[members[0]]
            # Either a system in the scores or one in the gaps gives the answer: take the smaller.
            if gap.sum() > len(self.loadings):
                observed = self.marginal(~gap)
                means = observed._complete_scores(filled[members][:, ~gap]) @ self.loadings[:, gap]
                log_determinants[members] = observed.log_determinant
            else:
                part = self._correction[:, gap]
                root = cho_factor(np.diag(self._weights[gap]) - part.T @ part)
                means = cho_solve(root, part.T @ (self._correction @ filled[members].T)).T
                log_determinants[members] += 2 * np.log(np.diagonal(root[0])).sum()
            filled[np.ix_(members, gap)] = means
        return filled, log_determinants
