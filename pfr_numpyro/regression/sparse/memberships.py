"""The arithmetic of the default prior on the factors that each predictor loads on, and on which are active.

The factors fall into clusters, and a predictor loads within one cluster only. Each factor has a weight, and
so has the empty set, whose weight comes last. A set of d factors has the product of their weights, times
overlap^(d − 1). Under a prior without clusters, weak loadings leave room for a few stray ones, and one is
enough to join two independent groups of predictors.

``clusters`` has each factor's label, from 0 to k − 1. A factor is active if its effect θ is not zero.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.random import draw_category
from pfr_numpyro.regression.sparse.prior import LEAST_MEMBERS

FURTHER_EFFECT = 1 / 3
MERGER_DECAY = 2.0


class Clustering(NamedTuple):
    """What the loadings' prior depends on, besides their scales. ``spread`` is the slab's relative width."""

    clusters: Int[Array, " k"]
    log_weights: Float[Array, " k+1"]
    overlap_scale: Float[Array, ""]
    spread: Float[Array, ""]

    @property
    def log_overlap(self) -> Float[Array, ""]:
        return 2 * jnp.log(self.overlap_scale)

    def sites(self) -> dict[str, Array]:
        """From NumPy or JAX arrays."""
        xp = self.log_weights.__array_namespace__()
        weights = xp.maximum(xp.exp(self.log_weights), xp.finfo(self.log_weights.dtype).tiny)
        names = ("factor_cluster", "factor_weight", "overlap_scale", "loading_spread")
        return dict(zip(names, self._replace(log_weights=weights), strict=True))


class Counts(NamedTuple):
    """The members of each factor and of none, all loadings past a predictor's first, and the predictors."""

    members: Int[Array, " k+1"]
    extra: Int[Array, ""]
    predictors: int


def count_memberships(members: Bool[Array, "k p"]) -> Counts:
    p = members.shape[1]
    counts = jnp.append(members.sum(1), p - members.any(0).sum())
    return Counts(counts, counts.sum() - p, p)


def cluster_totals(values: Float[Array, " k"], clusters: Int[Array, " k"]) -> Float[Array, " k"]:
    """The sum of the factors' values under each label."""
    return jnp.where(clusters == jnp.arange(len(clusters))[:, None], values, 0).sum(1)


def predictor_clusters(members: Bool[Array, "k p"], clusters: Int[Array, " k"]) -> Int[Array, " p"]:
    """Each predictor's label, or −1 if it has no loading."""
    return jnp.where(members, clusters[:, None], -1).max(0)


def cluster_count_log_prior(n_factors: int) -> Float[Array, " k"]:
    """The log probability that the factors form 1, 2, …, k clusters. Most probably each is alone."""
    weights = np.arange(n_factors, 0, -1) ** -MERGER_DECAY
    return jnp.asarray(np.log(weights / weights.sum()))


def draw_clusters(uniforms: Float[Array, "4 k"]) -> Int[Array, " k"]:
    """The factors stand in a random order, which is cut at random places. Each piece gets a random label."""
    for_count, for_order, for_cuts, for_labels = uniforms
    n_cuts = draw_category(cluster_count_log_prior(len(for_count)), for_count)
    cuts = for_cuts.at[0].set(2).argsort().argsort() < n_cuts
    return for_labels.argsort()[cuts.cumsum()[for_order.argsort()]]


def cluster_log_prior(clusters: Int[Array, " k"]) -> Float[Array, ""]:
    """The log probability that ``draw_clusters`` gives these labels."""
    k = len(clusters)
    sizes = cluster_totals(jnp.ones(k, int), clusters)
    count, log_factorial = (sizes > 0).sum(), _log_factorials(k)
    log_cuts, log_labels = (_log_choices(log_factorial, k - drop, count - drop) for drop in (1, 0))
    log_orders = log_factorial[k] - log_factorial[sizes].sum()
    return cluster_count_log_prior(k)[count - 1] - log_orders - log_cuts - log_labels


def log_total_weight(
    log_weights: Float[Array, " k+1"], log_overlap: Float[Array, ""], clusters: Int[Array, " k"]
) -> Float[Array, ""]:
    """The total weight of all sets that lie within a cluster."""
    log_products = cluster_totals(jax.nn.softplus(log_overlap + log_weights[:-1]), clusters)
    # The floor keeps the gradient finite for a label that no factor has.
    log_products = jnp.maximum(log_products, jnp.finfo(log_products.dtype).tiny)
    nonempty = log_products + jnp.log(-jnp.expm1(-log_products)) - log_overlap
    return jax.nn.logsumexp(jnp.append(nonempty, log_weights[-1]))


def membership_log_prior(
    counts: Counts,
    log_weights: Float[Array, " k+1"],
    log_overlap: Float[Array, ""],
    clusters: Int[Array, " k"],
) -> Float[Array, ""]:
    """The log probability of memberships that keep within the clusters."""
    log_total = log_total_weight(log_weights, log_overlap, clusters)
    return counts.members @ log_weights + counts.extra * log_overlap - counts.predictors * log_total


def occupied(loadings: Float[Any, "*k p"]) -> Bool[Any, "*k"]:
    """Which factors have enough members to be active."""
    return (loadings != 0).sum(-1) >= LEAST_MEMBERS


def active_count_log_prior(count: Int[Array, "*batch"], sizes: Int[Array, " k"]) -> Float[Array, "*batch"]:
    """The log probability that ``count`` clusters are active, where each has ``sizes`` eligible factors.

    The odds of one against none are a cluster's mean size. If all counts were equally likely, a few real
    effects would make the other clusters probable too, so each past the first costs a constant.
    """
    most = (sizes > 0).sum()
    first = sizes.sum() / jnp.maximum(most, 1)
    total = 1 + first * (1 - FURTHER_EFFECT**most) / (1 - FURTHER_EFFECT)
    value = jnp.where(count > 0, jnp.log(first) + (count - 1) * jnp.log(FURTHER_EFFECT), 0) - jnp.log(total)
    return jnp.where(count <= most, value, -jnp.inf)


def active_set_log_prior(
    active: Bool[Array, " k"], eligible: Bool[Array, " k"], clusters: Int[Array, " k"]
) -> Float[Array, ""]:
    """The log probability that just these factors are active.

    In an active cluster, any number of its ``eligible`` factors from one up is equally likely.
    """
    counts, sizes = (cluster_totals(flags, clusters) for flags in (active, eligible))
    log_factorial = _log_factorials(len(clusters))
    within = jnp.where(counts > 0, jnp.log(sizes) + _log_choices(log_factorial, sizes, counts), 0).sum()
    count, size = (counts > 0).sum(), (sizes > 0).sum()
    between = active_count_log_prior(count, sizes) - _log_choices(log_factorial, size, count)
    return jnp.where((eligible | ~active).all(), between - within, -jnp.inf)


def _log_factorials(most: int) -> Float[Array, " _"]:
    return jnp.asarray(np.cumsum(np.log(np.maximum(np.arange(most + 1), 1))))


def _log_choices(log_factorial: Array, size: Array | int, count: Array) -> Array:
    return log_factorial[size] - log_factorial[count] - log_factorial[size - count]
