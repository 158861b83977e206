"""NUTS's coordinates for the sites that our priors shrink.

A value is measured in units of its conditional standard deviation. It is thus non-centred where the prior
rules and centred where the data do, and its curvature stays near one however its scale moves.
"""

import jax.numpy as jnp
from jax import Array

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.kernel.blocks import Site

# The units settle before NUTS's last window, in which the mass matrix is learned.
LEARNING_SHARE = 0.4
LEARNING_RATE = 0.05


def unit_length(site: Site, information: Array) -> Array:
    """``information`` is the curvature of the log likelihood. Any value of it gives an exact sampler."""
    return site.spread / jnp.sqrt(1 + information * site.included * site.spread**2)


def learn_information(
    site: Site, information: Array, position: Array, gradient: Array, clock: Clock
) -> Array:
    """A running mean of the likelihood's squared gradient. Excluded entries borrow that of the others."""
    included, length = jnp.broadcast_to(site.included, position.shape), unit_length(site, information)
    squares = ((gradient - position * (length / site.spread) ** 2) / length) ** 2
    squares = jnp.where(included, squares, (included * squares).sum() / included.sum())
    learning = jnp.isfinite(squares) & (clock.sweep < LEARNING_SHARE * clock.num_warmup)
    return jnp.where(learning, information + LEARNING_RATE * (squares - information), information)
