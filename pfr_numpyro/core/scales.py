"""Scales under the priors of ``ScalePrior``: local, shared and noise."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from pfr_numpyro.core.random import draw_category, try_bounded_gamma
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.prior import ScalePrior

GRID_POINTS = 16


def log_scale_density(log_scale: Float[Array, "*batch"], prior: ScalePrior) -> Float[Array, "*batch"]:
    """The prior's log density for the scale's logarithm, up to a constant."""
    shape, low, high = prior
    density = 2 * shape * log_scale - (shape + 0.5) * jnp.log1p(jnp.exp(2 * log_scale))
    return jnp.where((log_scale > jnp.log(low)) & (log_scale < jnp.log(high)), density, -jnp.inf)


def slice_local_scales(
    stream: Stream,
    scales: Float[Array, "*batch"],
    values: Float[Array, "*batch"],
    high: ArrayLike = jnp.inf,
) -> Float[Array, "*batch"]:
    """Half-Cauchy scales under ``high``, each of one normal value (Damien, Wakefield and Walker 1999).

    Under the slice, the precision is a truncated exponential.
    """
    height, position = stream.uniform(2, *scales.shape)
    least = jnp.asarray(high) ** -2.0
    width = (scales**-2 + 1 - height) / height - least
    decay = jnp.maximum(values**2 / 2 * width, 1e-20)
    return jax.lax.rsqrt(least - width * jnp.log1p(position * jnp.expm1(-decay)) / decay)


def update_scales(
    stream: Stream,
    scales: Float[Array, "*batch"],
    count: ArrayLike,
    sum_of_squares: Float[Array, "*batch"],
    shape: float,
    low: ArrayLike = 0.0,
    shrinkage: Float[Array, "*batch"] | None = None,
) -> Float[Array, "*batch"]:
    """Half-Cauchy or Strawderman–Berger scales above ``low``, each of ``count`` normal values.

    A gamma variable ν makes the precision conditionally gamma. With ``shrinkage`` the target has the
    further factor s exp(−shrinkage s²/2), which a Metropolis test accounts for.
    """
    uniforms = stream.uniform(4, *scales.shape)
    normals = stream.normal(2, *scales.shape)
    # Gamma(1) is an exponential, and Gamma(3/2) adds half a squared normal.
    nu = (-jnp.log(uniforms[0]) + (2 * shape - 1) * normals[0] ** 2 / 2) / (1 + scales**-2)
    upper = jnp.maximum(low, 1e-15) ** -2.0
    precision, accepted = try_bounded_gamma(
        (jnp.asarray(count) + 1) / 2, sum_of_squares / 2 + nu, upper, normals[1], uniforms[1:3]
    )
    proposal = jax.lax.rsqrt(precision)
    if shrinkage is not None:
        accepted &= jnp.log(uniforms[3] * scales / proposal) < shrinkage * (scales**2 - proposal**2) / 2
    return jnp.where(accepted, proposal, scales)


def update_scale_on_grid(
    stream: Stream,
    scale: Float[Array, ""],
    other_variance: Float[Array, "#n"],
    log_likelihood: Callable[[Float[Array, "grid #n"]], Float[Array, "grid n"]],
    count: Array | int,
    prior: ScalePrior,
) -> Float[Array, ""]:
    """A scale s, where each of ``count`` rows has a likelihood for s² + ``other_variance``.

    A Gibbs draw on a grid of random spacing, on which the current value has a random place.
    """
    uniforms = stream.uniform(GRID_POINTS + 2)
    finest = 0.5 / count**0.5
    spacing = finest * (0.3 / finest) ** uniforms[-1]
    grid = jnp.log(scale) + spacing * (jnp.arange(GRID_POINTS) - jnp.floor(uniforms[-2] * GRID_POINTS))
    variance = jnp.exp(2 * grid)[:, None] + other_variance
    log_density = log_scale_density(grid, prior) + log_likelihood(variance).sum(1)
    return jnp.exp(grid[draw_category(log_density, uniforms[:-2])])


def normal_log_likelihood(
    residuals: Float[Array, " n"], variance: Float[Array, "grid #n"]
) -> Float[Array, "grid n"]:
    return -(jnp.log(variance) + residuals**2 / variance) / 2
