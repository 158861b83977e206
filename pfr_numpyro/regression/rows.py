"""The updates of what belongs to each row: the likelihood's latent variables, the scores and X's gaps.

Drawn with σ held, any of them would absorb y's noise and keep σ where it is. So σ is drawn just before
them, with them integrated out.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jaxtyping import Float

from pfr_numpyro.core.low_rank import cholesky, score_posterior, solve_scores
from pfr_numpyro.core.scales import update_scale_on_grid
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.likelihoods.base import normal_log_density
from pfr_numpyro.regression.specification import Specification
from pfr_numpyro.regression.state import RegressionData, RegressionState, factor_target, known_mean


def noise_variance(squared_sigma: Float[Array, ""], weights: Float[Array, " n"]) -> Float[Array, " n"]:
    """σ² / weight, with a finite value for the rows that are left out."""
    return squared_sigma * jnp.where(weights > 0, 1 / weights, 1)


def update_scores(
    spec: Specification, stream: Stream, state: RegressionState, data: RegressionData
) -> RegressionState:
    """σ and any latent response given X alone, then the scores from their normal conditional given X and y."""
    (factors, response), y = state, data.response.y
    (theta_star, gamma), weights = spec.effects(state), response.row_weights(data.response)
    posterior, row_variance = score_posterior(factors.loadings, factors.psi**-2), data.factors.row_variance
    linear = (
        factors.predictors(data.factors) @ posterior.projection.T - posterior.projection @ factors.x_mean
    ).T
    # The covariance of a row's scores with its response, given x, at unit weight.
    covariance = cho_solve((cholesky(posterior.precision), True), theta_star)
    known = known_mean(state, data, gamma)
    fitted, factor_variance = known + covariance @ linear, covariance @ theta_star * row_variance

    def log_density(variance: Array) -> Array:
        return spec.likelihood.log_density(y, fitted, variance + factor_variance)

    response = response._replace(sigma=_update_sigma(spec, stream, response.sigma, weights, log_density))
    if response.latent_y is not None:
        sd = jnp.sqrt(noise_variance(response.sigma**2, weights) + factor_variance)
        response = response._replace(latent_y=spec.likelihood.draw_latent_y(stream, y, fitted, sd))
    if spec.n_factors:
        scores = solve_scores(
            posterior.precision, linear, stream.normal(*linear.shape) * jnp.sqrt(row_variance)
        )
        residuals = response.working_y(data.response) - known - theta_star @ scores
        correction = _correction(stream, residuals, factor_variance, response.sigma, weights)
        factors = factors._replace(scores=scores + jnp.outer(covariance, row_variance * correction))
    return RegressionState(factors, response)


def update_gaps(
    spec: Specification, stream: Stream, state: RegressionState, data: RegressionData
) -> RegressionState:
    """σ with the gaps of X integrated out, then the gaps from their normal conditional given the scores and y."""
    (factors, response), gaps = state, data.factors.gaps
    assert gaps is not None
    (theta_star, gamma), weights = spec.effects(state), response.row_weights(data.response)
    expected = jnp.where(gaps, factors.x_mean + factors.scores.T @ factors.loadings, data.factors.X)
    at_expected = state._replace(factors=factors._replace(filled_X=expected))
    residuals = factor_target(at_expected, data, gamma) - theta_star @ factors.scores
    gap_sd = jnp.where(gaps, jnp.outer(jnp.sqrt(data.factors.row_variance), factors.psi), 0)
    gap_variance = ((gap_sd * gamma) ** 2).sum(1)

    def log_density(variance: Array) -> Array:
        return normal_log_density(residuals, variance + gap_variance)

    sigma = _update_sigma(spec, stream, response.sigma, weights, log_density)
    deviations = gap_sd * stream.normal(*gaps.shape)
    correction = _correction(stream, residuals - deviations @ gamma, gap_variance, sigma, weights)
    filled = expected + deviations + correction[:, None] * gap_sd**2 * gamma
    return RegressionState(factors._replace(filled_X=filled), response._replace(sigma=sigma))


def update_precisions(
    spec: Specification, stream: Stream, state: RegressionState, data: RegressionData
) -> RegressionState:
    """The likelihood's precision for each row, given everything else."""
    (factors, response), (theta_star, gamma) = state, spec.effects(state)
    residuals = factor_target(state, data, gamma) - theta_star @ factors.scores
    errors = residuals * jnp.sqrt(data.response.weights) / response.sigma
    return state._replace(
        response=response._replace(precisions=spec.likelihood.draw_precisions(stream, errors))
    )


def _update_sigma(
    spec: Specification, stream: Stream, sigma: Array, weights: Array, log_density: Callable[[Array], Array]
) -> Array:
    """``log_density`` gives each row's likelihood of its noise variance."""

    def log_likelihood(squared_sigma: Array) -> Array:
        return jnp.where(weights > 0, log_density(noise_variance(squared_sigma, weights)), 0).sum()

    return update_scale_on_grid(stream, sigma, log_likelihood, (weights > 0).sum(), spec.noise_prior)


def _correction(stream: Stream, residuals: Array, variance: Array, sigma: Array, weights: Array) -> Array:
    """Conditioning by kriging: a draw that ignores y, plus this times its covariance with y, is one given y.

    ``residuals`` are y's at that draw, whose effect on y has this ``variance``.
    """
    noise = sigma * jnp.sqrt(weights) * stream.normal(len(weights))
    return (weights * residuals - noise) / (sigma**2 + weights * variance)
