"""Student t rows: row i's scores and noise have their variances divided by u_i ~ Gamma(ν/2, ν/2).

ΛRΛᵀ + Ω is then the scatter matrix, which ``variance_multiple`` takes to the covariance.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln
from jaxtyping import Float

from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.core.stream import Stream

# ν is log-uniform between these. Rows at the upper end are as good as normal.
DOF_RANGE = (2.0, 200.0)
# Each fails in under 5% of draws, and far less often in a wide table.
GAMMA_TRIALS = 8
# The largest rows' variances get a Pareto tail, whose index is at least this. Student t rows have ν/2.
TAIL_ROWS, LEAST_TAIL_INDEX = 10, 1.25

type ByRow = Float[Array, " n"]


class Tails(NamedTuple):
    """ν, u, and a draw of ``draw_population``, which no update reads."""

    dof: Float[Array, ""]
    row_precision: ByRow
    shares: ByRow
    unseen: Float[Array, ""]


class RowEvidence(NamedTuple):
    """Row i's likelihood for u is u^(``counts``/2) exp(−``weights`` ``distances`` u/2), scores apart."""

    distances: ByRow
    counts: ByRow
    weights: ByRow

    def gamma(self, dof: Array, log_scale: Array) -> tuple[ByRow, ByRow]:
        """The shape and rate of u's conditional, were the scatter exp(``log_scale``) times as large."""
        distances = self.distances * jnp.exp(-log_scale)
        return (self.weights * dof + self.counts) / 2, self.weights * (dof + distances) / 2

    def log_likelihood(self, dof: Array, log_scale: Array) -> Float[Array, ""]:
        """With u integrated out, up to a constant."""
        shape, rate = self.gamma(dof, log_scale)
        terms = gammaln(shape) - shape * jnp.log(rate) + self.weights * _log_normalizer(dof)
        return (terms - self.counts / 2 * log_scale).sum()


def draw_tails(
    stream: Stream, dof: Float[Array, ""], rows: RowEvidence, log_scale_prior: Callable[[Array], Array]
) -> tuple[Tails, Float[Array, ""]]:
    """Metropolis on ν and on a multiple of the whole scatter, with u integrated out, and then u given them.

    Given u, the scatter's size could barely move. Returns the multiple's logarithm too.
    """
    n = len(rows.weights)
    # Steps of many sizes, since rows pin the two down more or less tightly as they are wide or narrow.
    steps = jnp.exp(stream.normal(2)) * stream.normal(2) * jnp.array([3.0, 0.7]) / math.sqrt(n)
    dofs, log_scales = dof * jnp.exp(jnp.array([0, 1, 0, 1]) * steps[0]), jnp.array([0, 0, 1, 1]) * steps[1]
    target = jax.vmap(rows.log_likelihood)(dofs, log_scales) + jax.vmap(log_scale_prior)(log_scales)
    target = jnp.where(_in_range(dofs), target, -jnp.inf)
    first, second = jnp.log(stream.uniform(2))
    chosen = jnp.where(first < target[1] - target[0], 1, 0)
    chosen += jnp.where(second < target[chosen + 2] - target[chosen], 2, 0)

    shape, rate = rows.gamma(dofs[chosen], log_scales[chosen])
    trials, success = try_gamma(shape + 1, stream.normal(GAMMA_TRIALS, n), stream.uniform(GAMMA_TRIALS, n))
    gammas = jnp.take_along_axis(trials, success.argmax(axis=0)[None], axis=0)[0]
    precision = gammas * stream.uniform(n) ** (1 / shape) / rate
    population = draw_population(stream, 1 / precision, rows.weights)
    return Tails(dofs[chosen], precision, *population), log_scales[chosen]


def measures_rows_first(n: int, p: int) -> bool:
    """Whether u is read from the start and then held, as a table this wide pins it down anyway.

    A free u lets a spare factor take over one row and switch its noise off. That gains about p/n in log
    density, where the noise variances are more alike than their prior expects, and costs about n log(p/n).
    """
    return p > n**2


def draw_given_rows(stream: Stream, tails: Tails, weights: ByRow) -> Tails:
    """Metropolis on ν given u, and a new population."""
    u, step = tails.row_precision, 3 * jnp.exp(stream.normal()) * stream.normal() / math.sqrt(len(weights))
    dofs = tails.dof * jnp.exp(jnp.array([0, 1]) * step)
    target = weights.sum() * _log_normalizer(dofs) + dofs / 2 * (weights @ (jnp.log(u) - u))
    accept = (jnp.log(stream.uniform()) < target[1] - target[0]) & _in_range(dofs[1])
    return Tails(jnp.where(accept, dofs[1], dofs[0]), u, *draw_population(stream, 1 / u, weights))


def _log_normalizer(dof: Array) -> Array:
    return dof / 2 * jnp.log(dof / 2) - gammaln(dof / 2)


def _in_range(dof: Array) -> Array:
    return (dof >= DOF_RANGE[0]) & (dof <= DOF_RANGE[1])


def draw_population(stream: Stream, variances: ByRow, weights: ByRow) -> tuple[ByRow, Float[Array, ""]]:
    """The rows' shares in a Bayesian bootstrap (Rubin 1981), and the variance that one unseen row adds.

    The bootstrap alone misses the rare, huge rows that a long tail holds. So the unseen row has the mean
    variance beyond the last of n, under a Pareto tail through the largest.
    """
    n = len(variances)
    shares, count = -jnp.append(weights, 1) * jnp.log(stream.uniform(n + 1)), min(TAIL_ROWS, n // 5)
    shares, unseen = shares / shares.sum(), variances.max()
    if count:
        largest = lax.top_k(variances, count + 1)[0]
        index = -jnp.log(stream.uniform(count + 1)).sum() / jnp.log(largest / largest[-1]).sum()
        power = 1 / jnp.maximum(index, LEAST_TAIL_INDEX)
        unseen = largest[-1] * count**power / (1 - power)
    return shares[:-1], shares[-1] * unseen


def variance_multiple(tails: Tails, squares: Float[Any, "n m"]) -> Float[Any, " m"]:
    """What takes the scatter of each factor, or each column's noise, to its variance, given its squares.

    It is the population's mean of 1/u, in which a row counts by what it adds to that scatter. The model's own
    ν/(ν − 2) is several times too large where rows differ in size without a long tail, as calm and turbulent
    months do. Any multiple that all columns share is too small for one that has spikes of its own.
    """
    xp = squares.__array_namespace__()
    variance, scatter = xp.stack([tails.shares, tails.shares * tails.row_precision]) @ squares
    return tails.shares.sum() * variance / xp.where(scatter > 0, scatter, 1) + tails.unseen
