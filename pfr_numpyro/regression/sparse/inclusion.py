"""Informed add, delete and swap moves on a regression's columns, with its coefficients integrated out.

The target is N(0, M), with M = σ²I + Σ v_j d_j d_jᵀ over the included columns. The moves keep every column's
Bayes factor up to date, so each weighs all the columns in O(np). Nothing limits the number included.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.random import draw_category
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import ColumnEvidence, WeightedDesign, log_bayes_factor

BLOCK = 8
EMPTY_SLOTS = 2

type Selection = tuple[Array, ColumnEvidence]


class Candidates(NamedTuple):
    """The columns come in blocks, which are never copied side by side. ``variances`` are their slabs'."""

    blocks: tuple[Float[Array, "row _"], ...]
    variances: Float[Array, " column"]
    target: Float[Array, " row"]
    sigma: Float[Array, ""]

    def column(self, index: Int[Array, ""]) -> Float[Array, " row"]:
        column, start = jnp.zeros_like(self.target), 0
        for block in self.blocks:
            if block.size:
                inside = jnp.clip(index - start, 0, block.shape[1] - 1)
                column = jnp.where(index >= start, block[:, inside], column)
            start += block.shape[1]
        return column

    def each(self, statistic: Callable[[Array], Array]) -> Float[Array, " column"]:
        return jnp.concatenate([statistic(block) for block in self.blocks])


def fold_included[Carry](
    step: Callable[[Array, Array, Carry], Carry], included: Bool[Array, " column"], carry: Carry
) -> Carry:
    """Call ``step(rank, index, carry)`` for the included indices alone."""
    if not included.size:
        return carry
    indices = jnp.nonzero(included, size=len(included))[0]
    return lax.fori_loop(0, included.sum(), lambda rank, carry: step(rank, indices[rank], carry), carry)


def included_gram(columns: Float[Array, "row p"], scales: Float[Array, " p"]) -> Float[Array, "row row"]:
    """Σ scale_j² d_j d_jᵀ, at a cost that grows with the number of scales that are not zero."""

    def add(_: Array, index: Array, gram: Array) -> Array:
        column = columns[:, index] * scales[index]
        return gram + jnp.outer(column, column)

    return fold_included(add, scales != 0, jnp.zeros((len(columns), len(columns))))


def compress_included(design: WeightedDesign, included: Bool[Array, " p"], most: int) -> WeightedDesign:
    """``design.compressed()`` for up to ``most`` predictors, in O(n most²). The others become zero."""
    p = len(included)
    places = jnp.nonzero(included, size=most, fill_value=p)[0]
    columns = jnp.take(design.predictors, places, axis=1, mode="fill", fill_value=0)
    short = design._replace(predictors=columns).compressed()
    widened = jnp.zeros((len(short.response), p)).at[:, places].set(short.predictors, mode="drop")
    return short._replace(predictors=widened)


def weigh_columns(candidates: Candidates, included: Bool[Array, " column"]) -> Selection:
    """The evidence of all columns, in O(np min(m, n) + mn²) with m included."""
    n, sigma, nothing = len(candidates.target), candidates.sigma, jnp.zeros(0)

    def add(rank: Array, index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (whitener, directions), variance = carry, candidates.variances[index]
        bare = ColumnEvidence(whitener, nothing, nothing)
        probe = bare.probe(candidates.column(index), [jnp.zeros((n, 0))], candidates.target)
        gain = variance / (1 + variance * probe.whitened @ probe.whitened)
        directions = directions.at[rank].set(probe.direction * jnp.sqrt(gain), mode="drop")
        return bare.changed(probe, variance).whitener, directions

    whitener, directions = fold_included(add, included, (jnp.eye(n) / sigma, jnp.zeros((n, n))))
    # M⁻¹ is WᵀW, and also I/σ² less the squares of the directions, which are fewer if m < n.
    few = included.sum() < n
    rows = jnp.pad(jnp.where(few, directions, whitener), ((0, -n % BLOCK), (0, 0))).reshape(-1, BLOCK, n)
    squares = lax.fori_loop(
        0,
        -(-jnp.minimum(included.sum(), n) // BLOCK),
        lambda index, total: total + candidates.each(lambda block: ((rows[index] @ block) ** 2).sum(0)),
        jnp.zeros(len(included)),
    )
    norms, solved = candidates.each(lambda block: (block**2).sum(0)), whitener @ candidates.target @ whitener
    precision = jnp.where(few, norms / sigma**2 - squares, squares)
    return included, ColumnEvidence(whitener, precision, candidates.each(lambda block: solved @ block))


def flip(candidates: Candidates, selection: Selection, index: Int[Array, ""], adding: bool) -> Selection:
    """Add a column, or take one out."""
    included, evidence = selection[0].at[index].set(adding), selection[1]
    probe = evidence.probe(candidates.column(index), candidates.blocks, candidates.target)
    if adding:
        return included, evidence.changed(probe, candidates.variances[index])
    # 1 − v dᵀM⁻¹d cancels for a strong effect, so it is computed as a sum of squares.
    own, noise = probe.whitened @ probe.whitened, candidates.sigma**2 * probe.direction @ probe.direction
    others = jnp.where(included, candidates.variances * probe.overlap**2, 0).sum()
    inflation = jnp.where(own > 0, (noise + others) / own, 1)
    return included, evidence.changed(probe, -candidates.variances[index], inflation)


def move_columns(
    stream: Stream,
    candidates: Candidates,
    included: Bool[Array, " column"],
    movable: Bool[Array, " column"],
    log_odds: Callable[[Bool[Array, " column"]], Float[Array, " column"]],
    count: int,
) -> Bool[Array, " column"]:
    """Targets the indicators by ``count`` Gibbs moves. ``log_odds`` is the prior's for adding each column.

    There is a slot for each included column, and ``EMPTY_SLOTS`` more. A move empties a random slot. It then
    adds any one column or none, weighted by the chance of picking the slot that would undo that. These
    are the add, delete and swap moves of Brown, Vannucci and Fearn (1998), informed by every Bayes factor.
    """
    size = len(included)

    def without(selection: Selection, index: Array) -> Selection:
        if candidates.target.dtype == jnp.float64:
            return flip(candidates, selection, index, False)
        # Taking out a strong effect would leave a float32 no digits.
        return weigh_columns(candidates, selection[0].at[index].set(False))

    def move(current: Selection, uniforms: Array) -> tuple[Selection, None]:
        filled = jnp.cumsum(current[0] & movable, dtype=jnp.int32)
        removed = (filled <= jnp.floor(uniforms[0] * (filled[-1] + EMPTY_SLOTS))).sum()
        base = lax.cond(removed < size, lambda: without(current, removed), lambda: current)
        included, evidence = base

        slots = (included & movable).sum() + EMPTY_SLOTS
        gains = log_bayes_factor(jnp.maximum(evidence.precision, 0), evidence.linear, candidates.variances)
        log_weights = jnp.where(movable & ~included, log_odds(included) + gains, -jnp.inf)
        of_none = jnp.log(EMPTY_SLOTS * (slots + 1) / slots)
        added = draw_category(jnp.append(log_weights, of_none), uniforms[1:])
        outcomes = [lambda: current, lambda: base, lambda: flip(candidates, base, added, True)]
        return lax.switch((added != removed) * (1 + (added < size)), outcomes), None

    return lax.scan(move, weigh_columns(candidates, included), stream.uniform(count, size + 2))[0][0]
