"""The state of sparse partial factor regression, and the graph that its zeros draw."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from pfr_numpyro.priors.sparse import SparsePrior
from pfr_numpyro.sweeps.regression_state import RegressionState


class SparseState(NamedTuple):
    """An indicator is on where its coefficient is not zero. The other fields are the default prior's.

    The rate of direct effects and the slab values behind zeros are integrated out between sweeps.
    """

    regression: RegressionState
    log_factor_weight: Float[Array, " k+1"] | None = None
    overlap_scale: Float[Array, ""] | None = None
    loading_spread: Float[Array, ""] | None = None


def nonzero_beta(state: RegressionState, prior: SparsePrior) -> Bool[Array, " p"]:
    """Where β is not zero: at a direct effect, or at the end of a path of loadings from a θ* that is not.

    The paper's θ* = θ − Bᵀγ is not zero for any factor with a member that has a direct effect.
    """
    members, direct = (state.loadings != 0).astype(jnp.float32), state.direct != 0
    reached = state.theta != 0
    if prior.is_paper:
        reached |= members @ direct > 0
    linked = members @ members.T > 0
    reached = lax.fori_loop(1, len(linked), lambda _, seen: seen | (linked & seen).any(1), reached)
    return direct | (reached @ members > 0)
