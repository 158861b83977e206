"""The half of the regression sweep that updates y's regression, given the factor model."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from pfr_numpyro.priors.regression import RegressionPrior
from pfr_numpyro.sweeps.protocol import Clock
from pfr_numpyro.sweeps.regression_state import (
    RegressionData,
    RegressionState,
    active_factors,
    predictors,
    response,
    theta_spread,
)
from pfr_numpyro.updates import regression_block as block
from pfr_numpyro.updates.probit import update_collapsed_latents
from pfr_numpyro.updates.relocation import relocate_scales
from pfr_numpyro.updates.scales import slice_local_scales

TARGET_ACCEPTANCE = 0.35
RELOCATIONS = int(os.environ.get("REL", 4))
LARGE_SCALES = float(os.environ.get("THR", 10))
LATENT_PASSES = 2


def scale_moves(count: int, binary: bool) -> Float[np.ndarray, "m count+1"]:
    """The directions of the Metropolis steps: each scale alone and, for a probit, two stretches.

    A probit's latent response is stretched alone, and together with all the scales.
    """
    moves = np.eye(count + 1)
    return np.vstack([moves, np.ones(count + 1)]) if binary else moves[:-1]


def untuned_steps(count: int, binary: bool) -> Float[np.ndarray, " m"]:
    """The logarithms of those steps' sizes before warm-up."""
    return np.full(len(scale_moves(count, binary)), -0.7)


def is_tall(n: int, p: int, k: int, c: int) -> bool:
    """Whether the rows outnumber the columns enough that compressing them pays."""
    return n > 2 * (p + k + c + 2)


def update_coefficients(
    key: PRNGKeyArray,
    state: RegressionState,
    data: RegressionData,
    clock: Clock,
    prior: RegressionPrior,
    binary: bool,
) -> RegressionState:
    """The global scales with all coefficients integrated out, then the coefficients, then local scales.

    Rows without a response are left out, so their latent responses must be drawn again before use.
    """
    scale_key, latent_key, alpha_key, relocation_key, draw_key, local_key = jax.random.split(key, 6)
    (n, p), k = data.X.shape, len(state.theta)
    priors = prior.global_scales(p, k, binary)
    active = active_factors(state, data)

    design = predictors(state, data)
    if prior.is_paper:
        design = (design - state.scores.T @ state.loadings) / state.psi
    blocks = [
        design,
        state.scores.T * active,
        data.covariates,
        response(state, data)[:, None],
        data.offset[:, None],
    ]
    count = jnp.asarray(n, float)
    if data.y_gaps is not None:
        blocks = [jnp.where(data.y_gaps[:, None], 0, part) for part in blocks]
        count -= data.y_gaps.sum()
    tall = is_tall(n, p, k, len(state.alpha))
    design, scores, covariates, y, offset = block.compress_rows(*blocks) if tall else blocks

    def gram(columns: Array, scale: Array) -> Array:
        scaled = columns * scale
        return scaled @ scaled.T

    # The paper's θ has no global scale of its own: its term comes last, with a scale fixed at 1.
    grams = {"sigma": jnp.eye(len(y)), "direct_scale": gram(design, state.direct_local_scale)}
    if k:
        grams["theta_scale"] = gram(scores, state.loading_scale * state.theta_local_scale)
    if "ridge_scale" in priors:
        grams["ridge_scale"] = design @ design.T if data.gram is None else data.gram
    system = block.Collapsed(
        jnp.stack(list(grams.values())), covariates, y[:, 0], offset[:, 0], count, prior.location_scale
    )
    moves = np.insert(scale_moves(len(priors), binary), [len(priors)] * (len(grams) - len(priors)), 0, axis=1)
    scales, stretch, factors, chances = block.update_global_scales(
        scale_key,
        system,
        jnp.array([state.scales.get(name, 1.0) for name in grams]),
        list(priors.values()),
        jnp.exp(state.log_steps)[:, None] * moves,
    )
    tuning = jnp.where(clock.warming_up, 2 / jnp.sqrt(clock.sweep + 10.0), 0)
    state = state._replace(
        scales={name: scales[index] for index, name in enumerate(priors)},
        log_steps=state.log_steps + tuning * (chances - TARGET_ACCEPTANCE),
    )

    if binary:
        state = state._replace(latent_y=stretch * response(state, data))
        system = system._replace(response=stretch * system.response)
        if not tall:
            latent = update_collapsed_latents(latent_key, system, factors, data.y, LATENT_PASSES)
            state, system = state._replace(latent_y=latent), system._replace(response=latent)
            factors = block.factorize(system, jnp.log(scales), jnp.zeros(()))

    alpha = block.draw_covariate_effects(jax.random.normal(alpha_key, state.alpha.shape), factors)
    target = system.response - system.offset - covariates @ alpha
    omega, local, root = state.scales["direct_scale"], state.direct_local_scale, factors.root
    # Lifting a large scale cancels most digits of a float32.
    if p > 1 and target.dtype == jnp.float64 and RELOCATIONS:
        covariance = block.marginal_covariance(system.grams, scales)
        threshold = max(p / LARGE_SCALES, 1.0)
        local, covariance = relocate_scales(
            relocation_key, local, omega, design, target, covariance, root, threshold, RELOCATIONS
        )
        root = block.cholesky(covariance)

    spread = theta_spread(state)
    terms = [(design, omega * local), (scores, spread * state.theta_local_scale)]
    if "ridge_scale" in priors:
        terms.append((design, jnp.full(p, state.scales["ridge_scale"])))
    direct, theta, *ridge = block.draw_coefficients(draw_key, root, target, state.scales["sigma"], terms)

    local = slice_local_scales(
        local_key,
        jnp.concatenate([local, state.theta_local_scale]),
        jnp.concatenate([direct / omega, theta / spread]),
        jnp.concatenate([jnp.full(size, prior.local_scale(size, binary).high) for size in (p, k)]),
    )
    return state._replace(
        alpha=alpha,
        direct=direct,
        theta=jnp.where(active, theta, 0),
        ridge=ridge[0] if ridge else None,
        direct_local_scale=local[:p],
        theta_local_scale=local[p:],
    )
