"""The published sparse prior (section 3 of the paper): horseshoe slabs, fixed rates and a triangular B."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logit
from jaxtyping import Bool, Float

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression import coefficients
from pfr_numpyro.regression.collapsed import WeightedDesign
from pfr_numpyro.regression.factors import FactorData, FactorState
from pfr_numpyro.regression.paper import LoadingStep, PaperFactorEffects, PaperSampler, Quadratic
from pfr_numpyro.regression.sparse import point_masses
from pfr_numpyro.regression.sparse.prior import Rate, direct_rate
from pfr_numpyro.regression.sparse.sampler import PointMassSampler
from pfr_numpyro.regression.sparse.terms import PointMassTerm
from pfr_numpyro.regression.state import Data, ResponseState, State
from pfr_numpyro.regression.terms.base import Sites, Term
from pfr_numpyro.regression.terms.horseshoe import Horseshoe, local_scale_prior

if TYPE_CHECKING:
    from pfr_numpyro.kernel.blocks import Block

LOADING_RATE = 0.5
THETA_RATE = 0.9
DIRECT_RATE = 0.1


class SparseHorseshoe(PointMassTerm, Horseshoe):
    """Local scales start at one, and are not relocated: the indicators' moves do that job."""

    start = Term.start
    move_collapsed = Term.move_collapsed


class SparseFactorEffects(PointMassTerm, PaperFactorEffects):
    @property
    def local_prior(self) -> ScalePrior:
        return local_scale_prior(self.size, self.max_effect)


class SparsePaperSampler(PointMassSampler, PaperSampler):
    @staticmethod
    def make_terms(p: int, k: int, max_effect: float, **options: Any) -> tuple[Term, ...]:
        rate = direct_rate(options.get("expected"), p, Rate.fixed(DIRECT_RATE))
        theta = SparseFactorEffects(k, max_effect, Rate.fixed(THETA_RATE))
        return SparseHorseshoe(p, max_effect, rate), theta

    def sample_given_scales(self, block: "Block", sd: Float[Array, "p k"]) -> Float[Array, "p k"]:
        dims = "feature", "factor"
        loadings = block.point_mass("loading", LOADING_RATE, sd, *dims, local_scale="loading_local_scale")
        return block.record("loadings", jnp.tril(loadings), *dims)

    def read_factors(self, sites: Sites, factors: FactorState) -> FactorState:
        loadings = jnp.tril(sites["loading_included"] * sites["loading_slab"])
        return super().read_factors(sites | {"loadings": loadings}, factors)

    def draw_sites(self, stream: Stream, state: State) -> Sites:
        """Above the diagonal the indicators have no effect, and follow their prior."""
        sites, (k, p) = super().draw_sites(stream, state), state.factors.loadings.shape
        if k:
            slab_draws = self.loading_sd(state.factors).T * stream.normal(p, k)
            sites |= point_masses.point_mass_sites("loading", state.factors.loadings.T, slab_draws)
            sites["loading_included"] += (stream.uniform(p, k) < LOADING_RATE) & ~jnp.tri(p, k, dtype=bool)
        return sites

    def start_factors(self, data: FactorData, count: int, rng: np.random.Generator) -> list[FactorState]:
        starts = super().start_factors(data, count, rng)
        rotation: Any = np.linalg.qr(starts[0].loadings[:, : self.n_factors], mode="complete")[0].T
        loadings: Any = np.triu(rotation @ starts[0].loadings)
        return [start._replace(scores=rotation @ start.scores, loadings=loadings) for start in starts]

    def loading_step(self, stream: Stream, sd: Float[Array, "k p"], gamma: Float[Array, " p"]) -> LoadingStep:
        """A proposal given X alone. The loadings of predictors with a direct effect share y's test."""
        (k, p), variance = sd.shape, sd**2
        noise, uniform = stream.normal(k, p), stream.uniform(k, p + 1)

        def step(h: Array, old: Array, of_x: Quadratic, of_y: Quadratic) -> Array:
            log_odds = jnp.where(jnp.arange(p) >= h, logit(LOADING_RATE), -jnp.inf)
            new = point_masses.draw_point_mass(log_odds, *of_x, variance[h], uniform[h, 1:], noise[h])
            log_ratio = gamma @ (new - old) * (of_y[1] - of_y[0] * (gamma @ (new + old)) / 2)
            return jnp.where((gamma == 0) | (jnp.log(uniform[h, 0]) < log_ratio), new, old)

        return step

    def update_loading_local_scales(self, stream: Stream, local: Array, units: Array) -> Array:
        """Targets each given its loading, or its prior behind a zero."""
        return point_masses.update_slab_local_scales(stream, local, units)

    def update_collapsed(
        self, stream: Stream, state: State, data: Data, design: WeightedDesign, clock: Clock
    ) -> ResponseState:
        """The indicators, the collapsed block, then each coefficient with its indicator, in O(np) for all.

        A tenth of the predictors are included, most with tiny effects: too many for the moves alone.
        """
        state = self.move_indicators(stream, state, data, design)
        response, residual = coefficients.update_collapsed(self, stream, state, data, design, clock)
        state, k = state._replace(response=response), self.n_factors
        columns = jnp.hstack([design.scores, design.predictors]).T / response.sigma
        values = jnp.concatenate([response.theta.coefficients, response.direct.coefficients])

        def update(errors: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
            column, old, precision, log_odds, *rest = inputs
            new = point_masses.draw_point_mass(log_odds, precision, column @ errors + precision * old, *rest)
            return errors - column * (new - old), new

        priors = self.log_odds(values != 0, state), self.slab_variances(state)
        randoms = stream.uniform(len(values)), stream.normal(len(values))
        inputs = columns, values, (columns**2).sum(1), *priors, *randoms
        target = residual.target - design.groups @ response.group_effects(data.response).coefficients
        values = lax.scan(update, target / response.sigma - values @ columns, inputs)[1]
        return response.with_effects(theta=values[:k], direct=values[k:])

    def active_factors(self, state: State) -> Bool[Array, " k"]:
        """θ* = θ − Bγ is not zero for any factor with a member that has a direct effect, either."""
        direct = state.response.direct.coefficients != 0
        return super().active_factors(state) | ((state.factors.loadings != 0) & direct).any(1)
