"""The weights and overlap of the default prior on memberships, and moves between single memberships."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pfr_numpyro.core.random import draw_category
from pfr_numpyro.core.scales import update_scale_on_grid
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.sparse.memberships import Counts, log_total_weight, membership_log_prior
from pfr_numpyro.regression.sparse.point_masses import draw_point_mass, log_gammas, two_sided_evidence
from pfr_numpyro.regression.sparse.prior import OVERLAP_SCALE


def update_weights(
    stream: Stream,
    counts: Counts,
    clusters: Int[Array, " k"],
    log_weights: Float[Array, " k+1"],
    overlap_scale: Float[Array, ""],
    concentration: Float[Array, " k+1"],
) -> tuple[Float[Array, " k+1"], Float[Array, ""]]:
    """The overlap's scale, then the weights.

    The total weight is linear in each weight, so one gamma variable makes them all conditionally gamma.
    """

    def log_likelihood(overlap: Array) -> Array:
        return membership_log_prior(counts, log_weights, jnp.log(overlap[0]), clusters)[None]

    overlap_scale = update_scale_on_grid(
        stream, overlap_scale, jnp.zeros(1), jax.vmap(log_likelihood), 4 * counts.extra + 4, OVERLAP_SCALE
    )
    log_overlap, k = 2 * jnp.log(overlap_scale), len(clusters)
    gammas = log_gammas(stream, jnp.append(concentration + counts.members, counts.predictors))
    log_auxiliary = gammas[-1] - log_total_weight(log_weights, log_overlap, clusters)
    companions = jnp.pad((clusters[:, None] == clusters) & ~jnp.eye(k, dtype=bool), ((0, 1), (0, 0)))

    def redraw(h: Array, log_weights: Array) -> Array:
        log_slope = jnp.where(companions[h], jax.nn.softplus(log_overlap + log_weights[:k]), 0).sum()
        return log_weights.at[h].set(gammas[h] - jax.nn.softplus(log_auxiliary + log_slope))

    return lax.fori_loop(0, k + 1, redraw, log_weights), overlap_scale


def reassign_single_loadings(
    stream: Stream,
    loadings: Float[Array, "k p"],
    log_weights: Float[Array, " k+1"],
    terms: tuple[Float[Array, "k p"], ...],
) -> Float[Array, "k p"]:
    """Each predictor with at most one loading draws which factor it is on, if any, and its value.

    ``terms`` has a lone loading's precision and linear term, and its slab's variance and place. One
    factor at a time, a predictor could change its group only by way of having none.
    """
    k, p = loadings.shape
    evidence = jnp.pad(two_sided_evidence(*terms), ((0, 1), (0, 0)))
    choice = draw_category(log_weights[:, None] + evidence, stream.uniform(k + 1, p))
    chosen = choice == jnp.arange(k)[:, None]
    precision, linear, variance, place = (term[jnp.minimum(choice, k - 1), jnp.arange(p)] for term in terms)
    value = draw_point_mass(jnp.inf, precision, linear, variance, stream.uniform(p), stream.normal(p), place)
    return jnp.where((loadings != 0).sum(0) <= 1, jnp.where(chosen, value, 0), loadings)
