"""The sweep of the default sparse prior. Its ``loading_prior`` is a ``Clustering`` of the factors."""

import math
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import WeightedDesign
from pfr_numpyro.regression.factors import FactorData, FactorState
from pfr_numpyro.regression.sparse import loadings, start
from pfr_numpyro.regression.sparse.factors import update_factor_weights, update_slab
from pfr_numpyro.regression.sparse.inclusion import compress_included
from pfr_numpyro.regression.sparse.memberships import Clustering
from pfr_numpyro.regression.sparse.point_masses import point_mass_sites
from pfr_numpyro.regression.sparse.prior import Rate, direct_rate, slab_moments
from pfr_numpyro.regression.sparse.sampler import PointMassSampler
from pfr_numpyro.regression.sparse.terms import DirectSlab, FactorSlab
from pfr_numpyro.regression.state import Data, ResponseState, State, factor_target
from pfr_numpyro.regression.sweep import LONG_RUN, SHORT_RUN
from pfr_numpyro.regression.terms.base import Sites, Term

if TYPE_CHECKING:
    from pfr_numpyro.kernel.blocks import Block

TYPICAL_DIRECT_EFFECTS = 5
MAX_DIRECT_RATE = 0.1
# With up to this many direct effects, the rows are compressed if they are this many times the columns in use.
FEW_EFFECTS, ROWS_A_COLUMN = 24, 5


class SparseSampler(PointMassSampler):
    choose_n_factors = staticmethod(start.choose_n_factors)

    @staticmethod
    def first_run(n_factors: int) -> tuple[int, int]:
        """Memberships settle slowly."""
        return LONG_RUN if n_factors else SHORT_RUN

    @staticmethod
    def make_terms(p: int, k: int, max_effect: float, **options: Any) -> tuple[Term, ...]:
        mean = min(MAX_DIRECT_RATE, TYPICAL_DIRECT_EFFECTS / max(p, 1))
        rate = direct_rate(options.get("expected"), p, Rate(1.0, 1 / mean - 1, learned=True))
        return DirectSlab(p, max_effect, rate), FactorSlab(k, max_effect)

    @property
    def noise_prior(self) -> ScalePrior:
        """In a probit only ratios to σ matter, so a large σ would shrink the slabs past their bound."""
        prior = super().noise_prior
        return prior._replace(high=1.0) if math.isfinite(prior.high) else prior

    def sample_loadings(self, block: "Block", factors: FactorState) -> FactorState:
        from pfr_numpyro.regression.sparse.model import sample_clustered_loadings

        return sample_clustered_loadings(block, factors)

    def read_factors(self, sites: Sites, factors: FactorState) -> FactorState:
        loadings = sites["psi"][:, None] * sites["loading_included"] * sites["loading_slab"]
        scales = sites["overlap_scale"], sites["loading_spread"]
        clustering = Clustering(sites["factor_cluster"], jnp.log(sites["factor_weight"]), *scales)
        factors = factors._replace(loading_prior=clustering)
        return super().read_factors(sites | {"loadings": loadings}, factors)

    def draw_sites(self, stream: Stream, state: State) -> Sites:
        factors, (k, p) = state.factors, state.factors.loadings.shape
        if not k:
            return super().draw_sites(stream, state)
        location, variance = slab_moments(factors.loading_scale**2, factors.loading_prior.spread**2)
        signs = jnp.sign(stream.uniform(p, k) - 0.5)
        slab_draws = signs * location + jnp.sqrt(variance) * stream.normal(p, k)
        sites = point_mass_sites("loading", (factors.loadings / factors.psi).T, slab_draws)
        return super().draw_sites(stream, state) | sites | factors.loading_prior.sites()

    def start_factors(self, data: FactorData, count: int, rng: np.random.Generator) -> list[FactorState]:
        if not self.n_factors:
            return super().start_factors(data, count, rng)
        return start.clustered_starts(data, count, rng)

    def starting_sites(self, state: State, rng: np.random.Generator, fixed: Collection[str]) -> Sites:
        factors = state.factors
        if not self.n_factors:
            return super().starting_sites(state, rng, fixed)
        units: Any = factors.loadings / factors.psi
        sites = factors.loading_prior.sites()
        if {"factor_cluster", "loading_included", "theta_included"}.intersection(fixed):
            units, sites["factor_cluster"] = start.one_loading_each(units), np.zeros(self.n_factors)
        state = state._replace(factors=factors._replace(loadings=units))
        return super().starting_sites(state, rng, fixed) | sites

    def update_collapsed(
        self, stream: Stream, state: State, data: Data, design: WeightedDesign, clock: Clock
    ) -> ResponseState:
        """The indicators, and then the collapsed block, which only the included columns enter.

        While those are few, it runs on compressed rows, and so costs no O(n³). A probit keeps its rows, for
        the collapsed moves of its latent response.
        """
        state = self.move_indicators(stream, state, data, design)
        update = partial(super().update_collapsed, stream, state, clock=clock)
        width = FEW_EFFECTS + sum(block.shape[1] for block in design.regressors[1:])
        if len(design.response) <= ROWS_A_COLUMN * width or self.likelihood.kind == "binary":
            return update(data, design)
        included = state.response.direct.coefficients != 0
        few, uncached = (
            included.sum() <= FEW_EFFECTS,
            data._replace(response=data.response._replace(grams={})),
        )
        response = stream.cond(
            few, lambda: update(uncached, compress_included(design, included, FEW_EFFECTS)), state.response
        )
        return stream.cond(~few, lambda: update(data, design), response)

    def update_loadings(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Targets the factors' weights, then their clusters, then the loadings and θ, given X and y."""
        factors, response = update_factor_weights(stream, state.factors), state.response
        theta, conditional = response.theta, loadings.loading_conditional(factors, data.factors)
        factors = loadings.recluster(stream, factors, conditional, theta.coefficients != 0)
        target = factor_target(state, data, response.direct.coefficients)
        precision = response.row_weights(data.response) / response.sigma**2
        outcome = loadings.Outcome(theta.coefficients, theta.scale, target, precision)
        factors, effects = loadings.scan_loadings(stream, factors, data.factors, conditional, outcome)
        return State(factors, response.with_effects(theta=effects))

    def update_noise(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Targets μ, ψ and the slab's parameters, given X, the scores and the loadings."""
        proposed = super().update_noise(stream, state, data, clock)
        if not self.n_factors:
            return proposed
        return State(update_slab(stream, proposed.factors, state.factors.psi), state.response)
