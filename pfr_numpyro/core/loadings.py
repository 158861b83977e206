"""Loadings, one factor at a time and all variables at once, from sufficient statistics."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

BLOCK = 16

type State = tuple[Array, Any]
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

    ``gram`` is FᵀF and ``cross`` is FᵀX. Given the other factors, X's likelihood for a loading b is
    exp(linear b - precision b²/2). ``redraw(factor, current, precision, linear, carry)`` gets those terms
    for one factor's p loadings, and returns their new values and the carry.
    """
    k = len(loadings)
    count = k if count is None else count

    def scan_block(offset: Any, start: Any, stop: Any, gram: Array, cross: Array, state: State) -> State:
        def update(row: Array, state: State) -> State:
            loadings, carry = state
            current, own = loadings[row], gram[row, row]
            linear = (cross[row] - gram[row] @ loadings + own * current) * noise_precision
            new, carry = redraw(offset + row, current, own * noise_precision, linear, carry)
            return loadings.at[row].set(new), carry

        return lax.fori_loop(start, stop, update, state)

    def update_block(index: Array, state: State) -> State:
        """One matrix product takes out the other blocks, so the scan reads only its own few rows."""
        loadings, carry = state
        first = index * BLOCK
        offset = jnp.minimum(first, k - BLOCK)
        rows, own_cross, block = (lax.dynamic_slice_in_dim(x, offset, BLOCK) for x in (gram, cross, loadings))
        inside = lax.dynamic_slice_in_dim(rows, offset, BLOCK, axis=1)
        outside = lax.dynamic_update_slice_in_dim(rows, jnp.zeros_like(inside), offset, axis=1)
        stop = jnp.minimum(count - offset, BLOCK)
        block, carry = scan_block(
            offset, first - offset, stop, inside, own_cross - outside @ loadings, (block, carry)
        )
        return lax.dynamic_update_slice_in_dim(loadings, block, offset, axis=0), carry

    if k == 0:
        return loadings, carry
    if k <= 2 * BLOCK:
        return scan_block(0, 0, count, gram, cross, (loadings, carry))
    return lax.fori_loop(0, (count + BLOCK - 1) // BLOCK, update_block, (loadings, carry))


def draw_normal(
    precision: Float[Array, "*batch"], linear: Float[Array, "*batch"], noise: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """Independent normals with the given precisions and linear terms, from standard ones."""
    return (linear + noise * jnp.sqrt(precision)) / precision
