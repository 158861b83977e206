"""The half of the regression sweep that updates y's regression, given the factor model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.scales import slice_local_scales
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression import collapsed as block
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.probit import update_collapsed_latents
from pfr_numpyro.regression.relocation import relocate_scales
from pfr_numpyro.regression.state import (
    RegressionData,
    RegressionState,
    active_factors,
    direct_design,
    response,
    theta_spread,
)

TARGET_ACCEPTANCE = 0.35
RELOCATIONS = 4
# A local scale counts as large above p over this, which about six half-Cauchy scales exceed.
LARGE_SCALES = 10


def scale_moves(count: int, binary: bool) -> Float[np.ndarray, "m count+1"]:
    """The directions of the Metropolis steps: each scale alone and, for a probit, two stretches.

    A probit's latent response is stretched together with σ, and together with all the scales.
    """
    moves = np.eye(count + 1)
    return np.vstack([moves[:-1], moves[0] + moves[-1], np.ones(count + 1)]) if binary else moves[:-1]


def untuned_steps(count: int, binary: bool) -> Float[np.ndarray, " m"]:
    """The logarithms of those steps' sizes before warm-up."""
    return np.full(len(scale_moves(count, binary)), -0.7)


def is_tall(shape: tuple[int, ...], other_columns: int) -> bool:
    """Whether the rows outnumber the columns enough that compressing them pays."""
    return shape[0] > 2 * (shape[1] + other_columns + 2)


class Columns(NamedTuple):
    """y's regression as rows of numbers: zero for a row without a response, and compressed if tall."""

    design: Float[Array, "m p"]
    scores: Float[Array, "m k"]
    covariates: Float[Array, "m c"]
    response: Float[Array, " m"]
    offset: Float[Array, " m"]
    observed: Float[Array, ""]
    tall: bool


def regression_columns(state: RegressionState, data: RegressionData, prior: RegressionPrior) -> Columns:
    design = direct_design(state, data, prior)
    scores = state.scores.T * active_factors(state, data)
    blocks = [design, scores, data.covariates, response(state, data)[:, None], data.offset[:, None]]
    observed = jnp.asarray(len(design), float)
    if data.y_gaps is not None:
        blocks = [jnp.where(data.y_gaps[:, None], 0, part) for part in blocks]
        observed -= data.y_gaps.sum()
    tall = is_tall(design.shape, len(state.theta) + len(state.alpha))
    design, scores, covariates, y, offset = block.compress_rows(*blocks) if tall else blocks
    return Columns(design, scores, covariates, y[:, 0], offset[:, 0], observed, tall)


def gram(columns: Float[Array, "m d"], scale: Float[Array, " d"]) -> Float[Array, "m m"]:
    scaled = columns * scale
    return scaled @ scaled.T


def update_collapsed(
    stream: Stream,
    state: RegressionState,
    data: RegressionData,
    clock: Clock,
    columns: Columns,
    grams: dict[str, Float[Array, "m m"]],
    prior: RegressionPrior,
    binary: bool,
) -> tuple[RegressionState, Float[Array, " m"], Float[Array, "m m"], Float[Array, "m m"]]:
    """The global scales, a probit's latent responses and α, with the other coefficients integrated out.

    ``grams`` has each term's Gram matrix under the name of its global scale. A name that the prior
    lacks has its scale fixed at 1. Also returns what is left of y for those terms and the noise, and its
    covariance's Cholesky factor and the covariance itself.
    """
    priors = prior.global_scales(len(state.psi), len(state.theta), binary)
    grams = {"sigma": jnp.eye(len(columns.response)), **grams}
    names = [*priors, *(name for name in grams if name not in priors)]
    system = block.Collapsed(
        [grams[name] for name in names],
        columns.covariates,
        columns.response,
        columns.offset,
        columns.observed,
        prior.location_scale,
    )
    moves = np.insert(scale_moves(len(priors), binary), [len(priors)] * (len(names) - len(priors)), 0, axis=1)
    scales, stretch, factors, chances = block.update_global_scales(
        stream,
        system,
        jnp.array([state.scales.get(name, 1.0) for name in names]),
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
        if not columns.tall:
            latent, factors = update_collapsed_latents(stream, system, factors, data.y)
            state, system = state._replace(latent_y=latent), system._replace(response=latent)

    alpha = block.draw_covariate_effects(stream.normal(len(state.alpha)), factors)
    target = system.response - system.offset - system.covariates @ alpha
    return state._replace(alpha=alpha), target, factors.root, block.marginal_covariance(system.grams, scales)


def undo_if_singular(state: RegressionState, before: RegressionState) -> RegressionState:
    """A rare excursion of a scale makes y's covariance singular in float32.

    The coefficients' block is left out for such scales, and later steps soon bring them back.
    """
    if state.direct.dtype != jnp.float32:
        return state
    usable = jnp.isfinite(state.direct).all()
    return jax.tree.map(lambda new, old: old if new is old else jnp.where(usable, new, old), state, before)


def update_coefficients(
    stream: Stream,
    state: RegressionState,
    data: RegressionData,
    clock: Clock,
    prior: RegressionPrior,
    binary: bool,
) -> RegressionState:
    """The global scales with all coefficients integrated out, then the coefficients, then local scales.

    Rows without a response are left out, so their latent responses must be drawn again before use.
    """
    before, p, k = state, len(state.psi), len(state.theta)
    columns = regression_columns(state, data, prior)
    design, local = columns.design, state.direct_local_scale
    grams = {"direct_scale": gram(design, local)}
    if k:
        grams["theta_scale"] = gram(columns.scores, state.loading_scale * state.theta_local_scale)
    if state.ridge is not None:
        grams["ridge_scale"] = design @ design.T if data.gram is None else data.gram
    state, target, root, covariance = update_collapsed(
        stream, state, data, clock, columns, grams, prior, binary
    )

    omega, spread = state.scales["direct_scale"], theta_spread(state)
    if p > 1:
        threshold = max(p / LARGE_SCALES, 1.0)
        local, covariance = relocate_scales(
            stream,
            local,
            omega,
            state.scales["sigma"],
            design,
            target,
            covariance,
            root,
            threshold,
            RELOCATIONS,
        )
        root = block.cholesky(covariance)

    parts = (
        [omega * local] if state.ridge is None else [omega * local, jnp.full(p, state.scales["ridge_scale"])]
    )
    terms = [(design, jnp.stack(parts)), (columns.scores, (spread * state.theta_local_scale)[None])]
    (direct, *ridge), (theta,) = block.draw_coefficients(stream, root, target, state.scales["sigma"], terms)

    state = state._replace(
        direct=direct, theta=theta, ridge=ridge[0] if ridge else None, direct_local_scale=local
    )
    state = undo_if_singular(state, before)
    omega, spread = state.scales["direct_scale"], theta_spread(state)

    local = slice_local_scales(
        stream,
        jnp.concatenate([state.direct_local_scale, state.theta_local_scale]),
        jnp.concatenate([state.direct / omega, state.theta / spread]),
        np.repeat([prior.local_scale(p, binary).high, prior.theta_local_scale(binary).high], [p, k]),
    )
    return state._replace(
        theta=jnp.where(active_factors(state, data), state.theta, 0),
        direct_local_scale=local[:p],
        theta_local_scale=local[p:],
    )
