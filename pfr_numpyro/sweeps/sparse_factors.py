"""The half of the sparse sweep that updates the factor model of X."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit
from jaxtyping import Bool, Float, Int

from pfr_numpyro.memberships import count_memberships, effect_set_log_prior, occupied
from pfr_numpyro.priors import sparse
from pfr_numpyro.priors.regression import HALF_CAUCHY
from pfr_numpyro.priors.sparse import SparsePrior, slab_moments
from pfr_numpyro.sweeps.regression_factors import score_statistics, update_means_and_noise
from pfr_numpyro.sweeps.regression_state import RegressionData, RegressionState, effects, factor_target
from pfr_numpyro.sweeps.sparse_state import SparseState
from pfr_numpyro.updates.loadings import scan_factors
from pfr_numpyro.updates.memberships import reassign_single_loadings, update_weights
from pfr_numpyro.updates.point_masses import draw_point_mass, update_slab_local_scales
from pfr_numpyro.updates.scales import GRID_POINTS, update_noise_scale, update_scales
from pfr_numpyro.updates.stream import Stream


def update_grouped_factors(
    stream: Stream, state: SparseState, data: RegressionData, prior: SparsePrior
) -> SparseState:
    """The default prior's rates, loadings, means, noise and slab."""
    inner, log_weights, overlap_scale, spread = state
    assert log_weights is not None and overlap_scale is not None and spread is not None
    counts = count_memberships(inner.loadings != 0)
    concentration = jnp.array(prior.weight_concentration(len(inner.theta)))
    log_weights, overlap_scale, log_overlap = update_weights(
        stream, counts, log_weights, overlap_scale, concentration
    )
    place, variance = slab_moments(inner.loading_scale[:, None] ** 2, spread**2)
    inner = update_grouped_loadings(stream, inner, data, log_weights, log_overlap, place, variance)

    uniforms = stream.uniform(len(inner.theta) + 1, len(inner.psi))
    positive = uniforms[1:] < jax.nn.sigmoid(2 * place * inner.loadings / inner.psi / variance)
    folded, members = jnp.where(positive, inner.loadings, -inner.loadings), inner.loadings != 0

    # The step for a ψ that the loadings' prior ignores is reversible, so it serves as a proposal.
    moved = update_means_and_noise(stream, inner, data, prior)
    new, old = (
        -members.sum(0) * jnp.log(psi) - (members * (folded / psi - place) ** 2 / variance).sum(0) / 2
        for psi in (moved.psi, inner.psi)
    )
    psi = jnp.where(jnp.log(uniforms[0]) < new - old, moved.psi, inner.psi)

    scale, spread = update_slab(stream, inner.loading_scale, spread, folded / psi)
    return SparseState(moved._replace(psi=psi, loading_scale=scale), log_weights, overlap_scale, spread)


def update_grouped_loadings(
    stream: Stream,
    state: RegressionState,
    data: RegressionData,
    log_weights: Float[Array, " k+1"],
    log_overlap: Float[Array, ""],
    place: Float[Array, "k 1"],
    variance: Float[Array, "k 1"],
) -> RegressionState:
    """Single loadings among all factors, then each factor's loadings in turn.

    They are proposed from X alone. A Metropolis test allows for θ's prior, which depends on the
    memberships, and never lets a factor that bears on y empty.
    """
    k, p = state.loadings.shape
    gram, cross = score_statistics(state, data)
    noise_precision, place, variance = state.psi**-2, place * state.psi, variance * state.psi**2
    bearing, heights = state.theta != 0, jnp.log(stream.uniform(k + 1))
    log_priors = effect_set_log_prior(bearing.sum(), jnp.arange(k + 1), jnp.array([[False], [True]]))

    def log_prior(in_use: Bool[Array, " k"], degree: Int[Array, " p"]) -> Array:
        value = log_priors[(degree > 1).any().astype(int), in_use.sum()]
        return jnp.where((in_use | ~bearing).all(), value, -jnp.inf)

    def outline(loadings: Array) -> tuple[Array, Array]:
        return occupied(loadings), (loadings != 0).sum(0)

    terms = (jnp.diag(gram)[:, None] * noise_precision, cross * noise_precision, variance, place)
    loadings = reassign_single_loadings(stream, state.loadings, log_weights, terms)
    loadings = jnp.where(
        heights[k] < log_prior(*outline(loadings)) - log_prior(*outline(state.loadings)),
        loadings,
        state.loadings,
    )

    uniform, noise = stream.uniform(k, p), stream.normal(k, p)

    def redraw(h: Array, old: Array, precision: Array, linear: Array, carry: tuple) -> tuple[Array, tuple]:
        in_use, degree = carry
        others = degree - (old != 0)
        odds = log_weights[h] + jnp.where(others == 0, -log_weights[k], log_overlap)
        new = draw_point_mass(odds, precision, linear, variance[h], uniform[h], noise[h], place[h])
        proposed = in_use.at[h].set(occupied(new)), others + (new != 0)
        accept = heights[h] < log_prior(*proposed) - log_prior(*carry)
        return jax.tree.map(partial(jnp.where, accept), (new, proposed), (old, carry))

    loadings, _ = scan_factors(redraw, loadings, gram, cross, noise_precision, outline(loadings))
    return state._replace(loadings=loadings)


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
        return update_noise_scale(own, scale, jnp.zeros(1), likelihood, 4 * sums[0] + 4, sparse.LOADING_SCALE)

    scale = jax.vmap(draw_scale)(stream.uniform(len(scale), GRID_POINTS + 2), scale, sums)
    likelihood = partial(log_likelihood, sums, scale**2)
    count = sums[:, 0].sum() + 4
    return scale, update_noise_scale(stream, spread, jnp.zeros(1), likelihood, count, sparse.LOADING_SPREAD)


def update_triangular_loadings(
    stream: Stream, state: RegressionState, data: RegressionData, prior: SparsePrior
) -> RegressionState:
    """The paper's loadings, each factor's together with its θ, then τ and their local scales.

    They are proposed from X alone. y speaks only of those whose predictors have a direct effect, and
    through one number, so those are accepted together.
    """
    assert state.loading_local_scale is not None
    k, p = state.loadings.shape
    noise, uniform = stream.normal(k, p + 1), stream.uniform(k, p + 1)
    theta_star, gamma = effects(state, prior)
    gram, cross = score_statistics(state, data)
    projected = state.scores @ factor_target(state, data, gamma)
    tau, local = state.loading_scale[0], state.loading_local_scale
    theta_variance = jnp.where(state.theta != 0, (tau * state.theta_local_scale) ** 2, 0)

    def redraw(h: Array, old: Array, precision: Array, linear: Array, theta: Array) -> tuple[Array, Array]:
        odds = jnp.where(jnp.arange(p) >= h, logit(sparse.PAPER_LOADING_RATE), -jnp.inf)
        free = draw_point_mass(odds, precision, linear, (tau * local[h]) ** 2, uniform[h, 1:], noise[h, 1:])
        estimate = theta[0, h] + (projected[h] - gram[h] @ theta[0]) / gram[h, h]
        error = state.scales["sigma"] ** 2 / gram[h, h]
        total = error + theta_variance[h]
        gain = ((estimate + gamma @ old) ** 2 - (estimate + gamma @ free) ** 2) / total / 2
        new = jnp.where((gamma == 0) | (jnp.log(uniform[h, 0]) < gain), free, old)
        share = theta_variance[h] / total
        effect = (estimate + gamma @ new) * share + jnp.sqrt(error * share) * noise[h, 0]
        return new, theta.at[:, h].set(jnp.stack([effect - gamma @ new, effect]))

    loadings, (_, theta) = scan_factors(
        redraw, state.loadings, gram, cross, state.psi**-2, jnp.stack([theta_star, state.theta])
    )
    units = jnp.append(loadings / local, theta / state.theta_local_scale)
    tau = update_scales(stream, tau, (units != 0).sum(), units @ units, HALF_CAUCHY)
    return state._replace(
        loadings=loadings,
        theta=theta,
        loading_scale=jnp.full(k, tau),
        loading_local_scale=update_slab_local_scales(stream, local, loadings / tau),
    )


def update_paper_noise(
    stream: Stream, state: RegressionState, data: RegressionData, prior: SparsePrior
) -> RegressionState:
    """μ and ψ. The dense step has a Jacobian for λ = γ ψ, which a Metropolis test undoes where λ is zero."""
    moved = update_means_and_noise(stream, state, data, prior)
    accept = (state.direct != 0) | (stream.uniform(len(state.psi)) < state.psi / moved.psi)
    return moved._replace(psi=jnp.where(accept, moved.psi, state.psi))
