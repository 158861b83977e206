"""The default sparse prior's loadings, and the shears of the scores that go with them.

Loadings are proposed from X alone. A Metropolis test allows for θ's prior, which depends on the
memberships, and never lets a factor that bears on y empty.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.sparse.clusters import LoadingTerms, move_clusters
from pfr_numpyro.regression.sparse.memberships import (
    cluster_log_prior,
    effect_set_log_prior,
    log_total_weight,
    occupied,
    predictor_clusters,
)
from pfr_numpyro.regression.sparse.point_masses import draw_point_mass, two_sided_evidence
from pfr_numpyro.regression.sparse.state import Grouping
from pfr_numpyro.regression.sparse.weights import reassign_single_loadings
from pfr_numpyro.regression.state import RegressionData, RegressionState, factor_target

# In units of 1/√n, which is as far as the scores' prior lets a shear go.
SHEAR_STEPS = (0.1, 3.0)
# Among many loadings the data settle the clusters, so only a share of the sweeps pays to move them.
CHEAP_LOADINGS, LEAST_CLUSTER_MOVES = 20_000, 0.2


class Scan(NamedTuple):
    """What changes from one factor's turn to the next. ``home`` is each predictor's cluster."""

    loadings: Float[Array, "k p"]
    scores: Float[Array, "k n"]
    cross: Float[Array, "k p"]
    theta: Float[Array, " k"]
    in_use: Bool[Array, " k"]
    degree: Int[Array, " p"]
    home: Int[Array, " p"]


def regroup(
    stream: Stream, state: RegressionState, grouping: Grouping, terms: LoadingTerms
) -> tuple[RegressionState, Grouping]:
    """Move a set of factors to another cluster, then each predictor with a single loading to any factor."""
    log_weights, bearing = grouping.log_weights, state.theta != 0

    def log_prior(clusters: Int[Array, " k"], loadings: Float[Array, "k p"]) -> Float[Array, ""]:
        log_total = log_total_weight(log_weights, grouping.log_overlap, clusters)
        effects = effect_set_log_prior(bearing, occupied(loadings), clusters)
        return cluster_log_prior(clusters) - len(state.psi) * log_total + effects

    odds = log_weights[:-1] + grouping.log_overlap
    clusters, loadings = stream.cond(
        stream.uniform() < max(CHEAP_LOADINGS / state.loadings.size, LEAST_CLUSTER_MOVES),
        lambda: move_clusters(stream, grouping.clusters, state.loadings, terms, odds, log_prior),
        (grouping.clusters, state.loadings),
    )

    lone_terms = terms.precision, terms.cross * terms.noise_precision, terms.variance, terms.place
    moved = reassign_single_loadings(stream, loadings, log_weights, lone_terms)
    new, old = (effect_set_log_prior(bearing, occupied(each), clusters) for each in (moved, loadings))
    loadings = jnp.where(jnp.log(stream.uniform()) < new - old, moved, loadings)
    return state._replace(loadings=loadings), grouping._replace(clusters=clusters)


def scan_loadings(
    stream: Stream, state: RegressionState, grouping: Grouping, terms: LoadingTerms, data: RegressionData
) -> RegressionState:
    """Each factor in turn adds a multiple of its scores to a partner's, and then draws its loadings.

    The multiple takes a Metropolis step with those loadings integrated out. Without it, well-measured
    scores stay at the angles they started with, and so do the small loadings that those angles need.
    """
    (k, p), n = state.loadings.shape, len(data.y)
    clusters, log_weights, bearing = grouping.clusters, grouping.log_weights, state.theta != 0
    target = factor_target(state, data, state.direct)
    uniform, noise, lots = stream.uniform(k, p), stream.normal(k, p), stream.uniform(k, k)
    (size, shear_height, height), (least, most) = stream.uniform(3, k), SHEAR_STEPS
    steps = stream.normal(k) * least * (most / least) ** size / n**0.5
    log_prior = partial(effect_set_log_prior, bearing, clusters=clusters)

    def turn(h: Array, scan: Scan) -> Scan:
        loadings, scores, cross, theta, in_use, degree, home = scan
        old, gram = loadings[h], scores @ scores[h]
        precision, slab = gram[h] * terms.noise_precision, (terms.variance[h], terms.place[h])
        linear = (cross[h] - gram @ loadings + gram[h] * old) * terms.noise_precision
        others = degree - (old != 0)
        home = jnp.where(others == 0, clusters[h], home)
        odds = log_weights[h] + jnp.where(others == 0, -log_weights[k], grouping.log_overlap)
        odds = jnp.where(home == clusters[h], odds, -jnp.inf)
        partners = in_use & (clusters == clusters[h]) & (jnp.arange(k) != h)
        partner = (partners * lots[h]).argmax()

        def log_terms(multiple: Float[Array, ""]) -> Float[Array, " p+1"]:
            """θ_h takes up the change in y's mean, unless it is zero."""
            share, effect = multiple * loadings[partner], multiple * theta[partner]
            rest = linear - precision * share
            of_X = share * (linear + rest) / 2 + jax.nn.softplus(
                odds + two_sided_evidence(precision, rest, *slab)
            )
            misfit = effect * (2 * (scores[h] @ target - gram @ theta) - effect * gram[h])
            of_y = jnp.where(
                bearing[h],
                -(((theta[h] - effect) / state.scales["theta_scale"]) ** 2),
                misfit / state.scales["sigma"] ** 2,
            )
            return jnp.append(of_X, (of_y - multiple * (2 * gram[partner] + multiple * gram[h])) / 2)

        def try_shear() -> Float[Array, ""]:
            # In float32 the sums are too large to be subtracted.
            gain = (log_terms(steps[h]) - log_terms(jnp.zeros(()))).sum()
            return jnp.where(jnp.log(shear_height[h]) < gain, steps[h], 0)

        multiple = lax.cond(partners.any(), try_shear, lambda: jnp.zeros(()))
        linear -= precision * multiple * loadings[partner]
        new = draw_point_mass(odds, precision, linear, slab[0], uniform[h], noise[h], slab[1])
        proposed = in_use.at[h].set(occupied(new))
        accept = jnp.log(height[h]) < log_prior(proposed) - log_prior(in_use)
        new, multiple = jnp.where(accept, new, old), accept * multiple
        return Scan(
            loadings.at[h].set(new),
            scores.at[partner].add(multiple * scores[h]),
            cross.at[partner].add(multiple * cross[h]),
            theta.at[h].add(-multiple * theta[partner] * bearing[h]),
            jnp.where(accept, proposed, in_use),
            others + (new != 0),
            home,
        )

    members = state.loadings != 0
    outline = occupied(state.loadings), members.sum(0), predictor_clusters(members, clusters)
    scan = lax.fori_loop(0, k, turn, Scan(state.loadings, state.scores, terms.cross, state.theta, *outline))
    return state._replace(loadings=scan.loadings, scores=scan.scores, theta=scan.theta)
