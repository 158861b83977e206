"""The state of sparse partial factor regression, and the graph that its zeros draw."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from pfr_numpyro.regression.sparse.clusters import reach
from pfr_numpyro.regression.sparse.prior import SparsePrior
from pfr_numpyro.regression.state import RegressionState


class Grouping(NamedTuple):
    """What the default prior's loadings depend on, besides their scales."""

    clusters: Int[Array, " k"]
    log_weights: Float[Array, " k+1"]
    overlap_scale: Float[Array, ""]
    spread: Float[Array, ""]

    @property
    def log_overlap(self) -> Float[Array, ""]:
        return 2 * jnp.log(self.overlap_scale)


class SparseState(NamedTuple):
    """An indicator is on where its coefficient is not zero. Only the default prior's factors have a grouping.

    The rate of direct effects and the slab values behind zeros are integrated out between sweeps.
    """

    regression: RegressionState
    grouping: Grouping | None = None


def nonzero_beta(state: RegressionState, prior: SparsePrior) -> Bool[Array, " p"]:
    """Where β is not zero: at a direct effect, or at the end of a path of loadings from a θ* that is not.

    The paper's θ* = θ − Bᵀγ is not zero for any factor with a member that has a direct effect.
    """
    members, direct = (state.loadings != 0).astype(jnp.float32), state.direct != 0
    reached = state.theta != 0
    if prior.is_paper:
        reached |= members @ direct > 0
    return direct | (reach(members @ members.T > 0, reached) @ members > 0)
