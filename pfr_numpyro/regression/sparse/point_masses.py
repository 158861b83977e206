"""Coefficients that are exactly zero or else drawn from a slab, and the rates at which they are not zero."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from pfr_numpyro.core.loadings import draw_normal
from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.core.scales import slice_local_scales
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.sparse.prior import Rate

# A trial fails under 5% of the time, so all of these fail less often than float64 can resolve.
GAMMA_TRIALS = 13


def slab_evidence(precision: Array, linear: Array, variance: Array) -> Array:
    """The log Bayes factor of N(0, variance) against zero, for a likelihood with these terms."""
    inflation = 1 + variance * precision
    return (variance * linear**2 / inflation - jnp.log(inflation)) / 2


def two_sided_evidence(precision: Array, linear: Array, variance: Array, place: Array) -> Array:
    """The same for an even mixture of N(±place, variance)."""
    inflation = 1 + variance * precision
    tilt = place * linear / inflation
    shift = jnp.logaddexp(tilt, -tilt) - jnp.log(2) - place**2 * precision / inflation / 2
    return slab_evidence(precision, linear, variance) + shift


def draw_point_mass(
    log_odds: ArrayLike,
    precision: Float[Array, "*batch"],
    linear: Float[Array, "*batch"],
    variance: Float[Array, "*batch"],
    uniform: Float[Array, "*batch"],
    noise: Float[Array, "*batch"],
    place: Float[Array, "*batch"] | None = None,
) -> Float[Array, "*batch"]:
    """Independent coefficients, each from the slab with prior ``log_odds``, which may be infinite.

    The slab is N(0, variance) or, with a ``place``, an even mixture of N(±place, variance).
    """
    if place is None:
        chance = jax.nn.sigmoid(log_odds + slab_evidence(precision, linear, variance))
    else:
        chance = jax.nn.sigmoid(log_odds + two_sided_evidence(precision, linear, variance, place))
        upper = jax.nn.sigmoid(2 * place * linear / (1 + variance * precision))
        linear += jnp.where(uniform < chance * upper, place, -place) / variance
    return jnp.where(uniform < chance, draw_normal(precision + 1 / variance, linear, noise), 0)


def scan_point_masses(
    stream: Stream,
    coefficients: Float[Array, " p"],
    design: Float[Array, "n p"],
    target: Float[Array, " n"],
    sigma: Float[Array, ""],
    variances: Float[Array, " p"],
    log_odds: Float[Array, " p"],
) -> Float[Array, " p"]:
    """Each coefficient of a regression in turn, given the others, in O(np) for all."""
    columns = design.T / sigma

    def update(residuals: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        column, old, precision, odds, *rest = inputs
        new = draw_point_mass(odds, precision, column @ residuals + precision * old, *rest)
        return residuals - column * (new - old), new

    randoms = stream.uniform(len(columns)), stream.normal(len(columns))
    inputs = (columns, coefficients, (columns**2).sum(1), log_odds, variances, *randoms)
    return lax.scan(update, target / sigma - coefficients @ columns, inputs)[1]


def inclusion_log_odds(rate: Rate, included: ArrayLike, size: ArrayLike) -> Array:
    """The prior log odds of one of ``size`` indicators, when ``included`` of the others are on."""
    if not rate.learned:
        return jnp.log(rate.included / rate.excluded)
    return jnp.log((rate.included + included) / jnp.maximum(rate.excluded + size - 1 - included, 1e-30))


def log_gammas(stream: Stream, concentration: Float[Array, " m"]) -> Float[Array, " m"]:
    """Logarithms of unit-rate gammas, which stay finite for concentrations near zero."""
    size = len(concentration)
    trials, success = try_gamma(
        concentration + 1, stream.normal(GAMMA_TRIALS, size), stream.uniform(GAMMA_TRIALS, size)
    )
    boosted = jnp.take_along_axis(trials, success.argmax(0)[None], 0)[0]
    return jnp.log(boosted) + jnp.log(stream.uniform(size)) / concentration


def update_slab_local_scales(
    stream: Stream, scales: Float[Array, "*batch"], values: Float[Array, "*batch"], high: ArrayLike = jnp.inf
) -> Float[Array, "*batch"]:
    """Half-Cauchy scales under ``high``. A value that is zero says nothing, so its scale is a prior draw."""
    from_prior = jnp.tan(stream.uniform(*scales.shape) * jnp.arctan(high))
    return jnp.where(values == 0, jnp.abs(from_prior), slice_local_scales(stream, scales, values, high))
