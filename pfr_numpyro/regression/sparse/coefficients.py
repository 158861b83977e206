"""The half of the sparse sweep that updates y's regression, given the factor model."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.coefficients import (
    gram,
    regression_columns,
    undo_if_singular,
    update_collapsed,
)
from pfr_numpyro.regression.collapsed import draw_coefficients
from pfr_numpyro.regression.sparse.inclusion import Regression, included_gram, move_columns
from pfr_numpyro.regression.sparse.memberships import effect_set_log_prior, occupied
from pfr_numpyro.regression.sparse.point_masses import (
    inclusion_log_odds,
    scan_point_masses,
    update_slab_local_scales,
)
from pfr_numpyro.regression.sparse.prior import SparsePrior
from pfr_numpyro.regression.sparse.state import SparseState
from pfr_numpyro.regression.state import RegressionData, RegressionState

MOVES = 8


def update_sparse_coefficients(
    stream: Stream,
    sparse_state: SparseState,
    data: RegressionData,
    clock: Clock,
    prior: SparsePrior,
    binary: bool,
) -> RegressionState:
    """The indicators and then the global scales, with all coefficients integrated out, then those.

    Factors and predictors take part in the same moves, so that either can take over the other's effect.
    Rows without a response are left out, so their latent responses must be drawn again before use.
    """
    state, grouping = sparse_state
    (k, p), c = state.loadings.shape, len(state.alpha)
    columns = regression_columns(state, data, prior)
    eligible = jnp.ones(k, bool) if prior.is_paper else occupied(state.loadings)
    local = jnp.concatenate([state.theta_local_scale, state.direct_local_scale])

    def global_scales(state: RegressionState) -> Float[Array, " k+p"]:
        theta_scale = state.scales.get("theta_scale", state.loading_scale)
        return jnp.concatenate([jnp.full(k, theta_scale), jnp.full(p, state.scales["direct_scale"])])

    def log_odds(included: Bool[Array, " k+p"]) -> Float[Array, " k+p"]:
        if grouping is None:
            theta = inclusion_log_odds(prior.theta_rate, included[:k].sum(), k)
        else:
            sets = included[:k] | jnp.eye(k + 1, k, dtype=bool)
            log_priors = jax.vmap(effect_set_log_prior, (0, None, None))(sets, eligible, grouping.clusters)
            theta = log_priors[:k] - log_priors[k]
        direct = inclusion_log_odds(prior.direct_rate(p), included[k:].sum(), p)
        return jnp.concatenate([jnp.full(k, theta), jnp.full(p, direct)])

    regression = Regression(
        (jnp.column_stack([columns.covariates, columns.scores]), columns.design),
        jnp.pad(global_scales(state) * local, (c, 0), constant_values=prior.location_scale) ** 2,
        columns.response - columns.offset,
        state.scales["sigma"],
    )
    included = move_columns(
        stream,
        regression,
        jnp.concatenate([jnp.ones(c, bool), state.theta != 0, state.direct != 0]),
        jnp.pad(jnp.pad(eligible, (0, p), constant_values=True), (c, 0)),
        lambda included: jnp.pad(log_odds(included[c:]), (c, 0)),
        MOVES,
    )[c:]

    kept = jnp.where(included, local, 0)
    grams = {"direct_scale": included_gram(columns.design, kept[k:])}
    if k:
        # The paper's θ has no global scale of its own, and τ stays as it is here.
        grams["theta_scale"] = gram(columns.scores, kept[:k] * (state.loading_scale if prior.is_paper else 1))
    state, target, root, _ = update_collapsed(stream, state, data, clock, columns, grams, prior, binary)

    spread, sigma = global_scales(state), state.scales["sigma"]
    terms = [(columns.scores, (spread * kept)[None, :k]), (columns.design, (spread * kept)[None, k:])]
    values = jnp.hstack(draw_coefficients(stream, root, target, sigma, terms))[0]
    if prior.is_paper:
        # A tenth of the predictors are included, most with tiny effects: too many for the moves alone.
        design = jnp.column_stack([columns.scores, columns.design])
        values = scan_point_masses(
            stream, values, design, target, sigma, (spread * local) ** 2, log_odds(included)
        )
        highs = jnp.concatenate([jnp.full(size, prior.local_scale(size, binary).high) for size in (k, p)])
        local = update_slab_local_scales(stream, local, values / spread, highs)
    state = state._replace(
        theta=values[:k], direct=values[k:], theta_local_scale=local[:k], direct_local_scale=local[k:]
    )
    return undo_if_singular(state, sparse_state.regression)
