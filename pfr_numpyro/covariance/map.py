"""A posterior mode of the MGPS model, by Adam, with the scores and local precisions integrated out."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.core.low_rank import score_posterior
from pfr_numpyro.covariance import start
from pfr_numpyro.covariance.chains import ShardDraws
from pfr_numpyro.covariance.links import score_root
from pfr_numpyro.covariance.prior import DELTA_RATE_SHAPE, CovariancePrior
from pfr_numpyro.covariance.shards import Partition
from pfr_numpyro.covariance.shrinkage import component_log_likelihoods
from pfr_numpyro.covariance.tails import Tails, variance_multiple
from pfr_numpyro.errors import SamplingError
from pfr_numpyro.run.memory import require_memory
from pfr_numpyro.run.programs import make_room
from pfr_numpyro.spectral.factor_analysis import spectral_fit
from pfr_numpyro.spectral.rank import most_factors

STEPS = 300
LEARNING_RATE = 0.1
# A factor's prior scale stays above this share of a loading's standard error.
MIN_SCALE = 0.1
# A Cauchy prior of learned width, in standard errors, stands in for the links' point mass.
# At its narrowest it admits the links beyond 2.5.
LEAST_LINK_WIDTH, FIRST_LINK_WIDTH = 0.4, 3.0


class Point(NamedTuple):
    """``log_scaled_tau`` is log τ plus the logarithm of the factor's mean squared loading."""

    loadings: Float[Array, "k p"]
    mean: Float[Array, " p"]
    log_noise_precision: Float[Array, " p"]
    log_scaled_tau: Float[Array, " k"]
    slopes: Float[Array, "k k"]
    log_link_width: Float[Array, ""]

    @property
    def independent_loadings(self) -> Float[Array, "k p"]:
        return score_root(jnp.triu(self.slopes, 1)).T @ self.loadings if len(self.slopes) else self.loadings


class Rows(NamedTuple):
    """Zero for each gap. Complete data have a single row of ``observed``, and share one factorisation."""

    values: Float[Array, "n p"]
    observed: Float[Array, "#n p"]
    weights: Float[Array, " n"]
    precision: Float[Array, " n"]


def log_likelihood(point: Point, rows: Rows) -> Float[Array, ""]:
    """The weighted sum over rows, up to a constant."""
    cells, loadings = rows.observed * jnp.exp(point.log_noise_precision), point.independent_loadings
    residuals = (rows.values - point.mean) * jnp.sqrt(rows.weights * rows.precision)[:, None]
    weighted, repeats = residuals * cells, rows.weights.reshape(len(cells), -1).sum(axis=1)
    value = repeats @ rows.observed @ point.log_noise_precision - (weighted * residuals).sum()
    if len(loadings):
        roots = jnp.linalg.cholesky(score_posterior(loadings, cells).precision)
        linear = (weighted @ loadings.T).reshape(len(roots), -1, len(loadings)).mT
        value += (solve_triangular(roots, linear, lower=True) ** 2).sum()
        value -= 2 * repeats @ jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)
    return value / 2


def log_prior(point: Point, prior: CovariancePrior, floor: Array) -> Float[Array, ""]:
    """The density of the logarithms of the scales, and of Λ under the measure that mixing factors preserves.

    Under Lebesgue measure the mode would shrink Λ by a factor that grows with p/n.
    """
    (k, p), total = point.loadings.shape, jnp.exp(point.log_noise_precision).sum()
    value = point.log_noise_precision.sum() - (point.mean**2).sum() / (2 * prior.mean_scale**2)
    if prior.noise_rate is None:
        value -= (p + 1) * jnp.log1p(total) + floor * total
    else:
        value -= prior.noise_rate * total
    if not k:
        return value
    log_tau = point.log_scaled_tau - jnp.log((point.loadings**2).mean(axis=1))
    components = component_log_likelihoods(jnp.exp(log_tau)[:, None] * point.loadings**2, jnp.ones(p))
    value += jax.nn.logsumexp(components + jnp.log(jnp.array(prior.mixture_weights))[:, None], axis=0).sum()
    value += p / 2 * (log_tau.sum() + jnp.linalg.slogdet(point.loadings @ point.loadings.T)[1])
    log_delta, shapes = jnp.diff(log_tau, prepend=0.0), jnp.array(prior.shapes(k))
    if prior.delta_rate is None:
        return value + (shapes * log_delta - (shapes + DELTA_RATE_SHAPE) * jax.nn.softplus(log_delta)).sum()
    return value + (shapes * log_delta - prior.delta_rate * jnp.exp(log_delta)).sum()


@partial(jax.jit, static_argnums=0)
def _optimize(
    prior: CovariancePrior, first: Point, units: Any, upper: Array, floor: Array, rows: Rows
) -> Point:
    """Each parameter steps in its own ``units``, and ``log_scaled_tau`` stays under ``upper``."""
    import optax

    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, STEPS))

    def loss(point: Point) -> Array:
        slopes, log_width = point.slopes[np.triu_indices(len(point.slopes), 1)], point.log_link_width
        link_penalty = (log_width + jnp.log1p(len(rows.values) * slopes**2 * jnp.exp(-2 * log_width))).sum()
        return link_penalty - log_likelihood(point, rows) - log_prior(point, prior, floor)

    def step(_: Array, carry: tuple[Point, optax.OptState]) -> tuple[Point, optax.OptState]:
        point, state = carry
        updates, state = optimizer.update(jax.grad(loss)(point), state)
        point = jax.tree.map(lambda value, unit, update: value + unit * update, point, units, updates)
        log_width = jnp.maximum(point.log_link_width, np.log(LEAST_LINK_WIDTH))
        log_scaled_tau = jnp.minimum(point.log_scaled_tau, upper)
        return point._replace(log_scaled_tau=log_scaled_tau, log_link_width=log_width), state

    return lax.fori_loop(0, STEPS, step, (first, optimizer.init(first)))[0]


class ModeSearch:
    """The search for the mode nearest the spectral fit. Making one checks its size and memory.

    A Student t likelihood has no mode when p ≫ n, so ``robust`` rows keep the spectral fit's sizes.
    """

    def __init__(
        self,
        X: Float[np.ndarray, "n p"],
        weights: Float[np.ndarray, " n"],
        prior: CovariancePrior,
        n_factors: int | None,
        robust: bool,
    ) -> None:
        (n, p), limit = X.shape, most_factors(*X.shape)
        if n_factors is not None and n_factors > limit:
            raise ValueError(f'With method="map", {n} rows of {p} variables allow at most {limit} factors.')
        self.X, self.weights, self.prior = X, weights, prior
        self.spectral = spectral_fit(X, start.largest_truncation(n, p) if n_factors is None else n_factors)
        self.k = self.spectral.rank if n_factors is None else n_factors
        self.row_precision = 1 / self.spectral.row_variance if robust else np.ones(n)
        self.observed = ~np.isnan(X) if np.isnan(X).any() else np.ones((1, p), bool)
        self.working_bytes = 8 * (3 * len(self.observed) + 12) * self.k * p
        require_memory(self.working_bytes, "Finding the mode", "Lower n_factors.")

    def run(self) -> ShardDraws:
        """The mode, as a single draw. Call it inside ``numerics``."""
        X, prior, spectral, (n, p) = self.X, self.prior, self.spectral, self.X.shape
        sites = start.starting_sites(
            spectral, self.k, np.random.default_rng(0), sparse=prior.normal_probability < 1
        )
        mean_square, precision = (sites["loadings"] ** 2).mean(axis=1), sites["noise_precision"]
        log_scaled_tau = np.cumsum(np.log(sites["delta"])) + np.log(mean_square)
        links = np.zeros((self.k, self.k)), np.log(FIRST_LINK_WIDTH)
        first = Point._make((sites["loadings"], sites["mean"], np.log(precision), log_scaled_tau, *links))
        # Steps are in units of each parameter's standard error.
        error = 1 / np.sqrt(n * precision)
        units = Point._make((error, error, np.sqrt(2 / n), 0.5, 2 * prior.sparse / np.sqrt(n), 0.3))
        upper = np.log(mean_square / (MIN_SCALE * np.median(error)) ** 2)
        floor = start.noise_rate_floor(prior, spectral)
        rows = Rows._make((np.nan_to_num(X), self.observed, self.weights, self.row_precision))
        arguments = (first, units, upper, floor, rows)
        arguments = jax.tree.map(lambda array: np.asarray(array, jnp.result_type(float)), arguments)
        make_room(_optimize, prior, arguments)
        mode = jax.device_get(_optimize(prior, *arguments))
        if not all(np.isfinite(values).all() for values in mode):
            remedy = 'Lower n_factors, or use method="gibbs".'
            raise SamplingError(f"The search for a mode reached a non-finite value. {remedy}")
        scatter = FactorModel(
            np.asarray(mode.independent_loadings), np.exp(-mode.log_noise_precision), mode.mean
        )
        loadings, mean, noise = (array[None, None, None] for array in self._covariance(scatter))
        return ShardDraws(Partition(np.arange(p)[None]), loadings, mean, noise, np.ones((1, 1)), prior)

    def _covariance(self, scatter: FactorModel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its loadings, mean and noise variances."""
        tails = Tails._make((np.nan, self.row_precision, self.weights / self.weights.sum(), 0.0))
        scores = scatter.scores(self.X)
        squares = (self.X - scatter.mean - scores @ scatter.loadings) ** 2
        squares = np.where(self.observed, squares, scatter.noise_variance / self.row_precision[:, None])
        loadings = np.sqrt(variance_multiple(tails, scores**2))[:, None] * scatter.loadings
        return loadings, np.asarray(scatter.mean), variance_multiple(tails, squares) * scatter.noise_variance
