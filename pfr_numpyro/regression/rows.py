"""The part of the regression sweep that updates what belongs to each row: gaps, latents and scores."""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from pfr_numpyro.core.low_rank import solve_scores
from pfr_numpyro.core.scales import normal_log_likelihood, update_scale_on_grid
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.marginal import integrate_scores
from pfr_numpyro.regression.missing import impute_predictors
from pfr_numpyro.regression.prior import RegressionPrior, ScalePrior
from pfr_numpyro.regression.probit import signed_normal
from pfr_numpyro.regression.state import (
    RegressionData,
    RegressionState,
    effects,
    factor_target,
    fitted_values,
    predictors,
)


def update_rows(
    stream: Stream,
    state: RegressionState,
    data: RegressionData,
    prior: RegressionPrior,
    noise: ScalePrior,
    binary: bool,
) -> RegressionState:
    """σ, the latent responses and the scores, each with the later ones integrated out; then X's gaps.

    Drawn with σ held, any of them would absorb y's noise and keep σ where it is. The latent responses
    of y's gaps are not read, so a step before this one may leave them stale.
    """
    n = len(data.y)
    theta_star, gamma = effects(state, prior)
    marginal = integrate_scores(state.loadings, state.psi, state.x_mean, theta_star, gamma)
    fitted = fitted_values(state, data, marginal)

    def log_likelihood(variance: Array) -> Array:
        if binary:
            rows = log_ndtr(data.y * fitted / jnp.sqrt(variance))
        else:
            rows = normal_log_likelihood(data.y - fitted, variance)
        return rows if data.y_gaps is None else jnp.where(data.y_gaps, 0, rows)

    sigma = update_scale_on_grid(
        stream, state.scales["sigma"], marginal.factor_variance, log_likelihood, n, noise
    )
    residual_sd = jnp.sqrt(sigma**2 + marginal.factor_variance)
    latent = state.latent_y
    if binary:
        latent = signed_normal(stream.uniform(n), fitted, residual_sd, data.y)
    if latent is not None and data.y_gaps is not None:
        latent = jnp.where(data.y_gaps, fitted + residual_sd * stream.normal(n), latent)
    state = state._replace(latent_y=latent, scales={**state.scales, "sigma": sigma})

    if len(theta_star):
        linear = (predictors(state, data) @ marginal.weights.T - marginal.weights @ state.x_mean).T
        scores = solve_scores(
            marginal.precision + jnp.outer(theta_star, theta_star) / sigma**2,
            linear + jnp.outer(theta_star, factor_target(state, data, gamma)) / sigma**2,
            stream.normal(*linear.shape),
        )
        state = state._replace(scores=scores)
    return state if data.X_gaps is None else update_gaps(stream, state, data, prior, noise)


def update_gaps(
    stream: Stream, state: RegressionState, data: RegressionData, prior: RegressionPrior, noise: ScalePrior
) -> RegressionState:
    """σ with the gaps of X integrated out, then the gaps."""
    assert data.X_gaps is not None
    theta_star, gamma = effects(state, prior)
    expected = jnp.where(data.X_gaps, state.x_mean + state.scores.T @ state.loadings, data.X)
    residuals = factor_target(state._replace(filled_X=expected), data, gamma) - theta_star @ state.scores
    gap_variance = jnp.where(data.X_gaps, (state.psi * gamma) ** 2, 0).sum(1)
    sigma = update_scale_on_grid(
        stream,
        state.scales["sigma"],
        gap_variance,
        partial(normal_log_likelihood, residuals),
        len(residuals),
        noise,
    )
    filled = impute_predictors(stream, expected, data.X_gaps, state.psi, gamma, residuals, sigma)
    return state._replace(filled_X=filled, scales={**state.scales, "sigma": sigma})
