"""Terms with a point mass at zero. An indicator is on where its coefficient is not zero."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.sparse.inclusion import included_gram
from pfr_numpyro.regression.sparse.memberships import active_set_log_prior, occupied
from pfr_numpyro.regression.sparse.point_masses import log_gammas, point_mass_sites, update_slab_local_scales
from pfr_numpyro.regression.sparse.prior import LEAST_EFFECT_SCALE, Rate
from pfr_numpyro.regression.terms.base import Sites, Term, TermState

if TYPE_CHECKING:
    from pfr_numpyro.kernel.blocks import Block


@dataclass(frozen=True)
class PointMassTerm(Term):
    """Its sites are ``{name}_included``, ``{name}_slab`` and, if the rate is learned, ``{name}_rate``."""

    fixed_gram = False
    update_given_units = staticmethod(update_slab_local_scales)

    rate: Rate = Rate.fixed(0.5)  # noqa: RUF009

    @property
    def coefficient_site(self) -> str:
        return f"{self.name}_slab"

    def eligible(self, factors: FactorState) -> Bool[Array, " size"]:
        return jnp.ones(self.size, bool)

    def log_odds(self, included: Bool[Array, " size"], factors: FactorState) -> Float[Array, " size"]:
        """The prior's for adding each coefficient to those that are ``included``."""
        return jnp.full(self.size, self.rate.log_odds(included.sum(), self.size))

    def slab_sd(self, state: TermState, factors: FactorState) -> Float[Array, " size"]:
        return state.scale * self.unit_sd(state.local_scale, factors)

    def prior_sd(self, state: TermState, factors: FactorState) -> Float[Array, " size"]:
        return jnp.where(state.coefficients != 0, super().prior_sd(state, factors), 0)

    def gram(self, columns: Float[Array, "row size"], sd: Float[Array, " size"]) -> Float[Array, "row row"]:
        return super().gram(columns, sd) if self.source == "scores" else included_gram(columns, sd)

    def indicator_prior(self, block: "Block", factors: FactorState) -> Any:
        from pfr_numpyro.regression.sparse.model import sample_rate

        return sample_rate(block, f"{self.name}_rate", self.rate)

    def sample(self, block: "Block", scale: Any, factors: FactorState) -> TermState:
        local = block.scale(self.local_site, self.local_prior, self.dim)
        sd, rate = scale * self.unit_sd(local, factors), self.indicator_prior(block, factors)
        values = block.point_mass(self.name, rate, sd, self.dim, local_scale=self.local_site)
        return TermState._make([block.record(self.name, values, self.dim), scale, local])

    def starting_sites(self, state: TermState, factors: FactorState, rng: np.random.Generator) -> Sites:
        sites = point_mass_sites(self.name, state.coefficients, 0.1 * rng.standard_normal(self.size))
        return sites | {f"{self.name}_rate": 1 / (self.size + 1)}

    def draw_sites(self, stream: Stream, state: TermState, factors: FactorState) -> Sites:
        slab_draws = self.slab_sd(state, factors) * stream.normal(self.size)
        sites = point_mass_sites(self.name, state.coefficients, slab_draws)
        if self.rate.learned:
            count = (state.coefficients != 0).sum()
            shapes = jnp.stack([self.rate.included + count, self.rate.excluded + self.size - count])
            sites[f"{self.name}_rate"] = jax.nn.softmax(log_gammas(stream, shapes))[0]
        return sites

    def from_sites(self, sites: Sites) -> TermState:
        if self.size:
            sites = sites | {self.name: sites[f"{self.name}_included"] * sites[self.coefficient_site]}
        return super().from_sites(sites)


class DirectSlab(PointMassTerm):
    """The default prior's direct effects, with a normal slab. Its scale starts at its lower bound."""

    name = "direct"
    typical_scale = 0.0

    @property
    def scale_prior(self) -> ScalePrior:
        return ScalePrior(low=LEAST_EFFECT_SCALE, high=self.max_effect / 2)


class FactorSlab(PointMassTerm):
    """The default prior's factor effects. Their indicators follow the factors' clusters, and have no rate."""

    name = "theta"
    source = "scores"
    typical_scale = 0.3

    @property
    def scale_prior(self) -> ScalePrior | None:
        # Scores and y have unit variance, which limits θ. Effects of collinear predictors can be far larger.
        high = self.max_effect / 2 if math.isfinite(self.max_effect) else 1.0
        return ScalePrior(low=LEAST_EFFECT_SCALE, high=high) if self.size else None

    def eligible(self, factors: FactorState) -> Bool[Array, " size"]:
        return occupied(factors.loadings)

    def log_odds(self, included: Bool[Array, " size"], factors: FactorState) -> Float[Array, " size"]:
        if not self.size:
            return jnp.zeros(0)
        sets = included | jnp.eye(self.size + 1, self.size, dtype=bool)
        clusters = factors.loading_prior.clusters
        log_priors = jax.vmap(active_set_log_prior, (0, None, None))(sets, self.eligible(factors), clusters)
        return log_priors[:-1] - log_priors[-1]

    def indicator_prior(self, block: "Block", factors: FactorState) -> Any:
        from pfr_numpyro.regression.sparse.model import ActiveFactors

        return ActiveFactors(factors.loadings.T, factors.loading_prior.clusters)
