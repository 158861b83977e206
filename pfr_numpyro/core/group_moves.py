"""Exact moves that change scores and loadings together, and leave their product unchanged.

Given the other, scores and loadings can each barely move. These moves draw a linear map of the factors
from its conditional distribution (Liu and Sabatti 2000). Scores have independent standard normal priors,
and enter through their Gram matrix alone.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.low_rank import solve_scores


def shear_factors(
    loadings: Float[Array, "k p"],
    prior_precision: Float[Array, "k p"],
    gram: Float[Array, "k k"],
    sources: Int[Array, " moves"],
    noise: Float[Array, "moves k"],
    count: Int[Array, ""] | int | None = None,
    total: Callable[[Any], Any] = lambda sums: sums,
    score_precision: Float[Array, "k k"] | None = None,
) -> tuple[Float[Array, "k p"], Float[Array, "k k"]]:
    """Subtract multiples of each source's loadings from those of all the first ``count`` factors.

    The source's scores take up the difference. The Jacobian is one, so the multiples' density is the normal
    prior of the moved scores and loadings, and a move costs O(pk + k³).
    ``noise`` is standard normal, ``total`` sums over shards, and ``sources`` must not depend on the state.
    ``score_precision`` is the prior's, if the scores are correlated.
    Returns the loadings, and the matrix by which to multiply the (k, n) scores.
    """
    k = len(gram)
    factors, identity = jnp.arange(k), jnp.eye(k)

    def move(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        loadings, gram, score_map = state
        source = sources[index]
        row = loadings[source]
        squares, products = total((prior_precision @ row**2, (prior_precision * loadings) @ row))
        moving = (factors != source) & (factors < (k if count is None else count))
        curvature, pull = gram, gram[source]
        if score_precision is not None:
            curvature, pull = score_precision[source, source] * gram, score_precision[source] @ gram
        precision = jnp.where(moving & moving[:, None], curvature + identity * squares, identity)
        shift = solve_scores(precision, (products - pull)[:, None], noise[index][:, None])[:, 0]
        # The move cannot change this precision, so staying put where it is numerically singular is exact.
        shift = jnp.where(moving & jnp.isfinite(shift), shift, 0)

        def add_to_source(matrix: Array) -> Array:
            return matrix + identity[source][:, None] * (shift @ matrix)

        return loadings - shift[:, None] * row, add_to_source(add_to_source(gram).T), add_to_source(score_map)

    loadings, _, score_map = lax.fori_loop(0, len(sources), move, (loadings, gram, identity))
    return loadings, score_map


def rotate_factors(
    log_precision: Float[Array, " k"],
    gram: Float[Array, "k k"],
    eligible: Bool[Array, " k"],
    partners: Int[Array, "rounds k"],
    uniforms: Float[Array, "rounds 2 k"],
) -> tuple[Float[Array, "k k"], Float[Array, "k k"]]:
    """Rotate pairs of ``eligible`` factors, whose loadings are normal with one precision per factor.

    The rotation acts on loadings scaled to unit prior variance, so their prior does not resist it,
    however large p is. Under the scores' prior twice the angle is then von Mises, and takes a Metropolis step
    with a wrapped Cauchy proposal. Each row of ``partners`` is a pairing. Returns the matrices by which to
    multiply the loadings and the scores.
    """
    factors, identity = jnp.arange(len(gram)), jnp.eye(len(gram))
    precision, root = jnp.exp(log_precision), jnp.exp(log_precision / 2)

    def rotate_pairs(state: tuple[Array, Array], inputs: tuple[Array, Array, Array]) -> tuple[Any, None]:
        (gram, rotation), (partner, cauchy, log_uniform) = state, inputs
        contrast, own = (precision[partner] - precision) / 2, jnp.diagonal(gram)
        cos_term, sin_term = contrast * (own - own[partner]) / 2, contrast * gram[factors, partner]
        concentration, mode = jnp.hypot(cos_term, sin_term), jnp.arctan2(sin_term, cos_term)
        width = lax.rsqrt(1 + 4 * concentration)

        def log_weight(half_angle: Array) -> Array:
            sine_squared = jnp.sin(half_angle) ** 2
            return jnp.log(sine_squared + width**2 * (1 - sine_squared)) - 2 * concentration * sine_squared

        offset = jnp.arctan(width * cauchy)
        accept = eligible & eligible[partner] & (log_uniform < log_weight(offset) - log_weight(mode / 2))
        tangent = jnp.where(accept & (factors < partner), jnp.tan(mode / 2 + offset), 0)
        tangent = (tangent - tangent[partner])[:, None]
        givens = (identity + tangent * (partner[:, None] == factors)) * lax.rsqrt(1 + tangent**2)
        return (givens @ gram @ givens.T, givens @ rotation), None

    start = (gram / root / root[:, None], identity)
    inputs = (partners, jnp.tan(jnp.pi * (uniforms[:, 0] - 0.5)), jnp.log(uniforms[:, 1]))
    (_, rotation), _ = lax.scan(rotate_pairs, start, inputs)
    ratio = root / root[:, None]
    return rotation * ratio, rotation / ratio


def round_robin(
    first: Int[Array, ""], rounds: int, count: Int[Array, ""] | int, k: int
) -> Int[Array, "rounds k"]:
    """Pairings of the first ``count`` of k factors. Any ``count`` in a row bring every pair together."""
    factors = jnp.arange(k)
    partners = (first + jnp.arange(rounds)[:, None] - factors) % jnp.maximum(count, 1)
    return jnp.where(factors < count, partners, factors)
