"""The updates of what the default sparse prior's loadings depend on: the factors' weights, ψ and the slab."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from pfr_numpyro.core.scales import update_scale_on_grid
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.sparse import prior
from pfr_numpyro.regression.sparse.memberships import (
    count_memberships,
    log_total_weight,
    membership_log_prior,
)
from pfr_numpyro.regression.sparse.point_masses import log_gammas


def update_factor_weights(stream: Stream, state: FactorState) -> FactorState:
    """Targets the overlap's scale, and then each weight, given the memberships.

    The memberships' normalising constant is linear in each weight, so one auxiliary gamma variable makes them
    all conditionally gamma.
    """
    clustering, counts, k = state.loading_prior, count_memberships(state.loadings != 0), len(state.loadings)
    clusters, log_weights = clustering.clusters, clustering.log_weights

    def log_likelihood(overlap: Array) -> Array:
        return membership_log_prior(counts, log_weights, jnp.log(overlap), clusters)

    scale = update_scale_on_grid(
        stream, clustering.overlap_scale, log_likelihood, 4 * counts.extra + 4, prior.OVERLAP_SCALE
    )
    log_overlap, shapes = 2 * jnp.log(scale), jnp.array(prior.weight_concentration(k)) + counts.members
    log_variates = log_gammas(stream, jnp.append(shapes, counts.predictors))
    log_auxiliary = log_variates[-1] - log_total_weight(log_weights, log_overlap, clusters)
    same_cluster = jnp.pad((clusters[:, None] == clusters) & ~jnp.eye(k, dtype=bool), ((0, 1), (0, 0)))

    def redraw(h: Array, log_weights: Array) -> Array:
        log_slope = jnp.where(same_cluster[h], jax.nn.softplus(log_overlap + log_weights[:k]), 0).sum()
        return log_weights.at[h].set(log_variates[h] - jax.nn.softplus(log_auxiliary + log_slope))

    log_weights = lax.fori_loop(0, k + 1, redraw, log_weights)
    return state._replace(loading_prior=clustering._replace(log_weights=log_weights, overlap_scale=scale))


def update_slab(stream: Stream, proposed: FactorState, old_psi: Float[Array, " p"]) -> FactorState:
    """Targets ψ, each factor's scale and the shared spread, given the loadings, which are N(±mψ, vψ²).

    Each loading's mixture component is drawn first. ``proposed`` has a ψ from a reversible step that ignores
    the loadings' prior, which a Metropolis test here allows for.
    """
    loadings, scale, spread = proposed.loadings, proposed.loading_scale, proposed.loading_prior.spread
    members, (location, variance) = loadings != 0, prior.slab_moments(scale[:, None] ** 2, spread**2)
    positive = stream.uniform(*loadings.shape) < jax.nn.sigmoid(2 * location * loadings / old_psi / variance)
    folded = jnp.where(positive, loadings, -loadings)
    new, old = (
        -members.sum(0) * jnp.log(psi) - (members * (folded / psi - location) ** 2 / variance).sum(0) / 2
        for psi in (proposed.psi, old_psi)
    )
    psi = jnp.where(jnp.log(stream.uniform(len(old_psi))) < new - old, proposed.psi, old_psi)
    count, total, squares = members.sum(1), (folded / psi).sum(1), ((folded / psi) ** 2).sum(1)

    def log_likelihood(mean_square: Array, squared_spread: Array) -> Array:
        location, variance = prior.slab_moments(mean_square, squared_spread)
        return (
            -(count * jnp.log(variance) + (squares - 2 * location * total + count * location**2) / variance)
            / 2
        )

    scale = update_scale_on_grid(
        stream, scale, lambda s2: log_likelihood(s2, spread**2), 4 * count + 4, prior.LOADING_SCALE
    )
    spread = update_scale_on_grid(
        stream, spread, lambda s2: log_likelihood(scale**2, s2).sum(), count.sum() + 4, prior.LOADING_SPREAD
    )
    clustering = proposed.loading_prior._replace(spread=spread)
    return proposed._replace(psi=psi, loading_scale=scale, loading_prior=clustering)
