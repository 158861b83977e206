"""Missing predictors, given the factors and the response."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from pfr_numpyro.core.stream import Stream


def impute_predictors(
    stream: Stream,
    expected: Float[Array, "n p"],
    gaps: Bool[Array, "n p"],
    psi: Float[Array, " p"],
    gamma: Float[Array, " p"],
    residuals: Float[Array, " n"],
    sigma: Float[Array, ""],
) -> Float[Array, "n p"]:
    """Draw the gaps of X. ``expected`` has their means given the factors, and y has ``residuals`` there.

    A draw from the factor model alone is corrected along the one direction that y speaks of.
    """
    noise = stream.normal(len(expected), len(psi) + 1)
    deviations = jnp.where(gaps, psi * noise[:, 1:], 0)
    pull = jnp.where(gaps, psi**2 * gamma, 0)
    surprise = (residuals - deviations @ gamma - sigma * noise[:, 0]) / (sigma**2 + pull @ gamma)
    return expected + deviations + surprise[:, None] * pull
