"""The half of the sparse sweep that updates the factor model of X, under the default prior."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pfr_numpyro.core.scales import GRID_POINTS, update_scale_on_grid
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.factors import score_statistics, update_means_and_noise
from pfr_numpyro.regression.sparse import prior as sparse
from pfr_numpyro.regression.sparse.clusters import LoadingTerms
from pfr_numpyro.regression.sparse.loadings import regroup, scan_loadings
from pfr_numpyro.regression.sparse.memberships import count_memberships
from pfr_numpyro.regression.sparse.prior import SparsePrior, slab_moments
from pfr_numpyro.regression.sparse.state import Grouping
from pfr_numpyro.regression.sparse.weights import update_weights
from pfr_numpyro.regression.state import RegressionData, RegressionState


def update_grouped_factors(
    stream: Stream, state: RegressionState, grouping: Grouping, data: RegressionData, prior: SparsePrior
) -> tuple[RegressionState, Grouping]:
    """The weights, clusters, loadings, means, noise and slab."""
    clusters, log_weights, overlap_scale, spread = grouping
    counts = count_memberships(state.loadings != 0)
    concentration = jnp.array(prior.weight_concentration(len(clusters)))
    log_weights, overlap_scale = update_weights(
        stream, counts, clusters, log_weights, overlap_scale, concentration
    )
    place, variance = slab_moments(state.loading_scale[:, None] ** 2, spread**2)
    slabs = variance * state.psi**2, place * state.psi
    terms = LoadingTerms(*score_statistics(state, data), state.psi**-2, *slabs)
    grouping = grouping._replace(log_weights=log_weights, overlap_scale=overlap_scale)
    state, grouping = regroup(stream, state, grouping, terms)
    state = scan_loadings(stream, state, grouping, terms, data)

    uniforms = stream.uniform(len(state.theta) + 1, len(state.psi))
    positive = uniforms[1:] < jax.nn.sigmoid(2 * place * state.loadings / state.psi / variance)
    folded, members = jnp.where(positive, state.loadings, -state.loadings), state.loadings != 0

    # The step for a ψ that the loadings' prior ignores is reversible, so it serves as a proposal.
    moved = update_means_and_noise(stream, state, data, prior)
    new, old = (
        -members.sum(0) * jnp.log(psi) - (members * (folded / psi - place) ** 2 / variance).sum(0) / 2
        for psi in (moved.psi, state.psi)
    )
    psi = jnp.where(jnp.log(uniforms[0]) < new - old, moved.psi, state.psi)

    scale, spread = update_slab(stream, state.loading_scale, spread, folded / psi)
    return moved._replace(psi=psi, loading_scale=scale), grouping._replace(spread=spread)


def update_slab(
    stream: Stream, scale: Float[Array, " k"], spread: Float[Array, ""], folded: Float[Array, "k p"]
) -> tuple[Float[Array, " k"], Float[Array, ""]]:
    """Each factor's scale, then the shared spread, from loadings in units of ψ times their normals' signs."""
    sums = jnp.column_stack([(folded != 0).sum(1), folded.sum(1), (folded**2).sum(1)])

    def log_likelihood(sums: Array, mean_square: Array, squared_spread: Array) -> Array:
        count, total, squares = sums.T
        place, variance = slab_moments(mean_square, squared_spread)
        return -(count * jnp.log(variance) + (squares - 2 * place * total + count * place**2) / variance) / 2

    def draw_scale(uniforms: Array, scale: Array, sums: Array) -> Array:
        likelihood = partial(log_likelihood, sums, squared_spread=spread**2)
        own = Stream({"uniform": uniforms})
        return update_scale_on_grid(
            own, scale, jnp.zeros(1), likelihood, 4 * sums[0] + 4, sparse.LOADING_SCALE
        )

    scale = jax.vmap(draw_scale)(stream.uniform(len(scale), GRID_POINTS + 2), scale, sums)
    likelihood = partial(log_likelihood, sums, scale**2)
    count = sums[:, 0].sum() + 4
    return scale, update_scale_on_grid(stream, spread, jnp.zeros(1), likelihood, count, sparse.LOADING_SPREAD)
