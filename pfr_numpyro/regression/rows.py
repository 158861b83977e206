"""The updates of what belongs to each row: the likelihood's latent variables, the scores and X's gaps.

Drawn with σ held, any of them would absorb y's noise and keep σ where it is. So σ is drawn just before
them, with them integrated out.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jaxtyping import Float

from pfr_numpyro.core.low_rank import cholesky, score_posterior, solve_scores
from pfr_numpyro.core.scales import update_scale_on_grid
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.factors import variances
from pfr_numpyro.regression.likelihoods.base import normal_log_density
from pfr_numpyro.regression.specification import Specification
from pfr_numpyro.regression.state import Data, State, factor_target, known_mean
from pfr_numpyro.regression.wrong_responses import draw_latent


def update_scores(spec: Specification, stream: Stream, state: State, data: Data) -> State:
    """σ and any latent response given X alone, then the scores from their normal conditional given y too."""
    (factors, response), y, X = state, data.response.y, state.factors.predictors(data.factors)
    (theta_star, gamma), weights = spec.effects(state), response.row_weights(data.response)
    posterior = score_posterior(factors.loadings, factors.psi**-2)
    row_variance = variances(data.factors.weights)
    linear = (X @ posterior.projection.T - posterior.projection @ factors.x_mean).T
    # The covariance of a row's scores with its response, given x, at unit weight.
    covariance = cho_solve((cholesky(posterior.precision), True), theta_star)
    known = known_mean(state, data, gamma)
    fitted, factor_variance = known + covariance @ linear, covariance @ theta_star * row_variance

    log_density = partial(spec.likelihood.log_density, y, fitted)
    counted = weights if response.errors is None else weights * ~response.errors.flags
    sigma = update_sigma(spec, stream, response.sigma, counted, factor_variance, log_density)
    if response.latent_y is not None:
        sd = jnp.sqrt(sigma**2 * variances(weights) + factor_variance)
        response = draw_latent(spec.likelihood, stream, response, data.response, fitted, sd)
    if spec.n_factors:
        noise = stream.normal(*linear.shape) * jnp.sqrt(row_variance)
        scores = solve_scores(posterior.precision, linear, noise)
        residuals = response.working_y(data.response) - fitted
        drawn = theta_star @ scores - covariance @ linear
        correction = condition_on_y(residuals, drawn, factor_variance, sigma, weights)
        factors = factors._replace(scores=scores + jnp.outer(covariance, row_variance * correction))
    return State(factors, response._replace(sigma=sigma))


def update_gaps(spec: Specification, stream: Stream, state: State, data: Data) -> State:
    """σ with X's gaps integrated out, then the gaps from their normal conditional given the scores and y."""
    (factors, response), gaps = state, data.factors.gaps
    assert gaps is not None
    (theta_star, gamma), weights = spec.effects(state), response.row_weights(data.response)
    expected = jnp.where(gaps, factors.x_mean + factors.scores.T @ factors.loadings, data.factors.X)
    at_expected = state._replace(factors=factors._replace(filled_X=expected))
    residuals = factor_target(at_expected, data, gamma) - theta_star @ factors.scores
    gap_sd = jnp.where(gaps, jnp.outer(jnp.sqrt(variances(data.factors.weights)), factors.psi), 0)
    gap_variance = ((gap_sd * gamma) ** 2).sum(1)

    log_density = partial(normal_log_density, residuals)
    sigma = update_sigma(spec, stream, response.sigma, weights, gap_variance, log_density)
    deviations = gap_sd * data.factors.gap_noise(stream)
    correction = condition_on_y(residuals, deviations @ gamma, gap_variance, sigma, weights)
    filled = expected + deviations + correction[:, None] * gap_sd**2 * gamma
    return State(factors._replace(filled_X=filled), response._replace(sigma=sigma))


def update_precisions(spec: Specification, stream: Stream, state: State, data: Data) -> State:
    """The likelihood's precision for each row, given everything else."""
    (factors, response), (theta_star, gamma) = state, spec.effects(state)
    residuals = factor_target(state, data, gamma) - theta_star @ factors.scores
    errors = residuals * jnp.sqrt(data.response.weights) / response.sigma
    return State(factors, response._replace(precisions=spec.likelihood.draw_precisions(stream, errors)))


def update_sigma(
    spec: Specification, stream: Stream, sigma: Array, weights: Array, other: Array, log_density: Callable
) -> Float[Array, ""]:
    """Targets σ, where each row has the ``log_density`` of its variance, σ² / weight + ``other``."""

    def log_likelihood(square: Array) -> Array:
        return jnp.where(weights > 0, log_density(square * variances(weights) + other), 0).sum()

    return update_scale_on_grid(stream, sigma, log_likelihood, (weights > 0).sum(), spec.noise_prior)


def condition_on_y(
    residuals: Float[Array, " n"], drawn: Array, variance: Array, sigma: Array, weights: Array
) -> Float[Array, " n"]:
    """Potter's update: a normal draw that ignores y, plus this times its covariance with y, is given y.

    y has ``residuals`` at the draw's mean. The draw adds ``drawn`` to y, with this ``variance``.
    """
    total = sigma**2 + weights * variance
    return weights * (residuals - drawn / (1 + sigma / jnp.sqrt(total))) / total
