"""Scores that are correlated across shards: √ρ times shared ones, plus √(1 - ρ) times a shard's own.

``information`` is a shard's ΛᵀΩ⁻¹Λ and ``linear`` its ΛᵀΩ⁻¹(X - μ)ᵀ. Only sums of size nk + k² cross shards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from pfr_numpyro.core.low_rank import solve_scores


class SharedConditional(NamedTuple):
    """The shared scores' normal distribution with the shards' own integrated out, and ρ's likelihood."""

    precision: Float[Array, "k k"]
    linear: Float[Array, "k n"]
    log_likelihood: Float[Array, ""]


def shared_conditional(
    rho: Float[Array, ""],
    information: Float[Array, "k k"],
    linear: Float[Array, "k n"],
    total: Callable[[Any], Any],
) -> SharedConditional:
    k, n = linear.shape
    own_root = jnp.linalg.cholesky(jnp.eye(k) + (1 - rho) * information)
    damped = cho_solve((own_root, True), jnp.hstack([information, linear]))
    own_term = (1 - rho) / 2 * (linear * damped[:, k:]).sum() - n * jnp.log(jnp.diagonal(own_root)).sum()
    damped, own_terms = total((damped, own_term))
    precision, shared_linear = jnp.eye(k) + rho * damped[:, :k], jnp.sqrt(rho) * damped[:, k:]
    root = jnp.linalg.cholesky(precision)
    whitened = solve_triangular(root, shared_linear, lower=True)
    shared_term = (whitened**2).sum() / 2 - n * jnp.log(jnp.diagonal(root)).sum()
    return SharedConditional(precision, shared_linear, own_terms + shared_term)


def draw_rho(
    rho: Float[Array, ""],
    information: Float[Array, "k k"],
    linear: Float[Array, "k n"],
    total: Callable[[Any], Any],
    step: Float[Array, ""],
    uniform: Float[Array, ""],
) -> tuple[Float[Array, ""], SharedConditional]:
    """Metropolis on logit ρ under a uniform prior, with all scores integrated out. ``step`` is symmetric."""
    pair = jnp.stack([rho, jax.nn.sigmoid(jax.scipy.special.logit(rho) + step)])
    both = jax.vmap(lambda value: shared_conditional(value, information, linear, total))(pair)
    log_target = both.log_likelihood + jnp.log(pair) + jnp.log1p(-pair)
    accept = jnp.log(uniform) < log_target[1] - log_target[0]
    return jax.tree.map(lambda values: jnp.where(accept, values[1], values[0]), (pair, both))


def draw_own_scores(
    rho: Float[Array, ""],
    information: Float[Array, "k k"],
    linear: Float[Array, "k n"],
    shared_scores: Float[Array, "k n"],
    noise: Float[Array, "k n"],
) -> Float[Array, "k n"]:
    """A shard's own scores, given the shared ones."""
    remainder = linear - jnp.sqrt(rho) * information @ shared_scores
    return solve_scores(jnp.eye(len(linear)) + (1 - rho) * information, jnp.sqrt(1 - rho) * remainder, noise)
