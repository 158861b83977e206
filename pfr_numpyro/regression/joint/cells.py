"""The cells of several responses that are missing or wrong, and the updates of their true values.

A wrong cell has nothing to do with its row, as for one response. A whole row may also be another sample's.
Its cells then agree with each other, and none of them would look wrong alone.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from pfr_numpyro.core.low_rank import solve_scores
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.error_prior import USUAL_RATE
from pfr_numpyro.regression.likelihoods.base import normal_log_density
from pfr_numpyro.regression.likelihoods.contaminated import ContaminatedNormal

# A wrong row takes with it the cells that are at least this likely to be wrong in themselves.
LEAST_DOUBT = USUAL_RATE / 1e4


def row_doubts(doubt: Float[np.ndarray, "n m"]) -> Float[np.ndarray, " n"]:
    """The usual rate, lowered for each of the row's cells as far as that cell's own is.

    A cell's is low where a normal fit would gain from calling a long tail wrong, and those gains add up.
    """
    return USUAL_RATE * np.minimum(doubt / USUAL_RATE, 1).prod(axis=1, where=doubt >= LEAST_DOUBT)


class Cells(NamedTuple):
    """y has zeros in its ``gaps``, which is None unless a row has some responses and lacks others.

    In a robust fit each cell is wrong with its probability ``doubt``, and each row with ``row_doubt``.
    """

    y: Float[Array, "n m"]
    gaps: Bool[Array, "n m"] | None
    doubt: Float[Array, "n m"] | None
    row_doubt: Float[Array, " n"] | None

    def known(self, flags: Bool[Array, "*each n m"]) -> Bool[Array, "*each n m"]:
        return ~flags if self.gaps is None else ~flags & ~self.gaps

    def log_wrong(self, flags: Bool[Array, "*each n m"]) -> Float[Array, "*each n"]:
        """The log probability of each row's flags, and of what its flagged cells show."""
        assert self.doubt is not None and self.row_doubt is not None
        alone, together = jnp.log(jnp.where(flags, self.doubt, 1 - self.doubt)), self.doubt >= LEAST_DOUBT
        by_cell = jnp.log1p(-self.row_doubt) + alone.sum(-1, where=together)
        by_row = jnp.where((flags | ~together).all(-1), jnp.log(self.row_doubt), -jnp.inf)
        return jnp.logaddexp(by_cell, by_row) + alone.sum(-1, where=~together) + self.log_shown(flags)

    def log_shown(self, flags: Bool[Array, "*each n m"]) -> Float[Array, "*each n"]:
        return (flags * ContaminatedNormal().log_error_density(self.y)).sum(-1)


def condition(
    covariance: Float[Array, "..."], errors: Float[Array, "..."], known: Bool[Array, "..."]
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The log density of the ``known`` errors, and what their regression leaves of the others.

    The arguments broadcast. The matrices are tiny, so all are swept at once, a cell at a time.
    """
    m = errors.shape[-1]

    def sweep(cell: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        covariance, errors, log_density = carry
        row, error, counted = covariance[..., cell, :], errors[..., cell], known[..., cell]
        gain = jnp.where(counted[..., None], row / row[..., cell, None], 0)
        log_density += jnp.where(counted, normal_log_density(error, row[..., cell]), 0)
        return covariance - gain[..., None] * row[..., None, :], errors - gain * error[..., None], log_density

    covariance = jnp.broadcast_to(covariance, (*known.shape, m))
    errors = jnp.broadcast_to(errors, jnp.broadcast_shapes(errors.shape, known.shape))
    _, errors, log_density = lax.fori_loop(0, m, sweep, (covariance, errors, jnp.zeros(errors.shape[:-1])))
    return log_density, errors


class RowMove(NamedTuple):
    """For each row: a Metropolis step of its flags with the unknown cells integrated out, then their draw.

    ``flags`` has the old and the proposed ones, and ``noise`` is a draw from N(0, ``covariance``).
    """

    cells: Cells
    flags: Bool[Array, "2 n m"]
    threshold: Float[Array, " n"]
    covariance: Float[Array, "n m m"]
    noise: Float[Array, "n m"]

    @classmethod
    def draw(
        cls,
        stream: Stream,
        cells: Cells,
        flags: Bool[Array, "n m"],
        frozen: Any,
        mixing: Float[Array, "m m"],
        sd: Float[Array, "n m"],
    ) -> "RowMove":
        """It toggles one cell, or all that a wrong row would. ``sd`` is of the latent responses."""
        (n, m), both, threshold = flags.shape, jnp.stack([flags, flags]), jnp.full(len(flags), jnp.inf)
        if cells.doubt is not None:
            choice = (stream.uniform(n, 1) * (m + 1)).astype(int)
            toggled = jnp.where(choice == m, cells.doubt >= LEAST_DOUBT, choice == jnp.arange(m))
            both = jnp.stack([flags, flags ^ (toggled & (cells.doubt > 0))])
            old, new = cells.log_wrong(both)
            moves = (both[0] != both[1]).any(-1) & ~frozen
            threshold = jnp.where(moves, jnp.log(stream.uniform(n)) + old - new, jnp.inf)
        covariance = jnp.einsum("nj,abj->nab", sd**2, mixing[:, None] * mixing)
        return cls(cells, both, threshold, covariance, sd * stream.normal(n, m) @ mixing.T)

    def at(self, mean: Float[Array, "n m"]) -> tuple[Bool[Array, "n m"], Float[Array, "n m"]]:
        """Each row's new flags and true values, if its responses have this mean."""
        y, known = self.cells.y, self.cells.known(self.flags)
        errors = jnp.stack([y - mean, y - mean - self.noise])[:, None]
        ((old, new), _), (_, left) = condition(self.covariance, errors, known)
        accept, values = (self.threshold < new - old)[:, None], jnp.where(known, y, y - left)
        return jnp.where(accept, self.flags[1], self.flags[0]), jnp.where(accept, values[1], values[0])


def scan_collapsed(
    stream: Stream,
    cells: Cells,
    values: Float[Array, "n m"],
    flags: Bool[Array, "n m"],
    frozen: Any,
    unmixing: Float[Array, "m m"],
    precisions: Float[Array, "m n n"],
    movable: Bool[Array, " n"],
) -> tuple[Bool[Array, "n m"], Float[Array, "n m"]]:
    """Each row's move in turn, where each latent response is normal about zero with its ``precisions``.

    A row that had no flag and gets none keeps its values. Most do, so the scan jumps to the next change.
    """
    n, mixing = len(values), jnp.linalg.inv(unmixing)
    variance = 1 / jnp.where(movable, jnp.diagonal(precisions, axis1=1, axis2=2), 1)
    move = RowMove.draw(stream, cells, flags, frozen, mixing, jnp.sqrt(variance.T))

    def change_next(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        """Past the last row, the updates fall outside their arrays and are dropped."""
        after, flags, values, linear = carry
        new_flags, new_values = move.at(values - (mixing @ (linear * variance)).T)
        changes = movable & (flags | new_flags).any(-1) & (jnp.arange(n) > after)
        row = jnp.where(changes, jnp.arange(n), n).min()
        linear += precisions[:, row] * (unmixing @ (new_values[row] - values[row]))[:, None]
        flags = flags.at[row].set(new_flags[row], mode="drop")
        return row, flags, values.at[row].set(new_values[row], mode="drop"), linear

    start = jnp.array(-1, int), flags, values, jnp.einsum("jab,jb->ja", precisions, unmixing @ values.T)
    return lax.while_loop(lambda carry: carry[0] < n, change_next, start)[1:3]


def draw_gaps(
    stream: Stream,
    values: Float[Array, "n m"],
    gaps: Bool[Array, "n m"],
    unmixing: Float[Array, "m m"],
    precisions: Float[Array, "m n n"],
) -> Float[Array, "n m"]:
    """All of one response's gaps at once from their normal conditional, for each response in turn."""
    noise = stream.normal(*values.shape)

    def draw(response: Array, values: Array) -> Array:
        weights, free = unmixing[:, response], 1.0 * gaps[:, response]
        linear = weights @ jnp.einsum("jab,jb->ja", precisions, unmixing @ values.T)
        precision = jnp.tensordot(weights**2, precisions, 1) * jnp.outer(free, free) + jnp.diag(1 - free)
        change = solve_scores(precision, -(free * linear)[:, None], (free * noise[:, response])[:, None])
        return values.at[:, response].add(change[:, 0])

    def draw_if_any(response: Array, values: Array) -> Array:
        return lax.cond(gaps[:, response].any(), draw, lambda _, values: values, response, values)

    return lax.fori_loop(0, len(unmixing), draw_if_any, values)
