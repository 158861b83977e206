"""Loadings, one factor at a time and all variables at once, from sufficient statistics."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

type Redraw[Carry] = Callable[[Array, Array, Array, Array, Carry], tuple[Array, Carry]]


def scan_factors[Carry](
    redraw: Redraw[Carry],
    loadings: Float[Array, "k p"],
    gram: Float[Array, "k k"],
    cross: Float[Array, "k p"],
    noise_precision: Float[Array, " p"],
    carry: Carry,
    count: Int[Array, ""] | int | None = None,
) -> tuple[Float[Array, "k p"], Carry]:
    """Replace the first ``count`` factors' loadings in turn, in O(pk²).

    ``gram`` is FᵀF and ``cross`` is FᵀX. ``redraw(factor, current, precision, linear, carry)`` gets the
    precision and linear term of X's likelihood for that factor's p loadings, and returns their new
    values and the carry.
    """

    def update(factor: Array, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        loadings, carry = state
        current, own = loadings[factor], gram[factor, factor]
        linear = (cross[factor] - gram[factor] @ loadings + own * current) * noise_precision
        new, carry = redraw(factor, current, own * noise_precision, linear, carry)
        return loadings.at[factor].set(new), carry

    if len(loadings) == 0:
        return loadings, carry
    return lax.fori_loop(0, len(loadings) if count is None else count, update, (loadings, carry))


def draw_normal(
    precision: Float[Array, " p"], linear: Float[Array, " p"], noise: Float[Array, " p"]
) -> Float[Array, " p"]:
    """Independent normals with the given precisions and linear terms, from standard ones."""
    return (linear + noise * jnp.sqrt(precision)) / precision
