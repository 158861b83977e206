"""The default sparse prior's loadings, and the shears of the scores that go with them.

Loadings are proposed from X alone. A Metropolis test allows for θ's prior, which depends on the memberships,
and so never lets an active factor empty.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.random import draw_category
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.factors import FactorData, FactorState, score_statistics
from pfr_numpyro.regression.sparse.clusters import LoadingConditional, move_clusters
from pfr_numpyro.regression.sparse.memberships import (
    active_set_log_prior,
    cluster_log_prior,
    log_total_weight,
    occupied,
    predictor_clusters,
)
from pfr_numpyro.regression.sparse.point_masses import draw_point_mass, two_sided_evidence
from pfr_numpyro.regression.sparse.prior import slab_moments

# In units of 1/√n, which is as far as the scores' prior lets a shear go.
SHEAR_STEPS = (0.1, 3.0)
# Among many loadings the data settle the clusters, so only a share of the sweeps pays to move them.
CHEAP_LOADINGS, LEAST_CLUSTER_MOVES = 20_000, 0.2


class Outcome(NamedTuple):
    """Another variable on the scores: ``target`` is N(θᵀf, 1 / ``precision``), and θ's slab has ``scale``."""

    theta: Float[Array, " k"]
    scale: Float[Array, ""]
    target: Float[Array, " n"]
    precision: Float[Array, " n"]


class Scan(NamedTuple):
    """What changes from one factor to the next. A predictor's ``degree`` is its number of loadings."""

    loadings: Float[Array, "k p"]
    scores: Float[Array, "k n"]
    cross: Float[Array, "k p"]
    theta: Float[Array, " k"]
    occupied: Bool[Array, " k"]
    degree: Int[Array, " p"]
    cluster: Int[Array, " p"]


def loading_conditional(state: FactorState, data: FactorData) -> LoadingConditional:
    location, variance = slab_moments(state.loading_scale[:, None] ** 2, state.loading_prior.spread**2)
    slabs = variance * state.psi**2, location * state.psi
    return LoadingConditional(*score_statistics(state, data), state.psi**-2, *slabs)


def recluster(
    stream: Stream, state: FactorState, given: LoadingConditional, active: Bool[Array, " k"]
) -> FactorState:
    """Targets the clusters and the loadings, given X, the scores and which factors are ``active`` in y.

    A set of factors moves to another cluster, then each predictor with a single loading to any factor.
    """
    clustering = state.loading_prior
    log_weights, log_overlap = clustering.log_weights, clustering.log_overlap

    def log_prior(clusters: Int[Array, " k"], loadings: Float[Array, "k p"]) -> Float[Array, ""]:
        log_normalizer = len(state.psi) * log_total_weight(log_weights, log_overlap, clusters)
        return (
            cluster_log_prior(clusters)
            - log_normalizer
            + active_set_log_prior(active, occupied(loadings), clusters)
        )

    current, log_odds = (clustering.clusters, state.loadings), log_weights[:-1] + log_overlap
    chosen = stream.uniform() < max(CHEAP_LOADINGS / state.loadings.size, LEAST_CLUSTER_MOVES)
    clusters, loadings = stream.cond(
        chosen, lambda: move_clusters(stream, *current, given, log_odds, log_prior), current
    )

    moved = reassign_single_loadings(stream, loadings, log_weights, given)
    new, old = (active_set_log_prior(active, occupied(each), clusters) for each in (moved, loadings))
    loadings = jnp.where(jnp.log(stream.uniform()) < new - old, moved, loadings)
    return state._replace(loadings=loadings, loading_prior=clustering._replace(clusters=clusters))


def reassign_single_loadings(
    stream: Stream,
    loadings: Float[Array, "k p"],
    log_weights: Float[Array, " k+1"],
    given: LoadingConditional,
) -> Float[Array, "k p"]:
    """Each predictor with at most one loading draws its factor, if any, and value from their conditional.

    One factor at a time, a predictor could change its cluster only by way of having no loading.
    """
    k, p = loadings.shape
    terms = given.precision, given.cross * given.noise_precision, given.variance, given.location
    evidence = jnp.pad(two_sided_evidence(*terms), ((0, 1), (0, 0)))
    choice = draw_category(log_weights[:, None] + evidence, stream.uniform(k + 1, p))
    chosen = jnp.minimum(choice, k - 1), jnp.arange(p)
    precision, linear, variance, location = (term[chosen] for term in terms)
    uniform, noise = stream.uniform(p), stream.normal(p)
    value = draw_point_mass(jnp.inf, precision, linear, variance, uniform, noise, location)
    single = (loadings != 0).sum(0) <= 1
    return jnp.where(single, jnp.where(choice == jnp.arange(k)[:, None], value, 0), loadings)


def scan_loadings(
    stream: Stream, state: FactorState, data: FactorData, given: LoadingConditional, outcome: Outcome
) -> tuple[FactorState, Float[Array, " k"]]:
    """Each factor in turn adds a multiple of its scores to a partner's, and draws its loadings. Gives θ too.

    The multiple takes a Metropolis step with those loadings integrated out. Without it, well-measured
    scores stay at the angles they started with, and so do the small loadings that those angles need.
    """
    (k, p), clustering, active = state.loadings.shape, state.loading_prior, outcome.theta != 0
    clusters, log_weights = clustering.clusters, clustering.log_weights
    uniform, noise, priorities = stream.uniform(k, p), stream.normal(k, p), stream.uniform(k, k)
    (size, shear_height, height), (least, most) = stream.uniform(3, k), SHEAR_STEPS
    steps = stream.normal(k) * least * (most / least) ** size / jnp.sqrt(data.n_rows)

    def update(h: Array, scan: Scan) -> Scan:
        loadings, scores, cross, theta, _, degree, cluster = scan
        old, slab = loadings[h], (given.variance[h], given.location[h])
        gram = scores @ (data.weights * scores[h])
        precision = gram[h] * given.noise_precision
        linear = (cross[h] - gram @ loadings + gram[h] * old) * given.noise_precision
        others = degree - (old != 0)
        cluster = jnp.where(others == 0, clusters[h], cluster)
        log_odds = log_weights[h] + jnp.where(others == 0, -log_weights[k], clustering.log_overlap)
        log_odds = jnp.where(cluster == clusters[h], log_odds, -jnp.inf)
        partners = scan.occupied & (clusters == clusters[h]) & (jnp.arange(k) != h)
        partner = (partners * priorities[h]).argmax()

        def log_x_likelihood(multiple: Array) -> Float[Array, " p"]:
            """Each column's, with its loading on factor h integrated out."""
            borrowed = multiple * loadings[partner]
            remaining = linear - precision * borrowed
            log_evidence = jax.nn.softplus(log_odds + two_sided_evidence(precision, remaining, *slab))
            return borrowed * (linear + remaining) / 2 + log_evidence

        def try_shear() -> Float[Array, ""]:
            multiple, weighted = steps[h], outcome.precision * scores[h]
            # Columns are compared one by one, since in float32 the sums are too large to be subtracted.
            x_gain = (log_x_likelihood(multiple) - log_x_likelihood(jnp.zeros(()))).sum()
            score_prior_gain = -multiple * (gram[partner] + multiple * gram[h] / 2)
            # An active θ_h takes up the change in y's mean. Otherwise y's likelihood changes.
            effect = multiple * theta[partner]
            theta_prior_gain = effect * (theta[h] - effect / 2) / outcome.scale**2
            y_gain = effect * weighted @ (outcome.target - theta @ scores - effect * scores[h] / 2)
            gain = x_gain + score_prior_gain + jnp.where(active[h], theta_prior_gain, y_gain)
            return jnp.where(jnp.log(shear_height[h]) < gain, multiple, 0)

        multiple = lax.cond(partners.any(), try_shear, lambda: jnp.zeros(()))
        remaining = linear - precision * multiple * loadings[partner]
        new = draw_point_mass(log_odds, precision, remaining, slab[0], uniform[h], noise[h], slab[1])
        proposed = scan.occupied.at[h].set(occupied(new))
        after, before = (active_set_log_prior(active, each, clusters) for each in (proposed, scan.occupied))
        accept = jnp.log(height[h]) < after - before
        new, multiple = jnp.where(accept, new, old), accept * multiple
        return Scan(
            loadings.at[h].set(new),
            scores.at[partner].add(multiple * scores[h]),
            cross.at[partner].add(multiple * cross[h]),
            theta.at[h].add(-multiple * theta[partner] * active[h]),
            jnp.where(accept, proposed, scan.occupied),
            others + (new != 0),
            cluster,
        )

    members = state.loadings != 0
    pattern = occupied(state.loadings), members.sum(0), predictor_clusters(members, clusters)
    start = Scan(state.loadings, state.scores, given.cross, outcome.theta, *pattern)
    scan = lax.fori_loop(0, k, update, start)
    return state._replace(loadings=scan.loadings, scores=scan.scores), scan.theta
