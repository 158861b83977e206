"""The priors of scales, and their updates: local scales, shared scales and noise."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from pfr_numpyro.core.random import draw_category, try_bounded_gamma
from pfr_numpyro.core.stream import Stream

HALF_CAUCHY = 0.5
STRAWDERMAN_BERGER = 1.0
GRID_POINTS = 16


class ScalePrior(NamedTuple):
    """The density ∝ s^(2 shape − 1) (1 + s²)^−(shape + tail) of a scale s in (low, high)."""

    shape: float = HALF_CAUCHY
    low: float = 0.0
    high: float = math.inf
    tail: float = 0.5

    def start_near(self, typical: float, rng: np.random.Generator) -> np.float64:
        """A random starting value inside the bounds."""
        return np.clip(typical * rng.lognormal(), 1.1 * self.low, 0.9 * self.high)


def log_scale_density(log_scale: Float[Array, "*batch"], prior: ScalePrior) -> Float[Array, "*batch"]:
    """The prior's log density for the scale's logarithm, up to a constant."""
    shape, low, high, tail = prior
    density = 2 * shape * log_scale - (shape + tail) * jnp.log1p(jnp.exp(2 * log_scale))
    return jnp.where((log_scale > jnp.log(low)) & (log_scale < jnp.log(high)), density, -jnp.inf)


def slice_local_scales(
    stream: Stream, scales: Float[Array, "*batch"], values: Float[Array, "*batch"], high: float = math.inf
) -> Float[Array, "*batch"]:
    """Targets s ∝ N(value; 0, s²) / (1 + s²) under ``high``, by slice sampling (Damien et al. 1999).

    Under the slice, the precision is a truncated exponential.
    """
    height, position = stream.uniform(2, *scales.shape)
    least_precision = high**-2.0
    width = (scales**-2 + 1 - height) / height - least_precision
    decay = jnp.maximum(values**2 / 2 * width, 1e-20)
    return jax.lax.rsqrt(least_precision - width * jnp.log1p(position * jnp.expm1(-decay)) / decay)


def update_scales(
    stream: Stream,
    scales: Float[Array, "*batch"],
    count: ArrayLike,
    sum_of_squares: Float[Array, "*batch"],
    shape: float,
    low: ArrayLike = 0.0,
) -> Float[Array, "*batch"]:
    """Targets s ∝ prior(s) s^−count exp(−sum_of_squares / 2s²).

    The prior is half-Cauchy or Strawderman–Berger, so an auxiliary gamma variable makes the precision
    conditionally gamma. The step is reversible, and can also serve as a Metropolis proposal.
    """
    uniforms, normals = stream.uniform(3, *scales.shape), stream.normal(2, *scales.shape)
    # Gamma(1) is an exponential, and Gamma(3/2) adds half a squared normal.
    auxiliary = (-jnp.log(uniforms[0]) + (2 * shape - 1) * normals[0] ** 2 / 2) / (1 + scales**-2)
    concentration, upper = (jnp.asarray(count) + 1) / 2, jnp.maximum(low, 1e-15) ** -2.0
    precision, success = try_bounded_gamma(
        concentration, sum_of_squares / 2 + auxiliary, upper, normals[1], uniforms[1:]
    )
    return jnp.where(success, jax.lax.rsqrt(precision), scales)


def update_scale_on_grid(
    stream: Stream,
    scale: Float[Array, "*batch"],
    log_likelihood: Callable[[Float[Array, "*batch"]], Float[Array, "*batch"]],
    count: Array | int,
    prior: ScalePrior,
) -> Float[Array, "*batch"]:
    """Targets s ∝ prior(s) exp(log_likelihood(s²)), which is about as narrow as ``count`` values make it.

    It is a Gibbs draw on a grid in log s, of random spacing, on which the current value has a random place.
    That makes it exact, where the fixed grid of Ritter and Tanner (1992) is not.
    """
    uniforms = stream.uniform(GRID_POINTS + 2, *scale.shape)
    finest = 0.5 / jnp.sqrt(jnp.maximum(count, 1))
    spacing, place = finest * (0.3 / finest) ** uniforms[-1], jnp.floor(uniforms[-2] * GRID_POINTS)
    grid = jnp.log(scale) + spacing * (jnp.arange(GRID_POINTS).reshape(-1, *[1] * scale.ndim) - place)
    log_density = log_scale_density(grid, prior) + jax.vmap(log_likelihood)(jnp.exp(2 * grid))
    return jnp.exp(jnp.log(scale) + spacing * (draw_category(log_density, uniforms[:-2]) - place))
