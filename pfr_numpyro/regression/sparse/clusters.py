"""A Metropolis move that splits and merges clusters of factors, together with the loadings between them.

A few stray loadings are always there while two clusters are one, so a move of the labels alone would
never part them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.low_rank import cholesky
from pfr_numpyro.core.random import draw_category
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.sparse.memberships import cluster_log_prior, cluster_totals, draw_clusters
from pfr_numpyro.regression.sparse.point_masses import draw_point_mass, two_sided_evidence
from pfr_numpyro.regression.sparse.prior import significance_threshold

STRONGEST_BOND = 0.95
PRIOR_PROPOSALS = 0.25


class LoadingConditional(NamedTuple):
    """What the loadings' conditional depends on: ``score_statistics``, ψ⁻², and each loading's slab."""

    gram: Float[Array, "k k"]
    cross: Float[Array, "k p"]
    noise_precision: Float[Array, " p"]
    variance: Float[Array, "k p"]
    location: Float[Array, "k p"]

    @property
    def precision(self) -> Float[Array, "k p"]:
        return jnp.diag(self.gram)[:, None] * self.noise_precision


def reach(links: Bool[Array, "k k"], sources: Bool[Array, " k"]) -> Bool[Array, " k"]:
    """The factors that a path of symmetric links joins to a source."""
    return lax.fori_loop(1, len(links), lambda _, seen: seen | (links & seen).any(1), sources)


def loading_strengths(given: LoadingConditional) -> Float[Array, "k p"]:
    """Each loading's squared t statistic given the scores, which no change of the loadings alters."""
    k = len(given.gram)
    covariance = jax.scipy.linalg.cho_solve((cholesky(given.gram + jnp.eye(k)), True), jnp.eye(k))
    return (covariance @ given.cross) ** 2 * given.noise_precision / jnp.diag(covariance)[:, None]


def relabel_bonded(
    stream: Stream, clusters: Int[Array, " k"], strengths: Float[Array, "k p"]
) -> tuple[Int[Array, " k"], Float[Array, ""]]:
    """New labels, and the log of the reverse proposal's probability over this one's (Barbu and Zhu 2005).

    Factors of a cluster that share significant loadings are probably bonded. One bonded set gets a random
    label, most probably that of factors with which it shares predictors.
    """
    k = len(clusters)
    significant = (strengths > significance_threshold(strengths.size)).astype(strengths.dtype)
    log_unbonded = jnp.maximum(-(significant @ significant.T), jnp.log1p(-STRONGEST_BOND))
    bonds = jnp.triu((jnp.log(stream.uniform(k, k)) > log_unbonded) & (clusters[:, None] == clusters), 1)
    first = stream.uniform(k).argmax()
    moving = reach(bonds | bonds.T, jnp.arange(k) == first)

    cuts = cluster_totals(jnp.where(moving[:, None] & ~moving, log_unbonded, 0).sum(0), clusters)
    log_weights = jnp.log1p(-k * jnp.expm1(cuts))
    label = draw_category(log_weights, stream.uniform(k)).astype(clusters.dtype)
    reverse = cuts - log_weights
    return jnp.where(moving, label, clusters), reverse[label] - reverse[clusters[first]]


def propose_clusters(
    stream: Stream, clusters: Int[Array, " k"], strengths: Float[Array, "k p"]
) -> tuple[Int[Array, " k"], Float[Array, ""]]:
    """``relabel_bonded``, or a draw from the prior, which can undo many needless mergers at once."""
    relabelled, log_ratio = relabel_bonded(stream, clusters, strengths)
    drawn = draw_clusters(stream.uniform(4, len(clusters))).astype(clusters.dtype)
    afresh, prior_ratio = (
        stream.uniform() < PRIOR_PROPOSALS,
        cluster_log_prior(clusters) - cluster_log_prior(drawn),
    )
    return jnp.where(afresh, drawn, relabelled), jnp.where(afresh, prior_ratio, log_ratio)


def move_clusters(
    stream: Stream,
    clusters: Int[Array, " k"],
    loadings: Float[Array, "k p"],
    given: LoadingConditional,
    log_odds: Float[Array, " k"],
    log_prior: Callable[[Int[Array, " k"], Float[Array, "k p"]], Float[Array, ""]],
) -> tuple[Int[Array, " k"], Float[Array, "k p"]]:
    """Targets the clusters and the loadings jointly, given the scores, by a reversible-jump Metropolis step.

    Each predictor follows its strongest loading. It drops those left outside, and may gain weaker ones.
    ``log_odds`` is the prior's for a further loading on each factor, and ``log_prior(clusters, loadings)``
    is all of the prior but those odds and the slabs.
    """
    strengths = loading_strengths(given)
    proposed, log_ratio = propose_clusters(stream, clusters, strengths)
    held = jnp.where(loadings != 0, strengths, -1)
    anchor, weaker = held.argmax(0), strengths <= held.max(0)
    before, after = (weaker & (labels[:, None] == labels[anchor]) for labels in (clusters, proposed))
    # A difference need not be exactly zero, since XLA may fuse it with the product that made the loadings.
    lost, kept = jnp.where(before & ~after, loadings, 0), jnp.where(before & ~after, 0, loadings)

    likelihood = given.precision, (given.cross - given.gram @ kept) * given.noise_precision, given.variance
    randoms = stream.uniform(*kept.shape), stream.normal(*kept.shape)
    drawn = draw_point_mass(log_odds[:, None], *likelihood, *randoms, given.location)
    gained = jnp.where(after & ~before, drawn, 0)

    def interaction(part: Array) -> Array:
        """What loadings that are drawn independently of each other leave out of the log likelihood."""
        products = (part * given.noise_precision) @ part.T * given.gram
        return (jnp.trace(products) - products.sum()) / 2

    totals = jax.nn.softplus(log_odds[:, None] + two_sided_evidence(*likelihood, given.location))
    log_ratio += (totals * (1.0 * after - before)).sum() + interaction(gained) - interaction(lost)
    log_ratio += log_prior(proposed, kept + gained) - log_prior(clusters, loadings)
    accept = jnp.log(stream.uniform()) < log_ratio
    return jnp.where(accept, proposed, clusters), jnp.where(accept, kept + gained, loadings)
