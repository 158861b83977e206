"""Coefficients that are exactly zero or else drawn from a slab: their conditionals and local scales."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from pfr_numpyro.core.loadings import draw_normal
from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.core.scales import slice_local_scales
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import log_bayes_factor

# A trial fails under 5% of the time, so all of these fail less often than float64 can resolve.
GAMMA_TRIALS = 13


def two_sided_evidence(precision: Array, linear: Array, variance: Array, location: Array) -> Array:
    """The log Bayes factor of an even mixture of N(±location, variance) against zero."""
    inflation = 1 + variance * precision
    tilt = location * linear / inflation
    shift = jnp.logaddexp(tilt, -tilt) - jnp.log(2) - location**2 * precision / inflation / 2
    return log_bayes_factor(precision, linear, variance) + shift


def draw_point_mass(
    log_odds: ArrayLike,
    precision: Float[Array, "*batch"],
    linear: Float[Array, "*batch"],
    variance: Float[Array, "*batch"],
    uniform: Float[Array, "*batch"],
    noise: Float[Array, "*batch"],
    location: Float[Array, "*batch"] | None = None,
) -> Float[Array, "*batch"]:
    """Independent b ∝ exp(linear b − precision b² / 2) × prior. The slab's ``log_odds`` may be infinite.

    The slab is N(0, variance) or, with a ``location``, an even mixture of N(±location, variance).
    """
    if location is None:
        chance = jax.nn.sigmoid(log_odds + log_bayes_factor(precision, linear, variance))
    else:
        chance = jax.nn.sigmoid(log_odds + two_sided_evidence(precision, linear, variance, location))
        upper = jax.nn.sigmoid(2 * location * linear / (1 + variance * precision))
        linear += jnp.where(uniform < chance * upper, location, -location) / variance
    return jnp.where(uniform < chance, draw_normal(precision + 1 / variance, linear, noise), 0)


def update_slab_local_scales(
    stream: Stream, scales: Float[Array, "*batch"], values: Float[Array, "*batch"], high: float = math.inf
) -> Float[Array, "*batch"]:
    """As ``slice_local_scales``. A value that is zero says nothing, so its scale is a prior draw."""
    from_prior = jnp.tan(stream.uniform(*scales.shape) * math.atan(high))
    return jnp.where(values == 0, jnp.abs(from_prior), slice_local_scales(stream, scales, values, high))


def point_mass_sites(name: str, values: Any, slab_draws: Any) -> dict[str, Any]:
    """The indicator and slab sites, in NumPy or JAX. Behind each zero stands one of ``slab_draws``."""
    return {f"{name}_included": 1 * (values != 0), f"{name}_slab": values + (values == 0) * slab_draws}


def log_gammas(stream: Stream, concentration: Float[Array, " m"]) -> Float[Array, " m"]:
    """Logarithms of unit-rate gammas, which stay finite for concentrations near zero."""
    size = len(concentration)
    trials, success = try_gamma(
        concentration + 1, stream.normal(GAMMA_TRIALS, size), stream.uniform(GAMMA_TRIALS, size)
    )
    boosted = jnp.take_along_axis(trials, success.argmax(0)[None], 0)[0]
    return jnp.log(boosted) + jnp.log(stream.uniform(size)) / concentration
