"""The arithmetic of the default prior on the factors that each predictor loads on, and that bear on y.

Each factor has a weight, and so has the empty set, whose weight comes last. A set of d factors has the
product of their weights, times overlap^(d − 1). Most probably the overlap is zero, and the
factors split the predictors into disjoint groups. Under any prior without that point mass, weak loadings
leave room for a few stray ones, and one is enough to join two groups.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from jaxtyping import Bool, Float, Int

from pfr_numpyro.priors.sparse import FURTHER_EFFECT, LEAST_MEMBERS, OVERLAP_PROBABILITY


class Counts(NamedTuple):
    """The members of each factor and of none, all loadings past a predictor's first, and the predictors."""

    members: Int[Array, " k+1"]
    extra: Int[Array, ""]
    predictors: int


def count_memberships(members: Bool[Array, "k p"]) -> Counts:
    p = members.shape[1]
    counts = jnp.append(members.sum(1), p - members.any(0).sum())
    return Counts(counts, counts.sum() - p, p)


def log_total_weights(log_weights: Float[Array, " k+1"], log_overlap: Float[Array, ""]) -> Float[Array, "2"]:
    """The total weight of all sets, for disjoint and for overlapping factors."""
    log_product = jax.nn.softplus(log_overlap + log_weights[:-1]).sum()
    nonempty = log_product + jnp.log(-jnp.expm1(-log_product)) - log_overlap
    return jnp.stack([jax.nn.logsumexp(log_weights), jnp.logaddexp(log_weights[-1], nonempty)])


def regime_log_likelihoods(
    counts: Counts, log_weights: Float[Array, " k+1"], log_overlap: Float[Array, ""]
) -> Float[Array, "2"]:
    """The log probability of the memberships with disjoint and overlapping factors, less the weights'."""
    extra = jnp.stack([jnp.where(counts.extra == 0, 0, -jnp.inf), counts.extra * log_overlap])
    prior = jnp.log(jnp.array([1 - OVERLAP_PROBABILITY, OVERLAP_PROBABILITY]))
    return prior + extra - counts.predictors * log_total_weights(log_weights, log_overlap)


def occupied(loadings: Float[Array, "*k p"]) -> Bool[Array, "*k"]:
    """Which factors have enough members to bear on y."""
    return (loadings != 0).sum(-1) >= LEAST_MEMBERS


def any_overlap(loadings: Float[Array, "k p"]) -> Bool[Array, ""]:
    return ((loadings != 0).sum(0) > 1).any()


def effect_count_log_prior(
    count: Int[Array, "*batch"], eligible: Array, overlapping: Array
) -> Float[Array, "*batch"]:
    """The log probability that ``count`` of the ``eligible`` factors bear on y.

    Among overlapping factors all counts are equally likely. Among disjoint groups a few real effects would
    then make the other groups probable too, so each effect past the first costs a constant.
    """
    total = 1 + (1 - FURTHER_EFFECT**eligible) / (1 - FURTHER_EFFECT)
    disjoint = jnp.maximum(count - 1, 0) * jnp.log(FURTHER_EFFECT) - jnp.log(total)
    return jnp.where(count <= eligible, jnp.where(overlapping, -jnp.log1p(eligible), disjoint), -jnp.inf)


def effect_set_log_prior(
    count: Int[Array, "*batch"], eligible: Array, overlapping: Array
) -> Float[Array, "*batch"]:
    """The log probability of one particular set of ``count``."""
    rest = jnp.maximum(eligible - count, 0)
    log_sets = gammaln(eligible + 1.0) - gammaln(count + 1.0) - gammaln(rest + 1.0)
    return effect_count_log_prior(count, eligible, overlapping) - log_sets
