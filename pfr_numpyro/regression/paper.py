"""The published prior, which centres y's regression on the factor model.

Its direct effects λ = Ψγ multiply X's standardised residuals, and θ = θ* + Bγ multiplies the scores. The
loadings and θ are horseshoes with one global scale τ. ``loading_prior`` has the loadings' local scales.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from pfr_numpyro.core.loadings import draw_normal, scan_factors
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.scales import HALF_CAUCHY, ScalePrior, slice_local_scales, update_scales
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.factors import FactorData, FactorState, score_statistics
from pfr_numpyro.regression.state import Data, Effects, State, factor_target
from pfr_numpyro.regression.sweep import LONG_RUN, RegressionSampler
from pfr_numpyro.regression.terms.base import Sites, Term
from pfr_numpyro.regression.terms.factor_effects import FactorEffects
from pfr_numpyro.regression.terms.horseshoe import Horseshoe
from pfr_numpyro.spectral import rank

if TYPE_CHECKING:
    from pfr_numpyro.kernel.blocks import Block

# The precision and the linear term of a normal likelihood.
type Quadratic = tuple[Array, Array]
# From a factor, its loadings, X's likelihood for them and y's for their product with γ, to new loadings.
type LoadingStep = Callable[[Array, Array, Quadratic, Quadratic], Array]


class PaperFactorEffects(FactorEffects):
    """τ is their only global scale."""

    scale_prior = None


class PaperSampler(RegressionSampler):
    """It takes no added term, and only the plain likelihoods."""

    can_be_robust = False
    takes_added_terms = False
    choose_n_factors = staticmethod(rank.choose_n_factors)

    @staticmethod
    def first_run(n_factors: int) -> tuple[int, int]:
        return LONG_RUN

    @staticmethod
    def make_terms(p: int, k: int, max_effect: float, **options: Any) -> tuple[Term, ...]:
        return Horseshoe(p, max_effect), PaperFactorEffects(k, max_effect)

    def direct_columns(self, factors: FactorState, data: FactorData) -> Float[Array, "n p"]:
        return (factors.predictors(data) - factors.scores.T @ factors.loadings) / factors.psi

    def reparameterize(self, theta: Array, direct: Array, factors: FactorState) -> Effects:
        gamma = direct / factors.psi
        return Effects(theta - factors.loadings @ gamma, gamma)

    def loading_sd(self, factors: FactorState) -> Float[Array, "k p"]:
        return factors.loading_scale * factors.loading_prior

    def sample_loadings(self, block: "Block", factors: FactorState) -> FactorState:
        scale = block.scale("loading_scale", ScalePrior())
        local = block.scale("loading_local_scale", ScalePrior(), "feature", "factor")
        block.follow_draws(factor=local.shape[1])
        loadings = self.sample_given_scales(block, scale * local)
        return factors._replace(loadings=loadings.T, loading_scale=scale)

    def sample_given_scales(self, block: "Block", sd: Float[Array, "p k"]) -> Float[Array, "p k"]:
        return block.shrunk("loadings", sd, "feature", "factor", local_scale="loading_local_scale")

    def named(self, state: State) -> Sites:
        local = state.factors.loading_prior
        return super().named(state) | ({} if local is None else {"loading_local_scale": local})

    def read_factors(self, sites: Sites, factors: FactorState) -> FactorState:
        return super().read_factors(sites, factors)._replace(loading_prior=sites["loading_local_scale"].T)

    def start_factors(self, data: FactorData, count: int, rng: np.random.Generator) -> list[FactorState]:
        starts = super().start_factors(data, count, rng)
        if not self.n_factors:
            return starts
        scale = np.median(starts[0].loading_scale[: max(int(data.n_factors), 1)])
        shared: dict[str, Any] = {"loading_scale": scale, "loading_prior": np.ones(starts[0].loadings.shape)}
        return [start._replace(**shared) for start in starts]

    def loading_step(self, stream: Stream, sd: Float[Array, "k p"], gamma: Float[Array, " p"]) -> LoadingStep:
        """A draw given X alone, conditioned on y by kriging along γ."""
        noise = stream.normal(len(sd), len(gamma) + 1)

        def step(h: Array, _: Array, of_x: Quadratic, of_y: Quadratic) -> Array:
            precision, (y_precision, y_linear) = of_x[0] + sd[h] ** -2, of_y
            drawn, covariance = draw_normal(precision, of_x[1], noise[h, 1:]), gamma / precision
            misfit = y_linear - y_precision * (gamma @ drawn) + jnp.sqrt(y_precision) * noise[h, 0]
            return drawn + covariance * misfit / (1 + y_precision * (gamma @ covariance))

        return step

    def update_loading_local_scales(self, stream: Stream, local: Array, units: Array) -> Array:
        """Targets each given its loading. Those of the factors that are not in use stay at one."""
        return jnp.where(units == 0, 1, slice_local_scales(stream, local, units))

    def update_loadings(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Targets each factor's (b_h, θ_h) given X and y, then the local scales, then τ.

        y depends on b_h only through θ*_h = θ_h − γᵀb_h, so b_h is drawn with θ_h integrated out.
        """
        (factors, response), (theta_star, gamma) = state, self.effects(state)
        weighted = factors.scores * response.row_weights(data.response) / response.sigma**2
        y_gram, y_cross = weighted @ factors.scores.T, weighted @ factor_target(state, data, gamma)
        theta_variance = self.factor_effects.prior_sd(response.theta, factors) ** 2
        step = self.loading_step(stream, self.loading_sd(factors), gamma)
        noise = stream.normal(self.n_factors)

        def redraw(h: Array, old: Array, precision: Array, linear: Array, thetas: Any) -> tuple[Array, Any]:
            theta_star, theta = thetas
            y_precision = y_gram[h, h]
            y_linear = y_cross[h] - y_gram[h] @ theta_star + y_precision * theta_star[h]
            inflation = 1 + y_precision * theta_variance[h]
            new = step(h, old, (precision, linear), (y_precision / inflation, -y_linear / inflation))
            product, variance = gamma @ new, theta_variance[h] / inflation
            effect = variance * (y_linear + y_precision * product) + jnp.sqrt(variance) * noise[h]
            return new, (theta_star.at[h].set(effect - product), theta.at[h].set(effect))

        statistics = score_statistics(factors, data.factors)
        thetas = theta_star, response.theta.coefficients
        loadings, (_, theta) = scan_factors(
            redraw, factors.loadings, *statistics, factors.psi**-2, thetas, data.factors.n_factors
        )
        units = loadings / factors.loading_scale
        local = self.update_loading_local_scales(stream, factors.loading_prior, units)
        count = (loadings != 0).sum() + (theta != 0).sum()
        squares = ((loadings / local) ** 2).sum() + ((theta / response.theta.local_scale) ** 2).sum()
        scale = update_scales(stream, factors.loading_scale, count, squares, HALF_CAUCHY)
        factors = factors._replace(loadings=loadings, loading_scale=scale, loading_prior=local)
        return State(factors, response.with_effects(theta=theta))

    def update_noise(self, stream: Stream, state: State, data: Data, clock: Clock) -> State:
        """Targets ψ with γ held, and so y's likelihood. λ moves with ψ, and its prior may reject it."""
        proposed, direct = super().update_noise(stream, state, data, clock).factors, state.response.direct
        ratio = proposed.psi / state.factors.psi
        squares = (direct.coefficients / (direct.scale * direct.local_scale)) ** 2
        log_jacobian = jnp.where(direct.coefficients == 0, 0, jnp.log(ratio))
        accept = jnp.log(stream.uniform(len(ratio))) < log_jacobian + squares * (1 - ratio**2) / 2
        factors = proposed._replace(psi=jnp.where(accept, proposed.psi, state.factors.psi))
        moved = direct.coefficients * jnp.where(accept, ratio, 1)
        return State(factors, state.response.with_effects(direct=moved))
