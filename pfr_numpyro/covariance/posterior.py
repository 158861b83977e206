"""The posterior of a covariance matrix, kept in factored form and answering in the user's units."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int
from scipy.linalg import blas, cholesky, inv

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.covariance.shards import expand_shards
from pfr_numpyro.run.diagnostics import interval_tails
from pfr_numpyro.run.memory import require_memory

# Up to this many variables, the factored posterior mean is exact.
EXACT_MEAN_LIMIT = 2000
BLOCK_ENTRIES = 2**22


class Interval(NamedTuple):
    """Posterior means, and the ends of equal-tailed intervals."""

    mean: Float[np.ndarray, "*entry"]
    lower: Float[np.ndarray, "*entry"]
    upper: Float[np.ndarray, "*entry"]


class RegressionDraws(NamedTuple):
    """Draws of the regression of one variable on the p - 1 others, which keep their order."""

    coef: Float[np.ndarray, "chain draw p-1"]
    intercept: Float[np.ndarray, "chain draw"]
    residual_variance: Float[np.ndarray, "chain draw"]


class CovariancePosterior:
    """Draws of Σ = ρ ΛΛᵀ + (1 - ρ) blockdiag(Λ_m Λ_mᵀ) + Ω. Variables are named by position.

    Methods ending in ``_draws`` give (chain, draw, ...), and the others use the posterior mean. Vectors
    are of length p, or stacked as rows.
    """

    def __init__(self, tree: xr.DataTree) -> None:
        self.tree = tree
        draws, columns = tree["posterior"].dataset, tree["constant_data"].dataset
        self.center, self.scale, self.shard = (columns[name].values for name in ("center", "scale", "shard"))
        self.draw_shape, self.n_features = draws["rho"].shape, len(self.scale)
        self.rho, self.scaled_loadings, self.scaled_mean, self.scaled_noise_variance = (
            draws[name].values.reshape(draws["rho"].size, *draws[name].shape[2:])
            for name in ("rho", "scaled_loadings", "scaled_mean", "scaled_noise_variance")
        )

    def entry_draws(self, rows: Any, cols: Any) -> Float[np.ndarray, "chain draw m"]:
        """Σ[rows[i], cols[i]] for each i."""
        rows, cols = self._pairs(rows, cols)
        return self._scaled_entry_draws(rows, cols) * self.scale[rows] * self.scale[cols]

    def correlation_draws(self, rows: Any, cols: Any) -> Float[np.ndarray, "chain draw m"]:
        """The correlation of each pair. It is NaN for a constant variable."""
        rows, cols = self._pairs(rows, cols)
        variances = self._scaled_entry_draws(rows, rows) * self._scaled_entry_draws(cols, cols)
        return self._scaled_entry_draws(rows, cols) / np.sqrt(np.where(variances > 0, variances, np.nan))

    def entries(self, rows: Any, cols: Any, prob: float = 0.9, *, correlation: bool = False) -> Interval:
        """The mean and central interval of Σ[rows[i], cols[i]] for each i, or of the correlation."""
        (rows, cols), tails = self._pairs(rows, cols), interval_tails(prob)
        draw = self.correlation_draws if correlation else self.entry_draws
        result = np.empty((3, len(rows)))
        for part in _blocks(len(rows), len(self.rho)):
            values = draw(rows[part], cols[part]).reshape(len(self.rho), -1).T.copy()
            result[:, part] = values.mean(axis=1), *np.quantile(values, tails, axis=1)
        return Interval(*result)

    def block(self, rows: Any, cols: Any, prob: float = 0.9, *, correlation: bool = False) -> Interval:
        """As ``entries``, for every row with every column."""
        rows, cols = self._positions(rows), self._positions(cols)
        require_memory(56 * len(rows) * len(cols), "This block", "Ask for a smaller one.")
        pairs = np.repeat(rows, len(cols)), np.tile(cols, len(rows))
        flat = self.entries(*pairs, prob, correlation=correlation)
        return Interval(*(values.reshape(len(rows), len(cols)) for values in flat))

    def variances(self) -> Float[np.ndarray, " p"]:
        """The diagonal."""
        return self.scaled_variances * self.scale**2

    def multiply(self, vectors: Any) -> Float[np.ndarray, "*m p"]:
        """Σ v."""
        scaled = self._vectors(vectors) * self.scale
        total = sum(self.draw(index).multiply(scaled) for index in range(len(self.rho)))
        return total * self.scale / len(self.rho)

    def multiply_draws(self, vectors: Any) -> Float[np.ndarray, "chain draw *m p"]:
        scaled = self._vectors(vectors) * self.scale
        return self._each_draw(lambda draw: draw.multiply(scaled) * self.scale, scaled.shape)

    def solve(self, vectors: Any) -> Float[np.ndarray, "*m p"]:
        """Σ⁻¹ v, with zero for constant variables."""
        return self._mean_model.solve(self._vectors(vectors) / self.scale) / self.scale

    def solve_draws(self, vectors: Any) -> Float[np.ndarray, "chain draw *m p"]:
        scaled = self._vectors(vectors) / self.scale
        return self._each_draw(lambda draw: draw.solve(scaled) / self.scale, scaled.shape)

    def portfolio_variance_draws(self, weights: Any) -> Float[np.ndarray, "chain draw *m"]:
        """wᵀ Σ w."""
        scaled = self._vectors(weights) * self.scale
        return self._each_draw(lambda draw: (draw.multiply(scaled) * scaled).sum(axis=-1), scaled.shape[:-1])

    def mahalanobis(self, X: Any) -> Float[np.ndarray, " m"]:
        """The squared distance of each row's observed entries from the location."""
        return self._mean_model.mahalanobis(self.deviations(X))[0]

    def log_density(self, X: Any) -> Float[np.ndarray, " m"]:
        """The normal log density of each row's observed entries, leaving out constant variables."""
        rows = self.deviations(X)
        squares, log_determinants = self._mean_model.mahalanobis(rows)
        return -(squares + log_determinants) / 2 - ~np.isnan(rows) @ (self.varies * np.log(self.scale))

    @property
    def log_determinant(self) -> float:
        """log|Σ| of the variables that are not constant."""
        return self._mean_model.log_determinant + 2 * float(self.varies @ np.log(self.scale))

    def deviations(self, X: Any) -> Float[np.ndarray, "m p"]:
        """Rows less the location, on the model's scale."""
        return (np.atleast_2d(self._vectors(X, gaps=True)) - self.location) / self.scale

    def regression_draws(self, response: int) -> RegressionDraws:
        """β = Σ_xx⁻¹ Σ_xy for each draw, with the variable at ``response`` as y."""
        response = self._positions(response).item()
        others = np.arange(self.n_features) != response

        def regress(draw: FactorModel) -> Float[np.ndarray, " p"]:
            coef, unexplained = draw.centered_marginal(others).regress_on_scores(draw.loadings[:, response])
            return np.append(coef, unexplained + draw.noise_variance[response])

        found, y_scale = self._each_draw(regress, (self.n_features,)), self.scale[response]
        coef = found[..., :-1] * (y_scale / self.scale[others])
        means = self.center + self.scale * self.scaled_mean.reshape(found.shape)
        intercept = means[..., response] - np.vecdot(coef, means[..., others])
        return RegressionDraws(coef, intercept, found[..., -1] * y_scale**2)

    @cached_property
    def location(self) -> Float[np.ndarray, " p"]:
        """A column's weighted sample mean or, if it has gaps, the posterior mean of its mean."""
        complete = self.tree["constant_data"].dataset["complete"].values
        return self.center + self.scale * np.where(complete, 0, self.scaled_mean.mean(axis=0, dtype=float))

    @property
    def varies(self) -> Bool[np.ndarray, " p"]:
        """Which variables are not constant. The others belong to no shard, and have draws of zero."""
        return self.shard >= 0

    @cached_property
    def scaled_mean_noise(self) -> Float[np.ndarray, " p"]:
        """The posterior mean of the noise variances, on the model's scale."""
        return self.scaled_noise_variance.mean(axis=0, dtype=float)

    @cached_property
    def scaled_variances(self) -> Float[np.ndarray, " p"]:
        squares = np.einsum("dkp,dkp->p", self.scaled_loadings, self.scaled_loadings, dtype=float)
        return (squares + self.scaled_noise_variance.sum(axis=0, dtype=float)) / len(self.rho)

    @cached_property
    def dense(self) -> Float[np.ndarray, "p p"]:
        """The posterior mean of Σ, or ``MemoryError``."""
        matrix = self._scaled_dense()
        matrix *= self.scale
        matrix *= self.scale[:, None]
        return _mirror(matrix)

    @cached_property
    def dense_precision(self) -> Float[np.ndarray, "p p"]:
        """The inverse of ``dense``, with zeros for constant variables."""
        matrix, constant = _mirror(self._scaled_dense()), np.flatnonzero(~self.varies)
        matrix[constant, constant] = 1
        matrix = inv(matrix, overwrite_a=True, check_finite=False)
        matrix[constant, constant] = 0
        matrix /= self.scale
        matrix /= self.scale[:, None]
        return _mirror(matrix)

    def _scaled_dense(self) -> Float[np.ndarray, "p p"]:
        """The upper triangle of the mean, on the model's scale."""
        p = self.n_features
        remedy = "Use covariance_draws, or posterior_'s entries, products and solves, which never form it."
        require_memory(8 * p * p * 1.25, f"A dense {p} x {p} matrix", remedy)
        matrix = np.zeros((p, p), order="F")
        for stack in self._stacked_loadings():
            matrix = blas.dsyrk(1 / len(self.rho), stack.T, beta=1, c=matrix, overwrite_c=True)
        np.fill_diagonal(matrix, self.scaled_variances)
        return matrix

    @cached_property
    def _mean_model(self) -> FactorModel:
        """The posterior mean in factored form.

        Beyond ``EXACT_MEAN_LIMIT`` variables it keeps the exact diagonal, and a Nyström approximation of
        twice a draw's rank. What that drops is nearly all Monte Carlo noise.
        """
        noise, varies = self.scaled_mean_noise, self.varies
        if self.n_features <= EXACT_MEAN_LIMIT:
            # Half of the noise goes into the loadings, so that their Cholesky factorisation exists.
            shared = self._scaled_dense()
            np.fill_diagonal(shared, np.where(varies, self.scaled_variances - noise / 2, 1))
            return FactorModel(cholesky(shared, overwrite_a=True) * varies, noise / 2)
        loadings = np.vstack([self.draw(0).loadings, self.draw(-1).loadings])
        weight = varies / np.sqrt(np.where(varies, noise, 1))
        for _ in range(2 if len(loadings) else 0):
            probes = np.linalg.qr((loadings * weight).T)[0].T * weight
            image = sum(probes @ stack.T @ stack for stack in self._stacked_loadings()) / len(self.rho)
            values, vectors = np.linalg.eigh(image @ probes.T)
            nonzero = values > 1e-12 * values[-1]
            loadings = (vectors[:, nonzero] / np.sqrt(values[nonzero])).T @ image
        return FactorModel(loadings, self.scaled_variances - (loadings**2).sum(axis=0))

    def draw(self, index: int) -> FactorModel:
        """One draw of Σ on the model's scale, counting through all chains."""
        loadings, noise = self.scaled_loadings[index].astype(float), self.scaled_noise_variance[index]
        return FactorModel(expand_shards(loadings, self.shard, float(self.rho[index])), noise.astype(float))

    def _stacked_loadings(self) -> Iterator[Float[np.ndarray, "rows p"]]:
        """All draws' loadings, in stacks large enough for fast products."""
        size = self.draw(0).loadings.size
        for part in _blocks(len(self.rho) if size else 0, size):
            yield np.vstack([self.draw(index).loadings for index in range(part.start, part.stop)])

    def _each_draw(self, function: Callable[[FactorModel], Any], shape: tuple[int, ...]) -> np.ndarray:
        """Results of this ``shape``, as (chain, draw, ...)."""
        result = self._allocate(shape)
        for index in range(len(result)):
            result[index] = function(self.draw(index))
        return result.reshape(*self.draw_shape, *shape)

    def _allocate(self, shape: tuple[int, ...]) -> Float[np.ndarray, "draw *shape"]:
        size = 16 * len(self.rho) * np.prod(shape, dtype=float)
        require_memory(size, "Holding all these draws", "Ask for fewer at a time.")
        return np.empty((len(self.rho), *shape))

    def _scaled_entry_draws(
        self, rows: Int[np.ndarray, " m"], cols: Int[np.ndarray, " m"]
    ) -> Float[np.ndarray, "chain draw m"]:
        result, across = self._allocate(rows.shape), self.shard[rows] != self.shard[cols]
        for part in _blocks(len(self.rho), self.scaled_loadings.shape[1] * len(rows)):
            left, right = (self.scaled_loadings[part].take(side, axis=-1) for side in (rows, cols))
            result[part] = np.einsum("dkm,dkm->dm", left, right, dtype=float)
            result[part] *= np.where(across, self.rho[part, None], 1)
        result[:, rows == cols] += self.scaled_noise_variance[:, rows[rows == cols]]
        return result.reshape(*self.draw_shape, len(rows))

    def _positions(self, positions: Any) -> Int[np.ndarray, " m"]:
        positions = np.atleast_1d(positions)
        if positions.ndim > 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise ValueError("Name variables by a list of integer positions.")
        outside = positions[(positions < -self.n_features) | (positions >= self.n_features)]
        if len(outside):
            raise ValueError(f"There is no variable at position {outside[0]}, among {self.n_features}.")
        return positions.astype(int) % self.n_features

    def _pairs(self, rows: Any, cols: Any) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " m"]]:
        rows, cols = self._positions(rows), self._positions(cols)
        if len(rows) != len(cols):
            raise ValueError(f"rows and cols name pairs, but their lengths are {len(rows)} and {len(cols)}.")
        return rows, cols

    def _vectors(self, vectors: Any, gaps: bool = False) -> Float[np.ndarray, "*m p"]:
        """Check vectors. A series or frame that is labelled by the fitted features is put in their order."""
        if hasattr(vectors, "axes"):
            given, fitted = vectors.axes[-1].map(str), self.tree["constant_data"].indexes["feature"].map(str)
            if given.is_unique and set(given) == set(fitted):
                vectors = np.asarray(vectors)[..., given.get_indexer(fitted)]
            elif not (given.equals(fitted) or _unlabelled(given) or _unlabelled(fitted)):
                raise ValueError("These labels differ from the columns seen in fit.")
        vectors, p = np.ma.filled(np.ma.asarray(vectors, dtype=float), np.nan), self.n_features
        if vectors.ndim not in (1, 2) or vectors.shape[-1] != p:
            raise ValueError(f"Expected shape ({p},) or (m, {p}), not {vectors.shape}.")
        if np.isinf(vectors).any() or (not gaps and np.isnan(vectors).any()):
            raise ValueError("These vectors must be finite.")
        return vectors


def _unlabelled(labels: Any) -> bool:
    """Whether labels, as text, are just the positions."""
    return all(label == str(position) for position, label in enumerate(labels))


def _blocks(count: int, entries_each: int) -> Iterator[slice]:
    step = max(1, BLOCK_ENTRIES // max(entries_each, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _mirror(matrix: Float[np.ndarray, "p p"]) -> Float[np.ndarray, "p p"]:
    """Copy the upper triangle onto the lower, in place."""
    for column in range(len(matrix)):
        matrix[column + 1 :, column] = matrix[column, column + 1 :]
    return matrix
