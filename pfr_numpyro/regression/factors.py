"""X's half of a regression: the factor model x_i = μ + Bᵀf_i + Ψz_i. It knows nothing of y.

Row i has a weight w_i, and its f_i and z_i are N(0, I / w_i). A row of weight zero is left out. Loadings are
factor-major, (k, p). Updates that must allow for other variables on the same scores take their loadings as
arguments. The scores depend on y, so their update is in ``rows``.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.group_moves import shear_factors
from pfr_numpyro.core.loadings import draw_normal, scan_factors
from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.core.scales import STRAWDERMAN_BERGER, ScalePrior, log_scale_density, update_scales
from pfr_numpyro.core.stream import Stream

SHEARS = 3


class FactorData(NamedTuple):
    """X has zeros in its ``gaps``, which is None if it has none. Only the first ``n_factors`` are in use.

    If the gaps are few, ``gap_places`` has their flat indices, and then some that are out of range. If few
    columns have any, ``gap_columns`` lists those likewise.
    """

    X: Float[Array, "n p"]
    weights: Float[Array, " n"]
    gaps: Bool[Array, "n p"] | None
    noise_floor: Float[Array, ""]
    n_factors: Int[Array, ""]
    gap_places: Int[Array, " place"] | None = None
    gap_columns: Int[Array, " listed"] | None = None

    def gap_noise(self, stream: Stream) -> Float[Array, "n p"]:
        """Standard normals in the gaps at least."""
        if self.gap_places is None:
            return stream.normal(*self.X.shape)
        noise = stream.normal(len(self.gap_places))
        return jnp.zeros(self.X.size).at[self.gap_places].set(noise, mode="drop").reshape(self.X.shape)

    @property
    def n_rows(self) -> Int[Array, ""]:
        return (self.weights > 0).sum()


class FactorState(NamedTuple):
    """``loading_scale`` is τ, for each factor or for all. ``loading_prior`` has any further parameters."""

    scores: Float[Array, "k n"]
    loadings: Float[Array, "k p"]
    loading_scale: Float[Array, "..."]
    x_mean: Float[Array, " p"]
    psi: Float[Array, " p"]
    filled_X: Float[Array, "n p"] | None = None
    loading_prior: Any = None

    def predictors(self, data: FactorData) -> Float[Array, "n p"]:
        return data.X if self.filled_X is None else self.filled_X

    def in_use(self, data: FactorData) -> Bool[Array, " k"]:
        return jnp.arange(len(self.scores)) < data.n_factors


def variances(weights: Float[Array, " n"]) -> Float[Array, " n"]:
    """1 / weight. A row that is left out gets one, which keeps whatever is drawn for it finite."""
    return jnp.where(weights > 0, 1 / weights, 1)


def score_statistics(state: FactorState, data: FactorData) -> tuple[Float[Array, "k k"], Float[Array, "k p"]]:
    """FᵀWF and FᵀW(X − 1μᵀ), which are sufficient for the loadings."""
    weighted = state.scores * data.weights
    cross = weighted @ state.predictors(data) - jnp.outer(weighted.sum(1), state.x_mean)
    return weighted @ state.scores.T, cross


def update_normal_loadings(
    stream: Stream, state: FactorState, data: FactorData, others: Float[Array, "k m"]
) -> FactorState:
    """Targets each factor's (τ_h, b_h) given the rest, where b_hj ~ N(0, τ_h²) and τ_h is half-Cauchy.

    τ_h takes a Metropolis step with b_h integrated out, and b_h is then normal. ``others`` are further values
    that are N(0, τ_h²).
    """
    k, p = state.loadings.shape
    (size, direction, height), noise = stream.uniform(3, k), stream.normal(k, p)
    # A scale is known to about 1/√p while its factor is needed, and hardly at all once it is not.
    steps = 4 * (2 * direction - 1) * (4 * p) ** (-size / 2)

    def redraw(h: Array, _: Array, precision: Array, linear: Array, scales: Array) -> tuple[Array, Array]:
        log_scales = jnp.log(scales[h]) + jnp.array([0, 1]) * steps[h]
        variance = jnp.exp(2 * log_scales)
        inflation = 1 + variance[:, None] * precision
        log_evidence = -(jnp.log(inflation) + linear**2 / precision / inflation).sum(1) / 2
        log_others = -others.shape[1] * log_scales - (others[h] ** 2).sum() / variance / 2
        old, new = log_scale_density(log_scales, ScalePrior()) + log_evidence + log_others
        variance = jnp.where(jnp.log(height[h]) < new - old, variance[1], variance[0])
        return draw_normal(precision + 1 / variance, linear, noise[h]), scales.at[h].set(jnp.sqrt(variance))

    gram, cross = score_statistics(state, data)
    loadings, scales = scan_factors(
        redraw, state.loadings, gram, cross, state.psi**-2, state.loading_scale, data.n_factors
    )
    return state._replace(loadings=loadings, loading_scale=scales)


def update_means_and_noise(
    stream: Stream, state: FactorState, data: FactorData, location_scale: float
) -> FactorState:
    """Draws μ from its normal conditional, then targets ψ given X alone, above the noise floor."""
    residuals, precision = state.predictors(data) - state.scores.T @ state.loadings, state.psi**-2
    mean_precision = data.weights.sum() * precision + location_scale**-2
    x_mean = draw_normal(mean_precision, data.weights @ residuals * precision, stream.normal(len(precision)))
    squares = (data.weights[:, None] * (residuals - x_mean) ** 2).sum(0)
    psi = update_scales(stream, state.psi, data.n_rows, squares, STRAWDERMAN_BERGER, data.noise_floor)
    return state._replace(x_mean=x_mean, psi=psi)


# Scores and loadings pin each other, so Gibbs steps alone barely move along the three directions below.
# Each draws a map of the factors from its conditional (Liu and Sabatti 2000), and changes no fitted value.


def shear(
    stream: Stream,
    state: FactorState,
    data: FactorData,
    others: Float[Array, "k m"],
    prior_sd: Float[Array, "k p+m"],
) -> tuple[FactorState, Float[Array, "k m"]]:
    """Mix a few factors into all the rest. The loadings and ``others`` are normal with ``prior_sd``."""
    k, p = state.loadings.shape
    sources = (stream.uniform(SHEARS) * data.n_factors).astype(int)
    loadings, gram = jnp.hstack([state.loadings, others]), state.scores * data.weights @ state.scores.T
    loadings, score_map = shear_factors(
        loadings, prior_sd**-2, gram, sources, stream.normal(SHEARS, k), data.n_factors
    )
    return state._replace(loadings=loadings[:, :p], scores=score_map @ state.scores), loadings[:, p:]


def shift(
    stream: Stream,
    state: FactorState,
    data: FactorData,
    others: Float[Array, "k m"],
    other_means: Float[Array, " m"],
    location_scale: float,
) -> tuple[FactorState, Float[Array, " m"]]:
    """f → f + c and μ → μ − Bᵀc. The scores' prior proposes c, and the means' prior may reject it."""
    (k, p), total = state.loadings.shape, data.weights.sum()
    offset = stream.normal(k) / jnp.sqrt(total) - state.scores @ data.weights / total
    means, change = jnp.append(state.x_mean, other_means), offset @ jnp.hstack([state.loadings, others])
    accept = jnp.log(stream.uniform()) < change @ (means - change / 2) / location_scale**2
    means, scores = means - accept * change, state.scores + accept * offset[:, None]
    return state._replace(scores=scores, x_mean=means[:p]), means[p:]


def stretch(
    stream: Stream, state: FactorState, data: FactorData, others: Float[Array, "k m"]
) -> tuple[FactorState, Float[Array, "k m"]]:
    """f → cf, and the loadings and τ over c. The scores' prior proposes c², and τ's prior may reject it."""
    scale, in_use = state.loading_scale, state.in_use(data)
    count, squares = data.n_rows, state.scores**2 @ data.weights
    if not scale.ndim:  # All factors share one τ, and so one c.
        count, squares, in_use = count * data.n_factors, squares @ in_use, in_use.any()
    uniforms = stream.uniform(2, *scale.shape)
    variate, success = try_gamma(count / 2, stream.normal(*scale.shape), uniforms[0])
    proposal = jnp.sqrt(2 * variate / squares)
    new, old = log_scale_density(jnp.log(jnp.stack([scale / proposal, scale])), ScalePrior())
    ratio = jnp.where(in_use & success & (jnp.log(uniforms[1]) < new - old), proposal, 1)
    column = ratio[..., None]
    moved = {"scores": state.scores * column, "loadings": state.loadings / column}
    return state._replace(**moved, loading_scale=scale / ratio), others / column
