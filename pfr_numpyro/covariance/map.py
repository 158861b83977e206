"""A posterior mode of the MGPS model, by Adam, with the scores and local precisions integrated out."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from pfr_numpyro.covariance.chains import ShardDraws
from pfr_numpyro.covariance.checks import independence_p_value
from pfr_numpyro.covariance.prior import DELTA_RATE_SHAPE, CovariancePrior
from pfr_numpyro.covariance.shards import Partition
from pfr_numpyro.covariance.shrinkage import kind_log_likelihoods
from pfr_numpyro.covariance.start import largest_truncation, noise_rate_floor, starting_sites
from pfr_numpyro.errors import SamplingError
from pfr_numpyro.run.memory import require_memory
from pfr_numpyro.spectral.factor_analysis import spectral_fit
from pfr_numpyro.spectral.rank import most_factors

STEPS = 300
LEARNING_RATE = 0.1
# A factor's prior scale stays above this share of a loading's standard error.
MIN_SCALE = 0.1


class Point(NamedTuple):
    """``log_sharpness`` is log τ plus the logarithm of the factor's mean squared loading."""

    loadings: Float[Array, "k p"]
    mean: Float[Array, " p"]
    log_noise_precision: Float[Array, " p"]
    log_sharpness: Float[Array, " k"]


def log_likelihood(point: Point, X: Float[Array, "n p"], observed: Float[Array, "#n p"]) -> Float[Array, ""]:
    """Up to a constant. Complete data pass a single row of ``observed``, and share one factorisation."""
    weights, (n, _), k = observed * jnp.exp(point.log_noise_precision), X.shape, len(point.loadings)
    residuals = X - point.mean
    weighted, repeats = residuals * weights, n / len(observed)
    value = repeats * (observed @ point.log_noise_precision).sum() - (weighted * residuals).sum()
    if k:
        roots = jnp.linalg.cholesky(jnp.eye(k) + (weights[:, None] * point.loadings) @ point.loadings.T)
        linear = (weighted @ point.loadings.T).reshape(len(roots), -1, k).mT
        value += (solve_triangular(roots, linear, lower=True) ** 2).sum()
        value -= 2 * repeats * jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum()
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
    log_tau = point.log_sharpness - jnp.log((point.loadings**2).mean(axis=1))
    kinds = kind_log_likelihoods(jnp.exp(log_tau)[:, None] * point.loadings**2, jnp.ones(p))
    value += jax.nn.logsumexp(kinds + jnp.log(jnp.array(prior.kind_probabilities))[:, None], axis=0).sum()
    value += p / 2 * (log_tau.sum() + jnp.linalg.slogdet(point.loadings @ point.loadings.T)[1])
    log_delta, shapes = jnp.diff(log_tau, prepend=0.0), jnp.array(prior.shapes(k))
    if prior.delta_rate is None:
        return value + (shapes * log_delta - (shapes + DELTA_RATE_SHAPE) * jax.nn.softplus(log_delta)).sum()
    return value + (shapes * log_delta - prior.delta_rate * jnp.exp(log_delta)).sum()


@partial(jax.jit, static_argnums=0)
def _climb(
    prior: CovariancePrior,
    start: Point,
    units: Point,
    sharpest: Float[Array, " k"],
    floor: Float[Array, ""],
    X: Float[Array, "n p"],
    observed: Float[Array, "#n p"],
) -> Point:
    import optax

    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, STEPS))

    def step(_: Array, carry: tuple[Point, optax.OptState]) -> tuple[Point, optax.OptState]:
        point, state = carry
        gradient = jax.grad(lambda at: -log_likelihood(at, X, observed) - log_prior(at, prior, floor))(point)
        updates, state = optimizer.update(gradient, state)
        point = jax.tree.map(lambda value, unit, update: value + unit * update, point, units, updates)
        return point._replace(log_sharpness=jnp.minimum(point.log_sharpness, sharpest)), state

    return lax.fori_loop(0, STEPS, step, (start, optimizer.init(start)))[0]


def find_mode(X: Float[np.ndarray, "n p"], prior: CovariancePrior, n_factors: int | None) -> ShardDraws:
    """The mode nearest the spectral fit, as a single draw. Call it inside ``numerics``."""
    n, p = X.shape
    limit = most_factors(n, p)
    if n_factors is not None and n_factors > limit:
        raise ValueError(f'With method="map", {n} rows of {p} variables allow at most {limit} factors.')
    spectral = spectral_fit(X, largest_truncation(n, p) if n_factors is None else n_factors)
    k = spectral.rank if n_factors is None else n_factors
    observed = ~np.isnan(X) if np.isnan(X).any() else np.ones((1, p), bool)
    require_memory(8 * (3 * len(observed) + 12) * k * p, "Finding the mode", "Lower n_factors.")
    sites = starting_sites(spectral, k, np.random.default_rng(0), sparse=prior.normal_probability < 1)
    squares, precision = sites["loadings"] ** 2, sites["noise_precision"]
    log_sharpness = np.cumsum(np.log(sites["delta"])) + np.log(squares.mean(axis=1))
    start = Point._make((sites["loadings"], sites["mean"], np.log(precision), log_sharpness))
    # Steps are in units of each parameter's standard error.
    error = 1 / np.sqrt(n * precision)
    units = Point._make((error, error, np.sqrt(2 / n), 0.5))
    sharpest = np.log(squares.mean(axis=1) / (MIN_SCALE * np.median(error)) ** 2)
    arguments = jax.tree.map(
        lambda x: np.asarray(x, jnp.result_type(float)),
        (start, units, sharpest, noise_rate_floor(prior, spectral), np.nan_to_num(X), observed),
    )
    mode = jax.device_get(_climb(prior, *arguments))
    if not all(np.isfinite(values).all() for values in mode):
        raise SamplingError(
            'The search for a mode reached a non-finite value. Lower n_factors, or use method="gibbs".'
        )
    weighted = mode.loadings * np.exp(mode.log_noise_precision)
    scores = np.linalg.solve(
        np.eye(k) + weighted @ mode.loadings.T, weighted @ np.nan_to_num(X - mode.mean).T
    )
    if independence_p_value(scores) < prior.misfit_level and not spectral.mostly_groups:
        return find_mode(X, prior.with_normal_loadings(), n_factors)
    draws = (mode.loadings, mode.mean, np.exp(-mode.log_noise_precision))
    loadings, mean, noise_variance = (values[None, None, None] for values in draws)
    return ShardDraws(Partition(np.arange(p)[None]), loadings, mean, noise_variance, np.ones((1, 1)), prior)
