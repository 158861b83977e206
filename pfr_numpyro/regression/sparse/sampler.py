"""What the sparse sweeps share under either prior: the moves of y's indicators, and the zeros of β."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import WeightedDesign
from pfr_numpyro.regression.sparse.clusters import reach
from pfr_numpyro.regression.sparse.inclusion import Candidates, move_columns
from pfr_numpyro.regression.sparse.point_masses import point_mass_sites
from pfr_numpyro.regression.sparse.terms import PointMassTerm
from pfr_numpyro.regression.state import Data, State
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.regression.terms.base import Sites

MOVES = 8


class PointMassSampler(RegressionSampler):
    """All the state's factors are in use. Rates, and slab values behind zeros, are integrated out."""

    separable = False
    takes_added_terms = False
    error_scan_interval = 4
    terms: tuple[PointMassTerm, ...]

    @staticmethod
    def capacity(n_factors: int, n: int, p: int) -> int:
        return n_factors

    def move_factors(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Moves that mix the factors would fill in the loadings' zeros."""
        return state

    def slab_variances(self, state: State) -> Float[Array, " k+p"]:
        """The factors' and then the predictors', as in ``log_odds``."""
        pairs = zip(self.terms[1::-1], state.response.terms[1::-1], strict=True)
        return jnp.concatenate([term.slab_sd(each, state.factors) for term, each in pairs]) ** 2

    def log_odds(self, included: Bool[Array, " k+p"], state: State) -> Float[Array, " k+p"]:
        pairs = zip(self.terms[1::-1], jnp.split(included, [self.n_factors]), strict=True)
        return jnp.concatenate([term.log_odds(each, state.factors) for term, each in pairs])

    def move_indicators(self, stream: Stream, state: State, data: Data, design: WeightedDesign) -> State:
        """Targets the indicators, with α, any group effects and all coefficients integrated out.

        Factors and predictors take part in the same moves, so that either can take over the other's effect.
        """
        response, always, k = state.response, jnp.hstack([design.covariates, design.groups]), self.n_factors
        c, group_sd = always.shape[1], response.group_effects(data.response).scale
        always_sd = jnp.where(jnp.arange(c) < c - self.n_groups, self.location_scale, group_sd)
        candidates = Candidates(
            (jnp.column_stack([always, design.scores]), design.predictors),
            jnp.append(always_sd**2, self.slab_variances(state)),
            design.response - design.offset,
            response.sigma,
        )
        values = jnp.concatenate([jnp.ones(c), response.theta.coefficients, response.direct.coefficients])
        movable = jnp.pad(jnp.hstack([term.eligible(state.factors) for term in self.terms[1::-1]]), (c, 0))

        def log_odds(included: Array) -> Array:
            return jnp.pad(self.log_odds(included[c:], state), (c, 0))

        included = move_columns(stream, candidates, values != 0, movable, log_odds, MOVES)
        # Until the coefficients are drawn, only their zeros are read.
        theta, direct = jnp.split(included[c:].astype(float), [k])
        return state._replace(response=response.with_effects(theta=theta, direct=direct))

    def active_factors(self, state: State) -> Bool[Array, " k"]:
        """Where θ* is not zero."""
        return state.response.theta.coefficients != 0

    def nonzero_beta(self, state: State) -> Bool[Array, " p"]:
        """β is not zero at a direct effect, nor at the end of a path of loadings from an active factor."""
        members = (state.factors.loadings != 0).astype(jnp.float32)
        connected = reach(members @ members.T > 0, self.active_factors(state))
        return (state.response.direct.coefficients != 0) | (connected @ members > 0)

    def record(self, state: State, data: Data) -> dict[str, Array]:
        direct = state.response.direct.coefficients != 0
        return super().record(state, data) | {"included": self.nonzero_beta(state), "direct_included": direct}

    def snapshot(self, state: State, data: Data) -> dict[str, Array]:
        """θ is in the same unit as β."""
        unit = state.response.sigma / super().record(state, data)["sigma"]
        return super().snapshot(state, data) | {"theta": state.response.theta.coefficients / unit}

    def starting_sites(self, state: State, rng: np.random.Generator, fixed: Collection[str]) -> Sites:
        loadings = state.factors.loadings.T
        slab_draws = 0.1 * rng.standard_normal(loadings.shape)
        return super().starting_sites(state, rng, fixed) | point_mass_sites("loading", loadings, slab_draws)
