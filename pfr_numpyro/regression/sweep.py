"""The sweep of partial factor regression, for a continuous or a binary response."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.regression import factors
from pfr_numpyro.regression.coefficients import update_coefficients
from pfr_numpyro.regression.marginal import integrate_scores
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.rows import update_rows
from pfr_numpyro.regression.state import (
    RegressionData,
    RegressionState,
    effects,
    fitted_values,
)


@dataclass(frozen=True)
class RegressionSampler:
    """The ``Sampler`` for ``models.partial_factor``."""

    prior: RegressionPrior
    binary: bool = False

    def sweep(
        self, key: PRNGKeyArray, state: RegressionState, data: RegressionData, clock: Clock
    ) -> RegressionState:
        return with_stream(self.update, key, state, data, clock)

    def update(
        self, stream: Stream, state: RegressionState, data: RegressionData, clock: Clock
    ) -> RegressionState:
        prior, k = self.prior, len(state.theta)
        sigma_prior = prior.global_scales(len(state.psi), k, self.binary)["sigma"]

        if k and prior.is_paper:
            state = factors.update_horseshoe_loadings(stream, state, data, prior)
        elif k:
            state = factors.update_normal_loadings(stream, state, data)
        state = factors.update_means_and_noise(stream, state, data, prior)
        if k:
            state = factors.move_factors(stream, state, data, prior)

        state = update_coefficients(stream, state, data, clock, prior, self.binary)
        return update_rows(stream, state, data, prior, sigma_prior, self.binary)

    def record(self, state: RegressionState, data: RegressionData) -> dict[str, Array]:
        """The regression of y on X. A probit's scale is arbitrary, so it is given in residual sds."""
        marginal = integrate_scores(state.loadings, state.psi, state.x_mean, *effects(state, self.prior))
        residual_sd = jnp.sqrt(state.scales["sigma"] ** 2 + marginal.factor_variance)
        draw = {
            "beta": marginal.beta,
            "alpha": state.alpha.at[0].add(marginal.intercept_shift),
            "fitted": fitted_values(state, data, marginal),
            "sigma": state.scales["sigma"],
            "residual_sd": residual_sd,
        }
        return {name: value / residual_sd for name, value in draw.items()} if self.binary else draw

    def snapshot(self, state: RegressionState, data: RegressionData) -> dict[str, Array]:
        return {"loadings": state.loadings, "psi": state.psi, "x_mean": state.x_mean}
