"""The part of the regression sweep that updates what belongs to each row: gaps, latents and scores."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from pfr_numpyro.marginal import integrate_scores
from pfr_numpyro.priors.regression import RegressionPrior, ScalePrior
from pfr_numpyro.sweeps.regression_state import (
    RegressionData,
    RegressionState,
    effects,
    factor_target,
    fitted_values,
    predictors,
    response,
)
from pfr_numpyro.updates.missing import impute_predictors
from pfr_numpyro.updates.probit import signed_normal
from pfr_numpyro.updates.random import open_uniform
from pfr_numpyro.updates.scales import update_noise_scale
from pfr_numpyro.updates.scores import draw_scores


def update_latent_response(
    key: PRNGKeyArray, state: RegressionState, data: RegressionData, prior: RegressionPrior, signed: bool
) -> RegressionState:
    """Draw y's gaps and, if ``signed``, a probit's other latent responses, given everything else."""
    gap_key, sign_key = jax.random.split(key)
    theta_star, gamma = effects(state, prior)
    latent, sigma = response(state, data), state.scales["sigma"]
    mean = latent - factor_target(state, data, gamma) + theta_star @ state.scores
    if signed:
        latent = signed_normal(open_uniform(sign_key, mean.shape), mean, sigma, data.y)
    if data.y_gaps is not None:
        latent = jnp.where(data.y_gaps, mean + sigma * jax.random.normal(gap_key, mean.shape), latent)
    return state._replace(latent_y=latent)


def update_gaps(
    key: PRNGKeyArray, state: RegressionState, data: RegressionData, prior: RegressionPrior, noise: ScalePrior
) -> RegressionState:
    """σ with the gaps of X integrated out, since they could otherwise absorb y's noise, then the gaps."""
    assert data.X_gaps is not None
    sigma_key, gap_key = jax.random.split(key)
    theta_star, gamma = effects(state, prior)
    expected = jnp.where(data.X_gaps, state.x_mean + state.scores.T @ state.loadings, data.X)
    residuals = factor_target(state._replace(filled_X=expected), data, gamma) - theta_star @ state.scores
    gap_variance = jnp.where(data.X_gaps, (state.psi * gamma) ** 2, 0).sum(1)
    sigma = update_noise_scale(sigma_key, state.scales["sigma"], residuals, gap_variance, noise)
    filled = impute_predictors(gap_key, expected, data.X_gaps, state.psi, gamma, residuals, sigma)
    return state._replace(filled_X=filled, scales={**state.scales, "sigma": sigma})


def update_scores(
    key: PRNGKeyArray, state: RegressionState, data: RegressionData, prior: RegressionPrior, noise: ScalePrior
) -> RegressionState:
    """σ with the scores integrated out, since they could otherwise absorb y's noise, then the scores."""
    sigma_key, score_key = jax.random.split(key)
    theta_star, gamma = effects(state, prior)
    marginal = integrate_scores(state.loadings, state.psi, state.x_mean, theta_star, gamma)
    residuals = response(state, data) - fitted_values(state, data, marginal)
    sigma = update_noise_scale(
        sigma_key, state.scales["sigma"], residuals, marginal.factor_variance[None], noise
    )
    linear = marginal.weights @ predictors(state, data).T - (marginal.weights @ state.x_mean)[:, None]
    scores = draw_scores(
        score_key,
        marginal.precision + jnp.outer(theta_star, theta_star) / sigma**2,
        linear + jnp.outer(theta_star, factor_target(state, data, gamma)) / sigma**2,
    )
    return state._replace(scores=scores, scales={**state.scales, "sigma": sigma})
