"""Informed add, delete and swap moves on a regression's columns, with its coefficients integrated out.

The target is N(0, M), with M = σ²I + Σ v_j d_j d_jᵀ over the included columns. For every column the
moves keep d_jᵀ M⁻¹ d_j and d_jᵀ M⁻¹ target, which give its Bayes factor, so each move weighs all the
columns in O(np). Nothing limits the number included. M⁻¹ is kept as WᵀW and changed by Potter's
rank-one update, which loses half as many digits as an update of M⁻¹ itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.sparse.point_masses import slab_evidence

BLOCK = 16
BLANKS = 2


class Regression(NamedTuple):
    """The design comes in parts, which are never copied side by side. ``variances`` are the slabs'."""

    parts: tuple[Float[Array, "n _"], ...]
    variances: Float[Array, " p"]
    target: Float[Array, " n"]
    sigma: Float[Array, ""]

    def column(self, index: Int[Array, ""]) -> Float[Array, " n"]:
        column, start = jnp.zeros_like(self.target), 0
        for part in self.parts:
            if part.size:
                column = jnp.where(
                    index >= start, part[:, jnp.clip(index - start, 0, part.shape[1] - 1)], column
                )
            start += part.shape[1]
        return column

    def each(self, statistic: Callable[[Array], Array]) -> Float[Array, " p"]:
        return jnp.concatenate([statistic(part) for part in self.parts])


class Evidence(NamedTuple):
    """Which columns are included, W, and each column's d_jᵀ M⁻¹ d_j and d_jᵀ M⁻¹ target."""

    included: Bool[Array, " p"]
    whitener: Float[Array, "n n"]
    precision: Float[Array, " p"]
    linear: Float[Array, " p"]


def fold_included[Carry](
    step: Callable[[Array, Array, Carry], Carry], included: Bool[Array, " p"], carry: Carry
) -> Carry:
    """Call ``step(rank, index, carry)`` for the included indices alone."""
    if not included.size:
        return carry
    indices = jnp.nonzero(included, size=len(included))[0]
    return lax.fori_loop(0, included.sum(), lambda rank, carry: step(rank, indices[rank], carry), carry)


def included_gram(design: Float[Array, "n p"], scales: Float[Array, " p"]) -> Float[Array, "n n"]:
    """Σ scale_j² d_j d_jᵀ, at a cost that grows with the number of scales that are not zero."""

    def add(_: Array, index: Array, gram: Array) -> Array:
        column = design[:, index] * scales[index]
        return gram + jnp.outer(column, column)

    return fold_included(add, scales != 0, jnp.zeros((len(design), len(design))))


def weigh_columns(regression: Regression, included: Bool[Array, " p"]) -> Evidence:
    """The evidence of all columns, in O(np min(m, n) + mn²) with m included."""
    n, sigma = len(regression.target), regression.sigma
    padding = -n % BLOCK

    def add(rank: Array, index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        whitener, directions = carry
        whitened, variance = whitener @ regression.column(index), regression.variances[index]
        direction, inflation = whitened @ whitener, 1 + variance * whitened @ whitened
        directions = directions.at[rank].set(direction * jnp.sqrt(variance / inflation), mode="drop")
        return _potter(whitener, whitened, direction, variance, inflation), directions

    whitener, directions = fold_included(add, included, (jnp.eye(n) / sigma, jnp.zeros((n, n))))
    # M⁻¹ is WᵀW, and also I/σ² less the squares of the directions, which are fewer if m < n.
    few = included.sum() < n
    rows = jnp.pad(jnp.where(few, directions, whitener), ((0, padding), (0, 0))).reshape(-1, BLOCK, n)
    squares = lax.fori_loop(
        0,
        -(-jnp.minimum(included.sum(), n) // BLOCK),
        lambda block, total: total + regression.each(lambda part: ((rows[block] @ part) ** 2).sum(0)),
        jnp.zeros(len(included)),
    )
    norms = regression.each(lambda part: (part**2).sum(0))
    solved = whitener @ regression.target @ whitener
    precision = jnp.where(few, norms / sigma**2 - squares, squares)
    return Evidence(included, whitener, precision, regression.each(lambda part: solved @ part))


def flip(regression: Regression, evidence: Evidence, index: Int[Array, ""], adding: bool) -> Evidence:
    """Add a column, or take one out."""
    whitened = evidence.whitener @ regression.column(index)
    direction, own = whitened @ evidence.whitener, whitened @ whitened
    overlap = regression.each(lambda part: direction @ part)
    included = evidence.included.at[index].set(adding)
    if adding:
        change = regression.variances[index]
        inflation = 1 + change * own
    else:
        change = -regression.variances[index]
        # This is 1 + change · own, as a sum of squares, since the difference cancels for a strong effect.
        others = jnp.where(included, regression.variances * overlap**2, 0).sum()
        inflation = jnp.where(own > 0, (regression.sigma**2 * direction @ direction + others) / own, 1)
    gain = change / inflation
    return Evidence(
        included,
        _potter(evidence.whitener, whitened, direction, change, inflation),
        evidence.precision - gain * overlap**2,
        evidence.linear - gain * (whitened @ (evidence.whitener @ regression.target)) * overlap,
    )


def move_columns(
    stream: Stream,
    regression: Regression,
    included: Bool[Array, " p"],
    movable: Bool[Array, " p"],
    log_odds: Callable[[Bool[Array, " p"]], Float[Array, " p"]],
    count: int,
) -> Bool[Array, " p"]:
    """Make ``count`` Gibbs moves. ``log_odds(included)`` is the prior's for adding each other column.

    A move draws a ticket, from one for each included column and ``BLANKS`` more. It takes that column
    out, if any, and then puts in any one column or none, weighed with the chance of the ticket that
    would undo the choice.
    """
    p = len(included)

    def without(evidence: Evidence, index: Array) -> Evidence:
        if regression.target.dtype == jnp.float64:
            return flip(regression, evidence, index, False)
        # Taking out a strong effect would leave a float32 no digits.
        return weigh_columns(regression, evidence.included.at[index].set(False))

    def move(evidence: Evidence, uniforms: Array) -> tuple[Evidence, None]:
        held = jnp.cumsum(evidence.included & movable, dtype=jnp.int32)
        source = (held <= jnp.floor(uniforms[0] * (held[-1] + BLANKS))).sum()
        gumbels = -jnp.log(-jnp.log(uniforms[1:]))
        base = lax.cond(source < p, lambda: without(evidence, source), lambda: evidence)

        remaining = (base.included & movable).sum() + BLANKS
        gains = slab_evidence(jnp.maximum(base.precision, 0), base.linear, regression.variances)
        weights = jnp.where(movable & ~base.included, log_odds(base.included) + gains, -jnp.inf)
        choice = jnp.argmax(jnp.append(weights, jnp.log(BLANKS * (remaining + 1) / remaining)) + gumbels)
        outcomes = [lambda: evidence, lambda: base, lambda: flip(regression, base, choice, True)]
        return lax.switch((choice != source) * (1 + (choice < p)), outcomes), None

    uniforms = stream.uniform(count, p + 2)
    return lax.scan(move, weigh_columns(regression, included), uniforms)[0].included


def _potter(whitener: Array, whitened: Array, direction: Array, change: Array, inflation: Array) -> Array:
    """W after M gains change · d dᵀ, from W d, M⁻¹ d and 1 + change · dᵀ M⁻¹ d."""
    return whitener - change / (inflation + jnp.sqrt(inflation)) * jnp.outer(whitened, direction)
