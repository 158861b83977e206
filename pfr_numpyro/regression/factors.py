"""The half of the regression sweep that updates the factor model of X."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pfr_numpyro.core.group_moves import shear_factors
from pfr_numpyro.core.loadings import draw_normal, scan_factors
from pfr_numpyro.core.scales import log_scale_density, slice_local_scales, update_scales
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.prior import HALF_CAUCHY, STRAWDERMAN_BERGER, RegressionPrior, ScalePrior
from pfr_numpyro.regression.score_moves import draw_shift, draw_stretch
from pfr_numpyro.regression.state import (
    RegressionData,
    RegressionState,
    active_factors,
    effects,
    factor_target,
    predictors,
    theta_spread,
)

SHEARS = 3


def score_statistics(
    state: RegressionState, data: RegressionData
) -> tuple[Float[Array, "k k"], Float[Array, "k p"]]:
    """FᵀF and Fᵀ(X − 1 μᵀ)."""
    scores = state.scores
    return scores @ scores.T, scores @ predictors(state, data) - jnp.outer(scores.sum(1), state.x_mean)


def update_normal_loadings(stream: Stream, state: RegressionState, data: RegressionData) -> RegressionState:
    """The default prior's loadings, each factor's scale first with its loadings integrated out."""
    k, p = state.loadings.shape
    (size, direction, height), noise = stream.uniform(3, k), stream.normal(k, p)
    # A scale is known to about 1/√p while its factor is needed, and hardly at all once it is not.
    steps = 4 * (2 * direction - 1) * (4 * p) ** (-size / 2)
    unit_theta = state.theta / (state.scales["theta_scale"] * state.theta_local_scale)

    def redraw(
        factor: Array, _: Array, precision: Array, linear: Array, scales: Array
    ) -> tuple[Array, Array]:
        log_scales = jnp.log(scales[factor]) + jnp.array([0, 1]) * steps[factor]
        variance = jnp.exp(2 * log_scales)
        inflation = 1 + variance[:, None] * precision
        old, new = (
            log_scale_density(log_scales, ScalePrior(HALF_CAUCHY))
            - (jnp.log(inflation) + linear**2 / precision / inflation).sum(1) / 2
            - log_scales
            - unit_theta[factor] ** 2 / variance / 2
        )
        variance = jnp.where(jnp.log(height[factor]) < new - old, variance[1], variance[0])
        drawn = draw_normal(precision + 1 / variance, linear, noise[factor])
        return drawn, scales.at[factor].set(jnp.sqrt(variance))

    loadings, scales = scan_factors(
        redraw,
        state.loadings,
        *score_statistics(state, data),
        state.psi**-2,
        state.loading_scale,
        data.n_factors,
    )
    return state._replace(loadings=loadings, loading_scale=scales)


def update_horseshoe_loadings(
    stream: Stream, state: RegressionState, data: RegressionData, prior: RegressionPrior
) -> RegressionState:
    """The paper's loadings, each factor's together with its θ, then their local scales and τ.

    y speaks of a factor's loadings through one number, so a draw from X alone is corrected along γ.
    """
    assert state.loading_local_scale is not None
    k, p = state.loadings.shape
    noise = stream.normal(k, p + 2)
    theta_star, gamma = effects(state, prior)
    gram, cross = score_statistics(state, data)
    projected = state.scores @ factor_target(state, data, gamma)
    prior_precision = (state.loading_scale[:, None] * state.loading_local_scale) ** -2
    theta_variance = (theta_spread(state) * state.theta_local_scale) ** 2

    def redraw(h: Array, _: Array, precision: Array, linear: Array, theta_star: Array) -> tuple[Array, Array]:
        precision += prior_precision[h]
        free = draw_normal(precision, linear, noise[h, 2:])
        estimate = theta_star[h] + (projected[h] - gram[h] @ theta_star) / gram[h, h]
        error = state.scales["sigma"] ** 2 / gram[h, h]
        total = error + theta_variance[h]
        pull = gamma / precision
        new = free - pull * (estimate + gamma @ free + jnp.sqrt(total) * noise[h, 0]) / (total + gamma @ pull)
        share = theta_variance[h] / total
        theta = (estimate + gamma @ new) * share + jnp.sqrt(error * share) * noise[h, 1]
        return new, theta_star.at[h].set(theta - gamma @ new)

    loadings, theta_star = scan_factors(
        redraw, state.loadings, gram, cross, state.psi**-2, theta_star, data.n_factors
    )
    active = active_factors(state, data)
    theta = jnp.where(active, theta_star + loadings @ gamma, 0)
    tau = state.loading_scale[0]
    local = slice_local_scales(stream, state.loading_local_scale, loadings / tau)
    local = jnp.where(active[:, None], local, 1)
    squares = ((loadings / local) ** 2).sum() + ((theta / state.theta_local_scale) ** 2).sum()
    tau = update_scales(stream, tau, data.n_factors * (p + 1), squares, HALF_CAUCHY)
    return state._replace(
        loadings=loadings, theta=theta, loading_local_scale=local, loading_scale=jnp.full(k, tau)
    )


def update_means_and_noise(
    stream: Stream, state: RegressionState, data: RegressionData, prior: RegressionPrior
) -> RegressionState:
    """μ, then ψ. The paper's λ = γ ψ moves with ψ, which leaves y's likelihood unchanged."""
    n, p = data.X.shape
    residuals = predictors(state, data) - state.scores.T @ state.loadings
    precision = state.psi**-2
    x_mean = draw_normal(
        n * precision + prior.location_scale**-2,
        residuals.sum(0) * precision,
        stream.normal(p),
    )
    shrinkage = None
    if prior.is_paper:
        shrinkage = (
            precision * (state.direct / (state.scales["direct_scale"] * state.direct_local_scale)) ** 2
        )
    squares = ((residuals - x_mean) ** 2).sum(0)
    psi = update_scales(stream, state.psi, n, squares, STRAWDERMAN_BERGER, data.noise_floor, shrinkage)
    direct = state.direct * psi / state.psi if prior.is_paper else state.direct
    return state._replace(x_mean=x_mean, psi=psi, direct=direct)


def shear(stream: Stream, state: RegressionState, data: RegressionData) -> RegressionState:
    """Mix a few factors into all the others. θ moves as one more variable's loadings."""
    local = jnp.ones_like(state.loadings) if state.loading_local_scale is None else state.loading_local_scale
    spread = jnp.column_stack(
        [state.loading_scale[:, None] * local, theta_spread(state) * state.theta_local_scale]
    )
    moved, score_map = shear_factors(
        jnp.column_stack([state.loadings, state.theta]),
        spread**-2,
        state.scores @ state.scores.T,
        (stream.uniform(SHEARS) * data.n_factors).astype(int),
        stream.normal(SHEARS, len(state.theta)),
        data.n_factors,
    )
    return state._replace(loadings=moved[:, :-1], theta=moved[:, -1], scores=score_map @ state.scores)


def move_factors(
    stream: Stream, state: RegressionState, data: RegressionData, prior: RegressionPrior
) -> RegressionState:
    """Shear, shift and stretch the scores against the means and the loadings."""
    state = shear(stream, state, data)
    n = len(data.y)
    theta_star, _ = effects(state, prior)
    means = jnp.append(state.x_mean, state.alpha[0])
    loadings = jnp.column_stack([state.loadings, theta_star])
    shift = draw_shift(stream, state.scores, loadings, means, prior.location_scale)
    means -= shift @ loadings
    scores = state.scores + shift[:, None]

    squares = (scores**2).sum(1)
    if prior.is_paper:
        active_squares = squares @ active_factors(state, data)
        stretch = draw_stretch(stream, n * data.n_factors, active_squares, state.loading_scale[0])[None]
    else:
        stretch = jnp.where(
            active_factors(state, data), draw_stretch(stream, n, squares, state.loading_scale), 1
        )
    return state._replace(
        x_mean=means[:-1],
        alpha=state.alpha.at[0].set(means[-1]),
        scores=scores * stretch[:, None],
        loadings=state.loadings / stretch[:, None],
        theta=state.theta / stretch,
        loading_scale=state.loading_scale / stretch,
    )
