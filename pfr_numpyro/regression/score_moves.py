"""Moves that shift or stretch the scores and leave every fitted value as it is.

Scores and loadings pin each other, so Gibbs steps alone barely move along these directions.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.core.scales import log_scale_density
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.prior import HALF_CAUCHY, ScalePrior


def draw_shift(
    stream: Stream,
    scores: Float[Array, "k n"],
    loadings: Float[Array, "k p"],
    means: Float[Array, " p"],
    location_scale: float,
) -> Float[Array, " k"]:
    """A shift c for F → F + 1 cᵀ and means → means − B c, or zero if the means' prior rejects it."""
    k, n = scores.shape
    noise = stream.normal(k + 2)
    shift = noise[:k] / n**0.5 - scores.mean(1)
    moved = shift @ loadings
    # Half the sum of two squared normals is an exponential.
    accept = (noise[k:] ** 2).sum() > moved @ (moved - 2 * means) / location_scale**2
    return jnp.where(accept, shift, 0)


def draw_stretch(
    stream: Stream,
    count: Array | int,
    sum_of_squares: Float[Array, "*batch"],
    scale: Float[Array, "*batch"],
) -> Float[Array, "*batch"]:
    """A multiplier for ``count`` scores, which divides their loadings and the half-Cauchy ``scale``."""
    uniforms = stream.uniform(2, *scale.shape)
    gamma, success = try_gamma(count / 2, stream.normal(*scale.shape), uniforms[0])
    stretch = jnp.sqrt(2 * gamma / sum_of_squares)
    new, old = log_scale_density(jnp.log(jnp.stack([scale / stretch, scale])), ScalePrior(HALF_CAUCHY))
    return jnp.where(success & (jnp.log(uniforms[1]) < new - old), stretch, 1)
