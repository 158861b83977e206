"""The half of the sparse sweep that updates the factor model of X, under the paper's prior."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from pfr_numpyro.core.loadings import scan_factors
from pfr_numpyro.core.scales import update_scales
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.factors import score_statistics, update_means_and_noise
from pfr_numpyro.regression.prior import HALF_CAUCHY
from pfr_numpyro.regression.sparse import prior as sparse
from pfr_numpyro.regression.sparse.point_masses import draw_point_mass, update_slab_local_scales
from pfr_numpyro.regression.sparse.prior import SparsePrior
from pfr_numpyro.regression.state import RegressionData, RegressionState, effects, factor_target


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
